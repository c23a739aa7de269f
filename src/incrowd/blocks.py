"""The document model: paragraphs, headings, lists and tables, as text, HTML or Markdown.

A result, a report page and a release's README are made of the same blocks. A `str` is a paragraph.
Table cells are raw values, which `format_value` formats. Every renderer escapes users' text; only
`Markup`, which is already in the output's format, is unchanged. No heavy library is imported.

On a page, pass blocks to `reporting.document.join`: `join("Text.", Table(header, rows), chart)`.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from markupsafe import Markup

from incrowd.terminal import escape_controls, make_printable, spell_flags


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 3


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, object]]) -> TextTable:
        """From at least one record. All have the same keys, which become the header."""
        records = list(records)
        return cls(list(records[0]), [list(record.values()) for record in records])

    def format_cells(self, missing: str) -> list[list[str]]:
        """The header, then the rows."""
        return [[format_value(c, missing=missing) for c in r] for r in (self.header, *self.rows)]

    def find_numeric_columns(self) -> list[bool]:
        """Whether each column is right-aligned. The first may hold labels made of digits."""
        return [
            all(_is_numeric(row[i]) if i else not isinstance(row[i], str) for row in self.rows)
            for i in range(len(self.header))
        ]


Block = str | Heading | Bullets | TextTable


def format_value(value: object, digits: int = 4, missing: str = "–") -> str:
    """A number with at least `digits` significant digits. None and NaN become `missing`."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return missing
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral):
        return f"{value:,}"
    number = float(value) + 0.0  # no negative zero
    return f"{number:,.0f}" if 10 ** (digits - 1) <= abs(number) < 1e15 else f"{number:.{digits}g}"


def render_text(blocks: Iterable[Block]) -> str:
    return make_printable("\n\n".join(map(_render_text_block, blocks)))


def render_html(blocks: Iterable[Block]) -> Markup:
    return Markup("\n").join(map(_render_html_block, blocks))


def render_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_render_markdown_block, blocks))


def _is_numeric(cell: object) -> bool:
    return not isinstance(cell, str) or not any(map(str.isalpha, cell.replace(" to ", "")))


def _render_text_block(block: Block) -> str:
    match block:
        case Heading(text) | str(text):
            return text
        case Bullets(items):
            return "\n".join(f"- {item}" for item in items)
    cells = [[escape_controls(cell) for cell in row] for row in block.format_cells(missing="")]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    alignments = [str.rjust if right else str.ljust for right in block.find_numeric_columns()]
    return "\n".join(
        "  ".join(
            align(cell, width) for align, cell, width in zip(alignments, row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def _render_html_block(block: Block) -> Markup:
    match block:
        case Markup():
            return block
        case str():
            return Markup("<p>{}</p>").format(Markup("<br>").join(block.split("\n")))
        case Heading(text, level):
            return Markup("<h{0}>{1}</h{0}>").format(level, text)
        case Bullets(items):
            entries = Markup().join(map(Markup("<li>{}</li>").format, items))
            return Markup("<ul>{}</ul>").format(entries) if items else Markup()
    classes = [Markup(' class="figure"') * right for right in block.find_numeric_columns()]

    def render_row(tag: str, row: Sequence[str]) -> Markup:
        cell = Markup("<{0}{1}>{2}</{0}>")
        cells = (cell.format(tag, *pair) for pair in zip(classes, row, strict=True))
        return Markup("<tr>{}</tr>").format(Markup().join(cells))

    header, *rows = block.format_cells(missing="–")
    table = Markup('<div class="scroll"><table><thead>{}</thead><tbody>{}</tbody></table></div>')
    body = Markup("\n").join(render_row("td", row) for row in rows)
    return table.format(render_row("th", header), body)


def _render_markdown_block(block: Block) -> str:
    match block:
        case Markup():
            return str(block)
        case str():
            return _escape_markdown(block)
        case Heading(text, level):
            return f"{'#' * level} {_escape_markdown(text)}"
        case Bullets(items):
            return "\n".join(f"- {_escape_markdown(item)}" for item in items)
    header, *rows = ([*map(_escape_markdown, row)] for row in block.format_cells(missing="–"))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _escape_markdown(text: str) -> str:
    """Flags are spelled first, because escaping hides their backticks."""
    text = " ".join(spell_flags(text).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*|]|(?<=\])[(\[]|\b_|_\b", lambda mark: "\\" + mark[0], text)
