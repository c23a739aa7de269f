"""A model's terms on rows that need no protection, with the meaning that they have in a fit."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.core.kernels.expressions import evaluate_numbers
from incrowd.core.kernels.partition import Partition
from incrowd.errors import require_columns
from incrowd.regression.design import Design
from incrowd.regression.model import Model
from incrowd.regression.outcome import infer_family, make_outcome_axis, restrict_to_family
from incrowd.spec.expressions import Expr
from incrowd.spec.glm import Family

_MAX_LOG = 30.0


def make_design_matrix(design: Design, frame: pl.DataFrame, names: Iterable[str]) -> Floats:
    """One column for each term named; a row that a fit would leave out is all NaN."""
    require_columns(design.formula.predictor_columns, frame.columns, "The formula")
    terms = design.terms()
    return _evaluate_matrix([terms[name].value for name in names], frame)


def evaluate_outcome(design: Design, frame: pl.DataFrame, family: Family) -> Floats:
    """The outcome as a number; NaN where it is missing or does not suit the family."""
    return _evaluate_matrix([restrict_to_family(design.outcome().value, family)], frame)[:, 0]


def select_complete_cases(
    design: Design, frame: pl.DataFrame, family: Family, person: str | None
) -> tuple[Floats, Floats, Ints]:
    """The terms, outcome and person's number of each row that a fit would use."""
    x, y = (
        make_design_matrix(design, frame, design.terms()),
        evaluate_outcome(design, frame, family),
    )
    people = (
        frame[person].rank("dense").fill_null(0).to_numpy() if person else np.zeros(len(y), int)
    )
    usable = ~np.isnan(x[:, 0] + y)
    return x[usable], y[usable], people[usable]


def choose_family(design: Design, frame: pl.DataFrame) -> Family:
    """The family that a private fit would choose, were there no noise."""
    axis = make_outcome_axis(design.outcome().value)
    return infer_family(
        (_evaluate_matrix([axis.code], frame) == np.arange(axis.size)).sum(0), sigma=0
    )


def predict(model: Model, frame: pl.DataFrame) -> Floats:
    """Each row's expected outcome. Under fixed effects, only ratios within a person mean much."""
    terms = make_design_matrix(model.design(), frame, model.terms)
    return compute_means(model.family, terms @ np.array(model.estimates))


def compute_means(family: str, predictor: Floats) -> Floats:
    if family == "linear":
        return predictor
    rates = np.exp(predictor.clip(-_MAX_LOG, _MAX_LOG))
    return rates / (1 + rates) if family == "logit" else rates


def _evaluate_matrix(values: list[Expr], frame: pl.DataFrame) -> Floats:
    rows = Partition.of(frame, None)
    matrix = np.column_stack([evaluate_numbers(value, rows) for value in values])
    matrix[~np.isfinite(matrix).all(axis=1)] = np.nan
    return matrix
