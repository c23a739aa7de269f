"""A Gaussian copula: each column keeps its distribution, and normal scores carry the dependence."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.masking.values import compute_codes, compute_ranks, round_like
from incrowd.spec.values import is_ordered, to_floats

_MAX_DISCRETE_VALUES = 50  # such numbers may be codes, so they are not interpolated
_RIDGE = 1e-6


def apply_copula(
    frame: pl.DataFrame, columns: Sequence[str], rng: np.random.Generator
) -> pl.DataFrame:
    """New values for `columns`, drawn given the frame's other columns, which stay as they are."""

    def compute_scores(names: Sequence[str]) -> Floats:
        rows = (_compute_normal_scores(_compute_levels(frame[name])) for name in names)
        return np.fromiter(rows, (float, (frame.height,)), len(names))

    unmasked = [name for name in frame.columns if name not in columns]
    latent = _draw_latent(compute_scores(columns), compute_scores(unmasked), rng)
    drawn = zip(columns, latent, strict=True)
    return frame.with_columns(_resample_column(frame[name], z, rng) for name, z in drawn)


def _compute_levels(column: pl.Series) -> Ints:
    """Numbers in their order, after missing; categories from the most frequent down."""
    return compute_ranks(column) if is_ordered(column) else compute_codes(column)


def _compute_normal_scores(levels: Ints) -> Floats:
    """The mean of a standard normal variable over the slice of it that each value takes up."""
    from scipy.special import ndtri

    counts = np.bincount(levels)
    quantiles = ndtri(np.r_[0, counts.cumsum()] / len(levels))
    density = np.exp(-(quantiles**2) / 2) / np.sqrt(2 * np.pi)
    return (-np.diff(density) * len(levels) / counts.clip(1))[levels]


def _draw_latent(scores: Floats, given: Floats, rng: np.random.Generator) -> Floats:
    """Normal variables for the columns that have `scores`, by regression on those `given`."""
    rows = scores.shape[1]
    # Few-valued columns' scores understate their correlations, to first order by their variance.
    scores = scores / scores.var(1, keepdims=True).clip(_RIDGE)
    correlation = (scores @ scores.T / rows).clip(-1, 1)
    np.fill_diagonal(correlation, 1)
    slopes = np.linalg.solve(given @ given.T + _RIDGE * rows * np.eye(len(given)), given @ scores.T)
    expected = slopes.T @ given
    variances, axes = np.linalg.eigh(correlation - expected @ expected.T / rows)
    return expected + axes * np.sqrt(variances.clip(_RIDGE)) @ rng.normal(size=scores.shape)


def _resample_column(column: pl.Series, latent: Floats, rng: np.random.Generator) -> pl.Series:
    """Fresh draws from the column's empirical distribution, assigned in the order of `latent`."""
    levels = _compute_levels(column)
    ordered = column.gather(np.argsort(levels, kind="stable"))
    positions = np.empty(len(column))
    positions[np.argsort(latent)] = np.sort(rng.uniform(0, len(column), len(column)))
    drawn = ordered.gather(positions.astype(int))
    if not is_ordered(column) or levels.max() <= _MAX_DISCRETE_VALUES:
        return drawn
    # Between real values, so that a rare amount is not simply handed to someone else.
    observed = to_floats(ordered.drop_nulls())
    offsets = positions - column.null_count() - 0.5
    interpolated = np.interp(offsets, np.arange(len(observed)), observed)
    interpolated[drawn.is_null().to_numpy()] = np.nan
    return round_like(column, interpolated, rng)
