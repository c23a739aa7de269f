"""The observation window: the time range in which a log records conversions, and its periods."""

import math

import numpy as np

from incrowd.arrays import Floats
from incrowd.attribution.config import AttributionConfig
from incrowd.attribution.log import EventLog
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import PROBABLE_Z, allocate_budget, is_significant
from incrowd.spec.expressions import call, field, where
from incrowd.spec.hazard import ObservationWindow
from incrowd.spec.journeys import STRIDE_SCALE
from incrowd.spec.periods import SECONDS_PER_MONTH
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import ColumnSchema
from incrowd.spec.views import Where

DEFAULT_PERIODS, MAX_PERIODS = 60, 2000
_ROUND_SECONDS = (60, 3600, 6 * 3600, 86_400, 7 * 86_400, 28 * 86_400, 364 * 86_400)
_STRIDES = (3600, 86_400, 7 * 86_400)
_OUTLIER_SHARE = 0.002  # the share of people whose first or last event may lie outside the range
_MAX_BINS = 400


def estimate_window(
    session: PrivateSession, config: AttributionConfig, declared: ColumnSchema, log: EventLog
) -> ObservationWindow:
    rho = session.budget.rho_left
    tick = _find_tick(session, log, allocate_budget(rho, 1, log.converters / 100, 0.01))
    if declared.max is not None:
        tick = min(tick, log.time_format.step)
    padding = max(log.time_format.step - tick, 0)  # a date stands for its whole day
    if declared.min is None or declared.max is None:
        cost = allocate_budget(rho, 8, log.people / 200, 0.08)
        start, last = _estimate_span(session, declared, log, cost)
        span, cost = (
            last + padding + tick - start,
            allocate_budget(rho, 1, log.converters / 500, 0.04),
        )
        first, final = _estimate_conversion_range(session, start, span, tick, log, cost)
        start = first if declared.min is None else start
        last = final if declared.max is None else last + padding
    else:
        start, last = declared.min, declared.max + padding
        span = last + tick - start
    length = max(last - start, 0) + tick
    period = (
        config.period.compute_length(log.time_format)
        if config.period
        else _choose_period(span, log)
    )
    period = max(round(period / tick), 1) * tick
    if length / period > MAX_PERIODS:
        raise Refusal(f"The log spans more than {MAX_PERIODS:,} periods. Use a longer `period=`.")
    return ObservationWindow(start, start + length, min(period, length), tick)


def _find_tick(session: PrivateSession, log: EventLog, rho: float) -> float:
    """The time that one time stands for. A weekly log may be written in dates, or in seconds.

    Only converters are counted, as touches are often on a grid that conversions are not on.
    """
    step = log.time_format.step
    if log.time_format.is_temporal and log.time_format.resolution == "month":
        return SECONDS_PER_MONTH
    finest = min(step, 1 if log.time_format.is_temporal else 1 / STRIDE_SCALE)
    ticks = sorted({finest, step, *_STRIDES})
    stride = field("stride")
    fits = [call("modulo", stride, round(tick * STRIDE_SCALE)).equals(0) for tick in ticks[1:]]
    is_counted = (stride > 0) * (field("conversions") > 0)
    axis = Axis(where(is_counted, sum(fits[1:], fits[0]), -1), len(ticks))
    [noisy] = session.measure([(Count((axis,), log.view), rho)], "time range")
    for index, tick in enumerate(ticks[1:], 1):
        off_grid, on_grid = noisy.values[:index].sum(), noisy.values[index:].sum()
        is_refuted = off_grid > PROBABLE_Z * noisy.sigma * math.sqrt(index) + on_grid / 50
        if is_refuted or (tick > step and not is_significant(float(on_grid), noisy.sigma)):
            return ticks[index - 1]
    return ticks[-1]


def _estimate_span(
    session: PrivateSession, declared: ColumnSchema, log: EventLog, rho: float
) -> tuple[float, float]:
    """Roughly when people's first events start and their last events end."""
    tick = log.time_format.step
    configs = {
        e: HistogramConfig(field(e), tick, declared.min, declared.max) for e in ("first", "last")
    }
    first, last = measure_histograms(session, configs, rho, log.view).values()
    start = first.lows[_skip_outliers(first.counts)] * tick
    end = last.highs[::-1][_skip_outliers(last.counts[::-1])] * tick
    return float(min(start, end)), float(max(start, end))


def _skip_outliers(counts: Floats) -> int:
    return int(np.argmax(np.cumsum(counts) > _OUTLIER_SHARE * counts.sum()))


def _estimate_conversion_range(
    session: PrivateSession, start: float, span: float, tick: float, log: EventLog, rho: float
) -> tuple[float, float]:
    """The first and last times of conversions, which may fill only part of the span."""
    sigma = (2 * rho) ** -0.5
    bins = int(np.clip(log.converters / (8 * sigma), 1, _MAX_BINS))
    ticks = math.ceil(span / tick / bins - 1e-6)  # in a bin
    position = (log.time - (start - tick / 2)) / (ticks * tick)
    query = Count((Axis(position, bins),), (Where(log.converts),))
    [noisy] = session.measure([(query, rho)], "time range")
    threshold = PROBABLE_Z * sigma + noisy.values.sum() / bins / 20
    if noisy.values.max() <= threshold:
        return start, start + span - tick
    first = _count_empty_ticks(noisy.values, threshold, ticks)
    last = bins * ticks - 1 - _count_empty_ticks(noisy.values[::-1], threshold, ticks)
    return start + first * tick, start + min(last * tick, span - tick)


def _count_empty_ticks(counts: Floats, threshold: float, ticks: int) -> int:
    """Before the first conversions. A first bin that is thinner than the next is partly empty."""
    edge = int(np.argmax(counts > threshold))
    filled = counts[edge] / counts[edge : edge + 2].max()
    return edge * ticks + min(round((1 - filled) * ticks), ticks - 1)


def _choose_period(span: float, log: EventLog) -> float:
    """A round length that gives few periods, but follows a quick decay."""
    min_period = max(
        min(span / DEFAULT_PERIODS, log.lookback_window.half_life / 4), span / MAX_PERIODS * 2
    )
    if log.time_format.is_temporal:
        return next((seconds for seconds in _ROUND_SECONDS if seconds >= min_period), min_period)
    power = 10.0 ** math.floor(math.log10(min_period))
    return next(power * digit for digit in (1, 2, 5, 10, 20) if power * digit >= min_period)
