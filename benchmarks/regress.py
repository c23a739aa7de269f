"""`python benchmarks/regress.py accuracy|coverage|tails|surveys|wide|speed`, for the manual."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from common import DATA, ROOT, command, peer_python, print_table, timed, yardstick

import incrowd
from incrowd.regression.public import select_complete_cases

sys.path.append(str(ROOT / "tests"))
from support.regressions import (
    FAMILIES,
    FORMULA,
    OUTCOME_SHAPES,
    SCHEMA,
    SURVEY_DESIGNS,
    TRUTH,
    check_intervals,
    covered,
    draw_experiment,
    draw_survey,
    draw_table,
    draw_unequal_panel,
    quick_fit,
)

DELTA = 1e-6
PANEL = "scripts ~ detailing + generalphys + specialist + mean_samples"
WIDE_TABLES = {  # the outcome, and the columns to drop: identifiers, and copies of other columns
    "insurance_campaign.csv.gz": ("PURCHASE", ["UNIQUE_ID"]),
    "online_shoppers.csv.gz": ("Revenue", []),
    "Telco-Customer-Churn.csv": ("Churn", ["customerID"]),
    "adult.csv.gz": ("income", ["education_num"]),
    "hotel_bookings.csv.gz": (
        "is_canceled",
        ["reservation_status", "reservation_status_date", "company", "agent", "country"],
    ),
}
PEER = """
import sys, time, warnings, numpy as np
from diffprivlib.models import LogisticRegression
warnings.simplefilter("ignore")
table = np.load(sys.argv[1])
start = time.perf_counter()
LogisticRegression(epsilon=1, data_norm=6).fit(table[:, :-1], table[:, -1])
print(time.perf_counter() - start)
"""


def accuracy(runs=20):
    scorer, rows = yardstick(), []
    cases = [("churn", 1, True, 1.2), ("churn", 3, True, 0.5), ("bank", 1, True, 0.7)]
    for name, epsilon, has_schema, target in [*cases, ("bank", 1, False, "1.3 times that")]:
        case = scorer.CASES[name]
        train, _ = scorer.split(scorer.load(case))
        real, schema = scorer.logit(train, train, case), DATA / f"{name}.schema.toml"
        options = {"epsilon": epsilon, "delta": DELTA, "schema": schema if has_schema else None}
        options |= {"one_row_per_person": True}
        fits = (incrowd.regress(train, case.formula, **options) for _ in range(runs))
        errors = [scorer.coefficient_errors(real, pd.Series(fit.params))["z"] for fit in fits]
        label = f"{name}, ε={epsilon}{'' if has_schema else ', no schema'}: z"
        rows.append({"case": label, f"median of {runs}": np.median(errors), "target": target})
    label = "336 physicians, ε=3: pooled MAPD"
    rows.append({"case": label, f"median of {runs}": _panel_mapd(runs), "target": 0.3})
    print_table(rows)


def _panel_mapd(runs):
    import statsmodels.formula.api as smf

    table = pd.read_csv(DATA / "detailing.csv").drop(columns="lagged_scripts")
    table = table[table["id"].isin(table["id"].unique()[:336])]
    real = smf.poisson(PANEL, table).fit(disp=0).params
    options = {"epsilon": 3, "delta": DELTA, "schema": DATA / "detailing.schema.toml"}
    fits = (
        incrowd.regress(table, PANEL, family="poisson", person="id", **options) for _ in range(runs)
    )
    return np.median([(pd.Series(fit.params) / real - 1).abs().mean() for fit in fits])


def coverage(runs=500, *sizes):
    """The share of intervals that hold the truth, and (in brackets) that of the worst term."""
    for people in sizes or (3000, 50_000):
        rows = []
        for family in FAMILIES:
            hits = {0.3: [], 1: [], 3: []}
            for seed in range(runs):
                table, schema = draw_table(family, people, seed), SCHEMA if seed % 2 else None
                for epsilon, found in hits.items():
                    try:
                        model = quick_fit(table, FORMULA, epsilon, family, schema, seed=seed)
                        found.append(covered(model))
                    except incrowd.Refusal:
                        found.append({})
            cells = {f"ε={epsilon}": _coverage_cell(found) for epsilon, found in hits.items()}
            rows.append({"family": family, "rows": people} | cells)
            print(rows[-1], file=sys.stderr, flush=True)
        print_table(rows)


def _coverage_cell(hits):
    shares = pd.DataFrame(hits, columns=list(TRUTH), dtype=float).mean()
    refused = f", {hits.count({})} refused" if {} in hits else ""
    return f"{shares.mean():.1%} ({shares.min():.1%}){refused}"


def measure_tails(runs=100):
    """Intervals of `y ~ treated` at ε = 1, against the simulator's truth."""
    cases = {shape: partial(draw_experiment, shape) for shape in OUTCOME_SHAPES}
    cases |= {f"Zipf rows a person, exponent {e}": partial(draw_unequal_panel, e) for e in (3, 2)}
    rows = []
    for name, draw in cases.items():
        hits, widths = [], []
        for seed in range(runs):
            table, truth = draw(seed)
            person = "who" if "who" in table.columns else None
            model = quick_fit(table, "y ~ treated", 1, "linear", person=person, seed=seed)
            hits.append(check_intervals(model, truth))
            widths.append(model.coefficients[1].high - model.coefficients[1].low)
        intercept, effect = np.mean(hits, axis=0)
        rows.append(
            {"outcome": name, "effect covered": effect, "intercept covered": intercept}
            | {"open": np.isinf(widths).mean(), "median width": np.median(widths)}
        )
        print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)


def measure_surveys(runs=100, row_count=20_000):
    """Intervals of weighted fits at ε = 1, against the population's truth."""
    rows = []
    for design in SURVEY_DESIGNS:
        row = {"design": design}
        for family in ("logit", "linear", "poisson"):
            tables = (draw_survey(design, family, row_count, seed) for seed in range(runs))
            row[family] = _coverage_cell(
                [
                    covered(quick_fit(table, FORMULA, 1, family, seed=seed, weights="w"))
                    for seed, table in enumerate(tables)
                ]
            )
        rows.append(row)
    print_table(rows)


def measure_wide_tables(runs=5):
    """A logit on every column of at most 30,000 rows, of which a quarter is held out."""
    rows = []
    for name, (outcome, dropped) in WIDE_TABLES.items():
        table = pl.read_csv(DATA / name, infer_schema_length=None)
        table = table.rename(lambda column: column.strip().replace("-", "_")).drop(dropped)
        table = table.sample(min(len(table), 30_000), shuffle=True, seed=0)
        train, test = table[len(table) // 4 :], table[: len(table) // 4]
        row = {"table": name}
        for epsilon in (1, 3):
            models = (quick_fit(train, f"{outcome} ~ .", epsilon, seed=s) for s in range(runs))
            scores = pd.DataFrame([_score_logit(model, train, test) for model in models])
            row[f"ε={epsilon}"] = f"{scores.auc.median():.3f} ({scores.covered.mean():.0%})"
        rows.append(row | {"exact": scores.exact_auc.median(), "terms": scores.terms.max()})
        print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)


def _score_logit(model, train, test):
    """Coverage is that of the exact coefficients; of collinear terms, those of least norm."""
    import statsmodels.api as sm
    from sklearn.metrics import roc_auc_score

    (x, y, _), (test_x, test_y, _) = (
        select_complete_cases(model.design(), rows, "logit", None) for rows in (train, test)
    )
    exact = sm.GLM(y, x, family=sm.families.Binomial()).fit(maxiter=12).params
    return {
        "auc": roc_auc_score(test_y, test_x @ model.estimates),
        "exact_auc": roc_auc_score(test_y, test_x @ exact),
        "covered": np.mean(check_intervals(model, exact)),
        "terms": len(exact),
    }


def speed():
    rows, table = [], _wide_table(1_000_000)
    options = {"epsilon": 1, "one_row_per_person": True}
    incrowd.regress(table.head(50_000), "y ~ .", **options)  # loads the compiled kernels
    for family in ("logit", "linear"):
        _, seconds = timed(incrowd.regress, table, "y ~ .", family=family, **options)
        rows.append(
            {"job": f"1M x 10, {family}, in process", "seconds": seconds, "MB": "", "target": "2 s"}
        )
    with tempfile.TemporaryDirectory() as directory:
        np.save(matrix := Path(directory) / "table.npy", table.to_numpy())
        python = peer_python("diffprivlib", "diffprivlib==0.6.6", "scikit-learn==1.6.*")
        seconds = float(subprocess.check_output([python, "-c", PEER, matrix]))
        job = "the same logit, diffprivlib (given its bound; no intervals)"
        rows.append({"job": job, "seconds": seconds, "MB": "", "target": ""})
        for part in range(10):
            _wide_table(1_000_000, part).write_parquet(Path(directory) / f"{part}.parquet")
        matrix.unlink()
        seconds, peak = command(
            "regress", directory, "--model", "y ~ .", "--epsilon", 1, "--one-row-per-person"
        )
        job = "10M x 10, logit, from Parquet, whole process"
        rows.append({"job": job, "seconds": seconds, "MB": round(peak), "target": "20 s, 2 GB"})
    print_table(rows)


def _wide_table(rows, seed=0):
    rng = np.random.default_rng(seed)
    terms = rng.normal(size=(rows, 10))
    chance = 1 / (1 + np.exp(1 - terms @ np.linspace(-0.5, 0.5, 10)))
    return pl.DataFrame(terms).with_columns(y=rng.binomial(1, chance))


if __name__ == "__main__":
    commands = {"accuracy": accuracy, "coverage": coverage, "speed": speed}
    commands |= {"tails": measure_tails, "surveys": measure_surveys, "wide": measure_wide_tables}
    commands[sys.argv[1]](*map(int, sys.argv[2:]))
