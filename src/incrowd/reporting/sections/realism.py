"""Whether single rows could pass for real: the detection score, and impossible values and pairs."""

from collections.abc import Sequence
from dataclasses import asdict

import polars as pl

from incrowd.blocks import Bullets, TextTable
from incrowd.evaluation.detection import measure_detection
from incrowd.evaluation.impossible import MAX_UNSEEN_SHARE, MIN_EXPECTED_ROWS, find_impossible_rows
from incrowd.reporting.document import (
    Finding,
    Grade,
    Section,
    format_percent,
    join_blocks,
    render_note,
)
from incrowd.synthesis.context import RelationSummary

MAX_GOOD_DETECTION, MAX_GOOD_IMPOSSIBLE = 0.5, 0.05
_MAX_LISTED, _MAX_NAMED = 8, 3
_MIN_NAMED_LOSS = 0.25  # of the largest


def build_detection_section(
    real: pl.DataFrame, protected: pl.DataFrame, person: str | None, label: str
) -> Section:
    detection = measure_detection(real, protected, person)
    losses = list(detection.columns.items())[:_MAX_LISTED]
    text = f"A classifier tells {label.lower()} rows from real ones with a score of "
    text += f"{detection.score:.2f}, where 0 is guessing and 1 is always right."
    if named := [n for n, loss in losses[:_MAX_NAMED] if loss >= _MIN_NAMED_LOSS * losses[0][1]]:
        text += f" It relies most on {', '.join(named)}."
    grade: Grade = "good" if detection.score <= MAX_GOOD_DETECTION else "fair"
    rows = [(name, f"{loss:.2f}") for name, loss in losses]
    return Finding("Detection", grade, text).make_section(
        {"detection": asdict(detection)},
        TextTable(["Column that gives rows away", "Score lost without it"], rows) if rows else None,
        render_note(
            f"The score is 2 AUC − 1 of gradient boosting, trained on half of {detection.rows:,} "
            "rows from each table and tested on the rest. A column's loss comes from permuting "
            f"it. Good is at most {MAX_GOOD_DETECTION}. Rows that can be told apart may still "
            "give the right totals and models, so this is never graded poor."
        ),
    )


def build_impossible_section(real: pl.DataFrame, protected: pl.DataFrame, label: str) -> Section:
    found = find_impossible_rows(real, protected)
    text = f"No {label.lower()} row has a value or a pair of values that the real table rules out."
    if found.causes:
        text = f"{found.share:.1%} of {label.lower()} rows have a value or a pair of values that "
        text += f"the real table rules out, most often in {' × '.join(found.causes[0].columns)}."
    grade: Grade = "good" if found.share <= MAX_GOOD_IMPOSSIBLE else "fair"
    rows = [
        (
            " × ".join(cause.columns),
            format_percent(cause.share, 2),
            " with ".join("(missing)" if value is None else value for value in cause.example),
        )
        for cause in found.causes[:_MAX_LISTED]
    ]
    return Finding("Impossible rows", grade, text).make_section(
        {"impossible": asdict(found)},
        TextTable(["Columns", "Share of rows", "Example"], rows) if rows else None,
        render_note(
            "A value is impossible outside the real range, or if no real row has it and at most "
            f"{MAX_UNSEEN_SHARE:.1%} of real rows have a value of their own. A pair is impossible "
            f"if no real row has it though chance would give {MIN_EXPECTED_ROWS}, or if it breaks "
            f"a function or an order that all real rows keep. Good is at most "
            f"{MAX_GOOD_IMPOSSIBLE:.0%} of rows."
        ),
    )


def build_relation_section(relations: Sequence[RelationSummary]) -> list[Section]:
    html = join_blocks(
        "These were found privately, and are listed in the certificate.",
        Bullets([relation.description for relation in relations]),
    )
    data = {"relations": list(map(asdict, relations))}
    return [Section("Relations kept", html, data)] if relations else []
