"""Rows that several people share, such as a joint account.

The model gives each parent row a copy of its own. Merging similar copies restores their number.
"""

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.inference.session import Session
from incrowd.spec.expressions import text
from incrowd.spec.layout import TableLayout
from incrowd.spec.queries import DuplicateCount

_GRID_SIZE = 2000


def get_link_column(table: TableLayout) -> str:
    return next(column for column, key in table.keys if key == table.link)


def measure_sharing(session: Session, table: TableLayout, rho: float) -> tuple[float, float]:
    """With one key drawn for each person, the noisy numbers of distinct keys and of repeats."""
    query = DuplicateCount(text(get_link_column(table)), table=table.name)
    [noisy] = session.measure([(query, rho)], "rows that people share")
    distinct, repeats = noisy.values.tolist()
    return max(distinct, 1), repeats if repeats > SIGNIFICANT_Z * noisy.sigma else 0


def estimate_distinct_fraction(distinct: float, repeats: float, copy_count: float) -> float:
    """The distinct rows for each copy, if every row has equally many copies.

    A row with c copies is then drawn with probability 1 - (1 - rate)^c, at the sampling rate.
    """
    if not repeats or copy_count <= distinct:
        return 1.0
    rate = min((distinct + repeats) / copy_count, 1)
    fractions = np.geomspace(distinct / copy_count, 1, _GRID_SIZE)
    expected = copy_count * fractions * (1 - (1 - rate) ** (1 / fractions))
    return float(fractions[np.abs(expected - distinct).argmin()])


def choose_representatives(
    rows: pl.DataFrame, row_count: int, fraction: float, rng: np.random.Generator
) -> Ints:
    """For each row, the row that replaces it: a random one of its neighbors in sorted order."""
    ranks = (column.rank("dense").fill_null(0).to_numpy() for column in rows)
    # The last key sorts first, so columns with few levels are matched best.
    keys = sorted(ranks, key=lambda key: -int(key.max(initial=0)))
    order = np.lexsort([rng.permutation(row_count), *keys])
    groups = (np.arange(row_count) * fraction).astype(np.int64)
    sizes = np.bincount(groups)
    chosen = order[sizes.cumsum() - sizes + rng.integers(sizes)]
    representatives = np.empty(row_count, np.int64)
    representatives[order] = chosen[groups]
    return representatives
