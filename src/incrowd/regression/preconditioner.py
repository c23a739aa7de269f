"""The noisy Hessian, kept as the map that whitens it, and Newton's step from noisy gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats, compute_matrix_power
from incrowd.core.session import Measurement

PRIOR_STDDEV = 0.08  # the relative error expected in each entry of a guessed Hessian
_DRIFT = 0.3  # of a step's largest change in curvature, what is typical of an entry
_OUTLIER_CHI_SQUARE = 9.0  # an entry is believed once its square passes this many noise variances
_MAX_STRETCH = 1e5  # beyond it, a direction holds nothing but the terms' rounding errors
_MIN_EIGENVALUE, _MAX_EIGENVALUE_FLOOR, _MIN_GUESSED_EIGENVALUE = 1e-4, 0.5, 1e-6
_MEDIAN_CHI_SQUARE = 0.455  # with one degree of freedom
_NOISE_EDGE = 4.5  # noise's own squared eigenvalues end at 4 times its variance in a row
_EIGENVALUE_PRIOR = 4  # an entry's prior variance, over the square of what eigenvalues explain
_LINEAR_INFLATION, _CUBIC_INFLATION = 2, 20  # of an error's variance, by the Hessian's variance
_MAX_SCORE_RATIO = 3  # of a gradient to its distance from the root, under constant curvature
_SLOPE_ERROR = 0.15  # an expected Hessian is not quite the slope of the scores


@dataclass(frozen=True)
class Preconditioner:
    """A person's mean Hessian is about the identity in the coordinates x @ whitener."""

    whitener: Floats
    variances: Floats  # the variance of each entry of that near-identity

    @classmethod
    def guess(cls, hessian: Floats) -> Preconditioner:
        return cls(
            compute_matrix_power(hessian, -0.5, _MIN_GUESSED_EIGENVALUE),
            np.full(hessian.shape, PRIOR_STDDEV**2),
        )

    @property
    def hessian(self) -> Floats:
        inverse = np.linalg.inv(self.whitener)
        return inverse.T @ inverse

    @property
    def error_inflation(self) -> Floats:
        """For each coordinate, how much larger errors are when the Hessian is so unsure."""
        variances = np.minimum(self.variances.sum(axis=1), 1)
        return np.sqrt(1 + _LINEAR_INFLATION * variances + _CUBIC_INFLATION * variances**3)

    def add_drift(self, change: float) -> Preconditioner:
        """After a step that may have changed the Hessian by this relative amount."""
        return Preconditioner(
            self.whitener, self.variances + (_DRIFT * change) ** 2 / len(self.variances)
        )

    def updated(self, products: Measurement, people: float) -> Preconditioner:
        """Take in a noisy Hessian, which was measured in these coordinates."""
        size = len(self.whitener)
        hessian, variances = denoise(products, people, np.eye(size), self.variances)
        # Noise alone spreads eigenvalues this far, so a smaller one could as well be zero.
        floor = np.clip(np.sqrt(variances.sum() / size), _MIN_EIGENVALUE, _MAX_EIGENVALUE_FLOOR)
        stretch = compute_matrix_power(hessian, -0.5, floor)
        lift = compute_matrix_power(hessian, 1, floor) - hessian
        whitener = self.whitener @ stretch
        left, sizes, right = np.linalg.svd(whitener)
        whitener = (left * np.minimum(sizes, sizes[-1] * _MAX_STRETCH)) @ right
        variances = stretch**2 @ variances @ stretch**2 + np.minimum(
            (stretch @ lift @ stretch) ** 2, 1
        )
        return Preconditioner(whitener, variances)


def denoise(
    products: Measurement, people: float, expected: Floats, variances: Floats | float
) -> tuple[Floats, Floats]:
    """A mean of products, shrunk towards what was `expected`, and its entries' variances.

    The prior variance `variances` grows if all entries stray further than it allows, and also
    for any one entry that stands out, as a pair of collinear terms does.
    """
    square = products.values.reshape(expected.shape)
    gap = (square + square.T) / (2 * people) - expected
    noise = (products.sigma / people) ** 2 * (1 + np.eye(len(gap))) / 2
    typical = np.median(gap**2 / noise) / _MEDIAN_CHI_SQUARE - 1
    variances = np.maximum(
        variances, np.maximum(typical * noise, gap**2 - _OUTLIER_CHI_SQUARE * noise)
    )
    values, vectors = np.linalg.eigh(gap)
    values[values**2 < _NOISE_EDGE * noise.sum() / len(gap)] = 0.0
    variances = np.maximum(variances, _EIGENVALUE_PRIOR * ((vectors * values) @ vectors.T) ** 2)
    gain = variances / (variances + noise)
    return expected + gain * gap, gain * noise


def project_to_psd(matrix: Floats) -> Floats:
    return compute_matrix_power(matrix, 1, 0.0)


@dataclass(frozen=True)
class Gradient:
    """A person's mean score at `coefficients`, and the covariance of its noise."""

    coefficients: Floats
    values: Floats
    noise: Floats


@dataclass(frozen=True)
class Root:
    """Where the scores sum to zero, in the metric's coordinates, and how sure that is."""

    step: Floats  # from the last gradient's coefficients
    covariance: Floats
    noise: Floats  # the covariance that would be left if Newton's step were exact


def find_root(
    gradients: Sequence[Gradient],
    metric: Preconditioner,
    curvature_change: Callable[[Floats], float],
    trust: Floats,
) -> Root:
    """Generalised least squares over the Newton targets of all the gradients.

    A target's error is its gradient's noise, plus `curvature_change(step)`: the relative error of
    a linear extrapolation over that step. `trust` is the precision of a prior around the last
    coefficients, which holds still the directions that no gradient determines.
    """
    whitener, last = metric.whitener, gradients[-1].coefficients
    starts = [np.linalg.solve(whitener, g.coefficients - last) for g in gradients]
    scores = [g.values @ whitener for g in gradients]
    noises = [whitener.T @ g.noise @ whitener for g in gradients]

    def precisions(step: Floats) -> Floats:
        errors = [
            _estimate_step_error(step - s, p, metric, curvature_change)
            for s, p in zip(starts, scores, strict=True)
        ]
        return np.linalg.inv(np.add(noises, errors))

    step = np.zeros(len(last))
    for _ in range(2):  # the errors depend on the root
        weights = precisions(step)
        total = np.einsum("gij,gj->i", weights, np.add(starts, scores))
        step = np.linalg.solve(weights.sum(axis=0) + whitener.T @ trust @ whitener, total)
    sure, exact = precisions(step).sum(axis=0), np.linalg.inv(noises).sum(axis=0)
    return Root(step, np.linalg.inv(sure), np.linalg.inv(exact))


def _estimate_step_error(
    offset: Floats,
    score: Floats,
    metric: Preconditioner,
    curvature_change: Callable[[Floats], float],
) -> Floats:
    """The covariance of what a straight line misses, from a gradient's point to the root."""
    relative = _SLOPE_ERROR**2 + curvature_change(metric.whitener @ offset) ** 2
    # A gradient far longer than its offset comes from a point of much greater curvature.
    span = max(offset, score / _MAX_SCORE_RATIO, key=np.linalg.norm)
    shape = (np.outer(span, span) + np.eye(len(span)) * (span @ span) / len(span)) / 2
    return relative * shape + np.diag(metric.variances @ offset**2)
