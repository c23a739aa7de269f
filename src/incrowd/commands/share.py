"""`share`: a private synthetic table that may leave, and a report on it that may not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from incrowd.blocks import Block
from incrowd.commands.database import refuse_single_table_options
from incrowd.commands.optional_columns import ColumnOptions
from incrowd.commands.options import (
    Argument,
    Columns,
    Data,
    OutputPath,
    PrivacyOptions,
    RequiredFlag,
)
from incrowd.commands.release_files import (
    Destination,
    SharedRows,
    certify_synthesis,
    get_internal_directory,
)
from incrowd.commands.results import WithRows
from incrowd.commands.runner import PrivateJob, open_private_job, parse_columns
from incrowd.commands.sample import require_rows
from incrowd.commands.share_database import (
    DatabaseOptions,
    share_database,
)
from incrowd.commands.signatures import command
from incrowd.commands.table_files import FORMATS, describe_row_counts
from incrowd.errors import UserError, require_choice, require_columns
from incrowd.inference.columns import IDENTIFIER
from incrowd.io.dtypes import apply_schema, attach_dtypes
from incrowd.io.frames import convert_release
from incrowd.io.write import CountedBatches, write_table
from incrowd.release.certificate import Certificate
from incrowd.release.guarantee import Guarantee
from incrowd.release.serialization import StoredGenerator
from incrowd.spec.formula import parse_formula
from incrowd.synthesis.context import SynthesisConfig
from incrowd.synthesis.pipeline import synthesize, validate_config

_ADVICE = {
    "good": "which is safe to send",
    "fair": "but its guarantee is weak at this ε: send it only with care",
    "poor": "but ε or δ is too large to protect these people: do not send it",
}
_SCHEMA_HINT = (
    "To bring back what identifies nobody, declare its kind, values or bounds in a schema; "
    "`incrowd schema` drafts one."
)


@dataclass(frozen=True, repr=False)
class Release(WithRows):
    """Holds only private output. After a dry run it holds nothing but the report's path."""

    guarantee: Guarantee
    report: Path | None
    output_directory: Path | None = None
    _certificate: Certificate | None = None
    _rows: Callable[[], Any] | None = None

    @property
    def certificate(self) -> dict[str, Any] | None:
        """The content of certificate.json."""
        return self._certificate.to_dict() if self._certificate else None

    def to_dict(self) -> dict[str, Any]:
        content = self._certificate and self._certificate.to_dict(is_for_owner=True)
        return {
            **(content or {"dry_run": True, "total": None}),
            **self.guarantee.to_dict(),
            "out": self.output_directory and str(self.output_directory),
            "report": self.report and str(self.report),
        }

    def blocks(self) -> list[Block]:
        if (certificate := self._certificate) is None:
            return [f"Dry run: nothing was released or charged. The report is {self.report}."]
        synthesis, report = certificate.synthesis, self.report
        size = f"{certificate.rows:,} synthetic rows of {len(synthesis.columns)} columns"
        if certificate.tables:
            size = f"{certificate.rows:,} rows ({describe_row_counts(certificate.tables)})"
        advice = _ADVICE[self.guarantee.grade(synthesis.people)]
        losses = [f"Left out {name!r}: {reason}." for name, reason in synthesis.dropped.items()]
        losses += certificate.describe_losses()
        return [
            f"Wrote {size} to {self.output_directory}, {advice}."
            if self.output_directory
            else f"{size}.",
            *(["\n".join(["Links:", *certificate.links])] if certificate.links else []),
            self.guarantee.describe(),
            *(["\n".join([*losses, _SCHEMA_HINT])] if losses else []),
            *synthesis.notes,
            *synthesis.estimates.get("model", {}).get("notes", ()),
            *(
                [f"Before you send it, see how useful it is in {report} (internal)."]
                if report
                else []
            ),
        ]


@command
def share(
    data: Argument[Data],
    out: RequiredFlag[OutputPath] = None,
    *,
    target: Columns = None,
    model: str | None = None,
    family: str | None = None,
    time: str | None = None,
    period: str | None = None,
    history: str | None = None,
    treatment: str | None = None,
    control: str | None = None,
    method: str = "marginal",
    architecture: str | None = None,
    rows: int | None = None,
    drop: Columns = None,
    keep: Columns = None,
    format: str = "csv",
    report: bool = True,
    series: Columns = None,
    dry_run: bool = False,
    recipient: str | None = None,
    purpose: str | None = None,
    force: bool = False,
    **privacy: Unpack[PrivacyOptions],
) -> Release:
    """Make a differentially private synthetic table, or related tables, and a report on it.

    Several files, or in Python a dict of frames, are related tables, which shared key names link.

    Args:
        out: The directory of the release. The report goes to OUT.internal. In Python it is
            optional: the rows are also the result's `data`.
        target: Spend more of the budget on what predicts these columns.
        model: A regression formula whose coefficients the rows should keep.
        time: The time column, to keep each person's history. Related tables may have one each.
        period: Sum a log by person and by day, week or month.
        history: Model the rows over time as events or as a panel. By default, noisy counts of
            the gaps between a person's rows decide.
        method: The synthesizer: marginal or gan.
        architecture: The GAN's networks: dense or conv.
        rows: The number of rows to write. By default, a noisy count of the real ones. For
            related tables, the number of people.
        drop: Columns to leave out.
        keep: Columns to release, besides those that other options name.
        format: The format of the rows: csv or parquet.
        report: Write the internal report.
        dry_run: Write only the report, and charge nothing.
    """
    require_choice(format, FORMATS, "`format=`")
    rows = None if rows is None else require_rows(rows)
    if dry_run and not (out and report):
        raise UserError(
            "`dry_run=True` writes only the report, so it needs `out=` and no `report=False`."
        )

    options = ColumnOptions([target, time, treatment, drop, keep, series], model)
    with open_private_job(
        data, "share", privacy, charged=not dry_run, column_options=options
    ) as job:
        names, person = job.table.columns, job.session.person
        paths = [job.table] if job.database is None else job.database.source.tables.values()
        destination = Destination(
            Path(out) if out and not dry_run else None,
            get_internal_directory(Path(out)) if out and report else None,
            format,
            force,
            recipient,
            purpose,
        ).validate(job, [*(table.path for table in paths), privacy.get("schema")])
        if job.database:
            refuse_single_table_options(
                model=model,
                family=family,
                period=period,
                history=history == "panel",
                treatment=treatment,
                control=control,
                method=method != "marginal",
                architecture=architecture,
                series=series,
                where=job.condition,
            )
            selection = DatabaseOptions(target, time, drop, keep, rows)
            shared = share_database(job, job.database, selection, destination)
            return _make_release(job, destination, shared, dry_run)
        require_columns([time], names, "`time=`")
        require_columns([treatment], names, "`treatment=`")
        targets = parse_columns(target, names, "`target=`")
        if model and not targets:
            targets = tuple(parse_formula(model, names, job.unit.column).outcome_columns)
        chosen = _choose_columns(job, drop, keep, [*targets, time, treatment])
        config = SynthesisConfig(
            chosen,
            targets,
            method=method,
            architecture=architecture,
            model=model,
            family=family,
            time=time,
            period=period,
            history=history,
            treatment=treatment,
            control=None if control is None else str(control),
            one_row_per_person=job.unit.one_row_per_person,
            left_out=tuple(name for name in names if name not in chosen),
        )
        plotted = parse_columns(series, config.columns, "`series=`")
        if plotted:
            from incrowd.reporting.inputs import check_series

            check_series(plotted, time)
        validate_config(config, job.schema, person)

        job.start(chosen, needs_histories=time is not None)
        person = job.session.person
        synthesis = synthesize(job.session, config, job.schema)
        if job.unit.column and not person:
            synthesis = replace(
                synthesis, dropped={job.unit.column: IDENTIFIER, **synthesis.dropped}
            )
        formats = synthesis.column_formats
        if format == "parquet":
            formats = attach_dtypes(
                formats, apply_schema(job.table, job.schema).dtypes, synthesis.labels
            )
        stored = StoredGenerator(synthesis.generator, rows or synthesis.rows, formats, person)
        shared = _write_table(job, certify_synthesis(job, synthesis), stored, destination, plotted)
        return _make_release(job, destination, shared, dry_run)


def _write_table(
    job: PrivateJob,
    certificate: Certificate,
    stored: StoredGenerator,
    destination: Destination,
    series: tuple[str, ...],
) -> SharedRows:
    seed = int(job.session.rng.integers(2**63))
    drawn = CountedBatches(stored.batches(stored.rows, seed, job.engine.map))

    def write_rows(directory: Path) -> Certificate:
        write_table(drawn, directory / f"data.{destination.format}", stored.column_formats)
        return replace(certificate, rows=drawn.rows)

    def render_report() -> tuple[str, dict[str, Any]]:
        from incrowd.reporting.share import render_share_report

        return render_share_report(job.table, job.session.person, certificate, drawn.first, series)

    if destination.output_directory:
        certificate = destination.write_release(job, stored, write_rows)
    else:
        certificate = replace(certificate, rows=sum(batch.height for batch in drawn))
    # A large release is drawn again, from the same seed, only if its rows are requested.
    is_whole = drawn.first.height == drawn.rows
    batches = [drawn.first] if is_whole else stored.batches(stored.rows, seed)
    page, formats = destination.write_report(render_report), stored.column_formats
    source = apply_schema(job.table, job.schema)
    return SharedRows(
        certificate, page, lambda: convert_release(pl.concat(batches), formats, source)
    )


def _make_release(
    job: PrivateJob, destination: Destination, shared: SharedRows, dry_run: bool
) -> Release:
    if dry_run:
        return Release(job.get_guarantee(), shared.report)
    return Release(
        job.get_guarantee(),
        shared.report,
        destination.output_directory,
        shared.certificate,
        shared.get_rows,
    )


def _choose_columns(
    job: PrivateJob, drop: Columns, keep: Columns, named: list[str | None]
) -> tuple[str, ...]:
    """The columns to release, but for the person's."""
    names = job.table.columns
    stored = [name for name, facts in job.schema.columns.items() if facts.derive is None]
    if stored and not set(stored) & set(names):
        require_columns(stored, names, "The schema")
    dropped = {*parse_columns(drop, names, "`drop=`"), job.unit.column}
    kept = {*parse_columns(keep, names, "`keep=`"), *named} if keep is not None else set(names)
    return tuple(name for name in names if name in kept and name not in dropped)
