"""Bounds on one person's weight in a fit. Each relaxes as the population or the budget grows."""

import math

from incrowd.inference.noisy_counts import allocate_budget

# A leverage limit, as a multiple of the mean leverage.
_LEVERAGE_FACTOR, _MIN_LEVERAGE, _MAX_LEVERAGE_FACTOR = 0.8, 2.0, 10
# A resolution is the number of people times the square root of the budget.
_MIN_TAIL_RESOLUTION, _FULL_TAIL_RESOLUTION = 300, 1000
_MAX_TAIL_SHARE, _TAIL_PRECISION = 0.35, 3000  # people for each standard deviation of noise
# A logit's clip is 1 where sampling error is this many times the noise, and grows by this power.
_UNIT_CLIP_RATIO, _CLIP_EXPONENT, _MIN_LOGIT_CLIP = 6, 0.4, 0.85


def compute_leverage_limit(people: float, terms: int, rho: float) -> float:
    """The most curvature that a person may add, where the mean person adds `terms`.

    Halfway, on a log scale, between the mean and the limit whose noise would drown the Hessian.
    """
    signal_to_noise = people * math.sqrt(rho) / terms**1.5
    highest = max(people / terms, _MIN_LEVERAGE) * _MAX_LEVERAGE_FACTOR
    return terms * min(max(_LEVERAGE_FACTOR * math.sqrt(signal_to_noise), _MIN_LEVERAGE), highest)


def choose_tail_rho(people: float, rho: float) -> float | None:
    """The most for a search of the scores' whole tail, which usually takes under half of it.

    None where noise would hide a cluster of 2% of the people even so.
    """
    resolution = people * math.sqrt(rho)
    if resolution < _MIN_TAIL_RESOLUTION:
        return None
    share = _MAX_TAIL_SHARE * min(resolution / _FULL_TAIL_RESOLUTION, 1)
    return allocate_budget(rho, 1, people / _TAIL_PRECISION, share)


def compute_logit_clip(people: float, terms: int, rho: float) -> float:
    """The longest score that a row may have, as a multiple of a typical row's longest."""
    error_ratio = math.sqrt(2 * rho * people / terms)
    return max(_MIN_LOGIT_CLIP, (error_ratio / _UNIT_CLIP_RATIO) ** _CLIP_EXPONENT)
