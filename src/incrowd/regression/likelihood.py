"""A generalised linear model as a `Likelihood`, and its starting values."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.session import Measurement
from incrowd.regression.limits import choose_tail_rho, compute_leverage_limit, compute_logit_clip
from incrowd.regression.newton import Likelihood, NewtonQueries
from incrowd.regression.outcome import OutcomeEstimate
from incrowd.regression.preconditioner import Preconditioner
from incrowd.regression.range_search import Scale
from incrowd.regression.scales import Standardization
from incrowd.spec.glm import AlphaScores, Effects, GlmCurvatures, GlmPoint, GlmProblem, GlmScores
from incrowd.spec.queries import OuterProductSum, Sum

# Weights allow more leverage than the Hessian's clip does: too small a Hessian only widens
# intervals, while low weights would change what a misspecified model estimates.
_ROW_LENIENCE, _PERSON_LENIENCE = 2.5, 8
# How fast curvature changes with the linear predictor.
_CURVATURE_RATES = {"linear": 0, "logit": 1, "poisson": 2, "negbin": 2}
_ALPHA_RANGE = (1e-4, 1e3)
_START_ALPHA_RANGE = (0.2, 5)
_ALPHA_DAMPING = 3  # standard deviations of noise, added to the curvature in log(alpha)
_WITHIN_DISPERSION = 0.3  # the fraction of a count's overdispersion that lies within people
_CLIP_GUESS, _ALPHA_CLIP = 4, 2  # as multiples of a typical score's length
_MAX_ALPHA_STEP = 1.5  # in its logarithm
_RARE = 0.25  # an outcome that is 0 in more than the rest of the rows is a rare event


@dataclass(frozen=True)
class StartingValues:
    link: float  # the linear predictor that fits the outcome's mean
    curvature: float  # of one row there
    dispersion: float  # how many times its curvature a person's squared score may be
    event: float  # the residual of an event that may be too rare for a histogram to show
    alpha: float = 0.0
    origin: float = 0.0  # a linear model is fitted to (outcome - origin) / size
    size: float = 1.0

    def between(self, effects: Effects, rows_each: float) -> float:
        """A person's curvature along a term that is the same in all their rows."""
        pooled = self.curvature * rows_each
        return pooled / (1 + self.alpha * (pooled if effects == "random" else self.curvature))

    def along(self, effects: Effects, rows_each: float, varying: Floats) -> Floats:
        """The same for terms that vary within these shares of people, and there by half."""
        between = 0.0 if effects == "fixed" else self.between(effects, rows_each)
        return self.curvature * rows_each * varying / 2 + between * (1 - varying / 2)


def guess_start(
    outcome: OutcomeEstimate, level: Scale, effects: Effects, rows_each: float, has_intercept: bool
) -> StartingValues:
    mean = level.centre or outcome.nonzero
    if outcome.family == "logit":
        return StartingValues(math.log(mean / (1 - mean)), mean * (1 - mean), rows_each, event=1.0)
    event = math.hypot(level.spread, mean) / math.sqrt(outcome.nonzero) * (outcome.nonzero < _RARE)
    if outcome.family == "linear":
        origin = level.centre * has_intercept
        size = math.hypot(level.spread, level.centre - origin)
        return StartingValues(0.0, 1.0, rows_each, 2 * event / size, origin=origin, size=size)
    if outcome.family == "negbin" or effects == "random":
        alpha = float(np.clip((level.spread**2 - mean) / mean**2, *_START_ALPHA_RANGE))
        return StartingValues(math.log(mean), mean, rows_each, max(event, 1), alpha)
    dispersion = level.spread**2 / mean * (rows_each if effects == "pooled" else _WITHIN_DISPERSION)
    return StartingValues(math.log(mean), mean, max(dispersion, 1), max(event, 1))


@dataclass
class LinearLikelihood(Likelihood):
    problem: GlmProblem
    standard: Standardization
    start: StartingValues
    varying: Floats  # for each term, the share of people within whom it changes
    people: float
    rows_each: float | None  # None if each row is a person
    rho: float
    design_effect: float  # Kish's: the mean squared weight, where the mean weight is 1

    def __post_init__(self) -> None:
        start, standard, size = self.start, self.standard, len(self.problem.terms)
        effects, rows_each = self.problem.effects, self.rows_each or 1.0
        stretch = np.sqrt(start.along(effects, rows_each, self.varying))
        self.coefficients = start.link * standard.constant
        self.hessian = standard.moments * np.outer(stretch, stretch)
        self.units, self.alpha = standard.units, start.alpha
        self.clip = _CLIP_GUESS * math.sqrt(size * start.dispersion * self.design_effect)
        self.has_repeats = self.rows_each is not None
        self.tail_rho = choose_tail_rho(self.people, self.rho)
        self._curvature = start.between(effects, rows_each)

    def sums(self, coefficients: Floats, metric: Preconditioner) -> NewtonQueries:
        problem, size, typical = self.problem, len(coefficients), self._typical_length(metric)
        leverage = compute_leverage_limit(self.people, size, self.rho)
        lenience = _PERSON_LENIENCE if self.rows_each else _ROW_LENIENCE
        # A residual is at most 1 in a logit, so weights alone can bound one row's score.
        is_bounded = problem.family == "logit" and not self.rows_each and not problem.weight
        max_score_norm = (
            compute_logit_clip(self.people, size, self.rho) * typical if is_bounded else math.inf
        )
        point = GlmPoint(
            problem, coefficients, self.alpha, metric.whitener, lenience * leverage, max_score_norm
        )
        alpha_sum = Sum(
            AlphaScores(point), _ALPHA_CLIP * math.sqrt(leverage / size) * self.design_effect
        )
        return NewtonQueries(
            GlmScores(point),
            OuterProductSum(GlmCurvatures(point), math.sqrt(leverage), cap=1),
            min_clip=typical * self.start.event,
            bound=max_score_norm if is_bounded else None,
            extra=alpha_sum if problem.has_alpha else None,
        )

    def distance(self, step: Floats, metric: Preconditioner) -> float:
        # The first overstates a step along collinear terms, the second one within people.
        plain = np.linalg.norm(step)
        whitened = np.linalg.norm(np.linalg.solve(metric.whitener, step))
        return _CURVATURE_RATES[self.problem.family] * float(
            min(plain, whitened / self._curvature**0.5)
        )

    def update_nuisance(self, extra: Measurement) -> None:
        """A Newton step in log(alpha), damped by the noise."""
        slope, fall = extra.values
        step = slope / (max(fall, 0) + _ALPHA_DAMPING * extra.sigma)
        step = np.clip(step, -_MAX_ALPHA_STEP, _MAX_ALPHA_STEP)
        self.alpha = float(np.clip(self.alpha * np.exp(step), *_ALPHA_RANGE))

    def _typical_length(self, metric: Preconditioner) -> float:
        """Of a row's whitened terms, and so of its score when its residual is 1."""
        curvatures, is_intercept = np.diag(metric.hessian), self.standard.is_intercept
        curvature = np.median(curvatures[is_intercept] if is_intercept.any() else curvatures)
        return math.sqrt(len(curvatures) / curvature)
