"""Intervals hold the truth under heavy tails, and stay narrow under light ones."""

import json
import math

import numpy as np
import pytest
import statsmodels.formula.api as smf
from support.noise import seeded
from support.regressions import check_intervals, draw_experiment, draw_unequal_panel, quick_fit

import incrowd


@pytest.mark.parametrize("shape", ["lognormal, σ = 2", "Pareto, α = 1.5", "0.4% large accounts"])
def test_intervals_cover_heavy_tailed_outcomes(shape):
    hits = []
    for seed in range(10):
        table, truth = draw_experiment(shape, seed)
        hits += check_intervals(quick_fit(table, "y ~ treated", 1, seed=seed), truth)
    assert np.mean(hits) >= 0.9


def test_intercept_is_covered_where_few_people_have_most_rows():
    hits = []
    for seed in range(15):
        table, truth = draw_unequal_panel(3, seed)
        model = quick_fit(table, "y ~ treated", 1, "linear", person="who", seed=seed)
        hits.append(check_intervals(model, truth)[0])
    assert np.mean(hits) >= 0.85


@pytest.mark.parametrize("shape", ["normal", "gamma"])
def test_light_tails_keep_narrow_intervals(shape):
    table, _ = draw_experiment(shape, seed=0)
    exact = smf.ols("y ~ treated", table.to_pandas()).fit(cov_type="HC0").bse["treated"]
    effects = [quick_fit(table, "y ~ treated", 1, seed=seed).coefficients[1] for seed in range(5)]
    assert all(math.isfinite(effect.high - effect.low) for effect in effects)
    assert np.median([effect.std_error for effect in effects]) < 1.25 * exact


def test_open_intervals_are_null_in_json_and_infinite_in_frames():
    table, _ = draw_unequal_panel(exponent=2, seed=0)
    with seeded():
        result = incrowd.regress(table, "y ~ treated", person="who", epsilon=1)
    effect = json.loads(json.dumps(result.to_dict(), allow_nan=False))["coefficients"][1]
    assert (effect["low"], effect["high"], effect["p_value"]) == (None, None, 1)
    assert result.coefficients["high"].to_list() == [math.inf, math.inf]
    assert "The intervals are open" in repr(result)
