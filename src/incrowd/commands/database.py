"""Related tables as a private job opens them: their person, their links and their joined view."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from incrowd.commands.engines import OpenDatabase
from incrowd.errors import UserError
from incrowd.inference.categories import MAX_CATEGORIES
from incrowd.io.cells import parse_texts
from incrowd.io.table import Table
from incrowd.spec.layout import DatabaseLayout, qualify
from incrowd.spec.links import resolve_database_unit, resolve_layout
from incrowd.spec.schema import ColumnSchema, Schema
from incrowd.spec.unit import Unit


@dataclass(frozen=True)
class JoinedColumn:
    table: str  # the private table whose rows have it
    name: str  # in that table's partitions
    declared: ColumnSchema


@dataclass(frozen=True)
class Database:
    source: OpenDatabase
    schema: Schema
    unit: Unit

    @classmethod
    def resolve(
        cls, source: OpenDatabase, schema: Schema, person: str | None, one_row_per_person: bool
    ) -> Database:
        """Raise unless the names say who the person is, and how the tables are linked."""
        if one_row_per_person:
            raise UserError(
                "Related tables give a person several rows, so give `person=` in place of "
                "`one_row_per_person=True`."
            )
        headers = list_headers(source.tables, schema)
        separators = (table.separator for table in source.tables.values())
        schema = replace(schema, separator=next(filter(None, separators), None))
        database = cls(source, schema, resolve_database_unit(headers, schema, person))
        database.get_layout()
        return database

    @cached_property
    def headers(self) -> dict[str, tuple[str, ...]]:
        return list_headers(self.source.tables, self.schema)

    @cached_property
    def public(self) -> dict[str, pl.DataFrame]:
        """The public tables. Their cells may be read exactly, and text files get their types."""
        from incrowd.evaluation.exact import infer_typed_frame

        frames = {}
        for name in self.get_layout().public_tables:
            table = self.source.tables[name]
            frames[name] = rows = table.select(self.headers[name]).collect()
            if table.separator:
                frames[name], _ = infer_typed_frame(rows, self.schema.for_table(name))
        return frames

    def get_layout(self, times: Sequence[str] = ()) -> DatabaseLayout:
        return resolve_layout(self.headers, self.schema, str(self.unit.column), times)

    def select_tables(self) -> dict[str, Table]:
        """For internal reports."""
        return {
            name: table.select(self.headers[name]) for name, table in self.source.tables.items()
        }

    def list_private_columns(self) -> list[str]:
        """They name the data set in the ledger, whatever the tables are called."""
        return [name for table in self.get_layout().tables for name in table.source_columns]

    @cached_property
    def joined_columns(self) -> dict[str, JoinedColumn]:
        """Each column as `table.column`, and also by its own name where no other has that."""
        qualified: dict[str, list[JoinedColumn]] = {}
        bare: dict[str, list[JoinedColumn]] = {}
        for owner, name, column in self._list_columns():
            qualified.setdefault(qualify(owner, name), []).append(column)
            bare.setdefault(name, []).append(column)
        return {name: same[0] for name, same in (bare | qualified).items() if len(same) == 1}

    def make_header(self) -> Table:
        """The joined view's layout. Its rows exist only behind a session."""
        first = next(iter(self.source.tables.values()))
        columns = dict.fromkeys([str(self.unit.column), *self.joined_columns], pl.String)
        header = Table.of(pl.DataFrame(schema=columns), first.frame_kind)
        return replace(
            header, path=first.path, is_local=self.source.is_local, separator=first.separator
        )

    def make_joined_schema(self) -> Schema:
        declared = {name: column.declared for name, column in self.joined_columns.items()}
        return replace(self.schema, columns={**self.schema.columns, **declared})

    def join_columns(self, names: Collection[str]) -> DatabaseLayout:
        """The tables down to the lowest that has one of `names`, which then has them all."""
        layout = self.get_layout()
        columns = {name: c for name, c in self.joined_columns.items() if name in names}
        owners = {column.table for column in columns.values()} or {layout.tables[-1].name}
        lowest = max(sorted(owners), key=lambda name: len(layout.list_ancestors(name)))
        chain = [*reversed(layout.list_ancestors(lowest)), layout[lowest]]
        if outside := sorted(owners - {table.name for table in chain}):
            raise UserError(
                f"The options name columns of {lowest!r} and of {outside[0]!r}, and neither table "
                "is below the other, so their rows cannot be joined. If one has a single row a "
                f'person, give key = "{layout.person}" under its [tables.NAME] in a schema.'
            )
        tables = []
        for table in chain:
            used = {column.name for column in columns.values() if column.table == table.name}
            lookups = tuple(
                lookup
                for lookup in table.lookups
                if used & {lookup.column, *(qualify(lookup.table, n) for n in lookup.attributes)}
            )
            used |= {lookup.column for lookup in lookups}
            read = tuple(name for name in table.source_columns if name in used)
            tables.append(replace(table, columns=read, lookups=lookups))
        aliases = tuple(
            (name, c.name if c.table == lowest else qualify(c.table, c.name))
            for name, c in columns.items()
        )
        return replace(layout, tables=(*tables[:-1], replace(tables[-1], aliases=aliases)))

    def _list_columns(self) -> Iterator[tuple[str, str, JoinedColumn]]:
        layout = self.get_layout()
        for table in layout.tables:
            schema = self.schema.for_table(table.name)
            declared = {name: schema[name] for name in table.source_columns}
            for lookup in table.lookups:
                public, facts = self.public[lookup.table], self.schema.for_table(lookup.table)
                declared[lookup.column] = _declare_values(public[lookup.key], facts[lookup.key])
                for name in lookup.attributes:
                    is_text = public[name].dtype == pl.String
                    own = _declare_values(public[name], facts[name]) if is_text else facts[name]
                    column = JoinedColumn(table.name, qualify(lookup.table, name), own)
                    yield lookup.table, name, column
            for name in table.source_columns:
                if dict(table.keys).get(name) != layout.person:
                    yield table.name, name, JoinedColumn(table.name, name, declared[name])


def refuse_single_table_options(**options: object) -> None:
    for name in (name for name, value in options.items() if value):
        raise UserError(f"`{name}=` applies to one table, and not to related tables. Omit it.")


def list_headers(tables: Mapping[str, Table], schema: Schema) -> dict[str, tuple[str, ...]]:
    """Each table's public column names. One that only rows define must be named to count."""
    headers = {}
    for name, table in tables.items():
        headers[name] = table.columns
        if (optional := table.optional) and not schema.get_table(name).public:
            declared = schema.get_table(name)
            named: Iterable[str | None] = (declared.key, *declared.references, *declared.columns)
            stored = (n for n in named if n and not schema.for_table(name)[n].derive)
            names = dict.fromkeys([*optional.fixed, *filter(optional.is_candidate, stored)])
            if not names:
                raise UserError(
                    f"The columns of {name!r} are keys that its records define, so they are not "
                    f"public. Declare each under [tables.{name}.columns.COLUMN] in a schema, "
                    "which `incrowd schema` drafts, or save the table as CSV or Parquet."
                )
            headers[name] = tuple(names)
    return headers


def _declare_values(cells: pl.Series, declared: ColumnSchema) -> ColumnSchema:
    values = tuple(parse_texts(cells).drop_nulls().unique().sort())
    is_open = declared.kind is None and 0 < len(values) <= MAX_CATEGORIES
    return replace(declared, kind="category", values=values) if is_open else declared
