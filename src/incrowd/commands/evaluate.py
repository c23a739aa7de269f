"""`incrowd.evaluate`: how useful and how risky a protected table is, whatever made it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from incrowd import progress
from incrowd.aggregation.grouping import find_arm
from incrowd.blocks import Block
from incrowd.blocks import TextTable as TableBlock
from incrowd.commands import output
from incrowd.commands.database import refuse_single_table_options
from incrowd.commands.evaluate_database import DatabaseEvaluation
from incrowd.commands.options import Argument, Columns, Data, OutputPath, SchemaSource, Tables
from incrowd.commands.results import Result, WithRows
from incrowd.commands.runner import load_schema, parse_columns
from incrowd.commands.signatures import command
from incrowd.commands.table_files import FORMATS
from incrowd.errors import UserError, require_choice, require_columns, require_companions
from incrowd.evaluation.align import SUPPRESSED
from incrowd.evaluation.aligner import TableAligner
from incrowd.evaluation.prediction.comparison import MIN_ROWS
from incrowd.evaluation.prediction.models import require_optuna
from incrowd.evaluation.prediction.profit import Prices
from incrowd.evaluation.prediction.target import Target
from incrowd.io.cells import parse_texts
from incrowd.io.read import get_only_table, is_database, read_tables
from incrowd.io.sample import RowSample, sample_table
from incrowd.io.table import Table
from incrowd.release.certificate import CERTIFICATE_FILE
from incrowd.reporting import assemble, inputs
from incrowd.reporting.document import GRADE_WORDS
from incrowd.reporting.sections.guarantee import build_left_out_section, build_no_guarantee_section
from incrowd.reporting.sections.identifiers import build_identifier_section
from incrowd.spec.analysis import AnalysisConfig
from incrowd.spec.column_formats import PANEL_PERIODS
from incrowd.spec.formula import parse_formula
from incrowd.spec.glm import check_family
from incrowd.spec.values import find_most_common


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    report: Mapping[str, Any]  # the content of report.json
    html: str
    directory: Path | None

    def to_dict(self) -> dict[str, Any]:
        return dict(self.report)

    def blocks(self) -> list[Block]:
        verdict = self.report["verdict"]
        checks = [(f["topic"], GRADE_WORDS[f["grade"]], f["text"]) for f in verdict["findings"]]
        page = f"Report: {self.directory / 'report.html'}\n" if self.directory else ""
        return [
            verdict["summary"],
            TableBlock(["check", "result", "why"], checks),
            f"{page}Internal: these are real figures. Do not send them with the data.",
        ]


@command
def evaluate(
    real: Argument[Data],
    protected: Argument[Data],
    *,
    holdout: Data = None,
    out: OutputPath = None,
    target: Columns = None,
    positive: str | float | bool | None = None,
    drop: Columns = None,
    tune: bool = False,
    cost: float | None = None,
    value: float | None = None,
    model: str | None = None,
    family: str | None = None,
    treatment: str | None = None,
    control: str | float | bool | None = None,
    reference: Data = None,
    sensitive: Columns = None,
    known: Columns = None,
    person: str | None = None,
    time: str | None = None,
    period: str | None = None,
    series: Columns = None,
    schema: SchemaSource = None,
    table: Tables = None,
    encoding: str | None = None,
    force: bool = False,
) -> Evaluation:
    """Report how useful and how risky a protected table is, whatever made it.

    Nothing here is private.

    Args:
        real: The rows that were protected. Related tables are several files, a directory or a dict.
        protected: What was made of them: a table or a release.
        holdout: Other real rows, which the protection never saw.
        out: A directory for report.html and report.json.
        target: The columns to predict.
        positive: The target's class of interest.
        drop: Columns not to compare.
        tune: Tune the forest and the network.
        cost: The cost of a contact, for the profit of targeting.
        value: The value of a conversion, for the profit of targeting.
        model: A regression formula to compare.
        reference: A protected table of other people, for the likelihood attack.
        time: The time column of a panel or a log, or those of related tables.
        period: Sum a log by day, week or month.
        table: The table to read from each input that is a database.
        encoding: The encoding of the real and the holdout file. By default it is detected.
    """
    sources = {"real": real, "protected": protected, "holdout": holdout, "reference": reference}
    related = {
        role: _read_source(data, table, encoding if role in ("real", "holdout") else None)
        for role, data in sources.items()
        if data is not None
    }
    directory = None if out is None else Path(out)
    if directory:
        paths = [schema, *(table.path for own in related.values() for table in own.values())]
        output.validate_output_directory(directory, force, paths)
    if reference is not None and holdout is None:
        raise UserError("`reference=` needs `holdout=`: an attack is judged against held-out rows.")
    if len(related["real"]) > 1 or isinstance(real, Mapping):
        refuse_single_table_options(
            positive=positive is not None,
            tune=tune,
            cost=cost,
            value=value,
            model=model,
            family=family,
            treatment=treatment,
            control=control,
            period=period,
            series=series,
        )
        stated = _read_certificate(protected)
        public = stated.get("public", {})
        evaluation = DatabaseEvaluation(
            related,
            load_schema(public.get("schema") if schema is None else schema),
            person or stated.get("person"),
            time or public.get("options", {}).get("time"),
            *(target, drop, sensitive, known),
        )
        with progress.show_progress():
            return _save_evaluation(*evaluation.render_report(), directory, force)
    tables = {role: get_only_table(own) for role, own in related.items()}
    columns, left_out = _find_shared_columns(tables, drop)
    targets = parse_columns(target, columns, "`target=`")
    control, positive = (None if label is None else str(label) for label in (control, positive))
    config = AnalysisConfig(columns, targets, model, family, time, period, treatment, control)
    _validate_options(config, person, positive, tune)
    attack = inputs.AttackConfig(
        parse_columns(sensitive, columns, "`sensitive=`"), parse_columns(known, columns, "`known=`")
    )
    series = inputs.check_series(parse_columns(series, columns, "`series=`"), time)
    prices = None if cost is None or value is None else Prices(cost, value)
    if (cost, value) != (None, None) and not (prices and len(targets) == 1):
        raise UserError("Profit needs `cost=`, `value=` and exactly one `target=`.")
    declared = replace(load_schema(schema), separator=tables["real"].separator)
    with progress.show_progress():
        samples = {role: _sample_table(role, t, columns, person) for role, t in tables.items()}
        real_rows, weight = samples.pop("real")
        aligner = TableAligner(real_rows, declared, config, person)
        _validate_labels(aligner.real, config, positive)
        inputs.require_numbers(aligner.real, series)
        identifiers = aligner.find_identifiers(weight, [*series, *attack.sensitive, *attack.known])
        overlap = aligner.measure_overlap(samples["protected"].rows, tables["real"], identifiers)
        identifier_section = build_identifier_section(aligner.real.schema, overlap)
        aligner.drop_columns(identifiers)
        frames = {"real": aligner.real}
        frames |= {role: _align_sample(role, s.rows, aligner) for role, s in samples.items()}
        if empty := [role for role, frame in frames.items() if frame.is_empty()]:
            raise UserError(f"No row of the {empty[0]} table has a person and a readable time.")
        real, protected = frames["real"], frames["protected"]
        attack = replace(attack, reference=frames.get("reference"))
        if samples["protected"].weight > 1:
            attack = replace(attack, published=aligner.read_lazily(tables["protected"]))
        # A protected panel may have been drawn with more or fewer people than the real one.
        people_ratio = real[person].n_unique() / protected[person].n_unique() if person else 1.0
        split = inputs.split_holdout(real, protected, frames.get("holdout"), person)
        report_input = inputs.ReportInput(
            real,
            protected,
            "Protected",
            split,
            config,
            declared,
            person,
            (weight, weight * people_ratio),
            series,
            positive=positive,
            prices=prices,
            tune=tune,
            test_on_protected=True,
        )
        left_out |= dict.fromkeys(identifiers, "an identifier: not compared")
        sections = [
            build_no_guarantee_section(),
            build_left_out_section(left_out, {}),
            *assemble.build_utility_sections(report_input),
            *assemble.build_risk_sections(report_input, attack),
            *filter(None, [identifier_section]),
        ]
        path = tables["protected"].path
        title = f"Evaluation of {path.name if path else 'a protected table'}"
        html, report = assemble.render_report(title, sections, report_input)
    return _save_evaluation(html, report, directory, force)


def _save_evaluation(
    html: str, report: Mapping[str, Any], directory: Path | None, force: bool
) -> Evaluation:
    if directory:
        with output.write_directory_atomically(directory, force, is_internal=True) as draft:
            output.save_report(draft, html, report)
    return Evaluation(json.loads(output.format_json(report)), html, directory)


def _read_source(data: Data, table: Tables, encoding: str | None) -> dict[str, Table]:
    """The tables of a source, of a release's directory, or of what `share` or `mask` returned."""
    if isinstance(data, WithRows):
        data = data.data
    elif isinstance(data, str | Path) and (Path(data) / CERTIFICATE_FILE).is_file():
        files = {f.stem: f for f in Path(data).iterdir() if f.suffix[1:] in FORMATS}
        data = files if len(files) > 1 else next(iter(files.values()), data)
    return read_tables(data, table=table if is_database(data) else None, encoding=encoding)


def _read_certificate(protected: Data) -> Mapping[str, Any]:
    """A release states its person, time and schema. Any other source states nothing."""
    if isinstance(protected, str | Path):
        with suppress(OSError, ValueError):
            return dict(json.loads((Path(protected) / CERTIFICATE_FILE).read_bytes()))
    return getattr(protected, "certificate", None) or {} if isinstance(protected, Result) else {}


def _find_shared_columns(
    tables: Mapping[str, Table], drop: Columns
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The columns to compare, and why each other real column is not among them."""
    real, protected = tables["real"].columns, tables["protected"].columns
    dropped = parse_columns(drop, (*real, *protected), "`drop=`")
    required = [name for name in protected if name not in dropped]
    for role, table in tables.items():
        if absent := ", ".join(repr(name) for name in required if name not in table.columns):
            raise UserError(
                f"The tables' columns don't match: the {role} table has no {absent}. Rename them, "
                f"or leave them out with `drop=`. Its columns are: {', '.join(table.columns)}."
            )
    reasons = {n: "your choice" if n in dropped else "not in the protected table" for n in real}
    columns = tuple(name for name in real if name in required)
    return columns, {name: reason for name, reason in reasons.items() if name not in columns}


def _validate_options(
    config: AnalysisConfig, person: str | None, positive: str | None, tune: bool
) -> None:
    named = {"`person=`": person, "`time=`": config.time, "`treatment=`": config.treatment}
    for option, name in named.items():
        require_columns([name], config.columns, option)
    if not set(config.columns) - {person}:
        raise UserError("No column is left to compare. Leave fewer out with `drop=`.")
    require_companions(
        (config.time, "`time=`", person and person != config.time, "`person=`, another column"),
        (config.period, "`period=`", config.time, "`time=`"),
        (config.family, "`family=`", config.model, "`model=`"),
        (config.control, "`control=`", config.treatment, "`treatment=`"),
        (config.treatment, "`treatment=`", config.targets, "`target=`"),
        (config.treatment, "`treatment=`", config.control, "`control=`"),
        (tune, "`tune=True`", config.targets, "`target=`"),
        (positive, "`positive=`", len(config.targets) == 1, "exactly one `target=`"),
    )
    if config.period:
        require_choice(config.period, PANEL_PERIODS, "`period=`")
    check_family(config.family)
    if config.model:
        parse_formula(config.model, config.columns, person)
    if tune:
        require_optuna()


def _validate_labels(real: pl.DataFrame, config: AnalysisConfig, positive: str | None) -> None:
    if positive is not None:
        Target.fit(real[config.targets[0]], positive)
    if config.treatment and config.control is not None:
        arms = find_most_common(real[config.treatment])
        require_choice(find_arm(config.control, arms) or config.control, arms, "`control=`")


def _sample_table(
    role: str, table: Table, columns: tuple[str, ...], person: str | None
) -> RowSample:
    rows, weight = sample_table(table.select(columns), inputs.MAX_ROWS, person)
    if rows.height < MIN_ROWS:
        raise UserError(f"The {role} table has {rows.height} rows; it needs {MIN_ROWS}.")
    return RowSample(rows, weight)


def _align_sample(role: str, rows: pl.DataFrame, aligner: TableAligner) -> pl.DataFrame:
    """A mask may suppress a column, but one in which no cell parses is some other column."""
    typed = aligner.read(rows)
    for column in typed:
        if not column.count() and (parse_texts(rows[column.name]) != SUPPRESSED).any():
            raise UserError(
                f"The tables' columns don't match: {column.name!r} in the {role} table cannot be "
                "read as it is in the real one. Correct it, or leave it out with `drop=`."
            )
    return typed
