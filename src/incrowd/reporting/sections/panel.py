"""A panel, real against protected: totals, autocorrelation, estimators and impulse responses."""

from dataclasses import asdict
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.blocks import Heading, TextTable
from incrowd.errors import UserError
from incrowd.evaluation import panel
from incrowd.evaluation.dynamics import Dynamics, compare_dynamics
from incrowd.evaluation.estimators import average_mapd, compare_estimators
from incrowd.evaluation.features import to_numbers
from incrowd.evaluation.histories import MAX_PANEL_PERIODS
from incrowd.reporting import charts, document
from incrowd.reporting.document import Finding, Section, Thresholds, format_change, format_number
from incrowd.reporting.inputs import ReportInput, require_numbers
from incrowd.spec.formula import parse_formula

TOTAL_ERROR = Thresholds(0.1, 0.3)  # the mean error of a period's total
AUTOCORRELATION_ERROR = Thresholds(0.1, 0.25)  # at lag 1
MAPD = Thresholds(0.3, 0.75)
BAND_COVERAGE = Thresholds(0.8, 0.5)  # the share of horizons inside the real band
_MAX_SERIES, _MAX_DEFAULT_TERMS, _LAGS = 5, 10, (1, 2, 3)
_ESTIMATOR_NAMES = {
    "pooled": "Pooled Poisson",
    "negbin": "Negative binomial",
    "random": "Random effects",
    "fixed": "Fixed effects",
}


class PanelPair:
    """The two panels, on the periods of the real one."""

    def __init__(self, inputs: ReportInput, person: str, time: str) -> None:
        real, config = inputs.real, inputs.config
        require_numbers(real, inputs.series)
        self.inputs, self.label, self.person = inputs, inputs.label, person
        self.periods = real[time].drop_nulls().unique().sort()
        if not 2 <= len(self.periods) <= MAX_PANEL_PERIODS or self.periods.dtype == pl.String:
            raise UserError(
                f"To follow the panel, {time!r} must hold from 2 to {MAX_PANEL_PERIODS:,} "
                "different numbers or dates. For a log of timestamps, give `period=`."
            )
        varying = panel.find_varying_numbers(real, person, time)
        self.columns = list(dict.fromkeys([*inputs.series, *varying]))[:_MAX_SERIES]
        # A cause and its effect: the model's, or else the target, or else the largest total.
        modeled = parse_formula(config.model, real.columns, person).columns if config.model else ()
        ranked = dict.fromkeys([*modeled, *config.targets, *self.columns])
        self.series = inputs.series or [name for name in ranked if name in self.columns][:2][::-1]

    def compute_totals(self, name: str | None) -> list[Floats]:
        pairs = zip(self.inputs.frames, self.inputs.weights, strict=True)
        return [weight * panel.sum_by_period(frame, self.periods, name) for frame, weight in pairs]

    def compare_totals(self, name: str | None) -> dict[str, Any]:
        real, protected = self.compute_totals(name)
        error = np.abs(real - protected).sum() / (np.abs(real).sum() or 1)
        record = {"column": name, "real": real, "protected": protected, "error": error}
        return record | {"correlation": panel.compute_correlation(real, protected)}

    def compare_autocorrelations(self, name: str, lag: int, within: bool) -> dict[str, Any]:
        real, protected = (
            panel.compute_autocorrelation(frame, self.person, self.periods, name, lag, within)
            for frame in self.inputs.frames
        )
        return {"column": name, "lag": lag, "within": within, "real": real, "protected": protected}

    def choose_count_model(self) -> str | None:
        """The user's model unless it is of another family; or else the effect on other numbers."""
        inputs, real = self.inputs, self.inputs.real
        if inputs.config.model:
            family = inputs.model.family if inputs.model else inputs.config.family
            return inputs.config.model if family in (None, "poisson", "negbin") else None
        outcome = real[self.series[-1]] if self.series else None
        if outcome is None or not outcome.dtype.is_integer() or (outcome < 0).any():
            return None
        excluded = self.person, self.periods.name, outcome.name
        others = [c.name for c in real if c.dtype.is_numeric() and c.name not in excluded]
        names = outcome.name, *others[:_MAX_DEFAULT_TERMS]
        left, *right = (name if name.isidentifier() else f"`{name}`" for name in names)
        return f"{left} ~ {' + '.join(right)}" if right else None


def build_time_section(panels: PanelPair) -> Section:
    totals = [panels.compare_totals(name) for name in (*panels.columns, None)]
    correlations = [
        panels.compare_autocorrelations(name, lag, within)
        for name in panels.columns
        for within in (False, True)
        for lag in _LAGS
    ]
    worst = max(totals, key=lambda total: total["error"])
    text = f"Totals per period are off by at most {worst['error']:.1%} on average"
    text += f" ({_get_name(worst)})."
    gaps = [
        abs(row["real"] - np.nan_to_num(row["protected"]))
        for row in correlations
        if row["lag"] == 1 and np.isfinite(row["real"])
    ]
    if gaps:
        text += f" Correlations with the period before are within {max(gaps):.2f} of the real ones."
    grade = document.find_worst_grade(
        TOTAL_ERROR.grade(worst["error"]), AUTOCORRELATION_ERROR.grade(max(gaps, default=0))
    )
    data = {"periods": panels.periods.to_list(), "totals": totals, "autocorrelation": correlations}
    return Finding("Over time", grade, text).make_section(
        {"panel": data},
        charts.render_legend(["Real", panels.label]),
        document.render_grid(_plot_totals(panels, total) for total in totals),
        _tabulate_autocorrelations(correlations, panels.label) if correlations else None,
        document.render_note(
            f"Good is totals within {TOTAL_ERROR.good:.0%} and lag-1 correlations within "
            f"{AUTOCORRELATION_ERROR.good}; poor is beyond {TOTAL_ERROR.fair:.0%} or "
            f"{AUTOCORRELATION_ERROR.fair}."
        ),
    )


def build_estimator_section(panels: PanelPair) -> Section | None:
    model = panels.choose_count_model()
    if not model or not (fits := compare_estimators(*panels.inputs.frames, model, panels.person)):
        return None
    mapd = average_mapd(fits)
    text = f"Over {len(fits)} estimators, coefficients are off by {mapd:.0%} on average (MAPD)."
    cells = [
        {term: format_change(real, fit.protected[term]) for term, real in fit.real.items()}
        for fit in fits.values()
    ]
    terms = dict.fromkeys(term for column in cells for term in column)
    rows = [(term, *(column.get(term) for column in cells)) for term in terms]
    rows.append(("MAPD", *(f"{fit.mapd:.2f}" for fit in fits.values())))
    records = {name: asdict(fit) | {"mapd": fit.mapd} for name, fit in fits.items()}
    return Finding("Panel estimators", MAPD.grade(mapd), text).make_section(
        {"estimators": {"model": model, "mapd": mapd, "each": records}},
        Heading(model),
        TextTable([f"Real → {panels.label.lower()}", *(_ESTIMATOR_NAMES[n] for n in fits)], rows),
        document.render_note(
            "MAPD is the mean of |real − protected| / |real| over the terms that an estimator "
            "identifies; fixed effects identify only what varies within a person. It is large for "
            "a real coefficient near 0, and all-zero coefficients would score 1. Good is at most "
            f"{MAPD.good}, and poor is over {MAPD.fair}. Choose the model with `model=`."
        ),
    )


def build_response_section(panels: PanelPair) -> Section | None:
    series, label = panels.series, panels.label
    if len(series) != 2:
        return None
    dynamics = compare_dynamics(*np.stack([panels.compute_totals(n) for n in series], axis=2))
    text = (
        f"The response of {series[1]} to {series[0]} lies inside the real one's 95% band at "
        f"{dynamics.inside:.0%} of horizons."
    )
    unit_roots = zip(series, dynamics.unit_root_p, dynamics.differenced, strict=True)
    rows = [
        (name, f"{p.real:.3f}", f"{p.protected:.3f}", "changes" if is_differenced else "levels")
        for name, p, is_differenced in unit_roots
    ]
    return Finding("Impulse responses", BAND_COVERAGE.grade(dynamics.inside), text).make_section(
        {"dynamics": {"series": series, "inside": dynamics.inside, **asdict(dynamics)}},
        charts.render_legend(["Real", label]),
        document.render_grid(_plot_response(panels, dynamics, shocked) for shocked in (0, 1)),
        TextTable(["Total", "Unit root, real p", f"{label} p", "Modelled as"], rows),
        document.render_note(
            f"A VAR({dynamics.lags}) of the totals per period, with lags chosen by BIC on the real "
            "ones. A real series is differenced unless the augmented Dickey-Fuller test rejects a "
            f"unit root (p ≤ 0.05). Within a period, {series[0]} is taken to move first. Bands are "
            f"from a bootstrap. Good is {BAND_COVERAGE.good:.0%} of horizons inside; poor is under "
            f"{BAND_COVERAGE.fair:.0%}. A wide band is easy to stay inside."
        ),
    )


def _get_name(totals: dict[str, Any]) -> str:
    return totals["column"] or "active people"


def _plot_totals(panels: PanelPair, totals: dict[str, Any]) -> str:
    is_temporal = panels.periods.dtype.is_temporal()
    periods = to_numbers(panels.periods) * (1000 if is_temporal else 1)
    chart = charts.plot_series(
        {"Real": np.c_[periods, totals["real"]], panels.label: np.c_[periods, totals["protected"]]},
        charts.encode_ordered_x(is_temporal),
        alt.Y("y:Q", title=None, axis={"minExtent": 50}),
    )
    caption = f"Off by {totals['error']:.1%} · correlation {format_number(totals['correlation'])}"
    title = f"{_get_name(totals)} by {panels.periods.name}"
    return charts.render_figure(chart.properties(height=150), caption, title)


def _tabulate_autocorrelations(records: list[dict[str, Any]], label: str) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for record in records:
        key = record["column"], "within a person" if record["within"] else "overall"
        change = format_change(record["real"], record["protected"], format_number)
        rows.setdefault(key, [*key]).append(change)
    table = TextTable(["Column", "", *(f"Lag {lag}" for lag in _LAGS)], list(rows.values()))
    return document.join_blocks(Heading(f"Autocorrelation, real → {label.lower()}"), table)


def _plot_response(panels: PanelPair, dynamics: Dynamics, shocked: int) -> str:
    series = {}
    for name, response in (("Real", dynamics.real), (panels.label, dynamics.protected)):
        paths = np.stack([response.estimate, response.low, response.high], axis=-1)
        series[name] = np.c_[np.arange(len(paths)), paths[:, shocked, 1 - shocked]]
    horizon = alt.X("x:Q", title="Periods after the shock", axis={"grid": False})
    lines = charts.plot_series(series, horizon, alt.Y("y:Q", title=None)).properties(height=170)
    bands = lines.mark_area(opacity=0.16).encode(alt.Y("low:Q", title=None), y2="high:Q")
    title = f"{panels.series[1 - shocked]} after one more unit of {panels.series[shocked]}"
    return charts.render_figure(bands + lines, title=title)
