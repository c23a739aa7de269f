import json

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import SeededNoise

import incrowd
from incrowd import UserError
from incrowd.methods import METHODS, Method

RNG = np.random.default_rng(0)
TABLE = pl.DataFrame({name: RNG.integers(0, 500, 1200) for name in "abc"}).with_columns(
    bought=pl.col("a") + RNG.normal(0, 80, 1200) > 250
)


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    monkeypatch.setattr("incrowd.methods.ExactNoise", SeededNoise)


def run_compare(data=TABLE, **options):
    return incrowd.compare(
        data, **{"target": "bought", "repeats": 1, "seed": 0, "jobs": 1} | options
    )


def test_frontier_orders_settings_and_recommends_smallest_epsilon(tmp_path):
    TABLE.write_csv(tmp_path / "in.csv")
    methods = "swap:0.05,swap:1,marginal:0.001,marginal:5,marginal:10"
    line = f"--target bought --methods {methods} --repeats 1 --seed 0 --jobs 1 --json --out"
    run = run_command(["compare", str(tmp_path / "in.csv"), *line.split(), str(tmp_path / "out")])
    result = json.loads(run)
    real, light, heavy, private, _ = result["settings"]
    assert real["risk"] == 1 >= light["risk"] > heavy["risk"]
    assert light["score"] > 0.85 > 0.65 > heavy["score"]
    assert (light["epsilon"], private["epsilon"], private["risk_low"]) == (None, 5, 0)
    assert result["recommended"] == "marginal ε=5"
    assert "marginal ε=0.001 could not be run" in result["notes"][0]
    assert json.loads((tmp_path / "out/report.json").read_text()) == result
    assert (tmp_path / "out/report.html").read_text().count("<svg") == 4
    assert incrowd.ledger().to_dict()["datasets"] == []


def test_method_registered_once_joins_all_three_commands(monkeypatch):
    def coarsen(task, width):
        return task.frame.with_columns(pl.col(task.columns) // width * width)

    method = Method("coarsen", "mask", coarsen, {"width": 100}, ({"width": 250},))
    monkeypatch.setitem(METHODS, "coarsen", method)
    assert incrowd.mask(TABLE, method="coarsen", columns="a").data["a"].n_unique() == 5
    options = {"columns": "a", "trials": 1, "jobs": 1}
    assert incrowd.audit(TABLE, method="coarsen", width=10, **options).epsilon_low > 2
    result = run_compare(
        methods="coarsen", measure=lambda real, copy: {"values": copy["a"].n_unique()}
    )
    assert (result.points[1].setting.label, result.points[1].mean("values")) == (
        "coarsen width=250",
        2,
    )
    assert "No private method was run" in repr(result)


def test_results_are_independent_of_process_count():
    one, two = (run_compare(target="a", methods="noise:1", jobs=jobs).points[1] for jobs in (1, 2))
    assert one.mean("score") == pytest.approx(two.mean("score"))
    assert one.attacks == two.attacks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sold"}, "no such column"),
        ({"methods": "blur"}, "must be one of"),
        ({"methods": "swap:much"}, "must be a number"),
        ({"methods": "swap:2"}, "from 0 to 1"),
        ({"methods": "copula:2"}, "no strength"),
        ({"repeats": 0}, "`repeats=`"),
        ({"rows": 50}, "at least 200 people"),
        ({"data": TABLE[["bought"]], "columns": "bought"}, "another column"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(UserError, match=message):
        run_compare(**options)
