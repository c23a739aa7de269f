"""The linear term of a conditional distribution: a multinomial logit that matches correlations."""

from collections import deque
from collections.abc import Callable

import numpy as np

from incrowd.arrays import Floats
from incrowd.synthesis.marginal.chain import Codes, ConditionalDistribution, Factor, LinearTerm
from incrowd.synthesis.marginal.correlations import Correlations
from incrowd.synthesis.marginal.measurements import LARGE_SIZE

_MAX_PARENTS = 16
_MIN_COEFFICIENT = 0.01  # standardised: a parent with a smaller one is left out
_MIN_PARTICLES = 4_000
MINORITY_PARTICLES = 600  # outside the commonest level, which the fit needs
_MAX_STEPS, _TOLERANCE = 8, 1e-4  # the latter in nats for each row outside the commonest level
# Strong dependence is left to tables, as a steep logit would rule out the exceptions to it.
_MIN_RIDGE, _MAX_RIDGE = 0.015, 0.15
_RARE_FRACTION = 0.04


class LinearFitter:
    """Keeps its solutions, as the same regression recurs in each round on new particles."""

    def __init__(self, correlations: Correlations) -> None:
        self._correlations = correlations
        self._solutions: dict[tuple[str, ...], tuple[Floats, ConditionalDistribution]] = {}

    def fit(
        self, name: str, shares: Floats, particles: Codes, is_final: bool
    ) -> ConditionalDistribution:
        """A distribution with intercepts and, if `name` is correlated with any column, slopes."""
        correlations = self._correlations.restrict_to(name)
        parents, features = _choose_parents(correlations, name, particles), correlations.features
        if not parents:
            return ConditionalDistribution(name, (Factor((), (), np.log(shares)),))
        start, link = self._solutions.get((name, *parents), (None, None))
        if link and not is_final:
            return link
        count = int(max(_MIN_PARTICLES, MINORITY_PARTICLES / (1 - float(shares.max()) + 1e-3)))
        blocks = [features[p].T.astype(np.float32).take(particles[p][:count], 1) for p in parents]
        inputs = np.vstack(blocks)
        means = inputs.mean(1)
        inputs -= means[:, None]
        loadings = features[name] - shares @ features[name]
        moments = correlations.get_block([name], parents)
        if name in correlations.target_features:  # a class keeps its mean if its size is revised
            moments = moments * np.clip(shares @ loadings**2, 0.7, 1.4)[:, None]
        if start is None:
            start = np.zeros(len(shares) + moments.size)
        solution = _fit_multinomial(inputs, loadings, shares, moments, start)
        slopes = solution[len(shares) :].reshape(moments.shape)
        parts = np.split(slopes, np.cumsum([len(block) for block in blocks])[:-1], axis=1)
        scores = [(features[p] @ part.T).round(3) for p, part in zip(parents, parts, strict=True)]
        intercepts = np.log(shares) + solution[: len(shares)] - loadings @ (slopes @ means)
        term = LinearTerm(tuple(parents), tuple(scores), loadings.round(3))
        link = ConditionalDistribution(name, (Factor((), (), intercepts),), term)
        self._solutions[name, *parents] = solution, link
        return link


def _choose_parents(correlations: Correlations, name: str, particles: Codes) -> list[str]:
    features = correlations.features
    earlier = [parent for parent in features if parent in particles]
    if name not in features or not earlier or len(features[name]) > LARGE_SIZE:
        return []
    covariance = correlations.get_block(earlier, earlier)
    moments = correlations.get_block(earlier, [name])
    coefficients = np.linalg.solve(covariance + 0.05 * np.eye(len(covariance)), moments)
    owners = np.repeat(np.arange(len(earlier)), [features[p].shape[1] for p in earlier])
    norms = np.sqrt(np.bincount(owners, np.square(coefficients).sum(1)))
    strongest = np.sort(np.argsort(-norms, kind="stable")[:_MAX_PARENTS])
    return [earlier[index] for index in strongest if norms[index] > _MIN_COEFFICIENT]


def _fit_multinomial(
    inputs: Floats, loadings: Floats, shares: Floats, moments: Floats, start: Floats
) -> Floats:
    """Intercepts and slopes under which the levels have `shares`, and the features `moments`.

    `inputs` is parent features by particles. This is the dual of maximum entropy, with a ridge.
    """
    size, count = len(shares), inputs.shape[1]
    loadings32, log_shares = loadings.astype(np.float32), np.log(shares)
    covariance = inputs @ inputs.T / count
    inverse = np.linalg.inv(covariance + 0.02 * np.eye(len(inputs)))
    explained, vectors = np.linalg.eigh(moments @ inverse @ moments.T)
    ridge = _MIN_RIDGE + _MAX_RIDGE * min(explained.max(), 1) ** 2
    ridge *= min(
        (1 - float(shares.max())) / _RARE_FRACTION, 1
    )  # or it would shift a rare class's mean
    inverse = np.linalg.inv(covariance + (0.02 + ridge) * np.eye(len(inputs)))
    precision = (vectors / np.maximum(1 - explained, 0.1) ** 0.5) @ vectors.T

    def evaluate(point: Floats) -> tuple[float, Floats]:
        intercepts, slopes = point[:size], point[size:].reshape(moments.shape)
        weights = np.dot(loadings32, np.dot(slopes.astype(np.float32), inputs))
        weights += (log_shares + intercepts).astype(np.float32)[:, None]
        maxima = weights.max(0)
        weights -= maxima
        np.exp(np.maximum(weights, -40, out=weights), out=weights)
        totals = weights.sum(0)
        loss = (np.log(totals) + maxima).mean(dtype=float) - shares @ intercepts
        loss += np.vdot(slopes, ridge / 2 * slopes - moments)
        scales = 1 / (totals * count)
        fitted = (loadings32.T @ weights * scales) @ inputs.T
        gradient = (fitted - moments + ridge * slopes).ravel()
        return float(loss), np.concatenate([weights @ scales - shares, gradient])

    def precondition(gradient: Floats) -> Floats:
        slopes = precision @ gradient[size:].reshape(moments.shape) @ inverse
        return np.concatenate([gradient[:size] / (shares + 1e-3), slopes.ravel()])

    return _minimize_lbfgs(evaluate, precondition, start, 1 - float(shares.max()))


def _minimize_lbfgs(
    evaluate: Callable[[Floats], tuple[float, Floats]],
    precondition: Callable[[Floats], Floats],
    point: Floats,
    scale: float,
) -> Floats:
    """L-BFGS for a loss of size `scale`. SciPy's takes no preconditioner and is slow to import."""
    loss, gradient = evaluate(point)
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=8)
    for _ in range(_MAX_STEPS):
        direction, alphas = gradient, []
        for step, change, curvature in reversed(history):
            alphas.append(step @ direction / curvature)
            direction = direction - alphas[-1] * change
        direction = precondition(direction)
        for (step, change, curvature), alpha in zip(history, alphas[::-1], strict=True):
            direction += step * (alpha - change @ direction / curvature)
        while (decrease := gradient @ direction) > _TOLERANCE * scale:
            new_loss, new_gradient = evaluate(point - direction)
            if new_loss < loss - decrease / 100:
                break
            direction /= 3
        else:
            break
        if (curvature := float(direction @ (gradient - new_gradient))) > 0:
            history.append((-direction, new_gradient - gradient, curvature))
        point, loss, gradient = point - direction, new_loss, new_gradient
    return point
