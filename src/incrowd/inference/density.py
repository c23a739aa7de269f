"""A smooth density from noisy counts of nested intervals: a log-Gaussian process.

The log density is a quadratic plus a Matérn process, on a linear or a logarithmic scale. So a few
noisy counts give a normal or a log-normal shape, and many precise ones give their own. The
marginal likelihood of Laplace's approximation chooses the scale and the amplitude.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads a submodule on first use

from incrowd.arrays import Floats, Ints

# The process's (amplitude, length in standard deviations), and the standard deviation of the
# independent departure of each interval. From smooth to rough.
_PRIORS = ((0.15, 1.5, 0.03), (0.8, 1.2, 0.08), (1.5, 0.6, 0.35))
_POLYNOMIAL_STDDEVS = np.array([10.0, 2.0, 0.4])
_CURVATURE = 0.4  # a normal distribution has 0.5, a uniform one 0
_SINGLE_STDDEV, _ZERO_STDDEV = 0.5, 4.0  # the departure of a single value, which may be a spike
_MAX_SCALE_CORRELATION = 0.999  # beyond it, the two scales give the same fits
_ITERATIONS, _MAX_INCREASE, _TOLERANCE = 10, 1.0, 0.02
_ZERO_WEIGHT = 1e-3  # of the people at 0, in the scale of the others
_KNEE_QUANTILE = 0.05  # of the magnitudes: below it the logarithmic scale is linear
_END_FRACTION = 0.12  # of the people
_MIN_PLATEAU = 0.85  # the density before an end, over its peak; a normal distribution has 0.75
_MAX_SPILL_DENSITY = 0.85  # relative to the density before the end
_ABRUPT_BONUS, _MAX_MOVED_FRACTION = 4.0, 0.015  # in χ², unless it moves more of the people
_TAIL_DECAY = 0.3
_MAX_SCORE = 12.0  # standard deviations from the mean


@dataclass(frozen=True)
class IntervalCounts:
    """Noisy counts of people in intervals of whole steps, which may overlap."""

    lows: Floats
    highs: Floats
    counts: Floats
    variances: Floats


def fit_density(
    cells: IntervalCounts, measures: Floats, groups: Ints, observed: IntervalCounts
) -> Floats:
    """The people in each of the ascending `cells`, whose counts are the initial estimate.

    A cell's people are its density times its measure. The cells of one of `groups` share their
    departure from the smooth density.
    """
    design, counts, variances = _relate_answers(cells, observed)
    midpoints, decay = (cells.lows + cells.highs) / 2, _compute_tail_decay(cells, groups)
    decayed = cells.counts * np.exp(-decay)
    decayed *= (np.bincount(groups, cells.counts) / np.bincount(groups, decayed))[groups]
    initial = np.log(decayed / measures)
    is_single = (cells.lows == cells.highs) & (np.bincount(groups)[groups] == 1)
    departures = np.where(midpoints == 0, _ZERO_STDDEV, _SINGLE_STDDEV) * is_single
    weights = decayed * np.where(midpoints == 0, _ZERO_WEIGHT, 1.0)
    level = np.average(initial, weights=weights)
    knee = (
        np.quantile(np.abs(midpoints), _KNEE_QUANTILE, weights=weights, method="inverted_cdf") + 0.5
    )
    fits: list[tuple[Floats, float]] = []
    for scale in (midpoints, np.arcsinh(midpoints / knee)):
        centered = scale - np.average(scale, weights=weights)
        scores = centered / np.sqrt(np.average(centered**2, weights=weights) + 1e-300)
        if fits and np.corrcoef(scale, midpoints)[0, 1] > _MAX_SCALE_CORRELATION:
            break
        scores = scores.clip(-_MAX_SCORE, _MAX_SCORE)
        polynomials = np.vander(scores, 3, increasing=True) * _POLYNOMIAL_STDDEVS
        fixed = polynomials @ polynomials.T + np.diag(departures**2)
        distances, start = np.abs(scores[:, None] - scores) * 3**0.5, initial
        for amplitude, length, departure in _PRIORS:
            covariance = fixed + departure**2 * (groups[:, None] == groups)
            covariance += amplitude**2 * (1 + distances / length) * np.exp(-distances / length)
            prior = level + _CURVATURE * (1 - scores**2) - decay
            fits.append(_find_mode(start, prior, covariance, design * measures, counts, variances))
    log_densities, evidences = map(np.array, zip(*fits, strict=True))
    posterior = np.exp(evidences - evidences.max())
    return np.exp(posterior @ log_densities / posterior.sum()) * measures


def _compute_tail_decay(cells: IntervalCounts, groups: Ints) -> Floats:
    """The outermost intervals may be mostly empty, and overshoot costs more than a short tail.

    So the prior falls exponentially there, on the scale of its distance from the median.
    """
    midpoints, decay = (cells.lows + cells.highs) / 2, np.zeros(len(groups))
    weights = cells.counts * np.where(midpoints == 0, _ZERO_WEIGHT, 1.0)
    median = np.quantile(midpoints, 0.5, weights=weights, method="inverted_cdf")
    for is_outer, sign in ((groups >= groups[-1] - 1, 1), (groups == 0, -1)):
        distances = sign * (midpoints[is_outer] - median)
        if (start := distances.min()) > 0:
            decay[is_outer] = np.minimum(_TAIL_DECAY * (distances / start - 1), _MAX_SCORE)
    return decay


def sharpen_ends(
    cells: IntervalCounts, measures: Floats, groups: Ints, observed: IntervalCounts, is_likely: bool
) -> IntervalCounts:
    """End the density abruptly where it is flat near its end, and the answers allow that.

    A smooth fit spills over such an end. With `is_likely`, as for dates, any density may have one.
    """
    design, counts, variances = _relate_answers(cells, observed)
    lows, highs, fitted = cells.lows.copy(), cells.highs.copy(), cells.counts
    densities = fitted / measures
    windows = ((np.cumsum(fitted) - fitted / 2) / fitted.sum() / (2 * _END_FRACTION)).astype(int)
    peak = np.max(np.bincount(windows, fitted) / (np.bincount(windows, measures) + 1e-300))
    for direction in (1, -1):
        outwards = np.arange(len(fitted))[::direction]
        start = np.searchsorted(np.cumsum(fitted[outwards]), (1 - _END_FRACTION) * fitted.sum())
        first = np.searchsorted(np.cumsum(fitted[outwards]), (1 - 3 * _END_FRACTION) * fitted.sum())
        inner, outer = outwards[first : max(start, first + 1)], outwards[start:]
        density = fitted[inner].sum() / measures[inner].sum()
        is_thin = densities[outer][::-1] < _MAX_SPILL_DENSITY * density
        outer = outer[np.logical_and.accumulate(is_thin)[::-1]]
        outer = outwards[np.isin(groups[outwards], groups[outer])]
        if not len(outer) or (not is_likely and density < _MIN_PLATEAU * peak):
            continue
        capacities = density * measures[outer] + 1e-300
        totals = np.linspace(0, 1.6, 41)[:, None] * fitted[outer].sum()
        options = np.tile(fitted, (len(totals) + 1, 1))  # the last is the smooth fit
        widths = (highs - lows + 1)[outer]
        filled = np.rint(widths * np.clip((totals - np.cumsum(capacities)) / capacities + 1, 0, 1))
        options[:-1, outer] = capacities * filled / widths.clip(1)
        errors = np.sum((counts - options @ design.T) ** 2 / variances, axis=1)
        is_minor = np.abs(options - fitted).sum(1) < 2 * _MAX_MOVED_FRACTION * fitted.sum()
        errors[:-1] -= _ABRUPT_BONUS * (3 if is_likely else np.where(is_minor[:-1], 1, -0.5))
        if (best := errors.argmin()) < len(totals):
            fitted = options[best]
            if direction > 0:
                highs[outer] = lows[outer] + filled[best] - 1
            else:
                lows[outer] = highs[outer] - filled[best] + 1
    return IntervalCounts(lows, highs, fitted * (lows <= highs), cells.variances)


def _relate_answers(
    cells: IntervalCounts, observed: IntervalCounts
) -> tuple[Floats, Floats, Floats]:
    """The fraction of each cell in each answer; the answers; their noise and sampling variance."""
    overlaps = np.minimum(observed.highs[:, None], cells.highs) + 1
    overlaps -= np.maximum(observed.lows[:, None], cells.lows)
    design = overlaps.clip(0) / (cells.highs + 1 - cells.lows).clip(1)
    is_relevant = design.any(1)
    counts = observed.counts[is_relevant]
    return design[is_relevant], counts, observed.variances[is_relevant] + counts.clip(1)


def _find_mode(
    start: Floats,
    prior: Floats,
    covariance: Floats,
    design: Floats,
    counts: Floats,
    variances: Floats,
) -> tuple[Floats, float]:
    """The log densities, by Gauss-Newton steps, and their log marginal likelihood."""
    current, tolerance = start, _TOLERANCE * np.sqrt(variances)
    for _ in range(_ITERATIONS):
        jacobian = design * np.exp(current)
        projected = jacobian @ covariance
        factor = scipy.linalg.cho_factor(
            projected @ jacobian.T + np.diag(variances), check_finite=False
        )
        residuals = counts - jacobian.sum(1) + jacobian @ (current - prior)
        coefficients = scipy.linalg.cho_solve(factor, residuals, check_finite=False)
        proposal = prior + coefficients @ projected
        change = np.minimum(proposal - current, _MAX_INCREASE)
        current = np.maximum(current + change, start - 40)
        if np.all(jacobian @ np.abs(change) < tolerance + _TOLERANCE * jacobian.sum(1)):
            break
    misfit = np.sum((counts - design @ np.exp(current)) ** 2 / variances)
    roughness = coefficients @ jacobian @ (proposal - prior)
    return current, float(-(misfit + roughness) / 2 - np.log(np.diag(factor[0])).sum())
