import datetime as dt

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd.masking.copula import apply_copula
from incrowd.masking.noise import add_noise
from incrowd.masking.swap import swap_cells

N = 20_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@given(st.lists(st.none() | st.integers(0, 99), min_size=1), st.floats(0, 1))
def test_swap_keeps_values_and_moves_at_most_rate(values, rate):
    real = pl.Series("x", values, pl.Int64)
    swapped = swap_cells(real, rate, np.random.default_rng(0))
    assert swapped.sort().equals(real.sort())
    assert swapped.ne_missing(real).sum() <= round(rate * len(real))


def test_swap_moves_fraction_equal_to_rate(rng):
    real = pl.Series("x", range(N))
    assert (swap_cells(real, 0.2, rng) != real).mean() == pytest.approx(0.2, abs=0.001)


def test_noise_is_scaled_to_column_and_keeps_its_precision(rng):
    real = pl.Series("x", rng.normal(0, 300, N).round(2)).scatter(range(100), None)
    noisy = add_noise(real, 0.5, None, rng)
    assert (noisy - real).std() == pytest.approx(150, rel=0.03)
    assert noisy.equals(noisy.round(2))
    assert noisy.is_null().equals(real.is_null())
    assert (add_noise(real, 0.5, 0.25, rng) != real).mean() == pytest.approx(0.25, abs=0.01)


def test_slight_noise_on_integers_is_not_rounded_away(rng):
    real = pl.Series("x", rng.integers(0, 4, N))
    noisy = add_noise(real, 0.1, None, rng)
    assert noisy.dtype == pl.Int64
    assert (noisy != real).mean() > 0.05
    assert noisy.mean() == pytest.approx(real.mean(), abs=0.01)


@pytest.mark.parametrize("values", [["no", "yes"], [0, 1], [False, True]])
def test_randomised_response_at_full_rate_cannot_be_flipped_back(values, rng):
    real = pl.Series("x", values).gather(rng.binomial(1, 0.2, N))
    noisy = add_noise(real, 0.5, 1.0, rng)
    assert set(noisy) == set(values)
    assert (noisy == real).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("columns", [["amount", "flag", "day", "code"], ["flag"], ["amount"]])
def test_copula_keeps_marginals_and_dependence_but_not_rows(columns, rng):
    z = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], N)
    real = pl.DataFrame(
        {
            "amount": np.exp(z[:, 0]).round(2),
            "flag": np.where(z[:, 1] > 0.5, "yes", "no"),
            "day": pl.Series([dt.date(2024, 1, 1)] * N).cast(int) + rng.integers(0, 300, N),
            "code": pl.Series([408, 415, 510, None]).gather(rng.integers(0, 4, N)),
        }
    ).cast({"day": pl.Date})
    drawn = apply_copula(real, columns, rng)

    def summary(frame):
        flag, amount = (frame["flag"] == "yes").to_numpy(), frame["amount"]
        link = np.corrcoef(amount.rank(), flag)[0, 1]
        return flag.mean(), amount.median(), link, frame["code"].null_count() / N

    assert drawn.schema == real.schema
    assert summary(drawn) == pytest.approx(summary(real), abs=0.04)
    assert set(drawn["code"]) == set(real["code"])
    assert drawn.drop(columns).equals(real.drop(columns))
    assert (drawn[columns[0]] == real[columns[0]]).mean() < 0.75
