"""`python benchmarks/calibration.py accuracy [RUNS]|speed`: what `share --model` keeps."""

import sys
import tempfile
from pathlib import Path

import common
import pandas as pd
import polars as pl

import incrowd
from incrowd.evaluation.estimators import average_mapd, compare_estimators
from incrowd.evaluation.panel import compute_autocorrelation
from incrowd.simulation.customers import FORMULA

DETAILING = "scripts ~ detailing + generalphys + specialist + mean_samples"


def compute_medians(label, runs):
    return {"Case": label, **pd.DataFrame(runs).median()}


def measure_table(name, epsilon, runs):
    yardstick = common.yardstick()
    case = yardstick.CASES[name]
    train, _ = yardstick.split(yardstick.load(case))
    real, schema = yardstick.logit(train, train, case), common.DATA / f"{name}.schema.toml"

    def run():
        release = incrowd.share(
            train,
            model=case.formula,
            epsilon=epsilon,
            delta=1e-6,
            schema=schema,
            one_row_per_person=True,
        )
        refit = yardstick.logit(train, release.data, case).params
        private = {c["term"]: c["estimate"] for c in release.certificate["model"]["coefficients"]}
        return yardstick.coefficient_errors(real, refit) | {
            "tvd2": yardstick.marginal_error(train, release.data, 2),
            "largest gap to the certificate": ((refit - pd.Series(private)) / real.bse).abs().max(),
        }

    return compute_medians(f"{name}, ε={epsilon}", [run() for _ in range(runs)])


def measure_panel(physicians, runs):
    real = pl.read_csv(common.DATA / "detailing.csv", infer_schema_length=None).drop(
        "lagged_scripts"
    )
    real = real.filter(pl.col("id").rank("dense") <= physicians)
    privacy = {"epsilon": 3, "delta": 1e-6, "schema": common.DATA / "detailing.schema.toml"}
    months = real["month"].unique().sort()

    def run():
        options = {"person": "id", "time": "month", "model": DETAILING, "family": "poisson"}
        release = incrowd.share(real, **options, **privacy).data
        compared = compare_estimators(real, release, DETAILING, "id")
        lags = {
            f"lag-1, {scope}": compute_autocorrelation(
                release, "id", months, "scripts", 1, scope == "within"
            )
            for scope in ("overall", "within")
        }
        return {n: e.mapd for n, e in compared.items()} | {"average": average_mapd(compared)} | lags

    return compute_medians(f"{physicians:,} physicians, ε=3", [run() for _ in range(runs)])


def accuracy(runs=20):
    common.print_table([measure_table("churn", 3, int(runs)), measure_table("bank", 1, int(runs))])
    common.print_table([measure_panel(physicians, int(runs) // 2) for physicians in (336, 1000)])


def speed():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "customers.parquet"
        incrowd.simulate("customers", data, people=1_000_000, seed=0)
        for options in (["--target", "churn"], ["--model", FORMULA]):
            common_options = [
                "--epsilon",
                1,
                "--one-row-per-person",
                "--no-report",
                "--force",
                "--out",
                Path(scratch) / "out",
            ]
            seconds, megabytes = common.command("share", data, *options, *common_options)
            rows.append(
                {"A million rows": f"`share {options[0]}`", "Seconds": seconds, "MB": megabytes}
            )
    common.print_table(rows)


if __name__ == "__main__":
    {"accuracy": accuracy, "speed": speed}[sys.argv[1]](*sys.argv[2:])
