"""Sources that are slow or impossible to read twice, kept in a temporary file by the first read."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import IO, Any
from weakref import finalize

import polars as pl

from incrowd.errors import UserError
from incrowd.io.frames import flatten_schema, mark_struct_fields, validate_names
from incrowd.io.header import SAMPLE_ROWS
from incrowd.io.table import Projection, Table, get_partition_size, rebatch

# Batches of the columns at some indices, in that order, with at most a number of rows if given.
type Fetch = Callable[[Sequence[int], int | None], Iterable[pl.DataFrame]]

_MAX_MEMORY_BYTES = 2**24  # a smaller spool never reaches the disk
_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


class Spool:
    """Batches in a file with no name: no other user can open it, and it ends with the process."""

    def __init__(self, batches: Iterable[pl.DataFrame]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        finalize(self, self._file.close)
        self._lock, self._extents = Lock(), list[tuple[int, int]]()
        for batch in batches:
            content, start = batch.write_ipc(None, compression="lz4").getbuffer(), self._file.tell()
            with _translate_disk_errors():
                self._extents.append((start, self._file.write(content)))
                self._file.flush()

    def read_columns(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for start, size in self._extents:
            with self._lock:
                self._file.seek(start)
                content = self._file.read(size)
            yield pl.read_ipc(content, columns=list(names)).select(names)


def make_spooled_table(names: Sequence[str], dtypes: Sequence[pl.DataType], fetch: Fetch) -> Table:
    """A table that fetches only the columns that are read, and each selection of them once."""
    leaves = flatten_schema(zip(names, dtypes, strict=True), lambda index: pl.col(str(index)))
    spools: dict[frozenset[str], Spool] = {}

    def fetch_raw(indices: Sequence[int], limit: int | None = None) -> Iterator[pl.DataFrame]:
        schema = pl.Schema({str(index): dtypes[index] for index in indices})
        yield schema.to_frame()
        for batch in fetch(indices, limit):
            batch.columns = schema.names()
            yield batch.cast(schema, strict=False)

    def read_columns(columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        key = next((key for key in spools if key.issuperset(columns)), frozenset(columns))
        if key not in spools:
            indices = sorted({leaves[name].source_index for name in columns})
            expressions = [leaves[name].expression.alias(name) for name in columns]
            batches = rebatch(fetch_raw(indices), get_partition_size(len(columns)))
            spools[key] = Spool(batch.select(expressions) for batch in batches)
        yield from spools[key].read_columns(columns)

    validate_names(names, lambda: pl.concat(fetch_raw(range(len(names)), SAMPLE_ROWS)).lazy())

    def has_rows() -> bool:
        return any(batch.height for batch in fetch([0], 1))

    columns = tuple(leaves)
    table = Table(Projection(read_columns, columns), columns, is_portable=False, has_rows=has_rows)
    return mark_struct_fields(table, zip(names, dtypes, strict=True))


def copy_to_temporary_file(stream: IO[bytes]) -> tuple[Path, IO[bytes]]:
    """The path of a copy, and the open file that keeps it. On Linux the file has no name."""
    is_unnamed = _DESCRIPTOR_DIRECTORY.is_dir()
    with _translate_disk_errors():
        create = partial(tempfile.NamedTemporaryFile, "w+b", delete_on_close=os.name != "nt")
        file: IO[Any] = tempfile.TemporaryFile() if is_unnamed else create()  # noqa: SIM115
        shutil.copyfileobj(stream, file)
        file.flush()
    return _DESCRIPTOR_DIRECTORY / str(file.fileno()) if is_unnamed else Path(file.name), file


@contextmanager
def _translate_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The rows could not be copied to the temporary directory: {error.strerror}. "
            "Set TMPDIR to one with free space."
        ) from None
