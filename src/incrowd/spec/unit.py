"""The privacy unit of a job, resolved from its options and the table's column names alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from incrowd.errors import UserError, require_columns
from incrowd.spec.schema import Schema

_PERSON = (
    "customer|cust|client|cliente|kunden?|klant|consumer|user|usuario|member|mitglieds?|person|"
    "patient|subscriber|visitor|shopper|buyer|guest|respondent|participant|donor|contact|student|"
    "passenger|player|applicant|borrower|cardholder|policyholder"
)
_HOUSEHOLD = "household|hh|family"
_STAFF = "employee|physician"
_CONTACT = "e ?mail|phone|mobile|telephone|msisdn|username|login|name"
_CANONICAL = "unique|master|global"
_QUALIFIER = rf"\b({_CANONICAL}|hashed|anon|anonymous|pseudo|external|internal|crm|full|fk|pk)\b"


class _Rank(IntEnum):
    """What an identifier identifies. The lowest rank in a table is its person."""

    CANONICAL_PERSON = 0  # `customer_unique_id`, beside a `customer_id` that changes by order
    PERSON = 1
    HOUSEHOLD = 2
    STAFF = 3
    ACCOUNT = 4
    DEVICE = 5


_NOUNS = {
    _Rank.PERSON: _PERSON,
    _Rank.HOUSEHOLD: "household",
    _Rank.STAFF: _STAFF,
    _Rank.ACCOUNT: "account|acct|loyalty",
    _Rank.DEVICE: "card|loyalty card|device|cookie",
}


@dataclass(frozen=True)
class Unit:
    """Neighbouring tables differ by all rows with one value in `column`, or else by one row."""

    column: str | None = None
    is_inferred: bool = False  # the column's name marks it as the person
    one_row_per_person: bool = False  # as stated; a row with no value in `column` is a person
    other_identifiers: tuple[str, ...] = ()  # none of their values may span two units

    @property
    def name(self) -> str:
        return "person" if self.column or self.one_row_per_person else "row"


def resolve_unit(
    columns: Sequence[str], schema: Schema, person: str | None, one_row_per_person: bool
) -> Unit:
    """Raise unless the options, or the column names, say who the person is."""
    if person and one_row_per_person:
        raise UserError("Give `person=` or `one_row_per_person=True`, not both.")
    require_columns([person], columns, "`person=`")
    ranks = _rank_identifiers([n for n in columns if schema[n].kind in (None, "identifier")])
    best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
    persons = [name for name in best if ranks[name] <= _Rank.PERSON]
    if one_row_per_person:
        return Unit(next(iter(persons), None), bool(persons), True, tuple(persons[1:]))
    if person:
        others = tuple(name for name in persons if name != person)
        if others and person not in persons and not _may_group_persons(person):
            raise UserError(
                f"`person={person!r}` does not protect persons: {others[0]!r} identifies them, and "
                f"one of them may have several values of {person!r}. Give `person={others[0]!r}`. "
                + describe_override(others[0])
            )
        return Unit(person, other_identifiers=others)
    if len(best) == 1:
        return Unit(best[0], is_inferred=True)
    candidates = best or [name for name in columns if _may_identify(name)]
    example = f" (perhaps {' or '.join(map(repr, candidates[:3]))})" if candidates else ""
    raise UserError(
        f"{'Several column names' if best else 'No column name'} mark{'' if best else 's'} a "
        "person's identifier, and the guarantee must cover all of a person's rows. Give "
        f"`person=` with the column that says whose row it is{example}, or "
        "`one_row_per_person=True` if nobody has two rows. Nothing was spent."
    )


def describe_override(column: str) -> str:
    return f'If {column!r} identifies nobody, declare its kind (such as "category") in a schema.'


def _rank_identifiers(columns: Sequence[str]) -> dict[str, _Rank]:
    ranks = {name: rank for name in columns if (rank := _rank_name(name)) is not None}
    if any(re.search(rf"\b({_PERSON})\b", _split_words(name)) for name in columns):
        # Beside customers, an employee is who served them.
        return {name: rank for name, rank in ranks.items() if rank != _Rank.STAFF}
    return ranks


def _rank_name(name: str) -> _Rank | None:
    words = _split_words(name)
    stem = " ".join(re.sub(_QUALIFIER, "", words).split())
    for rank, noun in _NOUNS.items():
        suffix = "id|uid|uuid|guid|identifier|no|nr|num|number|nummer|key|ref|code|hash"
        if re.fullmatch(rf"({noun}) ?({suffix})|(id|cod|codigo|numero) ?({noun})", stem):
            is_canonical = rank == _Rank.PERSON and re.search(rf"\b({_CANONICAL})\b", words)
            return _Rank.CANONICAL_PERSON if is_canonical else rank
    return {"ssn": _Rank.PERSON, "cookie": _Rank.DEVICE}.get(stem)


def _may_group_persons(name: str) -> bool:
    """Whether all of a person's rows plausibly share one value, unlike an order's or a device's."""
    nouns = f"{_PERSON}|{_HOUSEHOLD}|{_CONTACT}"
    return bool(
        re.fullmatch(
            rf"(({nouns}) ?){{1,3}}(id|no|nr|number|key|address|hash)?", _split_words(name)
        )
    )


def _may_identify(name: str) -> bool:
    return _may_group_persons(name) or bool(re.fullmatch(rf"[pu]?id|{_STAFF}", _split_words(name)))


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()))
