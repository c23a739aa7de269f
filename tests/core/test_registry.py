"""Sensitivity, and independence between people, of every query in the registry."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from incrowd.core.backends.local import LocalBackend
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import REGISTRY, compute_total
from incrowd.io.table import Table
from incrowd.spec import queries
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import cell, lag, number, per_person, position, text
from incrowd.spec.queries import Axis, Stack
from incrowd.spec.views import Group, Reduce, Sort, Where

X = number("x", ColumnFormat("number"))
AXIS, VIEW = Axis(X, 4), (Where(X > 0), Sort((X,)), Group((X,)))
VECTOR = Stack((X, X * X, lag(X), per_person("sum", X)))
CELL = cell("x", ColumnFormat("number"))
REDUCTIONS = [
    (Reduce((("y", reducer, CELL),), (("x", "y"),)),)
    for reducer in ("sum", "mean", "min", "max", "count", "count_distinct")
]
CASES = [
    *(queries.Sum(Stack((X,)), 20, base_view=view) for view in REDUCTIONS),
    queries.Count((AXIS,)),
    queries.Count((AXIS, Axis(position(), 3)), cap=3),
    queries.Count((AXIS,), VIEW, cap=2),
    queries.UnitCount(),
    queries.DuplicateCount(text("x")),
    queries.PartitionSelection(text("x")),
    queries.PartitionSelection(text("x"), VIEW, cap=2),
    queries.Sum(VECTOR, 2.5),
    queries.SumByCell(VECTOR, 2.5, cells=AXIS),
    queries.OuterProductSum(VECTOR, 2.5),
    queries.OuterProductSum(VECTOR, 2.5, cap=3),
    queries.Examples((AXIS,)),
    queries.Examples((AXIS,), period=Axis(position(), 3)),
]
CELLS = st.sampled_from(["0", "1", "2", "3", "-7.5", "1e308", "inf", "nan", "text", "", None])
OTHER_ROWS = st.lists(st.tuples(st.sampled_from("abyz"), CELLS), max_size=12)
NEW_ROWS = st.lists(st.tuples(st.just("new"), CELLS), min_size=1, max_size=30)


def get_cases(query_type):
    cases = [query for query in CASES if type(query) is query_type]
    assert cases, f"add a {query_type.__name__} to CASES"
    return cases


def make_frame(rows):
    return pl.DataFrame(rows, {"who": pl.String, "x": pl.String}, orient="row")


def to_counter(total):
    """Any total as a sparse vector."""
    if isinstance(total, pl.DataFrame):
        return Counter(dict(total.iter_rows()))
    if isinstance(total, np.ndarray):
        return Counter(dict(enumerate(total.ravel().tolist())))
    return Counter(
        part.tobytes()
        for examples, counts in total
        for part in np.split(examples, np.cumsum(counts))[:-1]
    )


def test_every_query_is_registered():
    classes = [value for value in vars(queries).values() if isinstance(value, type)]
    assert {c for c in classes if issubclass(c, queries.Query)} - {queries.Query} == set(REGISTRY)


@pytest.mark.parametrize("query_type", REGISTRY)
@settings(max_examples=20)
@given(other_rows=OTHER_ROWS, new_rows=NEW_ROWS)
def test_contribution_is_independent_of_other_people(query_type, other_rows, new_rows):
    for query in get_cases(query_type):
        others, new, together = (
            to_counter(compute_total(query, Partition.of(make_frame(rows), "who")))
            for rows in (other_rows, new_rows, new_rows + other_rows)
        )
        others.update(new)
        assert together == others


@pytest.mark.parametrize("query_type", [key for key in REGISTRY if REGISTRY[key].sensitivity])
@settings(max_examples=20)
@given(other_rows=OTHER_ROWS, new_rows=NEW_ROWS)
def test_change_of_total_is_within_sensitivity(query_type, other_rows, new_rows):
    def aggregate(rows):
        with closing(LocalBackend(Table.of(make_frame(rows)), "who")) as backend:
            return map(to_counter, backend.aggregate(cases))

    cases = get_cases(query_type)
    totals = zip(cases, aggregate(other_rows), aggregate(new_rows + other_rows), strict=True)
    for query, before, after in totals:
        sensitivity = REGISTRY[query_type].sensitivity(query)
        # A key that is absent had at most one person, and is never released.
        changes = np.array([after[key] - before.get(key, 1) for key in after], float)
        assert before.keys() <= after.keys()
        assert np.linalg.norm(changes) <= sensitivity.l2_norm
        if sensitivity.max_keys:
            assert np.count_nonzero(changes) <= sensitivity.max_keys
            assert set(changes) <= {0, 1}


@pytest.mark.parametrize("query_type", REGISTRY)
@settings(max_examples=10)
@given(rows=NEW_ROWS)
def test_multiplicity_equals_repeated_rows(query_type, rows):
    once = replace(Partition.of(make_frame(rows), None), multiplicity=4)
    stored, repeated = (
        Partition.from_bytes(once.to_bytes()),
        Partition.of(make_frame(rows * 4), None),
    )
    for query in get_cases(query_type):
        assert to_counter(compute_total(query, stored)) == to_counter(
            compute_total(query, repeated)
        )
