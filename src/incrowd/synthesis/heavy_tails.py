"""Tails that hold few people but much of a column's total.

Schema inference keeps only the intervals whose counts are significant, so it truncates such a
tail. All columns are screened together for one. Each tail that is detected gets a clipping bound,
is extended up to it, and is calibrated to a noisy clipped sum. The notes state what lies beyond.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import ndtri

from incrowd.arrays import Floats
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.bounds import BoundedValue, Tail, estimate_tails
from incrowd.inference.interval_tree import log_spaced
from incrowd.inference.noisy_counts import (
    PROBABLE_Z,
    SIGNIFICANT_Z,
    UNDECIDED_Z,
    OneWayMarginal,
    is_significant,
)
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, per_person
from incrowd.spec.queries import Stack, Sum, norm
from incrowd.spec.schema import Schema
from incrowd.spec.views import View
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.notes import Shortfall, describe_shortfalls

type Side = tuple[str, int]  # a column, and 1 for its upper tail or -1 for its lower

_PURPOSE = "heavy tails"
_MIN_SKEW = 5.0  # the last value over the mean magnitude, from which a tail counts as heavy
_MIN_ERROR = 0.025  # of the total: the least effect of the last count's noise in such a tail
_FALSE_ALARM_RATE = 0.03  # of the screen, over all columns
_MIN_SCREEN_SHARE = 0.12  # to identify a column; a wider table first tests a pooled count
_POOLED_ROUNDS = ((0.7, 0.0), (0.7, 0.7), (1.0, 1.5))  # (multiple of ρ, z-score to continue)
_GAN_COLUMNS = 8  # what training counts for in dividing the budget, however narrow the table
_MIN_CLIPPED = 0.7  # people beyond a clip, in standard deviations of the clipped sum's noise
_MAX_NOISE = 0.2  # of a clipped sum, as a fraction of the column's total
_BOUND_SHARE = 0.55  # of a tail's budget; its clipped sum has the rest
_MIN_TOP_CODE_GAP = 10  # steps
_OUTLIER_RATIO, _SKEWED_OUTLIER_RATIO = 2, 6  # times the last value
_SCREEN_COST, _SCREEN_SHARE_RANGE = 0.35, (0.025, 0.25)  # in columns' budgets; of the budget
_TAIL_COST, _MIN_TAIL_SHARE, _MAX_TAIL_SHARE = 1.2, 0.07, 0.7  # the last is for a lone column
_MAX_TOTAL_NOISE, _PRIOR_TOTAL_ERROR = 1 / 3, 0.2  # of a column's total
_CALIBRATED_PRECISION = 1000  # times that of the counts
_MAX_EXTENSION = 2048  # times the last value: the range that the bound estimator resolves


@dataclass(frozen=True)
class BinnedColumn:
    """A numeric column's bins, noisy counts and known limits, and how to query its values."""

    bins: Bins
    margin: OneWayMarginal
    value: Expr
    low: float = -math.inf
    high: float = math.inf
    min_skew: float = _MIN_SKEW  # from which its tail is worth measuring

    @property
    def counts(self) -> Floats:
        """People in each slice."""
        person_count = max(self.margin.counts[: self.bins.ordered_size].sum(), 1)
        return np.array(self.bins.shares) * person_count

    @property
    def midpoints(self) -> Floats:
        return np.add(self.bins.lows, self.bins.highs) / 2 * self.bins.column_format.step

    @property
    def mean(self) -> float:
        return float(self.midpoints @ self.bins.shares)

    @property
    def stddev(self) -> float:
        """0 for a constant."""
        variance = (self.midpoints - self.mean) ** 2 @ self.bins.shares
        return float(variance**0.5) * (len(self.bins.shares) > 1)

    @property
    def is_top_coded(self) -> bool:
        """Whether it ends in a significant spike, far above the rest."""
        lows, highs = self.bins.lows, self.bins.highs
        if len(lows) < 2 or lows[-1] < highs[-1] or lows[-1] < highs[-2] + _MIN_TOP_CODE_GAP:
            return False
        stddev = math.sqrt(self.margin.variances[self.bins.ordered_size - 1])
        return is_significant(self.counts[-1], stddev, PROBABLE_Z)

    @property
    def total_magnitude(self) -> float:
        return float(np.abs(self.midpoints) @ self.counts)

    @property
    def scale(self) -> float:
        """The mean magnitude of the values other than 0."""
        nonzero_count = max(self.counts[self.midpoints != 0].sum(), 1e-9)
        return max(self.total_magnitude / nonzero_count, self.bins.column_format.step)

    @property
    def end(self) -> float:
        return max(self.bins.bounds[1], self.scale)

    @property
    def resolved_end(self) -> float:
        """A wide last level may be empty beyond its first octave."""
        lows, highs = np.array(self.bins.lows), np.array(self.bins.highs)
        is_start = np.r_[True, (np.diff(self.bins.levels) > 0) | (lows[1:] > highs[:-1] + 1)]
        last_start = float(lows[is_start][-1]) * self.bins.column_format.step
        return min(self.end, max(2 * last_start, self.scale))

    @property
    def is_skewed(self) -> bool:
        """Whether the tail is long, and the noise of its last count matters to the total."""
        stddev = math.sqrt(self.margin.variances[self.bins.ordered_size - 1])
        is_long = self.bins.bounds[1] > self.min_skew * self.scale and not self.is_top_coded
        return is_long and self.end * stddev > _MIN_ERROR * self.total_magnitude

    @property
    def outlier_threshold(self) -> float:
        """Further out for a skewed tail, which has people just beyond its end in any case."""
        return max(
            (_SKEWED_OUTLIER_RATIO if self.is_skewed else _OUTLIER_RATIO) * self.end,
            _MIN_SKEW * self.scale,
        )

    def orient(self, sign: int) -> BinnedColumn:
        """The column of `sign` times the value, so that only upper tails need code."""
        if sign > 0:
            return self
        bins, size = self.bins, self.bins.ordered_size
        order = np.r_[np.arange(size)[::-1], size : bins.size]
        mirrored = replace(
            bins,
            lows=tuple(0.0 - high for high in reversed(bins.highs)),
            highs=tuple(0.0 - low for low in reversed(bins.lows)),
            shares=bins.shares[::-1],
            levels=tuple(size - 1 - level for level in reversed(bins.levels)),
        )
        margin = OneWayMarginal(self.margin.counts[order], self.margin.variances[order])
        return BinnedColumn(mirrored, margin, self.value * -1, -self.high, -self.low, self.min_skew)


def is_amount(encoding: Encoding) -> bool:
    """Whether the column has a total: numbers, but not dates."""
    return isinstance(encoding, Bins) and bool(
        encoding.levels and not encoding.column_format.is_temporal
    )


def collect_amounts(
    encodings: Mapping[str, Encoding], margins: Mapping[str, OneWayMarginal], schema: Schema
) -> dict[str, BinnedColumn]:
    return {
        name: BinnedColumn(
            encoding,
            margins[name],
            encoding.value,
            -math.inf if (low := schema[name].min) is None else low,
            math.inf if (high := schema[name].max) is None else high,
        )
        for name, encoding in encodings.items()
        if isinstance(encoding, Bins) and is_amount(encoding)
    }


def extend_tails(
    session: PrivateSession, columns: Mapping[str, BinnedColumn], column_count: int, view: View = ()
) -> tuple[dict[str, BinnedColumn], list[Shortfall]]:
    """Takes more of the remaining budget the smaller `column_count`, of all kinds, is."""
    rho, columns = session.budget.rho_left, dict(columns)
    skewed, detached = _screen_tails(session, columns, column_count, view)
    if not (sides := list(dict.fromkeys([*skewed, *detached]))):
        return columns, []
    share = max(_TAIL_COST * min(len(sides), 2) ** 0.5 / column_count, _MIN_TAIL_SHARE)
    share *= 2 if len(sides) > len(skewed) else 1  # a cluster past a gap must be located first
    rho *= min(share, _MAX_TAIL_SHARE / column_count**0.3)
    oriented = [columns[name].orient(sign) for name, sign in sides]
    variables = [
        BoundedValue(
            c.value, view, c.bins.column_format.kind == "integer", guess=8 * c.resolved_end
        )
        for c in oriented
    ]
    tails = estimate_tails(session, variables, _BOUND_SHARE * rho, _PURPOSE)

    sum_rho = (1 - _BOUND_SHARE) * rho / len(sides)
    clips, requests = [], []
    for side, column, tail in zip(sides, oriented, tails, strict=True):
        max_noise = math.inf if side in detached else _MAX_NOISE * column.total_magnitude
        clip = max(choose_supported_clip(tail, sum_rho, max_noise), column.resolved_end)
        clips.append(min(clip, column.high, _MAX_EXTENSION * column.resolved_end))
        value = _average_rows(session, column.value.clip(0, clips[-1]))
        requests.append((Sum(Stack((value,)), clips[-1], view), sum_rho))

    shortfalls = []
    answers = session.measure(requests, _PURPOSE)
    for (name, sign), tail, clip, noisy in zip(sides, tails, clips, answers, strict=True):
        original = columns[name].orient(sign)
        column = _calibrate_tail(original, tail, clip, noisy)
        columns[name] = column.orient(sign)
        threshold = original.outlier_threshold
        if detached.get((name, sign), 0) > SIGNIFICANT_Z and column.end < threshold:
            shortfalls.append(Shortfall(name, sign, is_unbounded=True))  # detected, but not located
            continue
        if column.end < _MIN_SKEW * column.scale and (name, sign) not in detached:
            continue  # it proved light, and the estimator's excess would be that of its prior
        bound = tail.evaluate_clip(max(column.bins.bounds[1], 0))
        beyond = tail.evaluate_clip(column.high)
        excess = np.array([bound.excess - beyond.excess, bound.max_excess - beyond.max_excess])
        totals = np.abs(column.counts @ column.midpoints + excess)
        fractions = excess / np.maximum(totals, (column.total_magnitude + excess) / 2 + 1e-300)
        is_unbounded = bound.is_unbounded and column.high == math.inf
        shortfalls.append(Shortfall(name, sign, fractions[0], is_unbounded, fractions[1]))
    return columns, shortfalls


def choose_supported_clip(tail: Tail, rho: float, max_noise: float = math.inf) -> float:
    """The estimator's clip for a sum measured with `rho`, but not in an extrapolated tail.

    A release has no interval to show a noisy total, so overshoot costs more than stated bias.
    The sum's noise exceeds `max_noise` only to include a significant number of people.
    """
    noise_multiplier = (2 * rho) ** -0.5
    survival = np.median(tail.survival, axis=0) / noise_multiplier
    supported, significant = np.interp([-_MIN_CLIPPED, -SIGNIFICANT_Z], -survival, tail.edges)
    max_clip = max(max_noise / noise_multiplier, significant)
    return float(min(tail.choose_bound(noise_multiplier).clip, supported, max_clip))


def extend_table_tails(context: SynthesisContext) -> SynthesisContext:
    """For a table with one row a person."""
    columns = collect_amounts(context.encodings, context.margins, context.schema)
    column_count = len(context.encodings) + _GAN_COLUMNS * (context.config.method == "gan")
    columns, shortfalls = extend_tails(context.session, columns, column_count)
    context.notes.extend(describe_shortfalls(shortfalls))
    return with_columns(context, columns)


def with_columns(
    context: SynthesisContext, columns: Mapping[str, BinnedColumn]
) -> SynthesisContext:
    encodings = {**context.encodings, **{name: column.bins for name, column in columns.items()}}
    margins = {**context.margins, **{name: column.margin for name, column in columns.items()}}
    return replace(context, encodings=encodings, margins=margins)


def _average_rows(session: PrivateSession, value: Expr) -> Expr:
    """Weigh rows so that their sum is the person's mean, as in the one-way marginals."""
    return value / per_person("count") if session.person else value


def _screen_tails(
    session: PrivateSession, columns: Mapping[str, BinnedColumn], column_count: int, view: View
) -> tuple[list[Side], dict[Side, float]]:
    """The sides with a skewed end, and those with people far beyond their end (a z-score each)."""
    skewed, indicators = [], {}
    for name, sign in product(columns, (1, -1)):
        column = columns[name].orient(sign)
        if column.is_skewed and column.high > 2 * column.end:
            skewed.append((name, sign))
        if column.high > (threshold := column.outlier_threshold):
            indicators[name, sign] = _average_rows(session, column.value > threshold)
    rho = session.budget.rho_left
    share = float(np.clip(_SCREEN_COST / column_count, *_SCREEN_SHARE_RANGE))
    if not indicators:
        return skewed, {}
    # Few people are outliers in several columns, so one vector of norm 1 counts them in all.
    vector, pooled_z = Stack(tuple(indicators.values())), 0.0
    if share < _MIN_SCREEN_SHARE:
        pooled = Sum(Stack((_average_rows(session, norm(vector)),)), 1, view)
        if not (pooled_z := _test_sequentially(session, pooled, share * rho)):
            return skewed, {}
    query = Sum(vector, 1, view)
    [noisy] = session.measure([(query, max(share, _MIN_SCREEN_SHARE) * rho)], _PURPOSE)
    z_scores = (noisy.values - 0.5) / noisy.sigma
    # The pooled count supports the likeliest side, unless another's skewed tail can explain it.
    likeliest = int(z_scores.argmax())
    if z_scores[likeliest] > UNDECIDED_Z and set(skewed) <= {list(indicators)[likeliest]}:
        z_scores[likeliest] = math.hypot(z_scores[likeliest], pooled_z)
    z_threshold = -ndtri(_FALSE_ALARM_RATE / len(indicators))
    return skewed, {
        side: z for side, z in zip(indicators, z_scores, strict=True) if z > z_threshold
    }


def _test_sequentially(session: PrivateSession, count: Sum, rho: float) -> float:
    """The z-score of `count`, or 0 if it falls below a round's threshold, as most empty ones do."""
    weighted_sum = precision = 0.0
    for multiple, min_z_score in _POOLED_ROUNDS:
        [noisy] = session.measure([(count, multiple * rho)], _PURPOSE)
        weighted_sum += (noisy.values[0] - 0.5) / noisy.sigma**2
        precision += noisy.sigma**-2
        z_score = weighted_sum / math.sqrt(precision)
        if not min_z_score < z_score < PROBABLE_Z:
            break
    return float(z_score) if z_score > min_z_score else 0.0


def _calibrate_tail(
    column: BinnedColumn, tail: Tail, clip: float, total: Measurement
) -> BinnedColumn:
    """`column` up to `clip`, tilted exponentially to match the clipped `total`."""
    measured, column = float(total.values[0]), _trim_slices(column, clip)
    body_total = float(column.counts @ column.midpoints.clip(0))
    if (
        total.sigma > _MAX_TOTAL_NOISE * column.total_magnitude
        and measured < body_total + total.sigma
    ):
        return column  # the extension is unconfirmed, and its noise would dominate the total
    person_count = column.counts.sum()
    # A light tail with no located cluster, as after a false alarm, must not get a wider range.
    if column.end > column.min_skew * column.scale or clip > 2 * column.end:
        column = _append_slices(column, tail, clip)
    values, shares = column.midpoints.clip(0), np.array(column.bins.shares)
    prior = person_count * shares @ values
    prior_variance = total.sigma**2 + (_PRIOR_TOTAL_ERROR * prior) ** 2
    target = prior + (measured - prior) * prior_variance / (prior_variance + total.sigma**2)

    tilted = shares * np.exp(np.outer(np.linspace(-4, 4, 321), values / clip))
    tilted /= tilted.sum(1, keepdims=True)
    tilted = tilted[np.argmin(np.abs(person_count * tilted @ values - target))]
    bins, size = replace(column.bins, shares=tuple(tilted.tolist())), column.bins.ordered_size
    counts = np.r_[np.bincount(bins.levels, person_count * tilted), column.margin.counts[size:]]
    # Later noisy counts of the high levels must not undo the calibration.
    variances = column.margin.variances.copy()
    variances[:size][bins.means > _MIN_SKEW * column.scale] /= _CALIBRATED_PRECISION
    return replace(column, bins=bins, margin=OneWayMarginal(counts, variances))


def _trim_slices(column: BinnedColumn, clip: float) -> BinnedColumn:
    """End the last level at `clip`, keeping its people."""
    bins = column.bins
    high = float(math.floor(clip / bins.column_format.step + 1e-6))
    size = max(
        int(np.searchsorted(bins.lows, high, "right")), bins.levels.index(bins.levels[-1]) + 1
    )
    shares, is_last = np.array(bins.shares), np.equal(bins.levels, bins.levels[-1])
    shares[is_last] *= shares[is_last].sum() / shares[:size][is_last[:size]].sum()
    high = max(min(high, bins.highs[size - 1]), bins.lows[size - 1])
    bins = replace(
        bins,
        lows=bins.lows[:size],
        highs=(*bins.highs[: size - 1], high),
        shares=tuple(shares[:size].tolist()),
        levels=bins.levels[:size],
    )
    return replace(column, bins=bins)


def _append_slices(column: BinnedColumn, tail: Tail, clip: float) -> BinnedColumn:
    """One more level, from the last value to `clip`. People beyond `clip` are in its last slice."""
    bins, step = column.bins, column.bins.column_format.step
    low, high = max(bins.highs[-1] + 1, 1), math.floor(clip / step)
    if high < low:
        return column
    lows = log_spaced(low, high, math.ceil(4 * math.log2(high / low + 1)))
    # Interpolation on the log scale of both axes is exact for a power law.
    survival = np.log(np.median(tail.survival, axis=0) + 1e-3)
    survival = np.exp(np.interp(np.log(lows * step), np.log(tail.edges + 1e-300), survival))
    added = -np.diff(survival, append=0).clip(max=-1e-6)
    counts, size = np.r_[column.counts, added], bins.ordered_size
    bins = replace(
        bins,
        lows=(*bins.lows, *lows.tolist()),
        highs=(*bins.highs, *(lows[1:] - 1).tolist(), float(high)),
        shares=tuple((counts / counts.sum()).tolist()),
        levels=(*bins.levels, *[size] * len(lows)),
    )
    margin = OneWayMarginal(
        np.insert(column.margin.counts, size, added.sum()),
        np.insert(column.margin.variances, size, column.margin.variances[size - 1]),
    )
    return replace(column, bins=bins, margin=margin)
