"""Related tables read exactly: a sample of whole people, its types, and one summary a person."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd.arrays import Bools
from incrowd.core.backends.linked import Batch, LinkedBackend, cogroup, read_owned_rows
from incrowd.core.backends.local import GROUPING_FRACTION
from incrowd.core.budget import Budget
from incrowd.core.kernels.links import align_keys, link_rows
from incrowd.core.mechanisms import ExactNoise
from incrowd.core.session import PrivateSession
from incrowd.evaluation.aligner import TableAligner
from incrowd.io.memory import get_memory_limit
from incrowd.io.table import Table
from incrowd.spec.analysis import AnalysisConfig
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.layout import PARENT_COLUMN, DatabaseLayout, get_count_column, qualify
from incrowd.spec.schema import Schema
from incrowd.synthesis.database.generator import Tables, find_ancestor_rows
from incrowd.synthesis.database.pipeline import DatabasePlan, synthesize_database

MAX_ROWS = 500_000  # in all tables; beyond this, figures come from a sample of people
_MAX_SUMMARIZED_COLUMNS = 4  # of each table below the root


@dataclass(frozen=True)
class DatabaseSample:
    """Linked rows of whole people. Each frame has its canonical keys and `PARENT_COLUMN`."""

    layout: DatabaseLayout
    tables: Tables
    weight: float = 1.0  # the people that each one stands for

    @classmethod
    def read(cls, layout: DatabaseLayout, sources: Mapping[str, Table]) -> DatabaseSample:
        """Groups are random sets of people, so the first few are a fair sample."""
        counts: Counter[str] = Counter()

        def count_rows() -> Iterator[Batch]:
            for name, rows in read_owned_rows(layout, sources):
                counts["all"] += rows.height
                yield name, rows

        parts: dict[str, list[pl.DataFrame]] = {}
        for group in cogroup(count_rows(), layout.person, get_memory_limit(GROUPING_FRACTION)):
            for name, rows in group.items():
                parts.setdefault(name, []).append(rows)
                counts["kept"] += rows.height
            if counts["kept"] >= MAX_ROWS:
                break
        frames = {n: pl.concat(align_keys(rows, layout.person)) for n, rows in parts.items()}
        return cls(layout, link_rows(layout, frames), counts["all"] / max(counts["kept"], 1) or 1)

    @classmethod
    def from_frames(
        cls, layout: DatabaseLayout, frames: Mapping[str, pl.DataFrame]
    ) -> DatabaseSample:
        return cls.read(layout, {name: Table.of(rows) for name, rows in frames.items()})

    @property
    def people(self) -> int:
        return self.tables[self.layout.root.name].height

    def count_children(self, name: str) -> pl.Series:
        """For each row of the table's parent, its number of rows in the table."""
        height = self.tables[str(self.layout[name].parent)].height
        counts = np.bincount(self.tables[name][PARENT_COLUMN].to_numpy(), minlength=height)
        return pl.Series(get_count_column(name), counts)

    def select_columns(self, name: str, person: str | None = None) -> pl.DataFrame:
        """The table's own columns, and under the name `person` each row's person's index."""
        rows = self.tables[name].select(self.layout[name].columns)
        if person is None:
            return rows
        owners = find_ancestor_rows(self.layout, self.tables, name, self.layout.root.name)
        return pl.DataFrame([pl.Series(person, owners), *rows])

    def join_parent(self, name: str) -> pl.DataFrame:
        """The table's columns, its numbers of children, and its parent's columns."""
        columns = [*self.select_columns(name)]
        columns += [self.count_children(child.name) for child in self.layout.list_children(name)]
        if parent := self.layout[name].parent:
            indices = self.tables[name][PARENT_COLUMN]
            columns += [
                c[indices].alias(qualify(parent, c.name)) for c in self.select_columns(parent)
            ]
        return pl.DataFrame(columns)

    def summarize_people(self) -> pl.DataFrame:
        """One row a person: the root's columns, and what their rows in each table come to."""
        root, person = self.layout.root.name, PARENT_COLUMN
        summary = self.select_columns(root, person).rename(
            lambda name: name if name == person else qualify(root, name)
        )
        for table in self.layout.tables[1:]:
            rows, count = self.select_columns(table.name, person), get_count_column(table.name)
            names = sorted(table.columns, key=lambda name: name != table.time)
            aggregates = [
                pl.col(name).mean().alias(f"mean({qualify(table.name, name)})")
                if rows[name].dtype.is_numeric()
                else pl.col(name)
                .sort_by(table.time or person, maintain_order=True)
                .first()
                .alias(f"first({qualify(table.name, name)})")
                for name in names[:_MAX_SUMMARIZED_COLUMNS]
            ]
            totals = rows.group_by(person).agg(pl.len().cast(pl.Int64).alias(count), *aggregates)
            summary = summary.join(totals, person, "left", maintain_order="left")
            summary = summary.with_columns(pl.col(count).fill_null(0))
        return summary.drop(person)

    def to_sources(self, is_kept: Bools) -> dict[str, Table]:
        """The rows of some people, as tables with their original key columns."""
        root, sources = self.layout.root.name, {}
        for table in (table for table in self.layout.tables if not table.is_implicit):
            owners = find_ancestor_rows(self.layout, self.tables, table.name, root)
            rows = self.tables[table.name].filter(is_kept[owners])
            keys = {column: pl.col(key) for column, key in table.keys}
            sources[table.name] = Table.of(rows.select(*table.columns, **keys))
        return sources


class DatabaseAligner:
    """Types the columns that `compared` lists in a real sample, and in others in the same way."""

    def __init__(
        self,
        real: DatabaseSample,
        compared: Mapping[str, tuple[str, ...]],
        schema: Schema,
        released: Mapping[str, ColumnFormat] = {},
    ) -> None:
        self.aligners: dict[str, TableAligner] = {}
        for name, columns in compared.items():
            if columns and real.tables[name].height:
                formats = {
                    c: released[qualify(name, c)] for c in columns if qualify(name, c) in released
                }
                rows, config = real.tables[name].select(columns), AnalysisConfig(columns)
                own = schema.for_table(name)
                self.aligners[name] = TableAligner(rows, own, config, None, formats)
        self.real = self.read(real)

    def read(self, sample: DatabaseSample) -> DatabaseSample:
        tables, layouts = {}, []
        for table in sample.layout.tables:
            rows, aligner = sample.tables[table.name], self.aligners.get(table.name)
            typed = aligner.read(rows) if aligner else pl.DataFrame()
            tables[table.name] = pl.DataFrame([rows[PARENT_COLUMN], *typed])
            time = table.time if table.time in typed.columns else None
            layouts.append(replace(table, columns=tuple(typed.columns), time=time))
        return DatabaseSample(replace(sample.layout, tables=tuple(layouts)), tables, sample.weight)


def run_trial_database(
    sources: Mapping[str, Table], plan: DatabasePlan, budget: Budget
) -> DatabaseSample:
    """What `share` would make of `sources`. It is charged to no ledger, so is never released."""
    with closing(LinkedBackend(plan.read_layout, sources, plan.public)) as backend:
        session = PrivateSession(backend, budget, ExactNoise())
        synthesis = synthesize_database(session, plan)
    tables = synthesis.generator.sample_tables(max(round(synthesis.people), 1), session.rng)
    return read_release(synthesis.generator.layout, tables)


def read_release(layout: DatabaseLayout, tables: Mapping[str, pl.DataFrame]) -> DatabaseSample:
    """`layout` is a generator's, whose `columns` lack the derived ones that no real table has."""
    complete = (
        replace(t, columns=tuple(n for n in t.source_columns if n not in dict(t.keys)))
        for t in layout.tables
    )
    return DatabaseSample.from_frames(replace(layout, tables=tuple(complete)), tables)
