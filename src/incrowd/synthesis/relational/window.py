"""The window in which a table's times lie, and histograms of their start and their gaps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from incrowd.core.session import PrivateSession
from incrowd.inference.bins import make_bins
from incrowd.inference.change_points import find_start
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import PROBABLE_Z, OneWayMarginal
from incrowd.spec.column_formats import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    TIME_RESOLUTIONS,
    ColumnFormat,
)
from incrowd.spec.encodings import Bins
from incrowd.spec.expressions import (
    Expr,
    call,
    constant,
    field,
    lag,
    per_person,
)
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import ColumnSchema
from incrowd.spec.views import Where
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.relational.clock import GAP, START, Anchor, Calendar, Clock
from incrowd.synthesis.relational.siblings import Siblings

PURPOSE, PACE = "times of events", "\0pace"
_INTEGER, _COMPLETE = ColumnFormat("integer"), ColumnSchema(missing=False)
_MIN_CELLS, _MAX_CELLS = 240, 250_000
_MIN_DAILY_START = 14  # days: in a longer window, the calendar alone gives the first row's hour
_RESOLUTION_SHARE, _MIN_ROUND_FRACTION = 0.06, 0.85
_TAIL_FRACTION = 0.015  # of the histogram, that may lie outside the window on each side
_MIN_WINDOW_SIGNAL = 30.0  # people over noise, to find change points
_MAX_OVERSHOOT = 0.01  # of the window, by which a gap may pass its end
_MAX_VIOLATIONS = 0.01  # of the people: a few errors do not disprove an order between two dates
_WINDOW_SHARE, _ANCHOR_SHARE = 0.3, 0.08  # of the budget
_START_SHARE = 0.45  # of what those leave; the gaps get the rest


@dataclass(frozen=True)
class ClockLayout:
    """A clock that has no factors yet, and its variables as fields of `siblings`."""

    clock: Clock
    siblings: Siblings
    start: ChainVariable
    gap_margin: OneWayMarginal | None  # None where no row has a sibling


def measure_clock(
    session: PrivateSession,
    siblings: Siblings,
    encoding: Bins,
    declared: ColumnSchema,
    anchors: Mapping[str, tuple[Bins, Expr]],
    person_count: float,
    has_gaps: bool,
) -> ClockLayout:
    """Spends the session's budget. `anchors` are the dates that a group's rows share."""
    rho = session.budget.rho_left
    calendar = _find_window(
        session, siblings, encoding, declared, person_count, _WINDOW_SHARE * rho
    )
    steps = build_steps(calendar, field(encoding.name))
    opening, closing = _find_anchors(
        session,
        siblings,
        field(encoding.name),
        calendar.column_format,
        anchors,
        _ANCHOR_SHARE * rho,
    )
    span, unit = calendar.high - calendar.low, _choose_start_unit(calendar)
    low, stop = constant(calendar.low), constant(calendar.high + 1)
    if opening:
        low = call("maximum", build_steps(calendar, anchors[opening.column][1]), low).fill(low)
        unit = opening.unit
    if closing:
        last = build_steps(calendar, anchors[closing.column][1])
        stop = call("minimum", last + closing.unit, stop).fill(stop)
    delay = call("floor", per_person("min", steps) / unit) - call("floor", low / unit)
    fields = {START: delay, GAP: steps - lag(steps), PACE: stop - lag(steps)}
    siblings = siblings.derive(fields)

    config = HistogramConfig(field(START), 1, 0, span // unit + 1)
    start_rho = session.budget.rho_left * (_START_SHARE if has_gaps else 1)
    histogram = measure_histograms(session, {START: config}, start_rho, siblings.view)[START]
    start, margin = make_bins(START, _INTEGER, histogram, _COMPLETE)
    gaps, gap_margin = Bins(GAP, _INTEGER, (0.0,), (0.0,), (1.0,), (0,), False), None
    if has_gaps:
        config = HistogramConfig(field(GAP), 1, 0, max(2 * span, 1))
        view = (*siblings.view, Where(field(GAP) >= 0))
        histogram = measure_histograms(session, {GAP: config}, session.budget.rho_left, view)[GAP]
        gaps, gap_margin = make_bins(GAP, _INTEGER, histogram, _COMPLETE)
    max_step = calendar.high + math.ceil(_MAX_OVERSHOOT * span) + 1.0
    if declared.max is not None:
        max_step = min(max_step, declared.max // calendar.column_format.step)
    clock = Clock(encoding, calendar, start, unit, opening, closing, gaps, max_step)
    variable = replace(ChainVariable.of(start, margin), axis=start.axis_of(field(START)))
    return ClockLayout(clock, siblings, variable, gap_margin)


def _find_window(
    session: PrivateSession,
    siblings: Siblings,
    encoding: Bins,
    declared: ColumnSchema,
    person_count: float,
    rho: float,
) -> Calendar:
    """From the first to the last time, as change points. A histogram's ends are too vague."""
    column_format = _find_resolution(session, siblings, encoding, _RESOLUTION_SHARE * rho)
    rho, step = (1 - _RESOLUTION_SHARE) * rho, column_format.step
    low, high = (round(bound / step) for bound in encoding.bounds)
    cdf = np.cumsum([0, *encoding.shares])
    edges = np.r_[encoding.lows, encoding.highs[-1]] * encoding.column_format.step / step
    inner_low, inner_high = np.interp([_TAIL_FRACTION, 1 - _TAIL_FRACTION], cdf, edges).round()
    if person_count * (2 * rho) ** 0.5 < _MIN_WINDOW_SIGNAL:
        return _build_calendar(column_format, low, high)
    margin = high - low + 1
    low = low - margin if declared.min is None else math.ceil(declared.min / step)
    high = high + margin if declared.max is None else math.floor(declared.max / step)
    grid = _build_calendar(column_format, low, high)
    unit = max(grid.cell_size, _choose_start_unit(grid))
    origin, size = low // unit, high // unit - low // unit + 1
    index = call("floor", build_steps(grid, field(encoding.name)) / unit) - origin
    first = find_start(session, index, size, rho / 2, siblings.view)
    last = size - 1 - find_start(session, index * -1 + size - 1, size, rho / 2, siblings.view)
    # A change point is biased inwards where the density thins out gradually.
    low = max(min((origin + first) * unit, int(inner_low)), low)
    high = min(max((origin + last + 1) * unit - 1, int(inner_high)), high)
    return _build_calendar(column_format, min(low, high), high)


def _find_resolution(
    session: PrivateSession, siblings: Siblings, encoding: Bins, rho: float
) -> ColumnFormat:
    """The column's format, with the longest step that nearly all times are multiples of."""
    column_format = encoding.column_format
    steps = {name: step for name, step in TIME_RESOLUTIONS.items() if step > column_format.step}
    if column_format.kind != "datetime" or not steps:
        return column_format
    misses = (call("modulo", field(encoding.name), step) > 0 for step in steps.values())
    query = Count((Axis(sum(misses, constant(0)), len(steps) + 1),), siblings.view)
    [noisy] = session.measure([(query, rho)], PURPOSE)
    for name, count in zip(steps, np.cumsum(noisy.values), strict=False):
        if count > _MIN_ROUND_FRACTION * noisy.values.sum():
            return replace(column_format, resolution=name)
    return column_format


def _choose_start_unit(calendar: Calendar) -> int:
    day = _count_steps(calendar, SECONDS_PER_DAY)
    is_long = calendar.high - calendar.low > _MIN_DAILY_START * day
    return day if calendar.column_format.is_temporal and is_long else 1


def _build_calendar(column_format: ColumnFormat, low: int, high: int) -> Calendar:
    """Cells are hours, or days in a very long window, or else whatever gives enough of them."""
    calendar, span = Calendar(column_format, low, high, 1), high - low + 1
    if column_format.is_temporal:
        for seconds in (SECONDS_PER_HOUR, SECONDS_PER_DAY):
            if span <= _MAX_CELLS * (size := _count_steps(calendar, seconds)):
                minute = _count_steps(calendar, 60)
                return replace(calendar, cell_size=size if span > _MIN_CELLS * minute else minute)
    return replace(calendar, cell_size=math.ceil(span / _MAX_CELLS))


def _count_steps(calendar: Calendar, duration: float) -> int:
    return max(round(duration / calendar.column_format.step), 1)


def build_steps(calendar: Calendar, value: Expr) -> Expr:
    """`Calendar.to_steps` as an expression."""
    column_format = calendar.column_format
    return call("floor", value / column_format.step + 0.5 * (not column_format.is_temporal))


def _find_anchors(
    session: PrivateSession,
    siblings: Siblings,
    time: Expr,
    column_format: ColumnFormat,
    anchors: Mapping[str, tuple[Bins, Expr]],
    rho: float,
) -> tuple[Anchor | None, Anchor | None]:
    """The latest date that no row precedes, and the earliest that none follows."""
    if not anchors or column_format.kind not in ("date", "datetime"):
        return None, None
    requests, units = [], {}
    for name, (bins, value) in anchors.items():
        unit = max(bins.column_format.step, column_format.step)
        difference = call("floor", time / unit) - call("floor", value / unit)
        axis = Axis(call("sign", difference) + 1, 3)
        requests.append((Count((axis,), siblings.view), rho / len(anchors)))
        units[name] = Anchor(name, round(unit / column_format.step))
    openings: list[str] = []
    closings: list[str] = []
    for name, noisy in zip(anchors, session.measure(requests, PURPOSE), strict=True):
        before, _, after = noisy.values
        allowed = _MAX_VIOLATIONS * noisy.values.sum() + PROBABLE_Z * noisy.sigma
        if noisy.values.sum() > 2 * allowed and min(before, after) < allowed:
            (openings if before < allowed else closings).append(name)

    def compute_mean(name: str) -> float:
        bins = anchors[name][0]
        return float(np.bincount(bins.levels, bins.shares) @ bins.means)

    return (
        units[max(openings, key=compute_mean)] if openings else None,
        units[min(closings, key=compute_mean)] if closings else None,
    )
