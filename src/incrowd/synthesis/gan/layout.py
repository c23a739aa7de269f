"""The features that represent an example's levels. They come from noisy shares, so are public.

A column has a few features, as noise grows with their number and not with the number of levels.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from incrowd.arrays import Bools, Floats, Ints
from incrowd.spec.encodings import Bins, Encoding

_MAX_COSINES, _MAX_INDICATORS = 6, 24  # of a numeric and of a categorical column
_MAX_SCORE = 3.0
_RARE_SHARE = 1 / 8  # rarer levels are attenuated, or a few rows would dominate the gradients


@dataclass(frozen=True)
class GeneratorConfig:
    """Every constant that stored weights depend on. A stage has the fields of `layers.Stage`."""

    dense_stages: tuple[tuple[int, ...], ...]
    conv_stages: tuple[tuple[int, ...], ...]
    person_noise_size: int
    period_noise_size: int
    time_feature_count: int
    gain_rate: float
    max_logit: float
    negative_slope: float  # of the leaky ReLU
    bias_input: float
    stddev_floor: float  # added to each feature's standard deviation, as a fraction of the largest


@dataclass(frozen=True, eq=False)
class ColumnFeatures:
    """`features` has a row for each level, and averages 0 over `shares`."""

    shares: Floats
    features: Floats
    is_fixed: bool = False  # the same in all of a person's periods


@dataclass(frozen=True, eq=False)
class ExampleLayout:
    """An example is a periods-by-columns matrix of levels.

    In a panel the first column tells whether the person has a row in the period (level 0) or
    not, and `presence` is the share of people who do in each period.
    """

    columns: tuple[ColumnFeatures, ...]
    architecture: str
    config: GeneratorConfig
    presence: Floats | None = None

    @property
    def is_panel(self) -> bool:
        return self.presence is not None

    @property
    def period_count(self) -> int:
        return 1 if self.presence is None else len(self.presence)

    @cached_property
    def level_columns(self) -> Ints:
        """With all columns' levels concatenated, the column of each."""
        return np.repeat(np.arange(len(self.columns)), [len(c.shares) for c in self.columns])

    @cached_property
    def level_codes(self) -> Ints:
        return np.concatenate([np.arange(len(c.shares)) for c in self.columns])

    @cached_property
    def feature_columns(self) -> Ints:
        return np.repeat(np.arange(len(self.columns)), [c.features.shape[1] for c in self.columns])

    @cached_property
    def membership(self) -> Floats:
        """Levels by columns: 1 where the level is the column's."""
        return np.eye(len(self.columns), dtype=np.float32)[self.level_columns]

    @cached_property
    def embedding(self) -> Floats:
        """Levels by features, scaled so that a row's features have a norm of about 1."""
        matrix = np.zeros((len(self.level_columns), len(self.feature_columns)), np.float32)
        is_same_column = self.level_columns[:, None] == self.feature_columns
        matrix[is_same_column] = np.concatenate([c.features.ravel() for c in self.columns])
        return matrix / np.sqrt(self.shares.mean(0) @ np.square(matrix).sum(1) + 1e-12)

    @cached_property
    def directions(self) -> Floats:
        """Features by levels: how each of the generator's outputs changes the levels' logits."""
        stddevs = np.sqrt(self.shares.mean(0) @ np.square(self.embedding))
        return (self.embedding / (stddevs + self.config.stddev_floor * stddevs.max() + 1e-12)).T

    @cached_property
    def shares(self) -> Floats:
        """Periods by levels: the targets of the generator's one-way marginals."""
        shares = np.tile(np.concatenate([c.shares for c in self.columns]), (self.period_count, 1))
        if self.presence is not None:
            shares[:, :2] = np.column_stack([self.presence, 1 - self.presence])
        return shares.astype(np.float32)

    @cached_property
    def is_fixed(self) -> Bools:
        return np.array([column.is_fixed for column in self.columns])

    @cached_property
    def time_features(self) -> Floats:
        """Periods by cosines of increasing frequency."""
        phases = np.pi * (np.arange(self.period_count) + 0.5) / self.period_count
        frequencies = np.arange(1, self.config.time_feature_count + 1)
        return (2**0.5 * np.cos(np.outer(phases, frequencies))).astype(np.float32)


def build_features(encoding: Encoding | None, shares: Floats, max_features: int) -> Floats:
    """Levels by features. Without an `encoding`, the levels are categories."""
    if isinstance(encoding, Bins) and encoding.ordered_size > 1:
        features = _build_cosines(shares, encoding.means)
    else:
        features = _build_indicators(shares)
    return features[:, :max_features] * np.clip((1 - shares.max()) / _RARE_SHARE, 0, 1) ** 0.5


def _build_indicators(shares: Floats) -> Floats:
    """One for each common level, scaled halfway to unit variance."""
    common = np.argsort(-shares, kind="stable")[: _MAX_INDICATORS if len(shares) > 2 else 1]
    centered = (np.arange(len(shares))[:, None] == common) - shares[common]
    features = centered / (shares @ centered**2 + 1e-3) ** 0.25
    # A column's variance grows with its perplexity, but slowly, so that it dominates no other.
    variance = max(float(np.exp(-shares @ np.log(shares + 1e-12))) - 1, 1) ** 0.5
    return features * np.sqrt(variance / (shares @ np.square(features).sum(1) + 1e-9))


def _build_cosines(shares: Floats, means: Floats) -> Floats:
    """An indicator for missing, then orthogonal cosines of the rank, with decreasing amplitude."""
    ordered_size, levels = len(means), np.arange(len(shares))[:, None]
    weights = (shares[:ordered_size] + 1e-9) / (shares[:ordered_size] + 1e-9).sum()
    degrees = np.arange(1, min(ordered_size - 1, _MAX_COSINES) + 1)
    cosines = np.cos(np.pi * np.outer(np.cumsum(weights) - weights / 2, degrees))
    # Ranks compress a long tail, which dominates regressions, so the first feature is half value.
    scores = (means - weights @ means) / (np.abs(means).max() + 1e-300)
    scores /= np.sqrt(2 * weights @ scores**2 + 1e-300)
    cosines[:, 0] -= scores.clip(-_MAX_SCORE, _MAX_SCORE)
    is_missing = levels == np.arange(ordered_size, len(shares))
    raw = np.column_stack(
        [levels >= 0, is_missing, np.resize(cosines, (len(shares), len(degrees)))]
    )
    root = np.sqrt(shares + 1e-3 / len(shares))[:, None]
    basis = np.linalg.qr(raw * root)[0][:, 1:] / root
    missing_amplitude = np.minimum(1, shares[ordered_size:] / _RARE_SHARE) ** 0.5
    return (basis - shares @ basis) * np.r_[missing_amplitude, 1 / degrees]
