"""The number of distinct people in each cell, and in each arm over all segments."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd.aggregation.estimates import NO_EXCESS, ClippedEstimates
from incrowd.aggregation.grouping import SegmentCells
from incrowd.aggregation.moments import NoisySums, append_total, compute_shares, distribute_excess
from incrowd.aggregation.person_sums import BOUND_PURPOSE, CELL_COUNT, group_by_cell, make_norm
from incrowd.aggregation.refresh import BoundRecord
from incrowd.arrays import Floats
from incrowd.core.session import PrivateSession
from incrowd.inference.bounds import Bound, BoundedValue, estimate_tails
from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.spec.expressions import constant
from incrowd.spec.queries import Axis, Stack, SumByCell

_PURPOSE = "people by segment"
_TAIL_SHARE, _OVERALL_SHARE = 0.3, 0.35
_MAX_UNCLIPPED_CELLS = 3  # with so few cells, a clip would save less than its estimate costs
_MIN_POOLED_CELLS, _MAX_SHIFT_Z = 12, 1.9
_LOSS_FRACTION = 0.7  # a person in k > K cells loses k - √(k K): from half to all of k - K


@dataclass(frozen=True, eq=False)
class DistinctPeople:
    intervals: Floats  # segments, with their total last, by arms
    sums: NoisySums
    cells_per_person: float  # the most that count in full

    def refine_counts(self, counts: NoisySums, estimates: Floats) -> Floats:
        """Shrink many cells' `estimates` of rows towards their people times the rows a person,
        by as much as noise explains of the differences (Fay and Herriot, 1979).
        """
        people, rows = self.sums.values[:-1], estimates[:-1]
        if people.size < _MIN_POOLED_CELLS or not self.sums.is_significant(SIGNIFICANT_Z)[-1].all():
            return estimates
        ratio = rows.sum() / max(float(people.sum()), 1.0)
        residuals, variances = rows - ratio * people, counts.variances[:-1]
        noise = variances + ratio**2 * self.sums.variances[:-1]
        spread = max(np.sum(residuals**2 - noise), 0.0) * people**2 / np.sum(people**2 + 1e-9)
        shifts, limits = residuals * variances / (noise + spread), _MAX_SHIFT_Z * np.sqrt(variances)
        return append_total((rows - shifts.clip(-limits, limits)).clip(0))


def measure_distinct_people(
    session: PrivateSession, cells: SegmentCells, record: BoundRecord
) -> DistinctPeople:
    """Spends the budget. A person adds 1 to each of their cells, scaled to a norm of √K."""
    rho, has_segments = session.budget.rho_left * (1 - 1e-9), cells.segments.size > 1
    bound, max_cells = Bound(cells.size), 1.0
    if session.person is None:
        bound = Bound(1.0)
    elif cells.size > _MAX_UNCLIPPED_CELLS:
        variable = BoundedValue(
            CELL_COUNT, make_norm(cells.fine, [constant(1)]).view, True, 1, cells.fine.size
        )
        [tail] = estimate_tails(session, [variable], rho * _TAIL_SHARE, BOUND_PURPOSE)
        # Noise grows only as √K, so a cell more costs less than a unit of an ordinary clip.
        clip = tail.choose_bound(cells.scale_multiplier(0.5 / math.sqrt(rho)), 1).clip
        if not tail.is_empty:
            bound = tail.evaluate_clip(*record.keep("cells", clip))
            max_cells = bound.clip
    layouts = [(cells.fine, bound.clip, 1 - _OVERALL_SHARE * has_segments)]
    layouts += [(cells.arms, cells.arms.size, _OVERALL_SHARE)] * has_segments
    rho = session.budget.rho_left * (1 - 1e-9)
    requests = [(_make_query(axis, limit), rho * share) for axis, limit, share in layouts]
    fine, *overall = session.measure(requests, _PURPOSE)

    values = append_total(cells.reshape(fine.values[:, 0]))
    variances = np.full(values.shape, fine.sigma**2)
    shares = compute_shares(NoisySums(values, variances))
    losses = np.full(values.shape, _LOSS_FRACTION)
    for answer in overall:
        values[-1], variances[-1], losses[-1] = answer.values[:, 0], answer.sigma**2, 0.0
    excess = distribute_excess(bound, {}, shares) * losses
    intervals = ClippedEstimates(values, variances, NO_EXCESS, excess, 0).compute_intervals()
    return DistinctPeople(intervals.round(), NoisySums(values, variances), max_cells)


def _make_query(cells: Axis, max_cells: float) -> SumByCell:
    view, _ = group_by_cell(cells, [])
    return SumByCell(Stack((constant(1),)), math.sqrt(max_cells), view, cells=cells)
