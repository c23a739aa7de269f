"""Vectors that are a direction times a factor, clipped without ever being stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats
from incrowd.jit import jit

_BLOCK_CELLS, _MIN_BLOCK_ROWS = 2**16, 2**10  # a block fits the CPU's second cache
_TILE = 256  # rows, which fit its first


@dataclass(frozen=True)
class FactoredVectors:
    columns: Floats  # a line for each coordinate of the directions
    factors: Floats

    def clip_blocks(self, clip: float, scale: Floats | float) -> Iterator[Floats]:
        """The same bits as the registry's `_clip_to_integers`. `scale` includes its margin."""
        width, count = self.columns.shape
        scales = np.full(count, scale, float)
        step = max(_BLOCK_CELLS // width, _MIN_BLOCK_ROWS)
        for start in range(0, max(count, 1), step):
            block = np.empty((width, min(step, count - start)))
            _clip_block(
                self.columns, self.factors, float(clip), scales, start, np.empty(_TILE), block
            )
            yield block


@jit(allocates=False, error_model="numpy")
def _clip_block(
    columns: Floats,
    factors: Floats,
    clip: float,
    scales: Floats,
    offset: int,
    totals: Floats,
    block: Floats,
) -> None:
    for start in range(0, block.shape[1], _TILE):
        count, first = min(_TILE, block.shape[1] - start), offset + start
        factor, scale = factors[first:], scales[first:]
        for row in range(count):
            totals[row] = 0.0
        for line in range(len(block)):
            source, target = columns[line, first:], block[line, start:]
            for row in range(count):
                target[row] = value = source[row] * factor[row]
                totals[row] += value * value
        for row in range(count):
            norm = math.sqrt(totals[row])
            totals[row] = scale[row] / max(norm, clip) if norm < math.inf else 0.0
        for line in range(len(block)):
            target = block[line, start:]
            for row in range(count):
                target[row] = np.trunc(target[row] * totals[row]) if totals[row] > 0 else 0.0
