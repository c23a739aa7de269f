"""SQLite, DuckDB and PostgreSQL as sources. PostgreSQL needs a server: see .ci/with-postgres."""

import datetime as dt
import hashlib
import os
import socket
import sqlite3
import subprocess
import sys
import traceback
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
import numpy as np
import polars as pl
import pytest
from adbc_driver_postgresql import dbapi
from support.cli import run_command
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd import UserError
from incrowd.io import cells
from incrowd.io.read import read_table, read_tables

_RNG = np.random.default_rng(0)
CUSTOMERS = pl.DataFrame(
    {
        "customer_id": np.arange(3000),
        "region": _RNG.choice(["north", "south", "Zürich"], 3000),
        "spend": _RNG.lognormal(3, 0.5, 3000).round(2),
        "age": _RNG.integers(18, 80, 3000),
    }
)
SUMMARY = {"epsilon": 5, "by": "region", "mean": "spend"}


class Database:
    """A database of a test's own. `location` is what a user would pass as the data."""

    def __init__(self, kind, location):
        self.kind, self.location = kind, str(location)

    def connect(self):
        if self.kind == "postgres":
            return dbapi.connect(self.location, autocommit=True)
        if self.kind == "sqlite":
            return sqlite3.connect(self.location, isolation_level=None)
        return duckdb.connect(self.location)

    def execute(self, *statements):
        with closing(self.connect()) as connection, closing(connection.cursor()) as cursor:
            for statement in statements:
                cursor.execute(statement)

    def execute_concurrently(self, *statements):
        """SQLite's file locks hold only between processes."""
        if self.kind != "sqlite":
            return self.execute(*statements)
        command = [sys.executable, "-m", "sqlite3", self.location]
        return [subprocess.run([*command, statement], check=True) for statement in statements]

    def write_table(self, name, frame):
        types = {pl.Int64: "bigint", pl.Float64: "double precision", pl.String: "text"}
        columns = ", ".join(f"{quote(c.name)} {types[type(c.dtype)]}" for c in frame)
        rows = ", ".join(f"({', '.join(map(format_literal, row))})" for row in frame.rows())
        self.execute(
            f"CREATE TABLE {quote(name)} ({columns})", f"INSERT INTO {quote(name)} VALUES {rows}"
        )


def quote(name):
    return '"' + name.replace('"', '""') + '"'


def format_literal(value):
    return "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"


@pytest.fixture
def create_postgres():
    if not (url := os.environ.get("INCROWD_TEST_POSTGRES")):
        pytest.skip("needs a PostgreSQL server in INCROWD_TEST_POSTGRES; see .ci/with-postgres")
    server, name = Database("postgres", url), f"test_{uuid.uuid4().hex}"

    def create(encoding="UTF8"):
        server.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        return Database("postgres", urlsplit(url)._replace(path=f"/{name}").geturl())

    yield create
    server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture
def postgres(create_postgres):
    return create_postgres()


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def database(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return Database(request.param, tmp_path / "shop #1 %41.db")


def read_texts(location, table="t"):
    frame = read_table(location, table=table).collect()
    return {column.name: cells.parse_texts(column).to_list() for column in frame}


def count_jobs(ledger_path):
    if not ledger_path.exists():
        return 0
    with closing(sqlite3.connect(ledger_path)) as connection:
        return connection.execute("SELECT count(*) FROM jobs").fetchone()[0]


def test_summary_equals_that_of_frame(database):
    database.write_table("customers", CUSTOMERS)
    results = []
    for data, table in [(CUSTOMERS, None), (database.location, "customers")]:
        with seeded():
            results.append(incrowd.summarize(data, table=table, **SUMMARY).table)
    assert results[0].equals(results[1])


def test_commands_accept_table_option(tmp_path):
    database = Database("sqlite", tmp_path / "shop.db")
    database.write_table("customers", CUSTOMERS.head(1000))
    database.write_table("other", CUSTOMERS.head(5))
    source = [database.location, "--table", "customers"]
    assert "[columns.region]" in run_command(["schema", *source])
    run_command(["mask", *source, "--method", "swap", "--out", str(tmp_path / "masked.parquet")])
    masked = pl.read_parquet(tmp_path / "masked.parquet")
    assert masked["age"].sort().equals(CUSTOMERS["age"].head(1000).sort())
    with seeded():
        fit = run_command(["regress", *source, "--epsilon", "50", "--model", "spend ~ age"])
    assert "age" in fit


def test_names_are_quoted_as_identifiers(database):
    name, column = "a\"; DROP TABLE kept; --'s, list", 'town" FROM kept; --'
    database.write_table(name, pl.DataFrame({"id": [1], column: ["Oslo"], "select": ["x"]}))
    database.write_table("kept", pl.DataFrame({"id": [7]}))
    assert read_texts(database.location, name) == {"id": ["1"], column: ["Oslo"], "select": ["x"]}
    with pytest.raises(UserError, match="no such table"):
        read_table(database.location, table="kept; DROP TABLE kept")
    assert read_texts(database.location, "KEPT") == {"id": ["7"]}


def test_table_is_chosen_by_name(database):
    database.write_table("customers", CUSTOMERS.head(3))
    assert read_table(database.location).name == "customers"
    database.write_table("orders", CUSTOMERS.head(2))
    database.execute("CREATE VIEW nobody AS SELECT * FROM orders WHERE age < 0")
    assert list(read_tables(database.location, table="orders, customers")) == [
        "orders",
        "customers",
    ]
    assert read_tables(database.location, table="orders,nobody")["nobody"].collect().is_empty()
    for table, message in [
        (None, "`table=`.*customers, nobody, orders"),
        ("order", "Did you mean 'orders'"),
        ("nobody", "no rows"),
        (["orders", "customers"], "reads one table"),
    ]:
        with pytest.raises(UserError, match=message):
            read_table(database.location, table=table)


def test_unselected_columns_are_not_read(database, tmp_path):
    database.write_table("stored", CUSTOMERS)
    failure = "abs(-9223372036854775807 - 1 + 0 * age)"  # it overflows in every dialect
    database.execute(f"CREATE VIEW t AS SELECT *, {failure} AS notes FROM stored")
    options = {"table": "t", "drop": "notes"}
    with seeded():
        summary = incrowd.summarize(database.location, table="t", **SUMMARY)
    assert {"north", "south", "Zürich"} <= set(summary.table["region"])
    assert incrowd.mask(database.location, method="swap", **options).data.height == 3000
    with pytest.raises(UserError, match="query failed"):
        read_table(database.location, table="t").collect()


@pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
def test_tables_share_one_snapshot(database):
    if database.kind == "sqlite":
        database.execute("PRAGMA journal_mode = WAL")
    database.write_table("customers", CUSTOMERS.head(3))
    database.write_table("orders", CUSTOMERS.head(2))
    tables = read_tables(database.location, table=["customers", "orders"])
    assert tables["customers"].select(["age"]).collect().height == 3
    database.execute_concurrently("DELETE FROM customers", "INSERT INTO orders (age) VALUES (1)")
    assert [table.collect().height for table in tables.values()] == [3, 2]
    assert read_table(database.location, table="orders").collect().height == 3


@pytest.mark.parametrize("database", ["sqlite", "duckdb"], indirect=True)
def test_file_is_unchanged_and_released(database, tmp_path):
    database.write_table("customers", CUSTOMERS)
    hash_files = lambda: {p: hashlib.sha256(p.read_bytes()).digest() for p in tmp_path.iterdir()}  # noqa: E731
    before = hash_files()
    with seeded():
        incrowd.summarize(database.location, **SUMMARY)
    with pytest.raises(UserError, match="destroy the input"):
        incrowd.schema(database.location, database.location, force=True)
    assert hash_files() == before
    database.execute("DROP TABLE customers")  # it would fail if the snapshot were still open


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_sqlite_cell_of_other_type_changes_no_other_cell(tmp_path, encoding):
    database = Database("sqlite", tmp_path / "a.db")
    database.execute(
        f"PRAGMA encoding = '{encoding}'",
        "CREATE TABLE t (id integer, amount real)",
        "INSERT INTO t VALUES " + ", ".join(["(NULL, NULL)"] * 2000),  # past the driver's sample
        "INSERT INTO t VALUES (9007199254740993, 0.1), ('Zürich', 0.1 + 0.2), (x'00ff', 1e999)",
        "INSERT INTO t VALUES (CAST(x'00d8' AS text), 'free')",
    )
    texts = read_texts(database.location)
    assert texts["id"][1999:2003] == [None, "9007199254740993", "Zürich", "00ff"]
    assert "\ufffd" in texts["id"][-1]
    assert [float(text) for text in texts["amount"][2000:2003]] == [0.1, 0.1 + 0.2, np.inf]


def test_hostile_sqlite_row_does_not_leak(tmp_path):
    def summarize(frame):
        (path := tmp_path / "shop.db").unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE t (customer_id integer, region, spend real, age int)")
            connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", frame.rows())
        return released(incrowd.summarize(path, **SUMMARY))

    assert_private(summarize, CUSTOMERS, *hostile_neighbours(CUSTOMERS, "customer_id", 500))


def test_duckdb_types_are_converted(tmp_path):
    expected = {
        "'infinity'::timestamp_s": None,
        "'-infinity'::date": None,
        "'2024-02-03 04:05:06+02'::timestamptz": "2024-02-03 02:05:06+00:00",
        "interval 2 hour": "7200",
        f"{2**128 - 1}::uhugeint": str(2**128 - 1),
        "1.50::decimal(10, 2)": "1.5",
        "'b'::enum('a', 'b')": "b",
        "[1, 2]": None,
        "union_value(a := 1)": None,
        "{'town': 'Oslo'}": "Oslo",
    }
    query = "SELECT " + ", ".join(f"{value} AS type_{'x' * n}" for n, value in enumerate(expected))
    database = Database("duckdb", tmp_path / "a.duckdb")
    database.execute(f"CREATE TABLE t AS {query}")
    for texts in (read_texts(database.location), read_texts(duckdb.sql(query), None)):
        assert [column[0] for column in texts.values()] == list(expected.values())


def test_duckdb_view_cannot_read_other_files(tmp_path):
    CUSTOMERS.write_parquet(tmp_path / "other.parquet")
    database = Database("duckdb", tmp_path / "a.duckdb")
    database.execute(f"CREATE VIEW t AS FROM '{tmp_path / 'other.parquet'}'")
    with pytest.raises(UserError, match="reads outside the file"):
        read_table(database.location)


@pytest.mark.parametrize("database", ["sqlite", "duckdb"], indirect=True)
def test_damaged_file_is_refused(database, tmp_path, ledger_path):
    database.write_table("customers", CUSTOMERS)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:6000])
    with pytest.raises(UserError, match="Cannot read"):
        incrowd.summarize(path, **SUMMARY)
    assert count_jobs(ledger_path) == 0


def test_missing_driver_names_extra(tmp_path, monkeypatch):
    Database("sqlite", tmp_path / "a.db").write_table("t", CUSTOMERS.head(1))
    monkeypatch.setitem(sys.modules, "adbc_driver_sqlite", None)
    with pytest.raises(UserError, match=r"\[database\]"):
        read_table(tmp_path / "a.db")


def test_spark_engine_refuses_database(tmp_path):
    Database("sqlite", tmp_path / "a.db").write_table("t", CUSTOMERS.head(1))
    with pytest.raises(UserError, match="executors cannot read a database"):
        incrowd.summarize(tmp_path / "a.db", engine="spark", **SUMMARY)


def test_postgres_types_are_converted(postgres):
    expected = {
        "12345678901234567890.123456789": "12345678901234567890.123456789",
        "'NaN'::numeric": None,
        "'infinity'::date": None,
        "'5874897-01-01'::date": None,
        "'0044-03-15 BC'::date": None,
        "'294276-01-01'::timestamp": None,
        "'2024-02-03 04:05:06+02'::timestamptz": "2024-02-03 02:05:06+00:00",
        "'2024-02-03'::birthday": "2024-02-03",
        "'14:05+02'::timetz": "14:05:00",
        "'1 day 2 hours'::interval": "93600",
        "1234.5::money": "1234.50",
        "'calm'::mood": "calm",
        "'a'::char(3)": "a",
        "'\\x00ff'::bytea": "00ff",
        "ARRAY[[1], [2]]": None,
        "point(1, 2)": "(1,2)",
        "0.1::float4": "0.1",
        "true": "true",
    }
    columns = ", ".join(f"{value} AS type_{'x' * n}" for n, value in enumerate(expected))
    postgres.execute(
        "CREATE TYPE mood AS ENUM ('calm')",
        "CREATE DOMAIN birthday AS date",
        "CREATE SCHEMA sales",
        f"CREATE TABLE sales.t AS SELECT {columns}",
    )
    texts = read_texts(postgres.location, "sales.t")
    assert [column[0] for column in texts.values()] == list(expected.values())
    assert dt.date(2024, 2, 3) in read_table(postgres.location).collect().row(0)


@pytest.mark.parametrize(
    ("encoding", "town"), [("WIN1252", "ü\ufffd"), ("SQL_ASCII", "\ufffd" * 2)]
)
def test_postgres_invalid_byte_affects_its_cell_alone(create_postgres, encoding, town):
    database = create_postgres(encoding)
    database.execute(
        "CREATE TABLE t (town text)",
        f"INSERT INTO t VALUES ('Oslo'), (convert_from('\\xfc81', '{encoding}'))",
    )
    assert read_texts(database.location) == {"town": ["Oslo", town]}


def test_postgres_connection_is_read_only(postgres):
    postgres.execute("CREATE SEQUENCE s", "CREATE VIEW t AS SELECT nextval('s') AS id")
    with pytest.raises(UserError, match="Cannot read"):
        read_table(postgres.location, table="t").collect()
    postgres.execute("CREATE VIEW state AS SELECT is_called FROM s")
    assert read_texts(postgres.location, "state") == {"is_called": ["false"]}


def test_lost_connection_leaves_no_output_and_no_charge(postgres, tmp_path, ledger_path):
    postgres.execute("""
        CREATE VIEW t AS SELECT n AS customer_id, md5((n % 3)::text) AS region,
            CASE WHEN n = 500000 THEN pg_terminate_backend(pg_backend_pid())::int ELSE n END AS age
        FROM generate_series(1, 600000) n
    """)
    with pytest.raises(UserError, match="connection was lost"):
        incrowd.share(postgres.location, tmp_path / "out", epsilon=1)
    assert list(tmp_path.iterdir()) == []
    assert count_jobs(ledger_path) == 0


def test_password_reaches_no_output(postgres, tmp_path, ledger_path):
    postgres.write_table("stored", CUSTOMERS.head(1500).drop("spend"))
    postgres.execute("CREATE VIEW t AS SELECT *, 1 / (0 * age) AS notes FROM stored")
    options = ["--table", "t", "--epsilon", "5", "--drop", "notes", "--json"]
    with seeded():
        printed = run_command(["share", postgres.location, *options, "--out", f"{tmp_path}/out"])
    assert "could not be made" not in (tmp_path / "out.internal/report.html").read_text()
    files = [path for path in [*tmp_path.rglob("*"), ledger_path] if path.is_file()]
    password = urlsplit(postgres.location).password.encode()
    assert len(files) > 5
    assert not any(
        password in content for content in [printed.encode(), *map(Path.read_bytes, files)]
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("postgresql://postgres:hunter2@{address}{path}", "password was rejected"),
        ("postgres://{address}{path}?user=postgres&password=hunter2", "password was rejected"),
        ("postgresql://postgres:hunter2%zz@{address}{path}", "URL is not valid"),
        ("postgresql+psycopg://postgres:{password}@{address}/absent", "no database of that name"),
        ("postgresql://postgres:{password}@{address}{path}", "no such table"),
    ],
)
def test_bad_url_costs_nothing_and_hides_password(postgres, ledger_path, template, message):
    parts = urlsplit(postgres.location)
    address = f"{parts.hostname}:{parts.port}"
    url = template.format(address=address, path=parts.path, password=parts.password)
    with pytest.raises(UserError, match=message) as error:
        incrowd.summarize(url, table="customers", **SUMMARY)
    text = "".join(traceback.format_exception(error.value))
    assert "hunter2" not in text
    assert parts.password not in text
    assert count_jobs(ledger_path) == 0


@pytest.fixture
def closed_address():
    """A port of the test's own, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("postgresql://ann:hunter2@{}/shop", "No server answers"),
        ("postgresql://ann:p@hunter2@{}/shop", "write @ as %40"),
        ("postgresql://ann:hunter2/x@{}/shop", "write @ as %40"),
        ("mysql://ann:hunter2@{}/shop", "mysql:// URL"),
        ("postgresql:/ann:hunter2@{}/shop", "no file"),
        ("jdbc:postgresql://{}/shop?password=hunter2", "no file"),
        ("host={} password='a hunter2'", "no file"),
    ],
)
def test_unusable_url_hides_password(closed_address, template, message):
    with pytest.raises(UserError, match=message) as error:
        incrowd.schema(template.format(closed_address))
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_usage_error_hides_password(closed_address):
    arguments = ["ledger", "--bogus", f"postgresql://ann:hunter2@{closed_address}/shop"]
    process = subprocess.run(
        [sys.executable, "-m", "incrowd", *arguments], capture_output=True, text=True
    )
    assert process.returncode == 2
    assert "postgresql://ann:***@" in process.stderr
