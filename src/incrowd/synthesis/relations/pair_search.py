"""Finds conditions on two columns that hardly any row violates, though chance would."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np

from incrowd.inference.noisy_counts import PROBABLE_Z, UNDECIDED_Z, is_significant
from incrowd.spec.expressions import call
from incrowd.spec.queries import Axis, Candidate, Count
from incrowd.synthesis.relations.formula_candidates import get_dimension
from incrowd.synthesis.relations.pair import (
    ImplicationCondition,
    OrderCondition,
    PairCondition,
    PairRelation,
)
from incrowd.synthesis.relations.search import ColumnForest, Precision, RelationSearch

# Fractions of the violations that independent columns would have.
_MAX_SELECTED, _MAX_EXCEPTIONS, _MAX_NOISE = 0.45, 0.02, 0.07
_MIN_EXPECTED = 0.01  # of the rows: with fewer violations by chance, there is little to repair
_MAX_EVENTS = 3  # levels of each column
_DOMINANCE_SLACK = 0.08  # for the noise in the one-way marginals
_SELECTION, _CHECK = Precision(1 / 600, 0.006), Precision(1 / 100, 0.01)
_DERIVED_CHECK = Precision(1 / 500, 0.02)
_MAX_SHARE = 0.07
_ABOVE_ANY_COUNT = 4  # times the people: an expected count from which a distance only subtracts


@dataclass(frozen=True)
class _PairCandidate:
    condition: PairCondition
    expected: float  # the fraction of rows that would violate it if the columns were independent
    priority: float


def find_pair_conditions(search: RelationSearch) -> None:
    names = [name for name in search.columns if name not in search.parents]
    orders = sorted(_list_orders(search), key=lambda pair: -pair.priority)
    selector = _ConditionSelector(search, search.make_forest())
    # Few columns have equal shares, so a small budget can find the equivalences among them.
    selector.select_conditions(list(_list_implications(search, names, True)))
    selector.select_conditions(
        [*orders[: search.max_candidates // 4], *_list_implications(search, names, False)]
    )
    for edge, name in search.orient_forest(list(selector.edges)):
        search.relations.append(replace(selector.edges[edge], column=name))


@dataclass
class _ConditionSelector:
    """Conditions on modelled columns form a forest, so that each has a column of its own to repair.

    A condition on a derived column is repaired last, in a column on which nothing else rests.
    Without one, dates are drawn again until they are in order.
    """

    search: RelationSearch
    forest: ColumnForest
    edges: dict[tuple[str, str], PairRelation] = field(default_factory=dict)
    reserved: set[str] = field(default_factory=set)  # for the repair of such a condition

    def select_conditions(self, pairs: list[_PairCandidate]) -> None:
        scored = [_make_candidate(self.search, pair) for pair in pairs]
        self.search.run_selection(
            [candidate for candidate, _ in scored],
            [max_score for _, max_score in scored],
            self.search.compute_rho(_SELECTION),
            lambda index: self._is_open(pairs[index].condition.columns),
            lambda index: self._try_condition(pairs[index]),
            _MAX_SHARE,
        )

    def _is_open(self, names: tuple[str, str]) -> bool:
        if not self.search.parents.keys() & names:
            return self.reserved.isdisjoint(names) and not self.forest.are_connected(*names)
        is_temporal = self.search.columns[names[0]].encoding.column_format.is_temporal
        return is_temporal or self._find_free_column(names) is not None

    def _find_free_column(self, names: tuple[str, str]) -> str | None:
        search = self.search
        taken = {*self.reserved, *search.targets, *search.given, *search.parents}
        taken.update(*search.parents.values(), *self.edges)
        return next((name for name in names if name not in taken), None)

    def _try_condition(self, pair: _PairCandidate) -> bool:
        relation, names = _check_condition(self.search, pair), pair.condition.columns
        if relation and self.search.parents.keys() & names:
            column = self._find_free_column(names)
            self.reserved.update(filter(None, [column]))
            self.search.relations.append(replace(relation, column=column))
        elif relation:
            self.edges[names] = relation
            self.forest.connect(names)
        return relation is not None


def _list_orders(search: RelationSearch) -> Iterator[_PairCandidate]:
    """One column must be below the other at every quantile."""
    columns = [
        column
        for column in search.columns.values()
        if column.is_numeric and column.distinct_count > 2
    ]
    related = {
        frozenset((n, parent)) for n, parents in search.parents.items() for parent in parents
    }
    for first, second in permutations(columns, 2):
        if get_dimension(first) != get_dimension(second) or {first.name, second.name} in related:
            continue
        values = first.sample[:: max(len(first.sample) // 128, 1)]
        below = np.searchsorted(second.sample, values) / len(second.sample)
        excess = (below - np.searchsorted(values, values) / len(values)).max()
        present = min(first.present_share, second.present_share)
        expected = float(below.mean() * first.present_share * second.present_share)
        if excess * present < _DOMINANCE_SLACK and expected > _MIN_EXPECTED:
            priority = expected + first.encoding.column_format.is_temporal
            yield _PairCandidate(OrderCondition(first.name, second.name, False), expected, priority)


def _list_implications(
    search: RelationSearch, names: list[str], is_mutual: bool
) -> Iterator[_PairCandidate]:
    """Between the commonest single values of two columns, those of similar shares first."""
    events = [
        (column, int(level), float(column.shares[level]))
        for column in map(search.columns.__getitem__, names)
        for level in np.argsort(-column.shares * column.is_point)[:_MAX_EVENTS]
        if column.is_point[level] and column.shares[level] > _MIN_EXPECTED
    ]
    shares = np.array([share for *_, share in events])
    variances = np.array([column.margin.variances[level] for column, level, _ in events])
    slack = PROBABLE_Z * np.sqrt(variances[:, None] + variances) / search.people
    expected, excess = np.outer(shares, 1 - shares), shares[:, None] - shares
    is_possible = excess < slack + _MAX_EXCEPTIONS * expected
    priorities = expected * (expected / (expected.T + 1e-9)).clip(max=1)
    if is_mutual:
        expected, is_possible = expected + expected.T, np.triu(is_possible & is_possible.T)
    priorities *= is_possible & (expected > _MIN_EXPECTED)
    order = np.argsort(-priorities, axis=None)[: search.max_candidates]
    for i, j in zip(*np.unravel_index(order, priorities.shape), strict=True):
        (first, first_level, _), (second, second_level, _) = events[i], events[j]
        if priorities[i, j] > 0 and first is not second:
            condition = ImplicationCondition(
                first.encoding, first_level, second.encoding, second_level, is_mutual
            )
            yield _PairCandidate(condition, expected[i, j], priorities[i, j])


def _make_comparison(search: RelationSearch, condition: OrderCondition) -> Axis:
    """0 where the first column is above the second, 1 where they are equal, and 2 where below."""
    first, second = (search.columns[name].value for name in condition.columns)
    return Axis(call("sign", second - first) + 1, 3)


def _make_candidate(search: RelationSearch, pair: _PairCandidate) -> tuple[Candidate, float]:
    """It scores the tolerated violations less the real ones. Also returns its highest score."""
    condition, people = pair.condition, search.people
    if isinstance(condition, OrderCondition):
        view, people = search.screening
        count = search.make_count(_make_comparison(search, condition), view=view)
        weights = np.array([1.0, 0.0, 0.0])
    else:
        count, is_transposed = search.make_pair_count(
            *(search.columns[n] for n in condition.columns)
        )
        first = np.arange(condition.first.size)[:, None] == condition.first_level
        second = np.arange(condition.second.size) == condition.second_level
        weights = condition.find_violations(first, second).astype(float)
        weights = weights.T if is_transposed else weights
    tolerated, ceiling = _MAX_SELECTED * pair.expected * people, _ABOVE_ANY_COUNT * people
    ceilings = np.broadcast_to(ceiling, weights.shape)
    return Candidate(count, ceilings, weights, ceiling * weights.sum() - tolerated), tolerated


def _check_condition(search: RelationSearch, pair: _PairCandidate) -> PairRelation | None:
    """The condition in its strongest form that a new measurement supports."""
    condition, expected = pair.condition, pair.expected * search.people
    # A formula may all but imply the order, and enforcing it would then cut a tail of its gaps.
    precision = _DERIVED_CHECK if search.parents.keys() & condition.columns else _CHECK
    noisy = search.measure(_make_check(search, condition), precision, expected)
    violations, converse = noisy.values[:2]
    if isinstance(condition, ImplicationCondition) and condition.is_mutual:
        violations = max(violations, converse)
    tolerance = _MAX_EXCEPTIONS * expected + UNDECIDED_Z * noisy.sigma
    if noisy.sigma > _MAX_NOISE * expected or violations > tolerance:
        return None
    if isinstance(condition, OrderCondition):
        first = search.columns[condition.first]  # amounts are too seldom equal to tell
        could_tie = first.is_discrete or get_dimension(first) != "number"
        is_stronger = bool(could_tie and converse < UNDECIDED_Z * noisy.sigma)
        condition = replace(condition, is_strict=is_stronger)
    else:
        condition = replace(condition, is_mutual=(is_stronger := bool(converse < tolerance)))
    counts = noisy.values[: 1 + is_stronger]
    exceptions = counts @ is_significant(counts, noisy.sigma, PROBABLE_Z)
    return PairRelation(condition, None, float(exceptions / search.people))


def _make_check(search: RelationSearch, condition: PairCondition) -> Count:
    """The first cell has the violations, and the second those of the stronger condition."""
    if isinstance(condition, OrderCondition):
        return search.make_count(_make_comparison(search, condition))
    first = condition.first.axis.code.equals(condition.first_level)
    second = condition.second.axis.code.equals(condition.second_level)
    return search.make_count(Axis((second - first + 1) * 0.5 + first.equals(second) * 2, 2))
