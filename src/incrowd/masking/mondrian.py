"""Mondrian k-anonymity: every row shares its masked values with at least k − 1 others."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.errors import UserError
from incrowd.masking.values import cast_like, compute_codes, compute_ranks, infer_step
from incrowd.spec.values import is_ordered, to_floats

MAX_COLUMNS = 100
_MISSING = -1.0  # a whole range below the minimum, so a class that has both loses the most


def parse_class_size(k: float | str, row_count: int) -> int:
    """k as a count. It may be given as one, or as a fraction of the rows: 0.01 or "1%"."""
    is_percent = str(k).endswith("%")
    try:
        number = float(str(k).removesuffix("%")) / (100 if is_percent else 1)
    except ValueError:
        number = math.nan
    is_fraction = is_percent or number < 1
    if not 0 < number < math.inf or not (is_fraction or number.is_integer()):
        raise UserError(f"`k=` must be a whole number, or a fraction such as 0.01 or 1%, not {k}.")
    size = max(1, math.ceil(round(number * row_count, 6))) if is_fraction else int(number)
    if size > row_count:
        raise UserError(f"`k=` is {size:,}, above the {row_count:,} rows to mask. Reduce it.")
    return size


def apply_mondrian(
    frame: pl.DataFrame,
    columns: Sequence[str],
    k: int,
    min_distinct: Mapping[str, int],
    ranges: bool,
) -> pl.DataFrame:
    """Every class also has at least `min_distinct[name]` distinct values of the column `name`."""
    from incrowd.masking.partition import partition_rows

    if len(columns) > MAX_COLUMNS:
        raise UserError(f"Mondrian takes at most {MAX_COLUMNS} columns. Name fewer in `columns=`.")
    for name, required_count in min_distinct.items():
        if (distinct_count := frame[name].n_unique()) < required_count:
            raise UserError(
                f"Each class needs {required_count:,} distinct values of {name!r}, but the "
                f"whole table has {distinct_count:,}. Ask for fewer."
            )
    if max([k, *min_distinct.values()]) == 1:
        return frame
    axes = [_encode_column(frame[name], is_ordered(frame[name])) for name in columns]
    axes += [_encode_column(frame[name], False) for name in min_distinct]
    points = np.column_stack([values for values, _ in axes])
    levels = np.array([size for _, size in axes])
    classes = partition_rows(points, levels, np.array([*min_distinct.values()], np.int64), k)
    describe = _format_ranges if ranges else _compute_centroids
    return frame.with_columns(describe(frame[name], classes).gather(classes) for name in columns)


def _encode_column(column: pl.Series, as_number: bool) -> tuple[Floats, int]:
    if not as_number:
        coded = compute_codes(column)
        return coded.astype(float), int(coded.max()) + 1
    numbers = to_floats(column) / 2  # halved, so that the range of any two floats is finite
    low, high = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    return np.nan_to_num((numbers - low) / (high - low or 1), nan=_MISSING), 0


def _compute_centroids(column: pl.Series, classes: Ints) -> pl.Series:
    """Each class's mean, or its most frequent category; missing where most of it is missing."""
    if not is_ordered(column):
        ranks = compute_ranks(column)
        pairs = classes * (int(ranks.max()) + 1) + ranks
        _, rows, sizes = np.unique(pairs, return_index=True, return_counts=True)
        rows = rows[np.lexsort((-sizes, classes[rows]))]
        return column.gather(rows[np.diff(classes[rows], prepend=-1) > 0])
    numbers, sizes = to_floats(column), np.bincount(classes)
    minima = np.full(len(sizes), np.nan)
    np.fmin.at(minima, classes, numbers)
    known_counts = np.bincount(classes, ~np.isnan(numbers))
    # Measured from the minimum, or the mean of ten times 0.1 would not be 0.1.
    sums = np.bincount(classes, np.nan_to_num(numbers - minima[classes]))
    means = minima + sums / known_counts.clip(1)
    means[2 * known_counts < sizes] = np.nan
    if not column.dtype.is_temporal():
        return pl.Series(column.name, means, nan_to_null=True)
    step = infer_step(column)
    return cast_like(column, (means / step).round() * step)


def _format_ranges(column: pl.Series, classes: Ints) -> pl.Series:
    """`[18, 30]` or `a | b`; a class with one value keeps it."""
    value = pl.col("value")
    if is_ordered(column):
        low, high = (_format_bound(end, column) for end in (value.min(), value.max()))
        known = pl.when(low == high).then(low).otherwise(pl.format("[{}, {}]", low, high))
    else:
        known = value.drop_nulls().cast(pl.String).unique().sort().str.join(" | ")
    text = known + pl.when(value.has_nulls()).then(pl.lit(" or missing")).otherwise(pl.lit(""))
    groups = pl.DataFrame({"value": column, "class": classes}).group_by("class")
    texts = groups.agg(text=pl.when(value.count() > 0).then(text)).sort("class")
    return texts["text"].alias(column.name)


def _format_bound(value: pl.Expr, column: pl.Series) -> pl.Expr:
    is_datetime = column.dtype == pl.Datetime
    return value.dt.to_string("%Y-%m-%d %H:%M:%S") if is_datetime else value.cast(pl.String)
