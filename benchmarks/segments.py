"""Segments, experiments and rules.

`python benchmarks/segments.py accuracy [RUNS]`, `coverage [RUNS] [PATTERN]` or `speed`.
"""

import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from common import DATA, command, print_table

import incrowd
from incrowd.spec.column_formats import MONTHS

OUTCOMES = ("visit", "conversion", "spend")
ARMS, CONTROL = ("Mens E-Mail", "Womens E-Mail"), "No E-Mail"
EXPERIMENT = {"treatment": "segment", "control": CONTROL, "epsilon": 3, "one_row_per_person": True}
ADD_ONS = "OnlineSecurity OnlineBackup DeviceProtection TechSupport StreamingTV StreamingMovies"
YEAR, MONTH, DAY = (f"arrival_date_{part}" for part in ("year", "month", "day_of_month"))
ARRIVAL = f"make_date({YEAR}, {MONTH}, {DAY})"
HOTEL_SCHEMA = {
    "rules": [f"{ARRIVAL} BETWEEN '2015-07-01' AND '2017-08-31'"],
    "columns": {
        YEAR: {"kind": "integer", "min": 2015, "max": 2017},
        MONTH: {"values": [name.title() for name in MONTHS]},
        DAY: {"kind": "integer", "min": 1, "max": 31},
        "arrival_date_week_number": {"derive": f"weeknum({ARRIVAL})"},
    },
}


def read(name):
    return pl.read_csv(DATA / name, infer_schema_length=None)


def release(name, **options):
    with tempfile.TemporaryDirectory() as directory:
        incrowd.share(
            DATA / name,
            out=Path(directory, "out"),
            report=False,
            **{"one_row_per_person": True} | options,
        )
        return pl.read_csv(Path(directory, "out", "data.csv"), infer_schema_length=None)


def plain_lifts(frame):
    """Each (arm, outcome)'s lift and its standard error."""
    control = frame.filter(segment=CONTROL)
    return {
        (arm, name): (
            own[name].mean() - control[name].mean(),
            (own[name].var() / len(own) + control[name].var() / len(control)) ** 0.5,
        )
        for arm, name in product(ARMS, OUTCOMES)
        for own in [frame.filter(segment=arm)]
    }


def summarized(frame, by=None):
    return incrowd.summarize(frame, by=by, mean=OUTCOMES, **EXPERIMENT).to_dict()["lifts"]


def lift_gap(lifts, real):
    return np.mean([abs(lifts[key] - lift) / error for key, (lift, error) in real.items()])


def summary_gap(frame, by=None):
    overall = (lift for lift in summarized(frame, by) if not lift["segment"])
    return lift_gap({(o["arm"], o["outcome"]): o["estimate"] for o in overall}, plain_lifts(frame))


def null_coverage(frame, shuffles):
    lifts = [
        lift
        for seed in range(shuffles)
        for lift in summarized(frame.with_columns(pl.col("segment").shuffle(seed)), "zip_code")
    ]
    covered = np.array([lift["low"] <= 0 <= lift["high"] for lift in lifts])
    is_segment = np.array([bool(lift["segment"]) for lift in lifts])
    return covered[~is_segment].mean(), covered[is_segment].mean()


def hillstrom_release(real):
    rows = release("hillstrom.csv.gz", target=OUTCOMES, **EXPERIMENT)
    gap = lift_gap({key: lift for key, (lift, _) in plain_lifts(rows).items()}, plain_lifts(real))
    visit, bought, spend = map(pl.col, OUTCOMES)
    incoherent = rows.filter(((spend > 0) & (bought == 0)) | (bought > visit)).height
    before = rows.select("segment", "recency", "history", "mens", "womens", "newbie")
    means = before.group_by("segment").mean().drop("segment").to_numpy()
    imbalance = np.ptp(means, axis=0) / before.drop("segment").to_numpy().std(axis=0)
    return gap, incoherent, imbalance.max()


def telco_disagreement():
    rows = release("Telco-Customer-Churn.csv", epsilon=3)
    says = [pl.col(name) == "No internet service" for name in ADD_ONS.split()]
    votes = pl.sum_horizontal(*says, pl.col("InternetService") == "No")
    return rows.select(votes.is_between(1, 6).mean()).item()


def churn_correlation():
    return release("churn_raw.csv", epsilon=3).select(pl.corr("Day Mins", "Day Charge")).item()


def hotel_dates(real):
    rows = release("hotel_bookings.csv.gz", epsilon=1, schema=HOTEL_SCHEMA)
    dates = rows.select(pl.format("{} {} {}", YEAR, MONTH, DAY)).to_series()
    impossible = dates.str.to_date("%Y %B %d", strict=False).null_count()
    expected, got = (frame.group_by(YEAR, MONTH).len() for frame in (real, rows))
    both = expected.join(got, on=[YEAR, MONTH], how="left").fill_null(0)
    gaps = (both["len_right"] / both["len"] - 1).abs()
    return impossible, gaps.max(), gaps.mean()


def accuracy(runs=10):
    def median(measure, *arguments):
        return np.atleast_1d(np.median([measure(*arguments) for _ in range(int(runs))], axis=0))

    hillstrom = read("hillstrom.csv.gz")
    figures = [
        ("Hillstrom lifts from summarize, in standard errors", "≤ 0.4"),
        ("The same with --by zip_code", ""),
        ("Shuffled arms: overall intervals that cover zero", "0.95"),
        ("Shuffled arms: segments' intervals that cover zero", "0.95"),
        ("Hillstrom lifts from the release, in standard errors", "≤ 0.6"),
        ("Rows with spend but no conversion, or a conversion but no visit", "0"),
        ("Largest gap between arms in an earlier column, in standard deviations", ""),
        ("Telco rows that disagree about having no internet", "< 0.02"),
        ("Churn: correlation of day minutes and day charge", "≥ 0.9"),
        ("Hotel: impossible dates", "0"),
        ("Hotel: error of the worst month's arrivals", "≤ 0.1"),
        ("Hotel: mean error of monthly arrivals", ""),
    ]
    measured = [
        *median(summary_gap, hillstrom),
        *median(summary_gap, hillstrom, "zip_code"),
        *null_coverage(hillstrom, 15 * int(runs)),
        *median(hillstrom_release, hillstrom),
        *median(telco_disagreement),
        *median(churn_correlation),
        *median(hotel_dates, read("hotel_bookings.csv.gz")),
    ]
    print_table(
        [
            {"Figure": name, "Target": target, "Measured": float(value)}
            for (name, target), value in zip(figures, measured, strict=True)
        ]
    )


SEGMENT_SHARES, EFFECT = {"a": 0.6, "b": 0.3, "c": 0.1}, 1.2


@dataclass(frozen=True)
class Case:
    """A person's level is a draw times their segment's scale, times EFFECT if they are treated."""

    draw: Callable
    mean: float  # of a draw
    people: int = 20_000
    row_counts: Callable | None = None  # None stands for one row a person, and no --person
    scales: tuple = (1, 1, 1)
    limits: tuple | None = None  # declared in a schema

    def simulate(self, rng, is_experiment):
        segments = rng.choice(3, self.people, p=list(SEGMENT_SHARES.values()))
        is_treated = (rng.random(self.people) < 0.5) & is_experiment
        levels = self.draw(rng, self.people) * np.take(self.scales, segments) * EFFECT**is_treated
        ids = np.arange(self.people).repeat(
            self.row_counts(rng, self.people) if self.row_counts else 1
        )
        values = levels[ids] * (rng.gamma(8, 1 / 8, len(ids)) if self.row_counts else 1)
        return pl.DataFrame(
            {
                "who": ids,
                "segment": np.take(list(SEGMENT_SHARES), segments[ids]),
                "arm": np.where(is_treated[ids], "treated", "control"),
                "y": values.round(2),
            }
        )

    def get_mean(self, segment):
        scales = dict(zip(SEGMENT_SHARES, self.scales, strict=True))
        overall = sum(scales[name] * share for name, share in SEGMENT_SHARES.items())
        return self.mean * scales.get(segment, overall)


def make_lognormal(sigma, **options):
    return Case(lambda rng, n: rng.lognormal(3, sigma, n), np.exp(3 + sigma**2 / 2), **options)


def make_pareto(alpha, **options):
    return Case(lambda rng, n: 10 + 10 * rng.pareto(alpha, n), 10 * alpha / (alpha - 1), **options)


def make_mixture(share, level, **options):
    def draw(rng, n):
        return np.where(rng.random(n) < share, level * rng.gamma(9, 1 / 9, n), rng.gamma(3, 10, n))

    return Case(draw, share * level + (1 - share) * 30, **options)


def make_normal(**options):
    return Case(lambda rng, n: rng.normal(100, 15, n), 100, **options)


def draw_geometric(rng, n):
    return rng.geometric(0.25, n)


def draw_refunds(rng, n):
    return rng.lognormal(3, 1.2, n) * np.where(rng.random(n) < 0.15, -1, 1)


CASES = {
    "Normal": make_normal(),
    "Normal, 1,000 people": make_normal(people=1000),
    "Exponential, 5,000 people": Case(lambda rng, n: rng.exponential(40, n), 40, 5000),
    "Lognormal, σ = 0.5": make_lognormal(0.5),
    "Lognormal, σ = 1": make_lognormal(1),
    "Lognormal, σ = 1, 1,500 people": make_lognormal(1, people=1500),
    "Lognormal, σ = 1, declared bounds": make_lognormal(1, limits=(0, 100_000)),
    "Lognormal, σ = 2": make_lognormal(2),
    "Pareto, α = 2.5": make_pareto(2.5),
    "Pareto, α = 1.5": make_pareto(1.5),
    "Pareto, α = 1.2, 3,000 people": make_pareto(1.2, people=3000),
    "95% zeros": Case(lambda rng, n: rng.gamma(2, 50, n) * (rng.random(n) < 0.05), 5),
    "0.5% large accounts": make_mixture(0.005, 20_000),
    "Segments 1, 5 and 200 times as large": make_lognormal(0.8, scales=(1, 5, 200)),
    "15% refunds": Case(draw_refunds, 0.7 * np.exp(3.72)),
    "By person: normal, one row": make_normal(row_counts=lambda rng, n: np.ones(n, int)),
    "By person: normal": make_normal(people=5000, row_counts=draw_geometric),
    "By person: lognormal, σ = 0.5, 1,500 people": make_lognormal(
        0.5, people=1500, row_counts=draw_geometric
    ),
    "By person: lognormal, σ = 1.5": make_lognormal(1.5, people=8000, row_counts=draw_geometric),
    "By person: Pareto rows, α = 1.5": make_lognormal(
        0.5, people=8000, row_counts=lambda rng, n: 1 + rng.pareto(1.5, n).astype(int)
    ),
    "By person: 1.5% large accounts": make_mixture(
        0.015, 20_000, people=8000, row_counts=lambda rng, n: rng.integers(2, 5, n)
    ),
    "By person: segments 1, 5 and 200 times as large": make_lognormal(
        0.8, people=8000, scales=(1, 5, 200), row_counts=draw_geometric
    ),
    "By person: 15% refunds": Case(draw_refunds, 0.7 * np.exp(3.72), 8000, draw_geometric),
}


def list_intervals(case, seed):
    """The kind, the interval and the true value of each figure of one summary at ε = 1.

    Runs take turns: no segments, segments, an experiment, and an experiment by segment.
    """
    by, is_experiment = "segment" if seed % 2 else None, seed % 4 > 1
    frame = case.simulate(np.random.default_rng(seed), is_experiment)
    options = {"person": "who"} if case.row_counts else {"one_row_per_person": True}
    if is_experiment:
        options |= {"treatment": "arm", "control": "control"}
    if case.limits:
        options["schema"] = {"columns": {"y": dict(zip(("min", "max"), case.limits, strict=True))}}
    result = incrowd.summarize(frame, by=by, mean="y", epsilon=1, **options).to_dict()
    for record in result["overall"] + result["segments"]:
        if (segment := record["segment"].get("segment")) in (None, *SEGMENT_SHARES):
            rows = frame.filter(**record["segment"], arm=record["arm"] or "control")
            mean = case.get_mean(segment) * EFFECT ** (record["arm"] == "treated")
            yield "Counts", record["count"], rows.height
            yield "Means", record["means"]["y"], mean
            yield "Totals", record["totals"]["y"], rows["y"].sum()
    for lift in result["lifts"]:
        if (segment := lift["segment"].get("segment")) in (None, *SEGMENT_SHARES):
            yield "Lifts", lift, case.get_mean(segment) * (EFFECT - 1)


def score_case(case, runs):
    """For each kind of figure: whether its interval covers, and its width over the true value."""
    scores = defaultdict(list)
    for seed in range(runs):
        for kind, interval, truth in list_intervals(case, seed):
            if interval["estimate"] is not None:
                low = -np.inf if interval["low"] is None else interval["low"]
                high = np.inf if interval["high"] is None else interval["high"]
                scores[kind].append((low <= truth <= high, (high - low) / abs(truth)))
    return {kind: np.array(pairs) for kind, pairs in scores.items()}


def coverage(runs=100, pattern=""):
    lines = []
    for name, case in CASES.items():
        if re.search(pattern, name):
            scores = score_case(case, int(runs))
            widths = scores["Totals"][:, 1]
            lines.append(
                {"Outcome": name}
                | {kind: f"{pairs[:, 0].mean():.0%}" for kind, pairs in scores.items()}
                | {"Width": f"{np.median(widths):.0%}", "Open": f"{np.isinf(widths).mean():.0%}"}
            )
    print_table(lines)


def speed():
    hillstrom, lines = read("hillstrom.csv.gz"), []
    options = ["--by", "zip_code,channel", "--mean", ",".join(OUTCOMES), "--epsilon", 1]
    options += ["--treatment", "segment", "--control", CONTROL]
    with tempfile.TemporaryDirectory() as directory:
        for rows, unit in ((64_000, "row"), (1_000_000, "row"), (1_000_000, "person")):
            path = Path(directory, "rows.csv")
            frame = hillstrom.sample(rows, with_replacement=True, seed=0)
            frame.with_columns(who=pl.int_range(rows) // 5).write_csv(path)
            person = ["--person", "who"] if unit == "person" else []
            seconds, megabytes = command("summarize", path, *options, *person)
            job = f"summarize, 27 cells, 3 outcomes, by {unit}"
            lines.append({"Job": job, "Rows": rows, "Seconds": seconds, "Peak MB": megabytes})
    print_table(lines)


if __name__ == "__main__":
    {"accuracy": accuracy, "coverage": coverage, "speed": speed}[sys.argv[1]](*sys.argv[2:])
