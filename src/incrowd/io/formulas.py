"""Keeps text from running as a formula when a CSV file is opened in a spreadsheet.

Such a cell is written behind an apostrophe, which the reader removes. A leading sign alone
is no formula: `-5`, `-`, `+1 area`, `+1 (555) 010-9999` and `@name` are written as they are.
"""

import re

import polars as pl

_CALL = r".*(?:[A-Za-z_][0-9.]*\s*\(|[|!])"  # a function, a command or another sheet
_ARITHMETIC = r"[0-9.()\s]+[+*/^&][0-9.()\s+*/^&-]+$"
_FORMULA = rf"(?s:'*\s*(?:=.|[+@-](?:{_CALL}|{_ARITHMETIC})))"


def escape_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Escapes the column names too."""
    texts = frame.select(pl.col(pl.String))
    with_formulas = (
        column for column in texts if column.unique().str.contains(f"^{_FORMULA}").any()
    )
    frame = frame.with_columns(
        column.str.replace(f"^{_FORMULA}", "'${0}") for column in with_formulas
    )
    return frame.rename(lambda name: "'" * bool(re.match(_FORMULA, name)) + name)


def unescape_frame(frame: pl.DataFrame) -> pl.DataFrame:
    escaped = (column for column in frame if column.str.starts_with("'").any())
    return frame.with_columns(column.str.replace(f"^'({_FORMULA})", "${1}") for column in escaped)


def unescape_cell(cell: str) -> str:
    return cell[1:] if re.match(f"'{_FORMULA}", cell[:1000]) else cell
