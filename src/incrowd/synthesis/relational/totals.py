"""Calibrate a number to sums over rows, which a chain that weighs people equally may miss.

The parameter is the number's `length_effect`. The sum of its values keeps a total such as revenue,
and the sum of their ranks keeps the median row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.core.session import PrivateSession
from incrowd.inference.bounds import Bound, BoundedValue, estimate_tails
from incrowd.spec.encodings import Bins
from incrowd.spec.expressions import Expr, cut, field, lookup
from incrowd.spec.queries import Stack, Sum, norm
from incrowd.spec.views import View
from incrowd.synthesis.heavy_tails import choose_supported_clip
from incrowd.synthesis.notes import Shortfall
from incrowd.synthesis.relational.latent import VaryingColumn

EFFECT_STDDEV = 0.1  # of the prior on `length_effect`, as the chain leaves it little to explain
_WIDE_EFFECT_STDDEV = 0.4  # where the total alone matters
_PURPOSE = "totals"
_BOUND_SHARE, _RANK_SHARE = 0.3, 0.4  # of the budget; and of what the bounds leave
_MIN_TAIL_Z = 40.0  # people over noise, to fit a tail
_CLIPPED_PEOPLE = 3.0  # at most, in standard deviations of the noise
_TOLERANCE = 0.02  # of a sum of magnitudes: what errors in the numbers of rows may explain
_MIN_VARIATION = 0.7  # the coefficient of variation from which a column counts as skewed
_MIN_TAIL_RATIO = 7.0  # the clip over the median person's total, from which a tail is heavy


@dataclass(frozen=True)
class RowScore:
    """One function of a row's value, as an expression and for synthetic values."""

    expression: Expr
    compute: Callable[[Floats], Floats]

    def sum_by_person(self, values: Floats, people: Ints) -> Floats:
        return np.bincount(people, np.nan_to_num(self.compute(values)))


@dataclass(frozen=True)
class _NoisySum:
    """The mean of people's clipped sums of `score`, and its slope in `length_effect`."""

    score: RowScore
    clip: float
    mean: float
    variance: float
    slope: float


@dataclass(frozen=True)
class ColumnTotals:
    sums: tuple[_NoisySum, ...]  # of the values first
    bound: Bound  # the largest person's total that can be released
    prior_stddev: float

    def update_effect(self, column: VaryingColumn, values: Floats, people: Ints) -> VaryingColumn:
        """A damped Gauss-Newton step, under a normal prior on the effect."""
        curvature = self.prior_stddev**-2
        gradient = -column.length_effect * curvature
        for noisy in self.sums:
            mean = noisy.score.sum_by_person(values, people).clip(-noisy.clip, noisy.clip).mean()
            gradient += (noisy.mean - mean) * noisy.slope / noisy.variance
            curvature += noisy.slope**2 / noisy.variance
        effect = np.clip(column.length_effect + gradient / curvature / 2, -1, 1)
        return replace(column, length_effect=float(effect))

    def estimate_shortfall(
        self, column: VaryingColumn, values: Floats, people: Ints, person_count: float
    ) -> Shortfall:
        """Compare the real excess over the bound with that of the synthetic `values`."""
        bound, totals = self.bound, np.abs(self.sums[0].score.sum_by_person(values, people))
        if bound.clip < _MIN_TAIL_RATIO * np.median(totals[totals != 0].tolist() or 1):
            return Shortfall(column.encoding.name)
        # The posterior is skewed, and its median understates the excess of the largest accounts.
        real_excess = (2 * bound.excess + bound.max_excess) / 3 / person_count
        excess = max(real_excess - float(np.mean((totals - bound.clip).clip(0))), 0) * column.stddev
        total = float(np.nansum(np.abs(values))) / len(totals) + excess
        return Shortfall(column.encoding.name, 1, excess / (total or 1), bound.is_unbounded)


@dataclass(frozen=True)
class Trial:
    """A column's synthetic values with no `length_effect`, and with one of EFFECT_STDDEV."""

    column: VaryingColumn
    values: Floats
    shifted: Floats


def measure_totals(
    session: PrivateSession,
    trials: Sequence[Trial],
    people: Ints,
    view: View,
    person_count: float,
    keeps_median: bool,
) -> list[ColumnTotals]:
    """Spends the session's budget. Synthetic people's sums set the least clips.

    Unless `keeps_median`, only the values are summed, with the largest clip that can be released.
    """
    noise_multiplier = (len(trials) / (2 * session.budget.rho)) ** 0.5
    quantile = max(1 - _CLIPPED_PEOPLE * noise_multiplier / person_count, 0.5)
    scored = [(_build_value_score(t.column), t) for t in trials]
    scored += [(_build_rank_score(t), t) for t in trials if keeps_median]
    magnitudes = [np.abs(score.sum_by_person(trial.values, people)) for score, trial in scored]
    clips = [max(float(np.quantile(sums, quantile)), 1) for sums in magnitudes]
    vectors, bounds = [Stack((s.expression,)) for s, _ in scored], list(map(Bound, clips))
    tails = []
    if person_count > _MIN_TAIL_Z * noise_multiplier:
        norms = [BoundedValue(norm(vectors[i]), view, guess=clips[i]) for i in range(len(trials))]
        tails = estimate_tails(session, norms, _BOUND_SHARE * session.budget.rho, _PURPOSE)
    rhos = np.repeat([1 - _RANK_SHARE, _RANK_SHARE] if keeps_median else [1.0], len(trials))
    rhos *= session.budget.rho_left / len(trials)
    for i, tail in enumerate(tails):
        bounds[i] = tail.evaluate_clip(max(choose_supported_clip(tail, rhos[i]), clips[i]))
        precise_clip = _TOLERANCE * magnitudes[i].mean() * person_count * (2 * rhos[i]) ** 0.5
        clips[i] = min(max(precise_clip, clips[i]) if keeps_median else math.inf, bounds[i].clip)

    queries = [Sum(vector, clip, view) for vector, clip in zip(vectors, clips, strict=True)]
    answers = session.measure(list(zip(queries, rhos.tolist(), strict=True)), _PURPOSE)
    sums = []
    for (score, trial), clip, noisy in zip(scored, clips, answers, strict=True):
        pair = [score.sum_by_person(values, people) for values in (trial.values, trial.shifted)]
        before, after = np.clip(pair, -clip, clip)
        stddev = math.hypot(noisy.sigma / person_count, _TOLERANCE * np.abs(before).mean())
        slope = float(np.mean(after - before)) / EFFECT_STDDEV
        sums.append(_NoisySum(score, clip, noisy.values[0] / person_count, stddev**2, slope))
    prior, count = EFFECT_STDDEV if keeps_median else _WIDE_EFFECT_STDDEV, len(trials)
    return [ColumnTotals(tuple(sums[i::count]), bounds[i], prior) for i in range(count)]


def _build_value_score(column: VaryingColumn) -> RowScore:
    """A skewed column is not centred, so that people's totals have a tail to extrapolate."""
    origin = 0.0 if column.stddev > _MIN_VARIATION * abs(column.mean) else column.mean
    expression = (field(column.encoding.name) - origin) / column.stddev
    return RowScore(expression, lambda values: (values - origin) / column.stddev)


def _build_rank_score(trial: Trial) -> RowScore:
    """The rank of a value's level among the synthetic rows, from -1 to 1."""
    bins = trial.column.encoding
    assert isinstance(bins, Bins)
    levels = np.searchsorted(bins.edges, trial.values[~np.isnan(trial.values)], "right")
    counts = np.bincount(levels, minlength=len(bins.edges) + 1)
    ranks = (2 * np.cumsum(counts) - counts) / max(len(levels), 1) - 1
    return RowScore(
        lookup(cut(field(bins.name), bins.edges), ranks),
        lambda values: ranks[np.searchsorted(bins.edges, values, "right")] + 0 * values,
    )
