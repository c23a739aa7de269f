"""A column that is a function of another: of its category, its value or its range."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints
from incrowd.spec.encodings import Encoding
from incrowd.spec.values import to_floats
from incrowd.synthesis.context import RelationSummary
from incrowd.synthesis.relations.date_part import DatePart
from incrowd.synthesis.relations.generator import draw_by_key

_MIN_POOL_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class LookupRelation:
    """Entry i gives `levels[i]` of `encoding` to `keys[i]` of `parent`, with `weights[i]`.

    A key with exceptions has several entries, and a key with none must not occur. With
    `parent_shares`, the base generator draws the function's value, and the parent follows from it.
    """

    encoding: Encoding
    parent: Encoding | DatePart
    edges: tuple[float, ...]  # between the keys of an ordered parent; else its levels are the keys
    keys: Ints
    levels: Ints
    weights: Floats
    parent_shares: Floats | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.parent.name if self.parent_shares is None else self.encoding.name,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.encoding.name if self.parent_shares is None else self.parent.name,)

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        if self.parent_shares is None or isinstance(self.parent, DatePart):
            entries = self._draw_entries(frame[self.parent.name], rng)
            return frame.with_columns(self.encoding.decode(self.levels[entries], rng)), entries < 0
        size = max(frame.height, _MIN_POOL_ROWS)
        codes = np.arange(self.parent.size).repeat(np.ceil(size * self.parent_shares).astype(int))
        pool = self.parent.decode(codes, rng)
        entries = self._draw_entries(pool, rng)
        levels = self.encoding.encode(frame[self.encoding.name])
        donors = draw_by_key(self.levels[entries], (entries >= 0) * 1.0, levels, rng)
        return frame.with_columns(pool.gather(donors)), donors < 0

    def _draw_entries(self, parents: pl.Series, rng: np.random.Generator) -> Ints:
        if not self.edges:
            return draw_by_key(self.keys, self.weights, self.parent.encode(parents), rng)
        values = to_floats(parents)
        keys = np.searchsorted(self.edges, values, "right") + np.isnan(values)
        return draw_by_key(self.keys, self.weights, keys, rng)

    def summarize(self) -> RelationSummary:
        names = self.encoding.name, self.parent.name
        part = f"the {self.parent.part} of " if isinstance(self.parent, DatePart) else ""
        return RelationSummary(
            "function", names, f"{names[0]!r} is a function of {part}{names[1]!r}"
        )
