"""Terms with spikes, collinear terms and many weak terms leave a fit stable."""

import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support.noise import make_session
from support.regressions import check_intervals, quick_fit

from incrowd.regression.public import predict
from incrowd.regression.scales import Term, find_scales
from incrowd.regression.shrinkage import compute_shrinkage
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import number


def impute_mean(values, fraction, rng):
    return np.where(rng.random(len(values)) < fraction, values.mean(), values)


@pytest.mark.parametrize("fraction", [0.0, 0.6, 0.9, 0.96])
@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_scale_of_term_with_imputed_mean(fraction, unit):
    rng = np.random.default_rng(0)
    values = impute_mean(rng.gamma(3, unit, 20_000), fraction, rng)
    term = Term(number("x", ColumnFormat("number", 9)))
    for seed in range(3):
        session = make_session(pl.DataFrame({"x": values}), seed=seed)
        [scale] = find_scales(session, [term], 20_000, each=5e-5, max_rho=0.01)
        assert 1 / 6 < scale.spread / values.std() < 6
        assert abs(scale.centre - values.mean()) < max(scale.spread, values.std())


def test_wide_table_with_spikes_predicts_nearly_as_well_as_truth():
    rng = np.random.default_rng(0)
    columns = [impute_mean(rng.gamma(3, 7, 12_000), f, rng) for f in np.linspace(0, 0.98, 15)]
    columns += [rng.lognormal(8, 1, 12_000) * (rng.random(12_000) < f) for f in (0.01, 0.05, 0.4)]
    terms = np.column_stack(columns)
    predictor = (terms - terms.mean(0)) / terms.std(0) @ rng.normal(0, 0.3, len(columns)) - 1
    table = pl.DataFrame(terms).with_columns(y=rng.binomial(1, 1 / (1 + np.exp(-predictor))))
    best = roc_auc_score(table["y"], predictor)
    for seed in range(3):
        model = quick_fit(table, "y ~ .", 1, seed=seed)
        assert roc_auc_score(table["y"], predict(model, table)) > best - 0.02
        assert abs(model.estimates[0]) < 10


def test_intervals_cover_along_nearly_collinear_direction():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(8000, 16))
    terms[:, 0] = terms[:, 1:5].sum(axis=1) / 2 + rng.normal(0, 0.04, 8000)
    truth = np.r_[-1, -2, [1.2] * 4, [0.1] * 11]
    y = rng.binomial(1, 1 / (1 + np.exp(-truth[0] - terms @ truth[1:])))
    table = pl.DataFrame(terms).with_columns(y=y)
    hits = [check_intervals(quick_fit(table, "y ~ .", 1, seed=seed), truth) for seed in range(5)]
    assert np.mean(hits) >= 0.9


def test_term_of_unknown_scale_is_zero_with_open_interval():
    rng = np.random.default_rng(0)
    x, balance = rng.normal(size=5000), np.r_[rng.uniform(1e5, 1e6, 8), np.zeros(4992)]
    table = pl.DataFrame({"x": x, "balance": balance, "y": rng.binomial(1, 1 / (1 + np.exp(-x)))})
    _, slope, rare = quick_fit(table, "y ~ x + balance", 1).coefficients
    assert (rare.estimate, rare.low, rare.high) == (0, -math.inf, math.inf)
    assert slope.estimate == pytest.approx(1, abs=0.2)


@settings(max_examples=20, deadline=None)
@given(st.lists(st.floats(-5, 5), min_size=1, max_size=12), st.floats(1e-9, 10))
def test_shrinkage_is_towards_zero_and_bounded_by_noise(values, stddev):
    deviations, is_intercept = np.array(values), np.zeros(len(values), bool)
    shift = compute_shrinkage(deviations, stddev**2 * np.eye(len(values)), is_intercept)
    assert np.all(np.abs(deviations + shift) <= np.abs(deviations) + 1e-12)
    assert np.all(np.abs(shift) <= 100 * stddev)


def test_shrinkage_lessens_error_of_many_weak_terms():
    rng, is_intercept = np.random.default_rng(0), np.zeros(60, bool)
    truth = rng.normal(0, 0.1, 60)
    noisy = truth + rng.normal(0, 0.3, 60)
    shrunk = noisy + compute_shrinkage(noisy, 0.09 * np.eye(60), is_intercept)
    assert np.linalg.norm(shrunk - truth) < 0.6 * np.linalg.norm(noisy - truth)
