"""Quantiles, distinct people, ratios and weights in `summarize`.

`python benchmarks/summarize.py retail [RUNS]`, `coverage [RUNS] [PATTERN]` or `opendp [RUNS]`.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from common import DATA, peer_python, print_table

import incrowd
from incrowd.core.budget import DEFAULT_DELTA, Budget


def measure_retail(runs=50):
    path, options = DATA / "retail/orders.parquet", {"where": "amount > 0", "epsilon": 1}
    orders = pl.read_parquet(path).filter(pl.col("amount") > 0)
    spend = orders.group_by("customer_id").agg(pl.col("amount").sum())["amount"]
    by_order = [incrowd.summarize(path, quantile="amount", **options) for _ in range(int(runs))]
    by_person = [
        incrowd.summarize(path, per_person="spend=sum(amount)", quantile="spend", **options)
        for _ in range(int(runs))
    ]
    lines = []
    for name, results, column, truth in [
        ("Median order", by_order, "amount_p50", orders["amount"].median()),
        ("Median customer spend", by_person, "spend_p50", spend.median()),
        ("People", by_order, "people", len(spend)),
    ]:
        table = pl.concat(result.table for result in results)
        errors = (table[column] / truth - 1).abs()
        low, high = (
            table[f"{column}_low"].fill_null(-np.inf),
            table[f"{column}_high"].fill_null(np.inf),
        )
        lines.append(
            {
                "Figure": name,
                "Median error": f"{errors.median():.2%}",
                "Largest error": f"{errors.max():.2%}",
                "Coverage": f"{((low <= truth) & (truth <= high)).mean():.0%}",
                "Width": f"{(high - low).median() / truth:.1%}",
            }
        )
    print_table(lines)


SEGMENTS, SEGMENT_SHARES, LEVELS = ("a", "b", "c"), (0.6, 0.3, 0.1), (0.25, 0.5, 0.9)
POPULATION_SIZE = 400_000


@dataclass(frozen=True)
class Case:
    """A row's value is `draw` times its person's level, which grows with their number of rows."""

    draw: Callable
    row_counts: Callable | None = None  # None stands for one row a person
    people: int = 8000
    level_spread: float = 0.0  # of the logarithm of a person's level
    row_effect: float = 0.0  # the exponent of the number of rows in a person's level
    scales: tuple = (1, 1, 1)
    is_segment_by_row: bool = False
    is_weighted: bool = False

    def simulate(self, rng, people):
        sizes = self.row_counts(rng, people) if self.row_counts else np.ones(people, int)
        ids = np.arange(people).repeat(sizes)
        segments = rng.choice(3, len(ids), p=SEGMENT_SHARES)
        segments = segments if self.is_segment_by_row else segments[ids]
        levels = rng.lognormal(0, self.level_spread, people) * sizes**self.row_effect
        values = self.draw(rng, len(ids)) * levels[ids] * np.take(self.scales, segments)
        weights = rng.lognormal(5, 0.6, people) * levels**0.5 if self.is_weighted else levels**0
        return pl.DataFrame(
            {
                "who": ids,
                "segment": np.take(SEGMENTS, segments),
                "y": values.round(2),
                "x": 1 + rng.poisson(np.log1p(np.abs(values))),
                "w": weights[ids].round(2),
            }
        )


def make_lognormal(sigma):
    return lambda rng, n: rng.lognormal(3, sigma, n)


def draw_geometric(rng, n):
    return rng.geometric(0.25, n)


def draw_prices(rng, n):
    return np.ceil(rng.lognormal(1.5, 0.8, n)) * 5 - 0.01


def draw_refunds(rng, n):
    return rng.lognormal(3, 1.2, n) * np.where(rng.random(n) < 0.15, -1, 1)


def make_zipf(exponent):
    return lambda rng, n: np.minimum(rng.zipf(exponent, n), 3000)


PERSONAL = {"level_spread": 0.7}
CASES = {
    "Lognormal, σ = 1.5": Case(make_lognormal(1.5)),
    "Lognormal, σ = 1, 1,500 people": Case(make_lognormal(1), people=1500),
    "Pareto, α = 1.5": Case(lambda rng, n: 10 + 10 * rng.pareto(1.5, n)),
    "Counts": Case(lambda rng, n: rng.negative_binomial(1, 0.1, n)),
    "Prices": Case(draw_prices),
    "60% zeros": Case(lambda rng, n: rng.gamma(2, 50, n) * (rng.random(n) < 0.4)),
    "15% refunds": Case(draw_refunds),
    "Segments 1, 5 and 200 times as large": Case(make_lognormal(0.8), scales=(1, 5, 200)),
    "Weighted": Case(make_lognormal(0.7), is_weighted=True, **PERSONAL),
    "By person": Case(make_lognormal(0.8), draw_geometric, **PERSONAL),
    "By person: 2,000 people": Case(make_lognormal(0.8), draw_geometric, 2000, **PERSONAL),
    "By person: 40,000 people": Case(make_lognormal(0.8), draw_geometric, 40_000, **PERSONAL),
    "By person: prices": Case(draw_prices, draw_geometric),
    "By person: in several segments": Case(
        make_lognormal(0.8), draw_geometric, is_segment_by_row=True, **PERSONAL
    ),
    "By person: weighted": Case(make_lognormal(0.8), draw_geometric, is_weighted=True, **PERSONAL),
    "By person: Zipf rows, a = 2.5": Case(make_lognormal(1), make_zipf(2.5), **PERSONAL),
    "By person: Zipf rows, a = 2, larger with more rows": Case(
        make_lognormal(0.6), make_zipf(2), row_effect=0.3
    ),
}


def select_segment(frame, segment):
    return frame.filter(segment=segment) if segment else frame


@cache
def compute_truths(case):
    """By segment, with None for all: the population's quantiles and its ratio."""
    population, truths = case.simulate(np.random.default_rng(10**6), POPULATION_SIZE), {}
    for segment in (None, *SEGMENTS):
        y, x, w = select_segment(population, segment).select("y", "x", "w").to_numpy().T
        truths[segment] = np.quantile(y, LEVELS, weights=w, method="inverted_cdf"), w @ y / (w @ x)
    return truths


def list_intervals(case, seed):
    """The kind, interval and true value of each figure. Runs take turns among four calls."""
    frame = case.simulate(np.random.default_rng(seed), case.people)
    options = {"by": "segment" if seed % 2 else None, "weights": "w" if case.is_weighted else None}
    options |= {"person": "who"} if case.row_counts else {"one_row_per_person": True}
    options |= {"ratio": "y/x"} if seed % 4 > 1 else {"quantile": "y", "levels": LEVELS}
    result = incrowd.summarize(frame, epsilon=1, **options).to_dict()
    for record in result["overall"] + result["segments"]:
        if (segment := record["segment"].get("segment")) not in (None, *SEGMENTS):
            continue
        quantiles, ratio = compute_truths(case)[segment]
        for interval, truth in zip(record["quantiles"].values(), quantiles, strict=False):
            yield "Quantiles", interval, truth
        for interval in record["ratios"].values():
            yield "Ratios", interval, ratio
        rows = select_segment(frame, segment)
        yield "Counts", record["count"], rows["w"].sum()
        if case.row_counts:
            yield "People", record["people"], rows["who"].n_unique()


def measure_coverage(runs=100, pattern=""):
    """Each cell has the coverage, the median width over the true value, and the share open."""
    lines = []
    for name, case in CASES.items():
        if not re.search(pattern, name):
            continue
        scores = defaultdict(list)
        for seed in range(int(runs)):
            for kind, interval, truth in list_intervals(case, seed):
                if interval["estimate"] is not None:
                    low = -np.inf if interval["low"] is None else interval["low"]
                    high = np.inf if interval["high"] is None else interval["high"]
                    scores[kind].append((low <= truth <= high, (high - low) / (abs(truth) or 1)))
        line = {"Outcome": name} | dict.fromkeys(("Quantiles", "Ratios", "Counts", "People"), "")
        for kind, pairs in scores.items():
            covers, widths = np.transpose(pairs)
            line[kind] = (
                f"{covers.mean():.0%}, {np.median(widths):.0%}, {np.isinf(widths).mean():.0%}"
            )
        lines.append(line)
    print_table(lines)


ROW_COUNT, PERSON_COUNT, GROUP_COUNT = 1_000_000, 200_000, 100
STATISTICS = {"count": "count", "sum": "value_total", "mean": "value_mean", "median": "value_p50"}
# The rows a person may have in a group, the groups they may be in, and the largest value. The peer
# gets the best of these against the true figures, which no user could choose.
PEER_BOUNDS = {
    "each row": [(1, 9, 400), (1, 11, 600), (2, 9, 400), (2, 10, 300)],
    "each person": [(9, 1, 300), (10, 1, 400), (11, 1, 300), (12, 1, 400)],
}


def make_purchases(grouped_by):
    rng = np.random.default_rng(0)
    people, groups = rng.integers(PERSON_COUNT, size=ROW_COUNT), rng.integers(100, size=ROW_COUNT)
    groups = groups if grouped_by == "each row" else groups[people]
    levels = 3 + rng.normal(0, 0.5, PERSON_COUNT)[people] + groups / GROUP_COUNT
    values = rng.lognormal(levels, 0.8).round(2)
    return pl.DataFrame(
        {"person": people, "group": np.char.add("g", groups.astype(str)), "value": values}
    )


def score_runs(name, runs, truth):
    """`runs` has the CPU seconds and the figures of each run."""
    both = pl.concat(truth.join(figures, "group", suffix="_dp") for _, figures in runs)
    errors = {key: (both[f"{key}_dp"] / both[key] - 1).abs().mean() for key in STATISTICS}
    seconds = np.median([run[0] for run in runs])
    return {"Tool": name, **errors, "All four": np.mean([*errors.values()]), "CPU seconds": seconds}


def run_incrowd(path):
    start, options = time.process_time(), {"mean": "value", "quantile": "value", "epsilon": 1}
    table = incrowd.summarize(path, person="person", by="group", **options).table
    return time.process_time() - start, table.select("group", **STATISTICS)


def compare_with_opendp(runs=3, python=None):
    """Mean relative errors over the groups, at the same ρ. Only OpenDP is told the bounds."""
    python = python or peer_python("opendp", "opendp[polars,numpy]==0.17.0")
    script, rho = Path(__file__).with_name("summarize_opendp.py"), Budget(1, DEFAULT_DELTA).rho
    value = pl.col("value")
    for grouped_by, candidates in PEER_BOUNDS.items():
        frame = make_purchases(grouped_by)
        truth = frame.group_by("group").agg(
            count=pl.len(), sum=value.sum(), mean=value.mean(), median=value.median()
        )
        with tempfile.TemporaryDirectory() as directory:
            frame.write_parquet(path := Path(directory, "rows.parquet"))
            lines = []
            for bounds in candidates:
                line = [python, "-W", "ignore", script, path, *map(str, (rho, *bounds, runs))]
                outputs = map(json.loads, subprocess.check_output(line).splitlines())
                results = [(seconds, pl.DataFrame(figures)) for seconds, figures in outputs]
                lines.append(score_runs(f"OpenDP {bounds}", results, truth))
            own = score_runs("incrowd", [run_incrowd(path) for _ in range(int(runs))], truth)
        print(f"A group for {grouped_by}")
        print_table([min(lines, key=lambda line: line["All four"]), own])


if __name__ == "__main__":
    jobs = {"retail": measure_retail, "coverage": measure_coverage, "opendp": compare_with_opendp}
    jobs[sys.argv[1]](*sys.argv[2:])
