"""A private summary: infer the segments and the outcomes, and divide the budget among figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from incrowd import progress
from incrowd.aggregation.config import SummaryConfig
from incrowd.aggregation.distinct import measure_distinct_people
from incrowd.aggregation.grouping import SegmentCells, group_by_arm, make_cells, make_grouping
from incrowd.aggregation.moments import CellSums, NoisySums
from incrowd.aggregation.outcomes import Outcome, make_number_outcome, make_outcomes
from incrowd.aggregation.people import measure_people
from incrowd.aggregation.person_sums import SumOptions
from incrowd.aggregation.quantiles import measure_quantiles
from incrowd.aggregation.ratios import measure_ratio
from incrowd.aggregation.refresh import BoundRecord, SummaryDesign
from incrowd.aggregation.rows import measure_rows
from incrowd.aggregation.table import Figures, SummaryTable, build_summary_table
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal
from incrowd.inference.columns import infer_columns
from incrowd.inference.formats import infer_formats
from incrowd.inference.noisy_counts import allocate_budget
from incrowd.inference.population import PopulationEstimate, estimate_population
from incrowd.spec.expressions import Expr
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import ColumnSchema, Schema
from incrowd.spec.views import Where

if TYPE_CHECKING:
    from incrowd.spec.reduction import Reduction

# Inference gets enough to name a category that this share of people have, within limits.
_RARE_SHARE, _MIN_SHARE, _MAX_SHARE = 1 / 150, 0.05, 0.35
_POPULATION_SHARE, _WEIGHT_CHECK_SHARE = 0.02, 0.01
# Distinct people get what brings their noise down to a cell's people over the precision, up to a
# share: without outcomes, with them in one cell, and with them in several.
_PEOPLE_PRECISION, _MAX_PEOPLE_SHARES = 600, (0.4, 0.16, 0.11)
# Relative shares of the rest. More levels of one column add less than one share each.
_COUNT_COST, _MEAN_COST, _RATIO_COST, _QUANTILE_COST = 0.5, 1.3, 1.8, 1.3


def compute_summary(
    session: PrivateSession,
    config: SummaryConfig,
    schema: Schema,
    reduction: Reduction | None = None,
    earlier: SummaryDesign | None = None,
) -> SummaryTable:
    """Spends the budget, but none on what `earlier` has chosen already."""
    design = earlier or SummaryDesign()
    if reduction:
        design, schema = _reduce_people(session, reduction, schema, design)
    population = estimate_population(session, session.budget.rho_left * _POPULATION_SHARE)
    design = _infer_columns(session, config, schema, population, design)
    kept = dict.fromkeys(earlier.encodings, earlier) if earlier else {}
    by = [
        make_grouping(design.encodings[name], config.bins, config.period, kept.get(name))
        for name in config.by
    ]
    treatment = config.treatment
    arms = group_by_arm(design.encodings[treatment], config.control or "") if treatment else None
    progress.report_progress("Measuring the segments")
    record = BoundRecord(dict(design.bounds))
    figures = _measure_figures(
        session, config, make_cells(by, arms), schema, design, population, record
    )
    table = build_summary_table(config, by, arms, figures, design.periods)
    design = replace(design, periods=table.design.periods, bounds=record.values)
    return replace(table, design=design, is_refresh=earlier is not None)


def measure_cells(
    session: PrivateSession,
    cells: SegmentCells,
    outcomes: Sequence[Outcome],
    target_noise: float | None = None,
    options: SumOptions | None = None,
) -> CellSums:
    """See `measure_rows` for `target_noise`."""
    options = options or SumOptions()
    if session.person or options.weight is not None:
        return measure_people(session, cells, outcomes, options)
    return measure_rows(session, cells, outcomes, target_noise, options.bounds)


def _reduce_people(
    session: PrivateSession, reduction: Reduction, schema: Schema, design: SummaryDesign
) -> tuple[SummaryDesign, Schema]:
    """Give `session` one row a person. The new schema declares what the SQL implies."""
    sources = reduction.list_sources(session.columns)
    unknown = [name for name in sources if name not in design.source_formats]
    formats = {**design.source_formats, **infer_formats(session, unknown, schema)}
    view, kinds = reduction.compile({name: formats[name] for name in sources}, session.person)
    session.extend_view(view)
    session.person, columns = None, dict(schema.columns)
    for name, kind in kinds.items():
        declared = ColumnSchema() if name in session.columns else schema[name]
        # A number may turn out to be whole, and text may hold personal values.
        implied = None if kind in ("number", "category") else kind
        columns[name] = replace(declared, kind=declared.kind or implied, decimal_mark=".")
    return replace(design, source_formats=formats), replace(schema, columns=columns)


def _infer_columns(
    session: PrivateSession,
    config: SummaryConfig,
    schema: Schema,
    population: PopulationEstimate,
    design: SummaryDesign,
) -> SummaryDesign:
    """A numeric outcome needs no bins: its range is estimated later, with more care for tails."""
    known = {*design.encodings, *(design.formats.keys() - config.key_columns)}
    weights = {name: 1.0 for name in config.columns if name not in known}
    formats, encodings = dict(design.formats), dict(design.encodings)
    if weights:
        rho, delta = session.budget.rho_left, session.budget.delta_left
        unbinned = weights.keys() - config.key_columns
        required = (len(weights) - len(unbinned) / 2) * (6 / (_RARE_SHARE * population.people)) ** 2
        rho = float(np.clip(required, _MIN_SHARE * rho, _MAX_SHARE * rho))
        columns = infer_columns(session, weights, schema, population, rho, delta, unbinned=unbinned)
        for name, reason in columns.dropped.items():
            hint = ' If it has numbers in only a few rows, declare kind = "number" there.'
            raise Refusal(
                f"{name!r} cannot be summarized, as it seems to be {reason}. If its values are "
                f"public, list them in a schema.{hint * (name in unbinned)}"
            )
        formats, encodings = formats | columns.formats, encodings | columns.encodings
    return replace(design, formats=_select(formats, config), encodings=_select(encodings, config))


def _select[T](by_column: Mapping[str, T], config: SummaryConfig) -> dict[str, T]:
    return {name: by_column[name] for name in config.columns if name in by_column}


def _measure_figures(
    session: PrivateSession,
    config: SummaryConfig,
    cells: SegmentCells,
    schema: Schema,
    design: SummaryDesign,
    population: PopulationEstimate,
    record: BoundRecord,
) -> Figures:
    def list_outcomes(name: str) -> list[Outcome]:
        if design.formats[name].is_ordered:
            return [make_number_outcome(name, design.formats[name], schema[name])]
        return make_outcomes(design.encodings[name], schema[name])

    def read_number(name: str, option: str) -> Outcome:
        if design.formats[name].kind not in ("integer", "number"):
            raise Refusal(f"{option} needs numbers, but {name!r} seems to hold none.")
        return list_outcomes(name)[0]

    outcomes = [outcome for name in config.means for outcome in list_outcomes(name)]
    ranked = [read_number(name, "`quantile=`") for name in config.quantiles]
    terms = [list(map(list_outcomes, (r.numerator, r.denominator))) for r in config.ratios]
    options, unweighted, people = SumOptions(None, population.people, bounds=record), 0.0, None
    if config.weights:
        weight = read_number(config.weights, "`weights=`")
        options = replace(options, weight=weight.value.clip(*weight.limits))
        unweighted = _exclude_unweighted_rows(session, weight.value, population)
    if config.counts_people and (session.person or config.weights):
        stddev = population.people / cells.size / _PEOPLE_PRECISION
        max_share = _MAX_PEOPLE_SHARES[min(cells.size, 2) if config.outcome_columns else 0]
        rho = allocate_budget(session.budget.rho_left, 1, stddev, max_share)
        people = measure_distinct_people(session.allocate(rho), cells, record)
        options = replace(options, cells_per_person=people.cells_per_person)

    # Counts of single rows need no clip, and so half the budget.
    count_cost = _COUNT_COST / (1 if session.person or config.weights else 2)
    costs = [count_cost + _MEAN_COST * len(config.means), *[_RATIO_COST] * len(terms)]
    costs += [_QUANTILE_COST * math.sqrt(len(config.levels))] * len(ranked)
    parts = (
        session.allocate(session.budget.rho_left * cost / sum(costs[index:]))
        for index, cost in enumerate(costs)
    )
    sums = measure_cells(next(parts), cells, outcomes, options=options)
    options = replace(options, has_unbounded_rows=sums.row_bound.is_unbounded)
    ratios = [
        measure_ratio(next(parts), cells, ratio.name, pair, options)
        for ratio, pair in zip(config.ratios, terms, strict=True)
    ]
    quantiles = [
        measure_quantiles(
            next(parts), cells, o, design.formats[o.column], config.levels, sums, options
        )
        for o in ranked
    ]
    return Figures(sums, people, ratios, quantiles, unweighted)


def _exclude_unweighted_rows(
    session: PrivateSession, weight: Expr, population: PopulationEstimate
) -> float:
    """Leave out the rows without a positive weight. Returns about how many, or 0 for few."""
    query = Count((Axis(weight > 0, 1),), cap=population.cap)
    rho = session.budget.rho_left * _WEIGHT_CHECK_SHARE
    [noisy] = session.measure([(query, rho)], "rows without a weight")
    session.extend_view((Where(weight > 0),))
    return NoisySums.of(noisy.values[0], noisy.sigma**2).get_significant()
