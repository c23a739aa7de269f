"""Tables of a database, streamed through ADBC from one read-only snapshot.

No message of a driver is passed on, as it may quote a password or a row.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import RLock
from typing import Any
from weakref import finalize

import polars as pl

from incrowd.errors import UserError
from incrowd.io.dialects import Dialect, quote_identifier
from incrowd.io.frames import convert_arrow
from incrowd.io.spool import make_spooled_table
from incrowd.io.table import Table
from incrowd.io.table_names import TableNames, choose_tables
from incrowd.io.text import decode_cells

_QUERY_ERRORS = {
    r"SQLSTATE: 42501": "The user may not read the table",
    r"SQLSTATE: 57014": "The server cancelled the query. Check its statement_timeout",
    r"disabled (?:by|through) configuration": "A view reads outside the file. In Python, pass "
    "a DuckDB relation",
    r"malformed|not a database|[Cc]orrupt": "It is damaged",
    r"database is locked": "Another process has locked it",
}


def read_database(dialect: Dialect, names: TableNames) -> dict[str, Table]:
    snapshot = _Snapshot(dialect)
    try:
        catalog = {
            name if is_visible else f"{schema}.{name}": (schema, name)
            for schema, name, is_visible in sorted(snapshot.run_query(dialect.tables_query))
        }
        qualified = {".".join(parts): parts for parts in catalog.values()}
        chosen = choose_tables(names, list(catalog), dialect.label, aliases=qualified)
        return {name: snapshot.open_table(*(qualified | catalog)[name]) for name in chosen}
    except BaseException:
        snapshot.close()
        raise


class _Snapshot:
    """An open transaction. It ends with `close`, or when no table refers to it."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._lock = dialect, RLock()
        with self._translate_errors(dialect.connection_errors, "The connection failed"):
            self._connection = dialect.connect()
        self.close = finalize(self, _close_connection, self._connection)
        dialect.begin_snapshot(self.run_query)

    def run_query(self, query: str) -> list[tuple[Any, ...]]:
        with self._execute(query) as cursor:
            return cursor.fetchall()

    def open_table(self, schema: str, name: str) -> Table:
        dialect, source = self._dialect, quote_identifier(schema, name)
        columns = dialect.list_columns(self.run_query, schema, name)
        if not columns:
            raise UserError(f"The user may read no column of the table {name!r}.")
        expressions = list(columns.values())

        def build_query(indices: Sequence[int], limit: int | None) -> str:
            selection = ", ".join(f"{expressions[index]} AS c{index}" for index in indices)
            return f"SELECT {selection} FROM {source}" + f" LIMIT {limit}" * (limit is not None)

        def fetch_columns(indices: Sequence[int], limit: int | None) -> Iterator[pl.DataFrame]:
            with self._execute(build_query(indices, limit)) as cursor:
                yield from map(self._convert_batch, cursor.fetch_record_batch())

        if dialect.is_typed:
            with self._execute(build_query(range(len(columns)), 0)) as cursor:
                dtypes = self._convert_batch(cursor.fetch_arrow_table()).dtypes
        else:
            dtypes = [pl.String()] * len(columns)
        table = make_spooled_table(list(columns), dtypes, fetch_columns)
        return replace(
            table,
            name=name,
            path=dialect.path,
            files=(dialect.path,) if dialect.path else (),
            has_rows=lambda: bool(self.run_query(f"SELECT 1 FROM {source} LIMIT 1")),
            close=self.close,
        )

    def _convert_batch(self, batch: Any) -> pl.DataFrame:
        frame, encoding = convert_arrow(batch), self._dialect.text_encoding
        encoded = (column for column in frame if encoding and column.dtype == pl.Binary)
        return frame.with_columns(decode_cells(column, str(encoding)) for column in encoded)

    @contextmanager
    def _execute(self, query: str) -> Iterator[Any]:
        """A connection streams one result at a time."""
        cause = "The connection was lost, or the query failed"
        errors = self._translate_errors(_QUERY_ERRORS, cause)
        with self._lock, errors, self._connection.cursor() as cursor:
            cursor.execute(query)
            yield cursor

    @contextmanager
    def _translate_errors(self, causes: dict[str, str], default_cause: str) -> Iterator[None]:
        try:
            yield
        except ImportError:
            cause = "It needs the database drivers: pip install 'incrowd[database]'"
        except Exception as error:  # the drivers raise their own types, Arrow's and OSError
            matches = (text for pattern, text in causes.items() if re.search(pattern, str(error)))
            state = getattr(error, "sqlstate", None)
            cause = next(matches, default_cause + f" (SQLSTATE {state})" * bool(state))
        else:
            return
        raise UserError(f"Cannot read {self._dialect.label}. {cause}.") from None


def _close_connection(connection: Any) -> None:
    with suppress(Exception):  # it may be lost already
        connection.close()
