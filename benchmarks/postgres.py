"""A job on a PostgreSQL table, beside the same job on a CSV file and the driver's own fetch.

    .ci/with-postgres python benchmarks/postgres.py --rows 1000000 --runs 3

It creates a table in the database that INCROWD_TEST_POSTGRES names, and drops it. Jobs are whole
processes; the fetch is of the job's columns, in process. Each figure is the median of the runs.
"""

import argparse
import os
import shutil
import uuid

import numpy as np
import polars as pl
from adbc_driver_postgresql import dbapi
from common import command, print_table, timed
from scale import OUT, draw_customers

URL = os.environ["INCROWD_TEST_POSTGRES"]
TABLE = f"benchmark_{uuid.uuid4().hex}"
JOBS = {  # the arguments, and the columns that they need
    "summarize": (["--by", "x2,x4", "--mean", "x1"], "customer_id, x1, x2, x4"),
    "share": (["--no-report", "--format", "parquet", "--out", OUT / "release"], "*"),
}


def time_job(name, *source):
    shutil.rmtree(OUT / "release", ignore_errors=True)
    return command(name, *source, "--epsilon", 1, *JOBS[name][0])[0]


def fetch_rows(cursor, columns):
    cursor.execute(f"SELECT {columns} FROM {TABLE}")
    return cursor.fetch_arrow_table()


def measure_job(name, cursor, csv_path, run_count):
    def run_once():
        fetch_seconds = timed(fetch_rows, cursor, JOBS[name][1])[1]
        return time_job(name, URL, "--table", TABLE), time_job(name, csv_path), fetch_seconds

    run_once()
    postgres, csv, fetch = np.median([run_once() for _ in range(run_count)], axis=0)
    seconds = {"PostgreSQL (s)": postgres, "CSV (s)": csv, "Fetch (s)": fetch}
    return {"Job": name} | seconds | {"Less the fetch, times CSV": (postgres - fetch) / csv}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    rows = draw_customers(given.rows, 10, np.random.default_rng(0))
    rows = rows.with_columns(customer_id=pl.int_range(pl.len()))
    OUT.mkdir()
    rows.write_csv(csv_path := OUT / "customers.csv")
    with dbapi.connect(URL, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest(TABLE, rows.to_arrow())
        try:
            cursor.execute(f"ALTER TABLE {TABLE} ALTER x1 TYPE numeric(12, 2)")  # as money is kept
            print_table([measure_job(name, cursor, csv_path, given.runs) for name in JOBS])
        finally:
            cursor.execute(f"DROP TABLE {TABLE}")
