"""SPSS, Stata and SAS files."""

import datetime as dt
import sys
from types import SimpleNamespace

import pandas as pd
import polars as pl
import pyreadstat
import pytest

from incrowd import UserError
from incrowd.io import cells, statistical
from incrowd.io.read import read_table

FRAME = pd.DataFrame(
    {
        "sex": [1.0, 2.0, 9.0, None],
        "town": ["Zürich", "Oslo", "", "Oslo"],
        "spend": [0.1, 1234.5, None, -3.0],
        "born": [dt.date(1950, 2, 3), dt.date(2001, 12, 31), None, dt.date(1960, 1, 1)],
        "seen": pd.to_datetime(["2024-02-03 04:05:06", None, None, "1999-01-01 00:00:01"]),
    }
)
LABELS = {"sex": {1: "male", 2: "féminin"}}
WRITERS = {
    "a.sav": lambda f, path: pyreadstat.write_sav(f, path, variable_value_labels=LABELS),
    "a.zsav": lambda f, path: pyreadstat.write_sav(
        f, path, compress=True, variable_value_labels=LABELS
    ),
    "a.dta": lambda f, path: pyreadstat.write_dta(f, path, variable_value_labels=LABELS),
    "a.xpt": pyreadstat.write_xport,
    "a.sas7bdat": pyreadstat.write_sas7bdat,
}


def read_texts(path, **options):
    frame = read_table(path, **options).collect()
    return {column.name: cells.parse_texts(column).to_list() for column in frame}


@pytest.mark.parametrize("chunk_cells", [10, 15, 1000])
@pytest.mark.parametrize("name", WRITERS)
def test_values_labels_and_dates_are_read(tmp_path, monkeypatch, name, chunk_cells):
    monkeypatch.setattr(statistical, "_CHUNK_CELLS", chunk_cells)
    WRITERS[name](FRAME, tmp_path / name)
    path = (tmp_path / name).rename(tmp_path / "export")  # the signature decides
    labels = ["1", "2"] if name in ("a.xpt", "a.sas7bdat") else ["male", "féminin"]
    assert read_texts(path) == {
        "sex": [*labels, "9", None],
        "town": ["Zürich", "Oslo", None, "Oslo"],
        "spend": ["0.1", "1234.5", None, "-3"],
        "born": ["1950-02-03", "2001-12-31", None, "1960-01-01"],
        "seen": ["2024-02-03 04:05:06", None, None, "1999-01-01 00:00:01"],
    }
    assert read_table(path).select(["spend", "sex"]).collect().columns == ["spend", "sex"]


@pytest.mark.parametrize("version", [114, 117, 118])
def test_stata_file_of_pandas_is_read(tmp_path, version):
    frame = pd.DataFrame(
        {
            "town": pd.Categorical(["Zürich", None, "Oslo"]),
            "amount": pd.Series([0.1, 2, None], dtype="float32"),
            "month": pd.to_datetime(["2024-05-01", "1959-12-01", None]),
        }
    )
    frame.to_stata(
        tmp_path / "a.dta", version=version, write_index=False, convert_dates={"month": "tm"}
    )
    assert read_texts(tmp_path / "a.dta") == {
        "town": ["Zürich", None, "Oslo"],
        "amount": ["0.1", "2", None],
        "month": ["2024-05-01", "1959-12-01", None],
    }


def test_spss_declared_missing_values_and_text_labels(tmp_path):
    frame = pd.DataFrame({"age": [41.0, 99.0], "type": ["a", "b"], "at": [dt.time(9, 5), None]})
    pyreadstat.write_sav(
        frame,
        tmp_path / "a.sav",
        missing_ranges={"age": [99]},
        variable_value_labels={"age": {99: "refused"}, "type": {"a": "annual"}},
    )
    expected = {"age": ["41", None], "type": ["annual", "b"], "at": ["09:05:00", None]}
    assert read_texts(tmp_path / "a.sav") == expected


def test_sas_labels_come_from_catalog(tmp_path, monkeypatch):
    path = tmp_path / "a.sas7bdat"
    pyreadstat.write_sas7bdat(FRAME[["sex"]], path, variable_format={"sex": "SEXF"})
    (tmp_path / "formats.sas7bcat").touch()
    catalog = SimpleNamespace(value_labels={"SEXF": {1.0: "male"}})  # no library writes catalogs
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalog))
    assert read_texts(path) == {"sex": ["male", "2", "9", None]}


@pytest.mark.parametrize(("name", "date_format"), [("a.sav", "DATE11"), ("a.dta", "%td")])
def test_invalid_byte_or_date_affects_its_cell_alone(tmp_path, name, date_format):
    frame = pd.DataFrame({"town": ["Zürich", "Zebulon"], "born": [86400.0, 1e200]})
    write = pyreadstat.write_sav if name == "a.sav" else pyreadstat.write_dta
    write(frame, path := tmp_path / name, variable_format={"born": date_format})
    path.write_bytes(path.read_bytes().replace(b"Zebulon", b"Ze\xffulon"))
    table = read_table(path).collect()
    assert table["town"].to_list() == ["Zürich", "Ze\ufffdulon"]
    assert (table["born"].dtype, table["born"].is_null().to_list()) == (pl.Date, [False, True])


@pytest.mark.parametrize("name", ["a.sav", "a.zsav", "a.dta", "a.sas7bdat"])
def test_truncated_file_is_refused(tmp_path, name):
    WRITERS[name](pd.concat([FRAME] * 500), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{name}.*damaged"):
        read_table(path).collect()


def test_file_with_no_rows_is_refused(tmp_path):
    pyreadstat.write_dta(FRAME[["spend"]].head(0), tmp_path / "a.dta")
    with pytest.raises(UserError, match="no rows"):
        read_table(tmp_path / "a.dta")


def test_missing_library_names_extra(tmp_path, monkeypatch):
    pyreadstat.write_sav(FRAME, tmp_path / "a.sav")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(UserError, match=r"\[statistical\]"):
        read_table(tmp_path / "a.sav")
