"""The meaning of the typed expressions, to which `spec/sql.py` compiles SQL.

Private queries and a schema's rules both evaluate them here. Each function is element-wise and
total: it gives null for a value outside its domain, and never raises on a value.
"""

import operator
from collections.abc import Callable
from datetime import date
from functools import cache
from typing import Any

import polars as pl

from incrowd.spec.column_formats import MAX_DECIMALS, MONTHS, SECONDS_PER_DAY, Kind
from incrowd.spec.expressions import Expr

DTYPES: dict[Kind, pl.DataType] = {
    "integer": pl.Int64(),
    "number": pl.Float64(),
    "category": pl.String(),
    "boolean": pl.Boolean(),
    "date": pl.Date(),
    "datetime": pl.Datetime("us"),
    "time": pl.Time(),
}
BOOLEAN_WORDS = dict.fromkeys(("yes", "y", "true", "true.", "t", "1"), True) | dict.fromkeys(
    ("no", "n", "false", "false.", "f", "0"), False
)
_MONTH_NUMBERS = {
    text: number
    for number, name in enumerate(MONTHS, 1)
    for text in (name, name[:3], str(number), f"{number:02}", f"{number}.0")
}
_TIME_FORMATS = ("%H:%M", "%H:%M:%S")
_DATETIME_FORMATS = ("%Y-%m-%d", *(f"%Y-%m-%d{s}{t}" for s in " T" for t in _TIME_FORMATS))
_MAX_ADDED_DAYS = 10**6


def to_polars(expr: Expr, read_cell: Callable[[Expr], pl.Expr]) -> pl.Expr:
    """Translate a typed expression, with `read_cell(leaf)` for each of its `cell` leaves."""
    params: tuple[Any, ...] = expr.params
    if expr.op == "cell":
        return read_cell(expr)
    if expr.op == "literal":
        return pl.lit(params[0], DTYPES.get(params[1]))
    return FUNCTIONS[params[0]](*(to_polars(arg, read_cell) for arg in expr.args))


def evaluate_typed(expr: Expr, read_cell: Callable[[Expr], pl.Series], row_count: int) -> pl.Series:
    """One value for each row, even if `expr` reads no column."""
    value = to_polars(expr, cache(lambda leaf: pl.lit(read_cell(leaf))))
    return pl.select(row=pl.int_range(row_count), value=value)["value"]


def round_half_away(value: pl.Expr, decimals: pl.Expr | None = None) -> pl.Expr:
    """Round halves away from zero, even if floating-point error puts one just below the half."""
    scale = pl.lit(1.0) if decimals is None else 10.0 ** decimals.clip(-18, 18)
    rounded = (value * scale).round(6).round(0, "half_away_from_zero") / scale
    return _to_integer(rounded) if decimals is None else rounded


def _to_integer(value: pl.Expr) -> pl.Expr:
    return value.cast(pl.Int64, strict=False)


def _keep_finite(value: pl.Expr) -> pl.Expr:
    return pl.when(value.is_finite()).then(value)


def _look_up(text: pl.Expr, values: dict[str, Any], dtype: type[pl.DataType]) -> pl.Expr:
    return text.str.to_lowercase().replace_strict(values, default=None, return_dtype=dtype)


def _make_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    padded_year = _to_integer(year).cast(pl.String).str.zfill(4)
    text = pl.format("{}-{}-{}", padded_year, month, _to_integer(day))
    return text.str.to_date("%Y-%m-%d", strict=False)


def _clip_date(value: pl.Expr) -> pl.Expr:
    """Keep the operand of date arithmetic far from the dates on which Polars raises."""
    return value.clip(date.min, date.max)


def _add_days(value: pl.Expr, days: pl.Expr) -> pl.Expr:
    return _clip_date(value) + pl.duration(days=pl.when(days.abs() < _MAX_ADDED_DAYS).then(days))


def _match_like(text: pl.Expr, pattern: pl.Expr) -> pl.Expr:
    regex = pattern.str.escape_regex().str.replace_many(["%", "_"], [".*", "."])
    return text.str.contains(pl.format("(?s)^{}$", regex), strict=False)


_OPERATORS = ("and_", "or_", "invert", "neg", "add", "mul", "eq", "ne", "lt", "le", "gt", "ge")
FUNCTIONS: dict[str, Callable[..., pl.Expr]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    "eq_missing": pl.Expr.eq_missing,
    "ne_missing": pl.Expr.ne_missing,
    "any": pl.any_horizontal,
    "case": lambda condition, then, otherwise: pl.when(condition).then(then).otherwise(otherwise),
    "least": pl.min_horizontal,
    "greatest": pl.max_horizontal,
    "coalesce": pl.coalesce,
    "nullif": lambda x, y: pl.when(x.ne_missing(y)).then(x),
    # Numbers
    "divide": lambda x, y: _keep_finite(x / y),
    "modulo": lambda x, y: _keep_finite(x.abs() % y.abs() * x.sign()),
    "abs": pl.Expr.abs,
    "round": round_half_away,
    "round_for_comparison": lambda x: x.round(MAX_DECIMALS),  # so that 0.1 + 0.2 = 0.3
    "floor": lambda x: _to_integer(x.floor()),
    "ceil": lambda x: _to_integer(x.ceil()),
    "float": lambda x: x.cast(pl.Float64),
    "sqrt": lambda x: _keep_finite(x.sqrt()),
    "exp": lambda x: _keep_finite(x.exp()),
    "ln": lambda x: _keep_finite(x.log()),
    "power": lambda x, y: _keep_finite(x.cast(pl.Float64) ** y),
    # Text
    "like": _match_like,
    "lower": lambda x: x.str.to_lowercase(),
    "upper": lambda x: x.str.to_uppercase(),
    "length": lambda x: _to_integer(x.str.len_chars()),
    "concat": pl.concat_str,
    # Dates
    "make_date": _make_date,
    "add_days": _add_days,
    "add_interval": lambda x, interval: _clip_date(x).dt.offset_by(interval),
    "elapsed_days": lambda x, y: (x - y).dt.total_seconds() / SECONDS_PER_DAY,
    "datediff": lambda x, y: (x.dt.date() - y.dt.date()).dt.total_days(),
    "date": lambda x: x.dt.date(),
    "year": lambda x: _to_integer(x.dt.year()),
    "quarter": lambda x: _to_integer(x.dt.quarter()),
    "month": lambda x: _to_integer(x.dt.month()),
    "monthname": lambda x: x.dt.strftime("%B"),
    "week": lambda x: _to_integer(x.dt.week()),
    "weeknum": lambda x: _to_integer(x.dt.ordinal_day() + 12 - x.dt.weekday() % 7) // 7,
    "day": lambda x: _to_integer(x.dt.day()),
    "dayname": lambda x: x.dt.strftime("%A"),
    "dayofweek": lambda x: _to_integer(x.dt.weekday()),
    "dayofyear": lambda x: _to_integer(x.dt.ordinal_day()),
    "hour": lambda x: _to_integer(x.cast(pl.Datetime).dt.hour()),
    # Conversions
    "to_text": lambda x: x.cast(pl.String),
    "boolean_to_number": _to_integer,
    "number_to_boolean": lambda x: x != 0,
    "time_to_date": pl.date(1970, 1, 1).dt.combine,
    "date_to_time": lambda x: x.cast(pl.Datetime).dt.time(),
    "text_to_number": lambda x: _keep_finite(x.cast(pl.Float64, strict=False)),
    "text_to_boolean": lambda x: _look_up(x, BOOLEAN_WORDS, pl.Boolean),
    "text_to_month": lambda x: _look_up(x, _MONTH_NUMBERS, pl.Int64),
    "text_to_time": lambda x: pl.coalesce(x.str.to_time(f, strict=False) for f in _TIME_FORMATS),
    "text_to_date": lambda x: pl.coalesce(
        x.str.to_datetime(f, strict=False) for f in _DATETIME_FORMATS
    ),
}
