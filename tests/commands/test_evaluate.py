import json
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import seeded
from support.reports import get_grades, make_customers, make_physicians, shuffle_columns

import incrowd

REAL, HOLDOUT = make_customers(1000), make_customers(400, seed=1)


def test_command_reports_fresh_sample_as_useful_and_safe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    holdout = make_customers(1500, seed=1)  # enough controls for conclusive attacks
    for name, frame in {"real": REAL, "fresh": make_customers(1000, 2), "held": holdout}.items():
        frame.write_csv(f"{name}.csv")
    line = "evaluate real.csv fresh.csv --holdout held.csv --target churn --cost 3 --value 10"
    printed = run_command([*line.split(), "--out", "report", "--json"])
    report = json.loads(printed)
    assert report == json.loads((tmp_path / "report/report.json").read_text("utf-8"))
    assert set(get_grades(report).values()) == {"good"}
    (prediction,) = report["prediction"]
    assert prediction["protected"]["linear"]["auc"] > 0.8
    assert prediction["tested_on_protected"].keys() == {"linear", "forest", "network", "baseline"}
    assert (
        report["profit"]["models"]["linear"]["protected"]["profit"] > report["profit"]["everyone"]
    )
    with pytest.raises(incrowd.UserError, match="already exists"):
        incrowd.evaluate("real.csv", "fresh.csv", out="report")


def test_release_is_accepted_as_directory_or_result(tmp_path):
    real = REAL.select("calls", pl.col("churn") == "yes")
    with seeded():
        release = incrowd.share(
            real, tmp_path / "out", epsilon=3, report=False, one_row_per_person=True
        )
    from_directory = incrowd.evaluate(real, tmp_path / "out").report
    from_result = incrowd.evaluate(real, release, target="churn", positive=0).report
    assert from_directory["columns"] == from_result["columns"]
    assert from_result["prediction"][0]["positive"] == "false"


def test_independent_columns_are_graded_poor():
    result = incrowd.evaluate(
        REAL,
        shuffle_columns(make_customers(1000, 2)),
        holdout=HOLDOUT,
        target="churn",
        cost=3,
        value=10,
        model="spend ~ age",
    )
    poor = {topic for topic, grade in get_grades(result.report).items() if grade == "poor"}
    assert poor == {"Associations", "Predicting churn", "Campaign profit", "The model"}


def test_copy_without_holdout_is_unsafe_and_its_scores_are_not_trusted():
    real = REAL.with_columns(email=pl.format("user{}@example.com", pl.int_range(pl.len())))
    copy = real.with_columns(pl.col("email").str.to_uppercase())
    result = incrowd.evaluate(real.to_pandas(), copy.to_arrow(), target="spend")
    assert repr(result).startswith("Do not share")
    assert get_grades(result.report) == {
        "Detection": "good",
        "Impossible rows": "good",
        "Columns": "good",
        "Associations": "good",
        "Predicting spend": "unknown",
        "A giveaway of spend": "fair",
        "Privacy risk": "poor",
        "Identifiers": "poor",
    }
    assert "No --holdout was given" in result.html
    assert "example.com" not in result.html


def test_table_larger_than_sample_is_attacked_whole(monkeypatch):
    monkeypatch.setattr("incrowd.reporting.inputs.MAX_ROWS", 300)
    real = make_customers(6000).with_row_index("serial")
    copy = real.sample(fraction=1, shuffle=True, seed=0)
    report = incrowd.evaluate(real, copy, holdout=HOLDOUT.with_row_index("serial", 6000)).report
    assert report["rows_compared"] == {"real": 300, "protected": 300}
    assert report["risk"]["highest"]["low"] > 0.9
    assert report["identifiers"] == {"serial": 1}


def test_missing_category_and_truncated_tail_are_reported():
    south, oldest = pl.col("region") == "south", REAL["age"].quantile(0.95)
    cut = REAL.with_columns(pl.col("age").clip(None, oldest), pl.when(~south).then("region"))
    report = incrowd.evaluate(REAL, cut).report
    lost = {fit["column"]: fit["lost"] for fit in report["columns"]["each"] if fit["lost"]}
    assert lost == pytest.approx(
        {"region": (REAL["region"] == "south").mean(), "age": (REAL["age"] > oldest).mean()}
    )
    assert "are absent from region (" in report["verdict"]["findings"][0]["text"]


def test_masked_table_is_read():
    decade = pl.col("age") // 10 * 10
    masked = REAL.with_columns(
        age=pl.format("{}-{}", decade, decade + 9), region=pl.lit("north | west")
    )
    report = incrowd.evaluate(REAL, masked.drop("calls")).report
    columns = {fit["column"]: fit for fit in report["columns"]["each"]}
    assert columns["age"]["mean"]["protected"] == pytest.approx(REAL["age"].mean(), abs=0.5)
    assert columns["region"]["distance"] == pytest.approx((REAL["region"] == "south").mean())
    assert report["left_out"]["columns"] == {"calls": "not in the protected table"}


def make_degenerate_table(rows, seed):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "constant": [7] * rows,
            "empty": pl.Series([None] * rows, dtype=pl.String),
            "a.b [c]?": rng.choice([*"abcdefghijklmnopqrstuvwxyz", "\x07", "=1+1"], rows),
            "=flag": rng.random(rows) < 0.5,
            "day": [date(1600, 1, 1) + timedelta(int(d)) for d in rng.integers(0, 900, rows)],
            "moment": [datetime(2024, 1, 1) + timedelta(hours=h) for h in rng.random(rows)],
            "gaps": pl.Series(rng.choice([1.5, -2, 1e300, np.inf, np.nan], rows)),
        }
    )


def test_degenerate_columns_and_targets_are_reported():
    real, protected, holdout = (make_degenerate_table(120, seed) for seed in range(3))
    targets = ["constant", "empty", "a.b [c]?", "day"]
    result = incrowd.evaluate(
        real, protected.with_columns(gaps=None), holdout=holdout, target=targets
    )
    assert len(result.report["columns"]["each"]) == real.width
    assert [p["target"] for p in result.report["prediction"]] == targets[2:]
    assert {get_grades(result.report)[f"Predicting {name}"] for name in targets} == {"unknown"}
    assert "nan" not in result.html.replace("dominant", "").split("<main>")[1].lower()


def test_single_column_has_baseline_auc():
    report = incrowd.evaluate(REAL[["churn"]], HOLDOUT[["churn"]], target="churn").report
    assert report["prediction"][0]["real"]["forest"]["auc"] == 0.5


def test_panel_report_detects_shuffled_time():
    real, keys = make_physicians(150, 40), {"person": "doctor", "time": "week"}
    half = incrowd.evaluate(real, real.filter(pl.col("doctor") < 100), **keys).report
    assert half["estimators"]["model"] == "scripts ~ senior + visits"
    assert half["dynamics"]["series"] == ["visits", "scripts"]
    assert [get_grades(half)[t] for t in ("Over time", "Panel estimators")] == ["good", "good"]
    shuffled = real.with_columns(pl.col("week").shuffle(seed=0))
    report = incrowd.evaluate(real, shuffled, **keys, series="visits,scripts").report
    assert report["panel"]["totals"][0]["correlation"] < 0.5
    assert get_grades(report)["Over time"] == "poor"


def test_log_is_summed_before_it_is_compared():
    log = make_physicians(60, 20).drop("visits")
    months = log.group_by("doctor", "senior", pl.col("week").dt.truncate("1mo")).sum()
    report = incrowd.evaluate(log, months, person="doctor", time="week", period="month").report
    assert report["columns"]["tvd1"] == 0
    assert sum(report["panel"]["totals"][0]["real"]) == log["scripts"].sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protected": REAL.rename({"age": "years"})}, "don't match.*'years'"),
        ({"holdout": HOLDOUT.drop("age")}, "holdout table has no 'age'"),
        ({"protected": REAL.with_columns(age=pl.col("plan"))}, "'age'.*cannot be read"),
        ({"protected": REAL.head(3)}, "has 3 rows"),
        ({"target": "chrun"}, "Did you mean 'churn'"),
        ({"target": "churn", "positive": "maybe"}, "`positive=` must be one of"),
        ({"target": "churn", "cost": 1}, "Profit needs"),
        ({"target": "churn", "cost": -1, "value": 5}, "`cost=` must be"),
        ({"target": "churn", "treatment": "plan", "control": "none"}, "`control=` must be one of"),
        ({"tune": True}, "`tune=True` needs `target=`"),
        ({"time": "age"}, "`time=` needs `person=`"),
        ({"person": "age", "time": "calls", "period": "week"}, "needs dates"),
        ({"person": "age", "time": "calls", "series": "spend,plan"}, "'plan'.*numbers"),
        ({"series": "age"}, "`series=` needs"),
        ({"sensitive": "age", "known": "age,plan"}, "both"),
        ({"reference": REAL}, "`reference=` needs `holdout=`"),
        ({"model": "churn ~ nothing"}, "no such column"),
        ({"drop": REAL.columns}, "No column is left"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(options, message, tmp_path):
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.evaluate(**{"real": REAL, "protected": REAL, "out": tmp_path / "out"} | options)
    assert not any(tmp_path.iterdir())
