"""Mondrian's speed and loss, beside anonypy's: `python benchmarks/masks.py speed|accuracy`."""

import subprocess
import sys

import numpy as np
import polars as pl
from common import DATA, peer_python, print_table, timed

import incrowd

BANK = DATA / "bank-full.csv"
QUASI_IDENTIFIERS = ["age", "job", "marital", "education", "balance"]
ANONYPY = f"""
import sys, time, pandas
from anonypy.mondrian import Mondrian
names = {QUASI_IDENTIFIERS}
bank = pandas.read_csv(sys.argv[1], sep=";").astype(dict.fromkeys(names[1:4], "category"))
start = time.perf_counter()
Mondrian(bank, names).partition(10)
print(time.perf_counter() - start)
"""


def run_mondrian(frame, k=10):
    return incrowd.mask(frame, method="mondrian", k=k)


def measure_speed():
    bank = pl.read_csv(BANK, separator=";", columns=QUASI_IDENTIFIERS)
    million = pl.DataFrame(np.random.default_rng(0).normal(size=(1_000_000, 3)))
    run_mondrian(bank)  # loads the compiled search
    python = peer_python("anonypy", "anonypy==0.2.1", "pandas<3")
    peer = float(subprocess.check_output([python, "-W", "ignore", "-c", ANONYPY, BANK]))
    cases = (("bank, five columns", bank, 0.2, peer), ("a million rows by three", million, 2, "–"))
    print_table(
        [
            {
                "Mondrian, k=10, verified": name,
                "Seconds": min(timed(run_mondrian, frame)[1] for _ in range(3)),
                "Target": target,
                "anonypy 0.2.1": seconds,
            }
            for name, frame, target, seconds in cases
        ]
    )


def measure_accuracy():
    bank = pl.read_csv(BANK, separator=";", columns=QUASI_IDENTIFIERS)
    results = {k: run_mondrian(bank, k) for k in (2, 10, 50)}
    print_table(
        [
            {
                "k": k,
                "Classes": result.classes.count,
                "Certainty penalty": f"{result.classes.certainty_penalty:.2%}",
                "L1 distance": result.l1_distance,
            }
            for k, result in results.items()
        ]
    )


if __name__ == "__main__":
    {"speed": measure_speed, "accuracy": measure_accuracy}[sys.argv[1]]()
