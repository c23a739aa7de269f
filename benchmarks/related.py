"""Accuracy of `share` on related tables and event logs, at ε = 3 with no schema.

    python benchmarks/related.py [retail fines funnel journeys] [--runs 5]

Each figure is the median of the runs, and is computed here, independently of the product.
"""

import argparse
import importlib.util
import statistics
from collections import Counter

import numpy as np
import polars as pl
from common import DATA, SHARED, print_table
from scipy.stats import ks_2samp

import incrowd

EPSILON = 3
STAGES = ("signup", "verify", "onboard", "trial", "purchase")


def share_rows(data, **options):
    return incrowd.share(data, epsilon=EPSILON, **options).data


def compute_ks(first, second):
    return float(ks_2samp(first, second, method="asymp").statistic)


def count_children(parents, children, key):
    counts = parents.select(key).join(children.group_by(key).len(), key, how="left")
    return counts["len"].fill_null(0).to_numpy()


def compute_retention(orders):
    """The share of customers with an order 1 to 6 calendar months after their first."""
    month = pl.col("order_time").dt.year() * 12 + pl.col("order_time").dt.month()
    ages = orders.select("customer_id", age=month - month.min().over("customer_id")).unique()
    return np.bincount(ages["age"], minlength=7)[1:7] / orders["customer_id"].n_unique()


def load_retail():
    names = ("customers", "orders", "items")
    tables = {name: pl.read_parquet(DATA / "retail" / f"{name}.parquet") for name in names}
    return tables, {"person": "customer_id", "time": "order_time"}


def score_retail(real, released):
    both = real, released
    spends = [t["orders"].group_by("customer_id").agg(pl.sum("amount"))["amount"] for t in both]
    cap = spends[0].quantile(0.99)
    orders = released["orders"].join(released["customers"], "customer_id")
    return {
        "KS of orders a customer": compute_ks(
            *(count_children(t["customers"], t["orders"], "customer_id") for t in both)
        ),
        "KS of items an order": compute_ks(
            *(count_children(t["orders"], t["items"], "order_id") for t in both)
        ),
        "Error of capped revenue": spends[1].clip(None, cap).sum() / spends[0].clip(None, cap).sum()
        - 1,
        "Error of the median order": orders["amount"].median() / real["orders"]["amount"].median()
        - 1,
        "Error of the median spend": spends[1].median() / spends[0].median() - 1,
        "Mean error of retention": np.abs(
            np.subtract(*(compute_retention(t["orders"]) for t in both))
        ).mean(),
        "Orders before first_order": (
            orders["order_time"].dt.date() < orders["first_order"]
        ).mean(),
    }


def list_paths(log, person, time, event):
    paths = log.sort(person, time, maintain_order=True).group_by(person).agg(event)
    return Counter(map(tuple, paths[event].to_list()))


def load_fines():
    columns = ["case_id", "timestamp", "activity", "amount"]
    log = pl.read_csv(DATA / "traffic_fines.csv.gz", columns=columns, try_parse_dates=True)
    return log, {"person": "case_id", "time": "timestamp"}


def score_fines(real, released):
    expected, actual = (list_paths(t, "case_id", "timestamp", "activity") for t in (real, released))
    duration = (pl.max("timestamp") - pl.min("timestamp")).dt.total_days()
    differences = (
        expected[p] / expected.total() - actual[p] / actual.total() for p in expected | actual
    )
    return {
        "Paths that exist": sum(actual[path] for path in expected) / actual.total(),
        "Total variation between paths": sum(map(abs, differences)) / 2,
        "KS of duration": compute_ks(
            *(t.group_by("case_id").agg(duration)["timestamp"] for t in (real, released))
        ),
    }


def load_funnel():
    spec = importlib.util.spec_from_file_location("cases", SHARED / "cases.py")
    spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))
    return pl.from_pandas(cases.make_funnel()), {"person": "customer_id", "time": "time"}


def score_funnel(real, released):
    paths = list_paths(released, "customer_id", "time", "event")
    valid = sum(count for path, count in paths.items() if path == STAGES[: len(path)])
    return {"Valid histories": valid / paths.total()}


def load_journeys():
    log = incrowd.simulate("journeys", people=100_000, channels=4, seed=0).data
    return log, {"person": "person", "time": "time"}


def compute_credit(log, channels):
    """Credit by removal effects in a first-order chain that restarts at a sale; and last touch."""
    size = len(channels)  # the states after the channels are the start, a sale and no sale
    state = pl.col("channel").replace_strict(channels, range(size), default=size)
    log = log.sort("person", "time", maintain_order=True).with_columns(
        state=pl.when(conversion=1).then(size + 1).otherwise(state)
    )
    previous = pl.col("state").shift().over("person").fill_null(size).replace(size + 1, size)
    counts = np.zeros((size + 2, size + 3))
    np.add.at(counts, (log.select(previous)["state"], log["state"]), 1)
    np.add.at(counts, (log.group_by("person").last()["state"], size + 2), 1)
    probabilities = counts[: size + 1] / counts[: size + 1].sum(1, keepdims=True)

    def compute_rate(removed):
        kept = [index for index in range(size + 1) if index != removed]
        system = np.eye(len(kept)) - probabilities[np.ix_(kept, kept)]
        return np.linalg.solve(system, probabilities[kept, size + 1])[-1]

    effects = compute_rate(None) - np.array([compute_rate(index) for index in range(size)])
    last_touch = counts[:size, size + 1]
    return effects / effects.sum() * last_touch.sum(), last_touch


def score_journeys(real, released):
    channels = real["channel"].drop_nulls().unique().sort().to_list()
    ratios = np.divide(compute_credit(released, channels), compute_credit(real, channels))
    markov, last_touch = np.abs(ratios - 1).max(1)
    return {"Worst error of Markov credit": markov, "Worst error of last-touch credit": last_touch}


CASES = {
    "retail": (load_retail, score_retail),
    "fines": (load_fines, score_fines),
    "funnel": (load_funnel, score_funnel),
    "journeys": (load_journeys, score_journeys),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    rows = []
    for name in arguments.cases or CASES:
        load, score = CASES[name]
        real, options = load()
        runs = [score(real, share_rows(real, **options)) for _ in range(arguments.runs)]
        for figure in runs[0]:
            values = [abs(float(run[figure])) for run in runs]
            summary = {"median": statistics.median(values), "min": min(values), "max": max(values)}
            rows.append({"data": name, "figure": figure, **summary})
    print_table(rows)


if __name__ == "__main__":
    main()
