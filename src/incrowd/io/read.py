"""Opens any source as one `Table`, or as several related ones."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import polars as pl

from incrowd.errors import UserError
from incrowd.io.databases import read_database
from incrowd.io.dialects import find_dialect
from incrowd.io.file_sets import FileSet
from incrowd.io.files import read_file, translate_read_errors
from incrowd.io.frames import read_frame
from incrowd.io.spool import copy_to_temporary_file
from incrowd.io.table import Table
from incrowd.io.table_names import TableNames, choose_tables, list_tables
from incrowd.io.text import validate_encoding

STANDARD_INPUT = "-"
_DEFAULT_NAME = "table"


def read_table(
    data: Any, person: str | None = None, *, table: TableNames = None, encoding: str | None = None
) -> Table:
    """As `read_tables`, for a source of exactly one table."""
    return get_only_table(read_tables(data, person, table=table, encoding=encoding))


def get_only_table(tables: Mapping[str, Table]) -> Table:
    if len(tables) > 1:
        raise UserError(
            "This job reads one table, so name one with `table=`. "
            + list_tables(list(tables), "the source")
        )
    return next(iter(tables.values()))


def read_tables(
    data: Any, person: str | None = None, *, table: TableNames = None, encoding: str | None = None
) -> dict[str, Table]:
    """The tables of a path, a URL, a frame, a stream, a list of paths or a mapping of sources.

    `person` says whose rows they are, and `table` chooses among a source's tables. `encoding` is
    that of a text file, and is detected if None.
    """
    if encoding is not None:
        validate_encoding(encoding)
    tables = _open_tables(data, person, table, encoding)
    if len(tables) == 1 and not isinstance(data, Table):
        _require_rows(*tables.values())  # among related tables, an empty one is ordinary
    return tables


def _open_tables(
    data: Any, person: str | None, table: TableNames, encoding: str | None
) -> dict[str, Table]:
    if isinstance(data, Mapping) and data:
        sources = {str(name): source for name, source in data.items()}
        names = choose_tables(table, list(sources), "the mapping") if table else sources
        return {n: get_only_table(_open_tables(sources[n], person, None, encoding)) for n in names}
    if isinstance(data, Table):
        return {data.name or _DEFAULT_NAME: data}
    if _is_path_list(data) and len(data) == 1:
        data = data[0]
    if isinstance(data, str | os.PathLike) and (dialect := find_dialect(os.fspath(data))):
        return read_database(dialect, table)
    if file_set := _find_file_set(data):
        return file_set.read_tables(table, person, encoding)
    if table:
        raise UserError(
            "`table=` chooses among the tables of a database or a directory, and the data is a "
            "single table. Omit it."
        )
    single = _read_single_source(data, person, encoding)
    return {single.name or _DEFAULT_NAME: single}


def is_database(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and find_dialect(os.fspath(data)) is not None


def _is_path_list(data: Any) -> bool:
    is_list = isinstance(data, list | tuple) and bool(data)
    return is_list and all(isinstance(item, str | os.PathLike) for item in data)


def _find_file_set(data: Any) -> FileSet | None:
    if _is_path_list(data):
        return FileSet.from_files(_list_files(data))
    if not isinstance(data, str | os.PathLike) or data == STANDARD_INPUT:
        return None
    if (path := Path(data).expanduser()).is_dir():
        return FileSet.from_directory(path)
    return None if path.exists() else FileSet.from_pattern(path)


def _list_files(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    file_sets = ((_find_file_set(Path(path)), Path(path).expanduser()) for path in paths)
    return [file for files, path in file_sets for file in (files.files if files else [path])]


def _read_single_source(data: Any, person: str | None, encoding: str | None) -> Table:
    if isinstance(data, str) and data == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise UserError("The data '-' means standard input, but nothing is piped to it.")
        return _read_pipe(sys.stdin.buffer, "standard input", person, encoding)
    if isinstance(data, str | os.PathLike):
        if (path := Path(data).expanduser()).is_file():
            return read_file(path, person, encoding)
        with translate_read_errors(str(path)):
            if not (path.is_fifo() or path.is_socket()):
                raise UserError("It is a device. Name a file, or pipe the table to '-'.")
            pipe = path.open("rb")
        with pipe:
            return _read_pipe(pipe, str(path), person, encoding)
    is_frame = isinstance(data, pl.DataFrame) or hasattr(data, "iloc")
    if hasattr(data, "__arrow_c_stream__") and not (is_frame or hasattr(data, "rename_columns")):
        from incrowd.io.arrow_streams import read_arrow_stream

        return read_arrow_stream(data)
    return read_frame(data)


def _read_pipe(pipe: IO[bytes], label: str, person: str | None, encoding: str | None) -> Table:
    path, file = copy_to_temporary_file(pipe)
    table = read_file(path, person, encoding, label)
    return replace(
        table, path=None, files=(), name=_DEFAULT_NAME, is_portable=False, close=file.close
    )


def _require_rows(table: Table) -> None:
    batches = table.select(table.columns[:1]).batches()
    if not (table.has_rows() if table.has_rows else any(batch.height for batch in batches)):
        raise UserError(f"{table.path or 'The table'} is empty: it has a header but no rows.")
