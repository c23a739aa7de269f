"""`incrowd attribute`: credit for conversions and revenue by channel, from an event log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from incrowd.attribution.config import METHODS, AttributionConfig, parse_methods
from incrowd.attribution.credit import attribute_log
from incrowd.attribution.figures import CAUSALITY_NOTE, CreditTable, Record, build_credit_table
from incrowd.blocks import Block
from incrowd.commands.analysis_output import AnalysisOutput
from incrowd.commands.optional_columns import ColumnOptions
from incrowd.commands.options import (
    Argument,
    Data,
    OutputPath,
    PrivacyOptions,
)
from incrowd.commands.output import validate_output_directory
from incrowd.commands.results import Result
from incrowd.commands.runner import open_private_job
from incrowd.commands.signatures import command
from incrowd.errors import UserError
from incrowd.evaluation.exact import infer_typed_frame
from incrowd.io import cells
from incrowd.io.frames import convert_frame
from incrowd.io.read import read_table
from incrowd.io.table import FrameKind
from incrowd.release.guarantee import Guarantee
from incrowd.spec.periods import Duration
from incrowd.spec.schema import Schema


@dataclass(frozen=True, repr=False)
class Attribution(Result):
    credit: CreditTable
    guarantee: Guarantee
    frame_kind: FrameKind = "polars"

    @property
    def figures(self) -> Record:
        """The JSON without the guarantee. An interval's open side is None."""
        return self.credit.to_dict()

    @property
    def table(self) -> Any:
        """A row for each method and channel."""
        return convert_frame(_make_frame(self.figures), self.frame_kind)

    def to_dict(self) -> dict[str, Any]:
        return self.figures | self.guarantee.to_dict()

    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for method in self.credit.methods:
            blocks += [METHODS[method], self.credit.format_table(method)]
        notes = [*self.credit.notes, CAUSALITY_NOTE, self.guarantee.describe()]
        return [*blocks, "\n".join(notes)]


@command
def attribute(
    data: Argument[Data],
    *,
    time: str,
    channel: str,
    conversion: str,
    method: str | Sequence[str] = "logistic",
    value: str | None = None,
    spend: Data | Mapping[str, float] | None = None,
    period: str | float | None = None,
    lookback: str | float | None = None,
    decay: str | float | None = None,
    conversion_is: str | None = None,
    conversion_is_touch: bool = False,
    trend: bool = True,
    out: OutputPath = None,
    recipient: str | None = None,
    purpose: str | None = None,
    force: bool = False,
    **privacy: Unpack[PrivacyOptions],
) -> Attribution:
    """Credit a log's conversions, and their value, to the channels that came before them.

    Args:
        time: The column with the time of each event.
        channel: The column with the channel of each touch.
        conversion: The column that is 1, true or yes where the row is a conversion.
        method: logistic, shapley, markov, last, first, linear or decay; several of them; or all.
        value: The column with the value of each conversion.
        spend: A public table of channel and spend; in Python, a mapping too.
        period: The model's period, such as 1d or 12h.
        lookback: How long a touch counts, such as 30d.
        decay: The half-life of a touch's weight, such as 7d.
        conversion_is: The word that marks a conversion.
        conversion_is_touch: Count a conversion row's channel as a touch.
        trend: Let the model's base rate change with time.
        out: A directory for the table, a page and a sign-off sheet, all private.
    """
    config = AttributionConfig(
        time,
        channel,
        conversion,
        parse_methods(method),
        value,
        _read_spend(spend),
        Duration.parse(period, "`period=`"),
        Duration.parse(lookback, "`lookback=`"),
        Duration.parse(decay, "`decay=`"),
        conversion_is,
        conversion_is_touch,
        trend,
    )
    options = ColumnOptions([time, channel, conversion, value])
    with open_private_job(data, "attribute", privacy, column_options=options) as job:
        config.validate(job.session.columns, job.session.person, job.schema)
        if out is not None:
            validate_output_directory(
                Path(out), force, [job.table.path, spend, privacy.get("schema")]
            )
        job.start([time, channel, conversion, value], needs_histories=True)
        credit = attribute_log(job.session, config, job.schema)
        result = Attribution(build_credit_table(credit), job.get_guarantee(), job.table.frame_kind)
        if out is not None:
            _build_output(result, config).write(job, Path(out), force, recipient, purpose)
    return result


def _read_spend(source: Data | Mapping[str, float] | None) -> dict[str, float]:
    """Amounts by channel; a channel's rows are added up."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        source = pl.DataFrame({"channel": list(source), "spend": map(str, source.values())})
    table = read_table(source).collect()
    by_name = {name.lower(): name for name in table.columns}
    named = [by_name[name] for name in ("channel", "spend") if name in by_name]
    if len(columns := named if len(named) == 2 else table.columns) != 2:
        raise UserError("`spend=` needs a table with the columns channel and spend.")
    amounts = infer_typed_frame(table, Schema())[0][columns[1]].cast(pl.Float64, strict=False)
    spend: dict[str, float] = {}
    for name, amount in zip(cells.to_text(table[columns[0]]), amounts, strict=True):
        spend[str(name)] = spend.get(str(name), 0.0) + (math.nan if amount is None else amount)
    return spend


def _build_output(result: Attribution, config: AttributionConfig) -> AnalysisOutput:
    from incrowd.reporting.attribution import render_attribution_page

    guarantee = result.guarantee.omit_total()
    return AnalysisOutput(
        description="The conversions credited to each channel.",
        columns=[*filter(None, (config.time, config.channel, config.conversion, config.value))],
        options={"method": result.credit.methods},
        table_file="credit.csv",
        table=_make_frame(result.figures),
        page=render_attribution_page(result.credit, guarantee.describe()),
        report=result.figures | guarantee.to_dict(),
    )


def _make_frame(data: Record) -> pl.DataFrame:
    rows = [
        {"method": m} | one for m, credit in data["methods"].items() for one in credit["channels"]
    ]
    # A column of open sides alone would have no type.
    return pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.Float64})
