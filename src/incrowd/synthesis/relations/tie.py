"""Two columns that are equal in a share of the rows, as a payment often equals its bill."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Bools
from incrowd.spec.values import to_floats
from incrowd.synthesis.context import RelationSummary


@dataclass(frozen=True)
class TieRelation:
    """`column` copies `parent` in the rows where the model has put them closest together."""

    column: str
    parent: str
    share: float  # of all rows, those in which both have the same value other than 0

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.parent,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.column,)

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        column = frame[self.column]
        values, parents = to_floats(column), to_floats(frame[self.parent])
        low, high = (reduce.reduce(values, initial=np.nan) for reduce in (np.fmin, np.fmax))
        rows = np.flatnonzero((values * parents > 0) & (parents >= low) & (parents <= high))
        distances = np.abs(np.log(values[rows] / parents[rows]))
        rows = rows[np.argsort(distances)[: rng.binomial(frame.height, self.share)]]
        copies = frame[self.parent].gather(rows).cast(column.dtype)
        return frame.with_columns(column.clone().scatter(rows, copies)), np.zeros(
            frame.height, bool
        )

    def summarize(self) -> RelationSummary:
        text = f"{self.column!r} = {self.parent!r} in about {self.share:.0%} of rows"
        return RelationSummary("tie", (self.column, self.parent), text)
