"""Whether the analyst's model gives the same answers on the protected table."""

from typing import Any, cast

import numpy as np
import polars as pl

from incrowd.arrays import Z_95
from incrowd.blocks import TextTable
from incrowd.evaluation.coefficients import ExactFit, fit_exact
from incrowd.evaluation.estimators import make_exact_design
from incrowd.regression.model import Model
from incrowd.reporting import charts, document
from incrowd.reporting.document import Finding, Section, Thresholds, render_badge
from incrowd.reporting.intervals import IntervalRow, plot_intervals
from incrowd.spec.formula import parse_formula
from incrowd.spec.glm import Family, check_family
from incrowd.spec.interval import Interval

MEAN_Z = Thresholds(1.0, 2.5)
MAX_PLOTTED_TERMS = 60


def build_coefficient_section(
    real: pl.DataFrame,
    protected: pl.DataFrame,
    model: Model | str,
    family: str | None = None,
    person: str | None = None,
    label: str = "Synthetic",
) -> Section:
    """`model` is the private fit that the table was calibrated to, or else a formula."""
    if isinstance(model, Model):
        design, family = model.design(), model.family
        bounds = {c.term: (c.low, c.high) for c in model.coefficients}
    else:
        check_family(family)
        design, bounds = make_exact_design(parse_formula(model, real.columns, person), real), {}
    real_fit = fit_exact(design, real, cast(Family | None, family), person)
    fit = fit_exact(design, protected, real_fit.family, person)
    rows = _compare_terms(real_fit, fit, bounds)
    z, mapd = real_fit.z(fit.estimates), real_fit.mapd(fit.estimates)
    significant = [row for row in rows if row["significant"]]
    flipped = [row["term"] for row in significant if not row["sign_kept"]]
    kept = f"{len(significant) - len(flipped)} of {len(significant)}"
    text = (
        f"Coefficients are off by {z:.2f} real standard errors on average. {kept} significant "
        f"effects kept their sign{'; not ' + ', '.join(flipped) if flipped else ''}."
    )
    interval = "The private 95% interval" if bounds else f"The {label.lower()} fit's 95% interval"
    grade = document.find_worst_grade(MEAN_Z.grade(z), "fair" if flipped else "good")
    data = {"formula": design.formula.text, "family": fit.family, "z": z, "mapd": mapd}
    data |= {"significant": len(significant), "signs_lost": flipped, "coefficients": rows}
    header = ["Term", "Real", "Standard error", label, interval, "Sign"]
    return Finding("The model", grade, text).make_section(
        {"model": data},
        document.render_tiles({"z, in real standard errors": z, "MAPD": mapd, "Signs kept": kept}),
        charts.render_legend(["Real", label]),
        plot_intervals(
            _standardize_terms(rows, label),
            f"{design.formula.text} ({fit.family})",
            f"The real 95% interval is grey. {interval} is blue.",
            axis_title="Coefficient, in real standard errors",
            width=charts.FULL - 160,
            show_zero=True,
        ),
        TextTable(header, list(map(_format_term, rows))),
        document.render_note(
            f"A fresh sample of as many customers would score a z of about 0.8. Good is at most "
            f"{MEAN_Z.good:g} with every significant sign kept, and poor is over {MEAN_Z.fair:g}. "
            "MAPD is the mean of |real − protected| / |real|: it is large for a real coefficient "
            "near 0, and all-zero coefficients would score 1."
        ),
    )


def _compare_terms(
    real_fit: ExactFit, fit: ExactFit, bounds: dict[str, tuple[float, float]]
) -> list[dict[str, Any]]:
    rows = []
    for i in np.flatnonzero(np.isfinite(real_fit.estimates)):
        term, real, protected = real_fit.terms[i], real_fit.estimates[i], fit.estimates[i]
        margin = Z_95 * fit.errors[i]
        low, high = bounds.get(term, (protected - margin, protected + margin))
        rows.append(
            {"term": term, "real": real, "std_error": real_fit.errors[i], "protected": protected}
            | {"low": low, "high": high, "significant": bool(real_fit.is_significant[i])}
            | {"sign_kept": bool(np.sign(real) == np.sign(protected))}
        )
    return rows


def _format_term(row: dict[str, Any]) -> list[object]:
    sign = render_badge("good", "Kept") if row["sign_kept"] else render_badge("poor", "Lost")
    cells = [row[key] for key in ("term", "real", "std_error", "protected")]
    return [*cells, document.format_bounds(row["low"], row["high"]), sign * row["significant"]]


def _standardize_terms(rows: list[dict[str, Any]], label: str) -> list[IntervalRow]:
    """Terms differ in their units, so each is drawn in its real standard errors."""
    intervals = []
    for row in [row for row in rows if row["std_error"] > 0][:MAX_PLOTTED_TERMS]:
        z, *protected = (row[k] / row["std_error"] for k in ("real", "protected", "low", "high"))
        intervals.append(IntervalRow(row["term"], Interval(z, z - Z_95, z + Z_95), "Real"))
        intervals.append(IntervalRow(row["term"], Interval(*protected), label))
    return intervals
