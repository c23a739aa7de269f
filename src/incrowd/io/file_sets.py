"""A directory, a glob or a list of files: the parts of one table, or several related tables."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import polars as pl

from incrowd.errors import UserError
from incrowd.io import cells
from incrowd.io.files import (
    get_table_name,
    is_parquet,
    parse_partitions,
    read_file,
    read_parquet_files,
    translate_read_errors,
)
from incrowd.io.table import Projection, Table
from incrowd.io.table_names import TableNames, choose_tables

_TABLE_FILE = re.compile(
    r"(?i).*\.(?:[ct]sv(?:\.\w+)?|xlsx|feather|arrow|z?sav|dta|sas7bdat|xpt|parquet)"
)
_RELEASE_FILE, _REPORT_FILE = "certificate.json", "report.json"  # they mark incrowd's own output
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class FileSet:
    files: Sequence[Path]
    root: Path  # a directory above all of them
    path: Path  # the directory or pattern that the user gave

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Its table files, without the bookkeeping files that Spark and others leave."""
        with translate_read_errors(str(directory)):
            files = list(_walk_directory(directory))
            tables = [f for f in files if _TABLE_FILE.fullmatch(f.name) or is_parquet(f)]
            if not (tables := tables or [f for f in files if ".txt" in f.suffixes]):
                raise UserError("The directory holds no Parquet or CSV files. Name one file.")
        return cls(tables, directory, directory)

    @classmethod
    def from_pattern(cls, pattern: Path) -> Self:
        matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 - it may be absolute
        files = [path for path in sorted(map(Path, matches)) if path.is_file()]
        if not files:
            raise UserError(f"There is no file or directory {pattern}. Check the name.")
        root = next(parent for parent in pattern.parents if not re.search(r"[*?[]", str(parent)))
        return cls(files, root, pattern)

    @classmethod
    def from_files(cls, files: Sequence[Path]) -> Self:
        files = list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))  # noqa: PTH100
        root = Path(os.path.commonpath([file.parent for file in files]))
        return cls(files, root, root)

    def read_tables(
        self, names: TableNames, person: str | None, encoding: str | None
    ) -> dict[str, Table]:
        """Files with the same columns are one table, unless `names` lists them."""
        entries = self._group_by_entry()
        series = _group_series(entries)
        if names:
            chosen = choose_tables(names, list(series), str(self.path), aliases=entries)
            series = {name: entries.get(name) or series[name] for name in chosen}
        tables = {name: self._read_parts(files, person, encoding) for name, files in series.items()}
        layouts = {frozenset(_get_fixed_columns(table)) for table in tables.values()}
        if len(layouts) < len(tables) and not names:
            tables = {
                self.root.resolve().name or "table": self._read_parts(self.files, person, encoding)
            }
        return {name: replace(table, name=name) for name, table in tables.items()}

    def _group_by_entry(self) -> dict[str, list[Path]]:
        """The files of each file or subdirectory of `root`, by its name without suffixes."""
        entries = defaultdict(list)
        for file in self.files:
            entries[get_table_name(Path(file.relative_to(self.root).parts[0]))].append(file)
        return dict(entries)

    def _read_parts(self, files: Sequence[Path], person: str | None, encoding: str | None) -> Table:
        if len(files) == 1 and not parse_partitions(files[0], self.root):
            return read_file(files[0], person, encoding)
        if all(map(is_parquet, files)):
            return replace(read_parquet_files(files, self.root), path=self.path)
        # Spark writes a file of no bytes for a partition with no rows.
        files = [file for file in files if file.stat().st_size] or files
        parts = [(read_file(f, person, encoding), parse_partitions(f, self.root)) for f in files]
        return replace(_concatenate_parts(parts), path=self.path, files=tuple(files))


def _group_series(entries: Mapping[str, list[Path]]) -> dict[str, list[Path]]:
    """sales_2023 and sales_2024 are parts of the table `sales`, as shop=a and shop=b of `shop`."""
    by_prefix = defaultdict(list)
    for name in entries:
        by_prefix[re.sub(r"[\W_]*[\d=].*", "", name)].append(name)
    return {
        prefix if prefix and len(names) > 1 else names[0]: [f for n in names for f in entries[n]]
        for prefix, names in by_prefix.items()
    }


def _walk_directory(directory: Path) -> Iterator[Path]:
    if (directory / "_delta_log").is_dir():
        raise UserError("A Delta table's directory also holds deleted rows. Export it to Parquet.")
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith(("_", ".", "~$")):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir(follow_symlinks=False) and not any(
            (entry / name).exists() for name in (_RELEASE_FILE, _REPORT_FILE)
        ):
            yield from _walk_directory(entry)


def _get_fixed_columns(table: Table) -> tuple[str, ...]:
    """Optional columns depend on the rows, so they must not decide whether files match."""
    return table.optional.fixed if table.optional else table.columns


def _concatenate_parts(parts: Sequence[tuple[Table, dict[str, str]]]) -> Table:
    """Each part is a file's table and its partition keys. Columns are matched by name, as text."""
    first, first_keys = parts[0]
    columns = tuple(dict.fromkeys([*_get_fixed_columns(first), *first_keys]))
    if not _get_fixed_columns(first):
        raise UserError(f"{first.path} is one of several JSON files. Join them into one file.")
    for table, keys in parts:
        if differences := {*_get_fixed_columns(table), *keys} ^ set(columns):
            raise UserError(
                f"{first.path} and {table.path} differ in their columns: only one has "
                f"{min(differences)!r}. Choose the files of one table with a pattern such as "
                "'sales_*.csv', or list related tables in `table=`."
            )
        if table.separator != first.separator:
            raise UserError(
                f"{first.path} and {table.path} differ in their format or separator, so their "
                "numbers may be written differently too. Save them in one format."
            )

    def read_columns(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for table, keys in parts:
            constants = [
                pl.lit(None if value == _NULL_PARTITION else unquote(value), pl.String).alias(key)
                for key, value in keys.items()
                if key not in table.columns
            ]
            stored = [name for name in names if name in table.columns] or table.columns[:1]
            for batch in table.select(stored).batches():
                texts = (cells.to_text(column) for column in batch if column.dtype != pl.String)
                yield batch.with_columns(*texts, *constants).select(names)

    return Table(
        Projection(read_columns, columns),
        columns,
        separator=first.separator,
        is_portable=first.is_portable,
    )
