import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from incrowd.core.backends.local import LocalBackend
from incrowd.core.registry import VECTOR_SCALE
from incrowd.io.table import Table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import constant, number
from incrowd.spec.queries import Axis, Stack, Sum, SumByCell

CELL, VALUE = (number(name, ColumnFormat("number")) for name in ("cell", "value"))
QUERY = SumByCell(Stack((constant(1), VALUE)), 3.0, cells=Axis(CELL, 3))


def total(rows, query=QUERY):
    schema = {"person": pl.Int64, "cell": pl.Int64, "value": pl.Float64}
    return LocalBackend(Table.of(pl.DataFrame(rows, schema, orient="row")), "person").aggregate(
        [query]
    )[0]


def rows_of(people, cells, values):
    return st.lists(st.tuples(people, cells, values), min_size=1, max_size=25)


@given(rows_of(st.integers(0, 4), st.integers(0, 2), st.floats(-9, 9)))
def test_sum_by_cell_equals_sum_of_concatenated_vectors(rows):
    blocks = [CELL.equals(cell) * part for cell in range(3) for part in (constant(1), VALUE)]
    assert np.abs(total(rows).ravel() - total(rows, Sum(Stack(tuple(blocks)), 3.0))).max() <= 5


@given(
    rows_of(st.integers(0, 30), st.integers(0, 2), st.floats(-9, 9)),
    rows_of(st.just(99), st.none() | st.integers(-1, 4), st.none() | st.floats()),
)
def test_contribution_is_bounded_and_independent_of_other_people(others, person_rows):
    added = total(others + person_rows) - total(others)
    assert (added == total(person_rows)).all()
    assert np.linalg.norm(added.astype(float)) <= VECTOR_SCALE
