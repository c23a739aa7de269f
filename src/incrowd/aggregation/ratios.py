"""Ratios of two totals, such as revenue over orders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from incrowd.aggregation.grouping import SegmentCells
from incrowd.aggregation.moments import CellSums
from incrowd.aggregation.outcomes import Outcome, OutcomeRange
from incrowd.aggregation.people import measure_deviations
from incrowd.aggregation.person_sums import BOUND_PURPOSE, SumOptions, make_norm
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal, UserError, require_columns
from incrowd.inference.bounds import Bound, Tail, estimate_signed_tails
from incrowd.inference.noisy_counts import allocate_budget
from incrowd.inference.population import EVERYONE
from incrowd.spec.expressions import Expr

# The most of the budget for a rough ratio, and the people per unit of noise that suffice for it.
_CENTER_SHARE, _CENTER_PRECISION = 0.18, 1000
# The rough totals clip this many people, in units of the noise, and at most this fraction.
_CLIPPED_PEOPLE_Z, _MAX_CLIPPED_FRACTION = 8.0, 0.25
_RANGE_RATIO = 1000  # of the largest ratio of a segment that the intervals expect, to the rough one


@dataclass(frozen=True)
class Ratio:
    name: str
    numerator: str
    denominator: str


def list_ratio_columns(text: str, columns: Sequence[str]) -> list[tuple[str | None, str, str]]:
    """The readings of `[NAME=]A/B`, those of existing columns first. Names may hold `=` or `/`."""
    name, _, rest = text.partition("=")
    readings = [
        (label, body[:index].strip(), body[index + 1 :].strip())
        for label, body in [(name.strip(), rest), (None, text)]
        for index, character in enumerate(body)
        if character == "/"
    ]
    return sorted(readings, key=lambda reading: not {*reading[1:]} <= {*columns})


def parse_ratio(text: str, columns: Sequence[str]) -> Ratio:
    if not (readings := list_ratio_columns(text, columns)):
        raise UserError(
            f"`ratio=` takes two columns as in revenue/orders, or with a name as in "
            f"aov=revenue/orders, not {text!r}."
        )
    name, numerator, denominator = readings[0]
    require_columns([numerator, denominator], columns, "`ratio=`")
    return Ratio(name or f"{numerator}_per_{denominator}", numerator, denominator)


def measure_ratio(
    session: PrivateSession,
    cells: SegmentCells,
    name: str,
    terms: Sequence[Sequence[Outcome]],
    options: SumOptions,
) -> CellSums:
    """Spends the budget. `terms` are the outcomes of the numerator's and denominator's columns."""
    numerator, denominator = (options.apply_weight(_read_term(outcomes)) for outcomes in terms)
    rho = allocate_budget(
        session.budget.rho_left, 2, options.people / _CENTER_PRECISION, _CENTER_SHARE
    )
    norms = [make_norm(EVERYONE, [term]) for term in (numerator, denominator)]
    tails = estimate_signed_tails(session, norms, rho, BOUND_PURPOSE)
    clipped_count = _CLIPPED_PEOPLE_Z / math.sqrt(rho)
    (negatives, positives), (_, denominators) = (
        [_winsorize_sum(tail, clipped_count) for tail in sides] for sides in tails
    )
    center = (positives - negatives) / denominators if denominators else 0.0
    size = (positives + negatives) / denominators if denominators else 0.0
    # No row is held to this range. It gives the ratio's sign, and about how far segments differ.
    high = _RANGE_RATIO * size or 1.0
    outcome = Outcome(name, name, numerator, None, False, (-math.inf, math.inf), is_numerator=True)
    scale = OutcomeRange(
        outcome, Bound(-high if negatives else 0.0), Bound(high), False, 0.5 / _RANGE_RATIO
    )
    options = replace(options, weight=denominator, bounds=options.bounds.select(name))
    return measure_deviations(session, cells, [scale], [center], options)


def _winsorize_sum(tail: Tail, clipped_count: float) -> float:
    """Both totals lose the same number of people's extremes, so that their ratio is about kept."""
    survival = tail.get_survival(tail.edges)
    is_inside = survival > min(clipped_count, _MAX_CLIPPED_FRACTION * survival[0])
    return tail.compute_moment(1, tail.edges[min(int(is_inside.sum()), len(survival) - 1)])


def _read_term(outcomes: Sequence[Outcome]) -> Expr:
    """A missing value adds nothing to its total."""
    outcome, *others = outcomes
    if others or outcome.name != outcome.column:
        raise Refusal(
            f"`ratio=` needs numbers, or yes and no, but {outcome.column!r} holds categories."
        )
    return outcome.value.clip(*outcome.limits).fill(0)
