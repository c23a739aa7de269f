"""A schema's rules and derived columns, checked against a table's columns.

sqlglot is slow to import, so `spec.sql` is loaded only for a schema that has rules.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import polars as pl

from incrowd.errors import UserError, require_columns
from incrowd.spec.column_formats import MAX_DECIMALS, Kind
from incrowd.spec.functions import DTYPES, round_half_away
from incrowd.spec.schema import Schema


@dataclass(frozen=True)
class DerivedColumn:
    name: str
    sql: str
    kind: str | None = None
    decimals: int | None = None

    def values(self, frame: pl.DataFrame) -> pl.Series:
        kind = self.kind if self.kind in DTYPES else None  # `identifier` has no type of its own
        column = _evaluate(self.sql, frame, kind).alias(self.name)
        if column.dtype.is_float():
            decimals = 0 if self.kind == "integer" else self.decimals
            column = column.round(MAX_DECIMALS)
            if decimals is not None:
                column = pl.select(round_half_away(pl.lit(column), pl.lit(decimals))).to_series()
        elif column.dtype == pl.Null:
            column = column.cast(pl.String)
        return column.cast(DTYPES[kind], strict=False) if kind else column


@dataclass(frozen=True)
class Rules:
    checks: tuple[str, ...] = ()
    derived: Mapping[str, DerivedColumn] = field(default_factory=dict)  # each after its inputs

    def inputs(self, sql: str) -> tuple[str, ...]:
        """The columns, not themselves derived, on which an expression depends."""
        names: dict[str, None] = {}
        for name in _list_columns(sql):
            column = self.derived.get(name)
            names |= dict.fromkeys(self.inputs(column.sql) if column else (name,))
        return tuple(names)

    @property
    def linked(self) -> tuple[tuple[str, ...], ...]:
        """The sets of modelled columns that share a rule or a derivation."""
        sqls = (*self.checks, *(column.sql for column in self.derived.values()))
        return tuple(dict.fromkeys(names for names in map(self.inputs, sqls) if len(names) > 1))

    def within(self, columns: Collection[str]) -> Rules:
        """The rules and the derived columns that need no other columns than these."""
        has_all = set(columns).issuperset
        return Rules(
            tuple(check for check in self.checks if has_all(self.inputs(check))),
            {name: d for name, d in self.derived.items() if has_all(self.inputs(d.sql))},
        )

    def complete(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The frame with its derived columns computed."""
        for column in self.derived.values():
            frame = frame.with_columns(column.values(frame))
        return frame


def find_violations(check: str, frame: pl.DataFrame) -> pl.Series:
    """As with SQL's CHECK, a row breaks a rule that is false there, and not one that is missing."""
    return ~_evaluate(check, frame, "boolean").fill_null(True)


def read_rules(
    schema: Schema,
    columns: Sequence[str] | None,
    modelled: Collection[str | None] = (),
    left_out: Collection[str] = (),
) -> Rules:
    """Check all that can be checked without rows. No column in `modelled` may be derived.

    `columns` are to be released, and the table's others are `left_out`.
    """
    declared = {
        name: DerivedColumn(name, column.derive, column.kind, column.decimals)
        for name, column in schema.columns.items()
        if column.derive is not None
    }
    if not declared and not schema.rules:
        return Rules()
    from incrowd.spec.contradictions import find_contradiction

    for sql in (*schema.rules, *(column.sql for column in declared.values())):
        if columns is not None:
            known = [*columns, *left_out, *declared]
            require_columns(_list_columns(sql), known, f"The schema's {sql!r}")
    if conflict := find_contradiction(schema.rules):
        raise UserError(
            f"No row can meet {' and '.join(map(repr, conflict))}. The schema's rules contradict "
            "each other: correct or remove one."
        )
    excluded, derived = set(left_out), {}
    for name, column in _sort_topologically(declared).items():
        if excluded.isdisjoint([name, *_list_columns(column.sql)]):
            derived[name] = column
        elif name not in (columns or ()):  # a column of the table is modelled instead
            excluded.add(name)
    for name in derived.keys() & set(modelled):
        raise UserError(
            f"The schema derives {name!r}, so it is not modelled and no option can ask for it to "
            "be. Name the columns that it is derived from instead."
        )
    checks = [rule for rule in schema.rules if excluded.isdisjoint(_list_columns(rule))]
    return _add_implied_rules(Rules(tuple(checks), derived), schema, modelled)


def _add_implied_rules(rules: Rules, schema: Schema, modelled: Collection[str | None]) -> Rules:
    """Add a rule for each call of `make_date`, and derive the columns that equations define."""
    from incrowd.spec.sql import make_date_checks, match_equation, parse

    sqls = (*rules.checks, *(column.sql for column in rules.derived.values()))
    dates = [check for sql in sqls for check in make_date_checks(parse(sql))]
    for rule in rules.checks:
        # Sampled rows would rarely satisfy `total = price * quantity`, so it is computed instead.
        name, sql = match_equation(parse(rule)) or ("", rule)
        if name and name not in (*rules.derived, *modelled, *rules.inputs(sql)):
            column = DerivedColumn(name, sql, schema[name].kind)
            rules = Rules(rules.checks, _sort_topologically({**rules.derived, name: column}))
    return Rules(tuple(dict.fromkeys([*dates, *rules.checks])), rules.derived)


def _sort_topologically(derived: Mapping[str, DerivedColumn]) -> dict[str, DerivedColumn]:
    inputs = {name: _list_columns(column.sql) for name, column in derived.items()}
    try:
        order = list(TopologicalSorter(inputs).static_order())
    except CycleError as error:
        raise UserError(
            f"The schema derives columns in a circle: {' → '.join(error.args[1])}. Remove "
            "`derive` from one of them, so that it is modelled."
        ) from error
    return {name: derived[name] for name in order if name in derived}


def _list_columns(sql: str) -> tuple[str, ...]:
    from incrowd.spec.sql import list_columns, parse

    return list_columns(parse(sql))


def _evaluate(sql: str, frame: pl.DataFrame, kind: Kind | None) -> pl.Series:
    from incrowd.spec.sql import evaluate_sql, parse

    return evaluate_sql(parse(sql), frame, kind)
