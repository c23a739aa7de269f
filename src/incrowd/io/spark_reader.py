"""Opens a Spark session, and a frame, an address or a file as a `SparkSource`."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import polars as pl
import pyarrow as pa

from incrowd.errors import UserError
from incrowd.io.frames import flatten_types, make_lazy_table, mark_struct_fields, sample_cells
from incrowd.io.header import (
    HEADERLESS_FRAME_MESSAGE,
    SAMPLE_ROWS,
    has_data_names,
    make_unique_names,
)
from incrowd.io.optional import SparseColumns
from incrowd.io.read import read_table
from incrowd.io.spark_source import SparkSource, is_spark_input, translate_spark_errors
from incrowd.io.table import Derivation, Table

_SLICE_ROWS = 2**21
_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_QUIET = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}


def derive_spark_source(source: SparkSource, derive: Derivation) -> SparkSource:
    """The source of the table that `derive` makes of the optional columns of `source`."""
    optional = source.table.optional
    assert optional is not None
    if not isinstance(optional, SparseColumns) or optional.source.is_local:
        return _open_local_table(derive(optional), source.session)
    layout = replace(source.table, columns=derive(optional).columns)
    return replace(source, table=layout, read=partial(_read_derived, source.read, optional, derive))


@contextmanager
def open_spark_source(
    data: Any,
    master: str | None,
    person: str | None = None,
    encoding: str | None = None,
) -> Iterator[SparkSource]:
    """`data` is a Spark frame, the address of Parquet files, or whatever `read_table` takes."""
    is_frame, table = hasattr(data, "sparkSession"), None
    is_address = is_spark_input(data) and not is_frame
    if not (is_frame or is_address):
        table = read_table(data, person, encoding=encoding)
        if not table.is_portable:
            table.close()
            raise UserError(
                "Spark's executors cannot read a database, a stream, or an SPSS, Stata or SAS "
                "file. Use `engine='local'`, or pass a Spark frame."
            )
    session, is_new = (data.sparkSession, False) if is_frame else _start_session(master)
    try:
        with translate_spark_errors():
            frame = session.read.parquet(data) if is_address else data
            source = _open_local_table(table, session) if table else _open_frame(frame)
        yield source
    finally:
        if is_new:
            session.stop()


def _start_session(master: str | None) -> tuple[Any, bool]:
    """The caller's session, else one on `master`, else one that only this machine can reach."""
    try:
        from pyspark.errors import PySparkRuntimeError
        from pyspark.sql import SparkSession
    except ImportError:
        raise UserError("`engine='spark'` needs PySpark: pip install 'incrowd[spark]'.") from None
    try:
        return SparkSession.active(), False
    except PySparkRuntimeError:
        builder = SparkSession.builder.appName("incrowd").config(map={**_QUIET})
    if master is None and "PYSPARK_GATEWAY_PORT" not in os.environ:  # spark-submit sets it
        master = "local[*]"
    if master:
        builder = builder.master(master)
    if master and master.startswith("local"):
        builder = builder.config(map={**_LOOPBACK})
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    try:
        with _use_private_local_directories():
            session = builder.config("spark.log.level", "OFF").getOrCreate()
    except Exception as error:  # PySpark raises many kinds here, and no row has been read yet
        raise UserError(
            f"Spark did not start: {str(error).splitlines()[0]} "
            "It needs Java 17 or later, and a `master=` that it can reach."
        ) from None
    return session, True


@contextmanager
def _use_private_local_directories() -> Iterator[None]:
    """Give a JVM that starts in the block owner-only directories for its shuffle files."""
    configured = os.environ.get("SPARK_LOCAL_DIRS")
    parents = configured.split(",") if configured else [None]
    directories = [tempfile.mkdtemp(prefix="incrowd-spark-", dir=parent) for parent in parents]
    for directory in directories:  # the JVM outlives its session, and keeps its environment
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    os.environ["SPARK_LOCAL_DIRS"] = ",".join(directories)
    try:
        yield
    finally:
        del os.environ["SPARK_LOCAL_DIRS"]
        if configured:
            os.environ["SPARK_LOCAL_DIRS"] = configured


def _open_frame(frame: Any) -> SparkSource:
    from pyspark.sql.pandas.types import to_arrow_schema

    names, frame = frame.columns, frame.toDF(*make_unique_names(frame.columns))
    empty = pl.DataFrame(to_arrow_schema(frame.schema, timezone="UTC").empty_table())
    table = Table(
        _refuse_local_read,
        tuple(flatten_types(empty.lazy()).collect_schema()),
        "pandas",
        is_local=False,
    )
    # Spark takes a dot in a name for a field, so executors put the names back themselves.
    nameless = frame.toDF(*(f"c{index}" for index in range(empty.width)))
    nameless = nameless.select(
        *(_repair_text(nameless[f.name], f.dataType).alias(f.name) for f in nameless.schema)
    )
    _validate_names(names, nameless, empty)
    table = mark_struct_fields(table, empty.schema.items())
    return SparkSource(
        table, nameless, partial(_read_batches, empty), frame.count, frame.sparkSession
    )


def _repair_text(column: Any, dtype: Any) -> Any:
    """Spark's strings may hold invalid UTF-8, which Polars would reject with the whole batch."""
    from pyspark.sql import functions, types

    match dtype:
        case types.StringType() | types.CharType() | types.VarcharType():
            return functions.make_valid_utf8(column)
        case types.StructType():
            fields = (_repair_text(column[f.name], f.dataType).alias(f.name) for f in dtype)
            return functions.struct(*fields)
        case types.ArrayType() | types.MapType():  # these are read as missing cells anyway
            return functions.lit(None).cast(dtype)
    return column


class _SampleRequiredError(Exception):
    """The column names alone do not say whether they are a row of data."""


def _validate_names(names: list[str], frame: Any, empty: pl.DataFrame) -> None:
    """Only if the names do not decide are the first rows read, by one executor."""

    def require_sample() -> NoReturn:
        raise _SampleRequiredError

    def classify_names(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = pl.concat([empty, *(_convert_batch(empty, batch) for batch in batches)])
        is_data = has_data_names(names, lambda: sample_cells(rows.lazy()))
        yield pa.record_batch({"is_data": [is_data]})

    try:
        is_data = has_data_names(names, require_sample)
    except _SampleRequiredError:
        results = (
            frame.limit(SAMPLE_ROWS).repartition(1).mapInArrow(classify_names, "is_data boolean")
        )
        is_data = any(row.is_data for row in results.collect())
    if is_data:
        raise UserError(HEADERLESS_FRAME_MESSAGE)


def _open_local_table(table: Table, session: Any) -> SparkSource:
    """Executors read the file themselves, as the local engine would: Parquet in slices."""
    if table.scan is None:
        count, tasks = 1 + sum(file.stat().st_size for file in table.files) // 50, 1
    else:
        count = table.scan.select(pl.len()).collect().item()
        tasks = max(session.sparkContext.defaultParallelism, count // _SLICE_ROWS)
    read = partial(_read_slices, table, -(-count // tasks))
    layout = replace(table, batches=_refuse_local_read, scan=None, is_local=False)
    return SparkSource(
        layout, session.range(tasks, numPartitions=tasks), read, lambda: count, session
    )


def _read_batches(empty: pl.DataFrame, batches: Iterable[pa.RecordBatch]) -> Iterator[pl.DataFrame]:
    yield flatten_types(empty.lazy()).collect()
    for batch in batches:
        yield flatten_types(_convert_batch(empty, batch).lazy()).collect()


def _convert_batch(empty: pl.DataFrame, batch: pa.RecordBatch) -> pl.DataFrame:
    return pl.DataFrame(batch.rename_columns(empty.columns)).cast(empty.schema)


def _read_derived(
    read: Callable[[Iterable[pa.RecordBatch]], Iterator[pl.DataFrame]],
    optional: SparseColumns,
    derive: Derivation,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pl.DataFrame]:
    partition = replace(optional.source, batches=lambda: read(batches))
    return derive(replace(optional, source=partition)).batches()


def _read_slices(
    table: Table, size: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pl.DataFrame]:
    for index in (index for batch in batches for index in batch[0].to_pylist()):
        part = (
            table if table.scan is None else make_lazy_table(table.scan.slice(index * size, size))
        )
        yield from part.batches()


def _refuse_local_read() -> Iterator[pl.DataFrame]:
    raise UserError(
        "With `engine='spark'` the rows stay on the executors, and this step needs them."
    )
