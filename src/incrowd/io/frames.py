"""pandas, Polars and Arrow frames, in and out."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from decimal import Context, localcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from incrowd.errors import UserError
from incrowd.io import cells
from incrowd.io.dtypes import INFERRED, describe_dtypes, restore_frame
from incrowd.io.header import (
    HEADERLESS_FRAME_MESSAGE,
    SAMPLE_ROWS,
    CellRows,
    has_data_names,
    make_unique_names,
)
from incrowd.io.limits import MAX_NESTING, check_columns
from incrowd.io.memory import limit_row_count
from incrowd.io.optional import SparseColumns
from incrowd.io.table import FrameKind, Projection, Table, get_partition_size
from incrowd.spec.column_formats import ColumnFormat, StorageType

type Fields = Iterable[tuple[str, pl.DataType]]

_MAX_SLICE_ROWS = 2**20


class LeafColumn(NamedTuple):
    source_index: int  # of the column that it is, or is a field of
    expression: pl.Expr


def read_frame(data: Any) -> Table:
    if isinstance(data, pl.LazyFrame):
        return read_lazy_frame(data)
    kind: FrameKind
    native: dict[str, Any] = {}
    if isinstance(data, pl.DataFrame):
        frame, names, kind = data, data.columns, "polars"
    elif hasattr(data, "iloc") and hasattr(data, "columns"):
        (frame, names), kind = _convert_pandas(data), "pandas"
        native = dict(zip(frame.columns[::-1], data.dtypes.tolist()[::-1], strict=False))
    elif hasattr(data, "rename_columns"):
        names, kind = data.column_names, "arrow"
        frame = convert_arrow(data)
        native = dict(zip(frame.columns, data.schema.types, strict=True))
    else:
        raise UserError(
            "The data must be a path, a URL, a pandas or Polars frame, or an Arrow table or "
            f"stream, not {type(data).__name__}."
        )
    table = Table.of(flatten_types(frame.lazy()).collect(), kind)
    validate_names(names, frame.lazy)
    dtypes = describe_dtypes(frame.schema, is_file=False)
    for name, dtype in native.items():
        if kind == "pandas":
            dtypes |= _describe_pandas_dtype(name, dtype, frame[name].dtype)
        elif getattr(dtype, "ordered", False):
            dtypes[name] = describe_dictionary(data.column(frame.columns.index(name)))
    table = replace(table, dtypes=dtypes, native_dtypes=native)
    return mark_struct_fields(table, frame.schema.items())


def _describe_pandas_dtype(name: str, dtype: Any, converted: pl.DataType) -> dict[str, StorageType]:
    """Where the converted column's type is not the declared one."""
    if dtype == "category":
        order = tuple(_format_objects([*dtype.categories]).drop_nulls())
        return {
            name: StorageType("Enum", (order,)) if dtype.ordered else StorageType("Categorical")
        }
    if isinstance(dtype, np.dtype):
        return {name: INFERRED} if dtype.kind in "Ob" else {}
    return describe_dtypes({name: converted}, is_file=True)


def describe_dictionary(column: Any) -> StorageType:
    """The type of an Arrow column with an ordered dictionary."""
    labels = cells.to_text(pl.Series(column.combine_chunks().dictionary))
    return StorageType("Enum", (tuple(labels.drop_nulls()),))


def convert_arrow(table: Any) -> pl.DataFrame:
    """An Arrow table or record batch. A column of a type that Polars lacks is all missing."""
    names = make_unique_names(table.column_names)
    return pl.DataFrame(
        pl.Series(name, column)
        if _is_supported(column.type)
        else pl.repeat(None, len(column), dtype=pl.String, eager=True).alias(name)
        for name, column in zip(names, table.columns, strict=True)
    )


@cache
def _is_supported(arrow_type: Any) -> bool:
    from pyarrow import types

    children = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    is_excluded = types.is_union(arrow_type) or types.is_interval(arrow_type)
    return not is_excluded and all(map(_is_supported, children))


def read_lazy_frame(
    source: pl.LazyFrame, is_seekable: bool = False, is_file: bool = False
) -> Table:
    schema, table = source.collect_schema(), make_lazy_table(source, is_seekable)
    validate_names(schema.names(), lambda: source)
    table = replace(table, dtypes=describe_dtypes(schema, is_file))
    return mark_struct_fields(table, schema.items())


def sample_cells(source: pl.LazyFrame) -> CellRows:
    """The first rows as trimmed text, with a blank for a missing or nested cell."""
    columns = (
        _normalize_type(pl.nth(n), dtype)
        for n, dtype in enumerate(source.collect_schema().dtypes())
    )
    head = source.head(SAMPLE_ROWS).select(c.alias(str(n)) for n, c in enumerate(columns)).collect()
    return pl.DataFrame([cells.to_text(column).fill_null("") for column in head]).rows()


def mark_struct_fields(table: Table, fields: Fields) -> Table:
    """A writer may have inferred a struct's fields from the union of its records."""
    columns = [(name, dtype == pl.Struct) for name, dtype in fields if not _is_index(name)]
    if not any(is_struct for _, is_struct in columns):
        return table
    names = make_unique_names(f"{name}." if is_struct else name for name, is_struct in columns)
    fixed = [name for name, (_, is_struct) in zip(names, columns, strict=True) if not is_struct]
    return replace(table, optional=SparseColumns(table, tuple(names), tuple(fixed)))


def convert_frame(frame: pl.DataFrame, kind: FrameKind) -> Any:
    """A frame of the caller's kind. In pandas, whole numbers and flags with gaps stay so."""
    if kind != "pandas":
        return frame.to_arrow() if kind == "arrow" else frame
    converted = frame.to_pandas()
    for column in frame:
        if column.has_nulls() and (column.dtype.is_integer() or column.dtype == pl.Boolean):
            dtype = "boolean" if column.dtype == pl.Boolean else "Int64"
            extension = column.to_pandas(use_pyarrow_extension_array=True)
            converted[column.name] = extension.astype(dtype)
    return converted


def convert_release(
    frame: pl.DataFrame, column_formats: Mapping[str, ColumnFormat], source: Table
) -> Any:
    """Released rows as a frame of the kind and the types of their `source`."""
    restored = restore_frame(frame, column_formats, source.dtypes)
    converted = convert_frame(restored, source.frame_kind)
    for name in source.native_dtypes.keys() & column_formats.keys() & set(frame.columns):
        dtype: Any = source.native_dtypes[name]
        if source.frame_kind == "pandas":
            converted[name] = _convert_to_pandas(converted[name], frame[name], dtype)
        elif source.dtypes.get(name, INFERRED) != INFERRED:
            with suppress(ValueError, NotImplementedError):  # the release may hold other labels
                values = converted[name].cast(dtype)
                converted = converted.set_column(frame.columns.index(name), name, values)
    return converted


def _convert_to_pandas(column: Any, released: pl.Series, dtype: Any) -> Any:
    if dtype == "category":
        # Categories that are numbers, flags or dates are not text; their order is by their text.
        values = convert_frame(released.to_frame(), "pandas").iloc[:, 0]
        values = column.astype("str") if dtype.categories.dtype == "str" else values
        keys = column.cat.codes if dtype.ordered else values
        categories = values[keys[values.notna()].drop_duplicates().sort_values().index]
        return values.astype(type(dtype)(categories.tolist(), dtype.ordered))
    if isinstance(dtype, np.dtype) and dtype.kind not in "mM":
        has_gaps = column.dtype == "Int64"  # which NumPy's integers cannot have
        return column.astype(float) if has_gaps else column
    with suppress(TypeError, ValueError):  # the release may hold other labels
        return column.astype(dtype)
    return column


def make_lazy_table(source: pl.LazyFrame, is_seekable: bool = False) -> Table:
    """A seekable source is read in slices: a stream holds several row groups of any size."""
    rows = flatten_types(source)
    schema = rows.collect_schema()

    def read_columns(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        yield schema.to_frame().select(names)
        selected, size = rows.select(names), get_partition_size(len(names))
        if not is_seekable:
            yield from selected.collect_batches(chunk_size=size)
            return
        step = size * math.ceil(limit_row_count(_MAX_SLICE_ROWS, len(names)) / size)
        for offset in range(0, source.select(pl.len()).collect().item(), step):
            # Streamed batches keep Parquet's dictionaries, which a cast to categories reuses.
            yield from selected.slice(offset, step).collect_batches(chunk_size=size)

    return Table(Projection(read_columns, tuple(schema)), tuple(schema), scan=rows)


def flatten_types(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Only the types that `cells.py` reads, with nested fields as `address.city`."""
    leaves = flatten_schema(rows.collect_schema().items(), pl.nth)
    return rows.select(leaf.expression.alias(name) for name, leaf in leaves.items())


def flatten_schema(fields: Fields, get_column: Callable[[int], pl.Expr]) -> dict[str, LeafColumn]:
    """A table's columns, by name. `get_column` selects a source's column by its index."""
    leaves = [
        (leaf_name, LeafColumn(index, expression))
        for index, (name, dtype) in enumerate(fields)
        if not _is_index(name)
        for leaf_name, expression in _flatten_column(name, get_column(index), dtype, 1)
    ]
    if not leaves:
        raise UserError("The table is empty: it has no columns.")
    check_columns(len(leaves))
    names = make_unique_names(name for name, _ in leaves)
    return {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}


def make_text_series(values: Sequence[str | None]) -> pl.Series:
    try:
        return pl.Series(values, dtype=pl.String)
    except UnicodeError:  # half of a surrogate pair, which Python allows in a string
        repaired = [text and text.encode(errors="replace").decode() for text in values]
        return pl.Series(repaired, dtype=pl.String)


def validate_names(names: Sequence[str], read_rows: Callable[[], pl.LazyFrame]) -> None:
    if has_data_names(names, lambda: sample_cells(read_rows())):
        raise UserError(HEADERLESS_FRAME_MESSAGE)


def _is_index(name: str) -> bool:
    """pandas saves a nameless index under this name, and it is not data."""
    return name.startswith("__index_level_")


def _flatten_column(
    name: str, column: pl.Expr, dtype: Any, depth: int
) -> Iterator[tuple[str, pl.Expr]]:
    if not isinstance(dtype, pl.Struct):
        yield name, _normalize_type(column, dtype)
    elif depth == MAX_NESTING:
        raise UserError(f"A struct nests deeper than the limit of {MAX_NESTING}. Flatten it.")
    else:
        for index, field in enumerate(dtype.fields):
            yield from _flatten_column(
                f"{name}.{field.name}", column.struct[index], field.dtype, depth + 1
            )


def _normalize_type(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if isinstance(dtype, pl.BaseExtension):
        return _normalize_type(column.ext.storage(), dtype.ext_storage())  # type: ignore[arg-type]
    if dtype == pl.Duration:
        return column.dt.total_seconds(fractional=True)
    if dtype == pl.Binary:
        return column.bin.encode("hex")
    if dtype == pl.Object:
        return column.map_batches(lambda batch: _format_objects(batch.to_list()), pl.String)
    if dtype.is_nested():
        return pl.repeat(None, pl.len(), dtype=pl.String)
    # Arrow cannot dictionary-encode the excluded types.
    is_number = dtype.is_numeric() and dtype not in (pl.Int128, pl.UInt128, pl.Float16)
    is_supported = is_number or dtype in (pl.String, pl.Boolean, pl.Date, pl.Datetime)
    return column if is_supported else column.cast(pl.String)


def _convert_pandas(frame: Any) -> tuple[pl.DataFrame, list[str]]:
    """The frame, and its labels as text; an array's positional labels are blank."""
    check_columns(frame.shape[1])
    named = [level for level, name in enumerate(frame.index.names) if name is not None]
    levels = [frame.index.get_level_values(level).to_series() for level in named]
    columns = [level for level in levels if level.name not in frame.columns]
    columns += [column for _, column in frame.items()]
    labels = (c.name if isinstance(c.name, tuple) else [c.name] for c in columns)
    texts = [" ".join(map(str, parts)) for parts in labels]
    series = dict(zip(make_unique_names(texts), map(_convert_pandas_column, columns), strict=True))
    # A CSV reader's labels are text, so rising integers beside short names are positions.
    numbers = [c.name for c in columns if isinstance(c.name, int | np.integer)]
    has_only_words = all(re.fullmatch(r"[a-z_]+\d?|\d{1,3}", text) for text in texts)
    if has_only_words and numbers == sorted(set(numbers)):
        positions = set(map(str, numbers))
        texts = ["" if text in positions else text for text in texts]
    return pl.DataFrame(series), texts


def _convert_pandas_column(column: Any) -> pl.Series:
    """Objects and categories become text one by one, as their type may not depend on any row."""
    if column.dtype == "category":
        names = _format_objects([*column.cat.categories, None])
        return names[column.cat.codes.to_numpy().astype(int)]
    is_plain = column.dtype.kind in "iufbmM" and not hasattr(column, "sparse")
    if is_plain or getattr(column.dtype, "storage", None) == "pyarrow":
        return pl.Series(pl.from_pandas(column))
    with localcontext(Context(traps=[])):  # or a signalling NaN would raise
        return _format_objects(column.astype(object).where(column.notna(), None).tolist())


def _format_objects(values: list[Any]) -> pl.Series:
    """Each value as the text that a column of its type would give."""
    text = make_text_series([_format_object(value) for value in values])
    floats = [index for index, value in enumerate(values) if isinstance(value, float | np.floating)]
    doubles = text[floats].cast(pl.Float64, strict=False)
    return text.scatter(floats, cells.to_text(doubles)) if floats else text


def _format_object(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.15g}"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return None if isinstance(value, list | tuple | set | dict | np.ndarray) else str(value)
    except ValueError:  # an integer with more digits than Python will print
        return None
