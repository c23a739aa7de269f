"""One table with several rows a person: whether it is a panel, and else its model as a log."""

from dataclasses import replace

import numpy as np

from incrowd.arrays import Floats
from incrowd.errors import Refusal
from incrowd.inference.noisy_counts import PROBABLE_Z, SIGNIFICANT_Z, is_significant
from incrowd.inference.population import EVERYONE, PopulationEstimate
from incrowd.spec.column_formats import SECONDS_PER_HOUR
from incrowd.spec.encodings import Bins, Categories
from incrowd.spec.expressions import Expr, call, cut, field, lag, per_person, position, text, where
from incrowd.spec.queries import Axis, Count, DuplicateCount
from incrowd.spec.views import Derive, Sort, View, Where
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.notes import describe_omitted_rows, describe_totals
from incrowd.synthesis.panel.periods import MAX_PERIODS
from incrowd.synthesis.relational.fit_table import fit_child_table
from incrowd.synthesis.relational.generator import (
    ROW_COUNT,
    LogGenerator,
    draw_log_parents,
    list_people,
)
from incrowd.synthesis.relational.prepare import Ancestor, Lineage
from incrowd.synthesis.relational.siblings import Siblings, choose_trial_size

_PURPOSE = "events or panel"
_REGULARITY_SHARE, _PROGRESSION_SHARE, _UNTIMED_SHARE = 0.02, 0.015, 0.02
_GRID_SHARE = 0.02
_COUNT_WEIGHT, _STRUCTURE_WEIGHT = 1.6, 4.0  # in columns, in dividing the budget
_PILOT_PEOPLE = 100_000
_GAP_EDGES = np.r_[1, 2, 3, 3 * 1.5 ** np.arange(1, 45)].round()  # in steps
_MIN_REGULAR_FRACTION = 0.4  # of the gaps, that are one period long
_MAX_TIED_FRACTION = 0.1  # of the gaps, that are 0 in a panel with missing periods
_MIN_DENSE_FRACTION = 0.9  # of the gaps other than 0, from which ties are repeats of a period
_MAX_COVERAGE = 0.9  # of the periods, by a person, where a progression makes a panel a log
_MIN_PROGRESSION = 0.6  # of the rows, that have a value which no earlier one had


def is_panel(context: SynthesisContext) -> bool:
    """Whether an option says so, or people's rows follow one grid of periods."""
    config = context.config
    if config.history or config.period or not config.time:
        return config.history == "panel" or bool(config.period)
    time = context.encodings[config.time]
    if not (isinstance(time, Bins) and time.levels):
        return True
    step, rho = time.column_format.step, context.session.budget.rho_left
    view = (Sort((time.value,)), Derive((("gap", time.value - lag(time.value)),)))
    axis = Axis(_classify_gap(field("gap"), time), len(_GAP_EDGES) + 2)
    query = Count((axis,), (*view, Where(field("gap") >= 0)))
    [noisy] = context.session.measure([(query, _REGULARITY_SHARE * rho)], _PURPOSE)
    counts = np.where(is_significant(noisy.values, noisy.sigma, PROBABLE_Z), noisy.values, 0)
    span = (time.bounds[1] - time.bounds[0]) / step
    if (
        counts.sum() < 2 * SIGNIFICANT_Z * noisy.sigma
        and noisy.values.sum() < SIGNIFICANT_Z * noisy.sigma * axis.size**0.5
    ):
        return span < MAX_PERIODS  # hardly anyone has two rows
    period = _find_period(counts, float(max(noisy.values.sum(), counts.sum())))
    if period is None or span / period > MAX_PERIODS:
        return False
    if period > 1 and _has_many_times(context, time, span / period + 1, _GRID_SHARE * rho):
        return False
    rows_per_person = context.population.rows / context.population.people
    is_partial = rows_per_person < _MAX_COVERAGE * (span / period + 1)
    return not (is_partial and _detect_progression(context, view, rho))


def _classify_gap(gap: Expr, time: Bins) -> Expr:
    """0 for a tie, then a level for each of _GAP_EDGES, then one for a gap that is off any grid."""
    level = cut(gap / time.column_format.step + 0.5, _GAP_EDGES)
    if not time.column_format.is_temporal:
        return level
    unit = where(gap > SECONDS_PER_HOUR, SECONDS_PER_HOUR, where(gap > 60, 60, 1))
    return where(call("modulo", gap, unit) > 0, len(_GAP_EDGES) + 1, level)


def _find_period(counts: Floats, total: float) -> float | None:
    """In steps: the shortest gap, if it is common and few rows are tied."""
    ties, gaps = counts[0], counts[1:-1]
    if not gaps.any():
        return None
    level = int(np.argmax(gaps))
    regular, is_shortest = gaps[level], gaps[:level].sum() < _MAX_TIED_FRACTION * gaps[level]
    is_dense = regular > _MIN_DENSE_FRACTION * (total - ties)
    has_gaps = regular > _MIN_REGULAR_FRACTION * total and ties < _MAX_TIED_FRACTION * total
    return float(_GAP_EDGES[level]) if is_shortest and (is_dense or has_gaps) else None


def _has_many_times(context: SynthesisContext, time: Bins, period_count: float, rho: float) -> bool:
    """Whether regular gaps start from people's own dates, as a subscription's payments do."""
    [noisy] = context.session.measure([(DuplicateCount(text(time.name)), rho)], _PURPOSE)
    return is_significant(float(noisy.values[0]) - 2 * period_count, noisy.sigma, PROBABLE_Z)


def _detect_progression(context: SynthesisContext, view: View, rho: float) -> bool:
    """Whether a category keeps taking values that are new to the person, as in a funnel."""
    categories = [e for e in context.encodings.values() if isinstance(e, Categories) and e.size > 2]
    requests = []
    for encoding in categories:
        is_new = Derive((("is new", position() < 1),), within=(encoding.axis.code,))
        query = Count((Axis(field("is new"), 2),), (*view, is_new, Where(position() > 0)))
        requests.append((query, _PROGRESSION_SHARE * rho / len(categories)))
    answers = context.session.measure(requests, _PURPOSE)
    return any(noisy.values[1] > _MIN_PROGRESSION * noisy.values.sum() for noisy in answers)


def fit_log(context: SynthesisContext) -> tuple[LogGenerator, int]:
    """Spends the rest of the budget. Also returns the number of rows to release."""
    session, population = context.session, context.population
    view: View = ()
    if name := context.config.time:
        time = context.encodings[name]
        if not (isinstance(time, Bins) and time.levels):
            raise Refusal(
                f"`history='events'` needs numbers or dates, but the `time=` column {name!r} does "
                "not seem to hold any."
            )
        view = (Where(time.value > -np.inf),)
        if time.has_missing:
            population = _count_timed_rows(context, time)
    siblings = Siblings((*view, Derive(((ROW_COUNT, per_person("count")),))))
    share = _COUNT_WEIGHT / (_COUNT_WEIGHT + _STRUCTURE_WEIGHT + len(context.encodings))
    root = replace(
        context,
        session=session.allocate(share * session.budget.rho_left),
        encodings={},
        margins={},
        population=population,
    )
    counts = {ROW_COUNT: field(ROW_COUNT)}
    people = fit_child_table(root, Lineage(list_people(1), siblings, counts=counts, min_count=1))
    sizes = people.encodings[ROW_COUNT]
    assert isinstance(sizes, Bins)
    pilot = draw_log_parents(people.model, _PILOT_PEOPLE, session.rng)
    rows_per_person = float(pilot[ROW_COUNT].to_numpy().mean())

    trial_size = choose_trial_size(population.people, rows_per_person)
    parents = draw_log_parents(people.model, trial_size, session.rng)
    lineage = Lineage(parents, siblings, {ROW_COUNT: Ancestor(sizes, field(ROW_COUNT))}, ROW_COUNT)
    rows = fit_child_table(replace(context, population=population), lineage)
    shortfalls, encodings = people.shortfalls + rows.shortfalls, rows.encodings
    amounts = {name: e for name, e in encodings.items() if name != context.config.time}
    context.notes.extend(describe_totals(shortfalls, amounts, sizes))
    person = session.person or ""
    columns = tuple(name for name in session.columns if name in (*encodings, person))
    generator = LogGenerator(columns, person, people.model, rows.model, rows_per_person)
    return generator, max(round(round(population.people) * rows_per_person), 1)


def _count_timed_rows(context: SynthesisContext, time: Bins) -> PopulationEstimate:
    """The population without the rows that have no time, about which it adds a note."""
    is_missing, cap = call("is_missing", time.value), context.population.cap
    queries = Count((Axis(is_missing, 2),), (), cap), Count((EVERYONE,), (Where(is_missing < 1),))
    rho = _UNTIMED_SHARE * context.session.budget.rho_left / len(queries)
    rows, people = context.session.measure([(query, rho) for query in queries], "rows left out")
    timed, untimed = rows.values.clip(1)
    reason = f"their {time.name!r} is missing or unreadable"
    context.notes.append(describe_omitted_rows(untimed, timed + untimed, reason))
    return PopulationEstimate(max(float(people.values[0]), 1), timed, cap)
