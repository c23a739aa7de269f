"""A table kept by column, for work that needs every row but only a few columns at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from incrowd.core.backends.spill import Loader, Spill
from incrowd.core.kernels.partition import serialize_frame
from incrowd.io.memory import get_memory_limit
from incrowd.io.table import Table, get_partition_size, rebatch

_ROOM_SHARE = 0.125


class ColumnStore:
    """A file's columns wait on disk once they outgrow their room. A frame is in memory already."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self._spill = Spill(get_memory_limit(_ROOM_SHARE) if table.name else math.inf)
        self._size, self.height = get_partition_size(len(names)), 0
        self._pieces: dict[str, list[Loader[pl.DataFrame]]] = {name: [] for name in names}
        for batch in rebatch(table.select(names).batches(), self._size):
            self.height += batch.height
            for name, pieces in self._pieces.items():
                pieces.append(self._kept(batch[name].to_frame()))

    def __getitem__(self, name: str) -> pl.Series:
        return pl.concat((piece() for piece in self._pieces[name]), rechunk=True).to_series()

    def type_of(self, name: str) -> pl.DataType:
        return self._pieces[name][0]().dtypes[0]

    def frame(self, names: Iterable[str]) -> pl.DataFrame:
        return pl.DataFrame([self[name] for name in names])

    def put(self, column: pl.Series) -> None:
        """Replace the column of the same name."""
        parts = rebatch([column.to_frame()], self._size)
        self._pieces[column.name] = [self._kept(part) for part in parts]

    def table(self, names: Sequence[str]) -> Table:
        def batches() -> Iterator[pl.DataFrame]:
            for pieces in zip(*(self._pieces[name] for name in names), strict=True):
                yield pl.DataFrame([piece().to_series() for piece in pieces])

        return Table(batches, tuple(names))

    def _kept(self, part: pl.DataFrame) -> Loader[pl.DataFrame]:
        return self._spill.keep(part, serialize_frame, pl.read_ipc_stream)
