"""Random splits that keep each person's rows together."""

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Ints
from incrowd.io.person import normalize_person_keys

HOLDOUT_FRACTION = 0.2


def rank_people(frame: pl.DataFrame, person: str | None) -> Ints:
    """For each row, its person's index in a fixed random order of the people."""
    people = np.arange(frame.height)
    if person in frame.columns:
        people = normalize_person_keys(frame[person]).rank("dense").fill_null(0).to_numpy()
        people = np.unique(people, return_inverse=True)[1]
    # Not seed 0 alone, which a user's split or a mask may have drawn from too.
    return np.random.default_rng([0, 1]).permutation(people.max(initial=-1) + 1)[people]


def select_holdout(frame: pl.DataFrame, person: str | None) -> Bools:
    """Marks the rows of a fifth of the people."""
    ranks = rank_people(frame, person)
    return ranks >= (1 - HOLDOUT_FRACTION) * (ranks.max(initial=-1) + 1)


def shuffle_people(frame: pl.DataFrame, person: str | None) -> pl.DataFrame:
    """People in random order, so that the first or last rows are a fair sample of whole people."""
    return frame[np.argsort(rank_people(frame, person), kind="stable")]
