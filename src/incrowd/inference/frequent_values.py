"""Partition selection over several columns, which share a query where few rows are eligible.

A person contributes one key to a query. If a tenth of the rows are eligible in each of three
columns, few people have to choose, and one query with the three budgets has a lower threshold
than three queries.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from incrowd.core.session import Measurement, compute_selection_thresholds
from incrowd.inference.session import Session
from incrowd.spec.expressions import Expr, first_text, per_person
from incrowd.spec.queries import DuplicateCount, PartitionSelection, Stack, Sum
from incrowd.spec.views import View

MIN_THRESHOLD = 6.0  # people: a lower threshold would cost much more, for no usable count
MAX_DISPLACED_FRACTION = 0.25  # of the people, whose key is in an earlier column of the query
_PROBE_RHO = 1e-6


@dataclass(frozen=True)
class ValueSearch:
    key: Expr  # a text or a number
    is_eligible: Expr
    eligible_fraction: float  # of the people; an estimate
    rho: float


def select_values(
    session: Session,
    searches: Mapping[str, ValueSearch],
    delta: float,
    purpose: str,
    view: View = (),
) -> dict[str, dict[str, float]]:
    """Each search's frequent keys, as text, with noisy numbers of people that may be too low."""
    groups: list[list[str]] = []
    for name in sorted(searches, key=lambda name: searches[name].eligible_fraction):
        displaced = sum(searches[other].eligible_fraction for other in groups[-1]) if groups else 1
        if displaced > MAX_DISPLACED_FRACTION:
            groups.append([])
        groups[-1].append(name)
    requests = [
        (
            PartitionSelection(
                first_text(*((searches[n].is_eligible, searches[n].key) for n in group)), view
            ),
            sum(searches[name].rho for name in group),
            delta * (1 - 1e-9) / len(groups),
        )
        for group in groups
    ]
    selected: dict[str, dict[str, float]] = {name: {} for name in searches}
    for group, counts in zip(groups, session.keys(requests, purpose), strict=True):
        for text, count in counts.items():
            index, _, key = text.partition(":")
            selected[group[int(index)]][key] = count
    return selected


def count_distinct_values(
    session: Session, searches: Mapping[str, ValueSearch], purpose: str
) -> dict[str, Measurement]:
    """Each search's number of distinct keys, then of the people who repeat one."""
    requests = [
        (DuplicateCount(first_text((search.is_eligible, search.key))), search.rho)
        for search in searches.values()
    ]
    return dict(zip(searches, session.measure(requests, purpose), strict=True))


def count_sparse_indicators(
    session: Session, indicators: Sequence[Expr], mean_count: float, rho: float, purpose: str
) -> Measurement:
    """The people with each indicator, of which a person has about `mean_count`.

    One clipped vector has far less noise than the same budget has when it is split among the
    indicators. People with unusually many count for less in each.
    """
    if session.person:
        indicators = [indicator / per_person("count") for indicator in indicators]
    clip = min(1 + mean_count, len(indicators)) ** 0.5
    return session.measure([(Sum(Stack(tuple(indicators)), clip), rho)], purpose)[0]


def compute_selection_rho(threshold: float, delta: float, max_keys: int = 1) -> float:
    """About the ρ that gives a selection this `threshold`, which is proportional to 1 / √ρ."""
    probe = compute_selection_thresholds(max_keys, _PROBE_RHO, delta)
    return _PROBE_RHO * (probe.threshold / threshold) ** 2
