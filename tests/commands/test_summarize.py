import json

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released
from support.unit import with_unit

import incrowd
from incrowd.core.budget import Budget

LIFT = {"mean": "bought,spend", "treatment": "arm", "control": "none"}


@pytest.fixture(scope="module")
def campaign():
    rng, rows = np.random.default_rng(0), 6000
    arm = rng.choice(["<script>mail", "none"], rows)
    bought = rng.random(rows) < np.where(arm == "none", 0.1, 0.3)
    return pl.DataFrame(
        {
            "count": rng.choice(["=1+1", "town"], rows),
            "age": rng.integers(18, 80, rows),
            "day": pl.Series(rng.integers(19_000, 19_100, rows)).cast(pl.Date),
            "arm": arm,
            "bought": bought.astype(int),
            "spend": (bought * rng.lognormal(3, 0.7, rows)).round(2),
        }
    )


def test_command_prints_json_and_writes_private_output(campaign, tmp_path):
    campaign.write_csv(tmp_path / "in.csv")
    line = f"summarize {tmp_path}/in.csv --by count --mean bought --treatment arm --control none"
    line += f" --epsilon 2 --one-row-per-person --json --out {tmp_path}/out"
    with seeded():
        printed = json.loads(run_command(line))
    lift = printed["lifts"][0]
    assert (lift["segment"], lift["arm"], lift["outcome"]) == ({}, "<script>mail", "bought")
    assert 0.15 < lift["low"] < 0.2 < lift["high"] < 0.25
    assert (printed["epsilon"], printed["control"], len(printed["segments"])) == (2, "none", 4)
    assert printed.pop("total")["epsilon"] == 2
    assert json.loads((tmp_path / "out/report.json").read_text()) == printed
    page = (tmp_path / "out/report.html").read_text()
    assert "<svg" in page
    assert "<script>" not in page
    assert "Total so far" not in page
    assert "\n=1+1" not in (tmp_path / "out/summary.csv").read_text()
    with pytest.raises(incrowd.UserError, match="already exists"):
        run_command(line)
    assert run_command(line + " --force")


def test_table_has_input_frame_type(campaign):
    with seeded():
        result = incrowd.summarize(
            campaign.to_pandas(), by=["count", "arm"], epsilon=2, **with_unit(LIFT)
        )
    table = result.table.set_index(["count", "arm"])
    assert table.loc[("(all)", "<script>mail"), "bought_lift"] == pytest.approx(0.2, abs=0.03)
    assert table["count_"].iloc[:4].sum() == pytest.approx(6000, abs=60)
    assert "ε = 2" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "aeg"}, "Did you mean 'age'"),
        ({"mean": "bought", "treatment": "arm"}, "Give both"),
        ({"treatment": "arm", "control": "none"}, "needs `mean=`"),
        ({"by": "age", "bins": 1}, "at least 2"),
        ({"by": "age", "bins": [18, 30]}, "a number of ranges"),
        ({"by": "day", "period": "decade"}, "`period=`"),
        ({"by": "age", "person": "age"}, "identifies the person"),
        (LIFT | {"schema": {"columns": {"arm": {"values": ["a", "b"]}}}}, "not among the arms"),
    ],
)
def test_bad_options_cost_no_privacy(campaign, monkeypatch, options, message):
    monkeypatch.setattr(Budget, "spend", lambda *_: pytest.fail("privacy was spent"))
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.summarize(campaign, epsilon=1, **with_unit(options))


@pytest.mark.parametrize(
    "options",
    [
        {"by": "count", "one_row_per_person": True, **LIFT},
        {"by": "day", "person": "who", "mean": "spend,count"},
        {"by": "age"},
    ],
)
def test_replay_on_neighbors_gives_same_output(campaign, tmp_path, options):
    person = options.get("person")
    frame = campaign.with_columns(who=pl.int_range(pl.len()) // 2) if person else campaign

    def job(table):
        out = tmp_path / "out" if "treatment" in options else None
        return released(
            incrowd.summarize(table, epsilon=3, out=out, force=True, **with_unit(options)), out
        )

    outputs = assert_private(job, frame.cast(pl.String), *hostile_neighbours(frame, person))
    assert "95% interval" in outputs["text"]


def test_tail_without_mean_gives_open_interval_in_every_output(tmp_path):
    revenue = (1 + np.random.default_rng(0).pareto(0.7, 8000)).round(2)
    frame = pl.DataFrame({"revenue": revenue})
    with seeded():
        result = incrowd.summarize(
            frame, mean="revenue", epsilon=1, one_row_per_person=True, out=tmp_path / "out"
        )
    [overall] = json.loads((tmp_path / "out/report.json").read_text())["overall"]
    total = overall["totals"]["revenue"]
    assert total["high"] is None
    assert 0 < total["low"] < revenue.sum()
    assert result.table["revenue_total_high"].to_list() == [None]
    assert f"at least {total['low']:,.0f}" in repr(result)
    page = (tmp_path / "out/report.html").read_text()
    assert "at least" in page
    assert "stroke-dasharray" in page
