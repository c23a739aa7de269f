"""Fit the model of one table, stage by stage, given a synthetic sample of its parents."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from incrowd import progress
from incrowd.core.session import PrivateSession
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import cut, field, lag, per_person, position
from incrowd.spec.queries import Axis
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.marginal.fit import ChainModel
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.marginal.mechanism import MarginalConfig, learn_chain
from incrowd.synthesis.notes import Shortfall
from incrowd.synthesis.relational.clock import GAP
from incrowd.synthesis.relational.dynamics import build_varying_columns, fit_process
from incrowd.synthesis.relational.fit_clock import fit_clock
from incrowd.synthesis.relational.fit_events import find_structural_zeros, fit_events
from incrowd.synthesis.relational.prepare import Lineage, PreparedTable, is_date
from incrowd.synthesis.relational.table import (
    IS_LAST,
    POSITION,
    POSITION_EDGES,
    PREVIOUS,
    TableModel,
)
from incrowd.synthesis.relational.window import ClockLayout, measure_clock

# Each stage's part of the budget. That of a chain or of the process is for each of its columns.
_START_WEIGHT, _GAPS_WEIGHT, _CLOCK_WEIGHT, _CALENDAR_WEIGHT = 1.0, 0.8, 1.6, 0.8
_CHAIN_WEIGHT, _FIXED_WEIGHT, _PROCESS_WEIGHT = 1.0, 0.7, 0.9
_EVENT_BIT_WEIGHT, _MAX_EVENT_BITS = 1.3, 2.5  # in the logarithm of the number of types
_NARROW_COLUMNS = 4  # in a wider table, the weights of events and times grow with its width
_ZEROS_SHARE = 0.2  # of the chain's
_PARTICLE_COUNT = 40_000


@dataclass(frozen=True)
class FittedTable:
    model: TableModel
    encodings: Mapping[str, Encoding]  # of the released columns, and of the numbers of children
    shortfalls: list[Shortfall]


def fit_child_table(context: SynthesisContext, lineage: Lineage) -> FittedTable:
    """Spends at most the budget of the context's session."""
    table = PreparedTable(context, lineage)
    fit = _TableFit(table)
    layout = fit.measure_clock(table.time) if table.time else None
    groups = fit.fit_groups(layout)
    if table.event:
        fit.fit_events(table.event)
    if layout:
        fit.fit_clock(layout, groups)
    shortfalls = fit.fit_varying() if table.varying else []
    return FittedTable(fit.model, table.released, table.shortfalls + shortfalls)


class _TableFit:
    """Each stage adds to `model`, draws its variables for `cohort`, and adds them to `given`."""

    def __init__(self, table: PreparedTable) -> None:
        self.table, self.session, self.siblings = table, table.session, table.siblings
        self.cohort, self.given = table.cohort, list(table.given)
        self.model = TableModel(
            table.ancestors,
            (),
            (),
            differenced=table.differenced,
            group_relations=table.group_relations,
            row_relations=table.row_relations,
        )
        has_time, fixed, varying = table.time is not None, len(table.fixed), len(table.varying)
        scale = max((fixed + varying + bool(table.event)) / _NARROW_COLUMNS, 1) ** 0.5
        has_gaps = has_time and table.has_siblings
        event_bits = math.log2(table.encodings[table.event].size) if table.event else 0
        self.weights = {  # of the stages that have not run
            "start": scale * (_START_WEIGHT * has_time + _GAPS_WEIGHT * has_gaps),
            "groups": _FIXED_WEIGHT * (fixed + has_time) * (fixed + has_time + len(self.given) > 1),
            "events": scale * _EVENT_BIT_WEIGHT * min(event_bits, _MAX_EVENT_BITS),
            "clock": scale * (_CALENDAR_WEIGHT * has_time + _CLOCK_WEIGHT * has_gaps),
            "chain": _CHAIN_WEIGHT * varying,
            "process": _PROCESS_WEIGHT * varying**0.75,
        }

    def allocate(self, stage: str) -> PrivateSession:
        """The stage's part of what is left, so that an earlier stage's savings are not lost."""
        total = sum(self.weights.values()) or 1
        return self.session.allocate(self.session.budget.rho_left * self.weights.pop(stage) / total)

    def add_given(self, name: str, axis: Axis, order: Encoding | int = 0) -> None:
        self.given.append(self.table.build_context(name, axis, self.cohort, order))

    def measure_clock(self, time: str) -> ClockLayout:
        table = self.table
        shared = {n: e for n, e in table.released.items() if n != time and n in table.shared}
        anchors = {name: (e, e.value) for name, e in shared.items()}
        anchors |= {name: (a.encoding, a.value) for name, a in table.lineage.ancestors.items()}
        dates = {n: (e, x) for n, (e, x) in anchors.items() if isinstance(e, Bins) and is_date(e)}
        encoding, declared = table.encodings[time], table.context.schema[time]
        assert isinstance(encoding, Bins)
        session, has_gaps = self.allocate("start"), table.has_siblings
        layout = measure_clock(
            session, self.siblings, encoding, declared, dates, table.person_count, has_gaps
        )
        self.siblings = layout.siblings
        return layout

    def fit_groups(self, layout: ClockLayout | None) -> pl.DataFrame:
        table, lineage = self.table, self.table.lineage
        variables = [*map(table.build_variable, table.fixed), *([layout.start] if layout else [])]
        session = self.allocate("groups")
        if variables:
            links = self.learn_chain(
                session, variables, [lineage.size_column, *lineage.counts]
            ).links
            fixed = tuple(table.encodings[name] for name in table.fixed)
            self.model = replace(self.model, fixed=fixed, links=links)
        groups, self.cohort = self.model.draw_groups(lineage.parents, self.session.rng)
        for variable in variables:
            self.add_given(variable.name, variable.axis, variable.ordered)
        if table.has_siblings:
            positions, size = cut(position(), POSITION_EDGES), len(POSITION_EDGES) + 1
            is_last = (position() + 1).equals(per_person("count"))
            self.siblings = self.siblings.derive({POSITION: positions, IS_LAST: is_last})
            self.add_given(POSITION, Axis(field(POSITION), size), size)
            self.add_given(IS_LAST, Axis(field(IS_LAST), 2))
        return groups

    def fit_events(self, name: str) -> None:
        progress.report_progress("Measuring the sequences of events")
        encoding, variable = self.table.encodings[name], self.table.build_variable(name)
        contexts, session = [v for v in self.given if v.name != IS_LAST], self.allocate("events")
        events = fit_events(session, self.siblings, self.cohort, encoding, variable, contexts)
        self.model = replace(self.model, events=events)
        self.cohort = self.model.draw_events(self.cohort, self.session.rng)[0]
        self.siblings = self.siblings.derive(
            {PREVIOUS: lag(variable.axis.code).fill(encoding.size)}
        )
        self.add_given(name, variable.axis, encoding)
        self.add_given(PREVIOUS, Axis(field(PREVIOUS), encoding.size + 1))

    def fit_clock(self, layout: ClockLayout, groups: pl.DataFrame) -> None:
        progress.report_progress("Measuring when events occur")
        event = self.model.events.encoding if self.model.events else None
        contexts = [variable for variable in self.given if variable.name != self.table.event]
        layout, session = replace(layout, siblings=self.siblings), self.allocate("clock")
        clock = fit_clock(session, layout, groups, self.cohort, event, contexts)
        self.model, time = replace(self.model, clock=clock), clock.encoding
        self.cohort = self.model.draw_times(groups, self.cohort, self.session.rng)[0]
        self.add_given(time.name, time.axis_of(field(time.name)), time)
        self.add_given(GAP, replace(clock.gaps, has_missing=True).axis_of(field(GAP)), clock.gaps)

    def fit_varying(self) -> list[Shortfall]:
        table, zeros = self.table, {}
        signal = table.person_count * (2 * self.session.budget.rho_left) ** 0.5
        session, variables = self.allocate("chain"), list(map(table.build_variable, table.varying))
        for event in (variable for variable in self.given if variable.name == table.event):
            encodings, rho = (
                [table.encodings[n] for n in table.varying],
                _ZEROS_SHARE * session.budget.rho,
            )
            zeros = find_structural_zeros(session, self.siblings, event, encodings, variables, rho)
        chain = self.learn_chain(session, variables, [table.lineage.size_column, table.event])
        links = [replace(x, factors=x.factors + zeros.get(x.column, ())) for x in chain.links]

        progress.report_progress("Measuring how rows depend on each other")
        columns = build_varying_columns(
            table.encodings, links, chain.shares, signal, table.differenced
        )
        session = self.allocate("process")
        dynamics = fit_process(session, self.siblings, columns, self.cohort, table.person_count)
        self.model = replace(self.model, varying=dynamics.columns, process=dynamics.process)
        return [
            s for s in dynamics.shortfalls if table.encodings[s.column] is table.released[s.column]
        ]

    def learn_chain(
        self, session: PrivateSession, variables: list[ChainVariable], linked: Sequence[str | None]
    ) -> ChainModel:
        """The chain of `variables` given those before. Each is measured with all of `linked`."""
        weights = self.cohort.weights / self.cohort.weights.sum()
        rows = self.session.rng.choice(len(weights), _PARTICLE_COUNT, p=weights)
        given = [variable for variable in self.given if variable.size > 1]
        last = [v for v in variables if v.name in self.table.context.config.targets]
        config = MarginalConfig(
            [given, [v for v in variables if v not in last], *([target] for target in last)],
            [target.name for target in last],
            linked=[(name, variable.name) for name in linked if name for variable in variables],
            view=self.siblings.view,
            given={variable.name: self.cohort.codes[variable.name][rows] for variable in given},
        )
        return learn_chain(session, config, session.budget.rho_left)
