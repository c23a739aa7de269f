"""The information loss of a mask, and the verification of k-anonymity, from its output alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.spec.column_formats import SECONDS_PER_DAY
from incrowd.spec.values import is_ordered, to_floats


@dataclass(frozen=True)
class ColumnChange:
    column: str
    changed: float  # the fraction of cells
    l1_distance: float | None  # the mean absolute change of a number, or of a date in days


@dataclass(frozen=True)
class EquivalenceClasses:
    """The groups of rows that have the same masked values."""

    count: int  # the attribution paper's discernibility
    smallest: int
    certainty_penalty: float


def measure_change(real: pl.Series, masked: pl.Series) -> ColumnChange:
    changed = float(real.ne_missing(masked).to_numpy().mean())
    if not is_ordered(real):
        return ColumnChange(real.name, changed, None)
    unit = SECONDS_PER_DAY if real.dtype.is_temporal() else 1
    distances = np.abs(to_floats(real) - to_floats(masked))
    distances = distances[~np.isnan(distances)] / unit
    return ColumnChange(real.name, changed, float(distances.mean()) if len(distances) else 0.0)


def verify_classes(
    real: pl.DataFrame, masked: pl.DataFrame, k: int, min_distinct: Mapping[str, int]
) -> EquivalenceClasses:
    """Group `real` by the columns of `masked`. Each class must reach `k` and `min_distinct`."""
    penalty_sum = pl.sum_horizontal(_compute_penalty(real[name]) for name in masked.columns)
    summaries = [pl.len(), penalty_sum, *(_select_real(name).n_unique() for name in min_distinct)]
    keys = [column.alias(f"key {index}") for index, column in enumerate(masked)]
    rows = real.rename(lambda name: f"real {name}")
    groups = rows.with_columns(keys).lazy().group_by(key.name for key in keys)
    query = groups.agg(summary.alias(str(index)) for index, summary in enumerate(summaries))
    table = query.collect(engine="streaming")
    sizes, penalty, *distinct = (column.to_numpy() for column in table.drop(k.name for k in keys))
    pairs = zip([sizes, *distinct], [k, *min_distinct.values()], strict=True)
    if any(counts.min() < minimum for counts, minimum in pairs):
        raise RuntimeError("an equivalence class violates k or l-diversity, so no table is written")
    mean_penalty = math.fsum(sizes * penalty) / real.height / len(keys)  # the same in any order
    return EquivalenceClasses(len(sizes), int(sizes.min()), mean_penalty)


def _select_real(name: str) -> pl.Expr:
    return pl.col(f"real {name}")  # the prefix prevents a collision with a key's name


def _compute_penalty(column: pl.Series) -> pl.Expr:
    """A class's range over the column's; for a category, its values over the column's."""
    if not is_ordered(column):
        distinct = _select_real(column.name).n_unique()
        return distinct * (distinct > 1) / column.n_unique()
    value, all_values = _select_real(column.name).to_physical() / 2, column.to_physical() / 2
    span = (value.max() - value.min()) / ((all_values - all_values.min()).max() or 1)
    is_mixed = value.count().is_between(0, pl.len(), closed="none")
    return pl.when(is_mixed).then(1.0).otherwise(span.fill_null(0))
