"""The utility, risk and run time of every setting on the same splits, and a recommendation."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.errors import Refusal
from incrowd.evaluation.attacks.results import (
    NOTICEABLE_RISK,
    AttackResult,
    find_strongest_attack,
    pool_repeats,
)
from incrowd.evaluation.attacks.risk import measure_risk
from incrowd.evaluation.fidelity import compare_pairs
from incrowd.evaluation.prediction.comparison import score_forest
from incrowd.evaluation.rerun import AuditContext, run_in_parallel
from incrowd.evaluation.splits import HOLDOUT_FRACTION
from incrowd.methods import Setting

Measure = Callable[[pl.DataFrame, pl.DataFrame], Mapping[str, float]]  # of real and protected

REQUIRED_SKILL_FRACTION = 0.9  # of the real table's predictive skill
_MIN_SKILL = 0.05


@dataclass(frozen=True)
class FrontierPoint:
    """One setting over its repeats. `figures` has each repeat's value of each metric."""

    setting: Setting
    figures: Mapping[str, Sequence[float]]
    attacks: tuple[AttackResult, ...]

    @property
    def risk(self) -> AttackResult:
        return find_strongest_attack(self.attacks)

    def mean(self, metric: str) -> float:
        return float(np.mean(self.figures[metric]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "setting": self.setting.label,
            "method": self.setting.method.name,
            "kind": self.setting.method.kind,
            "options": self.setting.options,
            "epsilon": self.setting.epsilon,
            **{metric: self.mean(metric) for metric in self.figures},
            "risk": self.risk.risk,
            "risk_low": self.risk.low,
            "risk_high": self.risk.high,
            "attack": self.risk.attack,
            "attacks": [attack.to_dict() for attack in self.attacks],
            "repeats": dict(self.figures),
        }


@dataclass(frozen=True)
class FrontierExperiment:
    """What is measured on each protected table, beside the prediction of the task's target."""

    context: AuditContext
    sensitive: tuple[str, ...]
    known: tuple[str, ...]
    measure: Measure | None

    def run(
        self, settings: Sequence[Setting], repeats: int, jobs: int | None
    ) -> tuple[list[FrontierPoint], list[str]]:
        """A point for each setting, and a note for each that was refused in every repeat."""
        rng = self.context.task.rng
        splits = [rng.permutation(self.context.size) for _ in range(repeats)]
        trials = [
            (setting, split)
            for setting in reversed(settings)  # the slowest methods are registered last
            for split in splits[: 1 if setting.method.effort == "very heavy" else repeats]
        ]
        calls = [partial(self._run_trial, *trial, *rng.spawn(1)) for trial in trials]
        results = run_in_parallel(calls, jobs, "comparing")
        points, notes = [], []
        for setting in settings:
            runs = [run for trial, run in zip(trials, results, strict=True) if trial[0] is setting]
            if completed := [run for run in runs if not isinstance(run, str)]:
                metrics, attacks = zip(*completed, strict=True)
                figures = {name: [repeat[name] for repeat in metrics] for name in metrics[0]}
                pooled = tuple(map(pool_repeats, zip(*attacks, strict=True)))
                points.append(FrontierPoint(setting, figures, pooled))
            else:
                notes.append(f"{setting.label} could not be run. {runs[0]}")
        return points, notes

    def _run_trial(
        self, setting: Setting, split: Ints, rng: np.random.Generator
    ) -> tuple[dict[str, float], tuple[AttackResult, ...]] | str:
        """The metrics and the attacks' results, or the message of a refusal."""
        task, parts = self.context.task, np.split(split, [round(HOLDOUT_FRACTION * len(split))])
        holdout, train = map(self.context.select_rows, parts)
        start = time.perf_counter()
        try:
            protected = self.context.protect(setting, train, rng)
        except Refusal as error:
            return str(error)
        seconds = time.perf_counter() - start
        # A column that a synthesizer left out counts as missing.
        absent = (
            column.clear(protected.height) for column in train if column.name not in protected
        )
        frames = train, protected.with_columns(absent), holdout
        risk = measure_risk(*frames, sensitive=self.sensitive, known=self.known, person=task.person)
        assert risk.membership
        train, protected, holdout = (frame[task.facts.columns] for frame in frames)
        metrics = {
            "score": score_forest(train, protected, holdout, task.targets[0]),
            "tvd2": float(np.mean([pair.distance for pair in compare_pairs(train, protected)])),
            "epsilon_low": risk.membership.epsilon_low,
            "epsilon_ceiling": risk.membership.epsilon_ceiling,
            "seconds": seconds,
            **(self.measure(train, protected) if self.measure else {}),
        }
        return metrics, risk.outcomes


@dataclass(frozen=True)
class ScoreScale:
    """The name of the forest's score, and its value with no skill and on the real rows."""

    name: str
    baseline: float
    real: float

    def describe_score(self, point: FrontierPoint) -> str:
        return (
            f"its {self.name} is {point.mean('score'):.3f}, against {self.real:.3f} for real rows"
        )


def recommend_private_setting(
    points: Sequence[FrontierPoint], scale: ScoreScale
) -> tuple[FrontierPoint | None, str]:
    """The recommended setting, if a private method was run, and the reason."""
    private = [point for point in points if point.setting.method.kind == "private"]
    if not private:
        return None, "No private method was run, so no setting here comes with a guarantee."
    if scale.real - scale.baseline < _MIN_SKILL * (1 - scale.baseline):
        safest = min(private, key=lambda point: (point.setting.epsilon, point.mean("tvd2")))
        return safest, (
            f"Use {safest.setting.label}, the safest. Even the real rows barely predict the target "
            f"({scale.name} {scale.real:.3f}), so prediction cannot tell the settings apart."
        )
    min_score = scale.baseline + REQUIRED_SKILL_FRACTION * (scale.real - scale.baseline)
    goal = f"keeps {REQUIRED_SKILL_FRACTION:.0%} of the real table's power to predict"
    if adequate := [point for point in private if point.mean("score") >= min_score]:
        best = min(adequate, key=lambda point: (point.setting.epsilon, -point.mean("score")))
        score = scale.describe_score(best)
        return best, f"Use {best.setting.label}. It has the smallest ε that {goal}: {score}."
    best = max(private, key=lambda point: point.mean("score"))
    return best, (
        f"No private setting {goal}. The nearest is {best.setting.label}: "
        f"{scale.describe_score(best)}. More people or fewer columns would do better at the same ε."
    )


def describe_masks(masks: Sequence[FrontierPoint], scale: ScoreScale) -> str:
    unbroken = [point for point in masks if point.risk.proved < NOTICEABLE_RISK]
    summary = f"Attacks succeeded against {len(masks) - len(unbroken)} of {len(masks)} masks."
    if not unbroken:
        return f"{summary} Do not rely on any of them to hide who is in the table."
    best = max(unbroken, key=lambda point: point.mean("score"))
    max_risk = max(attack.high for attack in best.attacks)
    return (
        f"{summary} The most useful of the others is {best.setting.label}: "
        f"{scale.describe_score(best)}. These attacks could have missed a risk of up to "
        f"{max_risk:.0%}, and a mask has no ε to stop better ones."
    )
