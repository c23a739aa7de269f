"""`incrowd.regress`: a private regression whose intervals include the noise."""

import math
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.blocks import Block, TextTable
from incrowd.commands.optional_columns import ColumnOptions
from incrowd.commands.options import (
    Argument,
    Data,
    PrivacyOptions,
)
from incrowd.commands.results import Result
from incrowd.commands.runner import PrivateJob, open_private_job
from incrowd.commands.signatures import command
from incrowd.errors import require_columns
from incrowd.inference.population import estimate_population
from incrowd.io.frames import convert_frame
from incrowd.io.read import read_table
from incrowd.io.table import FrameKind
from incrowd.regression import public
from incrowd.regression.model import Coefficient, Model, check_model, fit_model
from incrowd.release.guarantee import Guarantee
from incrowd.spec.formula import parse_formula

POPULATION_SHARE = 0.01

_TITLES = {
    "logit": "Logit",
    "linear": "Linear",
    "poisson": "Poisson",
    "negbin": "Negative binomial",
}
_RATIOS = {"logit": "odds ratio", "poisson": "rate ratio", "negbin": "rate ratio"}


@dataclass(frozen=True, repr=False)
class Regression(Result):
    model: Model
    guarantee: Guarantee
    frame_kind: FrameKind
    weights: str | None = None  # the column of survey weights

    @property
    def coefficients(self) -> Any:
        """A frame with a row for each term. An open side of an interval is infinite."""
        types = {"low": pl.Float64, "high": pl.Float64}
        frame = pl.DataFrame(self._records(), schema_overrides=types)
        frame = frame.with_columns(
            pl.col("low").fill_null(-math.inf), pl.col("high").fill_null(math.inf)
        )
        return convert_frame(frame, self.frame_kind)

    @property
    def params(self) -> dict[str, float]:
        return dict(zip(self.model.terms, self.model.estimates, strict=True))

    @property
    def covariance(self) -> Floats:
        return np.array(self.model.covariance)

    def summary(self) -> Regression:
        """As in statsmodels, though printing the result itself shows the same table."""
        return self

    def predict(self, data: Data) -> Floats:
        """Each row's expected outcome, or NaN. It costs no privacy, and protects none of `data`."""
        return public.predict(self.model, read_table(data).collect())

    def to_dict(self) -> dict[str, Any]:
        model = self.model
        return {
            "model": model.formula,
            "family": model.family,
            "effects": model.effects,
            "weights": self.weights,
            "positive": model.positive,
            "coefficients": self._records(),
            "alpha": model.alpha,
            "rows": model.rows,
            "rows_left_out": model.rows_left_out,
            "notes": list(model.notes),
            **self.guarantee.to_dict(),
        }

    def blocks(self) -> list[Block]:
        model, ratio = self.model, _RATIOS.get(self.model.family)
        facts = [f"{_TITLES[model.family]} regression", f"about {model.rows:,} rows"]
        facts += [f"{model.effects} effects"] * (model.effects != "pooled")
        facts += [f"weighted by {self.weights!r}"] * (self.weights is not None)
        facts += [f"outcome {model.positive!r} as 1"] * (model.positive is not None)
        facts += [] if model.alpha is None else [f"alpha {model.alpha:.3g}"]
        header = ["", "coef", "std err", "z", "P>|z|", "[0.025", "0.975]"]
        rows = [_format_row(coefficient, ratio is not None) for coefficient in model.coefficients]
        clustered = ", clustered by person," if self.guarantee.unit == "person" else ""
        return [
            f"{model.formula}\n{', '.join(facts)}.",
            TextTable(header + ([ratio, "[0.025", "0.975]"] if ratio else []), rows),
            *model.notes,
            f"Errors and intervals include both sampling error{clustered} and privacy noise.\n"
            + self.guarantee.describe(),
        ]

    def _records(self) -> list[dict[str, Any]]:
        ratio = _RATIOS.get(self.model.family)
        return [
            c.to_dict()
            | {"p_value": c.p_value}
            | ({ratio.replace(" ", "_"): _compute_ratio(c.estimate)} if ratio else {})
            for c in self.model.coefficients
        ]


@command
def regress(
    data: Argument[Data],
    model: str,
    *,
    family: str | None = None,
    effects: str = "pooled",
    weights: str | None = None,
    **privacy: Unpack[PrivacyOptions],
) -> Regression:
    """Fit a private regression, with intervals that include the noise.

    Args:
        model: The formula, such as "churn ~ plan + np.log1p(calls)".
        effects: How a panel's model treats people: pooled, fixed or random.
        weights: A column of survey weights. A row is left out unless its weight is positive.
    """
    with open_private_job(
        data,
        "regress",
        privacy,
        column_options=ColumnOptions([[weights] if weights else []], model),
    ) as job:
        return fit_regression(job, model, family, effects, weights)


def fit_regression(
    job: PrivateJob, model: str, family: str | None, effects: str, weights: str | None
) -> Regression:
    session, budget = job.session, job.session.budget
    require_columns([weights], session.columns, "`weights=`")
    formula = parse_formula(model, session.columns, job.unit.column, weights)
    check_model(formula, family, effects, session.person, job.schema, weights)
    job.start([*formula.columns, weights], needs_histories=effects != "pooled")
    population = estimate_population(session, POPULATION_SHARE * budget.rho_left)
    fitted = fit_model(
        session,
        formula,
        family,
        job.schema,
        population,
        budget.rho_left,
        effects=effects,
        delta=budget.delta_left,
        weights=weights,
    )
    return Regression(fitted, job.get_guarantee(), job.table.frame_kind, weights)


def _format_row(c: Coefficient, has_ratio: bool) -> list[Any]:
    test = [round(c.estimate / c.std_error, 2), round(c.p_value, 3)]
    ratios = map(_compute_ratio, (c.estimate, c.low, c.high)) if has_ratio else ()
    return [c.term, c.estimate, c.std_error, *test, c.low, c.high, *ratios]


def _compute_ratio(coefficient: float) -> float:
    return math.exp(coefficient) if coefficient < 700 else math.inf
