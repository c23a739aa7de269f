"""A release's row count and column totals, at its default size, against the real ones."""

from typing import Any

import numpy as np

from incrowd.blocks import TextTable
from incrowd.evaluation.features import to_numbers
from incrowd.evaluation.fidelity import MEAN_SHIFT_THRESHOLD, Contrast, compute_relative_error
from incrowd.reporting.document import Finding, Section, Thresholds, format_percent, render_note
from incrowd.reporting.inputs import ReportInput

TOTAL_ERROR = Thresholds(MEAN_SHIFT_THRESHOLD, 0.5)
_MAX_LISTED = 10


def build_total_section(inputs: ReportInput) -> Section:
    keys = inputs.person, inputs.config.time
    names = [c.name for c in inputs.real if c.dtype.is_numeric() and c.name not in keys]
    totals = [_compare_totals(inputs, name) for name in (None, *names)]
    largest = sorted(totals, key=lambda total: -total["error"])[:_MAX_LISTED]
    text = (
        "The row count and the columns' totals are off by at most "
        f"{format_percent(largest[0]['error'])} ({largest[0]['column'] or 'rows'})."
    )
    rows = [
        (total["column"] or "Rows", total["real"], total["protected"], f"{total['error']:.1%}")
        for total in largest
    ]
    return Finding("Totals", TOTAL_ERROR.grade(largest[0]["error"]), text).make_section(
        {"totals": totals},
        TextTable(["Total", "Real", inputs.label, "Error"], rows),
        render_note(
            "The largest errors, for the default number of rows. Good is at most "
            f"{TOTAL_ERROR.good:.0%}; poor is over {TOTAL_ERROR.fair:.0%}. A total near zero is "
            "judged against the total of the absolute values."
        ),
    )


def _compare_totals(inputs: ReportInput, name: str | None) -> dict[str, Any]:
    """The totals of the column `name`, or the row counts if it is None."""
    real, protected = (
        weight * (np.ones(frame.height) if name is None else to_numbers(frame[name]))
        for frame, weight in zip(inputs.frames, inputs.weights, strict=True)
    )
    totals = Contrast(float(np.nansum(real)), float(np.nansum(protected)))
    error = compute_relative_error(totals, np.nansum(np.abs(real)))
    return {"column": name, "real": totals.real, "protected": totals.protected, "error": error}
