"""A distribution over coded rows: each column in turn, given the columns before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats, Ints, Merge
from incrowd.errors import UserError
from incrowd.synthesis.marginal.sampling import MIN_LOGIT, sample_levels

Codes = dict[str, Ints]

_MAX_BALANCED_ROWS = 150_000  # beyond this, sampling error is too small to be worth the time
_MAX_BALANCED_COLUMNS = 24


@dataclass(frozen=True, eq=False)
class Factor:
    """Log weights of a column's levels, for each cell of its parents' (merged) levels."""

    parents: tuple[str, ...]
    merges: tuple[Merge, ...]
    table: Floats

    def cells(self, codes: Mapping[str, Ints], rows: int) -> Ints:
        if self.merges == (None,):
            return codes[self.parents[0]]
        dtype = np.int16 if self.table.size < 2**15 else np.int32
        cell: Ints = np.zeros(rows, dtype)
        for parent, merge, size in zip(self.parents, self.merges, self.table.shape, strict=False):
            cell *= size
            groups = codes[parent] if merge is None else np.array(merge, dtype).take(codes[parent])
            np.add(cell, groups, out=cell, casting="unsafe")
        return cell


@dataclass(frozen=True, eq=False)
class LinearTerm:
    """Log weights of low rank: the sum of the parents' scores, times the levels' `loadings`."""

    parents: tuple[str, ...]
    scores: tuple[Floats, ...]  # each parent's levels by features
    loadings: Floats  # levels by features

    def sum_scores(self, codes: Mapping[str, Ints], rows: int) -> Floats:
        """Rows by features."""
        total = np.zeros((rows, self.loadings.shape[1]), np.float32)
        for parent, scores in zip(self.parents, self.scores, strict=True):
            total += scores.astype(np.float32).take(codes[parent], axis=0)
        return total


@dataclass(frozen=True, eq=False)
class ConditionalDistribution:
    """A column whose logits are the sum of its factors and its linear term."""

    column: str
    factors: tuple[Factor, ...]
    linear: LinearTerm | None = None

    @property
    def size(self) -> int:
        return self.factors[0].table.shape[-1]

    def draw(self, codes: Codes, rows: int, rng: np.random.Generator) -> Ints:
        """Levels for `rows` rows, balanced against the columns that they already have."""
        cells = [factor.cells(codes, rows) for factor in self.factors]
        sizes = [factor.table.size // self.size for factor in self.factors]
        if 0 < rows <= _MAX_BALANCED_ROWS:
            parents = {factor.parents[0] for factor in self.factors if factor.merges == (None,)}
            others = [codes[name] for name in codes if name not in parents][-_MAX_BALANCED_COLUMNS:]
            cells, sizes = cells + others, sizes + [int(other.max()) + 1 for other in others]
        return self._sample(codes, cells, sizes, rng.random(rows), rows <= _MAX_BALANCED_ROWS)

    def at(self, codes: Codes, quantiles: Floats) -> tuple[Ints, Floats]:
        """The level at each row's conditional quantile, and its quantile within that level."""
        cells = [factor.cells(codes, len(quantiles)) for factor in self.factors]
        sizes = [factor.table.size // self.size for factor in self.factors]
        within = quantiles.clip(1e-6, 1 - 1e-6)
        return self._sample(codes, cells, sizes, within, False), within.clip(0, 1)

    def compute_probabilities(self, codes: Codes, rows: int) -> Floats:
        """Rows by levels."""
        logits = np.zeros((self.size, rows), np.float32)
        for factor in self.factors:
            table = factor.table.reshape(-1, self.size).T.astype(np.float32)
            logits += table.take(factor.cells(codes, rows), 1) if factor.parents else table
        if linear := self.linear:
            logits += np.dot(linear.loadings.astype(np.float32), linear.sum_scores(codes, rows).T)
        weights = np.exp(np.maximum(logits - logits.max(0), MIN_LOGIT))
        return np.ascontiguousarray((weights / weights.sum(0)).T, float)

    def _sample(
        self, codes: Codes, cells: list[Ints], sizes: list[int], quantiles: Floats, balance: bool
    ) -> Ints:
        """`cells` begins with those of the factors, whose tables are stacked as the rows of one."""
        rows = len(quantiles)
        tables = [factor.table.reshape(-1, self.size) for factor in self.factors]
        linear = self.linear or LinearTerm((), (), np.zeros((self.size, 0)))
        loadings = linear.loadings.astype(np.float32).reshape(self.size, linear.loadings.shape[1])
        stacked = np.empty((len(cells), rows), np.uint16 if sum(sizes) < 2**16 else np.uint32)
        for out, cell, size, stop in zip(stacked, cells, sizes, np.cumsum(sizes), strict=True):
            # The kernels check no index, and a generator may come from an untrusted file.
            if not 0 < self.size < 2**15 or (rows and not 0 <= cell.min() <= cell.max() < size):
                raise UserError("The generator is damaged. Get a fresh copy of it.")
            out[:] = cell
            out += int(stop - size)
        scores, logits = linear.sum_scores(codes, rows), np.vstack(tables)
        deficits = np.zeros((sum(sizes), self.size), np.float32) if balance else None
        return sample_levels(logits, stacked, len(tables), scores, loadings, deficits, quantiles)


def sample_codes(
    links: Sequence[ConditionalDistribution], rows: int, rng: np.random.Generator
) -> Codes:
    codes: Codes = {}
    for link in links:
        codes[link.column] = link.draw(codes, rows, rng)
    return codes
