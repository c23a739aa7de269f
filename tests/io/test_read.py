import datetime as dt
import gzip
import json
import subprocess
import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter

from incrowd import UserError
from incrowd.io import cells, limits
from incrowd.io.frames import convert_frame
from incrowd.io.read import read_table
from incrowd.io.sample import sample_rows, sample_table
from incrowd.io.table import Table

RECORDS = [{"id": n, "home": {"town": "Oslo"}, "paid": n % 2 == 0} for n in range(100)]
SHAPES = {
    "CDNOW_master.txt": (69_659, 4),
    "Telco-Customer-Churn.csv": (7_043, 21),
    "attribution_events_62k.csv.gz": (62_483, 6),
    "attribution_journeys_ihc.json.gz": (10_372, 7),
    "bank-full.csv": (45_211, 17),
    "churn.csv": (3_333, 20),
    "churn_raw.csv": (3_333, 21),
    "credit_default_taiwan.xlsx": (30_000, 25),
    "detailing.csv": (23_000, 8),
    "hillstrom.csv.gz": (64_000, 12),
    "hotel_bookings.csv.gz": (119_390, 32),
    "marketing_campaign.csv": (2_240, 29),
}


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path).collect()


def format_json_lines(records):
    return "\n".join(map(json.dumps, records))


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return read_table(path).collect()


@pytest.mark.parametrize("name", SHAPES)
def test_public_files_open(shared, name):
    table = read_table(shared / "data" / name).collect()
    assert table.shape == SHAPES[name]
    assert "X1" not in table.columns


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.json", json.dumps({"count": 100, "errors": [], "data": RECORDS})),
        ("a.json", format_json_lines(RECORDS)),
        ("a.jsonl.gz", gzip.compress(format_json_lines(RECORDS).encode())),
        ("export", json.dumps(RECORDS)),
    ],
    ids=range(5),
)
def test_json_records_are_flattened_to_text(tmp_path, name, content):
    table = read(tmp_path / name, content)
    assert (table.columns, table.height) == (["id", "home.town", "paid"], 100)
    assert table.row(1) == ("1", "Oslo", "false")


@pytest.mark.parametrize(
    "malformed",
    [
        '{"Zebulon": 1, "paid": [1], "home": "x", "id": {"Zebulon": 2}}',
        '{"id": "\\ud800", "\\ud800": 1}',
        '{"id": ' + "9" * 5000 + "}",
        '{"id": ' + "[" * 5000,
        '["Zebulon"]',
        "Zebulon",
    ],
    ids=range(6),
)
def test_malformed_record_does_not_change_other_records(tmp_path, malformed):
    clean = read(tmp_path / "a.jsonl", format_json_lines(RECORDS))
    assert (
        read(tmp_path / "a.jsonl", f"{malformed}\n{format_json_lines(RECORDS)}")
        .tail(100)
        .equals(clean)
    )


def test_key_becomes_column_only_if_many_records_have_it(tmp_path):
    records = [r | {"rate": 1} if r["id"] > 60 else r | {f"note{r['id'] % 9}": 1} for r in RECORDS]
    assert read(tmp_path / "a.json", json.dumps(records)).columns[3:] == ["rate"]


def test_sheet_is_read_as_text_regardless_of_cell_types(tmp_path):
    rows = [[n, 0.1 * n, dt.date(2024, 1, 1 + n % 28)] for n in range(60)]
    top = [["Customers"], [], ["id", "rate", "day"]]
    clean = write_workbook(tmp_path / "a.xlsx", notes=[["Read me"], ["please"]], data=top + rows)
    assert clean.row(3) == ("3", "0.3", "2024-01-04 00:00:00")
    malformed = ["Zebulon", dt.date(2024, 1, 1), True, "beyond the header"]
    assert write_workbook(tmp_path / "b.xlsx", data=[*top, malformed, *rows])[1:].equals(clean)


def test_parquet_directory_is_one_table(tmp_path):
    frame = pl.DataFrame({"n": range(6), "shop": ["a", "b"] * 3})
    frame.write_parquet(tmp_path / "lake [1]", partition_by="shop")
    (tmp_path / "lake [1]" / "_SUCCESS").touch()
    assert read_table(tmp_path / "lake [1]").collect().sort("n").equals(frame)


def test_non_numeric_partition_name_does_not_change_other_rows(tmp_path):
    for shop in ("007", "Zebulon"):
        (tmp_path / f"shop={shop}").mkdir()
        pl.DataFrame({"n": [1]}).write_parquet(tmp_path / f"shop={shop}" / "0.parquet")
        assert read_table(tmp_path).collect().row(0) == (1, "007")


def test_unsupported_dtypes_are_normalized():
    frame = pl.DataFrame(
        {
            "^home$": [{"town": "Oslo"}],
            "kind": pl.Series(["a"], dtype=pl.Categorical),
            "wait": [dt.timedelta(minutes=1)],
            "hour": [dt.time(9)],
            "tags": [[1, 2]],
            "none": [None],
            "price": [Decimal("1.50")],
        }
    )
    table = read_table(frame).collect()
    assert table.columns[0] == "^home$.town"
    assert table.row(0) == ("Oslo", "a", 60.0, "09:00:00", None, None, Decimal("1.50"))


@pytest.mark.parametrize(
    "other", ["text", b"\xff", "\ud800", [1], {"a": 1}, 10**5000, 1j, Decimal("sNaN")], ids=range(8)
)
@pytest.mark.parametrize(
    "values",
    [[1.0, 1e-7, np.nan], [1, 2], [True, False], pd.to_datetime(["2024-01-02 03:04:05", None])],
    ids=["floats", "integers", "flags", "instants"],
)
def test_pandas_object_of_other_type_does_not_change_other_cells(values, other):
    clean = read_table(pd.DataFrame({"a": values})).collect()["a"]
    mixed = pd.DataFrame({"a": pd.Series([*values, other], dtype=object)})
    assert cells.parse_texts(read_table(mixed).collect()["a"])[:-1].equals(cells.parse_texts(clean))


def test_pandas_index_is_data_only_if_it_is_named(tmp_path):
    frame = pd.DataFrame({"a": [1, 2], 5: pd.Categorical([7, None], [7, "x"])}, index=[10, 30])
    assert read_table(frame).collect().to_dict(as_series=False) == {"a": [1, 2], "5": ["7", None]}
    assert read_table(frame.rename_axis("id")).columns == ("id", "a", "5")
    frame[["a"]].to_parquet(tmp_path / "a.parquet", index=True)
    assert read_table(tmp_path / "a.parquet").columns == ("a",)


@pytest.mark.parametrize(
    ("kind", "of"), [("polars", pl.DataFrame), ("pandas", pd.DataFrame), ("arrow", pa.Table)]
)
def test_frames_round_trip_in_source_library(kind, of):
    frame = pl.DataFrame({"n": [2**60 + 1, None], "paid": [True, None], "town": ["Oslo", None]})
    given = convert_frame(frame, kind)
    assert isinstance(given, of)
    assert read_table(given).frame_kind == kind
    assert read_table(given).collect().equals(frame)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "age,town\n", "no rows"),
        ("a.json", "[]", "empty"),
        ("a.json", '{"Zebulon": {"age": 1}}', "list of records"),
        ("a.json", '[{"Zebulon": 1},\n', "not valid at line 1"),
        ("a.json", "[" * 10**5, "nests deeper"),
        ("a.csv.gz", gzip.compress(b"age,town\n1,Zebulon\n" * 99)[:-20], "damaged"),
        ("a.parquet", b"PAR1Zebulon", "damaged"),
        ("a.xlsx", b"PK\x03\x04Zebulon", "damaged"),
        ("a.png", b"\x89PNG\0\0\0Zebulon", "not text"),
        ("a.csv", ",".join(f"c{n}" for n in range(2001)) + "\n" + "1," * 2001, "2,000 columns"),
    ],
    ids=range(11),
)
def test_errors_name_file_and_quote_no_cell(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as fault:
        read(tmp_path / name, content)
    assert name in str(fault.value)
    assert "Zebulon" not in str(fault.value)


def test_non_tabular_input_is_refused(tmp_path):
    nested = 1
    for _ in range(limits.MAX_NESTING):
        nested = {"a": nested}
    for data, message in [
        (tmp_path / "absent.csv", "no file"),
        (tmp_path, "no Parquet"),
        ([1, 2], "not list"),
        (pd.DataFrame(), "empty"),
        (pl.DataFrame({"a": [nested]}), "nests deeper"),
    ]:
        with pytest.raises(UserError, match=message):
            read_table(data)


@pytest.mark.skipif(sys.platform != "linux", reason="caps a process with setrlimit")
def test_decompression_bombs_are_refused_within_resource_limits(tmp_path):
    member = gzip.compress(b"1" * 2**24)
    (tmp_path / "line.csv.gz").write_bytes(member * 600)
    with zipfile.ZipFile(tmp_path / "sheet.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b" " * 2**27)
    with xlsxwriter.Workbook(tmp_path / "far.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "age")
        sheet.write("XFD1048576", 1)
    (tmp_path / "wide.csv").write_text("a," * 10**6 + "\n" + "1," * 10**6)
    script = """
import pathlib, resource, sys
from incrowd.io.read import UserError, read_table
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        read_table(path)
    except UserError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.count("which is the limit") == 4, done.stderr


def test_sample_is_uniform_and_keeps_all_rows_of_person():
    table = Table.of(pl.DataFrame({"n": range(200_000)}).with_columns(id=pl.col("n") % 50_000))
    frame, weight = sample_rows(table, 2000)
    rows = frame["n"]
    assert weight == 100
    assert len(rows) == 2000
    assert rows.is_sorted()
    assert rows.mean() == pytest.approx(100_000, abs=5000)
    people = sample_rows(table, 2002, "id").rows["id"].value_counts()
    assert people["count"].to_list() == [4] * 500
    assert sample_rows(table, 200_000, "id").rows.equals(table.collect())


def test_one_persons_many_records_do_not_make_their_key_column(tmp_path):
    lines = [f'{{"id": {n}, "x": 1}}' for n in range(500)]
    lines += ['{"id": 7, "x": 1, "tags": {"ann@example.org": 1}}'] * 400
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    assert read_table(path, "id").columns == ("id", "x")


def test_two_stray_quotes_do_not_silently_enclose_rows(tmp_path):
    rows = [f"{n},web" for n in range(900)]
    rows[300], rows[800] = '300,"web', '800,tv 32"'
    (path := tmp_path / "stray.csv").write_text("\n".join(["n,channel", *rows]))
    with pytest.raises(UserError, match="a quote may be stray"):
        read_table(path).collect()


def test_samples_and_parquet_slices_follow_memory_limit(tmp_path, monkeypatch):
    frame = pl.DataFrame({"age": np.arange(200_000), "town": ["Oslo", "Köln"] * 100_000})
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=150_000)
    table = read_table(tmp_path / "a.parquet")
    assert sample_table(table, 100_000).rows.height == 100_000
    monkeypatch.setenv("INCROWD_MEMORY", "8")
    assert table.collect().equals(frame)
    sample = sample_table(table, 100_000)
    assert (sample.rows.height, sample.weight) == (2**15, 200_000 / 2**15)
