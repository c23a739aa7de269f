"""Rows as points that an attacker can compare, by an embedding fitted to the real population."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.backends.local import map_in_order
from incrowd.errors import UserError
from incrowd.evaluation.attacks.search import Neighbours, PointBlocks, find_neighbours
from incrowd.evaluation.features import drop_nans, encode_levels, to_numbers
from incrowd.io.cells import count_decimals
from incrowd.io.table import Table
from incrowd.spec.column_formats import MAX_DECIMALS
from incrowd.spec.values import find_most_common, is_ordered

# The most that one column adds to a squared distance. Two one-hot rows are 2 apart; a number
# counts up to three standard deviations, so that one swapped cell cannot hide a row.
_CATEGORY_CAP, _NUMBER_CAP = 2.0, 9.0
_MAX_COORDINATE, _MISSING = 1e15, 1e16
_FLIP_PROBE_COUNT, _FLIP_Z_THRESHOLD, _FLIP_FRACTION_MARGIN = 300, 3.0, 0.2


class MetricSpace:
    """Fit it to members and non-members together, so that it favours neither."""

    def __init__(self, population: pl.DataFrame) -> None:
        self.columns = population.columns
        self._axes = {column.name: _fit_axis(column) for column in population}
        self._caps = [_NUMBER_CAP if is_ordered(column) else _CATEGORY_CAP for column in population]
        self.population = self.embed(population)

    def embed(self, frame: pl.DataFrame) -> Floats:
        """Points of shape (columns, rows). A column that `frame` lacks is missing in every row."""
        nulls = pl.repeat(None, frame.height, dtype=pl.Float64, eager=True)
        coordinates = [axis(frame.get_column(n, default=nulls)) for n, axis in self._axes.items()]
        return np.array(coordinates, np.float32)

    def invert_masks(self, protected: pl.DataFrame | Table) -> PointBlocks:
        """Points after the obvious inversions: rounding, and flipping binary columns back."""
        table = protected if isinstance(protected, Table) else Table.of(protected)
        # Shuffled, or a tie would go to the row that a mask left at its person's index.
        batches = (b.sample(fraction=1, shuffle=True, seed=0) for b in table.batches() if b.height)
        points = PointBlocks(map_in_order(self.embed, batches))
        if not points.row_count:
            raise UserError("The protected table has no rows to attack.")
        binary = {
            i: v[:2] for i, (v, _) in enumerate(self._value_counts) if np.sum(v < _MISSING) == 2
        }
        if not binary:
            return points
        order = np.random.default_rng(0).permutation(self.population.shape[1])
        probes = self.population[:, order[:_FLIP_PROBE_COUNT]]
        others = [i for i in range(points.column_count) if i not in binary]
        nearest = self.search(probes, points, others).nearest
        first_values = np.array([[first] for first, _ in binary.values()])
        counts = np.sum([(block[[*binary]] == first_values).sum(1) for block in points], 0)
        flipped = {
            i: pair
            for (i, pair), count in zip(binary.items(), counts, strict=True)
            if _is_flipped(probes[i] == pair[0], nearest[i] == pair[0], count / points.row_count)
        }
        return PointBlocks(_swap_values(block, flipped) for block in points) if flipped else points

    def search(
        self,
        targets: Floats,
        rows: PointBlocks,
        columns: Sequence[int] | None = None,
        owners: tuple[Ints, Ints] | None = None,
        bandwidth: float = 1.0,
    ) -> Neighbours:
        """Compare on `columns`, by default all. A target skips the rows of the same owner."""
        columns = list(range(len(self.columns)) if columns is None else columns)
        rarity = np.empty((len(columns), targets.shape[1]), np.float32)
        for position, index in enumerate(columns):
            values, counts = self._value_counts[index]
            rarity[position] = np.log(counts.sum() / counts[values.searchsorted(targets[index])])
        caps = np.array(self._caps, np.float32)[columns]
        return find_neighbours(targets[columns], rarity, caps, rows, columns, bandwidth, owners)

    def get_indices(self, names: Sequence[str]) -> list[int]:
        return [self.columns.index(name) for name in names]

    @cached_property
    def _value_counts(self) -> list[tuple[Floats, Ints]]:
        return [np.unique(column, return_counts=True) for column in self.population]


def _fit_axis(real: pl.Series) -> Callable[[pl.Series], Floats]:
    """A category's code, or a number in standard deviations, rounded and clamped as `real` is."""
    if not is_ordered(real):
        levels = find_most_common(real, len(real))
        return lambda column: 2.0 * encode_levels(column, levels)
    observed = drop_nans(to_numbers(real))
    observed = observed if len(observed) else np.zeros(1)
    low, *trim, median, high = np.quantile(observed, [0, 0.001, 0.999, 0.5, 1], method="nearest")
    scale = observed.clip(*trim).std() or observed.std() or 1.0
    decimals = int(count_decimals(np.unique(observed)).max())

    def standardize(column: pl.Series) -> Floats:
        numbers = to_numbers(column).clip(low, high)
        numbers = numbers.round(decimals) if decimals < MAX_DECIMALS else numbers
        scaled = ((numbers - median) / scale).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        return np.nan_to_num(scaled, nan=_MISSING) + 0.0  # the sum turns -0 into 0

    return standardize


def _swap_values(block: Floats, pairs: Mapping[int, Floats]) -> Floats:
    for i, (first, second) in pairs.items():
        block[i] = np.select([block[i] == first, block[i] == second], [second, first], block[i])
    return block


def _is_flipped(real: Bools, nearest: Bools, fraction: float) -> bool:
    """Whether rows that are alike elsewhere disagree here, or else the fraction is mirrored."""
    if real.std() and nearest.std():
        z_score = np.corrcoef(real, nearest)[0, 1] * np.sqrt(len(real))
        if abs(z_score) > _FLIP_Z_THRESHOLD:
            return bool(z_score < 0)
    mirrored_error = abs(1 - fraction - real.mean())
    return bool(abs(fraction - real.mean()) > mirrored_error + _FLIP_FRACTION_MARGIN)
