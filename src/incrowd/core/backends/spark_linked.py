"""Related tables on a cluster: the joins of `linked.py`, with a shuffle before each grouping."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import polars as pl

from incrowd.core.backends.linked import (
    GROUP_ROWS,
    Batch,
    cogroup,
    list_read_columns,
    split_anonymous,
    split_batch,
)
from incrowd.core.backends.spark import (
    TASK_MEMORY_LIMIT,
    TASK_ROWS,
    ShuffleRecord,
    SparkBackend,
    add_stage,
    shuffle_records,
)
from incrowd.core.kernels.links import Frames, assign_owners, normalize_rows, pack_tables
from incrowd.io.spark_source import SparkSource, translate_spark_errors
from incrowd.io.table import rebatch
from incrowd.spec.layout import EXCLUDED_TABLE, DatabaseLayout, TableLayout

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class SparkLinkedBackend(SparkBackend):
    def __init__(
        self, layout: DatabaseLayout, sources: Mapping[str, SparkSource], public: Frames
    ) -> None:
        super().__init__(next(iter(sources.values())), layout.person)
        self._layout, self._related, self._public = layout, sources, public

    def load(self) -> None:
        layout, person = self._layout, self._layout.person
        tables = [table for table in layout.tables if not table.is_implicit]
        with translate_spark_errors():
            row_count = sum(self._related[table.name].count_rows() for table in tables)
            task_count = max(self._context.defaultParallelism, row_count // TASK_ROWS)

            def cogroup_by(key: str, parts: Iterable[DataFrame]) -> DataFrame:
                split = (
                    add_stage(part, partial(_split_batches, key, task_count)) for part in parts
                )
                return shuffle_records(reduce(lambda a, b: a.union(b), split), task_count)

            owned: dict[str, DataFrame] = {}
            for table in tables:
                source = self._related[table.name]
                records = add_stage(source.frame, partial(_normalize, table, person), source.read)
                if person not in table.key_names:
                    claims = add_stage(owned[str(table.parent)], partial(_claim, table, person))
                    records = cogroup_by(str(table.link), [claims, records])
                    records = add_stage(records, partial(_assign_owners, table, person))
                owned[table.name] = records
            grouped = cogroup_by(person, owned.values())
            packed = add_stage(grouped, partial(_pack, layout, self._public)).persist()
            for index, name in enumerate(_list_partition_tables(layout)):
                self._partitions[name] = packed.filter(packed.bucket == index), task_count
            self._partitions[""] = packed, task_count  # so that `close` frees it


def _list_partition_tables(layout: DatabaseLayout) -> list[str]:
    return [*(table.name for table in layout.tables), EXCLUDED_TABLE]


def _normalize(
    table: TableLayout, person: str, frames: Iterable[pl.DataFrame]
) -> Iterator[ShuffleRecord]:
    for frame in rebatch((f.select(list_read_columns(table)) for f in frames), GROUP_ROWS):
        batches = split_anonymous(table, person, normalize_rows(table, person, frame))
        yield from map(ShuffleRecord, batches)


def _claim(child: TableLayout, person: str, batches: Iterable[Batch]) -> Iterator[ShuffleRecord]:
    for name, rows in batches:
        if name == child.parent:
            yield ShuffleRecord((name, rows.select(child.link, person)))


def _split_batches(key: str, task_count: int, batches: Iterable[Batch]) -> Iterator[ShuffleRecord]:
    from pyspark import TaskContext

    start = TaskContext.get().partitionId() << 32  # type: ignore[union-attr]
    for position, (name, rows) in enumerate(batches, start):
        for bucket, part in split_batch(rows, key, 4 * task_count, seed=99).items():
            yield ShuffleRecord((name, part), bucket, position)


def _assign_owners(
    table: TableLayout, person: str, batches: Iterable[Batch]
) -> Iterator[ShuffleRecord]:
    for frames in cogroup(batches, str(table.link), TASK_MEMORY_LIMIT):
        if (rows := assign_owners(table, person, frames)) is not None:
            yield ShuffleRecord((table.name, rows))


def _pack(layout: DatabaseLayout, public: Frames, batches: Any) -> Iterator[ShuffleRecord]:
    """Each record's bucket is the index of its table."""
    for frames in cogroup(batches, layout.person, TASK_MEMORY_LIMIT):
        partitions = pack_tables(layout, public, frames)
        for index, name in enumerate(_list_partition_tables(layout)):
            yield ShuffleRecord(partitions[name].to_bytes(), index)
