"""One more look at the ranges that the histograms take to be empty: thin tails and rare flags."""

from collections.abc import Collection

import numpy as np

from incrowd.inference.frequent_values import count_sparse_indicators
from incrowd.inference.histograms import HistogramTree
from incrowd.inference.session import Session

_MIN_HIDDEN_FRACTION = 0.0005  # of the people: noise that hides fewer is not worth a query
_HIDDEN_Z = 1.0  # the people that an empty range is expected to hide
_CLIPPING_ERROR = 0.25  # of a count


def probe_gaps(
    session: Session, trees: Collection[HistogramTree], people: float, rho: float
) -> None:
    """Spends `rho` or nothing."""
    gaps = [
        (tree, gap)
        for tree in trees
        for gap in tree.list_gaps()
        if gap.stddev > _MIN_HIDDEN_FRACTION * people
    ]
    stddevs = [gap.stddev for _, gap in gaps]
    mean_count = _HIDDEN_Z * sum(stddevs) / people
    if not gaps or (1 + mean_count) / (2 * rho) > (2 * np.median(stddevs)) ** 2:
        return
    indicators = [tree.select_leaves(gap.indices) for tree, gap in gaps]
    noisy = count_sparse_indicators(session, indicators, mean_count, rho, "single columns")
    errors = np.hypot(noisy.sigma, _CLIPPING_ERROR * (noisy.values - 2 * noisy.sigma).clip(0))
    for (tree, gap), count, stddev in zip(gaps, noisy.values, errors, strict=True):
        tree.observe_gap(gap, count, stddev)
