"""A nearest-neighbour search of every target against every row, which all the attacks share."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.core.backends.local import map_in_order
from incrowd.core.backends.spill import Loader, Spill
from incrowd.io.memory import get_memory_limit
from incrowd.jit import jit

NEAREST, MATCHING = "nearest row", "matching values"  # the two criteria of a search
_MEMORY_FRACTION = 0.125
_CHUNK_ROWS = 1024  # so that the running sums stay in the L1 cache
_LOG_KERNEL_CUTOFF = 12.0  # a kernel this many logs below the largest is omitted from a density
_EXCLUDED = np.float32(1e6)  # the distance to a row of the target's owner


class PointBlocks:
    """A table that may spill to disk, as float32 blocks of shape (columns, rows)."""

    def __init__(self, blocks: Iterable[Floats]) -> None:
        spill = Spill(get_memory_limit(_MEMORY_FRACTION))
        self._loaders: list[Loader[Floats]] = []
        self.column_count = self.row_count = 0
        for block in blocks:
            self.column_count, self.row_count = len(block), self.row_count + block.shape[1]
            self._loaders.append(spill.keep(block, np.ndarray.tobytes, self._load_block))

    def __iter__(self) -> Iterator[Floats]:
        return (load() for load in self._loaders)

    def _load_block(self, data: bytes) -> Floats:
        return np.frombuffer(data, np.float32).reshape(self.column_count, -1).copy()


class Neighbours(NamedTuple):
    """The last axis of each array has an entry for each target."""

    nearest: Floats  # the point at the least distance, with every column, compared or not
    distance: Floats  # that distance, squared
    best_match: Floats  # the point that shares most values, weighted by their rarity
    mismatch: Floats  # the weighted fraction of values that it does not share
    log_density: Floats  # of a Gaussian kernel estimate, up to a constant


def find_neighbours(
    targets: Floats,
    rarity: Floats,
    caps: Floats,
    rows: PointBlocks,
    columns: list[int],
    bandwidth: float,
    owners: tuple[Ints, Ints] | None = None,
) -> Neighbours:
    """The first axis of `targets`, `rarity` and `caps` follows `columns`, which index `rows`.

    `owners` has the person of each target, and of each row of a table of one block.
    """
    target_count = targets.shape[1]
    weights = rarity / np.maximum(rarity.sum(0), np.float32(1e-9))

    def search_block(block: Floats) -> Neighbours:
        ids = owners or (np.zeros(target_count), np.ones(block.shape[1]))
        arrays: list[Any] = [*map(np.ascontiguousarray, (targets, weights, block[columns]))]
        nearest, distance, best_match, mismatch, log_density = _scan_block(
            0.5 / bandwidth**2, caps, *arrays, *(side.astype(np.int32) for side in ids)
        )
        log_mass = log_density + np.log(block.shape[1] / rows.row_count)
        return Neighbours(block[:, nearest], distance, block[:, best_match], mismatch, log_mass)

    blocks = Neighbours(*map(np.array, zip(*map_in_order(search_block, rows), strict=True)))
    # Ties are broken at random, or they would reveal the position of a person's row.
    tie_breaks = np.random.default_rng(columns).random(blocks.distance.shape)

    def select_minimum(points: Floats, distances: Floats) -> tuple[Floats, Floats]:
        minimum = distances.min(axis=0)
        best_blocks = np.where(distances == minimum, tie_breaks, np.inf).argmin(axis=0)
        return points[best_blocks, :, np.arange(target_count)].T, minimum

    return Neighbours(
        *select_minimum(blocks.nearest, blocks.distance),
        *select_minimum(blocks.best_match, blocks.mismatch),
        np.logaddexp.reduce(blocks.log_density),
    )


@jit(fastmath=True)
def _scan_block(
    gamma: float,
    caps: Floats,
    targets: Floats,
    weights: Floats,
    rows: Floats,
    target_owners: Ints,
    row_owners: Ints,
) -> tuple[Ints, Floats, Ints, Floats, Floats]:
    """The fields of `Neighbours`, with row indices for points. The kernel is exp(−γ·distance)."""
    row_count, target_count, zero = rows.shape[1], targets.shape[1], np.float32(0)
    distance_buffer = np.empty(_CHUNK_ROWS, np.float32)  # separate, so that they cannot alias
    mismatch_buffer = np.empty(_CHUNK_ROWS, np.float32)
    nearest, best_match, excluded_counts = np.zeros((3, target_count), np.int64)
    distance, mismatch = np.full((2, target_count), _EXCLUDED / 2, np.float64)
    mass = np.zeros(target_count)
    for start in range(0, row_count, _CHUNK_ROWS):
        size, owners = min(_CHUNK_ROWS, row_count - start), row_owners[start:]
        distances, mismatches = distance_buffer[:size], mismatch_buffer[:size]
        for t in range(target_count):
            excluded_count, owner = 0, target_owners[t]
            for r in range(size):
                excluded_count += owners[r] == owner
                distances[r] = mismatches[r] = _EXCLUDED if owners[r] == owner else zero
            excluded_counts[t] += excluded_count
            for c in range(len(caps)):
                value, weight, cap, column = targets[c, t], weights[c, t], caps[c], rows[c, start:]
                for r in range(size):
                    difference = column[r] - value
                    distances[r] += min(difference * difference, cap)
                    mismatches[r] += weight if difference != zero else zero
            min_distance, min_mismatch, total = distance[t], mismatch[t], mass[t]
            cutoff = min_distance + _LOG_KERNEL_CUTOFF / gamma
            for r in range(size):
                if mismatches[r] < min_mismatch:
                    min_mismatch, best_match[t] = mismatches[r], start + r
                if distances[r] < cutoff:
                    if distances[r] < min_distance:  # `total` is relative to the nearest kernel
                        total *= np.exp(max((distances[r] - min_distance) * gamma, -50.0))
                        min_distance, nearest[t] = distances[r], start + r
                        cutoff = min_distance + _LOG_KERNEL_CUTOFF / gamma
                    total += np.exp(np.float32((min_distance - distances[r]) * gamma))
            distance[t], mismatch[t], mass[t] = min_distance, min_mismatch, total
    density = np.maximum(mass, 1.0) / np.maximum(row_count - excluded_counts, 1)
    return nearest, distance, best_match, mismatch, np.log(density) - distance * gamma
