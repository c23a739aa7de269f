"""Each method's credit for a log's conversions and revenue, reconciled with one total."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from incrowd import progress
from incrowd.aggregation.estimates import ClippedEstimates
from incrowd.arrays import Z_95, Floats, project_to_total
from incrowd.attribution.config import AttributionConfig
from incrowd.attribution.log import EventLog, infer_event_log
from incrowd.attribution.markov import linearize_credit, measure_chain
from incrowd.attribution.model import ConversionModel, fit_model, measure_model_credit
from incrowd.attribution.totals import (
    Clipping,
    NoisyTotals,
    estimate_conversion_clipping,
    estimate_revenue_clipping,
    estimate_scaled_clip,
    measure_totals,
)
from incrowd.attribution.window import estimate_window
from incrowd.core.session import PrivateSession
from incrowd.spec.column_formats import SECONDS_PER_DAY
from incrowd.spec.expressions import field
from incrowd.spec.interval import Interval
from incrowd.spec.journeys import RuleCredit
from incrowd.spec.queries import Stack
from incrowd.spec.schema import Schema

MODEL_METHODS = ("logistic", "shapley")
DEFAULT_HALF_LIFE = 7  # days, or periods where times are plain numbers
# Budget weights, relative to one method's credit for conversions.
_FIT_WEIGHT, _CHAIN_WEIGHT, _TOTAL_WEIGHT, _REVENUE_WEIGHT = 3.5, 1.0, 0.2, 0.7
# The most of the budget that each bound may take. A light tail takes less than half of that.
_CONVERSION_BOUND_SHARE, _REVENUE_BOUND_SHARE = 0.12, 0.3
_MIN_SHARE_EXPONENT = 0.3


@dataclass(frozen=True)
class CreditSplit:
    """One method's credit. The channels and the base, less the overlap, add up to the total."""

    channels: list[Interval]
    base: Interval
    overlap: Interval
    covariance: Floats  # its first rows and columns are the channels'


@dataclass(frozen=True)
class CreditEstimates:
    """Of conversions, or of revenue."""

    total: Interval
    methods: Mapping[str, CreditSplit]


@dataclass(frozen=True)
class Credit:
    config: AttributionConfig
    log: EventLog
    model: ConversionModel | None
    conversions: CreditEstimates
    revenue: CreditEstimates | None = None


def attribute_log(session: PrivateSession, config: AttributionConfig, schema: Schema) -> Credit:
    """Spends the whole budget."""
    log, methods = infer_event_log(session, config, schema), config.methods
    has_model = any(method in MODEL_METHODS for method in methods)
    window, rule_lookback = None, log.lookback_window
    if has_model or ("decay" in methods and not config.decay and not log.time_format.is_temporal):
        window = estimate_window(session, config, schema[config.time], log)
    if not config.decay:
        day = window.period if window and not log.time_format.is_temporal else SECONDS_PER_DAY
        rule_lookback = replace(rule_lookback, half_life=DEFAULT_HALF_LIFE * day)

    weights = [1.0, _REVENUE_WEIGHT] if config.value else [1.0]
    total_weight = (_TOTAL_WEIGHT + len(methods)) * sum(weights)
    total_weight += _FIT_WEIGHT * has_model + _CHAIN_WEIGHT * ("markov" in methods)
    rho = session.budget.rho_left
    multiplier = math.sqrt(total_weight / (2 * rho * _TOTAL_WEIGHT))  # of the total's noise
    # A channel has all of its noise, but only a share of the bias from clipping repeat converters.
    cost = rho * _CONVERSION_BOUND_SHARE
    clippings = [estimate_conversion_clipping(session, log, cost, 1.6 * multiplier)]
    if config.value:
        cost = rho * _REVENUE_BOUND_SHARE
        clippings.append(estimate_revenue_clipping(session, log, cost, multiplier))
    unit = session.budget.rho_left / total_weight * (1 - 1e-9)

    totals = []
    for clipping, weight in zip(clippings, weights, strict=True):
        vectors = Stack((field("value" if clipping.by_value else "conversions"),))
        total_session = session.allocate(unit * _TOTAL_WEIGHT * weight)
        totals.append(measure_totals(total_session, log, vectors, clipping.clip))
    conversions, model = max(float(totals[0].values[0]), log.converters), None
    if has_model and window:
        fit_session = session.allocate(unit * _FIT_WEIGHT)
        model = fit_model(fit_session, log, window, conversions, config.trend)
    if "markov" in methods:
        transitions = measure_chain(session.allocate(unit * _CHAIN_WEIGHT), log)

    def measure_credit(session: PrivateSession, method: str, clipping: Clipping) -> NoisyTotals:
        if model and method in MODEL_METHODS:
            return measure_model_credit(session, log, model, method == "shapley", clipping)
        if method != "markov":
            rule = RuleCredit(rule_lookback, method, clipping.by_value)  # type: ignore[arg-type]
            return measure_totals(session, log, rule, clipping.clip)
        mean_value = totals[1].values[0] / conversions if clipping.by_value else None
        vectors = linearize_credit(transitions, log, mean_value)
        # People who never convert have vectors too.
        clip = estimate_scaled_clip(session, log, vectors, clipping, 1.0, clipping.mean)
        return measure_totals(session, log, vectors, clip)

    progress.report_progress("Measuring the credit")
    estimates = []
    for total, clipping, weight in zip(totals, clippings, weights, strict=True):
        credits = {m: measure_credit(session.allocate(unit * weight), m, clipping) for m in methods}
        estimates.append(_reconcile_methods(total, credits, log, clipping))
    return Credit(config, log, model, *estimates)


def _reconcile_methods(
    total: NoisyTotals, credits: Mapping[str, NoisyTotals], log: EventLog, clipping: Clipping
) -> CreditEstimates:
    """Every method's entries add up to the same total: estimate it, and make them do so exactly."""
    measurements, size = [total, *credits.values()], len(log.channels)
    precisions = np.array([1 / one.privacy.sum() for one in measurements])
    pooled = float(np.average([one.values.sum() for one in measurements], weights=precisions))
    is_nonnegative, splits = not (clipping.by_value and log.has_refunds), {}
    for method, credit in credits.items():
        gains = credit.privacy.sum(axis=1) / credit.privacy.sum()
        values: Floats = credit.values + gains * (pooled - credit.values.sum())
        has_floor = is_nonnegative and method not in MODEL_METHODS
        if has_floor and pooled > 0:
            values = project_to_total(values, pooled)
        covariance = credit.privacy + credit.sampling
        parts = _compute_intervals(values, np.diag(covariance), clipping, has_floor, pooled)
        # An entry after the base subtracts the overlap.
        estimate, low, high = parts[-1] if len(parts) > size + 1 else (0.0, 0.0, 0.0)
        overlap = Interval(-estimate, -high, -low)
        splits[method] = CreditSplit(parts[:size], parts[size], overlap, covariance)
    variance = 1 / precisions.sum() + total.sampling[0]
    [interval] = _compute_intervals(np.array([pooled]), variance, clipping, is_nonnegative)
    return CreditEstimates(interval, splits)


def _compute_intervals(
    values: Floats, variances: Floats, clipping: Clipping, is_nonnegative: bool, total: float = 0.0
) -> list[Interval]:
    """A part of `total` gets any share of the excess that its interval makes plausible."""
    variances, positive, negative = variances.clip(0), 1.0, 0.0
    min_values = np.minimum(values, 0.0) if is_nonnegative else -math.inf
    if total:
        ends = values + np.outer([-Z_95, Z_95], np.sqrt(variances))
        shares = (ends.clip(0) if is_nonnegative else ends) / total
        # The larger the clipped accounts, the less they resemble the others in their channels.
        exponent = np.clip(2 * clipping.mean / clipping.clip, _MIN_SHARE_EXPONENT, 1)
        positive, negative = (side.max(axis=0).clip(0, 1) ** exponent for side in (shares, -shares))
    below = clipping.gain * negative + clipping.loss * positive
    above = clipping.gain * positive + clipping.loss * negative
    intervals = ClippedEstimates(values, variances, below, above, min_values).compute_intervals()
    return [Interval(*ends) for ends in intervals.tolist()]
