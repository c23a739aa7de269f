"""The default generator for a panel.

Three traits determine when a person has rows: how many, from which period, and how spread out.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.spec.encodings import Bins, Encoding
from incrowd.synthesis.marginal.chain import Codes, ConditionalDistribution, sample_codes
from incrowd.synthesis.panel.timeline import PERIOD, PanelColumns
from incrowd.synthesis.relational.differences import DifferencedColumn, integrate_columns
from incrowd.synthesis.relational.latent import LatentProcess, VaryingColumn, draw_columns
from incrowd.synthesis.relational.siblings import Cohort

ROWS, FIRST, SPREAD = "\0rows", "\0first", "\0spread"  # the traits
MAX_SPREAD = 4  # reaches the last period; 0 is an unbroken run
_MIN_ROWS = 2_000  # trends are matched on at least this many; a smaller sample is their prefix
_MAX_CELLS = 2**22


@dataclass(frozen=True, eq=False)
class PanelGenerator:
    columns: PanelColumns
    links: tuple[ConditionalDistribution, ...]  # of what is fixed for a person, the traits included
    fixed: tuple[Encoding, ...]
    traits: tuple[Bins, ...]
    rows_per_person: float
    period_logits: Floats
    period_groups: tuple[int, ...]  # for each period, its level in the links
    varying: tuple[VaryingColumn, ...]
    process: LatentProcess
    differenced: tuple[DifferencedColumn, ...] = ()

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        """As many whole histories as come nearest to `rows` rows."""
        person_codes, periods, cohort = self.draw_cohort(max(rows, _MIN_ROWS), rng)
        columns = [e.decode(person_codes[e.name], rng).gather(cohort.people) for e in self.fixed]
        drawn = draw_columns(self.varying, self.process, cohort, rng)
        columns += [c.to_series(*parts, rng) for c, parts in zip(self.varying, drawn, strict=True)]
        values = integrate_columns(self.differenced, pl.DataFrame(columns), cohort.offsets)
        frame = self.columns.build_frame(cohort.people, periods, values.get_columns())
        ends = np.cumsum(np.bincount(cohort.people))
        return frame.head(ends[np.argmin(np.abs(ends - rows))]) if rows < _MIN_ROWS else frame

    def draw_cohort(self, rows: int, rng: np.random.Generator) -> tuple[Codes, Ints, Cohort]:
        """People's levels, each row's period, and the rows."""
        person_codes, traits = self.draw_people(max(round(rows / self.rows_per_person), 1), rng)
        people, periods = assign_periods(traits, self.period_logits, rng)
        row_codes = {name: levels[people] for name, levels in person_codes.items()}
        row_codes[PERIOD] = np.array(self.period_groups)[periods]
        return person_codes, periods, Cohort(people, people, row_codes, periods)

    def draw_people(self, count: int, rng: np.random.Generator) -> tuple[Codes, Codes]:
        """People's levels, and the values of their traits."""
        codes = sample_codes(self.links, count, rng)
        return codes, {t.name: t.decode(codes[t.name], rng).to_numpy() for t in self.traits}


def assign_periods(
    traits: Mapping[str, Ints], period_logits: Floats, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Each row's person and period. After their first, periods follow `period_logits`."""
    sizes, periods = traits[ROWS], len(period_logits)
    people = np.repeat(np.arange(len(sizes)), sizes)
    if not periods:
        return people, np.zeros(len(people), int)
    first = np.minimum(traits[FIRST], periods - sizes)
    stop = first + sizes + np.ceil((periods - first - sizes) * traits[SPREAD] / MAX_SPREAD)
    stop, weights = stop.astype(int), np.exp(period_logits)
    cumulative = np.r_[0, np.cumsum(weights)]
    is_sparse = 2 * sizes * weights.max() < cumulative[stop] - cumulative[first + 1]
    keys = []  # person * periods + period
    for members, sample in ((is_sparse, _sample_by_rejection), (~is_sparse, _sample_by_ranking)):
        chosen = np.flatnonzero(members)
        persons, indices = sample(first[chosen], stop[chosen], sizes[chosen], period_logits, rng)
        keys.append(chosen[persons] * periods + indices)
    return people, np.sort(np.concatenate(keys)) % periods


def _sample_by_rejection(
    first: Ints, stop: Ints, sizes: Ints, logits: Floats, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """`first`, and weighted draws without replacement up to `stop`, in time linear in the rows."""
    cumulative, people = np.r_[0, np.cumsum(np.exp(logits))], np.arange(len(sizes))
    keys, pending = people * len(logits) + first, np.repeat(people, sizes - 1)
    while len(pending):
        draws = rng.uniform(cumulative[first[pending] + 1], cumulative[stop[pending]])
        indices = np.minimum(np.searchsorted(cumulative, draws, "right"), stop[pending]) - 1
        keys = np.sort(np.r_[keys, pending * len(logits) + indices])
        is_repeat = np.r_[False, keys[1:] == keys[:-1]]
        keys, pending = keys[~is_repeat], keys[is_repeat] // len(logits)
    return np.divmod(keys, len(logits))


def _sample_by_ranking(
    first: Ints, stop: Ints, sizes: Ints, logits: Floats, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """The same distribution by the Gumbel top-k method, for people who fill much of their span."""
    periods, keys = len(logits), []
    indices = np.arange(periods)
    for batch in np.array_split(np.arange(len(sizes)), len(sizes) * periods // _MAX_CELLS + 1):
        is_present = (indices >= first[batch, None]) & (indices < stop[batch, None])
        with_gaps = np.flatnonzero((stop - first > sizes)[batch])
        scores = np.where(
            is_present[with_gaps], logits + rng.gumbel(size=(len(with_gaps), periods)), -np.inf
        )
        scores[np.arange(len(with_gaps)), first[batch][with_gaps]] = np.inf
        thresholds = np.sort(scores)[np.arange(len(with_gaps)), periods - sizes[batch][with_gaps]]
        is_present[with_gaps] = scores >= thresholds[:, None]
        keys.append(np.flatnonzero(is_present) + batch[:1].sum() * periods)
    return np.divmod(np.concatenate(keys), periods)
