"""Calendar periods and durations. Times are seconds since 1970, or a column's plain numbers."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from incrowd.arrays import Floats
from incrowd.errors import Refusal, UserError
from incrowd.spec.column_formats import SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.expressions import Expr, call

SECONDS_PER_MONTH = 2_629_746  # the Gregorian mean
_FIRST_MONDAY = 4 * SECONDS_PER_DAY


@dataclass(frozen=True)
class Period:
    """A partition of time into intervals of `length`; index 0 starts at `origin`.

    With `in_months`, `length` counts calendar months and index 0 starts in January 1970.
    """

    length: float
    origin: float = 0.0
    in_months: bool = False
    label_format: str = "%Y-%m-%d"

    @property
    def mean_length(self) -> float:
        return self.length * (SECONDS_PER_MONTH if self.in_months else 1)

    def build_index(self, time: Expr) -> Expr:
        """`compute_index` as a query expression."""
        offset = call("month_number", time) if self.in_months else time - self.origin
        return call("floor", offset / self.length)

    def compute_index(self, times: ArrayLike) -> Floats:
        """The index of the period that contains each of `times`, which must be finite."""
        times = np.asarray(times, float)
        if self.in_months:
            months = np.floor(times).astype("datetime64[s]").astype("datetime64[M]")
            return months.astype(float) // self.length
        return np.floor((times - self.origin) / self.length)

    def compute_start(self, indices: ArrayLike) -> Floats:
        offsets = np.asarray(indices, float) * self.length
        if self.in_months:
            return offsets.astype("datetime64[M]").astype("datetime64[s]").astype(float)
        return offsets + self.origin

    def format_labels(self, indices: ArrayLike) -> tuple[str, ...]:
        starts = pl.from_epoch(pl.Series(self.compute_start(indices)).cast(pl.Int64))
        return tuple(starts.dt.strftime(self.label_format))


PERIODS = {
    "day": Period(SECONDS_PER_DAY),
    "week": Period(7 * SECONDS_PER_DAY, _FIRST_MONDAY),
    "month": Period(1, in_months=True, label_format="%Y-%m"),
    "quarter": Period(3, in_months=True, label_format="%Y Q%q"),
    "year": Period(12, in_months=True, label_format="%Y"),
}
_UNIT_SECONDS = {
    alias: seconds
    for name, abbreviation, seconds in [
        ("second", "s", 1),
        ("minute", "min", 60),
        ("hour", "h", 3600),
        ("day", "d", PERIODS["day"].mean_length),
        ("week", "w", PERIODS["week"].mean_length),
        ("month", "mo", PERIODS["month"].mean_length),
    ]
    for alias in (name, f"{name}s", abbreviation)
}


@dataclass(frozen=True)
class Duration:
    """The value of `parameter`. Without a `unit`, `amount` is in days, or in the column's units."""

    parameter: str
    amount: float
    unit: str

    @classmethod
    def parse(cls, value: str | float | None, parameter: str) -> Duration | None:
        if value is None:
            return None
        match = re.fullmatch(r"(\d{0,18}\.?\d{1,18})?\s*([a-z]*)", str(value).strip().lower())
        amount, unit = (float(match[1] or bool(match[2])), match[2]) if match else (0.0, "")
        if not amount or (unit and unit not in _UNIT_SECONDS):
            raise UserError(
                f"{parameter} must be a time such as 30min, 12h, 7d or 2w, not {value!r}."
            )
        return cls(parameter, amount, unit)

    def compute_length(self, time_format: ColumnFormat) -> float:
        """In the units of a time column that has `time_format`."""
        if self.unit and not time_format.is_temporal:
            raise Refusal(
                f"The log's times are plain numbers, so give {self.parameter} as a plain number "
                "too."
            )
        return self.amount * (_UNIT_SECONDS[self.unit or "day"] if time_format.is_temporal else 1)
