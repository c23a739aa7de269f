"""Columns that hold the key of a public table, such as a product's.

The model sees only the key's group, which the public attributes define, so thousands of keys cost
no more than a few dozen levels. The key is then drawn within its group, by noisy popularity.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.inference.session import Session
from incrowd.spec.layout import Lookup, qualify, read_integer
from incrowd.spec.queries import Axis, Count

GROUP_COLUMN, ROW_COLUMN = "group()", "row()"  # attributes that are added to a public table
MAX_GROUPS, _MAX_QUANTILES = 48, 8
_MIN_WEIGHT = 1e-9


@dataclass(frozen=True, eq=False)
class KeyDistribution:
    """For each row of a public table, its group and its weight within that group."""

    groups: Ints
    weights: Floats

    def draw_rows(self, labels: pl.Series, rng: np.random.Generator) -> pl.Series:
        """A row of the public table for each group label; null where the label is missing."""
        labels = labels.cast(pl.String).str.strip_prefix("g").cast(pl.Int64, strict=False)
        order = np.argsort(self.groups, kind="stable")
        groups, weights = self.groups[order], self.weights[order]
        # Each group's weights add up to 1, so group g spans g to g + 1 of their running sum.
        running = np.cumsum(weights / np.bincount(groups, weights)[groups])
        drawn = labels.fill_null(0).to_numpy()
        indices = np.searchsorted(running, drawn + rng.random(len(drawn)))
        first, end = (np.searchsorted(groups, drawn, side) for side in ("left", "right"))
        return pl.Series(order[indices.clip(first, end - 1)]).set(labels.is_null(), None)


def add_group_columns(public: pl.DataFrame, key: str) -> pl.DataFrame:
    """Split by each categorical attribute, and then by quantiles of numbers, up to MAX_GROUPS."""
    rows = np.arange(public.height)
    groups = rows if public.height <= MAX_GROUPS else np.zeros_like(rows)
    for column in sorted(public.drop(key), key=lambda column: column.n_unique()):
        ranks = column.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        levels = min(MAX_GROUPS // (int(groups.max()) + 1), _MAX_QUANTILES)
        if column.n_unique() > levels and (column.dtype.is_numeric() or column.dtype.is_temporal()):
            within = pl.DataFrame({"group": groups, "rank": ranks}).select(
                ((pl.col("rank").rank("min") - 1) * levels // pl.len()).over("group")
            )
            ranks = within.to_series().to_numpy().astype(np.int64)
        refined = np.unique(groups * (ranks.max() + 1) + ranks, return_inverse=True)[1]
        groups = refined if refined.max() < MAX_GROUPS else groups
    labels = "g" + pl.Series(groups).cast(pl.String)
    return public.with_columns(labels.alias(GROUP_COLUMN), pl.Series(ROW_COLUMN, rows))


def measure_keys(
    session: Session, table: str, lookup: Lookup, public: pl.DataFrame, rho: float
) -> KeyDistribution:
    """Counts that stand out from the noise stay; the others shrink towards their group's mean."""
    groups = public[GROUP_COLUMN].str.strip_prefix("g").cast(pl.Int64).to_numpy()
    if groups.max() + 1 == public.height:
        return KeyDistribution(groups, np.ones(public.height))
    axis = Axis(read_integer(qualify(lookup.table, ROW_COLUMN)), public.height)
    [noisy] = session.measure([(Count((axis,), table=table), rho)], "keys of public tables")
    is_small = noisy.values < SIGNIFICANT_Z * noisy.sigma
    sizes = np.maximum(np.bincount(groups, is_small), 1)
    means = (np.bincount(groups, noisy.values * is_small) / sizes)[groups]
    means = np.maximum(means, noisy.sigma / np.sqrt(sizes[groups]) / 2)
    variance = np.sum((noisy.values - means) ** 2 * is_small) / max(is_small.sum(), 1)
    reliability = 1 - noisy.sigma**2 / max(variance, noisy.sigma**2)
    weights = np.where(is_small, means + reliability * (noisy.values - means), noisy.values)
    return KeyDistribution(groups, np.maximum(weights, _MIN_WEIGHT))
