"""Related tables on one machine: joined on their keys, then partitioned together by person."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain

import polars as pl

from incrowd.core.backends.local import (
    GROUPING_FRACTION,
    LocalBackend,
    StoredPartition,
    map_in_order,
)
from incrowd.core.backends.spill import Loader, Spill, split_by_hash
from incrowd.core.kernels.cache import estimate_size
from incrowd.core.kernels.links import Frames, assign_owners, normalize_rows, pack_tables
from incrowd.core.kernels.partition import serialize_frame
from incrowd.io.memory import get_memory_limit
from incrowd.io.table import PARTITION_ROWS, Table, concatenate
from incrowd.spec.layout import EXCLUDED_TABLE, DatabaseLayout, TableLayout

type Batch = tuple[str, pl.DataFrame]  # some rows of the named table

GROUP_ROWS = 4 * PARTITION_ROWS  # of all tables together, so that a parent's part is not tiny
_BUCKET_COUNT, _MAX_DEPTH = 32, 3


class LinkedBackend(LocalBackend):
    """Answers queries on each table of `layout`. Every table is read at once, by `load`."""

    def __init__(
        self,
        layout: DatabaseLayout,
        tables: Mapping[str, Table],
        public: Mapping[str, pl.DataFrame] = {},
    ) -> None:
        super().__init__(Table.of(pl.DataFrame()), layout.person)
        self._layout, self._sources, self._public = layout, tables, public

    def load(self) -> None:
        layout = self._layout
        batches = read_owned_rows(layout, self._sources)
        groups = cogroup(batches, layout.person, get_memory_limit(GROUPING_FRACTION))
        for partitions in map_in_order(partial(pack_tables, layout, self._public), groups):
            for name, partition in partitions.items():
                self._partitions.setdefault(name, []).append(self._store(partition))

    def _load_partitions(self, name: str) -> list[StoredPartition]:
        if not self._partitions:
            self.load()
        return self._partitions[name]


def read_owned_rows(layout: DatabaseLayout, sources: Mapping[str, Table]) -> Iterator[Batch]:
    """The rows of every table, each with its person's key."""
    person, memory_limit = layout.person, get_memory_limit(GROUPING_FRACTION)
    claims: dict[str, list[Loader[pl.DataFrame]]] = defaultdict(list)  # by the child table
    with closing(Spill(memory_limit)) as spill:
        for table in (table for table in layout.tables if not table.is_implicit):
            source = sources[table.name].select(list_read_columns(table))
            batches = map_in_order(partial(normalize_rows, table, person), source.batches())
            if person not in table.key_names:
                both = chain(
                    ((str(table.parent), load()) for load in claims.pop(table.name, ())),
                    ((table.name, batch) for batch in batches),
                )
                groups = cogroup(both, str(table.link), memory_limit)
                owned = map_in_order(partial(assign_owners, table, person), groups)
                batches = (batch for batch in owned if batch is not None)
            children = [t for t in layout.list_children(table.name) if person not in t.key_names]
            split = map(partial(split_anonymous, table, person), batches)
            for name, rows in chain.from_iterable(split):
                for child in children if name == table.name else ():
                    pairs = rows.select(child.link, person)
                    load = spill.keep(pairs, serialize_frame, pl.read_ipc_stream)
                    claims[child.name].append(load)
                yield name, rows


def split_anonymous(table: TableLayout, person: str, rows: pl.DataFrame) -> Iterator[Batch]:
    """Rows whose person is missing are only counted, so they lose their other columns."""
    if person in rows.columns and (count := rows[person].null_count()):
        yield EXCLUDED_TABLE, pl.DataFrame(schema={person: pl.String}).clear(count)
        rows = rows.drop_nulls(person)
    yield table.name, rows


def list_read_columns(table: TableLayout) -> list[str]:
    return list(dict.fromkeys([*dict(table.keys), *table.columns]))


def split_batch(rows: pl.DataFrame, key: str, count: int, seed: int) -> dict[int, pl.DataFrame]:
    """As `split_by_hash`, with the same buckets for a key's integer and for its text."""
    integers = rows[key].cast(pl.Int64, strict=False)
    if integers.null_count() > rows[key].null_count():
        integers = integers.fill_null(rows[key].cast(pl.String).hash().reinterpret(signed=True))
    keyed = rows.with_columns(integers.alias("\0key"))
    return {i: part.drop("\0key") for i, part in split_by_hash(keyed, "\0key", count, seed).items()}


def cogroup(
    batches: Iterable[Batch], key: str, memory_limit: int, depth: int = 0
) -> Iterator[Frames]:
    """At least one group, each with all the rows of its values of `key` in every table."""
    buffer: dict[str, list[pl.DataFrame]] = defaultdict(list)
    buckets: dict[int, list[tuple[str, Loader[bytes]]]] = defaultdict(list)

    def split_buffer(count: int) -> dict[int, dict[str, pl.DataFrame]]:
        groups: dict[int, dict[str, pl.DataFrame]] = defaultdict(dict)
        for name in list(buffer):
            parts = split_batch(concatenate(buffer.pop(name)), key, count, depth)
            for index, rows in parts.items():
                groups[index][name] = rows
        return groups

    def spill_buffer() -> None:
        for index, group in split_buffer(_BUCKET_COUNT).items():
            buckets[index] += [(n, spill.put(serialize_frame(rows))) for n, rows in group.items()]

    with closing(Spill()) as spill:
        buffered_bytes = 0
        for name, batch in batches:
            if buffered_bytes > memory_limit and depth < _MAX_DEPTH:
                spill_buffer()
                buffered_bytes = 0
            buffer[name].append(batch)
            buffered_bytes += estimate_size(batch)
        if not buckets:
            row_count = sum(batch.height for part in buffer.values() for batch in part)
            yield from list(split_buffer(round(row_count / GROUP_ROWS)).values()) or [{}]
            return
        spill_buffer()
        for _, loaders in sorted(buckets.items()):
            frames = ((name, pl.read_ipc_stream(load())) for name, load in loaders)
            yield from cogroup(frames, key, memory_limit, depth + 1)
