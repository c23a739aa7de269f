from datetime import date

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats
from statsmodels.tsa.api import VAR
from support.reports import make_physicians

from incrowd import UserError
from incrowd.evaluation import dynamics, panel
from incrowd.evaluation.estimators import average_mapd, compare_estimators

MODEL = "scripts ~ visits + senior"


@pytest.fixture(scope="module")
def rows():
    return make_physicians(40, 12).sample(fraction=0.8, seed=0)  # unbalanced, with gaps


@pytest.fixture(scope="module")
def compared(rows):
    return compare_estimators(rows, rows, MODEL, "doctor")


def test_pooled_and_negative_binomial_match_statsmodels(rows, compared):
    for name, model in (("pooled", smf.poisson), ("negbin", smf.negativebinomial)):
        expected = (
            model(MODEL, rows.to_pandas()).fit(method="bfgs", disp=0, gtol=1e-8, maxiter=200).params
        )
        assert compared[name].real == pytest.approx(expected.iloc[:3].to_dict(), abs=1e-4)
    assert average_mapd(compared) == 0


def test_fixed_effects_match_dummy_for_each_person(rows, compared):
    expected = smf.poisson("scripts ~ visits + C(doctor)", rows.to_pandas()).fit(disp=0).params
    assert compared["fixed"].real == pytest.approx({"visits": expected["visits"]}, abs=1e-5)


def test_random_effects_match_factorized_likelihood(rows, compared):
    """A person's total is negative binomial, and is shared among periods as a multinomial."""
    x = np.column_stack([np.ones(len(rows)), rows["visits"], rows["senior"]])
    y, people = rows["scripts"].to_numpy(), rows["doctor"].to_numpy()

    def compute_loss(parameters):
        rates, shape = np.exp(x @ parameters[:3]), np.exp(parameters[3])
        exposure = np.bincount(people, rates)
        totals = stats.nbinom.logpmf(np.bincount(people, y), shape, shape / (shape + exposure))
        return -totals.sum() - y @ np.log(rates / exposure[people])

    expected = optimize.minimize(compute_loss, [1, 0, 0, 0]).x[:3]
    assert list(compared["random"].real.values()) == pytest.approx(expected, abs=1e-4)


def test_term_missing_from_protected_panel_has_full_error(rows):
    lost = compare_estimators(rows, rows.with_columns(visits=1), MODEL, "doctor")
    assert lost["fixed"].mapd == 1


def test_log_is_summed_by_person_and_period():
    days = [date(2024, 1, 5), date(2024, 1, 20), date(2024, 3, 1), date(2024, 1, 9), None]
    log = pl.DataFrame(
        {"who": [1, 1, 1, 2, 2], "day": days, "age": [30, 30, 30, 40, 40], "paid": [5, 7, 1, 2, 9]}
    )
    amounts = panel.find_varying_numbers(log, "who", "day")
    january, march = date(2024, 1, 1), date(2024, 3, 1)
    summed = panel.merge_by_period(log, "who", "day", "month", amounts)
    assert summed.rows() == [(1, january, 30, 12), (1, march, 30, 1), (2, january, 40, 2)]
    assert panel.sum_by_period(summed, pl.Series("day", [january, march]), "paid").tolist() == [
        14,
        1,
    ]


def test_column_that_alternates_with_missing_varies_as_in_release():
    log = pl.DataFrame(
        {"id": [1, 1, 2, 2], "day": [1, 2, 1, 2], "fee": [3, None, 4, None], "age": 9}
    )
    assert panel.find_varying_numbers(log, "id", "day") == ["fee"]


@pytest.mark.parametrize("within", [False, True])
def test_autocorrelation_skips_gaps_as_pandas_does(rows, within):
    wide = rows.to_pandas().pivot(index="week", columns="doctor", values="scripts")
    wide = wide - within * wide.mean()
    expected = wide.unstack().corr(wide.shift(2).unstack())
    periods = rows["week"].unique().sort()
    actual = panel.compute_autocorrelation(rows, "doctor", periods, "scripts", 2, within)
    assert actual == pytest.approx(expected)


def make_two_series(seed, effect=0.6, periods=120):
    series = np.random.default_rng(seed).normal(size=(periods, 2))
    for t in range(2, periods):
        series[t, 1] += effect * series[t, 0] + 0.8 * series[t - 2, 0] + 0.3 * series[t - 1, 1]
    return series


def test_lags_and_responses_match_statsmodels():
    series = make_two_series(0)
    assert dynamics.select_lag_order(series) == VAR(series).select_order(4).bic == 2
    expected = VAR(series).fit(2).irf(10).orth_irfs
    per_unit = (expected / np.diag(expected[0])).transpose(0, 2, 1)
    np.testing.assert_allclose(dynamics.compute_impulse_responses(series, 2), per_unit, atol=1e-9)


def test_bands_hold_true_response_and_only_random_walk_is_differenced():
    comparison = dynamics.compare_dynamics(make_two_series(1), make_two_series(2, effect=-0.6))
    assert comparison.differenced == [False, False]
    assert comparison.real.low[0, 0, 1] < 0.6 < comparison.real.high[0, 0, 1] < 1
    assert comparison.inside < 0.9
    random_walk = np.column_stack([make_two_series(1)[:, 0].cumsum(), make_two_series(3)[:, 1]])
    assert dynamics.compare_dynamics(random_walk, random_walk).differenced == [True, False]
    with pytest.raises(UserError, match="vary"):
        dynamics.compare_dynamics(random_walk, random_walk * [0, 1])
