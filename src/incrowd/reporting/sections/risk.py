"""The section on risk: what each attack achieves on members, beyond what it does on controls."""

import math
from collections.abc import Sequence

from incrowd.blocks import Heading, TextTable
from incrowd.evaluation.attacks.results import (
    NOTICEABLE_RISK,
    SERIOUS_RISK,
    AttackResult,
    find_strongest_attack,
)
from incrowd.evaluation.attacks.risk import RiskReport
from incrowd.reporting import charts
from incrowd.reporting.document import (
    Finding,
    Grade,
    Section,
    format_bounds,
    format_percent,
    join_blocks,
    render_badge,
    render_callout,
    render_note,
)
from incrowd.reporting.intervals import IntervalRow, plot_intervals
from incrowd.spec.interval import Interval

TITLE = "Privacy risk"
# The Article 29 Working Party's criteria: each one's question, and how its attacks' names begin.
_CRITERIA = {
    "Singling out": ("Can one person's record be isolated?", "Singling out"),
    "Linkability": ("Can two records about one person be linked?", "Linking"),
    "Inference": ("Can a person's value be deduced from other values?", "Inferring"),
}


def build_risk_section(risk: RiskReport, label: str = "Protected", origin: str = "") -> Section:
    """`origin` says where the members and the controls come from."""
    finding, membership = Finding(TITLE, *_grade_risk(risk)), risk.membership
    header = ["Attack", "Best variant", "On members", "On controls", "Risk", "95% interval"]
    rows, intervals = [], []
    for result in risk.outcomes:
        rates = map(format_percent, (result.members.rate, result.controls.rate, result.risk))
        bounds = format_bounds(result.low, result.high, format_percent)
        rows.append((result.attack, result.variant, *rates, bounds))
        intervals.append(IntervalRow(result.attack, Interval(result.risk, result.low, result.high)))
    criteria = _assess_criteria(risk)
    criteria_rows = [
        (name, _CRITERIA[name][0], render_badge(grade), text)
        for name, (grade, text) in criteria.items()
    ]
    html = join_blocks(
        render_callout(origin) if origin else None,
        render_callout(finding.text, finding.grade),
        f"Each attack uses the {label.lower()} table on members, whose rows it was made from, "
        "and on controls, who were held out. Risk is the share of members on whom the attack "
        "works though it would have failed on a control: 0% is no gain, and 100% is certainty.",
        plot_intervals(
            intervals,
            caption="Each attack's risk, with its 95% interval.",
            axis_title="Risk",
            width=charts.FULL - 200,
            colors={"": charts.PROTECTED},
            is_percent=True,
            domain=(0, 1),
        ),
        TextTable(header, rows),
        f"The best membership attack has an AUC of {membership.auc:.3f}, where guessing has 0.5. "
        "If the controls were held out at random, it shows that ε is at least "
        f"{membership.epsilon_low:.2f}; with {membership.trials:,} targets, it could have shown at "
        f"most {membership.epsilon_ceiling:.2f}."
        if membership
        else None,
        Heading("The three tests of European regulators"),
        "The Article 29 Working Party's Opinion 05/2014 judges anonymisation by three risks, and "
        "an attack above measures each. The results are evidence for your own assessment. They "
        "are not legal advice, and do not establish compliance with the GDPR or any other law.",
        TextTable(["Test", "Question", "Result", "Evidence"], criteria_rows),
        render_note(
            "As several attacks are tried, the verdict goes by a stricter bound, at 99.8%: take "
            f"care from a risk of {NOTICEABLE_RISK:.0%}, and poor from {SERIOUS_RISK:.0%}. "
            "Good also needs enough targets to show that no success rate on members is "
            f"{100 * SERIOUS_RISK:.0f} percentage points above that on controls."
        ),
        render_note(f"To link a row, the attacker knows: {', '.join(risk.known) or 'nothing'}."),
        *map(render_note, risk.notes),
    )
    data = risk.to_dict() | {"criteria": {name: grade for name, (grade, _) in criteria.items()}}
    return Section(TITLE, html, {"risk": data}, [finding])


def _grade_risk(risk: RiskReport) -> tuple[Grade, str]:
    worst = risk.highest
    if risk.membership is None:
        text = f"{worst.risk:.1%} of people have a row that fits them alone: {worst.variant}."
        if worst.proved >= SERIOUS_RISK:
            return "poor", f"{text} Give `holdout=` to see how many do so by coincidence."
        return "unknown", f"{text} Other attacks need held-out rows: give `holdout=`."
    if worst.proved >= NOTICEABLE_RISK:
        return _grade_attacks(risk.outcomes), (
            f"An attack succeeds. {worst.attack} has a risk of {worst.risk:.1%} ({worst.low:.1%} "
            f"to {worst.high:.1%}) beyond what it achieves on people who were left out."
        )
    text = "No attack did clearly better on members than on people who were left out"
    if _grade_attacks(risk.outcomes) == "good":
        points = math.ceil(100 * max(result.max_advantage for result in risk.outcomes))
        return "good", (
            f"{text}: at most {points} percentage points better, with 95% confidence. "
            "Attacks give a lower bound on risk, not a guarantee."
        )
    return "unknown", (
        f"{text}, but the test is inconclusive: it had too few targets to rule out a serious "
        "risk. Attacks give a lower bound on risk, not a guarantee."
    )


def _grade_attacks(results: Sequence[AttackResult]) -> Grade:
    """Good needs intervals that exclude a large advantage, and not only an absence of evidence."""
    proved = max(result.proved for result in results)
    if proved >= NOTICEABLE_RISK:
        return "poor" if proved >= SERIOUS_RISK else "fair"
    return "good" if all(result.max_advantage < SERIOUS_RISK for result in results) else "unknown"


def _assess_criteria(risk: RiskReport) -> dict[str, tuple[Grade, str]]:
    assessments: dict[str, tuple[Grade, str]] = {}
    for criterion, (_, prefix) in _CRITERIA.items():
        results = [result for result in risk.outcomes if result.attack.startswith(prefix)]
        if not (results and risk.membership):
            assessments[criterion] = "unknown", "Not tested; see the notes below."
            continue
        worst = find_strongest_attack(results)
        bounds = format_bounds(worst.low, worst.high, format_percent)
        text = f"{worst.attack}: a risk of {worst.risk:.1%} ({bounds})."
        assessments[criterion] = _grade_attacks(results), text
    return assessments
