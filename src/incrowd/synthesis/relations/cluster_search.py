"""Finds pairs of numbers in tight clusters, and measures the clusters with a quadtree."""

from itertools import combinations

import numpy as np

from incrowd.arrays import Floats, compute_nested_merges
from incrowd.inference.bins import MAX_LEVELS
from incrowd.inference.noisy_counts import PROBABLE_Z, UNDECIDED_Z, OneWayMarginal, is_significant
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins
from incrowd.spec.expressions import Expr, call, cut, lookup
from incrowd.spec.queries import Axis, ModeCandidate
from incrowd.synthesis.relations.cluster import BITS, ClusterRelation, split_positions, spread_bits
from incrowd.synthesis.relations.formula_candidates import get_dimension
from incrowd.synthesis.relations.search import Precision, RelationSearch, SearchColumn

_MAX_POINT_SHARE, _MAX_MISSING_DIFFERENCE = 0.05, 0.03
_GRID_CELLS, _WINDOW = 100, 2  # along the second column, for each level of the first
_MIN_GAIN = 0.3  # of the rows outside the second column's own fullest window
_PADDING = 0.02  # of the inferred range, on each side
_SPLITS = (64, 16, 16, 16, 16)  # the parts into which each round divides a square
_MIN_SPLIT_Z, _MAX_SPLIT_SQUARES = 4, 300
_MIN_SPLIT_COVERAGE, _MIN_COVERAGE = 0.65, 0.8  # of a square by its parts, and of all rows
_CENTRAL_SHARE, _MAX_AREA = 0.9, 0.1  # that share of the rows must lie in this part of their box
_SELECTION, _ROUND_NOISE = Precision(1 / 100, 0.005), 1 / 3_000
_MAX_SHARE = 0.7


def find_clusters(search: RelationSearch) -> None:
    columns = [column for column in search.columns.values() if _is_coordinate(search, column)]
    pairs = [
        (columns[i], columns[j])
        for i, j in sorted(combinations(range(len(columns)), 2), key=lambda pair: pair[1] - pair[0])
        if abs(columns[i].present_share - columns[j].present_share) < _MAX_MISSING_DIFFERENCE
    ][: search.max_candidates // 8]
    if not pairs:
        return
    (view, people), candidates, max_scores = search.screening, [], []
    for first, second in pairs:
        low, high = np.quantile(second.sample, [0.005, 0.995])
        counts = np.histogram(second.sample, _GRID_CELLS, (low, high))[0]
        baseline = np.convolve(counts, np.ones(_WINDOW)).max() / len(second.sample)
        cells = Axis((second.value - low) * (_GRID_CELLS / (high - low)), _GRID_CELLS)
        count, present = (
            search.make_count(first.axis, cells, view=view),
            people * second.present_share,
        )
        max_scores.append(present * (1 - baseline) * (1 - _MIN_GAIN))
        candidates.append(ModeCandidate(count, 1, (_WINDOW,), present - max_scores[-1]))
    search.run_selection(
        candidates,
        max_scores,
        search.compute_rho(_SELECTION, people),
        lambda index: all(search.can_derive(column.name, ()) for column in pairs[index]),
        lambda index: _fit_clusters(search, *pairs[index]),
        _MAX_SHARE,
        max_failures=1,
    )


def _is_coordinate(search: RelationSearch, column: SearchColumn) -> bool:
    """A square's rows are spread over it, which would lose a spike."""
    if not column.is_numeric or get_dimension(column) != "number":
        return False
    point_share = float(column.shares[column.is_point].sum()) - (1 - column.present_share)
    is_free = column.name not in search.targets and search.can_derive(column.name, ())
    return is_free and point_share < _MAX_POINT_SHARE and column.distinct_count > _GRID_CELLS


def _fit_clusters(search: RelationSearch, first: SearchColumn, second: SearchColumn) -> bool:
    bounds = _pad_bounds(first), _pad_bounds(second)
    position = _make_bits(first, bounds[0]) + _make_bits(second, bounds[1]) * 2
    starts, sizes, counts, stddev = _measure_squares(search, position)
    present = search.people * first.present_share
    if counts.sum() < _MIN_COVERAGE * present:
        return False
    by_density = np.argsort(sizes / counts)
    area = sizes[by_density][np.cumsum(counts[by_density]) < _CENTRAL_SHARE * counts.sum()].sum()
    spans = [np.ptp(np.quantile(column.sample, [0.05, 0.95])) for column in (first, second)]
    if area > _MAX_AREA * np.prod(spans / np.ptp(bounds, 1) * 2**BITS):
        return False

    # Levels join the squares that are nearest along the curve.
    distances = np.linalg.norm(np.diff(split_positions(starts + sizes / 2)), axis=0)
    size = min(len(counts), MAX_LEVELS)
    levels = compute_nested_merges(counts, np.cumsum(np.r_[0, distances]), [size])[size]
    has_missing = first.encoding.has_missing or second.encoding.has_missing
    slices = (tuple(x.tolist()) for x in (starts, starts + sizes - 1, counts / counts.sum()))
    bins = Bins(first.name, ColumnFormat("integer"), *slices, levels, has_missing)  # type: ignore[call-arg, arg-type]
    totals = np.r_[np.bincount(levels, counts) * present / counts.sum(), search.people - present]
    variances = np.r_[np.bincount(levels) * stddev**2, first.margin.variances[-1]]
    relation = ClusterRelation(
        (first.name, second.name),
        (first.encoding.column_format, second.encoding.column_format),
        bounds,
        (_get_limits(search, first), _get_limits(search, second)),
    )
    search.add_relation(relation, dict.fromkeys(relation.columns, ()))
    search.add_computed(bins, OneWayMarginal(totals[: bins.size], variances[: bins.size]), position)
    return True


def _pad_bounds(column: SearchColumn) -> tuple[float, float]:
    low, high = column.bounds
    return low - _PADDING * (high - low), high + _PADDING * (high - low)


def _get_limits(search: RelationSearch, column: SearchColumn) -> tuple[float, float]:
    declared, default = search.schema[column.name], 0.0 if column.bounds[0] >= 0 else -np.inf
    low = default if declared.min is None else declared.min
    return low, np.inf if declared.max is None else declared.max


def _make_bits(column: SearchColumn, bounds: tuple[float, float]) -> Expr:
    """The coordinate's bits at the even indices, and missing outside `bounds`."""
    cell = call("floor", (column.value - bounds[0]) * (2**BITS / (bounds[1] - bounds[0])))
    table = spread_bits(np.arange(2 ** (BITS // 2)))
    high = lookup(call("floor", cell / len(table)), table)
    return high * 2**BITS + lookup(call("modulo", cell, len(table)), table)


def _measure_squares(
    search: RelationSearch, position: Expr
) -> tuple[Floats, Floats, Floats, float]:
    """The start, size and noisy count of each occupied interval of positions, and their noise."""
    precision = Precision(_ROUND_NOISE, min(1 / search.column_count, 0.15))
    starts, sizes, counts = np.zeros(1), np.array([4.0**BITS]), np.array([search.people])
    is_open, stddev = np.ones(1, bool), 0.0
    for index, part_count in enumerate(_SPLITS):
        is_open &= counts > max(_MIN_SPLIT_Z * stddev, search.people / _MAX_SPLIT_SQUARES)
        if not is_open.any():
            break
        size = sizes[is_open][0] / part_count
        edges = starts[is_open, None] + size * np.arange(part_count + 1)
        axis = Axis(cut(position, edges.ravel()) - 1, edges.size)
        noisy = search.measure(search.make_count(axis), precision)
        parts, stddev = noisy.values.reshape(edges.shape)[:, :-1], noisy.sigma
        parts = parts * is_significant(parts, stddev, UNDECIDED_Z if index else PROBABLE_Z)
        # Rows that are spread too thinly for its parts to show them keep their whole square.
        is_split = (parts.sum(1) > _MIN_SPLIT_COVERAGE * counts[is_open]) | (index == 0)
        is_kept, is_part = np.ones(len(starts), bool), (parts > 0) & is_split[:, None]
        is_kept[is_open] = ~is_split
        if index:
            parts *= (counts[is_open] / parts.sum(1).clip(1))[:, None]
        starts = np.r_[starts[is_kept], edges[:, :-1][is_part]]
        order = np.argsort(starts)
        sizes = np.r_[sizes[is_kept], np.full(is_part.sum(), size)][order]
        starts, counts = starts[order], np.r_[counts[is_kept], parts[is_part]][order]
        is_open = sizes == size
    return starts, sizes, counts, stddev
