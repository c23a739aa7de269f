"""How a logistic model shares one conversion among the channels that raised its probability."""

import math

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.jit import jit

MAX_EXACT_CHANNELS = 8  # a conversion with more channels than this has its Shapley values sampled
SAMPLED_ORDERS = 16  # each also in reverse
_MAX_LOG_ODDS = 700  # whose exponential is finite
_MIN_LIFT = 1e-12  # what rounding leaves of a lift whose touches have all expired
_kernel = jit(allocates=False, error_model="numpy")


def compute_removal_shares(base: Floats, lifts: Floats) -> Floats:
    """The part lost without each channel, the part left without any, and the rest of the whole."""
    full = base + np.einsum("ij->i", lifts)
    without = np.column_stack([full[:, None] - lifts, base])
    inverse_odds = np.exp(np.minimum(-without, _MAX_LOG_ODDS))
    kept = (1 + np.exp(np.minimum(-full, _MAX_LOG_ODDS)))[:, None] / (1 + inverse_odds)
    lost = 1 - kept[:, :-1]
    return np.column_stack([lost, kept[:, -1], 1 - kept[:, -1] - np.einsum("ij->i", lost)])


def compute_shapley_shares(base: Floats, lifts: Floats) -> Floats:
    """Each channel's mean gain over the orders in which they could be added, then the base."""
    rng = np.random.default_rng(0)  # public, and the same for everyone
    orders = np.array([rng.permutation(lifts.shape[1]) for _ in range(SAMPLED_ORDERS)])
    # The weight of a coalition of j others, among m channels.
    weights = np.zeros((MAX_EXACT_CHANNELS + 1, MAX_EXACT_CHANNELS + 1))
    for m in range(1, MAX_EXACT_CHANNELS + 1):
        weights[m, :m] = [1 / (m * math.comb(m - 1, j)) for j in range(m)]
    shares, channels = np.zeros((len(base), lifts.shape[1] + 1)), np.empty(lifts.shape[1], np.int64)
    orders = np.vstack([orders, orders[:, ::-1]])
    _accumulate_shapley(base, lifts, weights, orders, channels, shares)
    return shares


@_kernel
def _accumulate_shapley(
    base: Floats, lifts: Floats, weights: Floats, orders: Ints, channels: Ints, shares: Floats
) -> None:
    for row in range(len(base)):
        lift, gains, count, total = lifts[row], shares[row], 0, 0.0
        for channel in range(len(lift)):
            channels[count] = channel
            count, total = count + (abs(lift[channel]) > _MIN_LIFT), total + lift[channel]
        gains[-1] = _expit(base[row])
        if count <= MAX_EXACT_CHANNELS:
            _add_coalitions(gains, base[row], lift, channels[:count], weights[count])
        else:
            _add_orders(gains, base[row], lift, orders)
        probability = _expit(base[row] + total)
        for index in range(len(gains)):
            gains[index] /= probability


@_kernel
def _add_coalitions(
    gains: Floats, base: float, lift: Floats, present: Ints, weights: Floats
) -> None:
    for members in range(1 << len(present)):
        score, size = base, 0
        for bit, channel in enumerate(present):
            if members >> bit & 1:
                score, size = score + lift[channel], size + 1
        probability = _expit(score)
        for bit, channel in enumerate(present):
            gains[channel] += probability * (
                weights[size - 1] if members >> bit & 1 else -weights[size]
            )


@_kernel
def _add_orders(gains: Floats, base: float, lift: Floats, orders: Ints) -> None:
    for order in orders:
        score, before = base, _expit(base)
        for channel in order:
            if lift[channel]:
                score += lift[channel]
                after = _expit(score)
                gains[channel] += (after - before) / len(orders)
                before = after


@_kernel
def _expit(score: float) -> float:
    return 1 / (1 + math.exp(-score))
