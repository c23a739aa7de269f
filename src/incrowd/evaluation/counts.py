"""Four estimators of a count model on a panel, by exact maximum likelihood.

All are one model: Poisson counts whose rate is multiplied, for each group of rows, by a gamma
variable of mean 1 and shape θ. Groups are people (random effects) or single rows (negative
binomial); θ → ∞ is the pooled Poisson, and θ = 0 is the conditional fixed-effects likelihood.
"""

import numpy as np
from scipy import sparse

from incrowd.arrays import Bools, Floats, Ints
from incrowd.synthesis.postprocessing.score_equations import estimate_dispersion

ESTIMATORS = ("pooled", "negbin", "random", "fixed")
_MAX_STEPS, _RANK_TOLERANCE = 50, 1e-11


def fit_count_model(estimator: str, x: Floats, y: Floats, people: Ints) -> Floats:
    """A coefficient for each column of `x`, or NaN where the estimator cannot identify it."""
    if estimator == "fixed":  # a person whose counts are all 0 carries no information
        active = np.bincount(people, y)[people] > 0
        x, y, people = x[active], y[active], people[active]
    coefficients = np.full(x.shape[1], np.nan)
    if not y.any():
        return coefficients
    rows = np.arange(len(y))
    groups = np.unique(people, return_inverse=True)[1] if estimator in ("random", "fixed") else rows
    indicators = sparse.csr_array((np.ones(len(y)), (groups, rows)))
    scale = np.sqrt((x**2).mean(0)).clip(1e-300)
    x = x / scale
    if estimator == "fixed":
        x = x - ((indicators @ x) / indicators.sum(1)[:, None])[groups]
    if (usable := _find_independent_columns(x)).any():
        coefficients[usable] = _maximize_likelihood(estimator, x[:, usable], y, indicators)
    return coefficients / scale


def _find_independent_columns(x: Floats) -> Bools:
    """The columns that those before them do not span."""
    gram, is_independent = x.T @ x / len(x), np.zeros(x.shape[1], bool)
    for index in range(len(is_independent)):
        if gram[index, index] > _RANK_TOLERANCE:
            is_independent[index] = True
            gram = gram - np.outer(gram[index], gram[index]) / gram[index, index]
    return is_independent


def _maximize_likelihood(
    estimator: str, x: Floats, y: Floats, indicators: sparse.csr_array
) -> Floats:
    """Damped Newton steps in β alternate with estimates of θ. `indicators` sums within groups."""
    totals = indicators @ y

    def compute_rates(beta: Floats) -> Floats:
        return np.exp((x @ beta).clip(-100, 100))

    def compute_log_likelihood(rates: Floats, theta: float) -> float:
        if np.isinf(theta):
            return float(y @ np.log(rates) - rates.sum())
        return float(y @ np.log(rates) - (totals + theta) @ np.log(indicators @ rates + theta))

    beta = np.linalg.lstsq(x, np.log(y + y.mean()) - np.log(2))[0]
    for _ in range(_MAX_STEPS):
        rates, theta = compute_rates(beta), np.inf if estimator == "pooled" else 0.0
        if estimator in ("negbin", "random"):
            theta = 1 / estimate_dispersion(totals, indicators @ rates)
        means, absorbed = rates, 0.0
        if np.isfinite(theta):
            exposure = indicators @ rates + theta
            effects, sums = (totals + theta) / exposure, indicators @ (x * rates[:, None])
            means, absorbed = rates * (effects @ indicators), (sums.T * (effects / exposure)) @ sums
        step = np.linalg.lstsq((x.T * means) @ x - absorbed, x.T @ (y - means))[0]
        current = compute_log_likelihood(rates, theta)
        while compute_log_likelihood(compute_rates(beta + step), theta) < current:
            if np.abs(step).max() < 1e-9:
                break
            step /= 2
        beta = beta + step
        if np.abs(step).max() < 1e-6:
            break
    return beta
