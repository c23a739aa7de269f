"""The three models. Each maps features to class probabilities, or to a quantity.

Tuning scores hyperparameters on the last quarter of the model's training rows.
"""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from incrowd.arrays import Floats
from incrowd.errors import UserError
from incrowd.evaluation.prediction.network import Network
from incrowd.evaluation.prediction.target import Target

Predictor = Callable[[Floats], Floats]
FOREST_GRID = {
    "max_depth": (10, None),
    "min_samples_leaf": (1, 5, 20),
    "max_features": ("sqrt", 0.4),
}
NETWORK_TRIALS, MAX_EPOCHS = 30, 27
_MAX_TREES, _MAX_ROWS_PER_TREE, _MAX_FOREST_ROWS = 100, 12_000, 600_000


def fit_model(model: str, x: Floats, y: Floats, **settings: Any) -> Predictor:
    """`y` has an indicator for each class, or one column that holds a quantity."""
    if not x.shape[1] or not np.ptp(y, axis=0).any():
        return fit_baseline(y)
    if y.shape[1] > 1:
        return MODELS[model](x, y, **settings)
    mean, scale = y.mean(), y.std()
    scaled = MODELS[model](x, (y - mean) / scale, **settings)
    return lambda x: scaled(x).astype(float) * scale + mean


def fit_baseline(y: Floats) -> Predictor:
    """The baseline: the majority class, or the mean."""
    return lambda x: np.tile(y.mean(0), (len(x), 1))


def _fit_linear(x: Floats, y: Floats) -> Predictor:
    from sklearn.linear_model import LogisticRegression, Ridge

    return _fit_estimator(LogisticRegression(max_iter=300) if y.shape[1] > 1 else Ridge(), x, y)


def _fit_forest(x: Floats, y: Floats, **settings: Any) -> Predictor:
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest = RandomForestClassifier if y.shape[1] > 1 else RandomForestRegressor
    settings = {"min_samples_leaf": 10, "max_features": "sqrt"} | settings
    row_count = min(len(x), _MAX_ROWS_PER_TREE)
    tree_count = min(_MAX_TREES, _MAX_FOREST_ROWS // row_count)
    trees = forest(tree_count, max_samples=row_count, n_jobs=-1, random_state=0, **settings)
    predict = _fit_estimator(trees, x, y)
    trees.n_jobs = 1  # predictions are many and small, and threads would reorder their sums
    return predict


def _fit_network(x: Floats, y: Floats, epochs: int = 12, **settings: Any) -> Predictor:
    return Network(x, y, **settings).train(epochs)


def _fit_estimator(estimator: Any, x: Floats, y: Floats) -> Predictor:
    with warnings.catch_warnings(action="ignore"):  # a fit that stops early is still scored
        estimator.fit(x, y.argmax(1) if y.shape[1] > 1 else y[:, 0])
    if y.shape[1] == 1:
        return lambda x: estimator.predict(x)[:, None]
    # A class that the training rows lack has probability 0.
    return lambda x: estimator.predict_proba(x) @ np.eye(y.shape[1])[estimator.classes_]


MODELS: dict[str, Callable[..., Predictor]] = {
    "linear": _fit_linear,
    "forest": _fit_forest,
    "network": _fit_network,
}


def require_optuna() -> None:
    if not find_spec("optuna"):
        raise UserError("`tune=True` needs Optuna. Install it with: pip install 'incrowd[tune]'")


def tune_model(model: str, x: Floats, y: Floats, target: Target) -> dict[str, Any]:
    from sklearn.model_selection import ParameterGrid

    split = len(x) * 3 // 4
    varies = split and np.ptp(y[:split], axis=0).any() and np.ptp(y[split:], axis=0).any()
    if model == "linear" or not (x.shape[1] and varies):
        return {}
    if model == "network":
        return _tune_network(x, y if target.classes else (y - y.mean()) / y.std(), split, target)

    def score_settings(settings: dict[str, Any]) -> float:
        predict = fit_model(model, x[:split], y[:split], **settings)
        return target.compute_skill(y[split:], predict(x[split:]))

    return max(ParameterGrid(FOREST_GRID), key=score_settings)


def _tune_network(x: Floats, y: Floats, split: int, target: Target) -> dict[str, Any]:
    """Hyperband: random networks train for a few epochs, and the best third continue each time."""
    import optuna

    def score_trial(trial: optuna.Trial) -> float:
        network = Network(
            x[:split],
            y[:split],
            layers=trial.suggest_int("layers", 1, 3),
            units=trial.suggest_int("units", 20, 120, step=10),
            dropout=trial.suggest_int("dropout", 0, 5) / 10,
            rate=trial.suggest_float("rate", 3e-4, 1e-2, log=True),
        )
        skills = []
        for epoch in range(1, MAX_EPOCHS + 1):
            skills.append(target.compute_skill(y[split:], network.train(1)(x[split:])))
            trial.report(max(skills), epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        trial.set_user_attr("epochs", int(np.argmax(skills)) + 1)
        return max(skills)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name="network",  # it decides each trial's bracket
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(seed=0),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=MAX_EPOCHS),
    )
    study.optimize(score_trial, n_trials=NETWORK_TRIALS)
    best = study.best_trial
    return best.params | best.user_attrs | {"dropout": best.params["dropout"] / 10}
