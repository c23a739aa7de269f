"""Simulators yield a batch of people at a time, so that memory does not bound their output."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from incrowd.arrays import Ints

# Each batch's rows, with the ground truth of all batches so far.
SimulatedBatches = Iterator[tuple[pl.DataFrame, dict[str, Any]]]
MAX_PERIODS = 1000
_BATCH_ROWS = 1_000_000


def split_people(people: int, rows_per_person: float) -> Iterator[Ints]:
    """Batches of person IDs, which start at 1."""
    size = max(1, int(_BATCH_ROWS / rows_per_person))
    return (1 + np.arange(start, min(start + size, people)) for start in range(0, people, size))
