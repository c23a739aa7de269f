"""Array types, and small steps on arrays that several packages share."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

# For each level of an axis, the group that it joins; None leaves the axis as it is.
Merge = tuple[int, ...] | None

Z_95 = 1.959964  # standard errors on each side of a 95% interval


def tabulate(
    codes: Sequence[Ints], sizes: Sequence[int], weights: Floats | Ints | None = None
) -> Ints:
    """Count rows, or add their whole-number weights, in each cell of a contingency table."""
    cell: Ints = codes[0].astype(np.int16 if math.prod(sizes) < 2**15 else np.intp)
    for code, size in zip(codes[1:], sizes[1:], strict=True):
        cell *= size
        np.add(cell, code, out=cell, casting="unsafe")
    return np.bincount(cell, weights, math.prod(sizes)).astype(np.int64, copy=False).reshape(sizes)


def classify_residues(values: Floats, grids: Sequence[tuple[int, int]]) -> Floats:
    """For each rounded value, the index of the last (multiple, offset) that it lies on, or -1."""
    classes = np.full(len(values), -1.0)
    indices = np.flatnonzero(np.abs(values) < 2**53)
    members = {(1, 0): (indices, np.rint(values[indices]).astype(np.int64))}
    for index, (multiple, offset) in enumerate(grids):
        # Only the members of a grid that contains this one need the division.
        indices, numbers = members[
            max((m, r) for m, r in members if multiple % m == 0 and offset % m == r)
        ]
        is_member = np.flatnonzero(numbers - numbers // multiple * multiple == offset)
        members[multiple, offset] = indices[is_member], numbers[is_member]
        classes[indices[is_member]] = index
    return classes


def merge_levels(table: NDArray[Any], merges: Sequence[Merge]) -> NDArray[Any]:
    """Coarsen a table by adding up, along each axis, the levels that join one group."""
    for axis, merge in enumerate(merges):
        if merge is not None:
            order, groups, starts = _sort_groups(merge)
            sums = np.add.reduceat(table.swapaxes(axis, 0)[order], starts)
            table = np.zeros((groups[-1] + 1, *sums.shape[1:]), sums.dtype)
            table[groups] = sums
            table = table.swapaxes(axis, 0)
    return table


@lru_cache(maxsize=4096)
def _sort_groups(merge: tuple[int, ...]) -> tuple[Ints, Ints, Ints]:
    """The levels in the order of their groups, the groups that have any, and where each starts."""
    return np.argsort(merge, stable=True), *np.unique(np.sort(merge), return_index=True)


@lru_cache(maxsize=4096)
def make_membership_matrix(merge: tuple[int, ...]) -> Ints:
    """A matrix of levels by groups, with a single 1 for each level."""
    return np.eye(max(merge) + 1, dtype=np.int64)[list(merge)]


def compute_matrix_power(matrix: Floats, exponent: float, floor: float = 1e-9) -> Floats:
    """Of the nearest symmetric matrix that has no eigenvalue below `floor`."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return (vectors * np.maximum(values, floor) ** exponent) @ vectors.T


def project_to_total(values: Floats, total: float) -> Floats:
    """The nearest vector that is nowhere negative and adds up to `total`."""
    shifts = (np.cumsum(np.sort(values)[::-1]) - total) / np.arange(1, len(values) + 1)
    return np.maximum(values - shifts.max(), 0.0)


def compute_nested_merges(
    weights: Floats, positions: Floats, sizes: Collection[int]
) -> dict[int, tuple[int, ...]]:
    """Join neighbours by Ward's rule; for each of `sizes`, the group of every item."""
    weight, position = np.maximum(weights, 1e-12), np.array(positions, float)
    groups, merges = np.arange(len(weight)), {}
    for size in range(len(weight), max(min(sizes, default=len(weight)), 1) - 1, -1):
        if size in sizes:
            merges[size] = tuple(groups.tolist())
        if size > 1:
            i = int(np.argmin(np.diff(position) ** 2 / (1 / weight[:-1] + 1 / weight[1:])))
            position[i] += (position[i + 1] - position[i]) * weight[i + 1] / weight[i : i + 2].sum()
            weight[i] += weight[i + 1]
            weight, position = np.delete(weight, i + 1), np.delete(position, i + 1)
            groups[groups > i] -= 1
    return merges


def compute_rank_scores(weights: Floats) -> Floats:
    """The position of each ordered group in the population, with the tails slightly stretched."""
    weights = np.maximum(weights, 1e-12)
    return np.arcsin(np.clip(2 * (np.cumsum(weights) - weights / 2) / weights.sum() - 1, -1, 1))
