import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats.contingency import association, crosstab
from support.reports import make_customers, shuffle_columns

from incrowd.evaluation.features import FeatureEncoder
from incrowd.evaluation.fidelity import compare_columns, compare_pairs, compute_dependence_kept
from incrowd.evaluation.splits import select_holdout

cells = st.lists(st.sampled_from(["a", "b", "c", None]), min_size=1, max_size=30)
amounts = st.lists(st.none() | st.floats(-1e12, 1e12), min_size=1, max_size=30)


@given(cells, cells)
def test_distance_of_categories_is_total_variation(real, protected):
    frames = [pl.DataFrame({"x": values}, {"x": pl.String}) for values in (real, protected)]
    differences = (
        real.count(v) / len(real) - protected.count(v) / len(protected) for v in {*real, *protected}
    )
    assert compare_columns(*frames)[0].distance == pytest.approx(sum(map(abs, differences)) / 2)


@given(amounts, amounts)
def test_any_numbers_give_finite_features_and_distance_within_bounds(real, protected):
    first, second = (pl.DataFrame({"x": values}, {"x": pl.Float64}) for values in (real, protected))
    assert compare_columns(first, first)[0].distance == 0
    assert 0 <= compare_columns(first, second)[0].distance <= 1 + 1e-12
    assert np.isfinite(FeatureEncoder(first).transform(second)).all()


def test_baseline_distance_matches_independent_sample():
    real = make_customers(50_000)
    fits = [fit for seed in range(1, 9) for fit in compare_columns(real, make_customers(500, seed))]
    assert np.mean([f.distance for f in fits]) == pytest.approx(
        np.mean([f.chance for f in fits]), 0.15
    )


def test_changed_tail_spike_and_constant_are_detected():
    tail = np.r_[np.zeros(9500), np.arange(500.0)]
    real = pl.DataFrame({"tail": tail, "capped": -tail, "constant": 7})
    fits = compare_columns(real, real.with_columns(tail=tail / 4, capped=-tail - 1, constant=8))
    assert [fits[0].distance, fits[0].is_shifted] == [0, True]
    assert fits[1].distance > 0.9
    assert fits[2].distance == 1


def test_strength_is_cramers_v():
    real = make_customers(20_000).select("plan", "churn")
    expected = association(crosstab(*real.to_numpy().T.astype(str)).count)
    assert compare_pairs(real, real)[0].strength.real == pytest.approx(expected, abs=1e-3)


def test_only_dependence_in_real_direction_is_kept():
    real = make_customers(4000).select("age", "spend")
    reversed_ = real.with_columns(age=97 - pl.col("age"))
    kept = [
        compute_dependence_kept(compare_pairs(real, p))
        for p in (real, shuffle_columns(real), reversed_)
    ]
    assert kept == pytest.approx([1, 0, 0], abs=0.05)


def test_holdout_contains_all_rows_of_each_person():
    frame = pl.DataFrame({"who": [*map(str, range(99)), None] * 7})
    held = frame.filter(select_holdout(frame, "who"))
    assert held["who"].value_counts()["count"].to_list() == [7] * 20


@pytest.mark.parametrize(
    ("real", "shift", "expected"),
    [
        (np.r_[np.ones(999), 1000.0], -0.6, True),  # within one standard error of the mean
        (np.tile([-40.0, 80.0], 500), 6, True),  # a tenth of the mean absolute value
        (np.tile([-40.0, 80.0], 500), 4, False),
        (np.tile([-1.0, 1.01], 500), 0.1, False),  # 20 times a mean that is near zero
        (np.tile([-1.0, 1.01], 500), 0.3, True),
    ],
)
def test_mean_is_flagged_from_relative_error_of_quarter(real, shift, expected):
    frames = pl.DataFrame({"x": real}), pl.DataFrame({"x": real + shift})
    assert compare_columns(*frames)[0].is_shifted is expected
