"""The internal report on related tables. It holds exact figures, and nothing in it may leave.

The sections of a single table's report, attacks included, run on one summary row a person.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from incrowd.blocks import Bullets, TextTable
from incrowd.core.budget import Budget
from incrowd.errors import Refusal
from incrowd.evaluation.database import (
    DatabaseAligner,
    DatabaseSample,
    read_release,
    run_trial_database,
)
from incrowd.evaluation.histories import HistoryColumns
from incrowd.evaluation.splits import select_holdout
from incrowd.io.table import Table
from incrowd.release.certificate import Certificate
from incrowd.reporting import assemble
from incrowd.reporting.document import Finding, Section, Thresholds, format_percent, render_note
from incrowd.reporting.inputs import AttackConfig, HoldoutSplit, ReportInput
from incrowd.reporting.sections.columns import build_column_section
from incrowd.reporting.sections.guarantee import build_guarantee_section, build_left_out_section
from incrowd.reporting.sections.histories import HistoryPair, SamplePair, build_sample_section
from incrowd.reporting.sections.pairs import build_pair_section
from incrowd.reporting.share import HOLDOUT_NOTE
from incrowd.reporting.totals import build_total_section
from incrowd.spec.analysis import AnalysisConfig
from incrowd.spec.layout import PARENT_COLUMN, qualify
from incrowd.spec.links import describe_links
from incrowd.spec.schema import Schema
from incrowd.synthesis.database.pipeline import DatabasePlan

UNLINKED_FRACTION = Thresholds(0.02, 0.2)  # of a real table's rows
_SUMMARY_NOTE = (
    " Sections that name no table, the attacks among them, have one row a person: their own "
    "columns, and counts, means and first values of their other rows."
)


@dataclass(frozen=True)
class DatabaseComparison:
    """Typed samples with the same columns. `split` is on their summaries of people."""

    real: DatabaseSample
    protected: DatabaseSample
    label: str
    split: HoldoutSplit | str
    source_rows: Mapping[str, int]  # of each real table, before linking
    targets: tuple[str, ...] = ()
    attack: AttackConfig = field(default_factory=AttackConfig)

    def render_report(self, title: str, opening: Sequence[Section]) -> tuple[str, dict[str, Any]]:
        real, protected = self.real.summarize_people(), self.protected.summarize_people()
        config = AnalysisConfig(tuple(real.columns), tuple(t for t in self.targets if t in real))
        split = self.split
        if isinstance(split, HoldoutSplit):
            split = replace(split, origin=split.origin + _SUMMARY_NOTE)
        weights = self.real.weight, self.protected.weight
        inputs = ReportInput(real, protected, self.label, split, config, Schema(), None, weights)
        by_table = {t.name: self._build_table_sections(t.name) for t in self.real.layout.tables[1:]}
        tables = {
            name: {key: value for section in sections for key, value in section.data.items()}
            for name, sections in by_table.items()
        }
        sections = [
            *opening,
            self._build_link_section(tables),
            *self._build_children_sections(),
            *(_name_table(section, name) for name, own in by_table.items() for section in own),
            *assemble.build_utility_sections(inputs),
            *assemble.build_risk_sections(inputs, self.attack),
        ]
        return assemble.render_report(title, sections, inputs)

    def _build_link_section(self, tables: Mapping[str, dict[str, Any]]) -> Section:
        layout, records = self.real.layout, []
        for table in (table for table in layout.tables if not table.is_implicit):
            linked, protected = (
                round(sample.weight * sample.tables[table.name].height)
                for sample in (self.real, self.protected)
            )
            read = self.source_rows[table.name]
            counts = {"read": read, "linked": linked, "protected": protected}
            records.append({"table": table.name, "rows": counts, **tables.get(table.name, {})})
        unlinked = {r["table"]: 1 - r["rows"]["linked"] / (r["rows"]["read"] or 1) for r in records}
        unlinked = {name: fraction for name, fraction in unlinked.items() if self.source_rows[name]}
        worst = max(unlinked, key=unlinked.__getitem__, default="")
        fraction, text = unlinked.get(worst, 0.0), "Every real row was linked to its person."
        if fraction > 0:
            text = f"{format_percent(fraction)} of the real rows of {worst} were left out."
        rows = [(record["table"], *record["rows"].values()) for record in records]
        return Finding("Links", UNLINKED_FRACTION.grade(fraction), text).make_section(
            {"links": describe_links(layout), "tables": records},
            Bullets(describe_links(layout)),
            TextTable(["Table", "Real rows", "Linked to a person", f"{self.label} rows"], rows),
            render_note(
                "A row is left out if it has no person or no parent, or repeats a key. A shared "
                "row counts once for each of its people. In a large database, linked rows are "
                f"estimated from a sample. Good is at most {UNLINKED_FRACTION.good:.0%} left out; "
                f"poor is over {UNLINKED_FRACTION.fair:.0%}."
            ),
        )

    def _build_children_sections(self) -> list[Section]:
        layout, samples = self.real.layout, (self.real, self.protected)
        pairs = []
        for table in layout.tables[1:]:
            is_direct = table.parent == layout.root.name
            name = f"{table.name} per {'person' if is_direct else f'row of {table.parent}'}"
            counts = (sample.count_children(table.name).to_numpy() for sample in samples)
            pairs.append(SamplePair(name, *(values.astype(float) for values in counts)))
        topic = "Rows per parent"
        return [build_sample_section(topic, "rows_per_parent", pairs, self.label)] if pairs else []

    def _build_table_sections(self, name: str) -> list[Section]:
        table, samples, label = self.real.layout[name], (self.real, self.protected), self.label
        if not (table.columns and all(sample.tables[name].height for sample in samples)):
            return []
        real, protected = (sample.select_columns(name) for sample in samples)
        config = AnalysisConfig(table.columns, time=table.time)
        weights = self.real.weight, self.protected.weight
        inputs = ReportInput(real, protected, label, "", config, Schema(), None, weights)
        sections = [
            build_total_section(inputs),
            *assemble.try_build("Columns", build_column_section, real, protected, label),
            *assemble.try_build(
                "Associations", build_pair_section, *(s.join_parent(name) for s in samples), label
            ),
        ]
        if table.time and real[table.time].dtype != pl.String:
            real, protected = (sample.select_columns(name, PARENT_COLUMN) for sample in samples)
            columns = HistoryColumns.choose(real, PARENT_COLUMN, table.time)
            sections += HistoryPair(real, protected, columns, label).build_sections()
        return sections


def render_database_report(
    sources: Mapping[str, Table],
    plan: DatabasePlan,
    certificate: Certificate,
    released: Mapping[str, pl.DataFrame],
) -> tuple[str, dict[str, Any]]:
    """`released` is the typed release, or a batch of its people."""
    synthesis, guarantee = certificate.synthesis, certificate.guarantee
    layout = plan.rules.layout
    sample = DatabaseSample.read(layout, sources)
    synthetic = read_release(synthesis.generator.layout, released)
    compared = {
        table.name: tuple(n for n in table.columns if qualify(table.name, n) in synthesis.columns)
        for table in layout.tables
    }
    aligner = DatabaseAligner(sample, compared, synthesis.schema, synthesis.column_formats)
    people = aligner.real.summarize_people()
    is_holdout = select_holdout(people, None)
    split: HoldoutSplit | str
    try:
        budget = Budget(guarantee.epsilon, guarantee.delta)
        trial = aligner.read(run_trial_database(sample.to_sources(~is_holdout), plan, budget))
        train, holdout = people.filter(~is_holdout), people.filter(is_holdout)
        split = HoldoutSplit(
            train, trial.summarize_people(), holdout, HOLDOUT_NOTE.format("people")
        )
    except Refusal as refusal:
        split = f"The holdout validation on four fifths of the people was refused. {refusal}"
    synthetic = replace(synthetic, weight=synthesis.people / max(synthetic.people, 1))
    comparison = DatabaseComparison(
        aligner.real,
        aligner.read(synthetic),
        "Synthetic",
        split,
        count_source_rows(sources),
        synthesis.config.targets,
    )
    reasons = dict.fromkeys(synthesis.config.left_out, "your choice") | dict(synthesis.dropped)
    opening = [
        build_guarantee_section(guarantee, certificate.budget, sample.weight * sample.people),
        build_left_out_section(reasons, synthesis.other_fractions),
    ]
    return comparison.render_report(f"Synthetic data from {', '.join(sources)}", opening)


def count_source_rows(sources: Mapping[str, Table]) -> dict[str, int]:
    return {
        name: sum(batch.height for batch in table.select(table.columns[:1]).batches())
        for name, table in sources.items()
    }


def _name_table(section: Section, table: str) -> Section:
    """The section's data is under its table's entry in `tables`."""
    findings = [replace(f, topic=f"{f.topic}: {table}") for f in section.findings]
    return Section(f"{section.title}: {table}", section.html, {}, findings)
