"""Under real noise, intervals hold the truth, and hard cases never give a confident error."""

import numpy as np
import polars as pl
import pytest
from support.regressions import FAMILIES, FORMULA, SCHEMA, TRUTH, draw_table, quick_fit

from incrowd import Refusal, UserError
from incrowd.core.budget import Budget
from incrowd.regression.forecast import forecast_noise_ratio

ROW = pl.int_range(pl.len())


def compute_z_scores(models):
    return np.array(
        [(c.estimate - TRUTH[c.term]) / c.std_error for m in models for c in m.coefficients]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_standard_errors_match_observed_errors(family):
    tables = (draw_table(family, 4000, seed) for seed in range(20))
    models = [quick_fit(t, FORMULA, 1.5, family, SCHEMA, seed=s) for s, t in enumerate(tables)]
    assert 0.6 < np.sqrt(np.mean(compute_z_scores(models) ** 2)) < 1.15


@pytest.mark.parametrize("effects", ["pooled", "fixed", "random"])
def test_panel_errors_match_standard_errors(effects):
    tables = (draw_table("poisson", 1500, seed, periods=5) for seed in range(10))
    options = {"schema": SCHEMA, "person": "who", "effects": effects}
    models = [quick_fit(t, FORMULA, 3, "poisson", seed=s, **options) for s, t in enumerate(tables)]
    assert 0.5 < np.sqrt(np.mean(compute_z_scores(models) ** 2)) < 1.25


@pytest.mark.parametrize(("family", "rate"), [("logit", 0.36), ("linear", None)])
def test_noise_forecast_matches_observed_noise(family, rate):
    table = draw_table(family, 10_000, 0)
    exact, *noisy = (
        quick_fit(table, FORMULA, 1 if seed else 1e6, family, SCHEMA, seed=seed)
        for seed in range(9)
    )
    errors = [c.std_error for c in exact.coefficients]
    gaps = np.subtract([model.estimates for model in noisy], exact.estimates) / errors
    forecast = forecast_noise_ratio(10_000, len(TRUTH), Budget(1, 1e-6).rho, rate)
    assert 1 / 1.5 < np.sqrt(np.mean(gaps**2)) / forecast < 1.5


@pytest.fixture(scope="module")
def table():
    return draw_table("logit", 5000, seed=0)


@pytest.mark.parametrize("epsilon", [1, 1e6])
@pytest.mark.parametrize(
    ("column", "weak"),
    [
        (pl.col("age") * 0.17, "age, odd"),
        (((pl.col("y") == 0) & (ROW % 5 == 0)).cast(int), "odd"),
        ((ROW < 3).cast(int), "odd"),
        (pl.lit(7), "odd"),
        (pl.lit(0), "odd"),
    ],
    ids=["collinear", "separating", "rare", "constant", "zero"],
)
def test_unidentified_terms_are_named_and_do_not_affect_others(table, column, weak, epsilon):
    model = quick_fit(table.with_columns(odd=column), "y ~ age + spend + member + odd", epsilon)
    assert model.notes[0].endswith(f": {weak}.")
    member = model.coefficients[3]
    assert abs(member.estimate - TRUTH["member"]) < 0.3
    assert member.std_error < 0.25
    assert np.isfinite(model.covariance).all()


def test_perfect_prediction_is_named(table):
    model = quick_fit(table.with_columns(y=(pl.col("age") > 45).cast(int)), "y ~ age", 3)
    assert "separation" in model.notes[0]


def test_outlier_does_not_change_result(table):
    with_outlier = table.with_columns(spend=pl.when(ROW == 0).then(1e300).otherwise("spend"))
    assert np.abs(compute_z_scores([quick_fit(with_outlier, FORMULA, 3)])).max() < 3


def test_rare_large_outcomes_are_not_clipped_away():
    rng = np.random.default_rng(0)
    treated = rng.integers(0, 2, 60_000)
    spend = (rng.random(60_000) < 0.01 * (1 + treated)) * rng.gamma(4, 30, 60_000).round(2)
    model = quick_fit(pl.DataFrame({"spend": spend, "treated": treated}), "spend ~ treated", 1)
    assert model.family == "linear"
    assert all(c.low < 1.2 < c.high and c.std_error < 0.3 for c in model.coefficients)


@pytest.mark.parametrize("family", ["logit", "linear", "poisson"])
def test_outcome_decides_family(family):
    assert quick_fit(draw_table(family, 3000, 0), "y ~ age", 1).family == family


@pytest.mark.parametrize(
    ("outcome", "family", "message"),
    [
        (pl.col("y") + 1, "logit", "other than 0 and 1"),
        (pl.col("y") - 1, "poisson", "negative"),
        (pl.lit(0), None, "is 0 in all but"),
        (pl.lit(None, pl.Float64), "linear", "'y'"),
    ],
)
def test_unsuitable_outcome_is_refused(table, outcome, family, message):
    with pytest.raises(Refusal, match=message):
        quick_fit(table.with_columns(y=outcome), "y ~ age", 1, family)


def test_outcome_of_three_categories_is_refused(table):
    with pytest.raises(UserError, match='I\\(region == "east"\\)'):
        quick_fit(table, "region ~ age", 3)


def test_rare_values_are_pooled_and_never_named(table):
    names = pl.when(ROW % 8 == 0).then(pl.format("shop {}", ROW)).otherwise("region")
    model = quick_fit(table.with_columns(region=names), "y ~ region", 3)
    assert model.terms[1:] == ("region[T.north]", "region[T.west]", "region[T.(other)]")


def test_fixed_effects_need_change_within_people(table):
    with pytest.raises(Refusal, match="`effects='pooled'`"):
        quick_fit(table.with_columns(who=ROW), "y ~ age", 3, person="who", effects="fixed")
