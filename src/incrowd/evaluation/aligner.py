"""Parses a real table and its protected versions to the same columns and types."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import polars as pl

from incrowd.core.backends.local import map_in_order
from incrowd.core.backends.spill import group_by_key
from incrowd.errors import UserError
from incrowd.evaluation.align import align_frame
from incrowd.evaluation.exact import find_identifiers, infer_typed_frame, parse_frame
from incrowd.evaluation.histories import is_regular_panel
from incrowd.evaluation.panel import find_varying_numbers, merge_by_period
from incrowd.io.memory import get_memory_limit, limit_row_count
from incrowd.io.person import normalize_person_keys
from incrowd.io.table import Table, get_partition_size, rebatch
from incrowd.spec.analysis import AnalysisConfig
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.formula import parse_formula
from incrowd.spec.schema import Schema

_BATCH_PARTITIONS = 4  # each batch is aligned with the real rows, which takes time


class TableAligner:
    """Types the real rows, and then any other table in the same way.

    A panel gets one row for each person and period. Where the exact inference and `released`
    disagree on a column's kind, `released` wins, so that like is compared with like.
    """

    def __init__(
        self,
        rows: pl.DataFrame,
        schema: Schema,
        config: AnalysisConfig,
        person: str | None,
        released: Mapping[str, ColumnFormat] | None = None,
    ) -> None:
        self._config, self._person, self._schema = config, person, schema
        self._typed, self._column_formats = infer_typed_frame(rows.drop(person or []), schema)
        if changed := {
            name: column_format
            for name, column_format in (released or {}).items()
            if name in self._column_formats
            and not _is_compatible(column_format, self._column_formats[name])
        }:
            self._typed = self._typed.with_columns(parse_frame(rows, changed))
            self._column_formats |= changed
        keyed, time = self._add_person(self._typed, rows), config.time
        self._summed_columns = find_varying_numbers(keyed, person, time) if person and time else []
        self._is_log = bool(person and time and not config.period) and not is_regular_panel(
            keyed, str(person), str(time)
        )
        self.real = self._merge_periods(keyed)

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        """A column that `rows` lacks counts as missing."""
        absent = [name for name in self._typed.columns if name not in rows.columns]
        rows = rows.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
        typed = align_frame(rows, self._typed, self._column_formats)
        return self._merge_periods(self._add_person(typed, rows))

    def read_lazily(self, table: Table) -> Table:
        """Every row of a table that may not fit in memory, read a batch at a time."""
        width, person = len(table.columns), self._person
        # A batch is held twice: as it was read, and aligned.
        size = limit_row_count(_BATCH_PARTITIONS * get_partition_size(width), 2 * width)

        def read_batches() -> Iterator[pl.DataFrame]:
            if person and self._config.time:
                keyed = (
                    batch.with_columns(normalize_person_keys(batch[person]).alias("\0key"))
                    for batch in table.batches()
                )
                groups = group_by_key(keyed, "\0key", size, get_memory_limit(0.1))
                return map_in_order(self.read, (group.drop("\0key") for group in groups))
            return map_in_order(self.read, rebatch(table.batches(), size))

        return Table(read_batches, tuple(self.real.columns))

    def find_identifiers(self, weight: float, exempt: Collection[str] = ()) -> list[str]:
        """They carry no utility, unless an option, `exempt` or the schema says otherwise."""
        config = self._config
        modelled = parse_formula(config.model, config.columns).columns if config.model else ()
        named = {*exempt, config.time, config.treatment, *config.targets, *modelled}
        kinds = {name: self._schema[name].kind for name in self._typed.columns if name not in named}
        undeclared = [name for name, kind in kinds.items() if not kind]
        kinds |= dict.fromkeys(find_identifiers(self._typed[undeclared], weight), "identifier")
        identifiers = [name for name, kind in kinds.items() if kind == "identifier"]
        if len(identifiers) == self._typed.width:
            raise UserError("Every column looks like an identifier. Declare kinds in `schema=`.")
        return identifiers

    def measure_overlap(
        self, rows: pl.DataFrame, real: Table, names: list[str]
    ) -> dict[str, float]:
        """For each of `names`, the fraction of `rows` whose value is anywhere in `real`."""

        def normalize(cells: pl.DataFrame) -> pl.DataFrame:
            typed = parse_frame(cells, {name: self._column_formats[name] for name in names})
            return typed.with_columns(pl.col(pl.String).str.to_lowercase())

        values, is_real = normalize(rows), np.zeros((len(names), rows.height), bool)
        for batch in rebatch(real.select(names).batches(), rows.height + 2**16) if names else ():
            for flags, column in zip(is_real, normalize(batch), strict=True):
                flags |= values[column.name].is_in(column.implode()).fill_null(False).to_numpy()
        return dict(zip(names, is_real.mean(axis=1).tolist(), strict=True))

    def drop_columns(self, names: list[str]) -> None:
        self._typed, self.real = self._typed.drop(names), self.real.drop(names)

    def _add_person(self, typed: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        person = self._person
        return typed.with_columns(normalize_person_keys(rows[person])) if person else typed

    def _merge_periods(self, frame: pl.DataFrame) -> pl.DataFrame:
        if self._is_log:  # its events may share a time
            return frame.drop_nulls([str(self._person), str(self._config.time)])
        if self._person and self._config.time:
            time, period = self._config.time, self._config.period
            return merge_by_period(frame, self._person, time, period, self._summed_columns)
        return frame


def _is_compatible(first: ColumnFormat, second: ColumnFormat) -> bool:
    """Real fractions are not rounded just because a release has lost them."""
    return first.kind == second.kind or {first.kind, second.kind} == {"integer", "number"}
