"""The private estimator of clipping bounds, for every method.

It measures a histogram of the whole log-scale range, refines it where there are people
(`support.py`), fits the tail (`tails.py`), and chooses the clip of least squared error.

    BoundedValue(value, view=(), is_integer=False, low=-inf, high=inf, guess=None, weight=1)

    estimate_bound(session, variable, rho, noise_multiplier, purpose, min_clip=0) -> Bound
        For a magnitude with one value a person: `norm(vectors)`, `per_person("count")`.
    estimate_tails(session, variables, rho, purpose) -> list[Tail]
        The same for several variables in shared passes, with the choice of the clip left open:
        `Tail.choose_bound(noise_multiplier, min_clip=0)`, `Tail.evaluate_clip(clip)`,
        `Tail.compute_moment(power, clip)`, `Tail.is_empty`.
    estimate_signed_tails(session, variables, rho, purpose) -> list[tuple[Tail, Tail]]
        The tails of the negative and of the positive values, for the cost of one.
    estimate_segment_tails(session, variable, segments, pooled, clip, rho, purpose)
        By index, the tails of the segments whose scale differs from the pooled one.
    estimate_histogram(session, variable, rho, purpose) -> Histogram
        The refined histogram itself, of a row's value of either sign.
    estimate_ranges(session, variables, rho, noise_multiplier, purpose) -> list[Range]
        For a row's value of either sign: `Range.lower`, `Range.upper`, `Range.is_empty`.

    Bound(clip, clipped_count, excess, max_excess, is_unbounded, clipped_sum)

`noise_multiplier` is the noise of the statistic that will be clipped, per unit of clip:
sqrt(d / (2 ρ)) for a sum of d coordinates measured with ρ. About that many people are clipped.
Where nothing is significant, the clip is `guess`, or else `min_clip`: check for 0.

Each function spends at most `rho`: 45% of it, and the rest only to settle a doubtful cluster, a
narrow range or a tail that seems unbounded. Read what is left from `session.budget.rho_left`. A
variable with a `guess` takes one pass and its whole share.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.noisy_counts import PROBABLE_Z, UNDECIDED_Z
from incrowd.inference.session import Session
from incrowd.inference.support import MAX_VALUE, MIN_STDDEV, MIN_VALUE, NONEMPTY_Z, Histogram
from incrowd.inference.tails import Bound, Tail, fit_tail
from incrowd.spec.expressions import Aggregate, Expr, cut, field, where
from incrowd.spec.queries import Axis, Count
from incrowd.spec.views import Group, View

__all__ = [
    "Bound",
    "BoundedValue",
    "Range",
    "Tail",
    "estimate_bound",
    "estimate_histogram",
    "estimate_ranges",
    "estimate_segment_tails",
    "estimate_signed_tails",
    "estimate_tails",
]  # fmt: skip

_ROUND_SHARES = (0.1, 0.35, 0.25, 0.3 - 1e-9)  # the rounds after the second are optional
_DOUBTFUL_MARGIN = 1.5  # a cluster this many standard deviations short of significant is retested
_GUESS_OCTAVES = 8
_EXTREMES: tuple[Aggregate, ...] = ("min", "max")
_WIDE_RATIO = 40  # of a clip to the median: below it, no segment gains much from a clip of its own
_MAX_SEGMENTS = 64
_SEGMENT_MARGIN = 2  # octaves measured below the median and above the clip
_DIFFERENT_Z, _DIFFERENT_OCTAVES = 3.5, 1.5  # a segment's survival count differs by more than both
_SMALL_SEGMENT_FRACTION = 0.1  # of the people: a smaller segment is taken as a cluster
_MAX_UNEXPLAINED_FRACTION = 0.2  # of the pooled tail, beyond noise
_FAR_RATIO = 3  # data within this ratio of its maximum is measured from its minimum
_NEAR_ZERO_FRACTION = 1 / 8  # of the median: a negative clip closer to 0 gains nothing
_NEIGHBOR_FRACTION = 0.1  # of a bin's count, which its neighbors may hold as its tail
_SPLIT_Z = (8, 60)  # a bin with these z-scores is split into 2 and 4 parts an octave
_MIN_NARROW_Z, _NARROW_PART_Z, _MAX_NARROW_PARTS = 10, 4, 32
_RARE_TWOS_Z = 1.5  # a column of 0 and 1 gets a second round if values above 1 are this likely


@dataclass(frozen=True)
class BoundedValue:
    """A number to bound. Missing values are not counted."""

    value: Expr
    view: View = ()
    is_integer: bool = False  # then so is its clip
    low: float = -math.inf  # public limits, to which the values are clamped
    high: float = math.inf
    guess: float | None = None  # an earlier clip, which limits the search to 256 times either way
    weight: float = 1.0  # its share of the budget, relative to the other variables
    clips: tuple[float, ...] = ()  # a range to evaluate, in place of choosing one


@dataclass(frozen=True)
class Range:
    """Both ends of a variable. Each `excess` is a positive distance."""

    lower: Bound
    upper: Bound
    histogram: Histogram  # of each person's largest value

    @property
    def is_empty(self) -> bool:
        """Whether no value other than 0 is significant."""
        return self.lower.clip == self.upper.clip == 0


def estimate_bound(
    session: Session,
    variable: BoundedValue,
    rho: float,
    noise_multiplier: float,
    purpose: str,
    min_clip: float = 0.0,
) -> Bound:
    """The clip for one magnitude. See the module's docstring."""
    [tail] = estimate_tails(session, [variable], rho, purpose)
    if tail.is_empty:
        return Bound(max(variable.guess or 0.0, min_clip))
    return tail.choose_bound(noise_multiplier, min_clip)


def estimate_tails(
    session: Session, variables: Sequence[BoundedValue], rho: float, purpose: str
) -> list[Tail]:
    """The upper tail of each magnitude. A person with several values is split among them."""
    magnitudes = [replace(variable, low=max(variable.low, 0.0)) for variable in variables]
    histograms = _measure_histograms(session, magnitudes, rho, purpose, is_range=False)
    return [fit_tail(histogram.select_above()) for histogram in histograms]


def estimate_signed_tails(
    session: Session, variables: Sequence[BoundedValue], rho: float, purpose: str
) -> list[tuple[Tail, Tail]]:
    """For each variable, the tails of minus its negative values and of its positive values."""
    tails = (
        (fit_tail(histogram.negate().select_above()), fit_tail(histogram.select_above()))
        for histogram in _measure_histograms(session, variables, rho, purpose, is_range=False)
    )
    return [(lower.limit_by(upper), upper) for lower, upper in tails]


def estimate_segment_tails(
    session: Session,
    variable: BoundedValue,
    segments: Axis,
    pooled: Tail,
    clip: float,
    rho: float,
    purpose: str,
) -> dict[int, Tail]:
    """The tail of each segment that is clearly on another scale than `pooled`.

    Spends `rho`, or nothing unless the pooled `clip` is far above the median. Returns no tails if
    the segments do not account for the pooled tail, which could then be hiding in any of them.
    """
    people = pooled.compute_moment(0, clip)
    median = pooled.edges[np.argmax(pooled.get_survival(pooled.edges) <= people / 2)]
    if pooled.is_empty or clip < _WIDE_RATIO * median or not 2 < segments.size <= _MAX_SEGMENTS:
        return {}
    octaves = np.arange(
        math.floor(math.log2(median)) - _SEGMENT_MARGIN,
        math.ceil(math.log2(clip)) + _SEGMENT_MARGIN + 1,
    )
    edges = np.r_[MIN_VALUE, 2.0**octaves, MAX_VALUE]
    edges = np.unique(np.floor(edges)) if variable.is_integer else np.unique(edges)
    axis = make_axis(where(variable.value > 0, variable.value, math.nan), edges)
    [noisy] = session.measure([(Count((segments, axis), variable.view), rho)], purpose)
    stddev = max(noisy.sigma, MIN_STDDEV)

    def sum_above(counts: Floats) -> Floats:
        return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]

    pooled_survival = pooled.get_survival(edges[:-1])
    observed = sum_above(noisy.values)
    expected = observed[:, :1].clip(0) * pooled_survival / people
    noise = np.sqrt(sum_above(np.full(len(edges) - 1, stddev**2)) + expected)
    ratios = np.maximum(observed, 1.0) / np.maximum(expected, 1.0)
    differs = np.abs(observed - expected) > _DIFFERENT_Z * noise
    differs &= np.abs(np.log2(ratios)) > _DIFFERENT_OCTAVES
    explained = sum_above(np.where(noisy.values > UNDECIDED_Z * stddev, noisy.values, 0.0))
    tails = {}
    for index in np.flatnonzero(differs.any(axis=1)):
        histogram = Histogram.from_edges(edges, noisy.values[index], stddev, variable.is_integer)
        is_cluster = observed[index, 0] < _SMALL_SEGMENT_FRACTION * people
        if not (tail := fit_tail(histogram, is_cluster)).is_empty:
            tails[int(index)], explained[index] = tail, tail.get_survival(edges[:-1])
    unexplained = pooled_survival - explained.sum(axis=0)
    tolerance = NONEMPTY_Z * stddev + _MAX_UNEXPLAINED_FRACTION * pooled_survival + 0.5
    return tails if np.all(unexplained < tolerance) else {}


def estimate_histogram(
    session: Session, variable: BoundedValue, rho: float, purpose: str
) -> Histogram:
    """The distribution of a row's value, in which each person weighs 1."""
    return _measure_histograms(session, [variable], rho, purpose, is_range=True)[0]


def estimate_ranges(
    session: Session,
    variables: Sequence[BoundedValue],
    rho: float,
    noise_multiplier: float,
    purpose: str,
) -> list[Range]:
    """The range of each variable, from each person's smallest and largest value."""
    if session.person:
        variables = [
            replace(
                variable,
                value=field(name),
                view=(*variable.view, Group((), ((name, name, variable.value),))),
            )
            for variable in variables
            for name in _EXTREMES
        ]
    histograms = _measure_histograms(session, variables, rho, purpose, is_range=True)
    step, ranges = 2 if session.person else 1, []
    for index in range(0, len(variables), step):
        minima, maxima, clips = (
            histograms[index],
            histograms[index + step - 1],
            variables[index].clips,
        )
        lower = _choose_upper_bound(minima.negate(), noise_multiplier, -clips[0] if clips else None)
        upper = _choose_upper_bound(maxima, noise_multiplier, clips[1] if clips else None)
        ranges.append(Range(_negate_bound(lower), upper, maxima))
    return ranges


def _negate_bound(bound: Bound) -> Bound:
    return replace(bound, clip=0.0 - bound.clip, clipped_sum=-bound.clipped_sum)


def _choose_upper_bound(histogram: Histogram, noise_multiplier: float, clip: float | None) -> Bound:
    """The tail is measured from 0, or from the start of the data where that is far from 0."""
    bins = histogram.select_finest()
    occupied = bins.select(bins.is_significant())
    origin, is_positive = 0.0, histogram.select_above().find_end()[0] > 0
    if len(occupied.counts):
        low, high = occupied.lows[0], occupied.highs[-1]
        if is_positive and low > high / _FAR_RATIO:
            origin = float(low)
        elif not is_positive and high < -MIN_VALUE:
            median = np.quantile(occupied.lows, 0.5, weights=occupied.counts, method="inverted_cdf")
            origin = float(median)
            histogram = histogram.select(histogram.highs <= MIN_VALUE)
    tail = fit_tail(histogram.select_above(origin), is_cluster=bool(origin))
    if clip is not None:
        bound = tail.evaluate_clip(max(clip - origin, 0.0))
        # The values between a clip below the origin and the origin are clipped too.
        rest = float(occupied.counts @ (occupied.highs.clip(None, origin) - clip).clip(0))
        return replace(
            bound, clip=clip, excess=bound.excess + rest, max_excess=bound.max_excess + rest
        )
    bound = tail.choose_bound(noise_multiplier)
    if origin < 0 and origin + bound.clip > _NEAR_ZERO_FRACTION * origin:
        return Bound(0.0)
    clipped_sum = bound.clipped_sum + origin * occupied.counts.sum()
    return replace(bound, clip=origin + bound.clip, clipped_sum=float(clipped_sum))


def _measure_histograms(
    session: Session,
    variables: Sequence[BoundedValue],
    rho: float,
    purpose: str,
    is_range: bool,
) -> list[Histogram]:
    histograms: dict[int, Histogram] = {}
    pending = {index: _make_initial_edges(variable) for index, variable in enumerate(variables)}
    total_weight = sum(variable.weight for variable in variables) or 1.0
    searched_weight = sum(variable.weight for variable in variables if not variable.guess)
    for round_index, share in enumerate(_ROUND_SHARES):
        unit = rho / total_weight
        if round_index > 1 and pending:  # an optional round is shared among those that need it
            unit *= searched_weight / sum(variables[index].weight for index in pending)
        requests = [
            (
                Count((make_axis(variables[index].value, edges),), variables[index].view),
                unit * variables[index].weight * (1 - 1e-9 if variables[index].guess else share),
            )
            for index, edges in pending.items()
        ]
        answers = session.measure(requests, purpose) if requests else []
        for (index, edges), noisy in zip(list(pending.items()), answers, strict=True):
            variable = variables[index]
            latest = Histogram.from_edges(edges, noisy.values, noisy.sigma, variable.is_integer)
            histogram = histograms[index] = (
                histograms[index].merge(latest) if round_index else latest
            )
            if variable.guess or not _needs_round(histogram, round_index, is_range):
                del pending[index]
            else:
                stddev = max(noisy.sigma * math.sqrt(share / _ROUND_SHARES[1]), MIN_STDDEV)
                pending[index] = _refine_edges(histogram, stddev, is_range)
    return [histograms[index] for index in range(len(variables))]


def make_axis(value: Expr, edges: Floats) -> Axis:
    """The bins between `edges`, the outer ones open. A bin includes its end further from 0."""
    inner = edges[1:-1]
    is_inclusive = (inner >= 0) | np.all(edges == np.floor(edges))
    return Axis(
        cut(value, np.where(is_inclusive, np.nextafter(inner, np.inf), inner)), len(inner) + 1
    )


def _make_initial_edges(variable: BoundedValue) -> Floats:
    """Bins two octaves wide on both sides of a bin for 0; or one octave wide around a guess."""
    if variable.guess:
        octaves = np.arange(-_GUESS_OCTAVES, _GUESS_OCTAVES + 1)
        magnitudes = np.r_[MIN_VALUE, variable.guess * 2.0**octaves, MAX_VALUE]
    else:
        magnitudes = 2 ** np.arange(math.log2(MIN_VALUE), math.log2(MAX_VALUE) + 1, 2)
    low, high = max(variable.low, -MAX_VALUE), min(variable.high, MAX_VALUE)
    if variable.is_integer:
        magnitudes, low, high = np.floor(magnitudes), math.ceil(low) - 1.0, float(math.floor(high))
    edges = np.r_[-magnitudes - variable.is_integer, magnitudes]
    low = low if low or variable.is_integer else -MIN_VALUE
    high = high if high or variable.is_integer else MIN_VALUE
    return np.unique(edges.clip(low, max(high, np.nextafter(low, np.inf))))


def _refine_edges(histogram: Histogram, stddev: float, is_range: bool) -> Floats:
    """Split each bin as far as its count allows under noise of `stddev`."""
    bins = histogram.select_finest()
    counts = np.where(bins.counts > NONEMPTY_Z * bins.stddevs, bins.counts, 0.0)
    neighbor_counts = np.convolve(counts, [1, 0, 1], "full")[1:-1]
    scores = np.maximum(counts, _NEIGHBOR_FRACTION * neighbor_counts) / stddev
    is_narrow = is_range and _is_narrow(bins)
    edges = [bins.lows, bins.highs]
    for low, high, score in zip(bins.lows, bins.highs, scores, strict=True):
        if low * high <= 0 or score < PROBABLE_Z:
            continue
        octaves = abs(math.log2(high / low))
        parts = round(octaves * 2 ** bisect(_SPLIT_Z, score))
        if is_narrow:
            parts = max(parts, int(min(score / _NARROW_PART_Z, _MAX_NARROW_PARTS)))
        inner = np.geomspace(low, high, max(parts, 1) + 1)[1:-1]
        edges.append(np.floor(inner + 1e-9) if bins.is_integer else inner)
    return np.unique(np.concatenate(edges))


def _is_narrow(bins: Histogram) -> bool:
    """Whether all significant counts are in one bin or two adjacent ones, which can be split."""
    [occupied] = np.nonzero(bins.is_significant())
    if not len(occupied) or np.ptp(occupied) > 1:
        return False
    lows, highs = bins.lows[occupied], bins.highs[occupied]
    has_signal = bins.counts[occupied] > _MIN_NARROW_Z * bins.stddevs[occupied]
    return bool(np.any((lows * highs > 0) & (highs - lows > bins.is_integer) & has_signal))


def _needs_round(histogram: Histogram, round_index: int, is_range: bool) -> bool:
    sides = [histogram.select_above(), histogram.negate().select_above()]
    ends, margins = np.transpose([side.find_end() for side in sides])
    is_doubtful = margins.min() < _DOUBTFUL_MARGIN or not ends.any()
    if histogram.is_integer and np.all(histogram.highs - histogram.lows == 1):
        return False
    if round_index == 0:  # only a column of 0 and 1 needs no second round
        has_twos = np.any(
            (histogram.lows == 1) & (histogram.counts > _RARE_TWOS_Z * histogram.stddevs)
        )
        return bool(is_doubtful or has_twos or not histogram.is_integer or ends.tolist() != [1, 0])
    if is_doubtful or (is_range and _is_narrow(histogram.select_finest())):
        return True
    return round_index == 1 and any(fit_tail(side).is_unbounded for side in sides)
