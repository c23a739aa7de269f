"""Finds the columns that another column determines, and the table that maps one to the other."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np

from incrowd.arrays import Bools, Floats, Ints
from incrowd.inference.noisy_counts import (
    UNDECIDED_Z,
    OneWayMarginal,
    compute_z_threshold,
    is_significant,
)
from incrowd.spec.encodings import Bins, Categories
from incrowd.spec.expressions import cut, lookup
from incrowd.spec.queries import Axis, ModeCandidate
from incrowd.spec.values import to_typed_series
from incrowd.synthesis.relations.date_part import DatePart, list_date_parts
from incrowd.synthesis.relations.lookup import LookupRelation
from incrowd.synthesis.relations.lookup_posterior import KeyTable, estimate_keys, normalize_rows
from incrowd.synthesis.relations.search import Precision, RelationSearch, SearchColumn

# Fractions of the rows outside the column's commonest level.
_MIN_EXPLAINED, _MAX_EXCEPTIONS, _MAX_TARGET_EXCEPTIONS = 0.78, 0.06, 0.02
_MAX_CELLS = 300_000
_TABLES_PER_CANDIDATE = 4  # a table of levels is quicker than a formula, and the model reuses it
_ENTROPY_SLACK = 1.15
_MAX_CONTRADICTIONS, _MAX_OMITTED = 0.005, 0.1  # of the rows
_KEY_SIGNAL_TO_NOISE, _SMALL_KEY_QUANTILE = 7, 0.03
_SPLIT_ROUNDS, _SPLIT_PARTS, _MIN_SPLIT_Z = 3, 7, 10
_MODEL_CELLS_PER_KEY = 8  # in a typical marginal of the parent
_SELECTION, _CHECK = Precision(1 / 200, 0.012), Precision(1 / 250, 0.015)
_TABLE_SHARE_RANGE = (0.05, 0.4)  # of the budget, around the part that four columns have
_MAX_SHARE = 0.6


def find_lookups(search: RelationSearch) -> None:
    columns = search.columns.values()
    pairs = [
        (parent, column)
        for parent, column in product([*_list_date_parts(columns), *columns], columns)
        if search.can_derive(column.name, [parent.name]) and _is_plausible(parent, column)
    ]
    pairs.sort(key=lambda pair: (not pair[0].is_discrete, pair[1].max_share))
    del pairs[_TABLES_PER_CANDIDATE * search.max_candidates :]
    candidates, max_scores = [], []
    for parent, column in pairs:
        count, is_transposed = search.make_pair_count(parent, column)
        max_scores.append((1 - _MIN_EXPLAINED) * (1 - column.max_share) * search.people)
        handicap = search.people - max_scores[-1]
        candidates.append(ModeCandidate(count, 0 if is_transposed else 1, handicap=handicap))
    search.run_selection(
        candidates,
        max_scores,
        search.compute_rho(_SELECTION),
        lambda index: search.can_derive(pairs[index][1].name, [pairs[index][0].name]),
        lambda index: _fit_lookup(search, *pairs[index]),
        _MAX_SHARE,
    )


def _list_date_parts(columns: Iterable[SearchColumn]) -> Iterator[SearchColumn]:
    """Their marginals come from the dates', so they are rough."""
    for column in filter(lambda column: column.is_numeric, columns):
        column_format = column.encoding.column_format
        for part in list_date_parts(column.name, column_format):
            levels = part.encode(to_typed_series("", column.sample, column_format))
            shares = np.bincount(levels, minlength=part.size) / len(levels) * column.present_share
            shares[-1] = 1 - column.present_share
            counts = shares * column.margin.counts.sum()
            yield SearchColumn(part, OneWayMarginal(counts, (counts / 2) ** 2))  # type: ignore[arg-type]


def _is_plausible(parent: SearchColumn, column: SearchColumn) -> bool:
    """A function has no more entropy than its argument, and no smaller commonest level."""
    return bool(
        column.is_discrete
        and parent.axis.size * column.axis.size <= _MAX_CELLS
        and column.entropy <= _ENTROPY_SLACK * parent.entropy
        and _ENTROPY_SLACK * column.max_share >= parent.max_share
    )


def _fit_lookup(search: RelationSearch, parent: SearchColumn, column: SearchColumn) -> bool:
    table = _measure_keys(search, parent, column)
    posterior, sizes = estimate_keys(table, column.shares)
    levels, is_known = posterior.argmax(1), np.ones(len(posterior), bool)
    if isinstance(parent.encoding, Categories) and parent.encoding.has_other:
        is_known[len(parent.encoding.values)] = False
    is_known &= ~_find_omitted_keys(sizes * is_known, posterior.max(1))
    # Counts that chose the levels would flatter them, so the check is a new measurement.
    expected = lookup(table.axis.code, np.where(is_known, levels, np.nan))
    count = search.make_count(Axis(column.axis.code.equals(expected) + expected * 0, 2))
    noisy = search.measure(count, _CHECK)
    varying = search.people * (1 - column.max_share)
    rate = _MAX_TARGET_EXCEPTIONS if column.name in search.targets else _MAX_EXCEPTIONS
    tolerance = min(rate * varying + UNDECIDED_Z * noisy.sigma, (1 - _MIN_EXPLAINED) * varying)
    if noisy.values[0] > tolerance or noisy.values[1] < search.people / 2:
        return False

    is_exception = is_significant(table.counts, table.stddev, compute_z_threshold(posterior.size))
    weights = table.counts * is_exception
    known = np.flatnonzero(is_known)
    weights[known, levels[known]] = table.counts[known, levels[known]].clip(table.stddev)
    if isinstance(parent.encoding, Categories) and parent.encoding.has_other:
        unnamed = len(parent.encoding.values)
        weights[unnamed] = table.counts[unnamed].clip(0) + table.stddev * column.shares
    is_inverted = _should_invert(search, parent, column)
    keys, entry_levels = np.nonzero(weights)
    relation = LookupRelation(
        column.encoding,
        parent.encoding,
        tuple(table.edges.tolist()),
        keys,
        entry_levels,
        (weights / weights.sum(1, keepdims=True).clip(1e-9))[keys, entry_levels].round(4),
        sizes / sizes.sum() if is_inverted else None,
    )
    search.add_relation(relation, {relation.outputs[0]: relation.inputs})
    return True


def _should_invert(search: RelationSearch, parent: SearchColumn, column: SearchColumn) -> bool:
    """Whether the parent has too many levels for the model's noise, unlike the column."""
    stddev = (len(search.encodings) / search.session.budget.rho_left) ** 0.5
    return (
        parent.is_discrete
        and not isinstance(parent.encoding, DatePart)
        and parent.entropy > column.entropy + 1
        and search.people / parent.axis.size / _MODEL_CELLS_PER_KEY < stddev
        and parent.name not in search.targets
        and search.can_derive(parent.name, [column.name])
    )


def _measure_keys(search: RelationSearch, parent: SearchColumn, column: SearchColumn) -> KeyTable:
    """The ranges of a continuous parent are split until each has one level of the column."""
    sizes, is_continuous = search.people * parent.shares, not parent.is_discrete
    ascending = np.sort(sizes)
    small = ascending[np.searchsorted(np.cumsum(ascending), _SMALL_KEY_QUANTILE * search.people)]
    noise = small / search.people / _KEY_SIGNAL_TO_NOISE
    precision = Precision(noise, float(np.clip(4 / search.column_count, *_TABLE_SHARE_RANGE)))
    if is_continuous:
        precision = Precision(noise / _SPLIT_PARTS, precision.max_share / _SPLIT_ROUNDS)
    noisy = search.measure(search.make_count(parent.axis, column.axis), precision)
    margin = parent.margin.counts, parent.margin.variances + 1e-9
    table = KeyTable(np.zeros(0), parent.axis, noisy.values, noisy.sigma, *margin)
    if not is_continuous or not isinstance(bins := parent.encoding, Bins):
        return table
    edges = bins.edges
    for _ in range(_SPLIT_ROUNDS):
        ranked = np.sort(table.counts[: len(edges) + 1], 1)
        is_mixed = is_significant(ranked[:, -2], noisy.sigma)
        is_mixed &= ranked[:, -2:].sum(1) > _MIN_SPLIT_Z * noisy.sigma
        limits = np.r_[parent.bounds[0], edges, parent.bounds[1]]
        cuts = [
            _list_round_edges(limits[i], limits[i + 1], parent.step)
            for i in np.flatnonzero(is_mixed)
        ]
        finer = np.unique(np.concatenate([edges, *cuts]))
        if len(finer) == len(edges):
            break
        axis = Axis(
            cut(parent.value, finer).fill(len(finer) + 1), len(finer) + 1 + bins.has_missing
        )
        noisy = search.measure(search.make_count(axis, column.axis), precision)
        sources = np.r_[0, np.searchsorted(edges, finer, "right"), len(edges) + 1][: axis.size]
        is_split = np.bincount(sources)[sources] > 1
        counts = np.where(is_split[:, None], noisy.values, table.counts[sources])
        sizes = np.where(is_split, counts.max(1).clip(0), table.sizes[sources])
        # A part with too few rows to measure has the level of the range that it came from.
        counts += is_split[:, None] * normalize_rows(table.counts[sources].clip(0)) * noisy.sigma
        variances = np.full(axis.size, noisy.sigma**2)
        table, edges = KeyTable(finer, axis, counts, noisy.sigma, sizes, variances), finer
    return table


def _list_round_edges(low: float, high: float, step: float) -> Floats:
    """Edges just below the roundest numbers in a range, where a threshold is likeliest."""
    units = np.outer(10.0 ** np.arange(20), [1, 2, 5]).ravel() * step
    unit = units[np.searchsorted(units, (high - low) / _SPLIT_PARTS)]
    edges = np.arange(np.ceil(low / unit), np.floor(high / unit) + 1) * unit - step / 2
    return edges[(edges > low + step / 4) & (edges < high - step / 4)]


def _find_omitted_keys(sizes: Floats, confidence: Floats) -> Bools:
    """The least certain keys, without which few rows would contradict the real function."""
    order: Ints = np.argsort(confidence)
    shares = sizes[order] / sizes.sum()
    remaining = np.cumsum((shares * (1 - confidence[order]))[::-1])[::-1]
    is_omitted = np.zeros(len(sizes), bool)
    is_omitted[order] = (remaining > _MAX_CONTRADICTIONS) & (np.cumsum(shares) < _MAX_OMITTED)
    return is_omitted
