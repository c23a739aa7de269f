"""The figures of a log of events, against values worked out by hand and against SciPy."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from scipy.stats import ks_2samp

import incrowd
from incrowd.evaluation.histories import (
    Histories,
    HistoryColumns,
    compute_ks_distance,
    compute_retention,
    is_regular_panel,
)

LOG = pl.DataFrame(
    [
        ("a", dt.date(2024, 3, 1), "buy", 30.0),
        ("a", dt.date(2024, 1, 5), "view", None),
        ("a", dt.date(2024, 2, 1), "cart", None),
        ("b", dt.date(2024, 1, 31), "view", None),
        ("b", dt.date(2024, 1, 31), "buy", 5.0),
        ("c", dt.date(2024, 2, 10), "view", None),
        ("c", dt.date(2024, 3, 11), "cart", None),
        ("d", dt.date(2024, 3, 2), "view", None),
    ],
    ["user", "day", "step", "amount"],
    orient="row",
)
COLUMNS = HistoryColumns.choose(LOG, "user", "day")
HISTORIES = Histories(LOG, COLUMNS)


def test_event_and_amount_columns_are_found():
    assert (COLUMNS.event, COLUMNS.amount) == ("step", "amount")


def test_recency_frequency_and_spend():
    measures = HISTORIES.compute_measures(HISTORIES.people["last"].max())
    assert {name: values.tolist() for name, values in measures.items()} == {
        "recency": [10, 40, 0, 9],
        "frequency": [3, 2, 2, 1],
        "spend": [30, 5, 0, 0],
        "duration": [56, 0, 30, 0],
    }


def test_retention_counts_only_people_who_could_be_observed():
    march = (2024 - 1970) * 12 + 2
    retention = compute_retention(HISTORIES.count_cohorts("month"), march, range(1, 4))
    np.testing.assert_allclose(retention, [2 / 3, 1 / 2, np.nan])


def test_funnel_paths_and_gaps():
    steps = HISTORIES.list_steps(5)
    assert steps == ["view", "cart", "buy"]
    assert HISTORIES.compute_funnel(steps) == [(1, 1), (0.5, 0.5), (0.5, 0.25)]
    assert HISTORIES.compute_path_fractions() == dict.fromkeys(
        ["view → cart → buy", "view → buy", "view → cart", "view"], 0.25
    )
    assert HISTORIES.transitions.filter(name="view → cart")["gap"].to_list() == [27, 30]


def test_ks_distance_matches_scipy():
    rng = np.random.default_rng(0)
    first, second = rng.poisson(3, 500), rng.poisson(3.5, 300)
    assert compute_ks_distance(first, second) == pytest.approx(ks_2samp(first, second).statistic)


def test_panel_is_told_from_log():
    panel = incrowd.simulate("panel", people=30, periods=8, seed=0).data
    orders = incrowd.simulate("shop", people=100, seed=0).data["orders"]
    assert is_regular_panel(panel, "physician", "week")
    assert not is_regular_panel(orders, "customer_id", "order_time")


def test_report_on_log_sees_shuffled_events():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 5, 600)
    steps = np.concatenate([np.arange(length) for length in lengths])
    hours = np.repeat(rng.integers(0, 9000, 600), lengths) + 30 * steps
    real = pl.DataFrame(
        {
            "user_id": np.repeat(np.arange(600), lengths),
            "time": (np.datetime64("2024-01-01T00") + hours).astype("datetime64[us]"),
            "event": np.array(["visit", "signup", "trial", "pay"])[steps],
        }
    )
    shuffled = real.with_columns(pl.col("event").shuffle(seed=0))
    report = incrowd.evaluate(real, shuffled, person="user_id", time="time").report
    grades = {finding["topic"]: finding["grade"] for finding in report["verdict"]["findings"]}
    assert (grades["Paths"], grades["Funnel"]) == ("poor", "poor")
    assert grades["Recency, frequency and spend"] == grades["Cohort retention"] == "good"
    assert [step["step"] for step in report["funnel"]] == ["visit", "signup", "trial", "pay"]
