"""A table read exactly, with no privacy: for masks, evaluation and internal reports."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np
import polars as pl

from incrowd.arrays import merge_levels
from incrowd.core.backends.base import Backend
from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import DEFAULT_DELTA, EPSILON_RANGE, Budget
from incrowd.core.registry import compute_sensitivity
from incrowd.core.session import Measurement
from incrowd.inference.column_types import TypeInference, infer_types
from incrowd.inference.identifiers import are_distinct, is_named_identifier, is_serial_range
from incrowd.io import cells
from incrowd.io.table import Table
from incrowd.spec.column_formats import MISSING_WORDS, ColumnFormat
from incrowd.spec.labels import NOT_ALWAYS_MISSING, find_literals, is_mixed_scale, is_personal
from incrowd.spec.names import is_identifier_name, may_be_identifier_name
from incrowd.spec.queries import Count, PartitionSelection, Query
from incrowd.spec.schema import ColumnSchema, Schema
from incrowd.spec.values import to_typed_series

_FEW_VALUES, _MIN_UNIQUE_VALUES = 50, 10  # with no more, even distinct ones identify nobody
_MAX_LABELS = 1000  # the commonest, which stand for the column


class ExactSession:
    """`inference.session.Session` without noise or a ledger. Its answers are never released.

    Contribution bounds apply as in a private session. `budget` is the largest that there is, and
    is never charged. A measurement's `sigma` is negligible but positive, so that it can divide.
    """

    def __init__(self, backend: Backend) -> None:
        self.columns, self.person, self._backend = backend.columns, backend.person, backend
        self.budget: Budget = Budget(EPSILON_RANGE[1], DEFAULT_DELTA)
        self.rng = np.random.default_rng(0)

    def allocate(self, rho: float) -> Self:
        return self

    def for_table(self, table: str, columns: Sequence[str] = ()) -> Self:
        return type(self)(self._backend.for_table(table, columns))

    def measure(self, requests: Sequence[tuple[Query, float]], purpose: str) -> list[Measurement]:
        queries = [query.unmerged if isinstance(query, Count) else query for query, _ in requests]
        totals: list[Any] = self._backend.aggregate(queries) if queries else []
        measurements = []
        for (query, _), total in zip(requests, totals, strict=True):
            unit = compute_sensitivity(query).unit
            if isinstance(query, Count):
                total = merge_levels(total, query.merges)
            measurements.append(Measurement(total * unit, unit / 1000))
        return measurements

    def keys(
        self, requests: Sequence[tuple[PartitionSelection, float, float]], purpose: str
    ) -> list[dict[str, float]]:
        """Each text's number of people. A backend omits the texts of only one person."""
        queries = [query for query, _, _ in requests]
        totals: list[Any] = self._backend.aggregate(queries) if queries else []
        return [dict(people.sort("key").iter_rows()) for people in totals]


def infer_typed_frame(
    frame: pl.DataFrame, schema: Schema
) -> tuple[pl.DataFrame, dict[str, ColumnFormat]]:
    column_formats = infer_exact_formats(Table.of(frame), schema)
    return parse_frame(frame, column_formats), column_formats


def infer_exact_formats(
    table: Table, schema: Schema, guess: bool = False
) -> dict[str, ColumnFormat]:
    """How to read each column, by the same vote as a private job's but without its noise.

    An ambiguous column is refused, unless `guess` accepts its likelier format.
    """
    with closing(LocalBackend(table)) as backend:
        session, weights = ExactSession(backend), dict.fromkeys(table.columns, 1.0)
        types = infer_types(session, weights, schema, session.budget.rho, guess)
    return {name: _refine_format(table, name, types[name], schema[name]) for name in types}


def parse_frame(frame: pl.DataFrame, column_formats: Mapping[str, ColumnFormat]) -> pl.DataFrame:
    """The columns that `column_formats` names, parsed with those formats."""
    return pl.DataFrame(
        [
            _parse_column(frame[name], column_format)
            for name, column_format in column_formats.items()
        ]
    )


def find_identifiers(frame: pl.DataFrame, weight: float = 1.0) -> list[str]:
    """The typed columns that name people, or hold free text. A row stands for `weight` rows."""
    return [column.name for column in frame if _is_identifier(column.drop_nulls(), weight)]


def _refine_format(
    table: Table, name: str, inferred: TypeInference, declared: ColumnSchema
) -> ColumnFormat:
    """The inferred format, with what a private job would learn from selecting labels."""
    column_format = inferred.column_format
    if declared.values:
        literals = tuple(word for word in MISSING_WORDS if word in declared.values)
        return replace(column_format, literals=literals)
    if not inferred.has_text:
        return column_format
    column = pl.concat(batch[name] for batch in table.batches())
    if column_format.is_ordered:
        texts = cells.parse_texts(column)
        is_scale = is_mixed_scale(*_count_labels(texts), texts.count())
        return ColumnFormat("category") if is_scale else column_format
    if column.dtype != pl.String or not column.str.contains_any([*NOT_ALWAYS_MISSING]).any():
        return column_format
    labels = cells.parse_texts(_count_labels(column)[0]).drop_nulls()
    return replace(column_format, literals=find_literals(name, labels))


def _count_labels(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    counts = column.drop_nulls().alias("label").value_counts()
    commonest = counts.top_k(_MAX_LABELS, by=["count", "label"])
    return commonest["label"].cast(pl.String), commonest["count"]


def _parse_column(column: pl.Series, column_format: ColumnFormat) -> pl.Series:
    if column_format.kind == "integer":
        return cells.parse_integers(column, column_format)
    if column_format.is_ordered:
        return to_typed_series(
            column.name, cells.parse_numbers(column, column_format), column_format
        )
    texts = cells.parse_texts(column, column_format.literals).alias(column.name)
    if column_format.kind == "boolean":
        return texts.replace_strict({"true": True, "false": False}, default=None)
    return texts


def _is_identifier(column: pl.Series, weight: float) -> bool:
    if is_identifier_name(column.name):
        return True
    if column.dtype != pl.String and not column.dtype.is_integer():
        return False
    distinct = column.n_unique()
    is_varied = distinct > min(_FEW_VALUES, max(len(column) - 1, _MIN_UNIQUE_VALUES))
    if column.dtype == pl.String:
        is_wide = distinct > len(column) / 2 or may_be_identifier_name(column.name)
        return (is_varied and is_wide) or is_personal(column.name, *_count_labels(column))
    if not distinct:
        return False
    low, high = float(column.to_numpy().min()), float(column.to_numpy().max())
    # Without many values, only the rule for phone numbers applies.
    if is_named_identifier(column.name, low, high, distinct if is_varied else np.inf):
        return True
    is_unique = is_varied and are_distinct(distinct, len(column) - distinct, len(column))
    return is_unique and is_serial_range(low, high, distinct * weight)
