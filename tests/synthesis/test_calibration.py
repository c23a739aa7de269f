import warnings
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from statsmodels.discrete.conditional_models import ConditionalPoisson
from support.noise import make_session, seeded
from support.replay import assert_private, hostile_neighbours, released
from support.unit import with_unit

import incrowd
from incrowd import Refusal, UserError
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import estimate_population
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import SynthesisConfig, SynthesisContext
from incrowd.synthesis.postprocessing.calibration import (
    CalibratedGenerator,
    fit_calibration,
    validate_calibration,
)
from incrowd.synthesis.postprocessing.solvers import round_balanced, solve_least_change

FITS = {"logit": smf.logit, "linear": smf.ols, "poisson": smf.poisson}
FITS["negbin"] = smf.negativebinomial


def make_customers(rows, seed=0, strength=1.0):
    """With `strength` below 1, what a generator that has lost some dependence would give."""
    rng = np.random.default_rng(seed)
    x, job = rng.normal(size=rows).round(2), rng.choice(["a", "b", "c"], rows, p=[0.6, 0.35, 0.05])
    predictor = strength * (0.5 * x + 0.6 * (job == "c"))
    bought = rng.random(rows) < 1 / (1 + np.exp(1 - predictor))
    return pl.DataFrame(
        {
            "x": x,
            "job": job,
            "bought": np.where(bought, "yes", "no"),
            "flag": bought.astype(int),
            "visits": rng.poisson(np.exp(predictor) * rng.gamma(2, 0.5, rows)),
            "spend": (bought * rng.gamma(3, 10 * np.exp(predictor / 2))).round(2),
        }
    )


def make_physicians(people, seed, within=0.3, between=0.0):
    rng = np.random.default_rng(seed)
    level = rng.normal(size=people).repeat(6)
    calls = rng.poisson(np.exp(level / 2))
    rate = np.exp(0.5 + within * np.minimum(calls, 5) + between * level)
    return pl.DataFrame(
        {
            "who": np.arange(people).repeat(6),
            "month": np.tile(np.arange(6), people),
            "calls": np.minimum(calls, 5),
            "city": (level > 0.5).astype(int),
            "scripts": rng.poisson(rate),
            "member": (rng.random(people).repeat(6) < 0.3 + between * (level > 0.5)).astype(int),
        }
    )


def make_calibration(real, model, family=None, person=None, time=None):
    session = make_session(real, epsilon=20, person=person)
    config = SynthesisConfig(
        tuple(real.drop(person or []).columns), model=model, family=family, time=time
    )
    formula = validate_calibration(config, session.columns, person, Schema())
    population = estimate_population(session, 0.01)
    inferred = infer_columns(
        session, dict.fromkeys(formula.columns, 1.0), Schema(), population, 0.5, 1e-7
    )
    context = SynthesisContext(
        session, config, Schema(), population, inferred.encodings, inferred.margins
    )
    calibration = fit_calibration(context, formula)
    assert session.budget.rho_left > session.budget.rho / 4
    return calibration


@cache
def get_calibration(model, family=None):
    return make_calibration(make_customers(4000), model, family)


def compute_z_scores(model, fit):
    return np.array(
        [(fit.params[c.term] - c.estimate) / fit.bse[c.term] for c in model.coefficients]
    )


def fit_statsmodels(formula, family, frame):
    with warnings.catch_warnings(action="ignore"):
        model = FITS[family](formula, frame.to_pandas())
        return model.fit() if family == "linear" else model.fit(disp=0, maxiter=300)


@dataclass(frozen=True)
class AttenuatedGenerator:
    def sample(self, rows, rng):
        return make_customers(rows, rng.integers(100), strength=0.5)


@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("flag ~ x * job", "logit"),
        ("spend ~ x + job", "linear"),
        ("np.log1p(spend) ~ x + I(x**2)", "linear"),
        ("visits ~ x + job", "poisson"),
        ("visits ~ x + job - 1", "negbin"),
    ],
)
@pytest.mark.parametrize("rows", [1000, 20_000])
def test_refit_returns_private_coefficients(model, family, rows):
    calibration, base = get_calibration(model, family), make_customers(rows, 1, strength=0.5)
    calibrated = calibration.apply(base, np.random.default_rng(0))
    assert (
        np.abs(compute_z_scores(calibration.model, fit_statsmodels(model, family, base))).max() > 2
    )
    assert (
        np.abs(
            compute_z_scores(calibration.model, fit_statsmodels(model, family, calibrated))
        ).max()
        < 0.15
    )
    outcome = calibration.outcome.name
    assert calibrated.schema == base.schema
    assert calibrated.drop(outcome).equals(base.drop(outcome))
    assert calibrated[outcome].min() >= 0


@pytest.mark.parametrize("outcome", ["bought", 'I(bought == "yes")', "I(spend > 0)"])
def test_outcome_keeps_its_labels_and_few_rows_change(outcome):
    calibration, base = (
        get_calibration(f"{outcome} ~ x + job"),
        make_customers(5000, 1, strength=0.5),
    )
    name = calibration.outcome.name
    calibrated = calibration.apply(base, np.random.default_rng(0))
    flags = calibrated.with_columns(flag=(~pl.col(name).cast(str).is_in(["no", "0.0"])).cast(int))
    assert (
        np.abs(
            compute_z_scores(calibration.model, fit_statsmodels("flag ~ x + job", "logit", flags))
        ).max()
        < 0.1
    )
    assert (calibrated[name] != base[name]).mean() < 0.08


def test_point_mass_and_missing_values_are_unchanged():
    base = make_customers(5000, 1, strength=0.5).with_columns(
        pl.when(pl.int_range(5000) % step > 0).then(name).alias(name)
        for name, step in (("x", 7), ("spend", 11))
    )
    calibration = get_calibration("spend ~ x + job", "linear")
    calibrated = calibration.apply(base, np.random.default_rng(0))
    is_unchanged = (base["spend"].fill_null(0) == 0) | base["x"].is_null()
    assert calibrated.filter(is_unchanged).equals(base.filter(is_unchanged))
    assert (
        np.abs(
            compute_z_scores(
                calibration.model, fit_statsmodels("spend ~ x + job", "linear", calibrated)
            )
        ).max()
        < 0.1
    )


@pytest.mark.parametrize(("outcome", "family"), [("flag", "logit"), ("visits", "poisson")])
def test_constant_outcome_is_calibrated(outcome, family):
    model = f"{outcome} ~ x * job" if family == "logit" else f"{outcome} ~ x + job"
    base = make_customers(3000, 1).with_columns(pl.col(outcome) * 0)
    calibrated = get_calibration(model, family).apply(base, np.random.default_rng(0))
    assert (
        np.abs(
            compute_z_scores(
                get_calibration(model, family).model, fit_statsmodels(model, family, calibrated)
            )
        ).max()
        < 0.15
    )


@given(st.integers(0, 12), st.sampled_from([1, -40, 1e6]), st.integers(0, 2))
def test_small_samples_and_extreme_coefficients_give_valid_rows(rows, factor, which):
    cases = [("flag ~ x * job", "logit"), ("spend ~ x + job", "linear")]
    calibration = get_calibration(*[*cases, ("visits ~ x + job - 1", "negbin")][which])
    extreme = [replace(c, estimate=c.estimate * factor) for c in calibration.model.coefficients]
    calibration = replace(
        calibration, model=replace(calibration.model, coefficients=tuple(extreme))
    )
    with warnings.catch_warnings(action="error"):
        sample = CalibratedGenerator(AttenuatedGenerator(), calibration).sample(
            rows, np.random.default_rng(rows)
        )
    assert sample.height == rows
    assert sample[calibration.outcome.name].is_between(0, 1000).all()


def test_panel_keeps_within_and_pooled_effects():
    model = "scripts ~ calls + city"
    calibration = make_calibration(
        make_physicians(1500, 0, 0.1, 0.4), model, "poisson", "who", "month"
    )
    calibrated = calibration.apply(make_physicians(300, 1), np.random.default_rng(0))
    assert (
        np.abs(
            compute_z_scores(calibration.model, fit_statsmodels(model, "poisson", calibrated))
        ).max()
        < 0.1
    )
    rows = calibrated.to_pandas()
    with warnings.catch_warnings(action="ignore"):
        within = ConditionalPoisson(rows.scripts, rows[["calls"]], groups=rows.who).fit()
    assert within.params["calls"] == pytest.approx(calibration.within.estimates[0], abs=1e-3)
    assert within.params["calls"] == pytest.approx(0.1, abs=0.02)
    assert calibration.to_dict()["within"]["coefficients"][0]["term"] == "calls"


def test_linear_panel_keeps_within_effect():
    calibration = make_calibration(
        make_physicians(1500, 0, 0.1, 0.4), "scripts ~ calls", "linear", "who", "month"
    )
    calibrated = calibration.apply(make_physicians(100, 1), np.random.default_rng(0))
    assert (
        abs(
            compute_z_scores(
                calibration.within,
                fit_statsmodels("scripts ~ calls + C(who)", "linear", calibrated),
            )
        )
        < 0.1
    )
    assert (
        np.abs(
            compute_z_scores(
                calibration.model, fit_statsmodels("scripts ~ calls", "linear", calibrated)
            )
        ).max()
        < 0.1
    )


def test_time_invariant_outcome_stays_invariant():
    model = "member ~ city"
    calibration = make_calibration(make_physicians(1500, 0, 0.1, 0.4), model, None, "who", "month")
    calibrated = calibration.apply(make_physicians(500, 1), np.random.default_rng(0))
    assert calibrated.n_unique(["who", "member"]) == 500
    assert (
        np.abs(
            compute_z_scores(calibration.model, fit_statsmodels(model, "logit", calibrated))
        ).max()
        < 0.3
    )


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"family": "logit"}, "Add `model=FORMULA`"),
        ({"model": "I(x / visits) ~ job"}, "one column"),
        ({"model": "flag ~ I(flag > 0)"}, "one column"),
        ({"model": "visits ~ x", "time": "visits"}, "`time=`"),
        ({"model": "flag ~ spend"}, "`drop=` or `keep=`"),
        ({"model": "flag ~ x", "period": "week"}, "`period=`"),
    ],
)
def test_invalid_model_is_rejected_before_spending(options, word):
    columns = tuple(make_customers(1).columns)
    with pytest.raises(UserError, match=word):
        validate_calibration(SynthesisConfig(columns[:-1], **options), columns, None, Schema())


def test_release_and_later_samples_match_certificate(tmp_path):
    model = "visits ~ x + job"
    with seeded():
        release = incrowd.share(
            make_customers(3000),
            tmp_path / "r",
            model=model,
            epsilon=3,
            report=False,
            one_row_per_person=True,
        )
    incrowd.sample(tmp_path / "r", rows=7000, out=tmp_path / "more.csv")
    certified = release.certificate["model"]
    for path in (tmp_path / "r" / "data.csv", tmp_path / "more.csv"):
        fit = fit_statsmodels(model, certified["family"], pl.read_csv(path))
        for c in certified["coefficients"]:
            assert fit.params[c["term"]] == pytest.approx(
                c["estimate"], abs=0.1 * fit.bse[c["term"]]
            )


def test_calibrated_release_is_private(tmp_path):
    def job(table):
        keywords = {"model": "bought ~ x + job", "epsilon": 3, "report": False, "force": True}
        return released(incrowd.share(table, tmp_path / "r", **with_unit(keywords)), tmp_path / "r")

    real = make_customers(1500).select("x", "job", "bought")
    outputs = assert_private(job, real.cast(pl.String), *hostile_neighbours(real)[:4])
    assert b"job[T.c]" in outputs["certificate.json"] or b"(other)" in outputs["certificate.json"]


def test_term_of_excluded_column_is_refused():
    real = make_customers(2000).with_columns(note=pl.format("note {}", pl.int_range(2000)))
    with pytest.raises(Refusal, match="'note'"):
        make_calibration(real, "flag ~ x + note")


@given(st.integers(0, 1000))
def test_least_change_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    weights, scales, low = rng.normal(size=(12, 3)), rng.uniform(0.1, 2, 12), -rng.random(12)
    residuals = weights.T @ (low + rng.random(12))
    reference = minimize(
        lambda changes: changes**2 @ (1 / scales),
        np.zeros(12),
        bounds=np.c_[low, low + 1],
        constraints={"type": "eq", "fun": lambda changes: weights.T @ changes - residuals},
        tol=1e-10,
    )
    assert solve_least_change(weights, residuals, scales, low, low + 1) == pytest.approx(
        reference.x, abs=1e-3
    )


def test_balanced_rounding_preserves_weighted_totals():
    rng = np.random.default_rng(0)
    weights, probabilities = rng.normal(size=(50_000, 8)), rng.random(50_000)
    rounded = round_balanced(weights, probabilities, np.array([0.0, 1.0]), rng)
    assert np.abs(weights.T @ (rounded - probabilities)).max() < 1  # coin flips would be off by 90
    assert rounded[probabilities < 0.2].mean() == pytest.approx(0.1, abs=0.01)
