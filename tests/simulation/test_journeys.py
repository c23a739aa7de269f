import json

import polars as pl
import pytest

import incrowd
from incrowd import UserError


def simulate(people=20_000, **options):
    world = incrowd.simulate("journeys", people=people, seed=0, **options)
    return world.data, world.truth


def test_truth_is_serializable_and_matches_log():
    log, truth = simulate(2000, channels=11, periods=5)
    assert log.columns == ["person", "time", "channel", "conversion", "value"]
    assert (log["time"].n_unique(), log["channel"].drop_nulls().n_unique()) == (5, 11)
    credited = sum(channel["conversions"] for channel in json.loads(json.dumps(truth))["channels"])
    assert truth["base"] + credited - truth["overlap"] == truth["total"] == log["conversion"].sum()


@pytest.mark.parametrize("rhythms", [False, True])
def test_truth_matches_rerun_without_channel(rhythms):
    _, both = simulate(channels={"a": 0.15, "b": 0.1}, rhythms=rhythms)
    _, one = simulate(channels={"a": 0.15, "b": 0.0}, rhythms=rhythms)
    _, none = simulate(channels={"a": 0.0, "b": 0.0}, rhythms=rhythms)
    assert both["channels"][1]["conversions"] == both["total"] - one["total"] > 0
    assert one["channels"][1]["conversions"] == 0
    assert both["base"] == none["total"]


def test_rhythms_have_peak_hours_and_campaign_during_peak_demand():
    log, _ = simulate(channels={"a": 0.0, "b": 0.0}, rhythms=True)
    hour, is_campaign = pl.col("time").dt.hour(), pl.col("time").dt.day().is_between(19, 23)
    streams = log.group_by("channel").agg(hour=hour.mode().min(), share=is_campaign.mean())
    hours, shares = (dict(streams.select("channel", name).rows()) for name in ("hour", "share"))
    assert hours == pytest.approx({"a": 19.5, "b": 2.5, None: 10.5}, abs=0.5)
    assert shares["a"] < 0.22 < shares[None] < 0.4 < shares["b"]


@pytest.mark.parametrize("confounded", [False, True])
def test_only_confounding_correlates_null_channel_with_purchases(confounded):
    log, _ = simulate(channels={"a": 0.0, "b": 0.0}, confounded=confounded, impressions=16)
    people = log.group_by("person").agg((pl.col("channel") == "a").sum(), pl.sum("conversion"))
    assert (people.select(pl.corr("channel", "conversion")).item() > 0.04) == confounded


@pytest.mark.parametrize("options", [{"channels": 0}, {"periods": 0}, {"base_rate": 0}])
def test_invalid_options_are_refused(options):
    with pytest.raises(UserError):
        simulate(10, **options)
