"""The intensity of events over time, fitted to noisy histograms as a product of step functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from incrowd.arrays import Floats, Ints

MIN_FACTOR = 1e-4
_DETECTION_PENALTY = 8.0  # chi-square for each change point, on top of log(cell count)
_ESTIMATION_PENALTY = 4.0  # the same, once the histogram is known not to be flat
_BACKFITTING_ROUNDS = 3


@dataclass(frozen=True)
class TimeHistogram:
    """Noisy event counts by cell, and the cell of each interval of the time grid."""

    cells: Ints
    counts: Floats
    stddev: float
    earlier_count: float = 0.0  # of events before the grid

    def sum_by_cell(self, values: Floats) -> Floats:
        return np.bincount(self.cells, values, len(self.counts))


def fit_factors(
    histograms: Sequence[TimeHistogram], exposure: Floats, times: Floats | None = None
) -> tuple[Floats, Floats]:
    """Fit count = exposure * product of one factor for each histogram, by backfitting.

    With `times`, counts are Poisson samples, and the last histogram's factor is relative to a
    log-linear trend. Returns the factors (histograms by intervals) and the fitted counts.
    """
    factors = np.ones((len(histograms), len(exposure)))
    for _ in range(_BACKFITTING_ROUNDS if len(histograms) > 1 else 1):
        for index, histogram in enumerate(histograms):
            factors[index] = 1.0
            if times is not None and index == len(histograms) - 1:
                exposure = exposure * _fit_trend(histogram, exposure * factors.prod(axis=0), times)
            expected = histogram.sum_by_cell(exposure * factors.prod(axis=0))
            ratios = fit_ratios(histogram.counts, expected, histogram.stddev, times is not None)
            factors[index] = ratios[histogram.cells]
    fitted = exposure * factors.prod(axis=0)
    total = max(float(histograms[-1].counts.sum()), histograms[-1].stddev)
    return factors, fitted * total / fitted.sum()


def _fit_trend(histogram: TimeHistogram, exposure: Floats, times: Floats) -> Floats:
    """Poisson regression of the counts on time, with a weak ridge penalty."""
    times = (times - times.mean()) / (np.ptp(times) + 1)
    total, slope = max(float(histogram.counts.sum()), histogram.stddev), 0.0
    for _ in range(6):
        fitted = exposure * np.exp(slope * times)
        fitted *= total / fitted.sum()
        expected = histogram.sum_by_cell(fitted) + 1e-12
        weights = expected / (expected + histogram.stddev**2)
        centers = histogram.sum_by_cell(fitted * times) / expected
        centers -= np.average(centers, weights=weights * expected)
        score = (weights * centers) @ (histogram.counts - expected) - slope / 25
        slope += np.clip(score / ((weights * expected) @ centers**2 + 1 / 25), -2, 2)
    return np.exp(slope * times)


def fit_ratios(counts: Floats, expected: Floats, stddev: float, is_sample: bool) -> Floats:
    """Each cell's count relative to `expected` and to the total, pooled over similar neighbours.

    Exactly 1 everywhere unless the counts differ significantly from `expected`. With `is_sample`,
    Poisson variance is added to the privacy noise.
    """
    expected = expected * max(float(counts.sum()), stddev) / expected.sum() + 1e-12
    variances = stddev**2 + is_sample * (np.maximum(counts, 0) + expected + 1) / 2
    ratios, cell_count = np.ones(len(counts)), len(counts)
    chi_square = np.sum((counts - expected) ** 2 / variances)
    penalty = _DETECTION_PENALTY + math.log(cell_count)
    is_overdispersed = chi_square > cell_count + 4 * math.sqrt(2 * cell_count) + _DETECTION_PENALTY
    if not is_overdispersed and len(find_change_points(counts, expected, variances, penalty)) == 2:
        return ratios
    weights = expected / (expected + stddev**2)
    for low, high in pairwise(find_change_points(counts, expected, variances, _ESTIMATION_PENALTY)):
        weight = weights[low:high]
        count, mean = float(weight @ counts[low:high]), float(weight @ expected[low:high])
        is_empty = count < min(2 * stddev * float(np.linalg.norm(weight)), mean / 4)
        ratios[low:high] = MIN_FACTOR if is_empty else max(count / mean, MIN_FACTOR)
    return ratios


def find_change_points(
    counts: Floats, expected: Floats, variances: Floats, penalty: float
) -> list[int]:
    """The edges of the runs, each a multiple of `expected`, with the least penalized chi-square.

    Optimal partitioning by dynamic programming. The first edge is 0 and the last len(counts).
    """
    scores, information = expected * (counts - expected) / variances, expected**2 / variances
    gains, previous = np.zeros(len(counts) + 1), np.zeros(len(counts) + 1, int)
    for end in range(1, len(gains)):
        suffix_gains = np.cumsum(scores[end - 1 :: -1]) ** 2 / np.cumsum(information[end - 1 :: -1])
        candidates = gains[:end] + suffix_gains[::-1] - penalty
        previous[end] = np.argmax(candidates)
        gains[end] = candidates[previous[end]]
    edges = [len(counts)]
    while edges[-1]:
        edges.append(int(previous[edges[-1]]))
    return edges[::-1]
