"""Turns the model's rows into related tables: with keys, public values, rules and derivations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Ints
from incrowd.errors import Refusal
from incrowd.spec.layout import PARENT_COLUMN, DatabaseLayout, TableLayout, qualify
from incrowd.spec.rules import DerivedColumn, find_violations
from incrowd.spec.table_rules import ChildAggregate, DatabaseRules, list_sql_columns
from incrowd.synthesis.database.lookups import GROUP_COLUMN, KeyDistribution
from incrowd.synthesis.database.sharing import choose_representatives

type Tables = dict[str, pl.DataFrame]

_REPAIR_ROUNDS = 8
_MAX_REMOVED_FRACTION = 0.5


class RelationalModel(Protocol):
    def sample_tables(self, people: int, rng: np.random.Generator) -> Tables:
        """Each table's modelled columns, and `PARENT_COLUMN`."""


@dataclass(frozen=True, eq=False)
class DatabaseGenerator:
    """The layout lists only what is released: each table's `source_columns`, in their order."""

    model: RelationalModel
    rules: DatabaseRules
    public: Mapping[str, pl.DataFrame]
    key_distributions: Mapping[str, KeyDistribution]  # by the qualified column
    distinct_fractions: Mapping[str, float]  # of the copies in each shared table

    @property
    def layout(self) -> DatabaseLayout:
        return self.rules.layout

    def sample_tables(self, people: int, rng: np.random.Generator) -> Tables:
        """Every private table, with keys from 1. An implicit root has only the person's key."""
        tables = self.model.sample_tables(people, rng)
        for table in self.layout.tables:
            tables[table.name] = self._draw_lookups(table, tables[table.name], rng)
        rows = LinkedRows(self.rules, tables)
        for table in self.layout.tables:
            for check in self.rules.tables[table.name].checks:
                rows.enforce_check(table, check, rng)
        rows.add_derived_columns()
        for name, fraction in self.distinct_fractions.items():
            rows.merge_copies(self.layout[name], fraction, rng)
        return {table.name: rows.select_released(table) for table in self.layout.tables}

    def _draw_lookups(
        self, table: TableLayout, rows: pl.DataFrame, rng: np.random.Generator
    ) -> pl.DataFrame:
        for lookup in table.lookups:
            distribution = self.key_distributions[qualify(table.name, lookup.column)]
            indices = distribution.draw_rows(rows[qualify(lookup.table, GROUP_COLUMN)], rng)
            public = self.public[lookup.table]
            names = {qualify(lookup.table, name): name for name in lookup.attributes}
            names[lookup.column] = lookup.key
            rows = rows.with_columns(**{n: public[c].gather(indices) for n, c in names.items()})
        return rows


@dataclass
class LinkedRows:
    """Typed tables, in each of which `PARENT_COLUMN` is the index of the parent row."""

    rules: DatabaseRules
    tables: Tables

    def get_ancestor_rows(self, table: str, ancestor: str) -> Ints:
        return find_ancestor_rows(self.rules.layout, self.tables, table, ancestor)

    def compute_column(self, table: str, name: str) -> pl.Series:
        owner, column = self.rules.resolve_column(table, name)
        if owner != table:
            return self.compute_column(owner, column).gather(self.get_ancestor_rows(table, owner))
        if derived := self.rules.tables[table].derived.get(name):
            return derived.values(self.select_inputs(table, derived.sql))
        if aggregate := self.rules.tables[table].aggregates.get(name):
            return self._aggregate_children(table, aggregate)
        return self.tables[table][name]

    def select_inputs(self, table: str, sql: str) -> pl.DataFrame:
        inputs = {name: self.compute_column(table, name) for name in list_sql_columns(sql)}
        return self.tables[table].select(PARENT_COLUMN, **inputs)

    def find_invalid_rows(self, table: str, check: str) -> Bools:
        return find_violations(check, self.select_inputs(table, check)).to_numpy()

    def enforce_check(self, table: TableLayout, check: str, rng: np.random.Generator) -> None:
        """An invalid row takes the rule's cells from valid rows. If none fits, it is removed."""
        inputs = self.rules.list_inputs(table.name, check)
        names = sorted(name for owner, name in inputs if owner == table.name)
        for lookup in (lookup for lookup in table.lookups if lookup.column in names):
            names += [qualify(lookup.table, name) for name in lookup.attributes]
        for _ in range(_REPAIR_ROUNDS):
            is_invalid = self.find_invalid_rows(table.name, check)
            if not (names and is_invalid.any()) or is_invalid.all():
                break
            sources = np.arange(len(is_invalid))
            sources[is_invalid] = rng.choice(np.flatnonzero(~is_invalid), is_invalid.sum())
            rows = self.tables[table.name]
            self.tables[table.name] = rows.with_columns(rows[names][sources])
        is_invalid = self.find_invalid_rows(table.name, check)
        if is_invalid.sum() > max(_MAX_REMOVED_FRACTION * len(is_invalid), _REPAIR_ROUNDS):
            raise Refusal(
                f"Hardly any synthetic row of {table.name!r} meets the schema's rule {check!r}. "
                "Correct or remove it. For a column that is a formula of others, use `derive`."
            )
        self.filter_rows(table.name, ~is_invalid)

    def filter_rows(self, table: str, is_kept: Bools) -> None:
        """Remove the other rows, and their descendants."""
        self.tables[table], new_indices = self.tables[table].filter(is_kept), is_kept.cumsum() - 1
        for child in self.rules.layout.list_children(table):
            rows = self.tables[child.name]
            parents = rows[PARENT_COLUMN].to_numpy()
            indices = pl.Series(PARENT_COLUMN, new_indices[parents])
            self.tables[child.name] = rows.with_columns(indices)
            self.filter_rows(child.name, is_kept[parents])

    def add_derived_columns(self) -> None:
        self.tables = {
            table: self.tables[table].with_columns(
                self.compute_column(table, name).alias(name) for name in rules.derived
            )
            for table, rules in self.rules.tables.items()
        }

    def merge_copies(self, table: TableLayout, fraction: float, rng: np.random.Generator) -> None:
        """Keep a `fraction` of a shared table's rows, and give its parent the foreign key."""
        rows, parent = self.tables[table.name], self.tables[str(table.parent)]
        indices = np.arange(rows.height)
        values = rows.select(n for n in table.columns if n in rows.columns)
        representatives = choose_representatives(values, rows.height, fraction, rng)
        keys = np.zeros(parent.height, np.int64)
        keys[rows[PARENT_COLUMN].to_numpy()] = (representatives == indices).cumsum()[
            representatives
        ]
        foreign_keys = pl.Series(table.link, keys).replace(0, None)
        self.tables[str(table.parent)] = parent.with_columns(foreign_keys)
        self.filter_rows(table.name, representatives == indices)

    def select_released(self, table: TableLayout) -> pl.DataFrame:
        rows, keys = self.tables[table.name], dict(table.keys) or {table.name: table.name}

        def compute_key(key: str) -> pl.Series:
            if key in rows.columns:  # that of a shared table
                return rows[key]
            owners = self.get_ancestor_rows(table.name, self.rules.layout.find_key_owner(key))
            return pl.Series(owners + 1, dtype=pl.Int64)

        return pl.DataFrame(
            (compute_key(keys[name]) if name in keys else rows[name]).alias(name)
            for name in table.source_columns or keys
        )

    def _aggregate_children(self, table: str, aggregate: ChildAggregate) -> pl.Series:
        inputs = self.select_inputs(aggregate.table, aggregate.sql)
        values = DerivedColumn("value", aggregate.sql).values(inputs)
        groups = pl.DataFrame({"row": self.get_ancestor_rows(aggregate.table, table)})
        value = getattr(pl.col("value"), aggregate.function)()
        totals = groups.with_columns(values).group_by("row").agg(value)
        rows = pl.DataFrame({"row": np.arange(self.tables[table].height)})
        column = rows.join(totals, "row", "left", maintain_order="left")["value"]
        return column.fill_null(0) if aggregate.function in ("sum", "count") else column


def find_ancestor_rows(layout: DatabaseLayout, tables: Tables, table: str, ancestor: str) -> Ints:
    """For each row of `table`, the index of its row in `ancestor`, which may be `table`."""
    indices = np.arange(tables[table].height)
    while table != ancestor:
        indices, table = tables[table][PARENT_COLUMN].to_numpy()[indices], str(layout[table].parent)
    return indices
