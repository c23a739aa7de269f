import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.journeys import (
    attribute,
    compute_markov_credit,
    compute_rule_credit,
    get_credit,
    make_log,
    simulate_log,
    split_journeys,
)

RULES = ("last", "first", "linear", "decay")
NAMES = ("a b", "c > d", "<e>")
SCHEMA = {"columns": {"channel": {"values": NAMES}, "time": {"kind": "integer"}}}
EVENTS = st.tuples(
    st.integers(0, 5),
    st.integers(0, 6),
    st.sampled_from([*NAMES, None]),
    st.sampled_from([0, 0, 1]),
    st.sampled_from([1.0, 2.5, 40.0]),
)
# Enough people and conversions that no drawn log is refused.
BASE_ROWS = [
    (9 + person, time, NAMES[person % 3], time, 3.0) for person in range(6) for time in (0, 1)
]


def assert_same(actual, expected, tolerance):
    assert expected.keys() <= actual.keys()
    assert actual == pytest.approx({name: expected.get(name, 0) for name in actual}, abs=tolerance)


@settings(max_examples=15)
@given(st.lists(EVENTS, max_size=40), st.sampled_from([None, 2]), st.booleans())
def test_rules_match_reference_on_arbitrary_logs(rows, lookback, conversion_is_touch):
    log = make_log(rows + BASE_ROWS)
    options = {"lookback": lookback, "conversion_is_touch": conversion_is_touch, "decay": 2}
    result = attribute(log, method=[*RULES, "markov"], value="value", schema=SCHEMA, **options)
    paths = list(split_journeys(log, lookback or math.inf, conversion_is_touch))
    for rule in RULES:
        assert_same(get_credit(result, rule), compute_rule_credit(paths, rule, 2), 0.01)
        assert_same(
            get_credit(result, rule, "revenue"), compute_rule_credit(paths, rule, 2, True), 0.5
        )
    assert_same(get_credit(result, "markov"), compute_markov_credit(paths), 0.02)


def test_inferred_schema_matches_reference_on_shuffled_rows():
    log, _ = simulate_log(1500, channels=5)
    result = attribute(log.sample(fraction=1, shuffle=True, seed=0), method="all", value="value")
    paths = list(split_journeys(log.with_columns(pl.col("time").cast(pl.Int64) - 20_000)))
    assert_same(get_credit(result, "decay"), compute_rule_credit(paths, "decay", 7), 0.02)
    markov = compute_markov_credit(paths)
    assert_same(get_credit(result, "markov"), markov, 0.02)
    touched = [value for path, value in paths if path and value is not None]
    revenue = get_credit(result, "markov", "revenue")["search"]
    assert revenue == pytest.approx(markov["search"] * np.mean(touched), rel=1e-3)


def test_every_method_adds_up_to_one_total_despite_noise():
    data = attribute(simulate_log()[0], 1, method="all", value="value").figures
    for figures in data["methods"].values():
        for key, suffix in (("conversions", ""), ("revenue", "_revenue")):
            parts = sum(one[key] for one in figures["channels"]) + figures[f"base{suffix}"]
            assert parts - figures[f"overlap{suffix}"] == pytest.approx(data[f"total_{key}"])
    assert data["methods"]["shapley"]["overlap"] == 0 != data["overlap"]
