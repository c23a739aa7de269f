import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from incrowd.evaluation.attacks.empirical_epsilon import (
    compute_empirical_epsilon,
    compute_epsilon_bounds,
)
from incrowd.evaluation.attacks.results import score_attack


def test_equation_10_takes_larger_side():
    assert compute_empirical_epsilon(0.1, 0.4) == pytest.approx(math.log(0.6 / 0.1))
    assert compute_empirical_epsilon(0.4, 0.1) == pytest.approx(math.log(0.6 / 0.1))
    assert (
        compute_empirical_epsilon(0.5, 0),
        compute_empirical_epsilon(0.5, 0.5),
        compute_empirical_epsilon(1, 0),
    ) == (math.inf, 0, 0)


def test_bound_is_valid_and_nearly_tight_where_epsilon_is_known():
    """Laplace noise of scale 1 on each coin has ε = 1 exactly, at every threshold in its tails."""
    rng, lows = np.random.default_rng(0), []
    for _ in range(150):
        coins = rng.random(3000) < 0.5
        scores = {"only": coins + rng.laplace(size=3000)}
        lows.append(compute_epsilon_bounds(scores, coins)[0].epsilon_low)
    assert np.mean(np.array(lows) > 1) <= 0.05
    assert np.median(lows) > 0.7


@given(st.integers(0, 10**6))
def test_attack_auc_matches_scikit_learn_with_ties(seed):
    scores, is_member = np.random.default_rng(seed).integers(0, 5, 30), np.arange(30) < 12
    (result,) = compute_epsilon_bounds({"attack": scores.astype(float)}, is_member)
    assert result.auc == pytest.approx(roc_auc_score(is_member, scores))


def test_random_scores_give_zero_lower_bounds():
    rng = np.random.default_rng(0)
    scores = {str(n): rng.random(1000) for n in range(100)}
    assert not any(
        result.epsilon_low for result in compute_epsilon_bounds(scores, rng.random(1000) < 0.5)
    )


def test_perfect_attack_is_at_ceiling_that_grows_with_trials():
    few, many = (
        compute_epsilon_bounds({"a": np.arange(n) % 2.0}, np.arange(n) % 2 == 1)[0]
        for n in (200, 2000)
    )
    assert few.epsilon_low == few.epsilon_ceiling
    assert many.epsilon_ceiling - few.epsilon_ceiling == pytest.approx(math.log(10), abs=0.1)


@pytest.mark.parametrize("risk", [0, 0.3])
def test_intervals_cover_true_risk_although_best_variant_is_chosen(risk):
    rng, is_member, covered = np.random.default_rng(0), np.arange(900) < 450, []
    for _ in range(200):
        exposed = is_member & (rng.random(900) < risk)
        variants = {str(n): exposed | (rng.random(900) < 0.3) for n in range(10)}
        outcome = score_attack("attack", variants, is_member)
        covered.append(outcome.low <= risk <= outcome.high)
    assert np.mean(covered) >= 0.92
