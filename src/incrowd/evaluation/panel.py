"""What a panel shows over time: totals, persistence, and effects within and between people."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.core.backends.local import LocalBackend
from incrowd.errors import UserError
from incrowd.evaluation.exact import ExactSession
from incrowd.io.table import Table
from incrowd.spec.column_formats import MAX_DECIMALS, ColumnFormat
from incrowd.spec.expressions import number
from incrowd.spec.periods import PERIODS
from incrowd.spec.values import to_floats, to_typed_series
from incrowd.synthesis.relational.siblings import find_varying_columns


def find_varying_numbers(frame: pl.DataFrame, person: str, time: str) -> list[str]:
    """The numeric columns that change within people, with the largest totals first."""
    names = [c.name for c in frame if c.dtype.is_numeric() and c.name not in (person, time)]
    values = {name: number(name, ColumnFormat("number", MAX_DECIMALS)) for name in names}
    with closing(LocalBackend(Table.of(frame.select(person, *names)), person)) as backend:
        varying = find_varying_columns(ExactSession(backend), values, frame[person].n_unique(), 1)
    return sorted(varying, key=lambda name: -frame[name].cast(pl.Float64).sum())


def merge_by_period(
    frame: pl.DataFrame, person: str, time: str, period: str | None, amounts: Sequence[str]
) -> pl.DataFrame:
    """A row a person and period: with `period`, `amounts` add up; else the first stays."""
    frame = frame.drop_nulls([person, time])
    if period:
        if frame[time].dtype not in (pl.Date, pl.Datetime):
            raise UserError(f"`period=` needs dates, but {time!r} does not hold dates.")
        indices = PERIODS[period].compute_index(to_floats(frame[time]))
        starts = PERIODS[period].compute_start(indices)
        frame = frame.with_columns(to_typed_series(time, starts, ColumnFormat("date")))
    summed = amounts if period else ()
    merged = (
        pl.when(column.count() > 0).then(column.sum()) if name in summed else column.first()
        for name in frame.columns
        if name not in (person, time)
        for column in [pl.col(name)]
    )
    return frame.group_by(person, time, maintain_order=True).agg(merged).select(frame.columns)


def sum_by_period(frame: pl.DataFrame, periods: pl.Series, name: str | None) -> Floats:
    """A column's sum in each of `periods`; without a column, the number of rows."""
    indexed = _index_periods(frame, periods)
    amounts = indexed[name].cast(pl.Float64).fill_null(0).to_numpy() if name else None
    return np.bincount(indexed[periods.name].to_numpy(), amounts, len(periods)).astype(float)


def compute_autocorrelation(
    frame: pl.DataFrame, person: str, periods: pl.Series, name: str, lag: int, within: bool
) -> float:
    """Between a person's values `lag` periods apart; `within` subtracts each person's mean."""
    value = pl.col(name).cast(pl.Float64)
    value -= within * value.mean().over(person)
    rows = _index_periods(frame, periods).select(person=person, period=periods.name, value=value)
    earlier = rows.with_columns(pl.col("period") + lag)
    pairs = rows.join(earlier, on=["person", "period"]).drop_nulls()
    return compute_correlation(pairs["value"].to_numpy(), pairs["value_right"].to_numpy())


def compute_correlation(first: Floats, second: Floats) -> float:
    is_defined = len(first) > 2 and np.ptp(first) > 0 and np.ptp(second) > 0
    return float(np.corrcoef(first, second)[0, 1]) if is_defined else np.nan


def _index_periods(frame: pl.DataFrame, periods: pl.Series) -> pl.DataFrame:
    """The rows within the span of `periods`, their times replaced by the period's index."""
    time = periods.name
    inside = frame.filter(pl.col(time).is_between(periods[0], periods[-1]))
    indices = periods.cast(inside[time].dtype).search_sorted(inside[time], side="right")
    return inside.with_columns((indices.cast(pl.Int64) - 1).alias(time))
