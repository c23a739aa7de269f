import numpy as np
import polars as pl
import pytest
from scipy import stats
from support.noise import make_session

from incrowd.arrays import Z_95
from incrowd.inference.bounds import BoundedValue, estimate_bound, estimate_ranges
from incrowd.inference.tails import _compute_log_survival
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import number, per_person

VALUE = number("x", ColumnFormat("number"))
SEEDS = range(8)


def run_bound(values, seed=0, epsilon=1.0, **options):
    session = make_session(pl.DataFrame({"x": values}), epsilon, 1e-9, seed=seed)
    rho = session.budget.rho_left
    bound = estimate_bound(
        session, BoundedValue(VALUE, **options), rho * 0.45, (1.4 * rho) ** -0.5, "x"
    )
    assert session.budget.rho_left >= rho * 0.55
    return bound


def run_range(values, seed=0, **options):
    session = make_session(pl.DataFrame({"x": values}), 1.0, 1e-9, seed=seed)
    rho = session.budget.rho_left
    [result] = estimate_ranges(
        session, [BoundedValue(VALUE, **options)], rho * 0.45, (1.4 * rho) ** -0.5, "x"
    )
    return result


def test_cluster_beyond_gap_is_not_clipped():
    rng = np.random.default_rng(0)
    values = np.r_[rng.gamma(3, 2, 6000), rng.uniform(4e4, 6e4, 100)]
    assert all(5e4 < run_bound(values, seed).clip < 3e5 for seed in SEEDS)


@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_clip_is_near_brute_force_optimum_and_excess_is_bounded(sigma):
    values = np.random.default_rng(1).lognormal(2, sigma, 10_000)
    multiplier = (1.4 * make_session(pl.DataFrame({"x": [1]}), 1.0, 1e-9).budget.rho) ** -0.5

    def compute_error(clip):
        return np.hypot((values - clip).clip(0).sum(), multiplier * clip)

    optimum = min(map(compute_error, np.geomspace(1, values.max(), 200)))
    bounds = [run_bound(values, seed) for seed in SEEDS]
    assert np.median([compute_error(bound.clip) for bound in bounds]) < 1.7 * optimum
    for bound in bounds:
        assert (values - bound.clip).clip(
            0
        ).sum() < bound.max_excess + Z_95 * multiplier * bound.clip
        assert not bound.is_unbounded


def test_tail_without_mean_is_unbounded_unless_limit_is_declared():
    values = 1 + np.random.default_rng(2).pareto(0.7, 8000)
    assert all(run_bound(values, seed).is_unbounded for seed in SEEDS)
    declared = run_bound(values, high=5000.0)
    assert declared.clip <= 5000 and not declared.is_unbounded


def test_nothing_is_clipped_as_noise_vanishes():
    values = np.random.default_rng(3).lognormal(0, 2, 3000)
    bound = run_bound(values, epsilon=1000)
    assert values.max() <= bound.clip < 3 * values.max()
    assert bound.max_excess == 0


@pytest.mark.parametrize("guess", [0.1, 5.0, 300.0])
def test_guess_gives_bound_in_one_round(guess):
    values = np.random.default_rng(4).exponential(1, 10_000)
    assert 4 < run_bound(values, guess=guess).clip < 16


def test_bound_falls_back_to_guess_when_nothing_is_significant():
    assert run_bound([1.0, 2.0], guess=7.0).clip == 7.0
    assert run_bound([1.0, 2.0]).clip == 0.0


def test_row_count_bound_is_integer():
    row_counts = np.random.default_rng(5).integers(1, 6, 3000)
    frame = pl.DataFrame({"id": np.repeat(np.arange(3000), row_counts)})
    session = make_session(frame, person="id")
    variable = BoundedValue(per_person("count"), is_integer=True)
    assert estimate_bound(session, variable, session.budget.rho / 2, 10, "rows").clip in (5, 6)


@pytest.mark.parametrize(("mean", "stddev"), [(0, 1), (1e6, 10), (-300, 20), (2e-5, 1e-6)])
def test_range_is_tight_at_any_location(mean, stddev):
    result = run_range(np.random.default_rng(6).normal(mean, stddev, 20_000))
    assert 2.5 < (mean - result.lower.clip) / stddev < 9
    assert 2.5 < (result.upper.clip - mean) / stddev < 9


def test_range_of_integer_scale_is_exact():
    result = run_range(np.random.default_rng(7).integers(1, 5, 5000), is_integer=True)
    assert (result.lower.clip, result.upper.clip) == (1, 4)


def test_tabulated_normal_survival_matches_scipy():
    scores = np.r_[np.linspace(-40, 40, 1001), 100, 2000]
    assert _compute_log_survival(scores) == pytest.approx(stats.norm.logsf(scores), abs=2e-3)
    assert np.diff(_compute_log_survival(np.linspace(-4, 50, 100_000))).max() < 0
