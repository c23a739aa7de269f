"""Single numbers that many people share: prices, codes, top codes and imputed values.

Partition selection finds one in a single query, whatever its number of digits. It is spent only
where the histogram has room for a spike, or where a column has few distinct values for its range.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from incrowd.arrays import Bools
from incrowd.core.session import Measurement
from incrowd.inference.frequent_values import (
    MIN_THRESHOLD,
    ValueSearch,
    compute_selection_rho,
    count_distinct_values,
    select_values,
)
from incrowd.inference.histograms import HistogramTree
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, UNDECIDED_Z
from incrowd.inference.session import Session
from incrowd.spec.expressions import Expr, call, lookup, where
from incrowd.spec.queries import Axis, Count

PURPOSE = "frequent values"
_MIN_FRACTION = 0.002  # of the people: the pattern and the histogram stand for a smaller spike
_MIN_WIDTH = 8  # steps: the histogram itself resolves a narrower interval, unless it is a peak
# The most that a selection may cost, in the column's budgets: on suspicion, for a peak of the
# histogram, and for all the rows of a sparse column. And the most for the test of sparsity.
_SCREEN_COST, _PEAK_COST, _SPARSE_COST, _TEST_COST = 0.25, 1.5, 8.0, 0.15
_PEAK_THRESHOLD, _SPARSE_THRESHOLD = 0.45, 0.25  # as fractions of the expected count
_MAX_OCCUPANCY = 0.5  # of a sparse column: its distinct values over the steps in its range
_MIN_SPARSE_STEPS = 50
_MIN_BUCKETED_PEOPLE, _BUCKET_COUNT = 100_000, 509
_BUCKET_NOISE = _MIN_FRACTION / 6  # of the people
_MIN_DISPERSION = 2.0  # the buckets' variance over that of noise and sampling
_MIN_SPARSE_FRACTION = 0.02  # of the people, in a column's wide intervals
_MAX_TEST_FRACTION, _MAX_SELECTION_FRACTION = 0.25, 0.8  # of the budget that is left
_TEST_PRECISION = 8  # steps in the range per standard deviation of a count of distinct values
_MIN_MARGIN = 1.25  # of an interval's count over a threshold that a spike in it could pass
_MAX_THRESHOLD_RATIO = 0.7  # of a selection's threshold to that of the column's last one
# The most that a threshold may exceed the mean count by, without and with known spikes.
_MAX_EXCESS, _MAX_SKEWED_EXCESS = 1.5, 4.0
_DELTA_FRACTION = 0.3  # of what is left, for each round


@dataclass(frozen=True)
class BucketCounts:
    """What the counts of a column's values modulo a prime show."""

    code: Expr
    is_heavy: Bools  # of each bucket: whether it may hold a spike
    is_overdispersed: bool  # as few distinct values make it


@dataclass
class SpikeFinder:
    session: Session
    trees: Mapping[str, HistogramTree]
    budgets: Mapping[str, float]  # each column's ρ, by which its costs are limited
    people: float
    delta: float
    thresholds: dict[str, float] = field(default_factory=dict)  # of the latest selections
    sparse: set[str] = field(default_factory=set)
    buckets: dict[str, BucketCounts] = field(default_factory=dict)

    def count_buckets(self) -> None:
        """Grouping many rows by value is slow, so a large table first rules out most of them."""
        if self.people < _MIN_BUCKETED_PEOPLE or not self.delta:
            return
        codes = {
            name: call("modulo", call("round", tree.config.value / tree.config.step), _BUCKET_COUNT)
            for name, tree in self.trees.items()
            if tree.count_rows()
        }
        rho = 0.5 / (_BUCKET_NOISE * self.people) ** 2
        if rho * len(codes) > _MAX_TEST_FRACTION * self.session.budget.rho_left:
            return
        queries = {n: where(self.trees[n].select_rows(), code, -1) for n, code in codes.items()}
        requests = [(Count((Axis(code, _BUCKET_COUNT),)), rho) for code in queries.values()]
        for name, noisy in zip(codes, self.session.measure(requests, PURPOSE), strict=True):
            excess = noisy.values - np.quantile(noisy.values, 0.25)
            variance = noisy.values.var() / (noisy.sigma**2 + max(float(noisy.values.mean()), 0))
            is_heavy = excess > _MIN_FRACTION * self.people / 2
            self.buckets[name] = BucketCounts(
                codes[name], is_heavy, bool(variance > _MIN_DISPERSION)
            )

    def search_peaks(self, names: list[str], is_screening: bool) -> list[str]:
        """Adds spikes to the trees, and returns the columns that gained any."""
        names = names if self.delta else []
        thresholds = {name: self._choose_threshold(name, is_screening) for name in names}
        return self._select({name: t for name, t in thresholds.items() if t})

    def search_sparse(self, names: list[str]) -> list[str]:
        """The same for columns whose other values are few, though no single one is evident."""
        names = names if self.delta else []
        tests = {name: rho for name in names if (rho := self._compute_test_rho(name))}
        if sum(tests.values()) > _MAX_TEST_FRACTION * self.session.budget.rho_left:
            return []
        searches = {
            name: self._make_search(name, rho, is_whole=True) for name, rho in tests.items()
        }
        thresholds = {}
        for name, noisy in count_distinct_values(self.session, searches, PURPOSE).items():
            tree, distinct = self.trees[name], max(noisy.values[0], noisy.sigma / 2, 1.0)
            if not _is_sparse(noisy, tree.compute_perplexity()):
                continue
            mean_count, lowest = tree.count_rows() / distinct, self._get_sparse_threshold(name)
            # Where some values are frequent, the others' counts vary widely around their mean.
            if mean_count > lowest / (_MAX_SKEWED_EXCESS if tree.spikes else _MAX_EXCESS):
                self.sparse.add(name)
                thresholds[name] = max(_SPARSE_THRESHOLD * mean_count, lowest)
        return self._select(thresholds)

    def find_sparse_codes(self, names: list[str]) -> set[str]:
        """Of columns named like codes, those whose wide intervals are mostly unused numbers."""
        steps = {name: self.trees[name].compute_perplexity() for name in names}
        names = [n for n in names if self.trees[n].count_rows() and steps[n] >= _MIN_SPARSE_STEPS]
        limit = _MAX_TEST_FRACTION * self.session.budget.rho_left / max(len(names), 1)
        searches = {
            name: self._make_search(
                name, min(2 * (_TEST_PRECISION / steps[name]) ** 2, limit), True
            )
            for name in names
        }
        answers = count_distinct_values(self.session, searches, PURPOSE)
        return {name for name, noisy in answers.items() if _is_sparse(noisy, steps[name])}

    def _compute_threshold(self, rho: float) -> float:
        return max((compute_selection_rho(1, self._get_delta()) / rho) ** 0.5, MIN_THRESHOLD)

    def _get_delta(self) -> float:
        return _DELTA_FRACTION * self.delta / len(self.trees)

    def _get_sparse_threshold(self, name: str) -> float:
        fraction = min(self.trees[name].count_rows() / self.people, 1.0)
        rho = min(_SPARSE_COST * self.budgets[name] * fraction**0.5, self.session.budget.rho_left)
        return self._compute_threshold(rho + 1e-300)

    def _choose_threshold(self, name: str, is_screening: bool) -> float:
        """0 where a selection could find nothing new."""
        if name in self.buckets and not self.buckets[name].is_heavy.any():
            return 0.0
        leaves, budget = self.trees[name].summarize(), self.budgets[name]
        lowest = max(self._compute_threshold(_PEAK_COST * budget), _MIN_FRACTION * self.people)
        is_peak = leaves.is_peak & (leaves.widths > 1) & (leaves.counts > _MIN_MARGIN * lowest)
        is_peak &= leaves.counts > SIGNIFICANT_Z * leaves.stddevs
        threshold = max(_PEAK_THRESHOLD * float(leaves.counts[is_peak].min(initial=np.inf)), lowest)
        screen = max(self._compute_threshold(_SCREEN_COST * budget), lowest)
        has_room = ~is_peak & (leaves.widths >= _MIN_WIDTH) & (leaves.counts > _MIN_MARGIN * screen)
        threshold = min(threshold, screen) if is_screening and has_room.any() else threshold
        return (
            threshold
            if threshold < _MAX_THRESHOLD_RATIO * self.thresholds.get(name, np.inf)
            else 0.0
        )

    def _compute_test_rho(self, name: str) -> float:
        """0 where the test is too noisy, or its selection could not be paid for."""
        if name in self.buckets and not self.buckets[name].is_overdispersed:
            return 0.0
        tree = self.trees[name]
        count, step_count = tree.count_rows(), tree.compute_perplexity()
        if step_count < _MIN_SPARSE_STEPS or count < _MIN_SPARSE_FRACTION * self.people:
            return 0.0
        threshold = self._get_sparse_threshold(name)
        if threshold > min(
            count / _TEST_PRECISION, _MAX_THRESHOLD_RATIO * self.thresholds.get(name, np.inf)
        ):
            return 0.0
        required = 0.5 / min(step_count / _TEST_PRECISION, 2 * count / threshold) ** 2
        limit = _TEST_COST * self.budgets[name]
        return min(4 * required, limit) if required < limit else 0.0

    def _make_search(self, name: str, rho: float, is_whole: bool) -> ValueSearch:
        tree = self.trees[name]
        is_eligible = tree.select_rows()
        if not is_whole and (buckets := self.buckets.get(name)):
            is_eligible *= lookup(buckets.code, buckets.is_heavy)
        return ValueSearch(tree.key, is_eligible, tree.count_rows() / self.people, rho)

    def _select(self, thresholds: Mapping[str, float]) -> list[str]:
        rhos = {n: compute_selection_rho(t, self._get_delta()) for n, t in thresholds.items()}
        if not rhos or not self.session.budget.rho_left:
            return []
        scale = min(
            1.0, _MAX_SELECTION_FRACTION * self.session.budget.rho_left / sum(rhos.values())
        )
        searches = {
            name: self._make_search(name, scale * rho, name in self.sparse)
            for name, rho in rhos.items()
        }
        delta, self.delta = _DELTA_FRACTION * self.delta, (1 - _DELTA_FRACTION) * self.delta
        selected = select_values(self.session, searches, delta, PURPOSE)
        for name, counts in selected.items():
            self.thresholds[name] = thresholds[name] / scale**0.5
            # An exact session has no threshold of its own.
            counts = selected[name] = {k: n for k, n in counts.items() if 2 * n > thresholds[name]}
            self.trees[name].add_spikes(map(float, sorted(counts, key=lambda key: -counts[key])))
        return [name for name, counts in selected.items() if counts]


def _is_sparse(distinct: Measurement, step_count: float) -> bool:
    upper_bound = max(float(distinct.values[0]), 0) + UNDECIDED_Z * distinct.sigma
    return upper_bound < _MAX_OCCUPANCY * step_count


def round_key(value: Expr, decimals: int) -> Expr:
    """Sums of floats differ in their last bits, which must not split a value's count."""
    whole = call("floor", value)
    return whole + call("round", (value - whole) * 10.0**decimals) / 10.0**decimals
