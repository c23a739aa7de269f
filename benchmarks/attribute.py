"""`python benchmarks/attribute.py accuracy|coverage|cause|noise|rhythms|tails|speed`.

`accuracy` runs the five that follow it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import command, print_table

import incrowd
from incrowd.attribution.config import AttributionConfig
from incrowd.attribution.credit import attribute_log
from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import Budget
from incrowd.core.mechanisms import ExactNoise
from incrowd.core.session import PrivateSession
from incrowd.io.table import Table
from incrowd.spec.schema import Schema

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.journeys import VALUE_DISTRIBUTIONS, draw_values, repeat_conversions

NO_NOISE, DELTA, RUNS = 1e9, 1e-6, 20
CHANNELS = {"search": 0.15, "social": 0.08, "print": 0.0}


def simulate_runner(people, seed=0, **options):
    """The truth, and a function from ε and methods to each (method, figure)'s interval."""
    simulation = incrowd.simulate("journeys", people=people, seed=seed, **options)
    return simulation.truth, make_runner(simulation.data)


def make_runner(log, value=None):
    """A function from ε and methods to the intervals of conversions, or of revenue by `value`."""
    engine = LocalBackend(Table.of(log), "person")  # shared, so that the log is sorted once

    def run(epsilon, *methods):
        session = PrivateSession(engine, Budget(epsilon, DELTA), ExactNoise())
        config = AttributionConfig("time", "channel", "conversion", methods or ("logistic",), value)
        credit = attribute_log(session, config, Schema())
        estimates = credit.revenue or credit.conversions
        return {
            (method, name): part
            for method, split in estimates.methods.items()
            for name, part in zip(
                [*credit.log.channels, "base", "total"],
                [*split.channels, split.base, estimates.total],
                strict=True,
            )
        }

    return run


def noise():
    """The median gap between ε = 1 and no noise, on one log."""
    rows = []
    for people, channels in ((100_000, 2), (100_000, 5), (1_000_000, 5)):
        _, run = simulate_runner(people, channels=channels)
        exact, runs = run(NO_NOISE), [run(1) for _ in range(RUNS)]
        for key, part in sorted(list(exact.items())[:channels], key=lambda item: -item[1].estimate):
            gap = np.median([abs(one[key].estimate / part.estimate - 1) for one in runs])
            row = {"people": f"{people:,}", "channels": channels, "channel": key[1]}
            rows.append(row | {"credit": f"{part.estimate:,.0f}", "median gap": f"{gap:.2%}"})
    print_table(rows)


def coverage():
    """How often intervals at ε = 1 hold the method's value in a population, scaled to the log."""
    population, others = 500_000, ("shapley", "markov", "last")
    exact = simulate_runner(population, channels=CHANNELS)[1](NO_NOISE, "logistic", *others)
    rows = {}
    for people, repeats in ((8000, 100), (40_000, 40)):
        runs = []
        for seed in range(1, repeats + 1):
            _, run = simulate_runner(people, seed, channels=CHANNELS)
            runs.append(run(1) | run(1, *others))
        for (method, name), part in exact.items():
            has_no_effect = name == "print" and method in ("logistic", "shapley")
            value = 0 if has_no_effect else part.estimate * people / population
            share = np.mean([r[method, name].low <= value <= r[method, name].high for r in runs])
            row = {"people": f"{people:,}", "logs": repeats, "method": method}
            rows.setdefault((people, method), row)[name] = f"{share:.0%}"
    print_table(list(rows.values()))


def cause():
    """Credit at ε = 1 against what each channel truly caused, among 200,000 people."""
    rows = []
    for confounded in (False, True):
        truth, run = simulate_runner(200_000, channels=CHANNELS, confounded=confounded)
        actual = run(1, "logistic", "markov", "last")
        for one in truth["channels"]:
            name, methods = one["channel"], dict.fromkeys(method for method, _ in actual)
            row = {"confounded": confounded, "channel": name, "caused": f"{one['conversions']:,}"}
            rows.append(row | {m: f"{actual[m, name].estimate:,.0f}" for m in methods})
    print_table(rows)


def rhythms(log_count=5):
    """Errors against the causal truth at ε = 1, as shares of the largest true credit."""
    hour = pl.when(conversion=1).then(9).otherwise(18)
    next_morning = (pl.col("time") + pl.duration(days="conversion")).cast(pl.Datetime("us"))
    cases = {
        "--rhythms": (True, pl.col("time")),
        "touches at 18:00, sales at 09:00": (False, next_morning + pl.duration(hours=hour)),
    }
    rows = []
    for case, (has_rhythms, time) in cases.items():
        errors, covers_zero = [], []
        for seed in range(log_count):
            options = {"channels": CHANNELS, "periods": 20, "rhythms": has_rhythms}
            simulation = incrowd.simulate("journeys", people=50_000, seed=seed, **options)
            caused = {one["channel"]: one["conversions"] for one in simulation.truth["channels"]}
            credit = make_runner(simulation.data.with_columns(time=time))(1)
            gaps = [credit["logistic", name].estimate - count for name, count in caused.items()]
            errors.append(np.array(gaps) / max(caused.values()))
            covers_zero.append(
                credit["logistic", "print"].low < 0 < credit["logistic", "print"].high
            )
        row = {"case": case} | {
            name: f"{column.mean():+.1%} ± {column.std():.1%}"
            for name, column in zip(CHANNELS, np.transpose(errors), strict=True)
        }
        rows.append(row | {"holds 0": f"{sum(covers_zero)} of {log_count}"})
    print_table(rows)


def tails(log_count=5, run_count=4):
    """How often intervals at ε = 1 hold the noiseless `last` credit of the same log."""
    log = incrowd.simulate("journeys", people=20_000, seed=0, periods=10, impressions=4).data
    cases = {name: (draw_values, name, "value") for name in VALUE_DISTRIBUTIONS}
    cases |= {f"Zipf {exponent}": (repeat_conversions, exponent, None) for exponent in (2, 2.6)}
    rows = []
    for case, (transform, parameter, value) in cases.items():
        covered, errors, open_count = [], [], 0
        for seed in range(log_count):
            run = make_runner(transform(log, parameter, seed), value)
            exact = {key: one.estimate for key, one in run(NO_NOISE, "last").items()}
            for _ in range(run_count):
                credit = run(1, "last")
                total = credit["last", "total"]
                covered.append([credit[k].low <= x <= credit[k].high for k, x in exact.items()])
                errors.append(abs(total.estimate / exact["last", "total"] - 1))
                open_count += total.high == np.inf
        shares = np.mean(covered, axis=0)
        row = {"case": case, "coverage": f"{shares.min():.0%} to {shares.max():.0%}"}
        rows.append(row | {"open": open_count, "error of total": f"{np.median(errors):.0%}"})
    print_table(rows)


def accuracy():
    coverage()
    cause()
    noise()
    rhythms()
    tails()


def speed():
    """No open tool does this with a guarantee, so there is no peer."""
    rng = np.random.default_rng(0)
    log = incrowd.simulate("journeys", people=1_205_000, seed=0).data
    options = [f"--{name}={name}" for name in ("person", "time", "channel", "conversion")]
    clock = pl.duration(seconds=pl.Series(rng.integers(0, 86_400, len(log))))
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        dated, stamped = Path(directory) / "dates.csv", Path(directory) / "timestamps.parquet"
        log.write_csv(dated)
        log.with_columns(pl.col("time").cast(pl.Datetime("us")) + clock).write_parquet(stamped)
        for path in (dated, stamped):
            seconds, megabytes = command("attribute", path, "--epsilon=1", *options)
            row = {"file": path.name, "events": f"{len(log):,}"}
            rows.append(row | {"seconds": round(seconds, 1), "peak MB": round(megabytes)})
    print_table(rows)


if __name__ == "__main__":
    parts = accuracy, coverage, cause, noise, rhythms, tails, speed
    {part.__name__: part for part in parts}[sys.argv[1]]()
