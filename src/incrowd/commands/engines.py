"""Chooses the backend that holds a job's rows."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import polars as pl

from incrowd.core.backends.base import Backend
from incrowd.core.backends.linked import LinkedBackend
from incrowd.core.backends.local import LocalBackend
from incrowd.errors import UserError, require_choice
from incrowd.io.read import read_tables
from incrowd.io.spark_source import SparkSource, is_spark_input
from incrowd.io.table import Derivation, Table
from incrowd.io.table_names import TableNames, choose_tables
from incrowd.spec.layout import DatabaseLayout


class BackendFactory(Protocol):
    def __call__(
        self, person: str | None, keep_anonymous: bool, derive: Derivation | None = None
    ) -> Backend:
        """A backend over the table, or over the one that `derive` makes of its optional columns."""


class OpenTable(NamedTuple):
    table: Table  # with Spark, the layout alone
    make_backend: BackendFactory
    close: Callable[[], None]


class LoadedBackendFactory(Protocol):
    def __call__(self, layout: DatabaseLayout, public: Mapping[str, pl.DataFrame]) -> Backend:
        """A backend that has read the tables of `layout`."""


class OpenDatabase(NamedTuple):
    tables: Mapping[str, Table]  # with Spark, only files can be read here
    is_local: bool
    load_backend: LoadedBackendFactory
    close: Callable[[], None]


def open_table(
    data: Any,
    person: str | None,
    engine: str,
    master: str | None,
    encoding: str | None,
    table_names: TableNames = None,
) -> OpenTable | OpenDatabase:
    """Several tables are a database, and so is a mapping of any size."""
    require_choice(engine, ("local", "spark"), "`engine=`")
    sources = list(data.values()) if isinstance(data, Mapping) else [data]
    is_spark = engine == "spark" or any(hasattr(source, "sparkSession") for source in sources)
    if master and not is_spark:
        raise UserError("`master=` names a Spark cluster, so it needs `engine='spark'`.")
    with ExitStack() as stack:
        if is_spark and any(map(is_spark_input, sources)):
            inputs = dict(data) if isinstance(data, Mapping) else {"": data}
            names = choose_tables(table_names, list(inputs), "the data") if table_names else inputs
            inputs = {name: inputs[name] for name in names}
        else:
            inputs = read_tables(data, person, table=table_names, encoding=encoding)
            for table in inputs.values():
                stack.callback(table.close)
        spark_sources = {}
        if is_spark:
            from incrowd.io.spark_reader import open_spark_source

            for name, source in inputs.items():
                opened = open_spark_source(source, master, person, encoding)
                spark_sources[name] = stack.enter_context(opened)
        if len(inputs) > 1 or isinstance(data, Mapping):
            return _make_database(inputs, spark_sources, stack.pop_all().close)
        [table], close = inputs.values(), stack.pop_all().close
        return _make_table(table, next(iter(spark_sources.values()), None), close)


def _make_table(local: Table, source: SparkSource | None, close: Callable[[], None]) -> OpenTable:
    def make_backend(
        person: str | None, keep_anonymous: bool, derive: Derivation | None = None
    ) -> Backend:
        if source:
            from incrowd.core.backends.spark import SparkBackend
            from incrowd.io.spark_reader import derive_spark_source

            derived = derive_spark_source(source, derive) if derive else source
            return SparkBackend(derived, person, keep_anonymous)
        rows = derive(local.optional) if derive and local.optional else local
        return LocalBackend(rows, person, keep_anonymous)

    return OpenTable(source.table if source else local, make_backend, close)


def _make_database(
    inputs: Mapping[str, Any], sources: Mapping[str, SparkSource], close: Callable[[], None]
) -> OpenDatabase:
    tables = {
        name: table if isinstance(table, Table) else sources[name].table
        for name, table in inputs.items()
    }

    def load_backend(layout: DatabaseLayout, public: Mapping[str, pl.DataFrame]) -> Backend:
        backend: LinkedBackend | SparkLinkedBackend
        if sources:
            from incrowd.core.backends.spark_linked import SparkLinkedBackend

            backend = SparkLinkedBackend(layout, sources, public)
        else:
            backend = LinkedBackend(layout, tables, public)
        backend.load()
        return backend

    return OpenDatabase(tables, not sources, load_backend, close)
