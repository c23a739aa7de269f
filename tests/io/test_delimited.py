import csv
import gzip
import io
from functools import partial

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from incrowd import UserError
from incrowd.io import delimited, text
from incrowd.io.read import read_table

HEADER = ["id", "âge", "town", "spend"]
TOWNS = ["Zürich", "Oslo, N", 'The "Hague"', "a;b", ""]
ROWS = [[str(n), str(20 + n % 7), TOWNS[n % 5], f"{n},5"] for n in range(40)]
CLEAN = pl.DataFrame([[cell or None for cell in row] for row in ROWS], HEADER, orient="row")


def format_csv(rows=(HEADER, *ROWS), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "table.csv"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path).collect()

    return read


DIALECTS = {
    "commas": format_csv(),
    "semicolons": format_csv(delimiter=";"),
    "tabs": format_csv(delimiter="\t"),
    "bars": format_csv(delimiter="|"),
    "windows lines": format_csv(lineterminator="\r\n"),
    "old mac lines": format_csv(lineterminator="\r"),
    "no last line feed": format_csv()[:-1],
    "byte order mark": format_csv().encode("utf-8-sig"),
    "cp1252": format_csv(delimiter=";").encode("cp1252"),
    "utf-16": format_csv(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": format_csv().encode("utf-16-be"),
    "gzip": gzip.compress(format_csv().encode()),
    "title": "Customers, by town\n\n" + format_csv(delimiter=";"),
    "padded title": "Customers;;;\nMade 2024-01-01;;;\n;;;\n" + format_csv(delimiter=";"),
    "separator hint": "sep=;\n" + format_csv(delimiter=";"),
    "empty rows": "\n" + format_csv([HEADER, [], *ROWS[:9], [""] * 4, [" "], *ROWS[9:], []]),
    "row of totals": format_csv([HEADER, *ROWS, ["Total", "", "", "800"]]),
    "row of units": format_csv([HEADER, ["", "(years)", "-", "[€]"], *ROWS]),
    "markdown fence": f"```csv\n{format_csv()}```\n",
    "markdown table": format_csv(
        [["", *row, ""] for row in (HEADER, ["---"] * 4, *ROWS)], delimiter="|"
    ),
    "trailing separators": format_csv([[*row, ""] for row in (HEADER, *ROWS)]),
    "empty first column": format_csv([["", *row] for row in (HEADER, *ROWS)]),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_same_table(read, name):
    assert read(DIALECTS[name]).equals(CLEAN)


def test_runs_of_spaces_separate_cells(read):
    table = read(' id  town   spend\n  1 "New York"  2.5 \n 22  Oslo   11\n333 Rome 4\n')
    assert table.rows() == [("1", "New York", "2.5"), ("22", "Oslo", "11"), ("333", "Rome", "4")]


def test_spaces_may_stand_between_separator_and_quote(read):
    assert read('id, town\n1, "Oslo, N"\n2, "Rome"\n').rows() == [("1", "Oslo, N"), ("2", "Rome")]


def test_one_column_of_two_word_names_stays_one_column(read):
    assert read("town\nNew York\nLos Angeles\nSan Diego\n").shape == (3, 1)


def test_blank_and_repeated_names_are_made_distinct(read):
    table = read(',age,age,age_2,"two\nlines"\n' + "1,2,3,4,5\n" * 9)
    assert table.columns == ["column_1", "age", "age_3", "age_2", "two lines"]


@pytest.mark.parametrize("header", ["shop,2022,2023", "0,1,2", "a,No,b"])
def test_years_and_counts_may_name_columns(read, header):
    assert read(header + "\n" + "x,5,6\n" * 5).columns == header.split(",")


@pytest.mark.parametrize(
    "rows",
    [
        [f"Zebulon{n},{30 + n},Oslo" for n in range(20)],
        [f"Zebulon{n},z{n}@example.org" for n in range(20)],
        [f"Zebulon{n},555-010-99{n:02}" for n in range(20)],
        [f"Zebulon{n},1980,{2000 + n}" for n in range(20)],
        [f"Zebulon{'x' * n},{['red', 'blue'][n % 2]}" for n in range(20)],
        ["name", *(f"Zebulon {'x' * n} Unique" for n in range(1, 20))],
    ],
)
def test_data_row_is_never_header(read, rows):
    with pytest.raises(UserError, match="no header row") as refusal:
        read("\n".join(rows))
    assert "Zebulon" not in str(refusal.value)


def test_header_with_too_few_names_is_refused(read):
    with pytest.raises(UserError, match="more cells than the header"):
        read("age,town,spend\n" + "1,30,Oslo,2\n" * 9)


PIECES = [
    b'"',
    b'""',
    b",",
    b";",
    b"\t",
    b"|",
    b" ",
    b"\xff",
    b"\x81",
    b"\0",
    b"\xef\xbb\xbf",
    b"x",
]


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from([*PIECES, b"7", b"'=1"]), max_size=30).map(b"".join),
    st.sampled_from([1, 2, 20, 41]),
    st.sampled_from(",;\t"),
)
def test_malformed_row_does_not_change_other_rows(read, malformed, index, separator):
    lines = format_csv(delimiter=separator).encode().splitlines()
    table = read(b"\n".join([*lines[:index], malformed, *lines[index:]]))
    if table.height > CLEAN.height:
        table = table.filter(pl.int_range(pl.len()) != index - 1)
    assert table.equals(CLEAN)


def test_quoted_cell_containing_rows_is_one_cell(read):
    essay = "name;age;town;spend;more\n" * 3000
    table = read(format_csv([HEADER, ["0", "1", essay, "2"], *ROWS]))
    assert table[1:].equals(CLEAN)
    assert table["town"][0] == essay


@settings(max_examples=60)
@given(st.lists(st.text('ab,"\n ', max_size=8), min_size=1, max_size=12), st.integers(1, 4))
def test_cells_of_several_lines_survive_any_block_boundary(read, notes, size):
    rows = [[str(n), note, "z"] for n, note in enumerate(["a"] * 20 + notes)]
    with pytest.MonkeyPatch.context() as patch:
        after = delimited._skip_lines
        patch.setattr(delimited, "_skip_lines", partial(split_into_small_blocks, after, size))
        table = read(format_csv([["id", "note", "last"], *rows]))
    assert table.fill_null("").rows() == list(map(tuple, rows))


def split_into_small_blocks(after, step, texts, skip):
    lines = "".join(texts).splitlines(keepends=True)
    return after(("".join(lines[n : n + step]) for n in range(0, len(lines), step)), skip)


@given(st.text("ab\r\n", max_size=30), st.integers(1, 9))
def test_blocks_hold_whole_lines(tmp_path_factory, content, size):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes(content.encode())
    actual = list(text.TextFile(path, "utf_8").read_blocks(size))
    assert all(block.endswith("\n") for block in actual)
    assert "".join(actual).splitlines() == content.splitlines()


@pytest.mark.parametrize("title", ["", "Umsatz, nach Stadt, 2024\n"])
@pytest.mark.parametrize("header", ["stadt;netto;brutto", "stadt;netto, EUR;brutto, EUR"])
def test_decimal_commas_are_not_separators(read, title, header):
    rows = [("Bonn", f"{80 + n},21", f"{90 + n},44") for n in range(20)]
    table = read(title + header + "\n" + format_csv(rows, delimiter=";"))
    assert (table.columns, table.rows()) == (header.split(";"), rows)


def test_list_cells_are_not_split_at_their_bars(read):
    assert read("id,tags\n" + "1,a|b|c|d\n" * 9).rows() == [("1", "a|b|c|d")] * 9


def test_brand_named_total_keeps_its_rows(read):
    rows = [("Total", None, "41"), ("Shell", "5", "30"), ("Total", None, "12")]
    assert (
        read(format_csv([["brand", "points", "litres"], *rows, ["Grand Total", "", "83"]])).rows()
        == rows
    )


@pytest.mark.parametrize("line_count", [5, 90, 3000])
@pytest.mark.parametrize("index", [2, 3])
def test_quoted_comment_with_lines_of_commas_is_one_cell(read, line_count, index):
    row = ["0", "1", "2", "3"]
    row[index] = "well, yes, no, maybe\n" * line_count + "thanks" * (index == 3)
    if index == 2:
        row[index] = "Dear all\n" + row[index]
    table = read(format_csv([HEADER, row, *ROWS]))
    assert table.row(0) == tuple(row)
    assert table[1:].equals(CLEAN)


@given(
    st.lists(st.text('ab,"- \n', max_size=9), max_size=8), st.permutations(["id", "type", "age"])
)
def test_selected_columns_equal_those_of_whole_table(tmp_path_factory, lines, names):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text("id,type,age\n" + "1,a,2\n" * 200 + "\n".join([*lines, "Total,,9", "3,b"]))
    table = read_table(path)
    for count in (1, 2):
        assert table.select(names[:count]).collect().equals(table.collect()[names[:count]])
