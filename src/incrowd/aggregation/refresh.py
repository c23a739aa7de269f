"""What a summary chose privately, in a form that a later summary can use at no cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import batched, chain
from typing import NamedTuple

from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Encoding


class PeriodSpan(NamedTuple):
    """The listed segments of a date."""

    period: str  # a key of `PERIODS`
    first: int
    last: int


@dataclass(frozen=True)
class BoundRecord:
    """Clips and ranges by name. Those of an earlier summary prevail over new estimates."""

    values: dict[str, tuple[float, ...]] = field(default_factory=dict)
    prefix: str = ""

    def has(self, key: str) -> bool:
        return self.prefix + key in self.values

    def keep(self, key: str, *estimates: float) -> tuple[float, ...]:
        """The recorded values, which are `estimates` unless there were earlier ones."""
        return self.values.setdefault(self.prefix + key, tuple(map(float, estimates)))

    def keep_by_index(self, key: str, estimates: Mapping[int, float]) -> dict[int, float]:
        """`estimates`, with the earlier value for each index that had one."""
        pairs = self.keep(key, *chain.from_iterable(estimates.items()))
        earlier = dict(batched(pairs, 2, strict=True))
        return {index: earlier.get(index, estimate) for index, estimate in estimates.items()}

    def replace(self, key: str, *estimates: float) -> None:
        self.values[self.prefix + key] = tuple(map(float, estimates))

    def select(self, name: str) -> BoundRecord:
        """The part of this record that belongs to one figure."""
        return BoundRecord(self.values, f"{self.prefix}{name}: ")


@dataclass(frozen=True)
class SummaryDesign:
    source_formats: Mapping[str, ColumnFormat] = field(default_factory=dict)  # for `per_person=`
    formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    encodings: Mapping[str, Encoding] = field(default_factory=dict)  # of segments and of rates
    periods: Mapping[str, PeriodSpan] = field(default_factory=dict)
    bounds: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
