"""Arrow streams and DuckDB relations. Each is read once, so every pass has the same rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import polars as pl
import pyarrow as pa

from incrowd.errors import UserError
from incrowd.io.dialects import DuckDbDialect, quote_identifier
from incrowd.io.frames import convert_arrow
from incrowd.io.spool import Spool, make_spooled_table
from incrowd.io.table import FrameKind, Table, get_partition_size, rebatch


def read_arrow_stream(source: Any) -> Table:
    """`source` implements `__arrow_c_stream__`."""
    frame_kind: FrameKind = "arrow"
    try:
        if hasattr(source, "sql_query"):
            source, frame_kind = _project_relation(source), "polars"
        reader = pa.RecordBatchReader.from_stream(source)
        empty = convert_arrow(reader.schema.empty_table())
        batches = rebatch(map(convert_arrow, reader), get_partition_size(empty.width))
        spool = Spool(batches)
    except UserError:
        raise
    except Exception as error:  # a producer raises its own types, and may quote a row
        raise UserError(
            f"The Arrow stream or DuckDB relation failed with {type(error).__name__}. "
            "Read it on its own to see the cause."
        ) from None

    def fetch_columns(indices: Sequence[int], limit: int | None) -> Iterator[pl.DataFrame]:
        batches = spool.read_columns([empty.columns[index] for index in indices])
        return islice(batches, None if limit is None else 1)

    table = make_spooled_table(reader.schema.names, empty.dtypes, fetch_columns)
    return replace(table, frame_kind=frame_kind)


def _project_relation(relation: Any) -> Any:
    """The relation with the column types that a DuckDB file would give."""
    columns = enumerate(zip(relation.columns, relation.types, strict=True), 1)
    return relation.project(
        ", ".join(
            f"{DuckDbDialect.convert_column(f'#{number}', str(type_name))} "
            f"AS {quote_identifier(name)}"
            for number, (name, type_name) in columns
        )
    )
