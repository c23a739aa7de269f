"""The default synthesizer on histories: `accuracy`, `sparse`, `tails` or `speed`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import DATA, command, print_table

import incrowd
from incrowd.evaluation.dynamics import compare_dynamics
from incrowd.evaluation.exact import infer_typed_frame
from incrowd.evaluation.panel import compute_correlation, merge_by_period, sum_by_period
from incrowd.io.read import read_table
from incrowd.spec.schema import Schema

DELTA, RUNS = 1e-6, 10


def compute_medians(compute_metrics, real, **options):
    releases = (incrowd.share(real, delta=DELTA, **options).data for _ in range(RUNS))
    return pl.DataFrame(map(compute_metrics, releases)).median().row(0, named=True)


def measure_simulated():
    real = incrowd.simulate("panel", people=5000, seed=7).data
    weeks = pl.Series("week", range(1, 53))

    def compute_metrics(synthetic):
        before, after = (
            np.column_stack(
                [sum_by_period(frame, weeks, name) for name in ("detailing", "scripts")]
            )
            for frame in (real, synthetic)
        )
        return {
            "horizons inside the band": compare_dynamics(before, after).inside,
            "correlation of weekly scripts": compute_correlation(before[:, 1], after[:, 1]),
        }

    shuffles = [real.with_columns(pl.col("week").shuffle(s)) for s in range(RUNS)]
    print_table(
        [
            {
                "rows": "released",
                **compute_medians(
                    compute_metrics, real, epsilon=3, person="physician", time="week"
                ),
            },
            {
                "rows": "time shuffled",
                **pl.DataFrame(map(compute_metrics, shuffles)).median().row(0, named=True),
            },
        ]
    )


def measure_purchases():
    log = infer_typed_frame(read_table(DATA / "CDNOW_master.txt").collect(), Schema())[0]
    real = merge_by_period(log, "customer_id", "date", "month", ["number_of_cds", "dollar_value"])
    months = real["date"].unique().sort()

    def compute_metrics(synthetic):
        people = synthetic.group_by("customer_id").agg(pl.len(), pl.sum("dollar_value"))
        spent = people["dollar_value"].sort(descending=True)
        ratio = sum_by_period(synthetic, months, "dollar_value") / sum_by_period(
            real, months, "dollar_value"
        )
        return {
            "monthly revenue error": np.abs(ratio - 1).mean(),
            "active in one month": (people["len"] == 1).mean(),
            "top decile's share": spent.head(len(spent) // 10).sum() / spent.sum(),
        }

    options = {"epsilon": 1, "person": "customer_id", "time": "date", "period": "month"}
    released = compute_medians(compute_metrics, DATA / "CDNOW_master.txt", **options)
    print_table([{"rows": "real", **compute_metrics(real)}, {"rows": "released", **released}])


def measure_accuracy():
    measure_simulated()
    measure_purchases()


def make_log(weights, person_count=3000):
    rng = np.random.default_rng(1)
    size = 10 * person_count
    days = rng.choice(len(weights), size, p=weights / weights.sum())
    columns = {
        "person": rng.integers(0, person_count, size),
        "day": np.datetime64("2022-01-03") + days.astype("timedelta64[D]"),
        "amount": rng.lognormal(3, 0.5, size).round(2),
    }
    return pl.DataFrame(columns)


def measure_totals(name, real, run_count, **options):
    releases = [incrowd.share(real, epsilon=1, **options) for _ in range(run_count)]
    ratios = [release.data["amount"].sum() / real["amount"].sum() for release in releases]
    row = {
        "table": name,
        "lowest total": min(ratios),
        "median": np.median(ratios),
        "highest": max(ratios),
    }
    row["with a note"] = sum(bool(release.certificate["notes"]) for release in releases)
    if "time" in options:
        days = set(real["day"])
        row["fewest days"] = min(len(days & set(r.data["day"])) for r in releases) / len(days)
    return row


def measure_sparse_logs(run_count=3):
    days = np.arange(730)
    orders = pl.read_parquet(DATA / "retail" / "orders.parquet")
    logs = {
        "uniform": make_log(np.ones(730)),
        "weekdays": make_log(days % 7 < 5),
        "growing": make_log(np.exp(days / 250)),
        "gap": make_log((days < 200) | (days > 330)),
        "retail": orders.select(
            "lines", "amount", "cancelled", person="customer_id", day=pl.col("order_time").dt.date()
        ),
    }
    options = {"person": "person", "time": "day", "period": "day"}
    print_table([measure_totals(name, log, run_count, **options) for name, log in logs.items()])


def measure_heavy_tails(run_count=20):
    rng, size = np.random.default_rng(1), 20_000
    columns = {
        "large accounts": np.r_[rng.normal(10_000, 1000, 80), rng.lognormal(3.5, 0.5, size - 80)],
        "lognormal": rng.lognormal(3, 2, size),
        "Pareto 1.5": 10 * (1 + rng.pareto(1.5, size)),
        "Pareto 1.1": 10 * (1 + rng.pareto(1.1, size)),
        "gamma": rng.gamma(2, 30, size),
    }
    tables = {name: pl.DataFrame({"amount": values.round(2)}) for name, values in columns.items()}
    others = {f"x{index}": rng.gamma(2, 10, size).round() for index in range(10)}
    tables["large accounts, 10 other columns"] = tables["large accounts"].hstack(
        pl.DataFrame(others)
    )
    print_table(
        [measure_totals(*item, run_count, one_row_per_person=True) for item in tables.items()]
    )


def measure_speed():
    with tempfile.TemporaryDirectory() as directory:
        panel = Path(directory, "panel.csv")
        command("simulate", "panel", "--people", 100_000, "--out", panel)
        options = ["--person", "physician", "--time", "week", "--no-report"]
        seconds, peak = command(
            "share", panel, "--epsilon", 3, *options, "--out", Path(directory, "out")
        )
    print_table([{"panel": "100,000 people by 52 weeks", "seconds": seconds, "MB": round(peak)}])


if __name__ == "__main__":
    {
        "accuracy": measure_accuracy,
        "sparse": measure_sparse_logs,
        "tails": measure_heavy_tails,
        "speed": measure_speed,
    }[sys.argv[1]]()
