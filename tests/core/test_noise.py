"""The exact samplers have no seed, so each bound here fails at random about once in 10**9 runs."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from support.noise import make_session

from incrowd.core.mechanisms import ExactNoise
from incrowd.spec.expressions import constant
from incrowd.spec.queries import Axis, Candidate, Count, OuterProductSum, Select, Stack, Sum

FALSE_ALARM_RATE = 1e-9
EMPTY = pl.DataFrame(schema={"x": pl.String})


def is_gaussian(draws, sigma):
    spread = stats.chi2(len(draws)).cdf(np.sum((draws / sigma) ** 2))
    shape = stats.kstest(draws / sigma, "norm").pvalue
    return FALSE_ALARM_RATE < spread < 1 - FALSE_ALARM_RATE and shape > FALSE_ALARM_RATE


@pytest.mark.parametrize(
    ("query", "sensitivity"),
    [
        (Count((Axis(constant(0), 2500),)), 1),
        (Count((Axis(constant(0), 2500),), cap=5), 5),
        (Sum(Stack((constant(0),) * 2500), clip=7.0), 7),
        (OuterProductSum(Stack((constant(0),) * 50), clip=3.0, cap=2), 18),
    ],
)
def test_noise_scale_matches_charge(query, sensitivity):
    rho = 0.01
    [noisy] = make_session(EMPTY, noise=ExactNoise()).measure([(query, rho)], "test")
    sigma = sensitivity / np.sqrt(2 * rho)
    assert noisy.sigma == pytest.approx(sigma)
    assert is_gaussian(noisy.values.ravel(), sigma)
    assert not is_gaussian(noisy.values.ravel(), 1.3 * sigma)
    assert not is_gaussian(noisy.values.ravel(), 0.7 * sigma)


def test_selection_scale_matches_charge():
    rho, draws, gaps = 0.005, 3000, np.array([0.0, 10.0, 25.0])
    nobody = Count((Axis(constant(0), 1),))
    query = Select(tuple(Candidate(nobody, np.array([gap])) for gap in gaps))
    session = make_session(EMPTY, epsilon=100, noise=ExactNoise())
    wins = np.bincount([session.select(query, [0, 1, 2], rho, "test") for _ in range(draws)])

    def fits(epsilon):
        odds = np.exp(epsilon * gaps / 2)
        return stats.chisquare(wins, draws * odds / odds.sum()).pvalue > FALSE_ALARM_RATE

    assert fits(np.sqrt(8 * rho))
    assert not fits(0.5 * np.sqrt(8 * rho))
    assert not fits(1.7 * np.sqrt(8 * rho))


def test_noise_sources_are_independent():
    first, second = ExactNoise(), ExactNoise()
    zeros = np.zeros(20, np.int64)
    assert first.seed() != second.seed()
    assert (first.gaussian(zeros, 1e6) != second.gaussian(zeros, 1e6)).any()
