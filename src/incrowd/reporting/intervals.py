"""The interval chart: an estimate and its confidence interval for each name and series.

    rows = [IntervalRow("North", Interval(0.2, 0.1, math.inf), series="Real"), ...]
    plot_intervals(rows, "Rate by region", "With 95% intervals.", is_percent=True)

An infinite bound is drawn dashed to the edge of the plot, and the caption gains a sentence that
says so. A NaN estimate leaves its row empty. Series take the palette's colors in order of first
appearance; `colors` (see `charts.make_palette`) fixes them across charts. `charts.key` is a legend.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import altair as alt
from markupsafe import Markup

from incrowd.reporting import charts
from incrowd.spec.interval import Interval

_OPEN_BOUND_CAPTION = "A dashed line has no finite bound on the side where it reaches the edge."


class IntervalRow(NamedTuple):
    name: str
    interval: Interval
    series: str = ""


def plot_intervals(
    rows: Sequence[IntervalRow],
    title: str = "",
    caption: str = "",
    *,
    axis_title: str | None = None,
    width: int = charts.HALF - 60,
    colors: Mapping[str, str] | None = None,
    is_percent: bool = False,
    show_zero: bool = False,
    show_bars: bool = False,
    domain: tuple[float, float] | None = None,
) -> Markup:
    """A figure, empty without `rows`. `show_bars` needs one row for each name."""
    if not rows:
        return Markup()
    names = list(dict.fromkeys(charts.replace_controls(row.name) for row in rows))
    colors = colors or charts.make_palette([row.series for row in rows])
    records = list(_make_records(rows))
    x = alt.X("estimate:Q", title=axis_title, axis={"format": "~%"} if is_percent else {})
    if domain:
        x = x.scale(domain=domain)
    color = charts.encode_color(colors)
    base = alt.Chart(charts.make_chart_data(records)).encode(
        y=alt.Y("name:N", title=None, scale={"domain": names}, axis={"labelLimit": 180})
    )
    if show_bars:
        estimates, row_height = base.mark_bar().encode(x, color), 30
        base = base.encode(color=alt.value("#1f2933"))
    else:
        order = [charts.replace_controls(series) for series in colors]
        base = base.encode(color, alt.YOffset("source:N").scale(domain=order, paddingOuter=0.5))
        estimates, row_height = base.mark_circle(size=45, opacity=1).encode(x), 12 + 9 * len(colors)
    layers = [
        estimates,
        base.mark_rule(strokeWidth=2).encode(x="low:Q", x2="high:Q"),
        base.mark_rule(strokeDash=[4, 3]).encode(x="open_low:Q", x2="open_high:Q"),
    ]
    if show_zero:
        zero = alt.Chart(charts.make_chart_data([{"estimate": 0}])).mark_rule(color=charts.BASELINE)
        layers.insert(0, zero.encode(x))
    if any("open_low" in record for record in records):
        caption = f"{caption} {_OPEN_BOUND_CAPTION}".lstrip()
    chart = alt.layer(*layers).properties(width=width, height=len(names) * row_height)
    return charts.render_figure(chart, caption, title)


def _make_records(rows: Sequence[IntervalRow]) -> Iterator[dict[str, str | float]]:
    """On an open side, the solid line ends at the estimate and the dashed line beyond all data."""
    finite = [0.0, *(value for row in rows for value in row.interval if math.isfinite(value))]
    margin = (max(finite) - min(finite)) / 5 or 1.0
    for name, (estimate, low, high), series in rows:
        record: dict[str, str | float] = {"name": name, "source": series, "estimate": estimate}
        record["low"] = estimate if math.isinf(low) else low
        record["high"] = estimate if math.isinf(high) else high
        if math.isfinite(estimate) and math.isinf(high - low):
            record["open_low"] = max(low, min(finite) - margin)
            record["open_high"] = min(high, max(finite) + margin)
        yield record
