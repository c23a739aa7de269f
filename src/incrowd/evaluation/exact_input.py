"""The table that `mask`, `audit` and `compare` work on, stored by column and masked in place."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from incrowd.evaluation.align import align_frame
from incrowd.evaluation.column_store import ColumnStore
from incrowd.evaluation.exact import parse_frame
from incrowd.io.cells import has_open_ended_level, parse_numbers, parse_texts
from incrowd.io.person import normalize_person_keys
from incrowd.masking.loss import ColumnChange, EquivalenceClasses, measure_change, verify_classes
from incrowd.methods import Options, Setting, Task, get_class_rules
from incrowd.spec.column_formats import NUMERIC_DATES, ColumnFormat

NOT_A_RELEASE = (
    "These figures come from real rows and are charged to no ledger. Keep them internal."
)


class MaskReport(NamedTuple):
    options: Options  # with k as a count
    changes: tuple[ColumnChange, ...]
    classes: EquivalenceClasses | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class ExactInput:
    store: ColumnStore  # the unparsed cells
    column_formats: Mapping[str, ColumnFormat]
    columns: tuple[str, ...]  # the person column, and all others but `identifiers`
    identifiers: tuple[str, ...]
    template: Task  # with no rows

    def task(self, names: Collection[str | None] | None = None) -> Task:
        """The task on the columns in `names`, or on all."""
        columns = (self.store[name] for name in self.columns if names is None or name in names)
        parsed = (
            normalize_person_keys(cells).cast(pl.String)
            if cells.name == self.template.person
            else self._parse_column(cells)
            for cells in columns
        )
        frame = pl.DataFrame([*parsed])
        masked = tuple(name for name in self.template.columns if name in frame)
        return replace(self.template, frame=frame, columns=masked)

    def apply_mask(self, setting: Setting) -> MaskReport:
        """Mask `store`, with no more columns in memory than the method reads at one time."""
        options, classes, masked = setting.options, None, self.template.columns
        groups: dict[str, Iterable[Collection[str | None] | None]] = {
            "a column": ([name] for name in masked),
            "its columns": [[*masked, self.template.person, options.get("sensitive")]],
        }
        changes: list[ColumnChange] = []
        notes: list[str] = []
        for task in map(self.task, groups.get(setting.method.reads, [None])):
            written, values = self._mask_task(setting, task)
            if "k" in options:
                options["k"], min_distinct = get_class_rules(task, options)
                classes = verify_classes(task.frame, written, options["k"], min_distinct)
                notes += [f"k counts people, as identified by {task.person!r}."] * bool(task.person)
            changes += [measure_change(task.frame[column.name], column) for column in values]
            for column in written:
                if not setting.method.moves_cells:
                    notes += self._describe_unparsed(task.frame[column.name])
                self.store.put(column)
        return MaskReport(options, tuple(changes), classes, tuple(notes))

    def convert_text_columns(self, names: Iterable[str]) -> None:
        """Store text as numbers, dates or booleans, in the columns where no cell is lost."""
        for name in names:
            column_format = self.column_formats[name]
            if self.store.type_of(name) != pl.String or column_format.kind == "category":
                continue
            text = self.store[name]
            if column_format.date_format in NUMERIC_DATES:  # a date would lose its nanoseconds
                integers, floats = (text.cast(t, strict=False) for t in (pl.Int64, pl.Float64))
                parsed = integers if integers.count() == floats.count() else floats
            else:
                parsed = self._parse_column(text)
            if not _count_unparsed(text, parsed) and not has_open_ended_level(text):
                self.store.put(parsed)

    def _parse_column(self, cells: pl.Series) -> pl.Series:
        """Fractions keep every digit, since a mask passes many values through."""
        column_format = self.column_formats[cells.name]
        if column_format.kind == "number":
            return pl.Series(cells.name, parse_numbers(cells, column_format), nan_to_null=True)
        return parse_frame(cells.to_frame(), {cells.name: column_format}).to_series()

    def _mask_task(self, setting: Setting, task: Task) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The masked columns as they are written, and as parsed values."""
        names = list(task.columns)
        if setting.method.moves_cells:
            written = setting.protect(replace(task, frame=self.store.frame(task.frame.columns)))
            return written[names], pl.DataFrame([*map(self._parse_column, written[names])])
        written = setting.protect(task)[names]
        if setting.options.get("ranges"):
            return written, align_frame(written, task.frame[names], self.column_formats)
        return pl.DataFrame([*map(self._restore_time_zone, written)]), written

    def _restore_time_zone(self, masked: pl.Series) -> pl.Series:
        """Datetimes are masked in UTC."""
        zone = getattr(self.store.type_of(masked.name), "time_zone", None)
        return masked.dt.convert_time_zone(zone) if zone and masked.dtype == pl.Datetime else masked

    def _describe_unparsed(self, parsed: pl.Series) -> list[str]:
        name = parsed.name
        if not (parsed.has_nulls() and (count := _count_unparsed(self.store[name], parsed))):
            return []
        return [
            f"Cells of {name!r} that are no {self.column_formats[name].kind} count as missing: "
            f'{count:,} in all. To keep them, declare the column as kind = "category" in a schema.'
        ]


def _count_unparsed(cells: pl.Series, parsed: pl.Series) -> int:
    return parse_texts(cells.filter(parsed.is_null())).count()
