"""Credit as typed figures and notes, from which the JSON, the tables and the page are made."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain, combinations, compress, pairwise
from typing import Any

import numpy as np

from incrowd.arrays import Z_95
from incrowd.attribution.credit import Credit
from incrowd.attribution.model import ConversionModel
from incrowd.blocks import TextTable
from incrowd.spec.column_formats import FIRST_SECOND, LAST_SECOND, OTHER, SECONDS_PER_DAY
from incrowd.spec.interval import Interval

Record = dict[str, Any]
CAUSALITY_NOTE = (
    "Credit from an observed log is not proof of cause: people who see more of a channel may "
    "have been likelier to convert anyway. Only an experiment settles that."
)
_MAX_CONVERTER_SHARE = 0.8
_COLLINEAR_CORRELATION = -0.9  # the correlation between the errors of two channels' effects


@dataclass(frozen=True)
class CreditRow:
    """A channel, the base, the overlap or the total."""

    name: str
    conversions: Interval
    revenue: Interval | None = None
    spend: float | None = None

    @property
    def per_spend(self) -> Interval:
        """Revenue for each unit spent; without revenue, conversions for each 1,000."""
        if not self.spend:
            return Interval()
        amount, unit = (self.revenue, 1) if self.revenue else (self.conversions, 1000)
        return Interval(*(value * unit / self.spend for value in amount))

    def to_dict(self, key: str, revenue_key: str) -> Record:
        revenue = self.revenue.to_dict(revenue_key, f"{revenue_key}_") if self.revenue else {}
        return self.conversions.to_dict(key, "" if key == "conversions" else f"{key}_") | revenue


@dataclass(frozen=True)
class MethodCredit:
    channels: list[CreditRow]  # the largest first
    base: CreditRow
    overlap: CreditRow


@dataclass(frozen=True)
class CreditTable:
    methods: Mapping[str, MethodCredit]
    total: CreditRow
    has_spend: bool
    model: Record | None
    rows_without_time: int
    conversions_without_value: int
    notes: list[str]

    @property
    def first_method(self) -> str:
        return next(iter(self.methods))

    def to_dict(self) -> Record:
        """The first method's figures at the top, and every method's under `methods`."""
        methods = {name: self._serialize_method(credit) for name, credit in self.methods.items()}
        return {
            "method": self.first_method,
            **methods[self.first_method],
            **self.total.to_dict("total_conversions", "total_revenue"),
            "methods": methods,
            "model": self.model,
            "rows_without_time": self.rows_without_time,
            "conversions_without_value": self.conversions_without_value,
            "notes": [*self.notes, CAUSALITY_NOTE],
        }

    def format_table(self, method: str) -> TextTable:
        credit, has_revenue = self.methods[method], self.total.revenue is not None
        overlap = [credit.overlap] * (credit.overlap.conversions != Interval(0, 0, 0))
        titles = ["conversions", *["revenue"] * has_revenue]
        titles += ["return on spend" if has_revenue else "per 1,000 spent"] * self.has_spend
        rows = [
            [
                row.name,
                *row.conversions.format_cells("z,.0f"),
                *(row.revenue.format_cells("z,.0f") if row.revenue else ()),
                *row.per_spend.format_cells("z,.2f") * self.has_spend,
            ]
            for row in [*credit.channels, credit.base, *overlap, self.total]
        ]
        return TextTable(["channel", *chain(*((title, "95% interval") for title in titles))], rows)

    def _serialize_method(self, credit: MethodCredit) -> Record:
        channels = []
        for row in credit.channels:
            record = {"channel": row.name} | row.to_dict("conversions", "revenue")
            if self.has_spend:
                key = "return_on_spend" if row.revenue else "conversions_per_1000"
                record |= {"spend": row.spend} | row.per_spend.to_dict(key, f"{key}_")
            channels.append(record)
        return {
            "channels": channels,
            **credit.base.to_dict("base", "base_revenue"),
            **credit.overlap.to_dict("overlap", "overlap_revenue"),
        }


def build_credit_table(credit: Credit) -> CreditTable:
    log, revenue = credit.log, credit.revenue
    return CreditTable(
        {method: _build_method_credit(credit, method) for method in credit.config.methods},
        CreditRow("(total)", credit.conversions.total, revenue.total if revenue else None),
        bool(credit.config.spend),
        _describe_model(credit, credit.model) if credit.model else None,
        log.rows_without_time,
        log.conversions_without_value,
        _list_notes(credit),
    )


def _build_method_credit(credit: Credit, method: str) -> MethodCredit:
    names = [*credit.log.channels, "(base)", "(less overlap)"]
    spend: dict[str, float] = defaultdict(float)
    for name, amount in credit.config.spend.items():
        spend[name if name in credit.log.channels else OTHER] += amount
    splits = [one.methods[method] for one in (credit.conversions, credit.revenue) if one]
    columns = [[*split.channels, split.base, split.overlap] for split in splits]
    *channels, base, overlap = map(CreditRow, names, *columns, strict=True)
    channels = [replace(row, spend=spend.get(row.name)) for row in channels]
    return MethodCredit(sorted(channels, key=lambda row: -row.conversions.estimate), base, overlap)


def _describe_model(credit: Credit, model: ConversionModel) -> Record:
    window, coefficients = model.hazard.window, model.fit.coefficients.tolist()
    ends: list[Any] = [window.start, window.end]
    if is_dated := credit.log.time_format.is_temporal:
        seconds = (min(max(end, FIRST_SECOND), LAST_SECOND) for end in ends)
        ends = [(datetime(1970, 1, 1) + timedelta(seconds=s)).isoformat() for s in seconds]
    return {
        "from": ends[0],
        "until": ends[1],
        "period": window.period / (SECONDS_PER_DAY if is_dated else 1),
        "converts_once": model.hazard.is_once,
        "intercept": coefficients[0],
        "trend": coefficients[1],
        "effects": dict(zip(credit.log.channels, model.effects.tolist(), strict=True)),
    }


def _list_notes(credit: Credit) -> list[str]:
    """What a reader must know to use the figures. Every note rests on noisy values alone."""
    log, notes = credit.log, []
    if (share := min(log.converters / log.people, 1)) > _MAX_CONVERTER_SHARE:
        notes.append(
            f"About {share:.0%} of people convert, so the log seems to hold converters only, or "
            "nearly. The model and the Markov chain need those who did not convert; without "
            "them, credit describes paths and says nothing of what a channel adds."
        )
    if log.rows_without_time:
        notes.append(
            f"About {log.rows_without_time:,} rows are left out, as their time in "
            f"{credit.config.time!r} is missing or cannot be read."
        )
    if log.conversions_without_value:
        notes.append(
            f"About {log.conversions_without_value:,} conversions are left out of revenue, as "
            f"their value in {credit.config.value!r} is missing or cannot be read."
        )
    for name, estimates in (("conversions", credit.conversions), ("revenue", credit.revenue)):
        if estimates and math.isinf(estimates.total.high):
            notes.append(
                f"Intervals for {name} are open: the largest accounts are too few to measure "
                "privately, and they count only up to a bound."
            )
    if OTHER in log.channels:
        notes.append(f"{OTHER} pools the channels that were not named.")
    if unknown := [name for name in credit.config.spend if name not in log.channels]:
        treatment = f"counts for {OTHER}" if OTHER in log.channels else "is left out"
        notes.append(f"The spend on {_join_names(unknown)} {treatment}: no such channel was found.")
    if credit.model:
        notes += _list_model_notes(credit.model, log.channels)
    return notes + _list_ties(credit)


def _list_model_notes(model: ConversionModel, channels: tuple[str, ...]) -> list[str]:
    notes = []
    if not model.fit.converged:
        notes.append("The model did not converge, so trust only its intervals. Try a larger ε.")
    if rare := list(compress(channels, ~model.is_fitted)):
        notes.append(f"The model gives no effect to {_join_names(rare)}: it saw too few touches.")
    covariance = model.effect_covariance
    for a, b in combinations(range(len(channels)), 2):
        if covariance[a, b] < _COLLINEAR_CORRELATION * np.sqrt(covariance[a, a] * covariance[b, b]):
            notes.append(
                f"{_join_names([channels[a], channels[b]])} cannot be told apart: they reach the "
                "same people at the same times, so the model cannot say which one works."
            )
    return notes


def _list_ties(credit: Credit) -> list[str]:
    """Runs of channels, in the first method's ranking, whose neighbours differ by too little."""
    split = credit.conversions.methods[credit.config.methods[0]]
    values, names = [part.estimate for part in split.channels], credit.log.channels
    order = np.argsort(values)[::-1]
    runs = [[names[order[0]]]]
    for a, b in pairwise(order):
        variance = split.covariance[a, a] + split.covariance[b, b] - 2 * split.covariance[a, b]
        if (values[a] - values[b]) ** 2 > Z_95**2 * variance:
            runs.append([])
        runs[-1].append(names[b])
    return [
        f"{_join_names(run)} cannot be told apart in rank: each is within the error of the next."
        for run in runs
        if len(run) > 1
    ]


def _join_names(names: list[str]) -> str:
    *rest, last = map(repr, names)
    return f"{', '.join(rest)} and {last}" if rest else last
