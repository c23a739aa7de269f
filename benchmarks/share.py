"""The default synthesizer on tables: `accuracy`, `speed`, or `peer PYTHON`.

`peer` takes ten minutes, beside AIM. PYTHON is an interpreter with dpmm 0.1.9, as in suite.py.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, ONE_CORE, command, print_table, timed, yardstick
from suite import run_aim

import incrowd

DELTA, RUNS = 1e-6, 5
FIGURES = ("tvd1", "tvd2", "z", "auc_logit", "auc_forest")
SCORER = yardstick()


def split(name):
    case = SCORER.CASES[name]
    return case, *SCORER.split(SCORER.load(case))


def accuracy():
    rows = []
    for name, epsilon, has_schema in (
        ("bank", 1, True),
        ("bank", 1, False),
        ("churn", 3, True),
        ("churn", 3, False),
    ):
        case, train, test = split(name)
        options = {"schema": DATA / f"{name}.schema.toml" if has_schema else None, "delta": DELTA}
        releases = (
            incrowd.share(
                train, epsilon=epsilon, target=case.outcome, one_row_per_person=True, **options
            )
            for _ in range(RUNS)
        )
        scores = pd.DataFrame(SCORER.score(train, test, one.data, case) for one in releases)
        medians = scores[list(FIGURES)].median().to_dict()
        rows.append({"case": name, "ε": epsilon, "schema": has_schema, **medians})
    print_table(rows)

    rows = []
    for file, names in (
        ("churn_raw.csv", ["Churn?", "Int'l Plan"]),
        ("marketing_campaign.csv", ["Response"]),
    ):
        releases = [
            incrowd.share(DATA / file, epsilon=1, one_row_per_person=True).data for _ in range(20)
        ]
        rows += [
            {
                "file": file,
                "column": name,
                "runs of 20 with both values": sum(r[name].n_unique() == 2 for r in releases),
            }
            for name in names
        ]
    print_table(rows)


def speed():
    with tempfile.TemporaryDirectory() as directory:
        train = Path(directory, "train.csv")
        split("bank")[1].to_csv(train, index=False)
        share = ["share", train, "--epsilon", 1, "--delta", DELTA, "--target", "y", "--force"]
        share += ["--one-row-per-person", "--out", Path(directory, "out")]
        command(*share)  # fills Numba's cache
        jobs = {
            "--help": ["--help"],
            "share --no-report --schema": [
                *share,
                "--no-report",
                "--schema",
                DATA / "bank.schema.toml",
            ],
            "share --no-report": [*share, "--no-report"],
            "share": share,
        }
        runs = {
            name: np.median([command(*line) for _ in range(3)], 0) for name, line in jobs.items()
        }
    print_table(
        [{"command": name, "seconds": s, "MB": round(mb)} for name, (s, mb) in runs.items()]
    )


def peer():
    """Fit and sample on one core. AIM gets 16 bins, and the real values within them, for free."""
    if any(os.environ.get(name) != value for name, value in ONE_CORE.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ONE_CORE)
    case, train, test = split("bank")
    options = {"epsilon": 1, "delta": DELTA, "target": "y", "schema": DATA / "bank.schema.toml"}
    ours = [
        timed(lambda: incrowd.share(train, one_row_per_person=True, **options).data)
        for _ in range(4)
    ][1:]
    aim = run_aim(sys.argv[2], train, 1, DELTA)
    results = {"incrowd": sorted(ours, key=lambda run: run[1])[1], "AIM (dpmm 0.1.9)": aim}
    print_table(
        [
            {"method": name, "seconds": seconds, **{f: scores[f] for f in FIGURES}}
            for name, (rows, seconds) in results.items()
            for scores in [SCORER.score(train, test, rows, case)]
        ]
    )


if __name__ == "__main__":
    {"accuracy": accuracy, "speed": speed, "peer": peer}[sys.argv[1]]()
