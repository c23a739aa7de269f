"""The distributions of numbers and dates: histograms, with their spikes, steps and patterns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.bins import make_bins
from incrowd.inference.cycles import measure_cycles
from incrowd.inference.gaps import probe_gaps
from incrowd.inference.histograms import (
    AdaptiveHistogram,
    HistogramConfig,
    HistogramRounds,
    HistogramTree,
)
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.inference.rounding import measure_rounding
from incrowd.inference.session import Session
from incrowd.inference.spikes import SpikeFinder, round_key
from incrowd.inference.top_codes import find_top_codes
from incrowd.spec.column_formats import MAX_DECIMALS, SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.encodings import Bins
from incrowd.spec.expressions import Expr, call
from incrowd.spec.patterns import Pattern
from incrowd.spec.schema import ColumnSchema

_TOP_CODE_FRACTION = 0.35  # of the reserve
_MAX_TOP_CODE_FRACTION = 0.6  # of what is left of it
_YEARS = (1900, 1940, 1960, 1980, 2000, 2010, 2020, 2030, 2040, 2100)
_GAP_FRACTION = 0.12  # of the budget
_MIN_LIST_GAP = 3  # steps: the median distance between the values of a list
_MIN_LIST_SIZE = 8  # values, unless the column is named like a code
_MIN_LIST_COVERAGE = 0.4  # of the rows, by the values found, for the others to be snapped to them
_OWN_RESERVE_FRACTION = 0.25  # of the budget, where the caller gives no reserve


@dataclass(frozen=True)
class NumericColumn:
    value: Expr
    column_format: ColumnFormat
    declared: ColumnSchema = ColumnSchema()  # noqa: RUF009 (it is frozen)
    weight: float = 1.0
    has_pattern: bool = True  # False skips what only sampling needs, and keeps a date's resolution
    is_year: bool = False  # likely, by its name
    is_code: bool = False  # likely; it is then left out rather than interpolated

    @property
    def config(self) -> HistogramConfig:
        low, high = self.declared.min, self.declared.max
        if self.column_format.kind == "time":
            low, high = low or 0, SECONDS_PER_DAY - 1 if high is None else high
        edges: tuple[float, ...] = _YEARS if self.is_year else ()
        if self.column_format.kind in ("date", "datetime"):
            edges = tuple(datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in _YEARS)
        return HistogramConfig(self.value, self.column_format.step, low, high, self.weight, edges)

    @property
    def key(self) -> Expr:
        """The value with every digit that a release may keep."""
        step, decimals = self.column_format.step, self.declared.decimals
        clamped = self.value.clip(*self.config.limits)
        if self.column_format.is_temporal:
            return call("round", clamped / step) * step
        if decimals is None:
            decimals = 0 if self.declared.kind == "integer" else MAX_DECIMALS
        return round_key(clamped, decimals)


def infer_numbers(
    session: Session,
    columns: Mapping[str, NumericColumn],
    people: float,
    rho: float,
    delta: float = 0.0,
    reserve: Session | None = None,
) -> dict[str, tuple[Bins, OneWayMarginal]]:
    """Spends at most `rho`, `delta` and the budget of `reserve`, which is for finding spikes.

    The result lacks the columns of codes that too few people share.
    """
    if not columns:
        return {}
    if reserve is None:
        reserve = session.allocate(_OWN_RESERVE_FRACTION * rho)
        rho *= 1 - _OWN_RESERVE_FRACTION
    total_weight = sum(column.weight for column in columns.values())
    budgets = {name: rho * column.weight / total_weight for name, column in columns.items()}
    formats = {name: column.column_format for name, column in columns.items()}
    keys = {name: column.key for name, column in columns.items()}
    trees = {name: HistogramTree(column.config, keys[name]) for name, column in columns.items()}
    finder = SpikeFinder(reserve, trees, budgets, people, delta)
    rounds = HistogramRounds(session.allocate((1 - _GAP_FRACTION) * rho), trees)
    rounds.start()
    finder.count_buckets()
    rounds.recount(finder.search_peaks(list(trees), is_screening=True))

    detailed = {
        n: t for n, t in trees.items() if columns[n].has_pattern or not formats[n].is_temporal
    }
    fixed = [name for name in columns if columns[name].declared.decimals is not None]
    patterns: dict[str, Pattern] = {}
    for name, rounding in measure_rounding(reserve, detailed, formats, budgets, fixed).items():
        formats[name] = replace(formats[name], multiple=formats[name].multiple * rounding.multiple)
        trees[name].coarsen(rounding.multiple)
        if rounding.heaping:
            patterns[name] = rounding.heaping
    dated = {
        name: tree
        for name, tree in detailed.items()
        if formats[name].kind in ("date", "datetime") and formats[name].resolution != "month"
    }
    patterns |= measure_cycles(reserve, dated, budgets)

    amounts = {name: tree for name, tree in trees.items() if not formats[name].is_temporal}
    rounds.recount(finder.search_sparse(list(amounts)))
    top_code_rho = min(
        _TOP_CODE_FRACTION * reserve.budget.rho, _MAX_TOP_CODE_FRACTION * reserve.budget.rho_left
    )
    find_top_codes(reserve, amounts.values(), people, top_code_rho)
    while names := rounds.refine():
        rounds.recount(finder.search_peaks(names, is_screening=False))

    probe_gaps(session, trees.values(), people, _GAP_FRACTION * rho)

    codes = finder.find_sparse_codes([name for name in amounts if columns[name].is_code])
    binned = {}
    for name, tree in trees.items():
        histogram = tree.build_histogram()
        if name in finder.sparse | codes and _is_value_list(histogram, name in codes):
            histogram = _snap_to_values(histogram)
        elif name in codes:
            continue
        column_format = _widen_decimals(formats[name], tuple(tree.spikes))
        declared = columns[name].declared
        binned[name] = make_bins(name, column_format, histogram, declared, patterns.get(name))
    return binned


def _list_values(histogram: AdaptiveHistogram) -> tuple[Floats, Floats]:
    """The single values that are known, and their people."""
    is_single = histogram.lows == histogram.highs
    values = np.r_[histogram.lows[is_single], histogram.spikes]
    return values, np.r_[histogram.counts[is_single], histogram.spike_counts].clip(0)


def _is_value_list(histogram: AdaptiveHistogram, is_code: bool) -> bool:
    """Whether the known values can stand for a sparse column's others. 0 is no evidence."""
    values, counts = _list_values(histogram)
    known, unknown = (
        counts[values != 0].sum(),
        histogram.counts[histogram.lows < histogram.highs].sum(),
    )
    if known <= _MIN_LIST_COVERAGE * (known + unknown):
        return False
    is_long = len(values) >= _MIN_LIST_SIZE
    return is_code or bool(is_long and np.median(np.diff(np.sort(values))) >= _MIN_LIST_GAP)


def _snap_to_values(histogram: AdaptiveHistogram) -> AdaptiveHistogram:
    """Give the people of wide intervals the nearest known values."""
    lows, highs, counts = histogram.lows, histogram.highs, histogram.counts
    (values, known), is_single = _list_values(histogram), lows == highs
    variances = np.r_[histogram.variances[is_single], histogram.spike_variances]
    for index in np.flatnonzero(~is_single):
        distances = np.maximum(lows[index] - values, values - highs[index]).clip(0)
        is_nearest = distances == distances.min()
        known = known + is_nearest * counts[index] / is_nearest.sum()
        variances = variances + is_nearest * histogram.variances[index] / is_nearest.sum()
    order, empty = np.argsort(values), np.empty(0)
    return replace(
        histogram,
        lows=empty,
        highs=empty,
        counts=empty,
        variances=empty,
        spikes=values[order],
        spike_counts=known[order],
        spike_variances=variances[order],
    )


def _widen_decimals(column_format: ColumnFormat, spikes: tuple[float, ...]) -> ColumnFormat:
    """The same step, with the decimal places that the spikes need."""
    if column_format.is_temporal:
        return column_format
    decimals = column_format.decimals
    while decimals < MAX_DECIMALS and any(
        round(spike, decimals) != round(spike, MAX_DECIMALS) for spike in spikes
    ):
        decimals += 1
    if decimals == column_format.decimals:
        return column_format
    multiple = column_format.multiple * 10 ** (decimals - column_format.decimals)
    return replace(column_format, kind="number", decimals=decimals, multiple=multiple)
