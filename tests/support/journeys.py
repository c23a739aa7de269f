"""Event logs for tests, and reference implementations of the credit."""

import math
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl

import incrowd
from support.noise import seeded

COLUMNS = {"person": "person", "time": "time", "channel": "channel", "conversion": "conversion"}
NOISELESS_EPSILON = 1e9


@cache
def simulate_log(people=8000, seed=0, **options):
    simulation = incrowd.simulate("journeys", people=people, seed=seed, **options)
    return simulation.data, simulation.truth


def attribute(log, epsilon=NOISELESS_EPSILON, seed=0, **options):
    with seeded(seed):
        return incrowd.attribute(log, epsilon=epsilon, delta=1e-6, **COLUMNS | options)


def get_credit(result, method=None, key="conversions"):
    """Each channel's figure, and the base's under None."""
    figures = result.figures["methods"][method or result.figures["method"]]
    base = figures["base" if key == "conversions" else "base_revenue"]
    return {one["channel"]: one[key] for one in figures["channels"]} | {None: base}


def make_log(rows):
    names = ["person", "time", "channel", "conversion", "value"]
    types = [pl.Int64, pl.Int64, pl.String, pl.Int64, pl.Float64]
    return pl.DataFrame(rows, schema=dict(zip(names, types, strict=True)), orient="row")


def split_journeys(log, lookback=math.inf, conversion_is_touch=False):
    """Each journey's touches as (time, on a conversion row, channel), and its value or None."""
    for _, rows in log.sort("time", "conversion", "channel", "value").group_by("person"):
        path = []
        for _, time, channel, converts, value in rows.iter_rows():
            if channel is not None and (conversion_is_touch or not converts):
                path.append((time, converts, channel))
            if converts:
                yield [touch for touch in path if time - touch[0] <= lookback], value
                path = []
        if path:
            yield path, None


def compute_rule_credit(paths, rule, half_life=None, by_value=False):
    credit = defaultdict(float)
    for path, value in paths:
        if value is None:
            continue
        weights = {
            "first": [touch[:2] == path[0][:2] for touch in path],
            "last": [touch[:2] == path[-1][:2] for touch in path],
            "linear": [1 for _ in path],
            "decay": [2 ** (touch[0] / half_life) for touch in path],
        }[rule]
        for touch, weight in zip(path or [[None]], weights or [1], strict=True):
            credit[touch[-1]] += (value if by_value else 1) * weight / (sum(weights) or 1)
    return credit


def compute_markov_credit(paths):
    """Removal effects, by solving the chain again without each channel."""
    moves, credit = Counter(), {None: sum(not path for path, _ in paths)}
    for path, value in paths:
        states = ["start", *(touch[-1] for touch in path), "lost" if value is None else "won"]
        moves.update(pairwise(states) if path else ())
    states = sorted({source for source, _ in moves}, key=lambda state: state != "start")
    table = np.array([[moves[a, b] for b in [*states, "won", "lost"]] for a in states], float)

    def compute_probability(without):
        probabilities = table / table.sum(axis=1, keepdims=True)
        probabilities[[state == without for state in states]] = 0
        return np.linalg.solve(np.eye(len(states)) - probabilities[:, :-2], probabilities[:, -2])[0]

    effects = {
        state: 1 - compute_probability(state) / compute_probability(None) for state in states[1:]
    }
    total = table[:, -2].sum() / sum(effects.values())
    return credit | {state: effect * total for state, effect in effects.items()}


def _draw_large_accounts(rng, count, account_count=100):
    """Lognormal values, and `account_count` values that together hold half of the total."""
    values = rng.lognormal(3.5, 0.5, count)
    mean = values.sum() / account_count
    values[rng.choice(count, account_count, replace=False)] = rng.normal(
        mean, mean / 10, account_count
    )
    return values


VALUE_DISTRIBUTIONS = {
    "lognormal 0.5": lambda rng, count: rng.lognormal(3.5, 0.5, count),
    "lognormal 2": lambda rng, count: rng.lognormal(3, 2, count),
    "Pareto 2": lambda rng, count: 20 * (1 + rng.pareto(2, count)),
    "Pareto 1.3": lambda rng, count: 20 * (1 + rng.pareto(1.3, count)),
    "Pareto 0.8": lambda rng, count: 20 * (1 + rng.pareto(0.8, count)),
    "large accounts": _draw_large_accounts,
    "refunds": lambda rng, count: rng.lognormal(3, 1.5, count) * rng.choice([1, 1, -1], count),
}


def draw_values(log, distribution, seed=0):
    """`log` with each conversion's value drawn from one of `VALUE_DISTRIBUTIONS`."""
    converts, values = log["conversion"].to_numpy() > 0, np.zeros(len(log))
    rng = np.random.default_rng(seed)
    values[converts] = VALUE_DISTRIBUTIONS[distribution](rng, converts.sum()).round(2)
    return log.with_columns(value=values)


def repeat_conversions(log, exponent, seed=0):
    """`log` with each conversion repeated a Zipf-distributed number of times, up to 5,000."""
    counts = np.random.default_rng(seed).zipf(exponent, len(log)).clip(1, 5000)
    return log[np.repeat(np.arange(len(log)), np.where(log["conversion"] > 0, counts, 1))]
