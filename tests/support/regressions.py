"""Tables drawn from a known generalised linear model, and a quick seeded fit."""

import numpy as np
import polars as pl

from incrowd.commands.regress import POPULATION_SHARE
from incrowd.inference.population import estimate_population
from incrowd.regression.model import fit_model
from incrowd.spec.formula import parse_formula
from incrowd.spec.schema import parse_schema
from support.noise import make_session

FAMILIES = ("logit", "linear", "poisson", "negbin")
FORMULA = "y ~ age + spend + member + region"
TRUTH = {
    "Intercept": -1.4,
    "age": 0.02,
    "spend": -0.004,
    "member": 0.6,
    "region[T.north]": -0.3,
    "region[T.west]": 0.4,
}
SCHEMA = {
    "columns": {
        "age": {"kind": "number", "min": -50, "max": 150},
        "spend": {"kind": "number", "min": 0, "max": 100_000},
        "member": {"kind": "integer", "min": 0, "max": 1},
        "region": {"values": ["east", "north", "west"]},
    }
}


def draw_table(family, people, seed, periods=1):
    """`spend` is lognormal and tied to `age`. With periods, each person has a gamma factor."""
    rng, rows = np.random.default_rng([seed, 1]), people * periods
    age = np.repeat(rng.normal(45, 12, people), periods)
    spend = np.exp(3.5 + (age - 45) / 24 + rng.normal(0, 0.85, rows))
    member = (rng.random(rows) < 0.25).astype(int)
    region = np.repeat(rng.choice(3, people, p=[0.5, 0.3, 0.2]), periods)
    terms = np.column_stack([np.ones(rows), age, spend, member, region == 1, region == 2])
    predictor = terms @ list(TRUTH.values())
    if family == "logit":
        y = rng.binomial(1, 1 / (1 + np.exp(-predictor)))
    elif family == "linear":  # skewed errors, wider for members
        y = predictor + (rng.gamma(4, 0.5, rows) - 2) * (1 + member / 2)
    else:
        is_mixed = family == "negbin" or periods > 1
        factor = np.repeat(rng.gamma(2, 0.5, people), periods) if is_mixed else 1
        y = rng.poisson(np.exp(predictor) * factor)
    names = pl.Series(["east", "north", "west"]).gather(region)
    table = pl.DataFrame({"y": y, "age": age, "spend": spend, "member": member, "region": names})
    return table.with_columns(who=np.repeat(np.arange(people), periods)) if periods > 1 else table


OUTCOME_SHAPES = {  # a sampler of the control arm's outcome, and its mean
    "normal": (lambda rng, n: rng.normal(50, 10, n), 50),
    "gamma": (lambda rng, n: rng.gamma(2, 25, n), 50),
    "lognormal, σ = 1": (lambda rng, n: rng.lognormal(3, 1, n), np.exp(3.5)),
    "lognormal, σ = 2": (lambda rng, n: rng.lognormal(3, 2, n), np.exp(5)),
    "Pareto, α = 2.5": (lambda rng, n: 10 + 10 * rng.pareto(2.5, n), 50 / 3),
    "Pareto, α = 1.5": (lambda rng, n: 10 + 10 * rng.pareto(1.5, n), 30),
    "Pareto, α = 1.1": (lambda rng, n: 10 + 10 * rng.pareto(1.1, n), 110),
    "0.4% large accounts": (
        lambda rng, n: np.where(rng.random(n) < 0.004, rng.gamma(100, 100, n), rng.gamma(4, 10, n)),
        0.004 * 10_000 + 0.996 * 40,
    ),
    "10% refunds": (
        lambda rng, n: rng.lognormal(3, 1.5, n) * rng.choice([-1, 1], n, p=[0.1, 0.9]),
        0.8 * np.exp(3 + 1.5**2 / 2),
    ),
    "95% zeros": (
        lambda rng, n: rng.lognormal(4, 1.2, n) * (rng.random(n) < 0.05),
        0.05 * np.exp(4 + 1.2**2 / 2),
    ),
}
LIFT = 0.2


def draw_experiment(shape, seed, row_count=20_000):
    """A table for `y ~ treated`, where treatment raises the outcome by LIFT, and the truth."""
    rng, (sample, mean) = np.random.default_rng([seed, 2]), OUTCOME_SHAPES[shape]
    treated = rng.integers(0, 2, row_count)
    y = (sample(rng, row_count) * (1 + LIFT * treated)).round(2)
    return pl.DataFrame({"y": y, "treated": treated}), (mean, LIFT * mean)


def draw_unequal_panel(exponent, seed, people=5000):
    """Rows a person follow Zipf's law, and spend grows with them. The truth is the exact fit."""
    rng = np.random.default_rng([seed, 3])
    row_counts = np.minimum(rng.zipf(exponent, people), 3000)
    who = np.repeat(np.arange(people), row_counts)
    treated = rng.integers(0, 2, people)[who]
    y = (rng.lognormal(3, 0.6, len(who)) * row_counts[who] ** 0.3 * (1 + LIFT * treated)).round(2)
    control_mean = y[treated == 0].mean()
    truth = control_mean, y[treated == 1].mean() - control_mean
    return pl.DataFrame({"y": y, "treated": treated, "who": who}), truth


SURVEY_DESIGNS = {  # each row's relative probability of being sampled, from its outcome
    "lognormal weights": lambda rng, y: rng.lognormal(-2.5, 0.8, len(y)),
    "sampled by outcome": lambda rng, y: np.where(y > y.mean(), 1, 0.15),
    "undersampled stratum": lambda rng, y: np.where(
        rng.random(len(y)) < 0.2 + 0.2 * (y > 0), 0.05, 1
    ),
}


def draw_survey(design, family, row_count, seed):
    """A sample of `draw_table`'s population, with inverse probabilities in the column `w`."""
    rng, table = np.random.default_rng([seed, 4]), draw_table(family, 10 * row_count, seed)
    probability = np.minimum(SURVEY_DESIGNS[design](rng, table["y"].to_numpy()), 1)
    table = table.with_columns(w=(250 / probability).round(2))
    return table.filter(rng.random(len(table)) < probability).head(row_count)


def check_intervals(model, expected):
    """Whether each coefficient's interval holds its `expected` value."""
    return [c.low <= value <= c.high for c, value in zip(model.coefficients, expected, strict=True)]


def quick_fit(table, formula, epsilon, family=None, schema=None, person=None, seed=0, **options):
    """What `incrowd.regress` fits, with seeded noise and no ledger."""
    session = make_session(table, epsilon, person=person, seed=seed)
    population = estimate_population(session, POPULATION_SHARE * session.budget.rho)
    parsed, declared = parse_formula(formula, table.columns, person), parse_schema(schema or {})
    rho, delta = session.budget.rho_left, session.budget.delta_left
    return fit_model(session, parsed, family, declared, population, rho, delta=delta, **options)


def covered(model):
    """For each true term that the model has, whether its interval holds the truth."""
    return {c.term: c.low <= TRUTH[c.term] <= c.high for c in model.coefficients if c.term in TRUTH}
