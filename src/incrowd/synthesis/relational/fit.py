"""Fit related tables from the root down, each given a synthetic sample of its ancestors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from incrowd import progress
from incrowd.core.session import PrivateSession
from incrowd.inference.columns import InferredColumns
from incrowd.inference.population import PopulationEstimate, count_people
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import per_person
from incrowd.spec.layout import (
    INDEX_COLUMN,
    DatabaseLayout,
    TableLayout,
    get_count_column,
    qualify,
    read_integer,
)
from incrowd.spec.queries import Stack, Sum
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import RelationSummary, SynthesisConfig, SynthesisContext
from incrowd.synthesis.notes import Shortfall, describe_row_cap, describe_shortfalls
from incrowd.synthesis.pipeline import POPULATION_SHARE, compute_inference_share
from incrowd.synthesis.relational.fit_table import FittedTable, fit_child_table
from incrowd.synthesis.relational.generator import TableNode, TableTree, select_parents
from incrowd.synthesis.relational.prepare import Ancestor, Lineage
from incrowd.synthesis.relational.siblings import Siblings, choose_trial_size
from incrowd.synthesis.relational.sparse import infer_row_columns
from incrowd.synthesis.relational.table import PERSON, SIZE

_SIBLINGS_WEIGHT, _TIME_WEIGHT = 1.0, 3.0  # in columns, in dividing the budget between tables
_NAMED_WEIGHT = 2.0  # of the time and of a target, in dividing that of schema inference
_MIN_SIGNAL = 20.0  # people with rows over the noise on one column: a table with less is empty
_RESERVE_SHARE = 0.12  # at most, for the categories and codes that inference would otherwise lose
_PILOT_PEOPLE = 2_000
_COPIES_SHARE, _MIN_COPY_FRACTION = 0.005, 0.95


@dataclass
class DatabaseFit:
    generator: TableTree
    people: float
    rows: dict[str, int] = field(default_factory=dict)
    column_formats: dict[str, dict[str, ColumnFormat]] = field(default_factory=dict)
    dropped: dict[str, dict[str, str]] = field(default_factory=dict)  # with the reason
    other_fractions: dict[str, dict[str, float]] = field(default_factory=dict)
    encodings: dict[str, Mapping[str, Encoding]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    relations: tuple[RelationSummary, ...] = ()  # with qualified columns


def fit_database(
    session: PrivateSession, layout: DatabaseLayout, config: SynthesisConfig, schema: Schema
) -> DatabaseFit:
    """Spends the rest of the budget. `config.targets` are qualified by their tables."""
    rho = POPULATION_SHARE * session.budget.rho_left
    result = DatabaseFit(TableTree(()), count_people(session.for_table(layout.root.name), rho))
    weights = [_compute_weight(layout, table) for table in layout.tables]
    widths = [len(table.columns) for table in layout.tables]
    for index, table in enumerate(layout.tables):
        progress.report_progress(f"Modelling {table.name}")
        rho = session.budget.rho_left * weights[index] / (sum(weights[index:]) or 1)
        delta = session.budget.delta_left * widths[index] / (sum(widths[index:]) or 1)
        table_session = session.for_table(table.name, table.columns).allocate(rho)
        table_session.person = layout.person if table.parent else None
        targets = tuple(n for n in table.columns if qualify(table.name, n) in config.targets)
        table_config = SynthesisConfig(table.columns, targets, time=table.time)
        _add_table(result, table_session, delta, layout, table, table_config, schema)
    return result


def _compute_weight(layout: DatabaseLayout, table: TableLayout) -> float:
    structure = _SIBLINGS_WEIGHT + _TIME_WEIGHT * bool(table.time) if table.parent else 0
    return len(table.columns) + len(layout.list_children(table.name)) * 1.5 + structure


def _add_table(
    result: DatabaseFit,
    session: PrivateSession,
    delta: float,
    layout: DatabaseLayout,
    table: TableLayout,
    config: SynthesisConfig,
    schema: Schema,
) -> None:
    lineage, population = _build_lineage(result, layout, table, session.rng)
    signal = population.people * (2 * session.budget.rho_left / max(len(table.columns), 1)) ** 0.5
    inferred, copies, fitted = InferredColumns(), {}, None
    if table.parent and signal < _MIN_SIGNAL:
        result.notes += (f"Too few people have rows in {table.name!r}, so none is released.",)
    else:
        table_schema = schema.for_table(table.name)
        copies = _find_copies(session, table, lineage, population.people)
        named = (*config.targets, config.time)
        weights = {
            n: _NAMED_WEIGHT if n in named else 1.0 for n in table.columns if n not in copies
        }
        if weights:
            open_count = sum(table_schema[name].kind is None for name in weights)
            rho = session.budget.rho_left
            share = compute_inference_share(len(weights), open_count, population.people, rho)
            inferred = infer_row_columns(
                session,
                weights,
                table_schema,
                population,
                share * rho,
                delta,
                table.time,
                _RESERVE_SHARE * rho,
            )
        context = SynthesisContext(
            session, config, table_schema, population, inferred.encodings, inferred.margins
        )
        fitted = fit_child_table(context, lineage)
        result.notes += _list_notes(layout, table, fitted)
        result.relations += tuple(_qualify_relation(table, found) for found in context.relations)

    columns = tuple(name for name in table.columns if name not in inferred.dropped)
    node = TableNode(
        table.name, table.parent, columns, fitted.model if fitted else None, tuple(copies.items())
    )
    result.generator = TableTree((*result.generator.tables, node))
    result.encodings[table.name] = encodings = fitted.encodings if fitted else {}
    result.rows[table.name] = round(population.rows) if fitted else 0
    result.column_formats[table.name] = {
        name: encodings[copies.get(name, name)].column_format
        if fitted
        else ColumnFormat("category")
        for name in columns
    }
    result.dropped[table.name] = inferred.dropped
    result.other_fractions[table.name] = inferred.other_fractions


def _qualify_relation(table: TableLayout, relation: RelationSummary) -> RelationSummary:
    columns = tuple(qualify(table.name, n) if n in table.columns else n for n in relation.columns)
    return RelationSummary(relation.kind, columns, f"In {table.name!r}: {relation.description}")


def _build_lineage(
    result: DatabaseFit, layout: DatabaseLayout, table: TableLayout, rng: np.random.Generator
) -> tuple[Lineage, PopulationEstimate]:
    """Also the people who have rows in the table, as the model of its ancestors implies."""
    if table.parent and not result.rows[table.parent]:
        return Lineage(pl.DataFrame()), PopulationEstimate(0, 0)

    def draw_parents(people: int) -> pl.DataFrame:
        lineages = result.generator.draw_frames(people, rng, table.parent)[1]
        return select_parents(lineages, table.parent, table.name, people)

    pilot = draw_parents(_PILOT_PEOPLE)
    rows_per_person = max(int(pilot[SIZE].sum()), pilot.height) / _PILOT_PEOPLE
    parents = draw_parents(people := choose_trial_size(result.people, rows_per_person))
    scale, present = result.people / people, parents.filter(pl.col(SIZE) > 0)
    population = PopulationEstimate(
        scale * present[PERSON].n_unique(), scale * int(present[SIZE].sum())
    )
    children = [get_count_column(child.name) for child in layout.list_children(table.name)]
    lineage = Lineage(parents, counts={name: read_integer(name) for name in children})
    if table.parent is None:
        return lineage, population
    ancestors = [
        replace(encoding, name=qualify(ancestor.name, name))
        for ancestor in layout.list_ancestors(table.name)
        for name, encoding in result.encodings[ancestor.name].items()
    ]
    is_grandchild = table.parent != layout.root.name
    keys = (read_integer(qualify(table.parent, INDEX_COLUMN)),) * is_grandchild
    return replace(
        lineage,
        siblings=Siblings((), keys),
        ancestors={encoding.name: Ancestor(encoding, encoding.value) for encoding in ancestors},
        size_column=qualify(table.parent, get_count_column(table.name)),
    ), population


def _find_copies(
    session: PrivateSession, table: TableLayout, lineage: Lineage, person_count: float
) -> dict[str, str]:
    """The columns that state a row's number of children, such as an order's number of lines."""
    pairs = [(name, count) for name in table.columns for count in lineage.counts]
    if not pairs:
        return {}
    matches = [read_integer(name).equals(lineage.counts[count]) for name, count in pairs]
    vector = Stack(tuple(match / per_person("count") for match in matches))
    clip = (len(lineage.counts) + 1) ** 0.5
    rho = _COPIES_SHARE * session.budget.rho_left
    [noisy] = session.measure([(Sum(vector, clip), rho)], "numbers of children")
    if noisy.sigma > (1 - _MIN_COPY_FRACTION) * person_count:
        return {}
    is_copy = noisy.values > _MIN_COPY_FRACTION * person_count - noisy.sigma
    return dict(pair for pair, flag in zip(pairs, is_copy, strict=True) if flag)


def _list_notes(layout: DatabaseLayout, table: TableLayout, fitted: FittedTable) -> tuple[str, ...]:
    notes = []
    by_side = Shortfall.find_largest(fitted.shortfalls)
    for child in layout.list_children(table.name):
        counts = fitted.encodings[name := get_count_column(child.name)]
        if (shortfall := by_side.pop((name, 1), None)) and isinstance(counts, Bins):
            unit = f"for one row of {table.name!r}" if table.parent else "a person"
            notes += [(child.name, n) for n in describe_row_cap(shortfall, counts.bounds[1], unit)]
    notes += [(table.name, note) for note in describe_shortfalls(by_side.values())]
    if fitted.model.clock and (time := fitted.model.clock.encoding).has_missing:
        notes.append((table.name, f"Some real rows have no {time.name!r}; every released one has."))
    return tuple(f"In {name!r}: {note[0].lower()}{note[1:]}" for name, note in notes)
