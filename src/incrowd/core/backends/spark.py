"""The backend for a cluster: the same kernels on each partition, and only totals on the driver.

A stage is a pure function from records to records, and Spark keeps one attempt of each task, so
a retry changes no sum. A record's value is the backend's own output, pickled as Spark pickles
the functions themselves.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl
import pyarrow as pa

from incrowd.core.backends.base import (
    KEY_COUNT_SCHEMA,
    Backend,
    Queries,
    Totals,
    compute_partials,
    merge_totals,
    reduce_partials,
)
from incrowd.core.backends.spill import group_by_key, normalize_batches, split_by_hash
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import REGISTRY
from incrowd.errors import UserError
from incrowd.io.spark_source import SparkSource, require_polars_version, translate_spark_errors
from incrowd.io.table import get_partition_size, rebatch
from incrowd.spec.queries import MAIN_TABLE

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

TASK_MEMORY_LIMIT = 2**27  # bytes of rows that a task holds before it spills
TASK_ROWS = 2**21


class ShuffleRecord(NamedTuple):
    value: object
    bucket: int = 0  # a shuffle sends each bucket to one task,
    position: int = 0  # in this order


class SparkBackend(Backend):
    def __init__(
        self,
        source: SparkSource,
        person: str | None,
        keep_anonymous: bool = False,
        related: Mapping[str, SparkSource] = {},
    ) -> None:
        self.columns, self.person = source.table.columns, person
        self._sources, self._keep_anonymous = {**related, MAIN_TABLE: source}, keep_anonymous
        self._names = {name: source.table.columns for name, source in self._sources.items()}
        self._partitions: dict[str, tuple[DataFrame, int]] = {}  # with the number of tasks
        self._context = source.session.sparkContext

    def select_columns(self, names: Sequence[str]) -> None:
        self._names[MAIN_TABLE] = tuple(names)

    def map[S, T](self, compute: Callable[[S], T], tasks: Iterable[S]) -> Iterator[T]:
        tasks = iter(tasks)
        while batch := list(islice(tasks, min(4 * self._context.defaultParallelism, 32))):
            with translate_spark_errors():
                results = self._context.parallelize(batch, len(batch)).map(compute).collect()
            yield from results

    def close(self) -> None:
        for partitions, _ in self._partitions.values():
            partitions.unpersist()
        self._partitions.clear()

    def _scan(self, table: str, queries: Queries) -> Totals:
        entries = [REGISTRY[type(query)] for query in queries.values()]
        if not all(entry.sensitivity for entry in entries):
            raise UserError("This method needs all rows on one machine. Use `engine='local'`.")
        with translate_spark_errors():
            if table not in self._partitions:
                self._partitions[table] = self._load_partitions(table)
            records, task_count = self._partitions[table]
            records = add_stage(records, partial(_scan_partitions, queries, task_count))
            if any(entry.reduce_keys for entry in entries):  # a rare key must stay on executors
                records = add_stage(
                    shuffle_records(records, task_count), partial(_reduce_keys, queries)
                )
            totals = [pickle.loads(record.value) for record in records.collect()]
        # The empty counts give a total to a query that has no keys.
        partials = [pl.DataFrame(schema=KEY_COUNT_SCHEMA), *totals]
        return reduce_partials(queries, partials, TASK_MEMORY_LIMIT)

    def _load_partitions(self, table: str) -> tuple[DataFrame, int]:
        """Packed partitions, read once and kept on the executors, and the number of tasks."""
        source, names = self._sources[table], self._names[table]
        if not (row_count := source.count_rows()):
            raise UserError("The table is empty: it has a header but no rows.")
        task_count = max(self._context.defaultParallelism, row_count // TASK_ROWS)
        size, records = get_partition_size(len(names)), source.frame
        read: Any = partial(_read_columns, source.read, names, self.person)
        if self.person:
            records = add_stage(records, partial(_split_rows, self.person, task_count, size), read)
            records, read = shuffle_records(records, task_count), _read_values
        pack = partial(_pack_partitions, self.person, self._keep_anonymous, size)
        return add_stage(records, pack, read).persist(), task_count


def _read_columns(
    read: Any, names: Sequence[str], person: str | None, batches: Any
) -> Iterator[pl.DataFrame]:
    return normalize_batches((frame.select(names) for frame in read(batches)), person)


def _read_values(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    return (pickle.loads(value) for batch in batches for value in batch["value"].to_pylist())


def add_stage(
    frame: DataFrame, compute: Callable[[Any], Iterable[ShuffleRecord]], read: Any = _read_values
) -> DataFrame:
    driver_version = pl.__version__

    def run_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        require_polars_version(driver_version)
        for value, bucket, position in compute(read(batches)):
            yield pa.record_batch(
                {"value": [pickle.dumps(value)], "bucket": [bucket], "position": [position]}
            )

    return frame.mapInArrow(run_task, "value binary, bucket long, position long")


def shuffle_records(records: DataFrame, task_count: int) -> DataFrame:
    return records.repartition(task_count, "bucket").sortWithinPartitions("position")


def _split_records(
    frame: pl.DataFrame, key: str, task_count: int, position: int = 0
) -> Iterator[ShuffleRecord]:
    # Spark hashes buckets to tasks, so the load is even only with several buckets for each task.
    for bucket, rows in split_by_hash(frame, key, 4 * task_count, seed=99).items():
        yield ShuffleRecord(rows, bucket, position)


def _split_rows(
    person: str, task_count: int, size: int, frames: Iterable[pl.DataFrame]
) -> Iterator[ShuffleRecord]:
    from pyspark import TaskContext

    start = TaskContext.get().partitionId() << 32  # type: ignore[union-attr]
    for position, frame in enumerate(rebatch(frames, 4 * size), start):
        yield from _split_records(frame, person, task_count, position)


def _pack_partitions(
    person: str | None, keep_anonymous: bool, size: int, frames: Iterable[pl.DataFrame]
) -> Iterator[ShuffleRecord]:
    for frame in group_by_key(frames, person, size, TASK_MEMORY_LIMIT):
        yield ShuffleRecord(Partition.of(frame, person, keep_anonymous).to_bytes())


def _scan_partitions(
    queries: Queries, task_count: int, partitions: Iterable[bytes]
) -> Iterator[ShuffleRecord]:
    totals: Totals = {}
    for data in partitions:
        part, key_counts = compute_partials(queries, Partition.from_bytes(data))
        merge_totals(queries, totals, part)
        if key_counts:
            yield from _split_records(pl.concat(key_counts), "key", task_count)
    yield ShuffleRecord(totals)


def _reduce_keys(queries: Queries, partials: Iterable[Any]) -> Iterator[ShuffleRecord]:
    yield ShuffleRecord(reduce_partials(queries, partials, TASK_MEMORY_LIMIT))
