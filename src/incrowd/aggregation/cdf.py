"""The posterior of one cell's cumulative counts, given noisy answers. Nothing here reads a row."""

from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.noisy_counts import PROBABLE_Z
from incrowd.inference.support import MAX_VALUE, MIN_VALUE, Histogram

_UNSEEN_SHARE = 0.03  # of the scale, for the values at which the pooled histogram shows nobody
_UNSEEN_DECAY = 0.7  # of that share's density, for each octave from the nearest seen value
_SURPRISE_Z = 1.5  # a larger residual widens the prior at its threshold
_CONCENTRATION = 8.0  # of the Dirichlet prior on how a bin's count splits


@dataclass(frozen=True, eq=False)
class RankScale:
    """A strictly increasing map from values to [0, 1]: about the pooled distribution function.

    Thresholds are chosen and interpolated on this scale, on which skewed data is nearly uniform.
    """

    values: Floats
    positions: Floats
    step: float  # between the column's neighboring values
    has_negatives: bool

    @classmethod
    def from_histogram(cls, histogram: Histogram, step: float) -> RankScale:
        bins = histogram.select_finest()
        is_seen = bins.counts > PROBABLE_Z * bins.stddevs
        is_near = np.convolve(is_seen, np.ones(3))[1:-1] > 0
        # Bins of the whole range give noise many chances to look like a lone cluster.
        is_seen &= (np.convolve(is_seen, np.ones(3))[1:-1] > 1) | bins.is_significant()
        counts = np.where(is_near & (np.convolve(is_seen, np.ones(3))[1:-1] > 0), bins.counts, 0.0)
        edges = np.r_[bins.lows[0], bins.highs].clip(-MAX_VALUE, MAX_VALUE)
        if bins.is_integer:
            edges = edges + 0.5
        else:  # the bin of 0 is one step wide, as every value's is
            edges = np.where(np.abs(edges) <= MIN_VALUE, np.sign(edges) * step / 2, edges)
            edges = np.where(np.abs(edges) < step / 2, np.sign(edges) * step / 2, edges)
        values, indices = np.unique(edges, return_inverse=True)
        counts = np.bincount(indices[:-1], counts.clip(0), len(values))[:-1]
        octaves = np.arcsinh(values / step) / np.log(2)
        middles = (octaves[1:] + octaves[:-1]) / 2
        distances = np.abs(middles[:, None] - middles[counts > 0]).min(axis=1, initial=60)
        unseen = np.diff(octaves) * _UNSEEN_DECAY**distances
        masses = counts / max(counts.sum(), 1e-9) + _UNSEEN_SHARE * unseen / unseen.sum()
        positions = np.r_[0, np.cumsum(masses)] / masses.sum()
        return cls(values, positions, step, bool(counts[values[1:] < 0].any()))

    def to_positions(self, values: Floats) -> Floats:
        return np.interp(values, self.values, self.positions)

    def to_values(self, positions: Floats | float) -> Floats:
        return np.asarray(np.interp(positions, self.positions, self.values))

    def to_thresholds(self, positions: Floats) -> Floats:
        """The nearest points midway between two of the column's values."""
        return (np.floor(self.to_values(positions) / self.step) + 0.5) * self.step


class CumulativeCounts:
    """A Gaussian over the counts below each of `thresholds`, from -inf to inf: a Kalman filter."""

    def __init__(self, scale: RankScale, thresholds: Floats, counts: Floats, covariance: Floats):
        """`counts` and `covariance` are those of the bins that `thresholds` separate."""
        self.scale, self.thresholds = scale, np.r_[-np.inf, thresholds, np.inf]
        self.positions = scale.to_positions(self.thresholds)
        accumulate = np.tri(len(counts) + 1, len(counts), -1)
        self.means, self.covariance = accumulate @ counts, accumulate @ covariance @ accumulate.T

    def observe(self, thresholds: Floats, levels: Floats, scores: Floats, variance: float) -> None:
        """Each score is the count below its threshold, less its level times the whole count."""
        for threshold in thresholds:
            self._insert(threshold)
        indices = np.searchsorted(self.thresholds, thresholds)
        design = np.eye(len(self.means))[indices]
        design[:, -1] -= levels
        residuals = scores - design @ self.means
        # A value that many rows share is far more surprising than a Gaussian prior allows for.
        expected = ((design @ self.covariance) * design).sum(axis=1) + variance
        self.covariance[indices, indices] += (residuals**2 - _SURPRISE_Z**2 * expected).clip(0)
        cross = design @ self.covariance
        gains = np.linalg.solve(cross @ design.T + variance * np.eye(len(scores)), cross).T
        self.means = self.means + gains @ residuals
        self.covariance = self.covariance - gains @ cross

    def compute_scores(self, level: float) -> tuple[Floats, Floats]:
        """The mean and the variance of the score at each threshold."""
        covariance = self.covariance
        variances = (
            covariance.diagonal() - 2 * level * covariance[-1] + level**2 * covariance[-1, -1]
        )
        return self.means - level * self.means[-1], variances.clip(0)

    def find_root(self, scores: Floats) -> tuple[int, float]:
        """Where a monotone fit of `scores` reaches 0: the index of that bin, and the position."""
        fit = (np.maximum.accumulate(scores) + np.minimum.accumulate(scores[::-1])[::-1]) / 2
        index = min(max(int(fit.searchsorted(0.0)), 1), len(fit) - 1) - 1
        fraction = min(max(-fit[index], 0.0) / max(fit[index + 1] - fit[index], 1e-300), 1.0)
        low, high = self.positions[index : index + 2]
        return index, float(low + fraction * (high - low))

    def _insert(self, threshold: float) -> None:
        index = int(np.searchsorted(self.thresholds, threshold))
        if self.thresholds[index] == threshold:
            return
        position, size = float(self.scale.to_positions(np.array(threshold))), len(self.means)
        low, high = self.positions[index - 1 : index + 1]
        fraction = (position - low) / (high - low) if high > low else 0.5
        difference = np.zeros(size)
        difference[index - 1 : index + 1] = -1, 1
        square = (difference @ self.means) ** 2 + difference @ self.covariance @ difference
        transform = np.eye(size).repeat(1 + (difference < 0), axis=0)
        transform[index] += fraction * difference
        self.means = transform @ self.means
        self.covariance = transform @ self.covariance @ transform.T
        self.covariance[index, index] += fraction * (1 - fraction) * square / (1 + _CONCENTRATION)
        self.thresholds = np.insert(self.thresholds, index, threshold)
        self.positions = np.insert(self.positions, index, position)
