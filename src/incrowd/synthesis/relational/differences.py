"""Slowly moving numbers, such as balances, as a first value and a change from row to row.

Such a change is far smaller than a histogram's bin, so a model of the values cannot resolve it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.core.session import PrivateSession
from incrowd.inference.bins import make_bins
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import UNDECIDED_Z, OneWayMarginal, is_significant
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import (
    Expr,
    call,
    cut,
    field,
    lag,
    lookup,
    per_person,
    position,
    where,
)
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import ColumnSchema
from incrowd.spec.values import to_floats, to_typed_series
from incrowd.spec.views import Where
from incrowd.synthesis.relational.siblings import Siblings

_PURPOSE = "slowly moving values"
_TEST_SHARE, _HISTOGRAM_SHARE = 0.015, 0.25  # of the budget that is left; the latter at most
_HISTOGRAM_WEIGHT = 0.1  # that share for each column
_MIN_LEVELS = 8
_NEAR_RANKS = 0.12  # two levels are near if they are adjacent, or their ranks differ by less
_MIN_NEAR_FRACTION, _MAX_CHANCE_FRACTION = 0.8, 0.5  # of successive rows, and of unrelated ones
_RATIO_FORMAT = ColumnFormat("number", decimals=5)  # of the logarithm of a ratio


@dataclass(frozen=True)
class DifferencedColumn:
    """The model draws the change under the column's own name, and a fixed column `first_name`."""

    name: str
    column_format: ColumnFormat
    is_relative: bool  # then a change is the logarithm of a ratio
    low: float
    high: float

    @property
    def first_name(self) -> str:
        return _name_first_value(self.name)

    def integrate(self, frame: pl.DataFrame, offsets: Ints) -> pl.Series:
        """The values, reflected at their bounds. Each group's rows start at one of `offsets`."""
        changes, first = to_floats(frame[self.name]), to_floats(frame[self.first_name])
        sums = np.nancumsum(changes)
        sums -= np.repeat(sums[offsets[:-1]], np.diff(offsets))
        values = first * np.exp(sums.clip(-50, 50)) if self.is_relative else first + sums
        low, high, step = self.low, self.high, self.column_format.step
        if self.is_relative:
            values = np.minimum(values, high**2 / np.maximum(values, 1e-300))
        else:
            values = np.minimum(np.maximum(values, 2 * low - values), 2 * high - values)
        values = np.round(values.clip(low, high) / step) * step + 0 * changes
        return to_typed_series(self.name, values, self.column_format)


@dataclass(frozen=True)
class Differencing:
    """`siblings` has the changes and the first values as fields, with these encodings."""

    siblings: Siblings
    columns: tuple[DifferencedColumn, ...]
    encodings: Mapping[str, Bins]
    margins: Mapping[str, OneWayMarginal]


def integrate_columns(
    columns: Sequence[DifferencedColumn], frame: pl.DataFrame, offsets: Ints
) -> pl.DataFrame:
    values = [column.integrate(frame, offsets) for column in columns]
    return frame.with_columns(values).drop(column.first_name for column in columns)


def difference_slow_columns(
    session: PrivateSession,
    siblings: Siblings,
    encodings: Mapping[str, Encoding],
    margins: Mapping[str, OneWayMarginal],
) -> Differencing:
    """Find which of the varying `encodings` move slowly, and measure their changes."""
    slow = _find_slow_columns(session, siblings, encodings, margins)
    fields: dict[str, Expr] = {}
    configs: dict[str, HistogramConfig] = {}
    for name, bins in slow.items():
        value, step, (low, high) = field(name), bins.column_format.step, bins.bounds
        first = per_person("max", where(position(), np.nan, value)).fill(per_person("mean", value))
        first_name, ratio_name = _name_first_value(name), _name_ratio(name)
        fields |= {first_name: first, name: _build_change(value, value)}
        configs[first_name] = HistogramConfig(field(first_name), step, low, high)
        configs[name] = HistogramConfig(value, step, low - high, high - low)
        if low >= 0:
            fields[ratio_name] = _build_change(where(value > 0, call("log", value), np.nan), value)
            configs[ratio_name] = HistogramConfig(field(ratio_name), _RATIO_FORMAT.step)
    if not slow:
        return Differencing(siblings, (), {}, {})
    siblings = siblings.derive(fields)
    rho = session.budget.rho_left * min(_HISTOGRAM_WEIGHT * len(slow), _HISTOGRAM_SHARE)
    histograms = measure_histograms(session, configs, rho, siblings.view)

    columns, binned = [], {}
    for name, bins in slow.items():
        declared, first_name = ColumnSchema(missing=bins.has_missing), _name_first_value(name)
        complete = ColumnSchema(missing=False)
        binned[first_name] = make_bins(
            first_name, bins.column_format, histograms[first_name], complete
        )
        binned[name] = make_bins(name, bins.column_format, histograms[name], declared)
        is_relative = False
        if ratios := histograms.get(_name_ratio(name)):
            relative = make_bins(name, _RATIO_FORMAT, ratios, declared)
            if is_relative := _is_better_coded(relative[0], binned[name][0], bins):
                binned[name], siblings = relative, siblings.derive({name: field(_name_ratio(name))})
        columns.append(DifferencedColumn(name, bins.column_format, is_relative, *bins.bounds))
    return Differencing(
        siblings,
        tuple(columns),
        {name: bins for name, (bins, _) in binned.items()},
        {name: margin for name, (_, margin) in binned.items()},
    )


def _build_change(level: Expr, value: Expr) -> Expr:
    """Missing only where `value` is. A first row repeats the second row's change."""
    change = level - lag(level)
    return where(position(), change, lag(change, -1)).fill(0) + value * 0


def _name_first_value(name: str) -> str:
    return f"\0first {name}"


def _name_ratio(name: str) -> str:
    return f"\0ratio {name}"


def _find_slow_columns(
    session: PrivateSession,
    siblings: Siblings,
    encodings: Mapping[str, Encoding],
    margins: Mapping[str, OneWayMarginal],
) -> dict[str, Bins]:
    flags = {
        name: (bins, flag)
        for name, bins in encodings.items()
        if isinstance(bins, Bins) and _is_scale(bins)
        if (flag := _build_near_flag(bins, margins[name])) is not None
    }
    if not flags:
        return {}
    view = siblings.derive({name: flag for name, (_, flag) in flags.items()}).view
    rho, slow = _TEST_SHARE * session.budget.rho_left / len(flags), {}
    requests = [(Count((Axis(field(n), 2),), (*view, Where(field(n) >= 0))), rho) for n in flags]
    for name, noisy in zip(flags, session.measure(requests, _PURPOSE), strict=True):
        excess = float(noisy.values[1] - _MIN_NEAR_FRACTION * noisy.values.sum())
        if is_significant(excess, noisy.sigma, UNDECIDED_Z):
            slow[name] = flags[name][0]
    return slow


def _is_scale(bins: Bins) -> bool:
    """Whether sums of changes are valid values, which those of a list of prices are not."""
    is_list = bins.lows == bins.highs and np.diff(bins.lows).max(initial=0) > 1
    return bins.ordered_size >= _MIN_LEVELS and not (is_list or bins.column_format.is_temporal)


def _build_near_flag(bins: Bins, margin: OneWayMarginal) -> Expr | None:
    """Whether a row's value is near the previous one; None if unrelated values often are."""
    shares = margin.counts[: bins.ordered_size].clip(1e-9)
    shares = shares / shares.sum()
    ranks = np.cumsum(shares) - shares / 2
    is_near = np.abs(ranks - ranks[:, None]) < _NEAR_RANKS
    is_near |= np.abs(np.subtract.outer(*[np.arange(len(shares))] * 2)) <= 1
    if shares @ is_near @ shares >= _MAX_CHANCE_FRACTION:
        return None
    level = cut(field(bins.name), bins.edges)
    steps, distance = (call("abs", x - lag(x)) for x in (level, lookup(level, ranks)))
    return call("maximum", steps <= 1, distance < _NEAR_RANKS) + steps * 0


def _is_better_coded(ratios: Bins, differences: Bins, values: Bins) -> bool:
    """Whether a value is likelier under the ratios, whose step is in proportion to the value."""

    def compute_entropy(bins: Bins, min_width: float) -> float:
        widths = (np.subtract(bins.highs, bins.lows) + 1) * bins.column_format.step
        shares = np.array(bins.shares).clip(1e-12)
        return float(shares @ np.log(np.maximum(widths, min_width) / shares))

    step = values.column_format.step
    midpoints = np.maximum(np.add(values.lows, values.highs) / 2, 1) * step
    log_value = float(np.array(values.shares) @ np.log(midpoints))
    relative = compute_entropy(ratios, step / np.exp(log_value)) + log_value
    return relative < compute_entropy(differences, step)
