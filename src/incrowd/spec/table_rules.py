"""A schema's rules and derived columns across related tables.

`orders.amount` is a column of an ancestor or a public table, and `sum(items.quantity)` is an
aggregate over descendants. Each becomes one quoted column name, so the rest is SQL over one row.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from incrowd.errors import UserError
from incrowd.spec.layout import DatabaseLayout, TableLayout, qualify
from incrowd.spec.rules import DerivedColumn, Rules, read_rules
from incrowd.spec.schema import Schema

if TYPE_CHECKING:
    from sqlglot import exp

type ColumnId = tuple[str, str]  # a table and one of its columns

_AGGREGATES = {"sum": "sum", "avg": "mean", "min": "min", "max": "max", "count": "count"}


@dataclass(frozen=True)
class ChildAggregate:
    function: str
    table: str  # the descendant whose rows are aggregated
    sql: str


@dataclass(frozen=True)
class TableRules:
    checks: tuple[str, ...] = ()
    derived: Mapping[str, DerivedColumn] = field(default_factory=dict)
    aggregates: Mapping[str, ChildAggregate] = field(default_factory=dict)  # by column name


@dataclass(frozen=True)
class DatabaseRules:
    layout: DatabaseLayout
    tables: Mapping[str, TableRules]

    def resolve_column(self, table: str, name: str) -> ColumnId:
        """The table that has the column which `table` calls `name`, and its name there."""
        for ancestor in self.layout.list_ancestors(table):
            if name in _list_names(ancestor, self.tables[ancestor.name].derived).values():
                is_own = name.startswith(prefix := qualify(ancestor.name, ""))
                return ancestor.name, name.removeprefix(prefix) if is_own else name
        return table, name

    def list_inputs(self, table: str, sql: str, path: tuple[ColumnId, ...] = ()) -> set[ColumnId]:
        """The modelled columns on which an expression depends."""
        inputs: set[ColumnId] = set()
        for column in (self.resolve_column(table, name) for name in list_sql_columns(sql)):
            if column in path:
                raise UserError(
                    f"The schema derives {qualify(*column)} from itself. Remove `derive` from one "
                    "column of the circle, so that it is modelled."
                )
            owner, name = column
            if aggregate := self.tables[owner].aggregates.get(name):
                inputs |= self.list_inputs(aggregate.table, aggregate.sql, path)
            elif derived := self.tables[owner].derived.get(name):
                inputs |= self.list_inputs(owner, derived.sql, (*path, column))
            else:
                keys = {
                    qualify(lookup.table, attribute): lookup.column
                    for lookup in self.layout[owner].lookups
                    for attribute in lookup.attributes
                }
                inputs.add((owner, keys.get(name, name)))
        return inputs

    def omit_columns(self, left_out: Collection[str]) -> DatabaseRules:
        """Without the derivations of these qualified columns, and all that depends on them."""
        tables = {
            name: replace(
                rules,
                derived={
                    n: d for n, d in rules.derived.items() if qualify(name, n) not in left_out
                },
            )
            for name, rules in self.tables.items()
        }
        stored = {(table.name, name) for table in self.layout.tables for name in table.columns}
        kept = {column for column in stored if qualify(*column) not in left_out}
        return replace(self, tables=tables).restrict(kept)

    def restrict(self, columns: set[ColumnId]) -> DatabaseRules:
        """The rules and the derived columns that need no other modelled columns than these."""
        tables = {}
        for name, rules in self.tables.items():
            checks = tuple(sql for sql in rules.checks if self.list_inputs(name, sql) <= columns)
            derived = {
                column.name: column
                for column in rules.derived.values()
                if self.list_inputs(name, column.sql) <= columns
            }
            sqls = [*checks, *(column.sql for column in derived.values())]
            used = {column for sql in sqls for column in list_sql_columns(sql)}
            aggregates = {key: value for key, value in rules.aggregates.items() if key in used}
            tables[name] = TableRules(checks, derived, aggregates)
        return replace(self, tables=tables)


def read_database_rules(
    layout: DatabaseLayout, schema: Schema, left_out: Collection[str] = ()
) -> DatabaseRules:
    """Check all that can be checked without rows.

    Whatever names a column that is `left_out` is omitted, and a stored column is then modelled.
    """
    if schema.rules or any(column.derive for column in schema.columns.values()):
        raise UserError(
            "With related tables, a schema gives rules under [tables.NAME], and derive under "
            "[tables.NAME.columns.COLUMN]."
        )
    derived = {
        table.name: [n for n, c in schema.get_table(table.name).columns.items() if c.derive]
        for table in layout.tables
    }
    tables = {}
    for table in layout.tables:
        rewriter, own = _SqlRewriter(layout, derived), schema.for_table(table.name)
        columns = {
            name: replace(c, derive=c.derive and rewriter.rewrite(table.name, c.derive))
            for name, c in own.columns.items()
        }
        checks = tuple(rewriter.rewrite(table.name, rule) for rule in own.rules)
        known = [*rewriter.list_visible(table.name).values(), *rewriter.aggregates]
        foreign = [name for name in known if name not in table.columns]
        foreign = [name for name in foreign if name not in derived[table.name]]
        read: Rules = read_rules(replace(own, columns=columns, rules=checks), known, foreign)
        tables[table.name] = TableRules(read.checks, dict(read.derived), rewriter.aggregates)
    rules = DatabaseRules(layout, tables)
    rules.restrict(set())  # raises on a circle
    return rules.omit_columns(left_out)


def list_sql_columns(sql: str) -> tuple[str, ...]:
    from incrowd.spec.sql import list_columns, parse

    return list_columns(parse(sql))


def _list_names(table: TableLayout, derived: Mapping[str, object] | list[str]) -> dict[str, str]:
    """Each column's name in its own table, and the name by which descendants know it."""
    names = {name: qualify(table.name, name) for name in (*table.columns, *derived)}
    public = (qualify(lookup.table, name) for lookup in table.lookups for name in lookup.attributes)
    return names | {name: name for name in public}


@dataclass
class _SqlRewriter:
    layout: DatabaseLayout
    derived: Mapping[str, list[str]]
    aggregates: dict[str, ChildAggregate] = field(default_factory=dict)

    def list_visible(self, table: str) -> dict[str, str]:
        """For each qualified name that a row of `table` may use, its name in the rewritten SQL."""
        visible: dict[str, str] = {}
        for ancestor in self.layout.list_ancestors(table):
            visible |= {n: n for n in _list_names(ancestor, self.derived[ancestor.name]).values()}
        own = _list_names(self.layout[table], self.derived[table])
        return visible | {qualified: name for name, qualified in own.items()}

    def rewrite(self, table: str, sql: str) -> str:
        from incrowd.spec.sql import parse_syntax

        return self.rewrite_tree(table, parse_syntax(sql), True).sql()

    def rewrite_tree(self, table: str, tree: exp.Expr, allows_aggregates: bool) -> exp.Expr:
        from sqlglot import exp

        visible = self.list_visible(table)

        def rewrite_node(node: exp.Expr) -> exp.Expr:
            if node.key in _AGGREGATES and allows_aggregates:
                name = node.sql()
                self.aggregates[name] = self.read_aggregate(table, node)
            elif isinstance(node, exp.Column):
                name = qualify(node.table, node.name) if node.table else node.name
                if name not in (*visible, *visible.values()):
                    raise UserError(
                        f"The schema's {tree.sql()!r} names {name!r}, which a row of {table!r} "
                        "does not have. Write an ancestor's column as table.column, and a "
                        "child's inside sum, avg, min, max or count."
                    )
                name = visible.get(name, name)
            else:
                return node
            return exp.column(name, quoted=True)

        return tree.transform(rewrite_node)

    def read_aggregate(self, table: str, node: exp.Expr) -> ChildAggregate:
        from sqlglot import exp

        columns = list(node.find_all(exp.Column))
        named = {column.table or column.name for column in columns}
        sources = [name for name in self.list_descendants(table) if name in named]
        if not sources or node.expressions:
            raise UserError(
                f"The schema's {node.sql()!r} must aggregate one expression of a table below "
                f"{table!r}, as in sum(items.quantity) or count(items)."
            )
        source, argument = sources[-1], node.this
        is_row_count = argument.sql() in (source, f'"{source}"', qualify(source, "*"))
        sql = "1" if is_row_count else self.rewrite_tree(source, argument, False).sql()
        return ChildAggregate(_AGGREGATES[node.key], source, sql)

    def list_descendants(self, table: str) -> Iterator[str]:
        for child in self.layout.list_children(table):
            yield child.name
            yield from self.list_descendants(child.name)
