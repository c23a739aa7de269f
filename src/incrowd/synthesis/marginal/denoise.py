"""Empirical Bayes estimates of a marginal's counts, from noisy ones and the model's."""

import numpy as np

from incrowd.arrays import Bools, Floats

# The prior of a count's ratio to the model's is a mixture: (mean, standard deviation, weight).
_RATIO_MEANS, _RATIO_STDDEVS, _PRIOR_WEIGHTS = np.array(
    [
        (0, 0, 0.1),  # a structural zero
        (0.1, 0.07, 0.03),
        (0.45, 0.2, 0.06),
        (1, 0, 1.0),
        (1, 0.05, 0.18),
        (1, 0.15, 0.2),
        (1, 0.35, 0.18),
        (2, 0.8, 0.07),
        (5, 2.5, 0.015),
        (15, 8, 0.003),
        (1, 0, 0.002),  # an outlier, of a size that does not depend on the model's count
    ]
).T[:, :, None]
_PRIOR_CELLS = 2.5  # the number of cells that a weight of 1 is worth
_MIN_ZERO_PROBABILITY = 0.4  # from which a cell is set to zero
_ZERO_RATIOS = (0.15, 0.03)  # to the count under independence
MIN_ZERO_SIGNAL, _MAX_ZERO_Z = 6.0, 1.2
_EM_ITERATIONS, _RAKING_ITERATIONS = 6, 4


def denoise(
    observed: Floats,
    expected: Floats,
    stddev: Floats,
    has_fixed_totals: bool,
    min_zero_signal: float = MIN_ZERO_SIGNAL,
) -> Floats:
    """Shrink `observed` towards `expected`, by as much as the residuals' dispersion suggests.

    Tables are parent cells by levels, and the answer has the row totals of `expected`. Unless
    `has_fixed_totals`, the real row totals may differ, and only the proportions within a row count.
    Cells become zeros only if `min_zero_signal` standard deviations of noise are missing from them.
    """
    totals, variances = expected.sum(1, keepdims=True), np.broadcast_to(stddev**2, observed.shape)
    prior = expected
    if not has_fixed_totals:
        prior = expected * _estimate_row_totals(observed, totals, variances) / totals
        fractions = expected / totals  # of a row's total noise, which its estimate passes on
        variances = variances * (1 - 2 * fractions) + fractions**2 * variances.sum(1, keepdims=True)
    for axis in (0, 1) if has_fixed_totals else ():
        if observed.shape[axis] > 1:  # a known total removes a part of the noise
            fractions = variances / variances.sum(axis, keepdims=True)
            observed = observed - (observed - prior).sum(axis, keepdims=True) * fractions
            variances = variances * (1 - fractions)
    # A row's largest cell can change only as much as the others together.
    scales = (
        np.minimum(prior, prior.sum(1, keepdims=True) - prior + 1e-9)
        if prior.shape[1] > 1
        else prior
    )
    posterior = _compute_posterior(*(x.ravel() for x in (observed, prior, scales, variances)))
    counts, errors, zero_probabilities = (values.reshape(prior.shape) for values in posterior)
    is_zero = _find_structural_zeros(observed, counts, prior, variances, min_zero_signal)
    is_clear = prior > min_zero_signal / 4 * np.sqrt(variances)
    is_zero |= is_clear & (zero_probabilities > _MIN_ZERO_PROBABILITY)
    counts, errors = np.where(is_zero, 1e-7 * prior, counts), errors * ~is_zero
    # The totals are restored by the cells that are least certain.
    slopes = np.minimum(errors / counts, 3 * np.sqrt(variances)) + 1e-6
    for _ in range(_RAKING_ITERATIONS):
        for axis in (0, 1)[not has_fixed_totals :]:
            gaps = (prior - counts).sum(axis, keepdims=True)
            steps = gaps / (counts * slopes).sum(axis, keepdims=True) * slopes
            counts *= np.exp(steps.clip(-1, 0.5))
    return counts * totals / counts.sum(1, keepdims=True)


def _find_structural_zeros(
    observed: Floats, counts: Floats, prior: Floats, variances: Floats, min_signal: float
) -> Bools:
    """Cells far below independence, if noise explains their total. None alone may show it."""
    independent = np.outer(prior.sum(1), prior.sum(0) / prior.sum())
    for ratio in _ZERO_RATIOS:
        is_rare = counts < ratio * independent
        stddev = variances[is_rare].sum() ** 0.5
        is_informative = independent[is_rare].sum() > min_signal * stddev
        if is_informative and observed[is_rare].sum() < _MAX_ZERO_Z * stddev:
            break
    else:
        return np.zeros(counts.shape, bool)
    return is_rare


def _estimate_row_totals(observed: Floats, totals: Floats, variances: Floats) -> Floats:
    residuals = observed.sum(1, keepdims=True) - totals
    noise = variances.sum(1, keepdims=True)
    variance = np.maximum(residuals**2 - noise, totals)
    return np.maximum(totals + residuals * variance / (variance + noise), totals / 20)


def _compute_posterior(
    observed: Floats, prior: Floats, scales: Floats, noise: Floats
) -> tuple[Floats, Floats, Floats]:
    """Each count's mean, variance and probability of being 0. EM fits the mixture's weights."""
    means = _RATIO_MEANS * prior
    # Relative to its size, a large count departs less from the model than a small one.
    spreads = scales * (scales.mean() / (scales + scales.mean() / 50)) ** 0.25
    signal = (_RATIO_STDDEVS * np.where(_RATIO_MEANS == 1, spreads, prior)) ** 2
    signal += _RATIO_MEANS * scales
    signal[-1] += 25 * noise + scales.mean() ** 2
    variances = signal + noise + 1e-9
    residuals = observed - means
    deviances = residuals**2 / variances
    likelihoods = np.exp((deviances.min(0) - deviances).clip(-80) / 2) / np.sqrt(variances)
    weights = pseudo_counts = _PRIOR_CELLS * _PRIOR_WEIGHTS.ravel()
    for _ in range(_EM_ITERATIONS):
        weights = weights * (likelihoods @ (1 / (weights @ likelihoods))) + pseudo_counts
    posterior = likelihoods * (weights[:, None] / (weights @ likelihoods))
    gains = signal / variances
    estimates = np.maximum(means + gains * residuals, means / 20)
    estimates[-1] *= observed > 3 * np.sqrt(noise)
    counts = (posterior * estimates).sum(0)
    errors = (posterior * (gains * noise + (estimates - counts) ** 2)).sum(0)
    return counts + 1e-7 * prior, errors, posterior[0]
