from datetime import date

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd.evaluation.align import align_frame
from incrowd.spec.column_formats import ColumnFormat


def align_cells(cells, real, column_format):
    return align_frame(pl.DataFrame({"x": cells}), pl.DataFrame({"x": real}), {"x": column_format})[
        "x"
    ]


@given(
    st.integers(-(10**6), 10**6),
    st.integers(0, 10**6),
    st.sampled_from(["{}-{}", "{}..{}", "[{}, {}]", "[{}, {}] or missing", "({},{}]", "{} to {}"]),
)
def test_range_parses_to_midpoint(low, width, template):
    read = align_cells([template.format(low, low + width), "7", "*"], [1], ColumnFormat("integer"))
    assert read.to_list() == [low + width / 2, 7, None]


@pytest.mark.parametrize(
    "text", ["[2024-01-01, 2024-01-03]", "2024-01-01-2024-01-03", "02/01/2024"]
)
def test_dates_parse_in_ranges_and_source_order(text):
    assert align_cells([text], [date(2020, 1, 1)], ColumnFormat("date", order="dmy"))[0] == date(
        2024, 1, 2
    )


def test_class_means_are_not_rounded_and_either_decimal_mark_is_read():
    assert align_cells(["0.3", "1"], [0, 1], ColumnFormat("integer")).to_list() == [0.3, 1]
    for cells in (["1.234", "0.5"], ["1,234", "0,5"]):
        assert align_cells(cells, [1.0], ColumnFormat("number", 1, ",")).to_list() == [1.234, 0.5]


def test_set_counts_as_member_drawn_by_real_frequency():
    read = align_cells(["a | b"] * 1000, ["a"] * 9 + ["b", "c"], ColumnFormat("category"))
    assert set(read) == {"a", "b"}
    assert (read == "a").mean() == pytest.approx(0.9, abs=0.03)


def test_real_levels_take_precedence_and_variants_are_matched():
    read = align_cells(
        ["a|b", "408.0", "YES", "new", "*"], ["a|b", "a", "408", "yes"], ColumnFormat("category")
    )
    assert read.to_list() == ["a|b", "408", "yes", "new", None]
    flags = align_cells(["True", "0", "?"], [True, False], ColumnFormat("boolean"))
    assert flags.to_list() == [True, False, None]
