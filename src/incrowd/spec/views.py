"""Steps that reshape each person's rows before a query looks at them."""

from dataclasses import dataclass
from typing import Literal

from incrowd.spec.expressions import Aggregate, Expr


class Step:
    """Turns one person's rows into that person's rows, without regard to anyone else's."""


View = tuple[Step, ...]
Reducer = Aggregate | Literal["count_distinct"]


@dataclass(frozen=True)
class Where(Step):
    condition: Expr


@dataclass(frozen=True)
class Sample(Step):
    """Keep all the rows of about `fraction` of the people, by a hash of each one's identifier."""

    fraction: float


@dataclass(frozen=True)
class Derive(Step):
    """Add named numbers, which `expressions.field` then reads.

    With `within`, `per_person`, `position` and `lag` see only those of the person's rows that have
    the same values of `within` as the row. The order of the rows does not change.
    """

    fields: tuple[tuple[str, Expr], ...]
    within: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Sort(Step):
    """Order each person's rows by numbers or texts, missing ones last."""

    by: tuple[Expr, ...]


@dataclass(frozen=True)
class Group(Step):
    """Keep a person's first row for each value of `by`, in that order, and add aggregates."""

    by: tuple[Expr, ...] = ()
    fields: tuple[tuple[str, Aggregate, Expr], ...] = ()


@dataclass(frozen=True)
class Reduce(Step):
    """Keep each person's first row, with new columns that replace any of the same name.

    A definition names a typed expression, or its aggregate over the person's rows. Later ones read
    it as a `cell`. Each of `outputs` is a new column and the definition that it holds.
    """

    definitions: tuple[tuple[str, Reducer | None, Expr], ...]
    outputs: tuple[tuple[str, str], ...]
