"""Write a typed frame, or a stream of them, in the format of the path's suffix."""

import gzip
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from queue import Queue, ShutDown
from typing import IO, Any

import polars as pl
from polars.io.plugins import register_io_source

from incrowd import progress
from incrowd.errors import UserError
from incrowd.io import formulas
from incrowd.io.dates import format_dates
from incrowd.io.dictionaries import factorize
from incrowd.io.dtypes import restore_dtype
from incrowd.io.limits import check_sheet_rows
from incrowd.spec.column_formats import ColumnFormat

Batches = Iterator[pl.DataFrame]
TEXT_FORMATS = (".csv", ".tsv", ".txt")  # in which cells have no types
_MAX_PENDING_BATCHES = 1


class CountedBatches:
    """Batches of synthetic rows. Iterating counts the `rows`, and keeps the `first` batch."""

    def __init__(self, batches: Iterable[pl.DataFrame]) -> None:
        self._batches = batches
        self.rows, self.first = 0, pl.DataFrame()

    def __iter__(self) -> Batches:
        for batch in self._batches:
            self.first = self.first if self.rows else batch
            self.rows += batch.height
            progress.report_progress(f"Drawing rows: {self.rows:,} so far")
            yield batch


def write_table(
    rows: pl.DataFrame | Iterable[pl.DataFrame],
    path: Path | str,
    column_formats: Mapping[str, ColumnFormat] | None = None,
) -> None:
    """With `column_formats`, numbers keep their decimal places, and CSV its date formats."""
    path, column_formats = Path(path), column_formats or {}
    suffix = validate_output_format(path)
    batches = (
        pl.DataFrame([_format_column(c, column_formats.get(c.name), suffix) for c in batch])
        for batch in ([rows] if isinstance(rows, pl.DataFrame) else rows)
    )
    is_compressed = path.suffix.lower() == ".gz"
    with gzip.GzipFile(path, "wb", 4, mtime=0) if is_compressed else path.open("wb") as file:
        _WRITERS[suffix](batches, file)


def validate_output_format(path: Path | str, rows: int = 0) -> str:
    """The format's suffix. Raises if `path` has none, or if the format cannot hold `rows`."""
    name = Path(path).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix or ".csv" * name.endswith(".gz")
    if suffix not in _WRITERS or name.endswith((".parquet.gz", ".xlsx.gz")):
        raise UserError(
            f"Cannot tell a format from the name {Path(path).name}. "
            f"End it in one of {', '.join(_WRITERS)}; text formats may add .gz."
        )
    if suffix == ".xlsx":
        check_sheet_rows(rows)
    return suffix


def _format_column(column: pl.Series, column_format: ColumnFormat | None, suffix: str) -> pl.Series:
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        column = column.dt.convert_time_zone("UTC")
    if column_format is None:
        return column
    if column_format.storage and suffix == ".parquet":
        return restore_dtype(_format_column(column, column_format, ""), column_format)
    if column_format.kind == "number" and column.dtype.is_float():
        return column.round(column_format.decimals) + 0.0  # the sum turns -0 into 0
    is_temporal = column_format.is_temporal and column.dtype.is_temporal()
    is_iso_date = (column.dtype, column_format.strftime_pattern) == (pl.Date, "%Y-%m-%d")
    if is_temporal and suffix in TEXT_FORMATS and not is_iso_date:
        values, codes = factorize(column)
        return format_dates(values, column_format).gather(codes)
    return column


def _write_delimited(batches: Batches, file: IO[bytes], separator: str = ",") -> None:
    for index, batch in enumerate(batches):
        formulas.escape_frame(batch).write_csv(
            text := io.BytesIO(),
            include_header=not index,
            separator=separator,
            float_scientific=False if _has_extremes(batch) else None,
            datetime_format="%Y-%m-%d %H:%M:%S%.f",
        )
        file.write(text.getbuffer())


def _has_extremes(batch: pl.DataFrame) -> bool:
    """Exponents are disabled only then, since that also writes 0.0 as the integer 0."""
    magnitudes = (column.abs() for column in batch if column.dtype.is_float())
    return any(
        ((magnitude > 0) & ~magnitude.is_between(1e-4, 1e14)).any() for magnitude in magnitudes
    )


def _write_parquet(batches: Batches, file: IO[bytes]) -> None:
    """The writer pulls batches in a thread of its own, so that this one can still take signals."""
    first, pending = next(batches), Queue[pl.DataFrame](_MAX_PENDING_BATCHES)

    def pull_batches(*_: object) -> Batches:
        with suppress(ShutDown):
            while True:
                yield pending.get()

    def run_writer() -> None:
        try:
            source = register_io_source(pull_batches, schema=first.schema)
            source.sink_parquet(file, compression="zstd", compression_level=1)
        except pl.exceptions.ComputeError as error:  # it wraps the error of a full disk
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
            raise
        finally:
            pending.shutdown()

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(run_writer)
        try:
            with suppress(ShutDown):  # the writer failed, and its result has the cause
                for batch in chain([first], batches):
                    pending.put(batch)
        finally:
            pending.shutdown()
        writer.result()


def _write_workbook(batches: Batches, file: IO[bytes]) -> None:
    from incrowd.io.xlsx_writer import write_workbook

    write_workbook(batches, file)


def _write_json_lines(batches: Batches, file: IO[bytes]) -> None:
    for batch in batches:
        file.write(batch.write_ndjson().encode())


def _write_json(batches: Batches, file: IO[bytes]) -> None:
    file.write(b"[")
    for index, batch in enumerate(batch for batch in batches if batch.height):
        records = batch.write_ndjson().rstrip("\n").replace("\n", ",\n")
        file.write((",\n" if index else "\n").encode() + records.encode())
    file.write(b"\n]\n")


_WRITERS: dict[str, Callable[[Batches, Any], None]] = {
    ".csv": _write_delimited,
    ".tsv": partial(_write_delimited, separator="\t"),
    ".txt": _write_delimited,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
    ".json": _write_json,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
