"""Credit must not depend on when touches and sales fall, or on peaks in demand."""

from functools import cache
from itertools import combinations, pairwise

import numpy as np
import polars as pl
import pytest
from support.journeys import (
    attribute,
    get_credit,
)

import incrowd
from incrowd.attribution.intensity import find_change_points, fit_ratios


@cache
def simulate_log(people, periods=8, rhythms=False, seed=0):
    options = {"channels": {"useful": 0.2, "useless": 0.0}, "impressions": 5, "base_rate": 0.4}
    world = incrowd.simulate(
        "journeys", people=people, seed=seed, periods=periods, rhythms=rhythms, **options
    )
    return world.data, world.truth


@pytest.mark.parametrize(
    ("useful_second", "useless_second", "sale_second", "seconds_per_unit"),
    [
        (18 * 3600, 18 * 3600, 33 * 3600, None),  # evening touches, sales the next morning
        (0, 0, 19 * 3600, None),  # only sales have a time of day
        (32_401, 50_000, 86_400 + 32_400, None),  # a touch one second after the previous sales
        (7 * 3600, 20 * 3600, 26 * 3600, 3600),  # numbers of hours
        (0, 0, 64_800, 86_400),  # fractional numbers of days
    ],
)
def test_time_of_day_does_not_change_credit(
    useful_second, useless_second, sale_second, seconds_per_unit
):
    log, _ = simulate_log(6000)
    offsets = {"useful": useful_second, "useless": useless_second}
    offset = pl.col("channel").replace_strict(offsets, default=sale_second)
    seconds = pl.col("time").cast(pl.Int64) * 86_400 + offset
    time = seconds / seconds_per_unit if seconds_per_unit else pl.from_epoch(seconds)
    expected = get_credit(attribute(log))
    actual = get_credit(attribute(log.with_columns(time=time)))
    assert actual == pytest.approx(expected, abs=0.05 * expected["useful"])


def test_campaign_during_peak_demand_gets_no_credit():
    errors, covers_zero = [], []
    for seed in range(4):
        log, truth = simulate_log(15_000, periods=15, rhythms=True, seed=seed)
        useful, useless = attribute(log, 3, seed).figures["channels"]
        caused = truth["channels"][0]["conversions"]
        errors.append([useful["conversions"] / caused - 1, useless["conversions"] / caused])
        covers_zero.append(useless["low"] < 0 < useless["high"])
    assert np.abs(np.mean(errors, axis=0)).max() < 0.1
    assert sum(covers_zero) >= 3


def test_no_trend_keeps_daily_cycle():
    log, _ = simulate_log(6000)
    hours = pl.when(conversion=1).then(33).otherwise(18)
    timed = log.with_columns(pl.col("time").cast(pl.Datetime("us")) + pl.duration(hours=hours))
    expected, result = get_credit(attribute(log, trend=False)), attribute(timed, trend=False)
    assert result.figures["model"]["trend"] == 0
    assert get_credit(result) == pytest.approx(expected, abs=0.05 * expected["useful"])


@pytest.mark.parametrize("seed", range(5))
def test_change_points_match_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    expected, variances = rng.uniform(5, 50, (2, 8))
    counts = rng.poisson(expected * rng.choice([0.5, 1, 2], 8))

    def compute_cost(edges):
        cost = 0.0
        for run in (slice(*ends) for ends in pairwise(edges)):
            weights = expected[run] / variances[run]
            fitted = expected[run] * (weights @ counts[run]) / (weights @ expected[run])
            cost += np.sum((counts[run] - fitted) ** 2 / variances[run]) + 4
        return cost

    partitions = ([0, *inner, 8] for size in range(8) for inner in combinations(range(1, 8), size))
    assert find_change_points(counts, expected, variances, 4) == min(partitions, key=compute_cost)


def test_noise_alone_leaves_ratios_flat():
    rng = np.random.default_rng(0)
    histograms = rng.poisson(500, (50, 30)) + rng.normal(0, 30, (50, 30))
    assert sum(np.ptp(fit_ratios(one, np.ones(30), 30, True)) > 0 for one in histograms) <= 2
