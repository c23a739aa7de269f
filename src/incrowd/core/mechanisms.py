"""The only source of randomness in a private job."""

import secrets
from typing import Protocol

import numpy as np
from opendp import domains, measurements, measures, metrics
from opendp.mod import enable_features

from incrowd.arrays import Ints


class Noise(Protocol):
    def gaussian(self, exact: Ints, scale: float) -> Ints:
        """Add a discrete Gaussian draw to each entry of a vector."""

    def survivors(self, exact: dict[str, int], scale: float, threshold: int) -> dict[str, int]:
        """The keys whose counts reach `threshold` after Gaussian noise, with those noisy counts."""

    def best(self, scores: Ints, scale: float) -> int:
        """An index, drawn with probability proportional to exp(score / scale)."""

    def seed(self) -> int:
        """256 fresh bits, for a generator of other randomness."""


class ExactNoise:
    """OpenDP's samplers: exact arithmetic on the operating system's random bits, and no seed."""

    def __init__(self) -> None:
        enable_features("contrib")
        self._vectors = domains.vector_domain(domains.atom_domain(T="i64"))

    def gaussian(self, exact: Ints, scale: float) -> Ints:
        add = measurements.make_gaussian(self._vectors, metrics.l2_distance(T="i64"), scale)
        return np.array(add(np.array(exact, np.int64)), np.int64)

    def survivors(self, exact: dict[str, int], scale: float, threshold: int) -> dict[str, int]:
        noisy = self.gaussian(np.fromiter(exact.values(), np.int64), scale) if exact else ()
        return {
            key: int(count) for key, count in zip(exact, noisy, strict=True) if count >= threshold
        }

    def best(self, scores: Ints, scale: float) -> int:
        distance, measure = metrics.linf_distance(T="i64"), measures.zero_concentrated_divergence()
        pick = measurements.make_noisy_max(self._vectors, distance, measure, scale)
        return int(pick(np.array(scores, np.int64)))

    def seed(self) -> int:
        return secrets.randbits(256)
