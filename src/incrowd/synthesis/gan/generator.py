"""The generator: from random inputs to the probabilities of levels. Sampling needs no JAX."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.spec.encodings import Encoding
from incrowd.synthesis.gan import layers
from incrowd.synthesis.gan.layers import Array, Layer, multiply_matrix
from incrowd.synthesis.gan.layout import ExampleLayout
from incrowd.synthesis.panel.timeline import PanelColumns

_BATCH_CELLS = 2**21  # periods times levels times examples


@dataclass(frozen=True, eq=False)
class GeneratorNetwork:
    layout: ExampleLayout
    weights: tuple[tuple[str, Floats], ...]
    bias: Floats

    def calibrate_marginals(self, rng: np.random.Generator) -> GeneratorNetwork:
        """Restore the measured one-way marginals, from which averaged weights deviate."""
        network = self
        for rate in (0.9, 0.9, 0.9, 0.9, 0.7, 0.5, 0.3, 0.3):
            probabilities = network._draw_probabilities(self._batch_size, rng)
            bias = update_bias(self.layout, network.bias, probabilities, rate)
            network = replace(network, bias=bias)
        return network

    def sample_batches(self, example_count: int, rng: np.random.Generator) -> Iterator[Ints]:
        """Levels, as examples by periods by columns."""
        for start in range(0, example_count, self._batch_size):
            size = min(self._batch_size, example_count - start)
            probabilities = self._draw_probabilities(size, rng)
            shape = (*probabilities.shape[:2], len(self.layout.columns))
            # Stratified uniforms reduce the sampling error.
            ranks = rng.permuted(np.broadcast_to(np.arange(size)[:, None, None], shape), axis=0)
            yield draw_levels(self.layout, probabilities, (ranks + rng.random(shape)) / size)

    @property
    def _batch_size(self) -> int:
        max_size = 2**15 // self.layout.period_count + 64
        return int(np.clip(_BATCH_CELLS // self.bias.size, 64, max_size))

    def _draw_probabilities(self, example_count: int, rng: np.random.Generator) -> Floats:
        layer = layers.bind_weights(dict(self.weights))
        noise = draw_noise(self.layout, example_count, rng)
        return compute_probabilities(self.layout, layer, self.bias, noise)


@dataclass(frozen=True, eq=False)
class TableGan:
    encodings: tuple[Encoding, ...]
    network: GeneratorNetwork

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        levels = np.concatenate(list(self.network.sample_batches(max(rows, 1), rng)))[:rows, 0]
        return pl.DataFrame([e.decode(levels[:, i], rng) for i, e in enumerate(self.encodings)])


@dataclass(frozen=True, eq=False)
class PanelGan:
    columns: PanelColumns
    encodings: tuple[Encoding, ...]
    network: GeneratorNetwork

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        """As many whole histories as come nearest to `rows` rows."""
        histories = self._sample_histories(max(rows, 1), rng)
        people, periods = np.nonzero(histories[..., 0] == 0)
        columns = [
            encoding.decode(histories[:, 0, index], rng).gather(people)
            if self.network.layout.is_fixed[index]
            else encoding.decode(histories[people, periods, index], rng)
            for index, encoding in enumerate(self.encodings, 1)
        ]
        return self.columns.build_frame(people, periods, columns)

    def _sample_histories(self, rows: int, rng: np.random.Generator) -> Ints:
        """The examples of people who have at least one row."""
        rows_per_person = max(float(self.network.layout.shares[:, 0].sum()), 1e-2)
        remaining, batches = rows, []
        while remaining > 0:
            for batch in self.network.sample_batches(math.ceil(remaining / rows_per_person), rng):
                is_present = batch[..., 0] == 0
                batches.append(batch[is_present.any(1)])
                remaining -= is_present.sum()
        histories = np.concatenate(batches)
        ends = np.cumsum((histories[..., 0] == 0).sum(1))
        return histories[: np.argmin(np.abs(ends - rows)) + 1]


def draw_noise(layout: ExampleLayout, example_count: int, rng: np.random.Generator) -> Array:
    """The generator's input. Most of it is the same in all of a person's periods."""
    config, shape = layout.config, (example_count, layout.period_count)
    person_noise = rng.standard_normal((example_count, 1, config.person_noise_size), np.float32)
    if not layout.is_panel:
        return person_noise
    period_noise = rng.standard_normal((*shape, config.period_noise_size), np.float32)
    parts = (person_noise, period_noise, layout.time_features)
    return np.concatenate([np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], -1)


def compute_probabilities(layout: ExampleLayout, layer: Layer, bias: Array, noise: Array) -> Array:
    """Examples by periods by levels. Given `noise`, columns are independent.

    The layers' names are keys of the stored weights.
    """
    xp, config, is_conv = noise.__array_namespace__(), layout.config, layout.architecture == "conv"
    first, *stages = (layers.Stage(*s) for s in (config.dense_stages, config.conv_stages)[is_conv])
    column_count = len(layout.columns) if is_conv else 1

    def activate(values: Array) -> Array:
        return xp.maximum(values, config.negative_slope * values)

    def normalize(odds: Array) -> Array:
        return odds / multiply_matrix(odds, layout.membership)[..., layout.level_columns]

    grid = layers.apply_affine(
        layer, "spread", noise, column_count * first.channels, config.bias_input
    )
    grid = activate(grid).reshape(*noise.shape[:-1], column_count, first.channels)
    for depth, stage in enumerate(stages):
        grid = activate(
            layers.apply_convolution(layer, f"stage {depth}", grid, stage, config.bias_input)
        )
    hidden = xp.concatenate([noise, grid.reshape(*noise.shape[:-1], -1)], -1)
    width = len(layout.feature_columns)
    outputs = layers.apply_affine(layer, "tilts", hidden, width, config.bias_input)
    # Strong dependence needs large outputs, which a learned gain reaches sooner than sums do.
    outputs = outputs * xp.exp(config.gain_rate * layer("gain", xp.ones((1, 1), np.float32), width))
    if layout.is_panel:
        is_fixed = layout.is_fixed[layout.feature_columns]
        outputs = xp.where(is_fixed, outputs.mean(1, keepdims=True), outputs)
    logits = multiply_matrix(outputs, layout.directions) + bias
    # A softmax in each column, by way of fourth roots so that large logits cannot overflow.
    return normalize(normalize(xp.exp(logits.clip(-config.max_logit, config.max_logit) / 4)) ** 4)


def draw_levels(layout: ExampleLayout, probabilities: Array, uniforms: Array) -> Array:
    """Examples by periods by columns, by inversion of as many `uniforms`."""
    xp = probabilities.__array_namespace__()
    uniforms = xp.where(layout.is_fixed, uniforms[:, :1], uniforms)
    # Each column's probabilities add up to 1, so one cumulative sum serves all the columns.
    cumulative = xp.cumsum(probabilities, -1) - probabilities - layout.level_columns
    is_reached = (cumulative <= uniforms[..., layout.level_columns]) & (layout.level_codes > 0)
    return multiply_matrix(is_reached.astype(np.float32), layout.membership).astype(np.int32)


def update_bias(layout: ExampleLayout, bias: Array, probabilities: Array, rate: float) -> Array:
    """A step of proportional fitting of the one-way marginals to `layout.shares`."""
    xp, marginals = probabilities.__array_namespace__(), probabilities.mean(0)
    if layout.is_panel:  # as in the measured marginals, each person weighs the same
        presence = probabilities[..., :1] + 1e-9
        weights = presence / xp.maximum(presence.sum(1, keepdims=True), 1)
        pooled = (probabilities * weights).sum((0, 1)) / weights.sum()
        marginals = xp.where(layout.level_columns == 0, marginals, pooled)
    step = xp.log((layout.shares + 1e-9) / (marginals + 1e-9)).clip(-2, 2)
    return (bias + rate * step).clip(-layout.config.max_logit, layout.config.max_logit)
