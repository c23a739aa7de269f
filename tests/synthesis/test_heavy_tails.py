"""Totals that depend on a few people survive, or the release states that they do not."""

import numpy as np
import polars as pl
import pytest
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.synthesis import heavy_tails

ROW_COUNT = 20_000


def share_table(frame, seed=0, **options):
    with seeded(seed):
        return incrowd.share(frame, epsilon=1, **options or {"one_row_per_person": True})


def make_mixture(outlier, outlier_count, row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    outliers = outlier * rng.uniform(0.8, 1.2, outlier_count)
    return np.r_[outliers, rng.gamma(6, 10, row_count - outlier_count)].round(2)


@pytest.mark.parametrize(
    "amounts",
    [
        make_mixture(20_000, 120),
        make_mixture(-40_000, 120),
        np.random.default_rng(0).lognormal(2, 2, ROW_COUNT).round(2),
    ],
    ids=["large accounts", "large refunds", "lognormal"],
)
def test_total_of_heavy_tail_survives(amounts):
    frame = pl.DataFrame({"amount": amounts})
    totals = [share_table(frame, seed).data["amount"].sum() for seed in range(5)]
    errors = np.abs(np.subtract(totals, amounts.sum())) / np.abs(amounts).sum()
    assert np.median(errors) < 0.15
    assert errors.max() < 0.5


def test_cluster_at_noise_floor_is_released_or_stated():
    amounts = make_mixture(-30_000, 70)
    for seed in range(5):
        release = share_table(pl.DataFrame({"amount": amounts}), seed)
        notes = " ".join(release.certificate["notes"])
        assert release.data["amount"].min() < -10_000 or "too high, and no bound" in notes


def test_large_accounts_in_wide_table_are_released_or_stated():
    rng = np.random.default_rng(1)
    others = {f"x{index}": rng.integers(0, 5, ROW_COUNT) for index in range(10)}
    frame = pl.DataFrame({"amount": make_mixture(20_000, 85), **others})
    for seed in range(3):
        release = share_table(frame, seed)
        notes = " ".join(release.certificate["notes"])
        assert release.data["amount"].max() > 10_000 or "'amount' is likely too low" in notes


def test_shortfall_that_cannot_be_ruled_out_is_stated():
    amounts = (10 * (1 + np.random.default_rng(1).pareto(1.1, ROW_COUNT))).round(2)
    releases = [share_table(pl.DataFrame({"amount": amounts}), seed) for seed in range(16)]
    notes = [" ".join(release.certificate["notes"]) for release in releases]
    assert sum("too low" in note for note in notes) >= 14
    assert any("may be too low, by up to about" in note for note in notes)


def test_large_accounts_survive_in_panel():
    amounts = make_mixture(20_000, 300, 2 * ROW_COUNT)
    indices = np.arange(len(amounts))
    frame = pl.DataFrame({"person": indices // 2, "week": indices % 2, "amount": amounts})
    data = share_table(frame, person="person", time="week").data
    assert data["amount"].sum() == pytest.approx(amounts.sum(), rel=0.3)


def test_false_alarm_does_not_widen_light_column(monkeypatch):
    monkeypatch.setattr(heavy_tails, "_FALSE_ALARM_RATE", 2 - 1e-9)  # flags both tails
    frame = pl.DataFrame({"amount": np.random.default_rng(0).integers(20, 60, 3000)})
    for seed in range(5):
        assert share_table(frame, seed).data["amount"].is_between(10, 70).all()


def test_declared_maximum_limits_extension():
    frame = pl.DataFrame({"amount": make_mixture(20_000, 120)})
    schema = {"columns": {"amount": {"min": 0, "max": 5000}}}
    data = share_table(frame, schema=schema, one_row_per_person=True).data
    assert 2000 < data["amount"].max() <= 5000


def test_unbounded_tail_is_stated_and_light_tails_are_not():
    rng = np.random.default_rng(0)
    columns = {
        "pareto": 10 * (1 + rng.pareto(0.9, ROW_COUNT)),
        "normal": rng.normal(0, 10, ROW_COUNT),
        "gamma": rng.gamma(2, 10, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.2),
    }
    [note] = share_table(pl.DataFrame(columns).select(pl.all().round(2))).certificate["notes"]
    assert note.startswith("The total of 'pareto' is likely too low, and no bound")


def test_rows_beyond_cap_are_stated():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(6000), rng.zipf(1.8, 6000).clip(max=1000))
    frame = pl.DataFrame({"person": people, "amount": rng.integers(10, 20, len(people))})
    rows, amount = share_table(frame, person="person").certificate["notes"]
    assert rows.startswith("Rows beyond about")
    assert amount.startswith("The total of 'amount' is likely too low")


@pytest.mark.parametrize("person", [None, "person"])
def test_tail_estimation_is_private(person):
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(1500), rng.zipf(2.2, 1500).clip(max=50))
    frame = pl.DataFrame({"person": people, "amount": rng.lognormal(2, 2, len(people)).round(2)})
    frame = (frame if person else frame.drop("person")).cast(pl.String)
    unit = {"person": person} if person else {"one_row_per_person": True}
    neighbours = hostile_neighbours(frame, person)
    output = assert_private(
        lambda table: released(incrowd.share(table, epsilon=3, **unit)),
        frame,
        neighbours[1],
        neighbours[3],
    )
    assert "heavy tails" in output["json"]
