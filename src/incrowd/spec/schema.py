"""What the user declares to be public about a table."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time
from typing import Any, Literal, get_args

from incrowd.errors import UserError, require_choice
from incrowd.spec.column_formats import MAX_DECIMALS, NUMERIC_DATES, DateOrder, Kind

FORMAT_VERSION = 1
_TOP_LEVEL_KEYS = ("format_version", "columns", "rules", "tables")
_TABLE_TYPES = {"key": str, "parent": str, "references": Mapping, "time": str, "public": bool}


@dataclass(frozen=True)
class ColumnSchema:
    """The facts declared for one column; None leaves a fact to private inference."""

    kind: Kind | Literal["identifier"] | None = None
    min: float | None = None  # a date as seconds since 1970
    max: float | None = None
    values: tuple[str, ...] | None = None
    decimals: int | None = None
    missing: bool | None = None
    decimal_mark: Literal[".", ","] | None = None
    order: DateOrder | None = None
    derive: str | None = None
    date_format: str | None = None  # a key of NUMERIC_DATES


@dataclass(frozen=True)
class TableSchema:
    """The facts declared for one of several related tables."""

    columns: Mapping[str, ColumnSchema] = field(default_factory=dict)
    rules: tuple[str, ...] = ()
    key: str | None = None
    parent: str | None = None
    references: Mapping[str, str] = field(default_factory=dict)  # the table of each foreign key
    time: str | None = None
    public: bool = False


@dataclass(frozen=True)
class Schema:
    columns: Mapping[str, ColumnSchema] = field(default_factory=dict)
    rules: tuple[str, ...] = ()
    document: Mapping[str, Any] = field(default_factory=dict)  # as written, for the certificate
    separator: str | None = None  # of the text file that the schema is applied to
    tables: Mapping[str, TableSchema] = field(default_factory=dict)

    def __getitem__(self, column: str) -> ColumnSchema:
        return self.columns.get(column, ColumnSchema())

    def get_table(self, name: str) -> TableSchema:
        return self.tables.get(name, TableSchema())

    def for_table(self, name: str) -> Schema:
        """One related table's schema. A top-level column's facts hold in every table."""
        table = self.get_table(name)
        return replace(self, columns={**self.columns, **table.columns}, rules=table.rules)


def parse_schema(source: str | Mapping[str, Any]) -> Schema:
    """Read a schema from TOML text, or from the mapping that such text stands for."""
    try:
        document = tomllib.loads(source) if isinstance(source, str) else source
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"The schema is not valid TOML: {error}.") from error
    for key in document:
        require_choice(key, _TOP_LEVEL_KEYS, "A top-level key of a schema")
    if document.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(
            f"The schema has format_version {document['format_version']!r}, and this incrowd "
            f"reads {FORMAT_VERSION}. Upgrade incrowd."
        )
    tables = document.get("tables", {})
    if not isinstance(tables, Mapping) or not all(isinstance(t, Mapping) for t in tables.values()):
        raise UserError("A schema declares each related table under [tables.NAME].")
    related = {name: _parse_table(name, table) for name, table in tables.items()}
    return Schema(*_parse_columns_and_rules(document), document, tables=related)


def _parse_table(name: str, table: Mapping[str, Any]) -> TableSchema:
    links = {key: value for key, value in table.items() if key not in ("columns", "rules")}
    for key, value in links.items():
        require_choice(key, [*_TABLE_TYPES, "columns", "rules"], f"A key of [tables.{name}]")
        if not isinstance(value, _TABLE_TYPES[key]):
            raise UserError(f"In the schema's table {name!r}, {key} cannot be {value!r}.")
    return TableSchema(*_parse_columns_and_rules(table), **links)


def _parse_columns_and_rules(
    document: Mapping[str, Any],
) -> tuple[dict[str, ColumnSchema], tuple[str, ...]]:
    rules, columns = document.get("rules", []), document.get("columns", {})
    if not isinstance(rules, list) or not all(isinstance(rule, str) for rule in rules):
        raise UserError('A schema\'s rules are a list of texts: rules = ["checkout >= arrival"].')
    if not isinstance(columns, Mapping):
        raise UserError("A schema declares each column in a table of its own: [columns.NAME].")
    return {name: _parse_column(name, table) for name, table in columns.items()}, tuple(rules)


# For each key of a column, the types or else the strings that it accepts.
_TYPES: dict[str, Any] = {"values": list | tuple, "decimals": int, "missing": bool, "derive": str}
_TYPES |= dict.fromkeys(("min", "max"), int | float | date | time | str)
_CHOICES = {
    "kind": (*get_args(Kind), "identifier"),
    "decimal_mark": (".", ","),
    "order": get_args(DateOrder),
    "date_format": tuple(NUMERIC_DATES),
}


def _parse_column(name: str, table: Any) -> ColumnSchema:
    context = f"In the schema's column {name!r},"
    if not isinstance(table, Mapping):
        raise UserError(f'{context} give facts such as kind = "integer" under [columns.NAME].')
    for key, value in table.items():
        require_choice(key, _CHOICES | _TYPES, f"{context} a key")
        if key in _CHOICES:
            require_choice(value, _CHOICES[key], f"{context} {key}")
        elif not isinstance(value, _TYPES[key]):
            raise UserError(f"{context} {key} cannot be {value!r}.")
    fields = dict(table)
    if "values" in fields:
        fields["values"] = tuple(dict.fromkeys(map(_format_value, fields["values"])))
        if not fields["values"] or fields.setdefault("kind", "category") != "category":
            raise UserError(f'{context} values must list at least one value of kind = "category".')
    if "date_format" in fields and fields.get("kind", "date") not in ("date", "datetime"):
        raise UserError(f"{context} date_format does not apply to kind = {fields['kind']!r}.")
    for key in {"min", "max"} & fields.keys():
        if isinstance(fields[key], time):
            fields.setdefault("kind", "time")
        elif isinstance(fields[key], date | str) and "date_format" not in fields:
            fields.setdefault("kind", "date")
        kind = "date" if "date_format" in fields else fields.get("kind")
        fields[key] = _parse_bound(fields[key], kind, f"{context} {key}")
    if fields.get("min", -math.inf) > fields.get("max", math.inf):
        raise UserError(f"{context} min is above max.")
    if not 0 <= fields.get("decimals", 0) <= MAX_DECIMALS:
        raise UserError(f"{context} decimals must be from 0 to {MAX_DECIMALS}.")
    return ColumnSchema(**fields)


def _format_value(value: Any) -> str:
    """A declared value as `io/cells.py` formats a cell that holds it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _parse_bound(value: Any, kind: str | None, context: str) -> float:
    if kind == "time":
        try:
            clock = value if isinstance(value, time) else time.fromisoformat(value)
        except (TypeError, ValueError) as error:
            raise UserError(f"{context} must be a time such as 08:30:00, not {value!r}.") from error
        return clock.hour * 3600.0 + clock.minute * 60 + clock.second
    if kind in ("date", "datetime"):
        try:
            day = datetime.fromisoformat(value) if isinstance(value, str) else value
            instant = day if isinstance(day, datetime) else datetime.combine(day, time())
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{context} must be a date such as 2024-01-31, not {value!r}."
            ) from error
        return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()
    if kind not in (None, "integer", "number"):
        raise UserError(f"{context} does not apply to kind = {kind!r}.")
    if isinstance(value, date | time | str) or not math.isfinite(value):
        raise UserError(f"{context} must be a finite number, not {value!r}.")
    return float(value)
