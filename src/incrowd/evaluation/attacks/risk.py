"""Every attack on one protected table, each against a control group of held-out people."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.errors import UserError, require_columns
from incrowd.evaluation.attacks import membership
from incrowd.evaluation.attacks.empirical_epsilon import EmpiricalEpsilon, compute_epsilon_bounds
from incrowd.evaluation.attacks.results import AttackResult, find_strongest_attack, score_attack
from incrowd.evaluation.attacks.search import MATCHING, NEAREST, PointBlocks
from incrowd.evaluation.attacks.singling_out import EXACT_COPIES, single_out
from incrowd.evaluation.attacks.space import MetricSpace
from incrowd.evaluation.splits import rank_people
from incrowd.io.table import Table

TARGET_COUNT_RANGE = (200, 1500)  # of members, and of controls
MAX_SINGLING_OUT_TARGETS = 50_000  # likewise; this attack needs no search
INFERENCE_TOLERANCE = 0.1  # in standard deviations; a category must be exactly right
_MAX_COMPARISONS = 2e9  # of two cells, in one search

_NO_CONTROL = (
    "No rows were held out, so membership is not tested, and the other figures include what an "
    "attacker would get right about anyone. Give `holdout=` for the true risk."
)
_NO_REFERENCE = (
    "No second protected table was given as a reference, so the likelihood attack compares the "
    "protected table with the held-out rows."
)
_NO_SENSITIVE = "No column was named as sensitive, so inference is not tested."


@dataclass(frozen=True)
class RiskReport:
    outcomes: tuple[AttackResult, ...]
    membership: EmpiricalEpsilon | None  # the highest bound on ε; None without controls
    known: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def highest(self) -> AttackResult:
        # Without controls, only exact copies are evidence.
        return find_strongest_attack(self.outcomes) if self.membership else self.outcomes[0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "highest": self.highest.to_dict(),
            "attacks": [outcome.to_dict() for outcome in self.outcomes],
            "membership": asdict(self.membership) if self.membership else None,
            "known": self.known,
            "notes": self.notes,
        }


def measure_risk(
    train: pl.DataFrame,
    protected: pl.DataFrame | Table,
    holdout: pl.DataFrame | None,
    *,
    reference: pl.DataFrame | None = None,
    sensitive: Sequence[str] = (),
    known: Sequence[str] = (),
    person: str | None = None,
) -> RiskReport:
    """Attack `protected`, which was made from `train` and not from `holdout`."""
    columns = [name for name in train.columns if name in protected.columns and name != person]
    if not (columns and train.height):
        raise UserError("Attacks need real rows, and columns that the protected table has too.")
    require_columns(sensitive, columns, "`sensitive=`")
    require_columns(known, columns, "`known=`")
    require_disjoint(sensitive, known)
    names = [*columns, person] if person else columns
    real = pl.concat([f[names] for f in (train, holdout) if f is not None], how="vertical_relaxed")
    attacker = _Attacker(real[columns], rank_people(real, person), train.height, protected)
    if attacker.is_member.all():
        outcomes, bound, notes = list[AttackResult](), None, [_NO_CONTROL]
    else:
        outcomes, bound = attacker.infer_membership(reference)
        notes = [_NO_REFERENCE] if reference is None else []
    link_columns = known or [name for name in columns if name not in sensitive][::2]
    outcomes.append(attacker.single_out(link_columns))
    if 0 < len(link_columns) < len(columns):
        outcomes.append(attacker.link_rows(link_columns))
    outcomes += [attacker.infer_attribute(name, known or columns) for name in sensitive]
    notes += [] if sensitive else [_NO_SENSITIVE]
    return RiskReport(tuple(outcomes), bound, tuple(link_columns), tuple(notes))


def require_disjoint(sensitive: Sequence[str], known: Sequence[str]) -> None:
    if both := [name for name in sensitive if name in known]:
        raise UserError(f"{both[0]!r} is in both `sensitive=` and `known=`. Take it out of one.")


class _Attacker:
    """The members are the people who own one of the first `train_rows` rows of `real`."""

    def __init__(
        self, real: pl.DataFrame, person_ids: Ints, train_rows: int, protected: pl.DataFrame | Table
    ) -> None:
        self.person_ids, self.is_member = person_ids, np.isin(person_ids, person_ids[:train_rows])
        self.space = MetricSpace(real)
        self.published = self.space.invert_masks(protected)
        cell_count = self.published.row_count * self.published.column_count
        self.max_targets = int(np.clip(_MAX_COMPARISONS / 2 / cell_count, *TARGET_COUNT_RANGE))
        self.rows = self._select_targets(self.max_targets, 1)

    def infer_membership(
        self, reference: pl.DataFrame | None
    ) -> tuple[list[AttackResult], EmpiricalEpsilon]:
        rows = self._select_targets(self.max_targets, membership.KNOWN_ROWS_PER_PERSON)
        if reference is None:
            points = PointBlocks([self.space.population[:, ~self.is_member]])
        else:
            points = self.space.invert_masks(reference)
        owners = self.person_ids[~self.is_member] if reference is None else None
        scores = membership.score_membership(
            self.space, rows, self.person_ids[rows], self.published, points, owners
        )
        is_member = self.is_member[self.rows]
        # The bound on ε assumes a fair coin, so it takes as many members as controls.
        count = min(is_member.sum(), (~is_member).sum())
        balanced = np.r_[np.flatnonzero(is_member)[:count], np.flatnonzero(~is_member)[:count]]
        bounds = compute_epsilon_bounds(
            {name: score[balanced] for name, score in scores.items()}, is_member[balanced]
        )
        likelihoods = {name: scores.pop(name) for name in membership.LIKELIHOODS}
        outcomes = [
            score_attack("Membership by likelihood", likelihoods, is_member),
            score_attack("Membership by nearest neighbours", scores, is_member),
        ]
        return outcomes, max(bounds, key=lambda bound: (bound.epsilon_low, bound.auc))

    def single_out(self, known: Sequence[str]) -> AttackResult:
        rows, indices = (
            self._select_targets(MAX_SINGLING_OUT_TARGETS, 1),
            self.space.get_indices(known),
        )
        hits = single_out(
            self.space, self.person_ids, self.is_member, rows, self.published, indices
        )
        if self.is_member.all():  # without controls, short predicates would match at random
            best = max(filter(hits.__contains__, EXACT_COPIES), key=lambda name: hits[name].sum())
            return score_attack("Exact copies", {best: hits[best]}, self.is_member[rows])
        return score_attack("Singling out", hits, self.is_member[rows])

    def link_rows(self, known: Sequence[str]) -> AttackResult:
        """A link holds if the `known` columns find the row that best fits the other columns.

        Row order is not used, so this works on a shuffled table and on a synthetic one.
        """
        others = [name for name in self.space.columns if name not in known]
        by_known, by_others = self._look_up(known), self._look_up(others)
        indices = self.space.get_indices(others)
        hits = {name: (by_known[name] == by_others[name])[indices].all(0) for name in by_known}
        return score_attack("Linking", hits, self.is_member[self.rows])

    def infer_attribute(self, sensitive: str, known: Sequence[str]) -> AttackResult:
        """The attacker copies the `sensitive` value from the row that the `known` columns find."""
        index = self.space.columns.index(sensitive)
        hits = {
            name: np.abs(row[index] - self.space.population[index, self.rows])
            <= INFERENCE_TOLERANCE
            for name, row in self._look_up([name for name in known if name != sensitive]).items()
        }
        return score_attack(f"Inferring {sensitive}", hits, self.is_member[self.rows])

    def _look_up(self, known: Sequence[str]) -> dict[str, Floats]:
        """The protected row that each search criterion finds for each target."""
        targets, indices = self.space.population[:, self.rows], self.space.get_indices(known)
        result = self.space.search(targets, self.published, indices, bandwidth=0.01)  # no density
        return {NEAREST: result.nearest, MATCHING: result.best_match}

    def _select_targets(self, max_people: int, rows_per_person: int) -> Ints:
        """Rows of up to `max_people` members and as many controls, sorted by person."""
        groups = (self.person_ids[self.is_member], self.person_ids[~self.is_member])
        selected = np.concatenate([np.unique(group)[:max_people] for group in groups])
        rows = membership.sample_rows_per_person(self.person_ids, rows_per_person)
        return rows[np.isin(self.person_ids[rows], selected)]
