"""Segments with readable labels: categories, round ranges of a number, calendar periods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, starmap

import numpy as np

from incrowd.aggregation.refresh import PeriodSpan, SummaryDesign
from incrowd.arrays import Floats, compute_nested_merges, compute_rank_scores
from incrowd.errors import Refusal
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, is_significant
from incrowd.spec.column_formats import (
    FIRST_SECOND,
    LAST_SECOND,
    OTHER,
    SECONDS_PER_DAY,
    ColumnFormat,
)
from incrowd.spec.encodings import Bins, Categories, Encoding
from incrowd.spec.expressions import Expr, constant, cut, lookup, number, where
from incrowd.spec.functions import BOOLEAN_WORDS
from incrowd.spec.periods import PERIODS, Period
from incrowd.spec.queries import Axis

MISSING = "(missing)"
MAX_CELLS = 10_000
_DEFAULT_RANGES = 10  # of a number, unless it has at most _MAX_VALUES values
_MAX_VALUES = 36
_MIN_ADDED_SECONDS = (
    93 * SECONDS_PER_DAY
)  # a refresh looks this far ahead, or half the earlier span


@dataclass(frozen=True)
class Grouping:
    """`code` is a row's index among the labels. Any other code puts the row in none of them."""

    name: str
    labels: tuple[str, ...]
    code: Expr
    period_count: int = 0  # this many of the first labels are consecutive calendar periods
    span: PeriodSpan | None = None  # those periods, for a date


@dataclass(frozen=True)
class SegmentCells:
    segments: Axis
    arms: Axis

    @property
    def size(self) -> int:
        return self.segments.size * self.arms.size

    @property
    def fine(self) -> Axis:
        """Segments by arms, then a last cell for the rows that are in no arm."""
        code = self.segments.code * self.arms.size + self.arms.code
        return Axis(code.fill(self.size), self.size + 1)

    def scale_multiplier(self, noise_multiplier: float) -> float:
        """From a cell's noise multiplier to the one to clip by. Each cell has all of the noise but
        only a part of the bias, so more cells call for a lower clip; the overall figures limit it.
        """
        return noise_multiplier * min(self.size**0.7, 3.2)

    def reshape(self, table: Floats) -> Floats:
        """From a row for each fine cell to segments by arms."""
        return table[:-1].reshape(self.segments.size, self.arms.size, *table.shape[1:])

    def expand(self, by_segment: Sequence[float]) -> Floats:
        """From a value for each segment to one for each fine cell."""
        return np.r_[np.repeat(by_segment, self.arms.size), max(by_segment)]


def make_grouping(
    encoding: Encoding,
    bins: int | None = None,
    period: str | None = None,
    earlier: SummaryDesign | None = None,
) -> Grouping:
    """If `encoding` is from `earlier`, rows may have new labels and later dates."""
    if isinstance(encoding, Categories):
        labels, code = encoding.labels + (MISSING,) * encoding.has_missing, encoding.axis.code
        if earlier:  # a new label is not a missing value
            code = where(encoding.value >= len(encoding.labels), math.nan, code)
        return Grouping(encoding.name, labels, code)
    value, span = number(encoding.name, encoding.column_format), None
    if not encoding.levels:
        labels, code = (), value * 0 + 1
    elif encoding.column_format.kind == "time":
        labels, code = _make_periods(value, *_choose_hours(encoding))
    elif encoding.column_format.is_temporal:
        span = _choose_span(
            encoding, period, earlier.periods.get(encoding.name) if earlier else None
        )
        labels, code = _make_periods(value, PERIODS[span.period], span.first, span.last)
    elif values := _list_steps(encoding, bins or _MAX_VALUES):
        labels, code = _make_value_groups(encoding, value, values)
    else:
        labels, code = _make_ranges(encoding, value, bins or _DEFAULT_RANGES)
    all_labels = labels + (MISSING,) * encoding.has_missing
    period_count = len(labels) * encoding.column_format.is_temporal
    return Grouping(encoding.name, all_labels, code.fill(len(labels)), period_count, span)


def group_by_arm(encoding: Encoding, control: str) -> Grouping:
    """The arms of an experiment, the control first. Rows of no named arm are left out."""
    is_temporal = encoding.column_format.is_temporal
    if isinstance(encoding, Bins) and (is_temporal or not _list_steps(encoding, _MAX_VALUES)):
        raise Refusal(
            f"`treatment={encoding.name!r}` has too many values to be an experiment's arm. "
            "Give the column that names each row's arm."
        )
    grouping = make_grouping(encoding)
    arms = [label for label in grouping.labels if label not in (OTHER, MISSING)]
    first = find_arm(control, arms)
    if first is None or len(arms) < 2:
        raise Refusal(
            f"`control={control!r}` must be one of two or more arms, and the arms found in "
            f"{encoding.name!r} are: {', '.join(map(repr, arms)) or 'none'}. If a small arm is "
            "missing from these, list the column's values in a schema."
        )
    arms.sort(key=lambda arm: arm != first)
    indices = [arms.index(label) if label in arms else math.nan for label in grouping.labels]
    return Grouping(encoding.name, tuple(arms), lookup(grouping.code, indices))


def find_arm(expected: str, arms: Sequence[str]) -> str | None:
    """The arm with this label, or else the one that means the same: No, no, false, 0 and 0.0 do."""

    def normalize_label(label: str) -> str | float:
        word = label.strip().casefold()
        try:
            return float(word)
        except ValueError:
            return BOOLEAN_WORDS.get(word, word)

    matches = (arm for arm in arms if normalize_label(arm) == normalize_label(expected))
    return expected if expected in arms else next(matches, None)


def make_cells(by: Sequence[Grouping], arms: Grouping | None) -> SegmentCells:
    """Segments by arms. A last segment gathers the rows that are in no other, for the totals."""
    segments = math.prod(len(group.labels) for group in by)
    code = constant(0)
    for group in by:
        code = code * len(group.labels) + lookup(group.code, range(len(group.labels)))
    cells = SegmentCells(
        Axis(where(code >= 0, code, segments), segments + bool(by)),
        Axis(arms.code, len(arms.labels)) if arms else Axis(constant(0), 1),
    )
    if cells.size > MAX_CELLS:
        raise Refusal(
            f"These columns make {cells.size:,} segments, and the limit is {MAX_CELLS:,}. Use "
            "fewer `by=` columns, fewer `bins=` or a longer `period=`."
        )
    return cells


def find_occupied_periods(counts: Floats, stddev: float) -> range:
    """The run of periods that holds the rows. The inferred bounds of a date may overshoot it."""
    start, stop = 0, len(counts)
    for _ in range(3):
        # The run with the most rows above a threshold between 0 and the run's level.
        threshold = min(0.75 * max(float(counts[start:stop].mean()), 0.0), 1.5 * stddev)
        sums = np.r_[0, np.cumsum(counts - threshold)]
        stop = 1 + int(np.argmax(sums[1:] - np.minimum.accumulate(sums[:-1])))
        start = int(np.argmin(sums[:stop]))
    [significant] = np.nonzero(is_significant(counts[start:stop], stddev))
    if len(significant) and counts[start:stop].mean() > SIGNIFICANT_Z * stddev:
        return range(start + significant[0], start + significant[-1] + 1)
    return range(start, stop)


def _list_steps(encoding: Bins, max_count: int) -> list[float]:
    """The column's values, in steps, if there are at most `max_count`."""
    spans = list(zip(encoding.lows, encoding.highs, strict=True))
    if sum(high - low + 1 for low, high in spans) > max_count:
        return []
    return [low + step for low, high in spans for step in range(int(high - low) + 1)]


def _make_value_groups(
    encoding: Bins, value: Expr, steps: list[float]
) -> tuple[tuple[str, ...], Expr]:
    edges = [(step + side) * encoding.column_format.step for step in steps for side in (-0.5, 0.5)]
    indices = [-1, *(code for index in range(len(steps)) for code in (index, -1))]
    return tuple(_format_steps(encoding.column_format, step) for step in steps), lookup(
        cut(value, edges), indices
    )


def _make_ranges(encoding: Bins, value: Expr, max_count: int) -> tuple[tuple[str, ...], Expr]:
    shares, size = np.array(encoding.shares), min(max_count, len(encoding.shares))
    groups = compute_nested_merges(shares, compute_rank_scores(shares), [size])[size]
    column_format = encoding.column_format
    lows, highs = np.array(encoding.lows), np.array(encoding.highs)
    # A spike, such as 0 or -1, ends where it begins, whatever gap follows it.
    next_starts = np.where(lows == highs, highs + 1, np.roll(lows, -1))[:-1]
    raw_edges = [lows[0], *next_starts[np.diff(groups) > 0], highs[-1] + 1]
    starts = [
        _round_within(start, min(start - before, after - start) / 3)
        for before, start, after in zip(raw_edges, raw_edges[1:], raw_edges[2:], strict=False)
    ]
    if not starts:
        return ("any",), value * 0

    def format_range(low: float, high: float) -> str:
        end = f"under {format_steps(high)}" if column_format.decimals else format_steps(high - 1)
        return format_steps(low) + (f" to {end}" if high - low > 1 else "")

    format_steps = partial(_format_steps, column_format)
    first, last = f"under {format_steps(starts[0])}", f"{format_steps(starts[-1])} or more"
    edges = [(start - 0.5) * column_format.step for start in starts]
    return (first, *starmap(format_range, pairwise(starts)), last), cut(value, edges)


def _round_within(value: float, tolerance: float) -> float:
    units = (digit * 10.0**power for power in range(18, -1, -1) for digit in (5, 1))
    return next(near for u in units if abs((near := round(value / u) * u) - value) <= tolerance)


def _format_steps(column_format: ColumnFormat, steps: float) -> str:
    label = f"{steps * column_format.step + 0.0:.{max(column_format.decimals, 0)}f}"
    return label.rstrip("0").rstrip(".") if "." in label else label


def _choose_span(encoding: Bins, name: str | None, earlier: PeriodSpan | None) -> PeriodSpan:
    """The shortest periods that are few enough; or the earlier ones, and some that follow them."""
    if earlier and name in (None, earlier.period):
        period, first, last = earlier
        min_count = math.ceil(_MIN_ADDED_SECONDS / PERIODS[period].mean_length)
        return PeriodSpan(period, first, last + max(min_count, (last - first) // 2))
    for period in [name] if name else ["day", "month", "quarter", "year"]:
        first, last = _find_period_range(encoding, PERIODS[period])
        if last - first < _MAX_VALUES:
            break
    return PeriodSpan(period, first, last)


def _choose_hours(encoding: Bins) -> tuple[Period, int, int]:
    """Times of day are by their step if those are few, and else by the hour."""
    for length in max(int(encoding.column_format.step), 60), 3600:
        first, last = _find_period_range(encoding, period := Period(length, label_format="%H:%M"))
        if last - first < _MAX_VALUES:
            break
    return period, first, last


def _find_period_range(encoding: Bins, period: Period) -> tuple[int, int]:
    first, last = period.compute_index(np.clip(encoding.bounds, FIRST_SECOND, LAST_SECOND))
    return int(first), int(last)


def _make_periods(
    value: Expr, period: Period, first: int, last: int
) -> tuple[tuple[str, ...], Expr]:
    indices = np.arange(first, last + 2)
    code = lookup(cut(value, period.compute_start(indices)), [-1, *range(len(indices) - 1), -1])
    return period.format_labels(indices[:-1]), code
