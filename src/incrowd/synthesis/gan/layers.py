"""The layers of both networks, for any array library: JAX trains them, and NumPy samples.

They work on grids of periods by columns by channels. A table has one period, and the dense
architecture has one column that holds every feature, so one code path serves all four cases.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

Array = Any
Weights = Mapping[str, Array]
Layer = Callable[[str, Array, int], Array]  # (name, inputs, output width) -> outputs

BIAS_INPUT = 0.3  # the constant that a layer's bias weights multiply


class Stage(NamedTuple):
    """A convolution: its kernel's periods and columns, its channels, and its stride."""

    periods: int
    columns: int
    channels: int
    stride: int = 1


def bind_weights(weights: Weights) -> Layer:
    return lambda name, inputs, width: multiply_matrix(inputs, weights[name])


def initialize_weights(run: Callable[[Layer], Array], rng: np.random.Generator) -> dict[str, Array]:
    """Random weights of the shapes that a trial `run` requests."""
    weights = {}

    def layer(name: str, inputs: Array, width: int) -> Array:
        weights[name] = rng.standard_normal((inputs.shape[-1], width), np.float32)
        return multiply_matrix(inputs, weights[name])

    run(layer)
    return weights


def apply_affine(
    layer: Layer, name: str, inputs: Array, width: int, bias_input: float = BIAS_INPUT
) -> Array:
    """A layer with a bias, scaled so that weights of unit size suit any number of inputs."""
    xp = inputs.__array_namespace__()
    scaled = inputs / inputs.shape[-1] ** 0.5
    constant = xp.full_like(scaled[..., :1], bias_input)
    return layer(name, xp.concatenate([scaled, constant], -1), width)


def apply_convolution(
    layer: Layer, name: str, grid: Array, stage: Stage, bias_input: float = BIAS_INPUT
) -> Array:
    """Each cell's neighborhood becomes channels (im2col), which makes this one matrix product."""
    xp = grid.__array_namespace__()
    for axis, kernel in ((-2, stage.columns), (-3, stage.periods)):
        length = grid.shape[axis]
        kernel = min(kernel, length)
        padding = [(0, 0)] * grid.ndim
        padding[axis] = (kernel // 2, (kernel - 1) // 2)
        padded, rest = xp.pad(grid, padding), (slice(None),) * (-axis - 1)
        shifts = [slice(shift, shift + length, stage.stride) for shift in range(kernel)]
        grid = xp.concatenate([padded[(..., shift, *rest)] for shift in shifts], -1)
    return apply_affine(layer, name, grid, stage.channels, bias_input)


def multiply_matrix(values: Array, matrix: Array) -> Array:
    """As one matrix product, where NumPy would make one for each example."""
    product = values.reshape(-1, values.shape[-1]) @ matrix
    return product.reshape(*values.shape[:-1], matrix.shape[1])
