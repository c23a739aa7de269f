import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support.reports import make_customers, shuffle_columns

from incrowd.evaluation.prediction import models
from incrowd.evaluation.prediction.comparison import compare_prediction, score_forest
from incrowd.evaluation.prediction.models import MODELS, fit_model, tune_model
from incrowd.evaluation.prediction.network import Network
from incrowd.evaluation.prediction.profit import Prices, compare_profit, compute_profit_curve
from incrowd.evaluation.prediction.target import Target, compute_top_decile_lift


@given(st.integers(0, 10**6), st.integers(2, 4))
def test_scores_match_scikit_learn_even_with_ties(seed, classes):
    rng = np.random.default_rng(seed)
    truth, predicted = np.arange(40) % classes, rng.integers(1, 4, (40, classes)).astype(float)
    flags = np.eye(classes)[truth]
    scores = Target("y", tuple("abcd"[:classes]), 1).compute_scores(flags, predicted)
    assert scores.auc == pytest.approx(metrics.roc_auc_score(flags, predicted, average="weighted"))
    assert scores.accuracy == metrics.accuracy_score(truth, predicted.argmax(1))
    assert scores.confusion == metrics.confusion_matrix(truth, predicted.argmax(1)).tolist()
    quantity = Target("y").compute_scores(truth[:, None], predicted[:, :1])
    assert quantity.r2 == pytest.approx(metrics.r2_score(truth, predicted[:, 0]))


def test_roc_curve_interpolates_ties_and_allows_absent_class():
    target, scores = Target("y", ("a", "b", "c"), 1), np.array([0.9, 0.5, 0.5, 0.1])
    predicted = np.column_stack([1 - scores, scores, 0 * scores])
    roc = target.compute_scores(np.eye(3)[[1, 1, 0, 0]], predicted).roc
    assert (roc[0], roc[10], roc[25], roc[50]) == (0.5, 0.7, 1, 1)
    assert set(target.compute_scores(np.eye(3)[[2, 2, 0, 0]], predicted).roc) == {0}


def test_lift_is_independent_of_tie_order():
    outcome = np.r_[np.ones(20), np.zeros(80)]
    assert compute_top_decile_lift(outcome, -np.arange(100.0)) == pytest.approx(5)
    assert compute_top_decile_lift(outcome, np.zeros(100)) == pytest.approx(1)


def test_target_selects_positive_class_rounds_masked_values_and_merges_rare_classes():
    common_yes = Target.fit(pl.Series(["yes", "yes", "no"]))
    assert common_yes.classes[common_yes.positive] == "yes"
    flags = pl.Series([0, 0, 1])
    encoded = Target.fit(flags).encode(pl.Series([0.2, 0.9, None]), flags)
    np.testing.assert_array_equal(encoded, [[1, 0], [0, 1], [np.nan, np.nan]])
    many = pl.Series(map(str, range(30)))
    assert Target.fit(many).encode(many, many).sum(0).tolist() == [1] * 20 + [10]


@pytest.mark.parametrize("outputs", [1, 3])
def test_network_gradients_under_dropout_match_finite_differences(outputs):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 4)), np.eye(3)[rng.integers(0, 3, 20)][:, :outputs]
    network = Network(x, y, layers=2, units=16, dropout=0.3)
    network.weights = [w + rng.normal(0, 0.1, w.shape) for w in network.weights]

    def compute_loss():
        network._rng = np.random.default_rng(1)  # the same units drop out each time
        predicted = network._forward(x, 0.3)[-1]
        return (
            ((predicted - y) ** 2).mean() / 2
            if outputs == 1
            else -(y * np.log(predicted)).sum(1).mean()
        )

    network._rng = np.random.default_rng(1)
    for weight, gradient in zip(network.weights, network.compute_gradients(x, y), strict=True):
        before, perturbation = compute_loss(), 1e-7 * rng.normal(size=weight.shape)
        weight += perturbation
        assert compute_loss() - before == pytest.approx((gradient * perturbation).sum(), rel=1e-3)
        weight -= perturbation


def make_interaction(rows):
    """An outcome that no straight line predicts."""
    x = np.random.default_rng(rows).normal(size=(rows, 2)).astype(np.float32)
    return x, np.eye(2)[(x[:, 0] * x[:, 1] > 0).astype(int)]


def test_forest_and_network_learn_interaction_that_linear_model_cannot():
    (x, y), target = make_interaction(300), Target("y", ("a", "b"))
    skills = {
        model: target.compute_skill(y, fit_model(model, *make_interaction(600))(x))
        for model in MODELS
    }
    assert skills["linear"] < 0.25
    assert min(skills["forest"], skills["network"]) > 0.9


def test_tuning_selects_accurate_hyperparameters(monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(models, "FOREST_GRID", {"min_samples_leaf": (200, 2)})
    monkeypatch.setattr(models, "NETWORK_TRIALS", 5)
    (x, y), (test_x, test_y), target = (
        make_interaction(400),
        make_interaction(300),
        Target("y", ("a", "b")),
    )
    assert tune_model("forest", x, y, target) == {"min_samples_leaf": 2}
    settings = tune_model("network", x, y, target)
    assert target.compute_skill(test_y, fit_model("network", x, y, **settings)(test_x)) > 0.9


def test_independent_columns_have_no_skill_and_target_leakage_is_flagged():
    real, holdout = (
        make_customers(800, seed).with_columns(refund=pl.col("churn") == "yes") for seed in (0, 1)
    )
    predictors = real.drop("churn").columns
    result = compare_prediction(
        real, shuffle_columns(real), holdout, Target.fit(real["churn"]), predictors
    )
    assert result.leaking_columns == ["refund"]
    assert result.real["forest"].importance["refund"] > 0.6
    assert result.best[0].auc == 1
    assert result.baseline.accuracy == (holdout["churn"] == "no").mean()
    assert score_forest(real, shuffle_columns(real), holdout, "spend") < 0.1
    assert score_forest(real, real, holdout, "spend") > 0.6


def test_profit_matches_manual_calculation():
    outcomes, prices = np.array([1.0, 1, 0, 0]), Prices(cost=2, value=10)
    real, protected = np.array([0.9, 0.3, 0.1, 0.1]), np.array([0.9, 0.1, 0.5, 0.1])
    result = compare_profit(outcomes, real, protected, prices)
    assert (result.real.profit, result.protected.profit) == (1000 * 16 / 4, 1000 * 6 / 4)
    assert result.protected.promised == pytest.approx(1000 * (7 + 3) / 4)
    assert result.low < result.loss == 2500 < result.high
    assert compute_profit_curve(outcomes, real, prices, np.array([0, 0.5, 1])).tolist() == [
        0,
        4000,
        3000,
    ]
