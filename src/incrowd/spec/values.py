"""Typed columns: from plain numbers and back, and what they hold."""

import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.spec.column_formats import LAST_SECOND, SECONDS_PER_DAY, ColumnFormat


def to_typed_series(name: str, values: Floats, column_format: ColumnFormat) -> pl.Series:
    """Numbers (dates as seconds since 1970, missing as NaN) as a column of the format's kind."""
    column = pl.Series(name, np.round(values, column_format.decimals) + 0.0, nan_to_null=True)
    if column_format.kind == "time":
        seconds = column.clip(0, SECONDS_PER_DAY - column_format.step)
        return (seconds * 1e9).cast(pl.Int64).cast(pl.Time)
    if column_format.is_temporal:
        datetimes = (column.clip(None, LAST_SECOND) * 1e6).cast(pl.Int64, strict=False)
        datetimes = datetimes.cast(pl.Datetime("us"))
        datetimes = (
            datetimes.dt.truncate("1mo") if column_format.resolution == "month" else datetimes
        )
        return datetimes.dt.date() if column_format.kind == "date" else datetimes
    return column.cast(pl.Int64, strict=False) if column_format.kind == "integer" else column


def is_ordered(column: pl.Series) -> bool:
    """Numbers and dates are ordered; text and booleans are categories."""
    return column.dtype.is_numeric() or column.dtype.is_temporal()


def find_most_common(column: pl.Series, most: int = 30) -> tuple[str, ...]:
    """A column's most frequent values as text, in that order."""
    counts = column.drop_nulls().cast(pl.String).alias("value").value_counts()
    return tuple(counts.sort(["count", "value"], descending=[True, False])["value"].head(most))


def to_floats(values: pl.Series) -> Floats:
    """The inverse of `to_typed_series`."""
    if values.dtype == pl.Time:
        return values.to_physical().cast(pl.Float64).to_numpy() / 1e9
    if values.dtype.is_temporal():
        values = values.dt.epoch("us") / 1e6
    return values.cast(pl.Float64).to_numpy()
