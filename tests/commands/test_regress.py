import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.cli import run_command
from support.noise import seeded
from support.regressions import FORMULA, SCHEMA, TRUTH, draw_survey, draw_table
from support.replay import assert_private, hostile_neighbours, released
from support.unit import with_unit

import incrowd


@pytest.fixture(autouse=True)
def _seeded_noise():
    with seeded():
        yield


@pytest.fixture(scope="module")
def table():
    return draw_table("logit", 4000, seed=0)


@pytest.mark.parametrize(
    ("family", "effects", "periods", "schema"),
    [
        ("logit", "pooled", 1, None),
        ("linear", "pooled", 1, SCHEMA),
        ("negbin", "pooled", 3, None),
        ("poisson", "fixed", 3, SCHEMA),
        ("poisson", "random", 3, SCHEMA),
    ],
)
def test_result_depends_only_on_noisy_answers(family, effects, periods, schema):
    rows, person = (
        draw_table(family, 700, 0, periods).cast(pl.String),
        "who" if periods > 1 else None,
    )
    options = {"family": family, "effects": effects, "person": person, "schema": schema}

    def job(frame):
        return released(incrowd.regress(frame, FORMULA, epsilon=5, **with_unit(options)))

    outlier = rows.head(1).with_columns(y=pl.lit("1"), spend=pl.lit("1e12"), who=pl.lit("-1"))
    neighbours = [*hostile_neighbours(rows, person, 500), pl.concat([outlier[rows.columns], rows])]
    assert "member" in assert_private(job, rows, *neighbours)["text"]


def test_weighted_result_depends_only_on_noisy_answers():
    rows = draw_survey("sampled by outcome", "logit", 700, 0).cast(pl.String)

    def job(frame):
        options = {"epsilon": 5, "weights": "w", "one_row_per_person": True}
        return released(incrowd.regress(frame, FORMULA, **options))

    outlier = pl.concat([rows.head(1).with_columns(w=pl.lit("1e300")), rows])
    text = assert_private(job, rows, outlier, *hostile_neighbours(rows, None, 500))["text"]
    assert "weighted by 'w'" in text


def test_weights_remove_bias_of_sampling_by_outcome(tmp_path):
    table = draw_survey("sampled by outcome", "logit", 10_000, 1).rename({"w": "final weight"})
    table.write_csv(path := tmp_path / "survey.csv")
    line = ["regress", str(path), "--model=y ~ .", "--epsilon=3", "--one-row-per-person", "--json"]
    result = json.loads(run_command([*line, "--weights", "final weight"]))
    assert result["weights"] == "final weight"
    assert {c["term"] for c in result["coefficients"]} == TRUTH.keys()
    assert all(
        abs(c["estimate"] - TRUTH[c["term"]]) < 3 * c["std_error"] for c in result["coefficients"]
    )
    X, y = table.select("age", "spend", "member", "region"), table["y"]
    estimator = incrowd.PrivateRegression(epsilon=3)
    assert estimator.fit(X, y).intercept_ > TRUTH["Intercept"] + 1.5
    weighted = estimator.fit(X, y, sample_weight=table["final weight"])
    assert weighted.intercept_ == pytest.approx(TRUTH["Intercept"], abs=0.4)


def test_weights_that_are_not_numbers_are_refused(table):
    with pytest.raises(incrowd.Refusal, match="`weights=` must name a column of positive numbers"):
        incrowd.regress(table, "y ~ age", epsilon=3, weights="region", one_row_per_person=True)


def test_command_prints_json_for_odd_names_and_text_outcome(table, tmp_path):
    churn = pl.when(pl.col("y") == 1).then(pl.lit("True.")).otherwise(pl.lit("False."))
    odd = table.select(churn.alias("Churn?"), pl.col("member").alias("Int'l Plan"), "age", "spend")
    odd.write_csv(path := tmp_path / "odd.csv")
    formula = "`Churn?` ~ `Int'l Plan` + age + spend"
    run = run_command(
        ["regress", str(path), "--model", formula, "--epsilon=3", "--one-row-per-person", "--json"],
    )
    result = json.loads(run)
    assert (result["family"], result["positive"], result["epsilon"]) == ("logit", "True.", 3)
    plan = result["coefficients"][1]
    assert plan["term"] == "Int'l Plan"
    assert 0 < plan["low"] < TRUTH["member"] < plan["high"]
    assert plan["odds_ratio"] == pytest.approx(np.exp(plan["estimate"]))


def test_result_shows_summary_and_predicts(table):
    result = incrowd.regress(table.to_pandas(), FORMULA, epsilon=3, one_row_per_person=True)
    assert isinstance(result.coefficients, pd.DataFrame)
    assert all(word in repr(result) for word in ("std err", "P>|z|", "odds ratio", "ε = 3"))
    new = pd.DataFrame({"age": [40, 40], "spend": 0, "member": 1, "region": ["west", "Mars"]})
    b = result.params
    log_odds = b["Intercept"] + 40 * b["age"] + b["member"] + b["region[T.west]"]
    assert result.predict(new) == pytest.approx([1 / (1 + np.exp(-log_odds)), np.nan], nan_ok=True)
    with pytest.raises(incrowd.UserError, match="'spend'"):
        result.predict(new.drop(columns="spend"))


def test_date_counts_in_days(table):
    days = pl.col("age").round().cast(pl.Int32) * 10
    dated = table.with_columns(day=(days + 19_000).cast(pl.Date), days=days)
    by_date, by_number = (
        incrowd.regress(dated, f"y ~ {x}", epsilon=1e6, one_row_per_person=True)
        for x in ("day", "days")
    )
    assert by_date.params["day"] == pytest.approx(by_number.params["days"], rel=0.01)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ scale(age)", {}, "cannot use"),
        ("y ~ age", {"family": "probit"}, "`family=` must be"),
        ("y ~ age", {"effects": "fixed"}, "needs `person=`"),
        ("y ~ age", {"effects": "random", "person": "region", "family": "logit"}, "poisson"),
        ("y ~ age", {"weights": "wt"}, "`weights=` names 'wt'"),
        ("y ~ age", {"weights": "spend", "person": "spend"}, "positive numbers"),
        ("y ~ age", {"weights": "spend", "effects": "random", "person": "region"}, "not random"),
        ("y ~ region", {"person": "region"}, "identifies people"),
    ],
)
def test_invalid_options_are_not_charged(table, formula, options, message):
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.regress(table, formula, epsilon=1, **with_unit(options))
    assert all(entry["epsilon"] == 0 for entry in incrowd.ledger().to_dict()["datasets"])


def test_classifier_works_in_pipeline(table):
    X, y = table.select("age", "spend").to_numpy(), np.where(table["y"], "yes", "no")
    private = make_pipeline(FunctionTransformer(np.abs), incrowd.PrivateRegression(epsilon=1e6))
    exact = LogisticRegression(alpha=0, tol=1e-9, max_iter=999).fit(np.abs(X), y)
    assert is_classifier(private)
    assert clone(private).fit(X, y).predict_proba(X) == pytest.approx(
        exact.predict_proba(np.abs(X)), abs=1e-3
    )
    assert list(private.fit(X, y).classes_) == ["no", "yes"]
    assert private.score(X, y) == pytest.approx(exact.score(np.abs(X), y), abs=1e-3)
    assert cross_val_score(private, X, y, cv=2, scoring="roc_auc").min() > 0.53


def test_regressor_takes_frames_and_terms():
    rows = draw_table("poisson", 3000, 0).to_pandas().set_index(np.arange(3000)[::-1])
    private = incrowd.PrivateRegression(epsilon=1e6, family="poisson", terms="age + member")
    private.fit(rows.drop(columns="y"), rows["y"])
    exact = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(rows[private.terms_], rows["y"])
    assert is_regressor(private)
    assert not hasattr(private, "predict_proba")
    assert private.coef_ == pytest.approx(exact.coef_, rel=0.01)
    assert private.predict(rows.drop(columns="y")) == pytest.approx(
        exact.predict(rows[private.terms_]), rel=0.01
    )
