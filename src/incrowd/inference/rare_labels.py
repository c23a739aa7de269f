"""Further names for the rows that the first selection left unnamed, where they repay the budget.

One clipped vector counts each column's unnamed rows. A column with many votes for a public
vocabulary. The others share selections, unless their labels are too many for any threshold.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from incrowd.inference.frequent_values import (
    MAX_DISPLACED_FRACTION,
    MIN_THRESHOLD,
    ValueSearch,
    compute_selection_rho,
    count_distinct_values,
    count_sparse_indicators,
    select_values,
)
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, UNDECIDED_Z, is_significant
from incrowd.inference.session import Session
from incrowd.spec.expressions import Expr, level, lookup, text, where
from incrowd.spec.queries import Axis, Count
from incrowd.spec.vocabularies import load_vocabularies

PURPOSE = "category names"
# Costs in a column's budget. A selection for k columns gets k ** (2 / 3) times its pass's: the
# rows that it leaves unnamed fall with √ρ, while the error of all else rises linearly with ρ.
_PASS_COSTS, _PROBE_COST, _VOTE_COST, _DISTINCT_COST, _MAX_COST = (0.4, 1.0), 0.15, 0.25, 0.1, 5.0
_VOTE_PRECISION = 30  # unnamed people per standard deviation of noise
_MIN_VOTE_PRECISION = 7.5
_MIN_VOCABULARY_COVERAGE = 0.75  # of the unnamed people
_MIN_VOTE_FRACTION = 0.01  # of all people
_THRESHOLD_FRACTION = 0.35  # of a label's mean count
_MAX_PASS_FRACTION = 0.6  # of the budget that is left


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]  # that are not among the column's selected labels
    people: float  # a noisy count of those who have any of them


@dataclass
class LabelSearch:
    """Adds to `labels`, which holds each column's selected ones with noisy numbers of people."""

    session: Session
    labels: Mapping[str, dict[str, float]]
    words: Mapping[str, tuple[str, ...]]  # public ones, which need no selection either
    budgets: Mapping[str, float]
    people: float
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)

    def run(self, delta: float) -> None:
        names, delta = list(self.labels), delta / len(_PASS_COSTS)
        for cost in _PASS_COSTS:
            unnamed = self._count_unnamed(names)
            names, voters = list(unnamed), unnamed.keys() - self.vocabularies.keys()
            self._vote({name: unnamed[name] for name in names if name in voters})
            for name in voters & self.vocabularies.keys():
                del unnamed[name]
            searches = self._plan_searches(unnamed, cost, delta)
            for name, counts in select_values(self.session, searches, delta, PURPOSE).items():
                self.labels[name].update(counts)

    def _is_unnamed(self, name: str) -> Expr:
        public = self.vocabularies[name].words if name in self.vocabularies else ()
        known = dict.fromkeys([*self.words[name], *self.labels[name], *public])
        return level(name, known).equals(len(known))

    def _limit_rho(self, rho: float, count: int = 1) -> float:
        return min(rho, _MAX_PASS_FRACTION * self.session.budget.rho_left / count)

    def _count_unnamed(self, names: list[str]) -> dict[str, float]:
        """The columns in which such people stand out from the noise."""
        if not names:
            return {}
        fractions = [
            1 - sum(self.labels[n].values()) / self.people for n in names if not self.words[n]
        ]
        rho = self._limit_rho(_PROBE_COST * max(self.budgets.values()) * len(names) ** 0.5)
        noisy = count_sparse_indicators(
            self.session, list(map(self._is_unnamed, names)), max(sum(fractions), 0), rho, PURPOSE
        )
        counts = zip(names, noisy.values.tolist(), strict=True)
        return {n: count for n, count in counts if is_significant(count, noisy.sigma, UNDECIDED_Z)}

    def _vote(self, unnamed: Mapping[str, float]) -> None:
        requests = {}
        for name, count in unnamed.items():
            limit = self._limit_rho(_VOTE_COST * self.budgets[name], 2 * len(unnamed))
            required = 0.5 * (_VOTE_PRECISION / count) ** 2
            if (
                count > _MIN_VOTE_FRACTION * self.people
                and count * (2 * limit) ** 0.5 > _MIN_VOTE_PRECISION
            ):
                words, classes, membership = _classify_words()
                code = where(self._is_unnamed(name), lookup(level(name, words), classes), -1)
                requests[name] = Count((Axis(code, len(membership)),)), min(required, limit)
        answers = self.session.measure(list(requests.values()), PURPOSE)
        for name, noisy in zip(requests, answers, strict=True):
            membership, vocabularies = _classify_words()[2], load_vocabularies()
            counts, stddevs = noisy.values @ membership, noisy.sigma * np.sqrt(membership.sum(0))
            # The shorter of two lists that cover the same rows is the likelier.
            best = int(np.argmax(counts - stddevs * np.log(list(map(len, vocabularies))) / 2))
            total = max(unnamed[name], noisy.values[-1] + counts[best])
            is_covered = counts[best] > _MIN_VOCABULARY_COVERAGE * total
            if is_covered and is_significant(counts[best], stddevs[best], SIGNIFICANT_Z):
                known = {*self.words[name], *self.labels[name]}
                unlisted = tuple(word for word in vocabularies[best] if word not in known)
                self.vocabularies[name] = Vocabulary(unlisted, float(counts[best]))

    def _plan_searches(
        self, unnamed: Mapping[str, float], cost: float, delta: float
    ) -> dict[str, ValueSearch]:
        def make_search(name: str, rho: float) -> ValueSearch:
            return ValueSearch(text(name), self._is_unnamed(name), unnamed[name] / self.people, rho)

        large = [n for n, count in unnamed.items() if count > MAX_DISPLACED_FRACTION * self.people]
        unit_rho = compute_selection_rho(1, delta / max(len(unnamed), 1))
        small = sorted(unnamed.keys() - large, key=lambda name: (-unnamed[name], name))
        # A column with fewer unnamed people than the threshold has nothing to gain.
        while small and unit_rho / unnamed[small[-1]] ** 2 > cost * self.budgets[small[-1]] * len(
            small
        ) ** (2 / 3):
            small.pop()
        rhos = {name: cost * self.budgets[name] / len(small) ** (1 / 3) for name in small}
        tests = {
            name: make_search(
                name, self._limit_rho(_DISTINCT_COST * self.budgets[name], 4 * len(large))
            )
            for name in large
        }
        for name, noisy in count_distinct_values(self.session, tests, PURPOSE).items():
            mean_count = unnamed[name] / max(noisy.values[0], noisy.sigma / 2, 1)
            limit = self._limit_rho(_MAX_COST * self.budgets[name], len(large))
            # Where some labels are frequent, the others' counts vary widely around their mean.
            if unit_rho / mean_count**2 < 2 * limit:
                rhos[name] = min(unit_rho / (_THRESHOLD_FRACTION * mean_count) ** 2, limit)
            elif self.labels[name]:
                rhos[name] = cost * self.budgets[name]
        rhos = {name: min(rho, unit_rho / MIN_THRESHOLD**2) for name, rho in rhos.items()}
        scale = self._limit_rho(total := sum(rhos.values()) + 1e-300) / total
        return {name: make_search(name, scale * rho) for name, rho in rhos.items()}


@cache
def _classify_words() -> tuple[list[str], list[int], np.ndarray]:
    """All words, each one's class, and a matrix of the classes by the vocabularies that have them.

    The last class, which has no word, is that of any other text.
    """
    vocabularies, signatures = load_vocabularies(), defaultdict(list)
    for index, words in enumerate(vocabularies):
        for word in words:
            signatures[word].append(index)
    keys = [*map(tuple, signatures.values()), ()]
    classes = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    membership = np.zeros((len(classes), len(vocabularies)))
    for key, index in classes.items():
        membership[index, list(key)] = 1
    return list(signatures), [classes[key] for key in keys], membership
