"""A count model fitted to a real and a protected panel by each of the four estimators."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.core.backends.local import LocalBackend
from incrowd.errors import UserError
from incrowd.evaluation.counts import ESTIMATORS, fit_count_model
from incrowd.evaluation.exact import ExactSession
from incrowd.inference.population import PopulationEstimate
from incrowd.io.table import Table
from incrowd.regression.design import Design
from incrowd.regression.public import select_complete_cases
from incrowd.regression.variables import infer_variables
from incrowd.spec.formula import Formula, parse_formula
from incrowd.spec.schema import ColumnSchema, Schema

_ZERO = 1e-12  # a real coefficient this small has no relative error


@dataclass(frozen=True)
class EstimatorComparison:
    """The terms that an estimator identifies on the real panel."""

    real: dict[str, float]
    protected: dict[str, float]  # NaN where the protected panel does not identify the term

    @property
    def mapd(self) -> float:
        """The mean of |real − protected| / |real|. A lost term counts as a coefficient of 0."""
        gaps = [abs(np.nan_to_num(self.protected[t]) / b - 1) for t, b in self.real.items()]
        return float(np.mean(gaps))


def compare_estimators(
    real: pl.DataFrame, protected: pl.DataFrame, model: str, person: str
) -> dict[str, EstimatorComparison]:
    """By estimator: pooled Poisson, negative binomial, random effects and fixed effects."""
    design = make_exact_design(parse_formula(model, real.columns, person), real)
    terms = list(design.terms())
    # As linear, so that a count which a mask has made negative is clamped and not left out.
    samples = [
        select_complete_cases(design, frame, "linear", person) for frame in (real, protected)
    ]
    if not len(samples[0][1]) or samples[0][1].min() < 0:
        raise UserError(f"{model} needs complete rows, and an outcome that is never negative.")
    compared = {}
    for estimator in ESTIMATORS:
        fits = [fit_count_model(estimator, x, y.clip(0), people) for x, y, people in samples]
        if len(known := np.flatnonzero(np.abs(fits[0]) > _ZERO)):
            compared[estimator] = EstimatorComparison(
                *({terms[i]: float(f[i]) for i in known} for f in fits)
            )
    return compared


def average_mapd(compared: dict[str, EstimatorComparison]) -> float:
    return float(np.mean([each.mapd for each in compared.values()])) if compared else np.nan


def make_exact_design(formula: Formula, real: pl.DataFrame) -> Design:
    """The design that a private fit would infer from a typed frame, were there no noise."""
    schema = Schema({name: _declare_dtype(real[name].dtype) for name in formula.columns})
    population = PopulationEstimate(len(real) + 1, len(real) + 1)
    with closing(LocalBackend(Table.of(real.select(formula.columns)))) as backend:
        session = ExactSession(backend)
        return Design(formula, infer_variables(session, formula, schema, {}, population, 1.0))


def _declare_dtype(dtype: pl.DataType) -> ColumnSchema:
    if dtype.is_numeric():
        return ColumnSchema("number", decimals=0, decimal_mark=".")
    if dtype.is_temporal():
        return ColumnSchema("time" if dtype == pl.Time else "datetime")
    return ColumnSchema("boolean" if dtype == pl.Boolean else "category")
