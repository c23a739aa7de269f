"""The posterior of a distribution's upper tail, given noisy counts. Nothing here reads a row.

Counts are reliable down to a few standard deviations of their noise, but the best clip lies
further out. So lognormal and Pareto tails, plain, spliced or truncated, are fitted to the last
significant bins and extrapolated. `bounds.py` measures the counts.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.support import MAX_VALUE, NONEMPTY_Z, Histogram

_UNDECIDED_MARGIN = 0.3  # a distant cluster this close to its threshold leaves the tail unbounded
_FIT_STDDEVS = 50  # the fit starts where the survival count is this many times the noise
_MODEL_ERROR = 0.15  # the relative error that the fit tolerates in a bin
_PRIOR_DRAWS, _POSTERIOR_DRAWS = 4096, 200
_EXTRAPOLATED_OCTAVES = 16
_CLIP_QUANTILE, _INTERVAL_QUANTILE = 0.6, 0.95  # of the excess
_FIT_RATIO = 2**8  # bins up to this many times the end take part in the fit
_MAX_CLIP_RATIO = 4  # to the end
_MINOR_FRACTION = 0.5  # of the other sign's people
_FALLBACK_BINS = 4  # the fit starts this far from the end if no single bin is nonempty
# A cluster has most of its people within a ratio of its end, or is a small part after a dip.
_CLUSTER_RATIO, _CLUSTER_FRACTION, _MAX_APART_FRACTION = 4, 0.9, 0.1
_HEAVY_SIGMA, _HEAVY_CLUSTER_PENALTY = 1.3, 5.0  # the latter in units of χ²
_MAX_CLUSTER_MISFIT_Z, _MAX_MISFIT_Z = 2.7, 3.0  # of an adequate model: in one window, and in all
# A tail is unbounded if it is long, and probably decays slowly both where seen and beyond.
_MIN_EXPONENT, _UNBOUNDED_PROBABILITY, _LONG_TAIL_RATIO = 1.05, 0.3, 16
_DECAY_RATIO, _FURTHER_RATIO, _MIN_FURTHER_FRACTION = 8, 4, 1 / 8
_EXACT_STDDEV = 0.5  # under less noise, no person can hide in a bin
# The prior: the cumulative probabilities of Pareto, spliced and lognormal; the rest is truncated.
_PARETO, _SPLICED, _LOGNORMAL = 0.3, 0.65, 0.85
_START_Z_RANGE, _KNEE_Z_RANGE, _LOG_CUTOFF_RANGE = (-2.5, 4.0), (1.0, 2.5), (-2.0, 2.0)
_SIGMA_RANGE, _EXPONENT_RANGE = (0.03, 3.0), (0.5, 5.0)  # log-uniform
_MAX_TABULATED_Z, _TABLE_SIZE = 30.0, 2**13


@dataclass(frozen=True)
class Bound:
    """A clipping threshold and what clipping at it removes from a sum over people."""

    clip: float
    clipped_count: float = 0.0  # people beyond `clip`: the posterior median
    excess: float = 0.0  # their total distance beyond `clip`: the posterior median
    max_excess: float = 0.0  # its 95% quantile, to add to that side of an interval; finite
    is_unbounded: bool = False  # the tail has not decayed at the noise floor: that side is open
    clipped_sum: float = 0.0  # about the sum of the clipped values, to make `excess` relative


@dataclass(frozen=True, eq=False)
class Tail:
    """Posterior draws of how many people have a value above each of the ascending `edges`."""

    edges: Floats  # from 0
    survival: Floats  # draws by edges
    is_unbounded: bool = False
    is_integer: bool = False
    max_clip: float = 0.0  # beyond it, the extrapolation is too uncertain to choose by

    @property
    def is_empty(self) -> bool:
        """Whether no positive value is significant."""
        return len(self.edges) == 1

    def choose_bound(self, noise_multiplier: float, min_clip: float = 0.0) -> Bound:
        """The clip of least squared error, for a sum with noise of `noise_multiplier` * clip."""
        excess = np.quantile(self._integrate(self.edges), _CLIP_QUANTILE, axis=0)
        errors = np.hypot(excess, noise_multiplier * self.edges)
        # A tail with no finite mean would push the clip out until the sum is all noise.
        counts = np.median(self.survival, axis=0)
        is_candidate = (counts > noise_multiplier) & (self.edges < self.max_clip)
        candidates = slice(1, max(int(is_candidate.sum()), 1) + 1)
        clip = 0.0 if self.is_empty else self.edges[1 + np.argmin(errors[candidates])]
        return self.evaluate_clip(max(float(clip), min_clip))

    def evaluate_clip(self, clip: float) -> Bound:
        """The cost of a clip that the caller has chosen."""
        excesses = self._integrate(self.edges)
        excess, max_excess = np.quantile(excesses, [0.5, _INTERVAL_QUANTILE], axis=0)
        curves = np.median(self.survival, axis=0), excess, max_excess
        count, median, upper = (float(np.interp(clip, self.edges, curve)) for curve in curves)
        return Bound(clip, count, median, upper, self.is_unbounded, self.compute_moment(1, clip))

    def limit_by(self, other: Tail) -> Tail:
        """This tail, and no heavier than `other` if that has far more people and reaches further.

        Of a few people, such as those with refunds, only the body is seen, which decays slowly.
        """
        is_minor = self.compute_moment(0, 0) < _MINOR_FRACTION * other.compute_moment(0, 0)
        if self.is_empty or not is_minor or self.max_clip > other.max_clip:
            return self
        limits = [np.interp(self.edges, other.edges, d) for d in np.sort(other.survival, axis=0)]
        is_unseen = self.edges >= self.max_clip / _MAX_CLIP_RATIO
        survival = np.minimum(np.sort(self.survival, axis=0), np.where(is_unseen, limits, np.inf))
        return replace(
            self, survival=survival, is_unbounded=self.is_unbounded and other.is_unbounded
        )

    def get_survival(self, values: Floats) -> Floats:
        """The posterior median of the number of people above each value."""
        return np.interp(values, self.edges, np.median(self.survival, axis=0))

    def compute_moment(self, power: int, clip: float) -> float:
        """About the sum over people of min(value, clip) ** power; for power 0, their number."""
        if power == 0:
            return float(np.median(self.survival[:, 0]))
        return float(np.median(self._integrate(np.minimum(self.edges, clip) ** power)[:, 0]))

    def _integrate(self, levels: Floats) -> Floats:
        """For each draw and edge, the integral of the survival count from there on, by `levels`."""
        left, right = self.survival[:, :-1], self.survival[:, 1:]
        weight = 0.5 + 0.5 * self.is_integer / np.diff(self.edges)
        areas = np.diff(levels) * (weight * left + (1 - weight) * right)
        return np.c_[np.cumsum(areas[:, ::-1], axis=1)[:, ::-1], np.zeros(len(areas))]


def fit_tail(histogram: Histogram, is_cluster: bool = False) -> Tail:
    """The tail of a histogram of positive values, whose last edge no value exceeds.

    `is_cluster` makes a heavy tail less likely: these people are on a scale of their own.
    """
    end, margin = histogram.find_end()
    if not end:
        return Tail(np.zeros(1), np.zeros((1, 1)))
    max_value, is_integer = float(histogram.highs.max()), histogram.is_integer
    bins = histogram.select_finest()
    bins = bins.select(bins.highs <= end)
    noise_floor = max(bins.stddevs[-1], 1.0)
    counts = np.where(bins.counts > NONEMPTY_Z * bins.stddevs, bins.counts, 0.0)
    first = int(np.argmax(counts > 0)) if counts.any() else max(len(counts) - _FALLBACK_BINS, 0)
    enough = int(np.sum(np.cumsum(counts[::-1]) >= _FIT_STDDEVS * noise_floor))
    is_cluster |= counts[bins.highs > end / _CLUSTER_RATIO].sum() > _CLUSTER_FRACTION * counts.sum()
    window = histogram.select(histogram.lows < end * _FIT_RATIO)
    # A mixture fits no single tail, so drop its lower components until the rest does.
    for start in range(max(enough - 1, first), len(counts)):
        # Whether this is a cluster of few people, after a dip.
        is_few = counts[start:].sum() < _MAX_APART_FRACTION * counts.sum()
        is_apart = is_few and counts[start - 1] < counts[start:].max()
        selected = window.select(window.lows >= bins.lows[start])
        model = _fit_model(selected, end, max_value, is_cluster or is_apart)
        if model.is_adequate:
            break

    beyond = np.minimum(end * 2 ** np.arange(0, _EXTRAPOLATED_OCTAVES, 0.5), max_value)
    edges = np.union1d(bins.lows[start:], np.floor(beyond) if is_integer else beyond)
    survival = np.where(
        edges < end, model.predict_survival(edges, is_sample=False), model.predict_survival(edges)
    )
    # Where a count is more precise than the model's prediction of it, it prevails.
    observed, stddevs = bins.counts[start:].clip(0), bins.stddevs[start:]
    predicted = -np.diff(survival[:, : len(observed) + 1])
    variances = _compute_variance(np.maximum(predicted, counts[start:]))
    fitted = predicted + (observed - predicted) * variances / (variances + stddevs**2)
    inside = np.c_[np.tile(counts[first:start], (len(fitted), 1)), fitted]
    outside = survival[:, len(observed) :]
    survival = np.c_[np.cumsum(inside[:, ::-1], axis=1)[:, ::-1] + outside[:, :1], outside]
    edges = np.r_[bins.lows[first:start], edges]
    if edges[0] > 0:
        edges, survival = np.r_[0.0, edges], np.c_[survival[:, 0], survival]
    # The mean is finite only if value * survival decays. Test the last octaves that are visible.
    visible = np.count_nonzero(np.median(survival[:, 1:-1], axis=0) > noise_floor)
    near = max(int(np.searchsorted(edges, edges[visible] / _DECAY_RATIO, "right")) - 1, 1)
    decay = np.log(survival[:, near] + 1) - np.log(survival[:, visible + 1] + 1)
    is_slow = decay < _MIN_EXPONENT * np.log(edges[visible + 1] / edges[near])
    at_end, further = model.predict_survival(
        np.array([end, _FURTHER_RATIO * end]), is_sample=False
    ).T
    continues = further > _MIN_FURTHER_FRACTION * at_end
    probability = np.mean(is_slow & continues & (window.stddevs.min() > _EXACT_STDDEV))
    # Among few people any tail is uncertain; only one that is seen to be long is unbounded.
    median = edges[np.argmax(survival.mean(axis=0) <= survival[:, 0].mean() / 2)]
    is_unbounded = probability > _UNBOUNDED_PROBABILITY and end >= _LONG_TAIL_RATIO * median
    is_unbounded = (is_unbounded or margin < _UNDECIDED_MARGIN) and max_value > MAX_VALUE / 4
    return Tail(edges, survival, bool(is_unbounded), is_integer, _MAX_CLIP_RATIO * end)


@dataclass(frozen=True, eq=False)
class _TailModel:
    shapes: Floats  # rows of `_draw_prior`
    amplitudes: Floats  # people above `start`
    start: float
    end: float
    max_value: float
    offset: float  # the continuity correction of integers
    is_adequate: bool = True

    def predict_survival(self, edges: Floats, is_sample: bool = True) -> Floats:
        """Expected counts; or with `is_sample`, those given a draw of the largest value."""
        logs = np.log((edges + self.offset) / (self.start + self.offset))
        z, scale, exponent, knee, cutoff, rank = self.shapes.T[:, :, None]
        knee = scale * (knee - z).clip(0)
        scores = z + np.minimum(logs, knee) / scale
        log_survival = _compute_log_survival(scores)
        hazards = np.exp(-(scores**2) / 2 - log_survival) / (math.sqrt(2 * math.pi) * scale)
        lognormal = log_survival - _compute_log_survival(z) - hazards * (logs - knee).clip(0)
        fractions = np.exp(np.where(exponent > 0, -exponent * logs, lognormal))
        is_inside = edges < np.minimum(self.end * np.exp(cutoff), self.max_value)
        expected = self.amplitudes[:, None] * fractions * is_inside
        # The expected count above the largest value of a Poisson process is exponential.
        return (expected > rank) * (1 + expected - rank) if is_sample else expected


def _fit_model(window: Histogram, end: float, max_value: float, is_apart: bool) -> _TailModel:
    """Importance sampling of the shape; the amplitude is linear, so it is integrated out."""
    shapes, start, offset = _draw_prior(), float(window.lows.min()), window.is_integer / 2
    edges, index = np.unique(np.r_[window.lows, window.highs], return_inverse=True)
    prior = _TailModel(shapes, np.ones(len(shapes)), start, end, max_value, offset)
    survival = prior.predict_survival(edges, is_sample=False)
    low_index, high_index = index.reshape(2, -1)
    is_inside = window.lows < end
    stddevs = np.sqrt(window.stddevs**2 + _compute_variance(window.counts.clip(0)) * is_inside)
    design, scores = (
        (survival[:, low_index] - survival[:, high_index]) / stddevs,
        window.counts / stddevs,
    )
    precisions = np.maximum((design**2).sum(axis=1), 1e-300)
    amplitudes = (design @ scores / precisions).clip(0)
    residuals = scores - amplitudes[:, None] * design
    chi_squares = (residuals**2).sum(axis=1)
    z, scale, exponent = shapes.T[:3]
    # A density peaks where it is seen, and a cluster apart from the rest seldom has a heavy tail.
    is_possible = (exponent > 0) | (-z * scale < math.log((end + offset) / (start + offset)))
    is_heavy = (exponent > 0) | (scale > _HEAVY_SIGMA)
    chi_squares += np.where(is_possible, 0.0, np.inf) + _HEAVY_CLUSTER_PENALTY * (
        is_apart & is_heavy
    )
    weights = np.cumsum(np.exp((chi_squares.min() - chi_squares) / 2))
    draws = np.searchsorted(
        weights, (np.arange(_POSTERIOR_DRAWS) + 0.5) / _POSTERIOR_DRAWS * weights[-1]
    )
    rng = np.random.default_rng(0)  # quadrature nodes, not privacy noise
    amplitudes = rng.normal(amplitudes[draws], precisions[draws] ** -0.5).clip(0)
    # Under little noise an empty bin is known to hold nobody, whatever the model expects.
    ranks = rng.exponential(size=len(draws)) * math.exp(0.5 / window.stddevs.min() ** 2)
    shapes = np.c_[shapes[draws, :-1], ranks]

    misfit, bin_count = residuals[draws].mean(axis=0)[is_inside], is_inside.sum()
    inside = window.select(is_inside)
    cluster_z = inside.scan_clusters(misfit * inside.stddevs)[2].max()
    max_misfit = bin_count + _MAX_MISFIT_Z * math.sqrt(2 * bin_count)
    is_adequate = cluster_z < _MAX_CLUSTER_MISFIT_Z and misfit @ misfit < max_misfit
    return _TailModel(shapes, amplitudes, start, end, max_value, offset, bool(is_adequate))


def _compute_variance(counts: Floats) -> Floats:
    """Of a bin's true count around the model's: Poisson, plus the error of the model."""
    return counts + (_MODEL_ERROR * counts) ** 2


def _compute_log_survival(scores: Floats) -> Floats:
    """Of the standard normal. SciPy's would add a tenth to the time of a large summary."""
    grid, corrections = _tabulate_log_survival()
    positions = ((scores - grid[0]) / (grid[1] - grid[0])).clip(0, len(grid) - 1.0001)
    indices = positions.astype(np.intp)
    inside = corrections[indices] + (positions - indices) * np.diff(corrections)[indices]
    # Beyond the table, the survival function is about the density over the score.
    return inside - scores.clip(0) ** 2 / 2 - np.log((scores / _MAX_TABULATED_Z).clip(1))


@cache
def _tabulate_log_survival() -> tuple[Floats, Floats]:
    """Scores, and the log of their survival function without its quadratic term."""
    grid = np.linspace(-_MAX_TABULATED_Z, _MAX_TABULATED_Z, _TABLE_SIZE + 1)
    survival = [math.erfc(score / math.sqrt(2)) / 2 for score in grid.tolist()]
    return grid, np.log(survival) + grid.clip(0) ** 2 / 2


@cache
def _draw_prior() -> Floats:
    """Rows of: a lognormal's z-score at the start and its σ; a Pareto exponent, or 0 for the
    lognormal; the z-score at which the lognormal turns into its tangent power law;
    where the tail is truncated, as log(cutoff / end); a placeholder for the rank.
    """
    family, *uniform = np.random.default_rng(0).random((4, _PRIOR_DRAWS))

    def draw(index: int, limits: Floats | tuple[float, float]) -> Floats:
        return np.interp(uniform[index], (0, 1), limits)

    z, scale = draw(0, _START_Z_RANGE), np.exp(draw(1, np.log(_SIGMA_RANGE)))
    exponent = np.where(family < _PARETO, np.exp(draw(2, np.log(_EXPONENT_RANGE))), 0.0)
    knee = np.where((family >= _PARETO) & (family < _SPLICED), draw(2, _KNEE_Z_RANGE), np.inf)
    cutoff = np.where(family >= _LOGNORMAL, draw(2, _LOG_CUTOFF_RANGE).clip(0), np.inf)
    return np.c_[z, scale, exponent, knee, cutoff, np.zeros(_PRIOR_DRAWS)]
