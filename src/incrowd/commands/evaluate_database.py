"""`evaluate` for related tables."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from incrowd.commands.options import Columns
from incrowd.commands.runner import split_names
from incrowd.errors import UserError
from incrowd.evaluation.database import DatabaseAligner, DatabaseSample
from incrowd.evaluation.exact import find_identifiers
from incrowd.evaluation.prediction.comparison import MIN_ROWS
from incrowd.io.table import Table
from incrowd.reporting.database import DatabaseComparison, count_source_rows
from incrowd.reporting.inputs import AttackConfig, split_holdout
from incrowd.reporting.sections.guarantee import build_left_out_section, build_no_guarantee_section
from incrowd.reporting.sections.identifiers import build_identifier_section
from incrowd.spec.layout import DatabaseLayout, qualify
from incrowd.spec.links import find_columns, resolve_database_unit, resolve_layout
from incrowd.spec.schema import Schema

type Sources = Mapping[str, Table]


@dataclass(frozen=True)
class DatabaseEvaluation:
    sources: Mapping[str, Sources]  # by role: real, protected, and perhaps holdout and reference
    schema: Schema
    person: str | None
    time: Columns
    target: Columns
    drop: Columns
    sensitive: Columns
    known: Columns

    def render_report(self) -> tuple[str, dict[str, Any]]:
        headers = {name: table.columns for name, table in self.sources["real"].items()}
        person = str(resolve_database_unit(headers, self.schema, self.person).column)
        layout = resolve_layout(headers, self.schema, person, split_names(self.time, ()))
        samples = {role: self._read_sample(role, layout) for role in self.sources}
        real, protected = samples["real"], samples["protected"]

        def find_names(names: Columns, option: str) -> tuple[str, ...]:
            pairs = (p for n in split_names(names, ()) for p in find_columns(n, headers, option))
            return tuple(qualify(*pair) for pair in pairs)

        reasons = {
            qualify(table.name, name): "not in the protected table"
            for table in layout.tables
            for name in table.columns
            if name not in protected.layout[table.name].columns
        } | dict.fromkeys(find_names(self.drop, "`drop=`"), "your choice")
        aligner = DatabaseAligner(real, _list_compared(layout, reasons), self.schema)
        overlap = self._measure_identifiers(aligner, protected)
        dtypes = {
            qualify(n, c.name): c.dtype for n, own in aligner.aligners.items() for c in own.real
        }
        reasons |= dict.fromkeys(overlap, "an identifier: not compared")
        if overlap:
            aligner = DatabaseAligner(real, _list_compared(layout, reasons), self.schema)
        typed = {role: aligner.read(sample) for role, sample in samples.items()}
        people = {role: sample.summarize_people() for role, sample in typed.items()}

        def find_summarized(names: Columns, option: str) -> tuple[str, ...]:
            for name in (n for n in find_names(names, option) if n not in people["real"]):
                raise UserError(
                    f"{option} names {name!r}. With related tables, it takes compared columns of "
                    "the table that has one row a person."
                )
            return find_names(names, option)

        comparison = DatabaseComparison(
            aligner.real,
            replace(typed["protected"], weight=real.weight * real.people / protected.people),
            "Protected",
            split_holdout(people["real"], people["protected"], people.get("holdout"), None),
            count_source_rows(self.sources["real"]),
            find_summarized(self.target, "`target=`"),
            AttackConfig(
                find_summarized(self.sensitive, "`sensitive=`"),
                find_summarized(self.known, "`known=`"),
                people.get("reference"),
            ),
        )
        opening = [build_no_guarantee_section(), build_left_out_section(reasons, {})]
        opening += filter(None, [build_identifier_section(dtypes, overlap)])
        return comparison.render_report(f"Evaluation of {', '.join(headers)}", opening)

    def _read_sample(self, role: str, layout: DatabaseLayout) -> DatabaseSample:
        """Each table must have its links, and may lack other columns."""
        sources, tables = self.sources[role], []
        for table in layout.tables:
            present = sources[table.name].columns if table.name in sources else ()
            links = {layout.person, table.link, *(t.link for t in layout.list_children(table.name))}
            for column in (c for c, key in table.keys if key in links and c not in present):
                raise UserError(
                    f"The tables don't match: the {role} data has no {column!r} in a table named "
                    f"{table.name!r}. Its tables are: {', '.join(sources)}."
                )
            columns = tuple(name for name in table.columns if name in present)
            keys = tuple(pair for pair in table.keys if pair[0] in present)
            tables.append(replace(table, columns=columns, keys=keys))
        sample = DatabaseSample.read(replace(layout, tables=tuple(tables)), sources)
        if sample.people < MIN_ROWS:
            raise UserError(f"The {role} data has {sample.people} people; it needs {MIN_ROWS}.")
        return sample

    def _measure_identifiers(
        self, aligner: DatabaseAligner, protected: DatabaseSample
    ) -> dict[str, float]:
        """For each identifier column, the fraction of its protected values that are real."""
        overlap: dict[str, float] = {}
        for name, own in aligner.aligners.items():
            declared, time = self.schema.for_table(name), aligner.real.layout[name].time
            guessed = find_identifiers(own.real, aligner.real.weight)
            names = [
                column
                for column in own.real.columns
                if declared[column].kind == "identifier"
                or (column in guessed and not declared[column].kind and column != time)
            ]
            fractions = own.measure_overlap(
                protected.tables[name], self.sources["real"][name], names
            )
            overlap |= {qualify(name, column): value for column, value in fractions.items()}
        return overlap


def _list_compared(
    layout: DatabaseLayout, left_out: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    return {
        table.name: tuple(n for n in table.columns if qualify(table.name, n) not in left_out)
        for table in layout.tables
    }
