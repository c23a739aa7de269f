"""Released rows in the storage types of their source.

Only declared types are restored. One row can turn a frame's 64-bit integers into floats or
objects, and adds its own value to a list of categories. So those types follow the released values,
and a category list gives only the order of the labels that were released.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from incrowd.io.cells import to_text
from incrowd.io.dates import format_dates
from incrowd.io.table import Table
from incrowd.spec.column_formats import NUMERIC_DATES, ColumnFormat, StorageType
from incrowd.spec.schema import Schema

INFERRED = StorageType("Inferred")  # numbers or objects, whose type is that of their values
_INTEGER_DATE_FORMATS = ("%Y%m%d", *NUMERIC_DATES)
_PARAMETERS = {
    "Datetime": ("time_unit", "time_zone"),
    "Duration": ("time_unit",),
    "Decimal": ("precision", "scale"),
}
_PLAIN_NAMES = (
    "Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float32 Float64 String Boolean Date Time "
    "Categorical"
)
_DTYPES = {name: getattr(pl, name) for name in (*_PLAIN_NAMES.split(), *_PARAMETERS, "Enum")}


def describe_dtypes(schema: Mapping[str, pl.DataType], is_file: bool) -> dict[str, StorageType]:
    """The columns whose types can be restored. A file declares all of its own."""
    described = {}
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Enum):
            described[name] = StorageType("Enum", (tuple(dtype.categories),))
        elif dtype in (pl.Int64, pl.Float64, pl.Object) and not is_file:
            described[name] = INFERRED
        elif (type_name := type(dtype).__name__) in _DTYPES:
            parameters = tuple(getattr(dtype, key) for key in _PARAMETERS.get(type_name, ()))
            described[name] = StorageType(type_name, parameters)
    return described


def apply_schema(source: Table, schema: Schema) -> Table:
    """Numbers that a schema declares to be dates come back as dates."""
    names = {name for name, declared in schema.columns.items() if declared.date_format}
    dtypes = {name: dtype for name, dtype in source.dtypes.items() if name not in names}
    native = {name: dtype for name, dtype in source.native_dtypes.items() if name not in names}
    return replace(source, dtypes=dtypes, native_dtypes=native)


def attach_dtypes(
    column_formats: Mapping[str, ColumnFormat],
    dtypes: Mapping[str, StorageType],
    labels: Mapping[str, Collection[str]],
) -> dict[str, ColumnFormat]:
    """`labels` has the released values of each category. An ordered type keeps only those."""
    attached = dict(column_formats)
    for name in column_formats.keys() & dtypes.keys():
        storage = dtypes[name]
        if storage.name == "Enum" and name in labels:
            storage = StorageType("Enum", (_order_labels(labels[name], storage),))
        elif storage.name == "Enum":
            storage = StorageType("Categorical")
        attached[name] = replace(column_formats[name], storage=storage)
    return attached


def restore_dtype(column: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """A released column in its format's `storage`. Numbers are clamped to that type's range."""
    if (storage := column_format.storage) is None:
        return column
    is_date = column_format.is_temporal and column.dtype.is_temporal()
    if storage == INFERRED:
        if not is_date or column_format.date_format not in _INTEGER_DATE_FORMATS:
            return column
        has_clock = column_format.kind != "date" and column_format.date_format not in NUMERIC_DATES
        written = column if has_clock else format_dates(column, column_format)
        return written.cast(pl.Int64) if written.dtype == pl.String else written
    dtype = _DTYPES[storage.name](*storage.parameters)
    if column.dtype == dtype:
        return column
    if is_date and not dtype.is_temporal():
        column = format_dates(column, column_format)
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return _format_texts(column, column_format).cast(dtype, strict=False)
    if isinstance(dtype, pl.Duration) and column.dtype.is_numeric():
        ticks = {"ms": 1e3, "us": 1e6, "ns": 1e9}[dtype.time_unit]
        return (column * ticks).round().cast(pl.Int64, strict=False).cast(dtype)
    if isinstance(dtype, pl.Datetime) and column.dtype.is_temporal():
        column = column.cast(pl.Datetime(dtype.time_unit), strict=False)
        return column.dt.convert_time_zone(dtype.time_zone) if dtype.time_zone else column
    if dtype.is_integer() and column.dtype.is_numeric():
        limits = np.iinfo(storage.name.lower())
        column = column.round().clip(limits.min, min(limits.max, 2**63 - 1))
    if column.dtype == pl.String and not dtype.is_numeric():  # Polars parses only numbers so
        return column if column.count() else column.cast(pl.Null).cast(dtype)
    return column.cast(dtype, strict=False)


def restore_frame(
    frame: pl.DataFrame,
    column_formats: Mapping[str, ColumnFormat],
    dtypes: Mapping[str, StorageType],
) -> pl.DataFrame:
    """All the rows of a release, which therefore show its labels."""
    labels = {
        name: _format_texts(frame[name].drop_nulls().unique(), column_formats[name]).to_list()
        for name in column_formats.keys() & dtypes.keys() & set(frame.columns)
        if dtypes[name].name == "Enum"
    }
    formats = attach_dtypes(column_formats, dtypes, labels)
    return pl.DataFrame(
        restore_dtype(c, formats[c.name]) if c.name in formats else c for c in frame
    )


def _order_labels(labels: Iterable[str], storage: StorageType) -> tuple[str, ...]:
    declared: Any = storage.parameters[0]
    ranks = {
        label: rank for rank, label in enumerate(to_text(pl.Series(declared, dtype=pl.String)))
    }
    return tuple(sorted(labels, key=lambda label: (ranks.get(label, len(ranks)), label)))


def _format_texts(column: pl.Series, column_format: ColumnFormat) -> pl.Series:
    if column.dtype.is_float():
        column = column.round(column_format.decimals)
    is_date = column_format.is_temporal and column.dtype.is_temporal()
    return to_text(format_dates(column, column_format) if is_date else column)
