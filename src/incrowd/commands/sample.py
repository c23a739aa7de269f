"""`sample`: more rows from a release, at no further privacy cost."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from incrowd import progress
from incrowd.blocks import Block
from incrowd.commands.options import (
    Argument,
    OutputPath,
    RequiredFlag,
)
from incrowd.commands.output import validate_output_path, write_atomically
from incrowd.commands.results import WithRows
from incrowd.commands.signatures import command
from incrowd.commands.table_files import concatenate_tables, save_tables
from incrowd.core.backends.local import map_in_order
from incrowd.errors import UserError, require_range, require_seed
from incrowd.io.write import CountedBatches, validate_output_format, write_table
from incrowd.release.certificate import CERTIFICATE_FILE
from incrowd.release.serialization import GENERATOR_FILE, StoredDatabase, parse_generator

MAX_ROWS = 2**30
_INSIDE_RELEASE = "A release must stay as its certificate lists it. Write outside it."


@dataclass(frozen=True, repr=False)
class Sample(WithRows):
    rows: int
    path: Path | None
    _rows: Callable[[], pl.DataFrame | dict[str, pl.DataFrame]]

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "out": self.path and str(self.path)}

    def blocks(self) -> list[Block]:
        where = f", written to {self.path}" if self.path else ""
        return [f"{self.rows:,} synthetic rows{where}. They cost no further privacy."]


@command
def sample(
    release: Argument[str | Path],
    out: RequiredFlag[OutputPath] = None,
    *,
    rows: int | None = None,
    where: str | None = None,
    format: str | None = None,
    seed: int | None = None,
    force: bool = False,
) -> Sample:
    """Draw more rows from a release, at no further privacy cost.

    Args:
        release: A directory that `share` wrote.
        out: The file to write. Its extension sets the format. For related tables, a directory.
        rows: The number of rows. By default, as many as the release has. For related tables, the
            number of people.
        where: A SQL condition that every row meets, such as "churn = 'yes' AND age < 30".
        format: The format of related tables: csv (the default) or parquet.
    """
    stored = Path(release) / GENERATOR_FILE
    try:
        content = stored.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read {stored}: {error.strerror}. Name a directory that `incrowd share` wrote."
        ) from error
    _check_generator(content, Path(release) / CERTIFICATE_FILE)
    source = parse_generator(content)
    if not isinstance(where, str | None):
        raise UserError(f'`where=` takes SQL as text, such as "amount > 0", not {where!r}.')
    if isinstance(source, StoredDatabase):
        return _sample_tables(source, stored.parent, out, rows, where, format, seed, force)
    if format:
        raise UserError(f"`format=` applies to related tables. End `out=` in .{format}.")
    rows = require_rows(source.rows if rows is None else rows)
    require_seed(seed)
    seed = int(np.random.default_rng(seed).integers(2**63))
    draw = partial(source.batches, rows, seed)
    if where is not None:
        from incrowd.release.conditional import draw_matching_rows  # sqlglot is slow to import

        draw = partial(draw_matching_rows, source, where, rows, seed)
    drawn = CountedBatches(draw(map_in_order))
    if out:
        validate_output_format(out, rows)
        if Path(out).resolve().parent == stored.resolve().parent:
            raise UserError(_INSIDE_RELEASE)
        validate_output_path(Path(out), force, [stored])
        with write_atomically(Path(out), force) as draft, progress.show_progress():
            write_table(drawn, draft, source.column_formats)
        return Sample(drawn.rows, Path(out), lambda: pl.concat(draw()))
    frame = pl.concat(drawn)
    return Sample(frame.height, None, lambda: frame)


def _sample_tables(
    source: StoredDatabase,
    release: Path,
    out: OutputPath,
    people: int | None,
    where: str | None,
    format: str | None,
    seed: int | None,
    force: bool,
) -> Sample:
    require_seed(seed)
    seed = int(np.random.default_rng(seed).integers(2**63))
    people = require_rows(source.people if people is None else people)
    draw = partial(source.batches, people, seed)
    if where is not None:
        from incrowd.release.conditional import draw_matching_people

        draw = partial(draw_matching_people, source, where, people, seed)
    if not out:
        tables = concatenate_tables(draw(map_in_order))
        return Sample(sum(map(len, tables.values())), None, lambda: tables)
    if Path(out).resolve().is_relative_to(release.resolve()):
        raise UserError(_INSIDE_RELEASE)
    row_counts = save_tables(
        draw(map_in_order), source.table_names, Path(out), format, force, source.column_formats
    )
    return Sample(sum(row_counts.values()), Path(out), lambda: concatenate_tables(draw()))


def _check_generator(content: bytes, certificate_path: Path) -> None:
    """A generator that was stored without its certificate has nothing to be checked against."""
    if not certificate_path.exists():
        return
    try:
        expected = json.loads(certificate_path.read_bytes())["files"][GENERATOR_FILE]
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        expected = None
    if hashlib.sha256(content).hexdigest() != expected:
        raise UserError(
            f"{GENERATOR_FILE} does not match {certificate_path}: one of them is damaged or was "
            "changed. Get a fresh copy of the release."
        )


def require_rows(rows: int) -> int:
    require_range(rows, 1, MAX_ROWS, "`rows=`")
    return int(rows)
