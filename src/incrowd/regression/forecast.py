"""What a fit's privacy will cost, known before any row is read."""

import math

from incrowd.regression.limits import compute_logit_clip

GRADIENT_SHARE = 0.5  # of a fit's budget, what reaches the gradients that count in the end
_MIN_CLIP, _CLIP_GROWTH = 3.5, 0.8  # in typical scores; the growth is with log(signal / noise)


def forecast_noise_ratio(people: float, terms: int, rho: float, rate: float | None = 0.15) -> float:
    """A coefficient's privacy error over its sampling error, when a fit is given `rho`.

    `rate` is the share of ones in a logit with one row a person, and None for any other model.
    """
    if rate is None:  # the clip follows the scores' tail, of which a larger population shows more
        clip = max(_MIN_CLIP, _CLIP_GROWTH * math.log(people * math.sqrt(rho) / terms**1.5))
    else:
        clip = compute_logit_clip(people, terms, rho) / math.sqrt(rate * (1 - rate))
    return clip * math.sqrt(terms / (2 * GRADIENT_SHARE * rho * people))
