"""Newton's method on noisy sums: cheap rounds until it settles, then the rest of the budget."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from incrowd import progress
from incrowd.arrays import Floats
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.bounds import Bound, BoundedValue, Tail, estimate_tails
from incrowd.regression.clipping import (
    choose_score_bound,
    estimate_heavy_bias,
    estimate_level_bias,
    estimate_light_bias,
)
from incrowd.regression.collinearity import HessianMeasurement, find_null_directions
from incrowd.regression.preconditioner import (
    Gradient,
    Preconditioner,
    Root,
    denoise,
    find_root,
    project_to_psd,
)
from incrowd.spec.queries import OuterProductSum, Query, Sum, Vectors, norm
from incrowd.spec.views import View

PURPOSE = "the model's coefficients"
MIN_SEARCHES, MAX_SEARCHES = 2, 24
MAX_STEP = 1.5  # as `Likelihood.distance` measures it
TRUST = 1.5  # the prior standard deviation of a step in one coefficient, for a unit of its term
_CONVERGENCE_RATIO = 6  # times the variance that noise alone would leave
_MAX_PRECISE_VARIANCE = 0.01
_SEARCH_CLIP_SHARE = 0.007  # of what is left of the budget, before each search round
_FINAL_CLIP_SHARE = 0.03
_COARSE_TAIL_FACTOR = 1.6  # by which one coarse histogram's posterior overstates a tail's count
# How many people to clip, in units of the length of a sum's noise over its clip. People differ
# more than rows do, so the last of their tail costs more noise.
_ROW_EXCESS, _PERSON_EXCESS = 2.5, 4
_MAX_CLIPPED_FRACTION = 1 / 8
_RETRY_FACTOR = 3  # how much more budget a search for the clip gets after one that saw nothing
_SPREAD_PRIOR = 1 / 3  # the relative error expected of taking the scores' covariance as isotropic
_CLIP_JUMP = 2  # a clip that grows by this factor has found a tail that earlier gradients lack


@dataclass(frozen=True)
class RoundBudget:
    """A share of what is left of the budget, and its parts. The gradient gets the rest of it."""

    share: float
    hessian: float = 0.0
    extra: float = 0.0
    spread: float = 0.0


SEARCH = RoundBudget(0.053, hessian=0.57, extra=0.07)
# With a well-known Hessian, one more step is enough. Else several small ones cancel its errors.
PRECISE_FINAL_ROUNDS = (RoundBudget(1.0, hessian=0.04, extra=0.02, spread=0.05),)
NOISY_FINAL_ROUNDS = (
    RoundBudget(0.12, hessian=0.27, extra=0.05),
    RoundBudget(0.16, extra=0.05),
    RoundBudget(0.23, hessian=0.2),
    RoundBudget(0.29),
    RoundBudget(0.4),
    RoundBudget(1.0, hessian=0.12, extra=0.03, spread=0.15),
)


@dataclass(frozen=True)
class NewtonQueries:
    """What to measure at one point, all in the coordinates x @ metric.whitener."""

    scores: Vectors
    hessian: OuterProductSum | Sum  # its answer has size * size entries
    min_clip: float = 0.0
    # If no person's score is longer than this, their covariance is taken to be the Hessian.
    bound: float | None = None
    extra: Query | None = None  # for `Likelihood.update_nuisance`


class Likelihood(ABC):
    """A concave sum over people, and a guess at where its maximum lies."""

    coefficients: Floats
    hessian: Floats  # a guess at one person's mean Hessian
    units: Floats  # an ordinary change in each term
    clip: float  # a guess at the length of a long whitened score, within 100 times
    has_repeats = False  # people differ in their numbers of rows
    tail_rho: float | None = None  # for the last clip's search, if the tail may be heavy
    pilot_fraction: float | None = None  # of the people, on whom to search first to save time
    sample_fraction = 1.0  # of the people, whom `sums` must cover

    @abstractmethod
    def sums(self, coefficients: Floats, metric: Preconditioner) -> NewtonQueries: ...

    @abstractmethod
    def distance(self, step: Floats, metric: Preconditioner) -> float:
        """About how far a step moves a row's linear predictor; 0 if the scores are linear."""

    def update_nuisance(self, extra: Measurement) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Solution:
    coefficients: Floats
    privacy: Floats  # the covariance due to noise and to stopping
    sampling: Floats  # the covariance due to sampling, clustered by person
    converged: bool


@dataclass(frozen=True)
class NewtonSolution(Solution):
    noise: Floats  # `privacy` without its allowances for clipping and the Hessian
    null_directions: Floats  # unit columns, along which `privacy` is too small
    heavy_tail: Floats  # to add to `privacy` if the scores can have a heavy tail
    level_variances: Floats  # for each coefficient, what to add as well if it is the intercept
    is_unbounded: bool  # the scores' tail is so heavy that the clip's bias has no finite bound


def solve_newton(
    session: PrivateSession, likelihood: Likelihood, people: float, rho: float, view: View = ()
) -> NewtonSolution:
    """Spend `rho` on the likelihood's maximum. `people` may be rough: it only sets a scale."""
    newton = _Newton(session.allocate(rho), likelihood, people, view)
    if likelihood.pilot_fraction:
        newton.run_pilot(likelihood.pilot_fraction)
        # The last step then leaves an error of about 2% of the sampling variance.
        converged = newton.search(1, tolerance=len(newton.coefficients) / people)
    else:
        converged = newton.search(MIN_SEARCHES)
    is_precise = newton.metric.variances.sum(axis=1).max() < _MAX_PRECISE_VARIANCE
    if not is_precise:
        newton.advance(NOISY_FINAL_ROUNDS[0])
    has_jumped = newton.revise_clip(is_final=True)
    for plan in PRECISE_FINAL_ROUNDS if is_precise and not has_jumped else NOISY_FINAL_ROUNDS[1:]:
        root = newton.advance(plan)

    whitener, bound = newton.metric.whitener, newton.bound
    spread = newton.metric.hessian if newton.spread is None else newton.spread
    spread = whitener.T @ spread @ whitener
    # No pooling lessens the bias of clipping, which lies in the directions of the long scores.
    directions = spread / np.trace(spread) / people**2
    light, heavy = estimate_light_bias(bound) ** 2, newton.heavy_bias**2
    back = whitener * newton.metric.error_inflation
    return NewtonSolution(
        newton.coefficients,
        back @ (root.covariance + light * directions) @ back.T,
        back @ (spread / people) @ back.T,
        converged,
        whitener @ root.covariance @ whitener.T,
        find_null_directions(newton.hessians, whitener),
        whitener @ (heavy * directions) @ whitener.T,
        (newton.level_bias / people) ** 2 * np.sum(whitener**2, axis=1),
        bound.is_unbounded,
    )


class _Newton:
    def __init__(
        self, session: PrivateSession, likelihood: Likelihood, people: float, view: View
    ) -> None:
        self.session, self.likelihood, self.people, self.view = session, likelihood, people, view
        self.coefficients = likelihood.coefficients
        self.metric = Preconditioner.guess(likelihood.hessian)
        self.bound = Bound(likelihood.clip)
        self.heavy_bias = self.level_bias = 0.0
        self.gradients: list[Gradient] = []
        self.hessians: list[HessianMeasurement] = []
        self.spread: Floats | None = None  # the covariance of a person's score

    def search(self, min_rounds: int, tolerance: float = 0.0) -> bool:
        """Step until the root's total variance is near its noise's, or within `tolerance`."""
        for round_count in range(1, MAX_SEARCHES + 1):
            has_jumped = self.revise_clip(is_final=False)
            root = self.advance(SEARCH)
            limit = max(_CONVERGENCE_RATIO * np.trace(root.noise), tolerance)
            if np.trace(root.covariance) < limit and not has_jumped and round_count >= min_rounds:
                return True
        return False

    def run_pilot(self, fraction: float) -> None:
        """Search on a sample of the people. Its gradients have another root, and are dropped."""
        people = self.people
        self.likelihood.sample_fraction, self.people = fraction, people * fraction
        self.search(MIN_SEARCHES, tolerance=len(self.coefficients) / self.people)
        self.likelihood.sample_fraction, self.people = 1.0, people
        self.gradients.clear()

    def revise_clip(self, is_final: bool) -> bool:
        """Choose the clip for the next round, or for all the rest; return whether it jumped."""
        sums, previous = self.likelihood.sums(self.coefficients, self.metric), self.bound.clip
        if sums.bound:
            return False
        tail = self._measure_tail(sums.scores, is_final)
        served = self.session.budget.rho_left * (1 if is_final else SEARCH.share)
        noise = math.sqrt(len(self.coefficients) / (2 * served))
        excess = _PERSON_EXCESS if self.likelihood.has_repeats else _ROW_EXCESS
        clipped_count = min(excess * noise, _MAX_CLIPPED_FRACTION * self.people)
        if tail.is_empty:
            self.bound = Bound(max(previous, sums.min_clip), clipped_count)
        else:
            factor = 1 if self.likelihood.tail_rho else _COARSE_TAIL_FACTOR
            bound = choose_score_bound(tail, factor * clipped_count, sums.min_clip)
            self.heavy_bias = estimate_heavy_bias(tail, bound, self.likelihood.has_repeats)
            self.level_bias = estimate_level_bias(tail, bound)
            self.bound = replace(bound, clipped_count=bound.clipped_count / factor)
        has_jumped = self.bound.clip > _CLIP_JUMP * previous
        if has_jumped and is_final:
            self.gradients.clear()
        return has_jumped

    def _measure_tail(self, scores: Vectors, is_final: bool) -> Tail:
        variable = BoundedValue(norm(scores), self.view)
        if is_final and (rho := self.likelihood.tail_rho):
            [tail] = estimate_tails(
                self.session, [variable], min(rho, self.session.budget.rho_left / 2), PURPOSE
            )
        else:
            variable = replace(variable, guess=self.bound.clip)
            rho = self.session.budget.rho_left * (
                _FINAL_CLIP_SHARE if is_final else _SEARCH_CLIP_SHARE
            )
            [tail] = estimate_tails(self.session, [variable], rho, PURPOSE)
            if tail.is_empty and not self.gradients:  # the first guess may be far off
                [tail] = estimate_tails(self.session, [variable], _RETRY_FACTOR * rho, PURPOSE)
        return tail

    def advance(self, plan: RoundBudget) -> Root:
        progress.report_progress(f"Fitting the model: step {len(self.gradients) + 1}")
        answers = self._measure(plan)
        self._keep_gradient(answers["gradient"], plan is SEARCH)
        if "spread" in answers:
            self._keep_spread(answers["spread"])
        if "extra" in answers:
            self.likelihood.update_nuisance(answers["extra"])
        if "hessian" in answers:
            self._keep_hessian(answers["hessian"])

        trust = np.diag((self.likelihood.units / TRUST) ** 2)
        root = find_root(self.gradients, self.metric, self._estimate_curvature_change, trust)
        step = self.metric.whitener @ root.step
        step = step / max(1, self.likelihood.distance(step, self.metric) / MAX_STEP)
        self.coefficients = self.coefficients + step
        if plan.share < 1:
            self.metric = self.metric.add_drift(self._estimate_curvature_change(step))
        return root

    def _measure(self, plan: RoundBudget) -> dict[str, Measurement]:
        rho = rest = self.session.budget.rho_left * plan.share
        sums = self.likelihood.sums(self.coefficients, self.metric)
        if sums.bound:
            self.bound = Bound(sums.bound)
        spread = None if sums.bound else OuterProductSum(sums.scores, self.bound.clip, self.view)
        expected: dict[str, tuple[Query | None, float]] = {
            "hessian": (sums.hessian, plan.hessian),
            "spread": (spread, plan.spread),
            "extra": (sums.extra, plan.extra),
        }
        requests = {
            name: (ask, rho * share) for name, (ask, share) in expected.items() if ask and share
        }
        rest -= sum(cost for _, cost in requests.values())
        requests["gradient"] = Sum(sums.scores, self.bound.clip, self.view), rest
        return dict(
            zip(requests, self.session.measure(list(requests.values()), PURPOSE), strict=True)
        )

    def _keep_gradient(self, answer: Measurement, is_search: bool) -> None:
        """A search clips harder than the ending does, so its gradient counts for less."""
        back = np.linalg.inv(self.metric.whitener) / self.people
        variance = answer.sigma**2 + is_search * estimate_light_bias(self.bound) ** 2 / len(back)
        self.gradients.append(
            Gradient(self.coefficients, answer.values @ back, variance * back.T @ back)
        )

    def _keep_hessian(self, answer: Measurement) -> None:
        whitener = self.metric.whitener
        values = answer.values.reshape(whitener.shape) / self.people
        self.hessians.append(HessianMeasurement(whitener, values, answer.sigma / self.people))
        self.metric = self.metric.updated(answer, self.people)

    def _keep_spread(self, answer: Measurement) -> None:
        """Rounded up by half of what noise leaves unsure."""
        identity = np.eye(len(answer.values))
        level = max(np.trace(answer.values) / len(identity) / self.people, 0.0)
        spread, variances = denoise(
            answer, self.people, level * identity, (level * _SPREAD_PRIOR) ** 2 * identity
        )
        unsure = np.sqrt(np.diag(variances) + (answer.sigma / self.people) ** 2 / len(identity))
        back = np.linalg.inv(self.metric.whitener)
        self.spread = back.T @ (project_to_psd(spread) + np.diag(unsure / 2)) @ back

    def _estimate_curvature_change(self, step: Floats) -> float:
        """Curvature changes by about the distance, and so by half of it on average."""
        return self.likelihood.distance(step, self.metric) / 2
