"""A table of two or three columns in one compiled pass, which other threads need not wait for."""

from collections.abc import Sequence

import numpy as np

from incrowd.arrays import Ints
from incrowd.jit import jit


def compute_crosstab(codes: Sequence[Ints], sizes: Sequence[int]) -> Ints:
    """As `arrays.tabulate`. Every code must be below its size."""
    table = np.zeros((*sizes, 1)[:3], np.int64)
    _count_cells(table, codes[0], codes[1], codes[-1], len(codes) == 3)
    return table.reshape(sizes)


@jit(allocates=False, is_announced=False)
def _count_cells(table: Ints, first: Ints, second: Ints, third: Ints, has_third: bool) -> None:
    for row in range(len(first)):
        table[first[row], second[row], third[row] if has_third else np.uint8(0)] += 1
