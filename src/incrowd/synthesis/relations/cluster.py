"""Two numbers that lie in tight clusters, modelled as one position on a Z-order curve."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.values import to_floats, to_typed_series
from incrowd.synthesis.context import RelationSummary

BITS = 16  # of each coordinate; a position interleaves them


@dataclass(frozen=True)
class ClusterRelation:
    """The base generator draws the position under the first column's name."""

    columns: tuple[str, str]
    column_formats: tuple[ColumnFormat, ColumnFormat]
    bounds: tuple[tuple[float, float], tuple[float, float]]
    limits: tuple[tuple[float, float], tuple[float, float]]  # within `bounds`, for the values

    @property
    def inputs(self) -> tuple[str, ...]:
        return ()

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.columns

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        positions = to_floats(frame[self.columns[0]])
        for axis, cells in enumerate(split_positions(np.nan_to_num(positions))):
            (low, high), column_format = self.bounds[axis], self.column_formats[axis]
            values = low + (cells + rng.random(len(cells))) * (high - low) / 2**BITS + positions * 0
            values = np.round(values.clip(*self.limits[axis]) / column_format.step)
            name = self.columns[axis]
            frame = frame.with_columns(
                to_typed_series(name, values * column_format.step, column_format)
            )
        return frame, np.zeros(frame.height, bool)

    def summarize(self) -> RelationSummary:
        text = "{!r} and {!r} lie in clusters".format(*self.columns)
        return RelationSummary("clusters", self.columns, text)


def spread_bits(cells: Ints) -> Ints:
    """Each bit at twice its index."""
    return np.sum([(cells >> bit & 1) << 2 * bit for bit in range(BITS)], 0)


def split_positions(positions: Floats) -> Ints:
    """The two coordinates of each position: its even bits, and its odd bits."""
    integers = positions.astype(np.int64) >> np.arange(2)[:, None]
    return sum(((integers >> 2 * bit & 1) << bit for bit in range(BITS)), np.zeros_like(integers))
