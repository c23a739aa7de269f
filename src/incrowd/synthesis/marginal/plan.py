"""How the mechanism divides its budget and bounds its work, from noisy and public values."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd.synthesis.marginal.linear import MINORITY_PARTICLES

SELECTION_FRACTION = 0.12  # of a round's budget
_LINKED_FRACTION, _SEGMENTS_FRACTION = 0.08, 0.45
_CORRELATIONS_FRACTION = 0.5  # if tables can cover none of the pairs
_SCARCE_TARGET_SIGNAL = 40  # above it, a target's two fractions fall towards their minima
_TARGET_CORRELATIONS_FRACTION, _MIN_TARGET_CORRELATIONS_FRACTION = 0.4, 0.04
_TARGET_ROUNDS_FRACTION, _MIN_TARGET_ROUNDS_FRACTION = 0.45, 0.2
_TARGET_PAIRS_FRACTION = 0.08
_COUNT_DIVISOR, _MAX_MARGINALS, _MIN_ROUNDS = 12, 360, 4
_PARTICLES_FACTOR, _MAX_ROUND_PARTICLES = 250, 16_000
_MAX_RARE_PARTICLES, _MAX_PARTICLE_CELLS = 150_000, 1_500_000  # the latter is times columns
_MAX_TARGET_FIRST_SIGNAL = 500
_MIN_TARGET_PAIRS_SIGNAL = 400  # below it, most of a target's tables would be noise
_MAX_TARGET_CORRELATIONS_SIGNAL = 20_000  # above it, those tables leave nothing to add
_MAX_COVERAGE = 0.8  # of the pairs by tables, up to which correlations are worth their scan
_MAX_SCANNED_CELLS = 2e9  # rows times tables, for each kind of candidate


@dataclass(frozen=True)
class MechanismPlan:
    """The rounds of selection get what these budgets leave."""

    correlations_rho: float
    linked_rho: float
    segments_rho: float
    target_correlations_rho: float
    target_pairs_rho: float
    target_rounds_rho: float
    is_target_first: bool  # whether a target gets the budget of steps that find no dependence
    marginal_count: int
    rounds: int
    round_particle_count: int
    particle_count: int
    pair_limit: int  # the number of pairs that may ever be candidates
    clique_limit: int  # the same, of larger cliques in one round


def choose_marginal_count(columns: int, people: float, rho: float) -> int:
    """More marginals cover more dependence, but each is noisier; more people allow more."""
    per_column = np.clip((people * (2 * rho / columns) ** 0.5) ** 0.5 / _COUNT_DIVISOR, 0.5, 8)
    return int(min(np.ceil(columns * per_column), _MAX_MARGINALS, columns * (columns - 1) * 1.5))


def plan_mechanism(
    rho: float,
    people: float,
    columns: int,
    max_size: int,
    *,
    minority_fraction: float | None,
    has_linked: bool,
    has_treatment: bool,
) -> MechanismPlan:
    """`max_size` is the largest number of levels in a column.

    `minority_fraction` of the people are outside a target's commonest level; None without targets.
    """
    columns = max(columns, 2)
    signal = max(people * (2 * rho / columns) ** 0.5, 1)  # people per standard deviation of noise
    segments_rho = _SEGMENTS_FRACTION * rho * has_treatment
    linked_rho = _LINKED_FRACTION * rho * has_linked
    rho -= segments_rho + linked_rho
    has_targets = minority_fraction is not None
    target_signal = signal * min(4 * (minority_fraction or 1), 1)
    # Where people are few, a target's strongest effects are all that can be learned.
    scarcity = min((_SCARCE_TARGET_SIGNAL / target_signal) ** 0.5, 1)
    fractions = (
        max(_TARGET_CORRELATIONS_FRACTION * scarcity, _MIN_TARGET_CORRELATIONS_FRACTION)
        * (target_signal < _MAX_TARGET_CORRELATIONS_SIGNAL),
        _TARGET_PAIRS_FRACTION * (target_signal > _MIN_TARGET_PAIRS_SIGNAL),
        max(_TARGET_ROUNDS_FRACTION * scarcity, _MIN_TARGET_ROUNDS_FRACTION),
    )
    moments_rho, pairs_rho, rounds_rho = (rho * fraction * has_targets for fraction in fractions)
    rho -= moments_rho + pairs_rho + rounds_rho
    coverage = choose_marginal_count(columns, people, rho) / math.comb(columns, 2)
    correlations_rho = (
        rho * _CORRELATIONS_FRACTION * (1 - coverage) ** 2 * (coverage < _MAX_COVERAGE)
    )
    marginal_count = choose_marginal_count(columns, people, rho - correlations_rho)
    rounds = min(_MIN_ROUNDS + (signal > 2_000) + (signal > 10_000), marginal_count)
    particle_count = np.clip(max(_PARTICLES_FACTOR * signal**0.5, 12 * max_size), 5_000, 60_000)
    round_particle_count = int(min(particle_count, _MAX_ROUND_PARTICLES))
    if minority_fraction:
        minority_count = min(
            MINORITY_PARTICLES / minority_fraction, _MAX_PARTICLE_CELLS / columns, 2 * people
        )
        particle_count = max(particle_count, min(minority_count, _MAX_RARE_PARTICLES))
    table_limit = int(_MAX_SCANNED_CELLS / people)
    return MechanismPlan(
        correlations_rho,
        linked_rho,
        segments_rho,
        moments_rho,
        pairs_rho,
        rounds_rho,
        has_targets and target_signal < _MAX_TARGET_FIRST_SIGNAL,
        marginal_count,
        rounds,
        round_particle_count,
        int(particle_count),
        max(table_limit, 4 * columns),
        max(table_limit // 4, 2 * columns),
    )
