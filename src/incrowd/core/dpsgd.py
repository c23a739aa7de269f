"""DP-SGD. It holds the examples, and returns only noisy sums of clipped gradients.

In a step each person is sampled with a fixed probability, independently of everyone else, and
then adds a vector of norm at most 1, which depends on their own rows and on public weights alone.
Which of their examples is used is drawn independently too, and a mixture costs no more than its
worst case. So each step is a Poisson-sampled Gaussian mechanism (Mironov, Talwar and Zhang, "Rényi
Differential Privacy of the Sampled Gaussian Mechanism", 2019), and the steps' curves add up.

A network is given as a function of one example and is mapped over the batch here, so it cannot
mix examples, as batch norm would. It uses its weights only through `layer`. A layer's gradient is
then its inputs times the gradient at its outputs, so its norm needs no per-example gradient
(Goodfellow, "Efficient Per-Example Gradient Computations", 2015).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
from randomgen import AESCounter

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.accounting import ORDERS
from incrowd.core.budget import Charge
from incrowd.spec.queries import TrainingSchedule

Array = Any
Weights = Mapping[str, Array]
# layer(name, inputs, width) is inputs @ weights[name], `width` wide. A name may be used once.
Layer = Callable[[str, Array, int], Array]
Score = Callable[[Layer, Array], Array]
GradientStep = Callable[[Sequence[Weights]], list[Weights]]

CLIP_NORM = 0.999  # the margin absorbs the rounding of 32-bit norms and sums
_UNDERFLOW = 1e-30
# A GPU would otherwise multiply with 10-bit fractions, which CLIP_NORM does not allow for.
_einsum = partial(jnp.einsum, precision="highest")
_GRID_BITS = 10
_COMMON_ORDERS = np.unique(np.geomspace(2, 1024, 60).round())
_TOLERANCE = 1e-4


class PrivateGradients:
    def __init__(
        self, parts: list[tuple[Ints, Ints]], schedule: TrainingSchedule, sigma: float, seed: int
    ) -> None:
        """`parts` is the total of an `Examples` query. The session has charged for every step."""
        self.sigma, self._steps_left, self._rate = sigma, schedule.steps, schedule.rate
        cipher = AESCounter(key=seed % 2**128)
        self._rng, self._noise_rng = map(np.random.Generator, (cipher, cipher.jumped()))
        self._noise_thread = ThreadPoolExecutor(1)
        self._next_noise: dict[tuple[int, float], Future[Floats]] = {}
        self._examples, self._counts = map(np.concatenate, zip(*parts, strict=True))
        self._starts = np.cumsum(self._counts) - self._counts

    def make_step(self, parts: Sequence[tuple[Score, float]], chunk: int) -> GradientStep:
        """A function that takes one step: the noisy sum of a batch's gradients at some weights.

        Each part of the network has its own weights and a fraction of the budget. Its gradients
        are clipped to 1 and its noise is σ / √fraction. That is a rescaling of clipping them to
        √fraction, which makes a norm of 1 in all, and adding noise of σ.
        """
        if min(fraction for _, fraction in parts) <= 0:
            raise RuntimeError("each part needs a positive fraction")
        total_fraction = math.fsum(fraction for _, fraction in parts)
        sigmas = [self.sigma * math.sqrt(total_fraction / fraction) for _, fraction in parts]
        sum_functions = [jax.jit(partial(sum_clipped_gradients, score)) for score, _ in parts]

        def step(weights: Sequence[Weights]) -> list[Weights]:
            if self._steps_left <= 0:
                raise RuntimeError("every step that was charged for has been taken")
            self._steps_left -= 1
            chunks = _split_chunks(self._draw_batch(), chunk)
            return [
                self._release(
                    part_weights,
                    [sum_scaled(part_weights, *arguments) for arguments in chunks],
                    sigma,
                )
                for part_weights, sum_scaled, sigma in zip(
                    weights, sum_functions, sigmas, strict=True
                )
            ]

        return step

    def _draw_batch(self) -> Ints:
        """A binomial number of people, chosen uniformly, is a Poisson sample. It may be empty."""
        person_count = len(self._counts)
        size = self._rng.binomial(person_count, self._rate)
        people = self._rng.choice(person_count, size, replace=False)
        return self._examples[self._starts[people] + self._rng.integers(self._counts[people])]

    def _release(self, weights: Weights, sums: list[Weights], sigma: float) -> Weights:
        """Add noise on the device in 64 bits, and round: a float's last bits could leak the sum."""
        grid = 2.0 ** (math.floor(math.log2(sigma)) - _GRID_BITS)
        shapes = tuple((name, weights[name].shape) for name in sorted(weights))
        total = self._take_noise(sum(math.prod(shape) for _, shape in shapes), sigma)
        with jax.enable_x64(True):
            for part in sums[:-1]:
                total = _add_sum(total, part)
            return _round_total(total, sums[-1:], shapes, grid)

    def _take_noise(self, size: int, sigma: float) -> Floats:
        """Noise that is used once. The next step's is drawn meanwhile, as it depends on no row."""

        def submit_draw() -> Future[Floats]:
            return self._noise_thread.submit(lambda: self._noise_rng.normal(0, sigma, size))

        noise = self._next_noise.pop((size, sigma), None) or submit_draw()
        self._next_noise[size, sigma] = submit_draw()
        return noise.result()


@jax.jit
def _add_sum(total: Array, part: Weights) -> Array:
    return total + jnp.concatenate([part[name].ravel() for name in sorted(part)])


@partial(jax.jit, static_argnames=("shapes", "grid"))
def _round_total(
    total: Array, sums: list[Weights], shapes: tuple[tuple[str, tuple[int, ...]], ...], grid: float
) -> Weights:
    steps = jnp.rint(reduce(_add_sum, sums, total) / grid).astype(jnp.int64)  # no -0.0
    offsets = np.cumsum([math.prod(shape) for _, shape in shapes])
    parts = jnp.split(steps.astype(jnp.float32) * grid, offsets[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes, parts, strict=True)}


def _split_chunks(examples: Ints, size: int) -> list[tuple[Ints, Bools]]:
    """Pad to whole chunks, so that no shape depends on the batch's size, and mask the padding."""
    padding = np.zeros((-len(examples) % size, *examples.shape[1:]), examples.dtype)
    padded = np.concatenate([examples, padding])
    mask = np.arange(len(padded)) < len(examples)
    return [
        (padded[start : start + size], mask[start : start + size])
        for start in range(0, len(padded), size)
    ]


def calibrate_noise(schedule: TrainingSchedule, order: float, purpose: str) -> tuple[float, Charge]:
    """The noise, in units of the clipping norm, that costs at most `schedule.rho` at `order`."""
    if not (0 < schedule.rate <= 1 and schedule.steps >= 1 and 0 < schedule.rho < math.inf):
        raise RuntimeError(f"{schedule} cannot be run")
    neighbors = np.array([math.floor(order), math.floor(order) + 1])

    def compute_rho(sigma: float) -> float:
        return float(_bound_divergences(schedule, sigma, np.array([order]), neighbors)[0]) / order

    upper = (1 + _TOLERANCE) * math.sqrt(schedule.steps / (2 * schedule.rho))  # with no sampling
    lower = upper * schedule.rate / 2
    while upper > lower * (1 + _TOLERANCE):
        sigma = math.sqrt(upper * lower)
        if compute_rho(sigma) <= schedule.rho:
            upper = sigma
        else:
            lower = sigma
    curve = _bound_divergences(schedule, upper, ORDERS, np.union1d(_COMMON_ORDERS, neighbors))
    return upper, Charge(purpose, compute_rho(upper), curve=tuple(curve.tolist()))


def _bound_divergences(
    schedule: TrainingSchedule, sigma: float, orders: Floats, integer_orders: Floats
) -> Floats:
    """Bounds at `orders`, from exact values at the ascending `integer_orders`, which are quick.

    (order - 1) times the divergence is convex and is 0 at order 1, so chords lie above it.
    The divergence without sampling is a bound as well, and serves beyond the last chord.
    """
    knots = integer_orders[integer_orders > 1]
    step = dp_accounting.PoissonSampledDpEvent(schedule.rate, dp_accounting.GaussianDpEvent(sigma))
    exact = dp_accounting.rdp.RdpAccountant(knots.tolist()).compose(step).rdp
    chords = np.interp(orders, np.r_[1, knots], np.r_[0, exact * (knots - 1)], right=np.inf)
    return schedule.steps * np.minimum(chords / (orders - 1), orders / (2 * sigma**2))


def sum_clipped_gradients(score: Score, weights: Weights, examples: Array, mask: Array) -> Weights:
    """Clip each example's gradient of `score` to CLIP_NORM, and add up those in `mask`.

    An example whose gradient is not finite adds nothing.
    """
    factors = jax.vmap(partial(_compute_factors, score, weights))(examples)
    parts = {name: _combine_factors(*pair) for name, pair in factors.items()}
    norms = jnp.sqrt(sum(squares for squares, _ in parts.values()))
    scales = jnp.where(mask & jnp.isfinite(norms), CLIP_NORM / jnp.maximum(norms, CLIP_NORM), 0)
    return {name: sum_scaled(scales) for name, (_, sum_scaled) in parts.items()}


def _compute_factors(
    score: Score, weights: Weights, example: Array
) -> dict[str, tuple[Array, Array]]:
    """Each layer's inputs, and the gradient at its outputs, with one row for each position."""

    def score_with_probes(probes: Weights) -> tuple[Array, Weights]:
        layer_inputs = {}

        def layer(name: str, inputs: Array, width: int) -> Array:
            if name in layer_inputs:
                raise RuntimeError(f"the layer {name} is used twice")
            layer_inputs[name] = inputs.reshape(-1, inputs.shape[-1])
            outputs = layer_inputs[name] @ weights[name] + probes.get(name, 0)
            return outputs.reshape(*inputs.shape[:-1], width)

        return score(layer, example), layer_inputs

    _, shapes = jax.eval_shape(score_with_probes, {})
    zeros = {name: jnp.zeros((len(s), weights[name].shape[1])) for name, s in shapes.items()}
    output_gradients, inputs = jax.grad(score_with_probes, has_aux=True)(zeros)
    return {name: (inputs[name], output_gradients[name]) for name in inputs}


def _combine_factors(
    inputs: Array, output_gradients: Array
) -> tuple[Array, Callable[[Array], Array]]:
    """One layer's squared norm for each example, and a function that adds them up, scaled."""
    if inputs.shape[1] > 1:  # a convolution: its weights are few, so each gradient is formed
        per_example = _einsum("bpi,bpo->bio", inputs, output_gradients)
        return _sum_squares(per_example), lambda scales: _einsum(
            "b,bio->io", scales, _zero_nonfinite(per_example)
        )
    inputs, output_gradients = inputs[:, 0], output_gradients[:, 0]
    return _sum_squares(inputs) * _sum_squares(output_gradients), lambda scales: _einsum(
        "bi,bo->io", _zero_nonfinite(inputs), _zero_nonfinite(output_gradients) * scales[:, None]
    )


def _sum_squares(values: Array) -> Array:
    return jnp.square(values).reshape(len(values), -1).sum(1) + _UNDERFLOW


def _zero_nonfinite(values: Array) -> Array:
    """A scale of 0 does not remove an infinity."""
    return jnp.where(jnp.isfinite(values), values, 0)
