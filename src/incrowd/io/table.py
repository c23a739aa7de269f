"""A table whose layout is known and whose rows have not been read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

import polars as pl

from incrowd.spec.column_formats import StorageType

FrameKind = Literal["polars", "pandas", "arrow"]
PARTITION_ROWS, PARTITION_CELLS = 2**16, 2**22


@dataclass(frozen=True)
class Projection:
    """The `batches` of a source that can leave columns unread."""

    read_columns: Callable[[Sequence[str]], Iterator[pl.DataFrame]]
    names: Sequence[str]

    def __call__(self) -> Iterator[pl.DataFrame]:
        return self.read_columns(self.names)


@dataclass(frozen=True)
class Table:
    """Columns are text, numbers, booleans, dates or datetimes; `cells.py` says what they mean."""

    batches: Callable[[], Iterator[pl.DataFrame]]  # each call reads anew, and yields at least one
    columns: tuple[str, ...]
    frame_kind: FrameKind = "polars"  # what the caller gets back
    path: Path | None = None
    files: tuple[Path, ...] = ()  # those that hold its rows; `path` may be a directory or a glob
    scan: pl.LazyFrame | None = None  # the same rows, where any slice of them can be read alone
    is_local: bool = True  # False where the rows must stay on a cluster
    separator: str | None = None  # of a delimited text file; " " stands for runs of spaces
    optional: OptionalColumns | None = None  # set where `columns` depends on the rows
    name: str | None = None  # of its file or its table in a database; None for a frame
    is_portable: bool = True  # False where only this process can read the rows
    has_rows: Callable[[], bool] | None = None  # set where the first batch costs a whole read
    # The source's declared types, of which a category list is private; and pandas' or Arrow's own.
    dtypes: Mapping[str, StorageType] = field(default_factory=dict, repr=False)
    native_dtypes: Mapping[str, object] = field(default_factory=dict, repr=False)
    close: Callable[[], object] = lambda: None  # ends a database's snapshot

    @classmethod
    def of(cls, frame: pl.DataFrame, frame_kind: FrameKind = "polars") -> Table:
        size = get_partition_size(frame.width)
        return cls(lambda: rebatch([frame], size), tuple(frame.columns), frame_kind)

    def select(self, names: Sequence[str]) -> Table:
        """The same rows with fewer columns. A typed source's others are then never read."""
        scan = None if self.scan is None else self.scan.select(names)
        batches: Callable[[], Iterator[pl.DataFrame]]
        if isinstance(self.batches, Projection):
            batches = replace(self.batches, names=names)
        else:
            batches = lambda: (batch.select(names) for batch in self.batches())  # noqa: E731
        return replace(self, batches=batches, columns=tuple(names), scan=scan)

    def collect(self) -> pl.DataFrame:
        """Every row, in memory."""
        return pl.concat(self.batches(), rechunk=True)


class OptionalColumns(Protocol):
    """Reads a source with any choice of the columns that only its rows define."""

    @property
    def fixed(self) -> tuple[str, ...]:
        """The columns that are part of the layout."""

    @property
    def has_record_order(self) -> bool:
        """Whether each record lists its keys in an order of its own."""

    def is_candidate(self, name: str) -> bool:
        """Whether some row could have this column. The answer depends on no row."""

    def read_keys(self, person: str | None) -> Iterator[pl.DataFrame]:
        """For each row, the list of its optional `keys`, and its `person`."""

    def select(self, names: Sequence[str]) -> Table:
        """The table with these columns. One that no row has is all missing."""


type Derivation = Callable[[OptionalColumns], Table]


def get_partition_size(width: int) -> int:
    return min(PARTITION_ROWS, PARTITION_CELLS // max(width, 1))


def concatenate[F: (pl.DataFrame, pl.LazyFrame)](batches: Iterable[F]) -> F:
    """A column may be categories in some batches and text in others."""
    return pl.concat(batches, how="vertical_relaxed")


def rebatch(batches: Iterable[pl.DataFrame], rows: int) -> Iterator[pl.DataFrame]:
    """The same rows in batches of `rows`, but for the last. No rows make one empty batch."""
    buffer = None
    for batch in batches:
        buffer = batch if buffer is None else concatenate([buffer, batch])
        while buffer.height > rows:
            yield buffer.head(rows)
            buffer = buffer.slice(rows)
    if buffer is not None:
        yield buffer
