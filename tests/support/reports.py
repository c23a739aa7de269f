"""Small tables with a known structure, for tests of the reports."""

from datetime import date, timedelta

import numpy as np
import polars as pl


def make_customers(rows, seed=0):
    """`churn` depends on `plan` and `calls`, and `spend` on `age`; `region` is unrelated."""
    rng = np.random.default_rng(seed)
    age, calls = rng.integers(18, 80, rows), rng.poisson(2, rows)
    plan = rng.choice(["basic", "plus"], rows)
    odds = np.exp(-3.5 + 2 * (plan == "plus") + 0.8 * calls)
    return pl.DataFrame(
        {
            "age": age,
            "calls": calls,
            "plan": plan,
            "region": rng.choice(["north", "south", "west"], rows),
            "spend": (2 * age + rng.normal(0, 15, rows)).round(2),
            "churn": np.where(rng.random(rows) < odds / (1 + odds), "yes", "no"),
        }
    )


def make_physicians(people, weeks, seed=0):
    """`visits` come in waves, and raise `scripts` in their own week and in the next."""
    rng = np.random.default_rng(seed)
    visits = rng.poisson(rng.uniform(0.3, 3, weeks), (people, weeks))
    senior = rng.integers(0, 2, (people, 1))
    pushed = 0.15 * visits + 0.1 * np.roll(visits, 1, axis=1) + 0.5 * senior
    scripts = rng.poisson(rng.gamma(3, 1, (people, 1)) * np.exp(pushed))
    return pl.DataFrame(
        {
            "doctor": np.repeat(np.arange(people), weeks),
            "week": [date(2024, 1, 1) + timedelta(weeks=w) for w in range(weeks)] * people,
            "senior": np.repeat(senior, weeks),
            "visits": visits.ravel(),
            "scripts": scripts.ravel(),
        }
    )


def shuffle_columns(frame, *names):
    """The same columns, but with `names` (or all) no longer related to any other."""
    rng = np.random.default_rng(1)
    return frame.with_columns(frame[n][rng.permutation(len(frame))] for n in names or frame.columns)


def get_grades(report):
    return {finding["topic"]: finding["grade"] for finding in report["verdict"]["findings"]}
