"""A private histogram of numbers whose range is unknown, by noisy top-down splits.

The first round counts in intervals that grow eightfold. Later rounds split the heavy ones, down
to single values where there is a spike, and count the others again, which costs nothing more:
a row falls in exactly one interval a round.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.session import Measurement
from incrowd.inference.density import IntervalCounts
from incrowd.inference.interval_tree import IntervalNode, from_log, to_log
from incrowd.inference.noisy_counts import PROBABLE_Z, SIGNIFICANT_Z, UNDECIDED_Z, is_significant
from incrowd.inference.session import Session
from incrowd.inference.support import find_occupied_bins
from incrowd.spec.column_formats import MAX_DECIMALS
from incrowd.spec.expressions import Expr, cut, lookup, where
from incrowd.spec.queries import Axis, Count
from incrowd.spec.views import View

MAX_STEPS = 2.0**62  # anything beyond is clamped
MAX_SPIKES = 2000
_MAX_ROUNDS = 8
_MIN_CLUSTER_SIZE = 3  # spikes
_FIRST_ROUND_FRACTIONS = (0.2, 0.3)  # of the budget, for the rounds that every column gets
_ROUND_GROWTH = 1.5  # of a column's ρ from one round to the next, while the budget lasts
_MAX_ROUND_FRACTION = 0.6  # of the budget that is left
_MAX_ENUMERATED_VALUES = 40
_HEAVY_FRACTION = 1 / 24  # of the people: an interval with more is split
_WIDE_SPAN = 0.9  # in logarithms: a little more than a doubling
_PEAK_RATIO = 4  # of an interval's density to that of both its neighbours
_HEAVY_Z, _VAGUE_Z, _PART_Z = 7, 3, 2.5  # to split a heavy or a vague interval; for each part
_EDGE_Z = 5
_GAP_Z = 2.5  # for a range next to an occupied one
_MAX_GAP_SPAN = 2.2  # in logarithms: how far beyond the occupied range a thin tail may be
_MIN_TAIL_INTERVALS, _MIN_TAIL_SKEW, _TAIL_EXTENSION = 3, 2.2, 4.0  # the last two are ratios
_FIRST_RATIO = 8.0  # of each first interval's end to its start
_MAX_PARTS, _PEAK_PARTS_RANGE, _PEAK_PARTS_FACTOR = 16, (4, 32), 1.5  # of a split
_PART_FRACTION = _HEAVY_FRACTION / 3  # of the people, at least
_MIN_SPREAD_FRACTION = 1 / 8  # of the people, where most are in single values
_MIN_EDGE_WIDTH = 1 / 16  # of the occupied range
_MERGED_NOISE_RATIO = 1.3  # of a merged tail's noise to that of one count
_MIN_STDDEV = 0.05  # less than a person is nobody, at any ε

type Interval = tuple[float, float, float, float]  # low, high, count and variance


@dataclass(frozen=True)
class HistogramConfig:
    """Numbers that are multiples of `step`, clamped to any bounds that are known."""

    value: Expr
    step: float
    low: float | None = None
    high: float | None = None
    weight: float = 1.0
    edges: tuple[
        float, ...
    ] = ()  # ascending: the first intervals, where the values are likely to be

    @property
    def limits(self) -> tuple[float, float]:
        limit = MAX_STEPS * self.step
        return -limit if self.low is None else self.low, limit if self.high is None else self.high


@dataclass(frozen=True)
class AdaptiveHistogram:
    """Ascending intervals of whole steps, and noisy numbers of people in each.

    The people at the ascending `spikes`, which are in steps too, are in no interval.
    """

    lows: Floats
    highs: Floats
    counts: Floats
    variances: Floats
    missing: float
    missing_variance: float
    observed: IntervalCounts  # the independent answers from which `counts` are estimated
    spikes: Floats
    spike_counts: Floats
    spike_variances: Floats

    @property
    def has_missing(self) -> bool:
        return bool(is_significant(self.missing, self.missing_variance**0.5))


@dataclass(frozen=True)
class LeafSummary:
    counts: Floats
    stddevs: Floats
    widths: Floats
    spans: Floats
    is_kept: Bools

    @property
    def is_peak(self) -> Bools:
        densities = np.r_[0, self.counts / self.spans, 0]
        return densities[1:-1] > _PEAK_RATIO * np.maximum(densities[:-2], densities[2:])


@dataclass(frozen=True)
class Gap:
    """Leaves that are not kept, starting from a kept one, and their noisy count."""

    indices: tuple[int, ...]
    count: float
    stddev: float
    is_interior: bool


def measure_histograms(
    session: Session, configs: Mapping[str, HistogramConfig], rho: float, view: View = ()
) -> dict[str, AdaptiveHistogram]:
    """Spends at most `rho`. Each person weighs 1, however many rows they have."""
    if not configs:
        return {}
    trees = {name: HistogramTree(config, config.value) for name, config in configs.items()}
    rounds = HistogramRounds(session.allocate(rho), trees, view)
    rounds.start()
    while rounds.refine():
        pass
    return {name: tree.build_histogram() for name, tree in trees.items()}


class HistogramRounds:
    """Each round is one scan, for all the trees that have more to learn."""

    def __init__(
        self, session: Session, trees: Mapping[str, HistogramTree], view: View = ()
    ) -> None:
        self._session, self._trees, self._view = session, trees, view
        self._pending, self._round_count, self._unit = list(trees), 0, 0.0

    def start(self) -> None:
        total_weight = sum(tree.config.weight for tree in self._trees.values())
        for fraction in _FIRST_ROUND_FRACTIONS:
            for tree in self._trees.values() if self._round_count else ():
                tree.deepen()
            self._unit = fraction * self._session.budget.rho / total_weight
            self._measure(self._pending)
            self._round_count += 1

    def recount(self, names: Collection[str]) -> None:
        """Count the same intervals again, as a tree with new spikes requires."""
        self._measure(names)
        self._pending = [name for name in self._trees if name in self._pending or name in names]

    def refine(self) -> list[str]:
        """The trees that took part in one more round."""
        if self._round_count == _MAX_ROUNDS:
            return []
        self._pending = [name for name in self._pending if self._trees[name].deepen()]
        self._unit *= _ROUND_GROWTH
        self._measure(self._pending)
        self._round_count += 1
        return self._pending

    def _measure(self, names: Collection[str]) -> None:
        if not (trees := [self._trees[name] for name in names]):
            return
        total_weight = sum(tree.config.weight for tree in trees)
        unit = min(self._unit, self._session.budget.rho_left / total_weight * _MAX_ROUND_FRACTION)
        requests = [(Count((t.make_axis(),), self._view), unit * t.config.weight) for t in trees]
        for tree, noisy in zip(
            trees, self._session.measure(requests, "single columns"), strict=True
        ):
            tree.observe(noisy)


class HistogramTree:
    """One column's intervals. A row whose `key` is among `spikes` counts for that spike alone."""

    def __init__(self, config: HistogramConfig, key: Expr) -> None:
        self.config, self.key = config, key
        self.spikes: dict[float, IntervalNode] = {}
        low = -MAX_STEPS if config.low is None else np.ceil(config.low / config.step - 1e-6)
        high = MAX_STEPS if config.high is None else np.floor(config.high / config.step + 1e-6)
        self._root, self._missing = IntervalNode(low, max(low, high)), IntervalNode(0, 0)
        powers = np.r_[1, 2 * _FIRST_RATIO ** np.arange(21)]
        if high - low < _MAX_ENUMERATED_VALUES:
            self._root.split_into(_MAX_ENUMERATED_VALUES)
        elif self._root.span < 2 * _WIDE_SPAN:  # as years and dates are
            self._root.split_into(_MAX_PARTS)
        else:
            starts = np.r_[0, powers, 1 - powers]
            if len(edges := np.ceil(np.array(config.edges) / config.step)):
                starts = np.r_[starts[(starts < edges[0]) | (starts > edges[-1])], edges]
            self._root.split_at(starts)
        self._leaves = list(self._root.leaves())
        self._sigma = 0.0
        # Each answer's intervals, in the value's units, and the spikes that it left out.
        self._answers: list[tuple[IntervalCounts, frozenset[float]]] = []

    def make_axis(self) -> Axis:
        """The leaves, then the missing value, then the spikes."""
        edges = [(leaf.low - 0.5) * self.config.step for leaf in self._leaves[1:]]
        code, size = cut(self.config.value, edges).fill(len(edges) + 1), len(edges) + 2
        if values := list(self.spikes):
            index = cut(self.key, values) - 1
            code = where(lookup(index, values).equals(self.key), index + size, code)
        return Axis(code, size + len(values))

    def observe(self, noisy: Measurement) -> None:
        self._sigma, size = max(noisy.sigma, _MIN_STDDEV), len(self._leaves) + 1
        for (value, node), count in zip(self.spikes.items(), noisy.values[size:], strict=True):
            if not node.precision:
                self._root.subtract(np.floor(value / self.config.step + 0.5), count, self._sigma**2)
            node.add_count(count, self._sigma)
        for node, count in zip([*self._leaves, self._missing], noisy.values, strict=False):
            node.add_count(count, self._sigma)
        lows, highs = np.transpose([(leaf.low, leaf.high) for leaf in self._leaves])
        self._record(lows, highs, noisy.values[: size - 1], self._sigma)
        self._update_support()

    def _update_support(self) -> None:
        counts, sigmas = np.transpose(list(self._root.evidence()))
        kept = find_occupied_bins(counts, sigmas, np.array([leaf.span for leaf in self._leaves]))
        for leaf, is_kept in zip(self._leaves, kept, strict=True):
            leaf.is_kept = bool(is_kept) or self._root.width == 2  # a declared flag has both
        self._root.keep_unexplained()
        if self.spikes:  # they may explain everyone
            leaves = self.summarize()
            total = float(leaves.counts[leaves.is_kept].sum())
            stddev = float(np.linalg.norm(leaves.stddevs[leaves.is_kept]))
            for leaf, count, sigma in zip(self._leaves, leaves.counts, leaves.stddevs, strict=True):
                leaf.is_kept &= bool(is_significant(total, stddev) or is_significant(count, sigma))
        self._root.merge_empty()
        self._leaves = list(self._root.leaves())

    def _record(self, lows: Floats, highs: Floats, counts: Floats, stddev: float) -> None:
        starts, stops = (lows - 0.5) * self.config.step, (highs + 0.5) * self.config.step
        answer = IntervalCounts(starts, stops, counts, np.full(len(counts), stddev**2))
        self._answers.append((answer, frozenset(self.spikes)))

    def list_gaps(self) -> list[Gap]:
        """The ranges between kept leaves, and those just beyond them, but never across 0."""
        leaves, gaps = self.summarize(), []
        kept = np.flatnonzero(leaves.is_kept)
        runs = [(range(left + 1, right), True) for left, right in pairwise(kept)]
        if len(kept):
            runs += [
                (range(kept[0] - 1, -1, -1), False),
                (range(kept[-1] + 1, len(self._leaves)), False),
            ]
        for run, is_interior in runs:
            indices = np.array(run, int)
            if not is_interior and len(run):
                origin = self._leaves[run[0] - run.step]
                distances = np.cumsum(leaves.spans[indices]) - leaves.spans[indices]
                signs = np.array([self._leaves[i].high >= 0 for i in indices])
                is_near = (distances < _MAX_GAP_SPAN / 2) & (signs | (origin.low < 0))
                # Beside a lone value there is no tail, but 0 and 1 may be the two of a flag.
                if len(kept) == 1 and origin.width == 1:
                    is_near = np.array([self._leaves[i].low + origin.low == 1 for i in indices])
                    is_near &= leaves.widths[indices] == 1
                indices = indices[is_near]
            if len(indices):
                stddev = float(np.linalg.norm(leaves.stddevs[indices]))
                gaps.append(Gap(tuple(indices), leaves.counts[indices].sum(), stddev, is_interior))
        return gaps

    def observe_gap(self, gap: Gap, count: float, stddev: float) -> None:
        """Keep the leaves that hold the gap's people, if it has any."""
        leaves = [self._leaves[index] for index in gap.indices]
        low, high = min(leaf.low for leaf in leaves), max(leaf.high for leaf in leaves)
        self._record(np.array([low]), np.array([high]), np.array([count]), stddev)
        precision = stddev**-2 + gap.stddev**-2
        count = (count / stddev**2 + gap.count / gap.stddev**2) / precision
        z_threshold = UNDECIDED_Z if 0 <= low == high <= 1 else _GAP_Z  # a rare flag is common
        if not is_significant(count, precision**-0.5, z_threshold):
            return
        for leaf in leaves:
            leaf.is_kept = True
            count -= max(leaf.estimate()[0], 0)
            if count < precision**-0.5 and not gap.is_interior:
                break
        self._root.keep_ancestors()

    def add_spikes(self, values: Iterable[float]) -> None:
        """The most frequent first. A round must follow, to count them."""
        added = {
            v: IntervalNode(0, 0) for v in islice(values, max(MAX_SPIKES - len(self.spikes), 0))
        }
        self.spikes = dict(sorted((added | self.spikes).items()))
        if len(added) < _MIN_CLUSTER_SIZE:
            return
        # The other values of a narrow distribution are near its commonest ones.
        low, high = min(added) / self.config.step, max(added) / self.config.step
        margins = (high - low) * np.array([0.25, 1.0])
        cuts = np.ceil(np.r_[low - margins, high + margins])
        for leaf in self._leaves:
            if leaf.width > 2 * (high - low) and np.any((cuts > leaf.low) & (cuts <= leaf.high)):
                leaf.split_at(cuts)
        self._leaves = list(self._root.leaves())

    def insert_spike(self, value: float, count: float, variance: float) -> None:
        """A spike that has been counted already."""
        self._root.subtract(np.floor(value / self.config.step + 0.5), count, variance)
        node = IntervalNode(0, 0, count / variance, 1 / variance)
        self.spikes = dict(sorted((self.spikes | {value: node}).items()))
        self._update_support()

    def is_resolved(self, value: float) -> bool:
        """Whether the people at `value` are counted on their own."""
        steps = round(value / self.config.step)
        is_leaf = any(leaf.is_kept and leaf.low == steps == leaf.high for leaf in self._leaves)
        return is_leaf or value in self.spikes

    def compute_quantiles(self, fractions: Sequence[float]) -> Floats:
        """Rough ones, in the value's units: the starts of leaves, but for the last's end."""
        kept = [(leaf.low, leaf.high, leaf) for leaf in self._leaves if leaf.is_kept]
        kept += [(v / self.config.step, v / self.config.step, n) for v, n in self.spikes.items()]
        lows, highs, counts = np.transpose(sorted((*ends, n.estimate()[0]) for *ends, n in kept))
        cdf = np.cumsum(counts.clip(1e-9))
        starts = np.r_[lows, highs[-1]][np.searchsorted(cdf / cdf[-1], fractions, "right")]
        return starts * self.config.step

    def coarsen(self, multiple: int) -> None:
        """Multiply the step. A single value that lies between the new steps becomes a spike."""
        step = self.config.step
        singles = [leaf for leaf in self._leaves if leaf.is_kept and leaf.width == 1]
        for leaf in (leaf for leaf in singles if leaf.low % multiple):
            self.insert_spike(round(leaf.low * step, MAX_DECIMALS), *leaf.estimate())
        if (root := self._root.coarsen(multiple)).children:
            self._root, self._leaves = root, list(root.leaves())
        self.config = replace(self.config, step=step * multiple)

    def summarize(self) -> LeafSummary:
        counts, variances = np.transpose([leaf.estimate() for leaf in self._leaves])
        widths, spans, is_kept = np.transpose(
            [(leaf.width, leaf.span, leaf.is_kept) for leaf in self._leaves]
        )
        return LeafSummary(counts, np.sqrt(variances), widths, spans, is_kept > 0)

    def select_rows(self, min_width: int = 2) -> Expr:
        """Whether a row is in a leaf of at least `min_width` steps, and so is no spike."""
        return self.select_leaves(np.flatnonzero(self.summarize().widths >= min_width))

    def select_leaves(self, indices: Sequence[int] | Ints) -> Expr:
        """Whether a row is in one of the leaves at `indices`."""
        return lookup(self.make_axis().code, np.isin(range(len(self._leaves)), indices)).fill(0)

    def count_rows(self, min_width: int = 2) -> float:
        """An estimate of the people in `select_rows`."""
        return float(self._count_wide_leaves(min_width).sum())

    def sample(self, size: int, min_width: int = 2) -> Floats:
        """A fixed sample, in steps, of values that are spread as those of `select_rows` are."""
        cdf = np.cumsum([0, *self._count_wide_leaves(min_width)])
        edges = to_log(np.array([*(leaf.low for leaf in self._leaves), self._root.high + 1]) - 0.5)
        quantiles = np.random.default_rng(0).random(size)
        return np.rint(from_log(np.interp(quantiles * cdf[-1], cdf, edges)))

    def compute_perplexity(self) -> float:
        """The number of equally likely steps that has the entropy of `select_rows`."""
        counts, widths = self._count_wide_leaves(2) + 1e-12, self.summarize().widths
        return float(np.exp(np.average(np.log(widths * counts.sum() / counts), weights=counts)))

    def _count_wide_leaves(self, min_width: int) -> Floats:
        leaves = self.summarize()
        return leaves.counts.clip(0) * leaves.is_kept * (leaves.widths >= min_width)

    def deepen(self) -> bool:
        """Split what is heavy. Say whether another round would teach anything."""
        leaves = self.summarize()
        counts, sigmas, spans, widths = leaves.counts, leaves.stddevs, leaves.spans, leaves.widths
        kept, is_peak = leaves.is_kept, leaves.is_peak
        spread = max(counts[kept & (widths > 1)].sum(), _MIN_SPREAD_FRACTION * counts[kept].sum())
        # A leaf beside an empty one may straddle the end of the data.
        at_edge = _find_neighbours(~kept) & (widths > _MIN_EDGE_WIDTH * widths[kept].sum())
        is_vague = at_edge & (counts > _EDGE_Z * self._sigma)
        is_vague |= (spans > _WIDE_SPAN) & (counts > _VAGUE_Z * self._sigma)
        is_heavy = counts > max(_HEAVY_Z * self._sigma, _HEAVY_FRACTION * spread)
        to_split = np.flatnonzero(kept & (widths > 1) & (is_heavy | is_vague))
        for index in to_split:
            leaf, count = self._leaves[index], counts[index]
            parts = count / max(_PART_Z * self._sigma, _PART_FRACTION * spread)
            parts = (
                np.clip(_PEAK_PARTS_FACTOR * parts, *_PEAK_PARTS_RANGE)
                if is_peak[index]
                else np.clip(parts, 2 + leaf.span, _MAX_PARTS)
            )
            leaf.split_into(int(parts))
        self._leaves = list(self._root.leaves())
        scores = np.r_[counts / sigmas, self._missing.weighted_sum / self._missing.precision**0.5]
        matters = np.r_[np.where(kept, _find_neighbours(~kept), _find_neighbours(kept)), True]
        is_flag = np.r_[(widths == 1) & (kept.sum() == 1), False]  # or else a constant
        is_undecided = (
            matters
            & (scores > np.where(is_flag, UNDECIDED_Z / 2, UNDECIDED_Z))
            & (scores < SIGNIFICANT_Z)
        )
        # A tail that was just joined has the noise of all its parts, until it is counted as one.
        is_undecided[:-1] |= (
            ~kept
            & _find_neighbours(kept)
            & (sigmas > _MERGED_NOISE_RATIO * self._sigma)
            & (counts > sigmas / 2)
        )
        return bool(to_split.size or is_undecided.any() or (scores[:-1][~kept] > PROBABLE_Z).any())

    def build_histogram(self) -> AdaptiveHistogram:
        kept = self._root.spread(self._root.estimate()[0]) if self._root.is_kept else ()
        intervals = [(leaf.low, leaf.high, count, leaf.estimate()[1]) for leaf, count in kept]
        intervals += self._list_hidden_tail(intervals)
        steps = np.array(list(self.spikes)) / self.config.step
        is_whole = np.abs(steps - np.rint(steps)) <= 1e-14 * np.abs(steps)
        lows, highs, counts, variances = np.reshape(intervals, (-1, 4)).T
        estimates = np.reshape([node.estimate() for node in self.spikes.values()], (-1, 2))
        return AdaptiveHistogram(
            lows,
            highs,
            counts,
            variances,
            *self._missing.estimate(),
            self._merge_answers(),
            np.where(is_whole, np.rint(steps), steps),
            estimates[:, 0],
            estimates[:, 1],
        )

    def _list_hidden_tail(self, intervals: list[Interval]) -> list[Interval]:
        """An interval after a skewed distribution's last: its count is lost in noise, not 0."""
        positive = np.reshape([interval for interval in intervals if interval[0] > 0], (-1, 4))
        if len(positive) < _MIN_TAIL_INTERVALS:
            return []
        lows, highs, counts, variances = positive.T
        median = lows[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
        end = min(_TAIL_EXTENSION * highs[-1], self._root.high)
        is_open = lows[-1] < highs[-1] < end and lows[-1] > _MIN_TAIL_SKEW * median
        return [(highs[-1] + 1, end, 0.0, variances[-1])] * bool(
            is_open and highs[-2] + 1 == lows[-1]
        )

    def _merge_answers(self) -> IntervalCounts:
        """Each interval that was counted, in steps, once and without the spikes."""
        values, columns = np.array(list(self.spikes)), []
        estimates = np.reshape([node.estimate() for node in self.spikes.values()], (-1, 2))
        for answer, excluded in self._answers:
            is_inside = (answer.lows[:, None] <= values) & (values < answer.highs[:, None])
            counts, variances = ((is_inside & ~np.isin(values, list(excluded))) @ estimates).T
            lows, stops = np.ceil(np.array([answer.lows, answer.highs]) / self.config.step)
            columns.append([lows, stops - 1, answer.counts - counts, answer.variances + variances])
        lows, highs, counts, variances = np.hstack(columns)
        limits, index = np.unique([lows, highs], axis=1, return_inverse=True)
        precisions = np.bincount(index, 1 / variances)
        counts = np.bincount(index, counts / variances) / precisions
        return IntervalCounts(limits[0], limits[1], counts, 1 / precisions)


def _find_neighbours(flags: Bools) -> Bools:
    return np.r_[False, flags[:-1]] | np.r_[flags[1:], False]
