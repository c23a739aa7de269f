"""The clip on each person's score, and the bias that it may cause, from the scores' tail.

A bias is a standard deviation for the length of what clipping removes from the sum of the scores.
"""

import math
from dataclasses import replace

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.bounds import Bound, Tail

# These three are excesses for each clipped person, as multiples of the clip.
_LIGHT_EXCESS = 0.3  # about an exponential tail's mean
_LIGHT_MAX_EXCESS = 4.0  # `Bound.max_excess` of light tails, as noise hides where they end
_MAX_BIAS = 5.0  # a posterior beyond it comes from its prior; a heavier tail is flagged unbounded
_MAX_EXCESS_STDDEVS = 4  # the posterior is so skewed that 2 would make every interval too wide
_MIN_EXPONENT = 1.2  # nearer to 1, a power law's excess has no useful bound
_POWER_LAW_BIAS = 1.6  # at an exponent of 1.5, about the median excess
# The exponent at which that bias vanishes. It is higher where a person has many rows, and so
# holds much of the curvature too.
_NEUTRAL_EXPONENT, _NEUTRAL_PERSON_EXPONENT = 2.0, 2.75
_SLOW_EXPONENT = 1.1
_TAIL_FRACTION = 0.15  # the most of the people from whom an exponent is estimated
_MIN_RANGE_RATIO, _MAX_RANGE_RATIO = 2, 4  # of the counts at a range's two ends
_MIN_AGREEMENT = 0.55  # the ratio of two estimates of one exponent


def choose_score_bound(tail: Tail, clipped_count: float, min_clip: float) -> Bound:
    """The clip that about `clipped_count` people exceed.

    `Tail.choose_bound` counts the whole excess as bias. The excesses of score vectors mostly
    cancel, so its clip would be too high.
    """
    [clip] = _find_quantiles(tail, np.array([clipped_count]))
    bound = tail.evaluate_clip(max(float(clip), min_clip))
    diverges = _estimate_exponents(tail, bound.clipped_count).max() < _MIN_EXPONENT
    return replace(bound, is_unbounded=bound.is_unbounded or bool(diverges))


def estimate_light_bias(bound: Bound) -> float:
    """The bias if the tail is exponential."""
    return _LIGHT_EXCESS * bound.clip * bound.clipped_count


def estimate_heavy_bias(tail: Tail, bound: Bound, has_repeats: bool) -> float:
    """The further bias if `tail` may be heavier than that; else 0."""
    unit = bound.clip * bound.clipped_count
    posterior = (bound.max_excess - _LIGHT_MAX_EXCESS * unit) / _MAX_EXCESS_STDDEVS
    posterior = min(posterior, max(_MAX_BIAS * unit, bound.excess))
    # Noise can make a power law seem to end, so also extrapolate its precisely counted part.
    neutral = _NEUTRAL_PERSON_EXPONENT if has_repeats else _NEUTRAL_EXPONENT
    lighter = _estimate_exponents(tail, bound.clipped_count).max()
    exponent = float(np.clip(lighter, _MIN_EXPONENT, neutral))
    return float(max(posterior, _POWER_LAW_BIAS * unit * (neutral - exponent) / (exponent - 1)))


def estimate_level_bias(tail: Tail, bound: Bound) -> float:
    """The further bias of the intercept, if the tail as a whole may hardly decay; else 0.

    A lognormal tail can look the same, so the slopes, which suffer far less, are not widened.
    """
    exponents = _estimate_exponents(tail, bound.clipped_count)
    is_slow = np.mean(1 / exponents) > 1 / _SLOW_EXPONENT
    return float(is_slow * bound.clip * bound.clipped_count / (_SLOW_EXPONENT - 1))


def _estimate_exponents(tail: Tail, clipped_count: float) -> Floats:
    """The Pareto exponents of two successive ranges below the clip; infinite unless they agree."""
    clipped_count, unknown = max(clipped_count, 1), np.full(2, math.inf)
    ratio = (_TAIL_FRACTION * tail.compute_moment(0, 0) / clipped_count) ** (1 / 3)
    if (ratio := min(ratio, _MAX_RANGE_RATIO)) < _MIN_RANGE_RATIO:
        return unknown
    quantiles = _find_quantiles(tail, clipped_count * ratio ** np.arange(1, 4))
    exponents = math.log(ratio) / np.maximum(-np.diff(np.log(quantiles)), 1e-9)
    return exponents if exponents.min() > _MIN_AGREEMENT * exponents.max() else unknown


def _find_quantiles(tail: Tail, counts: Floats) -> Floats:
    """The values that `counts` people exceed."""
    return np.interp(-counts, -np.median(tail.survival, axis=0)[1:], tail.edges[1:])
