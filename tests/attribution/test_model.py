import itertools

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import expit
from support.journeys import (
    attribute,
    get_credit,
    simulate_log,
)

from incrowd.attribution import model as conversion_model
from incrowd.core.kernels.shares import MAX_EXACT_CHANNELS, compute_shapley_shares
from incrowd.regression import newton
from incrowd.simulation.journeys import simulate_journeys

DAYS = 12


def make_panel(log, lookback, half_life):
    """People by days: purchases, exposure to each channel, and whether they had been seen."""
    days = (log["time"] - log["time"].min()).dt.total_days().to_numpy()
    counts = np.zeros((3, log["person"].max() + 1, DAYS))
    for line, name in zip(counts, ("search", "social", None), strict=True):
        chosen = log["channel"].eq_missing(name).to_numpy()
        np.add.at(line, (log["person"].to_numpy()[chosen], days[chosen]), 1)
    ages = np.arange(DAYS) - np.arange(DAYS)[:, None]
    weights = np.where((ages >= 0) & (ages <= (lookback or DAYS)), 0.5 ** (ages / half_life), 0)
    return counts[2], counts[:2] @ weights, counts[:2].sum(axis=0).cumsum(axis=1) > 0


@pytest.mark.parametrize(
    ("options", "once"),
    [({}, False), ({"trend": False}, True), ({"lookback": 3, "decay": 4}, False)],
)
def test_noiseless_model_matches_statsmodels(options, once):
    log, _ = simulate_log(3000, periods=DAYS, base_rate=0.3)
    if once:
        log = log.filter(
            (pl.col("conversion").cum_sum().over("person") < 2) | ~pl.col("channel").is_null()
        )
    bought, exposure, at_risk = make_panel(
        log, options.get("lookback"), options.get("decay", np.inf)
    )
    at_risk &= (bought.cumsum(axis=1) == bought) | (not once)
    day = np.broadcast_to(np.arange(DAYS) * options.get("trend", True), bought.shape)
    terms = np.stack([np.ones_like(bought), day, *exposure], axis=-1)
    used = terms.any(axis=(0, 1))
    params = np.zeros(4)
    params[used] = sm.Logit(bought[at_risk], terms[at_risk][:, used]).fit(disp=False).params

    result = attribute(log, method="logistic,shapley", **options)
    model = result.figures["model"]
    assert model["converts_once"] == once
    actual = [model["intercept"], model["trend"], *model["effects"].values()]
    assert actual == pytest.approx(params, abs=2e-4)

    def count_retained(search, social):
        probabilities = expit(terms[bought > 0] @ (params * [1, 1, search, social]))
        return np.sum(probabilities / expit(terms[bought > 0] @ params))

    removal = {
        "search": count_retained(1, 1) - count_retained(0, 1),
        "social": count_retained(1, 1) - count_retained(1, 0),
    }
    assert get_credit(result) == pytest.approx(removal | {None: count_retained(0, 0)}, rel=3e-3)
    shapley = (removal["search"] + count_retained(1, 0) - count_retained(0, 0)) / 2
    assert get_credit(result, "shapley")["search"] == pytest.approx(shapley, rel=3e-3)


def test_pilot_on_sample_saves_passes_and_changes_no_estimate(monkeypatch):
    log, _ = simulate_log(20_000, periods=DAYS, base_rate=0.3)
    passes, advance = [], newton._Newton.advance

    def record_pass(self, plan):
        passes.append(self.likelihood.sample_fraction)
        return advance(self, plan)

    monkeypatch.setattr(newton._Newton, "advance", record_pass)
    expected = get_credit(attribute(log))
    full_count = len(passes)
    passes.clear()
    monkeypatch.setattr(conversion_model, "_MIN_PILOT_PEOPLE", 0)
    assert get_credit(attribute(log)) == pytest.approx(expected, rel=1e-3)
    assert 0 < passes.count(1.0) < min(full_count, len(passes))


def test_shapley_shares_are_mean_over_all_orders():
    lifts, gains = np.array([0.5, -0.3, 0.0, 1.2, 0.1]), np.zeros(5)
    for order in map(list, itertools.permutations(range(5))):
        gains[order] += np.diff(expit(-2 + np.r_[0, lifts[order].cumsum()])) / 120
    expected = np.r_[gains, expit(-2)] / expit(-2 + lifts.sum())
    assert compute_shapley_shares(np.array([-2.0]), lifts[None])[0] == pytest.approx(expected)


def test_sampled_shapley_shares_add_up_and_are_close_to_exact_ones():
    lifts = np.linspace(0.05, 0.5, MAX_EXACT_CHANNELS)
    exact, sampled = compute_shapley_shares(
        np.full(2, -4.0), np.array([[*lifts, 0], [*lifts, 1e-9]])
    )
    assert sampled.sum() == pytest.approx(1)
    assert 0 < np.abs(sampled - exact).max() < 0.01


@pytest.mark.parametrize("clock", ["dates", "seconds"])
def test_intervals_cover_true_and_null_effects(clock):
    covered = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        [(log, truth)] = simulate_journeys(8000, rng, {"useful": 0.15, "useless": 0.0})
        if clock == "seconds":  # touches at any hour, and purchases booked at midnight
            seconds = (
                pl.when(conversion=1).then(86_399).otherwise(rng.integers(0, 86_000, len(log)))
            )
            log = log.with_columns(time=pl.col("time").cast(pl.Int64) * 86_400 + seconds)
        actual = {one["channel"]: one for one in attribute(log, 1, seed).figures["channels"]}
        for one in truth["channels"]:
            low, high = actual[one["channel"]]["low"], actual[one["channel"]]["high"]
            covered.append(low <= one["conversions"] <= high)
            assert high - low < truth["total"] / 2
    assert np.mean(covered) >= 0.85


def test_touch_after_conversion_gets_no_credit():
    log, _ = simulate_log()
    receipts = log.filter(conversion=1).with_columns(channel=pl.lit("receipt"), conversion=0)
    receipts = receipts.with_columns(pl.col("time") + pl.duration(days=1)).cast(log.schema)
    first = pl.col("conversion").cum_sum().over("person") < 2
    once = pl.concat([log.filter(first | (pl.col("conversion") == 0)), receipts])
    credit = get_credit(attribute(once))
    assert abs(credit["receipt"]) < 1 < credit["search"]


def test_collinear_channels_get_note_and_bounded_credit():
    log, truth = simulate_log()
    twins = pl.concat([log, log.filter(channel="social").with_columns(channel=pl.lit("twin"))])
    result = attribute(twins, 3)
    assert "'social' and 'twin' cannot be told apart: they reach" in repr(result)
    assert all(abs(credit) < truth["total"] for credit in get_credit(result).values())
