"""95% intervals that allow for privacy noise, sampling error and the bias of clipping."""

from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Z_95, Floats

_INDEPENDENT_SPREAD = 0.35  # the part of an excess's spread that two arms do not share


@dataclass(frozen=True, eq=False)
class Excess:
    """What clipping removed from a sum on one side. An infinite `spread` leaves that side open."""

    median: Floats | float = 0.0
    spread: Floats | float = 0.0  # from the median to the upper quantile

    def __add__(self, other: Excess) -> Excess:
        return Excess(self.median + other.median, self.spread + other.spread)

    def __mul__(self, factor: Floats | float) -> Excess:
        return Excess(self.median * factor, np.where(factor > 0, self.spread, 0.0) * factor)


NO_EXCESS = Excess()


@dataclass(frozen=True, eq=False)
class ClippedEstimates:
    """Arrays of one shape. NaN is a withheld estimate."""

    value: Floats
    variance: Floats
    below: Excess
    above: Excess
    min_value: Floats | float = -np.inf
    max_value: float = np.inf

    def compute_intervals(self, estimate: Floats | None = None) -> Floats:
        """The estimate, its low and its high, along a last axis. An open end is infinite.

        An `estimate` replaces `value`, where it is not NaN, but does not move the interval.
        """
        # What two clipped tails have in common cancels, if not for certain.
        common = np.minimum(self.below.median, self.above.median)
        margin = np.hypot(Z_95 * np.sqrt(self.variance), common)
        low = self.value - (self.below.median - common) - np.hypot(margin, self.below.spread)
        high = self.value + (self.above.median - common) + np.hypot(margin, self.above.spread)
        value = self.value
        if estimate is not None:
            value = np.where(np.isnan(estimate), value, estimate)
        ends = value, np.minimum(low, value), np.maximum(high, value)
        return np.moveaxis(np.clip(ends, self.min_value, self.max_value), 0, -1)

    def compute_lifts(self) -> ClippedEstimates:
        """Each column less the first. The part of the bias that the two share drops out."""
        bias = np.asarray(self.above.median - self.below.median)
        value, bias = (part - part[:, :1] for part in (self.value, bias))
        # The arms' excesses rise and fall together, as far as their shares of the tail are alike.
        down, independent_down = _split_spread(np.asarray(self.below.spread))
        up, independent_up = _split_spread(np.asarray(self.above.spread))
        common = np.hypot(independent_down, independent_up)
        below = Excess((-bias).clip(0), np.hypot(common, down.clip(0) - up.clip(None, 0)))
        above = Excess(bias.clip(0), np.hypot(common, up.clip(0) - down.clip(None, 0)))
        return ClippedEstimates(value, self.variance + self.variance[:, :1], below, above)


def _split_spread(spread: Floats) -> tuple[Floats, Floats]:
    """Each arm's spread less the first arm's, and the part of it that is independent."""
    is_open = np.isinf(spread) | np.isinf(spread[:, :1])
    finite = np.where(is_open, 0.0, spread)
    independent = _INDEPENDENT_SPREAD * np.minimum(finite, finite[:, :1])
    return finite - finite[:, :1], np.where(is_open, np.inf, independent)
