"""The backend for one machine: all its cores, a fixed amount of memory, and its disk beyond."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice

import polars as pl

from incrowd.core.backends.base import (
    Backend,
    Partial,
    Queries,
    Totals,
    compute_partials,
    reduce_partials,
)
from incrowd.core.backends.duplicates import collapse_duplicates, split_counts
from incrowd.core.backends.spill import Loader, Spill, group_by_key, normalize_batches
from incrowd.core.backends.value_counts import count_values, find_query_column, merge_value_counts
from incrowd.core.kernels.partition import Partition
from incrowd.io.dictionaries import categorize_texts
from incrowd.io.memory import get_memory_limit
from incrowd.io.table import PARTITION_ROWS, Table, get_partition_size
from incrowd.spec.queries import MAIN_TABLE, Query

type StoredPartition = Partition | Loader[bytes]

_MIN_CACHE_FRACTION, GROUPING_FRACTION = 0.2, 0.125  # of the memory limit
_MIN_PROJECTED_PARTITIONS = 24  # a projection has about one for each binary digit of a count


class LocalBackend(Backend):
    def __init__(
        self,
        table: Table,
        person: str | None = None,
        keep_anonymous: bool = False,
        related: Mapping[str, Table] = {},
    ) -> None:
        self.columns, self.person = table.columns, person
        self._keep_anonymous = keep_anonymous
        self._tables, self._spill = {**related, MAIN_TABLE: table}, Spill()
        self._partitions: dict[str, list[StoredPartition]] = {}
        self._projections: dict[str, dict[str | None, list[StoredPartition]]] = defaultdict(dict)
        self._free_bytes, self._cell_count, self._has_repeats = get_memory_limit(), 1, False

    def select_columns(self, names: Sequence[str]) -> None:
        self._tables[MAIN_TABLE] = self._tables[MAIN_TABLE].select(names)
        self._load_partitions(MAIN_TABLE)  # so that a damaged file or a full disk costs no budget

    def map[S, T](self, compute: Callable[[S], T], tasks: Iterable[S]) -> Iterator[T]:
        return map_in_order(compute, tasks)

    def close(self) -> None:
        self._partitions.clear()
        self._projections.clear()
        self._spill.close()

    def _scan(self, table: str, queries: Queries) -> Totals:
        partitions = self._load_partitions(table)
        by_column: dict[str | None, dict[int, Query]] = defaultdict(dict)
        columns = {index: find_query_column(query) for index, query in queries.items()}
        projections = self._project_columns(table, {*filter(None, columns.values())})
        for index, name in columns.items():
            by_column[name if projections.get(name) else None][index] = queries[index]

        def scan_partition(task: tuple[Queries, StoredPartition]) -> list[Partial]:
            partition = _restore_partition(task[1])
            totals, key_counts = compute_partials(task[0], partition)
            partition.memory.trim(self._free_bytes * _count_cells(partition) // self._cell_count)
            return [totals, *key_counts]

        tasks = (
            (subset, stored)
            for column, subset in by_column.items()
            for stored in projections.get(column, partitions)
        )
        partials = chain.from_iterable(map_in_order(scan_partition, tasks))
        return reduce_partials(queries, partials, get_memory_limit(GROUPING_FRACTION))

    def _project_columns(
        self, table: str, names: set[str]
    ) -> dict[str | None, list[StoredPartition]]:
        """By column, the partitions of its distinct values; none where they would save nothing."""
        partitions, projections = self._partitions[table], self._projections[table]
        names = names - {*projections, self.person}
        if names and not self._has_repeats and len(partitions) >= _MIN_PROJECTED_PARTITIONS:
            parts = map_in_order(lambda p: count_values(names, _restore_partition(p)), partitions)
            counts = merge_value_counts(parts, get_memory_limit(GROUPING_FRACTION))
            projections |= {name: [] for name in names}
            for name, rows in counts.items():
                projections[name] = self._pack_frames(split_counts(rows, PARTITION_ROWS), None)
        return projections

    def _load_partitions(self, name: str) -> list[StoredPartition]:
        """A table is read once. Its partitions stay in memory up to the limit."""
        if name in self._partitions:
            return self._partitions[name]
        table = self._tables[name]
        size = get_partition_size(len(table.columns))
        batches = normalize_batches(categorize_texts(table.batches(), self.person), self.person)
        limit = get_memory_limit(GROUPING_FRACTION)
        frames = (
            ((frame, 1) for frame in group_by_key(batches, self.person, size, limit))
            if self.person
            else collapse_duplicates(batches, size, limit)
        )
        return self._partitions.setdefault(name, self._pack_frames(frames, self.person))

    def _pack_frames(
        self, frames: Iterable[tuple[pl.DataFrame, int]], person: str | None
    ) -> list[StoredPartition]:
        """Each frame comes with its multiplicity."""

        def pack_frame(part: tuple[pl.DataFrame, int]) -> Partition:
            partition = Partition.of(part[0], person, self._keep_anonymous)
            return replace(partition, multiplicity=part[1])

        return list(map(self._store, map_in_order(pack_frame, frames)))

    def _store(self, partition: Partition) -> StoredPartition:
        self._has_repeats |= partition.has_repeats
        if self._free_bytes - (size := partition.nbytes) < get_memory_limit(_MIN_CACHE_FRACTION):
            return self._spill.put(partition.to_bytes())
        self._free_bytes -= size
        self._cell_count += _count_cells(partition)
        return partition


def _restore_partition(stored: StoredPartition) -> Partition:
    return stored if isinstance(stored, Partition) else Partition.from_bytes(stored())


def _count_cells(partition: Partition) -> int:
    """Its weight in the division of the cache. A row's owner counts as a cell."""
    return len(partition) * (len(partition.frame.values) + 1)


def map_in_order[S, T](compute: Callable[[S], T], tasks: Iterable[S]) -> Iterator[T]:
    """`compute` of each task on all cores, with only a few results pending at a time."""
    tasks = iter(tasks)
    if len(first := list(islice(tasks, 2))) < 2:
        yield from map(compute, first)
        return
    workers = pl.thread_pool_size()
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[T]] = deque()
        for task in chain(first, tasks):
            pending.append(pool.submit(compute, task))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
