"""A table of subscribers whose churn follows a known logistic model."""

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.simulation.batches import SimulatedBatches, split_people

COEFFICIENTS = {
    "Intercept": -0.6,
    "plan[T.plus]": -0.4,
    "plan[T.premium]": -0.9,
    "newsletter[T.True]": -0.5,
    "age": -0.025,
    "support_calls": 0.45,
}
FORMULA = "churn ~ plan + newsletter + age + support_calls"


def simulate_customers(people: int, rng: np.random.Generator) -> SimulatedBatches:
    truth = {"formula": FORMULA, "family": "logit", "coefficients": COEFFICIENTS}
    return ((_draw_customers(ids, rng), truth) for ids in split_people(people, 1))


def _draw_customers(ids: Ints, rng: np.random.Generator) -> pl.DataFrame:
    people = len(ids)
    age = np.clip(18 + rng.gamma(4, 6.5, people), 18, 95).astype(int)
    income = np.exp(10.2 + 0.6 * np.sin((age - 18) / 22) + rng.normal(0, 0.45, people))
    plan = np.digitize(np.log(income) - 10.7 + rng.logistic(0, 0.4, people), [0, 0.8])
    newsletter = rng.random(people) < 0.3 + 0.12 * plan
    calls = rng.poisson(rng.gamma(2, 0.7, people))
    buys = rng.random(people) < 0.2 + 0.15 * plan
    terms = [np.ones(people), plan == 1, plan == 2, newsletter, age, calls]
    log_odds = np.column_stack(terms) @ list(COEFFICIENTS.values())
    regions = rng.choice(5, people, p=[0.3, 0.25, 0.2, 0.15, 0.1])
    return pl.DataFrame(
        {
            "customer_id": "C" + pl.Series(ids).cast(pl.String).str.zfill(7),
            "age": age,
            "region": pl.Series(["north", "south", "east", "west", "centre"]).gather(regions),
            "income": pl.Series(
                np.where(rng.random(people) < 0.06, np.nan, income.round()), nan_to_null=True
            ).cast(pl.Int64),
            "joined": np.datetime64("2025-12-31") - (2000 * rng.beta(1.2, 2, people)).astype(int),
            "plan": pl.Series(["basic", "plus", "premium"]).gather(plan),
            "newsletter": newsletter,
            "extras_spend": (buys * rng.lognormal(3 + 0.4 * plan, 0.8)).round(2),
            "support_calls": calls,
            "churn": (rng.logistic(0, 1, people) < log_odds).astype(int),
        }
    )
