"""With a huge ε, nothing that privacy needs may be left in the answer."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import minimize
from scipy.special import gammaln
from support.regressions import FORMULA, draw_survey, draw_table, quick_fit

from incrowd.regression.public import make_design_matrix, predict

HUGE = 1e7
REFERENCES = {
    "logit": lambda formula, rows: smf.logit(formula, rows).fit(disp=0),
    "linear": lambda formula, rows: smf.ols(formula, rows).fit(cov_type="HC0"),
    "poisson": lambda formula, rows: smf.poisson(formula, rows).fit(disp=0, cov_type="HC0"),
    "negbin": lambda formula, rows: smf.negativebinomial(formula, rows).fit(
        disp=0, method="newton", cov_type="HC0"
    ),
}


def assert_same(model, estimates, errors, error_tolerance=0.05):
    assert set(model.terms) == set(estimates.index) - {"alpha"}
    for c in model.coefficients:
        assert c.estimate == pytest.approx(estimates[c.term], abs=0.02 * errors[c.term]), c.term
        assert c.std_error == pytest.approx(errors[c.term], rel=error_tolerance), c.term


@pytest.mark.parametrize("family", REFERENCES)
def test_each_family_matches_reference(family):
    table = draw_table(family, 3000, seed=1)
    real = REFERENCES[family](FORMULA, table.to_pandas())
    model = quick_fit(table, FORMULA, HUGE, family)
    assert_same(model, real.params, real.bse)
    assert model.alpha == (
        pytest.approx(real.params["alpha"], rel=0.01) if family == "negbin" else None
    )
    assert predict(model, table) == pytest.approx(real.predict(), abs=0.01)


@pytest.mark.parametrize(
    "terms",
    [
        "age + I(age**2) + I(age**3) + np.log1p(spend)",
        "region * member + region:age",
        "C(member):region",
        "region / age",
        "0 + region + age",
        "age + spend - 1",
        'C(region, Treatment(reference="west")) + C(visits)',
        'I(age > 50) + I((spend < 20) & (member == 1)) + I(region != "west")',
        'Q("spend ($)?") + np.sqrt(np.abs(age - 45)) + np.minimum(spend, 50)',
        "(age + member + region) ** 2 + flag",
    ],
)
def test_terms_are_coded_and_named_alike(terms):
    table = draw_table("linear", 1500, seed=2).with_columns(
        pl.col("spend").alias("spend ($)?"),
        visits=pl.int_range(pl.len()) % 3 * 5 + 2,
        flag=pl.col("spend") > 40,
    )
    real = REFERENCES["linear"](f"y ~ {terms}", table.to_pandas())
    model = quick_fit(table, f"y ~ {terms}", HUGE)
    assert_same(model, real.params, real.bse)
    exog = pd.DataFrame(real.model.exog, columns=real.params.index)
    assert make_design_matrix(model.design(), table, model.terms) == pytest.approx(
        exog[list(model.terms)].to_numpy()
    )


def test_rows_with_missing_value_are_dropped():
    row = pl.int_range(pl.len())
    table = draw_table("logit", 3000, seed=3).with_columns(
        pl.when(row % step > 0).then(name) for name, step in (("age", 5), ("region", 7), ("y", 11))
    )
    real = REFERENCES["logit"](FORMULA, table.to_pandas())
    model = quick_fit(table, FORMULA, HUGE)
    assert_same(model, real.params, real.bse)
    assert model.rows == real.nobs


def test_scale_and_origin_do_not_matter():
    table = draw_table("linear", 2000, seed=4).with_columns(
        age=pl.col("age") + 1e5,
        spend=pl.col("spend") * 1e-6,
        y=pl.col("y") * 1e6 + pl.col("age") * 1e9,
    )
    real = REFERENCES["linear"](FORMULA, table.to_pandas())
    assert_same(quick_fit(table, FORMULA, HUGE), real.params, real.bse)


@pytest.fixture(scope="module")
def panel():
    table = draw_table("poisson", 400, seed=5, periods=10)
    return table.sample(fraction=0.7, shuffle=True, seed=0)


@pytest.mark.parametrize("family", ["poisson", "linear", "logit"])
def test_errors_are_clustered_by_person(panel, family):
    table = panel.with_columns(pl.col("y").clip(0, 1)) if family == "logit" else panel
    link = {
        "poisson": sm.families.Poisson,
        "linear": sm.families.Gaussian,
        "logit": sm.families.Binomial,
    }
    clusters = {"groups": table["who"].to_numpy(), "use_correction": False}
    real = smf.glm(FORMULA, table.to_pandas(), family=link[family]())
    real = real.fit(cov_type="cluster", cov_kwds=clusters)
    assert_same(quick_fit(table, FORMULA, HUGE, family, person="who"), real.params, real.bse)


@pytest.mark.parametrize("family", ["poisson", "linear"])
def test_fixed_effects_equal_dummy_for_each_person(panel, family):
    table = panel.filter(pl.col("who") < 120, pl.col("y").sum().over("who") > 0)
    link = sm.families.Poisson() if family == "poisson" else sm.families.Gaussian()
    clusters = {"groups": table["who"].to_numpy(), "use_correction": False}
    real = smf.glm("y ~ spend + member + C(who)", table.to_pandas(), family=link)
    real = real.fit(cov_type="cluster", cov_kwds=clusters)
    model = quick_fit(table, FORMULA, HUGE, family, person="who", effects="fixed")
    assert_same(model, real.params[["spend", "member"]], real.bse)
    assert "age, region[T.north], region[T.west]" in model.notes[0]


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("family", ["logit", "linear", "poisson", "negbin"])
def test_survey_weights_match_weighted_fit_with_robust_errors(family):
    table = draw_survey("sampled by outcome", family, 3000, seed=6)
    odd = table.head(3).with_columns(w=pl.Series([None, 0.0, -5.0]))
    model = quick_fit(pl.concat([odd, table]), FORMULA, HUGE, family, weights="w")
    links = {"logit": sm.families.Binomial(), "linear": sm.families.Gaussian()}
    links |= {"poisson": sm.families.Poisson()}
    link = links.get(family) or sm.families.NegativeBinomial(alpha=model.alpha)
    real = smf.glm(FORMULA, table.to_pandas(), family=link, var_weights=table["w"].to_numpy())
    real = real.fit(cov_type="HC0")
    assert_same(model, real.params, real.bse)
    assert (model.rows, model.rows_left_out) == (3000, 3)
    assert model.alpha == (pytest.approx(0.5, abs=0.1) if family == "negbin" else None)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("family", ["poisson", "linear"])
@pytest.mark.parametrize("effects", ["pooled", "fixed"])
def test_survey_weights_match_on_panels(panel, family, effects):
    table = panel.filter(pl.col("who") < 120, pl.col("y").sum().over("who") > 0)
    weights = np.random.default_rng(0).lognormal(size=len(table)) * 1e-3
    link = sm.families.Poisson() if family == "poisson" else sm.families.Gaussian()
    formula = "y ~ spend + member"
    reference = formula + " + C(who)" * (effects == "fixed")
    real = smf.glm(reference, table.to_pandas(), family=link, var_weights=weights * 1e3)
    clusters = {"groups": table["who"].to_numpy(), "use_correction": False}
    real = real.fit(cov_type="cluster", cov_kwds=clusters)
    options = {"person": "who", "effects": effects, "weights": "w"}
    model = quick_fit(table.with_columns(w=weights), formula, HUGE, family, **options)
    assert_same(model, real.params[list(model.terms)], real.bse)


def test_random_effects_maximise_gamma_poisson_likelihood(panel):
    model = quick_fit(panel, FORMULA, HUGE, person="who", effects="random")
    terms = make_design_matrix(model.design(), panel, model.terms)
    y, who = panel["y"].to_numpy(), panel["who"].to_numpy()
    errors = np.array([c.std_error for c in model.coefficients])

    def loss(point):
        predictor, shape = terms @ (point[:-1] * errors), np.exp(-point[-1])
        total, mean = np.bincount(who, y), np.bincount(who, np.exp(predictor))
        mixing = gammaln(total + shape) - gammaln(shape) + shape * np.log(shape)
        return -y @ predictor - np.sum(mixing - (total + shape) * np.log(mean + shape))

    best = minimize(loss, np.zeros(len(errors) + 1)).x
    assert np.array(model.estimates) / errors == pytest.approx(best[:-1], abs=0.02)
    assert model.alpha == pytest.approx(np.exp(best[-1]), rel=0.01)
