"""Disk space for rows that do not fit in memory, and an external hash grouping that uses it."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from threading import Lock
from typing import IO

import numpy as np
import polars as pl

from incrowd.core.kernels.cache import estimate_size
from incrowd.core.kernels.partition import serialize_frame
from incrowd.errors import UserError
from incrowd.io.person import normalize_person_keys
from incrowd.io.table import concatenate, rebatch

type Loader[T] = Callable[[], T]

_BUCKET_COUNT = 32
_SPLIT_ROWS = 2**16  # few enough for a column to stay in the processor's cache
_MAX_DEPTH = 3  # only one huge group is still too large by then, and no split would help


class Spill:
    """A file with no name: no other user can open it, and it goes however the process ends."""

    def __init__(self, memory_limit: float = 0) -> None:
        self._file: IO[bytes] | None = None
        self._lock, self._free_bytes = Lock(), memory_limit

    def keep[T](
        self, value: T, dump: Callable[[T], bytes], load: Callable[[bytes], T]
    ) -> Loader[T]:
        """Hold `value` in memory up to `memory_limit`, and else in the file."""
        if (size := estimate_size(value)) <= self._free_bytes:
            self._free_bytes -= size
            return lambda: value
        read = self.put(dump(value))
        return lambda: load(read())

    def put(self, data: bytes) -> Loader[bytes]:
        """Store `data`, and return a function that reads it back."""
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(prefix="incrowd-")  # noqa: SIM115
                    weakref.finalize(self, _close_file, self._file)
                start = self._file.seek(0, os.SEEK_END)
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            raise UserError(
                f"The table does not fit in memory, and the temporary directory failed: "
                f"{error.strerror}. Set TMPDIR to one with free space, or raise INCROWD_MEMORY."
            ) from None
        return partial(self._read_bytes, self._file, start, len(data))

    def close(self) -> None:
        if self._file:
            _close_file(self._file)

    def _read_bytes(self, file: IO[bytes], start: int, size: int) -> bytes:
        with self._lock:
            file.seek(start)
            return file.read(size)


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # a full disk fails again on the buffer that closing flushes
        file.close()


def normalize_batches(
    batches: Iterable[pl.DataFrame], person: str | None
) -> Iterator[pl.DataFrame]:
    """The same rows, with one key for each person. Grouping by person must come after this."""
    for batch in batches:
        yield batch.with_columns(normalize_person_keys(batch[person])) if person else batch


def split_by_hash(
    frame: pl.DataFrame, key: str, bucket_count: int, seed: int
) -> dict[int, pl.DataFrame]:
    """Assign rows to buckets by a hash of the column `key`. Rows keep their order."""
    if bucket_count <= 1:
        return {0: frame}
    pieces: dict[int, list[pl.DataFrame]] = defaultdict(list)
    for rows in frame.iter_slices(_SPLIT_ROWS):
        buckets = rows[key].hash(seed).to_numpy() % np.uint64(bucket_count)
        buckets = buckets.astype(np.min_scalar_type(bucket_count))  # narrow keys sort by radix
        ordered, sizes = rows.rechunk()[buckets.argsort(kind="stable")], np.bincount(buckets)
        starts = sizes.cumsum() - sizes
        for index in np.flatnonzero(sizes).tolist():
            pieces[index].append(ordered.slice(starts[index], sizes[index]))
    return {index: pl.concat(pieces.pop(index), rechunk=True) for index in sorted(pieces)}


def group_by_key(
    batches: Iterable[pl.DataFrame], key: str | None, size: int, memory_limit: int, depth: int = 0
) -> Iterator[pl.DataFrame]:
    """Frames of about `size` rows, each with all the rows of its values of the column `key`."""
    if not key:
        yield from rebatch(batches, size)
        return
    buffer: list[pl.DataFrame] = []
    buffered_bytes, buckets = 0, defaultdict(list)

    def flush_buffer() -> None:
        for index, rows in split_by_hash(concatenate(buffer), key, _BUCKET_COUNT, depth).items():
            buckets[index].append(spill.put(serialize_frame(rows)))
        buffer.clear()

    with closing(Spill()) as spill:
        for batch in batches:
            if buffered_bytes > memory_limit and depth < _MAX_DEPTH:
                flush_buffer()
                buffered_bytes = 0
            buffer.append(batch)
            buffered_bytes += estimate_size(batch)
        if buckets:
            flush_buffer()
        elif buffer:
            frame = concatenate(buffer)
            yield from split_by_hash(frame, key, round(frame.height / size), depth).values()
        for _, loaders in sorted(buckets.items()):
            frames = (pl.read_ipc_stream(load()) for load in loaders)
            yield from group_by_key(frames, key, size, memory_limit, depth + 1)
