"""What one cell means. Each answer depends on that cell alone, and no cell can raise.

A typed cell means the same as its text, so a column's storage type reveals nothing.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.io import dates
from incrowd.io.dictionaries import factorize
from incrowd.spec.column_formats import (
    FORMS,
    MAX_DECIMALS,
    MAX_TEXT_BYTES,
    MISSING_WORDS,
    OPEN_ENDED,
    VOCABULARIES,
    ColumnFormat,
)
from incrowd.spec.values import to_typed_series

_CELL = pl.col("cell")
_CURRENCIES = (
    "USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|NZD|INR|BRL|MXN|ZAR|SEK|NOK|DKK|PLN|CZK|HUF|RON|"
    r"kr\.?|zł|Kč|Ft|Fr\.|Rs\.?"
)
# Each (pattern, replacement) in turn rewrites an accounting notation towards _FORMATTED_NUMBER.
_NOTATIONS = (
    (r"[−–]", "-"),
    (rf"^([(+-]?)(?:(?:{_CURRENCIES}) |(?:US|[ACR])\$)", "${1}$$"),
    (rf" ?(?:{_CURRENCIES})([)-]?)$", "$$${1}"),
    (r"^\p{Sc}\s*-$|^-\s*\p{Sc}$", "0"),  # a spreadsheet's accounting format for zero
    (r"(\d)[.,]--?( ?\p{Sc})?$", "${1}"),  # 12,- is a whole amount, not a negative one
    (r"^\p{Sc}?\s*\((.*)\)\s?\p{Sc}?$", "-${1}"),
    (r"^(.*?)\s?(?:-|CR)(?:\s?\p{Sc})?$", "-${1}"),
    (r"\s?DR$", ""),
    (r"([.,]\d\d)\+$", "${1}"),  # but 5+ is a category
    (r"(\p{Sc})\s+", "${1}"),
    (OPEN_ENDED, "${1}${2}"),
)
# Anchored at the start, so that ordinary text fails within a few characters.
_ANY_NOTATION = (
    rf"^(?:[\d.,．，\s'’\p{{Sc}}()%％+＋−–－>=≥-]|{_CURRENCIES}|(?:US|[ACR])\$|[CD]R$|or more$)+$"
)
_FULL_WIDTH = {chr(ord(character) + 0xFEE0): character for character in "0123456789.,+-%"}
_LONG_INTEGERS = (1e15, 1e30)
_SYMBOLS = r"[\s\p{Sc}%'’)]"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{0}\d{{2,3}})*{0}\d{{3}}"
_UNSIGNED = r"(?:[0-9]{1,3}(?:[\s'’][0-9]{3})+(?:[.,][0-9]*)?|[0-9.,]+)(?:[eE][+-]?[0-9]+)?"
_AMOUNT = rf"\s?\p{{Sc}}?\s?[+-]?{_UNSIGNED}\s?[\p{{Sc}}%]?"
_FORMATTED_NUMBER = rf"^(?:[+-]?{_AMOUNT}|\({_AMOUNT}\))$"
_WORD_FORMS = {
    word: float(len(FORMS) + number)
    for number, words in reversed(list(enumerate(VOCABULARIES)))
    for word in words
}


def to_text(cells: pl.Series) -> pl.Series:
    """Each cell as trimmed text, a whole number without its `.0`."""
    if cells.dtype.is_float() or cells.dtype.is_decimal():
        cells = _to_doubles(cells) if cells.dtype.is_float() else cells
        whole = cells.cast(pl.Int64 if cells.dtype.is_float() else pl.Int128, strict=False)
        is_whole = (whole == cells).fill_null(False)
        return whole.cast(pl.String).zip_with(is_whole, _to_doubles(cells).cast(pl.String))
    if cells.dtype.is_temporal():
        return dates.to_text(cells)
    text = cells.cast(pl.String)
    if text.str.contains(r"[^ -~]").any():  # what looks the same is the same
        text = text.str.normalize("NFC").str.replace_many(["\xa0", "\u202f", "\0"], [" ", " ", ""])
    return text.str.strip_chars()


def parse_texts(cells: pl.Series, literals: tuple[str, ...] = ()) -> pl.Series:
    """Each cell as trimmed text, or null where it is blank, oversized, or a word for missing that
    is not among `literals`.
    """
    if cells.dtype.is_integer():
        return cells.cast(pl.String).alias("cell")
    missing_words = [word for word in MISSING_WORDS if word not in literals]
    present = ~_CELL.is_in(missing_words) & (_CELL.str.len_bytes() <= MAX_TEXT_BYTES)
    return _evaluate(to_text(cells), pl.when(present).then(_CELL))


def parse_levels(cells: pl.Series, values: tuple[str, ...]) -> Floats:
    """Each cell's index among `values`; len(values) for other text, NaN for missing."""
    listed = to_text(cells).cast(pl.Enum(values), strict=False).to_physical()
    unlisted = np.where(parse_texts(cells).is_null().to_numpy(), np.nan, len(values))
    return np.where(listed.is_null().to_numpy(), unlisted, _to_floats(listed))


def parse_numbers(cells: pl.Series, column_format: ColumnFormat) -> Floats:
    """Each cell as a finite number, a date as seconds since 1970; NaN for anything else."""
    if column_format.kind == "time":
        return _map_distinct(cells, lambda text: dates.parse_times(text).seconds)
    if column_format.is_temporal:

        def parse(values: pl.Series) -> Floats:
            return dates.parse_dates(values, column_format.order, column_format.date_format).seconds

        return parse(cells) if cells.dtype.is_temporal() else _map_distinct(cells, parse)
    if cells.dtype.is_temporal():
        return np.full(len(cells), np.nan)
    if cells.dtype.is_numeric():
        values = _to_finite(_to_doubles(cells))
        if column_format.decimal_mark == ",":
            thousands = np.round(values.clip(-1e3, 1e3) * 1000)
            return np.where(_may_be_thousands(values), thousands, values)
        return values
    values = _to_finite(cells.cast(pl.String).cast(pl.Float64, strict=False))
    if column_format.decimal_mark == ",":
        with_comma = _map_distinct(cells, lambda text: _parse_amounts(text, ",", "."))
        return np.where(np.isnan(with_comma), values, with_comma)
    if (failed := np.flatnonzero(np.isnan(values))).size:
        values[failed] = _map_distinct(cells[failed], lambda text: _parse_amounts(text, ".", ","))
    return values


def parse_integers(cells: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Each cell as an Int64, with every digit of those that a float would round."""
    if cells.dtype.is_integer():
        return cells.cast(pl.Int64, strict=False)
    values = parse_numbers(cells, column_format)
    integers = to_typed_series(cells.name, values, column_format)
    if (indices := np.flatnonzero(np.abs(values) >= _LONG_INTEGERS[0])).size:
        exact = to_text(cells[indices]).cast(pl.Int64, strict=False)
        integers.scatter(indices, exact.fill_null(integers[indices]))
    return integers


def has_open_ended_level(cells: pl.Series) -> bool:
    """Whether any cell is like `5+`."""
    return cells.dtype == pl.String and cells.str.strip_chars().str.contains(OPEN_ENDED).any()


def classify_forms(cells: pl.Series) -> Floats:
    """Each cell's index in FORMS, or past its end for a word of a vocabulary."""
    if cells.dtype.is_numeric():
        values = _to_finite(_to_doubles(cells))
        form = _classify_numbers(values)
        form[_may_be_thousands(values)] = FORMS.index("point or thousands")
        return form
    if cells.dtype in (pl.Date, pl.Datetime):
        is_missing = np.isnan(dates.parse_dates(cells, "ymd").seconds)
        return np.where(is_missing, FORMS.index("missing"), float(FORMS.index("date")))
    return _classify_texts(parse_texts(cells))


def classify_dates(cells: pl.Series, trait: str, order: str, date_format: str = "") -> Floats:
    values = cells if cells.dtype.is_temporal() else parse_texts(cells)
    return dates.classify_trait(values, trait, order, date_format)


def count_decimals(values: Floats) -> Floats:
    """The decimal places that each number needs, ignoring the last bits of a float."""

    def needs_more(numbers: Floats, decimals: int) -> Bools:
        scaled = numbers * 10.0**decimals
        return np.abs(scaled - np.rint(scaled)) > 1e-14 * np.abs(scaled)

    counts = needs_more(values, MAX_DECIMALS - 1) * float(MAX_DECIMALS)
    counts[np.isnan(values)] = np.nan
    remaining = np.flatnonzero(counts == 0)
    for decimals in range(MAX_DECIMALS - 1 if remaining.size else 0):
        remaining = remaining[needs_more(values[remaining], decimals)]
        counts[remaining] += 1
    return counts


def _map_distinct(cells: pl.Series, compute: Callable[[pl.Series], Floats]) -> Floats:
    values, codes = factorize(cells)
    return compute(parse_texts(values))[codes]


def _evaluate(cells: pl.Series, expression: pl.Expr) -> pl.Series:
    return cells.to_frame("cell").select(expression).to_series()


def _to_doubles(cells: pl.Series) -> pl.Series:
    # Through text, a single-precision 0.1 stays 0.1 instead of becoming 0.10000000149.
    return (cells.cast(pl.String) if cells.dtype == pl.Float32 else cells).cast(pl.Float64)


def _to_floats(values: pl.Series) -> Floats:
    return values.cast(pl.Float64).to_numpy()


def _to_finite(numbers: pl.Series) -> Floats:
    values = _to_floats(numbers)
    if not values.flags.writeable and np.isfinite(values).all() and (values != 0).all():
        return values  # shares the column's memory
    return np.where(np.isfinite(values), values + 0.0, np.nan)  # the sum turns -0 into 0


def _normalize_notation(text: pl.Series) -> pl.Series:
    text = text.str.replace_many(_FULL_WIDTH)
    for pattern, replacement in _NOTATIONS:
        if text.str.contains(pattern).any():  # far quicker than a replacement
            text = text.str.replace(pattern, replacement)
    return text


def _extract_amounts(text: pl.Series) -> tuple[Ints, pl.Series]:
    """The indices of the cells that look like numbers, and their signs, digits and marks."""
    indices = text.str.contains(f"{_ANY_NOTATION}|{_FORMATTED_NUMBER}").arg_true().to_numpy()
    amounts = text[indices]
    if not indices.size:
        return indices, amounts
    if (unusual := (~amounts.str.contains(_FORMATTED_NUMBER)).arg_true()).len():
        rewritten = _normalize_notation(amounts[unusual])
        amounts.scatter(unusual, rewritten.set(~rewritten.str.contains(_FORMATTED_NUMBER), None))
    return indices, amounts.str.replace("(", "-", literal=True).str.replace_all(_SYMBOLS, "")


def _convert_amounts(amounts: pl.Series, mark: str, thousands: str) -> Floats:
    grouped = _CELL.str.contains(f"^{_GROUPED.format(f'[{thousands}]')}(?:[{mark}]\\d*)?$")
    is_valid = grouped | ~_CELL.str.contains(thousands, literal=True)
    plain = pl.when(is_valid).then(_CELL.str.replace_all(thousands, "", literal=True))
    value = plain.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    return _to_finite(_evaluate(amounts, value)) if len(amounts) else np.empty(0)


def _parse_amounts(text: pl.Series, mark: str, thousands: str) -> Floats:
    """In a column that is read as numbers, `90+` is 90 rather than missing."""
    values, (indices, amounts) = np.full(len(text), np.nan), _extract_amounts(text)
    values[indices] = _convert_amounts(amounts, mark, thousands)
    return values


def _may_be_thousands(values: Floats) -> Bools:
    """Whether a number is written like 1.234."""
    is_like = values.clip(-1000, 1000).round(3) == values
    size = np.abs(values[is_like])
    is_like[is_like] = (size > 1) & (size.round(2) != size)
    return is_like


def _classify_numbers(values: Floats) -> Floats:
    forms, is_whole = (
        np.full(len(values), float(FORMS.index("point"))),
        ~(values > np.floor(values)),
    )
    if is_whole.any():
        forms[is_whole] = _classify_integers(values[is_whole])
    return forms


def _classify_integers(values: Floats) -> Floats:
    form = np.where(
        (values == 0) | (values == 1), FORMS.index("flag"), float(FORMS.index("integer"))
    )
    form[np.isnan(values)] = FORMS.index("missing")
    size = np.abs(values)
    form[(size >= _LONG_INTEGERS[0]) & (size < _LONG_INTEGERS[1])] = FORMS.index("long integer")
    form[dates.is_compact(values)] = FORMS.index("compact date")
    return form


def _classify_texts(text: pl.Series) -> Floats:
    numbers = text.cast(pl.Float64, strict=False)
    form = _classify_numbers(_to_finite(numbers))
    unparsed = np.flatnonzero(np.isnan(_to_floats(numbers)) & text.is_not_null().to_numpy())
    form[unparsed] = _classify_non_numbers(text[unparsed])
    for name, pattern in (
        ("padded", r"^0\d+$|^\+(?:\d ?){10,15}$"),
        ("point or thousands", r"^\D{0,5}[1-9]\d{0,2}\.\d{3}\D{0,5}$"),
        ("comma or thousands", r"^\D{0,5}[1-9]\d{0,2},\d{3}\D{0,5}$"),
    ):
        is_number = (form >= FORMS.index("flag")) & (form < FORMS.index("compact date"))
        form[is_number & text.str.contains(pattern).fill_null(False).to_numpy()] = FORMS.index(name)
    return form


def _classify_non_numbers(text: pl.Series) -> Floats:
    """The forms of cells that are not plain numbers."""
    words = _to_floats(text.replace_strict(_WORD_FORMS, default=None, return_dtype=pl.Float64))
    is_code = text.str.contains(r"^\S*[\d@]\S*$").to_numpy()
    form = np.where(is_code, FORMS.index("code"), np.nan_to_num(words, nan=FORMS.index("text")))
    indices, amounts = _extract_amounts(text)
    is_unparsed = text.str.contains("[0-9]").to_numpy(writable=True)
    if indices.size:
        point, comma = _convert_amounts(amounts, ".", ","), _convert_amounts(amounts, ",", ".")
        is_closed = ~text[indices].str.contains(OPEN_ENDED).to_numpy()
        is_number = is_closed & ~(np.isnan(point) & np.isnan(comma))
        number_forms = np.where(np.isnan(point), FORMS.index("comma"), _classify_numbers(point))
        form[indices[is_number]], is_unparsed[indices[is_number]] = number_forms[is_number], False
    if (indices := np.flatnonzero(is_unparsed)).size:
        is_date = ~np.isnan(dates.classify_trait(text[indices], "order", "dmy"))
        form[indices[is_date]], indices = FORMS.index("date"), indices[~is_date]
        form[indices[~np.isnan(dates.parse_times(text[indices]).seconds)]] = FORMS.index("time")
    return form
