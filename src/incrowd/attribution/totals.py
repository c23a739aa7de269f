"""Noisy sums of people's vectors, their clipping bounds and their errors.

All methods share one bound on a person's conversions, and one on their revenue.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from incrowd.aggregation.estimates import NO_EXCESS, Excess
from incrowd.arrays import Floats
from incrowd.attribution.log import EventLog
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.bounds import BoundedValue, Tail, estimate_bound, estimate_tails
from incrowd.regression.preconditioner import project_to_psd
from incrowd.spec.expressions import Expr, call, field
from incrowd.spec.queries import OuterProductSum, Sum, Vectors, norm

_BOUND_PURPOSE = "bound on one person"
MIN_REVENUE_CLIP = 2.0**-10
PURPOSE = "credit"
_MAX_GUESS_RATIO = 256.0
_SPREAD_SHARE = 0.06


@dataclass(frozen=True)
class Clipping:
    """A clip on each person's `size`: their number of conversions, or their gross revenue."""

    by_value: bool
    size: Expr
    clip: float
    mean: float  # of the positive sizes, clipped
    gain: Excess
    loss: Excess = NO_EXCESS  # of refunds


def estimate_conversion_clipping(
    session: PrivateSession, log: EventLog, rho: float, noise_multiplier: float
) -> Clipping:
    size = field("conversions")
    [tail] = estimate_tails(
        session, [BoundedValue(size, log.view, is_integer=True)], rho, _BOUND_PURPOSE
    )
    # Repeat converters may be too few for a histogram to show, but they must not be cut.
    clip = tail.choose_bound(noise_multiplier, min_clip=1.0 if log.is_once else 2.0).clip
    mean = max(_compute_mean(tail, clip), 1)
    min_scale = 2.5 * (mean - 1)  # where repeats are common, a tail that seems short may not be
    return Clipping(False, size, clip, mean, _compute_excess(tail, clip, min_scale))


def estimate_revenue_clipping(
    session: PrivateSession, log: EventLog, rho: float, noise_multiplier: float
) -> Clipping:
    """Refunds add to a person's size, as they need not cancel within a channel."""
    size = field("value") + field("refunds") * 2
    [tail] = estimate_tails(session, [BoundedValue(size, log.view)], rho, _BOUND_PURPOSE)
    clip = tail.choose_bound(noise_multiplier, MIN_REVENUE_CLIP).clip
    gain = Excess(0.0, math.inf) if tail.is_empty else _compute_excess(tail, clip)
    loss = NO_EXCESS
    if log.has_refunds:
        variable = BoundedValue(field("refunds"), log.view)
        [refunds] = estimate_tails(session, [variable], rho / 4, _BOUND_PURPOSE)
        loss = gain if refunds.is_empty else _compute_excess(refunds, clip)
        loss = min(loss, gain, key=lambda excess: float(excess.median + excess.spread))
    return Clipping(True, size, clip, _compute_mean(tail, clip), gain, loss)


def _compute_mean(tail: Tail, clip: float) -> float:
    return clip if tail.is_empty else tail.compute_moment(1, clip) / tail.compute_moment(0, clip)


def _compute_excess(tail: Tail, clip: float, min_scale: float = 0.0) -> Excess:
    bound = tail.evaluate_clip(clip)
    # The posterior's upper range overstates a short tail's excess and understates a long one's.
    # `benchmarks/attribute.py tails` checks the coverage.
    scale = min(max(clip / _compute_mean(tail, clip) / 5, min_scale, 0.5), 2.0)
    spread = math.inf if bound.is_unbounded else scale * (bound.max_excess - bound.excess)
    return Excess(bound.excess, spread)


@dataclass(frozen=True)
class NoisyTotals:
    """`privacy` is the covariance due to noise, and `sampling` that due to sampling."""

    values: Floats
    privacy: Floats
    sampling: Floats

    def scale(self, factors: Floats) -> NoisyTotals:
        square = np.outer(factors, factors)
        return NoisyTotals(self.values * factors, self.privacy * square, self.sampling * square)

    def add_error(self, privacy: Floats, sampling: Floats) -> NoisyTotals:
        """Add a model's errors. Its sampling error comes from the same people, so standard
        deviations add, as they would at worst; and (a + b)² <= (1 + k) a² + (1 + 1/k) b².
        """
        k = math.sqrt((np.trace(sampling) + 1e-12) / (np.trace(self.sampling) + 1e-12))
        both = (1 + k) * self.sampling + (1 + 1 / k) * sampling
        return replace(self, privacy=self.privacy + privacy, sampling=both)


def measure_totals(
    session: PrivateSession, log: EventLog, vectors: Vectors, clip: float
) -> NoisyTotals:
    """Spends the budget."""
    rho = session.budget.rho_left
    queries = Sum(vectors, clip, log.view), OuterProductSum(vectors, clip, log.view)
    rhos = rho * (1 - _SPREAD_SHARE), rho * _SPREAD_SHARE
    sums, products = session.measure(list(zip(queries, rhos, strict=True)), PURPOSE)
    values = sums.values
    spread = (products.values + products.values.T) / 2 - np.outer(values, values) / log.people
    return NoisyTotals(values, sums.sigma**2 * np.eye(len(values)), project_to_psd(spread))


def estimate_scaled_clip(
    session: PrivateSession,
    log: EventLog,
    vectors: Vectors,
    clipping: Clipping,
    min_ratio: float,
    min_size: float = 0.0,
) -> float:
    """A clip for vectors as long as a multiple of the person's size, for the rest of the budget.

    The multiple has a light tail however heavy that of the sizes, so it is cheap to bound.
    """
    ratio = norm(vectors) / call("maximum", clipping.size, min_size) / min_ratio
    # The square makes the histogram's bins half an octave of the ratio wide.
    variable = BoundedValue(ratio * ratio, log.view, low=0.25, high=_MAX_GUESS_RATIO, guess=1.3)
    [tail] = estimate_tails(session, [variable], _choose_bound_budget(session, log), PURPOSE)
    # A high ratio is cut only in people whose size is near the clip too.
    noise_multiplier = (clipping.clip / clipping.mean) ** 2 / math.sqrt(session.budget.rho_left)
    mean_square = tail.compute_moment(1, 16) / max(tail.compute_moment(0, 16), 1)
    square = tail.choose_bound(noise_multiplier, max(mean_square, 1)).clip
    return math.sqrt(square) * min_ratio * clipping.clip


def measure_counts(
    session: PrivateSession, log: EventLog, vectors: Vectors, guess: float
) -> Measurement:
    """Spend the budget on the sums of vectors of counts, which are about `guess` long."""
    cost = _choose_bound_budget(session, log)
    variable = BoundedValue(norm(vectors), log.view, high=guess * _MAX_GUESS_RATIO, guess=guess)
    noise_multiplier = (session.budget.rho_left - cost) ** -0.5
    clip = estimate_bound(session, variable, cost, noise_multiplier, PURPOSE, min_clip=1).clip
    return session.measure([(Sum(vectors, clip, log.view), session.budget.rho_left)], PURPOSE)[0]


def _choose_bound_budget(session: PrivateSession, log: EventLog) -> float:
    rho = session.budget.rho_left
    return float(np.clip(0.5 * (12 / log.converters) ** 2, 0.06 * rho, 0.3 * rho))
