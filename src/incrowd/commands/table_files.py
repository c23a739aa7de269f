"""Writes a stream of related tables as a directory with one file a table."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import polars as pl

from incrowd import progress
from incrowd.commands.output import validate_output_path, write_atomically
from incrowd.core.backends.local import map_in_order
from incrowd.core.backends.spill import Loader, Spill
from incrowd.core.kernels.partition import serialize_frame
from incrowd.errors import UserError, require_choice
from incrowd.io.memory import get_memory_limit
from incrowd.io.write import write_table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.layout import select_qualified

type Tables = Mapping[str, pl.DataFrame]

FORMATS = ("csv", "parquet")
_BUFFER_FRACTION = 0.25  # of the memory limit


def validate_table_names(names: Collection[str]) -> None:
    """Each becomes a file name, also where the file system ignores case."""
    folded = [name.casefold() for name in names]
    for name in names:
        if not re.fullmatch(r"\w[\w .()+-]{0,199}", name) or folded.count(name.casefold()) > 1:
            raise UserError(
                f"The table {name!r} cannot be a file name of its own. Name each table with "
                "letters, digits, spaces, - and _."
            )


def write_tables(
    batches: Iterable[Tables],
    paths: Mapping[str, Path],
    column_formats: Mapping[str, ColumnFormat] | None = None,
) -> dict[str, int]:
    """Returns each table's number of rows. `column_formats` is by qualified name."""
    loaders: dict[str, list[Loader[pl.DataFrame]]] = defaultdict(list)
    row_counts = dict.fromkeys(paths, 0)

    def write_file(name: str) -> None:
        own = select_qualified(column_formats or {}, name)
        write_table((load() for load in loaders[name]), paths[name], own)

    with closing(Spill(get_memory_limit(_BUFFER_FRACTION))) as spill:
        for batch in batches:
            for name, rows in batch.items():
                loaders[name].append(spill.keep(rows, serialize_frame, pl.read_ipc_stream))
                row_counts[name] += rows.height
            progress.report_progress(f"Drawing rows: {sum(row_counts.values()):,} so far")
        list(map_in_order(write_file, [*paths][::-1]))  # the largest tables usually come last
    return row_counts


def save_tables(
    batches: Iterable[Tables],
    names: Collection[str],
    directory: Path,
    format: str | None,
    force: bool,
    column_formats: Mapping[str, ColumnFormat] | None = None,
) -> dict[str, int]:
    """As `write_tables`, but no file appears in `directory` until all are complete."""
    format = format or ("parquet" if directory.suffix == ".parquet" else "csv")
    require_choice(format, FORMATS, "`format=`")
    validate_table_names(names)
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} already exists, and is a file. Name a directory.")
    paths = {name: directory / f"{name}.{format}" for name in names}
    for path in paths.values():
        validate_output_path(path, force)
    with ExitStack() as stack, progress.show_progress():
        drafts = {n: stack.enter_context(write_atomically(p, force)) for n, p in paths.items()}
        return write_tables(batches, drafts, column_formats)


def concatenate_tables(batches: Iterable[Tables]) -> dict[str, pl.DataFrame]:
    parts: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for batch in batches:
        for name, rows in batch.items():
            parts[name].append(rows)
    return {name: pl.concat(frames) for name, frames in parts.items()}


def describe_row_counts(row_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} in {name}" for name, count in row_counts.items())
