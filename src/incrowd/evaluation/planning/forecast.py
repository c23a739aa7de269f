"""The error that privacy noise will add, computed from each method's budget allocation and no data.

Every error is the standard deviation that noise adds to one standardised effect.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from incrowd.core.budget import Budget
from incrowd.errors import UserError
from incrowd.regression.forecast import forecast_noise_ratio
from incrowd.spec.formula import Formula, parse_formula
from incrowd.spec.queries import TrainingSchedule
from incrowd.synthesis.gan import schedule as gan
from incrowd.synthesis.marginal.plan import SELECTION_FRACTION, choose_marginal_count
from incrowd.synthesis.pipeline import POPULATION_SHARE, compute_inference_share

EPSILON_SEARCH_RANGE = (1e-3, 1e3)
POPULATION_RANGE = (100.0, 1e10)
# These three are set from simulations; `benchmarks/plan.py accuracy` checks them.
_REGRESSION_FACTOR, _TABLE_FACTOR = 0.85, 0.8
_SMALL_POPULATION = (
    40  # people × √ρ at which estimating types, scales and a Hessian doubles the error
)
_GRID_SIZE = 2**16


@dataclass(frozen=True)
class ForecastConfig:
    """What is to be analysed. `rate` is the fraction of ones in a logit, and None otherwise."""

    columns: int
    terms: int  # the intercept included
    rate: float | None
    delta: float


class MethodForecast(TypedDict, total=False):
    """The quantities that the options determine. None means that no value in range is enough."""

    effect: str
    epsilon_needed: float | None
    sampling_error: float
    people_needed: int | None
    error: float
    z: float  # the mean absolute error, in standard errors of the real estimate


@dataclass(frozen=True)
class ErrorModel:
    name: str
    effect: str  # the quantity whose error is forecast
    compute_noise: Callable[[ForecastConfig, float, Budget], float]
    depends_on_rate: bool = False  # the effect is in log odds if the model is a logit

    def forecast(
        self, config: ForecastConfig, people: int | None, epsilon: float | None, precision: float
    ) -> MethodForecast:
        result = MethodForecast(effect=self.effect)
        if people:
            result["epsilon_needed"] = self.solve_epsilon(config, people, precision)
            result["sampling_error"] = self._get_unit_stddev(config) / math.sqrt(people)
        if epsilon:
            result["people_needed"] = self.solve_people(config, epsilon, precision)
        if people and epsilon:
            result["error"] = self.compute_error(config, people, epsilon)
            result["z"] = math.sqrt(2 / math.pi) * result["error"] / result["sampling_error"]
        return result

    def compute_error(self, config: ForecastConfig, people: float, epsilon: float) -> float:
        noise = self.compute_noise(config, people, Budget(epsilon, config.delta))
        return self._get_unit_stddev(config) * noise

    def solve_epsilon(self, config: ForecastConfig, people: float, error: float) -> float | None:
        return _bisect(
            lambda e: self.compute_error(config, people, e) <= error, *EPSILON_SEARCH_RANGE
        )

    def solve_people(self, config: ForecastConfig, epsilon: float, error: float) -> int | None:
        people = _bisect(
            lambda n: self.compute_error(config, n, epsilon) <= error, *POPULATION_RANGE
        )
        return None if people is None else math.ceil(people)

    def _get_unit_stddev(self, config: ForecastConfig) -> float:
        """The standard deviation of one person's contribution to the effect."""
        rate = config.rate if self.depends_on_rate else None
        return 1.0 if rate is None else (rate * (1 - rate)) ** -0.5


def parse_formula_without_data(model: str) -> Formula:
    """Anything that could name a column is taken to do so."""
    if re.search(r"[~+]\s*\.(?!\d)", model):
        raise UserError("Without data, `.` in a formula stands for nothing. Give `terms=` instead.")
    quoted = re.findall(r"`([^`]+)`|'([^']+)'|\"([^\"]+)\"", model)
    return parse_formula(model, [*map("".join, quoted), *re.findall(r"[\w.]+", model)])


def _compute_regression_noise(config: ForecastConfig, people: float, budget: Budget) -> float:
    rho = budget.rho * (1 - POPULATION_SHARE)
    overhead = _REGRESSION_FACTOR * (1 + _SMALL_POPULATION / (people * math.sqrt(rho)))
    return overhead * forecast_noise_ratio(people, config.terms, rho, config.rate) / people**0.5


def _compute_synthesis_rho(config: ForecastConfig, people: float, budget: Budget) -> float:
    share = compute_inference_share(config.columns, config.columns, people, budget.rho)
    return budget.rho * (1 - POPULATION_SHARE - share)


def _compute_marginal_noise(config: ForecastConfig, people: float, budget: Budget) -> float:
    rho = _compute_synthesis_rho(config, people, budget)
    table_rho = rho * (1 - SELECTION_FRACTION) / choose_marginal_count(config.columns, people, rho)
    return _compute_correlation_error(1 / math.sqrt(2 * table_rho) / people)


def _compute_correlation_error(cell_noise: float) -> float:
    """At the best L levels a column: noise adds L * cell_noise, and coarseness about 1 / L²."""
    return _TABLE_FACTOR * cell_noise ** (2 / 3)


def _compute_gradient_noise(config: ForecastConfig, people: float, budget: Budget) -> float:
    """All pairs of columns share one clipping norm, and noise averages over all the steps."""
    rho = _compute_synthesis_rho(config, people, budget) * (1 - gan.MARGINALS_SHARE)
    schedule = gan.make_schedule(people, rho)
    sigma = compute_noise_multiplier(schedule, budget.order) * config.columns / gan.PAIRS_SHARE**0.5
    return _compute_correlation_error(sigma / math.sqrt(schedule.steps) / (schedule.rate * people))


def compute_noise_multiplier(schedule: TrainingSchedule, order: float) -> float:
    """What DP-SGD's accountant will choose, without its library, which is optional and slow.

    The divergence is Mironov, Talwar and Zhang's sum for a integer order.
    """
    unsampled, degree = math.sqrt(schedule.steps / (2 * schedule.rho)), math.ceil(order)
    if schedule.rate >= 1:
        return unsampled
    counts = np.arange(degree + 1)
    log_binomials = np.r_[0, np.cumsum(np.log((degree - counts[:-1]) / counts[1:]))]
    log_pmf = (
        log_binomials
        + counts * math.log(schedule.rate)
        + (degree - counts) * math.log1p(-schedule.rate)
    )

    def is_enough(sigma: float) -> bool:
        logs = log_pmf + counts * (counts - 1) / (2 * sigma**2)
        moment = logs.max() + math.log(np.exp((logs - logs.max()).clip(-50)).sum())
        return schedule.steps * moment / (degree - 1) <= schedule.rho * order

    return _bisect(is_enough, unsampled * schedule.rate / 2, unsampled) or unsampled


def _bisect(is_enough: Callable[[float], bool], low: float, high: float) -> float | None:
    """The least value on a geometric grid that is enough, if any. The errors are not continuous."""
    ratio = (high / low) ** (1 / _GRID_SIZE)
    index = bisect_left(range(_GRID_SIZE), True, key=lambda i: is_enough(low * ratio ** (i + 1)))
    return low * ratio ** (index + 1) if index < _GRID_SIZE else None


ERROR_MODELS = (
    ErrorModel(
        "regress",
        "a coefficient, for a standard deviation of its term",
        _compute_regression_noise,
        depends_on_rate=True,
    ),
    ErrorModel(
        "share", "the correlation of two columns in a synthetic table", _compute_marginal_noise
    ),
    ErrorModel(
        "gan",
        "that correlation, if DP-SGD trains the GAN as well as its noise allows",
        _compute_gradient_noise,
    ),
)
