"""The weekdays of dates, and the hours of timestamps."""

from collections.abc import Mapping

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.session import Measurement
from incrowd.inference.histograms import HistogramTree
from incrowd.inference.session import Session
from incrowd.inference.shrinkage import shrink_counts
from incrowd.spec.column_formats import SECONDS_PER_DAY
from incrowd.spec.expressions import call, where
from incrowd.spec.patterns import FIRST_MONDAY, SECONDS_PER_WEEK, WeeklyCycle
from incrowd.spec.queries import Axis, Count

_WEEKDAY_COST, _HOUR_COST = 0.2, 0.5  # in the column's budgets
_MIN_WIDTH = 2  # steps
_WORKDAY_COUNT = 5
_SLOT_COUNTS = (8, 24, 48, 96)  # in a day
_MIN_SLOT_PRECISION = 4  # a mean slot's people per standard deviation of noise
_MIN_WEIGHT = 1e-6  # of the mean


def measure_cycles(
    session: Session, trees: Mapping[str, HistogramTree], budgets: Mapping[str, float]
) -> dict[str, WeeklyCycle]:
    """For columns of seconds since 1970. Workdays and weekends have hours of their own."""
    requests, slot_counts = [], {}
    for name, tree in trees.items():
        step, budget = tree.config.step, min(budgets[name], session.budget.rho_left / len(trees))
        seconds = call("modulo", tree.config.value - FIRST_MONDAY, SECONDS_PER_WEEK)
        day = where(tree.select_rows(_MIN_WIDTH), call("floor", seconds / SECONDS_PER_DAY), np.nan)
        requests.append((Count((Axis(day, 7),)), _WEEKDAY_COST * budget))
        if step < SECONDS_PER_DAY:
            precision = tree.count_rows(_MIN_WIDTH) * (2 * _HOUR_COST * budget) ** 0.5
            limit = min(precision / _MIN_SLOT_PRECISION, SECONDS_PER_DAY / step)
            sizes = [n for n in _SLOT_COUNTS if n <= limit and not SECONDS_PER_DAY / n % step]
            size = slot_counts[name] = max(sizes, default=_SLOT_COUNTS[0])
            slot = call("floor", (seconds - day * SECONDS_PER_DAY) * size / SECONDS_PER_DAY)
            code = (day >= _WORKDAY_COUNT) * size + slot
            requests.append((Count((Axis(code, 2 * size),)), _HOUR_COST * budget))
    answers, cycles = iter(session.measure(requests, "single columns")), {}
    for name, tree in trees.items():
        noisy = next(answers)
        weights = _normalize(shrink_counts(noisy.values, noisy.sigma)[0])[:, None]
        if name in slot_counts:
            hours = _estimate_hours(next(answers), float(weights[_WORKDAY_COUNT:].sum()))
            weights = weights * hours[(np.arange(7) >= _WORKDAY_COUNT).astype(int)]
        if np.ptp(weights) > _MIN_WEIGHT:
            cycles[name] = WeeklyCycle(tuple(weights.ravel().tolist()), tree.config.step)
    return cycles


def _estimate_hours(noisy: Measurement, weekend_fraction: float) -> Floats:
    """Each kind of day's fractions by slot. One with too few people takes the other's."""
    counts = noisy.values.reshape(2, -1)
    sizes = np.array([1 - weekend_fraction, weekend_fraction]) * counts.sum()
    is_measurable = sizes > counts.shape[1] * noisy.sigma
    rows = np.where(is_measurable, [0, 1], sizes.argmax())
    return np.array([_normalize(shrink_counts(counts[row], noisy.sigma)[0]) for row in rows])


def _normalize(counts: Floats) -> Floats:
    counts = np.maximum(counts, _MIN_WEIGHT * max(float(counts.mean()), 1))
    return counts / counts.sum()
