import errno
import tempfile
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from incrowd import UserError
from incrowd.core.backends import base, local, spill
from incrowd.core.backends.local import LocalBackend, map_in_order
from incrowd.core.kernels.cache import Cache
from incrowd.core.kernels.expressions import evaluate_numbers
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import ROW_SCALE
from incrowd.io import table as tables
from incrowd.io.read import read_table
from incrowd.io.table import Table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import constant, cut, lag, level, number, per_person, text
from incrowd.spec.queries import (
    Axis,
    Count,
    DuplicateCount,
    OuterProductSum,
    PartitionSelection,
    Stack,
    Sum,
)
from incrowd.spec.views import Where

SPEND = number("spend", ColumnFormat("number"))
PLAN = Axis(level("plan", ["a", "b"]), 3)
QUERIES = [
    Count((PLAN, Axis(cut(SPEND, [1, 2]), 3)), cap=2),
    Count((Axis(per_person("count"), 12),), (Where(SPEND > 1),)),
    Sum(Stack((SPEND, lag(SPEND))), 5.0),
    OuterProductSum(Stack((SPEND, constant(1))), 3.0, cap=2),
    DuplicateCount(text("note")),
    PartitionSelection(text("note"), cap=2),
    PartitionSelection(text("blank")),
]


@pytest.fixture(scope="module")
def frame():
    rng, rows = np.random.default_rng(0), 3000
    people = rng.integers(0, 900, rows)
    return pl.DataFrame(
        {
            "id": [f"{' ' * (n % 2)}{p}" if p else None for n, p in enumerate(people)],
            "plan": rng.choice(["a", "b", "c", "NA"], rows),
            "spend": rng.lognormal(size=rows).round(2),
            "note": [f"a long note, number {n}" for n in rng.integers(0, 1500, rows)],
            "blank": pl.Series([None] * rows, dtype=pl.String),
        }
    )


@pytest.fixture
def small_memory(monkeypatch):
    """Many partitions, of which only a few fit in memory."""
    monkeypatch.setattr(tables, "PARTITION_ROWS", 400)
    monkeypatch.setattr(local, "get_memory_limit", lambda share=1: int(share * 100_000))
    monkeypatch.setattr(base, "_BUCKET_KEYS", 500)
    monkeypatch.setattr(spill, "_BUCKET_COUNT", 2)


def compute_totals(frame, person, scans=1):
    backend = LocalBackend(Table.of(frame), person)
    actual = [backend.aggregate(QUERIES) for _ in range(scans)][-1]
    backend.close()
    return [dict(t.iter_rows()) if isinstance(t, pl.DataFrame) else t.tolist() for t in actual]


def test_totals_match_brute_force(frame):
    table, *_, repeats, notes, blanks = compute_totals(frame, None)
    cells = Counter((plan, (s >= 1) + (s >= 2)) for plan, s in frame["plan", "spend"].rows())
    assert table == [[cells[plan, band] * ROW_SCALE for band in range(3)] for plan in "abc"]
    people = Counter(frame["note"])
    assert repeats == [len(people) * ROW_SCALE, (frame.height - len(people)) * ROW_SCALE]
    assert notes == {note: count for note, count in people.items() if count > 1}
    assert blanks == {}


@pytest.mark.parametrize("person", [None, "id"])
def test_partitioning_and_spilling_do_not_change_totals(
    frame, person, request, tmp_path, monkeypatch
):
    expected = compute_totals(frame, person)
    request.getfixturevalue("small_memory")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert compute_totals(frame, person, scans=2) == expected
    assert not list(tmp_path.iterdir())


def test_source_is_read_once_within_memory_limit(frame, small_memory):
    reads, table = [], Table.of(frame)
    backend = LocalBackend(Table(lambda: reads.append(1) or table.batches(), table.columns))
    for _ in range(2):
        backend.aggregate(QUERIES)
    in_memory = [rows for rows in backend._partitions["main"] if isinstance(rows, Partition)]
    cached_bytes = sum(10**9 - rows.memory.trim(10**9) for rows in in_memory)
    backend.close()
    assert len(reads) == 1
    assert 0 < len(in_memory) < 8
    assert sum(rows.nbytes for rows in in_memory) + cached_bytes <= 100_000


def test_one_person_may_be_larger_than_memory(frame, small_memory):
    backend = LocalBackend(Table.of(frame.with_columns(id=1)), "id")
    [overall] = backend.aggregate([Count((Axis(constant(0), 1),))])
    backend.close()
    assert 0.99 * ROW_SCALE < overall[0] <= ROW_SCALE


def test_rows_without_person_are_not_counted(frame):
    assert np.sum(compute_totals(frame, "blank")[0]) == 0


def test_full_disk_raises_user_error(frame, small_memory, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(UserError, match=r"No space left.*TMPDIR"):
        compute_totals(frame, None)


def test_invalid_memory_limit_is_refused(frame, monkeypatch):
    monkeypatch.setenv("INCROWD_MEMORY", "2GB")
    with pytest.raises(UserError, match="number of MiB"):
        LocalBackend(Table.of(frame))


def test_cache_evicts_least_recently_used():
    memory, computed_keys = Cache(), []
    for key in "abca" + "!" + "abc":
        if key == "!":
            assert memory.trim(250) == 50
        else:
            memory.get_or_compute(
                key, lambda key=key: computed_keys.append(key) or np.zeros(100, np.uint8)
            )
    assert computed_keys == list("abcb")


def test_map_in_order_is_ordered_and_lazy():
    tasks = iter(range(1000))
    results = map_in_order(abs, tasks)
    assert [next(results) for _ in range(5)] == list(range(5))
    assert next(tasks) <= 6 + pl.thread_pool_size()


VALUES = {
    pl.Int64: st.integers(2**62, 2**62 + 3),
    pl.Float64: st.floats(allow_nan=False),  # NaN is packed as null: both mean missing
    pl.String: st.text(max_size=20),
    pl.Boolean: st.booleans(),
    pl.Date: st.dates(),
    pl.Datetime("us", "Europe/Oslo"): st.integers(0, 2**50),
    pl.Decimal(12, 2): st.decimals(-9, 9, places=2),
}


@pytest.mark.parametrize("dtype", VALUES, ids=str)
@given(data=st.data())
def test_packing_is_lossless(dtype, data):
    column = pl.Series("a", data.draw(st.lists(st.none() | VALUES[dtype])), dtype)
    rows = Partition.from_bytes(Partition.of(column.to_frame(), None).to_bytes())
    assert rows.frame.values["a"].gather(rows.frame.codes("a")).equals(column, check_dtypes=True)
    assert_array_equal(rows.owner, np.arange(len(column)))


@pytest.mark.parametrize("view", [(), (Where(SPEND > 1),)], ids=["whole", "some rows"])
def test_one_way_count_matches_brute_force(frame, small_memory, view):
    backend = LocalBackend(Table.of(frame))
    overall, [counts] = (
        backend.aggregate([Count((PLAN,))]),
        backend.aggregate([Count((PLAN,), view)]),
    )
    plans = Counter(frame.filter(pl.col("spend") > len(view))["plan"])
    assert counts.tolist() == [plans[plan] * ROW_SCALE for plan in "abc"]
    assert overall[0].sum() == (frame["plan"] != "NA").sum() * ROW_SCALE


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_selected_columns_are_packed(frame, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    getattr(frame, f"write_{suffix}")(path)
    backend = LocalBackend(read_table(path), "id")
    backend.select_columns(["id", "plan"])
    [partition] = backend._partitions["main"]
    [counts], [whole] = (
        e.aggregate([Count((PLAN,))]) for e in (backend, LocalBackend(Table.of(frame), "id"))
    )
    assert list(partition.frame.values) == ["id", "plan"]
    assert_array_equal(counts, whole)


def test_dictionary_encoding_does_not_change_floats():
    rng = np.random.default_rng(0)
    spend = np.r_[rng.lognormal(size=2000), np.nan, np.inf, -0.0, 1.5, 1.5]
    column = pl.Series("spend", [*spend, None])
    for cells in (column, column.reverse()):
        rows = Partition.from_bytes(Partition.of(cells.to_frame(), None).to_bytes())
        assert_array_equal(
            evaluate_numbers(SPEND, rows),
            np.where(cells.is_finite().fill_null(False), cells, np.nan),
        )
        assert (len(rows.frame.values["spend"]) == len(cells)) == (cells is column)
