from datetime import date

import numpy as np
import polars as pl
import pytest
from support.noise import seeded

import incrowd

PANEL = {"person": "physician", "time": "week"}


def shared_rows(frame, epsilon=3, seed=0, **options):
    with seeded(seed):
        return incrowd.share(frame, epsilon=epsilon, **options).data


def lagged_correlation(frame, name, within=False):
    value = pl.col(name) - within * pl.col(name).mean().over("physician")
    return frame.select(pl.corr(value, value.shift().over("physician"))).item()


def weekly(frame, value):
    return frame.group_by("week").agg(x=value).sort("week")["x"].to_numpy()


@pytest.fixture(scope="module")
def real():
    return incrowd.simulate("panel", people=3000, periods=12, seed=0).data


@pytest.fixture(scope="module")
def release(real):
    return shared_rows(real.with_columns(pl.col("physician") + 70_000), **PANEL)


def test_release_has_new_ids_whole_histories_and_fixed_columns(real, release):
    assert release.schema == real.schema
    people = release.group_by("physician").agg(pl.col("week", "specialist").n_unique(), pl.len())
    assert sorted(people["physician"]) == list(range(1, people.height + 1))
    assert people.select("week", "specialist", "len").unique().rows() == [(12, 1, 12)]


def test_levels_persistence_effects_and_trend_are_preserved(real, release):
    for within in (False, True):
        expected = lagged_correlation(real, "scripts", within)
        assert lagged_correlation(release, "scripts", within) == pytest.approx(expected, abs=0.08)
    effect = pl.corr(
        *(pl.col(c) - pl.col(c).mean().over("physician") for c in ("detailing", "scripts"))
    )
    assert release.select(effect).item() == pytest.approx(real.select(effect).item(), abs=0.06)
    for name in ("detailing", "scripts"):
        assert np.corrcoef(*(weekly(f, pl.mean(name)) for f in (real, release)))[0, 1] > 0.9


def test_gaps_late_starts_repeats_and_persistent_category_are_preserved(real):
    rng = np.random.default_rng(0)
    changes = pl.Series(rng.random(real.height) < 0.1).cum_sum()
    ragged = real.with_columns(
        plan=pl.Series(["a", "b", "c"]).gather(changes % 3), nothing=pl.lit("")
    )
    ragged = ragged.filter(pl.col("week") > pl.col("physician") % 6, rng.random(real.height) < 0.8)
    out = shared_rows(pl.concat([ragged, ragged.head(500)]), **PANEL)
    assert not out.select("physician", "week").is_duplicated().any()
    assert weekly(out, pl.len()) == pytest.approx(weekly(ragged, pl.len()), abs=250)
    stays = (pl.col("plan") == pl.col("plan").shift().over("physician")).mean()
    assert out.select(stays).item() == pytest.approx(ragged.select(stays).item(), abs=0.1)
    assert out["nothing"].is_null().all()


@pytest.mark.parametrize(("period", "every"), [("month", "1mo"), ("week", "1w")])
def test_log_is_summed_by_period_without_empty_periods(period, every):
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(8000), 1 + rng.poisson(rng.gamma(1, 3, 8000)))
    log = pl.DataFrame(
        {
            "who": who,
            "day": np.datetime64("2024-01-01") + rng.integers(0, 182, len(who)),
            "amount": rng.gamma(4, 10, len(who)).round(2) + 1,
        }
    )
    out = shared_rows(log, person="who", time="day", period=period)
    summed = log.group_by("who", pl.col("day").dt.truncate(every)).agg(pl.sum("amount"))
    assert set(out["day"]) == set(summed["day"])
    assert out.height == pytest.approx(summed.height, rel=0.05)
    assert out["amount"].sum() == pytest.approx(log["amount"].sum(), rel=0.07)
    assert out["amount"].min() > 0


def test_weekly_dates_keep_their_step(real):
    dated = real.with_columns(week=date(2024, 1, 3) + pl.duration(weeks="week"))
    assert set(shared_rows(dated, **PANEL)["week"]) == set(dated["week"])


def test_untimed_rows_stay_grouped_by_person(real):
    rows = real.filter(pl.col("week") <= 1 + pl.col("physician") % 5).drop("week")
    out = shared_rows(rows, person="physician")
    assert out.height / out["physician"].n_unique() == pytest.approx(3, abs=0.2)
    expected = lagged_correlation(rows, "scripts")
    # One release's correlation has a standard deviation of about 0.06.
    releases = [out, *(shared_rows(rows, seed=seed, person="physician") for seed in range(1, 5))]
    actual = np.mean([lagged_correlation(release, "scripts") for release in releases])
    assert actual == pytest.approx(expected, abs=0.12)


def test_one_period_and_one_person_with_most_of_rows(real):
    first = real.filter(week=1)
    giant = first.head(1).select(pl.all().repeat_by(50_000).explode()).with_columns(scripts=999)
    out = shared_rows(pl.concat([first, giant.cast(first.schema)]), **PANEL)
    assert set(out["week"]) == {1}
    assert out.height == pytest.approx(3000, abs=100)
    assert out["scripts"].mean() == pytest.approx(first["scripts"].mean(), rel=0.1)


def test_invalid_time_column_is_named_in_error(real):
    with pytest.raises(incrowd.UserError, match="`period=` needs dates"):
        shared_rows(real, period="month", **PANEL)
    with pytest.raises(incrowd.UserError, match="'week' seems to have no values"):
        shared_rows(real.with_columns(week=None), **PANEL)
    with pytest.raises(incrowd.UserError, match="`time=` needs `person=`"):
        shared_rows(real, time="week", one_row_per_person=True)


def test_common_period_labels_are_released_in_order(real):
    labelled = real.with_columns(week=pl.format("Week {}", "week"))
    out = shared_rows(labelled, **PANEL)
    assert out.filter(physician=1)["week"].to_list() == [f"Week {n}" for n in range(1, 13)]


def test_partly_missing_column_varies_and_merging_is_unbiased(real):
    rng = np.random.default_rng(0)
    twice = pl.concat([real, real]).select(
        "physician",
        "week",
        coupon=pl.Series(rng.choice(["SAVE", ""], 2 * real.height, p=[0.3, 0.7])),
        channel=pl.Series(rng.choice(["app", "web"], 2 * real.height, p=[0.8, 0.2])),
    )
    out = shared_rows(twice, **PANEL)
    assert out["coupon"].is_not_null().mean() == pytest.approx(0.3, abs=0.04)
    assert (out["channel"] == "app").mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("history", ["panel", "events"])
def test_slowly_moving_values_keep_their_changes(history):
    rng, shape = np.random.default_rng(0), (4000, 15)
    walks = rng.normal(6, 1, (4000, 1)) + rng.normal(0, 0.02, shape).cumsum(1)
    people, weeks = np.indices(shape).reshape(2, -1)
    real = pl.DataFrame(
        {"physician": people, "week": weeks, "balance": np.exp(walks).ravel().round(2)}
    )
    real = real.with_columns(tenure=weeks + rng.integers(0, 300, 4000)[people])
    out = shared_rows(real, history=history, **PANEL)
    assert out.schema == real.schema
    for weeks in (1, 9):
        change = out.select(pl.col("balance").log().diff(weeks).over("physician").abs().median())
        assert change.item() == pytest.approx(0.6745 * 0.02 * weeks**0.5, rel=0.2)
    assert (out.select(pl.col("tenure").diff().over("physician"))["tenure"] == 1).mean() > 0.97
    assert out["balance"].median() == pytest.approx(real["balance"].median(), rel=0.1)
