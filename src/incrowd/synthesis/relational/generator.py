"""Generators of related tables and of an event log, which is a child table of a bare key."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.spec.layout import PARENT_COLUMN, get_count_column, qualify
from incrowd.synthesis.relational.table import PERSON, SIZE, TableModel

ROW_COUNT = "\0row count"  # of a person in a log
_MIN_PEOPLE = 200  # are drawn; a smaller sample is their prefix


@dataclass(frozen=True)
class TableNode:
    name: str
    parent: str | None
    columns: tuple[str, ...]  # to release
    model: TableModel | None  # None where too few people have rows, so that none is released
    copies: tuple[tuple[str, str], ...] = ()  # (column, the count of children that it equals)


@dataclass(frozen=True)
class TableTree:
    tables: tuple[TableNode, ...]  # parents before their children

    def sample_tables(self, people: int, rng: np.random.Generator) -> dict[str, pl.DataFrame]:
        """Each table's columns, and its rows' indices in its parent's frame as PARENT_COLUMN."""
        frames = self.draw_frames(people, rng)[0]
        return {t.name: frames[t.name].select(PARENT_COLUMN, *t.columns) for t in self.tables}

    def draw_frames(
        self, people: int, rng: np.random.Generator, next_parent: str | None = None
    ) -> tuple[dict[str, pl.DataFrame], dict[str, pl.DataFrame]]:
        """Each table's rows; and, with ancestors' columns, those of parents and `next_parent`."""
        frames: dict[str, pl.DataFrame] = {}
        lineages: dict[str, pl.DataFrame] = {}
        kept_parents = {next_parent, *(table.parent for table in self.tables)}
        for table in self.tables:
            if table.model is None:
                schema = {PARENT_COLUMN: pl.Int64} | dict.fromkeys(table.columns, pl.String)
                frames[table.name] = pl.DataFrame(schema=schema)
                continue
            parents = select_parents(lineages, table.parent, table.name, people)
            frame = table.model.sample(parents, rng)
            frame = frame.with_columns(frame[count].alias(name) for name, count in table.copies)
            frames[table.name] = frame
            if table.name in kept_parents:
                own = (frame[name].alias(qualify(table.name, name)) for name in frame.columns)
                lineages[table.name] = parents[frame[PARENT_COLUMN]].with_columns(own)
        return frames, lineages


def select_parents(
    lineages: Mapping[str, pl.DataFrame], parent: str | None, child: str, people: int
) -> pl.DataFrame:
    """The frame from which the model of `child` samples."""
    if parent is None:
        return list_people(people)
    return lineages[parent].with_columns(
        pl.col(qualify(parent, get_count_column(child))).alias(SIZE)
    )


def list_people(count: int) -> pl.DataFrame:
    """The parents of a table that has one row a person."""
    return pl.DataFrame({PERSON: np.arange(count), SIZE: np.ones(count, np.int64)})


def draw_log_parents(people: TableModel, count: int, rng: np.random.Generator) -> pl.DataFrame:
    sizes = people.sample(list_people(count), rng)[ROW_COUNT]
    return list_people(count).with_columns(sizes, sizes.alias(SIZE))


@dataclass(frozen=True)
class LogGenerator:
    columns: tuple[str, ...]
    person: str
    people: TableModel  # of ROW_COUNT alone
    rows: TableModel
    rows_per_person: float

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        """As many whole histories as come nearest to `rows` rows."""
        count = max(round(rows / self.rows_per_person), 1)
        parents = draw_log_parents(self.people, max(count, _MIN_PEOPLE), rng)
        if count < _MIN_PEOPLE:
            parents = parents.head(int(np.argmin(np.abs(parents[SIZE].cum_sum() - rows))) + 1)
        frame = self.rows.sample(parents, rng)
        return frame.with_columns((frame[PARENT_COLUMN] + 1).alias(self.person))[self.columns]
