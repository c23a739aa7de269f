"""Periodic weights on a column's values, finer than any histogram. Everything here is public.

A pattern works on intervals of whole steps. `measure` gives each interval's total weight, and
`locate` the value at a fraction of that weight.
"""

from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.spec.column_formats import SECONDS_PER_DAY

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
FIRST_MONDAY = 4 * SECONDS_PER_DAY  # 5 January 1970


@dataclass(frozen=True)
class Heaping:
    """A mixture of grids (Heitjan and Rubin's coarsening): grid i has `weights[i]` of the people,
    whose values are `offsets[i]` modulo `multiples[i]`. The first grid is that of all steps.
    """

    multiples: tuple[int, ...]
    offsets: tuple[int, ...]
    weights: tuple[float, ...]

    def measure(self, lows: Floats, highs: Floats) -> Floats:
        return self._list_points(lows, highs)[1] @ np.multiply(self.weights, self.multiples)

    def locate(self, lows: Floats, highs: Floats, indices: Ints, fractions: Floats) -> Floats:
        firsts, counts = self._list_points(lows, highs)
        masses = counts * np.multiply(self.weights, self.multiples)
        cdf = np.r_[0, np.cumsum(masses / masses.sum(1, keepdims=True))]
        width = len(self.weights)
        targets = cdf[indices * width] + fractions.clip(1e-9, 1 - 1e-9)
        cells = np.searchsorted(cdf, targets, "right") - 1
        ranks = (targets - cdf[cells]) / np.diff(cdf)[cells] * counts.flat[cells]
        return firsts.flat[cells] + np.floor(ranks) * np.take(self.multiples, cells % width)

    def _list_points(self, lows: Floats, highs: Floats) -> tuple[Floats, Floats]:
        """Each interval's first point on each grid, and its number of points."""
        firsts = lows[:, None] + np.mod(self.offsets - lows[:, None], self.multiples)
        return firsts, (highs[:, None] - firsts) // self.multiples + 1


@dataclass(frozen=True)
class WeeklyCycle:
    """Positive `weights` of equal slots of the week, from Monday 00:00; `step` is in seconds."""

    weights: tuple[float, ...]
    step: float

    def measure(self, lows: Floats, highs: Floats) -> Floats:
        return self._accumulate(highs + 1) - self._accumulate(lows)

    def locate(self, lows: Floats, highs: Floats, indices: Ints, fractions: Floats) -> Floats:
        seconds, totals = self._tabulate()
        targets = self._accumulate(lows)[indices] + fractions * self.measure(lows, highs)[indices]
        weeks, remainders = np.divmod(targets, totals[-1])
        times = FIRST_MONDAY + weeks * SECONDS_PER_WEEK + np.interp(remainders, totals, seconds)
        return np.floor(times / self.step).clip(lows[indices], highs[indices])

    def _tabulate(self) -> tuple[Floats, Floats]:
        """The slots' boundaries, and the weight before each. A step weighs 1 on average."""
        seconds = np.linspace(0, SECONDS_PER_WEEK, len(self.weights) + 1)
        totals = np.cumsum([0, *self.weights])
        return seconds, totals / totals[-1] * SECONDS_PER_WEEK / self.step

    def _accumulate(self, steps: Floats) -> Floats:
        seconds, totals = self._tabulate()
        weeks, remainders = np.divmod(steps * self.step - FIRST_MONDAY, SECONDS_PER_WEEK)
        return weeks * totals[-1] + np.interp(remainders, seconds, totals)


type Pattern = Heaping | WeeklyCycle
