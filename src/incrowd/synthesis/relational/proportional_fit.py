"""Iterative proportional fitting of a sequential model, by simulation.

A model has a table of logits for each two-way statistic. The statistic is measured with each
person's counts clipped in L2 norm, so k rows in different cells cost √k rather than k. Synthetic
people are clipped alike, which cancels the bias of clipping (indirect inference).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr

from incrowd.arrays import Bools, Floats, Ints, Merge
from incrowd.core.session import Measurement, PrivateSession
from incrowd.jit import jit
from incrowd.spec import expressions
from incrowd.spec.expressions import Expr, constant, lookup
from incrowd.spec.queries import Axis, Candidate, Count, Select, Stack, SumByCell
from incrowd.synthesis.marginal.chain import Codes, Factor
from incrowd.synthesis.marginal.denoise import denoise
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.relational.siblings import MISSING, Cohort, Siblings

_CLIPPED_PEOPLE = 100.0  # in standard deviations of the noise, and at most half of all
_MAX_CLIP_QUANTILE = 0.99
_MIN_RATIO = 1e-5  # of a denoised count to the model's: below it, the cell is empty
_ZERO_LOGIT, _MAX_LOGIT, _MAX_STEP = -18.0, 8.0, 2.0
_EM_ITERATIONS, _PRIOR_NONEMPTY_CELLS = 20, 2
# An impossible event does more harm than a rare one that is lost, unless it is only a rare hour.
_MIN_EMPTY_PROBABILITY, _SMOOTH_PROBABILITY = 0.12, 0.7
_MAX_EMPTY_RATE = 2.0  # noise over a cell's expected count, beyond which it is never called empty
_INITIAL_GAIN = 0.8
_PRIOR_ROWS = 0.5  # added to each simulated cell
_MAX_CONTEXT_GROUPS, _MAX_CONTEXTS = 8, 6
_SELECTION_SHARE = 0.2
_CONTEXT_SIGNAL = 300.0  # people over noise, for the first context that is measured
_MEAN_ABSOLUTE_DEVIATION = (2 / np.pi) ** 0.5  # of a standard normal


@dataclass(frozen=True, eq=False)
class Grouping:
    """A variable, and the group of each of its levels."""

    name: str
    groups: tuple[int, ...]

    @classmethod
    def of(cls, name: str, size: int, merge: Merge | Ints = None) -> Grouping:
        return cls(name, tuple(range(size) if merge is None else map(int, merge)))

    @cached_property
    def size(self) -> int:
        return max(self.groups) + 1

    @cached_property
    def _array(self) -> Ints:
        return np.array([*self.groups, MISSING], np.int32)

    def apply(self, codes: Codes) -> Ints:
        return self._array.take(codes[self.name])


ALL_ROWS = Grouping("\0all", (0,))


@dataclass(frozen=True)
class Statistic:
    """The distribution of `outcome` given `condition`."""

    condition: Grouping
    outcome: Grouping
    is_interaction: bool = False  # another statistic governs the outcome's own distribution
    max_logit: float = _MAX_LOGIT
    is_smooth: bool = False  # then a small count is likelier than an empty cell

    @property
    def shape(self) -> tuple[int, int]:
        return self.condition.size, self.outcome.size

    def build_axis(self, variables: Mapping[str, Expr]) -> Axis:
        row, column = (lookup(variables[g.name], g.groups) for g in (self.condition, self.outcome))
        return Axis(row * self.outcome.size + column, self.condition.size * self.outcome.size)

    def compute_cells(self, codes: Codes) -> Ints:
        row, column = self.condition.apply(codes), self.outcome.apply(codes)
        return np.where((row < 0) | (column < 0), MISSING, row * self.outcome.size + column)


@dataclass
class _Target:
    proportions: Floats  # of each row of the table
    is_zero: Bools
    clip: float
    logits: Floats
    signs: Floats | float = 0.0  # of the last step
    reversals: Floats | float = 0.0


@dataclass
class ProportionalFit:
    """`simulate` draws from the model with the current logits, and gives every variable's codes.

    `variables` has the same variables as expressions, whose window functions see the siblings.
    """

    session: PrivateSession
    siblings: Siblings
    cohort: Cohort
    person_count: float
    variables: dict[str, Expr]
    simulate: Callable[[], Codes]
    purpose: str
    _targets: dict[Statistic, _Target] = field(default_factory=dict)
    _codes: Codes = field(default_factory=dict)  # of the last simulation

    def __post_init__(self) -> None:
        self.variables[ALL_ROWS.name] = constant(0)

    @property
    def scale(self) -> float:
        """Real people for each synthetic one."""
        return self.person_count / self.cohort.person_count

    def get_group_logits(self, statistic: Statistic) -> Floats:
        """By the groups of both variables. All are 0 until the statistic is measured."""
        if target := self._targets.get(statistic):
            return np.where(target.is_zero, _ZERO_LOGIT, target.logits).round(3)
        return np.zeros(statistic.shape)

    def get_logits(self, statistic: Statistic) -> Floats:
        """By the levels of both variables."""
        levels = np.ix_(statistic.condition.groups, statistic.outcome.groups)
        return self.get_group_logits(statistic)[levels]

    def build_factor(self, statistic: Statistic) -> Factor:
        logits = self.get_group_logits(statistic)[:, statistic.outcome.groups]
        return Factor((statistic.condition.name,), (statistic.condition.groups,), logits)

    def estimate_rows(self, statistic: Statistic) -> Floats:
        """The model's table, in which each person weighs 1."""
        cells = statistic.compute_cells(self._get_codes())
        counts = np.bincount(cells + 1, self.cohort.weights, np.prod(statistic.shape) + 1)
        return counts[1:].reshape(statistic.shape) * self.scale

    def measure(self, weights: Mapping[Statistic, float], rho: float) -> None:
        """Measure the statistics, and shrink them towards the model as it is."""
        axes = {f"\0cell {i}": s.build_axis(self.variables) for i, s in enumerate(weights)}
        view = self.siblings.derive({name: axis.code for name, axis in axes.items()}).view
        requests = []
        for (statistic, weight), (name, axis) in zip(weights.items(), axes.items(), strict=True):
            part = rho * weight / sum(weights.values())
            cells = Axis(expressions.field(name), axis.size)
            clip = self._choose_clip(statistic, (2 * part) ** -0.5)
            requests.append((SumByCell(Stack((constant(1),)), clip, view, cells=cells), part))
        answers = self.session.measure(requests, self.purpose)
        for statistic, (query, _), noisy in zip(weights, requests, answers, strict=True):
            expected = self._tabulate(statistic, query.clip)[0]
            counts = _denoise_table(noisy, expected, _PRIOR_ROWS * self.scale / 10)
            is_zero = find_empty_cells(
                noisy.values.reshape(counts.shape), expected, noisy.sigma, statistic.is_smooth
            )
            is_zero |= counts < _MIN_RATIO * expected
            is_zero &= counts < counts.max(1, keepdims=True)
            counts[is_zero] = 0
            proportions = counts / counts.sum(1, keepdims=True)
            self._targets[statistic] = _Target(proportions, is_zero, query.clip, 0 * counts)

    def measure_contexts(
        self, contexts: Sequence[ChainVariable], outcome: Grouping, rho: float
    ) -> list[Statistic]:
        """Select and measure the contexts on which the model's `outcome` errs most."""
        statistics = [Statistic(_coarsen(c), outcome, True) for c in contexts if c.size > 1]
        self.variables |= {context.name: context.axis.code for context in contexts}
        signal = self.person_count * (2 * rho) ** 0.5 / _CONTEXT_SIGNAL
        count = min(int(np.clip(signal**0.5, 1, _MAX_CONTEXTS)), len(statistics))
        if count < len(statistics):
            statistics = self._select(statistics, count, _SELECTION_SHARE * rho, rho / count)
            rho *= 1 - _SELECTION_SHARE
        if statistics:
            self.measure(dict.fromkeys(statistics, 1.0), rho)
        return statistics

    def run(self, iteration_count: int) -> None:
        """A cell's gain falls whenever its step changes sign (Kesten, 1958)."""
        for target in self._targets.values():
            target.reversals = np.minimum(target.reversals, 1)
        for _ in range(iteration_count):
            for statistic, target in self._targets.items():
                fitted = self._tabulate(statistic, target.clip)[0]
                counts = target.proportions * fitted.sum(1, keepdims=True)
                if statistic.is_interaction:
                    counts = counts * (fitted.sum(0) + 1e-9) / (counts.sum(0) + 1e-9)
                prior = _PRIOR_ROWS * self.scale
                steps = np.log((counts + prior) / (fitted + prior)).clip(-_MAX_STEP, _MAX_STEP)
                target.reversals = target.reversals + (steps * target.signs < 0)
                target.signs = np.sign(steps)
                logits = target.logits + steps * _INITIAL_GAIN / (1 + target.reversals)
                target.logits = logits.clip(-statistic.max_logit, statistic.max_logit)
            self._codes = {}

    def _get_codes(self) -> Codes:
        if not self._codes:
            everyone = {ALL_ROWS.name: np.zeros(len(self.cohort.people), np.int8)}
            self._codes = self.cohort.codes | self.simulate() | everyone
        return self._codes

    def add_codes(self, codes: Codes) -> None:
        """Add a new variable to the last simulation. `simulate` must give it from then on."""
        self._get_codes().update(codes)

    def get_simulated(self, name: str) -> Ints:
        return self._get_codes()[name]

    def _tabulate(self, statistic: Statistic, clip: float) -> tuple[Floats, Floats]:
        """The simulated answer at the real number of people, and each person's norm."""
        cells, size = statistic.compute_cells(self._get_codes()), int(np.prod(statistic.shape))
        table, norms = _sum_clipped_counts(cells, self.cohort.people, size, clip)
        return table.reshape(statistic.shape) * self.scale, norms

    def _choose_clip(self, statistic: Statistic, noise_multiplier: float) -> float:
        norms = self._tabulate(statistic, 1.0)[1]
        quantile = 1 - _CLIPPED_PEOPLE * noise_multiplier / self.person_count
        quantile = float(np.clip(quantile, 0.5, _MAX_CLIP_QUANTILE))
        return float(np.quantile(norms[norms > 0], quantile)) if norms.any() else 1.0

    def _select(
        self, statistics: list[Statistic], count: int, rho: float, measurement_rho: float
    ) -> list[Statistic]:
        outcome = statistics[0].outcome.name
        view = self.siblings.derive({outcome: self.variables[outcome]}).view
        variables, candidates = self.variables | {outcome: expressions.field(outcome)}, []
        for statistic in statistics:
            expected = self.estimate_rows(statistic).ravel()
            # The error that a measurement would leave: its noise, and the simulation's own.
            variances = np.minimum(expected**2, 1 / (2 * measurement_rho)) + expected * self.scale
            handicap = _MEAN_ABSOLUTE_DEVIATION * float(np.sqrt(variances).sum())
            query = Count((statistic.build_axis(variables),), view)
            candidates.append(Candidate(query, expected, handicap=handicap))
        selection, indices, selected = Select(tuple(candidates)), list(range(len(statistics))), []
        for _ in range(count):
            indices.remove(
                best := self.session.select(selection, indices, rho / count, self.purpose)
            )
            selected.append(statistics[best])
        return selected


def _coarsen(variable: ChainVariable) -> Grouping:
    merges = [m for m in variable.resolutions if variable.groups(m) <= _MAX_CONTEXT_GROUPS]
    return Grouping.of(variable.name, variable.size, (merges or variable.resolutions[:1])[-1])


def find_empty_cells(
    observed: Floats, expected: Floats, stddev: float, is_smooth: bool = False
) -> Bools:
    """The cells that may well be empty, or if `is_smooth` those that probably are.

    A cell that is not empty has a count that is exponential with the `expected` mean. The prior
    probability of an empty cell is estimated (empirical Bayes), so a sparse table loses its noise
    and a dense one keeps its small cells.
    """
    z_scores, rates = observed / stddev, stddev / expected.clip(1e-9 * stddev)
    log_ratios = np.log(rates * (2 * np.pi) ** 0.5) + (z_scores - rates) ** 2 / 2
    log_ratios = np.where(rates > 20, 0, log_ratios + log_ndtr(z_scores - rates))
    ratios, prior = np.exp(log_ratios.clip(-50, 50)), 0.5
    for _ in range(_EM_ITERATIONS):
        posterior = prior / (prior + (1 - prior) * ratios)
        prior = posterior[rates < 1].sum() / (np.sum(rates < 1) + _PRIOR_NONEMPTY_CELLS)
    return (posterior > (_SMOOTH_PROBABILITY if is_smooth else _MIN_EMPTY_PROBABILITY)) & (
        rates < _MAX_EMPTY_RATE
    )


def _denoise_table(noisy: Measurement, expected: Floats, min_count: float) -> Floats:
    """The outcome's own distribution first, as its evidence is pooled over all conditions."""
    observed, prior = noisy.values.reshape(expected.shape), expected + min_count
    if len(prior) > 1:
        totals = prior.sum(0, keepdims=True)
        stddev = np.full(totals.shape, noisy.sigma * len(prior) ** 0.5)
        prior = prior * denoise(observed.sum(0, keepdims=True), totals, stddev, False) / totals
    return denoise(observed, prior, np.full(prior.shape, noisy.sigma), False)


def stack_factors(factors: Sequence[Factor], codes: Codes, size: int) -> tuple[Floats, Ints]:
    """The factors' weights as one table, and for each row its index under each factor."""
    row_count = len(next(iter(codes.values())))
    starts = np.cumsum([0, *(len(factor.table) for factor in factors)])
    cells = np.empty((row_count, len(factors)), np.int32)
    for index, factor in enumerate(factors):
        cells[:, index] = factor.cells(codes, row_count) + starts[index]
    return np.exp(np.vstack([np.zeros((0, size)), *(factor.table for factor in factors)])), cells


@jit(boundscheck=True)
def draw_index(weights: Floats, quantile: float) -> int:
    """The index at `quantile` of the distribution that is proportional to `weights`."""
    threshold, cumulative = quantile * weights.sum(), 0.0
    for index in range(len(weights) - 1):
        cumulative += weights[index]
        if cumulative > threshold:
            return index
    return len(weights) - 1


@jit()
def _sum_clipped_counts(cells: Ints, people: Ints, size: int, clip: float) -> tuple[Floats, Floats]:
    table, counts, norms = np.zeros(size), np.zeros(size), np.zeros(people[-1] + 1)
    start, squares = 0, 0.0
    for row in range(len(cells)):
        if cells[row] >= 0:
            squares += 2 * counts[cells[row]] + 1
            counts[cells[row]] += 1
        if row + 1 == len(cells) or people[row + 1] != people[row]:
            norms[people[row]] = squares**0.5
            for cell in cells[start : row + 1]:
                if cell >= 0:
                    table[cell] += clip / max(norms[people[row]], clip)
                    counts[cell] = 0
            start, squares = row + 1, 0.0
    return table, norms
