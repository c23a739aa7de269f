"""Fit a panel: one chain for the distribution of a row, then the dependence between rows."""

from dataclasses import replace

import numpy as np

from incrowd import progress
from incrowd.arrays import Floats, compute_nested_merges
from incrowd.core.session import PrivateSession
from incrowd.inference.bins import make_bins
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import call, lookup, per_person
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import ColumnSchema
from incrowd.spec.views import View
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.heavy_tails import BinnedColumn
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.marginal.mechanism import MarginalConfig, learn_chain
from incrowd.synthesis.notes import describe_totals
from incrowd.synthesis.panel import generator as panel
from incrowd.synthesis.panel.generator import FIRST, MAX_SPREAD, ROWS, SPREAD, PanelGenerator
from incrowd.synthesis.panel.timeline import PERIOD, Timeline, extend_timeline_tails
from incrowd.synthesis.panel.trends import add_trends
from incrowd.synthesis.relational.differences import DifferencedColumn, difference_slow_columns
from incrowd.synthesis.relational.dynamics import build_varying_columns, fit_process
from incrowd.synthesis.relational.latent import LatentProcess
from incrowd.synthesis.relational.siblings import MIN_COUNT_SKEW, Siblings

# Shares of the budget that the timeline and the tails leave; the chain has the rest.
_TRAITS_SHARE, _GROUPS_SHARE, _TRENDS_SHARE, _PROCESS_SHARE = 0.1, 0.02, 0.16, 0.28
_MAX_PERIOD_GROUPS = 12
_PROCESS_ROWS, _PROCESS_PEOPLE = 50_000, 1_500  # the least that the latent process is fitted on
_TRIAL_PEOPLE, _LOGIT_ROUNDS = 20_000, 10


def fit_panel(context: SynthesisContext, timeline: Timeline) -> tuple[PanelGenerator, float]:
    """Spends the rest of the budget. Also returns the best estimate of the number of people."""
    session, period = context.session, timeline.period
    assert period is not None
    traits = _measure_traits(
        session, timeline.view, period, _TRAITS_SHARE * session.budget.rho_left
    )
    timeline, extended, shortfalls = extend_timeline_tails(context, timeline, {ROWS: traits[ROWS]})
    traits |= extended
    released = timeline.encodings
    timeline, differenced = _difference_columns(session, timeline)
    rho = session.budget.rho_left / (1 - _TRAITS_SHARE)
    variables = {name: timeline.build_variable(name) for name in timeline.encodings}
    fixed = [
        ChainVariable(name, trait.bins.axis_of(trait.value), trait.bins.size, trait.margin)
        for name, trait in traits.items()
    ]
    fixed += map(variables.pop, timeline.fixed)
    linked = [(ROWS, name) for name in variables]
    period_groups, period_stage = (0,) * period.size, []
    # Numbers get trends of their own, so only categories depend on the group of periods.
    if any(not variable.ordered for variable in variables.values()):
        size, presence = min(period.size, _MAX_PERIOD_GROUPS), timeline.presence
        period_groups = compute_nested_merges(presence, np.cumsum(presence), [size])[size]
        axis = Axis(lookup(period.code, period_groups), size)
        [noisy] = session.measure([(Count((axis,), timeline.view), _GROUPS_SHARE * rho)], "periods")
        margin = OneWayMarginal(noisy.values, np.full(size, noisy.sigma**2))
        period_stage = [ChainVariable(PERIOD, axis, size, margin)]
    targets = {name: [variables.pop(name)] for name in context.config.targets if name in variables}
    stages = [fixed, period_stage, list(variables.values()), *targets.values()]
    dynamics_share = (_PROCESS_SHARE + _TRENDS_SHARE) * bool(linked)
    chain_share = 1 - _TRAITS_SHARE - _GROUPS_SHARE * len(period_stage) - dynamics_share
    config = MarginalConfig(stages, list(targets), (), linked, timeline.view)
    model = learn_chain(session, config, chain_share * rho)

    progress.report_progress("Measuring how histories unfold")
    lengths, signal = traits[ROWS].bins.means, model.rows * (2 * rho) ** 0.5
    links = model.links[len(fixed) + len(period_stage) :]
    varying = build_varying_columns(timeline.encodings, links, model.shares, signal, differenced)
    long_history = float(lengths[np.searchsorted(np.cumsum(model.shares[ROWS])[:-1], 0.95)])
    generator = PanelGenerator(
        timeline.columns,
        model.links[: len(fixed)],
        tuple(timeline.encodings[name] for name in timeline.fixed),
        tuple(trait.bins for trait in traits.values()),
        float(lengths @ model.shares[ROWS]),
        np.zeros(0),
        period_groups,
        add_trends(session.allocate(_TRENDS_SHARE * rho), timeline, varying, long_history),
        LatentProcess.make_empty(),
        differenced,
    )
    generator = _fit_period_logits(generator, timeline.presence, session.rng)
    row_count = int(max(_PROCESS_ROWS, _PROCESS_PEOPLE * min(generator.rows_per_person, 60)))
    *_, cohort = generator.draw_cohort(row_count, session.rng)
    dynamics = fit_process(session, Siblings(timeline.view), generator.varying, cohort, model.rows)
    generator = replace(generator, varying=dynamics.columns, process=dynamics.process)
    shortfalls += dynamics.shortfalls
    context.notes.extend(describe_totals(shortfalls, released, traits[ROWS].bins))
    return generator, model.rows


def _difference_columns(
    session: PrivateSession, timeline: Timeline
) -> tuple[Timeline, tuple[DifferencedColumn, ...]]:
    varying = {name: e for name, e in timeline.encodings.items() if name not in timeline.fixed}
    slow = difference_slow_columns(session, Siblings(timeline.view), varying, timeline.margins)
    return replace(
        timeline,
        view=slow.siblings.view,
        encodings={**timeline.encodings, **slow.encodings},
        margins={**timeline.margins, **slow.margins},
        fixed=(*timeline.fixed, *(column.first_name for column in slow.columns)),
    ), slow.columns


def _measure_traits(
    session: PrivateSession, view: View, period: Axis, rho: float
) -> dict[str, BinnedColumn]:
    rows, first, last = (
        per_person("count"),
        per_person("min", period.code),
        per_person("max", period.code),
    )
    gaps, max_gaps = last - first + 1 - rows, first * -1 + period.size - rows
    spread = call("floor", gaps * -MAX_SPREAD / call("maximum", max_gaps, 1)) * -1
    configs = {
        ROWS: HistogramConfig(rows, 1, 1, period.size, weight=2),
        FIRST: HistogramConfig(first, 1, 0, period.size - 1),
        SPREAD: HistogramConfig(spread, 1, 0, MAX_SPREAD, weight=0.5),
    }
    traits = {}
    for name, counts in measure_histograms(session, configs, rho, view).items():
        if name == FIRST:  # someone starts in period 0, or it would not have been selected
            counts = replace(counts, lows=np.r_[0, counts.lows[1:]])
        bins, margin = make_bins(name, ColumnFormat("integer"), counts, ColumnSchema(missing=False))
        traits[name] = BinnedColumn(
            bins, margin, configs[name].value, 0, period.size, MIN_COUNT_SKEW
        )
    return traits


def _fit_period_logits(
    generator: PanelGenerator, presence: Floats, rng: np.random.Generator
) -> PanelGenerator:
    """Proportional fitting of each period's share of the rows to `presence`."""
    traits, logits = generator.draw_people(_TRIAL_PEOPLE, rng)[1], np.zeros(len(presence))
    for _ in range(_LOGIT_ROUNDS if traits[SPREAD].any() else 0):
        counts = (
            np.bincount(panel.assign_periods(traits, logits, rng)[1], minlength=len(logits)) + 1
        )
        logits = (logits + np.log(presence / presence.sum() * counts.sum() / counts)).clip(-5, 5)
    return replace(generator, period_logits=logits)
