"""Swapping, which the masking thesis calls sampling."""

import numpy as np
import polars as pl

from incrowd.masking.values import choose_rows


def swap_cells(column: pl.Series, rate: float, rng: np.random.Generator) -> pl.Series:
    """Shuffle a fraction `rate` of the cells among themselves."""
    rows = choose_rows(len(column), rate, rng)
    sources = np.arange(len(column))
    sources[np.sort(rows)] = rows
    return column.gather(sources)
