"""Periods agree with Polars' calendar, over arrays and inside queries."""

import numpy as np
import polars as pl
import pytest

from incrowd.core.backends.local import LocalBackend
from incrowd.errors import Refusal, UserError
from incrowd.evaluation.exact import ExactSession
from incrowd.io.table import Table
from incrowd.spec.column_formats import FIRST_SECOND, LAST_SECOND, ColumnFormat
from incrowd.spec.expressions import number
from incrowd.spec.periods import PERIODS, Duration, Period
from incrowd.spec.queries import Axis, Count

POLARS_INTERVALS = {"day": "1d", "week": "1w", "month": "1mo", "quarter": "1q", "year": "1y"}


@pytest.mark.parametrize(("name", "interval"), POLARS_INTERVALS.items())
def test_starts_match_polars_truncation(name, interval):
    period = PERIODS[name]
    seconds = np.random.default_rng(0).integers(FIRST_SECOND, LAST_SECOND, 2000)
    expected = pl.from_epoch(pl.Series(seconds)).dt.truncate(interval).dt.epoch("s").to_numpy()
    indices = period.compute_index(seconds)
    assert np.array_equal(period.compute_start(indices), expected)
    assert np.array_equal(period.compute_index(expected), indices)
    assert np.array_equal(period.compute_index(expected - 0.5), indices - 1)
    assert np.diff(period.compute_start([0, 4800]))[0] / 4800 == period.mean_length


@pytest.mark.parametrize("period", [*PERIODS.values(), Period(1e6, origin=-5e5)])
def test_query_index_matches_array_index(period):
    seconds = np.random.default_rng(0).integers(-(10**8), 10**8, 2000)
    indices = period.compute_index(seconds)
    expected = np.bincount((indices - indices.min()).astype(int))
    session = ExactSession(LocalBackend(Table.of(pl.DataFrame({"time": seconds}))))
    index = period.build_index(number("time", ColumnFormat("integer"))) - indices.min()
    [counts] = session.measure([(Count((Axis(index, len(expected)),)), 1.0)], "test")
    assert np.array_equal(counts.values, expected)


def test_labels_name_period():
    leap_day = 1_709_164_800
    labels = [period.format_labels(period.compute_index([leap_day])) for period in PERIODS.values()]
    assert labels == [("2024-02-29",), ("2024-02-26",), ("2024-02",), ("2024 Q1",), ("2024",)]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("30min", 1800), (" 1.5 Hours", 5400), (2, 172_800), ("week", 604_800), ("12mo", 31_556_952)],
)
def test_duration_is_parsed_to_seconds(value, seconds):
    assert Duration.parse(value, "`lookback=`").compute_length(ColumnFormat("date")) == seconds


@pytest.mark.parametrize("value", ["", "0d", "-1d", "3 fortnights", "1m", float("inf")])
def test_invalid_duration_names_parameter(value):
    with pytest.raises(UserError, match="`lookback=` must be a time"):
        Duration.parse(value, "`lookback=`")


def test_numeric_time_column_accepts_only_unitless_durations():
    integers = ColumnFormat("integer")
    assert Duration.parse(7, "`decay=`").compute_length(integers) == 7
    with pytest.raises(Refusal, match="`decay=` as a plain number"):
        Duration.parse("7d", "`decay=`").compute_length(integers)
