"""Identical rows, kept once with a multiplicity, in a table where each row is a person.

A person's integer contribution depends on their own rows alone, so m identical people add exactly
m times one's. A row that occurs m times goes into one frame for each binary digit of m, and so a
frame has a single multiplicity, by which the backend multiplies its totals.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import polars as pl

from incrowd.core.kernels.cache import estimate_size
from incrowd.io.table import concatenate, rebatch

COUNT = "\0count"
_MIN_FRAMES = 4  # a smaller table would be split into more frames than it had
_MAX_FIRST_DISTINCT = 0.85  # the fraction of distinct rows in the first frame
_MAX_DISTINCT = 0.25  # the fraction of distinct rows in a chunk, above which grouping stops
_CHUNK_FRAMES = 16


def collapse_duplicates(
    batches: Iterable[pl.DataFrame], size: int, memory_limit: int
) -> Iterator[tuple[pl.DataFrame, int]]:
    """Frames of at most `size` rows, each with the number of times that its rows occur."""
    frames = rebatch(batches, size)
    head = list(islice(frames, _MIN_FRAMES))
    frames = chain(head, frames)
    if len(head) == _MIN_FRAMES and head[0].hash_rows().n_unique() < _MAX_FIRST_DISTINCT * size:
        chunk_frames = min(max(memory_limit // max(estimate_size(head[0]), 1), 1), _CHUNK_FRAMES)
        del head
        counts = _count_rows(frames, chunk_frames, _MAX_DISTINCT * chunk_frames * size)
        yield from split_counts(counts, size)
    yield from ((frame, 1) for frame in frames)


def split_counts(counts: pl.DataFrame, size: int) -> Iterator[tuple[pl.DataFrame, int]]:
    """As `collapse_duplicates`, for distinct rows with their COUNT."""
    for bit in range(counts[COUNT].to_numpy().max().item().bit_length()):
        rows = counts.filter(pl.col(COUNT) & 2**bit > 0).drop(COUNT)
        yield from ((frame, 2**bit) for frame in rows.iter_slices(size))


def _count_rows(frames: Iterator[pl.DataFrame], chunk_frames: int, max_rows: float) -> pl.DataFrame:
    """The distinct rows with their counts. Stops reading `frames` once they exceed `max_rows`."""
    counts = pl.DataFrame()
    while counts.height <= max_rows and (chunk := list(islice(frames, chunk_frames))):
        rows = concatenate(chunk).lazy().with_columns(pl.lit(1, pl.Int64).alias(COUNT))
        rows = concatenate([counts.lazy(), rows]) if counts.height else rows
        keys = pl.selectors.by_index(range(chunk[0].width))
        counts = rows.group_by(keys).agg(pl.col(COUNT).sum()).collect(engine="streaming")
    return counts
