"""Rows of a stored generator that meet a condition, by rejection sampling. It reads no real row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

import polars as pl
from sqlglot import exp

from incrowd.errors import UserError, require_columns
from incrowd.release.serialization import StoredDatabase, StoredGenerator
from incrowd.spec.contradictions import find_contradiction
from incrowd.spec.layout import DatabaseLayout, TableLayout, qualify
from incrowd.spec.sql import evaluate_sql, list_columns, parse, parse_syntax
from incrowd.spec.values import find_most_common, is_ordered

MAX_DRAWS, MAX_DRAWS_WITHOUT_MATCH = 200_000_000, 1_000_000  # rows
_PILOT_SIZE, _MAX_LISTED_VALUES = 500, 8

type Tables = dict[str, pl.DataFrame]
type Mapper = Callable[..., Iterable[Any]]


def draw_matching_rows(
    source: StoredGenerator, where: str, rows: int, seed: int | None, each: Mapper = map
) -> Iterator[pl.DataFrame]:
    """Batches with `rows` rows in all. A panel loses the other rows of each history."""
    _require_satisfiable(where)
    [pilot] = source.batches(_PILOT_SIZE, seed)
    require_columns(list_columns(parse(where)), pilot.columns, "`where=`")
    counter = _MatchCounter(where, rows)
    for batch in source.batches(2 * MAX_DRAWS, seed, _start_small(each, rows)):
        matches = _filter_rows(batch, where).head(counter.remaining)
        counter.add_batch(batch, batch.height, matches.height)
        if matches.height:
            yield matches
        if not counter.remaining:
            return
    raise counter.make_rarity_error()


def draw_matching_people(
    source: StoredDatabase, where: str, people: int, seed: int | None, each: Mapper = map
) -> Iterator[Tables]:
    """The condition is on one table. Its other rows go, and so do ancestors with no row left."""
    layout, public = source.generator.layout, dict(source.generator.public)
    table, where = _resolve_table(layout, where)
    _require_satisfiable(where)
    counter = _MatchCounter(where, people)
    max_people = int(2 * MAX_DRAWS / max(source.rows_per_person, 1))
    for batch in source.batches(max_people, seed, _start_small(each, people)):
        tables = {name: rows for name, rows in batch.items() if name not in source.generator.public}
        row_count = sum(map(len, tables.values()))
        tables[table.name] = _filter_rows(batch[table.name], where)
        matched = _restrict_tables(layout, table, tables, counter.remaining)
        counter.add_batch(batch[table.name], row_count, matched)
        if matched:
            yield public | tables
            public = {}
        if not counter.remaining:
            return
    raise counter.make_rarity_error()


def _start_small(each: Mapper, required: int) -> Mapper:
    """`each` with smaller first batches, so that a common condition is quick."""

    def map_tasks(draw: Callable[..., Any], tasks: Iterable[tuple[int, Any]]) -> Iterable[Any]:
        limits = (max(required, _PILOT_SIZE) * 2 ** min(index, 30) for index in count(1))
        pairs = zip(tasks, limits, strict=False)
        return each(draw, ((min(size, limit), seed) for (size, seed), limit in pairs))

    return map_tasks


@dataclass
class _MatchCounter:
    """Refuses a condition as soon as the draws show that it is too rare."""

    where: str
    required: int
    drawn: int = 0
    matched: int = 0

    @property
    def remaining(self) -> int:
        return self.required - self.matched

    def add_batch(self, rows: pl.DataFrame, drawn: int, matched: int) -> None:
        self.drawn, self.matched = self.drawn + drawn, self.matched + matched
        if not self.remaining or self.drawn < MAX_DRAWS_WITHOUT_MATCH:
            return
        if not self.matched:
            values = (_describe_values(rows[name]) for name in list_columns(parse(self.where)))
            raise UserError(
                f"No row meets `where=` {self.where!r}, among {self.drawn:,} that were drawn. "
                f"{''.join(values)}Use a wider condition."
            )
        if self.drawn * self.required > MAX_DRAWS * self.matched:
            raise self.make_rarity_error()

    def make_rarity_error(self) -> UserError:
        return UserError(
            f"`where=` {self.where!r} is too rare: {self.drawn:,} drawn rows gave "
            f"{self.matched:,} of {self.required:,}, and at most {MAX_DRAWS:,} are drawn. "
            "Use a smaller `rows=` or a wider condition."
        )


def _require_satisfiable(where: str) -> None:
    if find_contradiction([where]):
        raise UserError(f"No row can meet `where=` {where!r}: it contradicts itself. Correct it.")


def _filter_rows(rows: pl.DataFrame, where: str) -> pl.DataFrame:
    return rows.filter(evaluate_sql(parse(where), rows, "boolean").fill_null(False))


def _describe_values(column: pl.Series) -> str:
    if column.null_count() == len(column):
        return f"{column.name!r} is always missing. "
    if is_ordered(column):
        return f"{column.name!r} ranges from {column.min()!s} to {column.max()!s}. "
    *values, last = map(repr, find_most_common(column, _MAX_LISTED_VALUES + 1))
    last = last if len(values) < _MAX_LISTED_VALUES else "…"
    return f"{column.name!r} has the values {', '.join([*values, last])}. "


def _resolve_table(layout: DatabaseLayout, where: str) -> tuple[TableLayout, str]:
    """The one table that has all the condition's columns, and the condition with bare names."""
    tree, tables = parse_syntax(where), [t for t in layout.tables if not t.is_implicit]
    known = {
        alias: name
        for table in tables
        for name in table.source_columns
        for alias in (name, qualify(table.name, name))
    }
    for node in list(tree.find_all(exp.Column)):
        alias = qualify(node.table, node.name) if node.table else node.name
        require_columns([alias], known, "`where=`")
        name = known[alias]
        tables = [t for t in tables if name in t.source_columns]
        tables = [t for t in tables if alias in (name, qualify(t.name, name))]
        node.set("table", None)
        node.set("this", exp.to_identifier(name, quoted=True))
    if len(tables) != 1:
        raise UserError(
            f"`where=` {where!r} must be about exactly one private table, but fits {len(tables)}. "
            "Name the columns of one table, as table.column."
        )
    return tables[0], tree.sql()


def _restrict_tables(layout: DatabaseLayout, table: TableLayout, tables: Tables, limit: int) -> int:
    """Keep the first `limit` people with a row in `table`, and no orphan. Returns their number."""

    def get_link_column(owner: TableLayout, child: TableLayout) -> str:
        return next((name for name, key in owner.keys if key == child.link), str(child.link))

    def select_links(owner: TableLayout, child: TableLayout) -> pl.Series:
        return tables[owner.name][get_link_column(owner, child)]

    def keep_linked(owner: TableLayout, other: TableLayout, child: TableLayout) -> None:
        is_linked = select_links(owner, child).is_in(select_links(other, child).implode())
        tables[owner.name] = tables[owner.name].filter(is_linked)

    path, root = [table, *layout.list_ancestors(table.name)], layout.root
    for child, parent in pairwise(path):
        if parent.is_implicit:
            links = select_links(child, child).unique(maintain_order=True)
            tables[parent.name] = pl.DataFrame({get_link_column(parent, child): links})
        else:
            keep_linked(parent, child, child)
    tables[root.name] = tables[root.name].head(limit)
    for child in layout.tables[1:]:
        keep_linked(child, layout[str(child.parent)], child)
    return len(tables.pop(root.name) if root.is_implicit else tables[root.name])
