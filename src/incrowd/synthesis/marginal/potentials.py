"""A clique's potential while it is fitted, and its measurements at several resolutions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats, Merge, make_membership_matrix, merge_levels
from incrowd.synthesis.marginal.chain import Factor
from incrowd.synthesis.marginal.denoise import MIN_ZERO_SIGNAL, denoise
from incrowd.synthesis.marginal.measurements import (
    LARGE_SIZE,
    ChainVariable,
    MarginalMeasurement,
    compute_normal_scores,
    map_groups,
)

_MAX_LOGIT = 14.0
_RAKING_ITERATIONS = 5
# Collinear parents could match their noisy marginals only by huge logits that cancel. So a ridge
# holds a logit near its value without other potentials, in cells where noise hides such a change.
_RIDGE, _LOGIT_STDDEV = 2.0, 0.3
_TARGET_ZERO_SIGNAL = 50.0  # a false zero would erase the ranking of the rows in its cell
_DAMPING = 0.1  # in standard deviations of the noise
_TEMPLATE_EXPONENTS = np.array([0, 1.5, 2.5])[:, None, None]  # to weaken or sharpen dependence
_MIXING_STEPS, _MIXING_PRECISION, _MIXING_Z = 3, 4.0, 1.2
_MAX_SMOOTH_LOG_RATIO = 1.5  # log ratios up to this size vary smoothly along an ordered column
_MIN_COPULA_CORRELATION = 0.5  # of two ordered columns, from which Gaussian copulas are templates
# Of the difference of their normal scores, per squared number of groups in the table.
_COPULA_PRECISIONS = np.geomspace(0.02, 0.6, 4)[:, None, None]


def get_parent_merges(
    measurement: MarginalMeasurement, variables: Mapping[str, ChainVariable]
) -> tuple[Merge, ...]:
    """The resolution of a factor's parents. A single one has all its levels, if that is cheap."""
    sizes = [variables[name].size for name in measurement.clique]
    is_cheap = len(sizes) == 2 and min(sizes) <= LARGE_SIZE
    return (None,) if is_cheap else measurement.merges[:-1]


class CliquePotential:
    """Marginals of one clique, whose last column is the child. They may differ in resolution."""

    def __init__(
        self,
        measurements: Sequence[MarginalMeasurement],
        variables: Mapping[str, ChainVariable],
        shares: Mapping[str, Floats],
        has_target: bool,
    ) -> None:
        *parents, name = clique = measurements[0].clique
        self._parents, self._merges = tuple(parents), get_parent_merges(measurements[0], variables)
        self._is_pair = self._merges == (None,)
        sizes = [variables[p].groups(m) for p, m in zip(parents, self._merges, strict=True)]
        self._shape, self._shares = (*sizes, variables[name].size), shares[name]
        self._parent_shares = shares[parents[0]]
        self._min_zero_signal = _TARGET_ZERO_SIGNAL if has_target else MIN_ZERO_SIGNAL
        self._coarsened = _coarsen_marginals(measurements, variables, shares, self._is_pair)
        is_ordered = self._is_pair and all(variables[c].ordered > 2 for c in clique)
        self._scores = [_to_normal_scores(variables[c], shares[c]) for c in clique if is_ordered]
        self.logits: Floats = np.zeros((math.prod(sizes), variables[name].size))
        self.target: Floats | None = None  # the child's distribution in each cell of the parents
        self._prior_logits: Floats = self.logits
        self._ridges: Floats = self.logits
        self._tolerance = 0.0

    def to_factor(self) -> Factor:
        return Factor(self._parents, self._merges, self.logits.reshape(self._shape).round(3))

    def estimate_target(self, prior: Floats) -> None:
        """Update `prior`, the model's marginal without this potential, at each resolution."""
        table: Floats = prior + 1e-7 * (prior.sum(1, keepdims=True) + 1e-3) * self._shares
        total = table.sum()
        rows = total * self._parent_shares if self._is_pair else table.sum(1)
        if self._is_pair:  # a level that no particle has may still have rows
            table += 1e-4 * (prior.sum(1, keepdims=True) < 1e-9) * self._shares
        table = _rake(table, rows, total * self._shares)
        start, finest = table / rows[:, None], self._coarsened[-1]
        if self._is_pair:
            independent = np.outer(rows, self._shares)
            templates = [independent * (table / independent) ** _TEMPLATE_EXPONENTS]
            if self._scores:
                templates.append(independent * _make_copulas(finest, *self._scores))
            raked = _rake(np.concatenate(templates), rows, total * self._shares)
            table = _mix_templates(table, raked, finest)
        for marginal in self._coarsened:
            table = marginal.update(table, self._is_pair, self._min_zero_signal)
            if self._is_pair:
                table = _rake(table, rows, total * self._shares)
        self.target = table / table.sum(1, keepdims=True)
        self._prior_logits = self._normalize(np.log(self.target / start))
        counts = finest.coarsen(np.maximum(table, start * rows[:, None]))
        ridges = finest.stddev**2 / (finest.stddev**2 + (_LOGIT_STDDEV * counts) ** 2)
        self._ridges = _RIDGE * finest.upsample(ridges)
        self._tolerance = _DAMPING * float(finest.stddev.mean()) * counts.size / table.size

    def update(self, fitted: Floats, is_damped: bool) -> Floats:
        """Scale the model's marginal towards the target; return the weights' ratio.

        Damping keeps a cell that other potentials rule out from getting an ever larger weight.
        """
        assert self.target is not None
        fitted = fitted + 1e-9 * self._shares
        target = self.target * fitted.sum(1, keepdims=True)
        offset = is_damped * self._tolerance * (target > fitted)
        steps = np.log((target + offset) / (fitted + offset) + 1e-30)
        steps += self._ridges * (self._prior_logits - self.logits)
        logits = self._normalize(self.logits + steps / (1 + self._ridges))
        change, self.logits = logits - self.logits, logits
        return np.exp(change)

    def _normalize(self, logits: Floats) -> Floats:
        logits = logits - np.log(np.exp(logits) @ self._shares)[:, None]
        return logits.clip(-_MAX_LOGIT, _MAX_LOGIT)


def _to_normal_scores(variable: ChainVariable, shares: Floats) -> Floats:
    """A missing value has none."""
    scores = compute_normal_scores(shares[: variable.ordered])
    return np.r_[scores, [np.nan] * (variable.size - variable.ordered)]


def _make_copulas(marginal: CoarsenedMarginal, first: Floats, second: Floats) -> Floats:
    """Kernels of Gaussian copulas, if the columns are strongly correlated."""
    x, y = (
        merge_levels(np.tanh(np.nan_to_num(scores)), [merge])
        / merge_levels(np.ones(len(scores)), [merge])
        for scores, merge in zip((first, second), marginal.merges, strict=True)
    )
    counts = marginal.counts
    correlation = x @ counts @ y / max(abs(counts.sum(1) @ x**2 * (counts.sum(0) @ y**2)), 1) ** 0.5
    if abs(correlation) < _MIN_COPULA_CORRELATION:
        return np.empty((0, len(first), len(second)))
    gaps = np.nan_to_num(first[:, None] - np.sign(correlation) * second) ** 2
    gaps -= gaps.min(1, keepdims=True)
    return np.exp(-(_COPULA_PRECISIONS * min(counts.shape) ** 2 * gaps / 2).clip(0, _MAX_LOGIT))


def _mix_templates(table: Floats, templates: Floats, marginal: CoarsenedMarginal) -> Floats:
    """Move `table` towards those of `templates` that significantly improve its fit.

    One coefficient pools all the cells, so it finds mass that is below the noise in each of them.
    """
    coarsened, expected = marginal.coarsen(templates), marginal.coarsen(table)
    precisions = 1 / (marginal.stddev**2 + marginal.counts.clip(0))
    for _ in range(_MIXING_STEPS):
        directions = coarsened - expected
        information = np.sum(directions**2 * precisions, axis=(1, 2)) + _MIXING_PRECISION
        slopes = np.sum(directions * (marginal.counts - expected) * precisions, axis=(1, 2))
        steps = ((slopes - _MIXING_Z * np.sqrt(information)) / information).clip(0, 1)
        best = np.argmax(steps * (2 * slopes - steps * information))
        if not steps[best]:
            break
        step = min(slopes[best] / information[best] - _MIXING_Z**2 / slopes[best], 1)
        table = table + step * (templates[best] - table)
        expected = expected + step * directions[best]
    return table


def _rake(tables: Floats, rows: Floats, columns: Floats) -> Floats:
    """Scale a table, or each of a stack, to the totals `rows` and `columns`."""
    row_scales = np.ones(tables.shape[:-1])
    for _ in range(_RAKING_ITERATIONS):
        column_scales = columns / np.vecmat(row_scales, tables)
        row_scales = rows / np.matvec(tables, column_scales)
    return tables * column_scales[..., None, :] * row_scales[..., None]


@dataclass(frozen=True)
class CoarsenedMarginal:
    """Noisy counts of parent cells by the child's levels, each merged into groups."""

    counts: Floats
    stddev: Floats
    merges: tuple[Merge, Merge]
    interpolations: tuple[Floats | None, Floats | None]  # levels by groups, for an ordered axis

    def coarsen(self, tables: Floats) -> Floats:
        return merge_levels(tables, (None,) * (tables.ndim - 2) + self.merges)

    def upsample(self, table: Floats, is_smooth: bool = False) -> Floats:
        for axis, (merge, matrix) in enumerate(zip(self.merges, self.interpolations, strict=True)):
            if is_smooth and matrix is not None:
                table = table @ matrix.T if axis else matrix @ table
            elif merge:
                table = table.take(merge, axis)
        return table

    def update(self, table: Floats, has_fixed_totals: bool, min_zero_signal: float) -> Floats:
        """`table`, changed as smoothly as will make it agree with the denoised counts."""
        expected = self.coarsen(table)
        target = denoise(self.counts, expected, self.stddev, has_fixed_totals, min_zero_signal)
        if any(matrix is not None for matrix in self.interpolations):
            smooth = np.log(target / expected).clip(-_MAX_SMOOTH_LOG_RATIO, _MAX_SMOOTH_LOG_RATIO)
            table = table * np.exp(self.upsample(smooth, is_smooth=True))
        return table * self.upsample(target / self.coarsen(table))


def _coarsen_marginals(
    measurements: Sequence[MarginalMeasurement],
    variables: Mapping[str, ChainVariable],
    shares: Mapping[str, Floats],
    is_pair: bool,
) -> list[CoarsenedMarginal]:
    """One marginal for each resolution, pooling every measurement that is at least so fine."""
    axes = [variables[name] for name in measurements[0].clique]
    resolutions = [table.merges for table in measurements]
    if is_pair:  # a broad pattern may be significant in coarser sums alone
        finest = max(measurements, key=lambda table: table.counts.size).merges
        resolutions.append(tuple(map(ChainVariable.coarsen, axes, finest, strict=True)))
    marginals = []
    for merges in dict.fromkeys(resolutions):
        parent, child = merges[0] if is_pair else None, merges[-1]
        interpolations = (
            _make_interpolation(parent, axes[0], shares[axes[0].name]),
            _make_interpolation(child, axes[-1], shares[axes[-1].name]),
        )
        counts, stddev = _pool_measurements(measurements, axes, merges)
        marginals.append(CoarsenedMarginal(counts, stddev, (parent, child), interpolations))
    return sorted(marginals, key=lambda marginal: marginal.counts.size)


def _pool_measurements(
    measurements: Sequence[MarginalMeasurement],
    axes: Sequence[ChainVariable],
    merges: Sequence[Merge],
) -> tuple[Floats, Floats]:
    """The inverse-variance weighted counts at one resolution, and their standard deviations."""
    counts, precisions = [], []
    for table in measurements:
        groups = list(map(map_groups, table.merges, merges, strict=True))
        if () not in groups:
            counts.append(merge_levels(table.counts, groups))
            cells = merge_levels(np.ones(table.counts.shape), groups)
            precisions.append(1 / (cells * table.stddev**2 + 1e-6))
    shape = -1, axes[-1].groups(merges[-1])  # parent cells by the child's groups
    pooled = np.average(counts, 0, precisions)
    return pooled.reshape(shape), np.sum(precisions, 0).reshape(shape) ** -0.5


def _make_interpolation(merge: Merge, variable: ChainVariable, shares: Floats) -> Floats | None:
    """A map from groups to levels that is linear between the groups' midpoints."""
    if merge is None or (ordered := variable.ordered) <= 2:
        return None
    matrix, known = make_membership_matrix(merge).astype(float), merge[ordered - 1] + 1
    ranks = np.cumsum(shares) - shares / 2
    midpoints = ((ranks * shares) @ matrix / (shares @ matrix))[:known]
    positions = np.interp(ranks[:ordered], midpoints, np.arange(known))
    matrix[:ordered, :known] = np.maximum(1 - np.abs(positions[:, None] - np.arange(known)), 0)
    return matrix
