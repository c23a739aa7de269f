"""Histories of events, and the credit that rules give, over one partition.

Floats are added by `bincount`, which takes a person's terms in order and nobody else's.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.kernels.expressions import evaluate_numbers, evaluate_texts, vector_kernel
from incrowd.core.kernels.partition import Partition, find_run_starts
from incrowd.core.kernels.views import step_kernel
from incrowd.spec.journeys import (
    STRIDE_SCALE,
    Histories,
    LookbackWindow,
    RuleCredit,
    Touches,
    TransitionCredit,
    Transitions,
)


@dataclass(frozen=True)
class Events:
    """In order of person and time. `draws` has a uniform number for each person."""

    person: Ints
    bounds: Ints  # each person's first event, and then the number of events
    time: Floats
    channel: Ints
    converts: Bools
    value: Floats  # of each conversion, in order
    draws: Floats

    def sum_by_person(self, person: Ints, amounts: Floats) -> Floats:
        """Each person's sum of the rows of `amounts`."""
        return np.column_stack([np.bincount(person, a, len(self.draws)) for a in amounts.T]) + 0.0

    def tabulate(self, person: Ints, column: Ints, width: int, amounts: Floats | None) -> Floats:
        """Each person's sum of `amounts` in each column."""
        cell = person.astype(np.int64) * width + column
        return np.bincount(cell, amounts, len(self.draws) * width).reshape(-1, width) + 0.0


@dataclass(frozen=True)
class _Journeys:
    """A journey ends with a conversion, or with its person's last event."""

    person: Ints
    converts: Bools
    value: Floats
    touches: Ints  # indices of the events
    journey: Ints  # of each touch


@step_kernel.register
def _build_histories(step: Histories, rows: Partition) -> Partition:
    people = rows.take(rows.starts)
    count = len(people)
    converts = evaluate_numbers(step.converts, rows) > 0
    log = pl.DataFrame(
        {
            "person": np.repeat(np.arange(count, dtype=np.int32), rows.sizes),
            "time": evaluate_numbers(step.time, rows) + 0.0,
            "converts": converts,
            "channel": evaluate_numbers(step.channel, rows).astype(np.int16),
            "value": np.where(converts, evaluate_numbers(step.value, rows), 0.0),
        }
    )
    log = log.filter(pl.col("time").is_finite()).sort(log.columns)
    person, time, converts, channel, value = (column.to_numpy(writable=True) for column in log)
    bounds = np.searchsorted(person, np.arange(count + 1, dtype=np.int32))
    draws = (evaluate_texts(step.person, people).hash() // 2**11).to_numpy() / 2**53
    events = Events(person, bounds, time, channel, converts, np.nan_to_num(value[converts]), draws)
    fields = _compute_fields(events) | {
        "untimed": rows.sizes - np.diff(bounds) + 0.0,
        "unvalued": np.bincount(person[np.isnan(value)], minlength=count) + 0.0,
    }
    return _HistoryPartition(people.frame, people.owner, fields, events=events)


def _compute_fields(events: Events) -> dict[str, Floats]:
    starts, count = find_run_starts(events.person), len(events.draws)

    def reduce_by_person(ufunc: np.ufunc, values: Floats | Ints) -> Floats:
        results = np.full(count, np.nan)
        results[events.person[starts]] = ufunc.reduceat(values, starts)
        return results

    gaps = np.rint(np.diff(events.time, prepend=0) * STRIDE_SCALE).clip(0, 2**53).astype(np.int64)
    gaps[starts] = 0
    converters = events.person[events.converts]
    return {
        "first": reduce_by_person(np.minimum, events.time),
        "last": reduce_by_person(np.maximum, events.time),
        "entry": reduce_by_person(np.fmin, np.where(events.converts, np.nan, events.time)),
        "stride": reduce_by_person(np.gcd, gaps),
        "top": reduce_by_person(np.maximum, events.channel),
        "conversions": np.bincount(converters, minlength=count) + 0.0,
        "value": np.bincount(converters, events.value, count) + 0.0,
        "refunds": np.bincount(converters, np.maximum(-events.value, 0), count) + 0.0,
    }


@dataclass(eq=False, kw_only=True)
class _HistoryPartition(Partition):
    events: Events

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(array.nbytes for array in vars(self.events).values())


def get_events(rows: Partition) -> Events:
    if not isinstance(rows, _HistoryPartition):
        raise TypeError("this vector needs a view that ends with Histories")
    return rows.events


@vector_kernel.register
def _count_touches(spec: Touches, rows: Partition) -> Floats:
    events = get_events(rows)
    counts = (events.channel >= 0) & (events.channel < spec.channels)
    return events.tabulate(events.person[counts], events.channel[counts], spec.channels, None)


@vector_kernel.register
def _get_rule_credit(spec: RuleCredit, rows: Partition) -> Floats:
    return rows.get_or_compute(spec, lambda: _apply_rule(spec, get_events(rows)))


def _apply_rule(spec: RuleCredit, events: Events) -> Floats:
    journeys, base = _split_journeys(events, spec.lookback_window), spec.lookback_window.channels
    is_converted = journeys.converts[journeys.journey]
    touches, journey = journeys.touches[is_converted], journeys.journey[is_converted]
    time, is_conversion_row = events.time[touches], events.converts[touches]
    anchor = np.searchsorted(journey, journey, "left" if spec.rule == "first" else "right")
    anchor -= spec.rule != "first"
    if spec.rule in ("first", "last"):  # touches at one time share the credit
        weights = ((time == time[anchor]) & (is_conversion_row == is_conversion_row[anchor])) + 0.0
    elif spec.rule == "decay":
        weights = np.exp(spec.lookback_window.decay_rate * (time - time[anchor]))
    else:
        weights = np.ones(len(touches))
    sums = np.bincount(journey, weights, len(journeys.person))
    values = journeys.value if spec.by_value else journeys.converts + 0.0
    shares = weights / sums[journey] * values[journey]
    credit = events.tabulate(events.person[touches], events.channel[touches], base + 1, shares)
    credit[:, base] = np.bincount(journeys.person, values * (sums == 0), len(credit))
    return credit


@vector_kernel.register
def _count_transitions(spec: Transitions, rows: Partition) -> Floats:
    person, cell, _ = _get_transitions(rows, spec.lookback_window)
    cells = (spec.lookback_window.channels + 1) * (spec.lookback_window.channels + 2)
    return get_events(rows).tabulate(person, cell, cells, None)


@vector_kernel.register
def _get_transition_credit(spec: TransitionCredit, rows: Partition) -> Floats:
    def compute_credit() -> Floats:
        person, cell, value = _get_transitions(rows, spec.lookback_window)
        amounts = spec.per_transition[cell] + spec.per_value[cell] * value[:, None]
        return get_events(rows).sum_by_person(person, amounts)

    return rows.memory.latest(spec, compute_credit)


def _get_transitions(rows: Partition, lookback_window: LookbackWindow) -> tuple[Ints, Ints, Floats]:
    """Each transition's person, its cell in the table, and its value."""

    def build_transitions() -> tuple[Ints, Ints, Floats]:
        events, start = get_events(rows), lookback_window.channels
        journeys = _split_journeys(events, lookback_window)
        channel = events.channel[journeys.touches].astype(np.int32)
        firsts = find_run_starts(journeys.journey)
        before = np.roll(channel, 1)
        before[firsts] = start
        final = np.full(len(journeys.person), start, np.int32)
        final[journeys.journey[firsts]] = channel[np.roll(firsts, -1) - 1]
        changed = before != channel
        source = np.r_[before[changed], final]
        target = np.r_[channel[changed], start + ~journeys.converts]
        person = np.r_[events.person[journeys.touches[changed]], journeys.person]
        return person, source * (start + 2) + target, np.r_[np.zeros(changed.sum()), journeys.value]

    return rows.get_or_compute(Transitions(lookback_window), build_transitions)


def _split_journeys(events: Events, lookback_window: LookbackWindow) -> _Journeys:
    is_last = events.converts | (np.diff(events.person, append=-1) != 0)
    ends, journey = np.flatnonzero(is_last), np.cumsum(is_last) - is_last
    converts = events.converts[ends]
    earliest = np.where(converts, events.time[ends] - lookback_window.lookback, -np.inf)
    counts = (events.channel >= 0) & (events.channel < lookback_window.channels)
    touches = np.flatnonzero(counts & (events.time >= earliest[journey]))
    value = np.zeros(len(ends))
    value[converts] = events.value
    return _Journeys(events.person[ends], converts, value, touches, journey[touches])
