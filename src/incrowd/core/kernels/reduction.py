"""The kernel of `Reduce`: each person becomes one row, with aggregates of their own rows."""

import numpy as np
import polars as pl

from incrowd.core.kernels.expressions import aggregate, evaluate_series
from incrowd.core.kernels.partition import PackedColumns, Partition
from incrowd.spec.views import Reduce, Reducer


def reduce_rows(step: Reduce, rows: Partition) -> Partition:
    defined: dict[str, pl.Series] = {}
    for name, reducer, value in step.definitions:
        values = evaluate_series(value, rows, defined)
        defined[name] = (
            _reduce_series(reducer, values, rows).gather(rows.people) if reducer else values
        )
    outputs = pl.DataFrame({name: defined[key].gather(rows.starts) for name, key in step.outputs})
    added = Partition.of(outputs.cast({pl.Time: pl.String, pl.Null: pl.String}), None).frame
    first = rows.frame.take(rows.starts)
    codes = {name: first.codes(name) for name in first.values} | added.all_codes
    columns = PackedColumns(first.values | added.values, codes, first.person)
    return Partition(columns, rows.owner[rows.starts], {}, columns.cache)


def _reduce_series(reducer: Reducer, values: pl.Series, rows: Partition) -> pl.Series:
    if reducer in ("sum", "mean"):  # Polars would round a sum differently in another partition
        numbers = values.cast(pl.Float64).to_numpy()
        totals = aggregate(reducer, numbers, rows.people, len(rows.starts))
        return pl.Series(np.where(np.isfinite(totals), totals, np.nan), nan_to_null=True)
    value = pl.col("value")
    exact = {
        "min": value.min(),
        "max": value.max(),
        "count": value.count().cast(pl.Int64),
        "count_distinct": value.drop_nulls().n_unique().cast(pl.Int64),
    }
    frame = pl.DataFrame({"owner": pl.Series(rows.owner).set_sorted(), "value": values})
    return frame.group_by("owner", maintain_order=True).agg(exact[reducer])["value"]
