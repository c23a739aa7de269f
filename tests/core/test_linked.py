"""The backend of related tables, against nested loops over each person's rows."""

from collections import Counter
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import incrowd
from incrowd import UserError
from incrowd.core.backends import linked
from incrowd.core.backends.linked import LinkedBackend
from incrowd.core.kernels import links
from incrowd.core.registry import ROW_SCALE
from incrowd.io.table import Table
from incrowd.spec.layout import EXCLUDED_TABLE, read_integer
from incrowd.spec.links import resolve_layout
from incrowd.spec.queries import Axis, Count, UnitCount
from incrowd.spec.schema import Schema

HEADERS = {
    "customers": ("customer_id", "v"),
    "orders": ("customer_id", "order_id", "account_id", "v"),
    "items": ("order_id", "item_id", "v"),
    "parts": ("item_id", "v"),
    "accounts": ("account_id", "v"),  # shared
    "loans": ("account_id", "v"),
}
LAYOUT = resolve_layout(HEADERS, Schema(), "customer_id")
SIZE = 3
DATABASES = st.fixed_dictionaries(
    {
        name: st.lists(
            st.tuples(*[st.sampled_from([0, 1, 2, 0, 1, None])] * (len(c) - 1), st.integers(0, 2)),
            max_size=7,
        )
        for name, c in HEADERS.items()
    }
)


def make_tables(database):
    return {
        name: Table.of(pl.DataFrame(rows, dict.fromkeys(HEADERS[name], pl.Int64), orient="row"))
        for name, rows in database.items()
    }


def count_pairs(database, cap):
    """For each child table, the counts of (its value, its parent's value)."""
    queries = {
        table.name: Count(
            (Axis(read_integer("v"), SIZE), Axis(read_integer(f"{table.parent}.v"), SIZE)),
            cap=cap,
            table=table.name,
        )
        for table in LAYOUT.tables[1:]
    }
    with closing(LinkedBackend(LAYOUT, make_tables(database))) as backend:
        return dict(zip(queries, backend.aggregate(list(queries.values())), strict=True))


def keep_first(rows, index):
    keys = [row[index] for row in rows]
    return [row for i, row in enumerate(rows) if keys[i] is None or keys.index(keys[i]) == i]


def list_pairs(database, person):
    """What one person contributes. It never looks at another person's customer or order rows."""
    pairs = {name: [] for name in HEADERS}
    customers = [row for row in database["customers"] if row[0] == person][:1]
    orders = keep_first(
        [row for _ in customers for row in database["orders"] if row[0] == person], 1
    )
    pairs["orders"] = [(order[-1], customers[0][-1]) for order in orders]
    items = [(*i, o[-1]) for o in orders for i in database["items"] if i[0] == o[1] is not None]
    for _, item_id, value, order_value in keep_first(items, 1):
        pairs["items"].append((value, order_value))
        pairs["parts"] += [(p[1], value) for p in database["parts"] if p[0] == item_id is not None]
    seen = set()
    for order in orders:
        for key, value in [a for a in database["accounts"] if a[0] == order[2] is not None][:1]:
            pairs["accounts"].append((value, order[-1]))
            if key not in seen:
                pairs["loans"] += [(loan[1], value) for loan in database["loans"] if loan[0] == key]
            seen.add(key)
    return pairs


@given(DATABASES, st.sampled_from([1, 64]))
def test_total_is_sum_of_independent_bounded_contributions(database, cap):
    for name, total in count_pairs(database, cap).items():
        expected = np.zeros((SIZE, SIZE), np.int64)
        for person in range(SIZE):
            pairs = list_pairs(database, person)[name]
            for pair, count in Counter(pairs).items():
                expected[pair] += count * int(ROW_SCALE * min(1, cap / len(pairs)))
        assert total.tolist() == expected.tolist()


def test_claiming_every_key_changes_count_by_at_most_its_cap():
    people = range(200)
    database = {
        "customers": [(i, i % SIZE) for i in people],
        "orders": [(i, i, i, i % 2) for i in people],
        "items": [(i, i, 1) for i in people],
        "parts": [(i, 2) for i in people],
        "accounts": [(i, 0) for i in people],
        "loans": [(i, 1) for i in people],
    }
    hostile = database | {
        "customers": [(-1, 0), *database["customers"]],
        "orders": [*((-1, i, i, 2) for i in people), *database["orders"]],
    }
    before, after = count_pairs(database, 1), count_pairs(hostile, 1)
    for name in before:
        assert (after[name] >= before[name]).all()
        assert 0.99 * ROW_SCALE < (after[name] - before[name]).sum() <= ROW_SCALE


def test_spilling_and_key_types_change_no_total(monkeypatch):
    shop = incrowd.simulate("shop", people=3000, seed=0).data
    layout = resolve_layout({n: f.columns for n, f in shop.items()}, Schema(), "customer_id")
    names = ("quantity", "orders.count(items)", "orders.index()", "customers.count(orders)")
    queries = [Count(tuple(Axis(read_integer(n), 6) for n in names), cap=5, table="items")]

    def aggregate(frames):
        tables = {name: Table.of(frame) for name, frame in frames.items()}
        with closing(LinkedBackend(layout, tables)) as backend:
            return backend.aggregate(queries)[0]

    expected = aggregate(shop)
    monkeypatch.setenv("INCROWD_MEMORY", "1")
    monkeypatch.setattr(linked, "GROUP_ROWS", 2000)
    monkeypatch.setattr(linked, "_BUCKET_COUNT", 4)
    mixed = shop | {
        "customers": shop["customers"].cast({"customer_id": pl.Float64}).reverse(),
        "items": shop["items"].with_columns(pl.col("order_id").cast(pl.String).str.zfill(8)),
    }
    assert expected.sum() > 2000 * ROW_SCALE
    assert (aggregate(mixed) == expected).all()


def test_people_who_lost_rows_and_rows_without_person_are_counted():
    database = dict.fromkeys(HEADERS, ()) | {
        "customers": [(1, 0), (1, 1), (2, 0), (3, 0), (None, 0)],
        "orders": [(2, 5, 0, 0), (2, 5, 0, 0), (3, 6, 0, 0), (4, 7, 0, 0), (None, 8, 0, 0)],
    }
    with closing(LinkedBackend(LAYOUT, make_tables(database))) as backend:
        [total] = backend.aggregate([UnitCount(table=EXCLUDED_TABLE)])
    assert (total // ROW_SCALE).tolist() == [3, 0, 2]


def test_rows_shared_beyond_limit_are_refused(monkeypatch):
    monkeypatch.setattr(links, "_MAX_COPIED_ROWS", 100)
    database = dict.fromkeys(HEADERS, ()) | {
        "customers": [(i, 0) for i in range(50)],
        "orders": [(i, 0, None, 0) for i in range(50)],
        "items": [(0, i, 0) for i in range(50)],
    }
    with pytest.raises(UserError, match="'items' are each shared by more than 16 people"):
        count_pairs(database, 1)
