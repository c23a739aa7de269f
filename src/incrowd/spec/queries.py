"""The queries that a method may send to a private session. None states its sensitivity."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from incrowd.arrays import Floats, Merge
from incrowd.spec.expressions import Expr
from incrowd.spec.views import View

MAIN_TABLE = "main"


@dataclass(frozen=True)
class Query:
    """A scan of the backend's table named `table`. Each subclass is in `core/registry.py`."""

    table: str = field(default=MAIN_TABLE, kw_only=True)
    base_view: View = field(default=(), kw_only=True)  # the session's, applied before the query's


@dataclass(frozen=True)
class Axis:
    """Cells 0 to size - 1 of a table. A row whose code is anything else is not counted."""

    code: Expr
    size: int


@dataclass(frozen=True)
class Count(Query):
    """A contingency table. A person's rows weigh 1 each, scaled down to `cap` in all."""

    axes: tuple[Axis, ...]
    view: View = ()
    cap: int = 1
    merges: tuple[Merge, ...] = ()

    @cached_property
    def unmerged(self) -> Count:
        return replace(self, merges=())


@dataclass(frozen=True)
class PartitionSelection(Query):
    """The texts that many people share. A person counts once for each of at most `cap` texts."""

    text: Expr
    view: View = ()
    cap: int = 1


@dataclass(frozen=True)
class DuplicateCount(Query):
    """The number of distinct texts, and of people who repeat one. A person has one text."""

    text: Expr


@dataclass(frozen=True)
class UnitCount(Query):
    """People with one row, people with several, and rows with no person. A unit adds 1 to one."""


class Vectors:
    """One vector of numbers for each row, which depends on that person's rows alone."""


@dataclass(frozen=True)
class Stack(Vectors):
    """One entry for each expression, with 0 for a missing value."""

    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Sum(Query):
    """The sum over people of each person's total vector, clipped to an L2 norm of `clip`."""

    vectors: Vectors
    clip: float
    view: View = ()


@dataclass(frozen=True, kw_only=True)
class SumByCell(Sum):
    """A `Sum` whose vector has one block for each cell, all zero but that of the row's cell.

    The answer has a row for each cell. `clip` bounds a person's blocks taken together.
    """

    cells: Axis


@dataclass(frozen=True)
class OuterProductSum(Query):
    """The sum of v vᵀ, each v clipped to an L2 norm of `clip`.

    With `cap`, v is a row's vector and rows weigh as in `Count`; with None, v is a person's total.
    """

    vectors: Vectors
    clip: float
    view: View = ()
    cap: int | None = None


def norm(vectors: Vectors, of_person: bool = True) -> Expr:
    """The L2 norm of the person's total vector, or of the row's vector: to choose a `clip` by."""
    return Expr("length", params=(vectors, of_person))


@dataclass(frozen=True, eq=False)
class Candidate:
    """Scores sum(weights * |count - expected|) - handicap, with weights clamped to [0, 1]."""

    count: Count
    expected: Floats
    weights: Floats | float = 1.0
    handicap: float = 0.0


@dataclass(frozen=True, eq=False)
class ModeCandidate:
    """Scores how concentrated a count is along `axis`, less `handicap`.

    Each cell of the other axes adds its largest total of `width` adjacent cells along `axis`. The
    score is the mean of that sum over `widths`.
    """

    count: Count
    axis: int = -1
    widths: tuple[int, ...] = (1,)
    handicap: float = 0.0


@dataclass(frozen=True, eq=False)
class Select:
    """The candidates of an exponential mechanism, which favors the highest score."""

    candidates: tuple[Candidate | ModeCandidate, ...]


@dataclass(frozen=True)
class Examples(Query):
    """DP-SGD's examples: periods-by-columns matrices of levels, with an axis's `size` for none.

    With `period`, each person is one example. Without it each row is an example of one period,
    and a batch samples one of a person's examples uniformly.
    """

    axes: tuple[Axis, ...]
    view: View = ()
    period: Axis | None = None


@dataclass(frozen=True)
class TrainingSchedule:
    """`steps` batches that each hold a person with probability `rate`, for `rho` in all."""

    steps: int
    rate: float
    rho: float
