"""Empirical Bayes estimates of the noisy counts of a public list, part of which may be empty."""

import numpy as np

from incrowd.arrays import Floats

_EMPTY_FRACTIONS = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97])
_EMPTY_PRIOR = np.array([4, 1, 1, 1, 1, 1, 1]) / 10
_LOG_STDDEVS = np.array([0.03, 0.15, 0.3, 0.6, 1.0, 1.6])  # of the non-empty counts
_QUANTILES = np.linspace(-3.5, 3.5, 57)
_MIN_EXACT_Z = 8.0  # a larger count exceeds the prior's resolution, and needs no shrinkage


def shrink_counts(
    counts: Floats, stddev: float, total: float | None = None
) -> tuple[Floats, Floats]:
    """Posterior means and variances, with 0 for the counts that are more likely empty than not.

    The prior is a point mass at 0 plus a log-normal, averaged over their parameters, whose mean
    agrees with `total`, by default the counts' own.
    """
    mean = max((counts.sum() if total is None else total) / len(counts), stddev / 50)
    # Axes: the empty fraction, the log-normal's scale, the cell, and the quantile.
    scales = _LOG_STDDEVS[:, None, None]
    values = np.exp(scales * _QUANTILES - scales**2 / 2) * mean
    values = values / (1 - _EMPTY_FRACTIONS[:, None, None, None])
    variances = stddev**2 + (values * scales * np.diff(_QUANTILES[:2])) ** 2 + values
    residuals = counts[:, None] - values
    prior = np.exp(-(_QUANTILES**2) / 2)
    filled = prior / prior.sum() * np.exp(-(residuals**2) / variances / 2) / np.sqrt(variances)
    filled *= 1 - _EMPTY_FRACTIONS[:, None, None, None]
    empty = _EMPTY_FRACTIONS[:, None, None] * np.exp(-((counts / stddev) ** 2) / 2) / stddev
    likelihoods = filled.sum(-1) + empty + 1e-300
    log_weights = np.log(likelihoods).sum(-1) + np.log(_EMPTY_PRIOR)[:, None]
    weights = (
        np.exp(log_weights - np.logaddexp.reduce(log_weights, axis=None))[:, :, None] / likelihoods
    )
    presence = (weights * filled.sum(-1)).sum((0, 1))
    estimates = counts[:, None] - residuals * stddev**2 / variances
    posterior = weights[..., None] * filled / np.maximum(presence, 1e-300)[:, None]
    means = (posterior * estimates).sum((0, 1, 3))
    spreads = (estimates - means[:, None]) ** 2 + stddev**2 * (1 - stddev**2 / variances)
    is_outlier = (counts > _MIN_EXACT_Z * stddev) & (np.abs(counts - means) > 2 * stddev)
    means = np.where(is_outlier, counts, means.clip(0) * (presence > 0.5))
    return means, np.where(is_outlier, stddev**2, (posterior * spreads).sum((0, 1, 3)))
