"""A model's score equations on given rows. At fixed coefficients they are linear in the outcome."""

from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.regression.public import compute_means

_COLLINEARITY_TOLERANCE = 1e-12
_MIN_UNEXPLAINED_VARIANCE = 0.1  # of an added equation, given the existing ones


@dataclass(frozen=True)
class ScoreEquations:
    """An ordinary fit returns the coefficients if and only if weights.T @ outcome == totals."""

    weights: Floats
    totals: Floats

    def transform(self, matrix: Floats) -> ScoreEquations:
        return ScoreEquations(self.weights @ matrix, self.totals @ matrix)

    def standardize(self, variances: Floats) -> ScoreEquations:
        """The same equations, independent and in units of their sampling error."""
        gram = self._compute_covariance(self, variances)
        stddevs = np.sqrt(np.diag(gram)).clip(1e-150)
        return self.transform(
            _make_whitening_matrix(gram / np.outer(stddevs, stddevs), _COLLINEARITY_TOLERANCE)
            / stddevs[:, None]
        )

    def extend(self, other: ScoreEquations, variances: Floats) -> ScoreEquations:
        """These standardised equations, and those of `other` that do not nearly repeat them.

        Two noisy estimates of nearly the same thing could both be met only by a very large change.
        """
        other = other.standardize(variances)
        projection = self.transform(self._compute_covariance(other, variances))
        residual = ScoreEquations(
            other.weights - projection.weights, other.totals - projection.totals
        )
        residual = residual.transform(
            _make_whitening_matrix(
                residual._compute_covariance(residual, variances), _MIN_UNEXPLAINED_VARIANCE
            )
        )
        return ScoreEquations(
            np.hstack([self.weights, residual.weights]), np.r_[self.totals, residual.totals]
        )

    def _compute_covariance(self, other: ScoreEquations, variances: Floats) -> Floats:
        return self.weights.T @ (other.weights * variances[:, None])


def compute_variances(family: str, means: Floats) -> Floats:
    if family == "linear":
        return np.ones(len(means))
    return means * (1 - means) if family == "logit" else means


def make_pooled_equations(terms: Floats, means: Floats, alpha: float = 0.0) -> ScoreEquations:
    """Of a generalised linear model; `alpha` is a negative binomial's dispersion."""
    weights = terms / (1 + alpha * means)[:, None] if alpha else terms
    return ScoreEquations(weights, weights.T @ means)


def make_within_equations(
    family: str, terms: Floats, predictor: Floats, person_ids: Ints
) -> ScoreEquations:
    """Of a linear or Poisson fixed-effects model. `person_ids` are consecutive from 0."""
    centred = predictor - (np.bincount(person_ids, predictor) / np.bincount(person_ids))[person_ids]
    means = compute_means(family, centred)
    fractions = compute_variances(family, means)
    fractions = fractions / np.bincount(person_ids, fractions)[person_ids]
    weights = terms - sum_by_group(person_ids, terms * fractions[:, None])[person_ids]
    weights[np.abs(weights) < 1e-12 * np.abs(terms)] = 0.0  # a constant, minus its mean
    return ScoreEquations(weights, weights.T @ means)


def sum_by_group(groups: Ints, matrix: Floats) -> Floats:
    totals = np.zeros((groups.max() + 1, matrix.shape[1]))
    np.add.at(totals, groups, matrix)
    return totals


def estimate_dispersion(counts: Floats, means: Floats) -> float:
    """The alpha that an ordinary negative binomial fit would find, given these means."""
    from scipy.optimize import minimize_scalar
    from scipy.special import betaln

    distinct, frequencies = np.unique(counts[counts > 0], return_counts=True)

    def compute_loss(log_alpha: float) -> float:
        shape = np.exp(-log_alpha)
        log_coefficients = frequencies @ (distinct * log_alpha - betaln(distinct, shape))
        return (counts + shape) @ np.log1p(means / shape) - log_coefficients

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-12, 8), method="bounded").x))


def _make_whitening_matrix(gram: Floats, min_eigenvalue: float) -> Floats:
    values, vectors = np.linalg.eigh(gram)
    return vectors[:, values > min_eigenvalue] / np.sqrt(values[values > min_eigenvalue])
