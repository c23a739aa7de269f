"""The reports: `python benchmarks/report.py speed` or `accuracy`."""

import sys
import tempfile
from pathlib import Path

import common
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.formula.api as smf

import incrowd
from incrowd.evaluation.dynamics import compare_dynamics
from incrowd.evaluation.estimators import compare_estimators

PANEL_MODEL = "scripts ~ detailing + generalphys + specialist + mean_samples"


def load_split(name):
    scorer = common.yardstick()
    return scorer.CASES[name], *scorer.split(scorer.load(scorer.CASES[name]))


def measure_speed():
    _, train, test = load_split("bank")
    with tempfile.TemporaryDirectory() as directory:
        real, holdout, out = (Path(directory, name) for name in ("train.csv", "test.csv", "out"))
        train.to_csv(real, index=False)
        test.to_csv(holdout, index=False)
        share = ("share", real, "--epsilon", 1, "--delta", 1e-6, "--target", "y", "--out", out)
        share += ("--one-row-per-person",)
        evaluate = ("evaluate", real, out / "data.csv", "--holdout", holdout, "--target", "y")
        common.command(*share)  # fills Numba's cache
        lines = {
            "share bank, with its report": (*share, "--force"),
            "evaluate bank": (*evaluate, "--cost", 5, "--value", 40),
        }
        common.print_table(
            [
                {"Whole process": name, "Seconds": seconds, "MB": round(megabytes)}
                for name, line in lines.items()
                for seconds, megabytes in [common.command(*line)]
            ]
        )


def compare_with_scorer():
    """The report's figures beside the independent scorer's, for the same synthetic table."""
    for name, epsilon in (("bank", 1), ("churn", 3)):
        case, train, test = load_split(name)
        schema = common.DATA / f"{name}.schema.toml"
        synthetic = incrowd.share(
            train, epsilon=epsilon, target=case.outcome, schema=schema, one_row_per_person=True
        ).data
        report = incrowd.evaluate(train, synthetic, holdout=test, target=case.outcome).report
        scored = common.yardstick().score(train, test, synthetic, case)
        actual = {
            "tvd1": report["columns"]["tvd1"],
            "tvd2": report["pairs"]["tvd2"],
            "auc_forest": report["prediction"][0]["protected"]["forest"]["auc"],
        }
        for figure, value in actual.items():
            yield {"Table": name, "Figure": figure, "Report": value, "Scorer": scored[figure]}


def measure_tuning():
    case, train, test = load_split("churn")
    plain, tuned = (
        incrowd.evaluate(train, train, holdout=test, target=case.outcome, tune=tune).report
        for tune in (False, True)
    )
    for model in ("forest", "network"):
        for figure in ("auc", "accuracy"):
            before, after = (r["prediction"][0]["real"][model][figure] for r in (plain, tuned))
            yield {"Real churn rows": f"{model} {figure}", "Default": before, "Tuned": after}


def compare_with_statsmodels():
    panel = pd.read_csv(common.DATA / "detailing.csv")
    actual = compare_estimators(*[pl.from_pandas(panel)] * 2, PANEL_MODEL, "id")
    for name, model in (("pooled", smf.poisson), ("negbin", smf.negativebinomial)):
        expected = model(PANEL_MODEL, panel).fit(method="newton", disp=0).params
        gap = max(abs(value - expected[term]) for term, value in actual[name].real.items())
        yield {"Estimator": name, "Largest gap from statsmodels": gap}


def measure_coverage(run_count=100, periods=52):
    """How often the 95% band holds a known response, over its first four horizons."""
    rng, true_response, hits = np.random.default_rng(0), 0.5 * 0.4 ** np.arange(4), []
    for _ in range(run_count):
        series = rng.normal(size=(periods, 2))
        for t in range(1, periods):
            series[t, 1] += 0.5 * series[t, 0] + 0.4 * series[t - 1, 1]
        band = compare_dynamics(series, series).real
        hits.append((band.low[:4, 0, 1] <= true_response) & (true_response <= band.high[:4, 0, 1]))
    yield {"Simulations": run_count, "Coverage of the 95% band": float(np.mean(hits))}


def measure_accuracy():
    for check in (compare_with_scorer, measure_tuning, compare_with_statsmodels, measure_coverage):
        common.print_table(list(check()))


if __name__ == "__main__":
    {"speed": measure_speed, "accuracy": measure_accuracy}[sys.argv[1]]()
