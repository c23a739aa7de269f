"""`share` for related tables."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from incrowd import progress
from incrowd.commands.database import Database
from incrowd.commands.options import Columns
from incrowd.commands.release_files import Destination, SharedRows, certify_synthesis
from incrowd.commands.runner import PrivateJob, split_names
from incrowd.commands.table_files import (
    Tables,
    concatenate_tables,
    validate_table_names,
    write_tables,
)
from incrowd.errors import UserError
from incrowd.inference.links import find_root, promote_to_root
from incrowd.io.dtypes import apply_schema, attach_dtypes
from incrowd.io.frames import convert_release
from incrowd.release.certificate import Certificate
from incrowd.release.serialization import StoredDatabase
from incrowd.spec.layout import DatabaseLayout, qualify, select_qualified
from incrowd.spec.links import describe_links, find_columns
from incrowd.synthesis.context import SynthesisConfig
from incrowd.synthesis.database.pipeline import DatabasePlan, plan_database, synthesize_database


class DatabaseOptions(NamedTuple):
    target: Columns
    time: Columns
    drop: Columns
    keep: Columns
    people: int | None


def share_database(
    job: PrivateJob, database: Database, options: DatabaseOptions, destination: Destination
) -> SharedRows:
    validate_table_names(database.headers)
    layout = database.get_layout(split_names(options.time, database.joined_columns))
    plan = _make_plan(database, layout, options)
    progress.report_progress(f"Linking {', '.join(describe_links(layout))}")
    job.load_tables(plan.read_layout, plan.public)
    if root := find_root(job.session, layout):
        plan = _make_plan(database, promote_to_root(layout, root), options)
        job.load_tables(plan.read_layout, plan.public)
    notes = job.check_links(plan.read_layout)
    synthesis = synthesize_database(job.session, plan, notes)

    sources = {
        name: apply_schema(table, database.schema.for_table(name))
        for name, table in database.source.tables.items()
    }
    formats, people = synthesis.column_formats, max(round(synthesis.people), 1)
    if destination.format == "parquet":
        dtypes = {qualify(n, c): d for n, own in sources.items() for c, d in own.dtypes.items()}
        formats = attach_dtypes(formats, dtypes, synthesis.labels)
    stored = StoredDatabase(
        synthesis.generator, options.people or people, synthesis.rows / people, formats
    )
    certificate = replace(certify_synthesis(job, synthesis), layout=synthesis.generator.layout)
    seed = int(job.session.rng.integers(2**63))
    kept: list[Tables] = []  # the first batch, or all where no file holds them

    def draw_batches() -> Iterator[Tables]:
        for batch in stored.batches(stored.people, seed, job.engine.map):
            kept.extend([batch] if not (kept and destination.output_directory) else [])
            yield batch

    def count_rows(row_counts: Mapping[str, int]) -> Certificate:
        return replace(certificate, rows=sum(row_counts.values()), tables=row_counts)

    def write_rows(directory: Path) -> Certificate:
        paths = {name: directory / f"{name}.{destination.format}" for name in stored.table_names}
        return count_rows(write_tables(draw_batches(), paths, stored.column_formats))

    def render_report() -> tuple[str, dict[str, Any]]:
        from incrowd.reporting.database import render_database_report

        return render_database_report(database.select_tables(), plan, certificate, kept[0])

    if destination.output_directory:
        certificate = destination.write_release(job, stored, write_rows)
    else:
        tables = concatenate_tables(draw_batches())
        certificate = count_rows({name: rows.height for name, rows in tables.items()})
    is_whole = sum(rows.height for batch in kept for rows in batch.values()) == certificate.rows

    def get_tables() -> dict[str, Any]:
        """A large release is drawn again, from the same seed, only if its rows are requested."""
        tables = concatenate_tables(kept if is_whole else stored.batches(stored.people, seed))
        return {
            name: convert_release(tables[name], select_qualified(formats, name), source)
            for name, source in sources.items()
        }

    return SharedRows(certificate, destination.write_report(render_report), get_tables)


def _make_plan(
    database: Database, layout: DatabaseLayout, options: DatabaseOptions
) -> DatabasePlan:
    def find_all(names: Columns, option: str) -> list[tuple[str, str]]:
        listed = split_names(names, database.joined_columns)
        return [pair for name in listed for pair in find_columns(name, database.headers, option)]

    columns = [(table.name, name) for table in layout.tables for name in table.columns]
    times = [(table.name, table.time) for table in layout.tables]
    targets, dropped = find_all(options.target, "`target=`"), find_all(options.drop, "`drop=`")
    kept = (
        columns if options.keep is None else [*find_all(options.keep, "`keep=`"), *targets, *times]
    )
    chosen = [pair for pair in columns if pair in kept and pair not in dropped]
    keys = {(t.name, name) for t in layout.tables for name in dict(t.keys)}
    keys |= {(lookup.table, lookup.key) for t in layout.tables for lookup in t.lookups}
    for pair in (pair for pair in dropped if pair in keys):
        raise UserError(
            f"`drop=` names the key {qualify(*pair)!r}, which the release needs for its links. "
            "No real key of a private table is released."
        )
    for pair in (pair for pair in targets if pair not in chosen):
        raise UserError(f"`target=` names {qualify(*pair)!r}, which is a key, public or left out.")
    config = SynthesisConfig(
        tuple(qualify(*pair) for pair in chosen),
        tuple(qualify(*pair) for pair in targets),
        time=",".join(qualify(table, time) for table, time in times if time) or None,
        left_out=tuple(qualify(*pair) for pair in (*columns, *dropped) if pair not in chosen),
    )
    public = {
        name: rows.drop(column for table, column in dropped if table == name)
        for name, rows in database.public.items()
    }
    return plan_database(layout, config, database.schema, public)
