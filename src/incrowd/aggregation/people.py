"""Sums by cell where a person has several rows, or rows have weights.

No row is clipped. A person's counts of rows, and their summed deviations from a rough mean, are
each shrunk to a length that the tail over people suggests. A ratio of totals is a mean whose rows
are weighted by its denominator.
"""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from incrowd.aggregation.grouping import SegmentCells
from incrowd.aggregation.moments import (
    PURPOSE,
    SEGMENT_MULTIPLIER,
    CellSums,
    Moments,
    NoisySums,
    compute_shares,
    distribute_excess,
)
from incrowd.aggregation.outcomes import Outcome, OutcomeRange, estimate_outcome_ranges
from incrowd.aggregation.person_sums import (
    BOUND_PURPOSE,
    CELL_COUNT,
    ERROR_PURPOSE,
    MAX_SQUARE,
    LayeredSum,
    SumOptions,
    choose_bound,
    make_norm,
    make_square_query,
)
from incrowd.arrays import Floats
from incrowd.core.session import PrivateSession
from incrowd.inference.bounds import (
    Bound,
    BoundedValue,
    Tail,
    estimate_segment_tails,
    estimate_signed_tails,
)
from incrowd.inference.noisy_counts import allocate_budget
from incrowd.spec.expressions import Expr, call, constant, field, lookup, where
from incrowd.spec.queries import Axis, Stack, Sum
from incrowd.spec.views import Group

# The most of the budget for each step before the sums, and for the sampling errors after them.
_RANGE_SHARE, _CENTER_SHARE, _TAIL_SHARE, _SEGMENT_TAIL_SHARE = 0.18, 0.015, 0.48, 0.16
_SUM_SHARE, _ERROR_SHARE = 0.65, 0.04  # the former is about what the other steps leave
_COUNT_SHARE_RANGE = (0.4, 1.0)  # of the budget of one outcome's sums
_RANGE_PRECISION = 3000  # people per standard deviation of the noise that suffices for a range
_MISSING_WEIGHT = 1.5  # of a missing value, beside a weight of 1 for its row
# A person spread evenly over k cells loses √k times what their norm does. Values spread unevenly.
_LOSS_EXPONENTS = 0.5, 0.25


@dataclass(frozen=True)
class _DeviationBounds:
    """The bounds of a person's summed deviations: pooled, and by segment where they differ."""

    lower: Bound
    upper: Bound
    lower_by_segment: dict[int, Bound]
    upper_by_segment: dict[int, Bound]

    def get_clips(self, cells: SegmentCells) -> Floats:
        indices = range(cells.segments.size)
        return cells.expand([self.upper_by_segment.get(i, self.upper).clip for i in indices])


def measure_people(
    session: PrivateSession, cells: SegmentCells, outcomes: Sequence[Outcome], options: SumOptions
) -> CellSums:
    """Spends the budget."""
    rho = session.budget.rho_left
    scales = _estimate_scales(session, outcomes, rho, _compute_multiplier(outcomes, rho), options)
    centers = _estimate_centers(session, scales, rho * _CENTER_SHARE)
    return measure_deviations(session, cells, scales, centers, options)


def measure_deviations(
    session: PrivateSession,
    cells: SegmentCells,
    scales: Sequence[OutcomeRange],
    centers: Sequence[float],
    options: SumOptions,
) -> CellSums:
    """Spends the budget on the counts, and on each outcome's deviations from its center."""
    rho, record = session.budget.rho_left, options.bounds
    error_session = session.allocate(rho * _ERROR_SHARE)
    session = session.allocate(rho * (1 - _ERROR_SHARE * bool(scales)))
    multiplier = _compute_multiplier(scales, rho)
    overall_multiplier = max(cells.scale_multiplier(multiplier), multiplier * cells.size**0.5)
    weight = constant(1) if options.weight is None else options.weight
    deviations = [
        _make_deviation(scale.outcome, constant(center), options)
        for scale, center in zip(scales, centers, strict=True)
    ]
    may_be_missing = [scale.outcome for scale in scales if not scale.outcome.is_numerator]
    columns = {o.column: call("is_missing", o.value) * _MISSING_WEIGHT for o in may_be_missing}
    row_parts = [weight, *map(options.apply_weight, columns.values())]

    variables = [make_norm(cells.fine, parts) for parts in (row_parts, *zip(deviations))]
    variables[0] = replace(variables[0], weight=0.6)
    if options.weight is None:
        row_norm = call("floor", variables[0].value + 0.9)
        variables[0] = replace(variables[0], value=row_norm, is_integer=True)
    row_tails, *tails = estimate_signed_tails(session, variables, rho * _TAIL_SHARE, BOUND_PURPOSE)
    row_tail = row_tails[1]
    count_loss, value_loss = (options.cells_per_person**power for power in _LOSS_EXPONENTS)
    [row_clip] = record.keep("count", choose_bound(row_tail, overall_multiplier).clip or 1.0)
    row_bound = row_tail.evaluate_clip(row_clip)
    row_bound = replace(row_bound, is_unbounded=row_bound.is_unbounded or row_tail.is_empty)
    row_clips = np.full(cells.fine.size, row_clip)
    plans = [LayeredSum.plan(cells, row_parts, row_clips, row_tails, multiplier, count_loss)]
    bounds = []
    segment_rho = rho * _SEGMENT_TAIL_SHARE / max(len(scales), 1)
    for scale, deviation, norm, sides in zip(scales, deviations, variables[1:], tails, strict=True):
        clip = max(choose_bound(tail, overall_multiplier).clip for tail in sides)
        # A ratio's numerator could be of any size in a few values, or in the rows of a few people.
        is_unseen = not clip or row_bound.is_unbounded or options.has_unbounded_rows
        if scale.outcome.is_numerator and is_unseen:
            sides = sides[0], replace(sides[1], is_unbounded=True)
        [clip] = record.keep(f"total of {scale.outcome.name}", clip or scale.width * row_clip)
        bounds.append(_bound_deviations(session, cells, norm, sides, clip, segment_rho, multiplier))
        clips = bounds[-1].get_clips(cells)
        plans.append(LayeredSum.plan(cells, [deviation], clips, sides, multiplier, value_loss))

    # The counts serve every outcome's total, as far as their noise matters beside its own.
    relative_noises = map(partial(_compare_noise, row_bound), centers, bounds, strict=True)
    shares = np.r_[math.hypot(*relative_noises) or 1.0, np.ones(len(scales))]
    rhos = session.budget.rho_left * (1 - 1e-9) * shares / shares.sum()
    requests = list(map(LayeredSum.list_requests, plans, rhos, strict=True))
    stream = iter(session.measure([request for part in requests for request in part], PURPOSE))
    row_answers, *answers = (list(islice(stream, len(part))) for part in requests)

    people = row_tail.compute_moment(0, row_clip)
    mean_norm = row_bound.clipped_sum / people if people else row_clip
    unit = 1.0 if options.weight is None else mean_norm
    counts = replace(plans[0].estimate(row_answers), unit=unit)
    moments = []
    for index, scale in enumerate(scales):
        missing = NoisySums(0 * counts.values, 0 * counts.variances, unit)
        if not scale.outcome.is_numerator:
            part = 1 + list(columns).index(scale.outcome.column)
            missing = replace(
                plans[0].estimate(row_answers, part) * (1 / _MISSING_WEIGHT), unit=unit
            )
        present = counts - missing
        sums = plans[1 + index].estimate(answers[index], sizes=present)
        means = centers[index] + sums.values / np.maximum(present.values, present.variances**0.5)
        error_rho = rho * _ERROR_SHARE / len(scales) * (1 - 1e-9)
        squares = _measure_squares(
            error_session, cells, scale.outcome, means, plans[1 + index].clips, options, error_rho
        )
        bound, tail_shares = bounds[index], compute_shares(present, squares)
        below = distribute_excess(bound.lower, bound.lower_by_segment, tail_shares) * value_loss
        above = distribute_excess(bound.upper, bound.upper_by_segment, tail_shares) * value_loss
        clipped_count = bound.lower.clipped_count + bound.upper.clipped_count
        fields = present, sums, 0 * squares, squares, missing, below, above, clipped_count
        moments.append(Moments(scale, centers[index], *fields))
    excess = distribute_excess(row_bound, {}, compute_shares(counts)) * count_loss
    unassigned = NoisySums.of(row_answers[0].values[-1, 0], row_answers[0].sigma ** 2, unit)
    return CellSums(counts, moments, unassigned, excess, True, row_bound, mean_norm)


def _compute_multiplier(outcomes: Sized, rho: float) -> float:
    """About the noise of one cell's sum, per unit of its clip."""
    return math.sqrt((len(outcomes) + 1) / (2 * _SUM_SHARE * rho))


def _compare_noise(row_bound: Bound, center: float, bounds: _DeviationBounds) -> float:
    """What the counts' noise adds to a total, over what the deviations' adds at the same budget."""
    deviation = bounds.upper.clipped_sum - bounds.lower.clipped_sum
    mean = center + deviation / (row_bound.clipped_sum or math.inf)
    return float(np.clip(abs(mean) * row_bound.clip / bounds.upper.clip, *_COUNT_SHARE_RANGE))


def _make_deviation(outcome: Outcome, center: Expr, options: SumOptions) -> Expr:
    """A row's weighted deviation from `center`."""
    if outcome.is_numerator:
        return outcome.value - options.apply_weight(center)
    return options.apply_weight(outcome.value.clip(*outcome.limits) - center)


def _estimate_scales(
    session: PrivateSession,
    outcomes: Sequence[Outcome],
    rho: float,
    noise_multiplier: float,
    options: SumOptions,
) -> list[OutcomeRange]:
    """Each outcome's usual range. It clips nothing, so a refresh need not check it."""
    record = options.bounds.select("usual range")
    if all(record.has(outcome.name) for outcome in outcomes):
        return [_restore_scale(outcome, *record.keep(outcome.name)) for outcome in outcomes]
    rho = allocate_budget(rho, 2 * len(outcomes), options.people / _RANGE_PRECISION, _RANGE_SHARE)
    scales = estimate_outcome_ranges(session, outcomes, rho, noise_multiplier)
    for scale in scales:
        facts = scale.is_rate, scale.spread, min(scale.median, scale.high)
        record.replace(scale.outcome.name, scale.low, scale.high, *facts)
    return scales


def _restore_scale(
    outcome: Outcome, low: float, high: float, is_rate: float, spread: float, median: float
) -> OutcomeRange:
    return OutcomeRange(outcome, Bound(low), Bound(high), bool(is_rate), spread, None, median)


def _estimate_centers(
    session: PrivateSession, scales: Sequence[OutcomeRange], rho: float
) -> list[float]:
    """About the mean over people of each outcome, or 0 where that is not typical."""
    parts = Stack((field("mean"), constant(1) - field("mean")))
    requests = [
        (Sum(parts, 1.0, (Group((), (("mean", "mean", scale.unit),)),)), rho / len(scales))
        for scale in scales
    ]
    centers = []
    for scale, noisy in zip(scales, session.measure(requests, BOUND_PURPOSE), strict=True):
        ones, zeros = np.where(noisy.values > 2 * noisy.sigma, noisy.values, 0.0)
        mean = scale.low + scale.width * ones / max(ones + zeros, 1e-9)
        # A mean that a few people account for is far from most people, and from most segments.
        origin = min(max(scale.low, 0.0), scale.high)
        is_skewed = mean - origin > 1.5 * max(scale.median - origin, 0.0)
        centers.append(float(origin if is_skewed else mean))
    return centers


def _bound_deviations(
    session: PrivateSession,
    cells: SegmentCells,
    variable: BoundedValue,
    sides: tuple[Tail, Tail],
    clip: float,
    rho: float,
    noise_multiplier: float,
) -> _DeviationBounds:
    lower, upper = sides
    # A person in several cells is counted in none, which leaves the pooled tail unexplained.
    segments = Axis(where(CELL_COUNT.equals(1), cells.segments.code, math.nan), cells.segments.size)
    tails = estimate_segment_tails(session, variable, segments, upper, clip, rho, BOUND_PURPOSE)
    noise_multiplier *= SEGMENT_MULTIPLIER
    min_clip = lower.choose_bound(noise_multiplier).clip
    clips = {i: t.choose_bound(noise_multiplier, min_clip).clip for i, t in tails.items()}
    return _DeviationBounds(
        lower.evaluate_clip(clip),
        upper.evaluate_clip(clip),
        {index: lower.evaluate_clip(clip_value) for index, clip_value in clips.items()},
        {index: tails[index].evaluate_clip(clip_value) for index, clip_value in clips.items()},
    )


def _measure_squares(
    session: PrivateSession,
    cells: SegmentCells,
    outcome: Outcome,
    means: Floats,
    clips: Floats,
    options: SumOptions,
    rho: float,
) -> Floats:
    """The sum of people's squared total deviations from the mean of each cell and of each arm.

    A person's rows are alike, within a segment and across segments, so they count as one draw.
    """
    fine_limits = MAX_SQUARE * clips**2
    layouts = [(cells.fine, np.r_[means[:-1].ravel(), 0.0], fine_limits)]
    if cells.segments.size > 1:
        layouts.append((cells.arms, means[-1], cells.reshape(fine_limits).sum(axis=0)))
    requests = []
    for axis, cell_means, limits in layouts:
        deviation = _make_deviation(outcome, lookup(axis.code, cell_means), options)
        requests.append((make_square_query(axis, [deviation], limits), rho / len(layouts)))
    answers = session.measure(requests, ERROR_PURPOSE)
    squares = [
        a.values[:, 0].clip(0) * layout[2] for a, layout in zip(answers, layouts, strict=True)
    ]
    fine = cells.reshape(squares[0])
    return np.vstack([fine, squares[1] if len(squares) > 1 else fine[0]])
