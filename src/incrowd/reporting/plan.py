"""The pages of `plan`: ε against the number of people, and utility against ε."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from incrowd.blocks import Block
from incrowd.reporting import charts
from incrowd.reporting.document import Section, join_blocks, render_page

Records = Sequence[Mapping[str, Any]]


def make_population_chart(curve: Records, precision: float) -> str:
    """`curve` has a row for each number of people, with each method's ε."""
    points = [(m, row["people"], epsilon) for row in curve for m, epsilon in row["epsilon"].items()]
    title = f"The ε that keeps privacy noise within {precision:g}"
    return _plot_curves(points, "People in the data", "Privacy risk, ε", title)


def make_utility_chart(rows: Records, loss: str, goal: float) -> str:
    points = [(f"{row['people']:,} people", row["epsilon"], row["loss"]) for row in rows]
    y_title = f"{loss} (lower is better)"
    return _plot_curves(points, "Privacy risk, ε", y_title, "Utility against ε", goal)


def render_plan_page(title: str, chart: str, blocks: Sequence[Block], internal: bool) -> str:
    section = Section(
        "Privacy and the number of people", join_blocks(blocks[0], chart, *blocks[1:])
    )
    return render_page(title, [section], internal)


def _plot_curves(
    points: Sequence[tuple[str, float, float | None]],
    x_title: str,
    y_title: str,
    title: str,
    goal: float | None = None,
) -> str:
    series: dict[str, list[tuple[float, float]]] = {}
    for name, x, y in points:
        if y is not None and math.isfinite(y):
            series.setdefault(name, []).append((x, y))
    if not series:
        return ""
    y_scale = "log" if all(y > 0 for curve in series.values() for _, y in curve) else "linear"
    chart: Any = charts.plot_series(
        {name: sorted(curve) for name, curve in series.items()},
        alt.X("x:Q", title=x_title, scale={"type": "log", "nice": False}, axis={"format": ",~g"}),
        alt.Y("y:Q", title=y_title, scale={"type": y_scale}, axis={"format": ",~g"}),
    ).mark_line(point=True)
    if goal is not None:
        rule = alt.Chart(charts.make_chart_data([{"y": goal}])).encode(y="y:Q")
        chart += rule.mark_rule(strokeDash=[5, 4], color=charts.REAL)
    caption = "" if goal is None else "The dashed line is the goal."
    figure = charts.render_figure(chart.properties(width=charts.FULL, height=300), caption, title)
    return join_blocks(charts.render_legend(list(series)), figure)
