"""A small feed-forward network with dropout, in NumPy; scikit-learn's has no dropout."""

import itertools
import math

import numpy as np
from scipy.special import softmax

from incrowd.arrays import Floats

_STEPS_PER_EPOCH = 50  # so a larger table has larger batches
_MAX_FEATURE = 8  # standard deviations; one outlier must not dominate a step


class Network:
    """Softmax over several outputs, or squared error on one. Trained by Adam."""

    def __init__(
        self,
        x: Floats,
        y: Floats,
        layers: int = 1,
        units: int = 50,
        dropout: float = 0.3,
        rate: float = 0.003,
    ) -> None:
        self._x, self._y = x.clip(-_MAX_FEATURE, _MAX_FEATURE), y.astype(np.float32)
        self._dropout, self._rate = dropout, rate
        self._rng = np.random.default_rng(0)
        self.weights: list[Floats] = []  # a matrix, then a bias, for each layer
        for fan_in, fan_out in itertools.pairwise([x.shape[1], *[units] * layers, y.shape[1]]):
            matrix = self._rng.standard_normal((fan_in, fan_out), np.float32) / math.sqrt(fan_in)
            self.weights += [matrix, np.zeros(fan_out, np.float32)]
        if y.shape[1] > 1:
            self.weights[-1] += np.log(self._y.mean(0) + 1e-6)
        self._moments = [np.zeros((2, *w.shape), np.float32) for w in self.weights]
        self._steps = 0

    def train(self, epochs: int) -> Network:
        batches = min(len(self._x), _STEPS_PER_EPOCH)
        for _ in range(epochs):
            for rows in np.array_split(self._rng.permutation(len(self._x)), batches):
                self._apply_adam(self.compute_gradients(self._x[rows], self._y[rows]))
        return self

    def __call__(self, x: Floats) -> Floats:
        return self._forward(x.clip(-_MAX_FEATURE, _MAX_FEATURE), dropout=0.0)[-1]

    def compute_gradients(self, x: Floats, y: Floats) -> list[Floats]:
        """Of the mean cross-entropy, or of half the mean squared error."""
        *inputs, output = self._forward(x, self._dropout)
        error, gradients = (output - y) / len(x), list[Floats]()
        for layer, activations in reversed(list(enumerate(inputs))):
            gradients += [error.sum(0), activations.T @ error]
            if layer:
                error = error @ self.weights[2 * layer].T * (activations > 0) / (1 - self._dropout)
        return gradients[::-1]

    def _forward(self, x: Floats, dropout: float) -> list[Floats]:
        layers = [x]
        for matrix, bias in zip(self.weights[:-2:2], self.weights[1:-2:2], strict=True):
            hidden = np.maximum(layers[-1] @ matrix + bias, 0)
            if dropout:
                draws = np.frombuffer(self._rng.bytes(hidden.size), np.uint8)  # quicker than floats
                hidden *= draws.reshape(hidden.shape) >= round(256 * dropout)
                hidden /= 1 - dropout
            layers.append(hidden)
        output = layers[-1] @ self.weights[-2] + self.weights[-1]
        return [*layers, softmax(output, axis=1) if output.shape[1] > 1 else output]

    def _apply_adam(self, gradients: list[Floats]) -> None:
        self._steps += 1
        rate = self._rate * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps)
        for weight, gradient, (mean, square) in zip(
            self.weights, gradients, self._moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-8)
