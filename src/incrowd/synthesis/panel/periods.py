"""The periods that a panel's time column may use, which are in use, and their numbers of people.

Where each period's count is significant, one histogram answers both. In a sparse log it is mostly
noise, so activity is modelled as a level for each block of periods times a factor for each cycle.
"""

import math
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.fft import dct, idct
from scipy.ndimage import find_objects, label, uniform_filter1d

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.session import Measurement
from incrowd.errors import Refusal
from incrowd.inference.change_points import find_start
from incrowd.inference.noisy_counts import PROBABLE_Z, SIGNIFICANT_Z, UNDECIDED_Z, is_significant
from incrowd.spec.column_formats import SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.encodings import Categories
from incrowd.spec.expressions import Expr, call, constant, cut, lag, lookup, where
from incrowd.spec.periods import PERIODS, Period
from incrowd.spec.queries import Axis, Count, Stack, SumByCell
from incrowd.spec.views import Group, Sort, Where
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.notes import describe_omitted_rows

MAX_PERIODS, _MAX_CANDIDATES = 5_000, 60_000
_CLOCK_FIELDS = ((3600, 24), (60, 60), (1, 60))  # (seconds in a unit, units in a cycle)
# Fractions of the budget of `select_periods`. Only a sparse log pays the last four.
_GRID_SHARE, _HISTOGRAM_SHARE, _ROW_COUNT_SHARE = 0.05, 0.075, 0.015
_ENDPOINT_SHARE, _CYCLE_SHARE, _BLOCK_SHARE, _TOTAL_SHARE = 0.14, 0.025, 0.06, 0.01
_BLOCK_Z_SCORE = 8.0  # of an average block's count
_PERIOD_Z = SIGNIFICANT_Z + 0.7  # for one among thousands of candidates
_RATIOS, _RATIO_ERROR = np.r_[0, 2 ** np.arange(-1, 10, 0.5)], 0.15
_MIN_LOG_LIKELIHOOD_RATIO = 8.0
_OMISSION_Z = 3.5


@dataclass(frozen=True)
class PeriodGrid:
    index: Expr  # of a row's candidate in `times`; missing or out of range if it has none
    times: list[float] | list[str]
    column_format: ColumnFormat

    def list_cycles(self) -> list[Ints]:
        """Each candidate's phase in each calendar cycle that may modulate activity."""
        if not self.column_format.is_ordered:
            return []
        if not self.column_format.is_temporal:
            return [np.arange(len(self.times)) % 7]  # the numbers may count days
        seconds = np.array(self.times, np.int64)
        if np.diff(seconds).min(initial=2**62) > SECONDS_PER_DAY:
            return []
        days = (seconds // SECONDS_PER_DAY).astype("datetime64[D]")
        months = days.astype("datetime64[M]")
        is_month_end = (days + np.timedelta64(1, "D")).astype("datetime64[M]") > months
        day_of_month = np.where(is_month_end, 30, (days - months).astype(int))
        is_daily = len(np.unique(days)) == len(days)
        return [days.astype(int) % 7, day_of_month if is_daily else seconds // 3600 % 24]


@dataclass(frozen=True)
class SelectedPeriods:
    times: tuple[float | str, ...]
    column_format: ColumnFormat
    axis: Axis
    presence: Floats  # noisy people in each period


def select_periods(context: SynthesisContext, rho: float) -> SelectedPeriods:
    """Spends a fraction of `rho`, which is larger for a sparse log."""
    grid = _build_grid(context, _GRID_SHARE * rho)
    size = len(grid.times)
    histogram = _count_people(
        context, grid, np.arange(size), context.population.cap, _HISTOGRAM_SHARE * rho
    )
    counts, stddev = histogram.values, histogram.sigma + 0.1
    is_used = is_significant(counts, histogram.sigma, _PERIOD_Z)
    row_counts = _count_rows(context, grid, is_used, _ROW_COUNT_SHARE * rho)
    is_dense = (
        is_used.any() and np.quantile(counts[is_used], 0.1) > (_PERIOD_Z + UNDECIDED_Z) * stddev
    )
    if is_dense and row_counts.values[2] < PROBABLE_Z * row_counts.sigma:
        presence = np.maximum(smooth_series(counts[is_used], stddev**2), stddev / 4)
    else:
        presence = _estimate_sparse_presence(context, grid, histogram, rho)
        is_used = presence > 0
        presence = presence[is_used]
        row_counts = _count_rows(context, grid, is_used, _ROW_COUNT_SHARE * rho)
    _require_period_count(context.config.time or "", int(is_used.sum()), MAX_PERIODS)
    axis = Axis(_renumber_periods(grid, is_used), int(is_used.sum()))
    context.notes.extend(_list_omissions(context, row_counts))
    return SelectedPeriods(tuple(compress(grid.times, is_used)), grid.column_format, axis, presence)


def smooth_series(series: Floats, variance: float) -> Floats:
    """A Wiener filter for noise of `variance`, which preserves seasons and spikes."""
    coefficients = dct(series, norm="ortho")
    power = np.maximum(uniform_filter1d(coefficients**2, 7), coefficients**2 / 4)
    return idct(coefficients * np.maximum(1 - variance / (power + 1e-300), 0), norm="ortho")


def assign_blocks(weights: Floats, block_count: float) -> Ints:
    """Number consecutive periods by block, with about equal `weights` in each of the blocks."""
    midpoints = (np.cumsum(weights) - weights / 2) / weights.sum()
    return np.unique(np.floor(midpoints * max(round(block_count), 1)), return_inverse=True)[1]


def _build_grid(context: SynthesisContext, rho: float) -> PeriodGrid:
    """Spends `rho` only if the periods are shorter than a day."""
    encoding = context.encodings[context.config.time or ""]
    column_format, name = encoding.column_format, context.config.period
    if name and column_format.kind not in ("date", "datetime"):
        raise Refusal(f"`period=` needs dates, but {encoding.name!r} does not seem to hold dates.")
    if not (encoding.values if isinstance(encoding, Categories) else encoding.levels):
        raise Refusal(f"The `time=` column {encoding.name!r} seems to have no values.")
    if isinstance(encoding, Categories):
        if encoding.has_other:
            raise Refusal(
                f"Some periods of {encoding.name!r} have too few people to be named. List its "
                "values, in order, in a schema."
            )
        return PeriodGrid(encoding.value, list(encoding.values), column_format)

    # The inferred range may lack thin tails, so it is extended by its width on each side.
    low, high = encoding.bounds
    declared, margin = context.schema[encoding.name], high - low + 2 * column_format.step
    low = low - margin if declared.min is None else declared.min
    high = high + margin if declared.max is None else declared.max
    period = Period(column_format.step)
    if name or (column_format.is_temporal and column_format.resolution == "month"):
        period = PERIODS[name or "month"]
    if name:
        column_format = replace(column_format, kind="date", resolution="day")
    if column_format.is_temporal and (step := period.mean_length) < SECONDS_PER_DAY:
        offsets = _find_times_of_day(context, encoding.value, step, rho)
        _require_period_count(encoding.name, len(offsets) * (high - low) / SECONDS_PER_DAY)
        days = np.arange(low // SECONDS_PER_DAY, high // SECONDS_PER_DAY + 1)
        times = np.add.outer(days * SECONDS_PER_DAY, offsets).ravel()
        times = times[(times > low - step) & (times <= high)] if len(times) > 1 else times
        index = cut(encoding.value, times) - 1
        index = where(encoding.value - lookup(index, times) < step, index, -1)
        return PeriodGrid(index, times.tolist() or [low], column_format)
    # A date belongs to the period that contains it, and a plain number to the nearest step.
    offset = 0 if column_format.is_temporal else period.length / 2
    first, last = period.compute_index([low, high + offset]).tolist()
    _require_period_count(encoding.name, last - first)
    times = period.compute_start(np.arange(first, last + 1))
    index = period.build_index(encoding.value + offset) - first
    return PeriodGrid(index, times.tolist(), column_format)


def _require_period_count(name: str, count: float, limit: int = _MAX_CANDIDATES) -> None:
    if count > limit:
        raise Refusal(
            f"{name!r} seems to span more than {MAX_PERIODS:,} periods. Sum the rows into longer "
            "ones with `period=` day, week or month."
        )


def _select_active_phases(histogram: Measurement) -> Bools:
    """All phases of a cycle, unless the significant ones hold nearly all of the people."""
    counts, stddev = histogram.values, histogram.sigma + 0.1
    for z_threshold in (SIGNIFICANT_Z, UNDECIDED_Z):
        is_active = counts > z_threshold * stddev
        rest, rest_stddev = counts[~is_active].sum(), stddev * math.sqrt(np.sum(~is_active))
        uniform_rest = counts.sum() * np.mean(~is_active)
        if rest < min(2.5 * rest_stddev, uniform_rest - SIGNIFICANT_Z * rest_stddev):
            return is_active
    return np.ones(len(counts), bool)


def _find_times_of_day(context: SynthesisContext, seconds: Expr, step: float, rho: float) -> Floats:
    """Seconds after midnight, for each combination of an hour, a minute and a second in use."""
    clock_fields = [(unit, size) for unit, size in _CLOCK_FIELDS if unit >= step]
    phases = [
        Axis(call("modulo", call("floor", seconds / unit), size), size)
        for unit, size in clock_fields
    ]
    requests = [(Count((phase,)), rho / len(phases)) for phase in phases]
    offsets = np.zeros(1)
    for (unit, _), noisy in zip(
        clock_fields, context.session.measure(requests, "periods"), strict=True
    ):
        offsets = np.add.outer(offsets, unit * np.flatnonzero(_select_active_phases(noisy))).ravel()
    return offsets


def _renumber_periods(grid: PeriodGrid, is_used: Bools) -> Expr:
    return lookup(grid.index, np.where(is_used, np.cumsum(is_used) - 1, np.nan))


def _count_people(
    context: SynthesisContext, grid: PeriodGrid, cells: Ints, cap: float, rho: float
) -> Measurement:
    """Person-periods in each cell of candidates (-1: none), at an L2 sensitivity of about √cap."""
    axis = Axis(lookup(grid.index, cells), int(cells.max()) + 1)
    view = (Group((grid.index,)),)
    query = SumByCell(Stack((constant(1),)), min(cap, axis.size) ** 0.5, view, cells=axis)
    [noisy] = context.session.measure([(query, rho)], "periods")
    return Measurement(noisy.values.ravel(), noisy.sigma)


def _estimate_sparse_presence(
    context: SynthesisContext, grid: PeriodGrid, histogram: Measurement, rho: float
) -> Floats:
    """People in each candidate period, and 0 in those that are not in use."""
    session, size = context.session, len(grid.times)
    is_peak = is_significant(histogram.values, histogram.sigma, _PERIOD_Z + 0.5)
    first = find_start(session, grid.index, size, _ENDPOINT_SHARE * rho / 2)
    last = (
        size - 1 - find_start(session, grid.index * -1 + size - 1, size, _ENDPOINT_SHARE * rho / 2)
    )
    weights = np.zeros(size)
    weights[min(first, last) : max(first, last) + 1] = 1
    for phases in grid.list_cycles():
        weights *= _estimate_cycle(context, grid, phases, weights, _CYCLE_SHARE * rho)[phases]
    is_candidate = weights > 0

    view = (Where(lookup(grid.index, is_candidate | is_peak)), Group((grid.index,)))
    query = Count((Axis(constant(0), 1),), view, min(context.population.cap, size))
    [noisy_total] = session.measure([(query, _TOTAL_SHARE * rho)], "periods")
    total = max(float(noisy_total.values[0]), context.population.people / 2)

    # With cap=1 each person has unit length, which gives the shape at the least relative noise.
    signal = context.population.people * math.sqrt(
        2 * _BLOCK_SHARE * rho * total / context.population.people
    )
    blocks = np.full(size, -1)
    blocks[is_candidate] = assign_blocks(weights[is_candidate], signal / _BLOCK_Z_SCORE)
    levels = _count_people(context, grid, blocks, 1, _BLOCK_SHARE * rho)
    exposures = np.bincount(blocks[is_candidate], weights[is_candidate])
    rates = np.maximum(levels.values, levels.sigma / 2) / exposures * ~_detect_gaps(levels)
    presence = weights * rates[blocks]
    presence *= total / presence.sum()

    is_used = presence > 0
    presence[is_used] = _apply_residuals(
        presence[is_used], histogram.values[is_used], histogram.sigma
    )
    presence = np.where(is_peak & ~is_used, histogram.values, presence)
    return presence * total / presence.sum()


def _apply_residuals(expected: Floats, counts: Floats, stddev: float) -> Floats:
    """Each period's posterior mean, or 0 where it is probably empty.

    The prior on count / expected is fitted by EM, and used only if it beats the ratio 1 clearly.
    """
    means = np.outer(expected, _RATIOS)
    variances = stddev**2 + 0.01 + (_RATIO_ERROR * means) ** 2
    log_densities = -((counts[:, None] - means) ** 2 / variances + np.log(variances)) / 2
    densities = np.exp(log_densities - log_densities.max(1, keepdims=True))
    prior = np.where(_RATIOS == 1, 1.0, 0.02)
    for _ in range(100):
        posterior = densities * prior
        posterior /= posterior.sum(1, keepdims=True)
        prior = posterior.mean(0) + 1e-12
    null = densities[:, _RATIOS == 1] + 1e-300
    if np.log(densities @ prior).sum() - np.log(null).sum() < _MIN_LOG_LIKELIHOOD_RATIO:
        return expected
    estimates = means + (counts[:, None] - means) * (1 - stddev**2 / variances)
    is_empty = (posterior[:, 0] > 0.8) & (posterior[:, 0] > posterior[:, 0].min())
    return np.maximum((posterior * estimates).sum(1), expected / 50) * ~is_empty


def _estimate_cycle(
    context: SynthesisContext, grid: PeriodGrid, phases: Ints, weights: Floats, rho: float
) -> Floats:
    """A factor for each phase: 0 if it is inactive, else shrunk towards 1 (James-Stein)."""
    exposures = np.bincount(phases, weights)
    view = (Where(lookup(grid.index, weights) > 0),)
    query = Count((Axis(lookup(grid.index, phases), len(exposures)),), view)
    [noisy] = context.session.measure([(query, rho)], "periods")
    is_active = exposures > 0
    is_active[is_active] = _select_active_phases(Measurement(noisy.values[is_active], noisy.sigma))
    counts, exposures = noisy.values[is_active], exposures[is_active]
    expected = max(float(counts.sum()), noisy.sigma) * exposures / exposures.sum()
    chi_square = np.sum((counts - expected) ** 2) / noisy.sigma**2
    null_chi_square = len(counts) + math.sqrt(2 * len(counts))
    shrinkage = 1 - null_chi_square / max(chi_square, null_chi_square)
    factors = np.zeros(len(is_active))
    factors[is_active] = np.maximum(1 + (counts / expected - 1) * shrinkage, 0.05)
    return factors


def _detect_gaps(levels: Measurement) -> Bools:
    """Runs of blocks that are consistent with no people, and far below the blocks on both sides."""
    z_scores = levels.values / (levels.sigma + 0.1)
    is_gap = np.zeros(len(z_scores), bool)
    for (run,) in find_objects(label(z_scores < PROBABLE_Z)[0]):
        inside, scale = z_scores[run].mean(), (run.stop - run.start) ** -0.5
        flanks = z_scores[max(run.start - 2, 0) : run.start], z_scores[run.stop : run.stop + 2]
        outside = min(flank.max(initial=0) for flank in flanks)
        is_gap[run] = inside < min(PROBABLE_Z * scale, outside / 6) and outside - inside > 6 * scale
    return is_gap


def _count_rows(
    context: SynthesisContext, grid: PeriodGrid, is_used: Bools, rho: float
) -> Measurement:
    """Rows that are kept, repeat a person's period, lie in no used period, or have no time."""
    period = _renumber_periods(grid, is_used)
    time = context.encodings[context.config.time or ""].value
    outcome = where(period >= 0, lag(period).equals(period), call("is_missing", time) + 2)
    query = Count((Axis(outcome, 4),), (Sort((period,)),), context.population.cap)
    return context.session.measure([(query, rho)], "rows left out")[0]


def _list_omissions(context: SynthesisContext, row_counts: Measurement) -> tuple[str, ...]:
    name = context.config.time
    reasons = {
        1: "they repeat a person's period, and only `period=` adds such rows up",
        2: f"too few people share their periods of {name!r}",
        3: f"their {name!r} is missing or unreadable",
    }
    if context.config.period:
        del reasons[1]
    total = row_counts.values.clip(0).sum()
    return tuple(
        describe_omitted_rows(count, total, reason)
        for outcome, reason in reasons.items()
        if is_significant(count := row_counts.values[outcome], row_counts.sigma, _OMISSION_Z)
    )
