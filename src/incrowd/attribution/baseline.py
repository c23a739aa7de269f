"""The model's base rate over time: a noisy offset, and control terms that absorb its errors.

The offset is the conversion rate of people at risk, by date, weekday and time of day. It contains
the channels' own effects, and noise. Both bias a coefficient only through their covariance with
the channel's mean exposure over time, so those means enter the model as control terms (Mundlak's
device). As in a Cox model, effects then rest on comparing people at the same time, errors in the
offset are of second order, and the fit's covariance includes the base rate's uncertainty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.attribution.intensity import TimeHistogram, fit_factors, fit_ratios
from incrowd.attribution.log import EventLog
from incrowd.core.session import PrivateSession
from incrowd.inference.noisy_counts import allocate_budget
from incrowd.spec.column_formats import SECONDS_PER_DAY
from incrowd.spec.expressions import Expr, call, cut, field, per_person, where
from incrowd.spec.hazard import Baseline, ObservationWindow
from incrowd.spec.queries import Axis, Count
from incrowd.spec.views import View, Where

_PURPOSE = "base rate over time"
# The length of a day where times are numbers: of days, hours, minutes, seconds or milliseconds.
_DAY_LENGTHS = (1, 24, 1440, SECONDS_PER_DAY, 1000 * SECONDS_PER_DAY)
_MAX_DAYS = 4000
_REFINEMENT_ROUNDS, _SUBDIVISIONS = 2, 60  # from hours to minutes, and then to seconds
_MIN_PEAK_SHARE = 1 / 8  # of all conversions, for a cell to be subdivided
_MIN_BINS, _MAX_BINS = 32, 400
# The least variance of a control term, as a share of the variance of exposure between people.
_MIN_CONTROL_VARIANCE, _MIN_CONTROL_VARIANCE_IF_FLAT = 0.002, 0.03


@dataclass(frozen=True)
class TimeGrid:
    """The window as tick indices from `first` until `end`. Index 0 is the midnight before it."""

    window: ObservationWindow
    day_ticks: int  # 0 if a tick is longer than a day
    first: int
    end: int

    @classmethod
    def from_calendar(cls, window: ObservationWindow, day_length: float) -> TimeGrid:
        first = int(window.start % day_length / window.tick)
        end = first + round((window.end - window.start) / window.tick)
        return cls(window, int(day_length / window.tick + 1e-6), first, end)

    def to_index(self, time: Expr) -> Expr:
        return call("floor", (time - self.window.start) / self.window.tick + (self.first + 0.5))

    def to_time(self, indices: Floats) -> Floats:
        return self.window.start + (indices - self.first) * self.window.tick


@dataclass(frozen=True)
class TimePartition:
    """Cells between `edges`, in ticks. If `is_cyclic`, they repeat after the last edge."""

    grid: TimeGrid
    edges: Floats
    is_cyclic: bool

    def make_axis(self, time: Expr) -> Axis:
        """The cells. If they do not repeat, one more precedes them, for all earlier times."""
        index = self.grid.to_index(time)
        if not self.is_cyclic:
            return Axis(cut(index, self.edges), len(self.edges))
        is_inside = (index >= self.grid.first) * (index < self.grid.end)
        cell = cut(call("modulo", index, self.edges[-1]), self.edges) - 1
        return Axis(where(is_inside, cell, -1), len(self.edges) - 1)

    def make_histogram(self, counts: Floats, stddev: float, indices: Floats) -> TimeHistogram:
        """From noisy counts along `make_axis`, for the intervals that hold `indices`."""
        if self.is_cyclic:
            return TimeHistogram(self.find_cells(indices), counts, stddev)
        return TimeHistogram(self.find_cells(indices), counts[1:], stddev, max(counts[0], 0.0))

    def find_cells(self, indices: Floats) -> Ints:
        indices = indices % self.edges[-1] if self.is_cyclic else indices
        return np.searchsorted(self.edges, indices, "right") - 1

    def list_knots(self) -> Floats:
        """Every edge in the window, and the window's ends."""
        cycle_starts = np.arange(0, self.grid.end, self.edges[-1]) if self.is_cyclic else [0]
        knots = np.add.outer(cycle_starts, self.edges)
        return np.unique(knots.clip(self.grid.first, self.grid.end))

    def count_ticks(self) -> Floats:
        knots = self.list_knots()
        return np.bincount(self.find_cells(knots[:-1]), np.diff(knots), len(self.edges) - 1)


def find_daily_cycle(
    session: PrivateSession,
    log: EventLog,
    window: ObservationWindow,
    conversions: View,
    rho: float,
) -> tuple[TimeGrid, TimePartition | None]:
    """The time grid, and cells of the day if conversions depend on the time of day.

    Peaks are subdivided, as sales that are booked at one second must be ordered against touches
    in the same hour. Each round costs `rho`, and a log with no daily cycle takes one.
    """
    lengths = (SECONDS_PER_DAY,) if log.time_format.is_temporal else _DAY_LENGTHS
    grids = [TimeGrid.from_calendar(window, length) for length in lengths]
    grids = [g for g in grids if 1 < (g.end - g.first) / max(g.day_ticks, 1e-9) <= _MAX_DAYS]
    default_grid = grids[0] if grids else TimeGrid(window, 0, 0, round(window.ticks))
    candidates = [
        TimePartition(grid, _subdivide(0, grid.day_ticks, 24), is_cyclic=True)
        for grid in grids
        if grid.day_ticks > 1
    ]
    if not candidates:
        return default_grid, None

    def measure_ratios(partition: TimePartition, cost: float) -> Floats:
        query = Count((partition.make_axis(log.time),), conversions)
        [noisy] = session.measure([(query, cost)], _PURPOSE)
        return fit_ratios(noisy.values, partition.count_ticks(), noisy.sigma, is_sample=True)

    fits = [(one, measure_ratios(one, rho / len(candidates))) for one in candidates]
    partition, ratios = max(fits, key=lambda fit: fit[1].std())
    if not np.ptp(ratios):
        return default_grid, None
    hours = partition.edges
    for _ in range(_REFINEMENT_ROUNDS):
        edges, widths = partition.edges, np.diff(partition.edges)
        is_peak = (ratios * widths > _MIN_PEAK_SHARE * (ratios @ widths)) & (widths > 1)
        if not is_peak.any():
            break
        parts = [_subdivide(edges[i], edges[i + 1], _SUBDIVISIONS) for i in np.flatnonzero(is_peak)]
        partition = replace(partition, edges=np.union1d(edges, np.concatenate(parts)))
        ratios = measure_ratios(partition, rho)
        edges = np.union1d(hours, partition.edges[1:-1][np.diff(ratios) != 0])
        ratios = ratios[partition.find_cells(edges[:-1])]
        partition = replace(partition, edges=edges)
    return partition.grid, partition


def _subdivide(low: float, high: float, part_count: int) -> Floats:
    return np.unique(np.linspace(low, high, part_count + 1).round())


def make_weekdays(grid: TimeGrid) -> TimePartition | None:
    if not 0 < 14 * grid.day_ticks <= grid.end - grid.first:
        return None
    return TimePartition(grid, np.arange(8.0) * grid.day_ticks, is_cyclic=True)


def make_date_bins(grid: TimeGrid, max_bins: float) -> TimePartition:
    """Bins of whole days, or of a day halved repeatedly."""
    unit = max(grid.day_ticks, 1)
    units = (grid.end - grid.first) / max_bins / unit
    width = max(unit * (math.ceil(units) if units > 1 else 2 ** math.ceil(math.log2(units))), 1)
    edges = np.arange(grid.first // width, grid.end / width + 1) * width
    return TimePartition(grid, np.unique(edges.round().clip(grid.first, grid.end)), is_cyclic=False)


def estimate_baseline(
    session: PrivateSession,
    log: EventLog,
    window: ObservationWindow,
    touch_count: float,
    spreads: Floats,
    has_trend: bool,
) -> tuple[Baseline, Floats]:
    """The baseline, and the slopes of each channel's mean exposure on its terms but the first.

    `spreads` are the exposures' standard deviations. This spends a few hundredths of the
    budget. Without `has_trend`, only the cycles are kept.
    """
    cost = allocate_budget(session.budget.rho_left, 1, math.sqrt(log.converters) / 3, 0.015)
    conversions = _select_conversions_at_risk(log)
    grid, hours = find_daily_cycle(session, log, window, conversions, 1.5 * cost)
    max_bins = np.clip(log.converters * math.sqrt(2 * cost) / 4, _MIN_BINS, _MAX_BINS)
    dates = make_date_bins(grid, max_bins)
    partitions = [*filter(None, [hours, make_weekdays(grid)]), dates]
    period_starts = np.arange(grid.first, grid.end, window.period / window.tick).round()
    knots = np.unique(np.concatenate([period_starts, *(p.list_knots() for p in partitions)]))
    knots = knots if len(knots) > 1 else np.array([grid.first, grid.first + 1.0])
    widths = np.diff(knots)
    centers = knots[:-1] + (widths - 1) / 2

    def measure_histograms(
        selected: Sequence[TimePartition], time: Expr, view: View, *axes: Axis, cap: int = 1
    ) -> list[list[TimeHistogram]]:
        """For each cell of `axes`, a histogram over each partition."""
        queries = [Count((*axes, p.make_axis(time)), view, cap) for p in selected]
        answers = session.measure([(query, cost) for query in queries], _PURPOSE)
        tables = (
            [p.make_histogram(row, noisy.sigma, centers) for row in np.atleast_2d(noisy.values)]
            for p, noisy in zip(selected, answers, strict=True)
        )
        return [list(histograms) for histograms in zip(*tables, strict=True)]

    [histograms] = measure_histograms(partitions, log.time, conversions)
    [entries] = measure_histograms([*filter(None, [hours]), dates], field("entry"), log.view)
    entered = _compute_exposure(entries, knots, 0.0, math.inf) + 3 * entries[-1].stddev + 1
    at_risk = entered
    if log.is_once:
        exits = np.interp(centers, dates.edges, np.cumsum(np.r_[0, histograms[-1].counts]))
        at_risk = np.maximum(entered - exits, entered / 20)
    factors, weights = fit_factors(histograms, widths * at_risk, centers)
    factors[-1] = factors[-1] if has_trend else 1.0
    rates = factors.prod(axis=0)
    rates /= np.average(rates, weights=widths * at_risk)
    weights /= weights.sum()

    period_ticks = window.period / window.tick
    terms = np.column_stack([np.ones(len(centers)), (centers - grid.first) / period_ticks])
    cycles = [p for p, factor in zip(partitions[:-1], factors, strict=False) if np.ptp(factor)]
    slopes: Floats = np.zeros((1, len(spreads)))
    if has_trend or cycles:
        cap = math.ceil(np.clip(2 * touch_count / log.people, 1, 1000))
        by_channel = Axis(log.channel, len(spreads))
        touches = measure_histograms([*cycles, dates], log.time, (), by_channel, cap=cap)
        decay_rate = log.lookback_window.decay_rate * window.tick
        lifetime = log.lookback_window.lookback / window.tick + 1
        totals = np.column_stack(
            [_compute_exposure(h, knots, decay_rate, lifetime) for h in touches]
        )
        means = totals / entered[:, None] / spreads
        threshold = _MIN_CONTROL_VARIANCE if np.ptp(rates) else _MIN_CONTROL_VARIANCE_IF_FLAT
        residuals: Floats = means - terms @ _regress(means, terms, weights)
        if not has_trend:
            residuals = _average_by_phase(residuals, weights, cycles, centers)
        terms = np.hstack([terms, _extract_controls(residuals, weights, threshold)])
        slopes = _regress(means, terms, weights)[1:] * spreads
    return Baseline(grid.to_time(knots), rates, terms), slopes


def _select_conversions_at_risk(log: EventLog) -> View:
    entry = per_person("min", where(log.converts, math.nan, log.time))
    is_at_risk = log.converts * (log.time >= entry)
    if log.is_once:
        is_at_risk *= log.time <= per_person("min", where(log.converts, log.time, math.nan))
    return (Where(is_at_risk),)


def _compute_exposure(
    histograms: Sequence[TimeHistogram], knots: Floats, decay_rate: float, lifetime: float
) -> Floats:
    """The events that still count in each interval. `decay_rate` and `lifetime` are in ticks."""
    counts, earlier_count = fit_factors(histograms, np.diff(knots))[1], histograms[-1].earlier_count
    # Events before the window are taken to have come at the window's mean rate.
    knots = np.r_[0, knots - knots[0] + 1 + np.ptp(knots) * earlier_count / counts.sum()]
    centers = (knots[:-1] + knots[1:] + 1) / 2
    logs = np.log(np.r_[earlier_count, counts] + 1e-300) + decay_rate * centers
    totals = np.r_[0, np.exp(np.logaddexp.accumulate(logs) - decay_rate * knots[1:])]
    lifetime = min(lifetime, knots[-1] + 1)
    expired = np.interp(centers[1:] - lifetime, knots, totals) * math.exp(-decay_rate * lifetime)
    return np.interp(centers[1:], knots, totals) - expired


def _regress(outcomes: Floats, terms: Floats, weights: Floats) -> Floats:
    roots = np.sqrt(weights)[:, None]
    return np.linalg.lstsq(terms * roots, outcomes * roots)[0]


def _average_by_phase(
    values: Floats, weights: Floats, cycles: Sequence[TimePartition], centers: Floats
) -> Floats:
    _, phases = np.unique([p.find_cells(centers) for p in cycles], axis=1, return_inverse=True)
    sums = np.column_stack([np.bincount(phases, weights * column) for column in values.T])
    return (sums / np.bincount(phases, weights)[:, None])[phases]


def _extract_controls(residuals: Floats, weights: Floats, min_variance: float) -> Floats:
    """The principal components with more than `min_variance`, scaled to a variance of 1."""
    variances, axes = np.linalg.eigh(residuals.T * weights @ residuals)
    is_kept = variances > min_variance
    return residuals @ axes[:, is_kept] / np.sqrt(variances[is_kept])
