"""Altair charts as inline SVG, in one theme. The first costs a second, and each other 40 ms.

Give data fixed field names and put users' text in the values: Vega-Lite parses field names.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import altair as alt
import vl_convert
from markupsafe import Markup

REAL, PROTECTED, BASELINE = "#52606d", "#1f7ae0", "#b8c1cc"
PALETTE = (REAL, PROTECTED, "#e8890c", "#12866f", "#9553c7", "#c9372c", "#8a6d3b", BASELINE)
FULL, HALF, THIRD = 720, 340, 220  # widths of a plot that fills that part of the page
_TEXT = {"labelColor": "#3e4c59", "titleColor": "#3e4c59", "titleFontWeight": "normal"}
_THEME = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "background": None,
    "view": {"stroke": None, "continuousWidth": HALF, "continuousHeight": 200},
    "mark": {"color": PROTECTED},
    "rule": {"color": PROTECTED},
    "range": {"category": PALETTE},
    "title": {"anchor": "start", "fontSize": 13, "color": "#1f2933"},
    "axis": _TEXT
    | {"labelFontSize": 11, "gridColor": "#e9edf1", "domainColor": BASELINE, "tickColor": BASELINE},
    "axisQuantitative": {"tickCount": 5},
    "legend": _TEXT | {"orient": "top", "title": None, "labelFontSize": 12, "labelLimit": 240},
}


def make_chart_data(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Rows for `alt.Chart(...)`. Encodings then need their types: `x="share:Q"`."""
    return {"values": [{name: _to_json(value) for name, value in row.items()} for row in rows]}


def encode_series_color(names: Sequence[str]) -> alt.Color:
    """Color by `source`, in the order of `names`, with a legend."""
    return encode_color(make_palette(names), legend=True)


def make_palette(names: Iterable[str], baseline: str | None = None) -> dict[str, str]:
    """A color for each distinct name: `REAL`, `PROTECTED`, and so on. `baseline` is light gray."""
    palette = dict(zip(dict.fromkeys(names), cycle(PALETTE)))
    return palette | ({baseline: BASELINE} if baseline else {})


def encode_color(palette: Mapping[str, str], legend: bool = False) -> alt.Color:
    scale = alt.Scale(domain=list(map(replace_controls, palette)), range=list(palette.values()))
    return alt.Color("source:N", scale=scale, legend=alt.Undefined if legend else None)


def render_legend(names: Sequence[str] | Mapping[str, str], baseline: str | None = None) -> Markup:
    """One legend for several charts, from their series' names or from their palette."""
    palette = names if isinstance(names, Mapping) else make_palette(names, baseline)
    entry = Markup('<span><i style="background:{1}"></i>{0}</span>')
    entries = (entry.format(*pair) for pair in palette.items())
    return Markup('<p class="key">{}</p>').format(Markup(" ").join(entries))


def plot_series(
    series: Mapping[str, Iterable[Sequence[Any]]], x: alt.X, y: alt.Y, baseline: str | None = None
) -> alt.Chart:
    """A line for each series, from its points: the fields `x`, `y`, and optionally a band's
    `low` and `high`. Calling another `mark_` method draws the same points differently."""
    rows = (
        dict(zip(("x", "y", "low", "high"), point, strict=False), source=name)
        for name, points in series.items()
        for point in points
    )
    color = encode_color(make_palette(series, baseline))
    return alt.Chart(make_chart_data(rows)).mark_line(order=False).encode(x, y, color)


def encode_ordered_x(is_temporal: bool, **axis: Any) -> alt.X:
    """An axis that spans the values of `x`. A temporal `x` is in milliseconds since 1970."""
    scale = {"nice": False} | ({"type": "utc"} if is_temporal else {"zero": False})
    field = "x:T" if is_temporal else "x:Q"
    return alt.X(field, title=None, scale=scale, axis={"grid": False, **axis})


def plot_bars(
    bars: Iterable[tuple[str, float, str]], number_format: str, title: str, caption: str = ""
) -> Markup:
    """A figure with a labeled bar for each name, value and color."""
    rows = make_chart_data(
        {"name": name, "value": value, "color": color} for name, value, color in bars
    )
    axis = {"labelLimit": 320, "labelFontSize": 13, "ticks": False, "labelPadding": 8}
    base = alt.Chart(rows, width=HALF + 100, height={"step": 22}).encode(
        alt.X("value:Q", axis=None), alt.Y("name:N", title=None, sort=None, axis=axis)
    )
    labels = base.mark_text(align="left", dx=5, fontSize=12, color=REAL)
    chart = base.mark_bar(height=15).encode(alt.Color("color:N", scale=None))
    return render_figure(
        chart + labels.encode(alt.Text("value:Q", format=number_format)), caption, title
    )


def render_svg(chart: alt.TopLevelMixin) -> Markup:
    spec = chart.to_dict(validate=False)
    spec["config"] = _THEME
    text = json.dumps(spec, default=str)
    drawing = vl_convert.vegalite_to_svg(text, allowed_base_urls=[])
    # Drawings share one page, where the names of their clips and gradients must not collide.
    prefix = hashlib.sha256(text.encode()).hexdigest()[:8]
    return Markup(re.sub(r'( id="|="url\(#)(clip|gradient)', rf"\1c{prefix}\2", drawing))


def render_figure(chart: alt.TopLevelMixin, caption: str = "", title: str = "") -> Markup:
    """A chart, with a title above it and a caption below."""
    above = Markup("<h4>{}</h4>").format(title) if title else ""
    below = Markup("<figcaption>{}</figcaption>").format(caption) if caption else ""
    return Markup("<figure>{}{}{}</figure>").format(above, render_svg(chart), below)


def replace_controls(text: str) -> str:
    """SVG allows no control characters."""
    return "".join(c if c.isprintable() else " " for c in text)


def _to_json(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str):
        return replace_controls(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
