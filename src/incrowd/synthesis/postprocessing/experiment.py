"""Keeps an experiment in a release: each outcome's mean in each arm is measured directly."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from incrowd import progress
from incrowd.aggregation.config import SummaryConfig, validate_arms
from incrowd.aggregation.grouping import group_by_arm, make_cells
from incrowd.aggregation.outcomes import YES, Outcome, make_outcomes
from incrowd.aggregation.summary import measure_cells
from incrowd.aggregation.table import Figures, build_summary_table
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal, UserError
from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.spec.expressions import call
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import SynthesisConfig, SynthesisContext
from incrowd.synthesis.postprocessing.entropy_balancing import MomentTarget

MAX_SHARE = 0.55  # of the budget that is left
_FUNNEL_SHARE, _MAX_STEPS = 0.025, 5
_TARGET_NOISE = 0.2  # noise of this many standard errors adds only 2% to the error


@dataclass(frozen=True)
class Experiment:
    treatment: str
    control: str
    targets: tuple[MomentTarget, ...]
    lifts: list[dict[str, Any]]  # with 95% intervals for noise and sampling error


def validate_experiment(config: SynthesisConfig, schema: Schema) -> None:
    validate_arms(config.treatment, config.control, config.targets, "`target=`", schema)
    if config.treatment and config.time:
        raise UserError(
            "A release cannot keep both `treatment=` and `time=`. Leave one out, or get the lifts "
            "from `summarize`."
        )


def measure_experiment(context: SynthesisContext) -> Experiment:
    config, session = context.config, context.session
    treatment = config.treatment or ""
    for name in {treatment, *config.targets} - context.encodings.keys():
        raise Refusal(f"The experiment needs {name!r}, which is left out of the release.")
    progress.report_progress("Measuring the experiment")
    arms = group_by_arm(context.encodings[treatment], config.control or "")
    outcomes = [
        o for t in config.targets for o in make_outcomes(context.encodings[t], context.schema[t])
    ]
    funnel = _find_funnel(session, outcomes, session.budget.rho_left * _FUNNEL_SHARE)
    session = session.allocate(session.budget.rho_left * MAX_SHARE)
    target_noise = _TARGET_NOISE * math.sqrt(context.population.people / len(arms.labels))
    sums = measure_cells(session, make_cells([], arms), outcomes, target_noise)
    rows = build_summary_table(SummaryConfig(), [], arms, Figures(sums)).rows
    control, targets, lifts = rows[0], [], []
    for index, outcome in enumerate(moments.scale.outcome for moments in sums.moments):
        required = tuple(second for first, second in funnel if first == outcome.column)
        high = outcome.limits[1] if math.isfinite(outcome.limits[1]) else None
        facts = required, context.encodings[outcome.column].column_format.decimals, high
        for row in rows:
            if not math.isnan(mean := row.means[index].estimate):
                targets.append(
                    MomentTarget(row.arm or "", outcome.column, outcome.level, mean, *facts)
                )
            if not row.lifts[index].is_withheld:
                names = {"outcome": outcome.name, "arm": row.arm, "control": control.arm}
                means = {"mean": mean, "control_mean": control.means[index].estimate}
                lifts.append(names | means | row.lifts[index].to_dict("lift"))
    return Experiment(treatment, arms.labels[0], tuple(targets), lifts)


def _find_funnel(
    session: PrivateSession, outcomes: list[Outcome], rho: float
) -> list[tuple[str, str]]:
    """Pairs of columns whose first never happens without its second, as spend needs a sale."""
    steps = [outcome for outcome in outcomes if outcome.level in (None, YES)][:_MAX_STEPS]
    if len(steps) < 2:
        return []
    axes = tuple(Axis(call("abs", call("sign", step.value)), 2) for step in steps)
    [noisy] = session.measure([(Count(axes), rho)], "outcomes together")
    threshold = (SIGNIFICANT_Z - 1) * noisy.sigma * math.sqrt(noisy.values.size / 4) + 0.5
    pairs = []
    for first, second in permutations(range(len(steps)), 2):
        table = np.moveaxis(noisy.values, (first, second), (0, 1)).reshape(2, 2, -1).sum(axis=2)
        expected = table[1].sum() * table[:, 0].sum() / max(table.sum(), 1.0)
        if table[1, 0] < threshold and expected > 3 * threshold:
            pairs.append((steps[first].column, steps[second].column))
    return pairs
