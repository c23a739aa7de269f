"""The within-person operations, against the same ones in Polars."""

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from incrowd.arrays import tabulate
from incrowd.core.kernels.crosstab import compute_crosstab
from incrowd.core.kernels.expressions import evaluate_numbers
from incrowd.core.kernels.partition import Partition
from incrowd.core.kernels.views import apply_view
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import field, lag, number, per_person, position
from incrowd.spec.views import Derive, Group, Sample, Sort

WHO, WHEN, X = (number(name, ColumnFormat("number")) for name in ("who", "when", "x"))
ROWS = st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, 5), st.none() | st.integers(-9, 9)), min_size=1
)


def make_frame(rows):
    return pl.DataFrame(rows, dict.fromkeys(("who", "when", "x"), pl.Int64), orient="row")


def evaluate_view(frame, view, *values):
    def compute(rows):
        return np.column_stack(
            [evaluate_numbers(value, apply_view(rows, view)) for value in (WHO, *values)]
        )

    table = compute(Partition.of(frame, "who"))
    return table[np.argsort(table[:, 0], kind="stable"), 1:]


@given(ROWS)
def test_window_functions_partition_by_person(rows):
    frame, x = make_frame(rows), pl.col("x")
    windows = lag(X), lag(X, -2), position(), per_person("mean", X), per_person("max", X)
    expected = frame.sort("who", "when", "x", nulls_last=True).select(
        a=x.shift().over("who"),
        b=x.shift(-2).over("who"),
        c=pl.int_range(pl.len()).over("who"),
        d=x.mean().over("who"),
        e=x.max().over("who"),
    )
    actual = evaluate_view(frame, (Sort((WHEN, X)),), *windows)
    np.testing.assert_allclose(actual, expected.cast(pl.Float64).to_numpy())


@given(ROWS)
def test_derived_windows_partition_by_person_and_key(rows):
    frame, x = make_frame(rows), pl.col("x")
    windows = {"a": lag(X), "b": position(), "c": per_person("mean", X)}
    expected = frame.sort("who", "x", "when", nulls_last=True).select(
        a=x.shift().over("who", "when"),
        b=pl.int_range(pl.len()).over("who", "when"),
        c=x.mean().over("who", "when"),
    )
    view = (Sort((X, WHEN)), Derive(tuple(windows.items()), within=(WHEN,)))
    actual = evaluate_view(frame, view, *map(field, windows))
    np.testing.assert_allclose(actual, expected.cast(pl.Float64).to_numpy())


@given(ROWS)
def test_grouping_gives_one_row_for_each_person_and_key(rows):
    frame = make_frame(rows)
    view = (Group((WHEN,), (("n", "count", X), ("low", "min", X))),)
    expected = frame.group_by("who", "when").agg(n=pl.col("x").count(), low=pl.col("x").min())
    actual = evaluate_view(frame, view, WHEN, field("n"), field("low"))
    np.testing.assert_allclose(
        actual, expected.sort("who", "when").drop("who").cast(pl.Float64).to_numpy()
    )


@given(st.lists(st.integers(1, 200), min_size=2, max_size=3), st.integers(0, 99))
def test_crosstab_matches_tabulate(sizes, seed):
    codes = [
        np.random.default_rng(seed + size).integers(size, size=500, dtype="u1") for size in sizes
    ]
    assert np.array_equal(compute_crosstab(codes, sizes), tabulate(codes, sizes))


def test_sample_keeps_whole_people_whoever_else_is_present():
    frame = make_frame([(who, when, 0) for who in range(2000) for when in range(2)])

    def list_sampled(rows):
        return evaluate_view(rows, (Sample(0.3),), WHO).ravel()

    sampled = list_sampled(frame)
    assert set(np.unique(sampled, return_counts=True)[1]) == {2}
    assert 0.25 < len(sampled) / frame.height < 0.35
    assert np.array_equal(
        list_sampled(frame.filter(pl.col("who") % 2 == 0)), sampled[sampled % 2 == 0]
    )
