"""Logs as they really come, and logs that cannot be used."""

import polars as pl
import pytest
from support.journeys import (
    attribute,
    get_credit,
    simulate_log,
)

from incrowd import Refusal, UserError
from incrowd.attribution.config import MAX_CHANNELS
from incrowd.simulation.journeys import FIRST_DAY

LOG, TRUTH = simulate_log()
TIME, CHANNEL, CONVERTS = pl.col("time"), pl.col("channel"), pl.col("conversion") == 1


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (TIME.dt.strftime("%d/%m/%Y"), {}),
        (TIME.dt.strftime("%Y-%m-%dT12:00:00Z"), {}),
        (pl.lit(FIRST_DAY) + (TIME - FIRST_DAY) * 7, {}),
        (pl.lit(FIRST_DAY).dt.offset_by(pl.format("{}mo", TIME.dt.day())), {}),
        (TIME.cast(pl.Int64), {}),
        (CONVERTS, {}),
        (CONVERTS.replace_strict({True: "Yes", False: "No"}), {}),
        (CONVERTS.replace_strict({True: "order", False: "view"}), {"conversion_is": "order"}),
        (CHANNEL.fill_null("checkout"), {}),
    ],
)
def test_equivalent_formats_give_same_credit(change, options):
    actual = get_credit(attribute(LOG.with_columns(change), **options))
    assert actual == pytest.approx(get_credit(attribute(LOG)), rel=0.005)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (LOG.with_columns(time=pl.lit("soon")), {}, "times in 'time' cannot be read"),
        (LOG.with_columns(time=None), {}, "times in 'time' cannot be read"),
        (LOG.with_columns(conversion=0), {}, "No conversions"),
        (LOG.with_columns(channel=pl.col("person")), {}, "No channel"),
        (LOG.head(4), {}, "too few people"),
        (LOG, {"value": "channel"}, "`value=` needs a column of numbers"),
        (LOG.with_columns(TIME.cast(pl.Int64)), {"lookback": "7d"}, "plain number"),
        (LOG.with_columns(TIME.cast(pl.Int64) * 1001), {"period": 1}, "longer `period=`"),
    ],
)
def test_unusable_log_is_refused(log, options, message):
    with pytest.raises(Refusal, match=message):
        attribute(log, 1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"person": None}, "Give `person=`"),
        ({"person": None, "one_row_per_person": True}, "needs `person=`"),
        ({"time": "tme"}, "Did you mean 'time'"),
        ({"channel": "person"}, "both name"),
        ({"method": "best"}, "`method=`"),
        ({"decay": "-3d"}, "`decay=` must be a time"),
        ({"period": "fortnight"}, "`period=` must be a time"),
        ({"spend": {"search": -1}}, "not negative"),
        ({"spend": {"search": "lots"}}, "must be a number"),
        ({"spend": LOG}, "channel and spend"),
        ({"schema": {"columns": {"channel": {"values": [*range(MAX_CHANNELS + 1)]}}}}, "pooled"),
    ],
)
def test_bad_options_are_refused_before_any_privacy_is_spent(options, message, monkeypatch):
    monkeypatch.delattr("incrowd.core.budget.Budget.spend")
    with pytest.raises(UserError, match=message):
        attribute(LOG, 1, **options)


def test_some_unreadable_times_are_left_out_and_reported():
    times = pl.when(pl.col("person") % 10 > 0).then(TIME.cast(pl.String)).otherwise(pl.lit("?"))
    result = attribute(LOG.with_columns(time=times), method="linear")
    assert "cannot be read" in repr(result)
    assert result.figures["rows_without_time"] == (LOG["person"] % 10 == 0).sum()
    count_retained = LOG.filter(pl.col("person") % 10 > 0)["conversion"].sum()
    assert result.figures["total_conversions"] == pytest.approx(count_retained, abs=0.01)


def test_conversions_with_unreadable_values_are_counted():
    is_unreadable = pl.col("person") % 4 == 0
    values = pl.when(is_unreadable).then(pl.lit("tbd")).otherwise(pl.col("value").cast(pl.String))
    result = attribute(LOG.with_columns(value=values), 3, method="last", value="value")
    count = result.figures["conversions_without_value"]
    assert count == pytest.approx(len(LOG.filter(CONVERTS & is_unreadable)), rel=0.25)
    assert f"About {count:,} conversions are left out of revenue" in repr(result)
    assert "left out" not in repr(attribute(LOG, 3, method="last", value="value"))


def test_one_channel_has_all_credit_and_no_overlap():
    log, truth = simulate_log(channels=1)
    data = attribute(log, 1, method="logistic,markov").figures
    [only] = data["channels"]
    assert only["low"] < truth["channels"][0]["conversions"] < only["high"]
    assert data["overlap"] == data["overlap_high"] == 0


def test_rare_channels_are_pooled_and_never_named():
    rare = pl.when((pl.col("person") % 5 == 0) & (CHANNEL == "social"))
    log = LOG.with_columns(channel=rare.then(pl.format("blog {}", "person")).otherwise(CHANNEL))
    result = attribute(log, 5, method="linear,logistic")
    credit = get_credit(result)
    assert credit.keys() == {"search", "social", "(other)", None}
    assert credit["(other)"] == pytest.approx(credit["social"] / 4, rel=0.5)
    assert "blog" not in repr(result)


def test_absent_declared_channel_is_tolerated():
    schema = {"columns": {"channel": {"values": ["search", "social", "radio"]}}}
    result = attribute(LOG, schema=schema)
    assert get_credit(result) == pytest.approx(get_credit(attribute(LOG)) | {"radio": 0}, abs=0.2)
    assert "no effect to 'radio'" in repr(result)


def test_declared_time_range_is_models_window():
    schema = {"columns": {"time": {"min": "2025-01-05", "max": "2025-01-18"}}}
    model = attribute(LOG, schema=schema, period="week").figures["model"]
    assert (model["from"][:10], model["until"][:10], model["period"]) == (
        "2025-01-05",
        "2025-01-19",
        7,
    )


def test_heavy_contributor_has_bounded_influence():
    flood = LOG.sample(200_000, with_replacement=True, seed=0).with_columns(pl.col("person") * 0)
    calm, flooded = (attribute(log, 2, method="logistic,last") for log in (LOG, LOG.vstack(flood)))
    for method in ("logistic", "last"):
        assert get_credit(flooded, method) == pytest.approx(get_credit(calm, method), rel=0.1)


def test_converters_only_log_gets_note():
    converters = LOG.filter(CONVERTS.any().over("person"))
    assert "converters only" in repr(attribute(converters, 1))
    assert "converters only" not in repr(attribute(LOG, 1))


def test_tied_channels_get_note():
    assert "told apart in rank" in repr(attribute(LOG, 0.5, method="first"))
    assert "told apart" not in repr(attribute(LOG))


def test_public_event_log_shows_no_effect(shared):
    path = shared / "data/attribution_events_62k.csv.gz"
    runs = [attribute(path, 1, seed, person="customer_id").figures for seed in range(8)]
    is_covered = [one["low"] < 0 < one["high"] for data in runs for one in data["channels"]]
    assert len(is_covered) == 40
    assert sum(is_covered) >= 36  # 95% intervals miss 2 of 40 on average
    assert runs[0]["total_conversions_low"] < 1838 < runs[0]["total_conversions_high"]


def test_public_journeys_need_no_preprocessing(shared):
    names = {"person": "conversion_id", "time": "timestamp", "channel": "channel_label"}
    path = shared / "data/attribution_journeys_ihc.json.gz"
    result = attribute(path, 1, method="last,logistic", conversion_is_touch=True, **names)
    assert result.figures["channels"][0]["channel"] == "direct"
    assert result.figures["total_conversions"] == pytest.approx(2164, rel=0.05)
    assert "converters only" in repr(result)
