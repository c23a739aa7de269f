"""Fit the factors of a clock: of the gaps between rows, and of the calendar."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints, compute_nested_merges, compute_rank_scores
from incrowd.core.session import PrivateSession
from incrowd.spec.column_formats import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
)
from incrowd.spec.encodings import Encoding
from incrowd.spec.expressions import (
    call,
    constant,
    cut,
    field,
    lag,
    lookup,
    per_person,
    position,
)
from incrowd.synthesis.marginal.chain import Codes
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.relational import clock as clocks
from incrowd.synthesis.relational.clock import GAP, TRANSITION, Clock
from incrowd.synthesis.relational.proportional_fit import (
    ALL_ROWS,
    Grouping,
    ProportionalFit,
    Statistic,
)
from incrowd.synthesis.relational.siblings import MISSING, Cohort
from incrowd.synthesis.relational.window import PACE, PURPOSE, ClockLayout, build_steps

_CHANGE, _REMAINING, _CELL = "\0change", "\0remaining", "\0calendar cell"
_GAP_SHARE, _CONTEXT_SHARE = 0.45, 0.1  # of the budget; the calendar has the rest
_PACE_WEIGHT, _CHANGE_WEIGHT = 0.6, 0.2
_CYCLE_WEIGHTS = {"trend": 1.0, "weekday": 0.3, "hour": 0.6, "day of month": 0.3}
_MIN_CYCLES = 2  # in the window, for a cycle to be told from the trend
_MIN_GROUP_Z, _MIN_CALENDAR_Z, _BLOCK_Z = 10.0, 25.0, 6.0  # people over noise
_MAX_TRANSITIONS, _MAX_TYPE_GROUPS, _MAX_BLOCKS, _CONTEXT_GAP_GROUPS = 100, 12, 400, 5
_MAX_SMOOTH_LOGIT = 3.0
_ITERATIONS, _FINAL_ITERATIONS = 5, 10


def fit_clock(
    session: PrivateSession,
    layout: ClockLayout,
    groups: pl.DataFrame,
    cohort: Cohort,
    event: Encoding | None,
    contexts: Sequence[ChainVariable],
) -> Clock:
    """Spends at most the session's budget. `cohort` has the codes of `event` and of `contexts`."""
    return _ClockFit(session, layout, groups, cohort, event).run(contexts)


class _ClockFit:
    def __init__(
        self,
        session: PrivateSession,
        layout: ClockLayout,
        groups: pl.DataFrame,
        cohort: Cohort,
        event: Encoding | None,
    ) -> None:
        self.session, self.layout, self.groups = session, layout, groups
        self.types = Grouping.of(event.name, event.size) if event else ALL_ROWS
        type_count, calendar = self.types.size, layout.clock.calendar
        self.clock = clock = replace(
            layout.clock, event_column=event.name if event else None, type_groups=(0,) * type_count
        )
        types = cohort.codes[event.name] if event else 0 * cohort.groups
        self.cohort = cohort.add_codes(
            {
                TRANSITION: clock.number_transitions(cohort, types),
                _REMAINING: np.searchsorted(clocks.REMAINING_EDGES, cohort.remaining, "right"),
            }
        )
        self.gaps = Grouping.of(GAP, clock.gaps.size)
        stages = Grouping.of(_REMAINING, len(clocks.REMAINING_EDGES) + 1)
        paces = Grouping.of(PACE, clocks.PACE_LEVELS)
        changes = Grouping.of(_CHANGE, len(clocks.CHANGE_EDGES) + 1)
        self.pace = Statistic(stages, paces, max_logit=_MAX_SMOOTH_LOGIT, is_smooth=True)
        self.change = Statistic(ALL_ROWS, changes, max_logit=2 * _MAX_SMOOTH_LOGIT)
        self.factors: list[Statistic] = []
        self.cycles: dict[str, Statistic] = {}

        event_code = event.axis_of(field(event.name)).code if event else constant(0)
        gap, remaining = cut(field(GAP), clock.gaps.edges), per_person("count") - position() - 1
        log_gap = lookup(gap, clock.log_gaps)
        log_pace = call("log2", call("maximum", field(PACE), 1) / (remaining + 1))
        pace = call("floor", log_gap - log_pace - clocks.MIN_PACE_OCTAVE)
        cell = (
            build_steps(calendar, field(clock.encoding.name)) - calendar.origin
        ) / calendar.cell_size
        variables = {
            self.types.name: event_code,
            TRANSITION: lag(event_code) * type_count + event_code,
            GAP: gap,
            PACE: pace.clip(0, clocks.PACE_LEVELS - 1),
            _CHANGE: cut(log_gap - lag(log_gap), clocks.CHANGE_EDGES),
            _REMAINING: cut(remaining, clocks.REMAINING_EDGES),
            _CELL: call("floor", cell),
        }
        person_count = max(float(layout.start.margin.counts.sum()), 1)
        self.fit = ProportionalFit(
            session, layout.siblings, self.cohort, person_count, variables, self.simulate, PURPOSE
        )

    def run(self, contexts: Sequence[ChainVariable]) -> Clock:
        fit, rho, margin = self.fit, self.session.budget.rho_left, self.layout.gap_margin
        # The calendar's cycles come first, as they account for much of the shape of the gaps.
        cycles = self.list_cycles(rho * (1 - (_GAP_SHARE + _CONTEXT_SHARE) * bool(margin)))
        trend = cycles.pop("trend", None)
        self.measure_cycles(cycles)
        if margin:
            self.factors = [Statistic(self.group_transitions(_GAP_SHARE * rho), self.gaps)]
            fit.measure(
                {self.factors[0]: 1}, _GAP_SHARE * rho / (1 + _PACE_WEIGHT + _CHANGE_WEIGHT)
            )
            fit.run(_ITERATIONS)
            weights = {self.pace: _PACE_WEIGHT, self.change: _CHANGE_WEIGHT}
            share = sum(weights.values()) / (1 + sum(weights.values()))
            fit.measure(weights, _GAP_SHARE * rho * share)
            fit.run(_ITERATIONS)
            counts, size = margin.counts.clip(1e-9), min(_CONTEXT_GAP_GROUPS, self.gaps.size)
            merge = compute_nested_merges(counts, compute_rank_scores(counts), [size])[size]
            coarse_gaps = Grouping(GAP, merge)
            self.factors += fit.measure_contexts(contexts, coarse_gaps, _CONTEXT_SHARE * rho)
        self.measure_cycles({"trend": trend} if trend else {})
        fit.run(_FINAL_ITERATIONS)
        return self.build_clock()

    def list_cycles(self, rho: float) -> dict[str, tuple[Statistic, float]]:
        """The statistic and the ρ of the trend, and of each cycle that the window can show."""
        calendar, fit = self.clock.calendar, self.fit
        cell = calendar.cell_size * calendar.column_format.step
        days = calendar.cell_count * cell / SECONDS_PER_DAY
        is_measurable = {"trend": calendar.cell_count > 1}
        if calendar.column_format.is_temporal:
            is_measurable["weekday"] = cell <= SECONDS_PER_DAY and days > _MIN_CYCLES * 7
            is_measurable["hour"] = cell <= SECONDS_PER_HOUR and days > 1
            is_measurable["day of month"] = cell <= SECONDS_PER_DAY and days > _MIN_CYCLES * 31
        else:
            is_measurable["weekday"] = cell == 1 and calendar.cell_count > _MIN_CYCLES * 7
        weights = {name: _CYCLE_WEIGHTS[name] for name, ok in is_measurable.items() if ok}
        if not weights:
            return {}
        stddev = (sum(weights.values()) / (2 * rho)) ** 0.5
        counts = fit.estimate_rows(Statistic(ALL_ROWS, self.types))[0]
        groups = _group_rare_levels(counts, _MIN_CALENDAR_Z * stddev, _MAX_TYPE_GROUPS, 0 * counts)
        self.clock = replace(self.clock, type_groups=tuple(groups.tolist()))
        max_blocks = min(_MAX_BLOCKS, calendar.cell_count)
        if is_measurable.get("weekday") and calendar.column_format.is_temporal:
            max_blocks = min(max_blocks, math.ceil(days))
        sizes = clocks.CYCLE_SIZES | {
            "trend": int(np.clip(fit.person_count / stddev / _BLOCK_Z, 1, max_blocks))
        }
        types, cycles = Grouping(self.types.name, self.clock.type_groups), {}
        for name, weight in weights.items():
            phases = Grouping.of(_CELL, 0, calendar.compute_phases(name, sizes[name]))
            statistic = Statistic(
                types, phases, max_logit=_MAX_SMOOTH_LOGIT * (1 + (name != "trend")), is_smooth=True
            )
            cycles[name] = statistic, rho * weight / sum(weights.values())
        return cycles

    def measure_cycles(self, cycles: Mapping[str, tuple[Statistic, float]]) -> None:
        if cycles:
            self.fit.measure(dict(cycles.values()), sum(rho for _, rho in cycles.values()))
            self.cycles |= {name: statistic for name, (statistic, _) in cycles.items()}
            self.fit.run(_ITERATIONS)

    def group_transitions(self, rho: float) -> Grouping:
        """A common transition has gaps of its own. The others have those of their second type."""
        size = self.types.size
        transitions = Grouping.of(TRANSITION, size**2)
        has_gap = Grouping(GAP, (0,) * self.gaps.size)
        counts = self.fit.estimate_rows(Statistic(transitions, has_gap))[:, 0]
        min_count, types = _MIN_GROUP_Z / (2 * rho) ** 0.5, np.arange(size**2) % size
        return Grouping.of(
            TRANSITION, 0, _group_rare_levels(counts, min_count, _MAX_TRANSITIONS, types)
        )

    def simulate(self) -> Codes:
        calendar = self.clock.calendar
        steps, (gaps, paces, changes) = self.build_clock().draw(
            self.groups, self.cohort, self.session.rng
        )
        cells = ((steps - calendar.origin) // calendar.cell_size).astype(int)
        cells[cells >= calendar.cell_count] = MISSING
        return {GAP: gaps, PACE: paces, _CHANGE: changes, _CELL: cells}

    def build_clock(self) -> Clock:
        fit = self.fit
        return replace(
            self.clock,
            factors=tuple(map(fit.build_factor, self.factors)),
            pace_logits=fit.get_logits(self.pace),
            change_logits=fit.get_logits(self.change)[0],
            cycles=tuple((name, fit.get_group_logits(s)) for name, s in self.cycles.items()),
        )


def _group_rare_levels(
    counts: Floats, min_count: float, max_size: int, fallbacks: Floats | Ints
) -> Ints:
    """A group for each of the commonest levels. The others are grouped by their `fallbacks`."""
    is_common = (counts > min_count) & (np.argsort(np.argsort(-counts)) < max_size)
    keys = np.where(is_common, -1 - np.arange(len(counts)), fallbacks)
    return np.unique(keys, return_inverse=True)[1]
