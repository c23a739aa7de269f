"""A logistic model of converting on cumulative exposure, and the credit that it gives."""

import math
from dataclasses import dataclass, replace

import numpy as np

from incrowd.arrays import Bools, Floats
from incrowd.attribution.baseline import estimate_baseline
from incrowd.attribution.log import EventLog
from incrowd.attribution.totals import (
    PURPOSE,
    Clipping,
    NoisyTotals,
    estimate_scaled_clip,
    measure_counts,
    measure_totals,
)
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal
from incrowd.inference.noisy_counts import UNDECIDED_Z, allocate_budget, is_significant
from incrowd.regression.limits import compute_leverage_limit
from incrowd.regression.newton import Likelihood, NewtonQueries, Solution, solve_newton
from incrowd.regression.preconditioner import Preconditioner
from incrowd.spec.hazard import (
    Hazard,
    HazardCurvatures,
    HazardPoint,
    HazardScores,
    ModelCredit,
    ObservationWindow,
)
from incrowd.spec.journeys import Touches
from incrowd.spec.queries import OuterProductSum, Sum

_SLOPES_SHARE = 0.15
_BASE_SCALE = 0.7  # of the base and the overlap, in a vector of credit
# A lower limit than a regression's: it weights moments, which adds no bias, and cuts the noise in
# the Hessian, whose small eigenvalues (exposure against time) set the intervals' widths.
_LEVERAGE_FACTOR = 0.4
# A large log is first fitted on a sample, if noise leaves even that fit precise. A resolution is
# the number of converters times the square root of the budget.
_PILOT_FRACTION, _MIN_PILOT_PEOPLE, _MIN_PILOT_RESOLUTION = 1 / 10, 200_000, 4000
_MIN_PERIODS = 3  # for a trend
_MAX_STANDARD_ERROR = 0.5  # in log-odds for a standard deviation of a term


@dataclass(frozen=True)
class ConversionModel:
    """The fit's terms are the baseline's, and then the exposure to each channel."""

    hazard: Hazard
    fit: Solution
    exposures: Floats  # a high but ordinary exposure to each channel
    is_fitted: Bools  # False for a channel with too few touches to have an effect of its own

    @property
    def effects(self) -> Floats:
        return self.fit.coefficients[-len(self.exposures) :]

    @property
    def effect_covariance(self) -> Floats:
        size = len(self.exposures)
        return (self.fit.privacy + self.fit.sampling)[-size:, -size:]


def fit_model(
    session: PrivateSession,
    log: EventLog,
    window: ObservationWindow,
    conversions: float,
    trend: bool,
) -> ConversionModel:
    """Spends the budget."""
    size, rho = len(log.channels), session.budget.rho_left
    rate = conversions / log.people / window.periods
    if rate > 0.5 and window.period > window.tick and window.periods > 1:
        raise Refusal("People convert in most periods, so the model needs a shorter `period=`.")
    cost = allocate_budget(rho, size, log.people / 1000, 0.06)
    counts = measure_counts(session.allocate(cost), log, Touches(size), guess=16)
    is_fitted = is_significant(counts.values, counts.sigma, UNDECIDED_Z) | (not log.is_declared)

    lookback_window, length = log.lookback_window, window.end - window.start
    kept = min(0.5, lookback_window.lookback / length, 1.5 * lookback_window.half_life / length)
    touches = np.maximum(counts.values, counts.sigma)
    means = touches / log.people * kept
    spreads = np.sqrt(means + means**2 / 2)
    has_trend = trend and window.periods >= _MIN_PERIODS
    baseline, slopes = estimate_baseline(session, log, window, touches.sum(), spreads, trend)
    hazard = Hazard(log.lookback_window, window, baseline, log.is_once)

    # Terms are centered and scaled, and exposures are decorrelated from the baseline's terms.
    controls = np.ones(len(slopes) - 1)
    restore = np.diag(np.r_[1, math.sqrt(12) / window.periods, controls, 1 / spreads])
    slopes[0] *= has_trend
    restore[1:-size, -size:] = -slopes / spreads
    restore[0, 1:] = -np.r_[window.periods / 2, 0 * controls, means] @ restore[1:, 1:]
    restore = restore[:, np.r_[True, has_trend, controls > 0, is_fitted]]

    rho = session.budget.rho_left
    likelihood = _HazardLikelihood(hazard, restore, min(rate, 0.5), log, rho)
    fit: Solution = solve_newton(session, likelihood, log.people, rho, log.view)
    fit = _reset_unidentified(fit, likelihood.coefficients)
    privacy, sampling = (restore @ part @ restore.T for part in (fit.privacy, fit.sampling))
    fit = Solution(restore @ fit.coefficients, privacy, sampling, fit.converged)
    return ConversionModel(hazard, fit, np.maximum(means + 2 * spreads, 1), is_fitted)


def _reset_unidentified(fit: Solution, start: Floats) -> Solution:
    """Undo the fit in directions that the data do not identify, as between collinear channels.

    There the estimate is noise, which exponentials would turn into extreme credit.
    """
    variances, axes = np.linalg.eigh(fit.privacy + fit.sampling)
    is_unidentified = variances > _MAX_STANDARD_ERROR**2
    projection = axes[:, ~is_unidentified] @ axes[:, ~is_unidentified].T
    return Solution(
        start + projection @ (fit.coefficients - start),
        projection @ fit.privacy @ projection
        + _MAX_STANDARD_ERROR**2 * (np.eye(len(start)) - projection),
        projection @ fit.sampling @ projection,
        fit.converged,
    )


class _HazardLikelihood(Likelihood):
    """Over standardized terms, whose coefficients b are `restore @ b` for the plain terms."""

    def __init__(
        self, hazard: Hazard, restore: Floats, rate: float, log: EventLog, rho: float
    ) -> None:
        size = restore.shape[1]
        self._hazard, self._restore, self._view = hazard, restore, log.view
        self._curvature = rate * (1 - rate) * hazard.window.periods
        limit = _LEVERAGE_FACTOR * compute_leverage_limit(log.people, size, rho)
        self._leverage = max(limit, 2 * size)
        self._max_score_norm = max(1.5, 0.55 * (2 * rho * log.converters / size) ** 0.2)
        self.coefficients = np.eye(size)[0] * math.log(rate / (1 - rate))
        self.hessian = np.eye(size) * self._curvature
        # At least one touch, if a channel is rare.
        self.units = np.maximum(restore[-len(log.channels) :].sum(axis=0), 1)
        self.clip = 3 * math.sqrt(size / min(self._curvature, 1))
        if log.people > _MIN_PILOT_PEOPLE and log.converters * rho**0.5 > _MIN_PILOT_RESOLUTION:
            self.pilot_fraction = _PILOT_FRACTION
        self._latest: tuple[Floats, Preconditioner, NewtonQueries] | None = None

    def sums(self, coefficients: Floats, metric: Preconditioner) -> NewtonQueries:
        """The same object for the same point, so that the engine walks the histories once."""
        latest = self._latest
        if not latest or latest[0] is not coefficients or latest[1] is not metric:
            latest = self._latest = coefficients, metric, self._make_queries(coefficients, metric)
        return latest[2]

    def _make_queries(self, coefficients: Floats, metric: Preconditioner) -> NewtonQueries:
        one_conversion = math.sqrt(len(coefficients) / metric.hessian[0, 0])
        point = HazardPoint(
            self._hazard,
            self._restore @ coefficients,
            self._restore @ metric.whitener,
            self._leverage,
            self._max_score_norm * one_conversion,
            self.sample_fraction,
        )
        curvatures = OuterProductSum(HazardCurvatures(point), math.sqrt(self._leverage), self._view)
        return NewtonQueries(HazardScores(point), curvatures, min_clip=one_conversion)

    def distance(self, step: Floats, metric: Preconditioner) -> float:
        whitened = np.linalg.norm(np.linalg.solve(metric.whitener, step))
        return min(float(np.linalg.norm(step)), float(whitened) / math.sqrt(self._curvature))


def measure_model_credit(
    session: PrivateSession,
    log: EventLog,
    model: ConversionModel,
    shapley: bool,
    clipping: Clipping,
) -> NoisyTotals:
    """The credit at the fitted coefficients, with their errors carried through its slopes."""
    coefficients, covariance = model.fit.coefficients, model.fit.privacy + model.fit.sampling
    # Stretch the entries of weak channels, so that noise on the strong ones' scale spares them.
    effects = np.abs(model.effects) + np.sqrt(np.diag(model.effect_covariance))
    rest = np.ones(1 if shapley or len(effects) == 1 else 2)
    scales = np.r_[np.clip(effects * model.exposures, 0.05, 1) ** -0.5, rest * _BASE_SCALE]
    credit = ModelCredit(model.hazard, coefficients, shapley, scales, clipping.by_value)
    credit_session = session.allocate(session.budget.rho_left * (1 - _SLOPES_SHARE))
    clip = estimate_scaled_clip(credit_session, log, credit, clipping, _BASE_SCALE)
    totals = measure_totals(credit_session, log, credit, clip)

    # Axes along which the coefficients' errors are independent, each one standard error long.
    units = np.sqrt(np.diag(covariance)) + 1e-300
    sizes, axes = np.linalg.eigh(covariance / units / units[:, None])
    sizes, axes = np.sqrt(sizes[sizes > 1e-12]), axes[:, sizes > 1e-12]
    perturbations, inverse = (axes * sizes).T * units, (axes / sizes).T / units
    perturbed = replace(credit, perturbations=perturbations)
    min_ratio = np.linalg.norm(np.sqrt(np.diag(model.effect_covariance)) * model.exposures) / 2
    clip = estimate_scaled_clip(session, log, perturbed, clipping, float(min_ratio) + 1e-9)
    [changes] = session.measure(
        [(Sum(perturbed, clip, log.view), session.budget.rho_left)], PURPOSE
    )
    slopes = changes.values.reshape(len(perturbations), -1).T @ inverse
    errors = (slopes @ part @ slopes.T for part in (model.fit.privacy, model.fit.sampling))
    return totals.add_error(*errors).scale(1 / scales)
