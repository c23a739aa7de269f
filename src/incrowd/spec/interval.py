"""An estimate with its 95% confidence interval."""

import math
from typing import NamedTuple


class Interval(NamedTuple):
    """An open side is infinite, and a withheld estimate is NaN. JSON writes both as null."""

    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def is_open(self) -> bool:
        return math.isinf(self.high - self.low)

    @property
    def is_withheld(self) -> bool:
        return math.isnan(self.estimate)

    def to_dict(self, key: str = "estimate", prefix: str = "") -> dict[str, float | None]:
        """The estimate under `key`, and the ends under `prefix` followed by low and high."""
        values = (value + 0.0 if math.isfinite(value) else None for value in self)
        return dict(zip((key, f"{prefix}low", f"{prefix}high"), values, strict=True))

    def format_cells(self, format_spec: str) -> tuple[str, str]:
        """The estimate and the interval, as two cells of a table."""
        estimate, low, high = (format(value, format_spec) for value in self)
        if self.is_withheld:
            return "–", "–"
        if math.isinf(self.low):
            return estimate, "unbounded" if math.isinf(self.high) else f"at most {high}"
        return estimate, f"at least {low}" if math.isinf(self.high) else f"{low} to {high}"
