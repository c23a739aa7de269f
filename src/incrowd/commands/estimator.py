"""`incrowd.PrivateRegression`: `regress` as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from incrowd.arrays import Floats
from incrowd.commands.options import SchemaSource
from incrowd.commands.regress import fit_regression
from incrowd.commands.runner import open_private_job
from incrowd.core.budget import DEFAULT_DELTA
from incrowd.errors import UserError
from incrowd.io.read import read_table

OUTCOME, WEIGHT = "(outcome)", "(weight)"


def _is_logit(estimator: PrivateRegression) -> bool:
    return estimator.family == "logit"


class PrivateRegression(BaseEstimator):
    """A classifier if `family` is logit, and a regressor if it is linear, poisson or negbin.

    The unit is the row, unless `person` or `one_row_per_person` states otherwise.
    Each `fit` spends `epsilon` and is charged to the ledger. `terms` is a formula's right-hand
    side, by default all columns; an array's columns are named x0, x1 and so on. After fitting,
    `result_` has the intervals, and `terms_` names the entries of `coef_`.
    """

    def __init__(
        self,
        *,
        epsilon: float,
        family: str = "logit",
        terms: str = ".",
        delta: float = DEFAULT_DELTA,
        schema: SchemaSource = None,
        person: str | None = None,
        one_row_per_person: bool = False,
        dataset: str | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.family = family
        self.terms = terms
        self.delta = delta
        self.schema = schema
        self.person = person
        self.one_row_per_person = one_row_per_person
        self.dataset = dataset

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` holds survey weights: it changes neither the unit nor the row count."""
        frame, options = self._frame(X, reset=True), self.get_params()
        frame, weights = _add_column(frame, OUTCOME, y, "y"), None
        if sample_weight is not None:
            frame, weights = _add_column(frame, WEIGHT, sample_weight, "sample_weight"), WEIGHT
        formula, family = f"`{OUTCOME}` ~ {options.pop('terms')}", options.pop("family")
        with open_private_job(frame, "regress", options, allows_row_unit=True) as job:
            self.result_ = fit_regression(job, formula, family, "pooled", weights)
        slopes = self.result_.params
        self.intercept_ = slopes.pop("Intercept", 0.0)
        self.terms_, self.coef_ = list(slopes), np.array(list(slopes.values()))
        if _is_logit(self):
            self.classes_ = self._classes()
        return self

    def predict(self, X: Any) -> Any:
        expected = self._expected(X)
        return self.classes_[(expected > 0.5).astype(int)] if _is_logit(self) else expected

    @available_if(_is_logit)
    def predict_proba(self, X: Any) -> Floats:
        chance = self._expected(X)
        return np.column_stack([1 - chance, chance])

    def score(self, X: Any, y: Any) -> float:
        """Accuracy, or R². It is exact, so it does not protect the rows that it is given."""
        return (ClassifierMixin if _is_logit(self) else RegressorMixin).score(self, X, y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.non_deterministic = True
        tags.input_tags.allow_nan = tags.input_tags.string = True
        if _is_logit(self):
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_class=False)
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def _classes(self) -> Any:
        """As the fit found them privately: the distinct values of y would not be private."""
        outcome = self.result_.model.variables[0]
        if outcome.column_format.kind == "boolean":
            return np.array([False, True])
        return np.array(outcome.levels or (0, 1))

    def _expected(self, X: Any) -> Floats:
        check_is_fitted(self)
        return self.result_.predict(self._frame(X, reset=False))

    def _frame(self, X: Any, reset: bool) -> pl.DataFrame:
        validate_data(self, X, reset=reset, skip_check_array=True)
        return _read_features(X)


def _add_column(frame: pl.DataFrame, name: str, values: Any, parameter: str) -> pl.DataFrame:
    # As objects, so that one odd item of a list cannot turn all the others into text.
    cells = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    column = _read_features(cells.reshape(-1, 1)).to_series()
    if len(column) != frame.height:
        raise UserError(f"X and {parameter} must have the same number of rows.")
    return frame.with_columns(column.alias(name))


def _read_features(X: Any) -> pl.DataFrame:
    """Unless it is numeric, through pandas, whose columns may mix types: no cell can raise."""
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype in (np.float64, np.int64):
        return pl.DataFrame(X, [f"x{index}" for index in range(X.shape[1])], orient="row")
    import pandas as pd

    if not hasattr(X, "columns"):
        X = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X).add_prefix("x")
    elif isinstance(X, pd.DataFrame):
        X = X.reset_index(drop=True)
    return read_table(X).collect()
