"""How to read an event log, and what kind of log it is, inferred privately."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd import progress
from incrowd.attribution.config import MAX_CHANNELS, AttributionConfig
from incrowd.core.session import Measurement, PrivateSession
from incrowd.errors import Refusal
from incrowd.inference.bounds import BoundedValue, estimate_bound
from incrowd.inference.categories import select_category_names
from incrowd.inference.column_types import infer_types
from incrowd.inference.noisy_counts import (
    SIGNIFICANT_Z,
    UNDECIDED_Z,
    allocate_budget,
    is_significant,
)
from incrowd.inference.population import count_people
from incrowd.spec.column_formats import OTHER, ColumnFormat
from incrowd.spec.expressions import Expr, constant, field, level, number, text, where
from incrowd.spec.journeys import NO_CHANNEL, Histories, LookbackWindow
from incrowd.spec.queries import Axis, Count, Stack, Sum
from incrowd.spec.schema import Schema
from incrowd.spec.views import View, Where

YES_WORDS = ("true", "true.", "t", "yes", "y", "conversion", "converted", "purchase")
_PURPOSE = "kind of log"
_MIN_CHANNEL_CAP = 4  # the channel names that one person contributes
_ROW_COUNT_SHARE = 0.05  # of the budget, spent only where some people have such rows


@dataclass(frozen=True)
class EventLog:
    """`people` and `converters` are noisy counts."""

    view: View
    converts: Expr
    time: Expr
    channel: Expr
    time_format: ColumnFormat
    channels: tuple[str, ...]  # with `(other)` last, if any touches were pooled
    lookback_window: LookbackWindow
    people: float
    converters: float
    is_once: bool  # hardly anyone converts twice
    is_declared: bool  # the channels come from a schema, so some may never occur
    has_refunds: bool
    rows_without_time: int  # noisy, and 0 if too few to show
    conversions_without_value: int


def infer_event_log(session: PrivateSession, config: AttributionConfig, schema: Schema) -> EventLog:
    progress.report_progress("Finding the log's channels and times")
    rho = session.budget.rho_left
    people = count_people(session, rho * 0.005)

    cost = allocate_budget(rho, 4, people / 100, 0.08)
    time_format, value = _infer_formats(session, config, schema, cost)
    lengths = [
        one.compute_length(time_format) if one else math.inf
        for one in (config.lookback, config.decay)
    ]

    converts, time = _make_conversion_flag(config), number(config.time, time_format)
    is_touch = constant(1) if config.conversion_is_touch else converts.equals(0)
    declared = schema[config.channel].values
    names = declared or _select_channels(session, config.channel, is_touch, rho * 0.06)
    names = tuple(sorted(set(names) - {OTHER}))
    channel = where(is_touch, level(config.channel, names).fill(NO_CHANNEL), NO_CHANNEL)
    view = (Histories(text(str(session.person)), time, channel, converts, value),)

    # People by conversions (0, 1, more), those with a pooled touch, and with an unreadable time.
    axes = {
        Axis(field("conversions").clip(0, 2), 3): 0.6,
        Axis(field("top") - len(names), 1): 0.3,
        Axis(field("untimed").clip(0, 1) - 1, 1): 0.1,
    }
    cost = allocate_budget(rho, 2, people / 2000, 0.09)
    requests = [(Count((axis,), view), cost * share) for axis, share in axes.items()]
    counts, pooled, untimed = session.measure(requests, _PURPOSE)
    converters = float(counts.values[1:].sum())
    if _get_significant(untimed) > people / 2 and not is_significant(converters, counts.sigma):
        raise _make_time_refusal(config.time)
    if not is_significant(converters / math.sqrt(2), counts.sigma):
        required = math.ceil(2 * SIGNIFICANT_Z * counts.sigma + 1)
        raise Refusal(
            f"No conversions stand out from the noise in {config.conversion!r}: that takes "
            f"about {required:,} people who convert. A conversion is a number "
            "above 0, true or yes; name another word with `conversion_is=`, or raise `epsilon=`."
        )
    channels = names + (OTHER,) * bool(_get_significant(pooled))
    expected = converters**2 / (2 * people)  # repeat converters, were everyone alike
    has_refunds, unvalued_people = False, 0.0
    if config.value:
        cost = allocate_budget(rho, 2, converters / 200, 0.03)
        has_refunds, unvalued_people = _count_irregular_values(session, view, cost)
    return EventLog(
        view,
        converts,
        time,
        channel,
        time_format,
        channels,
        LookbackWindow(len(channels), *lengths),
        people,
        converters,
        bool(expected > counts.sigma and counts.values[2] < expected / 4),
        bool(declared),
        has_refunds,
        _count_rows(session, view, "untimed", _get_significant(untimed), rho * _ROW_COUNT_SHARE),
        _count_rows(session, view, "unvalued", unvalued_people, rho * _ROW_COUNT_SHARE),
    )


def _infer_formats(
    session: PrivateSession, config: AttributionConfig, schema: Schema, rho: float
) -> tuple[ColumnFormat, Expr]:
    """How times are written, and a row's value."""
    weights = dict.fromkeys(filter(None, [config.value]), 1.0) | {config.time: 2.0}
    types = infer_types(session, weights, schema, rho)
    time_format = types[config.time].column_format
    if not time_format.is_ordered:
        raise _make_time_refusal(config.time)
    if config.value is None:
        return time_format, constant(0)
    # Where only conversions have a value, inference may see nothing but blanks.
    inferred = types[config.value]
    value_format, has_text = inferred.column_format, inferred.has_text or inferred.words
    if value_format.is_temporal or (has_text and not value_format.is_ordered):
        raise Refusal(f"`value=` needs a column of numbers, and {config.value!r} is not one.")
    return time_format, _parse_amount(config.value, value_format.decimal_mark == ",")


def _parse_amount(column: str, has_comma: bool = False) -> Expr:
    """A number with the column's decimal mark, or else with the other one."""
    point = number(column, ColumnFormat("number"))
    comma = number(column, ColumnFormat("number", decimal_mark=","))
    return comma.fill(point) if has_comma else point.fill(comma)


def _make_time_refusal(column: str) -> Refusal:
    return Refusal(
        f"The times in {column!r} cannot be read. Write them as dates, such as 2025-01-31 or "
        "2025-01-31 14:05:00, or as numbers."
    )


def _make_conversion_flag(config: AttributionConfig) -> Expr:
    if config.conversion_is is not None:
        return level(config.conversion, [config.conversion_is.strip()]).equals(0)
    words = dict.fromkeys(case(w) for w in YES_WORDS for case in (str.lower, str.title, str.upper))
    is_positive = _parse_amount(config.conversion) > 0
    return where(level(config.conversion, words) < len(words), 1, is_positive)


def _select_channels(
    session: PrivateSession, column: str, is_touch: Expr, rho: float
) -> tuple[str, ...]:
    # A person may contribute more channels where that costs less than a person's worth of noise.
    cap = int(np.clip(rho, _MIN_CHANNEL_CAP, MAX_CHANNELS))
    delta, view = session.budget.delta_left, (Where(is_touch),)
    [names] = select_category_names(
        session, {column: 1}, rho, delta, {column: cap}, view=view
    ).values()
    if not names.keys() - {OTHER}:
        raise Refusal(
            f"No channel in {column!r} reached enough people to be named. List the channels in a "
            "`schema=`, or raise `epsilon=`. If only conversions have one, use "
            "`conversion_is_touch=True`."
        )
    return tuple(names)[:MAX_CHANNELS]


def _count_irregular_values(session: PrivateSession, view: View, rho: float) -> tuple[bool, float]:
    """Whether values can be negative, and how many people have a conversion with no value."""
    axes = (Axis((field(name) > 0) - 1, 1) for name in ("refunds", "unvalued"))
    refunds, unvalued = session.measure([(Count((a,), view), rho / 2) for a in axes], _PURPOSE)
    return is_significant(float(refunds.values[0]), refunds.sigma, UNDECIDED_Z), _get_significant(
        unvalued
    )


def _count_rows(session: PrivateSession, view: View, name: str, people: float, rho: float) -> int:
    """The total of the field `name`, which is at least 1 for about so many `people`."""
    if not people:
        return 0
    variable = BoundedValue(field(name), view, is_integer=True, high=1024, guess=4)
    clip = estimate_bound(session, variable, rho / 2, rho**-0.5, "rows left out", min_clip=1).clip
    [rows] = session.measure([(Sum(Stack((field(name),)), clip, view), rho / 2)], "rows left out")
    return round(max(float(rows.values[0]), people))


def _get_significant(count: Measurement) -> float:
    value = float(count.values[0])
    return value if is_significant(value, count.sigma) else 0.0
