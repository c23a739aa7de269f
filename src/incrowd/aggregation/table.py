"""From the measured figures to a row for each segment and arm. Nothing here reads a row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from incrowd.aggregation.config import SummaryConfig
from incrowd.aggregation.distinct import DistinctPeople
from incrowd.aggregation.estimates import ClippedEstimates
from incrowd.aggregation.grouping import Grouping, find_occupied_periods
from incrowd.aggregation.moments import CellSums, Moments, NoisySums
from incrowd.aggregation.quantiles import Quantiles
from incrowd.aggregation.refresh import PeriodSpan, SummaryDesign
from incrowd.arrays import Floats
from incrowd.spec.interval import Interval


@dataclass(frozen=True, eq=False)
class Figures:
    sums: CellSums
    people: DistinctPeople | None = None  # None where each row is a person
    ratios: Sequence[CellSums] = ()  # each with its denominator as the counts, and one outcome
    quantiles: Sequence[Quantiles] = ()
    rows_without_weight: float = 0.0


@dataclass(frozen=True)
class SegmentRow:
    """The figures of one segment in one arm. Lists have an entry for each outcome of their kind."""

    segment: tuple[str, ...] | None  # None stands for all rows
    arm: str | None
    count: Interval
    people: Interval
    means: list[Interval]
    totals: list[Interval]
    lifts: list[Interval]  # withheld for the control, and without an experiment
    ratios: list[Interval]
    ratio_lifts: list[Interval]
    quantiles: list[Interval]  # by column, then by level
    denominators: list[float]  # the rows that have a value: a total is this times the mean


@dataclass(frozen=True)
class SummaryTable:
    config: SummaryConfig
    figures: Figures
    rows: list[SegmentRow]  # the totals over all segments come last
    # Noisy counts of rows, or 0 where they are not significant.
    rows_without_segment: float
    rows_without_arm: float
    design: SummaryDesign = field(default_factory=SummaryDesign)
    is_refresh: bool = False

    @property
    def sums(self) -> CellSums:
        return self.figures.sums

    @property
    def outcomes(self) -> list[Moments]:
        return self.sums.moments

    @property
    def quantile_names(self) -> list[str]:
        return [name for quantiles in self.figures.quantiles for name in quantiles.names]


def build_summary_table(
    config: SummaryConfig,
    by: Sequence[Grouping],
    arms: Grouping | None,
    figures: Figures,
    earlier_periods: Mapping[str, PeriodSpan] = {},
) -> SummaryTable:
    sums = figures.sums
    counts = sums.estimate_counts()
    if figures.people:
        refined = figures.people.refine_counts(sums.counts, counts[..., 0])
        counts[..., 0] = sums.counts.round(refined).clip(counts[..., 1], counts[..., 2])
    estimates = [moments.estimate_means(sums.excess) for moments in sums.moments]
    means = [estimate.compute_intervals() for estimate in estimates]
    denominators = [moments.estimate_denominators(counts[..., 0]) for moments in sums.moments]
    totals = [
        moments.estimate_totals(sums.excess).compute_intervals(mean[..., 0] * row_counts)
        for moments, mean, row_counts in zip(sums.moments, means, denominators, strict=True)
    ]
    ratios = [ratio.moments[0].estimate_means(ratio.excess) for ratio in figures.ratios]
    people = counts if figures.people is None else figures.people.intervals.copy()
    if not config.weights:  # there are no more people than rows
        people[..., 0] = np.minimum(people[..., 0], counts[..., 0]).clip(people[..., 1])
    columns = (
        [counts, people],
        means,
        totals,
        list(map(_compute_lifts, estimates)),
        [ratio.compute_intervals() for ratio in ratios],
        list(map(_compute_lifts, ratios)),
        [table for q in figures.quantiles for table in np.moveaxis(q.intervals, 2, 0)],
    )
    segments, periods = _list_segments(by, sums.counts, earlier_periods)
    rows = []
    for index, segment in [*segments.items(), (-1, None)]:
        for arm_index, arm in enumerate(arms.labels if arms else [None]):
            sizes, mean, total, lift, ratio, ratio_lift, quantile = (
                [Interval(*table[index, arm_index].tolist()) for table in tables]
                for tables in columns
            )
            row_counts = [float(table[index, arm_index]) for table in denominators]
            values = mean, total, lift, ratio, ratio_lift, quantile, row_counts
            rows.append(SegmentRow(segment, arm, sizes[0], sizes[1], *values))
    unlisted = [index for index in range(len(counts) - 1) if index not in segments]
    without_segment = sums.counts.sum(unlisted).get_significant() if by else 0.0
    without_arm = sums.unassigned.get_significant() if arms else 0.0
    design = SummaryDesign(periods=periods)
    return SummaryTable(config, figures, rows, without_segment, without_arm, design)


def _compute_lifts(estimates: ClippedEstimates) -> Floats:
    lifts = estimates.compute_lifts().compute_intervals()
    lifts[:, 0] = np.nan
    return lifts


def _list_segments(
    by: Sequence[Grouping], counts: NoisySums, earlier_periods: Mapping[str, PeriodSpan]
) -> tuple[dict[int, tuple[str, ...]], dict[str, PeriodSpan]]:
    """The labels of each segment by its index, and the listed periods of each date."""
    if not by:
        return {}, {}
    shape = [len(group.labels) for group in by]
    indices = np.arange(math.prod(shape)).reshape(shape)
    is_listed, spans = np.ones(shape, bool), {}
    for axis, group in enumerate(by):
        if not group.period_count:
            continue
        periods = [counts.sum(indices.take(i, axis).ravel()) for i in range(group.period_count)]
        values = np.array([period.values for period in periods]) / counts.unit
        stddev = math.sqrt(periods[0].variances) / counts.unit
        listed, span = find_occupied_periods(values, stddev), group.span
        earlier = earlier_periods.get(group.name)
        if span and earlier and earlier[:2] == span[:2]:
            kept_count = earlier.last - earlier.first + 1
            listed = range(kept_count + _count_new_periods(values[kept_count:], stddev))
        outside = [index for index in range(group.period_count) if index not in listed]
        np.moveaxis(is_listed, axis, 0)[outside] = False
        if span:
            first, last = span.first + listed.start, span.first + listed.stop - 1
            spans[group.name] = PeriodSpan(span.period, int(first), int(last))
    labels = product(*(group.labels for group in by))
    return {i: segment for i, segment in enumerate(labels) if is_listed.flat[i]}, spans


def _count_new_periods(counts: Floats, stddev: float) -> int:
    """How many periods to add to the earlier ones: none, unless their rows are significant."""
    occupied = find_occupied_periods(counts, stddev)
    total = NoisySums.of(counts[occupied].sum(), len(occupied) * stddev**2)
    return occupied.stop if total.get_significant() else 0
