"""Scores and curvatures of generalised linear models, over one partition."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.kernels.expressions import (
    compute_norms,
    evaluate_numbers,
    factored_kernel,
    vector_kernel,
)
from incrowd.core.kernels.factored import FactoredVectors
from incrowd.core.kernels.partition import Partition
from incrowd.jit import jit
from incrowd.spec.expressions import constant
from incrowd.spec.glm import AlphaScores, GlmCurvatures, GlmPoint, GlmProblem, GlmScores

_MAX_TERM = 1e30
_MAX_LOG = 50.0
_TILE = 256  # rows
_DIFFERENCE_STEP = 0.02  # the half-width of a numerical derivative in log(alpha)


@dataclass(frozen=True)
class _Cases:
    """A partition's terms, outcome and weight, with zeros in the rows that take no part."""

    terms: Floats  # a line for each term
    outcome: Floats
    weight: Floats


@dataclass(frozen=True)
class _Fitted:
    z: Floats  # a line for each coordinate
    residual: Floats
    curvature: Floats
    weight: Floats


@factored_kernel.register
def _compute_scores(spec: GlmScores, rows: Partition) -> FactoredVectors:
    fitted = _get_fitted(spec.point, rows)
    return FactoredVectors(fitted.z, fitted.weight * fitted.residual)


@factored_kernel.register
def _compute_curvatures(spec: GlmCurvatures, rows: Partition) -> FactoredVectors:
    fitted = _get_fitted(spec.point, rows)
    factors = np.sqrt(fitted.weight * fitted.curvature * _get_row_counts(rows))
    return FactoredVectors(fitted.z, factors)


@vector_kernel.register
def _compute_alpha_scores(spec: AlphaScores, rows: Partition) -> Floats:
    from scipy.special import digamma

    point, cases = spec.point, _build_cases(spec.point.problem, rows)
    _, predictor, _ = _project(cases.terms, point.coefficients, np.zeros((len(cases.terms), 0)))
    count = cases.outcome
    mean: Floats = _compute_rate(predictor) * (cases.weight > 0)
    share: Floats | float = cases.weight
    if point.problem.effects == "random":  # a person's total is negative binomial
        count, mean = np.maximum(_sum_by_person(count, rows), 0), _sum_by_person(mean, rows)
        share = 1 / _get_row_counts(rows)

    def slope(alpha: float) -> Floats:
        spread = np.log1p(alpha * mean) - digamma(count + 1 / alpha) + digamma(1 / alpha)
        return share * (spread / alpha + (count - mean) / (1 + alpha * mean))

    below, above = (
        slope(point.alpha * np.exp(-_DIFFERENCE_STEP)),
        slope(point.alpha * np.exp(_DIFFERENCE_STEP)),
    )
    return np.column_stack([(below + above) / 2, (below - above) / (2 * _DIFFERENCE_STEP)])


def _get_fitted(point: GlmPoint, rows: Partition) -> _Fitted:
    # Scores with no bound are scanned twice at a point: for their clip, and then for their sum.
    is_reused = math.isinf(point.max_score_norm)
    return rows.memory.latest(point, lambda: _fit(point, rows), outlives_scan=is_reused)


def _fit(point: GlmPoint, rows: Partition) -> _Fitted:
    cases, family = _build_cases(point.problem, rows), point.problem.family
    z, predictor, squares = _project(cases.terms, point.coefficients, point.whitener)
    limit: Floats | float = 1.0
    residual: Floats
    curvature: Floats
    mean: Floats
    if family == "linear":
        residual, curvature = cases.outcome - predictor, np.ones(len(rows))
        if point.problem.effects == "fixed":
            residual = residual - _average_by_person(residual, cases.weight, rows)
            z -= _average_by_person(z, cases.weight, rows)
    elif family == "logit":
        mean = 1 / (1 + _compute_rate(-predictor))
        residual, curvature = cases.outcome - mean, mean * (1 - mean)
        longest = np.sqrt(squares) * np.maximum(mean, 1 - mean)
        limit = np.fmin(limit, point.max_score_norm / longest)
    elif point.problem.effects == "pooled":
        mean = _compute_rate(predictor)
        damping = 1 / (1 + point.alpha * mean)
        residual, curvature = (cases.outcome - mean) * damping, mean * damping
    else:
        residual, curvature = _remove_person(point, cases, _compute_rate(predictor), z, rows)
    if point.problem.effects != "pooled":
        squares = compute_norms(z.T) ** 2
    limit = np.fmin(limit, point.leverage / (curvature * squares * _get_row_counts(rows)))
    return _Fitted(z, residual, curvature, limit * cases.weight)


def _remove_person(
    point: GlmPoint, cases: _Cases, rate: Floats, z: Floats, rows: Partition
) -> tuple[Floats, Floats]:
    """Take each person's own level out of `z`, in place; return residuals and curvatures.

    Fixed effects take out all of it, which gives the conditional likelihood of Hausman, Hall and
    Griliches. Gamma random effects take out the share that the person's expected total warrants.
    """
    rate = rate * (cases.weight > 0)
    expected = np.maximum(_sum_by_person(rate * cases.weight, rows), 1e-300)
    is_fixed = point.problem.effects == "fixed"
    share = np.ones(len(rows)) if is_fixed else 1 - 1 / np.sqrt(1 + point.alpha * expected)
    z -= share * _average_by_person(z, rate * cases.weight, rows)
    observed = _sum_by_person(cases.outcome * cases.weight, rows)
    mean = rate * (1 - share) + share * observed * (rate / expected)
    return cases.outcome - mean, np.abs(mean) if is_fixed else rate  # a total can be negative


def _build_cases(problem: GlmProblem, rows: Partition) -> _Cases:
    def build() -> _Cases:
        outcome = evaluate_numbers(problem.outcome, rows)
        weight = evaluate_numbers(problem.weight or constant(1), rows)
        present = np.isfinite(outcome) & np.isfinite(weight)
        terms = np.empty((len(problem.terms), len(rows)), np.float32)  # standardised, so enough
        for line, term in zip(terms, problem.terms, strict=True):
            values = evaluate_numbers(term, rows)
            present &= np.isfinite(values)
            line[:] = values.clip(-_MAX_TERM, _MAX_TERM)
        outcome = outcome.clip(-_MAX_TERM, _MAX_TERM)
        weight = weight.clip(0, _MAX_TERM).astype(np.float32)
        absent = np.flatnonzero(~present)
        terms[:, absent] = outcome[absent] = weight[absent] = 0.0
        return _Cases(terms, outcome, weight)

    return rows.get_or_compute(problem, build)


def _compute_rate(predictor: Floats) -> Floats:
    return np.exp(predictor.clip(-_MAX_LOG, _MAX_LOG))


def _get_row_counts(rows: Partition) -> Floats | float:
    """For each row, how many rows its person has."""
    return np.repeat(rows.sizes, rows.sizes).astype(float) if rows.has_repeats else 1.0


def _sum_by_person(values: Floats, rows: Partition) -> Floats:
    """For each row, the total over its person's rows, which lie along the last axis."""
    return np.repeat(np.add.reduceat(values, rows.starts, axis=-1), rows.sizes, axis=-1)


def _average_by_person(values: Floats, weights: Floats, rows: Partition) -> Floats:
    shares = weights / np.maximum(_sum_by_person(weights.astype(float), rows), 1e-300)
    return _sum_by_person(values * shares, rows)


def _project(
    terms: Floats, coefficients: Floats, whitener: Floats
) -> tuple[Floats, Floats, Floats]:
    """whitenerᵀ @ terms, coefficients @ terms, and the former's squared norm for each row."""
    (size, count), width = terms.shape, whitener.shape[1]
    weights = np.zeros((width + 1 + (width + 1) % 2, size + -size % 4))
    weights[:width, :size], weights[width, :size] = whitener.T, coefficients
    products, squares = np.empty((len(weights), count)), np.zeros(count)
    _multiply_tiles(weights, terms, np.zeros((weights.shape[1], _TILE)), width, products, squares)
    return products[:width], products[width], squares


@jit(allocates=False)
def _multiply_tiles(
    weights: Floats, terms: Floats, tile: Floats, width: int, products: Floats, squares: Floats
) -> None:
    """BLAS may round a row differently according to where it stands, and so to who else is there.

    Rows stand side by side in `tile`, and four terms go into two lines at a time, for the vector
    registers. `squares` takes the first `width` lines.
    """
    for start in range(0, len(squares), _TILE):
        count, totals = min(_TILE, len(squares) - start), squares[start:]
        for term in range(len(terms)):
            source, copy = terms[term, start:], tile[term]
            for row in range(count):
                copy[row] = source[row]
        for line in range(0, len(weights), 2):
            upper, lower = products[line, start:], products[line + 1, start:]
            v, w = weights[line], weights[line + 1]
            for row in range(count):
                upper[row] = lower[row] = 0.0
            for t in range(0, len(tile), 4):
                a, b, c, d = v[t], v[t + 1], v[t + 2], v[t + 3]
                e, f, g, h = w[t], w[t + 1], w[t + 2], w[t + 3]
                first, second, third, fourth = tile[t], tile[t + 1], tile[t + 2], tile[t + 3]
                for row in range(count):
                    p, q, r, s = first[row], second[row], third[row], fourth[row]
                    upper[row] += (a * p + b * q) + (c * r + d * s)
                    lower[row] += (e * p + f * q) + (g * r + h * s)
        for line in range(width):
            sums = products[line, start:]
            for row in range(count):
                totals[row] += sums[row] * sums[row]
