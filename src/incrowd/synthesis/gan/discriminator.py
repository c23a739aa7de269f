"""The discriminator's two paths, and how it learns from noisy gradients, which is post-processing.

The deep path is the usual network. The pairwise path weighs products of two features: those carry
most of what analysts measure, and a network would spend much of the budget on learning them.

The loss is Wasserstein's: the real examples' mean score less the synthetic ones'. The latter
need no noise, but they are clipped as real ones are, so that equal distributions give no gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from incrowd.arrays import Ints
from incrowd.core.dpsgd import sum_clipped_gradients
from incrowd.synthesis.gan import layers
from incrowd.synthesis.gan.layers import Array, Layer, Stage, Weights, bind_weights
from incrowd.synthesis.gan.layout import ExampleLayout

ScorePath = Callable[[ExampleLayout, Layer, Array], Array]

_STAGES = {
    "dense": (Stage(3, 1, 32),),
    "conv": (Stage(5, 5, 16, 2), Stage(3, 3, 16, 2), Stage(2, 2, 16)),
}
_COLUMN_CHANNELS = 4
_INPUT_SCALE = 1.5  # reaches the nonlinear part of tanh
_SCORE_SCALE = 30.0  # nearly every gradient is clipped, so that none leaves budget unused
_LEARNING_RATE, _WEIGHT_DECAY = 0.03, 0.003  # of the deep path's hidden layers
_OUTPUT_RATE = 0.03  # its output layer follows the mean of about 30 gradients
_DEEP_WEIGHT = 3.0  # relative to the pairwise path
_DEEP_SHRINKAGE = 1.5  # the noise variances that the deep path discounts


class DiscriminatorState(NamedTuple):
    step_count: Array
    products: Array  # the mean of the pairwise path's real gradients so far
    weights: Weights  # of the deep path, with an output layer of unit size
    output_gradient: Array  # a moving average
    mean_squares: Weights  # a moving average of each layer's squared gradient


def score_pairs(layout: ExampleLayout, layer: Layer, example: Array) -> Array:
    """In a panel, features also multiply the previous period's, the person's mean and the time."""
    context = example
    if layout.is_panel:
        previous = jnp.pad(example[:-1], ((1, 0), (0, 0)))
        mean = jnp.broadcast_to(example.mean(0), example.shape)
        time = layout.time_features / layout.config.time_feature_count
        context = jnp.concatenate([example, previous, mean, time], -1)
    return (layer("pairs", context, example.shape[-1]) * example).sum(-1).mean()


def score_deep(layout: ExampleLayout, layer: Layer, example: Array) -> Array:
    grid = example[:, None]
    if layout.architecture == "conv":  # each column's features are summed into a few channels
        columns = layout.feature_columns
        channels = (np.arange(len(columns)) - np.searchsorted(columns, columns)) % _COLUMN_CHANNELS
        cells = np.eye(len(layout.columns) * _COLUMN_CHANNELS, dtype=np.float32)
        grid = example @ cells[columns * _COLUMN_CHANNELS + channels]
        grid = grid.reshape(layout.period_count, -1, _COLUMN_CHANNELS)
    grid = grid * _INPUT_SCALE * grid[0].size ** 0.5
    for depth, stage in enumerate(_STAGES[layout.architecture]):
        grid = grid.__array_namespace__().tanh(
            layers.apply_convolution(layer, f"stage {depth}", grid, stage)
        )
    hidden = grid.mean(0).reshape(-1)
    return layer("output", hidden / len(hidden) ** 0.5, 1)[0]


def score_levels(path: ScorePath, layout: ExampleLayout, layer: Layer, levels: Array) -> Array:
    """What DP-SGD differentiates: the score that `path` gives to one example."""
    return _SCORE_SCALE * path(layout, layer, embed_levels(layout, encode_one_hot(layout, levels)))


def encode_one_hot(layout: ExampleLayout, levels: Array) -> Array:
    return (levels[..., layout.level_columns] == layout.level_codes).astype(np.float32)


def embed_levels(layout: ExampleLayout, one_hot: Array) -> Array:
    """A period without a row has only the presence feature."""
    features = layers.multiply_matrix(one_hot, layout.embedding)
    if not layout.is_panel:
        return features
    return jnp.where(layout.feature_columns == 0, features, features * one_hot[..., :1])


def initialize_discriminator(layout: ExampleLayout, rng: np.random.Generator) -> DiscriminatorState:
    example = np.zeros((layout.period_count, len(layout.feature_columns)), np.float32)
    weights = layers.initialize_weights(lambda layer: score_deep(layout, layer, example), rng)
    products = np.zeros((len(_list_context_groups(layout)), example.shape[1]), np.float32)
    zero = np.float32(0)
    mean_squares = dict.fromkeys(weights, zero)
    return DiscriminatorState(zero, products, weights, 0 * weights["output"], mean_squares)


def update_discriminator(
    layout: ExampleLayout,
    batch_size: float,
    state: DiscriminatorState,
    sums: list[Weights],
    synthetic: Array,
) -> DiscriminatorState:
    """One step, from both paths' noisy `sums` over about `batch_size` real examples."""
    step_count = state.step_count + 1
    # Every step measures the same products again, so the best estimate is their running mean.
    products = state.products + (sums[0]["pairs"] / batch_size - state.products) / step_count
    synthetic_means = _average_gradients(score_deep, layout, state.weights, synthetic)
    gradients = {name: sums[1][name] / batch_size - mean for name, mean in synthetic_means.items()}
    weights, mean_squares = {}, {}
    for name, gradient in gradients.items():
        mean_squares[name] = 0.99 * state.mean_squares[name] + 0.01 * _compute_rms(gradient) ** 2
        scale = jnp.sqrt(mean_squares[name] / (1 - 0.99**step_count))
        weights[name] = (1 - _WEIGHT_DECAY) * state.weights[
            name
        ] + _LEARNING_RATE * gradient / scale
    output = state.output_gradient + _OUTPUT_RATE * (gradients["output"] - state.output_gradient)
    weights["output"] = output / _compute_rms(output)
    return DiscriminatorState(step_count, products, weights, output, mean_squares)


def score_synthetic(
    layout: ExampleLayout,
    stddev: float,
    state: DiscriminatorState,
    previous: Array,
    drawn: Array,
    expected: Array,
) -> Array:
    """The mean score of synthetic features. `stddev` is the noise of one step's mean products.

    The pairwise weights are the best response under a ridge penalty: real products less those of
    the `previous` examples. Those of the same examples would reward making them all alike.
    That path can take the features' `expected` values, as columns are drawn independently.
    """
    is_across_columns = _list_context_groups(layout)[:, None] != layout.feature_columns
    real = _shrink_products(layout, state.products, stddev**2 / jnp.maximum(state.step_count, 1))
    synthetic = _average_gradients(score_pairs, layout, {"pairs": real}, previous)["pairs"]
    response = bind_weights({"pairs": (real - synthetic) * is_across_columns})
    pair_scores = jax.vmap(partial(score_pairs, layout, response))(expected)
    deep_scores = jax.vmap(partial(score_deep, layout, bind_weights(state.weights)))(drawn)
    # The deep path weighs nothing while noise alone could explain its output layer.
    size = _compute_rms(state.output_gradient)
    variance = state.mean_squares["output"] * _OUTPUT_RATE / 2
    weight = size * jnp.maximum(0, 1 - _DEEP_SHRINKAGE * variance / size**2)
    return pair_scores.mean() + _DEEP_WEIGHT * weight * deep_scores.mean()


def _list_context_groups(layout: ExampleLayout) -> Ints:
    """For each row of the pairwise weights, an index that the rows of one column and lag share."""
    columns, count = layout.feature_columns, len(layout.columns)
    if not layout.is_panel:
        return columns
    time = [3 * count] * layout.config.time_feature_count
    return np.r_[columns, columns + count, columns + 2 * count, time]


def _shrink_products(layout: ExampleLayout, products: Array, variance: Array) -> Array:
    """Wiener shrinkage, by the power of each product and of those of the same two columns."""
    width = products.shape[1]
    products = products.at[:width].set((products[:width] + products[:width].T) / 2)
    variances = variance * np.where(np.arange(len(products)) < width, 0.5, 1)[:, None]
    groups = _list_context_groups(layout), layout.feature_columns
    rows, columns = ((group[:, None] == group).astype(np.float32) for group in groups)
    power = (products**2 + rows / rows.sum(0) @ products**2 @ (columns / columns.sum(0))) / 2
    return products * jnp.maximum(0, 1 - variances / (power + 1e-30))


def _average_gradients(
    path: ScorePath, layout: ExampleLayout, weights: Weights, examples: Array
) -> Weights:
    score, mask = partial(score_levels, path, layout), jnp.ones(len(examples), bool)
    sums = sum_clipped_gradients(score, weights, examples, mask)
    return {name: total / len(examples) for name, total in sums.items()}


def _compute_rms(values: Array) -> Array:
    return jnp.sqrt(jnp.mean(values**2) + 1e-20)
