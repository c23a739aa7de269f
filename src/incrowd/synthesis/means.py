"""The means of all numeric columns, from one sum, and bins that agree with them.

A histogram's noise falls on each bin, however far out. A vector of standardized values has a norm
near the square root of its length, so its clipped sum gives the means far more precisely.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from incrowd.arrays import Floats
from incrowd.core.session import PrivateSession
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.queries import Stack, Sum
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.heavy_tails import BinnedColumn, collect_amounts, with_columns

_FRACTION_SCALE, _FRACTION_RANGE, _MAX_REMAINDER_FRACTION = 2.3, (0.025, 0.16), 0.35
_SUFFICIENT_ERROR = 0.002  # of a mean, in standard deviations
_SAMPLE_SIZE = 4096
_CORRELATIONS = (0.0, 0.5)  # between all columns: the range in which clipping is simulated
_CLIPPED_PEOPLE = 5  # per standard deviation of the noise on a count
_MAX_EXTENSION = 1.5  # of the distance from the mean to a bound: values are clamped there
_MAX_SCALE = 3.0
_MIN_CLAMP = 4.0  # standard deviations
_SHAPE_ERROR = 0.35  # relative, of a slice's count, given that of its level
_TILTS = np.sinh(np.linspace(-7, 7, 561)) / 100


def calibrate_table_means(context: SynthesisContext) -> SynthesisContext:
    columns = collect_amounts(context.encodings, context.margins, context.schema)
    budget, people = context.session.budget, context.population.people
    # An error that falls with the root of its budget is worth a budget of its 2/3 power.
    error = (len(columns) / budget.rho) ** 0.5 / people
    fraction = np.clip(_FRACTION_SCALE * error ** (2 / 3), *_FRACTION_RANGE)
    fraction *= (len(columns) / len(context.encodings)) ** 0.5
    rho = min(fraction * budget.rho, _MAX_REMAINDER_FRACTION * budget.rho_left)
    return with_columns(context, calibrate_means(context.session, columns, people, rho))


def calibrate_means(
    session: PrivateSession, columns: Mapping[str, BinnedColumn], people: float, rho: float
) -> dict[str, BinnedColumn]:
    """For a table with one row a person. Spends at most `rho`."""
    varying = {name: column for name, column in columns.items() if column.stddev > 0}
    if not varying:
        return dict(columns)
    rho = min(rho, 2 * len(varying) / (_SUFFICIENT_ERROR * people) ** 2)
    clipped_fraction = _CLIPPED_PEOPLE * (2 * rho) ** -0.5 / people
    clip, biases = _simulate_clipping(list(varying.values()), clipped_fraction, session.rng)
    # The values of a column that most people lack can weigh more, within the same norm.
    fractions = np.array([column.counts.sum() / people for column in varying.values()])
    scales, features = (fractions**-0.5).clip(1, _MAX_SCALE), []
    for column, scale in zip(varying.values(), scales.tolist(), strict=True):
        reaches = _MAX_EXTENSION * np.abs(np.subtract(column.bins.bounds, column.mean))
        below, above = np.maximum(reaches, _MIN_CLAMP * column.stddev)
        low, high = max(column.mean - below, column.low), min(column.mean + above, column.high)
        features.append((column.value.clip(low, high) - column.mean) * (scale / column.stddev))
    [noisy] = session.measure([(Sum(Stack(tuple(features)), clip), rho)], "means")
    biases *= people * fractions
    totals = noisy.values / scales - biases.mean(0)
    variances = (noisy.sigma / scales) ** 2 + (biases**2).mean(0) / 2
    calibrated = map(_tilt_column, varying.values(), totals, variances, strict=True)
    return {**columns, **dict(zip(varying, calibrated, strict=True))}


def _simulate_clipping(
    columns: list[BinnedColumn], clipped_fraction: float, rng: np.random.Generator
) -> tuple[float, Floats]:
    """A norm that few people exceed, and for each of `_CORRELATIONS` the means' clipping biases."""
    common, own = rng.normal(size=(_SAMPLE_SIZE, 1)), rng.normal(size=(_SAMPLE_SIZE, len(columns)))
    correlations = np.reshape(_CORRELATIONS, (-1, 1, 1))
    quantiles = ndtr(correlations**0.5 * common + (1 - correlations) ** 0.5 * own)
    scores = np.empty(quantiles.shape)
    for index, column in enumerate(columns):
        slices = np.searchsorted(np.cumsum(column.bins.shares)[:-1], quantiles[..., index])
        scores[..., index] = (column.midpoints[slices] - column.mean) / column.stddev
    norms = np.linalg.norm(scores, axis=-1, keepdims=True)
    clip = max(float(np.quantile(norms, 1 - min(clipped_fraction, 0.2))), 1.0)
    return clip, (scores * (clip / np.maximum(norms, clip) - 1)).mean(1)


def _tilt_column(column: BinnedColumn, total: float, variance: float) -> BinnedColumn:
    """The posterior, given a noisy `total` of its standardized values. Vague slices move most."""
    bins, counts, levels = column.bins, column.counts + 1e-12, np.array(column.bins.levels)
    scores = (column.midpoints - column.mean) / column.stddev
    level_counts = np.bincount(levels, counts)
    noise = column.margin.variances[levels] * counts / level_counts[levels]
    is_divided = np.bincount(levels)[levels] > 1
    # A count cannot be negative, so a small one is less vague than its noise suggests.
    variances = 1 / (1 / noise + 1 / (counts * level_counts[levels]))
    variances += is_divided * np.minimum((_SHAPE_ERROR * counts) ** 2, noise + counts)
    centered = scores - np.average(scores, weights=variances)
    prior_variance = variances @ centered**2
    target = total * prior_variance / (prior_variance + variance)
    directions = variances / counts * centered / prior_variance**0.5
    tilted = counts * np.exp(np.outer(_TILTS, directions).clip(-20, 3))
    tilted *= counts.sum() / tilted.sum(1, keepdims=True)
    counts = tilted[np.argmin(np.abs(tilted @ scores - target) + 1e-9 * np.abs(_TILTS))]

    bins, size = replace(bins, shares=tuple((counts / counts.sum()).tolist())), bins.ordered_size
    deviations = (bins.means - counts @ column.midpoints / counts.sum()) / column.stddev
    margin = OneWayMarginal(
        np.r_[np.bincount(levels, counts), column.margin.counts[size:]],
        column.margin.variances,
        np.r_[deviations, [0.0] * bins.has_missing] / variance**0.5,
    )
    return replace(column, bins=bins, margin=margin)
