"""A person's row never becomes the column names, whatever the source."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest
import xlsxwriter

from incrowd import UserError
from incrowd.io.read import read_table

TOWNS = ["Oslo", "Rome", "Bonn"]
HEADERLESS = {
    "code and null": lambda n: [f"C{1000 + n}", f"Zebulon {'x' * n}", "NULL", f"Town{'y' * n}"],
    "short code": lambda n: [f"U{n}", f"Zebulon {'x' * n}"],
    "mixed code": lambda n: [f"{7590 + n}-VH{chr(65 + n % 26)}", f"Zebulon {'x' * n}"],
    "uuid": lambda n: [f"{n:08x}-aaaa-bbbb-cccc-ddddeeeeffff", f"Zebulon {'x' * n}"],
    "null": lambda n: [f"Zebulon {'x' * n}", "NULL" if n % 20 == 0 else f"note {'x' * n}"],
    "blank and repeated numbers": lambda n: [f"Zebulon {'x' * n}", "41", "", "41"],
    "repeated words": lambda n: [f"Zebulon {'x' * n}", *[["Yes", "No"][n % 2]] * 2],
    "unknown number": lambda n: ["41", str(n or "unknown")],
    "row number": lambda n: [str(n), f"Zebulon {'x' * n}"],
    "year": lambda n: [f"Zebulon {'x' * n}", str(1980 + n)],
    "date": lambda n: [f"Zebulon {'x' * n}", f"2024-01-{1 + n % 28:02}"],
    "attribute and value": lambda n: [f"Zebulon {'x' * n}", ["age", "spend"][n % 2], str(41 + n)],
    "e-mail address": lambda n: [f"zebulon{'x' * n}@example.org", TOWNS[n % 3]],
}
ORDINARY = [
    "x0,x1,x2",
    "Q1,Q2,Q101",
    "PAY_0,PAY_2,BILL_AMT1",
    "shop,2023",
    "customer_id,2023,note",
    "customer_id,101,205",
    "customer_id,2024-01-01,2024-01-02",
    "1,x0,x0^2",
    "Income,3,7",
    "0,1,2",
    "0,1",
    "0,1,y",
    "game,NA,EU",
    "tier,B01001,FY2023",
    "tier,tier.1,Unnamed: 2",
]


def write_workbook(text, path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for index, line in enumerate(text.splitlines()):
            sheet.write_row(index, 0, line.split(","))


def make_sources(text, directory):
    (directory / "a.csv").write_text(text)
    write_workbook(text, directory / "a.xlsx")
    frame = pd.read_csv(io.StringIO(text))
    frame.to_parquet(directory / "a.parquet")
    return {
        **{suffix: directory / f"a.{suffix}" for suffix in ("csv", "xlsx", "parquet")},
        "pandas": frame,
        "polars": pl.read_csv(text.encode()),
        "lazy": pl.scan_csv(text.encode()),
        "arrow": pyarrow.csv.read_csv(io.BytesIO(text.encode())),
    }


@pytest.mark.parametrize("name", HEADERLESS)
def test_person_as_header_is_refused_from_every_source(tmp_path, name):
    text = "\n".join(",".join(HEADERLESS[name](n)) for n in range(40))
    for source in make_sources(text, tmp_path).values():
        with pytest.raises(UserError, match="no header row") as refusal:
            read_table(source)
        assert "ebulon" not in str(refusal.value)


@pytest.mark.parametrize("header", ORDINARY)
def test_ordinary_header_is_accepted_from_every_source(tmp_path, header):
    names = header.split(",")
    rows = [",".join([str(2 + n % 5), *[f"{n}.5"] * (len(names) - 1)]) for n in range(40)]
    for source in make_sources("\n".join([header, *rows]), tmp_path).values():
        assert list(read_table(source).columns) == names


def test_positional_labels_of_array_are_accepted():
    frame = pd.DataFrame(np.arange(60).reshape(10, 6) % 2)
    for data in (frame, frame[[0, 1]], frame[[2, 5]], frame[[0]].assign(churn=1)):
        assert read_table(data).columns == tuple(map(str, data.columns))


@pytest.mark.parametrize("header", ["status,colour", "flavour,units", "flavour,colour,size"])
def test_no_count_of_cells_equal_to_their_name_refuses_header(header):
    first, *others = header.split(",")
    for count in range(0, 30):
        columns = {
            name: [str(n) if name == "units" else TOWNS[n % 3] for n in range(60)]
            for name in others
        }
        frame = pl.DataFrame({first: [first] * count + ["x"] * (60 - count), **columns})
        assert read_table(frame).columns == (first, *others)


def test_cell_beyond_header_of_workbook_changes_no_column(tmp_path):
    rows = ["id,spend", *(f"{n},5" + ",note" * (n < 21) for n in range(199))]
    write_workbook("\n".join(rows), tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert (table.columns, table.optional) == (("id", "spend"), None)
