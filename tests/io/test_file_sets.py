"""Directories, globs, pipes and Arrow streams."""

import gzip
import io
import os
import sys
import threading

import duckdb
import polars as pl
import pyarrow as pa
import pytest
from support.cli import run_command
from support.noise import seeded

import incrowd
from incrowd import UserError
from incrowd.io.read import read_table, read_tables
from incrowd.io.write import write_table

FRAME = pl.DataFrame(
    {"age": [str(20 + n % 50) for n in range(900)], "town": ["Oslo", "Köln"] * 450}
)


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


def test_parts_are_matched_by_column_name(tmp_path):
    write_files(
        tmp_path,
        {
            "april.csv": FRAME[:300].write_csv().encode("cp1252"),
            "june.csv.gz": gzip.compress(FRAME[300:600, ["town", "age"]].write_csv().encode()),
            "march.csv": "age,town\n",
            "may.csv": f"Customers,\n\n{FRAME[600:].write_csv()}",
            "README.txt": "Monthly exports",
            "_SUCCESS": "",
            ".~lock.may.csv": "ann",
        },
    )
    for source in (tmp_path, tmp_path / "[a-z]*.csv*", sorted(tmp_path.glob("[a-z]*.csv*"))):
        assert read_table(source).collect().equals(FRAME)
    assert read_table(tmp_path).select(["town"]).collect().equals(FRAME[["town"]])


def test_partition_directories_give_columns(tmp_path):
    contents = {"shop=a%20b/part-0.csv": "age\n1\n", "shop=a%20b/part-1.csv": ""}
    write_files(tmp_path, contents | {"shop=007/part-0.csv": "age\n2\n"})
    assert read_table(tmp_path).collect().rows() == [("2", "007"), ("1", "a b")]
    assert read_table(tmp_path).select(["shop"]).collect().rows() == [("007",), ("a b",)]


def test_person_is_one_across_parts(tmp_path):
    rows = FRAME.with_row_index("customer_id")
    write_files(tmp_path, {"a.csv": rows.write_csv(), "b.csv": rows.write_csv()})
    results = []
    for data in (tmp_path, pl.concat([rows, rows])):
        with seeded():
            results.append(incrowd.summarize(data, epsilon=5, mean="age").table)
    assert results[0].equals(results[1])


def test_files_with_different_columns_are_related_tables(tmp_path):
    orders = "order_id,customer_id\n1,1\n"
    write_files(tmp_path, {"orders_2023.csv": orders, "orders_2024.csv": orders})
    pl.DataFrame({"customer_id": [1]}).write_parquet(tmp_path / "customers.parquet")
    write_files(tmp_path, {"release/data.csv": "age\n1\n", "release/certificate.json": "{}"})
    heights = {name: table.collect().height for name, table in read_tables(tmp_path).items()}
    assert heights == {"customers": 1, "orders": 2}
    assert read_table(tmp_path, table="orders_2024").collect().height == 1
    with pytest.raises(UserError, match=r"`table=`.*customers, orders"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"sales_1.csv": "age,town\n1,a\n", "sales_2.csv": "age\n1\n"}, "only one has 'town'"),
        ({"a.csv": "age\n1\n", "b.csv": "age\n1\n", "c.csv": "age,town\n1,a\n"}, "c.csv differ"),
        ({"a.csv": "age,town\n1,a\n", "b.csv": "age;town\n1;a\n"}, "separator"),
        ({"a1.csv": "age,town\n1,a\n", "a2.csv": "7,ann@example.com\n"}, "a2.csv.*no header"),
        ({"a1.csv": "age,town\n", "a2.csv": "age,town\n"}, "no rows"),
    ],
)
def test_mismatched_parts_are_refused(tmp_path, contents, message):
    write_files(tmp_path, contents)
    with pytest.raises(UserError, match=message):
        read_tables(tmp_path)


def test_command_accepts_expanded_glob_and_keeps_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"a.csv": FRAME.write_csv(), "b.csv": FRAME.write_csv()})
    for source in ("a.csv b.csv", "*.csv", "."):
        with pytest.raises(UserError, match="destroy the input"):
            run_command(f"mask {source} --method swap --out b.csv --force")
    for source in ("*.csv", "a.csv b.csv"):
        run_command(f"mask {source} --method swap --out masked.parquet --force")
        assert pl.read_parquet("masked.parquet").height == 1800


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "xlsx", "jsonl"])
def test_standard_input_is_read_like_file(tmp_path, monkeypatch, suffix):
    write_table(FRAME, path := tmp_path / f"a.{suffix}")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    table = read_table("-")
    assert table.collect().equals(FRAME)
    assert table.collect().equals(FRAME)
    with pytest.raises(UserError, match=r"standard input.*empty"):
        read_table("-")
    table.close()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_text, args=[FRAME.write_csv(), "utf-8"])
    writer.start()
    table = read_table(path)
    writer.join()
    assert table.collect().equals(FRAME)
    table.close()


def make_stream(frame, error=None):
    def generate_batches():
        yield from frame.to_arrow().to_batches(100)
        if error:
            raise error

    return pa.RecordBatchReader.from_batches(frame.to_arrow().schema, generate_batches())


def test_stream_and_relation_equal_frame():
    results, rows = [], FRAME.to_arrow()
    for data in (FRAME, make_stream(FRAME), duckdb.from_arrow(rows), rows.to_batches()[0]):
        with seeded():
            result = incrowd.summarize(data, epsilon=5, mean="age", one_row_per_person=True)
        results.append(pl.DataFrame(result.table))
    assert all(result.equals(results[0]) for result in results)


def test_relation_is_evaluated_once():
    table = read_table(duckdb.sql("SELECT random() AS amount, 1 AS age FROM range(100000)"))
    assert table.select(["amount"]).collect().equals(table.collect()[["amount"]])


def test_failing_stream_quotes_no_cell():
    relation = duckdb.sql("SELECT CAST(name AS int) AS age FROM (VALUES ('Zebulon')) t(name)")
    for data in (make_stream(FRAME, ValueError("Zebulon")), relation):
        with pytest.raises(UserError, match="failed") as error:
            read_table(data)
        assert "Zebulon" not in str(error.value)


def test_arrow_types_that_polars_lacks_are_read():
    columns = {
        "wait": pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
        "type": pa.array(["{}"], pa.json_()),
    }
    table = pa.table(columns)
    for data in (table, table.to_reader()):
        assert read_table(data).collect().rows() == [(None, "{}")]


def test_table_option_needs_several_tables():
    assert list(read_tables({"a": FRAME, "b": FRAME}, table="b")) == ["b"]
    with pytest.raises(UserError, match="single table"):
        read_table(FRAME, table="customers")
