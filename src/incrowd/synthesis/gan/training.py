"""Adversarial training. It sees real examples only as the sums of gradients that it is given."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax

from incrowd import progress
from incrowd.arrays import Ints
from incrowd.core.dpsgd import GradientStep, PrivateGradients, Score, sum_clipped_gradients
from incrowd.errors import Refusal
from incrowd.synthesis.gan import discriminator, generator
from incrowd.synthesis.gan.layers import Array, Weights, bind_weights, initialize_weights
from incrowd.synthesis.gan.layout import ExampleLayout
from incrowd.synthesis.gan.schedule import DISCRIMINATOR_STEPS, PAIRS_SHARE

_LEARNING_RATE = 0.06
_AVERAGED_FRACTION = 0.2  # the last part of training, over which the weights are averaged
_SYNTHETIC_ROWS, _MIN_SYNTHETIC_EXAMPLES = 384, 48
_MAX_CHUNK_ROWS = 768  # larger chunks of convolutions were slower
_REPORT_COUNT = 40


@dataclass(frozen=True)
class ExactGradients:
    """`PrivateGradients` with no noise, over batches of a fixed size."""

    examples: Ints
    batch_size: int
    rng: np.random.Generator
    sigma = 0.0

    def make_step(self, parts: Sequence[tuple[Score, float]], chunk: int) -> GradientStep:
        functions = [jax.jit(partial(sum_clipped_gradients, score)) for score, _ in parts]

        def step(weights: Sequence[Weights]) -> list[Weights]:
            batch = self.rng.choice(self.examples, self.batch_size), np.ones(self.batch_size, bool)
            return [
                sum_part(part, *batch) for sum_part, part in zip(functions, weights, strict=True)
            ]

        return step


class _GeneratorState(NamedTuple):
    weights: Weights
    bias: Array
    optimizer_state: optax.OptState
    average: tuple[Weights, Array]
    examples: Array  # the latest synthetic batch


def train_generator(
    layout: ExampleLayout,
    gradients: PrivateGradients | ExactGradients,
    step_count: int,
    batch_size: float,
    rng: np.random.Generator,
) -> generator.GeneratorNetwork:
    """Takes `step_count` steps of `gradients`, whose batches hold about `batch_size` examples."""
    round_count = step_count // DISCRIMINATOR_STEPS
    paths = {discriminator.score_pairs: PAIRS_SHARE, discriminator.score_deep: 1 - PAIRS_SHARE}
    parts = [(partial(discriminator.score_levels, path, layout), paths[path]) for path in paths]
    sum_real_gradients = gradients.make_step(
        parts, choose_chunk_size(batch_size, layout.period_count)
    )
    learning_rate = optax.cosine_decay_schedule(_LEARNING_RATE, round_count, 0.1)
    optimizer = optax.adamw(learning_rate, 0.5, 0.99, 1e-12, weight_decay=0.01)
    stddev = gradients.sigma / PAIRS_SHARE**0.5 / batch_size
    update_generator = jax.jit(partial(_update_generator, layout, optimizer, stddev))
    update_critic = jax.jit(partial(discriminator.update_discriminator, layout, batch_size))
    state = _initialize_generator(layout, optimizer, rng)
    critic, shape = discriminator.initialize_discriminator(layout, rng), state.examples.shape
    for index in range(round_count):
        inputs = generator.draw_noise(layout, shape[0], rng), rng.random(shape, np.float32)
        average_rate = np.float32(1 / max(1, index - round_count * (1 - _AVERAGED_FRACTION)))
        state = update_generator(state, critic, *inputs, average_rate)
        for _ in range(DISCRIMINATOR_STEPS):
            # The pairwise path is linear, so that any weights give it the same gradient.
            sums = sum_real_gradients([{"pairs": critic.products}, critic.weights])
            critic = update_critic(critic, sums, state.examples)
        if index == 0:
            start_time = time.monotonic()  # after compilation
        elif index % math.ceil(round_count / _REPORT_COUNT) == 0:
            _require_finite(state)
            seconds = (time.monotonic() - start_time) / index * (round_count - 1 - index)
            progress.report_progress(
                f"Training the GAN: {index / round_count:.0%}, about {seconds:.0f} s left"
            )
    _require_finite(state)
    weights, bias = jax.device_get(state.average)
    return generator.GeneratorNetwork(layout, tuple(weights.items()), bias).calibrate_marginals(rng)


def choose_chunk_size(batch_size: float, period_count: int) -> int:
    """A size such that a few chunks nearly always hold a batch, with little padding."""
    max_size = batch_size + 2 * batch_size**0.5
    if jax.default_backend() != "cpu":  # an accelerator's time goes to launches, not to padding
        return math.ceil(max_size + batch_size**0.5)
    size = max_size / math.ceil(max_size / max(_MAX_CHUNK_ROWS // period_count, 8))
    return 8 * math.ceil(size / 8)  # whole vector registers


def _initialize_generator(
    layout: ExampleLayout, optimizer: optax.GradientTransformation, rng: np.random.Generator
) -> _GeneratorState:
    """A generator that starts near the measured marginals."""
    example_count = max(_SYNTHETIC_ROWS // layout.period_count, _MIN_SYNTHETIC_EXAMPLES)
    bias, noise = np.log(layout.shares + 1e-9), generator.draw_noise(layout, example_count, rng)
    run_network = partial(generator.compute_probabilities, layout, bias=bias, noise=noise)
    weights = initialize_weights(run_network, rng)
    weights["tilts"] /= 2
    weights["gain"] *= 0
    uniforms = rng.random((example_count, layout.period_count, len(layout.columns)))
    examples = generator.draw_levels(layout, run_network(bind_weights(weights)), uniforms)
    return _GeneratorState(weights, bias, optimizer.init(weights), (weights, bias), examples)


def _update_generator(
    layout: ExampleLayout,
    optimizer: optax.GradientTransformation,
    stddev: float,
    state: _GeneratorState,
    critic: discriminator.DiscriminatorState,
    noise: Array,
    uniforms: Array,
    average_rate: Array,
) -> _GeneratorState:
    def compute_loss(weights: Weights) -> tuple[Array, tuple[Array, Array]]:
        layer = bind_weights(weights)
        probabilities = generator.compute_probabilities(layout, layer, state.bias, noise)
        detached = jax.lax.stop_gradient(probabilities)
        examples = generator.draw_levels(layout, detached, uniforms)
        # The straight-through estimator: the discriminator sees whole levels, as in real rows.
        one_hot = discriminator.encode_one_hot(layout, examples) + probabilities - detached
        features = (discriminator.embed_levels(layout, x) for x in (one_hot, probabilities))
        score = discriminator.score_synthetic(layout, stddev, critic, state.examples, *features)
        return -score, (examples, detached)

    gradients, (examples, probabilities) = jax.grad(compute_loss, has_aux=True)(state.weights)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.weights)
    weights = optax.apply_updates(state.weights, updates)
    bias = generator.update_bias(layout, state.bias, probabilities, 0.2)
    average = optax.incremental_update((weights, bias), state.average, average_rate)
    return _GeneratorState(weights, bias, optimizer_state, average, examples)


def _require_finite(state: _GeneratorState) -> None:
    if not all(np.isfinite(part).all() for part in jax.tree.leaves(state.average)):
        raise Refusal(
            "The GAN's training diverged, so nothing is released. Use `method='marginal'`, or "
            "another `architecture=`."
        )
