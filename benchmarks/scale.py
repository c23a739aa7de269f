"""Time and memory as tables grow.

    python benchmarks/scale.py commands --rows 3000 100000 --columns 10 100 --only share regress
    python benchmarks/scale.py spark       each job's passes, and what Spark adds to them
    python benchmarks/scale.py speed       a quick part of `commands`

The tables are made here, and no method was tuned on them.
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from common import command, print_table, timed

import incrowd
from incrowd.io.write import write_table

DIRECTORY = tempfile.TemporaryDirectory()
OUT = Path(DIRECTORY.name) / "out"
TEN_MILLION = 10_000_000
PLANS = ["basic", "plus", "family", "student", "business starter", "business premium", "legacy"]


def draw_customers(rows, columns, rng):
    """Flags, categories, counts, money, scores and dates that share three hidden traits."""
    traits = rng.normal(size=(3, rows))
    table = {}
    for number in range(columns):
        z = 0.7 * traits[number % 3] + 0.7 * rng.normal(size=rows)
        table[f"x{number}" if number else "left"] = [
            lambda z: (z > 0.6).astype(int),
            lambda z: np.exp(4 + z).round(2),
            lambda z: pl.Series(PLANS)[(3 + 1.3 * z).clip(0, 6).astype(int)],
            lambda z: (45 + 12 * z).clip(18, 95).astype(int),
            lambda z: pl.Series(["no", "yes"])[(z > 0).astype(int)],
            lambda z: rng.poisson(np.exp(z / 2)),
            lambda z: pl.Series((19_000 + 400 * z).astype(int)).cast(pl.Date),
            lambda z: (1 / (1 + np.exp(-z))).round(4),
        ][number % 8](z)
    return pl.DataFrame(table)


@cache
def write_customers(rows, columns, suffix="parquet", seed=0):
    path, rng = (
        Path(DIRECTORY.name) / f"{rows}x{columns}-{seed}.{suffix}",
        np.random.default_rng(seed),
    )
    sizes = [min(250_000, rows - start) for start in range(0, rows, 250_000)]
    write_table((draw_customers(size, columns, rng) for size in sizes), path)
    return path


@cache
def write_simulation(name, rows):
    """A simulated panel or event log of about `rows` rows."""
    path = Path(DIRECTORY.name) / f"{name}-{rows}.parquet"
    # A small panel has fewer weeks, or it would have too few people for a private job.
    periods = min(52, max(2, rows // 250)) if name == "panel" else 30
    sample = incrowd.simulate(name, people=1000, periods=periods, seed=0)
    people = math.ceil(1000 * rows / sample.rows)
    command("simulate", name, "--people", people, "--periods", periods, "--out", path)
    return path


@cache
def write_release(rows, columns):
    path = Path(DIRECTORY.name) / f"release-{rows}x{columns}"
    options = ("--epsilon", 3, "--one-row-per-person", "--no-report")
    command("share", write_customers(rows, columns), *options, "--out", path)
    return path


def list_cases(rows, columns):
    """For each line: the function, its arguments and its keywords. Inputs are made on demand."""
    data, private = (
        (lambda: write_customers(rows, columns)),
        {"epsilon": 3, "one_row_per_person": True},
    )
    shared = private | {"out": OUT / "release", "report": False, "target": "left"}
    model = "left ~ " + " + ".join(f"x{n}" for n in range(1, min(columns, 12)) if n != 6)
    masked = {"method": "mondrian", "columns": "x1,x2,x3", "k": 10, "out": OUT / "masked.parquet"}
    others = [lambda seed=seed: write_customers(rows, columns, seed=seed) for seed in (1, 2)]
    results = {
        "share --no-report": ("share", [data], shared),
        "share --no-report, CSV": (
            "share",
            [lambda: write_customers(rows, columns, "csv")],
            shared,
        ),
        "share": ("share", [data], shared | {"report": True}),
        "sample": ("sample", [lambda: write_release(rows, columns)], {"out": OUT / "more.parquet"}),
        "verify": ("verify", [lambda: write_release(rows, columns)], {}),
        "schema": ("schema", [data], {}),
        "regress": ("regress", [data], private | {"model": model}),
        "summarize": ("summarize", [data], private | {"by": "x2,x4", "mean": "left,x1"}),
        "mask": ("mask", [data], masked),
        "evaluate": (
            "evaluate",
            [data, others[0]],
            {"holdout": others[1], "target": "left", "out": OUT / "report"},
        ),
    }
    few = {"methods": "mondrian:10,swap:0.2,copula,marginal:3", "repeats": 1, "out": OUT / "all"}
    results["compare"] = ("compare", [data], few | {"target": "left"})
    results["audit"] = ("audit", [data], {"epsilon": 3, "method": "marginal", "trials": 5})
    if columns <= 16:  # these have columns of their own, or none
        results |= {
            "share --time": (
                "share",
                [lambda: write_simulation("panel", rows)],
                PANEL | {"out": OUT / "p"},
            ),
            "attribute": ("attribute", [lambda: write_simulation("journeys", rows)], JOURNEYS),
            "simulate": ("simulate", ["customers"], {"people": rows, "out": OUT / "c.parquet"}),
            "plan": ("plan", [], {"people": rows}),
            "ledger": ("ledger", [], {}),
        }
    return results


PANEL = {"epsilon": 10, "person": "physician", "time": "week", "report": False}
JOURNEYS = {"epsilon": 3, "person": "person", "time": "time", "channel": "channel"}
JOURNEYS |= {"conversion": "conversion"}


def prepare_case(case):
    name, arguments, keywords = case
    shutil.rmtree(OUT, ignore_errors=True)
    resolve = lambda value: value() if callable(value) else value  # noqa: E731
    return (
        name,
        [*map(resolve, arguments)],
        {key: resolve(value) for key, value in keywords.items()},
    )


def time_process(case):
    name, arguments, keywords = prepare_case(case)
    for key, value in keywords.items():
        flag = key.replace("_", "-")
        if value is False:
            arguments.append(f"--no-{flag}")
        elif value is not True:
            arguments += [f"--{flag}", value]
        elif key != "report":  # the default
            arguments.append(f"--{flag}")
    return command(name, *arguments)


def time_function(case, **more):
    name, arguments, keywords = prepare_case(case)
    return timed(getattr(incrowd, name), *arguments, **keywords, **more)[1]


def measure_commands(sizes, only):
    """A function is timed after a small call has loaded its libraries."""
    lines = defaultdict(dict)
    for rows, columns in sizes:
        for label, case in list_cases(rows, columns).items():
            if not only or label in only:
                seconds, megabytes = time_process(case)
                warm_up(label)
                lines[label][rows, columns] = seconds, time_function(case), megabytes
                print(label, rows, columns, *lines[label][rows, columns], file=sys.stderr)
    for width in dict.fromkeys(columns for _, columns in sizes):
        same_width = [size for size in sizes if size[1] == width]
        print_table(
            [
                format_line(label, results, same_width)
                for label, results in lines.items()
                if same_width[0] in results
            ]
        )


def format_seconds(seconds):
    return "<0.1" if seconds < 0.1 else f"{seconds:.1f}" if seconds < 9.95 else f"{seconds:.0f}"


def format_line(label, results, sizes):
    cells = {f"{n:,} × {w}": " / ".join(map(format_seconds, results[n, w][:2])) for n, w in sizes}
    tenfold = [
        results[n, width][way] / results[n // 10, width][way]
        for (n, width), way in product(sizes, (0, 1))
        if (n // 10, width) in sizes
    ]
    most = {"Peak MB": f"{max(results[size][2] for size in sizes):,.0f}"}
    return {"Command": label} | cells | most | {"Tenfold": f"{max(tenfold):.1f}" if tenfold else ""}


@cache
def warm_up(label):
    time_function(list_cases(3000, 10)[label])


def measure_spark(rows, only):
    """Both engines on the same cores, at two sizes: a fixed cost, and a cost for each row."""
    from pyspark.sql import SparkSession

    from incrowd.core.backends.local import LocalBackend

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false")
    quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"}
    session, start = timed(builder.config(map=quiet).getOrCreate)
    lines = []
    for label in ("share --no-report", "share --time", "regress", "summarize", "attribute"):
        small, large = (list_cases(size, 16)[label] for size in (20_000, rows))
        if only and small[0] not in only:
            continue
        time_function(small, engine="spark")
        with mock.patch.object(
            LocalBackend, "aggregate", autospec=True, side_effect=LocalBackend.aggregate
        ) as passes:
            time_function(large)
        line = {"command": label, "passes": passes.call_count}
        for engine in ("local", "spark"):
            fixed, whole = (time_function(case, engine=engine) for case in (small, large))
            line[f"{engine}: fixed (s)"] = fixed
            line[f"{engine}: s a million rows"] = (whole - fixed) / (rows - 20_000) * 1e6
        lines.append(
            line | {"rows to break even on 16 times the cores": format_break_even(line, start)}
        )
    session.stop()
    print(f"Starting a Spark session took {start:.1f} s.\n")
    print_table(lines)


def format_break_even(line, start):
    saved = line["local: s a million rows"] - line["spark: s a million rows"] / 16
    lost = start + line["spark: fixed (s)"] - line["local: fixed (s)"]
    return f"{lost / saved:,.0f} million" if saved > 0 else "never"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["commands", "spark", "speed"])
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--columns", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--only", nargs="+", metavar="COMMAND")
    given = parser.parse_args()
    if given.part == "commands":
        rows = given.rows or [3000, 100_000, 1_000_000, TEN_MILLION]
        measure_commands([(n, width) for width in given.columns for n in rows], given.only)
    elif given.part == "speed":
        measure_commands([(100_000, 10)], ["sample", "schema", "regress", "summarize", "attribute"])
    else:
        measure_spark(given.rows[0] if given.rows else 2_000_000, given.only)
