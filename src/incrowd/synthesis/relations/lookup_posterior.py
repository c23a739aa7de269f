"""Which level each key of a function has, given counts in which small keys drown in the noise."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from incrowd.arrays import Floats
from incrowd.spec.queries import Axis

# The probabilities that a key has the level of the key before, as the codes of one group do.
_RUN_PROBABILITIES = np.array([0.0, 0.5, 0.8, 0.92, 0.98])
_SCALE_COUNT, _MIN_SCALE, _EM_ITERATIONS = 9, 1 / 8, 30  # the scale is in units of the noise


@dataclass(frozen=True)
class KeyTable:
    """Noisy counts of the column's levels for each key, and an earlier count of each key."""

    edges: Floats
    axis: Axis
    counts: Floats
    stddev: float
    sizes: Floats
    size_variances: Floats


def estimate_keys(table: KeyTable, prior: Floats) -> tuple[Floats, Floats]:
    """Each key's posterior over the levels, and the posterior mean of its size.

    Sizes have a mixture of half-normal priors, fitted by empirical Bayes. With a flat prior, the
    largest noise in the row of a nearly empty key would pass for its level.
    """
    largest = max(float(table.counts.max()), table.stddev)
    scales = np.geomspace(_MIN_SCALE * table.stddev, largest, _SCALE_COUNT)[:, None, None]
    precisions = table.stddev**-2 + 1 / table.size_variances[:, None] + scales**-2
    weighted = table.counts / table.stddev**2 + (table.sizes / table.size_variances)[:, None]
    z_scores = weighted / np.sqrt(precisions)
    log_mills = z_scores**2 / 2 + log_ndtr(z_scores)
    log_likelihoods = log_mills - np.log(scales * np.sqrt(precisions))
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max((0, 2), keepdims=True)) + 1e-100
    weights, by_scale = np.full(_SCALE_COUNT, 1 / _SCALE_COUNT), (likelihoods @ prior).T
    for _ in range(_EM_ITERATIONS):
        weights = normalize_rows(by_scale * weights).mean(0) + 1e-6
    likelihoods *= weights[:, None, None]
    posterior = _smooth_along_keys(likelihoods.sum(0), prior)
    means = (z_scores + np.exp(-log_mills) / np.sqrt(2 * np.pi)) / np.sqrt(precisions)
    sizes = ((likelihoods * means).sum(0) / likelihoods.sum(0) * posterior).sum(1)
    return posterior, sizes.clip(1e-9)


def normalize_rows(weights: Floats) -> Floats:
    return weights / weights.sum(-1, keepdims=True).clip(1e-300)


def _smooth_along_keys(likelihoods: Floats, prior: Floats) -> Floats:
    """The forward-backward algorithm of a hidden Markov model, at the likeliest run length."""
    stay = _RUN_PROBABILITIES[:, None]
    forward = np.empty((len(likelihoods), len(stay), len(prior)))
    belief, evidence = np.tile(prior, (len(stay), 1)), np.zeros(len(stay))
    for key, likelihood in enumerate(likelihoods):
        joint = (stay * belief + (1 - stay) * prior) * likelihood
        evidence += np.log(joint.sum(1))
        forward[key] = belief = normalize_rows(joint)
    best = int(evidence.argmax())
    posterior, backward = forward[:, best].copy(), np.ones(len(prior))
    for key in reversed(range(len(likelihoods))):
        posterior[key] *= backward
        message = normalize_rows(backward * likelihoods[key])
        backward = stay[best] * message + (1 - stay[best]) * (prior @ message)
    return normalize_rows(posterior)
