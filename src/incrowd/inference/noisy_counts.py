"""Noisy counts: the one definition of significance, and the budget that a precision costs."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import overload

import numpy as np

from incrowd.arrays import Bools, Floats

# Thresholds, in standard deviations of the noise.
UNDECIDED_Z = 2.0  # a smaller count is taken as 0; a larger one is worth another measurement
PROBABLE_Z = 3.0  # suffices for a bin that other evidence suggests is non-empty
SIGNIFICANT_Z = 4.0  # for a single test; `compute_z_threshold` corrects it for several
FALSE_POSITIVE_RATE = NormalDist().cdf(-SIGNIFICANT_Z)


@dataclass(frozen=True)
class OneWayMarginal:
    counts: Floats
    variances: Floats
    # From a measured mean: weights with which the true counts add up to 0, with variance 1.
    contrast: Floats | None = None


def compute_z_threshold(bin_count: int) -> float:
    """Bonferroni's z-score, which any of `bin_count` empty bins passes at FALSE_POSITIVE_RATE.

    It is 4 for one bin, 4.5 for 10 and 5.2 for 300.
    """
    return -NormalDist().inv_cdf(FALSE_POSITIVE_RATE / bin_count)


@overload
def is_significant(count: float, stddev: float, z_threshold: float = ...) -> bool: ...
@overload
def is_significant(
    count: Floats, stddev: Floats | float, z_threshold: Floats | float = ...
) -> Bools: ...
def is_significant(
    count: Floats | float, stddev: Floats | float, z_threshold: Floats | float = SIGNIFICANT_Z
) -> Bools | bool:
    """Whether a noisy count shows a non-empty bin. Half a person never does, at any ε."""
    return count > z_threshold * stddev + 0.5


def allocate_budget(rho: float, count: float, stddev: float, max_fraction: float) -> float:
    """The ρ that puts noise of `stddev` on `count` histograms, at most `max_fraction` of `rho`.

    A large population still spends a twentieth of that maximum, which resolves finer detail.
    """
    return float(np.clip(count / (2 * stddev**2), rho * max_fraction / 20, rho * max_fraction))
