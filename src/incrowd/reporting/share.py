"""The internal report on a release. It holds exact figures, and nothing in it may leave."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import polars as pl

from incrowd.core.budget import Budget
from incrowd.errors import Refusal
from incrowd.evaluation.aligner import TableAligner
from incrowd.evaluation.holdout import run_holdout_validation
from incrowd.io.sample import sample_table
from incrowd.io.table import Table
from incrowd.release.certificate import Certificate
from incrowd.reporting import assemble
from incrowd.reporting.inputs import MAX_ROWS, AttackConfig, HoldoutSplit, ReportInput
from incrowd.reporting.sections.guarantee import build_guarantee_section, build_left_out_section
from incrowd.reporting.sections.realism import build_relation_section
from incrowd.reporting.totals import build_total_section

HOLDOUT_NOTE = (
    "Prediction and risk come from a holdout validation: the same job, run again on four fifths "
    "of the {} and tested on the other fifth. Its rows were not released, and its noise is its own."
)
_SAMPLE_NOTE = (
    " It used a sample of {:,} rows; the release, made from all of them, should do better."
)


def render_share_report(
    table: Table,
    person: str | None,
    certificate: Certificate,
    released: pl.DataFrame,
    series: tuple[str, ...],
) -> tuple[str, dict[str, Any]]:
    """`released` is the typed release, or up to MAX_ROWS rows of it, in whole people."""
    synthesis, guarantee = certificate.synthesis, certificate.guarantee
    config, schema = synthesis.config, synthesis.schema
    names = [name for name in table.columns if name in (*config.columns, *released.columns, person)]
    rows, weight = sample_table(table.select(names), MAX_ROWS, person)
    columns = [name for name in rows.columns if name in released.columns]
    aligner = TableAligner(rows[columns], schema, config, person, synthesis.column_formats)

    def validate_on_holdout() -> HoldoutSplit | str:
        budget = Budget(guarantee.epsilon, guarantee.delta)
        try:
            frames = run_holdout_validation(rows, person, synthesis, budget)
        except Refusal as refusal:
            return f"The holdout validation on four fifths of the rows was refused. {refusal}"
        origin = HOLDOUT_NOTE.format("people" if person else "rows")
        origin += _SAMPLE_NOTE.format(rows.height) * (weight > 1)
        train, synthetic, holdout = map(aligner.read, frames)
        return HoldoutSplit(train, synthetic, holdout, origin)

    reasons = {
        n: synthesis.dropped.get(n, "your choice") for n in table.columns if n not in columns
    }
    people = weight * (rows[person].n_unique() if person else rows.height)
    # A second thread validates and then attacks, while this one builds the other sections.
    with ThreadPoolExecutor(1) as pool:
        split = pool.submit(validate_on_holdout)
        inputs = ReportInput(
            aligner.real,
            aligner.read(released),
            "Synthetic",
            split,
            config,
            schema,
            person,
            (weight, synthesis.rows / released.height),
            series,
            synthesis.model,
        )
        risk = pool.submit(assemble.build_risk_sections, inputs, AttackConfig())
        sections = [
            build_guarantee_section(guarantee, certificate.budget, people),
            build_left_out_section(reasons, synthesis.other_fractions),
            *build_relation_section(synthesis.relations),
            build_total_section(inputs),
            *assemble.build_utility_sections(inputs),
            *risk.result(),
        ]
    title = f"Synthetic data from {table.path.name if table.path else 'a table'}"
    return assemble.render_report(title, sections, inputs)
