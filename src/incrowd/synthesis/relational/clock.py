"""The times of a group's rows: a renewal process that the calendar modulates.

Times are whole numbers of the column's steps. The first is a delay from the group's origin, and
each later one a gap from the one before. A gap's density is a product of factors (of the event
types, of the parent, of the time that is left, of the previous gap) and the calendar's intensity.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.jit import jit
from incrowd.spec.column_formats import SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.encodings import Bins
from incrowd.spec.values import to_floats, to_typed_series
from incrowd.synthesis.marginal.chain import Factor
from incrowd.synthesis.relational.proportional_fit import draw_index, stack_factors
from incrowd.synthesis.relational.siblings import MISSING, Cohort

START, GAP, TRANSITION = "\0start", "\0gap", "\0transition"
# Levels of the base-2 logarithm of a gap over the pace (the time left for each remaining row), and
# over the previous gap; and levels of the number of later rows.
MIN_PACE_OCTAVE, PACE_LEVELS = -7, 11
CHANGE_EDGES = (-3.0, -1.0, -1e-9, 1e-9, 1.0, 3.0)
REMAINING_EDGES = (1, 3)
CYCLE_SIZES = {"weekday": 7, "hour": 24, "day of month": 31}
_MAX_LOGIT_RANGE = 9.0  # in one cycle, so that on a closed day the hours still count
# A gap that the event types require may pass the window's end. The intensity there, relative to the
# mean, falls off with the distance as a fraction of the window.
_OUTSIDE_INTENSITY, _OUTSIDE_SCALE = 1e-4, 0.01
_SLACK, _NEARLY_ALL, _MIN_FIT = 2.0, 0.9999, 1e-3


@dataclass(frozen=True, eq=False)
class Calendar:
    """The steps from `low` to `high`, in cells of `cell_size` steps that have one intensity."""

    column_format: ColumnFormat
    low: int
    high: int
    cell_size: int

    @property
    def origin(self) -> int:
        return self.low - self.low % self.cell_size

    @property
    def cell_count(self) -> int:
        return (self.high - self.origin) // self.cell_size + 1

    def compute_phases(self, cycle: str, size: int) -> Ints:
        """Each cell's phase in one of CYCLE_SIZES, or else its block among `size` equal ones."""
        cells = np.arange(self.cell_count)
        if cycle not in CYCLE_SIZES:
            return cells * size // len(cells)
        steps = self.origin + cells * self.cell_size
        if not self.column_format.is_temporal:
            return steps % size  # the numbers may count days
        days, seconds = np.divmod(steps * int(self.column_format.step), SECONDS_PER_DAY)
        if cycle != "day of month":
            return days % size if cycle == "weekday" else seconds // 3600
        dates = days.astype("datetime64[D]")
        return (dates - dates.astype("datetime64[M]")).astype(int)

    def to_steps(self, values: Floats) -> Floats:
        return np.floor(
            values / self.column_format.step + 0.5 * (not self.column_format.is_temporal)
        )


@dataclass(frozen=True)
class Anchor:
    """A column of the parent that bounds the times, each value of which spans `unit` steps."""

    column: str
    unit: int


@dataclass(frozen=True, eq=False)
class Clock:
    encoding: Bins
    calendar: Calendar
    start: Bins  # the first row's delay, in whole `start_unit` steps
    start_unit: int
    opening: Anchor | None
    closing: Anchor | None
    gaps: Bins
    max_step: float  # which no gap passes
    event_column: str | None = None
    factors: tuple[Factor, ...] = ()  # of the gap's level
    pace_logits: Floats | None = None
    change_logits: Floats | None = None
    # For each cycle and for the trend, logits by group of event types and by phase.
    cycles: tuple[tuple[str, Floats], ...] = ()
    type_groups: tuple[int, ...] = (0,)

    @cached_property
    def log_gaps(self) -> Floats:
        """The base-2 logarithm of a typical gap in each level."""
        return np.log2(self.gaps.means + 0.5)

    @cached_property
    def _cumulative_intensities(self) -> Floats:
        """By group of types, the intensity summed over the steps before each cell."""
        logits = np.zeros((max(self.type_groups) + 1, self.calendar.cell_count))
        for cycle, table in self.cycles:
            floored = np.maximum(table, table.max(1, keepdims=True) - _MAX_LOGIT_RANGE)
            logits += floored[:, self.calendar.compute_phases(cycle, table.shape[1])]
        intensities = np.exp(logits - logits.max(1, keepdims=True))
        intensities = intensities / intensities.mean(1, keepdims=True)
        return np.pad(intensities.cumsum(1), ((0, 0), (1, 0))) * self.calendar.cell_size

    def find_windows(self, groups: pl.DataFrame) -> tuple[Floats, Floats]:
        """Each group's first possible step, and the step after its last."""
        calendar = self.calendar
        lows, stops = (np.full(groups.height, float(x)) for x in (calendar.low, calendar.high + 1))
        if self.opening:
            lows = np.fmax(lows, calendar.to_steps(to_floats(groups[self.opening.column])))
        if self.closing:
            steps = calendar.to_steps(to_floats(groups[self.closing.column]))
            stops = np.fmin(stops, steps + self.closing.unit)
        return lows, np.maximum(stops, lows + 1)

    def draw(
        self, groups: pl.DataFrame, cohort: Cohort, rng: np.random.Generator
    ) -> tuple[Floats, Ints]:
        """Each row's step, and its levels: of its gap, and of that over the pace and the last gap.

        `cohort` has the codes of START, of the event column and of the factors' parents.
        """
        (lows, stops), origin = self.find_windows(groups), self.calendar.origin
        types = cohort.codes[self.event_column] if self.event_column else 0 * cohort.groups
        pace_logits, change_logits = self.pace_logits, self.change_logits
        if pace_logits is None or change_logits is None:
            pace_logits = np.zeros((len(REMAINING_EDGES) + 1, PACE_LEVELS))
            change_logits = np.zeros(len(CHANGE_EDGES) + 1)
        changes = np.searchsorted(CHANGE_EDGES, self.log_gaps - self.log_gaps[:, None])
        codes = cohort.codes | {TRANSITION: self.number_transitions(cohort, types)}
        weights, cells = stack_factors(self.factors, codes, len(self.log_gaps))
        steps, levels = _draw_steps(
            cohort.offsets,
            np.column_stack([lows - lows % self.start_unit, lows, stops]) - origin,
            cohort.codes[START].astype(np.int32),
            np.array(self.type_groups, np.int32)[types],
            self._cumulative_intensities,
            float(self.calendar.cell_size),
            *_list_slices(self.start, self.start_unit),
            *_list_slices(self.gaps, 1),
            self.log_gaps,
            np.exp(pace_logits),
            changes,
            np.exp(change_logits),
            weights,
            cells,
            self._sum_later_gaps(cohort, weights, cells),
            rng.random((len(cohort.groups), 3)),
        )
        limits = np.full(groups.height, self.max_step)
        if self.closing:
            limits = np.where(stops <= self.calendar.high, np.minimum(limits, stops - 1), limits)
        return np.minimum(steps + origin, np.maximum(limits, lows)[cohort.groups]), levels

    def _sum_later_gaps(self, cohort: Cohort, weights: Floats, cells: Ints) -> Floats:
        """The mean and the gamma shape of the time that each row's later siblings take."""
        shares, means = np.bincount(self.gaps.levels, self.gaps.shares), self.gaps.means + 0.5
        shares = shares * weights if self.factors else shares[None]
        mean, square = (shares @ means**power / shares.sum(1) for power in (1, 2))
        rows = cells[:, 0] if self.factors else 0 * cohort.groups
        sums = np.cumsum([mean[rows], (square - mean**2)[rows]], axis=1)
        total, variance = sums[:, cohort.offsets[cohort.groups + 1] - 1] - sums
        return np.column_stack(
            [total, np.minimum(total**2 / variance.clip(1e-9), cohort.remaining)]
        )

    def number_transitions(self, cohort: Cohort, types: Ints) -> Ints:
        """One code for each pair of the previous type and the row's. A first row's is unused."""
        return cohort.lag(types, 0).astype(np.int32) * len(self.type_groups) + types

    def to_series(self, steps: Floats) -> pl.Series:
        values = steps * self.calendar.column_format.step
        return to_typed_series(self.encoding.name, values, self.encoding.column_format)


def _list_slices(bins: Bins, unit: int) -> tuple[Floats, Ints]:
    """Each slice's first step, the step after its last, and its share; each level's first slice."""
    slices = np.column_stack(
        [np.multiply(bins.lows, unit), np.add(bins.highs, 1) * unit, bins.shares]
    )
    return slices, np.searchsorted(bins.levels, np.arange(bins.ordered_size + 1))


@jit(boundscheck=True, error_model="numpy", inline="always")
def _integrate(cumulative: Floats, cell_size: float, step: float) -> float:
    position = min(max(step / cell_size, 0.0), len(cumulative) - 1.0)
    cell = min(int(position), len(cumulative) - 2)
    return cumulative[cell] + (position - cell) * (cumulative[cell + 1] - cumulative[cell])


@jit(boundscheck=True, error_model="numpy", inline="always")
def _compute_mean_intensity(
    cumulative: Floats, cell_size: float, low: float, stop: float, window_stop: float
) -> float:
    if low >= window_stop:
        overshoot = (low - window_stop) / (cell_size * len(cumulative))
        return _OUTSIDE_INTENSITY / (1 + overshoot / _OUTSIDE_SCALE) ** 3
    inside = _integrate(cumulative, cell_size, min(stop, window_stop))
    return (inside - _integrate(cumulative, cell_size, low)) / (stop - low)


@jit(error_model="numpy")
def _compute_fit(time_left: float, needed: float, shape: float) -> float:
    """About the relative probability that the later rows fit into `time_left`."""
    if time_left >= _NEARLY_ALL * needed:
        return 1.0
    return (
        max((time_left / needed) ** shape, _MIN_FIT)
        if time_left > 0
        else _MIN_FIT ** min(shape, 1.0)
    )


@jit(boundscheck=True, error_model="numpy")
def _draw_in_slices(
    cumulative: Floats,
    cell_size: float,
    slices: Floats,
    base: float,
    window_stop: float,
    quantiles: Floats,
    buffer: Floats,
) -> float:
    """A step in one of `slices`, which start from `base`, in proportion to the intensity."""
    weights = buffer[: len(slices)]
    for index in range(len(slices)):
        low, stop = base + slices[index, 0], base + slices[index, 1]
        intensity = _compute_mean_intensity(cumulative, cell_size, low, stop, window_stop)
        weights[index] = slices[index, 2] * intensity
    index = draw_index(weights, quantiles[1])
    low, stop = base + slices[index, 0], min(base + slices[index, 1], window_stop)
    before, after = _integrate(cumulative, cell_size, low), _integrate(cumulative, cell_size, stop)
    if stop <= low + 1 or after <= before:
        return low
    mass = before + quantiles[2] * (after - before)
    first = min(max(int(low / cell_size), 0), len(cumulative) - 2)
    last = min(int(stop / cell_size), len(cumulative) - 2)
    cell = first + np.searchsorted(cumulative[first + 1 : last + 1], mass)
    position = cell + (mass - cumulative[cell]) / (cumulative[cell + 1] - cumulative[cell])
    return min(max(np.floor(position * cell_size), low), stop - 1)


@jit(boundscheck=True, error_model="numpy")
def _draw_steps(
    offsets: Ints,
    windows: Floats,
    start_levels: Ints,
    type_groups: Ints,
    intensities: Floats,
    cell_size: float,
    start_slices: Floats,
    start_indices: Ints,
    gap_slices: Floats,
    gap_indices: Ints,
    log_gaps: Floats,
    pace_weights: Floats,
    changes: Ints,
    change_weights: Floats,
    weights: Floats,
    cells: Ints,
    later_gaps: Floats,
    quantiles: Floats,
) -> tuple[Floats, Ints]:
    steps, levels = np.empty(offsets[-1]), np.full((3, offsets[-1]), MISSING, np.int32)
    size, buffer = len(log_gaps), np.empty(max(len(start_slices), len(gap_slices)))
    products, paces, shares = np.empty(size), np.empty(size, np.int32), np.empty(size)
    for level in range(size):
        shares[level] = gap_slices[gap_indices[level] : gap_indices[level + 1], 2].sum()
    for group in range(len(offsets) - 1):
        row, base, low, stop = (
            offsets[group],
            windows[group, 0],
            windows[group, 1],
            windows[group, 2],
        )
        slices = start_slices[
            start_indices[start_levels[row]] : start_indices[start_levels[row] + 1]
        ]
        cumulative = intensities[type_groups[row]]
        step = _draw_in_slices(cumulative, cell_size, slices, base, stop, quantiles[row], buffer)
        step = steps[row] = min(max(step, low), stop - 1)
        for row in range(offsets[group] + 1, offsets[group + 1]):
            cumulative, previous = intensities[type_groups[row]], levels[0, row - 1]
            remaining = offsets[group + 1] - 1 - row
            log_pace = np.log2(max(stop - step, 1.0) / (remaining + 1)) + MIN_PACE_OCTAVE
            stage = int(remaining >= REMAINING_EDGES[0]) + int(remaining >= REMAINING_EDGES[1])
            needed, shape = min(_SLACK * later_gaps[row, 0], stop - step), later_gaps[row, 1]
            for level in range(size):
                paces[level] = min(max(int(log_gaps[level] - log_pace), 0), PACE_LEVELS - 1)
                product = shares[level] * pace_weights[stage, paces[level]]
                if previous != MISSING:
                    product *= change_weights[changes[previous, level]]
                for factor in range(cells.shape[1]):
                    product *= weights[cells[row, factor], level]
                first = step + gap_slices[gap_indices[level], 0]
                last = step + gap_slices[gap_indices[level + 1] - 1, 1]
                intensity = _compute_mean_intensity(cumulative, cell_size, first, last, stop)
                products[level] = (
                    product
                    * intensity
                    * _compute_fit(stop - (first + min(last, stop)) / 2, needed, shape)
                )
            level = draw_index(products, quantiles[row, 0])
            levels[0, row], levels[1, row] = level, paces[level]
            levels[2, row] = MISSING if previous == MISSING else changes[previous, level]
            slices = gap_slices[gap_indices[level] : gap_indices[level + 1]]
            step = _draw_in_slices(
                cumulative, cell_size, slices, step, stop, quantiles[row], buffer
            )
            steps[row] = step
    return steps, levels
