"""Two membership games, and the bounds on ε that they give.

In both games, a fair coin decides whether each target is in the table that the method receives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator

from incrowd.arrays import Bools, Floats
from incrowd.errors import Refusal, UserError, require_range
from incrowd.evaluation.attacks import membership
from incrowd.evaluation.attacks.empirical_epsilon import (
    ALPHA,
    EmpiricalEpsilon,
    compute_empirical_epsilon,
    compute_epsilon_bounds,
)
from incrowd.evaluation.attacks.search import MATCHING, PointBlocks
from incrowd.evaluation.attacks.space import MetricSpace
from incrowd.evaluation.features import to_numbers
from incrowd.evaluation.rerun import AuditContext, run_in_parallel
from incrowd.masking.values import cast_like
from incrowd.methods import Setting
from incrowd.spec.values import is_ordered

MAX_TRIALS = 10_000
MAX_TARGETS = 2500  # in one round
# Rounds of the paper's game and of the outlier game, which proves nothing with fewer than about 20.
DEFAULT_TRIALS = {"light": (20, 100), "heavy": (10, 60), "very heavy": (3, 0)}
_MAX_OUTLIER_ROWS = 50


class GameRound(NamedTuple):
    """One run of the method, and each attack's score for each target."""

    scores: dict[str, Floats]
    is_member: Bools


@dataclass(frozen=True)
class Game:
    name: str
    rounds: int
    attacks: tuple[EmpiricalEpsilon, ...]

    @property
    def ceiling(self) -> float:
        return self.attacks[0].epsilon_ceiling


@dataclass(frozen=True)
class PaperRule:
    """The paper's attack, "a member if the likelihood ratio is at least 1", over the rounds."""

    attack: str
    epsilon_hat: float  # the mean of equation 10, capped at the ceiling in each round
    false_positive_rate: float
    false_negative_rate: float


def run_audit(
    context: AuditContext,
    setting: Setting,
    trials: int | None,
    outlier_trials: int | None,
    seed: int,
    jobs: int | None,
) -> tuple[tuple[Game, ...], PaperRule]:
    defaults = DEFAULT_TRIALS[setting.method.effort] if trials is None else (trials, trials)
    trials, outlier_trials = defaults[0], defaults[1] if outlier_trials is None else outlier_trials
    require_range(trials, 1, MAX_TRIALS, "`trials=`")
    require_range(outlier_trials, 0, MAX_TRIALS, "`outlier_trials=`")
    # Independent of the method's generator, so that every method faces the same coins.
    coins, rng = np.random.default_rng([seed, 1]), context.task.rng
    calls = [
        partial(play, context, setting, min(size, total - start), *coins.spawn(1), *rng.spawn(1))
        for play, total, size in ((_play_paper, trials, 5), (_play_outlier, outlier_trials, 10))
        for start in range(0, total, size)
    ]
    try:
        rounds = [result for batch in run_in_parallel(calls, jobs, "auditing") for result in batch]
    except Refusal as error:
        raise UserError(f"Each trial protects a third of the people, and then: {error}") from error
    played = {"paper": rounds[:trials], "outlier": rounds[trials:]}
    alpha = ALPHA / (2 if outlier_trials else 1)
    games = tuple(_score_game(name, part, alpha) for name, part in played.items() if part)
    rules = (_apply_rule(played["paper"], a, games[0].ceiling) for a in membership.LIKELIHOODS)
    return games, max(rules, key=lambda rule: rule.epsilon_hat)


def _play_paper(
    context: AuditContext, setting: Setting, round_count: int, coins: Generator, rng: Generator
) -> list[GameRound]:
    """The game of "Where's Waldo?". A third of the people form the attacker's reference table.

    The rounds share that reference, and each draws new coins for everyone else.
    """
    space, person_ids = MetricSpace(context.task.facts), context.person_ids
    others, candidates = np.split(coins.permutation(context.size), [context.size // 3])
    reference = space.invert_masks(context.protect(setting, context.select_rows(others), rng))
    known_rows = membership.sample_rows_per_person(person_ids, membership.KNOWN_ROWS_PER_PERSON)
    rounds = []
    for _ in range(round_count):
        targets = np.sort(coins.permutation(candidates)[:MAX_TARGETS])
        members = candidates[coins.random(len(candidates)) < 0.5]
        published = space.invert_masks(context.protect(setting, context.select_rows(members), rng))
        rows = known_rows[np.isin(person_ids[known_rows], targets)]
        scores = membership.score_membership(space, rows, person_ids[rows], published, reference)
        rounds.append(GameRound(scores, np.isin(targets, members)))
    return rounds


def _play_outlier(
    context: AuditContext, setting: Setting, round_count: int, coins: Generator, rng: Generator
) -> list[GameRound]:
    """The worst case: the attacker knows every other row, and the target is unlike them all."""
    base = context.select_rows(np.arange(context.size // 3))
    outlier = pl.DataFrame([_make_outlier(column) for column in context.frame])
    row_count = min(int(np.bincount(context.person_ids).max()), _MAX_OUTLIER_ROWS)
    with_outlier = pl.concat([base, *[outlier] * row_count])
    space = MetricSpace(replace(context.task, frame=with_outlier).facts)
    rounds = []
    for is_member in coins.random(round_count) < 0.5:
        published = context.protect(setting, with_outlier if is_member else base, rng)
        neighbours = space.search(space.embed(outlier), PointBlocks([space.embed(published)]))
        scores = {
            MATCHING: -neighbours.mismatch,
            "extreme values": np.array([_sum_maxima(space, published)]),
            "row count": np.array([float(published.height)]),
        }
        rounds.append(GameRound(scores, np.array([is_member])))
    return rounds


def _make_outlier(column: pl.Series) -> pl.Series:
    """A value far above the rest, a new category, or the rarer of two values."""
    if column.dtype == pl.String:
        return pl.Series(column.name, ["(planted outlier)"])
    if is_ordered(column) and column.drop_nulls().n_unique() > 2:
        numbers = to_numbers(column.drop_nulls())
        return cast_like(column, np.array([numbers.max() + 3 * np.ptp(numbers)]))
    return column.unique(maintain_order=True).gather([column.unique_counts().arg_min() or 0])


def _sum_maxima(space: MetricSpace, published: pl.DataFrame) -> float:
    """The sum of the ordered columns' maxima, each in standard deviations."""
    ordered = (c for c in published if is_ordered(c) and c.name in space.columns and c.count())
    maxima = pl.DataFrame([column.drop_nulls().top_k(1) for column in ordered])
    return float(space.embed(maxima)[space.get_indices(maxima.columns)].sum())


def _score_game(name: str, rounds: Sequence[GameRound], alpha: float) -> Game:
    scores = {attack: np.hstack([r.scores[attack] for r in rounds]) for attack in rounds[0].scores}
    is_member = np.hstack([r.is_member for r in rounds])
    return Game(name, len(rounds), tuple(compute_epsilon_bounds(scores, is_member, alpha)))


def _apply_rule(rounds: Sequence[GameRound], attack: str, ceiling: float) -> PaperRule:
    estimates = []
    for scores, is_member in rounds:
        is_positive = scores[attack] >= 0
        error_rates = is_positive[~is_member].mean(), (~is_positive[is_member]).mean()
        estimates.append((min(compute_empirical_epsilon(*error_rates), ceiling), *error_rates))
    return PaperRule(attack, *np.mean(estimates, axis=0).tolist())
