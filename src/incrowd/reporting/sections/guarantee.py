"""What a release promises, what its budget bought, and what it leaves out."""

from collections.abc import Mapping, Sequence
from typing import Any

from incrowd.blocks import Bullets, Heading, TextTable
from incrowd.release.guarantee import (
    EPSILON_LIMITS,
    MAX_EXPECTED_FAILURES,
    NOT_PROTECTED,
    Guarantee,
)
from incrowd.reporting import charts, document
from incrowd.reporting.document import Finding, Section, join_blocks, render_note

MAX_OTHER_SHARE = 0.2  # of a column's rows, that may lose their category without a warning
_ASSESSMENTS = {
    "good": f"An ε of at most {EPSILON_LIMITS[0]} is a strong setting. The proof limits every "
    "attack, also those not tried here.",
    "fair": f"An ε above {EPSILON_LIMITS[0]} is a weak setting: the proof alone would not stop an "
    "attacker with much outside knowledge from telling who is in the data.",
    "poor": f"An ε above {EPSILON_LIMITS[1]} promises almost nothing.",
}


def build_guarantee_section(
    guarantee: Guarantee, budget: Sequence[Mapping[str, Any]], people: float
) -> Section:
    epsilon, delta, unit = guarantee.epsilon, guarantee.delta, guarantee.unit
    grade = guarantee.grade(people)
    text = f"Differentially private at ε = {epsilon:g} for each {unit}. "
    if delta * people > MAX_EXPECTED_FAILURES:
        text += f"But δ = {delta:g} is too large for so many people."
    else:
        text += _ASSESSMENTS[grade]
    tiles = {
        "privacy loss ε": f"{epsilon:g}",
        "probability δ that the bound fails": f"{delta:g}",
        "unit protected": unit,
        "worst-case bound on a guess at membership": f"{guarantee.guess_probability:.0%}",
    }
    bars = ((charge["purpose"], charge["share"], charts.PROTECTED) for charge in budget)
    html = join_blocks(
        document.render_tiles(tiles),
        " ".join(guarantee.explain()),
        "These bounds are for the worst case, an attacker who already has every other person's "
        "data. “Privacy risk” measures what practical attacks achieve.",
        document.render_details("What is not protected", Bullets(NOT_PROTECTED)),
        Heading("Where the budget went"),
        charts.plot_bars(bars, ".1%", title=""),
        render_note(
            f"Good is an ε of at most {EPSILON_LIMITS[0]}. Poor is one over {EPSILON_LIMITS[1]}, "
            "or a δ over a tenth of one in the number of people."
        ),
    )
    data = {"epsilon": epsilon, "delta": delta, "unit": unit, "budget": budget}
    return Section("Guarantee", html, {"guarantee": data}, [Finding("Guarantee", grade, text)])


def build_no_guarantee_section() -> Section:
    text = (
        "This page measures a table; it certifies nothing. No ε can be read from rows, and masks "
        "such as k-anonymity, swapping and noise have none. An attack that fails here shows only "
        "that this attack fails."
    )
    return Section("Guarantee", join_blocks(text))


def build_left_out_section(
    dropped: Mapping[str, str], other_fractions: Mapping[str, float]
) -> Section:
    """`dropped` has each absent column's reason; `other_fractions`, the rows in `(other)`."""
    shares = {name: share for name, share in other_fractions.items() if share > 0}
    rows = [(name, f"left out: {reason}") for name, reason in dropped.items()]
    rows += [(name, f"rare values became (other): {shares[name]:.1%} of rows") for name in shares]
    html = join_blocks(
        TextTable(["Column", "What happened"], rows) if rows else "Nothing: every column is there.",
        render_note("A schema that lists a column's values keeps them all.") if shares else None,
    )
    findings = []
    if names := [name for name, share in shares.items() if share > MAX_OTHER_SHARE]:
        text = (
            f"Over {MAX_OTHER_SHARE:.0%} of rows lost their category in {', '.join(names)}. List "
            "the values in a schema, if they are public, to keep them."
        )
        findings.append(Finding("Rare categories", "fair", text))
    data = {"columns": dict(dropped), "other_shares": shares}
    return Section("Left out", html, {"left_out": data}, findings)
