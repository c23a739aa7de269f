"""Reruns of `share` on samples of a table at several ε. Nothing here is private or released."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
import polars as pl

from incrowd import progress
from incrowd.core.budget import Budget
from incrowd.errors import UserError
from incrowd.evaluation.aligner import TableAligner
from incrowd.evaluation.coefficients import fit_exact
from incrowd.evaluation.estimators import average_mapd, compare_estimators, make_exact_design
from incrowd.evaluation.fidelity import compare_columns, compare_pairs
from incrowd.evaluation.prediction.comparison import score_forest
from incrowd.evaluation.rerun import Population
from incrowd.evaluation.splits import select_holdout
from incrowd.io.sample import sample_table
from incrowd.io.table import Table
from incrowd.methods import run_trial_release
from incrowd.spec.formula import parse_formula
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import SynthesisConfig

MAX_ROWS, MIN_PEOPLE = 300_000, 100
_SIZE_DIVISORS = (1, 3, 9)
_REFINEMENT_COUNT, _MIN_REFINED_RATIO = 2, 1.2


@dataclass(frozen=True)
class Loss:
    """How far a synthetic table falls short of the whole real one. Lower is better."""

    name: str
    meaning: str
    default_goal: float
    compute: Callable[[pl.DataFrame], float]


@dataclass(frozen=True)
class TrialPoint:
    people: int
    epsilon: float
    loss: float  # the median of the trials; a refused trial counts as infinite
    best: float
    worst: float


class EpsilonSweep:
    """The loss is that of the model's coefficients, or else of prediction, or else of the pairs."""

    def __init__(
        self,
        table: Table,
        config: SynthesisConfig,
        schema: Schema,
        person: str | None,
        delta: float,
        trials: int,
    ) -> None:
        table = table.select([*config.columns, *filter(None, [person])])
        rows, weight = sample_table(table, MAX_ROWS, person)
        is_holdout = select_holdout(rows, person) & bool(config.targets and not config.model)
        self._population = Population(rows.filter(~is_holdout), person, MIN_PEOPLE, "A trial")
        self._aligner = TableAligner(self._population.frame, schema, config, person)
        self._aligner.drop_columns(self._aligner.find_identifiers(weight))
        self._release = partial(run_trial_release, person=person, config=config, schema=schema)
        self._delta, self._trial_count, real = delta, trials, self._aligner.real
        if config.model:
            self.loss = _make_model_loss(real, config.model, config, person)
        elif config.targets:
            holdout = self._aligner.read(rows.filter(is_holdout))
            self.loss = _make_prediction_loss(real.drop(person or []), holdout, config.targets[0])
        else:
            self.loss = _make_distance_loss(real.drop(person or []))

    def measure_curves(self, epsilons: Sequence[float], goal: float) -> dict[int, list[TrialPoint]]:
        """By number of people, a point at each ε. The largest curve is refined around `goal`."""
        sizes = [self._population.size // divisor for divisor in _SIZE_DIVISORS]
        sizes = [size for size in sizes if size >= MIN_PEOPLE]
        curves = {size: [self._measure_point(size, e) for e in epsilons] for size in sizes}
        points = curves[sizes[0]]
        for _ in range(_REFINEMENT_COUNT):
            upper = find_smallest_epsilon(points, goal)
            lower = [point.epsilon for point in points if upper and point.epsilon < upper]
            if upper and lower and upper > _MIN_REFINED_RATIO * lower[-1]:
                epsilon = float(f"{math.sqrt(upper * lower[-1]):.2g}")
                points.insert(len(lower), self._measure_point(sizes[0], epsilon))
        return curves

    def _measure_point(self, people: int, epsilon: float) -> TrialPoint:
        progress.report_progress(f"Trying ε = {epsilon:g} on {people:,} people")
        # Each trial starts its sample at another offset, so that no one sample decides the curve.
        size = self._population.size
        offsets = np.arange(self._trial_count) * size // self._trial_count
        samples = (self._population.select_rows((np.arange(people) + o) % size) for o in offsets)
        losses = [self._run_trial(rows, epsilon) for rows in samples]
        return TrialPoint(people, epsilon, median(losses), min(losses), max(losses))

    def _run_trial(self, rows: pl.DataFrame, epsilon: float) -> float:
        try:
            with progress.silence_output():
                synthetic = self._release(rows, budget=Budget(epsilon, self._delta))
            loss = self.loss.compute(self._aligner.read(synthetic))
        except UserError:  # too few people for this ε, or a table that the model cannot fit
            return math.inf
        return loss if math.isfinite(loss) else math.inf


def find_smallest_epsilon(points: Sequence[TrialPoint], goal: float) -> float | None:
    """The least ε tried from which every larger one meets `goal`."""
    largest_failure = max((point.epsilon for point in points if point.loss > goal), default=0.0)
    return min((point.epsilon for point in points if point.epsilon > largest_failure), default=None)


def _make_model_loss(
    real: pl.DataFrame, model: str, config: SynthesisConfig, person: str | None
) -> Loss:
    design = make_exact_design(parse_formula(model, real.columns, person), real)
    real_fit = fit_exact(design, real, config.family)  # type: ignore[arg-type]
    is_panel = config.time and real_fit.family in ("poisson", "negbin")

    def compute_mapd(table: pl.DataFrame) -> float:
        if is_panel and person:
            return average_mapd(compare_estimators(real, table, model, person))
        return real_fit.mapd(fit_exact(design, table, real_fit.family).estimates)

    scope = "four estimators' coefficients" if is_panel else "coefficients"
    return Loss(
        "MAPD", f"the mean of |real − synthetic| / |real| over the {scope}", 0.5, compute_mapd
    )


def _make_prediction_loss(real: pl.DataFrame, holdout: pl.DataFrame, target: str) -> Loss:
    best = score_forest(real, real, holdout, target)
    meaning = f"the AUC, or R², that a forest for {target} loses against {best:.3f} on real rows"
    return Loss(
        "Score lost", meaning, 0.02, lambda t: best - score_forest(real, t, holdout, target)
    )


def _make_distance_loss(real: pl.DataFrame) -> Loss:
    def compute_distance(table: pl.DataFrame) -> float:
        fits = compare_pairs(real, table) or compare_columns(real, table)
        return float(np.mean([fit.distance for fit in fits]))

    # Two independent samples differ by √2 times as much as one does from a resample of itself.
    baseline = math.sqrt(2) * compute_distance(
        real.sample(fraction=1, with_replacement=True, seed=0)
    )
    meaning = (
        "the share of rows in the wrong cell, averaged over the tables of two columns "
        f"(a fresh sample of real rows would score about {baseline:.2g})"
    )
    return Loss("Distance", meaning, round(baseline + 0.01, 3), compute_distance)
