"""Rare spikes at a column's ends: top codes such as 250,000, and sentinels such as 9999 or -99.

They are too rare for partition selection, but come from a short public list, and few rows have
one. So a single count serves all columns, at a threshold half as high.
"""

from collections.abc import Collection, Sequence

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.histograms import HistogramTree
from incrowd.inference.noisy_counts import PROBABLE_Z, compute_z_threshold, is_significant
from incrowd.inference.session import Session
from incrowd.inference.spikes import PURPOSE
from incrowd.spec.column_formats import MAX_DECIMALS
from incrowd.spec.expressions import call, constant, cut, lookup, where
from incrowd.spec.queries import Axis, Count

_ROUND_MANTISSAS = (1, 1.5, 2, 2.5, 3, 5)
_TAIL_FRACTION = 0.03  # of the people: a top code is in this tail, or beyond it
_MAX_EXTENSION = 300  # times the start of the tail; a sentinel may be further out
_SENTINELS = (-1.0, -9.0, -99.0, -999.0, -9999.0)
_FAR_SENTINEL_COUNT = 4
_MAX_DIGITS = 10
_SCREEN_FRACTION = 0.45  # of the budget; the rest confirms what stands out
_SENTINEL_Z = 2.3  # to confirm a run of nines, which is likelier than a round number
_NOISE_RANGE = (0.0002, 0.006)  # of the people: less is not needed, and more would find nothing

type Candidate = tuple[HistogramTree, float]


def find_top_codes(
    session: Session, trees: Collection[HistogramTree], people: float, rho: float
) -> None:
    """Adds them to the trees as spikes. Spends at most `rho`."""
    max_rho, min_rho = (0.5 / (noise * people) ** 2 / _SCREEN_FRACTION for noise in _NOISE_RANGE)
    listed = [(tree, *entry) for tree in trees for entry in _list_candidates(tree).items()]
    if rho < min_rho or not listed:
        return
    rho, candidates = min(rho, max_rho), [(tree, value) for tree, value, _ in listed]
    request = _make_query(candidates), _SCREEN_FRACTION * rho
    [first] = session.measure([request], PURPOSE)
    z_thresholds = np.array([z_threshold for *_, z_threshold in listed])
    indices = np.flatnonzero(is_significant(first.values, first.sigma, z_thresholds))
    if not len(indices):
        return
    request = _make_query([candidates[i] for i in indices]), (1 - _SCREEN_FRACTION) * rho
    [second] = session.measure([request], PURPOSE)
    variance = 1 / (first.sigma**-2 + second.sigma**-2)
    counts = (first.values[indices] / first.sigma**2 + second.values / second.sigma**2) * variance
    for index, count in zip(indices, counts, strict=True):
        if is_significant(count, variance**0.5, compute_z_threshold(len(candidates) // 10 + 1)):
            tree, value = candidates[index]
            tree.insert_spike(value, count, variance)


def _list_candidates(tree: HistogramTree) -> dict[float, float]:
    """Ascending values, each with the z-score at which it is worth a second count."""
    low, start, high = tree.compute_quantiles([0, 1 - _TAIL_FRACTION, 1])
    powers = 10.0 ** np.arange(1, _MAX_DIGITS)
    rounds = np.outer(powers, _ROUND_MANTISSAS).ravel()
    nines: Floats = np.r_[powers - 1, powers - min(tree.config.step, 1)].round(MAX_DECIMALS)
    candidates = dict.fromkeys(
        rounds[(rounds >= start) & (rounds < _MAX_EXTENSION * high)], PROBABLE_Z
    )
    candidates |= dict.fromkeys(
        nines[(nines >= start) & (nines < _MAX_EXTENSION * high)], _SENTINEL_Z
    )
    candidates |= dict.fromkeys(
        nines[nines >= _MAX_EXTENSION * high][:_FAR_SENTINEL_COUNT], PROBABLE_Z
    )
    candidates |= {value: PROBABLE_Z for value in _SENTINELS if value < low}
    minimum, maximum = tree.config.limits
    return {
        float(value): z_threshold
        for value, z_threshold in sorted(candidates.items())
        if minimum <= value <= maximum and not tree.is_resolved(value)
    }


def _make_query(candidates: Sequence[Candidate]) -> Count:
    """A row counts for the last column in which it has a candidate."""
    code, offset = constant(-1), 0
    for tree in dict.fromkeys(tree for tree, _ in candidates):
        values = [value for owner, value in candidates if owner is tree]
        index = cut(tree.key, values) - 1
        own = where(lookup(index, values).equals(tree.key), index + offset, -1)
        code, offset = call("maximum", code, own), offset + len(values)
    return Count((Axis(code, offset),))
