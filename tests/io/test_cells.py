import datetime as dt
import re
import warnings

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from incrowd.io import cells
from incrowd.spec.column_formats import DATE_FORMATS, DATE_RESOLUTIONS, FORMS, ColumnFormat

NAN = float("nan")
COLUMN_FORMATS = [
    ColumnFormat("number"),
    ColumnFormat("number", decimal_mark=","),
    ColumnFormat("date", order="dmy"),
]


def compute_features(column, column_formats=COLUMN_FORMATS):
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
        return np.column_stack(
            [
                *(cells.parse_numbers(column, column_format) for column_format in column_formats),
                cells.parse_numbers(column, ColumnFormat("time")),
                cells.parse_numbers(column, ColumnFormat("datetime", date_format="spreadsheet")),
                cells.classify_forms(column),
                cells.parse_levels(column, ("1", "true", "0.5")),
                *(
                    cells.classify_dates(column, t, "dmy")
                    for t in ("format", "order", "resolution")
                ),
            ]
        )


def generate_columns(values, dtype):
    return st.lists(st.none() | values, max_size=6).map(lambda v: pl.Series(v, dtype=dtype))


def generate_epochs(dtype):
    bits = 31 if dtype == pl.Date else 63
    physical = generate_columns(st.integers(-(2**bits), 2**bits - 1), pl.Int64)
    return physical.map(lambda column: column.cast(dtype, strict=False))


TYPED = st.one_of(
    generate_columns(
        st.integers(-(2**63), 2**63 - 1) | st.integers(2023_01_01, 2023_12_31), pl.Int64
    ),
    generate_columns(st.integers(0, 2**64 - 1), pl.UInt64),
    generate_columns(st.floats() | st.integers(0, 10**5).map(lambda n: n / 1000), pl.Float64),
    generate_columns(st.floats(width=32), pl.Float32),
    generate_columns(st.decimals(-1000, 1000, places=2), pl.Decimal(10, 2)),
    generate_columns(st.booleans(), pl.Boolean),
    generate_columns(st.dates(), pl.Date),
    generate_columns(st.times(), pl.Time),
    generate_columns(st.datetimes(), pl.Datetime("us")),
    generate_columns(st.datetimes(dt.datetime(1980, 1, 1)), pl.Datetime("ms", "Europe/Oslo")),
)
PIECES = [*"0139.,-/: e+%$(T٣", "12", "2024", "9999", "Jan", "PM", "Z", "inf", "\0", "\n", "é"]
PIECES += ["CR", "EUR", ")", "–", "５", "März", "14:05"]
TEXTS = generate_columns(
    st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.text(), pl.String
)
EXTREME = st.sampled_from([pl.Date, pl.Datetime("ms"), pl.Datetime("us", "Asia/Tokyo")]).flatmap(
    generate_epochs
)


@settings(max_examples=150)
@given(TYPED)
def test_typed_cell_parses_like_its_text(column):
    column_formats = [
        COLUMN_FORMATS[0],
        COLUMN_FORMATS[2],
    ]  # a typed number has no decimal comma to misread
    assert_array_equal(
        compute_features(column, column_formats),
        compute_features(cells.to_text(column), column_formats),
    )


@settings(max_examples=60)
@given(TEXTS | TYPED | EXTREME)
def test_cell_parses_independently_of_other_cells(column):
    for index, row in enumerate(compute_features(column)):
        assert_array_equal(row, compute_features(column[index : index + 1])[0])


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        (" 12 ", 12, 12),
        ("1,234.50", 1234.5, NAN),
        ("1.234,50", NAN, 1234.5),
        ("1.234", 1.234, 1234),
        ("1\xa0234,5 €", NAN, 1234.5),
        ("($5.00)", -5, NAN),
        ("−7%", -7, -7),
        ("1e3", 1000, 1000),
        ("1e999", NAN, NAN),
        ("NULL", NAN, NAN),
        ("12 eggs", NAN, NAN),
        ("12.50-", -12.5, NAN),
        ("1.234,50- €", NAN, -1234.5),
        ("1,234.50 CR", -1234.5, NAN),
        ("12.50 DR", 12.5, NAN),
        ("12.50+", 12.5, NAN),
        ("$  (5.00)", -5, NAN),
        ("–7", -7, -7),
        ("$ -", 0, 0),
        ("12,-", 12, 12),
        ("CHF 1'250.–", 1250, 1250),
        ("-12,50 EUR", NAN, -12.5),
        ("R$ 9,90", NAN, 9.9),
        ("１２．５", 12.5, NAN),
        ("90+", 90, 90),
        ("-", NAN, NAN),
        ("-12-", NAN, NAN),
        ("10-20", NAN, NAN),
        ("EUR", NAN, NAN),
    ],
)
def test_numbers(text, point, comma):
    actual = [
        cells.parse_numbers(pl.Series([text]), column_format)[0]
        for column_format in COLUMN_FORMATS[:2]
    ]
    assert_array_equal(actual, [point, comma])


@pytest.mark.parametrize(
    ("text", "form"),
    {
        " ": "missing",
        "two words": "text",
        "7590-VHVEG": "code",
        "a@b.example": "code",
        "1.0": "flag",
        "00501": "padded",
        "0,5": "comma",
        "1,234": "comma or thousands",
        "20230623": "compact date",
        "23 Jun 2023": "date",
        "03061987": "compact date",
        "6231987": "compact date",
        "31131987": "integer",
        "4. März 2023": "date",
        "Marketing 2023": "text",
        "14:05:00": "time",
        "2:05 p.m.": "time",
        "45:30": "code",
        "5+": "code",
        "123456789012345678": "long integer",
    }.items(),
)
def test_forms(text, form):
    assert FORMS[int(cells.classify_forms(pl.Series([text]))[0])] == form


@given(st.integers(-(10**5), 10**5), st.integers(0, 8))
def test_decimal_count_matches_text(digits, places):
    date_format = f"{digits / 10**places:.{places}f}"
    needed = len(date_format.partition(".")[2].rstrip("0"))
    assert_array_equal(
        cells.count_decimals(np.array([float(date_format), 1 / 3, NAN])), [needed, 9, NAN]
    )


def test_unicode_text_is_normalized():
    same = pl.Series(["Café Nord", " Cafe\u0301\xa0Nord\0"])
    assert cells.parse_texts(same).to_list() == ["Café Nord"] * 2


@settings(max_examples=100)
@given(
    st.datetimes(dt.datetime(1940, 1, 1), dt.datetime(2039, 12, 31)),
    st.sampled_from(
        [date_format for date_format in DATE_FORMATS if re.search("%[ad]", date_format)]
    ),
    st.sampled_from(["dmy", "mdy"]),
    st.sampled_from(DATE_RESOLUTIONS[1:]),
)
def test_dates_agree_with_standard_library(instant, date_format, order, resolution):
    column_format = ColumnFormat(
        "datetime", order=order, date_format=date_format, resolution=resolution
    )
    seconds = instant.replace(tzinfo=dt.UTC, microsecond=0).timestamp()
    [actual] = cells.parse_numbers(
        pl.Series([instant.strftime(column_format.strftime_pattern)]), column_format
    )
    assert actual == seconds // column_format.step * column_format.step


@pytest.mark.parametrize(
    ("text", "instant"),
    {
        "1492-10-12": "1492-10-12",
        "1492-10-12T10:00:01.5Z": "1492-10-12T10:00:01.5",
        "2024-02-30 10:00:00": "NaT",
        "2024-01-01T00:30:00+01:00": "2023-12-31T23:30",
        "Jan 2nd, 2024 12:05 AM": "2024-01-02T00:05",
        "2024-02-30": "NaT",
        "2024-01-01 25:00": "NaT",
        "4. März 2023, 14:05 Uhr": "2023-03-04T14:05",
        "1er août 2023": "2023-08-01",
        "4 fevr. 2023": "2023-02-04",
        "4 de marzo de 2023": "2023-03-04",
        "4 października 2023": "2023-10-04",
        "04-MRT-23": "2023-03-04",
        "Sept 4, 2023": "2023-09-04",
        "23061987": "1987-06-23",
        "1677938700": "2023-03-04T14:05",
        "1677938700250": "2023-03-04T14:05:00.250",
        "1677938700250000000": "2023-03-04T14:05:00.250",
        "44989": "2023-03-04",
        "44989,586806": "2023-03-04T14:05",
        "9999": "NaT",
    }.items(),
)
def test_date_edge_cases(text, instant):
    expected = (np.datetime64(instant, "ms") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    assert_array_equal(cells.parse_numbers(pl.Series([text]), ColumnFormat("date")), [expected])
