"""A tree of intervals of whole numbers, each with the noisy counts that it has been given."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from incrowd.arrays import Floats, project_to_total
from incrowd.inference.noisy_counts import PROBABLE_Z, SIGNIFICANT_Z, UNDECIDED_Z

_ENUMERATION_RATIO = 1.5  # of steps to parts, up to which each step becomes a part
_NO_EVIDENCE = (-np.inf, 1.0)


def to_log(steps: Floats | float) -> Floats:
    """The scale on which intervals are cut: most customer figures are skewed."""
    return np.sign(steps) * np.log1p(np.abs(steps))


def from_log(marks: Floats) -> Floats:
    return np.sign(marks) * np.expm1(np.abs(marks))


def log_spaced(low: float, high: float, parts: int) -> Floats:
    """The first steps of up to `parts` intervals that are equal on that scale."""
    marks = np.linspace(to_log(low - 0.5), to_log(high + 0.5), parts + 1)[1:-1]
    return np.unique(np.r_[low, np.ceil(from_log(marks)).clip(low, high)])


@dataclass
class IntervalNode:
    low: float
    high: float
    weighted_sum: float = 0.0  # of its own noisy counts, each over its variance
    precision: float = 0.0
    children: list[IntervalNode] = field(default_factory=list)
    is_kept: bool = True

    def __post_init__(self) -> None:
        self.width = self.high - self.low + 1
        self.span = max(float(to_log(self.high + 0.5) - to_log(self.low - 0.5)), 1e-15)

    def leaves(self) -> Iterator[IntervalNode]:
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def add_count(self, count: float, stddev: float) -> None:
        self.weighted_sum += count / stddev**2
        self.precision += stddev**-2

    def subtract(self, value: float, count: float, variance: float) -> None:
        """Remove a noisy `count` of people at `value` from the answers so far."""
        if self.precision:
            remainder = self.weighted_sum / self.precision - count
            self.precision = 1 / (1 / self.precision + variance)
            self.weighted_sum = remainder * self.precision
        for child in self.children:
            if child.low <= value <= child.high:
                child.subtract(value, count, variance)

    def coarsen(self, multiple: int) -> IntervalNode:
        """The tree in steps of `multiple`, without the intervals that hold none of them."""
        children = (child.coarsen(multiple) for child in self.children)
        low, high = -(-self.low // multiple), self.high // multiple
        return replace(self, low=low, high=high, children=[c for c in children if c.width > 0])

    def split_into(self, parts: int) -> None:
        if self.width <= _ENUMERATION_RATIO * parts:
            self.split_at(np.arange(self.low, self.high + 1))
        else:
            self.split_at(log_spaced(self.low, self.high, parts))

    def split_at(self, starts: Floats) -> None:
        starts = np.unique(np.r_[self.low, starts[(starts > self.low) & (starts <= self.high)]])
        ends = np.r_[starts[1:] - 1, self.high]
        self.children = [IntervalNode(low, high) for low, high in zip(starts, ends, strict=True)]

    def estimate(self) -> tuple[float, float]:
        """Its count and that count's variance, from its own answers and its children's."""
        weighted_sum, precision = self.weighted_sum, self.precision
        if parts := [child.estimate() for child in self.children if child.is_kept or precision]:
            count, variance = map(sum, zip(*parts, strict=True))
            weighted_sum, precision = weighted_sum + count / variance, precision + 1 / variance
        return weighted_sum / precision, 1 / precision

    def evidence(self, part: tuple[float, float] = _NO_EVIDENCE) -> Iterator[tuple[float, float]]:
        """Each leaf's count and its noise. An evenly filled interval vouches for its parts."""
        count, variance = self.estimate() if self.precision else (0.0, 1.0)
        count, sigma = max((count, variance**0.5), part, key=lambda pair: pair[0] / pair[1])
        if not self.children:
            yield count, sigma
            return
        counts, variances = np.transpose([child.estimate() for child in self.children])
        shares = np.array([child.span for child in self.children]) / self.span
        misfit = np.sum((counts - count * shares) ** 2 / variances)
        is_even = self.precision and misfit < len(shares) + UNDECIDED_Z * (2 * len(shares)) ** 0.5
        for child, share in zip(self.children, shares, strict=True):
            yield from child.evidence((count * share, sigma * share) if is_even else _NO_EVIDENCE)

    def spread(self, count: float) -> Iterator[tuple[IntervalNode, float]]:
        """Share `count` among the kept leaves, evenly as far as noise can explain their answers."""
        kept = [child for child in self.children if child.is_kept]
        if not kept:
            yield self, count
            return
        counts, variances = np.transpose([child.estimate() for child in kept])
        counts += (count - counts.sum()) * variances / variances.sum()
        if self.precision and len(kept) > 3:
            spans = np.array([child.span for child in kept])
            gaps = counts - count * spans / spans.sum()
            counts -= gaps * min(1.0, (len(kept) - 3) / max(np.sum(gaps**2 / variances), 1e-9))
        for child, part in zip(kept, project_to_total(counts, max(count, 0.0)), strict=True):
            yield from child.spread(part)

    def keep_unexplained(self) -> None:
        """Keep further parts of an interval while it clearly has more people than its kept ones."""
        for child in self.children:
            child.keep_unexplained()
        leaves = list(self.leaves()) if self.children and self.precision else []
        others = sorted((leaf for leaf in leaves if not leaf.is_kept), key=IntervalNode.estimate)
        if not others:
            return
        count, variance = self.weighted_sum / self.precision, 1 / self.precision
        if count < SIGNIFICANT_Z * variance**0.5:
            return
        for leaf in leaves:
            if leaf.is_kept:
                count, variance = count - leaf.estimate()[0], variance + leaf.estimate()[1]
        parts, parts_variance = np.sum([leaf.estimate() for leaf in others], axis=0)
        precision = 1 / variance + 1 / parts_variance
        count, stddev = (count / variance + parts / parts_variance) / precision, precision**-0.5
        threshold = PROBABLE_Z * stddev
        while others and count > threshold and others[-1].estimate()[0] > 0:
            others[-1].is_kept, threshold = True, stddev
            count -= others.pop().estimate()[0]

    def keep_ancestors(self) -> bool:
        """Mark the intervals that have a kept part, and return whether this one is kept."""
        if self.children:
            self.is_kept = sum(child.keep_ancestors() for child in self.children) > 0
        return self.is_kept

    def merge_empty(self) -> bool:
        """Join neighbours that seem empty, as a thin tail may show when it is counted as one.

        Returns whether anything in the interval is kept.
        """
        if self.children:
            self.is_kept = sum(child.merge_empty() for child in self.children) > 0
            if self.precision:
                runs = groupby(self.children, lambda child: child.is_kept)
                self.children = [
                    c for kept, run in runs for c in (run if kept else [_merge_nodes(*run)])
                ]
        return self.is_kept


def _merge_nodes(*run: IntervalNode) -> IntervalNode:
    count, variance = np.sum([interval.estimate() for interval in run], axis=0)
    return IntervalNode(run[0].low, run[-1].high, count / variance, 1 / variance, is_kept=False)
