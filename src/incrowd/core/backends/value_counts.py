"""A column's distinct values with their counts, which answer a query of that column alone.

Where each person has one row, people with the same cell add the same to such a query. So, as in
`duplicates.py`, it runs on the distinct values with multiplicities, and its total is unchanged.
"""

from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from incrowd.core.backends.duplicates import COUNT
from incrowd.core.kernels.expressions import find_sole_column
from incrowd.core.kernels.partition import Partition
from incrowd.spec.queries import Count, DuplicateCount, PartitionSelection, Query

type ValueCounts = dict[str, pl.DataFrame]  # by column: its values, and their COUNT

_ROW_BYTES = 16  # of a number and its count
_MAX_DISTINCT = 0.125  # the fraction of distinct values above which a scan of the rows is as quick


def find_query_column(query: Query) -> str | None:
    """The column whose cell alone decides a row's contribution, if there is one."""
    if query.base_view or getattr(query, "view", ()):
        return None
    match query:
        case Count(axes=(axis,)):
            return find_sole_column(axis.code)
        case PartitionSelection(text=text) | DuplicateCount(text=text):
            return find_sole_column(text)
    return None


def count_values(names: Collection[str], partition: Partition) -> ValueCounts:
    def count_column(name: str) -> pl.DataFrame:
        values = partition.frame.values[name]
        counts = np.bincount(partition.frame.codes(name), minlength=len(values))
        return pl.DataFrame({name: values, COUNT: counts * partition.multiplicity})

    return {name: count_column(name) for name in names}


def merge_value_counts(parts: Iterator[ValueCounts], memory_limit: int) -> ValueCounts:
    """The counts over all `parts`, without the columns that have too many distinct values."""
    counts, max_rows = next(parts), memory_limit // _ROW_BYTES
    for part in parts:
        counts = {name: rows.vstack(part[name]) for name, rows in counts.items()}
        if sum(map(len, counts.values())) > max_rows:
            counts = _sum_counts(counts)
            while sum(map(len, counts.values())) > max_rows / 2:
                del counts[max(zip(map(len, counts.values()), counts, strict=True))[1]]
    counts = _sum_counts(counts)
    return {n: r for n, r in counts.items() if len(r) <= _MAX_DISTINCT * int(r[COUNT].sum())}


def _sum_counts(counts: ValueCounts) -> ValueCounts:
    return {name: rows.group_by(pl.first()).sum() for name, rows in counts.items()}
