import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from incrowd.core.backends import local
from incrowd.core.backends.local import LocalBackend
from incrowd.io import table as tables
from incrowd.io.table import Table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import cut, level, number, per_person, text
from incrowd.spec.queries import Axis, Count, DuplicateCount, PartitionSelection
from incrowd.spec.views import Where

ROW_COUNT = 6000
SPEND, SCORE = (number(name, ColumnFormat("number")) for name in ("spend", "score"))
PLAN = Axis(level("plan", ["a", "b"]), 3)
QUERIES = [
    Count((PLAN,)),
    Count((Axis(cut(SPEND, [1, 2]), 3),), cap=2),
    Count((Axis(cut(SCORE, [0.5]), 2),)),
    Count((Axis(cut(SPEND + SCORE, [2]), 2),)),
    Count((PLAN,), (Where(SPEND > 1),)),
    Count((PLAN,), base_view=(Where(SPEND > 2),)),
    Count((Axis(per_person("count"), 5),)),
    DuplicateCount(text("spend")),
    DuplicateCount(text("id")),
    PartitionSelection(text("plan"), cap=2),
]


def make_frame(person_count):
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "id": [n % person_count if n % 50 else None for n in range(ROW_COUNT)],
            "plan": [["a", " a", "b", "NA", None][n] for n in rng.integers(5, size=ROW_COUNT)],
            "spend": np.r_[rng.lognormal(size=ROW_COUNT - 2).round(1), np.nan, np.inf],
            "score": rng.random(ROW_COUNT),
        }
    )


@pytest.mark.parametrize(
    ("person", "person_count", "copies", "memory_limit", "expected"),
    [
        (None, ROW_COUNT, 1, 10**8, {"plan", "spend"}),
        (None, ROW_COUNT, 1, 70_000, {"plan", "spend"}),  # spilled
        (None, ROW_COUNT, 1, 5000, {"plan"}),  # only the smallest counts fit
        ("id", ROW_COUNT, 1, 10**8, {"plan", "spend"}),
        ("id", ROW_COUNT - 2, 1, 10**8, set()),  # one person has two rows
        (None, 1, 300, 10**8, {"id", "plan", "spend", "score"}),  # rows with multiplicities
    ],
)
def test_totals_equal_those_of_one_partition(
    monkeypatch, person, person_count, copies, memory_limit, expected
):
    frame = make_frame(person_count).head(ROW_COUNT // copies)
    frame = pl.concat([frame] * copies)
    reference = LocalBackend(Table.of(frame), person).aggregate(QUERIES)
    monkeypatch.setattr(tables, "PARTITION_ROWS", 500)
    monkeypatch.setattr(local, "_MIN_PROJECTED_PARTITIONS", 2)
    monkeypatch.setattr(local, "get_memory_limit", lambda part=1: int(part * memory_limit))
    backend = LocalBackend(Table.of(frame), person)
    for total, exact in zip(backend.aggregate(QUERIES), reference, strict=True):
        if isinstance(exact, pl.DataFrame):
            assert total.sort("key").equals(exact.sort("key"))
        else:
            assert_array_equal(total, exact)
    assert {name for name, parts in backend._projections["main"].items() if parts} == expected
