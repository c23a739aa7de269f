"""Schema inference where people have several rows, and a column has values in few of them.

A person's weight is spread over their rows, so an amount that only purchases have would get a small
part of it. Such a column is inferred from the rows that have a value.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from incrowd.core.session import PrivateSession
from incrowd.inference.columns import InferredColumns, infer_columns
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.inference.population import EVERYONE, PopulationEstimate
from incrowd.spec.column_formats import FORMS
from incrowd.spec.expressions import Expr, form, per_person
from incrowd.spec.queries import Count, Stack, Sum
from incrowd.spec.schema import Schema
from incrowd.spec.views import Where

_PURPOSE = "columns with few values"
_SCREEN_SHARE, _PEOPLE_SHARE = 0.04, 0.03  # of the budget; and of a sparse column's part of it
_MAX_SPARSE_FRACTION, _MIN_GAIN = 0.4, 1.5  # of the weight; and people with values over that weight
_MASS_ERROR = 0.1  # relative, of the weight of the rows that have a value
_SUFFICIENT_Z, _MIN_Z = 1000.0, 20.0  # weight, and people with values, over a column's noise


def infer_row_columns(
    session: PrivateSession,
    weights: Mapping[str, float],
    schema: Schema,
    population: PopulationEstimate,
    rho: float,
    delta: float,
    time: str | None = None,
    extra_rho: float = 0.0,
) -> InferredColumns:
    """As `infer_columns`."""
    session, names = session.allocate(rho + extra_rho), [n for n in weights if n != time]
    sparse = _find_sparse_columns(session, names, population.people, rho) if session.person else {}
    rho -= session.budget.rho - session.budget.rho_left
    total_weight = sum(weights.values())

    def infer_part(
        session: PrivateSession, names: Collection[str], schema: Schema, people: PopulationEstimate
    ) -> InferredColumns:
        part = {name: weights[name] for name in names}
        share = sum(part.values()) / total_weight
        return infer_columns(
            session,
            part,
            schema,
            people,
            share * rho,
            share * delta,
            time,
            extra_rho=share * extra_rho,
        )

    dense = [name for name in weights if name not in sparse]
    result = infer_part(session, dense, schema, population) if dense else InferredColumns()
    for name, (mass, people) in sparse.items():
        complete = replace(schema, columns={name: replace(schema[name], missing=False)})
        filtered = session.with_view((Where(_has_value(name)),))
        inferred = infer_part(filtered, [name], complete, PopulationEstimate(people, people))
        if name in inferred.encodings:
            _add_missing_level(inferred, name, mass, population.people)
        for key, values in vars(inferred).items():
            vars(result)[key] |= values
    result.encodings = {n: result.encodings[n] for n in weights if n in result.encodings}
    return result


def _has_value(name: str) -> Expr:
    return form(name) > FORMS.index("missing")


def _find_sparse_columns(
    session: PrivateSession, names: list[str], person_count: float, rho: float
) -> dict[str, tuple[float, float]]:
    """For each, the weight of the rows that have a value, and the people who have any."""
    if not names:
        return {}
    vector = Stack(tuple(_has_value(name) / per_person("count") for name in names))
    query = Sum(vector, len(names) ** 0.5)
    [noisy] = session.measure([(query, _SCREEN_SHARE * rho)], _PURPOSE)
    stddev = (len(names) / (2 * rho)) ** 0.5
    max_weight = min(_MAX_SPARSE_FRACTION * person_count, _SUFFICIENT_Z * stddev)
    masses = {
        n: max(x, noisy.sigma / 2)
        for n, x in zip(names, noisy.values, strict=True)
        if x < max_weight
    }
    queries = [Count((EVERYONE,), (Where(_has_value(name)),)) for name in masses]
    answers = session.measure(
        [(query, _PEOPLE_SHARE * rho / len(names)) for query in queries], _PURPOSE
    )
    return {
        name: (float(mass), people)
        for (name, mass), count in zip(masses.items(), answers, strict=True)
        if (people := float(count.values[0])) > max(_MIN_GAIN * mass, _MIN_Z * stddev + count.sigma)
    }


def _add_missing_level(
    inferred: InferredColumns, name: str, mass: float, person_count: float
) -> None:
    """The margin's shape is precise, but its total is only as precise as `mass`."""
    encoding, margin = inferred.encodings[name], inferred.margins[name]
    size = encoding.size - encoding.has_missing
    scale = mass / max(float(margin.counts[:size].sum()), 1)
    counts = margin.counts[:size] * scale
    variances = margin.variances[:size] * scale**2 + (_MASS_ERROR * counts) ** 2
    inferred.encodings[name] = replace(encoding, has_missing=True)
    inferred.margins[name] = OneWayMarginal(
        np.r_[counts, person_count - mass], np.r_[variances, variances.sum() + mass]
    )
    if name in inferred.other_fractions:
        inferred.other_fractions[name] *= mass / person_count
