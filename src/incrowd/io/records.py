"""JSON records and JSON Lines, read as text, with nested objects as `address.city`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from incrowd.errors import UserError
from incrowd.io.frames import make_text_series
from incrowd.io.header import SAMPLE_ROWS, make_unique_names
from incrowd.io.limits import MAX_COLUMNS, MAX_NESTING, check_columns, check_document_size
from incrowd.io.table import Table, get_partition_size
from incrowd.io.text import TextFile

Record = dict[str, str | None]
# In a non-private command, a key needs this many people (or most) and this fraction of records.
MIN_PEOPLE, MIN_FRACTION = 30, 0.01
_BATCH_RECORDS = 2**14

# Numbers stay text, so none is too long or too precise.
_parse_json = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=str, strict=False
).decode


def read_records(file: TextFile, person: str | None) -> Table:
    read: Callable[[], Iterator[Record]]
    if _is_json_lines(file):
        read = lambda: map(_to_record, _parse_objects(map(_trim_comma, _read_lines(file))))  # noqa: E731
    else:
        read = [
            _to_record(item) for item in _parse_document(file) if isinstance(item, dict)
        ].__iter__
    optional = _RecordKeys(read, file.path)
    keys = _find_common_keys(*optional.index_records(person), person)
    return replace(optional.select(keys), optional=optional)


@dataclass(frozen=True)
class _RecordKeys:
    """The `OptionalColumns` of JSON records, in which every key is optional."""

    read: Callable[[], Iterator[Record]]
    path: Path
    fixed: tuple[str, ...] = ()
    has_record_order: bool = True
    _cache: dict[str | None, tuple[pl.Series, pl.DataFrame]] = field(default_factory=dict)

    def is_candidate(self, name: str) -> bool:
        return bool(name)

    def read_keys(self, person: str | None) -> Iterator[pl.DataFrame]:
        key_lists, rows = self.index_records(person)
        for batch in rows.iter_slices(_BATCH_RECORDS):
            yield batch.select("person", keys=key_lists.gather(batch["index"]))

    def select(self, names: Sequence[str]) -> Table:
        def batches() -> Iterator[pl.DataFrame]:
            for batch in batched(self.read(), get_partition_size(len(names)) // 4, strict=False):
                yield pl.DataFrame({n: make_text_series([r.get(n) for r in batch]) for n in names})

        return Table(batches, tuple(names), path=self.path)

    def index_records(self, person: str | None) -> tuple[pl.Series, pl.DataFrame]:
        """The distinct lists of keys, and each record's `index` among them and its `person`."""
        if person not in self._cache:  # parsing is slow
            indices: dict[tuple[str, ...], int] = {}
            rows = pl.DataFrame(schema={"index": pl.UInt32, "person": pl.String})
            for records in batched(self.read(), _BATCH_RECORDS, strict=False):
                index = [indices.setdefault(tuple(record), len(indices)) for record in records]
                persons = make_text_series([record.get(person or "") for record in records])
                rows.vstack(
                    pl.DataFrame([index, persons], rows.schema, orient="col"), in_place=True
                )
            self._cache[person] = pl.Series([*map(list, indices)], dtype=pl.List(pl.String)), rows
        return self._cache[person]


def _read_lines(file: TextFile) -> Iterator[str]:
    lines = chain.from_iterable(text.split("\n") for text in file.read_blocks(2**20))
    return filter(None, map(str.strip, lines))


def _trim_comma(line: str) -> str:
    """A record's line without a comma after, or just before, its closing brace."""
    line = line.removesuffix(",")
    return head[:-1] + line[-1] if (head := line[:-1].rstrip()).endswith(",") else line


def _is_json_lines(file: TextFile) -> bool:
    """Decided by a majority of the first lines, so that one malformed record changes nothing."""
    lines = list(islice(_read_lines(file), SAMPLE_ROWS))
    if len(lines) > 1 and 2 * len(list(_parse_objects(lines))) >= len(lines):
        return True
    has_suffix = {".jsonl", ".ndjson"} & {suffix.lower() for suffix in file.path.suffixes}
    return bool(has_suffix) and not re.match(r"\[\s*\{", "".join(lines[:2]))


def _parse_objects(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """A line that is no JSON object is skipped."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(item := _parse_json(line), dict):
                yield item


def _parse_document(file: TextFile) -> list[Any]:
    texts, size = [], 0
    for text in file.read_blocks():
        texts.append(text)
        check_document_size(size := size + len(text))
    try:
        document = _parse_json("".join(texts).strip() or "[]")
    except json.JSONDecodeError as error:
        raise UserError(f"The JSON is not valid at line {error.lineno}: {error.msg}.") from None
    except RecursionError:
        raise UserError(f"The JSON nests deeper than the limit of {MAX_NESTING}.") from None
    wrapped = document.values() if isinstance(document, dict) else [document]
    lists = [item for item in wrapped if isinstance(item, list)]
    lists = [items for items in lists if not items or any(isinstance(i, dict) for i in items)]
    if len(lists := [items for items in lists if items] or lists[:1]) != 1:
        raise UserError(
            'JSON must be one list of records, such as [{"age": 41}, {"age": 29}], or a record '
            'on each line. From pandas, use to_json(orient="records").'
        )
    return lists[0]


def _to_record(item: dict[str, Any]) -> Record:
    record = _flatten(item)
    names = _rename_keys(tuple(record))
    return record if names is None else dict(zip(names, record.values(), strict=True))


@lru_cache(2**10)
def _rename_keys(keys: tuple[str, ...]) -> list[str] | None:
    """The column names of one record's keys, or None if the keys are valid names as they are."""
    names = make_unique_names(key.encode(errors="replace").decode() for key in keys)
    return None if tuple(names) == keys else names


def _flatten(item: dict[str, Any], prefix: str = "", depth: int = 1) -> Record:
    """Lists, and objects past the limit on nesting, are missing cells."""
    record: Record = {}
    for key, value in item.items():
        if isinstance(value, dict) and depth < MAX_NESTING:
            record |= _flatten(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, bool):
            record[prefix + key] = str(value).lower()
        else:
            record[prefix + key] = value if isinstance(value, str) else None
    return record


def _find_common_keys(key_lists: pl.Series, rows: pl.DataFrame, person: str | None) -> list[str]:
    """The keys that many people share, each at its most frequent position."""
    if not key_lists.list.len().sum():
        raise UserError("The table is empty: it has no record with a key.")
    rows = rows if person else rows.with_columns(person=pl.int_range(pl.len()))
    people, count = pl.col("person"), pl.col("count")
    by_list = rows.group_by("index").agg(people.unique().head(MIN_PEOPLE), count=pl.len())
    by_position = (
        by_list.with_columns(key=key_lists.gather(by_list["index"]))
        .with_columns(position=pl.int_ranges(pl.col("key").list.len()))
        .explode("key", "position")
        .drop_nulls("key")
        .group_by("key", "position")
        .agg(count.sum(), people.explode().unique().head(MIN_PEOPLE))
    )
    position = pl.col("position").sort_by("count", "position").last()
    keys = by_position.group_by("key").agg(count.sum(), people.explode().n_unique(), position)
    keys = keys.sort("count", "key", descending=[True, False])
    # Only the keys of most records can exceed the limit, so one person's cannot.
    check_columns(keys.filter(count > rows.height / 2).height)
    min_people = min(rows["person"].n_unique() // 2 + 1, MIN_PEOPLE)
    common = keys.filter(people >= min_people, count >= MIN_FRACTION * rows.height).head(
        MAX_COLUMNS
    )
    return common.sort("position", maintain_order=True)["key"].to_list() or [keys["key"][0]]
