"""The column that models predict, and how their predictions of it are scored."""

import warnings
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.aggregation.grouping import find_arm
from incrowd.arrays import Floats
from incrowd.errors import UserError, require_choice
from incrowd.evaluation.features import encode_levels, to_numbers
from incrowd.evaluation.fidelity import MAX_DISCRETE_VALUES
from incrowd.spec.column_formats import OTHER
from incrowd.spec.functions import BOOLEAN_WORDS
from incrowd.spec.values import find_most_common, is_ordered

MAX_CLASSES = 20
ROC_FALSE_POSITIVE_RATES = np.linspace(0, 1, 51)


@dataclass(frozen=True)
class Target:
    """Classes, or a quantity if `classes` is empty."""

    name: str
    classes: tuple[str, ...] = ()
    positive: int = 0  # the class that a campaign seeks

    @classmethod
    def fit(cls, real: pl.Series, positive: str | None = None) -> Target:
        distinct = real.drop_nulls().n_unique()
        if distinct < 2:
            raise UserError(f"{real.name!r} has fewer than two values, so it cannot be predicted.")
        if is_ordered(real) and distinct > MAX_DISCRETE_VALUES:
            if positive is not None:
                raise UserError(f"`positive=` names a class, but {real.name!r} is a quantity.")
            return cls(real.name)
        classes = find_most_common(real, MAX_CLASSES)
        if positive is not None:
            positive = find_arm(positive, classes) or positive
            require_choice(positive, classes, "`positive=`")
        truthy = [name for name in classes if BOOLEAN_WORDS.get(name.lower()) and distinct == 2]
        positive_index = classes.index(positive or [*truthy, classes[1]][0])
        has_other = distinct > MAX_CLASSES and OTHER not in classes
        return cls(real.name, classes + (OTHER,) * has_other, positive_index)

    def encode(self, column: pl.Series, real: pl.Series) -> Floats:
        """An indicator for each class, or the quantity; NaN in rows that cannot be used."""
        if not self.classes:
            return to_numbers(column)[:, None]
        if is_ordered(real):  # a masked number counts for the nearest real one
            distinct = real.drop_nulls().unique().sort()
            real_numbers, numbers = to_numbers(distinct), to_numbers(column)
            nearest = distinct.gather(
                np.searchsorted((real_numbers[1:] + real_numbers[:-1]) / 2, numbers)
            )
            column = nearest.scatter(np.flatnonzero(np.isnan(numbers)), None)
        codes = encode_levels(column, self.classes)
        if self.classes[-1] == OTHER:
            codes[codes == len(self.classes)] -= 1
        indicators = (codes[:, None] == np.arange(len(self.classes))).astype(float)
        return np.where(indicators.any(1, keepdims=True), indicators, np.nan)

    def compute_skill(self, truth: Floats, predicted: Floats) -> float:
        """0 for an uninformative prediction and 1 for a perfect one: 2 AUC − 1, or R²."""
        return (
            2 * _compute_auc(truth, predicted) - 1
            if self.classes
            else _compute_r2(truth, predicted)
        )

    def compute_scores(self, truth: Floats, predicted: Floats) -> PredictionScores:
        from sklearn import metrics

        outcomes, scores = truth[:, self.positive], predicted[:, self.positive]
        lift = compute_top_decile_lift(outcomes, scores)
        if not self.classes:
            error = metrics.mean_absolute_error(truth, predicted)
            return PredictionScores(lift, r2=_compute_r2(truth, predicted), mean_error=error)
        labels = truth.argmax(1), predicted.argmax(1)
        with warnings.catch_warnings(action="ignore"):  # a rate is NaN if its class is absent
            rates = np.nan_to_num(metrics.roc_curve(outcomes, scores)[:2])
        return PredictionScores(
            lift,
            auc=_compute_auc(truth, predicted),
            accuracy=metrics.accuracy_score(*labels),
            confusion=metrics.confusion_matrix(*labels, labels=range(len(self.classes))).tolist(),
            roc=np.interp(ROC_FALSE_POSITIVE_RATES, *rates).round(4).tolist(),
        )


@dataclass(frozen=True)
class PredictionScores:
    top_decile_lift: float
    auc: float | None = None
    accuracy: float | None = None
    confusion: list[list[int]] | None = None  # true classes down, predicted ones across
    roc: list[float] | None = None  # true positive rates at ROC_FALSE_POSITIVE_RATES
    r2: float | None = None
    mean_error: float | None = None

    @property
    def headline(self) -> float:
        return self.auc if self.auc is not None else self.r2 or 0.0

    @property
    def skill(self) -> float:
        return self.headline if self.auc is None else 2 * self.auc - 1


def compute_top_decile_lift(outcomes: Floats, scores: Floats) -> float:
    """The mean outcome of the tenth with the highest scores, over the mean of all."""
    if outcomes.min() < 0 or not outcomes.any():
        return np.nan
    return float(10 * compute_gains(outcomes, scores, np.array(0.1)) / outcomes.mean())


def compute_gains(outcomes: Floats, scores: Floats, fractions: Floats) -> Floats:
    """The total outcome of each top fraction by score, per row of all. Ties are interpolated."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    curve = (np.r_[0, np.bincount(ranks, w).cumsum()] / len(ranks) for w in (None, outcomes))
    return np.interp(fractions, *curve)


def _compute_auc(truth: Floats, predicted: Floats) -> float:
    """Each class against the rest, weighted by the class's size; NaN if only one occurs."""
    from sklearn.metrics import roc_auc_score

    varying = np.flatnonzero(np.ptp(truth, axis=0))
    if len(varying) == truth.shape[1] == 2 and np.allclose(predicted.sum(1), 1):
        varying = varying[1:]  # the two areas are equal
    areas = [roc_auc_score(truth[:, k].astype(bool), predicted[:, k]) for k in varying]
    return float(np.average(areas, weights=truth.sum(0)[varying])) if areas else np.nan


def _compute_r2(truth: Floats, predicted: Floats) -> float:
    from sklearn.metrics import r2_score

    return r2_score(truth, predicted) if truth.var() else np.nan
