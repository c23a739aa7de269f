"""From a session on related tables to their generator: the private part of `share` for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl

from incrowd.core.session import PrivateSession
from incrowd.errors import UserError
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Categories
from incrowd.spec.layout import DatabaseLayout, TableLayout, get_key_name, qualify
from incrowd.spec.schema import ColumnSchema, Schema
from incrowd.spec.table_rules import DatabaseRules, read_database_rules
from incrowd.synthesis.context import SynthesisConfig
from incrowd.synthesis.database.generator import DatabaseGenerator
from incrowd.synthesis.database.lookups import (
    GROUP_COLUMN,
    ROW_COLUMN,
    add_group_columns,
    measure_keys,
)
from incrowd.synthesis.database.sharing import (
    estimate_distinct_fraction,
    get_link_column,
    measure_sharing,
)
from incrowd.synthesis.pipeline import Synthesis

_LOOKUP_FRACTION = 0.04  # of the budget, for each column that refers to a public table
_MAX_LOOKUPS_FRACTION = 0.15
_SHARING_FRACTION = 0.015  # for each shared table
_UNLINKED_KEY = "the key of a table that is not above it"
_LOST_INPUT = "derived from a column that was left out"


@dataclass(frozen=True)
class DatabasePlan:
    """All that is decided before a row is read."""

    rules: DatabaseRules  # with the layout of the chosen columns
    config: SynthesisConfig  # with qualified column names
    schema: Schema
    public: Mapping[str, pl.DataFrame]  # typed, with their groups

    @property
    def modelled_layout(self) -> DatabaseLayout:
        """Without the derived columns."""
        layout, tables = self.rules.layout, []
        for table in layout.tables:
            derived = self.rules.tables[table.name].derived
            columns = tuple(name for name in table.columns if name not in derived)
            tables.append(replace(table, columns=columns))
        return replace(layout, tables=tuple(tables))

    @property
    def read_layout(self) -> DatabaseLayout:
        """What the backend reads: also shared tables' keys, and the groups of public tables."""
        layout, tables = self.modelled_layout, []
        for table in layout.tables:
            keys = [get_link_column(table)] if table.is_shared else []
            lookups = (replace(own, attributes=(GROUP_COLUMN, ROW_COLUMN)) for own in table.lookups)
            tables.append(replace(table, columns=(*table.columns, *keys), lookups=tuple(lookups)))
        return replace(layout, tables=tuple(tables))


def plan_database(
    layout: DatabaseLayout,
    config: SynthesisConfig,
    schema: Schema,
    public: Mapping[str, pl.DataFrame],
) -> DatabasePlan:
    """Refuse, before any privacy is spent, whatever needs no rows to be refused."""
    rules = read_database_rules(layout, schema, config.left_out)
    chosen = {
        (table.name, name)
        for table in layout.tables
        for name in table.columns
        if qualify(table.name, name) in config.columns
    }
    tables = []
    for table in layout.tables:
        columns = tuple(name for name in table.columns if (table.name, name) in chosen)
        derived = rules.tables[table.name].derived
        if table.time and (table.time not in columns or table.time in derived):
            raise UserError(
                f"`time=` needs the column {qualify(table.name, table.time)!r}, so it cannot be "
                "left out or derived."
            )
        lookups = tuple(lookup for lookup in table.lookups if lookup.column in columns)
        lookups = tuple(
            replace(lookup, attributes=tuple(public[lookup.table].drop(lookup.key).columns))
            for lookup in lookups
        )
        tables.append(replace(table, columns=columns, lookups=lookups))
    keys = {lookup.table: lookup.key for table in tables for lookup in table.lookups}
    grouped = {
        name: add_group_columns(rows, keys[name]) if name in keys else rows
        for name, rows in public.items()
    }
    rules = replace(rules, layout=replace(layout, tables=tuple(tables)))
    return DatabasePlan(rules, config, schema, grouped)


def synthesize_database(
    session: PrivateSession, plan: DatabasePlan, notes: tuple[str, ...] = ()
) -> Synthesis[DatabaseGenerator]:
    """Spends the whole budget. The result's column names are qualified by their tables."""
    from incrowd.synthesis.relational.fit import fit_database

    layout, config = plan.modelled_layout, plan.config
    lookups = [(table.name, lookup) for table in layout.tables for lookup in table.lookups]
    fraction = min(_LOOKUP_FRACTION, _MAX_LOOKUPS_FRACTION / max(len(lookups), 1))
    distributions = {
        qualify(table, lookup.column): measure_keys(
            session, table, lookup, plan.public[lookup.table], fraction * session.budget.rho
        )
        for table, lookup in lookups
    }
    shared = {
        table.name: measure_sharing(session, table, _SHARING_FRACTION * session.budget.rho_left)
        for table in layout.tables
        if table.is_shared
    }
    model_layout, model_schema = _replace_keys_by_groups(layout, plan)
    fit = fit_database(session, model_layout, config, model_schema)

    dropped = {qualify(t, name): why for t, own in fit.dropped.items() for name, why in own.items()}
    modelled = {(t.name, name) for t in layout.tables for name in t.columns}
    rules = plan.rules.restrict({pair for pair in modelled if qualify(*pair) not in dropped})
    tables = []
    for table in plan.rules.layout.tables:
        derived, kept = plan.rules.tables[table.name].derived, rules.tables[table.name].derived
        dropped |= {qualify(table.name, n): _LOST_INPUT for n in derived if n not in kept}
        unlinked = _list_unlinked_keys(layout, table)
        dropped |= {qualify(table.name, name): _UNLINKED_KEY for name in unlinked}
        tables.append(_keep_released(table, list(derived), {*dropped, *config.left_out}))
    released = replace(layout, tables=tuple(tables))
    public = {
        n: rows.drop(GROUP_COLUMN, ROW_COLUMN, strict=False) for n, rows in plan.public.items()
    }
    fractions = {n: estimate_distinct_fraction(*pair, fit.rows[n]) for n, pair in shared.items()}
    generator = DatabaseGenerator(
        fit.generator, DatabaseRules(released, rules.tables), public, distributions, fractions
    )
    columns = _qualify_columns(released)
    column_formats: dict[str, ColumnFormat] = _flatten(fit.column_formats, columns)
    encodings = _flatten(fit.encodings, columns)
    return Synthesis(
        generator=generator,
        rows=round(sum(fit.rows.values())),
        people=fit.people,
        config=config,
        schema=plan.schema,
        source_columns=_qualify_columns(layout),
        columns=columns,
        column_formats=column_formats,
        dropped=dropped,
        constant_columns=tuple(name for name, e in encodings.items() if e.is_constant),
        other_fractions=_flatten(fit.other_fractions, columns),
        relations=fit.relations,
        estimates={},
        model=None,
        notes=(*notes, *fit.notes, *_describe_shared_tables(released)),
        labels={
            name: encoding.labels
            for name, encoding in encodings.items()
            if isinstance(encoding, Categories)
        },
        is_private=isinstance(session, PrivateSession),
    )


def _replace_keys_by_groups(
    layout: DatabaseLayout, plan: DatabasePlan
) -> tuple[DatabaseLayout, Schema]:
    """What the model sees of each column that refers to a public table."""
    tables, declared = [], {}
    for table in layout.tables:
        groups = {lookup.column: qualify(lookup.table, GROUP_COLUMN) for lookup in table.lookups}
        tables.append(replace(table, columns=tuple(groups.get(n, n) for n in table.columns)))
        own = plan.schema.get_table(table.name)
        columns = {
            groups[lookup.column]: ColumnSchema(
                "category", values=tuple(plan.public[lookup.table][GROUP_COLUMN].unique().sort())
            )
            for lookup in table.lookups
        }
        declared[table.name] = replace(own, columns={**own.columns, **columns}, rules=())
    return replace(layout, tables=tuple(tables)), replace(plan.schema, tables=declared)


def _list_unlinked_keys(layout: DatabaseLayout, table: TableLayout) -> list[str]:
    shared = (child for child in layout.list_children(table.name) if child.is_shared)
    related = (table, *layout.list_ancestors(table.name), *shared)
    linked = {layout.person, *(get_key_name(other.name) for other in related)}
    return [column for column, key in table.keys if key not in linked]


def _keep_released(table: TableLayout, derived: list[str], hidden: set[str]) -> TableLayout:
    """A stored generator must not name a column that is not released."""
    names = dict.fromkeys([*table.source_columns, *derived])
    kept = tuple(name for name in names if qualify(table.name, name) not in hidden)
    return replace(
        table,
        source_columns=kept,
        columns=tuple(name for name in table.columns if name in kept),
        keys=tuple(pair for pair in table.keys if pair[0] in kept),
    )


def _qualify_columns(layout: DatabaseLayout) -> tuple[str, ...]:
    return tuple(qualify(t.name, name) for t in layout.tables for name in t.source_columns)


def _flatten[T](nested: Mapping[str, Mapping[str, T]], names: tuple[str, ...]) -> dict[str, T]:
    flat = {qualify(t, name): value for t, own in nested.items() for name, value in own.items()}
    return {name: value for name, value in flat.items() if name in names}


def _describe_shared_tables(layout: DatabaseLayout) -> list[str]:
    return [
        f"A row of {table.name!r} that k people share counts for each of them, so it and the rows "
        f"below it are protected as by about k times ε. Which people share a row is not kept."
        for table in layout.tables
        if table.is_shared
    ]
