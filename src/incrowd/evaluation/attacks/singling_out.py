"""Singling out: whether a predicate taken from a protected row matches exactly one real person.

A predicate is the row's values in some columns, exactly or in bands. A person is singled out if
they alone match it, among members and controls together.
"""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.backends.local import map_in_order
from incrowd.evaluation.attacks.search import PointBlocks
from incrowd.evaluation.attacks.space import MetricSpace

# The predicates that are unlikely to match at random.
EXACT_COPIES = ("every column, exactly", "the untouched columns, exactly")
_BAND_WIDTH = 0.5  # in standard deviations
_MAX_SINGLE_COLUMNS = 6
_SUBSET_SIZES = (2, 3, 5, 8) * 3  # of the random sets of columns


def single_out(
    space: MetricSpace,
    person_ids: Ints,
    is_member: Bools,
    rows: Ints,
    protected: PointBlocks,
    known: list[int],
) -> dict[str, Bools]:
    """For each kind of predicate, whether one isolates each of the population's `rows`."""
    subsets = _choose_subsets(space, known)
    if protected.row_count == is_member.sum():  # a mask passes some columns through unchanged
        is_equal = np.sort(np.hstack(list(protected))) == np.sort(space.population[:, is_member])
        if unchanged := np.flatnonzero(is_equal.all(axis=1)).tolist():
            subsets["the untouched columns"] = unchanged
    target_keys, is_unique = {}, {}
    for name, keys in _hash_rows(space.population, subsets):
        target_keys[name], is_unique[name] = (
            pl.Series(keys[rows]),
            _is_unique(keys, person_ids)[rows],
        )

    def match_block(block: Floats) -> Bools:
        hashes = _hash_rows(block, subsets)
        return np.array([target_keys[name].is_in(pl.Series(k).implode()) for name, k in hashes])

    matches = reduce(np.logical_or, map_in_order(match_block, protected))
    return {name: is_unique[name] & match for name, match in zip(is_unique, matches, strict=True)}


def _hash_rows(block: Floats, subsets: Mapping[str, list[int]]) -> Iterator[tuple[str, Ints]]:
    """For each kind of predicate, a key that is equal in rows that it cannot distinguish."""
    for precision, points in (
        ("exactly", block),
        ("in bands", np.floor(block / _BAND_WIDTH + 0.5)),
    ):
        hashes = np.array([pl.Series(column).hash(i).to_numpy() for i, column in enumerate(points)])
        for name, columns in subsets.items():
            yield f"{name}, {precision}", hashes[columns].sum(0)


def _choose_subsets(space: MetricSpace, known: list[int]) -> dict[str, list[int]]:
    names, rng = np.array(space.columns), np.random.default_rng(0)
    by_cardinality = np.argsort([-len(np.unique(c)) for c in space.population], kind="stable")
    subsets = list(by_cardinality[:_MAX_SINGLE_COLUMNS, None])
    subsets += [np.sort(rng.permutation(len(names))[:n]) for n in _SUBSET_SIZES if n < len(names)]
    named = {"every column": list(range(len(names))), "the known columns": known}
    return named | {" + ".join(names[subset]): subset.tolist() for subset in subsets}


def _is_unique(keys: Ints, person_ids: Ints) -> Bools:
    """Whether all the rows with each row's key belong to one person."""
    person, rows = pl.col("person"), pl.DataFrame({"key": keys, "person": person_ids})
    return rows.select(person.min().over("key") == person.max().over("key")).to_series().to_numpy()
