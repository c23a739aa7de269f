"""Mondrian's search: cut the rows in two, in place, until no part can be cut again.

LeFevre's version cuts the widest column at its median. This one tries every cut of every column
and takes the one that leaves the lowest certainty penalty, which loses far less.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.jit import jit

_SAMPLE_SIZE = 128  # a larger part is first searched on about this many of its rows
_SIZE_ELASTICITY = 0.3  # of a class's penalty with respect to its size, approximately
_TASK_COUNT, _MIN_TASK_ROWS = 16, 10_000
_kernel = jit(allocates=False, error_model="numpy")

# Each column's number of codes, and the distinct values that a class needs of the last columns.
Rules = tuple[Ints, Ints]
# Sorted rows, their values, the penalties from the left and the right, and the codes seen so far.
Scratch = tuple[Ints, Floats, Floats, Floats, Bools]


def partition_rows(points: Floats, levels: Ints, min_distinct: Ints, k: int) -> Ints:
    """Each row's class. `points` has a row for each row, and is reordered.

    Its columns are the quasi-identifiers, and then one for each entry of `min_distinct`, of which
    every class must hold that many distinct values. `levels` is a column's number of codes, or 0
    for numbers, which are scaled to a range of 1.
    """
    count = len(points)
    rows, sizes = np.arange(count), np.zeros(count, np.int64)  # a part's size, at its first row
    sizes[0] = count

    def cut_part(start: int, min_size: int = 0) -> None:
        size = sizes[start]
        part, seen = slice(start, start + size), np.zeros(levels.max() + 1, bool)
        scratch = np.empty(size, np.int64), np.empty(size), np.empty(size), np.empty(size), seen
        min_size = max(min_size, 2 * k)
        _cut_parts(
            points[part], rows[part], sizes[part], (levels, min_distinct), k, min_size, scratch
        )

    cut_part(0, max(count // _TASK_COUNT, _MIN_TASK_ROWS))
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(cut_part, np.flatnonzero(sizes)))
    classes = np.empty(count, np.int64)
    classes[rows] = np.cumsum(sizes > 0) - 1
    return classes


@_kernel
def _cut_parts(
    points: Floats, rows: Ints, sizes: Ints, rules: Rules, k: int, min_size: int, scratch: Scratch
) -> None:
    """Cut, from left to right, until no part of at least `min_size` rows can be cut."""
    start = np.int64(0)
    while start < len(points):
        size, left = sizes[start], 0
        part = points[start : start + size]
        stride = max(1, size // max(_SAMPLE_SIZE, 4 * k)) if size >= min_size else 0
        # A cut that is allowed on a sample may prove too unbalanced; then use more rows.
        while stride and not k <= left <= size - k:
            column, threshold = _find_best_cut(part, stride, rules, -(-k // stride), scratch)
            left = _split_rows(part, rows[start:], column, threshold) if column >= 0 else 0
            stride = max(1, stride // 8) if stride > 1 else 0
        if left:
            sizes[start], sizes[start + left] = left, size - left
        else:
            start += size


@_kernel
def _find_best_cut(
    part: Floats, stride: int, rules: Rules, k: int, scratch: Scratch
) -> tuple[int, float]:
    """The column and the largest value that goes left; the column is -1 if no cut is allowed."""
    count = -(-len(part) // stride)
    order, values, left, right, seen = scratch
    order, values = order[:count], values[:count]
    min_cost, column, threshold = np.inf, -1, 0.0
    for candidate in range(len(rules[0]) - len(rules[1])):
        for index in range(count):
            values[index] = part[index * stride, candidate]
        _argsort(values, order, left)
        for index in range(count):
            order[index] *= stride
            values[index] = part[order[index], candidate]
        if values[0] == values[count - 1]:
            continue
        _compute_penalties(part, order, rules, seen, left)
        for index in range(count // 2):
            order[index], order[count - 1 - index] = order[count - 1 - index], order[index]
        _compute_penalties(part, order, rules, seen, right)
        for size in range(k, count - k + 1):
            if values[size - 1] < values[size]:
                cost = left[size - 1] * size + right[count - size - 1] * (count - size)
                if cost < min_cost:
                    # Rows left over beyond whole classes make some class larger than it need be.
                    lost_classes = count // k - size // k - (count - size) // k
                    cost *= 1 + _SIZE_ELASTICITY * lost_classes * k / count
                if cost < min_cost:
                    min_cost, column, threshold = cost, candidate, values[size - 1]
    return column, threshold


@_kernel
def _argsort(values: Floats, order: Ints, ties: Floats) -> None:
    """Fill `order`. `values` and `ties` are overwritten."""
    count = len(values)
    for row in range(count):
        order[row], ties[row] = row, 0
    if count <= 2 * _SAMPLE_SIZE:  # counting what goes before each value beats a sort
        for row in range(count):
            value, below = values[row], 0
            for other in range(count):
                below += values[other] < value
            order[below + int(ties[below])] = row
            ties[below] += 1
        return
    gap = count
    while gap > 1:  # Shellsort, which compiles seconds faster than `np.argsort`
        gap = gap * 4 // 11 | 1
        for index in range(gap, count):
            value, row = values[index], order[index]
            while index >= gap and values[index - gap] > value:
                values[index], order[index] = values[index - gap], order[index - gap]
                index -= gap
            values[index], order[index] = value, row


@_kernel
def _compute_penalties(part: Floats, order: Ints, rules: Rules, seen: Bools, out: Floats) -> None:
    """The penalty of the first row, the first two, and so on; infinite below `min_distinct`."""
    levels, min_distinct = rules
    quasi_identifier_count = len(levels) - len(min_distinct)
    for index in range(len(order)):
        out[index] = 0.0
    for column in range(len(levels)):
        if not levels[column]:
            low = high = part[order[0], column]
            for index in range(len(order)):
                value = part[np.uint64(order[index]), column]
                low, high = (value if value < low else low), (value if value > high else high)
                out[index] += high - low if high - low < 1 else 1.0
            continue
        distinct, weight = 0, 1 / levels[column]
        for index in range(len(order)):
            code = int(part[order[index], column])
            distinct += not seen[code]
            seen[code] = True
            if column < quasi_identifier_count:
                out[index] += distinct * weight * (distinct > 1)
            elif distinct < min_distinct[column - quasi_identifier_count]:
                out[index] = np.inf
        for index in range(len(order)):
            seen[int(part[order[index], column])] = False


@_kernel
def _split_rows(part: Floats, rows: Ints, column: int, threshold: float) -> int:
    """Move the rows at or below `threshold` to the front, without branches, and count them."""
    front = 0
    for row in range(len(part)):
        goes_left = part[row, column] <= threshold
        for c in range(part.shape[1]):
            part[row, c], part[front, c] = part[front, c], part[row, c]
        rows[row], rows[front] = rows[front], rows[row]
        front += goes_left
    return front
