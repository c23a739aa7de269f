"""Empirical Bayes shrinkage of the coefficients that privacy noise leaves undetermined."""

import numpy as np

from incrowd.arrays import Bools, Floats

_DEGREES_OF_FREEDOM = 3  # of the Student t prior, whose tails leave large coefficients unchanged
_ITERATIONS = 30
_INTERCEPT_VARIANCE = 1e4


def compute_shrinkage(deviations: Floats, noise: Floats, is_intercept: Bools) -> Floats:
    """The shift from standardised `deviations` to their posterior mean under a prior around 0.

    `noise` is their covariance due to privacy alone, so the shift vanishes as ε grows. The prior's
    variance is fitted by expectation-maximisation, with one pseudo-observation of 1, so that a
    model of few terms is hardly changed.
    """
    is_free = ~is_intercept
    variances = np.where(is_intercept, _INTERCEPT_VARIANCE, 1.0)
    for _ in range(_ITERATIONS):
        gain = np.linalg.solve(noise + np.diag(variances), np.diag(variances)).T
        means = gain @ deviations
        squares = (means**2 + np.einsum("ij,ji->i", gain, noise))[is_free]
        common = (squares.sum() + 1) / (len(squares) + 1)
        variances[is_free] = (_DEGREES_OF_FREEDOM * common + squares) / (_DEGREES_OF_FREEDOM + 1)
    return means - deviations
