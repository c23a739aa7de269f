"""`share` on the shared suite of eleven tables, or beside AIM on four of them.

    suite.py [--epsilon 1,3,10] [--runs 3] [TABLE ...]
    suite.py --aim PYTHON [TABLE ...]

PYTHON is the interpreter of an environment with dpmm 0.1.9, which needs Python below 3.12.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import load_shared, print_table, yardstick

import incrowd

yardstick()  # which the scorer imports
scorer = load_shared("suite")
AIM_TABLES = ("churn", "telco", "adult", "bank")
AIM_BINS, DELTA = 16, 1e-9


def print_results(results):
    print_table(results.sort_index(level=0, sort_remaining=False).reset_index().to_dict("records"))
    print_table(results.groupby(level=0).mean().reset_index().to_dict("records"))


def declare_schema(train):
    """The facts that AIM gets at no cost: kinds, bounds and categories."""
    columns = {}
    for name, column in train.items():
        known = column.dropna()
        if pd.api.types.is_bool_dtype(column):
            columns[name] = {"kind": "boolean"}
        elif pd.api.types.is_numeric_dtype(column):
            kind = "integer" if (known % 1 == 0).all() else "number"
            columns[name] = {"kind": kind, "min": known.min().item(), "max": known.max().item()}
        else:
            columns[name] = {"values": sorted(known.unique())}
        columns[name]["missing"] = len(known) < len(column)
    return {"columns": columns}


def encode_for_aim(column):
    """Categories as they are; numbers in exact quantile bins, with the commonest value apart."""
    if not pd.api.types.is_numeric_dtype(column) or column.nunique() <= AIM_BINS:
        return pd.factorize(column, use_na_sentinel=False)[0]
    values, mode = np.sort(column.dropna()), column.mode()[0]
    quantiles = np.arange(AIM_BINS - 2) / (AIM_BINS - 2)
    starts = np.quantile(values[values != mode], quantiles, method="lower")
    starts = np.unique([*starts, mode, *values[values > mode][:1]])
    codes = np.where(column.isna(), len(starts) + 1, np.searchsorted(starts, column, "right"))
    return np.unique(codes, return_inverse=True)[1]


def run_aim(python, train, epsilon, delta=DELTA):
    """AIM's rows and its seconds. Each cell gets a real value from its bin, at no privacy cost."""
    codes = pd.DataFrame({name: encode_for_aim(column) for name, column in train.items()})
    with tempfile.TemporaryDirectory() as directory:
        source, destination = Path(directory, "codes.csv"), Path(directory, "synthetic.csv")
        codes.to_csv(source, index=False)
        script = Path(__file__).with_name("share_aim.py")
        arguments = [python, script, source, destination, str(epsilon), str(delta)]
        seconds = float(subprocess.check_output(arguments, text=True).split()[-1])
        sampled = pd.read_csv(destination)
    rng, columns = np.random.default_rng(0), {}
    for name, column in train.items():
        order, counts = np.argsort(codes[name].to_numpy()), np.bincount(codes[name])
        ends = np.cumsum(counts)[sampled[name]]
        columns[name] = column.to_numpy()[order[rng.integers(ends - counts[sampled[name]], ends)]]
    return pd.DataFrame(columns), seconds


def compare_with_aim(python, names, epsilon, run_count):
    rows = []
    for name in names:
        load, target = scorer.TABLES[name]
        train, test = scorer.split(load())
        options = {"target": [target], "schema": declare_schema(train), "delta": DELTA}
        for method in ["incrowd"] * run_count + ["AIM"]:
            if method == "AIM":
                synthetic, seconds = run_aim(python, train, epsilon)
            else:
                start = time.process_time()
                release = incrowd.share(train, epsilon=epsilon, one_row_per_person=True, **options)
                synthetic, seconds = release.data, time.process_time() - start
            metrics = scorer.score_release(train, test, synthetic, target)
            rows.append({"method": method, "table": name, **metrics, "seconds": seconds})
    return pd.DataFrame(rows).groupby(["method", "table"], sort=False).median()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", choices=scorer.TABLES)
    parser.add_argument("--epsilon", help="1,3,10 by default, or 1 with --aim")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--aim", metavar="PYTHON")
    args = parser.parse_args()
    epsilons = [float(e) for e in (args.epsilon or ("1" if args.aim else "1,3,10")).split(",")]
    if args.aim:
        for epsilon in epsilons:
            print_results(compare_with_aim(args.aim, args.tables or AIM_TABLES, epsilon, args.runs))
    else:
        tables = {name: scorer.TABLES[name] for name in args.tables or scorer.TABLES}
        print_results(scorer.run_suite(tables, epsilons, args.runs))


if __name__ == "__main__":
    main()
