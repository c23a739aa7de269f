"""Columns as floats and back, for the masks."""

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.errors import UserError
from incrowd.io.cells import count_decimals
from incrowd.io.dictionaries import factorize
from incrowd.spec.column_formats import MAX_DECIMALS, SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.values import to_floats, to_typed_series


def compute_ranks(column: pl.Series) -> Ints:
    """Values numbered in their order from 1, and missing as 0."""
    values, indices = factorize(column)  # far quicker than sorting every row's text
    return values.rank("dense").fill_null(0).to_numpy()[indices]


def compute_codes(column: pl.Series) -> Ints:
    """Values numbered from the most frequent down, missing counted as one of them."""
    ranks = compute_ranks(column)
    return np.argsort(np.argsort(-np.bincount(ranks), kind="stable"))[ranks]


def infer_step(column: pl.Series) -> float:
    """The difference between two neighbouring values that an ordered column could hold."""
    numbers = to_floats(column)
    if column.dtype.is_temporal():
        return next((step for step in (SECONDS_PER_DAY, 60) if not np.nansum(numbers % step)), 1)
    decimals = float(np.nanmax(count_decimals(np.unique(numbers)), initial=0))
    return 10.0**-decimals if decimals < MAX_DECIMALS else 0.0


def cast_like(column: pl.Series, numbers: Floats) -> pl.Series:
    """Numbers (dates as seconds, missing as NaN) under a column's name and type."""
    if column.dtype.is_temporal():
        return to_typed_series(column.name, numbers, ColumnFormat("datetime")).cast(column.dtype)
    return pl.Series(column.name, numbers, nan_to_null=True).cast(column.dtype, strict=False)


def round_like(column: pl.Series, numbers: Floats, rng: np.random.Generator) -> pl.Series:
    """Stochastic rounding to the step of `column`, which keeps both the mean and slight noise."""
    if step := infer_step(column):
        rounded = np.floor(numbers / step + rng.random(len(numbers))) * step
        numbers = rounded.round(max(0, round(-np.log10(step)))) + 0.0  # the sum turns -0 into 0
    return cast_like(column, numbers)


def choose_rows(count: int, rate: float, rng: np.random.Generator) -> Ints:
    """A fraction `rate` of the rows, in random order."""
    if not 0 <= rate <= 1:
        raise UserError(f"`rate=` must be from 0 to 1, not {rate:g}. For 20%, give 0.2.")
    return rng.choice(count, round(rate * count), replace=False)
