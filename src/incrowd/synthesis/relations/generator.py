"""Applies relations to a base generator's rows. It reads no real row."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.synthesis.context import Generator, RelationSummary

_REDRAW_ROUNDS, _MIN_REDRAWN_ROWS, _MAX_REDRAW_FACTOR = 4, 500, 4


class Relation(Protocol):
    """A frozen dataclass of public values, which `release/serialization.py` stores as JSON."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that must be final before `apply`."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The columns that `apply` writes."""

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        """`frame` with new `outputs`, and the rows in which they could not be made valid."""

    def summarize(self) -> RelationSummary: ...


@dataclass(frozen=True)
class RelationGenerator:
    """Rows in which a relation cannot hold are drawn again."""

    base: Generator
    relations: tuple[Relation, ...]  # each after those that write its inputs
    columns: tuple[str, ...]

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        frame, is_invalid = self._sample_once(rows, rng)
        invalid = np.flatnonzero(is_invalid)
        size = min(2 * len(invalid) * rows // (rows - len(invalid) + 1), _MAX_REDRAW_FACTOR * rows)
        for _ in range(_REDRAW_ROUNDS):
            if not invalid.size:
                break
            pool, is_invalid = self._sample_once(size + _MIN_REDRAWN_ROWS, rng)
            donors = rng.permutation(np.flatnonzero(~is_invalid))[: len(invalid)]
            sources = np.arange(rows)
            sources[invalid[: len(donors)]] = rows + np.arange(len(donors))
            frame, invalid = pl.concat([frame, pool[donors]])[sources], invalid[len(donors) :]
        return frame

    def _sample_once(self, rows: int, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        frame, is_invalid = apply_relations(self.relations, self.base.sample(rows, rng), rng)
        return frame[list(self.columns)], is_invalid


def apply_relations(
    relations: tuple[Relation, ...], frame: pl.DataFrame, rng: np.random.Generator
) -> tuple[pl.DataFrame, Bools]:
    is_invalid = np.zeros(frame.height, bool)
    for relation in relations:
        frame, has_failed = relation.apply(frame, rng)
        is_invalid |= has_failed
    return frame, is_invalid


def draw_by_key(keys: Ints, weights: Floats, queries: Ints, rng: np.random.Generator) -> Ints:
    """For each of `queries`, an index with that key, in proportion to `weights`; or else -1."""
    order = np.argsort(keys, kind="stable")
    cumulative = np.cumulative_sum(weights[order], include_initial=True)
    bounds = np.searchsorted(keys[order], np.arange(int(queries.max(initial=0)) + 2))
    starts, stops = bounds[:-1][queries], bounds[1:][queries]
    totals = cumulative[stops] - cumulative[starts]
    offsets = cumulative[starts] + rng.random(len(queries)) * totals
    indices = np.minimum(np.searchsorted(cumulative, offsets, "right"), stops) - 1
    return np.where(totals > 0, order[indices], -1)
