"""Sums by cell where each row is a person.

With x on a scale from 0 to 1, a row adds (1 - x, x, √8 x (1 - x), 0) to its cell, or (0, 0, 0, 1)
if x is missing. That vector is never longer than 1, so the count, the sum and the spread together
cost what the sum would alone.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from incrowd.aggregation.grouping import SegmentCells
from incrowd.aggregation.moments import (
    PURPOSE,
    SEGMENT_MULTIPLIER,
    CellSums,
    Moments,
    NoisySums,
    append_total,
    compute_shares,
    distribute_excess,
)
from incrowd.aggregation.outcomes import (
    RANGE_PURPOSE,
    Outcome,
    OutcomeRange,
    estimate_outcome_ranges,
)
from incrowd.aggregation.refresh import BoundRecord
from incrowd.arrays import Floats
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.bounds import Bound, BoundedValue, estimate_segment_tails
from incrowd.inference.tails import fit_tail
from incrowd.spec.expressions import Expr, call, constant, lookup
from incrowd.spec.queries import Axis, Stack, SumByCell

# The most of the budget for the ranges, and for the ranges by segment.
_RANGE_SHARE, _SEGMENT_RANGE_SHARE = 0.45, 0.2
# The share for all rows taken together: the overall lift is what an experiment is run for.
_OVERALL_SHARE, _OVERALL_LIFT_SHARE = 0.15, 0.5
_SQUARE_WEIGHT = math.sqrt(8)
_COUNT, _SUM, _SQUARES, _MISSING = range(4)


def measure_rows(
    session: PrivateSession,
    cells: SegmentCells,
    outcomes: Sequence[Outcome],
    target_noise: float | None,
    record: BoundRecord,
) -> CellSums:
    """Spends the budget, or what makes a sum's noise `target_noise` times a row's deviation."""
    rho = session.budget.rho_left
    outcome_count = max(len(outcomes), 1)
    multiplier = math.sqrt(outcome_count / (1.5 * rho))  # of one cell's sum
    ranges = record.select("range")
    kept = {o.name: ranges.keep(o.name) for o in outcomes if ranges.has(o.name)}
    scales = estimate_outcome_ranges(
        session, outcomes, rho * _RANGE_SHARE, cells.scale_multiplier(multiplier), kept
    )
    for scale in (scale for scale in scales if not scale.is_rate):
        ranges.keep(scale.outcome.name, scale.low, scale.high)
    segment_rho = rho * _SEGMENT_RANGE_SHARE / outcome_count
    bounds = [
        _estimate_segment_bounds(session, cells, scale, segment_rho, multiplier, record)
        for scale in scales
    ]
    rho = session.budget.rho_left * (1 - 1e-9)

    # These shares make the mean of noise over sampling error least.
    costs = np.array([scale.spread ** (-2 / 3) for scale in scales] or [1.0])
    if target_noise:
        rho = min(rho, costs.sum() ** 3 / (2 * (len(costs) * target_noise) ** 2))
    ratios = [_compute_ratios(cells, *pair) for pair in zip(scales, bounds, strict=True)]
    units = [
        ((s.outcome.value - s.low) / (lookup(cells.fine.code, r) * s.width)).clip(0, 1)
        if by_segment
        else s.unit
        for s, r, by_segment in zip(scales, ratios, bounds, strict=True)
    ]
    # A sum over all segments would clip differently from the segments' bounds.
    has_overall = cells.segments.size > 1 and not any(bounds)
    if not scales:  # the sum of 1 is the count
        units, ratios = [constant(1)], [np.ones(cells.fine.size)]
    answers = _measure_vectors(session, cells, units, rho * costs / costs.sum(), has_overall)
    tables = [_reconcile_sums(cells, *answer, r) for answer, r in zip(answers, ratios, strict=True)]

    # Each answer counts every row once; the less noisy answers weigh more.
    selector = np.array([1.0, 0, 0, 1] if scales else [0, 1.0, 0, 0])
    counts = _pool_sums([NoisySums(v @ selector, selector @ c @ selector) for v, c in tables])
    parts = [0, 1, 3] if scales else [1]
    outside = [(fine.values[-1, parts].sum(), len(parts) * fine.sigma**2) for fine, _ in answers]
    unassigned = _pool_sums([NoisySums(*np.array(pair)) for pair in outside])
    moments = [_make_moments(s, b, *t) for s, b, t in zip(scales, bounds, tables, strict=False)]
    return CellSums(counts, moments, unassigned)


def _estimate_segment_bounds(
    session: PrivateSession,
    cells: SegmentCells,
    scale: OutcomeRange,
    rho: float,
    noise_multiplier: float,
    record: BoundRecord,
) -> dict[int, Bound]:
    """An upper bound for each segment whose scale differs from the pooled one."""
    if scale.is_rate or cells.segments.size == 1 or scale.histogram is None:
        return {}
    key = f"segment clips of {scale.outcome.name}"
    if record.has(key) and not record.keep(key):
        return {}
    variable = BoundedValue(scale.outcome.value, is_integer=scale.outcome.is_integer)
    pooled = fit_tail(scale.histogram.select_above())
    tails = estimate_segment_tails(
        session, variable, cells.segments, pooled, scale.high, rho, RANGE_PURPOSE
    )
    clips = {
        i: t.choose_bound(SEGMENT_MULTIPLIER * noise_multiplier).clip for i, t in tails.items()
    }
    clips = record.keep_by_index(key, clips)
    return {index: tails[index].evaluate_clip(c) for index, c in clips.items() if c > scale.low}


def _compute_ratios(cells: SegmentCells, scale: OutcomeRange, bounds: dict[int, Bound]) -> Floats:
    """Each fine cell's range, as a fraction of the pooled range."""
    highs = cells.expand([bounds.get(i, scale.upper).clip for i in range(cells.segments.size)])
    return (highs - scale.low) / scale.width


def _measure_vectors(
    session: PrivateSession, cells: SegmentCells, units: list[Expr], rhos: Floats, has_overall: bool
) -> list[tuple[Measurement, Measurement | None]]:
    """For each x, the sums by fine cell and, with `has_overall`, by arm."""

    def make_query(x: Expr, axis: Axis) -> SumByCell:
        rest = constant(1) - x
        return SumByCell(
            Stack((rest, x, x * rest * _SQUARE_WEIGHT, call("is_missing", x))), 1.0, cells=axis
        )

    share = _OVERALL_LIFT_SHARE if cells.arms.size > 1 else _OVERALL_SHARE
    share *= has_overall
    pairs = list(zip(units, rhos, strict=True))
    requests = [(make_query(x, cells.fine), rho * (1 - share)) for x, rho in pairs]
    requests += [(make_query(x, cells.arms), rho * share) for x, rho in pairs if share]
    answers = session.measure(requests, PURPOSE)
    return list(zip_longest(answers[: len(units)], answers[len(units) :]))


def _reconcile_sums(
    cells: SegmentCells, fine: Measurement, overall: Measurement | None, ratios: Floats
) -> tuple[Floats, Floats]:
    """The count, Σx, Σx² and missing count of each cell on the pooled scale, and the covariance
    of their noise. Generalized least squares makes the segments add up to the whole.
    """

    def convert_sums(values: Floats, stddev: float, ratio: Floats) -> tuple[Floats, Floats]:
        rows = [[1, 1, 0, 0], [0, 1, 0, 0], [0, 1, -1 / _SQUARE_WEIGHT, 0], [0, 0, 0, 1]]
        matrix = ratio[..., None, None] ** np.array([[0], [1], [2], [0]]) * rows
        return np.matvec(matrix, values), stddev**2 * matrix @ matrix.mT

    values, covariances = convert_sums(
        cells.reshape(fine.values), fine.sigma, cells.reshape(ratios)
    )
    values, covariances = append_total(values), append_total(covariances)
    if overall is None:
        return values, covariances
    totals, total_covariances = convert_sums(
        overall.values, overall.sigma, np.ones(cells.arms.size)
    )
    gains = covariances @ np.linalg.inv(covariances[-1] + total_covariances)
    return values + np.matvec(gains, totals - values[-1]), covariances - gains @ covariances


def _pool_sums(estimates: Sequence[NoisySums]) -> NoisySums:
    precisions = 1 / np.array([estimate.variances for estimate in estimates])
    values = np.average([estimate.values for estimate in estimates], axis=0, weights=precisions)
    return NoisySums(values, 1 / precisions.sum(axis=0))


def _make_moments(
    scale: OutcomeRange, bounds: dict[int, Bound], values: Floats, covariances: Floats
) -> Moments:
    def get_sums(index: int, factor: float = 1.0) -> NoisySums:
        return NoisySums(values[..., index] * factor, covariances[..., index, index] * factor**2)

    counts, sums = get_sums(_COUNT), values[..., _SUM]
    raw_squares = sums if scale.is_rate else values[..., _SQUARES]
    squares = (raw_squares - sums * (sums / np.maximum(counts.values, 1e-9)).clip(0, 1)).clip(0)
    shares = compute_shares(counts, squares, sums.clip(0))
    clipped_above = max(scale.upper.clipped_count, sum(b.clipped_count for b in bounds.values()))
    high = max(bound.clip for bound in [scale.upper, *bounds.values()])
    return Moments(
        replace(scale, upper=replace(scale.upper, clip=high)),
        scale.low,
        counts,
        get_sums(_SUM, scale.width),
        covariances[..., _COUNT, _SUM] * scale.width,
        squares * scale.width**2,
        get_sums(_MISSING),
        distribute_excess(scale.lower, {}, compute_shares(counts, squares)),
        distribute_excess(scale.upper, bounds, shares),
        scale.lower.clipped_count + clipped_above,
    )
