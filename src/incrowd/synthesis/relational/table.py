"""A table's rows given their parents. A root table's parents are people with no columns.

A group of siblings first draws the columns that its rows share. Its rows then get, in this order,
their event types, their times, and their other columns, each given all that came before.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from incrowd.spec.encodings import Encoding
from incrowd.spec.layout import PARENT_COLUMN
from incrowd.synthesis.marginal.chain import Codes, ConditionalDistribution
from incrowd.synthesis.relational.clock import GAP, Clock
from incrowd.synthesis.relational.differences import DifferencedColumn, integrate_columns
from incrowd.synthesis.relational.events import EventModel
from incrowd.synthesis.relational.latent import LatentProcess, VaryingColumn, draw_columns
from incrowd.synthesis.relational.siblings import MISSING, Cohort
from incrowd.synthesis.relations.generator import Relation, apply_relations

POSITION, IS_LAST, PREVIOUS = "\0position", "\0is last", "\0previous event"
POSITION_EDGES = (1, 2, 3, 5, 9, 17, 33)
PERSON, SIZE = "\0person", "\0size"  # columns of a frame of parents


@dataclass(frozen=True, eq=False)
class TableModel:
    """A frame of parents has PERSON, SIZE (its number of rows here) and the `ancestors`."""

    ancestors: tuple[Encoding, ...]
    fixed: tuple[Encoding, ...]  # the columns that siblings share
    links: tuple[ConditionalDistribution, ...]  # of those, and of the clock's start
    events: EventModel | None = None
    clock: Clock | None = None
    varying: tuple[VaryingColumn, ...] = ()
    process: LatentProcess = field(default_factory=LatentProcess.make_empty)
    differenced: tuple[DifferencedColumn, ...] = ()
    group_relations: tuple[Relation, ...] = ()  # which compute fixed columns
    row_relations: tuple[Relation, ...] = ()

    def sample(self, parents: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
        """The table's columns, and each row's index in `parents` as PARENT_COLUMN."""
        if not parents[SIZE].sum():  # one discarded row gives the columns their types
            return self.sample(self._make_placeholder(rng), rng).clear()
        groups, cohort = self.draw_groups(parents, rng)
        inputs = {name for relation in self.row_relations for name in relation.inputs}
        inherited = [name for name in parents.columns if name in inputs]
        columns = groups.drop(set(parents.columns) - inputs)[cohort.groups]
        cohort, events = self.draw_events(cohort, rng)
        cohort, times = self.draw_times(groups, cohort, rng)
        drawn = draw_columns(self.varying, self.process, cohort, rng)
        others = [c.to_series(*parts, rng) for c, parts in zip(self.varying, drawn, strict=True)]
        frame = columns.with_columns(*events, *times, *others)
        frame = integrate_columns(self.differenced, frame, cohort.offsets)
        return apply_relations(self.row_relations, frame, rng)[0].drop(inherited)

    def draw_groups(
        self, parents: pl.DataFrame, rng: np.random.Generator
    ) -> tuple[pl.DataFrame, Cohort]:
        """The parents that have rows, with the fixed columns added; and those rows."""
        groups = parents.with_columns(pl.int_range(pl.len()).alias(PARENT_COLUMN))
        groups = groups.filter(pl.col(SIZE) > 0)
        codes: Codes = {e.name: e.encode(groups[e.name]).astype(np.int16) for e in self.ancestors}
        for link in self.links:
            codes[link.column] = link.draw(codes, groups.height, rng)
        groups = groups.with_columns(e.decode(codes[e.name], rng) for e in self.fixed)
        groups = apply_relations(self.group_relations, groups, rng)[0]
        indices = np.repeat(np.arange(groups.height), groups[SIZE].to_numpy())
        people = groups[PERSON].rle_id().cast(pl.Int64).to_numpy()[indices]
        cohort = Cohort(people, indices, {name: levels[indices] for name, levels in codes.items()})
        positions = np.searchsorted(POSITION_EDGES, cohort.positions, "right")
        return groups, cohort.add_codes({POSITION: positions, IS_LAST: 1 * (cohort.remaining == 0)})

    def draw_events(
        self, cohort: Cohort, rng: np.random.Generator
    ) -> tuple[Cohort, list[pl.Series]]:
        if self.events is None:
            return cohort, []
        encoding, events = self.events.encoding, self.events.draw(cohort, rng)[0]
        codes = {encoding.name: events, PREVIOUS: cohort.lag(events, encoding.size)}
        return cohort.add_codes(codes), [encoding.decode(events, rng)]

    def draw_times(
        self, groups: pl.DataFrame, cohort: Cohort, rng: np.random.Generator
    ) -> tuple[Cohort, list[pl.Series]]:
        if (clock := self.clock) is None:
            return cohort, []
        steps, (gaps, *_) = clock.draw(groups, cohort, rng)
        times = clock.to_series(steps)
        codes: Codes = {
            times.name: clock.encoding.encode(times),
            GAP: np.where(gaps == MISSING, clock.gaps.size, gaps),
        }
        return cohort.add_codes(codes), [times]

    def _make_placeholder(self, rng: np.random.Generator) -> pl.DataFrame:
        ancestors = (encoding.decode(np.zeros(1, int), rng) for encoding in self.ancestors)
        return pl.DataFrame({PERSON: [0], SIZE: [1]}).with_columns(ancestors)
