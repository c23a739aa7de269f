"""The marginals that may be measured next, each with the model's expected counts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product

import numpy as np

from incrowd.arrays import Floats, Ints, Merge, merge_levels, tabulate
from incrowd.spec.queries import Candidate, Count
from incrowd.spec.views import View
from incrowd.synthesis.marginal.fit import ChainModel
from incrowd.synthesis.marginal.measurements import ChainVariable, map_groups

_MAX_CELLS, _MAX_SEARCHED_CELLS = 2_500, 130
_MAX_PAIR_CELLS = 40_000
# The least mean count in a table of three or more columns: in rows, and in standard deviations.
_MIN_CELL_COUNT, _MIN_CELL_SIGNAL = 8, 2.5
_MIN_SUBTLE_SIGNAL = 70  # the same, for an effect of a few percent
_MIN_SPARSE_SIGNAL = 1 / 6  # the same, in a table of two
_PARTICLE_VARIANCE = 0.3  # of balanced draws, relative to that of independent ones
_MAX_PREDICTORS = 24  # among which three-way effects are searched
_RANK_EXPONENT, _TRIPLE_ODDS = 1.0, 3.0  # the prior odds against an effect rise with the rank
_MAX_OUTCOMES, _MAX_GROUPS = 5, 12  # along the axes of a three-way table
_MEAN_ABSOLUTE_DEVIATION = (2 / np.pi) ** 0.5  # of a standard normal


@dataclass(frozen=True)
class CandidateMarginal:
    clique: tuple[str, ...]
    merges: tuple[Merge, ...]
    candidate: Candidate


@dataclass(frozen=True)
class _MainEffect:
    size: float  # how many rows' outcomes the predictor explains
    binary_split: Merge
    finer: list[Merge]


@dataclass(frozen=True)
class CandidateBuilder:
    """Builds a round's candidates, of which those selected will get noise of `stddev`."""

    variables: Mapping[str, ChainVariable]
    model: ChainModel
    stddev: float
    selection_scale: float  # of the exponential mechanism
    view: View
    _codes: dict[tuple[str, Merge], Ints] = field(default_factory=dict)  # merged particles

    def build_pairs(
        self, pair: tuple[str, ...], prior_odds: float = 1.0, has_target: bool = False
    ) -> Iterator[CandidateMarginal]:
        """Two columns at each suitable resolution."""
        first, second = (self.variables[name] for name in pair)
        both = product(first.resolutions, second.resolutions)
        options = [(a, b) for a, b in both if _are_equally_fine(first, a, second, b)]
        # A table with far more cells than the people can fill is noise, even if it is sparse.
        max_cells = min(self.model.rows / (_MIN_SPARSE_SIGNAL * self.stddev), _MAX_PAIR_CELLS)
        options = [
            (a, b) for a, b in options if first.groups(a) * second.groups(b) <= max_cells
        ] or options[:1]
        return self._build_candidates(pair, options, prior_odds, has_target)

    def build_clique(
        self, clique: tuple[str, ...], prior_odds: float = 1.0, is_subtle: bool = False
    ) -> CandidateMarginal:
        """Three or more columns, as finely as the noise allows; coarsely if `prior_odds` > 1.

        An effect that `is_subtle`, such as a lift, needs larger cells along ordered columns.
        """
        variables = [self.variables[name] for name in clique]
        is_subtle = is_subtle and any(variable.ordered > 2 for variable in variables)
        signal = _MIN_SUBTLE_SIGNAL if is_subtle else _MIN_CELL_SIGNAL
        max_cells = self.model.rows / max(signal * self.stddev, _MIN_CELL_COUNT)
        max_cells = min(max_cells, _MAX_SEARCHED_CELLS if prior_odds > 1 else _MAX_CELLS)
        indices = [len(variable.resolutions) - 1 for variable in variables]
        sizes = [variable.size for variable in variables]
        while math.prod(sizes) > max_cells and any(indices):
            axis = max(range(len(clique)), key=lambda i: sizes[i] * (indices[i] > 0))
            indices[axis] -= 1
            sizes[axis] = variables[axis].groups(variables[axis].resolutions[indices[axis]])
        merges = tuple(v.resolutions[index] for v, index in zip(variables, indices, strict=True))
        return next(self._build_candidates(clique, [merges], prior_odds))

    def build_for_target(
        self, predictors: Sequence[str], target: str, limit: int
    ) -> Iterator[CandidateMarginal]:
        """One or two predictors with the target. Strong ones are the likeliest to matter."""
        outcome = self.variables[target]
        coarse = [m for m in outcome.resolutions if outcome.groups(m) <= _MAX_OUTCOMES]
        merge = coarse[-1] if coarse else outcome.resolutions[0]
        effects = {name: self._estimate_effect(name, target) for name in predictors}
        ranked = sorted(predictors, key=lambda name: -effects[name].size)
        for rank, name in enumerate(ranked, 1):
            yield from self.build_pairs((name, target), rank**_RANK_EXPONENT, True)
        ranked = ranked[: min(max(math.isqrt(limit), 2), _MAX_PREDICTORS)]
        for pair in combinations([name for name in predictors if name in ranked], 2):
            a, b = (effects[name] for name in pair)
            options = [
                *((a.binary_split, finer) for finer in b.finer),
                *((finer, b.binary_split) for finer in a.finer),
                (a.finer[0], b.finer[0]),
                (a.finer[-1], b.finer[-1]),
            ]
            best, second = sorted(ranked.index(name) + 1 for name in pair)
            merges = [(*option, merge) for option in dict.fromkeys(options)]
            yield from self._build_candidates(
                (*pair, target), merges, _TRIPLE_ODDS * best * second**0.3, True
            )

    def _estimate_effect(self, name: str, target: str) -> _MainEffect:
        variable, table = (
            self.variables[name],
            self._project_model((name, target), (None, None)) + 1e-9,
        )
        totals = table.sum(1)
        residuals = table - np.outer(totals, table.sum(0)) / table.sum()
        size = float(np.sqrt(np.sum(residuals**2 / (totals[:, None] + self.stddev))))
        finer = [m for m in variable.resolutions if 2 < variable.groups(m) <= _MAX_GROUPS]
        if variable.size == 2:
            return _MainEffect(size, None, [None])
        rates = (
            residuals @ np.linalg.svd(residuals / np.sqrt(totals)[:, None], False)[2][0] / totals
        )
        order = np.arange(variable.size) if variable.ordered else np.argsort(rates)
        cumulative, below = np.cumsum((rates * totals)[order])[:-1], np.cumsum(totals[order])[:-1]
        cut = np.argmax(cumulative**2 / (below * (1 - below / totals.sum()) + self.stddev))
        binary_split = tuple((np.argsort(order) > cut).astype(int).tolist())
        return _MainEffect(size, binary_split, finer or variable.resolutions[:1])

    def _project_model(self, clique: tuple[str, ...], merges: tuple[Merge, ...]) -> Floats:
        codes, sizes = [], []
        for key in zip(clique, merges, strict=True):
            if key not in self._codes:
                levels, merge = self.model.particles[key[0]], key[1]
                self._codes[key] = (
                    levels if merge is None else np.array(merge, np.int16).take(levels)
                )
            codes.append(self._codes[key])
            sizes.append(self.variables[key[0]].groups(key[1]))
        return tabulate(codes, sizes) * (self.model.rows / len(codes[0]))

    def _build_candidates(
        self,
        clique: tuple[str, ...],
        options: Sequence[tuple[Merge, ...]],
        prior_odds: float = 1.0,
        has_target: bool = False,
    ) -> Iterator[CandidateMarginal]:
        """The penalty includes log(`prior_odds` × options), to offset the selection's noise."""
        variables = [self.variables[name] for name in clique]
        # The rows are counted once, at a resolution from which every option follows.
        bases = tuple(v.find_refinement([o[i] for o in options]) for i, v in enumerate(variables))
        if len(clique) == 2 and variables[0].size * variables[1].size <= _MAX_CELLS:
            bases = None, None  # the table that other steps have already counted
        table = self._project_model(clique, bases)
        axes = tuple(map(ChainVariable.merge_axis, variables, bases, strict=True))
        sampling = 1 + self.model.rows / len(self.model.particles[clique[0]]) * _PARTICLE_VARIANCE
        for merges in options:
            regroupings = tuple(map(map_groups, bases, merges, strict=True))
            expected, weights = merge_levels(table, regroupings), 1.0
            if has_target:  # the commonest outcome's cells mostly reflect the predictors
                shares = np.maximum(merge_levels(self.model.shares[clique[-1]], merges[-1:]), 0.02)
                weights = (shares.min() / shares) ** 0.5
            # The error that measuring cannot remove: noise, though small cells will keep the
            # model's value, and the sampling error of the real rows and of the particles.
            variance = expected + 0.1 * min(expected.shape[-2:]) * expected**2
            noise = self.stddev**2
            errors = np.sqrt(variance * noise / (variance + noise) + sampling * expected)
            penalty = _MEAN_ABSOLUTE_DEVIATION * (errors * weights).sum()
            penalty += self.selection_scale * math.log(prior_odds * len(options))
            count = Count(axes, self.view, merges=regroupings)
            candidate = Candidate(count, expected, weights, float(penalty))
            yield CandidateMarginal(clique, merges, candidate)


def _are_equally_fine(first: ChainVariable, a: Merge, second: ChainVariable, b: Merge) -> bool:
    """Exclude unbalanced marginals: two ordered columns are best cut about equally finely."""
    if first.ordered <= 2 or second.ordered <= 2:
        return True
    i, j = first.resolutions.index(a), second.resolutions.index(b)
    return i == j or (i < j and a is None) or (j < i and b is None)
