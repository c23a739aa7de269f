"""Quantiles by cell, with intervals by inverting a test (Woodruff, 1952).

A threshold's score is the count of rows below it, less the level times the count of all rows. The
quantile is where the score is 0. A person's scores mostly cancel, so they need a far lower clip
than their counts. A histogram starts the search, and each round measures a pair of scores around
each quantile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from incrowd.aggregation.cdf import CumulativeCounts, RankScale
from incrowd.aggregation.estimates import ClippedEstimates, Excess
from incrowd.aggregation.grouping import SegmentCells
from incrowd.aggregation.moments import MIN_COUNT_Z, CellSums, NoisySums, split_excess
from incrowd.aggregation.outcomes import Outcome
from incrowd.aggregation.person_sums import (
    BOUND_PURPOSE,
    MAX_SQUARE,
    SumOptions,
    choose_bound,
    make_norm,
    make_square_query,
)
from incrowd.arrays import Floats, project_to_total
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.bounds import (
    Bound,
    BoundedValue,
    estimate_histogram,
    estimate_signed_tails,
)
from incrowd.inference.noisy_counts import allocate_budget
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import Expr, call, constant, cut, lookup
from incrowd.spec.queries import Axis, Stack, SumByCell

PURPOSE = "quantiles by segment"
# The most of the budget for the pooled histogram, the histogram by cell and the clips.
_SCALE_SHARE, _HISTOGRAM_SHARE, _TAIL_SHARE = 0.3, 0.1, 0.3
_SCALE_PRECISION = 300  # people per standard deviation of the noise that suffices for the scale
_ROUND_SHARES, _ERROR_SHARE = (0.14, 0.26), 0.06  # of what those leave; the last round has the rest
_TRISECTION_SHARE, _MAX_TRISECTIONS = 0.02, 6
_OVERALL_SHARE = 0.2  # for all segments together
_BIN_RANGE, _MIN_BIN_Z = (4, 16), 3.0  # bins of the histogram by cell, and a bin's count over noise
_TAIL_POSITIONS = (0.012, 0.985, 0.996)  # further edges, for segments on a scale of their own
_CLIPPED_BIN_ERROR, _CLIPPED_RANK_ERROR = 0.1, 0.05  # relative, in a histogram that clips people
_SETTLED_Z = 25.0  # rows beyond a quantile, in units of the noise, with which one round less does
_UNROUNDED_DECIMALS, _FINEST_DECIMALS = 6, 11  # a column with the first may have any more
_MIN_KEPT_FRACTION = 1 / 3  # of the rows in such a histogram, which is scaled up by the rest
_PAIR_Z = 2.1  # the distance of each of a pair from the quantile, in standard errors
# A bin that holds more standard errors' worth of rows is too coarse to interpolate in.
_MAX_BIN_Z, _MIN_COARSE_SHARE = 7.0, 0.004
_COARSE_MARGIN = 2.0  # an end goes this much further into such a bin than interpolation does
_ONE_SIDED_SPREAD = 0.6  # a person unseen in the tail has a score of one sign, and not of both


@dataclass(frozen=True, eq=False)
class Quantiles:
    column: str
    levels: tuple[float, ...]
    intervals: Floats  # segments, with their total last, by arms by levels
    clipped_people: float

    @property
    def names(self) -> list[str]:
        return [f"{self.column}_{format_level(level)}" for level in self.levels]


def format_level(level: float) -> str:
    return f"p{level * 100:.10g}"


def measure_quantiles(
    session: PrivateSession,
    cells: SegmentCells,
    outcome: Outcome,
    column_format: ColumnFormat,
    levels: Sequence[float],
    sums: CellSums,
    options: SumOptions,
) -> Quantiles:
    """Spends the budget. `levels` ascend, and `sums` has the counts of the same cells."""
    rho, counts = session.budget.rho_left, sums.counts
    scale_rho = allocate_budget(rho, 1, options.people / _SCALE_PRECISION, _SCALE_SHARE)
    variable = BoundedValue(outcome.value, (), outcome.is_integer, *outcome.limits)
    histogram = estimate_histogram(session, variable, scale_rho, PURPOSE)
    decimals = max(column_format.decimals, 0)
    decimals = decimals if decimals < _UNROUNDED_DECIMALS else _FINEST_DECIMALS
    scale = RankScale.from_histogram(histogram, 10.0**-decimals)
    value, has_segments = outcome.value.clip(*outcome.limits), cells.segments.size > 1
    layouts = [(cells.fine.code, slice(None, -1), 1 - _OVERALL_SHARE * has_segments)]
    layouts += [(cells.arms.code, slice(-1, None), _OVERALL_SHARE)] * has_segments
    searches = [
        _Search(code, counts.select(rows), share, value, np.array(levels), scale, options)
        for code, rows, share in layouts
    ]
    _measure_histogram(session, searches, sums, rho * _HISTOGRAM_SHARE)
    if sums.is_by_person:
        _estimate_clips(session, searches, rho * _TAIL_SHARE, sums, outcome.column)
    rho = session.budget.rho_left * (1 - 1e-9)
    _measure_scores(session, searches, rho * _ROUND_SHARES[0])
    if unsettled := [search for search in searches if not search.is_settled()]:
        _measure_scores(session, unsettled, rho * _ROUND_SHARES[1])
    coarse = searches
    for _ in range(_MAX_TRISECTIONS):
        if not (coarse := [search for search in coarse if search.has_coarse_bin()]):
            break
        _measure_scores(session, coarse, rho * _TRISECTION_SHARE)
    if sums.is_by_person:
        _measure_squares(session, searches, rho * _ERROR_SHARE)
    _measure_scores(session, searches, session.budget.rho_left * (1 - 1e-9), is_last=True)

    tables = [search.compute_intervals() for search in (searches[0], searches[-1])]
    intervals = np.concatenate(tables).reshape(*counts.values.shape, len(levels), 3)
    low, high = outcome.limits
    intervals = intervals.clip(low if scale.has_negatives else max(low, 0.0), high)
    clipped_people = sum(bound.clipped_count for bound in searches[0].bounds)
    intervals = intervals.round(decimals) + 0.0
    return Quantiles(outcome.column, tuple(levels), intervals, clipped_people)


@dataclass(eq=False)
class _Search:
    """The search in each cell of one layout: the segments by arms, or the arms alone."""

    code: Expr
    counts: NoisySums  # of each cell's rows
    share: float  # of the budget
    value: Expr
    levels: Floats
    scale: RankScale
    options: SumOptions
    cdfs: dict[int, CumulativeCounts] = field(default_factory=dict)  # of the nonempty cells
    bounds: tuple[Bound, ...] = ()  # of people's negative and positive scores, if they are clipped
    squares: Floats = field(default_factory=lambda: np.zeros(0))  # cells by levels
    noise: float = 0.0  # the standard deviation of the latest scores

    @property
    def axis(self) -> Axis:
        return Axis(self.code, len(self.counts.values))

    @property
    def pair_levels(self) -> Floats:
        return self.levels.repeat(2)

    @property
    def clip(self) -> float:
        """Without `bounds`, the largest norm that one row's scores can have."""
        if self.bounds:
            return self.bounds[0].clip
        is_below = np.tri(len(self.pair_levels) + 1, len(self.pair_levels), -1)[:, ::-1]
        return float(np.linalg.norm(is_below - self.pair_levels, axis=1).max())

    def start(self, thresholds: Floats, answer: Measurement, is_clipped: bool, unit: float) -> None:
        """`answer` has each cell's bins, and then its rows without a value."""
        table, totals = answer.values, self.counts.values
        is_present = self.counts.is_significant(MIN_COUNT_Z)
        kept = table[is_present].sum() / max(float(totals[is_present].sum()), 1e-300)
        factor = 1 / min(max(float(kept), _MIN_KEPT_FRACTION), 1.0) if is_clipped else 1.0
        table, stddev = table * factor, answer.sigma * factor
        has_missing = NoisySums.of(
            table[:, -1].sum(), len(table) * stddev**2, unit
        ).get_significant()
        positions = self.scale.to_positions(np.r_[-np.inf, thresholds, np.inf])
        tilt = np.diff(4 * positions * (1 - positions))
        for index in np.flatnonzero(is_present):
            total, variance = totals[index], self.counts.variances[index]
            if has_missing:
                total, variance = total - table[index, -1], variance + stddev**2
            if total < MIN_COUNT_Z * math.sqrt(variance) + unit / 2:
                continue
            counts = project_to_total(table[index, :-1], total)
            variances = stddev**2 + is_clipped * (_CLIPPED_BIN_ERROR * counts) ** 2
            # A count is no further from the pooled shape than the whole cell allows.
            gains = total**2 / len(counts) / (total**2 / len(counts) + variances)
            counts = gains * counts + (1 - gains) * total * np.diff(positions)
            covariance = np.diag(gains * variances)
            covariance += is_clipped * np.outer(tilt, tilt) * (_CLIPPED_RANK_ERROR * total) ** 2
            cdf = self.cdfs[int(index)] = CumulativeCounts(
                self.scale, thresholds, counts, covariance
            )
            cdf.observe(np.array([np.inf]), np.zeros(1), np.array([total]), variance)
        rows = np.array(
            [self.cdfs[i].means[-1] if i in self.cdfs else 0 for i in range(len(table))]
        )
        self.squares = np.outer(rows.clip(0) * unit, self.levels * (1 - self.levels))

    def make_scores(self, thresholds: Floats, levels: Floats) -> tuple[Expr, ...]:
        """A row's score at each column of `thresholds`, or missing if it has no value."""
        return tuple(
            self.options.apply_weight(
                call("sign", lookup(self.code, column) - self.value) * 0.5 + (0.5 - level)
            )
            for column, level in zip(thresholds.T, levels, strict=True)
        )

    def choose_thresholds(
        self, noise: float, pair_z: float = _PAIR_Z, trisects: bool = False
    ) -> Floats:
        """For each cell, a pair around each quantile, or the thirds of a coarse bin."""
        positions = np.zeros((self.axis.size, len(self.levels), 2))
        for index, cdf in self.cdfs.items():
            for column in range(len(self.levels)):
                scores, stddev, coarse_bin = self._locate(index, column, noise)
                if coarse_bin is not None and trisects:
                    low, high = cdf.positions[coarse_bin : coarse_bin + 2]
                    positions[index, column] = (2 * low + high) / 3, (low + 2 * high) / 3
                else:
                    offsets = pair_z * stddev, -pair_z * stddev
                    positions[index, column] = [cdf.find_root(scores + o)[1] for o in offsets]
        return np.sort(self.scale.to_thresholds(positions.reshape(self.axis.size, -1)))

    def is_settled(self) -> bool:
        """Whether noise is small beside nearly all cells' counts, so that interpolation is safe."""
        counts = [cdf.means[-1] for cdf in self.cdfs.values()] or [math.inf]
        tail_share = min(self.levels[0], 1 - self.levels[-1])
        return bool(np.quantile(counts, 0.1, method="lower") * tail_share > _SETTLED_Z * self.noise)

    def has_coarse_bin(self) -> bool:
        columns = range(len(self.levels))
        return any(
            self._locate(i, c, self.noise)[2] is not None for i in self.cdfs for c in columns
        )

    def compute_intervals(self) -> Floats:
        """Cells by levels. An end is open if the scores never differ from 0 on its side."""
        intervals = np.full((self.axis.size, len(self.levels), 3), np.nan)
        excesses = self._distribute_excess()
        for index, cdf in self.cdfs.items():
            below, above = (
                Excess(np.ravel(e.median)[index], np.ravel(e.spread)[index]) for e in excesses
            )
            for column, level in enumerate(self.levels):
                scores, variances = cdf.compute_scores(level)
                variances = variances + self.squares[index, column]
                bands = ClippedEstimates(scores, variances, below, above).compute_intervals()
                root_bin, position = cdf.find_root(scores)
                estimate = self.scale.to_values(position)
                stddev = math.sqrt(self.squares[index, column] + self.noise**2)
                low = self._find_end(cdf, bands[:, 2], root_bin, stddev, is_upper=False)
                high = self._find_end(cdf, bands[:, 1], root_bin, stddev, is_upper=True)
                intervals[index, column] = estimate, min(low, estimate), max(high, estimate)
        return np.sort(intervals, axis=1)

    def _find_end(
        self, cdf: CumulativeCounts, band: Floats, root_bin: int, stddev: float, is_upper: bool
    ) -> float:
        """The last value on one side at which `band` allows a score of 0."""
        index, position = cdf.find_root(band)
        inner, outer = (index, index + 1) if is_upper else (index + 1, index)
        limit = cdf.thresholds[outer] + (-0.5 if is_upper else 0.5) * self.scale.step
        # Many rows may have one value, which could then be anywhere in the root's bin.
        if index == root_bin or np.isinf(cdf.thresholds[[inner, outer]]).any():
            return float(limit)
        if self._is_coarse(cdf, index, stddev):
            position += (position - cdf.positions[inner]) * _COARSE_MARGIN
        end = float(self.scale.to_values(position))
        return min(end, limit) if is_upper else max(end, limit)

    def _locate(self, index: int, column: int, noise: float) -> tuple[Floats, float, int | None]:
        """The scores, their standard error near the root, and the root's bin if it is coarse."""
        cdf = self.cdfs[index]
        scores, variances = cdf.compute_scores(self.levels[column])
        root_bin = cdf.find_root(scores)[0]
        variance = noise**2 + variances[root_bin : root_bin + 2].mean()
        width = cdf.thresholds[root_bin + 1] - cdf.thresholds[root_bin]
        is_coarse = self._is_coarse(cdf, root_bin, math.sqrt(variance))
        can_split = is_coarse and width > 1.5 * self.scale.step
        return (
            scores,
            math.sqrt(variance + self.squares[index, column]),
            root_bin if can_split else None,
        )

    def _is_coarse(self, cdf: CumulativeCounts, index: int, stddev: float) -> bool:
        count = cdf.means[index + 1] - cdf.means[index]
        return bool(count > max(_MAX_BIN_Z * stddev, _MIN_COARSE_SHARE * cdf.means[-1]))

    def _distribute_excess(self) -> list[Excess]:
        """What clipping removed from one score of each cell, below 0 and above it."""
        counts = np.array([i in self.cdfs for i in range(self.axis.size)]) * self.counts.values
        weights = np.array([counts, self.squares.sum(axis=1) * (counts > 0)]) + 1e-300
        shares = (weights / weights.sum(axis=1, keepdims=True)).max(axis=0)
        # The norm spans a pair of scores for each level, and cells of either sign.
        factor = 2**-0.5 * len(self.levels) ** -0.25
        factor *= min(self.options.cells_per_person, self.axis.size) ** 0.25
        bounds = self.bounds or (Bound(0.0), Bound(0.0))
        return [split_excess(bound, shares) * factor for bound in bounds]


def _measure_histogram(
    session: PrivateSession, searches: Sequence[_Search], sums: CellSums, rho: float
) -> None:
    """One histogram by cell starts every search: that of an arm is the sum of its segments'."""
    search, clip = searches[0], sums.mean_norm
    counts = search.counts.values.clip(0)
    typical_count = np.median(counts[counts > counts.mean() / 4]) if counts.any() else 0.0
    bin_count = int(np.clip(typical_count * math.sqrt(2 * rho) / (_MIN_BIN_Z * clip), *_BIN_RANGE))
    positions = np.r_[np.arange(1, bin_count) / bin_count, _TAIL_POSITIONS]
    thresholds = np.unique(search.scale.to_thresholds(positions))
    size = len(thresholds) + 2
    code = search.code * size + cut(search.value, thresholds).fill(size - 1)
    weight = Stack((search.options.apply_weight(constant(1)),))
    query = SumByCell(weight, clip, cells=Axis(code, search.axis.size * size))
    [answer] = session.measure([(query, rho)], PURPOSE)
    for search in searches:
        tables = answer.values.reshape(-1, search.axis.size, size)
        total = Measurement(tables.sum(axis=0), answer.sigma * math.sqrt(len(tables)))
        search.start(thresholds, total, sums.is_by_person, sums.counts.unit)


def _estimate_clips(
    session: PrivateSession, searches: Sequence[_Search], rho: float, sums: CellSums, column: str
) -> None:
    variables = []
    for search in searches:
        scores = search.make_scores(search.choose_thresholds(0.0), search.pair_levels)
        norm = make_norm(search.axis, scores)
        variables.append(BoundedValue(norm.value, norm.view, weight=search.share**0.5))
    tails = estimate_signed_tails(session, variables, rho, BOUND_PURPOSE)
    for index, (search, sides) in enumerate(zip(searches, tails, strict=True)):
        # A cell has all of the noise, but only its share of the bias.
        multiplier = len(search.cdfs) / math.sqrt(session.budget.rho_left * search.share)
        clip = (
            max(choose_bound(tail, multiplier).clip for tail in sides)
            or search.clip * sums.mean_norm
        )
        key = f"scores of {column} at {search.levels.tolist()}, layout {index}"
        [clip] = search.options.bounds.keep(key, clip)
        # Nobody's scores exceed those of their rows all on one side, which limits the far tail too.
        max_spread = (sums.row_bound.max_excess - sums.row_bound.excess) * search.clip
        search.bounds = tuple(_limit_spread(tail.evaluate_clip(clip), max_spread) for tail in sides)


def _limit_spread(bound: Bound, max_spread: float) -> Bound:
    spread = min(bound.max_excess - bound.excess, max(max_spread, bound.excess))
    return replace(bound, max_excess=bound.excess + _ONE_SIDED_SPREAD * spread, is_unbounded=False)


def _measure_scores(
    session: PrivateSession, searches: Sequence[_Search], rho: float, is_last: bool = False
) -> None:
    """The last round brackets the ends of the intervals, however coarse the bins still are."""
    requests, all_thresholds = [], []
    for search in searches:
        noise = search.clip / math.sqrt(2 * rho * search.share)
        thresholds = search.choose_thresholds(noise, trisects=not is_last)
        scores = Stack(search.make_scores(thresholds, search.pair_levels))
        requests.append((SumByCell(scores, search.clip, cells=search.axis), rho * search.share))
        all_thresholds.append(thresholds)
    answers = session.measure(requests, PURPOSE)
    for search, thresholds, answer in zip(searches, all_thresholds, answers, strict=True):
        search.noise = answer.sigma
        for index, cdf in search.cdfs.items():
            cdf.observe(
                thresholds[index], search.pair_levels, answer.values[index], answer.sigma**2
            )


def _measure_squares(session: PrivateSession, searches: Sequence[_Search], rho: float) -> None:
    """The sampling variance of the scores, in which each person is one draw."""
    requests = []
    for search in searches:
        scores = search.make_scores(search.choose_thresholds(0.0, 0.0)[:, ::2], search.levels)
        limits = np.full(search.axis.size, MAX_SQUARE * search.clip**2 / 2)
        requests.append((make_square_query(search.axis, scores, limits), rho * search.share))
    for search, answer in zip(searches, session.measure(requests, PURPOSE), strict=True):
        squares = answer.values * MAX_SQUARE * search.clip**2 / 2
        search.squares = np.maximum(squares, search.squares)
