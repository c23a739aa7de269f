"""Fit the GAN to a table or a panel. In a panel, one person's history is one example."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from incrowd.arrays import Floats, project_to_total
from incrowd.errors import Refusal
from incrowd.inference.bounds import BoundedValue, estimate_tails
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import PopulationEstimate
from incrowd.inference.session import Session
from incrowd.spec.encodings import Encoding
from incrowd.spec.expressions import call, constant, field, per_person, position
from incrowd.spec.queries import Axis, Count, Examples
from incrowd.spec.schema import Schema
from incrowd.spec.views import Sort, View
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.gan.generator import GeneratorNetwork, PanelGan, TableGan
from incrowd.synthesis.gan.layers import BIAS_INPUT
from incrowd.synthesis.gan.layout import (
    ColumnFeatures,
    ExampleLayout,
    GeneratorConfig,
    build_features,
)
from incrowd.synthesis.gan.schedule import MARGINALS_SHARE, make_schedule
from incrowd.synthesis.gan.training import ExactGradients, train_generator
from incrowd.synthesis.marginal import measurements
from incrowd.synthesis.notes import Shortfall, describe_row_cap, describe_shortfalls
from incrowd.synthesis.panel.timeline import Timeline, extend_timeline_tails

DEFAULT_CONFIG = GeneratorConfig(
    dense_stages=((1, 1, 96), (3, 1, 96)),
    conv_stages=((1, 1, 4), (7, 3, 6), (3, 3, 8)),
    person_noise_size=24,
    period_noise_size=6,
    time_feature_count=4,
    gain_rate=0.5,
    max_logit=120.0,
    negative_slope=0.2,
    bias_input=BIAS_INPUT,
    stddev_floor=0.1,
)
MAX_CELLS = 50_000  # periods times the levels of all columns
MAX_UNTIMED_ROWS = 48  # of one person, where there is no time
# Products grow with the square of the number of features, so the columns share a fixed number.
_TABLE_FEATURES, _PANEL_FEATURES, _MIN_COLUMN_FEATURES = 400, 120, 2
_TARGET_WEIGHT = 1.6  # larger features draw more of the budget to a column
_LENGTHS_SHARE = 0.08
_PLAIN_BATCH_SIZE = 256
_PRESENT = Axis(constant(0), 1)  # a period with no row gets the level after this one


def fit_table_gan(context: SynthesisContext) -> TableGan:
    encodings = context.encodings
    variables = [measurements.ChainVariable.of(e, context.margins[n]) for n, e in encodings.items()]
    columns, people = _measure_columns(
        context, encodings, variables, _TABLE_FEATURES // len(encodings)
    )
    layout = ExampleLayout(columns, context.config.architecture or "dense", DEFAULT_CONFIG)
    examples = Examples(tuple(variable.axis for variable in variables))
    return TableGan(tuple(encodings.values()), _train_privately(context, layout, examples, people))


def fit_panel_gan(context: SynthesisContext, timeline: Timeline) -> PanelGan:
    if not timeline.encodings:
        raise Refusal(
            "The GAN needs a column besides `person=` and `time=`. Use `method='marginal'`."
        )
    timeline, _, shortfalls = extend_timeline_tails(context, timeline, {})
    context.notes.extend(describe_shortfalls(shortfalls))
    if timeline.period is None:
        timeline = _number_rows(context, timeline)
    encodings, view = timeline.encodings, timeline.view
    variables = [timeline.build_variable(name) for name in encodings]
    max_features = _PANEL_FEATURES // (len(encodings) + 1)
    columns, people = _measure_columns(
        context, encodings, variables, max_features, view, len(timeline.presence)
    )
    columns = tuple(
        replace(column, is_fixed=name in timeline.fixed)
        for name, column in zip(encodings, columns, strict=True)
    )
    presence = _round_balanced_presence(timeline.presence / people)
    shares = np.array([presence.mean(), 1 - presence.mean()])
    columns = (ColumnFeatures(shares, build_features(None, shares, 1)), *columns)
    layout = ExampleLayout(columns, context.config.architecture or "conv", DEFAULT_CONFIG, presence)
    examples = Examples((_PRESENT, *(v.axis for v in variables)), view, timeline.period)
    network = _train_privately(context, layout, examples, people)
    return PanelGan(timeline.columns, tuple(encodings.values()), network)


def fit_plain_gan(
    session: Session, frame: pl.DataFrame, schema: Schema, rng: np.random.Generator
) -> TableGan:
    """The same GAN with no privacy, as a baseline. `session` reads the typed `frame` exactly."""
    weights, people = dict.fromkeys(frame.columns, 1.0), frame.height
    population, budget = PopulationEstimate(people, people), session.budget
    inferred = infer_columns(session, weights, schema, population, budget.rho, budget.delta_left)
    encodings, levels, columns = tuple(inferred.encodings.values()), [], []
    max_features = max(_TABLE_FEATURES // frame.width, _MIN_COLUMN_FEATURES)
    for encoding in encodings:
        levels.append(encoding.encode(frame[encoding.name]))
        shares = np.bincount(levels[-1], minlength=encoding.size) / people
        columns.append(ColumnFeatures(shares, build_features(encoding, shares, max_features)))
    layout = ExampleLayout(tuple(columns), "dense", DEFAULT_CONFIG)
    examples = np.column_stack(levels)[:, None].astype(np.int32)
    gradients = ExactGradients(examples, _PLAIN_BATCH_SIZE, rng)
    steps = make_schedule(people, math.inf).steps
    return TableGan(encodings, train_generator(layout, gradients, steps, _PLAIN_BATCH_SIZE, rng))


def _measure_columns(
    context: SynthesisContext,
    encodings: Mapping[str, Encoding],
    variables: Sequence[measurements.ChainVariable],
    max_features: int,
    view: View = (),
    period_count: int = 1,
) -> tuple[tuple[ColumnFeatures, ...], float]:
    """Features from refined one-way marginals, which also give a better count of the people."""
    if (level_count := sum(variable.size for variable in variables)) * period_count > MAX_CELLS:
        raise Refusal(
            f"The GAN takes at most {MAX_CELLS:,} levels times periods, and this table has "
            f"{level_count:,} times {period_count:,}. Keep fewer columns, give a longer `period=`, "
            "or use `method='marginal'`."
        )
    rho = context.session.budget.rho_left * MARGINALS_SHARE / len(variables)
    requests = [(Count((variable.axis,), view), rho) for variable in variables]
    answers = zip(encodings, context.session.measure(requests, "single columns"), strict=True)
    marginals = [
        measurements.MarginalMeasurement((name,), (None,), noisy.values, noisy.sigma, 0.0)
        for name, noisy in answers
    ]
    people, columns = measurements.estimate_total(variables, marginals), []
    for (name, encoding), variable in zip(encodings.items(), variables, strict=True):
        shares = measurements.estimate_marginal(variable, marginals, people)
        features = build_features(encoding, shares, max(max_features, _MIN_COLUMN_FEATURES))
        weight = _TARGET_WEIGHT if name in context.config.targets else 1
        columns.append(ColumnFeatures(shares, weight * features))
    return tuple(columns), people


def _train_privately(
    context: SynthesisContext, layout: ExampleLayout, examples: Examples, people: float
) -> GeneratorNetwork:
    session = context.session
    schedule = make_schedule(people, session.budget.rho_left, layout.period_count)
    gradients = session.gradients(examples, schedule, "training the GAN")
    return train_generator(layout, gradients, schedule.steps, schedule.rate * people, session.rng)


def _number_rows(context: SynthesisContext, timeline: Timeline) -> Timeline:
    """Use a person's rows as periods, ordered by a hash of their values and not by the file."""
    fields = [field(name) for name in timeline.encodings]
    row_hash = sum((f.fill(-1) * (7919 + i) ** 0.5 for i, f in enumerate(fields)), constant(0))
    view = (*timeline.view, Sort((call("modulo", row_hash, 1), *fields)))
    cap = min(context.population.cap, MAX_UNTIMED_ROWS)
    lengths = Count((Axis(per_person("count").clip(1, cap) - 1, cap),))
    rho = context.session.budget.rho_left * _LENGTHS_SHARE
    [noisy] = context.session.measure([(lengths, rho)], "rows a person")
    row_count = BoundedValue(per_person("count"), is_integer=True, guess=cap)
    [tail] = estimate_tails(context.session, [row_count], rho / 2, "rows a person")
    bound = tail.evaluate_clip(cap)
    fraction = bound.excess / max(bound.excess + bound.clipped_sum, 1)
    context.notes.extend(describe_row_cap(Shortfall("", 1, fraction, bound.is_unbounded), cap))
    presence = np.cumsum(project_to_total(noisy.values, context.population.people)[::-1])[::-1]
    return replace(timeline, view=view, period=Axis(position(), cap), presence=presence)


def _round_balanced_presence(shares: Floats) -> Floats:
    """A balanced panel stays balanced, though noise scatters its periods' `shares` around 1."""
    stddev = np.diff(shares, append=shares[0]).std() / 2**0.5
    is_balanced = shares.mean() > 1 - min(float(stddev), 0.15) and shares.std() < 2 * stddev
    return np.ones(len(shares)) if is_balanced else shares.clip(1e-4, 1)
