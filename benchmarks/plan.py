"""`python benchmarks/plan.py accuracy|speed`: the planner's forecasts against what is delivered."""

import sys
from contextlib import suppress

import common
import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf

import incrowd

RUN_COUNTS = {1_000: 24, 10_000: 12, 100_000: 8, 1_000_000: 4}  # by number of people
FAMILIES = {"logit": sm.families.Binomial(), "linear": sm.families.Gaussian()}
PREDICTORS = [f"x{i}" for i in range(5)]


def simulate_table(people, family, rng):
    """Independent terms of standard deviation 1: three normal, one skewed and one binary."""
    x = rng.normal(size=(people, 5))
    x[:, 3], x[:, 4] = rng.gamma(4, 0.5, people) - 2, 2.0 * (x[:, 4] > 0)
    predictor = x @ [0.4, -0.3, 0.0, 0.2, 0.2]
    noise = rng.logistic(size=people) if family == "logit" else rng.normal(size=people)
    y = (noise < predictor - 2).astype(int) if family == "logit" else predictor + noise
    return pl.DataFrame(x, PREDICTORS).with_columns(y=y)


def measure_regression(people, family, epsilon):
    frame = simulate_table(people, family, np.random.default_rng(people))
    model = f"y ~ {' + '.join(PREDICTORS)}"
    exact = smf.glm(model, frame.to_pandas(), family=FAMILIES[family]).fit().params
    options, runs = {"family": family, "epsilon": epsilon, "one_row_per_person": True}, []
    for _ in range(RUN_COUNTS[people]):
        with suppress(incrowd.Refusal):
            runs.append(incrowd.regress(frame, model, **options))
    errors = np.array([[run.params[x] - exact[x] for x in PREDICTORS] for run in runs])
    label = f"regress, {family}"
    label += (
        f" ({RUN_COUNTS[people] - len(runs)} refused)" if len(runs) < RUN_COUNTS[people] else ""
    )
    rate = frame["y"].mean() if family == "logit" else None
    plan = incrowd.plan(people=people, epsilon=epsilon, model=model, family=family, rate=rate)
    return make_row(label, people, epsilon, plan.methods["regress"]["error"], errors)


def measure_synthesis(people, epsilon, method="marginal"):
    """Ten normal columns, each correlated at 0.5 with the one before."""
    indices = np.arange(10)
    truth = 0.5 ** np.abs(indices - indices[:, None])
    x = np.random.default_rng(people).multivariate_normal(0 * indices, truth, people).round(2)
    errors = []
    for _ in range(3 if method == "marginal" else 1):
        synthetic = (
            incrowd.share(pl.DataFrame(x), epsilon=epsilon, method=method, one_row_per_person=True)
            .data.drop_nulls()
            .to_numpy()
        )
        errors.append((np.corrcoef(synthetic.T) - np.corrcoef(x.T))[np.triu_indices(10, 1)])
    plan = incrowd.plan(people=people, epsilon=epsilon, columns=10)
    name = "gan" if method == "gan" else "share"
    return make_row(name, people, epsilon, plan.methods[name]["error"], np.array(errors))


def make_row(method, people, epsilon, predicted, errors):
    delivered = float(np.median(np.sqrt(np.mean(errors**2, axis=1))))  # of a typical run
    row = {"Method": method, "People": f"{people:,}", "ε": epsilon, "Predicted": predicted}
    return row | {"Delivered": delivered, "Ratio": round(delivered / predicted, 2)}


def measure_accuracy():
    cases = [(n, family, 1) for family in FAMILIES for n in RUN_COUNTS]
    common.print_table([measure_regression(*case) for case in (*cases, (1_000, "logit", 3))])
    common.print_table(
        [
            measure_synthesis(3_000, 1),
            measure_synthesis(30_000, 1),
            measure_synthesis(30_000, 1, "gan"),
        ]
    )


def measure_speed():
    options = ["--people", 50_000, "--epsilon", 1, "--model", "y ~ a + b + c"]
    seconds = min(common.command("plan", *options)[0] for _ in range(3))
    common.print_table([{"Job": "`plan` without data", "Seconds": seconds}])


if __name__ == "__main__":
    {"accuracy": measure_accuracy, "speed": measure_speed}[sys.argv[1]]()
