"""Finds the pairs of columns that are equal far more often than their levels can express."""

from itertools import combinations

import numpy as np

from incrowd.inference.noisy_counts import is_significant
from incrowd.spec.expressions import call
from incrowd.spec.queries import Axis, Candidate
from incrowd.synthesis.relations.search import Precision, RelationSearch, SearchColumn
from incrowd.synthesis.relations.tie import TieRelation

_MIN_SHARE = 0.05  # of the rows
_QUANTILES = np.linspace(0.05, 0.95, 10)
_SELECTION, _CHECK = Precision(1 / 250, 0.004), Precision(1 / 150, 0.004)
_MAX_SHARE = 0.04


def find_ties(search: RelationSearch) -> None:
    columns = [
        c for name, c in search.columns.items() if name not in search.parents and _is_fine(c)
    ]
    pairs = [
        (a.name, b.name)
        for a, b in sorted(combinations(columns, 2), key=lambda pair: _compute_distance(*pair))
        if a.encoding.column_format.kind == b.encoding.column_format.kind and a.step == b.step
    ][: search.max_candidates // 4]
    if not pairs:
        return
    (view, people), forest, shares = search.screening, search.make_forest(), {}
    axes = [_make_axis(*map(search.columns.__getitem__, pair)) for pair in pairs]

    def try_candidate(index: int) -> bool:
        noisy = search.measure(search.make_count(axes[index]), _CHECK)
        share = float(noisy.values[1] / search.people)
        if is_tied := share > _MIN_SHARE and is_significant(noisy.values[1], noisy.sigma):
            shares[pairs[index]] = min(share, 1.0)
            forest.connect(pairs[index])
        return bool(is_tied)

    counts = (search.make_count(axis, view=view) for axis in axes)
    search.run_selection(
        [Candidate(count, np.zeros(2), np.arange(2.0), _MIN_SHARE * people) for count in counts],
        [(1 - _MIN_SHARE) * people] * len(pairs),
        search.compute_rho(_SELECTION, people),
        lambda index: not forest.are_connected(*pairs[index]),
        try_candidate,
        _MAX_SHARE,
    )
    for pair, name in search.orient_forest(list(shares)):
        search.relations.append(TieRelation(name, pair[pair[0] == name], shares[pair]))


def _is_fine(column: SearchColumn) -> bool:
    """Whether few of its values other than 0 would match another row's by chance."""
    if not column.is_numeric:
        return False
    counts = np.unique(column.sample[column.sample != 0], return_counts=True)[1]
    return bool(counts.any() and counts @ counts < _MIN_SHARE / 2 * counts.sum() ** 2)


def _compute_distance(first: SearchColumn, second: SearchColumn) -> float:
    """The largest distance between the two distribution functions."""
    indices = (_QUANTILES * len(first.sample)).astype(int)
    ranks = np.searchsorted(second.sample, first.sample[indices]) / len(second.sample)
    return float(np.abs(ranks - _QUANTILES).max())


def _make_axis(first: SearchColumn, second: SearchColumn) -> Axis:
    return Axis(first.value.equals(second.value) * call("abs", call("sign", first.value)), 2)
