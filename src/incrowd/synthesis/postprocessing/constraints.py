"""Makes a schema's rules hold in every synthetic row. It reads no real row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Ints
from incrowd.errors import Refusal
from incrowd.spec.rules import DerivedColumn, Rules, find_violations
from incrowd.synthesis.context import Generator, SynthesisContext

# The donor rows that each round of repair draws. The last round may reuse a donor.
_DONOR_COUNTS = (20_000, 60_000, 200_000, 500_000, 500_000)


def enforce_rules(base: Generator, rules: Rules, context: SynthesisContext) -> Generator:
    """Rules about a column that schema inference excluded cannot be violated, and are ignored."""
    time = context.config.time
    rules = rules.within([*context.encodings, *filter(None, [time])])
    if not rules.checks and not rules.derived:
        return base
    person = context.session.person if time else None
    derived = tuple(rules.derived.values())
    return ConstrainedGenerator(
        base, rules.checks, derived, tuple(context.session.columns), person, time
    )


@dataclass(frozen=True)
class ConstrainedGenerator:
    """Replaces each row that violates a rule with the most similar valid row.

    Merely dropping 30 February would leave February short; its replacement is from February.
    In a panel only the offending cells are replaced, so that histories stay whole.
    """

    base: Generator
    checks: tuple[str, ...]
    derived: tuple[DerivedColumn, ...]
    columns: tuple[str, ...]  # the table's order
    person: str | None = None
    time: str | None = None

    @cached_property
    def _rules(self) -> Rules:
        return Rules(self.checks, {column.name: column for column in self.derived})

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        frame = self._sample_base(rows, rng)
        for attempt, size in enumerate(_DONOR_COUNTS, 1):
            if not self._find_invalid_rows(frame).any():
                break
            pool = self._sample_base(max(size, min(rows, _DONOR_COUNTS[-1])), rng)
            valid = pool[rng.permutation(np.flatnonzero(~self._find_invalid_rows(pool)))]
            if self.person:
                frame = self._repair_histories(frame, pool, valid, self.person)
            else:
                frame = self._repair_rows(frame, valid, set(), reuse=attempt == len(_DONOR_COUNTS))
        self._require_valid(frame)
        order = [name for name in self.columns if name in frame.columns]
        return frame[list(dict.fromkeys(order + frame.columns))]

    def _sample_base(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        return self._rules.complete(self.base.sample(rows, rng))

    def _find_invalid_rows(self, frame: pl.DataFrame) -> Bools:
        violations = [find_violations(check, frame).to_numpy() for check in self.checks]
        return np.any([np.zeros(frame.height, bool), *violations], axis=0)

    def _repair_rows(
        self, frame: pl.DataFrame, valid: pl.DataFrame, fixed: set[str], reuse: bool
    ) -> pl.DataFrame:
        for check in self.checks:
            names = sorted(self._rules.inputs(check), key=lambda name: frame[name].n_unique())
            fixed_names = [name for name in names if name in fixed]
            free_names = [name for name in names if name not in fixed]
            indices = np.flatnonzero(find_violations(check, frame).to_numpy())
            if not free_names or not indices.size:
                continue
            keys = fixed_names + free_names[:-1]
            donors = _match_donors(frame[indices], valid, keys, len(fixed_names), reuse)
            indices, donors = indices[donors >= 0], donors[donors >= 0]
            cells = valid[donors][free_names] if self.person else valid[donors]
            frame = self._rules.complete(_replace_cells(frame, indices, cells))
            if not reuse:
                valid = valid.filter(np.bincount(donors, minlength=valid.height) == 0)
        return frame

    def _repair_histories(
        self, frame: pl.DataFrame, pool: pl.DataFrame, valid: pl.DataFrame, person: str
    ) -> pl.DataFrame:
        """Replace cells, except times and time-invariant columns; else replace the person."""
        max_distinct = pool.group_by(person).n_unique().drop(person).max()
        fixed = {self.time or "", *(column.name for column in max_distinct if column.item() == 1)}
        for _ in range(3):  # repairing one rule may violate another
            frame = self._repair_rows(frame, valid, fixed, reuse=True)
            pool = self._repair_rows(pool, valid, fixed, reuse=True)
        recipients, donors = (
            pl.DataFrame({"id": rows[person], "is_invalid": self._find_invalid_rows(rows)})
            .group_by("id", maintain_order=True)
            .agg(pl.col("is_invalid").any(), pl.len())
            for rows in (frame, pool)
        )
        recipients, donors = recipients.filter("is_invalid"), donors.filter(~pl.col("is_invalid"))
        if recipients.is_empty() or donors.is_empty():
            return frame
        donor_ids = donors["id"].gather(_match_donors(recipients, donors, ["len"], 0, reuse=True))
        swaps = pl.DataFrame({person: donor_ids, "\0": recipients["id"]})
        incoming = swaps.join(pool, on=person, maintain_order="left_right")
        incoming = incoming.drop(person).rename({"\0": person})[frame.columns]
        unchanged = frame.filter(~frame[person].is_in(recipients["id"].implode()))
        return pl.concat([unchanged, incoming]).sort(person, maintain_order=True)

    def _require_valid(self, frame: pl.DataFrame) -> None:
        if violated := [check for check in self.checks if find_violations(check, frame).any()]:
            raise Refusal(
                f"Hardly any synthetic row meets the schema's rules; rows still break "
                f"{' and '.join(map(repr, violated))}. The rules contradict each other or the "
                "data: correct or remove one. For a column that is a formula of others, use "
                "`derive`."
            )


def _match_donors(
    recipients: pl.DataFrame, pool: pl.DataFrame, names: list[str], min_matches: int, reuse: bool
) -> Ints:
    """For each row, a row of the pool that shares the most leading `names`, or else -1.

    The first `min_matches` names must match.
    """
    donors, is_free = np.full(recipients.height, -1), np.ones(pool.height, bool)
    for depth in range(len(names), min_matches - 1, -1):
        keys = [str(index) for index in range(depth + 1)]
        left = _rank_rows(recipients, names[:depth], donors < 0)
        right = _rank_rows(pool, names[:depth], is_free)
        if reuse:
            left = left.join(right.group_by(keys).len(), on=keys, nulls_equal=True)
            left = left.with_columns(pl.col("rank") % pl.col("len"))
        pairs = left.join(right, on=[*keys, "rank"], nulls_equal=True)
        donors[pairs["row"]], is_free[pairs["row_right"]] = pairs["row_right"], reuse
    return donors


def _rank_rows(frame: pl.DataFrame, names: list[str], is_selected: Bools) -> pl.DataFrame:
    """The selected rows' indices and keys, and their ranks among the rows with the same keys."""
    keys = {str(index): key for index, key in enumerate([is_selected, *(frame[n] for n in names)])}
    rows = pl.DataFrame({"row": np.arange(frame.height), **keys}).filter(is_selected)
    return rows.with_columns(rank=pl.int_range(pl.len()).over(list(keys)))


def _replace_cells(frame: pl.DataFrame, indices: Ints, cells: pl.DataFrame) -> pl.DataFrame:
    source = np.arange(frame.height)
    source[indices] = frame.height + np.arange(len(indices))
    return frame.with_columns(pl.concat([frame[cells.columns], cells])[source])
