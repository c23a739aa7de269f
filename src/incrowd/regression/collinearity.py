"""Directions in which noise hides whether the Hessian is singular.

A fit hardly moves along such a direction, and its standard errors, which assume the believed
curvature, are too small. Only a prior bounds the error there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats

_MIN_CURVATURE_Z = 1.5  # standard deviations of noise by which a curvature must exceed 0
# Noise alone spreads the z-scores of p eigenvalues by √(2p), give or take 1. One beyond this
# fraction of that is suspect; beyond a smaller one if the terms are seen to be correlated.
_EDGE_FRACTION, _CORRELATED_EDGE_FRACTION = 0.7, 0.45
_CORRELATED_RATIO = 6  # of the largest eigenvalue to the median, relative to the first guess
_PRIOR_STDDEV = 2.5  # of standardised coefficients, along such a direction


@dataclass(frozen=True)
class HessianMeasurement:
    """A person's mean Hessian in the coordinates x @ whitener, with noise on each entry."""

    whitener: Floats
    values: Floats
    stddev: float


def find_null_directions(measurements: Sequence[HessianMeasurement], whitener: Floats) -> Floats:
    """The principal axes of `whitener`, as unit columns, whose measured curvature may be 0."""
    axes = np.linalg.svd(whitener)[0]
    total, precision = np.zeros((2, len(axes)))
    for measurement in measurements:
        vectors = np.linalg.solve(measurement.whitener, axes)
        weights = (measurement.stddev * np.sum(vectors**2, axis=0)) ** -2
        total += weights * np.sum(vectors * (measurement.values @ vectors), axis=0)
        precision += weights
    z_scores = total / np.sqrt(precision)
    eigenvalues = np.linalg.svd(np.linalg.solve(whitener, measurements[0].whitener))[1] ** 2
    is_correlated = eigenvalues[0] > _CORRELATED_RATIO * np.median(eigenvalues)
    fraction = _CORRELATED_EDGE_FRACTION if is_correlated else _EDGE_FRACTION
    noise_edge = np.median(z_scores) - fraction * np.sqrt(2 * len(axes)) - 1
    return axes[:, z_scores < min(_MIN_CURVATURE_Z, noise_edge)]


def widen_covariance(covariance: Floats, null_directions: Floats) -> Floats:
    """`covariance`, with at least the prior's variance along each of `null_directions`."""
    variances = np.sum(null_directions * (covariance @ null_directions), axis=0)
    missing = np.maximum(_PRIOR_STDDEV**2 - variances, 0)
    return covariance + (null_directions * missing) @ null_directions.T
