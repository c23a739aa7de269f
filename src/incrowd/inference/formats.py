"""The formats of the columns that SQL reads, for a small part of the budget."""

from collections.abc import Iterable
from dataclasses import replace

from incrowd.inference.column_types import infer_types, needs_inference
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, allocate_budget
from incrowd.inference.population import count_people, require_people
from incrowd.inference.session import Session
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.schema import Schema

_COUNT_FRACTION, _MAX_FRACTION = 0.005, 0.15  # of the job's budget
_PRECISION = 80  # people per standard deviation of the noise, which dates need for their traits


def infer_formats(
    session: Session, names: Iterable[str], schema: Schema
) -> dict[str, ColumnFormat]:
    """How to read each column. An undeclared integer is read as a number, so that no rare
    fraction is rounded.
    """
    if not (weights := dict.fromkeys(names, 1.0)):
        return {}
    people = count_people(session, _COUNT_FRACTION * session.budget.rho)
    rho = allocate_budget(session.budget.rho, len(weights), people / _PRECISION, _MAX_FRACTION)
    if voter_count := sum(needs_inference(schema[name]) for name in weights):
        min_people = SIGNIFICANT_Z * (voter_count / rho) ** 0.5
        require_people(session, people, min_people, ", or declare the columns in a schema")
    return {
        name: replace(inferred.column_format, kind="number")
        if inferred.column_format.kind == "integer" and schema[name].kind is None
        else inferred.column_format
        for name, inferred in infer_types(session, weights, schema, rho).items()
    }
