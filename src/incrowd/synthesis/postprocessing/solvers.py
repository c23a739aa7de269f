"""Solvers for linear moment conditions: by changing values, by reweighting rows, or by rounding."""

from collections.abc import Callable

import numpy as np

from incrowd.arrays import Bools, Floats, Ints

_MAX_NEWTON_STEPS, _MAX_HALVINGS = 60, 40
_MAX_HESSIAN_ROWS = 30_000
_RIDGE = 1e-7  # keeps the dual bounded where the conditions are infeasible
_MAX_CANDIDATES, _PAIR_CANDIDATES = 30_000, 300
_MAX_SEARCH_STEPS, _MAX_FAILED_STEPS = 200, 12


def _minimize_newton(
    evaluate: Callable[[Floats], tuple[float, Floats]],
    differentiate: Callable[[Floats, Floats], tuple[Floats, Floats]],
    size: int,
    tolerance: float,
) -> Floats:
    """Minimise a convex dual by Newton's method with backtracking; return the primal solution.

    `evaluate(dual)` gives the loss and the primal solution, and `differentiate(dual, primal)` the
    gradient and the Hessian. The search ends when no step lowers the loss by `tolerance`.
    """
    dual: Floats = np.zeros(size)
    loss, primal = evaluate(dual)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = differentiate(dual, primal)
        step = np.linalg.solve(hessian, gradient)
        scales = 0.5 ** np.arange(_MAX_HALVINGS)
        for scale in scales[scales * (gradient @ step) > tolerance]:
            if (trial := evaluate(dual - scale * step))[0] < loss - tolerance:
                dual, (loss, primal) = dual - scale * step, trial
                break
        else:
            break
    return primal


def compute_entropy_weights(moments: Floats, penalties: Floats, rng: np.random.Generator) -> Floats:
    """Row weights of mean 1 and maximum entropy under which the columns of `moments` average 0.

    A column's weighted mean may differ from 0 by its ridge penalty times its dual variable.
    """
    moments = moments.astype(np.float32)
    sampled = rng.permutation(len(moments))[:_MAX_HESSIAN_ROWS]

    def evaluate(dual: Floats) -> tuple[float, Floats]:
        scores = (moments @ dual.astype(np.float32)).astype(float)
        weights = np.exp(scores - scores.max())
        loss = scores.max() + np.log(weights.mean()) + penalties @ dual**2 / 2
        return loss, weights / weights.mean()

    def differentiate(dual: Floats, weights: Floats) -> tuple[Floats, Floats]:
        means = weights.astype(np.float32) @ moments / len(moments)
        scales = np.sqrt(weights[sampled, None] / len(sampled), dtype=np.float32)
        centred = (moments[sampled] - means) * scales
        return means + penalties * dual, centred.T @ centred + np.diag(penalties)

    return _minimize_newton(evaluate, differentiate, len(penalties), 1e-8)


def project_to_grid(
    weights: Floats,
    totals: Floats,
    start: Ints,
    grid: Floats,
    scales: Floats,
    rng: np.random.Generator,
) -> Ints:
    """Indices in the ascending `grid`, near `start`, for which weights.T @ grid[indices] ≈ totals.

    The columns of `weights` are of equal importance. A row changes in proportion to its scale,
    and one of scale 0 changes only if `totals` cannot be reached without it.
    """
    values = grid[start]
    bounds = grid[0] - values, grid[-1] - values
    residuals = totals - weights.T @ values
    changes = solve_least_change(weights, residuals, scales, *bounds)
    if np.linalg.norm(weights.T @ changes - residuals) > 1e-3 * np.linalg.norm(residuals):
        scales = scales + (scales.mean() or 1.0) / 10
        changes = solve_least_change(weights, residuals, scales, *bounds)
    return round_balanced(weights, values + changes, grid, rng)


def solve_least_change(
    weights: Floats, residuals: Floats, scales: Floats, low: Floats, high: Floats
) -> Floats:
    """Minimise sum(changes² / scales) within bounds, subject to weights.T @ changes = residuals."""
    if not scales.any():
        return np.zeros(len(scales))
    scales = scales / scales.mean()
    ridge = _RIDGE * np.vdot(weights, weights) / max(len(residuals), 1)

    def evaluate(dual: Floats) -> tuple[float, Floats]:
        scores = weights @ dual
        changes = np.clip(scales * scores, low, high)
        conjugate = changes @ (scores - changes / (2 * np.maximum(scales, 1e-300)))
        return conjugate - dual @ residuals + ridge * (dual @ dual) / 2, changes

    def differentiate(dual: Floats, changes: Floats) -> tuple[Floats, Floats]:
        is_unclipped = changes == scales * (weights @ dual)
        hessian = weights.T @ (weights * (scales * is_unclipped)[:, None])
        return weights.T @ changes - residuals + ridge * dual, hessian + ridge * np.eye(len(dual))

    tolerance = 1e-12 * float(residuals @ residuals)
    return _minimize_newton(evaluate, differentiate, len(residuals), tolerance)


def round_balanced(weights: Floats, values: Floats, grid: Floats, rng: np.random.Generator) -> Ints:
    """Round each value to an adjacent grid index, so that the errors in weighted totals cancel."""
    below = np.searchsorted(grid, values, "right").clip(1, len(grid) - 1) - 1
    spacing = np.diff(grid)[below]
    fraction = (values - grid[below]) / spacing
    is_up = rng.random(len(values)) < fraction
    error = weights.T @ (spacing * (is_up - fraction))

    rows = np.flatnonzero((fraction > 0) & (fraction < 1))
    if len(rows) > _MAX_CANDIDATES:  # favour the rows of rare levels, which have a high leverage
        priority = np.einsum("ij,ij->i", weights, weights)[rows] / rng.exponential(size=len(rows))
        rows = rows[np.argpartition(-priority, _MAX_CANDIDATES)[:_MAX_CANDIDATES]]
    effects = weights[rows] * (spacing * np.where(is_up, -1, 1))[rows, None]
    is_up[rows] ^= _select_flips(effects, error, rng)
    return below + is_up


def _select_flips(effects: Floats, error: Floats, rng: np.random.Generator) -> Bools:
    """Local search for the rows whose `effects`, added to `error`, minimise its norm."""
    is_flipped, failure_count = np.zeros(len(effects), bool), 0
    squared_norms = np.einsum("ij,ij->i", effects, effects)
    for _ in range(_MAX_SEARCH_STEPS if len(effects) else 0):
        losses = 2 * effects @ error + squared_norms
        if losses.min() < 0:  # the best prefix, in random order, of the rows that each improve
            rows = rng.permutation(np.flatnonzero(losses < 0))
            errors = error + np.cumsum(effects[rows], axis=0)
            rows = rows[: np.argmin(np.einsum("ij,ij->i", errors, errors)) + 1]
        else:
            rows = _find_best_pair(effects, losses, rng)
        failure_count = 0 if len(rows) else failure_count + 1
        if failure_count == _MAX_FAILED_STEPS:
            break
        error = error + effects[rows].sum(axis=0)
        effects[rows] *= -1  # a second flip undoes the first
        is_flipped[rows] ^= True
    return is_flipped


def _find_best_pair(effects: Floats, losses: Floats, rng: np.random.Generator) -> Ints:
    """Two rows that nearly cancel make a smaller step than any one row can."""
    rows = rng.choice(len(effects), min(len(effects), _PAIR_CANDIDATES), replace=False)
    pair_losses = losses[rows] + losses[rows, None] + 2 * effects[rows] @ effects[rows].T
    np.fill_diagonal(pair_losses, 0)
    pair = np.array(np.unravel_index(np.argmin(pair_losses), pair_losses.shape))
    return rows[pair] if pair_losses.min() < 0 else rows[:0]
