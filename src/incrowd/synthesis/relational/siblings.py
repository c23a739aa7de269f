"""Groups of siblings, the rows of one parent: real ones as a view, synthetic ones as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.inference.noisy_counts import PROBABLE_Z
from incrowd.inference.session import Session
from incrowd.spec.expressions import Expr, field, per_person
from incrowd.spec.queries import Axis, Count
from incrowd.spec.views import Derive, Step, View
from incrowd.synthesis.marginal.chain import Codes

MISSING = -1  # the code of a synthetic row that has no level of a variable
MIN_COUNT_SKEW = 3.0  # lower than a column's, as the number of rows scales every total
_MAX_CHANGED_FRACTION = 0.01  # of the people: a few data-entry errors do not make a column vary
_TRIAL_ROW_RANGE, _TRIAL_PEOPLE_RANGE = (50_000, 150_000), (1_000, 50_000)
_MAX_TRIAL_ROWS = 300_000


@dataclass(frozen=True)
class Siblings:
    """In `view`, a column's value is `field(name)`, and siblings are in order and share `keys`."""

    view: View = ()
    keys: tuple[Expr, ...] = ()  # none where the parent is the person

    def derive(self, fields: Mapping[str, Expr], *keys: Expr) -> Siblings:
        """Add `fields`, whose window functions see one group of siblings with equal `keys`."""
        return self.add_steps(Derive(tuple(fields.items()), self.keys + keys))

    def add_steps(self, *steps: Step) -> Siblings:
        return replace(self, view=self.view + steps)


_ROWS_OF_A_PERSON = Siblings()


def find_varying_columns(
    session: Session,
    values: Mapping[str, Expr],
    person_count: float,
    rho: float,
    siblings: Siblings = _ROWS_OF_A_PERSON,
) -> list[str]:
    """The columns in which more than a few people's siblings differ, if only by a missing value."""
    filled = {name: value.fill(-np.inf) for name, value in values.items()}
    changes = {name: per_person("max", x) > per_person("min", x) for name, x in filled.items()}
    view = siblings.derive(changes).view
    axes = (Axis(per_person("max", field(name)), 2) for name in values)
    requests = [(Count((axis,), view), rho / len(values)) for axis in axes]
    answers = zip(values, session.measure(requests, "which columns are fixed"), strict=True)
    allowed = _MAX_CHANGED_FRACTION * person_count
    return [
        name
        for name, noisy in answers
        if noisy.values[1] > min(allowed + PROBABLE_Z * noisy.sigma, person_count / 2)
    ]


def choose_trial_size(person_count: float, rows_per_person: float) -> int:
    """How many synthetic people a model is fitted on: about as many as there are real ones."""
    rows_per_person = max(rows_per_person, 1e-9)
    row_count = np.clip(person_count * rows_per_person, *_TRIAL_ROW_RANGE)
    people = np.clip(row_count / rows_per_person, *_TRIAL_PEOPLE_RANGE)
    return max(int(min(people, _MAX_TRIAL_ROWS / rows_per_person)), 1)


@dataclass(frozen=True)
class Cohort:
    """Synthetic rows, and the levels drawn so far. Indices ascend from 0 and skip none."""

    people: Ints
    groups: Ints
    codes: Codes
    periods: Ints | None = None  # only a panel has them

    @cached_property
    def offsets(self) -> Ints:
        """Each group's first row, then the number of rows."""
        return np.r_[0, np.cumsum(np.bincount(self.groups))]

    @cached_property
    def positions(self) -> Ints:
        """Each row's number of earlier siblings."""
        return np.arange(len(self.groups)) - self.offsets[self.groups]

    @cached_property
    def remaining(self) -> Ints:
        """Each row's number of later siblings."""
        return self.offsets[self.groups + 1] - 1 - np.arange(len(self.groups))

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight in a count in which every person weighs 1."""
        return 1 / np.bincount(self.people)[self.people]

    @property
    def person_count(self) -> int:
        return int(self.people[-1]) + 1

    def add_codes(self, codes: Codes) -> Cohort:
        return replace(self, codes=self.codes | codes)

    def lag(self, codes: Ints, default: int = MISSING) -> Ints:
        """The previous sibling's code."""
        return np.where(self.positions > 0, np.roll(codes, 1), default)
