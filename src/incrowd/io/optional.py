"""Columns whose existence depends on the rows: JSON keys, struct fields, unnamed columns.

A non-private command reads them by exact counts. A private one selects them through its session.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from incrowd.io.table import Projection, Table


@dataclass(frozen=True)
class SparseColumns:
    """The `OptionalColumns` of a table that holds every candidate; a blank cell is absent."""

    source: Table
    # In order: a column's name, or a prefix that ends in a dot, for the fields of one struct.
    layout: tuple[str, ...]
    fixed: tuple[str, ...]
    has_record_order: bool = False

    def is_candidate(self, name: str) -> bool:
        return self._find_position(name) is not None

    def read_keys(self, person: str | None) -> Iterator[pl.DataFrame]:
        names = [name for name in self.source.columns if name not in self.fixed]
        texts = {name: pl.col(name).cast(pl.String).str.strip_chars() for name in names}
        present = [pl.when(text != "").then(pl.lit(name)) for name, text in texts.items()]
        keys = pl.concat_list(pl.repeat(None, pl.len(), dtype=pl.String), *present)
        persons = pl.col(person) if person else pl.lit(None, pl.String)
        for batch in self.select([*names, *filter(None, [person]), *self.fixed[:1]]).batches():
            yield batch.select(keys=keys.list.drop_nulls(), person=persons)

    def select(self, names: Sequence[str]) -> Table:
        """A struct's fields are sorted, as a writer lists them by their first occurrence."""
        source = self.source
        ordered = tuple(sorted(set(names), key=lambda name: (self._find_position(name), name)))
        missing = pl.repeat(None, pl.len(), dtype=pl.String)
        columns = {n: pl.col(n) if n in source.columns else missing.alias(n) for n in ordered}

        def read_columns(names: Sequence[str]) -> Iterator[pl.DataFrame]:
            stored = source.select([n for n in names if n in source.columns] or source.columns[:1])
            return (batch.select(columns[name] for name in names) for batch in stored.batches())

        scan = None if source.scan is None else source.scan.select(columns.values())
        return replace(
            source, batches=Projection(read_columns, ordered), columns=ordered, scan=scan
        )

    def _find_position(self, name: str) -> int | None:
        if name in self.layout:
            return self.layout.index(name)
        prefixes = (
            entry for entry in self.layout if entry.endswith(".") and name.startswith(entry)
        )
        return next(map(self.layout.index, prefixes), None)
