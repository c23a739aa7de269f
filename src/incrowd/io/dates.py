"""Dates and times in the formats of `spec/column_formats.py`, as seconds since 1970 in UTC."""

import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats
from incrowd.spec.column_formats import (
    ALL_DATE_FORMATS,
    DATE_FORMATS,
    DATE_ORDERS,
    DATE_RESOLUTIONS,
    FIRST_SECOND,
    LAST_SECOND,
    NUMERIC_DATES,
    SECONDS_PER_DAY,
    ColumnFormat,
)
from incrowd.spec.months import (
    DEFAULT_MONTH_NAMES,
    MONTH_GROUP_INDICES,
    MONTH_NAMES,
    MONTH_NUMBERS,
)
from incrowd.spec.values import to_floats

_WORD = r"[A-Za-zÀ-ž]"

_PARTS = {
    "%Y": r"(?P<Y>[0-9]{4})",
    "%y": r"(?P<y>[0-9]{2})",
    "%m": r"(?P<m>[0-9]{1,2})",
    "%d": r"(?P<d>[0-9]{1,2})(?:st|nd|rd|th|er|º)?",
    "%a": r"(?P<a>[0-9]{1,2})",
    "%z": r"(?P<z>[0-9]{1,2})",
    "%b": rf"(?P<b>{_WORD}{{3,12}})\.?",
    ",": ",?",
    ".": r"\.",
}
_TIME = (
    r"(?P<H>[0-9]{1,2}):(?P<M>[0-9]{2})(?::(?P<S>[0-9]{2}(?:\.[0-9]+)?))?"
    r" ?(?:(?P<half>[AaPp])\.?[Mm]\.?|Uhr)?"
)
_CLOCK = (
    rf"(?:,?[ T]{_TIME}"
    r" ?(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zH>[0-9]{2}):?(?P<zM>[0-9]{2})?)?)?"
)
# No text matches both: digits five and six are a month in one, and a century in the other.
_COMPACT_PATTERNS = {
    "%Y%m%d": r"(?P<Y>[0-9]{4})(?P<m>0[0-9]|1[0-2])(?P<d>[0-9]{2})",
    "%a%z%Y": r"(?P<a>[0-9]{1,2})(?P<z>[0-9]{2})(?P<Y>(?:19|20)[0-9]{2})",
}
_PATTERNS = [
    _COMPACT_PATTERNS.get(date_format)
    or re.sub(r"%.|[,.]", lambda part: _PARTS[part[0]], date_format)
    for date_format in DATE_FORMATS
]
_ANY_DATE = re.sub(r"\?P<\w+>", "?:", f"^(?:{'|'.join(_PATTERNS)}){_CLOCK}$")
_AMBIGUOUS = [index for index, date_format in enumerate(DATE_FORMATS) if "%a" in date_format]
_ISO = r"^[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}(?:[ T][0-9]{2}:[0-9]{2}:[0-5][0-9](?:\.[0-9]{1,9})?Z?)?$"
# Two-digit years run from 1940 to 2039, which suits both birth dates and recent events.
_LAST_SHORT_YEAR = 39


class ParsedDates(NamedTuple):
    seconds: Floats  # since 1970 in UTC, to the millisecond; NaN for no date
    formats: Floats  # indices in ALL_DATE_FORMATS
    is_zoned: Bools


class ParsedTimes(NamedTuple):
    seconds: Floats  # since midnight; NaN for no time of day
    formats: Floats  # indices in TIME_FORMATS


def parse_dates(cells: pl.Series, order: str, date_format: str = "") -> ParsedDates:
    """A number is read in `date_format` if that is in NUMERIC_DATES, and otherwise by its range."""
    if cells.dtype.is_temporal():
        seconds, is_zoned = _convert_typed(cells), np.full(len(cells), _is_zoned(cells))
        return ParsedDates(seconds, np.where(np.isnan(seconds), np.nan, 0.0), is_zoned)
    # A spreadsheet writes a serial date's fraction with its locale's decimal mark.
    is_number = cells.str.contains(r"^-?[0-9]+(?:[.,][0-9]+)?(?:[eE]\+?[0-9]+)?$")
    if not is_number.any():
        return _parse_text(cells, order)
    numbers = cells.set(~is_number, None).str.replace(",", ".").cast(pl.Float64).to_numpy()
    if date_format in NUMERIC_DATES:
        masks = {date_format: ~np.isnan(numbers)}
    else:
        masks = {name: (numbers >= n.low) & (numbers < n.high) for name, n in NUMERIC_DATES.items()}
    parsed = _parse_text(cells.set(pl.Series(np.any([*masks.values()], axis=0)), None), order)
    for name, mask in masks.items():
        numeric = NUMERIC_DATES[name]
        seconds = numbers[mask].clip(-1e30, 1e30) * numeric.unit + numeric.origin
        # Fractions of a day are rounded decimals, so they are accurate only to the second.
        parsed.seconds[mask] = _drop_out_of_range(seconds.round(0 if numeric.unit > 1 else 3))
        parsed.formats[mask] = ALL_DATE_FORMATS.index(name)
    return parsed


def parse_times(text: pl.Series) -> ParsedTimes:
    seconds, formats = np.full((2, len(text)), np.nan)
    if (indices := text.str.contains(f"^{_TIME}$").arg_true().to_numpy()).size:
        parts = text[indices].str.extract_groups(f"^{_TIME}$").struct.unnest()
        seconds[indices] = _compute_clock_milliseconds(parts) / 1000
        formats[indices] = (
            parts["S"].is_null().to_numpy() + 2 * parts["half"].is_not_null().to_numpy()
        )
    return ParsedTimes(*np.where(seconds < SECONDS_PER_DAY, [seconds, formats], np.nan))


def format_dates(values: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Typed dates or times as the source wrote them: as text, or as numbers."""
    if values.dtype == pl.Time:
        return values.dt.to_string(column_format.strftime_pattern.replace("%I", "%-I"))
    if numeric := NUMERIC_DATES.get(column_format.date_format):
        counts = pl.Series(values.name, to_floats(values) - numeric.origin, nan_to_null=True)
        if numeric.unit <= 1:
            factor = round(1 / numeric.unit)
            limit = (2**63 - 1) // factor
            return counts.round().cast(pl.Int64).clip(-limit, limit) * factor
        counts = (counts / numeric.unit).round(6)
        return counts.cast(pl.Int64) if column_format.kind == "date" else counts
    values = values.cast(pl.Datetime("ms"))
    if column_format.month_names == DEFAULT_MONTH_NAMES:
        return values.dt.to_string(column_format.strftime_pattern)
    pattern = re.sub(r"%d(?!-)", "%-d", column_format.strftime_pattern).replace("%b", "{}")
    by_month = dict(enumerate(MONTH_NAMES[column_format.month_names], 1))
    names = values.dt.month().replace_strict(by_month, return_dtype=pl.String)
    before, after = values.dt.to_string(pattern).str.split_exact("{}", 1).struct.unnest()
    return (before + names + after).alias(values.name)


def to_text(cells: pl.Series) -> pl.Series:
    """Typed dates as text. Polars cannot print every datetime that it can hold."""
    if cells.dtype == pl.Time:
        return cells.dt.to_string("%H:%M:%S%.f")
    cells = cells.set(pl.Series(np.isnan(_convert_typed(cells))), None)
    clock = " %H:%M:%S%.f" * (cells.dtype == pl.Datetime)
    return cells.dt.to_string("%Y-%m-%d" + clock + "%:z" * _is_zoned(cells))


def classify_trait(cells: pl.Series, trait: str, order: str, date_format: str = "") -> Floats:
    """Each date's index in ALL_DATE_FORMATS, DATE_ORDERS, DATE_RESOLUTIONS, TIME_FORMATS or
    MONTH_NAME_GROUPS; NaN where `trait` does not apply.
    """
    if trait in ("time_format", "month_names"):
        text = to_text(cells) if cells.dtype.is_temporal() else cells
        if trait == "time_format":
            return parse_times(text).formats
        return _look_up_months(text.str.extract(f"({_WORD}{{3,}})"), MONTH_GROUP_INDICES)
    seconds, formats, is_zoned = parse_dates(cells, order, date_format)
    if trait == "format":
        return formats
    swapped, ambiguous = seconds.copy(), np.flatnonzero(np.isin(formats, _AMBIGUOUS))
    if ambiguous.size:
        swapped[ambiguous] = parse_dates(
            cells[ambiguous], "dmy" if order == "mdy" else "mdy"
        ).seconds
    day_first, month_first = (swapped, seconds) if order == "mdy" else (seconds, swapped)
    seconds = np.where(np.isnan(seconds), swapped, seconds)  # `order` may be only a guess
    choices: tuple[str, ...]
    if trait == "order":
        choices, cases = DATE_ORDERS, {"dmy": np.isnan(month_first), "mdy": np.isnan(day_first)}
    else:
        day = np.nan_to_num(seconds // SECONDS_PER_DAY).astype("datetime64[D]")
        choices, cases = DATE_RESOLUTIONS, {"zoned": is_zoned, "second": seconds % 60 > 0}
        cases |= {
            "minute": seconds % SECONDS_PER_DAY > 0,
            "day": day != day.astype("datetime64[M]"),
        }
    indices = np.select([*cases.values()], [*map(choices.index, cases)], default=0)
    return np.where(np.isnan(seconds), np.nan, indices)


def is_compact(values: Floats) -> Bools:
    """Whether each number reads as a date such as 20230623, 23061987 or 6231987."""

    def is_month_and_day(month: Floats, day: Floats) -> Bools:
        return (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)

    is_date = (values >= 1_01_1900) & (values <= 31_12_2099)
    is_date &= values == np.floor(values)
    halves = np.divmod(values[is_date].astype(np.int32), 10_000)
    (first, second), (third, fourth) = (np.divmod(half, 100) for half in halves)
    is_year_first = ((first == 19) | (first == 20)) & is_month_and_day(third, fourth)
    is_day = is_month_and_day(first, second) | is_month_and_day(second, first)
    is_date[is_date] = is_year_first | (((third == 19) | (third == 20)) & is_day)
    return is_date


def _is_zoned(cells: pl.Series) -> bool:
    return bool(getattr(cells.dtype, "time_zone", None))


def _convert_typed(cells: pl.Series) -> Floats:
    if cells.dtype == pl.Time:
        return np.full(len(cells), np.nan)
    ticks = cells.to_physical().cast(pl.Int64)
    if isinstance(cells.dtype, pl.Datetime):
        ticks //= {"ms": 1, "us": 10**3, "ns": 10**6}[cells.dtype.time_unit]
        values = ticks.cast(pl.Float64).to_numpy() / 1000
    else:
        values = ticks.cast(pl.Float64).to_numpy() * SECONDS_PER_DAY
    return _drop_out_of_range(values)


def _drop_out_of_range(values: Floats) -> Floats:
    return np.where((values >= FIRST_SECOND) & (values < LAST_SECOND + 1), values, np.nan)


def _parse_text(cells: pl.Series, order: str) -> ParsedDates:
    # ISO dates are the most common, and Polars parses them quickly.
    iso = cells.set(~cells.str.contains(_ISO), None).str.strip_suffix("Z")
    iso = iso.str.replace("T", " ", literal=True).str.replace(r"^(.{10})$", "$1 00:00:00")
    typed = iso.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False, cache=False)
    seconds, formats, _ = parse_dates(typed, order)
    is_zoned = cells.str.ends_with("Z").fill_null(False).to_numpy(writable=True)
    remaining = np.flatnonzero(cells.is_not_null().to_numpy() & np.isnan(seconds))
    if remaining.size:
        remaining = remaining[cells[remaining].str.contains(_ANY_DATE).to_numpy()]
    for index, pattern in enumerate(_PATTERNS):
        if not remaining.size:
            break
        is_match = cells[remaining].str.contains(f"^{pattern}{_CLOCK}$").to_numpy()
        matches, remaining = remaining[is_match], remaining[~is_match]
        if matches.size:
            parts = cells[matches].str.extract_groups(f"^{pattern}{_CLOCK}$").struct.unnest()
            seconds[matches], formats[matches] = _convert_parts(parts, order), index
            is_zoned[matches] = parts["zone"].is_not_null().to_numpy()
    return ParsedDates(seconds, formats, is_zoned)


def _get_part(parts: pl.DataFrame, name: str, default: float = 0.0) -> Floats:
    if name not in parts.columns:
        return np.full(parts.height, default)
    return parts[name].cast(pl.Float64, strict=False).fill_null(default).to_numpy()


def _look_up_months(words: pl.Series, table: Mapping[str, int]) -> Floats:
    lowered = words.str.to_lowercase()
    return lowered.replace_strict(table, default=None, return_dtype=pl.Float64).to_numpy()


def _compute_clock_milliseconds(parts: pl.DataFrame) -> Floats:
    """Since midnight; NaN for a time that does not exist."""
    hour, minute, second = (_get_part(parts, name) for name in "HMS")
    half = parts["half"].str.to_lowercase()
    is_afternoon = half.eq_missing("p").to_numpy()
    hour = np.where(half.is_null().to_numpy(), hour, hour % 12 + 12 * is_afternoon)
    milliseconds = (hour * 60 + minute) * 60_000 + np.floor(second * 1000 + 1e-9)
    return np.where((hour <= 24) & (minute < 60) & (second < 61), milliseconds, np.nan)


def _convert_parts(parts: pl.DataFrame, order: str) -> Floats:
    part = partial(_get_part, parts)
    year, month, day = part("Y"), part("m"), part("d", 1)
    if "y" in parts.columns:
        year = part("y") + np.where(part("y") <= _LAST_SHORT_YEAR, 2000, 1900)
    if "a" in parts.columns:
        month, day = (part("a"), part("z")) if order == "mdy" else (part("z"), part("a"))
    if "b" in parts.columns:
        month = np.nan_to_num(_look_up_months(parts["b"], MONTH_NUMBERS))
    first = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    date = first.astype("datetime64[D]") + (day - 1).astype(int)

    sign = np.where(parts["sign"].eq_missing("-").to_numpy(), -1, 1)
    offset = sign * (part("zH") * 60 + part("zM")) * 60
    valid = (year >= 1) & (month >= 1) & (month <= 12) & (date.astype("datetime64[M]") == first)
    midnight = date.astype(float) * SECONDS_PER_DAY - offset
    return np.where(valid, (midnight * 1000 + _compute_clock_milliseconds(parts)) / 1000, np.nan)
