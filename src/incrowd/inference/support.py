"""Noisy histograms, and which of their bins hold anyone: the first step of every range or bound.

A bin that stands alone needs ISOLATED_BIN_Z, and one next to the data needs less. For a clip, a
false positive multiplies the noise, so `Histogram.find_end` is strict. For the bins of a column it
only adds an empty bin, so `find_occupied_bins` follows a tail further.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from incrowd.arrays import Bools, Floats
from incrowd.inference.noisy_counts import PROBABLE_Z, UNDECIDED_Z, compute_z_threshold

MIN_VALUE, MAX_VALUE = 2.0**-40, 2.0**60  # a smaller magnitude counts as 0; a larger is clamped
MIN_STDDEV = 0.05  # of a count: a fraction of a person is never significant, at any ε
ISOLATED_BIN_Z = compute_z_threshold(300)  # one of hundreds of bins that noise could fill
NONEMPTY_Z = 2.5  # a smaller count is taken as 0 where only the shape of the data matters
_ADJACENT_Z = 3.8  # the threshold next to the data; it rises to ISOLATED_BIN_Z with distance
_Z_PER_OCTAVE = 0.05
_FEW_BINS = 24  # so few give fewer false positives
_SHORT_RANGE_Z = _ADJACENT_Z + 0.3  # the highest threshold among few bins
_CLUSTER_WIDTHS = (1, 2, 3, 4, 6)  # in bins
_DISTANT_RATIO = 4  # a cluster this many times the end is not part of its tail

_LENIENT_Z = UNDECIDED_Z - 0.2  # the lowest threshold at which a tail continues
_LENGTH_PENALTY = 0.4  # of a run's z-score, for each unit of the logarithm of its length
_MAX_LOG_GAP = 2.2  # in logarithms, about eightfold: noise further out cannot join a tail
_MIN_TAIL_FRACTION = 0.03  # of the people
_SPREAD_WINDOW, _MIN_SPREAD_BINS = 5, 3  # values are spread where so many neighbors are probable
# A stretch between occupied bins is a gap if it holds less than this fraction of their density,
# unless it is short and that density would not be this many standard deviations.
_GAP_FRACTION, _SHORT_GAP_BINS, _VISIBLE_GAP_Z = 0.25, 8, 6.0


@dataclass(frozen=True, eq=False)
class Histogram:
    """Noisy counts of people in the bins (low, high]. Bins of different rounds overlap."""

    lows: Floats
    highs: Floats
    counts: Floats
    stddevs: Floats
    is_integer: bool = False

    @classmethod
    def from_edges(cls, edges: Floats, counts: Floats, stddev: float, integer: bool) -> Histogram:
        stddevs = np.full(len(counts), max(stddev, MIN_STDDEV))
        return cls(edges[:-1], edges[1:], counts, stddevs, integer)

    def merge(self, other: Histogram) -> Histogram:
        columns = np.hstack([self._stack_columns(), other._stack_columns()])
        return Histogram(*columns, is_integer=self.is_integer)  # type: ignore[misc]

    def select(self, mask: Bools) -> Histogram:
        return Histogram(*self._stack_columns()[:, mask], is_integer=self.is_integer)  # type: ignore[misc]

    def is_significant(self) -> Bools:
        """Whether each bin holds anyone, by a test that allows for there being hundreds."""
        return self.counts > ISOLATED_BIN_Z * self.stddevs

    def negate(self) -> Histogram:
        """The histogram of minus the value."""
        lows, highs = -self.highs - self.is_integer, -self.lows - self.is_integer
        return Histogram(lows, highs, self.counts, self.stddevs, self.is_integer)

    def select_above(self, origin: float = 0.0) -> Histogram:
        """The histogram of the value minus `origin`, where that is positive."""
        above = self.select(self.lows >= origin)
        lows = np.maximum(above.lows - origin, 0 if self.is_integer else MIN_VALUE)
        return Histogram(lows, above.highs - origin, above.counts, above.stddevs, self.is_integer)

    def select_finest(self) -> Histogram:
        """Disjoint ascending bins: the narrowest ones, each averaged over the rounds with it."""
        bins, index = np.unique(np.c_[self.lows, self.highs], axis=0, return_inverse=True)
        precisions = np.bincount(index, self.stddevs**-2)
        counts = np.bincount(index, self.counts * self.stddevs**-2) / precisions
        lows, highs = bins.T
        contains = (lows[:, None] <= lows) & (highs <= highs[:, None])
        merged = Histogram(lows, highs, counts, precisions**-0.5, self.is_integer)
        return merged.select(contains.sum(axis=1) == 1)

    def find_end(self) -> tuple[float, float]:
        """The edge beyond which no count is significant (0 if none is), searching past gaps; and
        by how many standard deviations the best cluster well beyond it misses its threshold.
        """
        is_significant = self.is_significant()
        start = self.lows[is_significant].max(initial=0.0)
        ends = self.highs[is_significant & (self.lows == start)]
        end = float(ends.min()) if len(ends) else 0.0
        max_z = ISOLATED_BIN_Z if len(self.counts) > _FEW_BINS else _SHORT_RANGE_Z
        while len((rest := self.select(self.lows >= end)).counts):
            lows, highs, scores = rest.scan_clusters(rest.counts)
            octaves = np.log2(highs / max(end, 1)) if self.is_integer else np.inf
            octaves = np.log2(lows / end) if end else octaves
            margins = np.minimum(_ADJACENT_Z + _Z_PER_OCTAVE * octaves, max_z) - scores
            if margins.min() > 0:
                return end, float(margins[lows >= _DISTANT_RATIO * end].min(initial=math.inf))
            end = float(highs[np.argmin(margins)])
        return end, math.inf

    def scan_clusters(self, counts: Floats) -> tuple[Floats, Floats, Floats]:
        """Matched-filter z-scores of `counts` for windows of a few bins, with their edges."""
        edges = np.union1d(self.lows, self.highs)
        lows, highs = np.hstack([[edges[:-width], edges[width:]] for width in _CLUSTER_WIDTHS])
        starts, ends = np.maximum(lows[:, None], self.lows), np.minimum(highs[:, None], self.highs)
        offset = self.is_integer / 2
        templates = np.log((ends + offset) / (starts + offset)).clip(0) / self.stddevs
        norms = np.maximum(np.linalg.norm(templates, axis=1), 1e-300)
        return lows, highs, templates @ (counts / self.stddevs) / norms

    def _stack_columns(self) -> Floats:
        return np.array([self.lows, self.highs, self.counts, self.stddevs])


def find_occupied_bins(counts: Floats, sigmas: Floats, spans: Floats) -> Bools:
    """Keep the clear intervals, the tails that lead away from them, and dips between them.

    A stretch that is far emptier than both its neighbours is a gap, as between area codes.
    """
    scores = counts / sigmas
    kept = scores > ISOLATED_BIN_Z
    if not kept.any():
        kept[np.argmax(scores + np.convolve(scores, np.ones(3))[1:-1] / 2)] = True
    # A spread of values is likely to go on, unlike a flag or a code. So where noise could hide
    # a tail that matters, less evidence will do.
    probable_counts = np.convolve(scores > PROBABLE_Z, np.ones(_SPREAD_WINDOW))
    is_spread = probable_counts[_SPREAD_WINDOW // 2 :][: len(scores)] >= _MIN_SPREAD_BINS
    tail_z = _MIN_TAIL_FRACTION * counts[kept].sum() / np.median(sigmas)
    thresholds = np.where(is_spread, np.clip(tail_z, _LENIENT_Z, PROBABLE_Z), PROBABLE_Z)
    for left, right in pairwise([-1, *np.flatnonzero(kept), len(kept)]):
        between = slice(left + 1, right)
        if right == left + 1:
            continue
        if left >= 0 and right < len(kept):
            density = min(counts[end] / spans[end] for end in (left, right))
            expected, noise = density * spans[between].sum(), np.linalg.norm(sigmas[between])
            is_hidden = right - left < _SHORT_GAP_BINS and expected < _VISIBLE_GAP_Z * noise
            if is_hidden or counts[between].sum() > max(_GAP_FRACTION * expected, 0):
                kept[between] = True
        if left >= 0:
            length = _count_tail_bins(scores[between], spans[between], thresholds[left])
            kept[left + 1 : left + 1 + length] = True
        if right < len(kept):
            length = _count_tail_bins(
                scores[between][::-1], spans[between][::-1], thresholds[right]
            )
            kept[right - length : right] = True
    return kept


def _count_tail_bins(scores: Floats, spans: Floats, threshold: float) -> int:
    """How many of the first intervals hold, alone or a few together, clearly more than noise."""
    length = 0
    while length < len(scores):
        sizes = np.arange(
            1, max(1, int(np.searchsorted(np.cumsum(spans[length:]), _MAX_LOG_GAP))) + 1
        )
        totals = np.cumsum(scores[length : length + len(sizes)])
        evidence = totals / np.sqrt(sizes) - _LENGTH_PENALTY * np.log(sizes)
        if evidence.max() <= threshold:
            break
        length, threshold = length + int(np.argmax(evidence > threshold)) + 1, PROBABLE_Z
    return length
