import math

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_series_equal

from incrowd.core.backends.spill import group_by_key
from incrowd.io import dictionaries
from incrowd.io.dictionaries import categorize_texts, factorize
from incrowd.io.table import concatenate

CELLS = {
    pl.Int8: st.integers(-128, 127),
    pl.Int64: st.integers(-20, 20) | st.sampled_from([-(2**63), 2**63 - 1, 2**53 + 1]),
    pl.UInt64: st.integers(2**64 - 9, 2**64 - 1) | st.integers(0, 3),
    pl.Float64: st.integers(-30, 30).map(lambda n: n / 100) | st.floats(),
    pl.Float32: st.floats(width=32),
    pl.Boolean: st.booleans(),
    pl.Date: st.dates(),
    pl.Datetime("us"): st.datetimes(),
    pl.Decimal(20, 2): st.decimals(-9, 9, places=2),
    pl.String: st.text(max_size=2),
    pl.Categorical: st.sampled_from(["b", "a", ""]),
}


@st.composite
def draw_column(draw):
    dtype = draw(st.sampled_from(list(CELLS)))
    return pl.Series("a", draw(st.lists(st.none() | CELLS[dtype], max_size=12)), dtype)


@settings(max_examples=400)
@given(draw_column())
def test_factorize_is_lossless_distinct_and_sorted(cells):
    values, codes = factorize(cells)
    expected = cells.cast(pl.String) if cells.dtype == pl.Categorical else cells
    assert_series_equal(values.gather(codes), expected, check_exact=True)
    assert_series_equal(values, expected.unique().sort(), check_exact=True)


def test_late_value_with_more_decimals_stays_distinct():
    cells = pl.Series([0.1, 0.2] * 1000 + [math.nextafter(0.1, 1)])
    values, codes = factorize(cells)
    assert values.gather(codes).to_list() == cells.to_list()


def test_column_that_outgrows_its_dictionary_survives_grouping(monkeypatch):
    monkeypatch.setattr(dictionaries, "_MAX_CATEGORIES", 50)
    frame = pl.DataFrame({"id": [str(n % 70) for n in range(400)], "type": ["a", None] * 200})
    frame = frame.with_columns(note=pl.int_range(400).cast(pl.String))
    batches = list(categorize_texts(frame.iter_slices(40), "id"))
    is_text = [[dtype == pl.String for dtype in batch.dtypes] for batch in batches]
    assert (is_text[0], is_text[-1]) == ([True, False, False], [True, False, True])
    groups = list(group_by_key(batches, "id", 50, memory_limit=3000))
    assert sum(group["id"].n_unique() for group in groups) == 70
    grouped = concatenate(groups).cast(pl.String)
    assert grouped.sort("id", maintain_order=True).equals(frame.sort("id", maintain_order=True))
