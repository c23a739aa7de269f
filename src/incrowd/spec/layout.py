"""Related tables as a tree below the person. It comes from names and the schema, so it is public.

A query on one table sees its rows, grouped by person, then by parent row, then in file order:

- its own `columns`, and a public table's as `qualify(lookup.table, column)`;
- `INDEX_COLUMN`, the row's index among its person's rows of this table;
- `get_count_column(child)`, its number of rows in each child table;
- all of these for each ancestor, as `qualify(ancestor, column)`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import Expr, number

EXCLUDED_TABLE = "excluded()"  # has the people who lost rows, and the rows with no person
INDEX_COLUMN = "index()"
PARENT_COLUMN = "parent()"  # in a generator's frame, the row's index in its parent's frame


@dataclass(frozen=True)
class Lookup:
    """A column that holds the `key` of a public table."""

    column: str
    table: str
    key: str
    attributes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TableLayout:
    """`keys` maps each key column to its canonical name, which is the same in every table."""

    name: str
    source_columns: tuple[str, ...] = ()  # none for a root that is only the person's key
    columns: tuple[str, ...] = ()  # to read and model: no key, and none that is dropped
    keys: tuple[tuple[str, str], ...] = ()
    parent: str | None = None
    link: str | None = None  # the canonical name of the key that it shares with its parent
    # Its parent refers to it, and several people may. Each parent row has its own copy of the row.
    is_shared: bool = False
    time: str | None = None
    lookups: tuple[Lookup, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()  # further names by which queries know its columns

    @property
    def key_names(self) -> tuple[str, ...]:
        return tuple(name for _, name in self.keys)

    @property
    def is_implicit(self) -> bool:
        return not self.source_columns


@dataclass(frozen=True)
class DatabaseLayout:
    """Parents come before their children. The first table has one row a person."""

    person: str  # the canonical name of the person's key
    tables: tuple[TableLayout, ...]
    public_tables: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> TableLayout:
        return next(table for table in self.tables if table.name == name)

    @property
    def root(self) -> TableLayout:
        return self.tables[0]

    def list_children(self, name: str) -> tuple[TableLayout, ...]:
        return tuple(table for table in self.tables if table.parent == name)

    def find_key_owner(self, key: str) -> str:
        """The table whose rows a canonical key identifies."""
        return next((t.name for t in self.tables if get_key_name(t.name) == key), self.root.name)

    def list_ancestors(self, name: str) -> tuple[TableLayout, ...]:
        """The parent first, and the root last."""
        parent = self[name].parent
        return () if parent is None else (self[parent], *self.list_ancestors(parent))


def qualify(table: str, column: str) -> str:
    return f"{table}.{column}"


def select_qualified[T](values: Mapping[str, T], table: str) -> dict[str, T]:
    """One table's entries, by their column names."""
    prefix = qualify(table, "")
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


def get_key_name(table: str) -> str:
    """The canonical name of a table's own key, unless that is the person's."""
    return f"key({table})"


def get_count_column(child: str) -> str:
    return f"count({child})"


def read_integer(column: str) -> Expr:
    """An index or a count, such as `qualify(parent, INDEX_COLUMN)`, which siblings share."""
    return number(column, ColumnFormat("integer"))
