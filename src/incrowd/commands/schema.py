"""`schema`: a draft of what might be declared public about a table."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, time
from functools import reduce
from pathlib import Path
from typing import Any

import polars as pl
import tomli_w

from incrowd.blocks import Block
from incrowd.commands.options import Argument, Data, OutputPath, Tables
from incrowd.commands.output import validate_output_path, write_atomically
from incrowd.commands.results import Result
from incrowd.commands.signatures import command
from incrowd.errors import UserError
from incrowd.evaluation.exact import find_identifiers, infer_exact_formats, parse_frame
from incrowd.inference.categories import MAX_CATEGORIES
from incrowd.io.read import read_tables
from incrowd.io.sample import sample_table
from incrowd.io.table import Table
from incrowd.spec.column_formats import NUMERIC_DATES, ColumnFormat
from incrowd.spec.layout import DatabaseLayout, TableLayout, qualify
from incrowd.spec.links import describe_links, resolve_database_unit, resolve_layout
from incrowd.spec.schema import FORMAT_VERSION, Schema
from incrowd.terminal import escape_controls

_MAX_ROWS = 500_000
_MIN_VALUE_COUNT = 5  # a rarer value may be one person's free text
_PREAMBLE = """\
## A draft schema. Each line that starts with one # was read from the rows, with no privacy.
## Remove the # only where the fact is public: true whoever the customers are, like a list of
## states or a range of ages. A schema is copied into the certificate, outside the guarantee.
## Whatever stays commented out is inferred privately instead.
"""


@dataclass(frozen=True, repr=False)
class Draft(Result):
    """Not private: it shows exact facts about the rows."""

    text: str
    suggestions: dict[str, dict[str, Any]]
    path: Path | None

    def to_dict(self) -> dict[str, Any]:
        return {"suggestions": self.suggestions, "toml": self.text}

    def blocks(self) -> list[Block]:
        if self.path is None:
            return [self.text.rstrip()]
        return [f"Wrote {self.path}. Confirm its public facts, then pass it as `schema=`."]


@command
def schema(
    data: Argument[Data],
    out: OutputPath = None,
    *,
    table: Tables = None,
    person: str | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> Draft:
    """Draft a schema: the facts about a table, or related tables, that you may declare public.

    All that was read from the rows is commented out.

    Args:
        out: The TOML file to write. By default the draft is printed.
        person: For related tables, the column that identifies the person.
    """
    sources = read_tables(data, table=table, encoding=encoding)
    if out:
        validate_output_path(Path(out), force, [f for s in sources.values() for f in s.files])
    parts = [f"{_PREAMBLE}\nformat_version = {FORMAT_VERSION}\n"]
    if len(sources) > 1 or isinstance(data, Mapping):
        suggestions = _draft_tables(sources, person, parts)
    else:
        suggestions = _suggest_columns(*sources.values())
        parts += [_format_section(("columns", name), facts) for name, facts in suggestions.items()]
    text = "\n".join(parts)
    if out:
        with write_atomically(Path(out), force) as temporary_path:
            temporary_path.write_text(text, "utf-8")
    return Draft(text, suggestions, Path(out) if out else None)


def _draft_tables(
    sources: Mapping[str, Table], person: str | None, parts: list[str]
) -> dict[str, dict[str, Any]]:
    """Add each table's links and columns to `parts`. Returns the facts by qualified name."""
    headers = {name: source.columns for name, source in sources.items()}
    try:
        unit = resolve_database_unit(headers, Schema(), person)
        layout = resolve_layout(headers, Schema(), str(unit.column))
        remarks = ["The names give these links:", *describe_links(layout)]
    except UserError as error:  # the draft is where the user resolves it
        layout, remarks = DatabaseLayout("", ()), [str(error).removesuffix(" Nothing was spent.")]
    lines = (line for remark in remarks for line in textwrap.wrap(escape_controls(remark), 96))
    parts.append("".join(f"## {line}\n" for line in lines))
    suggestions: dict[str, dict[str, Any]] = {}
    linked = {table.name: table for table in layout.tables}
    for name, source in sources.items():
        table = linked.get(name, TableLayout(name, columns=source.columns))
        links: dict[str, Any] = {c: n for c, n in table.keys if layout.find_key_owner(n) == name}
        links = {"key": next(iter(links))} if links else {}
        if table.parent in sources:
            links["parent"] = table.parent
        if table.is_shared or name not in linked:
            links["public"] = False
        parts.append(_format_section(("tables", name), links))
        own = _suggest_columns(source.select(table.columns)) if table.columns else {}
        if source.optional:  # such a table has only the columns that a schema lists
            own = {column: own.get(column, {}) for column in source.columns}
        parts += [
            _format_section(("tables", name, "columns", c), facts) for c, facts in own.items()
        ]
        suggestions |= {qualify(name, column): facts for column, facts in own.items()}
    return suggestions


def _suggest_columns(source: Table) -> dict[str, dict[str, Any]]:
    rows, weight = sample_table(source, _MAX_ROWS)
    # The user confirms each suggestion, so an ambiguous column gets its likelier format.
    formats = infer_exact_formats(Table.of(rows), Schema(separator=source.separator), guess=True)
    return {cells.name: _suggest_keys(cells, formats[cells.name], weight) for cells in rows}


def _format_section(path: tuple[str, ...], facts: dict[str, Any]) -> str:
    """A heading, with its facts commented out."""
    nested = reduce(lambda inner, key: {key: inner}, reversed(path), facts)
    heading, *lines = tomli_w.dumps(nested).rstrip().split("\n")
    return "\n".join([heading, *(f"# {line}" for line in lines), ""])


def _suggest_keys(cells: pl.Series, column_format: ColumnFormat, weight: float) -> dict[str, Any]:
    frame = parse_frame(cells.to_frame(), {cells.name: column_format})
    if find_identifiers(frame, weight):
        return {"kind": "identifier"}
    values = frame.to_series().drop_nulls()
    facts: dict[str, Any] = {"kind": column_format.kind}
    if column_format.kind == "category":
        counts = values.rename("value").value_counts().filter(pl.col("count") >= _MIN_VALUE_COUNT)
        if 0 < counts.height <= 5 * MAX_CATEGORIES:
            facts["values"] = sorted(counts["value"])
    elif column_format.is_ordered and len(values):
        facts |= _suggest_bounds(values, column_format) | _suggest_format(column_format)
    return facts | {"missing": len(values) < frame.height}


def _suggest_bounds(values: pl.Series, column_format: ColumnFormat) -> dict[str, Any]:
    """Bounds rounded outwards, since an exact extreme is someone's value."""
    low, high = values.sort()[[0, -1]]
    if column_format.kind == "time":
        return {"min": time(low.hour), "max": time(high.hour, 59, 59)}
    if column_format.is_temporal:
        return {"min": date(low.year, 1, 1), "max": date(high.year, 12, 31)}
    unit = max(10.0 ** math.floor(math.log10(high - low or abs(high) or 1)), column_format.step)
    decimals = None if column_format.kind == "integer" else column_format.decimals
    low, high = math.floor(low / unit) * unit, math.ceil(high / unit) * unit
    return {"min": round(low, decimals), "max": round(high, decimals)}


def _suggest_format(column_format: ColumnFormat) -> dict[str, Any]:
    is_number = column_format.kind == "number"
    is_relevant = {
        "decimals": is_number,
        "decimal_mark": is_number or column_format.decimal_mark == ",",
        "date_format": column_format.date_format in NUMERIC_DATES,
        "order": "%a" in column_format.date_format,
    }
    return {key: getattr(column_format, key) for key in is_relevant if is_relevant[key]}
