"""A table as histories: one row a person and period, and which columns never change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd import progress
from incrowd.arrays import Floats, Ints
from incrowd.inference.bins import make_bins
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import field, per_person
from incrowd.spec.queries import Axis
from incrowd.spec.schema import ColumnSchema
from incrowd.spec.values import to_typed_series
from incrowd.spec.views import Derive, Group, View, Where
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.heavy_tails import BinnedColumn, collect_amounts, extend_tails
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.notes import Shortfall
from incrowd.synthesis.panel.periods import select_periods
from incrowd.synthesis.relational.siblings import find_varying_columns

_FIXED_SHARE, _AMOUNTS_SHARE = 0.05, 0.15  # of the budget that schema inference leaves
_HISTORY_COLUMNS = 2  # what the structure of histories counts for, in dividing the budget
PERIOD = "\0period"  # no column can have this name


@dataclass(frozen=True)
class PanelColumns:
    """A panel's output columns. `times` has each period's value, or its label if categorical."""

    names: tuple[str, ...]
    person: str
    time: str | None = None
    column_format: ColumnFormat | None = None
    times: tuple[float | str, ...] = ()

    def build_frame(self, people: Ints, periods: Ints, others: Sequence[pl.Series]) -> pl.DataFrame:
        """`people` and `periods` count from 0, with each person's rows together."""
        columns = [pl.Series(self.person, people + 1, pl.Int64), *others]
        if self.time and self.column_format:
            times = pl.Series(self.time, self.times)
            if self.column_format.is_ordered:
                times = to_typed_series(self.time, times.to_numpy(), self.column_format)
            times = times == "true" if self.column_format.kind == "boolean" else times
            columns.append(times.gather(periods))
        return pl.DataFrame(columns).select(self.names)


@dataclass(frozen=True)
class Timeline:
    """In `view`, a column's value is `field(name)`. With no time, there is no `period`."""

    columns: PanelColumns
    view: View
    period: Axis | None
    presence: Floats  # noisy people in each period
    encodings: Mapping[str, Encoding]  # all but the time's
    margins: Mapping[str, OneWayMarginal]
    fixed: tuple[str, ...]

    def build_variable(self, name: str) -> ChainVariable:
        value = per_person("max", field(name)) if name in self.fixed else field(name)
        encoding = self.encodings[name]
        return replace(ChainVariable.of(encoding, self.margins[name]), axis=encoding.axis_of(value))


def build_timeline(context: SynthesisContext) -> Timeline:
    """Repeats of a person and period merge: `period=` sums amounts; else the first row stays."""
    progress.report_progress("Laying out the histories")
    session, config, rho = context.session, context.config, context.session.budget.rho_left
    encodings = {name: e for name, e in context.encodings.items() if name != config.time}
    margins = {name: context.margins[name] for name in encodings}
    values = {name: encoding.value for name, encoding in encodings.items()}
    varying = find_varying_columns(session, values, context.population.people, _FIXED_SHARE * rho)
    fixed = tuple(name for name in encodings if name not in varying)
    names = tuple(name for name in session.columns if name in (*context.encodings, session.person))
    if not config.time:
        columns, view = PanelColumns(names, session.person or ""), (Derive(tuple(values.items())),)
        return Timeline(columns, view, None, np.zeros(0), encodings, margins, fixed)

    periods = select_periods(context, rho)
    columns = PanelColumns(
        names, session.person or "", config.time, periods.column_format, periods.times
    )
    summed = {
        name: _configure_sum(amount.bins, context.population.cap)
        for name, amount in collect_amounts(encodings, margins, context.schema).items()
        if config.period and name in varying
    }
    code = periods.axis.code
    steps = (
        Where(code >= 0),
        Group((code,), tuple((name, "sum", values.pop(name)) for name in summed)),
        Derive((*values.items(), (PERIOD, code))),
    )
    for name, histogram in measure_histograms(session, summed, _AMOUNTS_SHARE * rho, steps).items():
        declared = ColumnSchema(missing=context.schema[name].missing)
        column_format = encodings[name].column_format
        encodings[name], margins[name] = make_bins(name, column_format, histogram, declared)
    period = replace(periods.axis, code=field(PERIOD))
    return Timeline(columns, steps, period, periods.presence, encodings, margins, fixed)


def extend_timeline_tails(
    context: SynthesisContext, timeline: Timeline, traits: Mapping[str, BinnedColumn]
) -> tuple[Timeline, dict[str, BinnedColumn], list[Shortfall]]:
    """The timeline and `traits`, such as the number of rows a person, with their heavy tails."""
    amounts = collect_amounts(timeline.encodings, timeline.margins, context.schema)
    for name, amount in amounts.items():
        amounts[name] = replace(amount, value=field(name))
        if context.config.period and name not in timeline.fixed:  # a sum can exceed a row's limits
            amounts[name] = replace(amounts[name], low=-np.inf, high=np.inf)
    column_count = len(timeline.encodings) + _HISTORY_COLUMNS
    extended, shortfalls = extend_tails(
        context.session, {**amounts, **traits}, column_count, timeline.view
    )
    encodings = {**timeline.encodings, **{name: extended[name].bins for name in amounts}}
    margins = {**timeline.margins, **{name: extended[name].margin for name in amounts}}
    timeline = replace(timeline, encodings=encodings, margins=margins)
    return timeline, {name: extended[name] for name in traits}, shortfalls


def _configure_sum(encoding: Bins, cap: int) -> HistogramConfig:
    """A period's sum is clamped to what `cap` rows within the column's bounds can add up to."""
    (low, high), row_count = encoding.bounds, max(cap, 2)
    low, high = min(low, low * row_count), max(high, high * row_count)
    return HistogramConfig(field(encoding.name), encoding.column_format.step, low, high)
