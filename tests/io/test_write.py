import csv
import datetime as dt
import tempfile
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd import UserError
from incrowd.io import cells, formulas
from incrowd.io.read import read_table
from incrowd.io.write import validate_output_format, write_table
from incrowd.spec.column_formats import ColumnFormat

FORMULAS = ["=1+1", " =A1", "+SUM(A1)", "-2+3", "@SUM(1)", "-1+cmd|' /C calc'!A0", "'=1"]
PLAIN = ["-5", "-1.5e+07", "-", "+1 area", "+1 (555) 010-9999", "@name", "=", "-5--1", "'tis"]
FRAME = pl.DataFrame(
    {
        "n": [1, None, -3],
        "=name": ["=1+1", 'Zoë, "Z"\n2', None],
        "rate": [0.1 + 0.2, 1e-7, 1e15],
        "day": [dt.date(2024, 1, 31), None, dt.date(1999, 12, 1)],
        "paid": [True, False, None],
    }
)
COLUMN_FORMATS = {
    "n": ColumnFormat("integer"),
    "rate": ColumnFormat("number", decimals=7),
    "day": ColumnFormat("date", order="dmy", date_format="%a.%z.%Y"),
}


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "xlsx", "json", "jsonl.gz"])
def test_every_format_round_trips(tmp_path, suffix):
    write_table(
        iter([FRAME, FRAME.clear(), FRAME]), path := tmp_path / f"a.{suffix}", COLUMN_FORMATS
    )
    back, twice = read_table(path).collect(), pl.concat([FRAME] * 2)
    assert back.columns == FRAME.columns
    for name, column_format in COLUMN_FORMATS.items():
        expected = cells.parse_numbers(twice[name], column_format)
        assert cells.parse_numbers(back[name], column_format) == pytest.approx(
            expected, nan_ok=True
        )
    for name in ("=name", "paid"):
        assert cells.parse_texts(back[name]).equals(cells.parse_texts(twice[name]))


def test_csv_keeps_date_format_and_has_no_exponents(tmp_path):
    write_table(FRAME.select("rate", "day"), tmp_path / "a.csv", COLUMN_FORMATS)
    lines = ["rate,day", "0.3,31.01.2024", "0.0000001,", "1000000000000000,01.12.1999"]
    assert (tmp_path / "a.csv").read_text().splitlines() == lines


def test_only_formulas_are_escaped_in_csv(tmp_path):
    write_table(pl.DataFrame({"=a": FORMULAS + PLAIN}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open() as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == [f"'{cell}" for cell in ["=a", *FORMULAS]] + PLAIN


@given(st.lists(st.text("'=+-@ 1A(|$\n{}", max_size=6), min_size=1))
def test_formula_escaping_round_trips(texts):
    frame = pl.DataFrame({"a": texts})
    assert formulas.unescape_frame(formulas.escape_frame(frame)).equals(frame)


def test_workbook_holds_no_formula_or_link(tmp_path):
    write_table(pl.DataFrame({"=a": [*FORMULAS, "{=A1}", "http://a.example"]}), tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    assert b"=1+1" in sheet
    assert b"<f" not in sheet
    assert b"<hyperlink" not in sheet


def test_unknown_suffix_and_oversized_sheet_are_refused():
    with pytest.raises(UserError, match=r"\.csv"):
        validate_output_format("a.doc")
    with pytest.raises(UserError, match="1,048,575"):
        validate_output_format("a.xlsx", rows=2**20)


def test_workbook_needs_no_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))

    def generate_batches():
        yield FRAME
        assert [path.name for path in tmp_path.iterdir()] == ["a.xlsx"]
        yield FRAME

    write_table(generate_batches(), tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").collect().height == 6


def test_workbook_keeps_values_that_need_escaping_or_exceed_its_types(tmp_path):
    columns = {
        "name": ["<a> & \x01 _x0041_"],
        "code": [2**63 - 1],
        "early": [dt.date(1850, 1, 2)],
        "time": [dt.datetime(2024, 1, 2, 3, 4, 5)],
    }
    wide = {f"x{n}": [n] for n in range(60)}
    write_table(pl.DataFrame(columns | wide), path := tmp_path / "a.xlsx")
    expected = ("<a> & \x01 _x0041_", str(2**63 - 1), "1850-01-02", "2024-01-02 03:04:05")
    assert read_table(path).collect().rows() == [(*expected, *map(str, range(60)))]
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            ElementTree.fromstring(archive.read(name))


def test_parquet_writer_passes_on_errors_of_either_side(tmp_path):
    def generate_batches(last):
        yield from [pl.DataFrame({"age": [1]})] * 5
        yield last()

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_table(generate_batches(interrupt), tmp_path / "a.parquet")
    if Path("/dev/full").exists():
        (tmp_path / "full.parquet").symlink_to("/dev/full")
        with pytest.raises(OSError, match="No space"):
            write_table(
                generate_batches(lambda: pl.DataFrame({"age": [2]})), tmp_path / "full.parquet"
            )
