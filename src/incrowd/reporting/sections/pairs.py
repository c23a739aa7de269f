"""Associations between pairs of columns, real against protected."""

from collections.abc import Iterator
from dataclasses import asdict, astuple

import altair as alt
import numpy as np
import polars as pl

from incrowd.blocks import TextTable
from incrowd.evaluation.fidelity import (
    MIN_STRONG_DEPENDENCE,
    PairFit,
    compare_pairs,
    compute_dependence_kept,
)
from incrowd.reporting import charts, document
from incrowd.reporting.document import Finding, Section, Thresholds

STRENGTH_KEPT = Thresholds(0.7, 0.35)
SPURIOUS_SHARE = Thresholds(0.02, 0.1)  # of all pairs
_MAX_INFLATION = 1.5  # of a pair's strength
_MAX_MAPPED_COLUMNS, _MAX_LISTED_PAIRS = 24, 8


def build_pair_section(real: pl.DataFrame, protected: pl.DataFrame, label: str) -> Section | None:
    pairs = sorted(compare_pairs(real, protected), key=lambda pair: -max(astuple(pair.strength)))
    if not pairs:
        return None
    kept = compute_dependence_kept(pairs)
    strong_count = sum(pair.strength.real >= MIN_STRONG_DEPENDENCE for pair in pairs)
    spurious = [
        pair.columns
        for pair in pairs
        if pair.strength.protected > _MAX_INFLATION * pair.strength.real + MIN_STRONG_DEPENDENCE
    ]
    text = "No two real columns are clearly associated."
    if kept is not None:
        text = f"Clear associations ({strong_count} of {len(pairs):,} pairs of columns) keep "
        text += f"{kept:.0%} of their strength."
    if spurious:
        text += f" Invented or much inflated: {' × '.join(spurious[0])}"
        text += f" and {len(spurious) - 1} more." if spurious[1:] else "."
    grade = document.find_worst_grade(
        STRENGTH_KEPT.grade(1 if kept is None else kept),
        SPURIOUS_SHARE.grade(len(spurious) / len(pairs)),
    )
    data = {"tvd2": np.mean([pair.distance for pair in pairs]), "kept": kept, "invented": spurious}
    rows = [_format_pair(pair, real, protected) for pair in pairs[:_MAX_LISTED_PAIRS]]
    return Finding("Associations", grade, text).make_section(
        {"pairs": data | {"each": list(map(asdict, pairs))}},
        document.render_grid(_plot_heat_maps(pairs, real.columns, label)),
        TextTable(["Strongest pairs", "Real", label, "Pattern kept", "Correlation"], rows),
        document.render_note(
            "Strength is Cramér's V, corrected for bias: 0 is unrelated, and 1 is each column "
            f"fixing the other. Clear means {MIN_STRONG_DEPENDENCE} or more. Only strength in the "
            f"real pattern's direction counts as kept. Good is {STRENGTH_KEPT.good:.0%} kept with "
            f"at most {SPURIOUS_SHARE.good:.0%} of pairs invented; poor is under "
            f"{STRENGTH_KEPT.fair:.0%} or over {SPURIOUS_SHARE.fair:.0%}."
        ),
    )


def _format_pair(pair: PairFit, *frames: pl.DataFrame) -> list[str | None]:
    """Two numbers can stay correlated when much of their exact pattern is lost, so both show."""
    correlations = None
    if all(frame[name].dtype.is_numeric() for name in pair.columns for frame in frames):
        correlation = pl.corr(*pair.columns).fill_nan(0).fill_null(0)
        correlations = " → ".join(f"{frame.select(correlation).item():z.2f}" for frame in frames)
    kept = f"{pair.kept:.0%}" if pair.strength.real >= MIN_STRONG_DEPENDENCE else None
    strengths = (f"{strength:.2f}" for strength in astuple(pair.strength))
    return [" × ".join(pair.columns), *strengths, kept, correlations]


def _plot_heat_maps(pairs: list[PairFit], columns: list[str], label: str) -> Iterator[str]:
    ranked = list(dict.fromkeys(name for pair in pairs for name in pair.columns))
    names = sorted(ranked[:_MAX_MAPPED_COLUMNS], key=columns.index)
    rows = (
        {"x": x, "y": y, **asdict(pair.strength)}
        for pair in pairs
        if set(pair.columns) <= set(names)
        for x, y in (pair.columns, pair.columns[::-1])
    )
    size = min(charts.HALF - 30, 40 * len(names))
    order = {"domain": list(map(charts.replace_controls, names)), "paddingInner": 0.06}
    axis = {"labelLimit": 90, "labelFontSize": 10, "ticks": False, "domain": False}
    base = alt.Chart(charts.make_chart_data(rows), width=size, height=size).encode(
        alt.X("x:N", title=None, scale=order, axis=axis),
        alt.Y("y:N", title=None, scale=order, axis=axis),
    )
    scale = {"domain": [0, 1], "type": "sqrt", "range": ["#f4f6f9", "#0b4a94"]}
    legend = {"orient": "bottom", "gradientLength": 120, "gradientThickness": 8}
    for field, title in (("real", "Real"), ("protected", label)):
        color = alt.Color(f"{field}:Q", scale=scale, legend=legend | {"values": [0, 0.1, 0.5, 1]})
        yield charts.render_figure(base.mark_rect().encode(color), title=title)
