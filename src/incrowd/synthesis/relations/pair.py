"""Conditions on two columns that the model keeps: an order, or one value implying another."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Ints
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.values import to_floats
from incrowd.synthesis.context import RelationSummary

_SWAP_ROUNDS = 12


@dataclass(frozen=True)
class OrderCondition:
    """`first` is at most `second`, or below it if `is_strict`, wherever both have a value."""

    first: str
    second: str
    is_strict: bool

    @property
    def columns(self) -> tuple[str, str]:
        return self.first, self.second

    def read(self, frame: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return to_floats(frame[self.first]), to_floats(frame[self.second])

    def find_violations(self, first: np.ndarray, second: np.ndarray) -> Bools:
        return first >= second if self.is_strict else first > second

    def summarize(self) -> RelationSummary:
        text = f"{self.first!r} {'<' if self.is_strict else '≤'} {self.second!r}"
        return RelationSummary("order", self.columns, text)


@dataclass(frozen=True)
class ImplicationCondition:
    """`first_level` of `first` implies `second_level` of `second`, and with `is_mutual` back."""

    first: Encoding
    first_level: int
    second: Encoding
    second_level: int
    is_mutual: bool

    @property
    def columns(self) -> tuple[str, str]:
        return self.first.name, self.second.name

    def read(self, frame: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return (
            self.first.encode(frame[self.first.name]) == self.first_level,
            self.second.encode(frame[self.second.name]) == self.second_level,
        )

    def find_violations(self, first: np.ndarray, second: np.ndarray) -> Bools:
        return first != second if self.is_mutual else first & ~second

    def summarize(self) -> RelationSummary:
        first = _describe_level(self.first, self.first_level)
        second = _describe_level(self.second, self.second_level)
        text = f"{second} {'exactly where' if self.is_mutual else 'wherever'} {first}"
        return RelationSummary("implication", self.columns, text)


type PairCondition = OrderCondition | ImplicationCondition


@dataclass(frozen=True)
class PairRelation:
    """Meets `condition` by exchanging values of `column` between rows, which keeps its counts.

    Without `column`, as where a formula computes one of the two, it only marks rows as invalid.
    """

    condition: PairCondition
    column: str | None
    exception_share: float = 0.0  # of the rows, which may go on violating it

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.condition.columns if name != self.column)

    @property
    def outputs(self) -> tuple[str, ...]:
        return () if self.column is None else (self.column,)

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        first, second = self.condition.read(frame)
        rows = rng.permutation(np.flatnonzero(self.condition.find_violations(first, second)))
        rows = rows[rng.binomial(frame.height, self.exception_share) :]
        if self.column is not None:
            sources, rows = self._exchange_values(first, second, rows, rng)
            frame = frame.with_columns(frame[self.column].gather(sources))
        return frame, np.bincount(rows, minlength=frame.height) > 0

    def _exchange_values(
        self, first: np.ndarray, second: np.ndarray, rows: Ints, rng: np.random.Generator
    ) -> tuple[Ints, Ints]:
        """The row from which each row takes its value, and those of `rows` that stay invalid."""
        sources = np.arange(len(first))

        def is_violated(rows: Ints, donors: Ints) -> Bools:
            if self.column == self.condition.columns[0]:
                return self.condition.find_violations(first[sources[donors]], second[rows])
            return self.condition.find_violations(first[rows], second[sources[donors]])

        # First with other violating rows, then with any row, and at last a value is copied.
        for attempt in range(3 * _SWAP_ROUNDS):
            if not rows.size:
                break
            rows = rng.permutation(rows)
            if attempt < _SWAP_ROUNDS:
                takers, donors = rows[: len(rows) // 2], rows[len(rows) - len(rows) // 2 :]
            else:
                donors, unique = np.unique(rng.integers(len(first), size=len(rows)), True)
                takers = rows[unique]
            is_useful = ~is_violated(takers, donors)
            if attempt < 2 * _SWAP_ROUNDS:
                is_useful &= ~is_violated(donors, takers) & ~np.isin(donors, takers)
                takers, donors = takers[is_useful], donors[is_useful]
                sources[np.r_[takers, donors]] = sources[np.r_[donors, takers]]
            else:
                sources[takers[is_useful]] = sources[donors[is_useful]]
            rows = rows[is_violated(rows, rows)]
        return sources, rows

    def summarize(self) -> RelationSummary:
        summary = self.condition.summarize()
        exceptions = f", except in about {100 * self.exception_share:.1g}% of rows"
        return replace(
            summary, description=summary.description + exceptions * (self.exception_share > 0)
        )


def _describe_level(encoding: Encoding, level: int) -> str:
    value = encoding.decode(np.array([level]), np.random.default_rng(0)).item()
    text = "missing" if value is None else value if isinstance(encoding, Bins) else repr(value)
    return f"{encoding.name!r} is {text}"
