"""Decide the role of each of a table's columns, and what is modelled in its place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from incrowd.inference.bins import make_bins
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.inference.population import PopulationEstimate
from incrowd.spec import expressions
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, per_person
from incrowd.spec.queries import Axis
from incrowd.spec.schema import ColumnSchema
from incrowd.spec.views import Derive, Sample, Sort, Where
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.heavy_tails import collect_amounts, extend_tails
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.notes import Shortfall
from incrowd.synthesis.relational.differences import DifferencedColumn, difference_slow_columns
from incrowd.synthesis.relational.fit_events import can_be_event, select_event_column
from incrowd.synthesis.relational.siblings import (
    MIN_COUNT_SKEW,
    Cohort,
    Siblings,
    find_varying_columns,
)
from incrowd.synthesis.relational.table import SIZE, TableModel
from incrowd.synthesis.relations.discovery import discover_relations, unwrap_encodings
from incrowd.synthesis.relations.generator import Relation

_MAX_COUNT = 100_000
_COUNT_WEIGHT = 0.85  # of a histogram, in columns, in dividing the budget
_STRUCTURE_COLUMNS = 4  # what siblings count for there
_FIXED_SHARE, _EVENT_CHOICE_SHARE, _RELATIONS_SHARE = 0.04, 0.015, 0.5
_MAX_SAMPLE_FRACTION = 0.7
_TAILS_SHARE = 0.5  # of which `extend_tails` takes a part
_SAMPLE_ROWS, _SAMPLE_SIGNAL = 1_000_000, 15_000  # that suffice; the latter is people over noise


@dataclass(frozen=True)
class Ancestor:
    encoding: Encoding
    value: Expr


@dataclass(frozen=True)
class Lineage:
    """A table's position in the tree of tables."""

    parents: pl.DataFrame  # synthetic ones, as `TableModel.sample` takes them
    siblings: Siblings = field(default_factory=Siblings)
    ancestors: Mapping[str, Ancestor] = field(default_factory=dict)  # their columns
    size_column: str | None = None  # the ancestor that counts the siblings
    counts: Mapping[str, Expr] = field(default_factory=dict)  # of its rows in each child table
    min_count: int = 0


class PreparedTable:
    """In `siblings`, each of `encodings` is a field: a column, a residual or a change."""

    def __init__(self, context: SynthesisContext, lineage: Lineage) -> None:
        """Spends a part of the context's budget."""
        self.context, self.lineage, self.session = context, lineage, context.session
        self.encodings, self.margins = dict(context.encodings), dict(context.margins)
        self.siblings, self.person_count = lineage.siblings, context.population.people
        self.has_siblings = bool((lineage.parents[SIZE] > 1).any())
        self._measure_counts()
        self.shortfalls = self._extend_tails()
        self._sample_people()
        self.ancestors = tuple(ancestor.encoding for ancestor in lineage.ancestors.values())
        empty = TableModel(self.ancestors, (), ())
        self.cohort = empty.draw_groups(lineage.parents, self.session.rng)[1]
        self.given = [
            self.build_context(name, a.encoding.axis_of(a.value), self.cohort, a.encoding)
            for name, a in lineage.ancestors.items()
        ]

        varying = self._find_varying()
        self.time = self._choose_time(varying)
        self.varying = [name for name in varying if name != self.time]
        self.fixed = [name for name in self.encodings if name not in (*varying, self.time)]
        self._build_view()
        self.released, self._released_margins = dict(self.encodings), dict(self.margins)
        self.shared = tuple(self.fixed)  # with those that a relation will compute
        self.event = self._choose_event()
        self.group_relations = self._discover_relations(self.fixed, ())
        given = [*self.shared, *filter(None, [self.time, self.event])]
        self.row_relations = self._discover_relations(self.varying, given)
        self.differenced = self._difference_columns()

    def build_variable(self, name: str) -> ChainVariable:
        encoding = self.encodings[name]
        variable = ChainVariable.of(encoding, self.margins[name])
        return replace(variable, axis=encoding.axis_of(expressions.field(name)))

    def build_context(
        self, name: str, axis: Axis, cohort: Cohort, order: Encoding | int = 0
    ) -> ChainVariable:
        """A variable that is drawn already, with an encoding or its number of ordered levels."""
        if not isinstance(order, int):
            order = order.ordered_size if isinstance(order, Bins) else 0
        counts = np.bincount(cohort.codes[name], cohort.weights, axis.size)
        counts *= self.person_count / cohort.person_count
        return ChainVariable(name, axis, order, OneWayMarginal(counts, counts + 1))

    def _measure_counts(self) -> None:
        counts, low = self.lineage.counts, self.lineage.min_count
        configs = {name: HistogramConfig(x, 1, low, _MAX_COUNT) for name, x in counts.items()}
        share = _COUNT_WEIGHT * len(counts) / max(2 * len(counts) + len(self.encodings), 1)
        rho = share * self.session.budget.rho_left
        view, declared = self.siblings.view, ColumnSchema(missing=False)
        for name, histogram in measure_histograms(self.session, configs, rho, view).items():
            binned = make_bins(name, ColumnFormat("integer"), histogram, declared)
            self.encodings[name], self.margins[name] = binned

    def _extend_tails(self) -> list[Shortfall]:
        amounts = collect_amounts(self.encodings, self.margins, self.context.schema)
        amounts.pop(self.context.config.time or "", None)
        for name, value in self.lineage.counts.items():
            amounts[name] = replace(amounts[name], value=value, low=0, min_skew=MIN_COUNT_SKEW)
        session, column_count = self.session, len(self.encodings)
        if self.context.encodings:
            session = session.allocate(_TAILS_SHARE * session.budget.rho_left)
            column_count += _STRUCTURE_COLUMNS * self.has_siblings + 1
        extended, shortfalls = extend_tails(
            session, amounts, max(column_count, 1), self.siblings.view
        )
        for name, column in extended.items():
            self.encodings[name], self.margins[name] = column.bins, column.margin
        return shortfalls

    def _sample_people(self) -> None:
        """Later stages read a sample of the people, if all would add time but no precision."""
        signal = self.person_count * (2 * self.session.budget.rho_left) ** 0.5
        fraction = max(_SAMPLE_ROWS / self.context.population.rows, _SAMPLE_SIGNAL / signal)
        if self.has_siblings and fraction < _MAX_SAMPLE_FRACTION:
            self.session = self.session.with_view((Sample(fraction),))
            self.person_count *= fraction
            self.margins = {
                name: OneWayMarginal(margin.counts * fraction, margin.variances * fraction**2)
                for name, margin in self.margins.items()
            }

    def _find_varying(self) -> list[str]:
        """Numbers of children always vary, and so does the column that `time=` names."""
        if not self.has_siblings:
            return []
        time, rho = self.context.config.time, _FIXED_SHARE * self.session.budget.rho_left
        values = {
            name: encoding.value
            for name, encoding in self.context.encodings.items()
            if name != time and not encoding.is_constant
        }
        has_siblings = np.bincount(self.cohort.people, self.cohort.positions) > 0
        person_count = self.person_count * float(has_siblings.mean())
        varying = find_varying_columns(self.session, values, person_count, rho, self.siblings)
        return [name for name in self.encodings if name in (*varying, time, *self.lineage.counts)]

    def _choose_time(self, varying: Sequence[str]) -> str | None:
        """The named time, or else a child's first date that is never missing."""
        named = self.context.config.time
        for name, encoding in sorted(self.encodings.items(), key=lambda item: item[0] != named):
            if not (self.ancestors and isinstance(encoding, Bins) and encoding.levels):
                continue
            is_complete = is_date(encoding) and not encoding.has_missing
            if name == named or (is_complete and (name in varying or not self.has_siblings)):
                return name
        return None

    def _build_view(self) -> None:
        """Siblings are in time order."""
        if self.time:
            time, keys = self.encodings[self.time].value, self.siblings.keys
            self.siblings = self.siblings.add_steps(Where(time > -np.inf), Sort((*keys, time)))
        values = {name: encoding.value for name, encoding in self.context.encodings.items()}
        self._derive(values | dict(self.lineage.counts))

    def _derive(self, values: Mapping[str, Expr]) -> None:
        """A group has one value of each fixed column."""
        self.siblings = self.siblings.add_steps(Derive(tuple(values.items())))
        if self.has_siblings and (fixed := [name for name in values if name in self.fixed]):
            shared = {name: per_person("max", expressions.field(name)) for name in fixed}
            self.siblings = self.siblings.derive(shared)

    def _choose_event(self) -> str | None:
        names = [name for name in self.varying if name not in self.lineage.counts]
        variables = [self.build_variable(n) for n in names if can_be_event(self.encodings[n])]
        if not variables:
            return None
        session = self.session.allocate(_EVENT_CHOICE_SHARE * self.session.budget.rho_left)
        name = select_event_column(session, self.siblings, self.cohort, variables).name
        self.varying.remove(name)
        return name

    def _discover_relations(self, names: list[str], given: Sequence[str]) -> tuple[Relation, ...]:
        """Relations that compute some of `names`, which are then removed or become residuals."""
        counts = self.lineage.counts
        free = [
            name for name in names if name not in counts and not self.encodings[name].is_constant
        ]
        inputs = {
            n: a.encoding for n, a in self.lineage.ancestors.items() if a.value == a.encoding.value
        }
        inputs |= {name: self.released[name] for name in given if name not in counts}
        if not free or len(free) + len(inputs) < 2:
            return ()
        margins = self.margins | self._released_margins | {v.name: v.margin for v in self.given}
        context = replace(
            self.context,
            session=self.session.allocate(_RELATIONS_SHARE * self.session.budget.rho_left),
            encodings=inputs | {name: self.encodings[name] for name in free},
            margins=margins,
            population=PopulationEstimate(self.person_count, self.person_count),
        )
        found = discover_relations(context, self.lineage.siblings.view, list(inputs))
        values = {}
        for name in free:
            if (encoding := found.context.encodings.get(name)) is None:
                names.remove(name)
            elif encoding is not self.encodings[name]:
                values[name], self.margins[name] = encoding.value, found.context.margins[name]
                [self.encodings[name]] = unwrap_encodings([encoding])
        if values:
            self._derive(values)
        return found.relations

    def _difference_columns(self) -> tuple[DifferencedColumn, ...]:
        names = [name for name in self.varying if self.time and name not in self.lineage.counts]
        encodings = {name: self.encodings[name] for name in names}
        slow = difference_slow_columns(self.session, self.siblings, encodings, self.margins)
        self.siblings = slow.siblings
        self.encodings.update(slow.encodings)
        self.margins.update(slow.margins)
        self.fixed += [column.first_name for column in slow.columns]
        return slow.columns


def is_date(encoding: Encoding) -> bool:
    has_values = isinstance(encoding, Bins) and bool(encoding.levels)
    return has_values and encoding.column_format.kind in ("date", "datetime")
