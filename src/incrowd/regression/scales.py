"""A rough centre and spread for each term, from which whitening can start.

Nothing is clamped to these, so a scale need only be right to within a small factor.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Bools, Floats
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal
from incrowd.regression.range_search import RangeSearch, Scale, Span
from incrowd.spec.expressions import Expr, constant, per_person
from incrowd.spec.queries import Stack, Sum

PURPOSE = "scales of the model's terms"
_MAX_ROUNDS = 12
_STRICT_SHARE = 0.1  # of the limit; beyond it, only a histogram that shows nothing is repeated
_RETRY_FACTOR = 5  # how much more budget a histogram gets after one that was too noisy
_MIN_RETRY_FACTOR = 2  # with less than this, a histogram is not repeated
_RETRY_PARTS, _MIN_RETRY_PARTS = 3, 8  # of the remaining budget: for each noisy term, and in all
_FLAG_COST = 0.25  # of a group of flags, relative to a histogram
_VARYING_Z = 3.5
_RARE_FLAG_Z, _MAX_RARE_FLAG_SHARE = 2, 0.25  # for the least share that a flag is taken to have
_RIDGE = 1e-3


@dataclass(frozen=True)
class Term:
    """A column of a design matrix, with what is already public about it."""

    value: Expr
    bounds: Span | None = None
    group: str | None = None  # the term is 0 or 1, and no row has a 1 in two terms of a group
    scale: Scale | None = None


INTERCEPT = Term(constant(1), scale=Scale(1.0, 1e-9))


def count_histograms(terms: Sequence[Term]) -> float:
    """About how many histograms `find_scales` will need."""
    numbers = sum(1 if t.bounds else 2 for t in terms if not t.group and not t.scale)
    return numbers + len({term.group for term in terms if term.group}) * _FLAG_COST


def find_scales(
    session: PrivateSession,
    terms: Sequence[Term],
    people: float,
    each: float,
    max_rho: float,
) -> list[Scale]:
    """Spends `each` on a histogram, and at most about `max_rho` in all if some need more."""
    flags = [term for term in terms if term.group]
    scales = (
        _measure_flag_scales(session, flags, people, each * count_histograms(flags))
        if flags
        else {}
    )
    numbers = [term for term in terms if not term.group and not term.scale]
    searches = {term: RangeSearch(term.value, term.bounds, each, people) for term in numbers}
    active, spent = list(searches.values()), 0.0
    for index in range(_MAX_ROUNDS):
        spent += sum(search.rho for search in active)
        if not active or (spent > max_rho and index):
            break
        requests = [(search.build_query(), search.rho) for search in active]
        answers = dict(zip(active, session.measure(requests, PURPOSE), strict=True))
        is_strict = spent < _STRICT_SHARE * max_rho
        noisy = [search for search in active if search.is_too_noisy(answers[search], is_strict)]
        retry_rho = (max_rho - spent) / max(_RETRY_PARTS * len(noisy), _MIN_RETRY_PARTS)
        retried = [search for search in noisy if retry_rho > _MIN_RETRY_FACTOR * search.rho]
        for search in retried:
            search.rho = min(_RETRY_FACTOR * search.rho, retry_rho)
        active = [s for s in active if s in retried or s.update(answers[s])]
    scales |= {term: search.scale for term, search in searches.items() if search.scale}
    if not all(term.scale or term in scales for term in terms):
        raise Refusal(
            "There are too few people to find the range of each of the model's terms. Give their "
            "min and max in a schema, use fewer terms, or raise `epsilon=`."
        )
    return [term.scale or scales[term] for term in terms]


def measure_varying_fractions(
    session: PrivateSession,
    terms: Sequence[Term],
    outcome: Expr,
    people: float,
    rho: float,
) -> Floats:
    """For each term, the share of people within whose rows it changes; 0 if noise may be all."""
    values = [term.value + outcome * 0 for term in terms]
    varies = (_average_rows(per_person("max", v) > per_person("min", v)) for v in values)
    query = Sum(Stack(tuple(varies)), math.sqrt(len(terms)))
    [answer] = session.measure([(query, rho)], PURPOSE)
    is_seen = answer.values > max(_VARYING_Z * answer.sigma, 0.5)
    if not is_seen.any():
        raise Refusal(
            "No term changes within enough people's rows for fixed or random effects. "
            "Use `effects='pooled'`, or raise `epsilon=`."
        )
    return np.where(is_seen, np.minimum(answer.values / people, 1), 0.0)


def _average_rows(value: Expr) -> Expr:
    """A value whose total over a person's rows is its mean over them."""
    return value / per_person("count")


def _measure_flag_scales(
    session: PrivateSession, flags: Sequence[Term], people: float, rho: float
) -> dict[Term, Scale]:
    values = tuple(_average_rows(t.value) if session.person else t.value for t in flags)
    query = Sum(Stack(values), math.sqrt(len({term.group for term in flags})))
    (answer,) = session.measure([(query, rho)], PURPOSE)
    least = min(max(_RARE_FLAG_Z * answer.sigma, 1) / people, _MAX_RARE_FLAG_SHARE)
    shares = (answer.values / people).clip(least, 1 - least)
    totals: Counter[str | None] = Counter()
    for term, share in zip(flags, shares, strict=True):
        totals[term.group] += share
    shares /= [max(1, totals[term.group] + least) for term in flags]
    return {t: Scale(s, math.sqrt(s * (1 - s))) for t, s in zip(flags, shares, strict=True)}


@dataclass(frozen=True)
class Standardization:
    values: tuple[Expr, ...]
    is_intercept: Bools
    restore: Floats  # turns the coefficients of `values` into those of the original terms
    units: Floats  # an ordinary change in each value: a flag's 0 to 1, or else 1
    means: Floats
    moments: Floats  # a guess at the mean of x xᵀ

    @property
    def constant(self) -> Floats:
        """The coefficients that come nearest to giving 1 for every row."""
        return np.linalg.solve(self.moments + _RIDGE * np.diag(~self.is_intercept), self.means)


def standardize(
    terms: Sequence[Term], scales: Sequence[Scale], has_levels: bool
) -> Standardization:
    """Centres only if an intercept, or a level for each person, makes up for it."""
    is_intercept = np.array([term == INTERCEPT for term in terms])
    centres, spreads = np.array([(scale.centre, scale.spread) for scale in scales]).T
    origins = centres * ~is_intercept * (is_intercept.any() or has_levels)
    means = centres - origins
    sizes = np.hypot(spreads, means)
    # All that is known of the correlations is that the dummies of a category exclude each other.
    are_exclusive = np.array([[bool(a.group) and a.group == b.group for a in terms] for b in terms])
    covariance = np.where(
        np.eye(len(terms)), spreads**2, -np.outer(centres, centres) * are_exclusive
    )
    return Standardization(
        tuple((t.value - o) / s for t, o, s in zip(terms, origins, sizes, strict=True)),
        is_intercept,
        (np.eye(len(terms)) - np.outer(is_intercept, origins)) / sizes,
        np.where([bool(term.group) for term in terms], 1 / sizes, 1.0),
        means / sizes,
        (covariance + np.outer(means, means)) / np.outer(sizes, sizes),
    )
