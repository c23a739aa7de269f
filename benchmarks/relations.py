"""How well `share` keeps relations at ε = 1: `python benchmarks/relations.py [RUNS]`."""

import sys

import common
import numpy as np
import pandas as pd

import incrowd

CASES = common.load_shared("cases")
NIST = common.DATA / "nist_national2019.csv.gz"
ROWS = 20_000


def share_table(data, **options):
    return incrowd.share(data, epsilon=1, one_row_per_person=True, **options)


def measure_date_pair():
    rows = share_table(CASES.make_date_pair()).data
    gaps = (rows["end"] - rows["start"]).dt.days
    return {"Stays that end before they start": (gaps < 0).mean(), "Median gap": gaps.median()}


def measure_price_list():
    real = CASES.make_price_list()
    rows = share_table(real).data
    matches = rows.merge(real[["product", "unit_price"]].drop_duplicates())
    return {"Rows with a real product and price": len(matches) / len(rows)}


def measure_industry_codes():
    sectors = pd.read_csv(NIST, dtype=str).groupby("INDP")["INDP_CAT"].first()
    rows = share_table(NIST, schema=common.DATA / "nist_national2019.schema.toml").data.to_pandas()
    is_wrong = rows["INDP"].map(sectors) != rows["INDP_CAT"]
    return {"Rows whose INDP contradicts INDP_CAT": is_wrong.mean()}


def measure_charges():
    rows = share_table(pd.read_csv(common.DATA / "churn_raw.csv").drop(columns="Phone")).data
    rates = {"Day": 0.17, "Eve": 0.085, "Night": 0.045, "Intl": 0.27}
    errors = [(rows[f"{t} Mins"] * rate - rows[f"{t} Charge"]).abs() for t, rate in rates.items()]
    return {"Charges that equal minutes times the rate": np.mean(np.array(errors) < 0.0051)}


def measure_totals():
    real = pd.read_csv(common.DATA / "Telco-Customer-Churn.csv", na_values=" ")
    rows = share_table(real.drop(columns="customerID")).data
    ratios = rows["TotalCharges"] / (rows["tenure"] * rows["MonthlyCharges"])
    return {"Totals within 10% of tenure times the monthly charge": ratios.between(0.9, 1.1).mean()}


def measure_clusters():
    rng = np.random.default_rng(0)
    centers, weights = rng.uniform([30, -120], [48, -75], (30, 2)), 1 / np.arange(3, 33)
    points = centers[rng.choice(30, ROWS, p=weights / weights.sum())] + rng.normal(
        0, 0.05, (ROWS, 2)
    )
    real = pd.DataFrame(points.round(4), columns=["lat", "lon"])
    rows = share_table(real.assign(age=rng.integers(18, 80, ROWS))).data
    distances = np.linalg.norm(rows[["lat", "lon"]].to_numpy()[:, None] - centers, axis=2)
    return {"Points within 4 standard deviations of a center": (distances.min(1) < 0.2).mean()}


def measure_cost_without_relations():
    rng = np.random.default_rng(0)
    numbers = {f"x{i}": rng.lognormal(rng.uniform(2, 5), 0.6, ROWS).round(1) for i in range(66)}
    categories = {f"c{i}": rng.choice(list("abcde"), ROWS) for i in range(34)}
    certificate = share_table(pd.DataFrame(numbers | categories)).certificate
    spent = sum(c["share"] for c in certificate["budget"] if c["purpose"] == "exact relations")
    return {"Budget spent": spent, "Relations found": len(certificate["relations"])}


def main(run_count=5):
    measures = [value for name, value in globals().items() if name.startswith("measure_")]
    rows = []
    for measure in measures:
        runs = pd.DataFrame([measure() for _ in range(int(run_count))], dtype=float)
        rows += [
            {"Figure": name, "Median": values.median(), "Min": values.min(), "Max": values.max()}
            for name, values in runs.items()
        ]
    common.print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
