import json

import numpy as np
import polars as pl
import pytest
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd

OPTIONS = {
    "treatment": "arm",
    "control": "none",
    "target": "visit,bought,spend",
    "report": False,
    "one_row_per_person": True,
}
SCHEMA = {
    "rules": ["age >= tenure"],
    "columns": {"fee": {"derive": "spend * 0.1", "decimals": 2}},
}


@pytest.fixture(scope="module")
def campaign():
    rng, rows = np.random.default_rng(0), 12_000
    arm = rng.choice(["mail", "none"], rows)
    visit = rng.random(rows) < np.where(arm == "mail", 0.4, 0.25)
    bought = visit & (rng.random(rows) < 0.3)
    age = rng.integers(18, 60, rows)
    return pl.DataFrame(
        {
            "age": age,
            "tenure": rng.integers(0, age),
            "arm": arm,
            "visit": np.where(visit, "yes", "no"),
            "bought": bought.astype(int),
            "spend": (bought * rng.lognormal(3, 0.6, rows)).round(2),
        }
    )


def lift(frame, name):
    means = frame.with_columns(pl.col("visit") == "yes").group_by("arm").agg(pl.mean(name))
    return means.sort("arm")[name].diff()[1] * -1


def test_samples_preserve_lifts_funnel_and_rules(campaign, tmp_path):
    with seeded():
        result = incrowd.share(campaign, tmp_path / "out", epsilon=2, schema=SCHEMA, **OPTIONS)
    incrowd.sample(tmp_path / "out", rows=5000, out=tmp_path / "more.csv", seed=0)
    stated = json.loads((tmp_path / "out/certificate.json").read_text())["lifts"]
    assert [entry["outcome"] for entry in stated] == ["visit", "bought", "spend"]
    assert "mail" in (tmp_path / "out/README.md").read_text()
    for rows in (result.data, pl.read_csv(tmp_path / "more.csv", infer_schema_length=None)):
        for entry in stated:
            assert entry["low"] < lift(campaign, entry["outcome"]) < entry["high"]
            assert lift(rows, entry["outcome"]) == pytest.approx(entry["lift"], rel=0.02)
        assert rows.filter((pl.col("spend") > 0) & (pl.col("bought") == 0)).is_empty()
        assert rows.filter((pl.col("bought") == 1) & (pl.col("visit") == "no")).is_empty()
        assert rows.filter(visit="yes", bought=0).height > rows.height / 6
        assert (rows["age"] >= rows["tenure"]).all()
        assert (rows["fee"] - rows["spend"] / 10).abs().max() < 0.0051


def test_unknown_control_is_refused_without_output(campaign, tmp_path):
    with seeded(), pytest.raises(incrowd.UserError, match="'mail', 'none'"):
        incrowd.share(campaign, tmp_path / "out", epsilon=2, **OPTIONS | {"control": "holdout"})
    assert not (tmp_path / "out").exists()


def test_replay_with_rules_gives_same_release(campaign, tmp_path):
    frame, out = campaign.head(3000), tmp_path / "out"

    def job(table):
        result = incrowd.share(table, out, epsilon=4, schema=SCHEMA, force=True, **OPTIONS)
        return released(result, out)

    outputs = assert_private(job, frame.cast(pl.String), *hostile_neighbours(frame)[:3])
    assert b"fee" in outputs["data.csv"]
