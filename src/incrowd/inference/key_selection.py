"""Private selection of the JSON keys, struct fields and unnamed columns that many people have.

Every step is a thresholded partition selection or a noisy count. Records mostly share a few
lists of keys, so whole lists are selected first: one contribution a person then yields any number
of keys, and their order. The keys that remain are selected one by one, in rounds.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from incrowd.core.budget import Budget
from incrowd.core.session import PrivateSession
from incrowd.inference.frequent_values import compute_selection_rho
from incrowd.inference.noisy_counts import UNDECIDED_Z
from incrowd.spec.expressions import call, level, per_person, text
from incrowd.spec.queries import Axis, Count, PartitionSelection

# A session over a table with the column `key`, and the decoder of a selected value of that column.
type KeySession[T] = AbstractContextManager[tuple[PrivateSession, Callable[[str], T]]]

_PURPOSE = "column names"
BUDGET_FRACTION = 0.5  # of the job's ρ: the limit of the selection's sub-budget
# Fractions of the sub-budget: for a count, for rare keys in a round, and for any round.
_COUNT_FRACTION, _RARE_FRACTION, _ROUND_FRACTION = 0.006, 0.04, 0.2
_RESERVED_FRACTION = 0.5  # no round starts with less left; it covers a round and a list selection
_DELTA_FRACTION = 0.25
_MAX_ROUNDS = 6
_RARE_FREQUENCY, _ORDINARY_FREQUENCY = 0.01, 0.75


def select_keys(
    budget: Budget,
    open_keys: Callable[[Sequence[str]], KeySession[str]],
    open_key_lists: Callable[[Sequence[str] | None], KeySession[list[str]]] | None,
) -> list[str]:
    """The selected keys, in the records' usual order as far as that is selected too.

    `open_keys` takes the keys to exclude, and `open_key_lists` those to include (None for all).
    """
    selector = _KeySelector(budget, _DELTA_FRACTION * budget.delta_left / (_MAX_ROUNDS + 2))
    ordered: list[str] = []
    if open_key_lists:
        with open_key_lists(None) as (session, decode):
            selector.count_people(session)
            ordered = selector.select_key_lists(session, decode)
    counts = selector.select_single_keys(open_keys, ordered)
    ordinary = [key for key, n in counts.items() if n > _ORDINARY_FREQUENCY * selector.people]
    if open_key_lists and not ordered and len(ordinary) > 1:
        with open_key_lists(sorted(ordinary)) as (session, decode):
            ordered = selector.select_key_lists(session, decode)
    return list(dict.fromkeys([*ordered, *sorted(counts)]))


@dataclass
class _KeySelector:
    budget: Budget
    delta: float  # of each selection
    people: float = 0.0  # a noisy count

    def count_people(self, session: PrivateSession) -> float:
        """Update `people`, and return how many have a key; 0 unless they stand out from noise."""
        has_key = per_person("max", call("is_missing", level("key", ())).equals(0))
        request = Count((Axis(has_key, 2),)), _COUNT_FRACTION * self.budget.rho
        [measurement] = session.measure([request], _PURPOSE)
        self.people = self.people or max(float(measurement.values.sum()), measurement.sigma)
        holder_count = measurement.values[1]
        return holder_count if holder_count > UNDECIDED_Z * measurement.sigma + 0.5 else 0.0

    def select_key_lists(
        self, session: PrivateSession, decode: Callable[[str], list[str]]
    ) -> list[str]:
        """The most common list, with each other list's new keys after their predecessors."""
        counts = self._select(session, 1, self.people / 4)
        merged: list[str] = []
        for digest in sorted(counts, key=counts.__getitem__, reverse=True):
            index = 0
            for key in decode(digest):
                if key not in merged:
                    merged.insert(index, key)
                index = merged.index(key) + 1
        return merged

    def select_single_keys(
        self, open_keys: Callable[[Sequence[str]], KeySession[str]], excluded: Sequence[str]
    ) -> dict[str, float]:
        """Noisy counts of further keys. Each round frees the contributions to those it selects."""
        counts: dict[str, float] = {}
        expects_common_keys = True
        for index in range(_MAX_ROUNDS):
            with open_keys([*excluded, *counts]) as (session, decode):
                if not (holder_count := self.count_people(session)):
                    break
                expects_common_keys &= not excluded and holder_count > self.people / 2
                max_keys = self._choose_max_keys(32 << index) if expects_common_keys else 2
                selected = self._select(session, max_keys, self.people / 2)
                counts |= {decode(key): count for key, count in selected.items()}
            is_exhausted = self.budget.rho_left < _RESERVED_FRACTION * self.budget.rho
            if is_exhausted or not (selected or expects_common_keys):
                break
            expects_common_keys &= 2 * len(selected) >= max_keys
        return counts

    def _choose_max_keys(self, maximum: int) -> int:
        """The most keys a person for which a cheap round selects those that everyone has."""
        affordable = _RARE_FRACTION * self.budget.rho / self._compute_rho(1, self.people / 2)
        return max(8, min(int(affordable), maximum))

    def _select(
        self, session: PrivateSession, max_keys: int, required_threshold: float
    ) -> dict[str, float]:
        """Pay for `required_threshold`, and for a lower one where that is cheap."""
        for_rare_keys = self._compute_rho(max_keys, _RARE_FREQUENCY * self.people)
        rho = max(
            min(self._compute_rho(max_keys, required_threshold), _ROUND_FRACTION * self.budget.rho),
            min(for_rare_keys, _RARE_FRACTION * self.budget.rho),
        )
        query = PartitionSelection(text("key"), cap=max_keys)
        return session.keys([(query, rho, self.delta)], _PURPOSE)[0]

    def _compute_rho(self, max_keys: int, threshold: float) -> float:
        return compute_selection_rho(threshold, self.delta, max_keys)
