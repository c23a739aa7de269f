"""The logistic model's scores and credit, by one scan of each person's history.

A table of people by periods would not fit in memory, and none is built.
"""

import math

import numpy as np

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.kernels.expressions import vector_kernel
from incrowd.core.kernels.journeys import Events, get_events
from incrowd.core.kernels.partition import Partition
from incrowd.core.kernels.shares import compute_removal_shares, compute_shapley_shares
from incrowd.jit import jit
from incrowd.spec.hazard import (
    Baseline,
    Hazard,
    HazardCurvatures,
    HazardPoint,
    HazardScores,
    ModelCredit,
)

_SMALL_STEP = 1e-4  # of a perturbation, for a numerical derivative
_kernel = jit(error_model="numpy", allocates=False, forceinline=True)

EventArrays = tuple[
    Ints, Floats, Ints, Bools
]  # each person's first event; times, channels, conversions
Window = tuple[float, float, float, float]  # its start, end, period and tick
Decay = tuple[float, float]  # for how long a touch counts, and its decay rate
# A baseline's knots and rates; the integral of the rate up to each knot; its terms times their
# weights, and the integrals of rate times those; and the interval in which each of as many equal
# buckets of time starts.
BaselineTable = tuple[Floats, Floats, Floats, Floats, Floats, Ints]


@vector_kernel.register
def _get_scores(spec: HazardScores, rows: Partition) -> Floats:
    return _get_derivatives(spec.point, rows)[0]


@vector_kernel.register
def _get_curvatures(spec: HazardCurvatures, rows: Partition) -> Floats:
    return _get_derivatives(spec.point, rows)[1]


@vector_kernel.register
def _get_credit(spec: ModelCredit, rows: Partition) -> Floats:
    return rows.memory.latest(spec, lambda: _compute_credit(spec, rows))


def _compute_credit(spec: ModelCredit, rows: Partition) -> Floats:
    events, window = get_events(rows), spec.hazard.window
    width = spec.hazard.lookback_window.channels

    def compute_exposures() -> Floats:
        exposures = np.zeros((len(events.value), width))
        _fill_exposures(*_make_kernel_inputs(events, spec.hazard), np.eye(width), exposures)
        return exposures

    exposures = rows.get_or_compute(spec.hazard, compute_exposures)
    baseline, times = spec.hazard.baseline, events.time[events.converts] + window.tick / 2
    intervals = np.searchsorted(baseline.knots[1:-1], times, "right")
    share = compute_shapley_shares if spec.shapley else compute_removal_shares

    def compute_shares(coefficients: Floats) -> Floats:
        base = baseline.terms @ coefficients[:-width]
        shares = share(base[intervals], exposures * coefficients[-width:])
        return shares[:, : len(spec.scales)] * spec.scales

    shares = compute_shares(spec.coefficients)
    if spec.perturbations is not None:
        changed = [
            compute_shares(spec.coefficients + _SMALL_STEP * perturbation) - shares
            for perturbation in spec.perturbations
        ]
        shares = np.hstack(changed) / _SMALL_STEP
    values = events.value[:, None] if spec.by_value else 1.0
    return events.sum_by_person(events.person[events.converts], shares * values)


def _get_derivatives(point: HazardPoint, rows: Partition) -> tuple[Floats, Floats]:
    def compute_derivatives() -> tuple[Floats, Floats]:
        events, window = get_events(rows), point.hazard.window
        weights = np.ascontiguousarray(np.column_stack([point.whitener, point.coefficients]))
        time_weights, touch_weights = np.split(weights, [point.hazard.baseline.terms.shape[1]])
        scores, curvatures = np.zeros((2, len(events.draws), point.whitener.shape[1]))
        _fill_derivatives(
            *_make_kernel_inputs(events, point.hazard),
            touch_weights,
            _tabulate_baseline(point.hazard.baseline, time_weights),
            (float(window.start), float(window.end), float(window.period), float(window.tick)),
            (point.leverage / max(window.periods, 1), point.max_score_norm**2),
            point.hazard.is_once,
            events.draws / point.sample_fraction,
            np.empty((4, weights.shape[1])),
            scores,
            curvatures,
        )
        return scores, curvatures

    return rows.memory.latest(point, compute_derivatives)


def _make_kernel_inputs(events: Events, hazard: Hazard) -> tuple[EventArrays, Decay]:
    lookback_window, tick = hazard.lookback_window, hazard.window.tick
    channel = np.where(events.channel < lookback_window.channels, events.channel, -1)
    log = events.bounds, events.time, channel, events.converts
    lifetime = float(np.floor(lookback_window.lookback / tick + 1 + 1e-9)) * tick
    return log, (lifetime, lookback_window.decay_rate)


def _tabulate_baseline(baseline: Baseline, weights: Floats) -> BaselineTable:
    knots, rates, terms = baseline.knots, baseline.rates, baseline.terms @ weights
    lengths = rates * np.diff(knots)
    areas = terms * lengths[:, None]
    bucket_starts = np.linspace(knots[0], knots[-1], len(rates), endpoint=False)
    buckets = np.searchsorted(knots[1:-1], bucket_starts, "right")
    elapsed, integrals = np.cumsum(lengths) - lengths, np.cumsum(areas, axis=0) - areas
    return knots, rates, elapsed, terms, integrals, buckets


@_kernel
def _find_interval(knots: Floats, buckets: Ints, scale: float, time: float) -> np.uint64:
    """The interval that holds `time`, or the nearest one. `scale` is buckets per unit of time."""
    position = (time - knots[0]) * scale
    interval = buckets[int(min(position, len(buckets) - 1) if position > 0 else 0)]
    while interval + 1 < len(buckets) and knots[interval + 1] <= time:
        interval += 1
    return np.uint64(interval)  # an unsigned index needs no test for a negative one


@_kernel
def _advance_window(
    state: Floats,
    cursors: tuple[int, int, int],
    now: float,
    log: EventArrays,
    decay: Decay,
    weights: Floats,
) -> tuple[int, int]:
    """Add to `state` the weights of the touches up to `now`, and take out those that have expired.

    `cursors` are the oldest touch in it, the first not yet in it, and the end of the history.
    Returns the first two anew.
    """
    (oldest, upcoming, end), (_, time, channel, _), (lifetime, rate) = cursors, log, decay
    while upcoming < end and (time[upcoming] <= now or channel[upcoming] < 0):
        if channel[upcoming] >= 0:
            factor = math.exp(rate * (time[upcoming] - now)) if rate else 1.0
            for column in range(len(state)):
                state[column] += factor * weights[channel[upcoming], column]
        upcoming += 1
    while oldest < upcoming and (time[oldest] + lifetime <= now or channel[oldest] < 0):
        if channel[oldest] >= 0:
            factor = math.exp(rate * (time[oldest] - now)) if rate else 1.0
            for column in range(len(state)):
                state[column] -= factor * weights[channel[oldest], column]
        oldest += 1
    return oldest, upcoming


@_kernel
def _fill_exposures(log: EventArrays, decay: Decay, weights: Floats, exposures: Floats) -> None:
    """The exposure to each channel at each conversion."""
    (bounds, time, _, converts), row = log, 0
    for person in range(len(bounds) - 1):
        oldest = upcoming = before = bounds[person]
        end = bounds[person + 1]
        for event in range(bounds[person], end):
            if converts[event]:
                state, now = exposures[row], time[event]
                if upcoming > bounds[person]:
                    factor = math.exp(decay[1] * (time[before] - now))
                    for column in range(len(state)):
                        state[column] = exposures[row - 1, column] * factor
                oldest, upcoming = _advance_window(
                    state, (oldest, upcoming, end), now, log, decay, weights
                )
                before, row = event, row + 1


@_kernel
def _find_risk_interval(
    log: EventArrays, person: int, window: Window, is_once: bool
) -> tuple[float, float]:
    """From when, and until when, a person could convert: a whole number of their ticks."""
    (bounds, time, _, converts), (start, end, _, tick) = log, window
    entry = stop = math.inf
    for event in range(bounds[person], bounds[person + 1]):
        if not converts[event]:
            entry = min(entry, time[event])
        elif is_once:
            stop = min(stop, time[event] + tick)
    first = entry + max(np.ceil((start - entry) / tick - 0.5), 0) * tick
    return first, min(stop, entry + np.ceil((end - entry) / tick - 0.5) * tick)


@_kernel
def _fill_derivatives(
    log: EventArrays,
    decay: Decay,
    weights: Floats,
    baseline: BaselineTable,
    window: Window,
    limits: tuple[float, float],
    is_once: bool,
    draws: Floats,
    scratch: Floats,
    scores: Floats,
    curvatures: Floats,
) -> None:
    """The score and curvature of each person whose draw is below 1.

    A channel's row of `weights` is its whitened form, then its coefficient.

    A period is cut short when exposure changes, and then counts for its part of a whole one, by
    the baseline's rates. So a conversion meets exactly the touches that came before it, as does
    time without one. A piece has the mean of the baseline's terms, but a conversion has their
    values at its own time.
    """
    bounds, time, _, converts = log
    start, _, period, tick = window
    frequency, (knots, rates, elapsed, time_terms, integrals, buckets) = 1 / period, baseline
    size, scale = scores.shape[1], len(buckets) / (knots[-1] - knots[0])
    state, terms, means, cumulative = scratch[0], scratch[1], scratch[2], scratch[3]
    for person in range(len(draws)):
        if draws[person] >= 1:
            continue
        now, stop = _find_risk_interval(log, person, window, is_once)
        oldest = upcoming = event = bounds[person]
        end, draw, mass, change = bounds[person + 1], draws[person], 0.0, now
        kept_square = 1.0
        shift = now - start - np.rint((now - start) / tick) * tick  # of the person's ticks
        interval = _find_interval(knots, buckets, scale, now - shift)
        area = (now - shift - knots[interval]) * rates[interval]
        before = elapsed[interval] + area
        for column in range(size + 1):
            cumulative[column] = integrals[interval, column] + area * time_terms[interval, column]
            state[column] = 0.0
        while now < stop:
            if change <= now:
                cursors = oldest, upcoming, end
                oldest, upcoming = _advance_window(state, cursors, now, log, decay, weights)
                change = time[upcoming] if upcoming < end else math.inf
                change = min(change, time[oldest] + decay[0]) if oldest < upcoming else change
            until, decay_factor, mean_decay = min(change, now + period), 1.0, 1.0
            if decay[1]:  # without `stop`, which depends on the outcome
                decay_factor = math.exp(decay[1] * (now - until))
                mean_decay = math.exp(decay[1] * min(now - until + tick, 0) / 2)
            until = min(until, stop)
            if until <= now:  # times too large for a period to move them
                break

            interval = _find_interval(knots, buckets, scale, until - shift)
            area = (until - shift - knots[interval]) * rates[interval]
            duration, before = elapsed[interval] + area - before, elapsed[interval] + area
            is_empty, inverse, square, last = duration < 1e-7 * period, 1 / duration, 0.0, 0.0
            for column in range(size + 1):
                square += last * last  # so the last column, the log-odds, is left out
                value = time_terms[interval, column]
                integral = integrals[interval, column] + area * value
                mean = value if is_empty else (integral - cumulative[column]) * inverse
                last = mean + mean_decay * state[column]
                cumulative[column], means[column], terms[column] = integral, mean, last
                state[column] *= decay_factor
            probability, part = 1 / (1 + math.exp(-last)), max(duration, 0.0) * frequency
            leverage = probability * (1 - probability) * square
            weight = limits[0] / leverage if leverage > limits[0] else 1.0
            weight = min(weight, math.sqrt(limits[1] / square)) if square > limits[1] else weight

            outcomes, latest = 0, -math.inf
            while event < end and time[event] < until:
                if converts[event] and time[event] >= now and time[event] > latest:
                    outcomes, latest = outcomes + 1, time[event]
                    interval = _find_interval(knots, buckets, scale, latest - shift + tick / 2)
                    for column in range(size):
                        deviation = time_terms[interval, column] - means[column]
                        scores[person, column] += weight * deviation
                event += 1
            residual = weight * (outcomes - part * probability)
            for column in range(size):
                scores[person, column] += residual * terms[column]

            # Keep one piece's direction, each with a probability in proportion to its curvature.
            added = weight * part * leverage
            mass += added
            if draw * mass < added:
                draw *= mass / added
                kept_square = square
                for column in range(size):
                    curvatures[person, column] = terms[column]
            elif added > 0:
                draw = (draw * mass - added) / (mass - added)
            now = until
        for column in range(size):
            curvatures[person, column] *= math.sqrt(mass / kept_square)
