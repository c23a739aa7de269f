"""The variables of a table, noisy marginals of them, and least-squares estimates from those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from incrowd.arrays import (
    Floats,
    Merge,
    compute_nested_merges,
    compute_rank_scores,
    make_membership_matrix,
    project_to_total,
)
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import lookup
from incrowd.spec.queries import Axis

_ORDERED_SIZES = (2, 4, 7, 12, 20, 40)
LARGE_SIZE = 128  # levels, from which a variable is costly to fit
_NOMINAL_SIZES = (6, 16, 40, 150)


@dataclass(frozen=True, eq=False)
class ChainVariable:
    """A column as the synthesizer sees it. Its first `ordered` levels have an order."""

    name: str
    axis: Axis
    ordered: int
    margin: OneWayMarginal

    @classmethod
    def of(cls, encoding: Encoding, margin: OneWayMarginal) -> ChainVariable:
        ordered = encoding.ordered_size if isinstance(encoding, Bins) else 0
        return cls(encoding.name, encoding.axis, ordered, margin)

    @property
    def size(self) -> int:
        return self.axis.size

    @cached_property
    def resolutions(self) -> list[Merge]:
        """Ways to group its levels, from coarse to fine, as a small budget needs large cells."""
        counts = self.margin.counts.clip(0)
        if self.ordered > 2:
            sizes = [size for size in _ORDERED_SIZES if 1.3 * size < self.ordered]
            weights = counts[: self.ordered]
            merges = compute_nested_merges(weights, compute_rank_scores(weights), sizes)
            rest = range(self.size - self.ordered)
            return [*((*merges[size], *(size + i for i in rest)) for size in sizes), None]
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        sizes = [size for size in _NOMINAL_SIZES if 1.5 * size < self.size]
        return [*(tuple(np.minimum(ranks, size - 1).tolist()) for size in sizes), None]

    def coarsen(self, merge: Merge) -> Merge:
        """A grouping with about a third as many groups, if the column is ordered."""
        groups = np.array(merge or range(self.size))
        count = int(groups[self.ordered - 1]) + 1 if self.ordered else 0
        if count < 5:
            return merge
        coarse = round(count / 3)
        return tuple(
            np.where(groups < count, groups * coarse // count, groups - count + coarse).tolist()
        )

    def groups(self, merge: Merge) -> int:
        return self.size if merge is None else _count_groups(merge)

    def find_refinement(self, merges: Sequence[Merge]) -> Merge:
        """The finest of `merges` if the others nest in it, or else no merge."""
        finest = max(merges, key=self.groups)
        return finest if all(map_groups(finest, merge) != () for merge in merges) else None

    def merge_axis(self, merge: Merge) -> Axis:
        return self.axis if merge is None else _merge_axis(self.axis, merge)


@lru_cache(4096)
def _merge_axis(axis: Axis, merge: tuple[int, ...]) -> Axis:
    return Axis(lookup(axis.code, merge), max(merge) + 1)


@lru_cache(4096)
def _count_groups(merge: tuple[int, ...]) -> int:
    return max(merge) + 1


@lru_cache(4096)
def map_groups(fine: Merge, coarse: Merge) -> Merge:
    """The `coarse` group of each `fine` one; an empty tuple if they do not nest."""
    if fine == coarse:
        return None
    if fine is None or coarse is None:
        return () if fine else coarse
    pairs = sorted(set(zip(fine, coarse, strict=True)))
    return tuple(group for _, group in pairs) if len(pairs) == max(fine) + 1 else ()


@dataclass(frozen=True, eq=False)
class MarginalMeasurement:
    clique: tuple[str, ...]
    merges: tuple[Merge, ...]
    counts: Floats
    stddev: float
    error: float  # the model's L1 error on this marginal before it was measured

    def project(self, clique: Sequence[str]) -> MarginalMeasurement:
        """The same counts over `clique`, in that order, with any other columns summed out."""
        axes = [self.clique.index(name) for name in clique]
        counts = np.moveaxis(self.counts, axes, range(len(axes)))
        counts = counts.sum(tuple(range(len(axes), counts.ndim)))
        stddev = self.stddev * (self.counts.size / counts.size) ** 0.5
        merges = tuple(self.merges[axis] for axis in axes)
        error = self.error * (self.stddev / stddev)
        return MarginalMeasurement(tuple(clique), merges, counts, stddev, error)


def compute_normal_scores(shares: Floats) -> Floats:
    """Of ordered levels, by the logistic approximation to the normal quantile."""
    ranks = ((np.cumsum(shares) - shares / 2) / shares.sum()).clip(1e-9, 1 - 1e-9)
    return np.log(ranks / (1 - ranks)) / 1.7


def estimate_total(
    variables: Sequence[ChainVariable], measurements: Sequence[MarginalMeasurement]
) -> float:
    totals = [(v.margin.counts.sum(), v.margin.variances.sum()) for v in variables]
    totals += [(m.counts.sum(), np.float64(m.counts.size * m.stddev**2)) for m in measurements]
    counts, variances = np.transpose(totals)
    return max(float(np.average(counts, weights=1 / (variances + 1e-9))), 1.0)


def estimate_marginal(
    variable: ChainVariable, measurements: Sequence[MarginalMeasurement], rows: float
) -> Floats:
    """The variable's distribution, by least squares over every marginal that has it."""
    precisions = 1 / (variable.margin.variances + 1e-3)
    weighted_counts = precisions * variable.margin.counts
    merged: dict[tuple[int, ...], float] = {}
    for measurement in (m for m in measurements if variable.name in m.clique):
        one_way = measurement.project([variable.name])
        precision = 1 / (one_way.stddev**2 + 1e-3)
        if merge := one_way.merges[0]:
            merged[merge] = merged.get(merge, 0.0) + precision
        else:
            precisions = precisions + precision
        weighted_counts += precision * (one_way.counts.take(merge) if merge else one_way.counts)
    # The precision matrix is diagonal plus `factor @ factor.T`, so Woodbury's identity inverts it.
    contrast = variable.margin.contrast
    factor = np.column_stack(
        [np.zeros(variable.size) if contrast is None else contrast]
        + [make_membership_matrix(merge) * precision**0.5 for merge, precision in merged.items()]
    )
    solution, scaled = np.c_[weighted_counts, np.ones(variable.size)], factor / precisions[:, None]
    core = np.eye(factor.shape[1]) + factor.T @ scaled
    solution = solution / precisions[:, None] - scaled @ np.linalg.solve(core, scaled.T @ solution)
    counts, slopes = solution.T  # `slopes` are the covariances of the counts with their total
    counts = project_to_total(counts + (rows - counts.sum()) * slopes / slopes.sum(), rows)
    # The rarer of two values may be lost in the noise, but the column would be lost with it.
    min_counts = np.sqrt(np.abs(slopes)) / 2 if variable.size == 2 else 0
    counts = np.maximum(counts, min_counts) + 1e-9 * rows
    return counts / counts.sum()
