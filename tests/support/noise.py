"""Noise sources for tests. The product itself has no way to seed its noise."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import Budget
from incrowd.core.session import PrivateSession
from incrowd.io.table import Table


class SeededNoise:
    """Repeatable and quick, with the same distributions as the exact samplers but for rounding."""

    def __init__(self, seed=0):
        self._rng = np.random.default_rng(seed)

    def gaussian(self, exact, scale):
        return exact + np.rint(self._rng.normal(0, scale, len(exact))).astype(np.int64)

    def survivors(self, exact, scale, threshold):
        noisy = self.gaussian(np.fromiter(exact.values(), np.int64), scale)
        return {
            key: int(count) for key, count in zip(exact, noisy, strict=True) if count >= threshold
        }

    def best(self, scores, scale):
        return int(np.argmax(scores + self._rng.gumbel(0, scale, len(scores))))

    def seed(self):
        return int(self._rng.integers(2**63))


@contextmanager
def using_noise(noise):
    """Hand `noise` to the private session of every job that runs in the block."""
    with mock.patch("incrowd.commands.runner.ExactNoise", lambda: noise):
        yield noise


def seeded(seed=0):
    return using_noise(SeededNoise(seed))


def make_session(frame, epsilon=1.0, delta=1e-6, person=None, seed=0, noise=None):
    backend = LocalBackend(Table.of(frame), person)
    return PrivateSession(backend, Budget(epsilon, delta), noise or SeededNoise(seed))
