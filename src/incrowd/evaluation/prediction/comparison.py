"""Models trained on protected rows and on real ones, both tested on held-out real rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from incrowd import progress
from incrowd.arrays import Floats
from incrowd.errors import UserError
from incrowd.evaluation.features import FeatureEncoder
from incrowd.evaluation.fidelity import Discretizer
from incrowd.evaluation.prediction.models import (
    MODELS,
    Predictor,
    fit_baseline,
    fit_model,
    tune_model,
)
from incrowd.evaluation.prediction.target import PredictionScores, Target
from incrowd.evaluation.splits import select_holdout, shuffle_people
from incrowd.io.sample import sample_rows

MAX_TRAINING_ROWS = 50_000
MIN_ROWS = 10
MIN_SKILL, MIN_SKILL_Z = 0.1, 2.5
LEAKAGE_SKILL, DOMINANT_SKILL, DOMINANCE = 0.9, 0.5, 1.5
_IMPORTANCE_ROWS = 500


@dataclass(frozen=True)
class PredictorFit:
    """One model, trained on one table."""

    scores: PredictionScores
    importance: dict[str, float]
    settings: dict[str, Any]
    predictions: Floats  # for each test row, the probability of the positive class, or the quantity


@dataclass(frozen=True)
class Prediction:
    target: Target
    outcomes: Floats  # the true values that `guesses` predict
    baseline: PredictionScores
    real: dict[str, PredictorFit]
    protected: dict[str, PredictorFit]
    column_skills: dict[str, float]  # of each real column, highest first
    on_protected: dict[str, PredictionScores]  # tested on protected rows, with a "baseline"

    @property
    def best(self) -> tuple[PredictionScores, PredictionScores]:
        """The best model's scores from the real rows, and from the protected rows."""
        real, protected = (
            max((fit.scores for fit in fits.values()), key=lambda scores: scores.skill)
            for fits in (self.real, self.protected)
        )
        return real, protected

    @property
    def kept(self) -> float | None:
        """The fraction of the real skill that the models keep; None if that is insignificant."""
        real, protected = (
            float(np.mean([max(fit.scores.skill, 0) for fit in fits.values()]))
            for fits in (self.real, self.protected)
        )
        standard_error = 0.0
        if counts := self.baseline.confusion:  # of the skill of random scores
            sizes = np.sum(counts, axis=1)
            standard_error = (sizes.sum() / (3 * sizes.max() * (sizes.sum() - sizes.max()))) ** 0.5
        return protected / real if real >= max(MIN_SKILL, MIN_SKILL_Z * standard_error) else None

    @property
    def leaking_columns(self) -> list[str]:
        """Columns that predict the target almost perfectly, or far better than any other."""
        names, skills = list(self.column_skills), list(self.column_skills.values())
        if leaking := [name for name in names if self.column_skills[name] >= LEAKAGE_SKILL]:
            return leaking
        dominates = len(skills) > 2 and skills[0] >= max(DOMINANT_SKILL, DOMINANCE * skills[1])
        return names[:1] if dominates else []


class _Dataset(NamedTuple):
    rows: pl.DataFrame
    x: Floats
    y: Floats


class _Evaluator:
    """Encodes tables as `real` is encoded, and scores models on `holdout`."""

    def __init__(
        self,
        real: pl.DataFrame,
        holdout: pl.DataFrame,
        target: Target,
        predictors: Sequence[str],
        person: str | None = None,
    ) -> None:
        self._real, self._target, self._person = real, target, person
        self._encoder = FeatureEncoder(real[list(predictors)])
        self.test = self.encode(holdout, "held-out")

    def encode(self, frame: pl.DataFrame, role: str) -> _Dataset:
        name, person = self._target.name, self._person
        frame = shuffle_people(sample_rows(frame, 4 * MAX_TRAINING_ROWS, person).rows, person)
        y = self._target.encode(frame[name], self._real[name])
        usable = np.flatnonzero(~np.isnan(y[:, 0]))[:MAX_TRAINING_ROWS]
        if len(usable) < MIN_ROWS:
            raise UserError(f"Fewer than {MIN_ROWS} {role} rows have a known {name!r}.")
        return _Dataset(frame[usable], self._encoder.transform(frame[usable]), y[usable])

    def evaluate_model(self, model: str, train: _Dataset, tune: bool) -> PredictorFit:
        target, action = self._target, "tuning" if tune else "training"
        progress.report_progress(f"{action} the {model} model of {target.name}")
        settings = tune_model(model, train.x, train.y, target) if tune else {}
        predict = fit_model(model, train.x, train.y, **settings)
        predicted = predict(self.test.x)
        scores, importance = (
            target.compute_scores(self.test.y, predicted),
            self._rank_columns(predict),
        )
        return PredictorFit(scores, importance, settings, predicted[:, target.positive])

    def score_column(self, name: str, train: _Dataset) -> float:
        """The skill of predicting the mean outcome in each bin of one column."""
        bins = Discretizer.fit(train.rows[name])
        codes = bins.encode(train.rows[name])
        sums = np.column_stack([np.bincount(codes, y, bins.size) for y in train.y.T])
        means = (sums + train.y.mean(0)) / (np.bincount(codes, minlength=bins.size)[:, None] + 1)
        return self._target.compute_skill(self.test.y, means[bins.encode(self.test.rows[name])])

    def score_on_protected(
        self, protected: _Dataset, fits: dict[str, PredictorFit]
    ) -> dict[str, PredictionScores]:
        """The scores that a recipient of the protected table alone would measure."""
        is_test = select_holdout(protected.rows, self._person)
        if not is_test.any():
            return {}
        x, y = protected.x[~is_test], protected.y[~is_test]
        models = {name: fit_model(name, x, y, **fit.settings) for name, fit in fits.items()}
        return {
            name: self._target.compute_scores(protected.y[is_test], predict(protected.x[is_test]))
            for name, predict in (models | {"baseline": fit_baseline(y)}).items()
        }

    def _rank_columns(self, predict: Predictor) -> dict[str, float]:
        """Permutation importance: each column's fraction of the total change in predictions."""
        x, names = self.test.x[:_IMPORTANCE_ROWS], self._encoder.columns
        shuffled, sources = np.random.default_rng(0).permutation(x), self._encoder.source_indices
        versions = [x, *(np.where(sources == index, shuffled, x) for index in range(len(names)))]
        original, *permuted = np.split(predict(np.vstack(versions)), len(versions))
        changes = np.array([np.abs(predicted - original).mean() for predicted in permuted])
        return dict(zip(names, (changes / (changes.sum() or 1)).tolist(), strict=True))


def compare_prediction(
    real: pl.DataFrame,
    protected: pl.DataFrame,
    holdout: pl.DataFrame,
    target: Target,
    predictors: Sequence[str],
    person: str | None = None,
    tune: bool = False,
    on_protected: bool = False,
) -> Prediction:
    evaluator = _Evaluator(real, holdout, target, predictors, person)
    test, real_train = evaluator.test, evaluator.encode(real, "real")
    if not np.ptp(test.y, axis=0).any():
        raise UserError(f"{target.name!r} is the same in every held-out row; hold out more rows.")
    protected_train = evaluator.encode(protected, "protected")
    real_fits, protected_fits = (
        {model: evaluator.evaluate_model(model, train, tune) for model in MODELS}
        for train in (real_train, protected_train)
    )
    skills = {name: evaluator.score_column(name, real_train) for name in predictors}
    return Prediction(
        target,
        test.y[:, target.positive],
        target.compute_scores(test.y, fit_baseline(real_train.y)(test.x)),
        real_fits,
        protected_fits,
        dict(sorted(skills.items(), key=lambda pair: -pair[1])),
        evaluator.score_on_protected(protected_train, protected_fits) if on_protected else {},
    )


def score_forest(
    real: pl.DataFrame, protected: pl.DataFrame, holdout: pl.DataFrame, name: str
) -> float:
    """The AUC, or R², of a forest that predicts `name` from all other columns."""
    target = Target.fit(real[name])
    evaluator = _Evaluator(real, holdout, target, real.drop(name).columns)
    train, test = evaluator.encode(protected, "protected"), evaluator.test
    return target.compute_scores(test.y, fit_model("forest", train.x, train.y)(test.x)).headline
