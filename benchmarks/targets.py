"""Whole processes, each beside a reference that does the least such a job could do.

    python benchmarks/targets.py --baseline ../incrowd-0.1.0     every job; about half an hour
    python benchmarks/targets.py --rows 1000000 --only summarize --runs 5

Each figure is the median of the runs, which alternate between the programs. Every program first
runs on a small table, so that Numba's cache is warm. `--baseline` is an older checkout.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from common import DATA, ROOT, measure_process, print_table
from scale import DIRECTORY, OUT, TEN_MILLION, write_customers, write_simulation

import incrowd
from incrowd.io.write import write_table

WARM_UP_ROWS = 300_000  # enough for the kernels that only large tables use
ADULT = DATA / "adult.csv.gz"
GROUPED = ("age", "education", "sex", "hours", "race")
UNIT_FLAG = "--one-row-per-person"


@dataclass(frozen=True)
class Job:
    label: str
    make_input: Callable[[int], Path]  # from the number of rows
    arguments: Sequence[object]  # of the command; the input comes after the first
    target: str
    reference: str = ""  # a Python program, which finds the input in `path` and may write `out`
    row_fraction: float = 1.0  # of `--rows`
    has_baseline: bool = True  # False if an older release cannot run it


@cache
def write_adult(rows, shuffles_weight=False):
    """Resampled rows repeat, which the engine exploits. Shuffling one column makes them differ."""
    adult = pl.from_pandas(pd.read_csv(ADULT, skipinitialspace=True))
    path = Path(DIRECTORY.name) / f"adult-{rows}-{shuffles_weight}.parquet"

    def draw_batch(start):
        batch = adult.sample(min(250_000, rows - start), with_replacement=True, seed=start)
        return batch.with_columns(pl.col("fnlwgt").shuffle(start)) if shuffles_weight else batch

    write_table(map(draw_batch, range(0, rows, 250_000)), path)
    return path


@cache
def write_normal(rows, columns):
    """Columns in which no value repeats."""
    path, rng = Path(DIRECTORY.name) / f"normal-{rows}x{columns}.parquet", np.random.default_rng(0)
    pl.DataFrame(rng.normal(size=(rows, columns))).write_parquet(path)
    return path


@cache
def write_shop(rows):
    """Related tables with a customer for every ten rows; each has about twelve child rows."""
    path = Path(DIRECTORY.name) / f"shop-{rows}"
    incrowd.simulate("shop", path, people=rows // 10, format="parquet", seed=0)
    return path


SORT = "import pandas as pd; t = pd.read_parquet(path); t.sort_values(list(t)).to_parquet(out)"
COPY = "import polars as pl; pl.scan_parquet(path).sink_parquet(out)"
GROUP_BY = f"import polars as pl; pl.scan_parquet(path).group_by{GROUPED}.len().collect()"
PRIVATE = ("--epsilon", 1, UNIT_FLAG)
SHARE = ("share", *PRIVATE, "--out", OUT / "release")
SHARE_PARQUET = (*SHARE, "--no-report", "--format", "parquet")
REGRESS = ("regress", *PRIVATE, "--model")
LOG_COLUMNS = ("--person=person", "--time=time", "--channel=channel", "--conversion=conversion")
JOBS = [
    Job("share --no-report, large", write_adult, SHARE_PARQUET, "4 times, 1 GB", COPY),
    Job(
        "share --no-report, large, distinct rows",
        lambda rows: write_adult(rows, shuffles_weight=True),
        SHARE_PARQUET,
        "",
        COPY,
    ),
    Job(
        "share --no-report, related tables",
        write_shop,
        ("share", "--epsilon", 3, "--time", "order_time", "--no-report", "--out", OUT / "release"),
        "90 s, 3 GB",
        has_baseline=False,
    ),
    Job(
        "regress, large",
        write_adult,
        (*REGRESS, f"income ~ {' + '.join(GROUPED)}"),
        "4 times, 1 GB",
        GROUP_BY,
    ),
    Job(
        "regress, large, distinct rows",
        lambda rows: write_adult(rows, shuffles_weight=True),
        (*REGRESS, "income ~ age + fnlwgt + sex + hours + race"),
        "",
        GROUP_BY.replace("education", "fnlwgt"),
    ),
    Job(
        "attribute, large",
        lambda rows: write_simulation("journeys", rows),
        ("attribute", "--epsilon", 1, *LOG_COLUMNS),
        "8 s",
    ),
    Job(
        "mask --method mondrian, three columns",
        lambda rows: write_normal(rows, 3),
        ("mask", "--method", "mondrian", "--out", OUT / "masked.parquet"),
        "4 times",
        SORT,
        row_fraction=0.1,
    ),
    Job(
        "summarize, large",
        write_adult,
        ("summarize", *PRIVATE, "--by", "education,sex,race", "--mean", "age,hours"),
        "2 times",
        GROUP_BY,
    ),
    Job(
        "share --no-report, adult",
        lambda _: ADULT,
        (*SHARE, "--target", "income", "--no-report"),
        "2.5 s",
    ),
    Job("share, adult", lambda _: ADULT, (*SHARE, "--target", "income"), "6 s"),
    Job(
        "share --no-report, 100 columns",
        lambda rows: write_customers(rows, 100),
        SHARE_PARQUET,
        "120 s",
        COPY,
    ),
]


def make_environment(checkout):
    """An older checkout may be read-only, and may not read a newer ledger."""
    return {
        "PYTHONPATH": str(checkout / "src"),
        "NUMBA_CACHE_DIR": str(Path(DIRECTORY.name) / "numba"),
        "INCROWD_LEDGER": str(OUT / "ledger.sqlite"),
    }


@cache
def has_unit_flag(checkout):
    """Release 0.1.0 took each row for a person without being told."""
    line = [sys.executable, "-m", "incrowd", "share", "--help"]
    environment = os.environ | make_environment(checkout)
    return UNIT_FLAG in subprocess.check_output(line, env=environment, text=True)


def run_job(job, path, checkout):
    """The usage of `job` in `checkout`, or that of its reference if `checkout` is None."""
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    if checkout is None:
        program = f"import sys; path, out = sys.argv[1:]\n{job.reference}"
        return measure_process(["-c", program, path, OUT / "reference.parquet"])
    name, *options = (a for a in job.arguments if a != UNIT_FLAG or has_unit_flag(checkout))
    return measure_process(["-m", "incrowd", name, path, *options], make_environment(checkout))


def measure_job(job, rows, baseline, run_count):
    checkouts = {"current": ROOT} | ({"reference": None} if job.reference else {})
    checkouts |= {"baseline": baseline} if baseline and job.has_baseline else {}
    for checkout in checkouts.values():
        run_job(job, job.make_input(WARM_UP_ROWS), checkout)
    path = job.make_input(round(rows * job.row_fraction))
    runs = [[run_job(job, path, c) for c in checkouts.values()] for _ in range(run_count)]
    medians = dict(zip(checkouts, np.median(runs, axis=0), strict=True))
    line = {"Job": job.label}
    for name in ("current", "reference", "baseline"):
        template = "{:.1f} s ({:.1f} s CPU), {:,.0f} MB"
        line[name.title()] = template.format(*medians[name]) if name in medians else ""
    ratio = f"{medians['current'][0] / medians['reference'][0]:.1f}" if job.reference else ""
    print(line, file=sys.stderr)
    return line | {"Times the reference": ratio, "Target": job.target}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=TEN_MILLION)
    parser.add_argument("--baseline", type=lambda path: Path(path).absolute())
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="jobs whose label has any text")
    given = parser.parse_args()
    jobs = [job for job in JOBS if any(text in job.label for text in given.only or [""])]
    print_table([measure_job(job, given.rows, given.baseline, given.runs) for job in jobs])
