"""Record and replay, extended to DP-SGD, which draws its own batches and noise.

Every batch holds everyone, so that the neighbour's added person takes part in each step. The
neighbour gets the recorded noisy sums, and its exact sums must be within the clipping norm.
"""

import itertools
from unittest import mock

import numpy as np

from incrowd.core.dpsgd import PrivateGradients
from support.replay import Leak, assert_private


def assert_private_training(job, table, *neighbours):
    """As `assert_private`, for a job whose people each have one example."""
    tape, costs = [], []
    release = PrivateGradients._release

    def wrapper(data):
        replay, cost = iter(tape), [0.0]

        def draw(self):
            cost[0] = 0.0
            return self._examples

        def answer(self, weights, sums, sigma):
            exact = np.concatenate([sum(np.ravel(s[name]) for s in sums) for name in weights])
            if data is table:
                tape.append((exact, sigma, release(self, weights, sums, sigma)))
                return tape[-1][2]
            before, old_sigma, noisy = next(replay)
            cost[0] += np.sum((exact - before) ** 2) * (self.sigma / sigma) ** 2
            costs.append(cost[0])
            if sigma != old_sigma or not cost[0] <= 1:
                raise Leak(f"one person moved a step by {cost[0] ** 0.5:g} clipping norms")
            return noisy

        clock = mock.Mock(monotonic=itertools.count().__next__)  # run time is not protected
        with (
            mock.patch.multiple(PrivateGradients, _draw_batch=draw, _release=answer),
            mock.patch("incrowd.synthesis.gan.training.time", clock),
        ):
            return job(data)

    outputs = assert_private(wrapper, table, *neighbours)
    assert max(costs) > 0.5, "the added person never reached the gradients"
    return outputs
