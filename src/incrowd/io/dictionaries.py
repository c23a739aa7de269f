"""Lossless dictionary encoding: a column's distinct values, and each cell's index among them."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from incrowd.arrays import Ints

_SAMPLE_SIZE = 1024
_MAX_CATEGORIES = 2**16  # a column with more stays text from then on, so memory is bounded
_MAX_SLOTS_PER_CELL = 32  # beyond it, sorting is quicker than a table of the whole range
_MAX_SCALED = 2**52
_DECIMAL_SCALES = (1, 10, 100, 1000, 10_000)


def categorize_texts(batches: Iterable[pl.DataFrame], key: str | None) -> Iterator[pl.DataFrame]:
    """The same rows with codes for repeated texts, which are far cheaper to group and to move.

    The column `key` stays text. Batches may differ in their types, so concatenate them relaxed.
    """
    dtypes: dict[str, pl.DataType] | None = None
    for batch in batches:
        if dtypes is None:
            names = (name for name, dtype in batch.schema.items() if dtype == pl.String)
            dtypes = {n: _make_categorical() for n in names if n != key}
        yield (batch := batch.cast(dtypes))  # type: ignore[arg-type]
        maxima = batch.select(pl.col(name).to_physical().max().fill_null(0) for name in dtypes)
        dtypes = {c.name: dtypes[c.name] for c in maxima if c.item() < _MAX_CATEGORIES}


def factorize(cells: pl.Series) -> tuple[pl.Series, Ints]:
    """A column's values, once each, and each cell's index among them. Categories become text.

    Numbers come out in order, which makes binning them several times faster. So do
    a few texts, which then look alike in every partition.
    """
    is_text = isinstance(cells.dtype, pl.String | pl.Categorical)
    keys = cells.cast(_make_categorical()) if cells.dtype == pl.String else cells
    if (offsets := _compute_offsets(keys.to_physical())) is None:
        offsets = keys.to_physical().rank("dense").fill_null(0).to_numpy()
    is_present = np.zeros(int(offsets.max(initial=0)) + 1, bool)
    is_present[offsets] = True
    slots, rows = np.flatnonzero(is_present), np.empty(len(is_present), np.uint32)
    rows[offsets] = np.arange(len(offsets), dtype=np.uint32)
    values = keys.gather(rows[slots])
    if is_text and are_few_texts(values := values.cast(pl.String)):
        order = values.arg_sort().to_numpy()
        values, slots = values.gather(order), slots[order]
    codes = np.empty(len(is_present), np.min_scalar_type(max(len(values) - 1, 0)))
    codes[slots] = np.arange(len(values))
    return values, codes.take(offsets)


def to_sort_keys(cells: pl.Series) -> pl.Series:
    """Numbers that are equal where the cells are, and sort sooner than texts, in another order."""
    return (cells.cast(_make_categorical()) if cells.dtype == pl.String else cells).to_physical()


def is_high_cardinality(cells: pl.Series) -> bool:
    """Whether these look like measurements, with too many digits for two to be equal."""
    return cells.dtype == pl.Float64 and cells.head(_SAMPLE_SIZE).n_unique() == _SAMPLE_SIZE


def are_few_texts(values: pl.Series) -> bool:
    return values.dtype == pl.String and len(values) <= 256 and values.estimated_size() < 2**14


def _make_categorical() -> pl.Categorical:
    """With a dictionary of its own, which is freed with the last column that uses it."""
    return pl.Categorical(pl.Categories.random())


def _compute_offsets(cells: pl.Series) -> Ints | None:
    """Small integers that are equal and ordered as the cells are, with 0 for null, if any exist."""
    dtype, null_count = cells.dtype, cells.null_count()
    is_exact = dtype.is_integer() or dtype in (pl.Boolean, pl.Float64)
    if not is_exact or dtype in (pl.Int128, pl.UInt128) or null_count == len(cells):
        return None
    numbers = (cells.drop_nulls() if null_count else cells).to_numpy()
    if dtype == pl.Float64:
        if not np.abs(numbers).max() < _MAX_SCALED:  # also where one is NaN
            return None
        sample = numbers[:_SAMPLE_SIZE]
        scale = next((s for s in _DECIMAL_SCALES if (np.rint(sample * s) / s == sample).all()), 0)
        if not scale or ((scaled := np.rint(numbers * scale)) / scale != numbers).any():
            return None
        numbers = scaled
    low, high = int(numbers.min()), int(numbers.max())
    if high - low > _MAX_SLOTS_PER_CELL * len(cells) or max(-low, high) > _MAX_SCALED:
        return None
    shifted = np.subtract(numbers, low - 1, dtype=np.intp, casting="unsafe")
    if not null_count:
        return shifted
    offsets = np.zeros(len(cells), np.intp)
    offsets[cells.is_not_null().to_numpy()] = shifted
    return offsets
