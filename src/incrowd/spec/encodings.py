"""How a column's values map to a few numbered levels, and back. Everything here is public."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.spec.column_formats import OTHER, ColumnFormat
from incrowd.spec.expressions import Expr, cut, level, number
from incrowd.spec.patterns import Pattern
from incrowd.spec.queries import Axis
from incrowd.spec.values import to_floats, to_typed_series

_MAX_STRATIFIED_ROWS, _POOL_SIZE = 150_000, 1024


@dataclass(frozen=True)
class Categories:
    """Levels: the `values`, then `(other)` if `has_other`, then missing if `has_missing`."""

    name: str
    column_format: ColumnFormat
    values: tuple[str, ...]
    has_other: bool
    has_missing: bool

    @property
    def labels(self) -> tuple[str, ...]:
        return self.values + (OTHER,) * self.has_other

    @property
    def size(self) -> int:
        return len(self.labels) + self.has_missing

    @property
    def is_constant(self) -> bool:
        return self.size == 1

    @property
    def value(self) -> Expr:
        return level(self.name, self.values)

    @property
    def axis(self) -> Axis:
        return self.axis_of(self.value)

    def axis_of(self, value: Expr) -> Axis:
        """Without an `(other)` level, an unlisted value counts as missing."""
        return Axis(value.fill(len(self.labels)), self.size)

    def decode(self, codes: Ints, rng: np.random.Generator) -> pl.Series:
        labels = pl.Series(self.name, [*self.labels, None], pl.String)
        return (labels == "true" if self.column_format.kind == "boolean" else labels).gather(codes)

    def encode(self, values: pl.Series) -> Ints:
        """The levels of values that `decode` gave."""
        codes = values.cast(pl.String).cast(pl.Enum(self.labels), strict=False).to_physical()
        return codes.cast(pl.Int64).fill_null(self.size - 1).to_numpy()


@dataclass(frozen=True)
class Bins:
    """A histogram of slices, grouped into levels; a last level is missing if `has_missing`.

    Slice i holds the whole numbers of steps from lows[i] to highs[i]. Slices ascend, and a
    value between two of them, or beyond them all, counts for the nearest. A slice of one value may
    lie between two steps.
    """

    name: str
    column_format: ColumnFormat
    lows: tuple[float, ...]
    highs: tuple[float, ...]
    shares: tuple[float, ...]  # of the rows that have a value
    levels: tuple[int, ...]  # of each slice
    has_missing: bool
    pattern: Pattern | None = None  # the weights within a slice; uniform by default

    @property
    def ordered_size(self) -> int:
        return self.levels[-1] + 1 if self.levels else 0

    @property
    def size(self) -> int:
        return self.ordered_size + self.has_missing

    @property
    def is_constant(self) -> bool:
        return self.size == 1 and self.lows[:1] == self.highs[-1:]

    @property
    def edges(self) -> Floats:
        """The values at which one level ends and the next begins."""
        between = (np.array(self.highs[:-1]) + np.array(self.lows[1:])) / 2
        return between[np.diff(self.levels) > 0] * self.column_format.step

    @property
    def value(self) -> Expr:
        return number(self.name, self.column_format)

    @property
    def axis(self) -> Axis:
        return self.axis_of(self.value)

    def axis_of(self, value: Expr) -> Axis:
        return Axis(cut(value, self.edges).fill(self.ordered_size), self.size)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.lows[0] * self.column_format.step, self.highs[-1] * self.column_format.step

    @property
    def means(self) -> Floats:
        """The mean value in each level but the missing one."""
        midpoints = (np.array(self.lows) + np.array(self.highs)) / 2 * self.column_format.step
        shares = np.array(self.shares)
        return np.bincount(self.levels, shares * midpoints) / np.bincount(self.levels, shares)

    def decode(self, codes: Ints, rng: np.random.Generator) -> pl.Series:
        is_small = len(codes) <= _MAX_STRATIFIED_ROWS or not self.levels
        if is_small or self.highs[-1] - self.lows[0] > _POOL_SIZE**2:
            quantiles = _stratify_quantiles(codes, rng) if is_small else rng.random(len(codes))
            return to_typed_series(self.name, self.at(codes, quantiles), self.column_format)
        # Where values repeat anyway, it is quicker to sample from a stratified pool for each level.
        levels, strata = np.divmod(np.arange(self.size * _POOL_SIZE), _POOL_SIZE)
        pool = self.at(levels, (strata + rng.random(len(levels))) / _POOL_SIZE)
        offsets = rng.integers(_POOL_SIZE, size=len(codes), dtype=np.int32)
        values = to_typed_series(self.name, pool, self.column_format)
        return values.gather(codes * np.int32(_POOL_SIZE) + offsets)

    def encode(self, values: pl.Series) -> Ints:
        """The levels of values that `decode` gave."""
        numbers = to_floats(values)
        return np.where(
            np.isnan(numbers), self.size - 1, np.searchsorted(self.edges, numbers, "right")
        )

    def at(self, codes: Ints, quantiles: Floats) -> Floats:
        """The value at each quantile of its level; NaN in the missing level."""
        if not self.levels:
            return np.full(len(codes), np.nan)
        lows, highs, cdf = np.array(self.lows), np.array(self.highs), np.cumsum([0, *self.shares])
        firsts = np.searchsorted(self.levels, np.arange(self.ordered_size + 1))
        known = np.minimum(codes, self.ordered_size - 1)
        share = cdf[firsts][known] + quantiles * np.diff(cdf[firsts])[known]
        position = np.interp(share, cdf, np.arange(len(cdf)))
        part = position.astype(int).clip(firsts[known], firsts[known + 1] - 1)
        fractions = (position - part).clip(0, 1 - 1e-12)
        if self.pattern:
            steps = self.pattern.locate(np.floor(lows), np.floor(highs), part, fractions)
            steps = np.where((lows == highs)[part], lows[part], steps)
        else:
            steps = lows[part] + np.floor(fractions * (highs - lows + 1)[part])
        return np.where(codes == known, steps * self.column_format.step, np.nan)


def _stratify_quantiles(codes: Ints, rng: np.random.Generator) -> Floats:
    """Stratified within each level, as independent draws would add sampling error."""
    quantiles = rng.random(len(codes))
    order, sizes = np.lexsort((quantiles, codes)), np.bincount(codes)
    ranks = np.arange(len(codes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    quantiles[order] = (ranks + rng.random(len(codes))) / np.repeat(sizes, sizes)
    return quantiles


Encoding = Categories | Bins
