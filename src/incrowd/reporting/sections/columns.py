"""Each column, real against protected."""

import math
from dataclasses import asdict
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.evaluation.features import encode_levels, to_numbers
from incrowd.evaluation.fidelity import MEAN_SHIFT_THRESHOLD, ColumnFit, compare_columns
from incrowd.reporting import charts, document
from incrowd.reporting.document import Finding, Section, Thresholds, format_change, format_percent
from incrowd.spec.values import find_most_common, is_ordered

# The distance in excess of a fresh sample's.
MEAN_EXCESS, MAX_EXCESS = Thresholds(0.02, 0.06), Thresholds(0.08, 0.25)
MIN_LOST_SHARE, _MIN_LOST_ROWS = 0.01, 10  # a fresh sample lacks the values of a few rows too
MAX_CHARTS = 48
_MAX_BARS, _BIN_COUNT, _MAX_NAMED, _MIN_MISSING_SHARE = 8, 20, 5, 0.0005
# Long names often start alike, so they lose their middle rather than their end.
_SHORT_LABEL = (
    "length(datum.value) > 16 ? slice(datum.value, 0, 8) + '…' + slice(datum.value, -7) "
    ": datum.value"
)


def build_column_section(real: pl.DataFrame, protected: pl.DataFrame, label: str) -> Section:
    fits = sorted(compare_columns(real, protected), key=lambda fit: fit.chance - fit.distance)
    distance, sampling_error = np.mean([(fit.distance, fit.chance) for fit in fits], axis=0)
    worst, shifted = fits[0], [fit.column for fit in fits if fit.is_shifted]
    grade = document.find_worst_grade(
        MEAN_EXCESS.grade(distance - sampling_error),
        MAX_EXCESS.grade(worst.distance - worst.chance),
        "fair" if shifted else "good",
    )
    text = (
        f"Columns differ from the real ones by {distance:.1%} on average; a fresh sample of "
        f"customers would differ by {sampling_error:.1%}."
    )
    if worst.distance > worst.chance:
        text += f" The furthest beyond sampling error is {worst.column}, at {worst.distance:.1%}."
    if shifted:
        text += f" The mean is off by over {MEAN_SHIFT_THRESHOLD:.0%} in {_join_names(shifted)}."
    threshold = max(MIN_LOST_SHARE, _MIN_LOST_ROWS / protected.height)
    if lost := [fit for fit in sorted(fits, key=lambda fit: -fit.lost) if fit.lost > threshold]:
        names = [f"{fit.column} ({fit.lost:.1%} of rows)" for fit in lost]
        text += f" Rare categories or extreme values are absent from {_join_names(names)}."
    plotted = sorted(fits[:MAX_CHARTS], key=lambda fit: real.get_column_index(fit.column))
    figures = (_plot_column(real[f.column], protected[f.column], f, label) for f in plotted)
    omitted = f"These are the {MAX_CHARTS} that differ most; report.json has all {len(fits)}."
    return Finding("Columns", grade, text).make_section(
        {"columns": {"tvd1": distance, "chance": sampling_error, "each": list(map(asdict, fits))}},
        charts.render_legend(["Real", label]),
        document.render_grid(figures, narrow=True),
        document.render_note(omitted) if len(fits) > MAX_CHARTS else None,
        document.render_note(
            "A difference is the share of rows that would have to move to another category, or "
            "another tenth of the real values, for the two to match. The outermost bars of a "
            "histogram include all values beyond them. Good is at most "
            f"{MEAN_EXCESS.good:.0%} more than a fresh sample on average and {MAX_EXCESS.good:.0%} "
            f"in any column, with no mean {MEAN_SHIFT_THRESHOLD:.0%} off; poor is over "
            f"{MEAN_EXCESS.fair:.0%} or {MAX_EXCESS.fair:.0%}."
        ),
    )


def _join_names(names: list[str]) -> str:
    omitted = len(names[_MAX_NAMED:])
    return ", ".join(names[:_MAX_NAMED]) + (f" and {omitted} more" if omitted else "")


def _plot_column(real: pl.Series, protected: pl.Series, fit: ColumnFit, label: str) -> str:
    caption, missing = f"Differs by {fit.distance:.1%}", (fit.missing.real, fit.missing.protected)
    if fit.mean:
        caption += f" · mean {format_change(fit.mean.real, fit.mean.protected)}"
    if max(missing) >= _MIN_MISSING_SHARE:
        caption += f" · missing {format_change(*missing, format_percent)}"
    is_continuous = is_ordered(real) and real.drop_nulls().n_unique() > 2
    plot = _plot_histogram if is_continuous else _plot_categories
    return charts.render_figure(plot({"Real": real, label: protected}), caption, title=real.name)


def _plot_categories(columns: dict[str, pl.Series]) -> alt.Chart:
    if columns["Real"].dtype.is_numeric():
        columns = {source: column.cast(pl.Float64) for source, column in columns.items()}
    levels = find_most_common(columns["Real"], _MAX_BARS - 1)
    names = [level.removesuffix(".0") if is_ordered(columns["Real"]) else level for level in levels]
    names += ["(all others)", "(missing)"]
    shares = {
        source: np.bincount(encode_levels(column, levels), minlength=len(names)) / len(column)
        for source, column in columns.items()
    }
    present = np.flatnonzero(sum(shares.values()))
    axis = {"labelExpr": _SHORT_LABEL, "labelLimit": 110, "minExtent": 85}
    chart = charts.plot_series(
        {source: [(shares[source][i], names[i]) for i in present] for source in shares},
        alt.X("x:Q", title=None, axis={"format": "~%", "tickCount": 3}),
        alt.Y("y:N", title=None, sort=None, axis=axis),
    )
    bars = chart.mark_bar().encode(alt.YOffset("source:N", sort=None))
    return bars.properties(width=charts.THIRD - 45, height=112)


def _plot_histogram(columns: dict[str, pl.Series]) -> alt.TopLevelMixin:
    dtype = columns["Real"].dtype
    numbers = {source: to_numbers(column) for source, column in columns.items()}
    edges = _choose_bin_edges(numbers["Real"][~np.isnan(numbers["Real"])], dtype.is_integer())
    axis: dict[str, Any] = {"tickCount": 4}
    if not dtype.is_temporal():
        skip_fractions = "datum.value % 1 ? '' : " * dtype.is_integer()
        number_format = "~g" if np.abs(edges).max() < 10_000 else "~s"
        axis["labelExpr"] = f"{skip_fractions}format(datum.value, '{number_format}')"
    series = {}
    for source, values in numbers.items():
        shares = np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / len(values)
        series[source] = np.c_[edges * (1000 if dtype.is_temporal() else 1), [*shares, shares[-1]]]
    y = alt.Y("y:Q", title=None, axis={"format": "~%", "tickCount": 3, "minExtent": 36})
    base = charts.plot_series(series, charts.encode_ordered_x(dtype.is_temporal(), **axis), y)
    area = base.mark_area(interpolate="step-after", opacity=0.35)
    line = base.mark_line(interpolate="step-after", strokeWidth=1.8)
    is_real = alt.datum.source == "Real"
    chart = area.transform_filter(is_real) + line.transform_filter(~is_real)
    return chart.properties(width=charts.THIRD, height=112)


def _choose_bin_edges(values: Floats, is_integer: bool) -> Floats:
    """Equal bins over all but the far tails. Each bin holds the same number of integers."""
    if not is_integer and 2 < len(distinct := np.unique(values)) <= 2 * _BIN_COUNT:  # e.g. months
        midpoints = (distinct[1:] + distinct[:-1]) / 2
        return np.r_[2 * distinct[0] - midpoints[0], midpoints, 2 * distinct[-1] - midpoints[-1]]
    low, high = np.quantile(values, [0.005, 0.99], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    if not is_integer:
        return np.linspace(low, high, _BIN_COUNT + 1)
    width = math.ceil((high - low + 1) / _BIN_COUNT)
    return low - 0.5 + float(width) * np.arange(math.ceil((high - low + 1) / width) + 1)
