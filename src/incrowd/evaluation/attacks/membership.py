"""Membership inference: a score for each person, higher if they seem to be in the table."""

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.evaluation.attacks.search import MATCHING, NEAREST, PointBlocks
from incrowd.evaluation.attacks.space import MetricSpace

LIKELIHOODS = ("likelihood", "sharp likelihood")
KNOWN_ROWS_PER_PERSON = 8


def score_membership(
    space: MetricSpace,
    rows: Ints,
    person_ids: Ints,
    protected: PointBlocks,
    reference: PointBlocks,
    reference_ids: Ints | None = None,
) -> dict[str, Floats]:
    """Each attack's mean score over each person's `rows` of the population.

    The likelihood attack is that of "Where's Waldo?": the log density of the protected table
    minus that of the reference, at Scott's bandwidth and as the bandwidth goes to zero. If the
    reference consists of real rows, `reference_ids` excludes each target's rows from it.
    """
    targets = space.population[:, rows]
    bandwidth = protected.row_count ** (-1 / (protected.column_count + 4))
    in_protected = space.search(targets, protected, bandwidth=bandwidth)
    owners = None if reference_ids is None else (person_ids, reference_ids)
    in_reference = space.search(targets, reference, owners=owners, bandwidth=bandwidth)
    scores = {
        LIKELIHOODS[0]: in_protected.log_density - in_reference.log_density,
        LIKELIHOODS[1]: in_reference.distance - in_protected.distance,
        NEAREST: -in_protected.distance,
        MATCHING: -in_protected.mismatch,
    }
    groups = np.unique(person_ids, return_inverse=True)[1]
    return {name: np.bincount(groups, s) / np.bincount(groups) for name, s in scores.items()}


def sample_rows_per_person(person_ids: Ints, max_rows: int) -> Ints:
    """The indices of up to `max_rows` random rows of each person, sorted by person."""
    order = np.lexsort((np.random.default_rng(0).random(len(person_ids)), person_ids))
    owners = person_ids[order]
    return order[np.arange(len(order)) - np.searchsorted(owners, owners) < max_rows]
