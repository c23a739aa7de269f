"""Gives a private job the optional columns that are public, or privately selected."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from operator import methodcaller

from incrowd.commands.engines import BackendFactory
from incrowd.core.backends.base import Backend
from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import Budget
from incrowd.core.mechanisms import Noise
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal, UserError
from incrowd.inference.key_selection import BUDGET_FRACTION, KeySession, select_keys
from incrowd.io.key_tables import PERSON, build_key_list_table, build_key_table, decode_key
from incrowd.io.table import Table
from incrowd.spec.schema import Schema
from incrowd.spec.unit import Unit

# A quoted name, a string, a function or keyword, or a bare name.
_FORMULA_TOKEN = re.compile(
    r"""`([^`]*)`|Q\(\s*["']([^"']*)["']|"[^"]*"|'[^']*'|[\w.]++\s*(?:\(|=(?!=))|\d[\w.]*"""
    r"|([^\W\d][\w.]*)"
)


@dataclass(frozen=True)
class ColumnOptions:
    """A job's options that name columns. Those names are public."""

    names: Sequence[str | Sequence[str] | None] = ()
    formula: str | None = None

    def list_names(self, columns: Sequence[str]) -> Iterator[str]:
        """The names that are not among `columns`, and perhaps some that are."""
        for value in self.names:
            if not isinstance(value, str):
                yield from map(str, value if isinstance(value, Iterable) else ())
            elif value not in columns:
                yield from filter(None, map(str.strip, value.split(",")))
        formula = self.formula if isinstance(self.formula, str) else ""
        for name in sorted(columns, key=len, reverse=True):  # they may hold spaces, unquoted
            formula = re.sub(rf"(?<![\w.`\"']){re.escape(name)}(?![\w.(])", " ", formula)
        yield from filter(None, map("".join, _FORMULA_TOKEN.findall(formula)))


def select_optional_columns(
    table: Table,
    make_backend: BackendFactory,
    unit: Unit,
    schema: Schema,
    options: ColumnOptions,
    budget: Budget,
    noise: Noise,
) -> tuple[Table, BackendFactory]:
    """The table with its public and privately selected columns, and its engine factory."""
    if (optional := table.optional) is None:
        return table, make_backend
    sub_budget = budget.allocate(BUDGET_FRACTION * budget.rho)

    @contextmanager
    def open_session[T](engine: Backend, decode: T) -> Iterator[tuple[PrivateSession, T]]:
        with closing(engine):
            session = PrivateSession(engine, sub_budget, noise)
            session.person = None  # a row's generated key must not decide which keys it counts for
            yield session, decode

    def open_keys(excluded: Sequence[str]) -> KeySession[str]:
        derive = partial(build_key_table, unit=unit, excluded=excluded)
        return open_session(make_backend(PERSON, False, derive), decode_key)

    def open_key_lists(included: Sequence[str] | None) -> KeySession[list[str]]:
        key_lists: dict[str, list[str]] = {}
        key_table = build_key_list_table(optional, unit, included, key_lists)
        return open_session(LocalBackend(key_table, PERSON), key_lists.__getitem__)

    selected = select_keys(
        sub_budget, open_keys, open_key_lists if optional.has_record_order else None
    )
    names = [*optional.fixed, *selected, *filter(None, [unit.column])]
    names += [name for name, declared in schema.columns.items() if declared.derive is None]
    # A close match of a known name stays unknown, so that the job reports the typing error.
    lowered = [name.lower() for name in names]
    listed = options.list_names(names)
    names += [name for name in listed if not get_close_matches(name.lower(), lowered, 1, 0.8)]
    names = [name for name in dict.fromkeys(names) if optional.is_candidate(name)]
    if names in ([], [unit.column]):
        raise Refusal(
            "Too few people share their keys for any to become a public column name at "
            f"epsilon={budget.epsilon:g}. Declare the columns in a schema, or raise epsilon."
        )
    derive = methodcaller("select", names)
    narrow = derive(optional)
    layout = narrow if table.is_local else replace(table, columns=narrow.columns)
    return replace(layout, optional=optional), partial(make_backend, derive=derive)


def confirm_unit(unit: Unit, resolve: Callable[[Sequence[str]], Unit], table: Table) -> Unit:
    """The unit by the selected columns, one of which may identify the person better."""
    if table.optional is None:
        return unit
    try:
        confirmed = resolve(table.columns)
    except UserError as error:
        raise Refusal(str(error).removesuffix(" Nothing was spent.")) from None
    if confirmed.column != unit.column and not unit.one_row_per_person:
        raise Refusal(
            f"Both {unit.column!r} and the optional key {confirmed.column!r} may identify the "
            "person. Give `person=` with the column that says whose row it is."
        )
    return confirmed
