"""Faults that the user can mend. The command prints them without a traceback and exits 2."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Real
from typing import cast

from incrowd.terminal import escape_controls, hide_passwords


class UserError(ValueError):
    """Bad input or options. The message names the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(escape_controls(hide_passwords(message), "\n"))


class Refusal(UserError):
    """A job that stopped on the evidence of noisy answers; what they cost stays spent."""


def require_columns(expected: Iterable[str | None], columns: Collection[str], where: str) -> None:
    """Raise unless the table has every column that `where` (an option, say) names."""
    for name in (name for name in expected if name is not None):
        if not isinstance(name, str):
            raise UserError(f"{where} takes the name of one column, not {name!r}.")
        if name not in columns:
            lowered = {column.lower(): column for column in columns}
            close = get_close_matches(name.lower(), lowered, n=1)
            mend = (
                f"Did you mean {lowered[close[0]]!r}?"
                if close
                else f"Its columns are: {', '.join(columns)}."
            )
            raise UserError(f"{where} names {name!r}, but the table has no such column. {mend}")


def require_choice(value: str, choices: Collection[str], option: str) -> None:
    if value not in choices:
        raise UserError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def is_within(value: object, least: float, most: float) -> bool:
    return isinstance(value, Real) and least <= cast(float, value) <= most


def require_range(value: float, least: float, most: float, option: str) -> None:
    if not is_within(value, least, most):
        low, high = (f"{end:,.10g}" for end in (least, most))
        raise UserError(f"{option} must be a number from {low} to {high}, not {value!r}.")


def require_keywords(function: str, given: Iterable[str], options: type) -> None:
    """An unpacked `TypedDict` of `options` accepts any keyword at run time."""
    for name in {*given} - options.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def require_seed(seed: int | None) -> None:
    if seed is not None and seed < 0:
        raise UserError(f"`seed=` must be 0 or more, not {seed}.")


def require_companions(*rules: tuple[object, str, object, str]) -> None:
    """Each rule is an option's value and name, then the value and name of what it needs."""
    for given, option, companion, need in rules:
        if given and not companion:
            raise UserError(f"{option} needs {need}.")
