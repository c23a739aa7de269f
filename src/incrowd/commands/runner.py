"""Opens a table behind a private session: the one way in for every private job."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
from threadpoolctl import threadpool_limits

from incrowd import progress
from incrowd.commands.conditions import RowCondition, parse_condition
from incrowd.commands.database import Database
from incrowd.commands.engines import OpenDatabase, open_table
from incrowd.commands.optional_columns import ColumnOptions, confirm_unit, select_optional_columns
from incrowd.commands.options import Columns, Data, PrivacyOptions, SchemaSource
from incrowd.core.backends.base import Backend
from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import DEFAULT_DELTA
from incrowd.core.ledger import LedgerEntry
from incrowd.core.mechanisms import ExactNoise
from incrowd.core.session import PrivateSession
from incrowd.errors import UserError, require_columns, require_keywords
from incrowd.inference.links import add_identifier_columns, estimate_exclusions
from incrowd.inference.unit import UnitEstimate, check_other_identifiers, estimate_unit
from incrowd.io.key_tables import find_layout_columns
from incrowd.io.table import Table
from incrowd.release.guarantee import Guarantee
from incrowd.spec.layout import DatabaseLayout
from incrowd.spec.schema import Schema, parse_schema
from incrowd.spec.unit import Unit, resolve_unit

MAX_DELTA = 0.01


@dataclass
class PrivateJob:
    session: PrivateSession
    schema: Schema
    table: Table  # for its layout, and for internal reports; methods never see it
    unit: Unit
    entry: LedgerEntry  # the job's line in the ledger
    engine: Backend  # to spread work on public values; only the session asks it for sums
    rows_without_person: int = 0  # a noisy count
    hides_dataset_name: bool = False  # a default name that depends on optional columns
    condition: RowCondition | None = None
    database: Database | None = None  # then `table` is the layout of its joined view
    joined_table: str | None = None  # of related tables, the one whose rows the session sees
    notes: tuple[str, ...] = ()  # on the rows that linking left out

    def start(self, names: Iterable[str | None], needs_histories: bool = False) -> None:
        """Select the columns to read, check the unit and apply `where=`.

        This is the job's first charge.
        """
        columns, unit = self.table.columns, self.unit
        required = {*names, unit.column, *unit.other_identifiers}
        required |= {*self.condition.columns} if self.condition else set()
        if self.database:
            estimate = self._join_tables(self.database, {*filter(None, required)})
        else:
            # Rows can be counted only where there is a column.
            self.engine.select_columns([n for n in columns if n in required] or columns[:1])
            estimate = estimate_unit(self.session, unit)
            self.rows_without_person = estimate.rows_without_person
        if unit.is_inferred and not (estimate.has_repeats or needs_histories):
            self.session.person = None
        if self.condition:
            self.table = self.condition.apply(self.session, self.schema, self.table, unit.column)

    def load_tables(self, layout: DatabaseLayout, public: Mapping[str, pl.DataFrame]) -> None:
        """Read related tables, and open the session on them. It charges nothing."""
        assert self.database is not None
        self.engine.close()
        read = add_identifier_columns(layout, self.unit.other_identifiers)
        self.engine = self.database.source.load_backend(read, public)
        self.session.set_backend(self.engine)

    def check_links(self, layout: DatabaseLayout) -> tuple[str, ...]:
        """Check the unit of related tables, and return notes on the rows that were left out."""
        for name in self.unit.other_identifiers:
            if table := next((t for t in layout.tables if name in t.source_columns), None):
                unit = replace(self.unit, other_identifiers=(name,))
                check_other_identifiers(self.session.for_table(table.name), unit)
        exclusions = estimate_exclusions(self.session)
        self.rows_without_person = exclusions.rows_without_person
        return exclusions.describe()

    def _join_tables(self, database: Database, names: set[str]) -> UnitEstimate:
        layout = database.join_columns(names - {*self.unit.other_identifiers})
        self.load_tables(layout, database.public)
        self.notes = self.check_links(layout)
        self.joined_table = layout.tables[-1].name
        self.session.set_backend(self.engine.for_table(self.joined_table, self.table.columns))
        return UnitEstimate(has_repeats=len(layout.tables) > 1)

    def get_guarantee(self) -> Guarantee:
        budget, unit, total = self.entry.budget, self.unit, self.entry.total
        if total and self.hides_dataset_name:
            total = total | {"name": None}
        return Guarantee(
            budget.epsilon,
            budget.delta,
            unit.name,
            unit.column,
            self.rows_without_person,
            total,
            self.condition.sql if self.condition else None,
        )


@contextmanager
def open_private_job(
    data: Data,
    command: str,
    privacy: PrivacyOptions,
    charged: bool = True,
    allows_row_unit: bool = False,
    column_options: ColumnOptions | None = None,
) -> Iterator[PrivateJob]:
    """Check the options, charge the ledger and open the session.

    No row is read until the job starts. Only a run that releases nothing is uncharged.
    """
    require_keywords(command, privacy, PrivacyOptions)
    if privacy.get("epsilon") is None:
        raise UserError(f"{command} needs `epsilon=`. Try 1; smaller is more private.")
    entry = LedgerEntry(privacy["epsilon"], privacy.get("delta", DEFAULT_DELTA))
    if entry.budget.delta > MAX_DELTA:
        raise UserError(
            f"`delta={entry.budget.delta:g}` protects nobody: it is the probability that the "
            f"guarantee fails, and may be at most {MAX_DELTA:g}. Keep it far below one over the "
            "number of people, as the default of 1e-9 is."
        )
    person, one_row = privacy.get("person"), privacy.get("one_row_per_person", False)
    schema, condition = load_schema(privacy.get("schema")), parse_condition(privacy.get("where"))
    source = open_table(
        data,
        person,
        privacy.get("engine", "local"),
        privacy.get("master"),
        privacy.get("encoding"),
        privacy.get("table"),
    )
    with ExitStack() as stack:
        stack.callback(source.close)
        stack.enter_context(progress.show_progress())
        # The engine's threads fill the cores already, and BLAS's own would spin against them.
        stack.enter_context(threadpool_limits(1, "blas"))
        if isinstance(source, OpenDatabase):
            database = Database.resolve(source, schema, person, one_row)
            if charged:
                columns, unit = database.list_private_columns(), database.unit
                entry.reserve(command, privacy.get("dataset"), columns, unit.name, unit.column)
                stack.enter_context(entry)
            job = _make_database_job(database, entry, condition)
            stack.callback(lambda: job.engine.close())
            yield job
            return
        table, make_backend, _ = source
        schema = replace(schema, separator=table.separator)
        is_row = allows_row_unit and not (person or one_row)

        def resolve(columns: Sequence[str]) -> Unit:
            return Unit() if is_row else resolve_unit(columns, schema, person, one_row)

        unit, dataset = resolve(find_layout_columns(table, person)), privacy.get("dataset")
        if charged:
            layout = find_layout_columns(table, unit.column)
            entry.reserve(command, dataset, layout, unit.name, None if one_row else unit.column)
            stack.enter_context(entry)
        noise, options = ExactNoise(), column_options or ColumnOptions()
        if condition:
            options = replace(options, names=[*options.names, condition.columns])
        table, make_backend = select_optional_columns(
            table, make_backend, unit, schema, options, entry.budget, noise
        )
        unit = confirm_unit(unit, resolve, table)
        require_columns(condition.columns if condition else (), table.columns, "`where=`")
        engine = stack.enter_context(closing(make_backend(unit.column, one_row)))
        session = PrivateSession(engine, entry.budget, noise)
        session.person = None if one_row else unit.column
        hides_name = table.optional is not None and dataset is None
        yield PrivateJob(
            session,
            schema,
            table,
            unit,
            entry,
            engine,
            hides_dataset_name=hides_name,
            condition=condition,
        )


def _make_database_job(
    database: Database, entry: LedgerEntry, condition: RowCondition | None
) -> PrivateJob:
    """Until the job starts, its session is on an empty table with the joined view's columns."""
    header, schema, unit = database.make_header(), database.make_joined_schema(), database.unit
    require_columns(condition.columns if condition else (), header.columns, "`where=`")
    engine = LocalBackend(header, unit.column)
    session = PrivateSession(engine, entry.budget, ExactNoise())
    return PrivateJob(
        session, schema, header, unit, entry, engine, condition=condition, database=database
    )


def load_schema(source: SchemaSource) -> Schema:
    if source is None or isinstance(source, Mapping):
        return parse_schema(source or {})
    try:
        return parse_schema(Path(source).read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the schema {source} as a UTF-8 file: {error}.") from error


def parse_columns(names: Columns, columns: Sequence[str], option: str) -> tuple[str, ...]:
    """The columns that an option names, as a list or separated by commas."""
    listed = split_names(names, columns)
    require_columns(listed, columns, option)
    return listed


def split_names(names: Columns, columns: Collection[str]) -> tuple[str, ...]:
    """A name among `columns` stays whole, even if it has a comma."""
    if isinstance(names, str):
        names = [names] if names in columns else [n.strip() for n in names.split(",") if n.strip()]
    return () if names is None else tuple(dict.fromkeys(map(str, names)))
