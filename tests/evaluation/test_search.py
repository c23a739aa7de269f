import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from incrowd.evaluation.attacks.search import PointBlocks, find_neighbours


@given(
    st.integers(0, 99),
    st.sampled_from([3, 40, 1024, 2500]),
    st.sampled_from([0.05, 0.5, 2]),
    st.sampled_from([1, 3]),
)
def test_search_agrees_with_brute_force(seed, count, bandwidth, blocks):
    rng = np.random.default_rng(seed)
    targets, rows = (rng.normal(size=(3, n)).round(1).astype(np.float32) for n in (7, count))
    rarity, caps = rng.random((3, 7), np.float32), np.float32([2, 9, 9])
    owners = (np.arange(7), np.arange(count)) if blocks == 1 else None
    numbered = np.vstack([rows, np.arange(count, dtype=np.float32)])
    points = PointBlocks(np.array_split(numbered, blocks, axis=1))
    result = find_neighbours(targets, rarity, caps, points, [0, 1, 2], bandwidth, owners)

    differences = targets[:, :, None].astype(float) - rows[:, None, :]
    excluded = np.where((np.arange(7)[:, None] == np.arange(count)) & (blocks == 1), np.inf, 0)
    distances = np.minimum(differences**2, caps[:, None, None]).sum(0) + excluded
    mismatches = ((differences != 0) * (rarity / rarity.sum(0))[:, :, None]).sum(0) + excluded
    density = logsumexp(-distances / 2 / bandwidth**2, 1) - np.log(np.isfinite(excluded).sum(1))
    for measured, expected in (
        (result.distance, distances),
        (distances[range(7), result.nearest[3].astype(int)], distances),
        (result.mismatch, mismatches),
        (mismatches[range(7), result.best_match[3].astype(int)], mismatches),
    ):
        assert measured == pytest.approx(expected.min(1), abs=1e-4)
    assert result.log_density == pytest.approx(density, abs=0.02)
