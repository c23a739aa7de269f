"""`incrowd summarize`: counts, means, totals, quantiles, ratios and lifts by segment."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl

from incrowd.aggregation.config import SummaryConfig, parse_levels
from incrowd.aggregation.layout import format_tables, list_labels, list_notes
from incrowd.aggregation.ratios import list_ratio_columns, parse_ratio
from incrowd.aggregation.summary import compute_summary
from incrowd.aggregation.table import SegmentRow, SummaryTable
from incrowd.blocks import Block
from incrowd.commands.analysis_output import AnalysisOutput
from incrowd.commands.conditions import parse_condition
from incrowd.commands.optional_columns import ColumnOptions
from incrowd.commands.options import (
    Argument,
    Columns,
    Data,
    OutputPath,
    PrivacyOptions,
)
from incrowd.commands.output import validate_output_directory
from incrowd.commands.results import Result
from incrowd.commands.runner import (
    open_private_job,
    parse_columns,
    split_names,
)
from incrowd.commands.signatures import command
from incrowd.errors import UserError, require_columns
from incrowd.io.frames import convert_frame
from incrowd.io.table import FrameKind
from incrowd.release.design import load_design, serialize_design
from incrowd.release.guarantee import Guarantee
from incrowd.spec.interval import Interval

if TYPE_CHECKING:
    from incrowd.spec.reduction import Reduction


@dataclass(frozen=True, repr=False)
class Summary(Result):
    figures: SummaryTable
    guarantee: Guarantee
    frame_kind: FrameKind = "polars"
    output_directory: Path | None = None
    per_person: Mapping[str, str] = field(default_factory=dict)  # the SQL of each aggregate
    source_notes: tuple[str, ...] = ()  # on what a row is

    @property
    def notes(self) -> list[str]:
        return [*self.source_notes, *list_notes(self.figures)]

    @property
    def table(self) -> Any:
        """A row for each segment and arm, and then for all rows."""
        return convert_frame(_make_frame(self.figures), self.frame_kind)

    def to_dict(self) -> dict[str, Any]:
        config, rows = self.figures.config, self.figures.rows
        names = [one.name for part in (self.figures.outcomes, config.ratios) for one in part]
        return {
            **self.guarantee.to_dict(),
            "by": list(config.by),
            "treatment": config.treatment,
            "control": rows[0].arm,
            "per_person": dict(self.per_person),
            "weights": config.weights,
            "levels": list(config.levels),
            "outcomes": [
                {
                    "outcome": outcome.name,
                    "kind": "rate" if outcome.scale.is_rate else "mean",
                    "clipped_to": [outcome.scale.low, outcome.scale.high],
                    "clipped_people": round(outcome.clipped_people),
                    "missing_rows": round(outcome.missing_rows),
                }
                for outcome in self.figures.outcomes
            ],
            "rows_without_arm": round(self.figures.rows_without_arm),
            "rows_without_weight": round(self.figures.figures.rows_without_weight),
            "overall": [self._serialize_row(row) for row in rows if row.segment is None],
            "segments": [self._serialize_row(row) for row in rows if row.segment is not None],
            "lifts": [
                {**self._serialize_key(row), "outcome": name, **lift.to_dict()}
                for row in sorted(rows, key=lambda row: row.segment is not None)
                for name, lift in zip(names, row.lifts + row.ratio_lifts, strict=True)
                if row.arm != rows[0].arm
            ],
            "notes": self.notes,
            "design": serialize_design(self.figures.design),
        }

    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for title, table in format_tables(self.figures):
            blocks += [title, table]
        location = (
            [f"summary.csv, report.html and signoff.html are in {self.output_directory}."]
            if self.output_directory
            else []
        )
        closing = "\n".join([*self.notes, self.guarantee.describe(), *location])
        return [*blocks, closing]

    def _serialize_key(self, row: SegmentRow) -> dict[str, Any]:
        segment = dict(zip(self.figures.config.by, row.segment or (), strict=False))
        return {"segment": segment, "arm": row.arm}

    def _serialize_row(self, row: SegmentRow) -> dict[str, Any]:
        def serialize(names: Iterable[str], intervals: Iterable[Interval]) -> dict[str, Any]:
            return dict(zip(names, map(Interval.to_dict, intervals), strict=True))

        config, names = self.figures.config, [outcome.name for outcome in self.figures.outcomes]
        return self._serialize_key(row) | {
            "count": row.count.to_dict(),
            **({"people": row.people.to_dict()} if config.counts_people else {}),
            "means": serialize(names, row.means),
            "totals": serialize(names, row.totals),
            "quantiles": serialize(self.figures.quantile_names, row.quantiles),
            "ratios": serialize((ratio.name for ratio in config.ratios), row.ratios),
            "denominators": dict(zip(names, row.denominators, strict=True)),
        }


@command
def summarize(
    data: Argument[Data],
    *,
    by: Columns = None,
    mean: Columns = None,
    quantile: Columns = None,
    levels: str | float | Sequence[float] | None = None,
    ratio: str | Sequence[str] | None = None,
    per_person: str | Sequence[str] | Mapping[str, str] | None = None,
    weights: str | None = None,
    treatment: str | None = None,
    control: str | float | bool | None = None,
    bins: int | None = None,
    period: str | None = None,
    refresh: str | Path | Mapping[str, Any] | Summary | None = None,
    out: OutputPath = None,
    recipient: str | None = None,
    purpose: str | None = None,
    force: bool = False,
    **privacy: Unpack[PrivacyOptions],
) -> Summary:
    """Give private counts, means, totals, quantiles, ratios and lifts by segment.

    Args:
        by: Categories, numbers or dates that define the segments.
        mean: Columns to give a rate or a mean of, and a total.
        quantile: Numeric columns to give quantiles of, named as in amount_p50.
        levels: The levels of the quantiles, such as 0.25,0.5,0.9. Default: 0.5.
        ratio: Ratios of two columns' totals, such as revenue/orders or aov=revenue/orders.
        per_person: Reduce each person to one row first, with SQL aggregates such as
            "spend=sum(amount),orders=count(*),last=max(date)". Other options may use their names.
        weights: The column of survey weights. Rows without a positive weight are left out.
        bins: The maximum number of ranges for a number in `by=`.
        period: How to group a date in `by=`: day, week, month, quarter or year.
        refresh: An earlier result, as its directory or JSON, whose segments and bounds to keep.
        out: A directory for the table, its charts and a sign-off sheet.
    """
    output_directory = None if out is None else Path(out)
    earlier = refresh.to_dict() if isinstance(refresh, Summary) else refresh
    design = None if earlier is None else load_design(earlier)
    reduction, ratio_texts = _parse_reduction(per_person), split_names(ratio, ())
    definitions = reduction.definitions if reduction else {}
    condition = parse_condition(privacy.get("where"))
    if reduction and condition:
        reduction, privacy["where"] = reduction.take_condition(condition.sql)
    terms = [name for text in ratio_texts for r in list_ratio_columns(text, ()) for name in r[1:]]
    named = [n for o in (by, mean, quantile, treatment, weights, terms) for n in split_names(o, ())]
    sources = reduction.list_sources() if reduction else []
    options = ColumnOptions([sources, [name for name in named if name not in definitions]])
    with open_private_job(data, "summarize", privacy, column_options=options) as job:
        if reduction:
            _validate_reduction(reduction, job.session.columns, job.unit.column)
            sources = reduction.list_sources(job.session.columns)
        columns = list(dict.fromkeys([*job.session.columns, *definitions]))
        require_columns([treatment], columns, "`treatment=`")
        require_columns([weights], columns, "`weights=`")
        quantiles = parse_columns(quantile, columns, "`quantile=`")
        config = SummaryConfig(
            tuple(name for name in parse_columns(by, columns, "`by=`") if name != treatment),
            parse_columns(mean, columns, "`mean=`"),
            treatment,
            None if control is None else str(control),
            bins,
            period,
            quantiles,
            (0.5,) * bool(quantiles) if levels is None else parse_levels(levels),
            tuple(parse_ratio(text, columns) for text in ratio_texts),
            weights,
            counts_people=job.unit.column is not None,
        )
        config.validate(job.schema, job.session.person)
        if output_directory:
            validate_output_directory(
                output_directory, force, [job.table.path, privacy.get("schema")]
            )
        used = list(dict.fromkeys([*(n for n in config.columns if n not in definitions), *sources]))
        job.start(used, needs_histories=reduction is not None and not job.unit.one_row_per_person)
        job.condition = condition  # the guarantee records all of it
        result = Summary(
            compute_summary(job.session, config, job.schema, reduction, design),
            job.get_guarantee(),
            job.table.frame_kind,
            output_directory,
            definitions,
            (*_describe_rows(job.joined_table, definitions), *job.notes),
        )
        if output_directory:
            _build_output(result, used).write(job, output_directory, force, recipient, purpose)
    return result


def _parse_reduction(source: str | Sequence[str] | Mapping[str, str] | None) -> Reduction | None:
    if source is None:
        return None
    from incrowd.spec.reduction import Reduction  # only a job with SQL waits for sqlglot

    return Reduction.parse(source)


def _validate_reduction(reduction: Reduction, columns: Sequence[str], person: str | None) -> None:
    if person is None:
        raise UserError("`per_person=` needs a column that identifies the person: give `person=`.")
    if person in reduction.definitions:
        raise UserError(f"`per_person=` cannot redefine {person!r}, which identifies the person.")
    reduction.validate(columns)


def _describe_rows(table: str | None, definitions: Mapping[str, str]) -> list[str]:
    listed = ", ".join(f"{name} = {text}" for name, text in definitions.items())
    if definitions:
        return [f"Each person{f' with rows in {table!r}' * bool(table)} is one row, with {listed}."]
    return [f"The rows are those of {table!r}."] * bool(table)


def _build_output(result: Summary, columns: Sequence[str]) -> AnalysisOutput:
    from incrowd.reporting.summary import render_summary_page

    result = replace(result, guarantee=result.guarantee.omit_total())
    config = result.figures.config
    return AnalysisOutput(
        description="Summary statistics by segment.",
        columns=columns,
        options=asdict(config) | {"counts_people": None, "per_person": result.per_person},
        table_file="summary.csv",
        table=_make_frame(result.figures),
        page=render_summary_page(result.figures, [result.guarantee.describe(), *result.notes]),
        report=result.to_dict(),
    )


def _make_frame(summary: SummaryTable) -> pl.DataFrame:
    config, rows = summary.config, summary.rows
    columns: dict[str, pl.Series] = {}

    def add_column(name: str, cells: Iterable[object], dtype: type[pl.DataType]) -> None:
        while name in columns:  # a `by=` column may itself be called `count`
            name += "_"
        columns[name] = pl.Series(list(cells), dtype=dtype)

    def add_intervals(name: str, intervals: Iterable[Interval]) -> None:
        records = [interval.to_dict(name, f"{name}_") for interval in intervals]
        for key in records[0]:
            add_column(key, (record[key] for record in records), pl.Float64)

    for index, name in enumerate(config.key_columns):
        add_column(name, (list_labels(summary, row)[index] for row in rows), pl.String)
    add_intervals("count", (row.count for row in rows))
    if config.counts_people:
        add_intervals("people", (row.people for row in rows))
    for index, name in enumerate(outcome.name for outcome in summary.outcomes):
        add_intervals(f"{name}_mean", (row.means[index] for row in rows))
        add_intervals(f"{name}_total", (row.totals[index] for row in rows))
        if summary.outcomes[index].missing_rows:
            add_column(f"{name}_denominator", (row.denominators[index] for row in rows), pl.Float64)
        if config.treatment:
            add_intervals(f"{name}_lift", (row.lifts[index] for row in rows))
    for index, name in enumerate(summary.quantile_names):
        add_intervals(name, (row.quantiles[index] for row in rows))
    for index, name in enumerate(ratio.name for ratio in config.ratios):
        add_intervals(name, (row.ratios[index] for row in rows))
        if config.treatment:
            add_intervals(f"{name}_lift", (row.ratio_lifts[index] for row in rows))
    return pl.DataFrame(columns)
