"""Logs in which no single period has enough people to be significant."""

import re

import numpy as np
import polars as pl
import pytest
from support.noise import seeded

import incrowd
from incrowd.synthesis.panel import generator

MONDAY = np.datetime64("2023-01-02")


def make_log(weights, person_count=3000, row_count=12_000):
    rng = np.random.default_rng(0)
    days = rng.choice(len(weights), row_count, p=weights / np.sum(weights))
    people = rng.integers(0, person_count, row_count)
    return pl.DataFrame({"person": people, "time": MONDAY + days})


def share_log(log, **options):
    with seeded():
        return incrowd.share(log, person="person", time="time", **{"epsilon": 1} | options)


def test_sparse_log_keeps_its_days_weekdays_and_revenue():
    log = make_log(np.arange(500) % 7 < 5)
    log = log.with_columns(amount=np.random.default_rng(1).gamma(5, 8, log.height).round(2))
    release = share_log(log, period="day")
    actual, expected = set(release.data["time"]), set(log["time"])
    assert len(actual & expected) > 0.9 * len(expected)
    assert release.data["time"].is_in(list(expected)).mean() > 0.99
    assert release.data["amount"].sum() == pytest.approx(log["amount"].sum(), rel=0.15)
    assert release.certificate["notes"] == []


def test_sparse_integer_periods_keep_gap_and_growth():
    days = np.arange(600)
    log = make_log((1 + days / 300) * ((days < 200) | (days >= 350)), 5000, 20_000)
    log = log.with_columns(pl.col("time").cast(pl.Int64) - MONDAY.astype(int))
    actual, expected = (
        np.histogram(frame["time"], [0, 200, 350, 600])[0] / frame.height
        for frame in (share_log(log).data, log)
    )
    assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("step_minutes", [15, 60])
def test_periods_shorter_than_day_keep_their_step(step_minutes):
    starts = np.random.default_rng(0).integers(0, 300, 3000)
    steps = np.add.outer(starts, np.arange(6)).ravel()
    times = (MONDAY + (5 + step_minutes * steps).astype("timedelta64[m]")).astype("datetime64[us]")
    log = pl.DataFrame({"person": np.repeat(np.arange(3000), 6), "time": times})
    data = share_log(log, epsilon=3).data
    assert data["time"].is_in(log["time"].implode()).mean() > 0.99
    intervals = data.select(pl.col("time").diff().over("person").dt.total_minutes()).drop_nulls()
    assert (intervals["time"] == step_minutes).mean() > 0.95


def test_omitted_rows_are_counted_by_cause():
    log = make_log(np.ones(10), 6000).cast({"time": pl.String})
    log = log.with_columns(time=pl.when(pl.int_range(pl.len()) % 4 > 0).then("time"))
    dated = log.drop_nulls()
    notes = share_log(log, epsilon=3, history="panel").certificate["notes"]
    counts = [int(re.search(r"About ([\d,]+) rows", note)[1].replace(",", "")) for note in notes]
    assert "repeat" in notes[0]
    assert "missing or unreadable" in notes[1]
    assert counts == pytest.approx([dated.height - dated.n_unique(), 3000], abs=400)


def test_rejection_sampling_matches_gumbel_ranking():
    rng = np.random.default_rng(0)
    first, stop, sizes = (np.full(20_000, value) for value in (2, 11, 4))
    logits = rng.normal(0, 1, 12)
    actual, expected = (
        np.bincount(sample(first, stop, sizes, logits, rng)[1], minlength=12) / 20_000
        for sample in (generator._sample_by_rejection, generator._sample_by_ranking)
    )
    assert actual == pytest.approx(expected, abs=0.015)
    assert (actual[2], actual.sum()) == pytest.approx((1, 4))
