"""Reads another tool's table the way that the real one was read, masked cells included."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.evaluation.features import to_numbers
from incrowd.io import cells
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.values import to_typed_series

SET_SEPARATOR, SUPPRESSED = "|", "*"
_RANGES = (
    r"^(.+?)\s*(?:\.\.|–|~|\sto\s|\s-\s)\s*(.+)$",
    r"^[\[(](.+?)(?:, |;)(.+?)[\])]$",
    r"^[\[(](.+?),(.+?)[\])]$",
    r"^(\d{4}-\d\d-\d\d.*?)-(\d{4}-\d\d-\d\d.*)$",
    r"^[\[(]?(-?[\d.,]+(?:[eE][+-]?\d+)?)-(-?[\d.,]+(?:[eE][+-]?\d+)?)[\])]?$",
)


def align_frame(
    frame: pl.DataFrame, real: pl.DataFrame, column_formats: Mapping[str, ColumnFormat]
) -> pl.DataFrame:
    """`frame`'s cells under `real`'s columns and types; integers stay so only if all are whole.

    A range counts as its midpoint, and a set of categories as one member.
    """
    return pl.DataFrame(
        [
            _parse_ordered(frame[column.name], column, column_format)
            if (column_format := column_formats[column.name]).is_ordered
            else _parse_categories(frame[column.name], column, column_format)
            for column in real
        ]
    )


def _parse_ordered(column: pl.Series, real: pl.Series, column_format: ColumnFormat) -> pl.Series:
    def rank_parse(values: Floats) -> tuple[float, float]:
        """The unparsed cells, then the difference of means: 1.234 can be read in two ways."""
        means = (pl.Series(v, nan_to_null=True).mean() or 0 for v in (values, to_numbers(real)))
        return np.isnan(values).sum(), np.ptp(list(means))

    # The other tool may have kept the source's format, or written the ISO one.
    formats = dict.fromkeys([column_format, replace(column_format, decimal_mark=".", order="ymd")])
    parses = [_parse_ranges(column, candidate) for candidate in formats]
    values = min(parses, key=rank_parse) if parses[1:] else parses[0]
    is_integral = column_format.kind == "integer" and not np.nansum(values % 1)
    if is_integral or column_format.is_temporal:
        return to_typed_series(column.name, values, column_format)
    return pl.Series(column.name, values, nan_to_null=True)


def _parse_ranges(column: pl.Series, column_format: ColumnFormat) -> Floats:
    if column.dtype == pl.Boolean:
        return to_numbers(column)
    if column.dtype == pl.String:
        column = column.str.strip_suffix(" or missing")
    values = cells.parse_numbers(column, column_format).copy()
    for pattern in _RANGES:
        unparsed = np.flatnonzero(np.isnan(values) & column.is_not_null().to_numpy())
        if not unparsed.size:
            break
        ends = cells.parse_texts(column[unparsed]).str.extract_groups(pattern).struct.unnest()
        values[unparsed] = sum(cells.parse_numbers(end, column_format) for end in ends) / 2
    return values


def _parse_categories(column: pl.Series, real: pl.Series, column_format: ColumnFormat) -> pl.Series:
    counts = dict(real.drop_nulls().cast(pl.String).alias("value").value_counts().iter_rows())
    levels = {text.lower(): text for text in sorted(counts)} | {text: text for text in counts}
    if real.dtype == pl.Boolean:
        levels |= {"0": "false", "1": "true", "false": "false", "true": "true"}

    def find_level(text: str) -> str | None:
        return levels.get(text) or levels.get(text.lower().removesuffix(".0"))

    def parse_set(text: str) -> list[str]:
        parts = [text] if find_level(text) else text.strip("{}").split(SET_SEPARATOR)
        return [member for part in parts if (member := find_level(part.strip()))] or [text]

    texts = cells.parse_texts(column, column_format.literals).alias(real.name)
    rng = np.random.default_rng(0)
    is_variant = texts.str.to_lowercase().str.strip_suffix(".0").is_in(list(levels))
    is_masked = texts.str.contains_any([SET_SEPARATOR, "{", SUPPRESSED])
    needs_mapping = ~texts.is_in(list(counts)) & (is_variant | is_masked)
    unmapped = texts.to_frame("text").with_row_index().filter(needs_mapping)
    indices, values = [], []
    for text, rows in unmapped.group_by("text").agg("index").sort("text").iter_rows():
        choices = [None] if text == SUPPRESSED else parse_set(text)
        weights = np.cumsum([counts.get(choice, 1) for choice in choices])
        indices += rows
        values += [choices[i] for i in weights.searchsorted(rng.random(len(rows)) * weights[-1])]
    texts.scatter(indices, pl.Series(values, dtype=pl.String))
    if real.dtype == pl.Boolean:
        return texts.replace_strict({"true": True, "false": False}, default=None)
    return texts
