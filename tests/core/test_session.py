import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.noise import make_session, seeded
from support.replay import assert_private

from incrowd.commands import runner
from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import Budget
from incrowd.core.session import PrivateSession, compute_selection_thresholds
from incrowd.io.table import Table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import lag, number, per_person, position, text
from incrowd.spec.queries import (
    Axis,
    Candidate,
    Count,
    DuplicateCount,
    Examples,
    ModeCandidate,
    OuterProductSum,
    PartitionSelection,
    Select,
    Stack,
    Sum,
)
from incrowd.spec.views import Group, Sort, Where

X = number("x", ColumnFormat("number"))
VECTOR = Stack((X, X * X, lag(X), per_person("sum", X)))
QUERIES = [
    Count((Axis(X, 4),)),
    Count((Axis(X, 4), Axis(position(), 3)), cap=3, merges=((0, 0, 1, 1), None)),
    Count((Axis(X, 4),), (Where(X > 0), Sort((X,)), Group((X,))), cap=2),
    DuplicateCount(text("x")),
    Sum(VECTOR, 2.5),
    OuterProductSum(VECTOR, 2.5),
    OuterProductSum(VECTOR, 2.5, cap=3),
]
CELLS = st.sampled_from(["0", "1", "2", "3", "-7.5", "1e308", "inf", "nan", "text", "", None])


def make_table(rows):
    return pl.DataFrame(rows, {"who": pl.String, "x": pl.String}, orient="row")


def run_all_mechanisms(frame):
    session = make_session(frame, 50, person="who", noise=runner.ExactNoise())
    answers = [
        noisy.values.tolist() for noisy in session.measure([(q, 1) for q in QUERIES], "test")
    ]
    selection = Select(tuple(Candidate(QUERIES[0], np.full(4, e), 5.0, e) for e in (0.0, 9.0)))
    keys = session.keys([(PartitionSelection(text("x"), cap=2), 1, 1e-8)], "test")
    modes = [ModeCandidate(QUERIES[1], axis, (1, 2)) for axis in (0, 1)]
    mode = session.select(Select((*modes, Candidate(QUERIES[1], np.full(6, 99)))), [0, 1, 2], 1, "")
    return answers, keys, session.select(selection, [0, 1], 1, "test"), mode


@given(
    st.lists(st.tuples(st.sampled_from("abcd"), CELLS), max_size=12),
    st.lists(CELLS, min_size=1, max_size=30),
)
def test_privacy_loss_of_every_mechanism_is_within_charge(others, new_cells):
    assert_private(
        run_all_mechanisms,
        make_table(others),
        make_table([*(("new", c) for c in new_cells), *others]),
    )


@pytest.mark.parametrize(("widths", "expected"), [((1,), 5), ((2,), 7), ((1, 4), 7.5)])
def test_mode_score_is_mean_of_largest_windows(widths, expected):
    session = make_session(pl.DataFrame({"x": [0] * 2 + [2] * 5 + [3] * 2 + [1]}), 1e9)
    for offset, winner in ((-0.1, 0), (0.1, 1)):
        candidate = ModeCandidate(QUERIES[0], widths=widths, handicap=expected + offset)
        zero = Candidate(QUERIES[0], np.zeros(4), 0.0)
        assert session.select(Select((candidate, zero)), [0, 1], 1e8, "test") == winner


def test_person_with_many_rows_is_weighted_to_cap():
    frame = make_table([("heavy", "1")] * 1000 + [("light", "2")] * 2 + [(None, "3")])
    [noisy] = make_session(frame, 1e9, person="who").measure(
        [(Count((Axis(X, 4),), cap=5), 1e8)], "t"
    )
    assert noisy.values == pytest.approx([0, 5, 2, 0], abs=0.01)


def test_sums_are_clipped_for_each_person_and_otherwise_exact():
    frame = make_table([("a", "3"), ("a", "4"), ("b", "-1.25"), ("c", "inf")])
    [noisy] = make_session(frame, 1e9, person="who").measure([(Sum(Stack((X,)), 5), 1e8)], "test")
    assert noisy.values == pytest.approx([5 - 1.25], abs=0.01)


def test_partition_selection_counts_people_not_rows():
    rows = [("heavy", "secret")] * 5000 + [(str(i), "common") for i in range(300)]
    session = make_session(make_table(rows), person="who")
    assert list(session.keys([(PartitionSelection(text("x")), 0.01, 1e-8)], "test")[0]) == [
        "common"
    ]


@given(st.integers(1, 50), st.floats(1e-4, 100), st.floats(1e-15, 1e-4))
def test_key_at_min_count_passes_threshold_with_probability_delta(cap, rho, delta):
    scale, min_count, threshold = compute_selection_thresholds(cap, rho, delta)
    draws = np.arange(-int(40 * scale) - 5, int(40 * scale) + 5)
    probabilities = np.exp(-(draws**2) / (2 * scale**2))
    assert cap * probabilities[min_count + draws >= threshold].sum() / probabilities.sum() <= delta


def test_overspending_query_raises_before_scan():
    session = make_session(make_table([]))
    with pytest.raises(RuntimeError, match="overspend"):
        session.measure(
            [(Count((Axis(number("no such column", ColumnFormat("number")), 2),)), 1)], "test"
        )


@pytest.mark.parametrize("query", [PartitionSelection(text("x")), Examples((Axis(X, 4),))])
def test_measure_rejects_keys_and_examples_before_charging(query):
    session = make_session(make_table([("a", "1")] * 2))
    with pytest.raises(TypeError, match="cannot answer"):
        session.measure([(query, 0.001)], "test")
    assert not session.budget.charges


def query_two_tables(frames):
    customers, orders = map(Table.of, frames)
    backend = LocalBackend(customers, "who", related={"orders": orders})
    session = PrivateSession(backend, Budget(1e9, 1e-6), runner.ExactNoise())
    queries = [Count((Axis(X, 4),), cap=2, table=name) for name in ("orders", "main")]
    requests = [(query, session.budget.rho / 2) for query in queries]
    return [measurement.values.tolist() for measurement in session.measure(requests, "test")]


def test_two_tables_share_one_session_and_one_person():
    customers, orders = [("7", "0"), ("8", "1")], [("7", "2"), ("007", "2"), ("7.0", "2")]
    frames = make_table(customers), make_table(orders)
    with seeded():
        counts = query_two_tables(frames)
    np.testing.assert_allclose(counts, [[0, 0, 2, 0], [1, 1, 0, 0]], atol=0.01)
    neighbor = [make_table([*rows, *[("9", "3")] * 50]) for rows in (customers, orders)]
    assert_private(query_two_tables, frames, neighbor)
