import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from support.noise import make_session

from incrowd.errors import UserError
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.expressions import call
from incrowd.spec.queries import Axis
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import SynthesisConfig
from incrowd.synthesis.marginal.chain import (
    ConditionalDistribution,
    Factor,
    LinearTerm,
    sample_codes,
)
from incrowd.synthesis.marginal.denoise import denoise
from incrowd.synthesis.marginal.measurements import (
    ChainVariable,
    MarginalMeasurement,
    estimate_marginal,
)
from incrowd.synthesis.pipeline import synthesize

N = 8000


def synthesize_frame(columns, epsilon=1.0, targets=()):
    session = make_session(pl.DataFrame(columns), epsilon)
    synthesis = synthesize(session, SynthesisConfig(tuple(columns), targets), Schema())
    assert session.budget.rho_left < session.budget.rho / 1000
    return synthesis.generator.sample(synthesis.rows, session.rng)


@given(st.integers(0, 2**32), st.integers(2, 6), st.integers(2, 6))
def test_balanced_sample_matches_expected_counts(seed, a, b):
    rng, rows = np.random.default_rng(seed), 20_000
    first, second = rng.normal(size=a), rng.normal(size=(a, b))
    links = (
        ConditionalDistribution("a", (Factor((), (), first),)),
        ConditionalDistribution("b", (Factor(("a",), (None,), second),)),
    )
    joint = np.exp(first)[:, None] * np.exp(second) / np.exp(second).sum(1, keepdims=True)
    codes = sample_codes(links, rows, rng)
    counts = np.bincount(codes["a"] * b + codes["b"], minlength=a * b)
    assert np.abs(counts - rows * joint.ravel() / joint.sum()).max() < 10


def test_dependence_and_independence_are_preserved():
    rng = np.random.default_rng(0)
    minutes, has_loan = rng.normal(180, 50, N).round(1), rng.random(N) < 0.4
    out = synthesize_frame(
        {
            "minutes": minutes,
            "charge": (0.17 * minutes).round(2),
            "loan": np.where(has_loan, "yes", "no"),
            "rate": pl.Series(np.where(has_loan, rng.uniform(2, 9, N).round(1), np.nan)).fill_nan(
                None
            ),
            "age": rng.integers(18, 80, N),
        }
    )
    assert out.select(pl.corr("minutes", "charge")).item() > 0.93
    assert (out["rate"].is_null() == (out["loan"] == "no")).mean() > 0.99
    assert abs(out.select(pl.corr("minutes", "age")).item()) < 0.04


def test_target_keeps_pure_three_way_interaction():
    rng = np.random.default_rng(1)
    columns = {name: rng.integers(0, 2, N) for name in "abcd"}
    columns["y"] = (rng.random(N) < np.where(columns["a"] != columns["b"], 0.8, 0.2)).astype(int)
    out = synthesize_frame(columns, targets=("y",))
    rates = dict(out.group_by(pl.col("a") != pl.col("b")).agg(pl.mean("y")).iter_rows())
    assert rates == pytest.approx({True: 0.8, False: 0.2}, abs=0.04)
    others = out.group_by(pl.col("c") != pl.col("d")).agg(pl.mean("y"))["y"]
    assert others.to_list() == pytest.approx([0.5, 0.5], abs=0.03)


def test_large_epsilon_gives_accurate_two_way_marginals():
    rng = np.random.default_rng(2)
    a = rng.integers(0, 5, N)
    b = (a + rng.integers(0, 2, N)) % 5
    columns = {"a": a, "b": b, "c": np.minimum(rng.poisson(0.5 + a * b / 8), 4)}
    real, out = pl.DataFrame(columns), synthesize_frame(columns, epsilon=1e6)
    for x, y in ("ab", "ac", "bc"):
        counts = [np.bincount(f[x] * 5 + f[y], minlength=25) / N for f in (real, out)]
        assert np.abs(np.subtract(*counts)).sum() / 2 < 0.01


@pytest.mark.parametrize("targets", [(), ("x",)])
def test_single_column_keeps_its_distribution(targets):
    session = make_session(pl.DataFrame({"x": ["a"] * 3000 + ["b"] * 1000}))
    out = synthesize(session, SynthesisConfig(("x",), targets), Schema()).generator.sample(
        4000, session.rng
    )
    assert (out["x"] == "b").mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("order", [3, 4])
def test_parity_is_kept_without_target(order):
    bits = np.random.default_rng(3).integers(0, 2, (6, N))
    bits[1] = bits[2 : order + 1].sum(0) % 2
    out = synthesize_frame(dict(zip("abcdef", bits, strict=True))).to_numpy().T
    assert np.mean(out[1] == out[2 : order + 1].sum(0) % 2) > 0.97
    assert np.mean(out[0] == out[2 : order + 1].sum(0) % 2) == pytest.approx(0.5, abs=0.04)


def test_common_factor_is_kept_in_every_pair():
    rng = np.random.default_rng(4)
    values = (rng.normal(size=N) + rng.normal(size=(16, N))).round(1)
    out = synthesize_frame({f"x{index}": column for index, column in enumerate(values)})
    errors = np.corrcoef(out.to_numpy().T) - np.corrcoef(values)
    assert np.sqrt(np.mean(errors**2)) < 0.1  # of correlations that are all 0.5


def test_rare_class_keeps_four_fifths_of_its_shift():
    errors = []
    for rng in map(np.random.default_rng, range(5, 9)):  # one release's error varies by about 0.2
        is_rare = rng.random(60_000) < 0.005
        columns = {"x": rng.normal(-2.0 * is_rare).round(2), "y": is_rare.astype(int)}
        out = synthesize_frame(columns, targets=("y",)).filter(pl.col("y") == 1)
        errors.append(out["x"].mean() - columns["x"][is_rare].mean())
    assert np.mean(errors) == pytest.approx(0, abs=0.4)


def test_lift_differs_by_segment():
    rng, row_count = np.random.default_rng(6), 40_000
    age, arm = rng.integers(18, 80, row_count), rng.choice(["control", "offer"], row_count)
    rate = 0.2 + np.where(age < 40, 0.15, -0.05) * (arm == "offer")
    frame = pl.DataFrame({"age": age, "arm": arm, "y": (rng.random(row_count) < rate).astype(int)})
    session = make_session(frame)
    config = SynthesisConfig(tuple(frame.columns), ("y",), treatment="arm", control="control")
    out = synthesize(session, config, Schema()).generator.sample(row_count, session.rng)
    sign = pl.when(pl.col("arm") == "offer").then(2).otherwise(-2)
    lifts = dict(out.group_by(pl.col("age") < 40).agg((sign * pl.col("y")).mean()).iter_rows())
    assert lifts == pytest.approx({True: 0.15, False: -0.05}, abs=0.035)


@given(st.integers(0, 2**32), st.integers(1, 20))
def test_quantiles_invert_softmax_of_factors_and_linear_term(seed, size):
    rng, row_count = np.random.default_rng(seed), 300
    codes = {"a": rng.integers(0, 3, row_count), "b": rng.integers(0, 4, row_count)}
    table, scores, loadings = (2 * rng.normal(size=s) for s in ((3, size), (4, 2), (size, 2)))
    linear = LinearTerm(("b",), (scores,), loadings)
    link = ConditionalDistribution("c", (Factor(("a",), (None,), table),), linear)
    expected = softmax(table[codes["a"]] + scores[codes["b"]] @ loadings.T, axis=1)
    assert link.compute_probabilities(codes, row_count) == pytest.approx(expected, abs=1e-4)

    quantiles = rng.random(row_count)
    levels, within = link.at(codes, quantiles)
    cells = np.arange(row_count), levels
    actual = expected.cumsum(1)[cells] - (1 - within) * expected[cells]
    assert actual == pytest.approx(quantiles, abs=1e-3)


def test_parent_level_outside_factor_is_refused():
    link = ConditionalDistribution("b", (Factor(("a",), (None,), np.zeros((2, 3))),))
    with pytest.raises(UserError, match="damaged"):
        link.draw({"a": np.array([0, 2])}, 2, np.random.default_rng(0))


def test_one_way_estimate_equals_weighted_least_squares():
    rng, counts = np.random.default_rng(7), np.arange(1000.0, 1600, 100)
    margin = OneWayMarginal(rng.normal(counts, 20), np.full(6, 400.0))
    variable, merge = ChainVariable("a", Axis(call("abs", 0), 6), 6, margin), (0, 0, 1, 1, 1, 2)
    groups = np.eye(3)[list(merge)].T
    table = MarginalMeasurement(("a",), (merge,), rng.normal(groups @ counts, 5), 5.0, 1.0)
    design = np.vstack([np.eye(6) / 20, groups / 5, np.full(6, 1e3)])
    observed = np.r_[margin.counts / 20, table.counts / 5, 1e3 * counts.sum()]
    expected = np.linalg.lstsq(design, observed)[0]
    actual = estimate_marginal(variable, [table], counts.sum()) * counts.sum()
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("background", [0.0, 0.3])
def test_denoising_separates_structural_zeros_from_thin_background(background):
    counts = 1000 * ((1 - background) * np.eye(12) + background / 12)
    stddev, prior = np.full(counts.shape, 40.0), np.full(counts.shape, counts.mean())
    estimate = denoise(np.random.default_rng(8).normal(counts, stddev), prior, stddev, True)
    assert np.trace(estimate) / estimate.sum() == pytest.approx(
        np.trace(counts) / counts.sum(), abs=0.005 + background / 3
    )
