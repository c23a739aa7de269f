"""The GAN's accuracy beside the default method's, and the time of a whole release."""

import sys
import tempfile

import pandas as pd
from common import DATA, command, print_table, yardstick

import incrowd

EPSILONS = {"churn": 3, "bank": 1}
RUNS = 5


def measure_accuracy():
    scorer, rows = yardstick(), []
    for name, epsilon in EPSILONS.items():
        case = scorer.CASES[name]
        train, test = scorer.split(scorer.load(case))
        options = {"epsilon": epsilon, "delta": 1e-6, "schema": DATA / f"{name}.schema.toml"}
        for method in sys.argv[2:] or ("gan", "marginal"):
            releases = (
                incrowd.share(train, method=method, one_row_per_person=True, **options)
                for _ in range(RUNS)
            )
            scores = pd.DataFrame(scorer.score(train, test, r.data, case) for r in releases)
            medians = scores.median().drop("tvd1").to_dict()
            rows.append({"case": name, "ε": epsilon, "method": method, **medians})
    print_table(rows)


def measure_speed():
    scorer = yardstick()
    with tempfile.TemporaryDirectory() as directory:
        scorer.split(scorer.load(scorer.CASES["churn"]))[0].to_csv(
            f"{directory}/a.csv", index=False
        )
        privacy = ("--epsilon", 3, "--delta", 1e-6, "--schema", DATA / "churn.schema.toml")
        out = ("--one-row-per-person", "--out", f"{directory}/release")
        seconds, _ = command("share", f"{directory}/a.csv", "--method", "gan", *privacy, *out)
    print_table([{"job": "churn at ε=3, with the report", "seconds": seconds}])


if __name__ == "__main__":
    {"accuracy": measure_accuracy, "speed": measure_speed}[sys.argv[1]]()
