"""Sums by cell in which each person's vector, over all their rows and cells, has a bounded norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from incrowd.aggregation.grouping import SegmentCells
from incrowd.aggregation.moments import NoisySums, append_total
from incrowd.aggregation.refresh import BoundRecord
from incrowd.arrays import Floats
from incrowd.core.session import Measurement
from incrowd.inference.bounds import Bound, BoundedValue, Tail
from incrowd.spec import expressions
from incrowd.spec.expressions import Aggregate, Expr, call, constant, lookup, where
from incrowd.spec.queries import Axis, Stack, SumByCell
from incrowd.spec.views import Group, View

BOUND_PURPOSE, ERROR_PURPOSE = "bounds on each person", "sampling errors"
CELL_COUNT = expressions.field("cells")  # how many cells a person has rows in
MAX_SQUARE = 1.5  # of a person's total in a sum of squares, in units of the squared clip

# A sum over many cells is measured in two layers: with a low clip, and with the full one.
_MIN_LAYERED_CELLS, _MAX_LOW_CLIP = 12, 0.65  # the latter as a fraction of the full clip
_LOW_SHARE = 0.7  # of the sum's budget
_LOW_MULTIPLIER = 4.0  # most of the low layer's bias is predicted, so it can afford that much more
_GAP_ERROR = 0.15  # relative, of the total gap that the tails imply
_TREND_SCALES = (0.9, 0.3)  # the prior's, of the gap's linear and quadratic terms in a cell's mean
_UNPREDICTED_FRACTION = 0.3  # of a cell's gap between the layers
_MIN_CELL_FRACTION = 0.1  # of the mean count: a smaller cell's own mean is mostly noise
_OUTLIER_Z = 2.5  # a cell whose gap is further from its prediction keeps most of that gap
_HIDDEN_GAP = 0.25  # what a cell's gap may miss its prediction by unseen, in units of its noise


@dataclass(frozen=True)
class SumOptions:
    weight: Expr | None = None  # of each row; None stands for 1
    people: float = 1.0  # a noisy count
    cells_per_person: float = 1.0  # about the most cells that one person's rows are in
    has_unbounded_rows: bool = False  # a few people may hold most of the rows
    bounds: BoundRecord = field(default_factory=BoundRecord)

    def apply_weight(self, value: Expr) -> Expr:
        return value if self.weight is None else value * self.weight


def group_by_cell(cells: Axis, values: Sequence[Expr]) -> tuple[View, list[Expr]]:
    """A view with one row for each person and cell, and each value's sum in it."""
    names = list(map(str, range(len(values))))
    group = Group((cells.code,), tuple((n, "sum", v) for n, v in zip(names, values, strict=True)))
    return (group,), list(map(expressions.field, names))


def make_norm(cells: Axis, parts: Sequence[Expr]) -> BoundedValue:
    """The length of a person's vector of sums by cell, with the sign of its total.

    Its view has one row a person, which also has `CELL_COUNT`.
    """
    view, (first, *others) = group_by_cell(cells, parts)
    squares = sum((part * part for part in others), first * first)
    fields: tuple[tuple[str, Aggregate, Expr], ...] = (
        ("squares", "sum", squares),
        ("total", "sum", sum(others, first)),
        ("cells", "sum", constant(1)),
    )
    sign = where(expressions.field("total") < 0, -1, 1)
    return BoundedValue(
        call("sqrt", expressions.field("squares")) * sign, (*view, Group((), fields))
    )


def choose_bound(tail: Tail, noise_multiplier: float, min_clip: float = 0.0) -> Bound:
    """Of an open interval only the near end counts, and a lower clip brings that closer."""
    return tail.choose_bound(noise_multiplier * (2 if tail.is_unbounded else 1), min_clip)


def make_square_query(cells: Axis, values: Sequence[Expr], limits: Floats) -> SumByCell:
    """Each person's squared totals, as fractions of each cell's entry in `limits`."""
    view, totals = group_by_cell(cells, values)
    squares = tuple(total * total / lookup(cells.code, limits) for total in totals)
    return SumByCell(Stack(squares), 1.0, view, cells=cells)


@dataclass(frozen=True)
class _Gap:
    """What a low clip removes from a sum and the full clip keeps, by the tails of the norms."""

    total: float = 0.0
    stddev: float = 0.0  # of `total`
    length: float = 0.0  # as `total`, without the signs
    squares: float = 0.0  # the sum over people of the square of their part


@dataclass(frozen=True, eq=False)
class LayeredSum:
    """A sum by cell. Where cells are many, a second measurement has a lower clip and less noise.

    What the low clip removes from a cell follows mostly from the cell's size and mean. So the gap
    between the layers is regressed on those, and shrunk towards the fit.
    """

    cells: SegmentCells
    parts: tuple[Expr, ...]
    clips: Floats  # of each fine cell
    low_clip: float | None = None
    gap: _Gap = field(default_factory=_Gap)

    @classmethod
    def plan(
        cls,
        cells: SegmentCells,
        parts: Sequence[Expr],
        clips: Floats,
        tails: tuple[Tail, Tail],
        noise_multiplier: float,
        loss_factor: float,
    ) -> LayeredSum:
        """`tails` are those of the negative and positive norms, and `noise_multiplier` is that of
        one cell. A sum loses from 1 to about `loss_factor` squared times what the norms do.
        """
        clip, multiplier = float(clips[0]), noise_multiplier * cells.size * _LOW_MULTIPLIER
        low_clip = max(tail.choose_bound(multiplier).clip for tail in tails)
        is_useful = cells.size >= _MIN_LAYERED_CELLS and 0 < low_clip <= _MAX_LOW_CLIP * clip
        if not is_useful or np.ptp(clips):
            return cls(cells, tuple(parts), clips)
        (below, above), squares = (
            [t.compute_moment(power, clip) - t.compute_moment(power, low_clip) for t in tails]
            for power in (1, 2)
        )
        length = below + above
        stddev = length * (_GAP_ERROR + loss_factor - 1)
        square_sum = max(sum(squares) - 2 * low_clip * length, 0)
        gap = _Gap((above - below) * loss_factor, stddev, length * loss_factor, square_sum)
        return cls(cells, tuple(parts), clips, low_clip, gap)

    def list_requests(self, rho: float) -> list[tuple[SumByCell, float]]:
        fine = self.cells.fine
        if np.ptp(self.clips):
            parts = tuple(part / lookup(fine.code, self.clips) for part in self.parts)
            return [(SumByCell(Stack(parts), 1.0, cells=fine), rho)]
        layers = [
            (self.clips[0], 1 - _LOW_SHARE * bool(self.low_clip)),
            (self.low_clip, _LOW_SHARE),
        ]
        return [
            (SumByCell(Stack(self.parts), float(clip), cells=fine), rho * share)
            for clip, share in layers
            if clip
        ]

    def estimate(
        self, answers: Sequence[Measurement], part: int = 0, sizes: NoisySums | None = None
    ) -> NoisySums:
        """From the answers to `list_requests`. Values need the cells' counts as `sizes`."""
        reshape, factors = self.cells.reshape, self.clips if np.ptp(self.clips) else self.clips**0
        values = reshape(answers[0].values[:, part] * factors)
        variances = append_total(reshape((answers[0].sigma * factors) ** 2))
        if self.low_clip:
            low = reshape(answers[1].values[:, part]).ravel()
            counts = reshape(answers[1].values[:, 0]) if sizes is None else sizes.values[:-1]
            gaps, gap_variances = self._estimate_gaps(
                values.ravel() - low, answers[0].sigma, low, counts.ravel(), part == 0
            )
            values = (low + gaps).reshape(values.shape)
            variances[:-1] = (gap_variances + answers[1].sigma ** 2).reshape(values.shape)
        return NoisySums(append_total(values), variances)

    def _estimate_gaps(
        self, observed: Floats, stddev: float, sums: Floats, counts: Floats, is_main: bool
    ) -> tuple[Floats, Floats]:
        """The posterior mean and variance of each cell's gap, in a Bayesian linear model."""
        counts = np.maximum(counts, max(float(counts.mean()), 1e-300) * _MIN_CELL_FRACTION)
        shares, means = counts / counts.sum(), sums / counts
        means = means - shares @ means
        scores = (means / max(math.sqrt(shares @ means**2), 1e-300)).clip(-3, 3)
        # The tails tell the total gap only of the part that dominates the norms.
        gap = self.gap if is_main else replace(self.gap, total=0.0, stddev=self.gap.length)
        scales = gap.stddev, *(gap.length * np.array(_TREND_SCALES))
        basis = np.c_[scores**0, scores, scores**2 - 1] * scales * shares[:, None]
        variances = gap.squares * shares + (_HIDDEN_GAP * stddev) ** 2
        predicted = start = gap.total * shares
        unexplained = np.zeros(len(shares))
        for _ in range(3):
            prior = variances + (_UNPREDICTED_FRACTION * predicted) ** 2 + unexplained
            weighted = basis / (prior + stddev**2)[:, None]
            covariance = np.linalg.inv(basis.T @ weighted + np.eye(3))
            predicted = start + basis @ covariance @ (weighted.T @ (observed - start))
            squares, expected = (observed - predicted) ** 2, variances + stddev**2
            # Beyond chance: in single cells, and in the spread of all of them.
            outliers = (squares - _OUTLIER_Z**2 * expected).clip(0) * 2
            spread = np.mean(np.minimum(squares / expected, _OUTLIER_Z**2))
            unexplained = outliers + max(spread - 1 - math.sqrt(2 / len(shares)), 0) * expected
        gains = prior / (prior + stddev**2)
        fit_variances = ((basis @ covariance) * basis).sum(axis=1)
        gaps = predicted + gains * (observed - predicted)
        return gaps, gains * stddev**2 + (1 - gains) ** 2 * fit_variances
