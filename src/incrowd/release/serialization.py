"""A fitted generator as JSON. Loading builds only the plain classes that `format_v1` lists."""

import base64
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import polars as pl
from polars.exceptions import PolarsError

from incrowd.errors import UserError
from incrowd.release import format_v1
from incrowd.spec.column_formats import ColumnFormat
from incrowd.synthesis.context import Generator
from incrowd.synthesis.database.generator import DatabaseGenerator

GENERATOR_FILE = "generator.json"
FORMAT_VERSION = 2
BATCH_ROWS, _BATCH_CELLS = 250_000, 2**23
_DAMAGED = f"{GENERATOR_FILE} is damaged. Get a fresh copy of it."

_TAGS = {f"incrowd.{path}": tag for tag, (path, _) in format_v1.CLASSES.items()}


@dataclass(frozen=True)
class StoredGenerator:
    """A generator, and what it takes to write its rows as the release did."""

    generator: Generator
    rows: int
    column_formats: Mapping[str, ColumnFormat]
    person: str | None = None

    def batches(
        self, rows: int, seed: int | None, each: Callable[..., Iterable[pl.DataFrame]] = map
    ) -> Iterator[pl.DataFrame]:
        """`rows` rows in independent parts, which `each` may draw side by side."""
        # The size follows no setting, so that a seed gives the same rows on every machine.
        size = min(BATCH_ROWS, _BATCH_CELLS // max(len(self.column_formats), 1))
        tasks, people = _split_tasks(rows, math.ceil(rows / size), seed), 0
        for batch in each(partial(_sample_batch, self.generator, "sample"), tasks):
            if self.person:
                batch = batch.with_columns(batch[self.person] + people)
                people = batch[self.person][-1]
            yield batch

    def to_json(self) -> str:
        return _format_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> StoredGenerator:
        if not isinstance(stored := parse_generator(text), StoredGenerator):
            raise UserError(f"{GENERATOR_FILE} holds related tables, and not one table.")
        return stored


@dataclass(frozen=True)
class StoredDatabase:
    """As `StoredGenerator`, for related tables. `column_formats` is by qualified name."""

    generator: DatabaseGenerator
    people: int
    rows_per_person: float  # in all tables
    column_formats: Mapping[str, ColumnFormat]

    @property
    def table_names(self) -> list[str]:
        tables = self.generator.layout.tables
        return [*self.generator.public, *(t.name for t in tables if not t.is_implicit)]

    def batches(
        self, people: int, seed: int | None, each: Callable[..., Iterable[Any]] = map
    ) -> Iterator[dict[str, pl.DataFrame]]:
        """The rows of `people` people, with keys that run on. Public tables are in the first."""
        layout, public = self.generator.layout, dict(self.generator.public)
        count = min(people, math.ceil(people * max(self.rows_per_person, 1) / (2 * BATCH_ROWS)))
        draw = partial(_sample_batch, self.generator, "sample_tables")
        offsets = dict.fromkeys((table.name for table in layout.tables), 0)
        for batch in each(draw, _split_tasks(people, count, seed)):
            yield public | {
                table.name: batch[table.name].with_columns(
                    batch[table.name][column] + offsets[layout.find_key_owner(key)]
                    for column, key in table.keys
                )
                for table in layout.tables
                if not table.is_implicit
            }
            offsets, public = {name: offsets[name] + batch[name].height for name in offsets}, {}

    def to_json(self) -> str:
        return _format_json(self)


def parse_generator(text: str | bytes) -> StoredGenerator | StoredDatabase:
    try:
        stored = json.loads(text)
        if (version := stored.pop("format_version")) in (1, FORMAT_VERSION):
            tag = "database" if stored.get("class") == "database" else "source"
            return deserialize_value(stored | {"class": tag})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, PolarsError) as error:
        raise UserError(_DAMAGED) from error
    raise UserError(
        f"{GENERATOR_FILE} has format_version {version!r}, and this incrowd reads "
        f"{FORMAT_VERSION}. Upgrade incrowd."
    )


def _format_json(generator: StoredGenerator | StoredDatabase) -> str:
    stored = {"format_version": FORMAT_VERSION, **serialize_value(generator)}
    return json.dumps(stored, separators=(",", ":"), allow_nan=False)


def _split_tasks(
    total: int, count: int, seed: int | None
) -> Iterator[tuple[int, np.random.SeedSequence]]:
    sizes = [total // count + (part < total % count) for part in range(count)]
    return zip(sizes, np.random.SeedSequence(seed).spawn(count), strict=True)


def _sample_batch(generator: object, method: str, task: tuple[int, np.random.SeedSequence]) -> Any:
    try:
        return getattr(generator, method)(task[0], np.random.default_rng(task[1]))
    except UserError:
        raise
    except (
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
        ArithmeticError,
        PolarsError,
    ) as error:  # parts that do not fit together
        raise UserError(_DAMAGED) from error


def serialize_value(value: Any) -> Any:
    if is_dataclass(value):
        tag = _TAGS[f"{type(value).__module__}.{type(value).__name__}"]
        fields = format_v1.get_fields(tag).items()
        return {"class": tag} | {
            key: serialize_value(getattr(value, field)) for key, field in fields
        }
    if isinstance(value, np.ndarray):
        cells = (
            value.ravel().tolist()
            if np.isfinite(value).all()
            else serialize_value(list(value.flat))
        )
        return {"class": "array", "type": value.dtype.name, "shape": value.shape, "cells": cells}
    if isinstance(value, pl.DataFrame):  # a public table, with its types
        value.write_parquet(stream := io.BytesIO())
        return {"class": "frame", "parquet": base64.b64encode(stream.getvalue()).decode()}
    if isinstance(value, Mapping):
        return {"class": "mapping", "items": serialize_value(list(value.items()))}
    if isinstance(value, list | tuple):
        return [serialize_value(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"class": "number", "text": str(value)}
    return value


def deserialize_value(stored: Any) -> Any:
    if isinstance(stored, list):
        return tuple(map(deserialize_value, stored))
    if not isinstance(stored, dict):
        return stored
    stored = format_v1.PINNED_VALUES.get(stored["class"], {}) | stored
    parts = {key: deserialize_value(value) for key, value in stored.items() if key != "class"}
    match stored["class"]:
        case "array":
            return np.array(parts["cells"], float).astype(parts["type"]).reshape(parts["shape"])
        case "frame":
            return pl.read_parquet(io.BytesIO(base64.b64decode(parts["parquet"])))
        case "mapping":
            return dict(parts["items"])
        case "number":
            return float(parts["text"])
    module, _, name = format_v1.CLASSES[stored["class"]][0].rpartition(".")
    fields = format_v1.get_fields(stored["class"])
    return getattr(import_module(f"incrowd.{module}"), name)(
        **{fields[key]: value for key, value in parts.items()}
    )
