from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd.core.backends.duplicates import collapse_duplicates
from incrowd.core.backends.local import LocalBackend
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import compute_total
from incrowd.io.table import PARTITION_ROWS, Table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import level, number, text
from incrowd.spec.queries import Axis, Count, OuterProductSum, PartitionSelection, Stack, Sum

ROWS = st.lists(st.tuples(st.sampled_from(["a", "", None]), st.sampled_from([1.5, np.inf, None])))


@given(ROWS, st.integers(1, 6), st.integers(1, 9), st.sampled_from([1, 10**6]))
def test_frames_and_multiplicities_hold_every_row(rows, repeats, size, memory_limit):
    frame = pl.DataFrame(rows * repeats, {"^a.*$": pl.String, "*": pl.Float64}, orient="row")
    counts = Counter()
    for part, multiplicity in collapse_duplicates([frame], size, memory_limit):
        assert part.height <= size
        assert part.schema == frame.schema
        counts.update(part.rows() * multiplicity)
    assert counts == Counter(rows * repeats)


@pytest.mark.parametrize(("distinct_count", "max_rows"), [(10, 100), (10_000, 10_000)])
def test_only_repeated_rows_are_collapsed(distinct_count, max_rows):
    frame = pl.DataFrame({"x": np.arange(10_000) % distinct_count})
    heights = [part.height for part, _ in collapse_duplicates([frame], 100, 10**6)]
    assert max_rows / 2 < sum(heights) <= max_rows


def test_backend_totals_equal_those_of_every_row():
    rng, row_count = np.random.default_rng(0), 5 * PARTITION_ROWS
    plans = pl.Series(["a", " a", "b", None]).gather(rng.integers(0, 4, row_count))
    frame = pl.DataFrame({"plan": plans, "x": rng.geometric(0.2, row_count) / 7})
    x, plan = number("x", ColumnFormat("number")), level("plan", "ab")
    vectors = Stack((x, plan))
    queries = [Count((Axis(x, 4), Axis(plan, 2))), Sum(vectors, 1.7), OuterProductSum(vectors, 1.7)]
    backend = LocalBackend(Table.of(frame))
    *totals, keys = backend.aggregate([*queries, PartitionSelection(text("plan"))])
    assert sum(map(len, backend._partitions["main"])) < row_count / 100
    for query, total in zip(queries, totals, strict=True):
        assert np.array_equal(total, compute_total(query, Partition.of(frame, None)))
    assert dict(keys.iter_rows()) == Counter(plans.drop_nulls().str.strip_chars())
