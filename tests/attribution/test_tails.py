"""Heavy-tailed revenue and heavy converters."""

import json

import polars as pl
import pytest
from support.journeys import (
    attribute,
    draw_values,
    repeat_conversions,
    simulate_log,
)

LOG, _ = simulate_log(12_000, periods=5, impressions=2, base_rate=0.4)


@pytest.mark.parametrize("distribution", ["large accounts", "lognormal 2", "refunds"])
def test_interval_covers_total_revenue(distribution):
    log = draw_values(LOG, distribution)
    for seed in range(3):
        figures = attribute(log, 1, seed, method="last", value="value").figures
        low, high = figures["total_revenue_low"], figures["total_revenue_high"]
        assert low is None or low < log["value"].sum()
        assert high is None or high > log["value"].sum()
        if distribution == "large accounts":
            assert figures["total_revenue"] == pytest.approx(log["value"].sum(), rel=0.3)


def test_unbounded_revenue_is_open_in_every_output(tmp_path):
    options = {"method": "last,logistic", "value": "value", "spend": {"search": 100}}
    result = attribute(draw_values(LOG, "Pareto 0.8"), 1, out=tmp_path / "out", **options)
    figures = json.loads((tmp_path / "out" / "report.json").read_text("utf-8"))
    [search] = (one for one in figures["channels"] if one["channel"] == "search")
    assert figures["total_revenue_high"] is search["return_on_spend_high"] is None
    assert 0 <= search["return_on_spend_low"] < search["return_on_spend"]
    assert figures["total_conversions_high"] > figures["total_conversions"]
    assert result.table["revenue_high"].dtype == pl.Float64
    assert result.table["revenue_high"].is_null().all()
    for text in (repr(result), (tmp_path / "out" / "report.html").read_text("utf-8")):
        assert f"at least {figures['total_revenue_low']:,.0f}" in text


def test_unbounded_refunds_open_lower_side():
    log = draw_values(LOG, "Pareto 0.8").with_columns(-pl.col("value"))
    assert attribute(log, 1, method="last", value="value").figures["total_revenue_low"] is None


def test_heavy_converters_give_lower_bound():
    log = repeat_conversions(LOG, 1.8)
    figures = attribute(log, 1, method="last").figures
    assert figures["total_conversions_high"] is None
    assert 0 < figures["total_conversions_low"] < log["conversion"].sum()
