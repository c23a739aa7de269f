"""Opens one file, or the Parquet files of one table, by signature."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from incrowd.errors import UserError
from incrowd.io import statistical, workbook
from incrowd.io.compression import DECOMPRESSION_ERRORS
from incrowd.io.delimited import read_delimited
from incrowd.io.frames import describe_dictionary, read_lazy_frame
from incrowd.io.optional import SparseColumns
from incrowd.io.records import read_records
from incrowd.io.table import Projection, Table
from incrowd.io.text import TextFile

_READ_ERRORS = (OSError, UnicodeError, *DECOMPRESSION_ERRORS, pl.exceptions.PolarsError)
_SIGNATURE_SIZE = 32


def read_file(path: Path, person: str | None, encoding: str | None, label: str = "") -> Table:
    """Messages call the file `label`, or else `path`."""
    # Spark's executors have another working directory.
    open_table = partial(_open_file, path.absolute(), person, encoding)
    return replace(_open_with_label(open_table, path, label or str(path)), files=(path,))


def read_parquet_files(files: Sequence[Path], root: Path) -> Table:
    """A directory `shop=7` gives a column of text: an inferred type would depend on every row."""

    def open_table() -> Table:
        paths = [file.absolute() for file in files]
        stored = pl.scan_parquet(paths[0], glob=False, hive_partitioning=False).collect_schema()
        hive = {key: stored.get(key, pl.String()) for key in parse_partitions(files[0], root)}
        scan = pl.scan_parquet(
            paths,
            glob=False,
            hive_partitioning=bool(hive),
            hive_schema=hive or None,
            low_memory=True,
        )
        return read_lazy_frame(scan, is_file=True)

    return replace(_open_with_label(open_table, root, str(root)), files=tuple(files))


def parse_partitions(file: Path, root: Path) -> dict[str, str]:
    """The keys and values of the directories such as `shop=7` between `root` and `file`."""
    pairs = (name.partition("=") for name in file.relative_to(root).parts[:-1])
    return {key: value for key, equals, value in pairs if equals}


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or _read_signature(path).startswith(b"PAR1")


def get_table_name(path: Path) -> str:
    """`orders` for orders.csv.gz."""
    return re.sub(r"(?i)(?<=.)(?:\.[a-z][a-z0-9]*)?(?:\.(?:gz|zst|bz2|xz|zip))?$", "", path.name)


def _order_categories(table: Table, path: Path) -> Table:
    """Polars reads an ordered dictionary of another writer as an unordered one."""
    if not (names := [name for name, t in table.dtypes.items() if t.name == "Categorical"]):
        return table
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        names = [n for n in names if getattr(file.schema_arrow.field(n).type, "ordered", False)]
        if not (names and file.num_row_groups):
            return table
        first = file.read_row_group(0, names)
    return replace(
        table, dtypes={**table.dtypes, **{n: describe_dictionary(first[n]) for n in names}}
    )


def _open_file(path: Path, person: str | None, encoding: str | None) -> Table:
    signature = _read_signature(path)
    if is_parquet(path):
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        return _order_categories(read_lazy_frame(scan, is_seekable=True, is_file=True), path)
    if signature.startswith(b"ARROW1\0\0"):
        return read_lazy_frame(pl.scan_ipc(path, glob=False), is_file=True)
    if workbook.is_workbook(path):
        return workbook.read_workbook(path)
    if file_format := statistical.find_format(path, signature):
        return statistical.read_statistical_file(path, file_format, encoding)
    file = TextFile.open(path, encoding)
    start = next(file.read_blocks(256), "").lstrip()
    if "\0" in start.partition("\n")[0]:
        raise UserError("The file is not text. Save the table as CSV, Parquet, xlsx or JSON.")
    is_json = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    if is_json or start.lstrip("[ \n\t").startswith("{"):
        return read_records(file, person)
    return read_delimited(file)


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SIGNATURE_SIZE)


def _open_with_label(open_table: Callable[[], Table], path: Path, label: str) -> Table:
    translate = partial(translate_read_errors, label)

    def attach_path(table: Table) -> Table:
        def read_columns(names: Sequence[str]) -> Iterator[pl.DataFrame]:
            with translate():
                yield from table.select(names).batches()

        optional = table.optional
        if isinstance(optional, SparseColumns):
            optional = replace(optional, source=attach_path(optional.source))
        return replace(
            table,
            batches=Projection(read_columns, table.columns),
            path=path,
            name=get_table_name(path),
            optional=optional,
            has_rows=table.has_rows and translate_read_errors(label)(table.has_rows),
        )

    with translate():
        return attach_path(open_table())


@contextmanager
def translate_read_errors(label: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot read {label}. {error}") from None
    except (*_READ_ERRORS, pl.exceptions.PanicException) as error:
        # A parser's own message may quote a row.
        cause = getattr(error, "strerror", None) or (
            "It is damaged or cut short, or its parts differ in their columns"
        )
        raise UserError(f"Cannot read {label}. {cause}.") from None
