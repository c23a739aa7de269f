"""Each person's events, real against protected: RFM, retention, funnel, paths and gaps."""

import math
from dataclasses import dataclass
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.blocks import TextTable
from incrowd.evaluation.histories import (
    PATH_SEPARATOR,
    Histories,
    HistoryColumns,
    compute_ks_distance,
    compute_retention,
)
from incrowd.reporting import charts
from incrowd.reporting.document import (
    Finding,
    Section,
    Thresholds,
    format_change,
    format_percent,
    render_details,
    render_note,
)

KS_EXCESS = Thresholds(0.1, 0.25)  # beyond the distance of a fresh sample
FRACTION_ERROR = Thresholds(0.04, 0.12)  # of retention on average, and of a funnel's worst step
PATH_DISTANCE = Thresholds(0.1, 0.3)
KS_NOTE = (
    "The Kolmogorov-Smirnov (KS) distance is the largest gap between two cumulative distributions. "
    f"Good is at most {KS_EXCESS.good} beyond sampling error; poor is over {KS_EXCESS.fair}."
)
_MEAN_KS_FACTOR = 0.87  # the mean of Kolmogorov's distribution
_AGES = range(1, 7)
_MAX_STEPS, _MAX_LISTED, _GRADED_PATHS, _MAX_SHOWN_EVENTS = 8, 10, 20, 8
_DAYS_BY_PERIOD = {"month": 30, "week": 7, "day": 1}
_UNITS = (("d", 1), ("h", 24), ("min", 24 * 60), ("s", 24 * 3600))


@dataclass(frozen=True)
class SamplePair:
    """One quantity's real and protected values."""

    name: str
    real: Floats
    protected: Floats

    @property
    def excess(self) -> float:
        sizes = max(len(self.real), 1), max(len(self.protected), 1)
        return self.to_dict()["ks"] - _MEAN_KS_FACTOR * math.sqrt(1 / sizes[0] + 1 / sizes[1])

    def to_dict(self) -> dict[str, Any]:
        summaries = {"real": _summarize(self.real), "protected": _summarize(self.protected)}
        return {
            "name": self.name,
            "ks": compute_ks_distance(self.real, self.protected),
            **summaries,
        }


def build_sample_section(topic: str, key: str, pairs: list[SamplePair], label: str) -> Section:
    """A table of several quantities, graded by the one that differs most."""
    records, worst = [pair.to_dict() for pair in pairs], max(pairs, key=lambda pair: pair.excess)
    statistics = ("mean", "median", "p90")
    rows = [
        (
            r["name"],
            *(format_change(r["real"][s], r["protected"][s]) for s in statistics),
            f"{r['ks']:.3f}",
        )
        for r in records
    ]
    text = f"The largest KS distance is {worst.to_dict()['ks']:.2f}, for {worst.name}."
    header = [f"Real → {label.lower()}", "Mean", "Median", "90th percentile", "KS distance"]
    return Finding(topic, KS_EXCESS.grade(worst.excess), text).make_section(
        {key: records}, TextTable(header, rows), render_note(KS_NOTE)
    )


class HistoryPair:
    def __init__(
        self, real: pl.DataFrame, protected: pl.DataFrame, columns: HistoryColumns, label: str
    ) -> None:
        self.real, self.protected = Histories(real, columns), Histories(protected, columns)
        self.both, self.columns, self.label = (self.real, self.protected), columns, label

    def build_sections(self) -> list[Section]:
        if not all(histories.events.height for histories in self.both):
            return []
        sections = [self.build_rfm_section(), self.build_retention_section()]
        if self.columns.event:
            sections += [self.build_funnel_section(), self.build_path_section()]
        return [section for section in (*sections, self.build_gap_section()) if section]

    def build_rfm_section(self) -> Section:
        end, unit = self.real.people["last"].to_numpy().max(), " in days" * self.real.is_dated
        real, protected = (histories.compute_measures(end) for histories in self.both)
        names = {"recency": f"recency{unit}", "frequency": "frequency"}
        names |= {"spend": f"spend ({self.columns.amount})"} if self.columns.amount else {}
        names |= {"duration": f"first to last event{unit}"}
        pairs = [SamplePair(name, real[key], protected[key]) for key, name in names.items()]
        return build_sample_section("Recency, frequency and spend", "rfm", pairs, self.label)

    def build_retention_section(self) -> Section | None:
        span = np.ptp(self.real.events["time"].to_numpy()) * self.real.is_dated
        period = next((p for p, days in _DAYS_BY_PERIOD.items() if span >= _AGES.stop * days), None)
        if period is None:
            return None
        cohorts = [histories.count_cohorts(period) for histories in self.both]
        last = int((cohorts[0]["cohort"] + cohorts[0]["age"]).to_numpy().max())
        real, protected = (compute_retention(counts, last, _AGES) for counts in cohorts)
        error = float(np.mean(np.abs(np.nan_to_num(real) - np.nan_to_num(protected))))
        text = (
            f"The share of people who are active 1 to {_AGES[-1]} {period}s after their first "
            f"event is off by {100 * error:.1f} points on average."
        )
        series = {"Real": zip(_AGES, real, strict=True)}
        series[self.label] = zip(_AGES, protected, strict=True)
        chart = charts.plot_series(
            series,
            alt.X("x:O", title=f"{period}s after the first event", axis={"labelAngle": 0}),
            alt.Y("y:Q", title=None, axis={"format": "%"}),
        ).properties(width=charts.HALF)
        data = {"period": period, "real": real, "protected": protected, "error": error}
        return Finding("Cohort retention", FRACTION_ERROR.grade(error), text).make_section(
            {"retention": data},
            charts.render_legend(["Real", self.label]),
            charts.render_figure(chart),
            render_details("By cohort", self._tabulate_cohorts(cohorts, period, last)),
            render_note(
                f"A cohort is the people whose first event is in one {period}. Good is at most "
                f"{100 * FRACTION_ERROR.good:g} points; poor is over {100 * FRACTION_ERROR.fair:g}."
            ),
        )

    def build_funnel_section(self) -> Section:
        steps = self.real.list_steps(_MAX_STEPS)
        real, protected = (np.array(histories.compute_funnel(steps)) for histories in self.both)
        errors = np.abs(real - protected).max(axis=1)
        text = (
            f"The share of people who reach a value of {self.columns.event} is off by at most "
            f"{100 * errors.max():.1f} points ({steps[errors.argmax()]})."
        )
        records = [
            {"step": step, "real": r[0], "protected": p[0]}
            | {"real_in_order": r[1], "protected_in_order": p[1]}
            for step, r, p in zip(steps, real, protected, strict=True)
        ]
        rows = [
            (step, *(format_change(*pair, format_percent) for pair in zip(r, p, strict=True)))
            for step, r, p in zip(steps, real, protected, strict=True)
        ]
        header = [f"Real → {self.label.lower()}", "At any time", "After all the steps above"]
        return Finding("Funnel", FRACTION_ERROR.grade(errors.max()), text).make_section(
            {"funnel": records},
            TextTable(header, rows),
            render_note(
                "The steps are the commonest events, in their usual order. Good is at most "
                f"{100 * FRACTION_ERROR.good:g} points; poor is over {100 * FRACTION_ERROR.fair:g}."
            ),
        )

    def build_path_section(self) -> Section:
        real, protected = (histories.compute_path_fractions() for histories in self.both)
        differences = np.array([f - protected.get(path, 0) for path, f in real.items()])
        top = differences[:_GRADED_PATHS]
        distance = float(np.abs(top).sum() + abs(top.sum())) / 2
        existing = sum(fraction for path, fraction in protected.items() if path in real)
        text = (
            f"{distance:.1%} of people would have to change path to match the {len(top)} commonest "
            f"real ones. {existing:.1%} follow a path that some real person follows."
        )
        listed = [(path, real[path], protected.get(path, 0.0)) for path in list(real)[:_MAX_LISTED]]
        data = {
            "distance": distance,
            "tvd": differences.clip(0).sum(),
            "existing": existing,
            "commonest": [dict(zip(("path", "real", "protected"), r, strict=True)) for r in listed],
        }
        rows = [(_shorten_path(path), *map(format_percent, rest)) for path, *rest in listed]
        return Finding("Paths", PATH_DISTANCE.grade(distance), text).make_section(
            {"paths": data},
            TextTable([f"Path of {self.columns.event}", "Real", self.label], rows),
            render_note(
                f"All other paths count as one. Good is at most {PATH_DISTANCE.good:.0%}; poor is "
                f"over {PATH_DISTANCE.fair:.0%}."
            ),
        )

    def build_gap_section(self) -> Section | None:
        real, protected = (histories.transitions for histories in self.both)
        if real.is_empty():
            return None
        gaps = real["gap"].to_numpy(), protected["gap"].to_numpy()
        unit, factor = next(((u, f) for u, f in _UNITS if np.median(gaps[0]) * f >= 1), _UNITS[0])
        suffix, factor = (f" ({unit})", factor) if self.real.is_dated else ("", 1)
        pairs = [SamplePair(f"all gaps{suffix}", *(factor * values for values in gaps))]
        counts = real["name"].value_counts().sort("count", "name", descending=True)
        for name in counts["name"].head(_MAX_STEPS) if self.columns.event else ():
            values = (factor * t.filter(name=name)["gap"].to_numpy() for t in (real, protected))
            pairs.append(SamplePair(f"{name}{suffix}", *values))
        return build_sample_section("Gaps between events", "gaps", pairs, self.label)

    def _tabulate_cohorts(self, cohorts: list[pl.DataFrame], period: str, last: int) -> TextTable:
        rows = []
        sizes = cohorts[0].filter(age=0).top_k(_MAX_LISTED, by="people").sort("cohort")
        for cohort in sizes["cohort"]:
            real, protected = (
                compute_retention(counts.filter(cohort=cohort), last, _AGES) for counts in cohorts
            )
            start = {"month": (cohort, "M"), "week": (7 * cohort - 3, "D"), "day": (cohort, "D")}
            cells = (
                "" if np.isnan(r) else format_change(r, p, lambda value: format_percent(value, 0))
                for r, p in zip(real, protected, strict=True)
            )
            rows.append((str(np.datetime64(*start[period])), *cells))  # type: ignore[call-overload]
        return TextTable([f"Real → {self.label.lower()}", *map(str, _AGES)], rows)


def _summarize(values: Floats) -> dict[str, float]:
    values = values if len(values) else np.array([np.nan])
    median, p90 = np.quantile(values, [0.5, 0.9]).tolist()
    return {"mean": float(values.mean()), "median": median, "p90": p90}


def _shorten_path(path: str) -> str:
    events = path.split(PATH_SEPARATOR)
    rest = [f"… ({len(events)} events)"] * (len(events) > _MAX_SHOWN_EVENTS)
    return PATH_SEPARATOR.join([*events[:_MAX_SHOWN_EVENTS], *rest])
