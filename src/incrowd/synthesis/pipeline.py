"""From a session to a generator: the private part of `share`, which evaluation also reruns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal, UserError, require_choice, require_companions
from incrowd.inference.population import estimate_population
from incrowd.regression.model import Model
from incrowd.spec.column_formats import PANEL_PERIODS, ColumnFormat
from incrowd.spec.encodings import Categories
from incrowd.spec.formula import Formula
from incrowd.spec.rules import Rules, read_rules
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import Generator, RelationSummary, SynthesisConfig, SynthesisContext
from incrowd.synthesis.gan import check_gan, fit_gan
from incrowd.synthesis.heavy_tails import extend_table_tails
from incrowd.synthesis.means import calibrate_table_means
from incrowd.synthesis.postprocessing.calibration import (
    CalibratedGenerator,
    fit_calibration,
    validate_calibration,
)
from incrowd.synthesis.postprocessing.constraints import enforce_rules
from incrowd.synthesis.postprocessing.entropy_balancing import EntropyBalancedGenerator
from incrowd.synthesis.postprocessing.experiment import measure_experiment, validate_experiment
from incrowd.synthesis.relational.sparse import infer_row_columns
from incrowd.synthesis.relations.discovery import discover_relations

METHODS, HISTORIES = ("marginal", "gan"), ("events", "panel")
POPULATION_SHARE = 0.01
_ONE_WAY_SIGNALS, _ONE_WAY_SCALES = (120, 400), (1.0, 0.68)
_MAX_SHARE_WITH_TARGETS = 0.48  # for inference, so that a small table can still predict them
_RESERVE_SHARE = 0.2  # at most, for the categories and codes that inference would otherwise lose
# How much more of the inference budget a column gets when an option, or the model, names it.
_NAMED_WEIGHT, _TERM_WEIGHT = 3.0, 2.0


@dataclass(frozen=True)
class Synthesis[G = Generator]:
    """A fitted generator and what is known about it: public and noisy values, and no session."""

    generator: G
    rows: int  # a noisy count of the real ones
    people: float
    config: SynthesisConfig
    schema: Schema
    source_columns: tuple[str, ...]
    columns: tuple[str, ...]
    column_formats: Mapping[str, ColumnFormat]
    dropped: Mapping[str, str]  # with the reason
    constant_columns: tuple[str, ...]
    other_fractions: Mapping[str, float]  # of rows whose category was too rare to be named
    estimates: Mapping[str, Any]  # private coefficients and lifts, as plain data
    model: Model | None
    notes: tuple[str, ...]
    is_private: bool
    relations: tuple[RelationSummary, ...] = ()
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of each category


def validate_config(
    config: SynthesisConfig, schema: Schema, person: str | None
) -> tuple[Rules, Formula | None]:
    """Refuse, before any privacy is spent, whatever needs no rows to be refused."""
    require_choice(config.method, METHODS, "`method=`")
    require_companions(
        (config.time, "`time=`", person, "`person=`"),
        (config.period, "`period=`", config.time, "`time=`"),
        (config.history, "`history=`", config.time, "`time=`"),
        (config.architecture, "`architecture=`", config.method == "gan", "`method='gan'`"),
    )
    if config.period:
        require_choice(config.period, PANEL_PERIODS, "`period=`")
    if config.history:
        require_choice(config.history, HISTORIES, "`history=`")
    if config.history == "events" and (config.period or config.method == "gan"):
        raise UserError(
            "`history='events'` keeps each row's own time, so it cannot be combined with "
            "`period=` or `method='gan'`, which make a panel."
        )
    if not config.columns:
        raise UserError("No column is left to share. Drop fewer, or keep more.")
    for name in _list_named_columns(config):
        if name not in config.columns or schema[name].kind == "identifier":
            raise UserError(f"An option needs the column {name!r}, so it cannot be left out.")
    if config.method == "gan":
        check_gan(config)
    validate_experiment(config, schema)
    formula = validate_calibration(config, config.columns, person, schema)
    modelled = (*_list_named_columns(config), *(formula.columns if formula else ()))
    return read_rules(schema, config.columns, modelled, config.left_out), formula


def compute_inference_share(columns: int, open_columns: int, people: float, rho: float) -> float:
    """Single columns come first where people are few, and cost little where they are many."""
    signal = people * (2 * rho / columns) ** 0.5
    return float(np.clip(1.05 / signal ** (1 / 3) * (1 + 0.7 * open_columns / columns), 0.05, 0.42))


def _compute_one_way_scale(config: SynthesisConfig, people: float, rho: float) -> float:
    """Targets take a part of the budget of single columns, unless those are barely measurable."""
    signal = people * (2 * rho / len(config.columns)) ** 0.5
    return float(np.interp(signal, _ONE_WAY_SIGNALS, _ONE_WAY_SCALES)) if config.targets else 1.0


def synthesize(session: PrivateSession, config: SynthesisConfig, schema: Schema) -> Synthesis:
    """Spends the whole budget."""
    rules, formula = validate_config(config, schema, session.person)
    budget, named = session.budget, _list_named_columns(config)
    population = estimate_population(session, POPULATION_SHARE * budget.rho)
    priorities = dict.fromkeys(formula.columns if formula else (), _TERM_WEIGHT)
    priorities |= dict.fromkeys(named, _NAMED_WEIGHT)
    weights = {n: priorities.get(n, 1.0) for n in config.columns if n not in rules.derived}
    open_columns = sum(schema[name].kind is None for name in weights)
    rho = budget.rho * compute_inference_share(
        len(weights), open_columns, population.people, budget.rho
    )
    scale = _compute_one_way_scale(config, population.people, budget.rho)
    if config.targets:
        rho = min(scale * rho, _MAX_SHARE_WITH_TARGETS * budget.rho)
    inferred = infer_row_columns(
        session,
        weights,
        schema,
        population,
        rho,
        budget.delta_left,
        config.time,
        extra_rho=scale * _RESERVE_SHARE * budget.rho,
    )
    _require_kept(named, inferred.dropped, len(inferred.encodings))
    context = SynthesisContext(
        session, config, schema, population, inferred.encodings, inferred.margins
    )

    estimates: dict[str, Any] = {}
    experiment = measure_experiment(context) if config.treatment else None
    calibration = fit_calibration(context, formula) if formula else None
    generator, rows, column_formats = _fit_generator(context, rules)
    if calibration:
        generator = CalibratedGenerator(generator, calibration)
        estimates["model"] = calibration.to_dict()
    generator = enforce_rules(generator, rules, context)
    if experiment:
        generator = EntropyBalancedGenerator(generator, experiment.treatment, experiment.targets)
        estimates["lifts"] = experiment.lifts

    lost = rules.derived.keys() - rules.within(inferred.encodings).derived.keys()
    dropped = inferred.dropped | dict.fromkeys(
        sorted(lost), "derived from a column that was left out"
    )
    expected = [name for name in session.columns if name in (session.person, *config.columns)]
    columns = dict.fromkeys([*expected, *rules.derived])
    kept = tuple(name for name in columns if name not in dropped)
    return Synthesis(
        generator,
        rows,
        population.people,
        config,
        schema,
        session.columns,
        kept,
        column_formats,
        dropped,
        tuple(name for name, encoding in inferred.encodings.items() if encoding.is_constant),
        inferred.other_fractions,
        estimates,
        calibration.model if calibration else None,
        tuple(context.notes),
        isinstance(session, PrivateSession),
        tuple(context.relations),
        {n: e.labels for n, e in inferred.encodings.items() if isinstance(e, Categories)},
    )


def _list_named_columns(config: SynthesisConfig) -> tuple[str, ...]:
    return (*config.targets, *filter(None, (config.treatment, config.time)))


def _require_kept(named: tuple[str, ...], dropped: Mapping[str, str], kept: int) -> None:
    hint = "Declare its kind or its values in a schema, or use a larger `epsilon=`."
    for name in named:
        if name in dropped:
            raise Refusal(f"An option needs {name!r}, which looks like {dropped[name]}. {hint}")
    if not kept:
        raise Refusal(f"Every column looks like an identifier or free text. {hint}")


def _fit_generator(
    context: SynthesisContext, rules: Rules
) -> tuple[Generator, int, dict[str, ColumnFormat]]:
    """The generator, its usual number of rows, and how its columns are written."""
    column_formats = {name: encoding.column_format for name, encoding in context.encodings.items()}
    rows, is_gan = round(context.population.rows), context.config.method == "gan"
    # The imports wait until here, as each method needs libraries that the others do not.
    if context.session.person is None:
        from incrowd.synthesis.marginal.generator import fit_table

        found = discover_relations(calibrate_table_means(extend_table_tails(context)))
        if is_gan:
            return found.wrap_generator(fit_gan(found.context)), rows, column_formats
        table, row_count = fit_table(found.context, rules.linked)
        return found.wrap_generator(table), round(row_count), column_formats
    from incrowd.synthesis.panel.fit import fit_panel
    from incrowd.synthesis.panel.timeline import build_timeline
    from incrowd.synthesis.relational.fit_log import fit_log, is_panel

    if not is_gan and not is_panel(context):
        return *fit_log(context), column_formats
    timeline = build_timeline(context)
    if timeline.columns.time and timeline.columns.column_format:
        column_formats[timeline.columns.time] = timeline.columns.column_format
        rows = round(timeline.presence.sum())
    if is_gan:
        return fit_gan(context, timeline), rows, column_formats
    panel, people = fit_panel(context, timeline)
    return panel, round(round(people) * panel.rows_per_person), column_formats
