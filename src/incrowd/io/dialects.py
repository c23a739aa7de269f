"""What differs between databases: the connection, the catalog and the conversion of types.

A conversion depends on a column's declared type alone, and no value can make it fail.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from incrowd.errors import UserError

type RunQuery = Callable[[str], list[tuple[Any, ...]]]

_CONNECT_TIMEOUT_SECONDS = 15
_YEAR_RANGE = "CASE WHEN {0} >= '0001-01-01' AND {0} < '10000-01-01' THEN {0} END"
_MISSING = "CAST(NULL AS text)"  # a list is a missing cell


def quote_identifier(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def _quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


class Dialect(ABC):
    """One database. Its representation and its `label` hold no password."""

    label: str  # for messages
    path: Path | None = None
    text_encoding: str | None = None  # set where text is fetched as bytes, which may be invalid
    is_typed: ClassVar[bool] = True  # whether a result with no rows has the columns' types
    tables_query: ClassVar[str]  # each table's schema, its name, and whether the name suffices
    connection_errors: ClassVar[dict[str, str]]  # the cause, by a pattern in the driver's message

    @abstractmethod
    def connect(self) -> Any:
        """An ADBC connection in autocommit mode."""

    @abstractmethod
    def begin_snapshot(self, run_query: RunQuery) -> None:
        """Start a read-only transaction that sees no later write."""

    @abstractmethod
    def list_columns(self, run_query: RunQuery, schema: str, table: str) -> dict[str, str]:
        """The SQL expression that reads each column, by name."""


class SqliteDialect(Dialect):
    """A declared type does not bind a cell, so every cell is read as text."""

    is_typed = False
    tables_query = (
        "SELECT 'main', name, 1 FROM sqlite_master "
        "WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'"
    )
    connection_errors: ClassVar = {"locked": "Another process has locked it"}

    def __init__(self, path: Path) -> None:
        self.label, self.path = str(path), path.absolute()

    def connect(self) -> Any:
        from adbc_driver_sqlite import dbapi

        assert self.path
        return dbapi.connect(f"{self.path.as_uri()}?mode=ro", autocommit=True)

    def begin_snapshot(self, run_query: RunQuery) -> None:
        run_query(f"PRAGMA busy_timeout = {1000 * _CONNECT_TIMEOUT_SECONDS}")
        run_query("BEGIN")
        [(self.text_encoding,)] = run_query("PRAGMA encoding")

    def list_columns(self, run_query: RunQuery, schema: str, table: str) -> dict[str, str]:
        rows = run_query(
            f"SELECT name FROM pragma_table_xinfo({_quote_literal(table)}) WHERE hidden != 1"
        )
        # The driver infers a type from the first rows, so NULL becomes an empty blob.
        template = "CAST(iif(typeof({0}) = 'blob', lower(hex({0})), ifnull({0}, '')) AS BLOB)"
        return {name: template.format(quote_identifier(name)) for (name,) in rows}


class DuckDbDialect(Dialect):
    tables_query = (
        "SELECT table_schema, table_name, table_schema = 'main' FROM information_schema.tables"
    )
    connection_errors: ClassVar = {
        "lock|different configuration|already attached": "It is open elsewhere. Close that "
        "connection, or in Python pass a relation such as connection.table('customers')",
    }
    _CONVERSIONS: ClassVar = {
        r"U?(?:TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|VARCHAR|BLOB|TIME": "{0}",
        r".*\]|(?:MAP|UNION)\(.*": _MISSING,
        r"(?:DECIMAL|STRUCT)\(.*": "{0}",
        r"DATE|TIMESTAMP.*": "CASE WHEN isfinite({0}) THEN {0} END",
        r"INTERVAL": "epoch({0})",
    }

    def __init__(self, path: Path) -> None:
        self.label, self.path = str(path), path.absolute()

    def connect(self) -> Any:
        from adbc_driver_duckdb import driver_path
        from adbc_driver_manager import dbapi

        settings = {
            "path": str(self.path),
            "access_mode": "READ_ONLY",
            # A view in the file must not read other files or URLs, or download an extension.
            "enable_external_access": "false",
            "autoinstall_known_extensions": "false",
        }
        return dbapi.connect(
            driver=driver_path(), entrypoint="duckdb_adbc_init", db_kwargs=settings, autocommit=True
        )

    def begin_snapshot(self, run_query: RunQuery) -> None:
        run_query("BEGIN")

    def list_columns(self, run_query: RunQuery, schema: str, table: str) -> dict[str, str]:
        rows = run_query(f"DESCRIBE SELECT * FROM {quote_identifier(schema, table)}")
        return {row[0]: self.convert_column(quote_identifier(row[0]), row[1]) for row in rows}

    @classmethod
    def convert_column(cls, column: str, type_name: str) -> str:
        matches = (t for p, t in cls._CONVERSIONS.items() if re.fullmatch(p, type_name, re.DOTALL))
        return next(matches, "CAST({0} AS text)").format(column)


class PostgresDialect(Dialect):
    label = "the PostgreSQL database"
    tables_query = """
        SELECT nspname::text, relname::text, pg_table_is_visible(c.oid)
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^(pg_|information_schema$)'
    """
    connection_errors: ClassVar = {
        r"authentication failed|role .* does not exist": "The user name or password was rejected",
        r"no password supplied": "It needs a password: set PGPASSWORD, or use ~/.pgpass",
        r"database .* does not exist": "The server has no database of that name",
        r"pg_hba\.conf|permission denied": "The server does not admit this user from this host",
        r"translate host name": "The host name is unknown",
        r"Connection refused|No such file|timeout expired": "No server answers at that address",
        r"SSL|certificate": "The TLS connection failed. Check sslmode and the certificates",
        r"invalid|URI": "The URL is not valid. Its form is postgresql://user@host:5432/database",
    }
    _CONVERSIONS: ClassVar = {
        **dict.fromkeys(("bool", "int2", "int4", "int8", "float4", "float8"), "{0}::{1}"),
        **dict.fromkeys(("date", "timestamp", "timestamptz"), f"({_YEAR_RANGE})::{{1}}"),
        "interval": "extract(epoch FROM {0})::float8",
        "array": _MISSING,
    }
    # Any other type is read as its text, which keeps every digit of a numeric.
    _TEXT_CONVERSIONS: ClassVar = {
        "money": "{0}::numeric",
        "timetz": "{0}::time",
        "bytea": "encode({0}, 'hex')",
    }

    def __init__(self, url: str) -> None:
        address = url.partition("://")[2]
        if re.search(r"[@/].*@", address.partition("?")[0]):
            # Otherwise a part of the password would be looked up as a host name.
            raise UserError("In a PostgreSQL URL's password, write @ as %40 and / as %2F.")
        if "connect_timeout=" not in address and "PGCONNECT_TIMEOUT" not in os.environ:
            address += f"{'&' if '?' in address else '?'}connect_timeout={_CONNECT_TIMEOUT_SECONDS}"
        self._url = f"postgresql://{address}"

    def connect(self) -> Any:
        from adbc_driver_postgresql import dbapi

        return dbapi.connect(self._url, autocommit=True)

    def begin_snapshot(self, run_query: RunQuery) -> None:
        run_query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        run_query("SET LOCAL client_encoding = 'UTF8'")
        run_query("SET LOCAL standard_conforming_strings = on")
        # The order of a person's rows must not depend on other scans, or on parallel workers.
        run_query("SET LOCAL synchronize_seqscans = off")
        run_query("SET LOCAL max_parallel_workers_per_gather = 0")
        [(encoding,)] = run_query("SELECT current_setting('server_encoding')")
        if encoding != "UTF8":  # the server would raise on a byte that it cannot convert
            encoding = encoding.replace("WIN", "cp").replace("KOI8", "koi8-")
            self.text_encoding = "utf-8" if encoding == "SQL_ASCII" else encoding

    def list_columns(self, run_query: RunQuery, schema: str, table: str) -> dict[str, str]:
        rows = run_query(f"""
            SELECT attname::text, CASE WHEN t.typcategory = 'A' THEN 'array'
                WHEN base.typnamespace = 'pg_catalog'::regnamespace THEN base.typname::text END
            FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
            JOIN pg_catalog.pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
            WHERE attrelid = {_quote_literal(quote_identifier(schema, table))}::regclass
                AND attnum > 0 AND NOT attisdropped
                AND has_column_privilege(attrelid, attnum, 'SELECT')
            ORDER BY attnum
        """)
        return {name: self._convert_column(quote_identifier(name), kind) for name, kind in rows}

    def _convert_column(self, column: str, type_name: str) -> str:
        if type_name in self._CONVERSIONS:
            return self._CONVERSIONS[type_name].format(column, type_name)
        text = f"{self._TEXT_CONVERSIONS.get(type_name, '{0}').format(column)}::text"
        return f"convert_to({text}, getdatabaseencoding())" if self.text_encoding else text


def find_dialect(location: str) -> Dialect | None:
    """The dialect of a URL or of a database file, by its signature; None for another path."""
    if scheme := re.match(r"([A-Za-z]\w+)(?:\+\w+)?://", location):
        if scheme[1].lower() in ("postgresql", "postgres"):
            return PostgresDialect(location)
        raise UserError(
            f"Cannot read a {scheme[1]}:// URL. Give a postgresql:// URL, or the path of a file; "
            "a Parquet address needs `engine='spark'`."
        )
    if not (path := Path(location).expanduser()).is_file() or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        signature = file.read(16)
    if signature == b"SQLite format 3\0":
        return SqliteDialect(path)
    return DuckDbDialect(path) if re.match(rb"(?s).{8}DUCK..\0\0", signature) else None
