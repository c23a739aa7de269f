import json
import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import run_command
from support.noise import SeededNoise, seeded

import incrowd
from incrowd.core.ledger import LedgerEntry
from incrowd.evaluation.planning.forecast import (
    ERROR_MODELS,
    ForecastConfig,
    compute_noise_multiplier,
)
from incrowd.evaluation.planning.sweep import TrialPoint, find_smallest_epsilon
from incrowd.spec.queries import TrainingSchedule

CONFIG = ForecastConfig(columns=10, terms=10, rate=0.15, delta=1e-9)


def make_table(people):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(people, 3)).round(1)
    y = rng.logistic(size=people) < x @ [0.5, -0.5, 0.3] - 1.5
    return pl.DataFrame(x, ["a", "b", "c"]).with_columns(y=y.astype(int))


@pytest.mark.parametrize("method", ERROR_MODELS, ids=lambda method: method.name)
@given(people=st.integers(5_000, 1_000_000))
def test_required_epsilon_and_required_people_are_consistent(method, people):
    epsilon = method.solve_epsilon(CONFIG, people, 0.02)
    assert (
        method.compute_error(CONFIG, people, epsilon)
        <= 0.02
        < method.compute_error(CONFIG, people, epsilon * 0.9)
    )
    assert method.solve_people(CONFIG, epsilon, 0.02) == pytest.approx(people, rel=0.1)


def test_more_people_need_smaller_epsilon(ledger_path):
    printed = run_command(["plan", "--people", "20000", "--json"])
    for method in ERROR_MODELS:
        needed = [row["epsilon"][method.name] for row in json.loads(printed)["curve"]]
        needed = [math.inf if epsilon is None else epsilon for epsilon in needed]
        assert needed == sorted(needed, reverse=True)
        assert needed[-1] < needed[0] / 20
    assert not ledger_path.exists()


@pytest.mark.parametrize(
    ("rate", "rho", "order"), [(0.05, 0.01, 40), (0.001, 0.1, 14), (1, 0.01, 40)]
)
def test_noise_multiplier_matches_accountant(rate, rho, order):
    accounting = pytest.importorskip("incrowd.core.dpsgd")
    schedule = TrainingSchedule(2400, rate, rho)
    real, _ = accounting.calibrate_noise(schedule, order, "")
    assert compute_noise_multiplier(schedule, order) == pytest.approx(real, rel=0.002)


def test_forecast_matches_regression_error():
    import statsmodels.formula.api as smf

    frame, model, differences = make_table(5000), "y ~ a + b + c", []
    exact = smf.logit(model, frame.to_pandas()).fit(disp=0).params
    for seed in range(12):
        with seeded(seed):
            private = incrowd.regress(frame, model, epsilon=1, one_row_per_person=True).params
        differences += [private[term] - exact[term] for term in "abc"]
    plan = incrowd.plan(people=5000, epsilon=1, model=model, rate=frame["y"].mean())
    assert (
        1 / 1.5 < np.sqrt(np.mean(np.square(differences))) / plan.methods["regress"]["error"] < 1.5
    )


def test_formula_is_counted_without_data_and_page_is_drawn(tmp_path):
    plan = incrowd.plan(epsilon=1, model="`net pay` ~ a * b + np.log1p(c)", out=tmp_path / "plan")
    assert (plan.config.terms, plan.config.columns) == (5, 4)
    assert "times as likely" in repr(plan)
    assert "<svg" in plan.report.read_text("utf-8")


@pytest.mark.parametrize(
    ("keywords", "word"),
    [
        ({"people": 0}, "`people=`"),
        ({"epsilon": float("nan")}, "`epsilon=`"),
        ({"precision": 0}, "`precision=`"),
        ({"delta": 2}, "delta"),
        ({"columns": 1}, "`columns=`"),
        ({"rate": 0.2, "family": "linear"}, "`rate=`"),
        ({"model": "y ~ ."}, "`terms=`"),
        ({"goal": 0.1}, "needs a table"),
        ({"data": make_table(500), "people": 5}, "without data"),
        ({"data": make_table(500), "epsilons": "1,x"}, "`epsilons=`"),
        ({"data": make_table(500), "trials": 0}, "`trials=`"),
        ({"data": make_table(500), "target": "z"}, "`target=`"),
        ({"data": make_table(50)}, "100 people"),
    ],
)
def test_invalid_options_raise(keywords, word):
    with pytest.raises(incrowd.UserError, match=word):
        incrowd.plan(**keywords)


def test_unknown_keyword_raises_and_none_selects_default():
    with pytest.raises(TypeError, match="peple"):
        incrowd.plan(peple=1000)
    assert incrowd.plan(people=1000, precision=None, goal=None).precision == 0.02


@pytest.mark.parametrize(
    ("options", "measure"),
    [({"model": "y ~ a + b"}, "MAPD"), ({"target": "y"}, "Score lost"), ({}, "Distance")],
)
def test_trials_on_data_show_trade_off_and_charge_nothing(
    options, measure, tmp_path, ledger_path, monkeypatch
):
    monkeypatch.setattr("incrowd.methods.ExactNoise", SeededNoise)
    arguments = {"epsilons": "0.01,30", "trials": 1, "goal": 0.9, "out": tmp_path / "plan"}
    sweep = incrowd.plan(make_table(800), **arguments, **options)
    largest = [point for point in sweep.points if point.people == sweep.points[0].people]
    assert (sweep.measure, len(sweep.smallest)) == (measure, 2)
    assert (largest[0].loss, len(largest)) == (math.inf, 4)
    assert 0.01 < sweep.epsilon <= 30
    assert "refused" in repr(sweep)
    assert "Internal" in sweep.report.read_text("utf-8")
    assert not ledger_path.exists()


def test_smallest_epsilon_requires_all_larger_values_to_pass():
    points = [
        TrialPoint(9, e, loss, 0, 0) for e, loss in ((0.1, 0.1), (1, 0.6), (3, 0.2), (10, 0.1))
    ]
    assert [find_smallest_epsilon(points, goal) for goal in (0.7, 0.5, 0.05)] == [0.1, 3, None]


@pytest.mark.parametrize("spent", [0, 0.8])
def test_planned_refreshes_fit_under_cap_and_no_more(spent):
    def charge(epsilon):
        (entry := LedgerEntry(epsilon, 1e-9)).reserve("summarize", "crm", ["a"], "person", None)
        with entry:
            pass

    incrowd.ledger("crm", cap=2)
    if spent:
        charge(spent)
    plan = incrowd.plan(refreshes=12, dataset="CRM")
    for _ in range(12):
        charge(plan.epsilon)
    assert incrowd.ledger("crm").datasets[0]["epsilon"] == pytest.approx(2, abs=0.005)
    with pytest.raises(incrowd.UserError, match="past its cap"):
        charge(plan.epsilon)
    assert (incrowd.plan(refreshes=12, cap=2).epsilon == plan.epsilon) == (not spent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refreshes": 12}, "needs `cap=`"),
        ({"refreshes": 12, "dataset": "uncapped"}, "needs `cap=`"),
        ({"cap": 2}, "needs `refreshes=`"),
        ({"refreshes": 0, "cap": 2}, "`refreshes=` must be"),
        ({"refreshes": 12, "cap": -1}, "`cap=` must be"),
        ({"refreshes": 12, "cap": 2, "people": 100}, "takes only"),
        ({"refreshes": 10_000, "cap": 0.01}, "leaves too little"),
    ],
)
def test_invalid_refresh_plan_is_refused(options, message):
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.plan(**options)
