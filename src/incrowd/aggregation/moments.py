"""The noisy sums that `rows.py` and `people.py` measure, and the estimates that follow from them.

Arrays are of segments by arms. Their last row is the total over all segments.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np

from incrowd.aggregation.estimates import NO_EXCESS, ClippedEstimates, Excess
from incrowd.aggregation.outcomes import OutcomeRange
from incrowd.arrays import Bools, Floats, Ints
from incrowd.inference.bounds import Bound
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, is_significant

PURPOSE = "sums by segment"
MIN_COUNT_Z = 2.5  # a count below this many standard deviations of its noise may be 0
# A segment's tail is measured less precisely, and leaves less budget for the sums: clip it lower.
SEGMENT_MULTIPLIER = 1.4
_SPREAD_EXPONENT = 0.7  # a cell's share of a tail varies more than in proportion
_NO_BOUND = Bound(1.0)


@dataclass(frozen=True, eq=False)
class NoisySums:
    values: Floats
    variances: Floats  # of their noise
    unit: float = 1.0  # of counts, about what one row adds: other than 1 only with weights

    @classmethod
    def of(cls, value: SupportsFloat, variance: SupportsFloat, unit: float = 1.0) -> NoisySums:
        """A single sum."""
        return cls(np.array(float(value)), np.array(float(variance)), unit)

    def __sub__(self, other: NoisySums) -> NoisySums:
        return NoisySums(self.values - other.values, self.variances + other.variances, self.unit)

    def __mul__(self, factor: float) -> NoisySums:
        return NoisySums(self.values * factor, self.variances * factor**2, self.unit)

    def is_significant(self, z_threshold: float) -> Bools:
        return is_significant(
            self.values / self.unit, np.sqrt(self.variances) / self.unit, z_threshold
        )

    def get_significant(self) -> float:
        """The value of a single sum, or 0 if it is not significant."""
        return float(self.values) if self.is_significant(SIGNIFICANT_Z) else 0.0

    def sum(self, index: int | Sequence[int] | Ints) -> NoisySums:
        """Over the arms of the segments at `index`."""
        return NoisySums.of(self.values[index].sum(), self.variances[index].sum(), self.unit)

    def select(self, segments: slice) -> NoisySums:
        """The cells of `segments`, in one vector."""
        return NoisySums(self.values[segments].ravel(), self.variances[segments].ravel(), self.unit)

    def round(self, counts: Floats) -> Floats:
        """To whole rows, unless they are weighted."""
        return counts.round() if self.unit == 1 else counts


@dataclass(frozen=True, eq=False)
class Moments:
    """One outcome. Its total is `center` * `counts` + `deviations`."""

    scale: OutcomeRange
    center: float
    counts: NoisySums  # of the rows that have a value
    deviations: NoisySums
    covariances: Floats  # of the noise in `counts` and in `deviations`
    squares: Floats  # the sum over people of the square of their total deviation from the mean
    missing: NoisySums
    below: Excess  # of `deviations`
    above: Excess
    clipped_people: float

    @property
    def name(self) -> str:
        return self.scale.outcome.name

    @property
    def missing_rows(self) -> float:
        return self.missing.sum(-1).get_significant()

    @property
    def min_total(self) -> float:
        return 0.0 if self.scale.low >= 0 else -math.inf

    def estimate_denominators(self, counts: Floats) -> Floats:
        """The rows that have a value, given the estimated `counts` of all rows."""
        present = self.counts.round(self.counts.values)
        return present.clip(0, counts) if self.missing_rows else counts

    def estimate_means(self, count_excess: Excess) -> ClippedEstimates:
        """The means of the population that the people are a sample of."""
        scale, counts = self.scale, self.counts
        rows = np.where(counts.is_significant(MIN_COUNT_Z), counts.values, np.nan)
        deviation = self.deviations.values / rows  # clamping now would bias rare lifts
        slope = deviation.clip(scale.low - self.center, scale.high - self.center)
        noise = self.deviations.variances - 2 * slope * self.covariances
        noise += slope**2 * counts.variances
        # A rate gets one more row's worth of variance, since a few rows that agree prove little.
        variance = (noise + self.squares + scale.is_rate * counts.unit**2) / rows**2
        # Rows that are not counted would pull the mean towards the center.
        median = 1 - rows / (rows + count_excess.median)
        upper = 1 - rows / (rows + count_excess.median + count_excess.spread)
        dilution = Excess(median, upper - median)
        below = self.below * (1 / rows) + dilution * deviation.clip(0)
        above = self.above * (1 / rows) + dilution * (-deviation).clip(0)
        # The people with the most rows tend to have large values too, beyond what their tail shows.
        skew = min(scale.spread * scale.width, (scale.high - self.center) / 4) / 4
        above += Excess(0.0, dilution.spread * skew)
        low, high = scale.outcome.limits
        limits = max(low, self.min_total), 1 if scale.is_rate else high
        return ClippedEstimates(self.center + deviation, variance, below, above, *limits)

    def estimate_totals(self, count_excess: Excess) -> ClippedEstimates:
        """The totals of this table, so with noise but without sampling error."""
        center, counts, deviations = self.center, self.counts, self.deviations
        value = center * counts.values + deviations.values
        variance = center**2 * counts.variances + 2 * center * self.covariances
        variance += deviations.variances
        below = self.below + count_excess * max(-center, 0.0)
        above = self.above + count_excess * max(center, 0.0)
        return ClippedEstimates(value, variance, below, above, self.min_total)


@dataclass(frozen=True, eq=False)
class CellSums:
    counts: NoisySums
    moments: list[Moments]
    unassigned: NoisySums  # the number of rows in no arm
    excess: Excess = NO_EXCESS  # of the counts, here and in `moments`
    is_by_person: bool = False  # whether people's totals are clipped, and not the values of rows
    row_bound: Bound = _NO_BOUND  # of a person's counts
    mean_norm: float = 1.0  # of a person's vector of counts by cell

    def estimate_counts(self) -> Floats:
        """Intervals of this table's numbers of rows, so with noise but without sampling error."""
        counts = self.counts
        # An outcome that seems to have no missing value may count the rows with less noise.
        complete = [moments.counts for moments in self.moments if not moments.missing_rows]
        estimate = min([counts, *complete], key=lambda sums: sums.variances[-1].sum()).values
        estimates = ClippedEstimates(counts.values, counts.variances, NO_EXCESS, self.excess, 0)
        return counts.round(estimates.compute_intervals(estimate))


def append_total(table: Floats) -> Floats:
    return np.concatenate([table, table.sum(axis=0, keepdims=True)])


def compute_shares(counts: NoisySums, *weights: Floats) -> Floats:
    """The part of a tail that each cell may hold: its largest share of the rows or of a weight."""
    is_present = counts.is_significant(MIN_COUNT_Z)[:-1]
    is_present = is_present | ~is_present.any()
    tables = [(np.abs(table[:-1]) + 1e-300) * is_present for table in (counts.values, *weights)]
    return np.array([table / table.sum() for table in tables], float).max(axis=0)


def split_excess(bound: Bound, parts: Floats) -> Excess:
    """The excess of each cell, which holds its entry in `parts` of the tail."""
    spread = math.inf if bound.is_unbounded else bound.max_excess - bound.excess
    return Excess(bound.excess) * parts + Excess(0.0, spread) * parts**_SPREAD_EXPONENT


def distribute_excess(pooled: Bound, by_segment: Mapping[int, Bound], shares: Floats) -> Excess:
    """Split each bound's excess among the cells that it clips."""
    indices = np.arange(len(shares))[:, None]
    excess = split_excess(
        pooled, append_total(shares * ~np.isin(indices, list(by_segment))).clip(0, 1)
    )
    for index, bound in by_segment.items():
        parts = (shares + 1e-9) * (indices == index)
        excess += split_excess(bound, append_total(parts / parts.sum()).clip(0, 1))
    return excess
