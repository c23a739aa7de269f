"""The sets of columns that compete in a round. Their number is bounded, to bound the time."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from incrowd.synthesis.marginal.correlations import Correlations
from incrowd.synthesis.marginal.measurements import MarginalMeasurement
from incrowd.synthesis.marginal.plan import MechanismPlan

type Clique = tuple[str, ...]

_PERMANENT_PAIRS = 300  # compete in every round; the others take turns
_MAX_CONNECTED_TRIPLES = 120
_MAX_CLIQUES = {3: 1_200, 4: 250}  # of each order, in the round that searches them all


def make_pair_batches(
    pairs: Sequence[Clique],
    correlations: Correlations,
    plan: MechanismPlan,
    rng: np.random.Generator,
) -> list[list[Clique]]:
    """The candidate pairs of each round. The most correlated ones are in every batch."""
    if len(pairs) <= min(2 * _PERMANENT_PAIRS, plan.pair_limit):
        return [list(pairs)] * plan.rounds
    strengths = [
        np.square(correlations.get_block([a], [b])).sum()
        if {a, b} <= correlations.indices.keys()
        else 0
        for a, b in pairs
    ]
    ranked = np.lexsort([rng.random(len(pairs)), np.negative(strengths)])[: plan.pair_limit]
    permanent, others = np.split(ranked, [max(_PERMANENT_PAIRS, plan.marginal_count)])
    batches = np.array_split(others, plan.rounds)
    return [[pairs[index] for index in np.sort(np.r_[permanent, batch])] for batch in batches]


def list_higher_cliques(
    names: Sequence[str],
    measurements: Sequence[MarginalMeasurement],
    is_exhaustive: bool,
    plan: MechanismPlan,
    rng: np.random.Generator,
) -> dict[Clique, float]:
    """Cliques of three or four columns, each with the prior odds against an interaction in it.

    Triples in which one column depends strongly on both others are always listed. Other cliques,
    whose pairs may all be independent, are listed if `is_exhaustive`.
    """
    cliques: dict[Clique, float] = {}
    for order, limit in _MAX_CLIQUES.items() if is_exhaustive else ():
        count, limit = math.comb(len(names), order), min(limit, plan.clique_limit)
        if count <= limit:
            cliques |= dict.fromkeys(combinations(names, order), count)
        elif order == 3:
            draws = np.sort(rng.random((limit // 3, len(names))).argsort()[:, :order])
            cliques |= {tuple(names[index] for index in draw): limit for draw in draws}
    errors: dict[str, Counter[str]] = {name: Counter() for name in names}
    for measurement in measurements:
        for a, b in combinations(measurement.clique, 2):
            errors[a][b] = errors[b][a] = max(errors[a][b], int(measurement.error))
    scores: Counter[Clique] = Counter()
    for name, neighbours in errors.items():
        for (a, first), (b, second) in combinations(neighbours.most_common(8), 2):
            scores[tuple(sorted((name, a, b), key=names.index))] += int((first * second) ** 0.5)
    connected = scores.most_common(min(_MAX_CONNECTED_TRIPLES, plan.clique_limit // 4))
    return cliques | {clique: 1.0 for clique, _ in connected}
