"""From a noisy histogram to the levels that a synthesizer works with."""

from dataclasses import astuple, replace

import numpy as np

from incrowd.arrays import Floats, Ints, compute_nested_merges, compute_rank_scores
from incrowd.inference.density import IntervalCounts, fit_density, sharpen_ends
from incrowd.inference.histograms import AdaptiveHistogram
from incrowd.inference.interval_tree import log_spaced, to_log
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, OneWayMarginal, is_significant
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins
from incrowd.spec.patterns import Pattern
from incrowd.spec.schema import ColumnSchema

MAX_LEVELS = 32  # but a list of values, such as prices or codes, has a level for each
_CELL_COUNT, _PARTS_RANGE = 100, (2, 8)  # intervals are cut into parts, to follow the density
_FEW_VALUES = 8  # single values that need no smoothing, nor levels beyond MAX_LEVELS
_PARTS_PER_SPAN, _MAX_SPAN_PARTS = 4, 12  # a wide interval has more parts
_MIN_INITIAL_Z = 1 / 8  # an initial count, in standard deviations of its noise
_MIN_COUNT = 1e-6
_MIN_END_COUNT = 0.5  # people: outermost cells with fewer are left out
_MAX_SPILL_RATIO, _MAX_SPILL_FRACTION = 0.35, 0.05  # of a cap's people; of those in no spike
_MIN_LIST_FRACTION = 0.6  # of the people, in spikes that are not adjacent steps


def make_bins(
    name: str,
    column_format: ColumnFormat,
    histogram: AdaptiveHistogram,
    declared: ColumnSchema,
    pattern: Pattern | None = None,
) -> tuple[Bins, OneWayMarginal]:
    has_missing = histogram.has_missing if declared.missing is None else declared.missing
    missing = np.array([[histogram.missing], [histogram.missing_variance]])[:, : int(has_missing)]
    spikes, spike_counts = histogram.spikes, histogram.spike_counts.clip(_MIN_COUNT)
    min_count = SIGNIFICANT_Z * np.sqrt(histogram.variances.min(initial=np.inf))
    if has_missing and not len(spikes) and histogram.counts.sum() < min_count:
        return Bins(name, column_format, (), (), (), (), has_missing), OneWayMarginal(*missing)

    cells = _smooth_intervals(histogram, pattern, column_format.is_temporal)
    slices = np.c_[
        _exclude_values(cells, spikes, pattern),
        [spikes, spikes, spike_counts, histogram.spike_variances],
    ]
    lows, highs, counts, variances = _end_at_spikes(slices[:, np.argsort(slices[0])], spikes)
    is_list = spike_counts.sum() > _MIN_LIST_FRACTION * counts.sum()
    if is_list and len(spikes) > _FEW_VALUES and np.ptp(spikes) > 2 * len(spikes):
        is_spike = np.isin(lows, spikes)
        levels = np.cumsum(np.r_[False, is_spike[1:] | is_spike[:-1]])
    else:
        size = min(len(counts), len(histogram.counts) + len(spikes), MAX_LEVELS)
        levels = np.array(compute_nested_merges(counts, compute_rank_scores(counts), [size])[size])
    margin = np.c_[[np.bincount(levels, counts), np.bincount(levels, variances)], missing]
    starts, ends, shares = (tuple(array.tolist()) for array in (lows, highs, counts / counts.sum()))
    bins = Bins(
        name, column_format, starts, ends, shares, tuple(levels.tolist()), has_missing, pattern
    )
    return bins, OneWayMarginal(*margin)


def _end_at_spikes(slices: Floats, spikes: Floats) -> Floats:
    """Without the slices beyond an outermost spike, if they are only the fit's spill over a cap."""
    for direction in (1, -1) if len(spikes) else ():
        lows, highs, counts, variances = slices
        spike = spikes[::direction][-1]
        is_beyond = direction * (lows - spike) > 0
        total, stddev = counts[is_beyond].sum(), np.sqrt(variances[is_beyond].sum())
        is_spill = not np.any(is_beyond & (lows == highs) & is_significant(counts, variances**0.5))
        max_total = min(
            _MAX_SPILL_RATIO * counts[lows == spike].sum(),
            _MAX_SPILL_FRACTION * counts[lows < highs].sum(),
            (SIGNIFICANT_Z + 1) * stddev,
        )
        if is_spill and total < max_total:
            slices = slices[:, ~is_beyond]
    return slices


def _measure_intervals(lows: Floats, highs: Floats, pattern: Pattern | None) -> Floats:
    return (pattern.measure(lows, highs) if pattern else highs - lows + 1).clip(1e-12)


def _smooth_intervals(
    histogram: AdaptiveHistogram, pattern: Pattern | None, ends_abruptly: bool
) -> IntervalCounts:
    """Finer cells than the histogram's intervals, with the counts of a smooth density."""
    counts, variances = histogram.counts.clip(_MIN_COUNT), histogram.variances
    if np.all(histogram.lows == histogram.highs) and len(counts) < _FEW_VALUES:
        return IntervalCounts(histogram.lows, histogram.highs, counts, variances)
    lows, highs, groups = _split_intervals(histogram.lows, histogram.highs)
    measures = _measure_intervals(lows, highs, pattern)
    on_grid = histogram.spikes[histogram.spikes % 1 == 0]
    taken = np.r_[0, np.cumsum(_measure_intervals(on_grid, on_grid, pattern))]
    taken = taken[np.searchsorted(on_grid, highs, "right")] - taken[np.searchsorted(on_grid, lows)]
    measures = np.maximum(measures - taken, 1e-6 * measures)

    def apportion(totals: Floats, weights: Floats) -> Floats:
        return totals[groups] * weights / np.bincount(groups, weights)[groups]

    fitted = apportion(counts, measures / (1 + np.abs(lows + highs)))
    if len(counts) > 1:
        initial = apportion(np.maximum(counts, _MIN_INITIAL_Z * np.sqrt(variances)), fitted)
        cells = IntervalCounts(lows, highs, initial, variances[groups])
        fitted = fit_density(cells, measures, groups, histogram.observed) + 1e-12
        # The release follows these people, and not the population that they are a sample of.
        totals = np.bincount(groups, fitted)
        fitted = apportion(totals + (counts - totals) * totals / (totals + variances), fitted)
        cells = sharpen_ends(
            replace(cells, counts=fitted), measures, groups, histogram.observed, ends_abruptly
        )
        lows, highs, fitted = cells.lows, cells.highs, cells.counts + 1e-12
    cumulative = np.cumsum(fitted)
    is_kept = np.minimum(cumulative, cumulative[-1] - cumulative + fitted) > _MIN_END_COUNT
    is_kept |= (fitted == fitted.max()) | (histogram.lows == histogram.highs)[groups]
    is_kept &= lows <= highs
    cells = IntervalCounts(lows, highs, fitted.clip(_MIN_COUNT), apportion(variances, fitted))
    return IntervalCounts(*(array[is_kept] for array in astuple(cells)))


def _split_intervals(lows: Floats, highs: Floats) -> tuple[Floats, Floats, Ints]:
    """The parts' limits, and the index of each part's interval."""
    parts = np.full(len(lows), np.clip(_CELL_COUNT // len(lows), *_PARTS_RANGE))
    parts = np.maximum(
        parts, np.minimum(_PARTS_PER_SPAN * (to_log(highs) - to_log(lows)), _MAX_SPAN_PARTS)
    ).astype(int)
    parts[[0, -1]] = np.maximum(parts[[0, -1]], _PARTS_RANGE[1])
    starts = list(map(log_spaced, lows, highs, parts, strict=True))
    ends = [np.r_[start[1:] - 1, high] for start, high in zip(starts, highs, strict=True)]
    groups = np.repeat(np.arange(len(lows)), list(map(len, starts)))
    return np.concatenate(starts), np.concatenate(ends), groups


def _exclude_values(cells: IntervalCounts, values: Floats, pattern: Pattern | None) -> Floats:
    """Rows of lows, highs, counts and variances, with the cells split around the `values`."""
    slices = [np.empty((4, 0))]
    for low, high, count, variance in zip(*astuple(cells), strict=True):
        inside = values[(values >= low) & (values <= high)]
        lows, highs = np.r_[low, np.floor(inside) + 1], np.r_[np.ceil(inside) - 1, high]
        lows, highs = lows[lows <= highs], highs[lows <= highs]
        measures = _measure_intervals(lows, highs, pattern)
        slices.append(
            np.array([lows, highs, *np.outer([count, variance], measures / measures.sum())])
        )
    return np.hstack(slices)
