"""Gaussian noise for numbers and dates, and randomised response for categories."""

import math

import numpy as np
import polars as pl

from incrowd.errors import UserError
from incrowd.masking.values import choose_rows, round_like
from incrowd.spec.values import is_ordered, to_floats

MAX_SIGMA = 100.0


def add_noise(
    column: pl.Series, sigma: float, rate: float | None, rng: np.random.Generator
) -> pl.Series:
    """Perturb a fraction `rate` of the cells. Missing cells stay missing.

    Without a rate every number is perturbed, and categories lose as large a fraction of their
    signal: σ² / (1 + σ²).
    """
    if not 0 <= sigma <= MAX_SIGMA:
        raise UserError(
            f"`sigma=` is in standard deviations of the column, from 0 to {MAX_SIGMA:g}, "
            f"not {sigma:g}. Try 0.5."
        )
    if is_ordered(column) and column.drop_nulls().n_unique() > 2:
        return _add_gaussian(column, sigma, 1.0 if rate is None else rate, rng)
    return _randomize_response(column, sigma**2 / (1 + sigma**2) if rate is None else rate, rng)


def _add_gaussian(
    column: pl.Series, sigma: float, rate: float, rng: np.random.Generator
) -> pl.Series:
    numbers, rows = to_floats(column), np.sort(choose_rows(len(column), rate, rng))
    scale = sigma * np.nanstd(numbers)
    if not math.isfinite(scale):
        raise UserError(f"{column.name!r} holds numbers too large to add noise to. Rescale it.")
    if not scale or not len(rows):
        return column
    return column.clone().scatter(rows, round_like(column, rng.normal(numbers[rows], scale), rng))


def _randomize_response(column: pl.Series, rate: float, rng: np.random.Generator) -> pl.Series:
    """A drawn cell takes any value, even its original one: a certain flip could be undone."""
    rows = choose_rows(len(column), rate, rng)
    rows = rows[column.is_not_null().to_numpy()[rows]]
    first_indices = (column.is_first_distinct() & column.is_not_null()).arg_true().to_numpy()
    sources = np.arange(len(column))
    sources[rows] = rng.choice(first_indices, len(rows))
    return column.gather(sources)
