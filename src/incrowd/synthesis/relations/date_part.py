"""A part of a date, such as its weekday, as the key of a function."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.spec.column_formats import SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.expressions import call, number
from incrowd.spec.queries import Axis
from incrowd.spec.values import to_floats

Part = Literal["hour", "weekday", "month", "year"]
# For each part: the seconds or months in one, whether they are months, and the parts in a cycle.
_CYCLES: dict[Part, tuple[int, bool, int]] = {
    "hour": (3600, False, 24),
    "weekday": (SECONDS_PER_DAY, False, 7),
    "month": (1, True, 12),
    "year": (12, True, 128),  # longer than the range of any customers' dates
}


@dataclass(frozen=True)
class DatePart:
    """Levels: the positions in the part's cycle, counted from 1970, and then missing."""

    name: str
    column_format: ColumnFormat
    part: Part

    @property
    def size(self) -> int:
        return _CYCLES[self.part][2] + 1

    @property
    def axis(self) -> Axis:
        length, is_monthly, period = _CYCLES[self.part]
        value = number(self.name, self.column_format)
        value = call("month_number", value) if is_monthly else value
        return Axis(call("modulo", call("floor", value / length), period).fill(period), self.size)

    def encode(self, values: pl.Series) -> Ints:
        length, is_monthly, period = _CYCLES[self.part]
        if is_monthly:
            values = (values.dt.year() - 1970) * 12 + values.dt.month() - 1
        return np.nan_to_num(to_floats(values) // length % period, nan=period).astype(np.int64)


def list_date_parts(name: str, column_format: ColumnFormat) -> list[DatePart]:
    parts: dict[str, tuple[Part, ...]] = {
        "datetime": tuple(_CYCLES),
        "date": ("weekday", "month", "year"),
        "time": ("hour",),
    }
    return [DatePart(name, column_format, part) for part in parts.get(column_format.kind, ())]
