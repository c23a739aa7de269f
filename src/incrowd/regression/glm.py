"""A private generalised linear model of any expressions, with nothing to scale or tune."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.session import PrivateSession
from incrowd.inference.noisy_counts import allocate_budget
from incrowd.inference.population import PopulationEstimate
from incrowd.regression.collinearity import widen_covariance
from incrowd.regression.likelihood import LinearLikelihood, guess_start
from incrowd.regression.newton import solve_newton
from incrowd.regression.outcome import OutcomeEstimate, estimate_outcome, sum_expressions
from incrowd.regression.range_search import Scale
from incrowd.regression.scales import (
    INTERCEPT,
    Term,
    count_histograms,
    find_scales,
    measure_varying_fractions,
    standardize,
)
from incrowd.regression.shrinkage import compute_shrinkage
from incrowd.spec.expressions import Expr, where
from incrowd.spec.glm import Effects, Family, GlmProblem

OUTCOME_SHARE = 0.015  # the most that the first histogram of the outcome may take of the budget
SCALES_SHARE = 0.1  # the most that a first look at the terms may take of the budget
WEAK_STD_ERROR = 0.5  # a standard error, for a unit of the term, at which a straight line misleads
_RETEST_SHARE = 1 / 15  # of the budget, for an outcome whose first histogram is inconclusive
_MAX_SCALES_SHARE = 0.5  # with the histograms that must be repeated
# The number of people for each standard deviation of noise that suffices for a histogram.
_OUTCOME_PRECISION, _COARSE_PRECISION, _FINE_PRECISION = 1000, 45, 200
_MAX_WEIGHT_VARIATION = 10  # a coefficient of variation; keeps a noisy mean weight positive


@dataclass(frozen=True, eq=False)
class GlmFit:
    """Arrays follow `terms`, which lacks those that fixed effects absorb."""

    terms: tuple[str, ...]
    estimates: Floats
    privacy: Floats  # the covariance due to privacy noise
    sampling: Floats  # the covariance due to sampling, clustered by person
    alpha: float | None  # the variance of the gamma factor in negbin and random effects
    outcome: OutcomeEstimate
    weak: tuple[str, ...]  # terms that the data barely determine
    constant: tuple[str, ...]  # terms of unknown scale, whose estimates are 0
    converged: bool
    is_unbounded: bool  # the scores' tail is too heavy for finite intervals

    @property
    def covariance(self) -> Floats:
        return self.privacy + self.sampling


def fit_glm(
    session: PrivateSession,
    terms: Mapping[str, Expr | Term],
    outcome: Expr | Term,
    family: Family | None,
    population: PopulationEstimate,
    effects: Effects = "pooled",
    weight: Expr | None = None,
) -> GlmFit:
    """Spend the session's budget on a fit. An intercept is the term `constant(1)`.

    A `Term` can state bounds, or that it is a flag, which saves some of the budget. Rows with a
    missing term or outcome are left out. Without a family, the outcome decides, and no row is
    left out for its value. `weight` is a row's survey weight, on any scale; a row is left out
    unless it is positive.
    """
    named = {name: _as_term(term) for name, term in terms.items()}
    rho = session.budget.rho_left
    target, values = _as_term(outcome), [term.value for term in named.values()]
    weight = weight and where(weight > 0, weight, np.nan)
    values += [weight] if weight else []
    outcome_rho = allocate_budget(rho, 1, population.people / _OUTCOME_PRECISION, OUTCOME_SHARE)
    estimate = estimate_outcome(
        session,
        target.value,
        values,
        family,
        effects,
        population.cap,
        outcome_rho,
        rho * _RETEST_SHARE,
    )
    names, constants, likelihood = _prepare(
        session, named, target, weight, estimate, effects, population, rho
    )
    solution = solve_newton(session, likelihood, likelihood.people, session.budget.rho_left)

    problem, standard, start = likelihood.problem, likelihood.standard, likelihood.start
    deviations = solution.coefficients - likelihood.coefficients
    shift = compute_shrinkage(deviations, solution.noise, standard.is_intercept)
    # With the shift as an error, a 95% interval covers at least 90.8% whatever the shift is.
    privacy = widen_covariance(solution.privacy + solution.heavy_tail, solution.null_directions)
    privacy += np.outer(shift, shift) + np.diag(solution.level_variances * standard.is_intercept)
    is_weak = np.sqrt(np.diag(privacy + solution.sampling)) * standard.units > WEAK_STD_ERROR
    if (is_weak & ~standard.is_intercept).any():  # then naming the intercept tells nothing more
        is_weak &= ~standard.is_intercept
    weak = {*compress(names, is_weak), *constants}

    reported = tuple(name for name in named if name in names or name in constants)
    embedding = np.equal.outer(reported, names)
    restore = embedding @ standard.restore * start.size
    origins = embedding @ (start.origin * standard.is_intercept)
    nominal = [start.size / constants[name].spread if name in constants else 0 for name in reported]
    return GlmFit(
        reported,
        restore @ (solution.coefficients + shift) + origins,
        restore @ privacy @ restore.T + np.diag(np.square(nominal)),
        restore @ solution.sampling @ restore.T,
        likelihood.alpha if problem.has_alpha else None,
        estimate,
        tuple(name for name in reported if name in weak),
        tuple(constants),
        solution.converged,
        solution.is_unbounded,
    )


def _prepare(
    session: PrivateSession,
    named: Mapping[str, Term],
    target: Term,
    weight: Expr | None,
    outcome: OutcomeEstimate,
    effects: Effects,
    population: PopulationEstimate,
    rho: float,
) -> tuple[tuple[str, ...], dict[str, Scale], LinearLikelihood]:
    """Standardise the outcome and the terms, with a small part of `rho`, and guess a start.

    Returns the names of the terms to fit, the constant terms, and the likelihood.
    """
    weight_term = Term(weight) if weight else INTERCEPT
    histograms = 1 + count_histograms([*named.values(), target, weight_term])
    # Coarse histograms are worth SCALES_SHARE; finer ones, which show tails, are worth less.
    coarse = allocate_budget(rho, histograms, population.people / _COARSE_PRECISION, SCALES_SHARE)
    fine = allocate_budget(rho, histograms, population.people / _FINE_PRECISION, SCALES_SHARE / 4)
    each = max(coarse, fine) / histograms
    people = population.people if session.person else outcome.rows

    varying = dict.fromkeys(named, 0.0)
    if effects != "pooled":
        shares = measure_varying_fractions(
            session, list(named.values()), target.value, people, 2 * each
        )
        varying = dict(zip(named, shares, strict=True))
    kept = {name: term for name, term in named.items() if varying[name] or effects != "fixed"}
    if outcome.family == "logit":
        target = Term(target.value, scale=Scale(outcome.nonzero, 1.0))
    *term_scales, level, weight_scale = find_scales(
        session,
        [*kept.values(), target, weight_term],
        population.people,
        each,
        rho * _MAX_SCALES_SHARE,
    )
    scales, has_intercept = dict(zip(kept, term_scales, strict=True)), INTERCEPT in kept.values()
    constants = _select_constants(scales, is_centred=has_intercept or effects == "fixed")
    names = tuple(name for name in kept if name not in constants)

    standard = standardize([kept[n] for n in names], [scales[n] for n in names], effects == "fixed")
    rows_each = outcome.rows / people
    start = guess_start(outcome, level, effects, rows_each, has_intercept)
    value = outcome.value
    if constants:  # a row that lacks one of them is still incomplete
        value += sum_expressions([kept[name].value for name in constants]) * 0
    mean_weight = max(weight_scale.centre, weight_scale.spread / _MAX_WEIGHT_VARIATION)
    value, weight = (value - start.origin) / start.size, weight and weight / mean_weight
    likelihood = LinearLikelihood(
        GlmProblem(outcome.family, effects, value, standard.values, weight),
        standard,
        start,
        np.array([varying[name] for name in names]),
        people,
        rows_each if session.person else None,
        rho,
        1 + (weight_scale.spread / mean_weight) ** 2,
    )
    return names, constants, likelihood


def _select_constants(scales: Mapping[str, Scale], is_centred: bool) -> dict[str, Scale]:
    """The terms to leave out of the fit: with no known scale, any estimate could be absurd."""
    constants = {
        name: scale
        for name, scale in scales.items()
        if scale.is_constant and (is_centred or not scale.centre)
    }
    return constants if len(constants) < len(scales) else {}


def _as_term(term: Expr | Term) -> Term:
    if isinstance(term, Term):
        return term
    return INTERCEPT if term == INTERCEPT.value else Term(term)
