"""A random sample of a table, for statistics that gain nothing from more rows."""

from typing import NamedTuple

import numpy as np
import polars as pl

from incrowd.io.memory import limit_row_count
from incrowd.io.person import normalize_person_keys
from incrowd.io.table import Table

_HASH = "\0hash"
_SLACK = 1.5  # the candidates that are held, over the size of the sample


class RowSample(NamedTuple):
    rows: pl.DataFrame
    weight: float  # how many of the table's rows each one represents


def sample_table(table: Table, max_rows: int, person: str | None = None) -> RowSample:
    """As `sample_rows`, with fewer rows where the memory limit requires it."""
    return sample_rows(table, limit_row_count(max_rows, len(table.columns)), person)


def sample_rows(table: Table | pl.DataFrame, max_rows: int, person: str | None = None) -> RowSample:
    """At most `max_rows` rows in their order; with `person`, all the rows of some people.

    It keeps the rows or people with the lowest hashes, so one pass holds few rows.
    """
    batches: list[pl.DataFrame] = []
    offset, keyed_count, threshold = 0, 0, np.iinfo(np.uint64).max
    for batch in table.batches() if isinstance(table, Table) else [table]:
        indices = pl.int_range(offset, offset := offset + batch.height, eager=True)
        keys = normalize_person_keys(batch[person]) if person else indices
        keyed_count += keys.count()
        batch = batch.with_columns(keys.hash().alias(_HASH))
        batches.append(batch.filter(keys.is_not_null() & (pl.col(_HASH) <= threshold)))
        if sum(map(len, batches)) > _SLACK * max_rows:
            batches = [_keep_lowest(pl.concat(batches), max_rows)]
            threshold = batches[0][_HASH].max()  # type: ignore[assignment]
    rows = _keep_lowest(pl.concat(batches), max_rows).drop(_HASH).rechunk()
    return RowSample(rows, keyed_count / rows.height if keyed_count else 1.0)


def _keep_lowest(rows: pl.DataFrame, max_rows: int) -> pl.DataFrame:
    if rows.height <= max_rows:
        return rows
    lowest, first_excluded = rows[_HASH].sort()[[0, max_rows]]
    # One person may have more rows than the whole sample; only then are their rows truncated.
    return rows.filter((pl.col(_HASH) < first_excluded) | (pl.col(_HASH) == lowest)).head(max_rows)
