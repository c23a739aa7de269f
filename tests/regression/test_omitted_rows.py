"""The default family omits no row, and a fit reports the rows that it does omit."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support.noise import seeded
from support.regressions import FORMULA, SCHEMA, draw_table, quick_fit

import incrowd

ROW = pl.int_range(pl.len())


def test_few_negative_integers_make_model_linear():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    table = pl.DataFrame({"x": x, "y": np.rint(5 + 1.5 * x + rng.normal(0, 2, 20_000))})
    assert 0.01 < (table["y"] < 0).mean() < 0.02
    for seed in range(4):
        model = quick_fit(table, "y ~ x", 1, seed=seed)
        assert (model.family, model.rows_left_out) == ("linear", 0)
        assert model.estimates[1] == pytest.approx(1.5, abs=0.06)


@pytest.mark.parametrize(("family", "value"), [("logit", 2), ("poisson", -1)])
def test_rows_hidden_by_noise_stay_in_fit(monkeypatch, family, value):
    """The quasi-likelihood's intercept equation makes the fitted mean that of all rows."""
    table = draw_table(family, 3000, 0).with_columns(y=pl.when(ROW < 15).then(value).otherwise("y"))
    monkeypatch.setattr("incrowd.regression.outcome.infer_family", lambda *_: family)
    model = quick_fit(table, "y ~ 1", 1e6)
    rate = np.exp(model.estimates[0])
    assert rate / (1 + rate * (family == "logit")) == pytest.approx(table["y"].mean(), rel=1e-3)
    assert model.rows == 3000


def test_rare_counts_above_one_make_model_poisson():
    table = draw_table("logit", 5000, 0).with_columns(y=pl.when(ROW < 20).then(3).otherwise("y"))
    model = quick_fit(table, "y ~ age", 1e6)
    exact = smf.poisson("y ~ age", table.to_pandas()).fit(disp=0)
    assert model.estimates == pytest.approx(list(exact.params), rel=0.01)


def test_fixed_effects_default_to_linear_for_signed_outcome():
    table = draw_table("linear", 500, 0, periods=4)
    assert quick_fit(table, "y ~ spend", 10, person="who", effects="fixed").family == "linear"


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("age", None, "missing"),
        ("spend", "ask Sales", "unreadable"),
        ("region", "Mars", "unlisted"),
        ("y", "-3", "poisson family cannot produce"),
    ],
)
def test_omitted_rows_are_counted(column, cell, cause):
    table = draw_table("poisson", 20_000, 0).cast(pl.String)
    cells = pl.when(ROW < 120).then(pl.lit(cell, pl.String)).otherwise(column).alias(column)
    options = {"family": "poisson", "schema": SCHEMA, "one_row_per_person": True}
    with seeded():
        result = incrowd.regress(table.with_columns(cells), FORMULA, epsilon=3, **options).to_dict()
    assert result["rows_left_out"] == pytest.approx(120, abs=50)
    assert cause in result["notes"][-1]
    assert f"About {result['rows_left_out']} of the rows" in result["notes"][-1]


def test_complete_table_reports_no_omitted_rows():
    model = quick_fit(draw_table("logit", 5000, 0), FORMULA, 1)
    assert (model.rows_left_out, model.notes) == (0, ())


@pytest.mark.parametrize("seed", range(3))
def test_third_label_beside_yes_and_no_is_level(seed):
    rng = np.random.default_rng(seed)
    names = [f"addon_{letter}" for letter in "abcdefgh"]
    columns = {name: rng.choice(["Yes", "No"], 6000) for name in names}
    columns[names[0]] = rng.choice(["Yes", "No", "Not offered"], 6000, p=[0.45, 0.45, 0.1])
    table = pl.DataFrame(columns | {"y": rng.normal(size=6000)})
    model = quick_fit(table, "y ~ " + " + ".join(names), 1, "linear", seed=seed)
    assert model.rows_left_out == 0
