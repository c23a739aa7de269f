"""What the session needs of a machine that holds rows, and the steps that every scan shares.

Totals of partitions merge directly. The people with one key may lie in any partition, so counts
of keys are first grouped by key, in buckets of bounded size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Self

import polars as pl

from incrowd.core.backends.spill import group_by_key
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import REGISTRY, Total, compute_total
from incrowd.spec.queries import MAIN_TABLE, Query

type Queries = Mapping[int, Query]  # by index
type Totals = dict[int, Total]  # by the query's index
type Partial = Totals | pl.DataFrame  # totals to merge, or counts with KEY_COUNT_SCHEMA

KEY_COUNT_SCHEMA = {"key": pl.String, "people": pl.Int64, "query": pl.UInt32}
_BUCKET_KEYS = 2**20


class Backend(ABC):
    """Named tables, in each of which the column `person` identifies the person."""

    columns: tuple[str, ...]  # of the main table
    person: str | None
    default_table: str = MAIN_TABLE  # which answers the queries that name no table

    def for_table(self, table: str, columns: Sequence[str]) -> Self:
        """The same rows, with another default table. Closing either backend closes both."""
        other = copy(self)
        other.default_table, other.columns = table, tuple(columns)
        return other

    def aggregate(self, queries: Sequence[Query]) -> list[Total]:
        """Each query's exact total over all people, from one scan of each table."""
        totals: Totals = {}
        for table in dict.fromkeys(query.table for query in queries):
            batch = {index: query for index, query in enumerate(queries) if query.table == table}
            totals |= self._scan(self.default_table if table == MAIN_TABLE else table, batch)
        return [totals[index] for index in range(len(queries))]

    @abstractmethod
    def _scan(self, table: str, queries: Queries) -> Totals: ...

    @abstractmethod
    def select_columns(self, names: Sequence[str]) -> None:
        """Leave the main table's other columns unread. Call it before the first query."""

    @abstractmethod
    def map[S, T](self, compute: Callable[[S], T], tasks: Iterable[S]) -> Iterator[T]:
        """`compute` of each task, in order, on the backend's cores. It is for work on no rows."""

    @abstractmethod
    def close(self) -> None:
        """Free whatever holds the rows."""


def compute_partials(queries: Queries, partition: Partition) -> tuple[Totals, list[pl.DataFrame]]:
    """The totals of a partition, apart from its counts of keys."""
    totals = {index: compute_total(query, partition) for index, query in queries.items()}
    key_counts = [
        totals.pop(index).with_columns(query=pl.lit(index, pl.UInt32))
        for index, query in queries.items()
        if REGISTRY[type(query)].reduce_keys
    ]
    return totals, key_counts


def merge_totals(queries: Queries, totals: Totals, part: Totals) -> None:
    for index, total in part.items():
        merge = REGISTRY[type(queries[index])].merge
        totals[index] = merge(totals[index], total) if index in totals else total


def reduce_partials(queries: Queries, partials: Iterable[Partial], memory_limit: int) -> Totals:
    """The merged totals. `partials` must hold every count of each of its keys."""
    totals: Totals = {}

    def filter_key_counts() -> Iterator[pl.DataFrame]:
        for partial in partials:
            if isinstance(partial, pl.DataFrame):
                yield partial
            else:
                merge_totals(queries, totals, partial)

    for bucket in group_by_key(filter_key_counts(), "key", _BUCKET_KEYS, memory_limit):
        for index, query in queries.items():
            if reduce_keys := REGISTRY[type(query)].reduce_keys:
                counts = bucket.filter(query=index).group_by("key").agg(pl.col("people").sum())
                merge_totals(queries, totals, {index: reduce_keys(counts)})
    return totals
