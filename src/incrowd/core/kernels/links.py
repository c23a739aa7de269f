"""Gives each row of related tables its person, and links one person's rows to each other.

A person's rows are those with their key, and those that their rows' keys reach. A row that several
people reach is copied for each. So what a person contributes never depends on who else claims a
key: a rule that dropped a contested row, or awarded it to one claimant, would let one person
change the contributions of any number of others. All later steps match within one person.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.core.kernels.partition import PackedColumns, Partition
from incrowd.errors import UserError
from incrowd.io.person import normalize_keys, normalize_person_keys
from incrowd.spec.layout import (
    EXCLUDED_TABLE,
    INDEX_COLUMN,
    PARENT_COLUMN,
    DatabaseLayout,
    Lookup,
    TableLayout,
    get_count_column,
    get_key_name,
    qualify,
)

type Frames = Mapping[str, pl.DataFrame]  # by table

# A limit on memory. One person adds at most one copy of each row.
MAX_COPIES, _MAX_COPIED_ROWS = 16, 2**24


def normalize_rows(table: TableLayout, person: str, batch: pl.DataFrame) -> pl.DataFrame:
    """The table's columns, and its normalized keys under their canonical names."""
    keys = [
        (normalize_person_keys if name == person else normalize_keys)(batch[column]).alias(name)
        for column, name in table.keys
    ]
    rows = pl.DataFrame([*keys, *batch.select(table.columns)])
    return rows if person in table.key_names else rows.drop_nulls(table.link)


def assign_owners(table: TableLayout, person: str, frames: Frames) -> pl.DataFrame | None:
    """The table's rows, once for each person who holds their link in the parent's frame."""
    if table.name not in frames or table.parent not in frames:
        return None
    link = str(table.link)
    rows, claims = align_keys([frames[table.name], frames[str(table.parent)]], link)
    claims = claims.unique()
    if claims[link].n_unique() < claims.height:
        copies = rows.select(link).join(claims.group_by(link).len(), link)["len"]
        if copies.cast(pl.Int64).sum() > max(MAX_COPIES * rows.height, _MAX_COPIED_ROWS):
            raise UserError(
                f"Rows of {table.name!r} are each shared by more than {MAX_COPIES} people, which "
                f"is too many to copy. Check its link to {table.parent!r}, add the column "
                f"{person!r} to it, or mark it public in a schema."
            )
    return rows.join(claims, link, maintain_order="left")


def link_rows(layout: DatabaseLayout, frames: Frames) -> dict[str, pl.DataFrame]:
    """Each table's rows in the order of their parents, whose indices are in `PARENT_COLUMN`.

    `frames` must hold all the rows of its people. A row without a parent is left out, and so is
    one that repeats a key to which other rows refer.
    """
    person, root = layout.person, layout.root
    rows = {t.name: frames.get(t.name, _make_empty_frame(t, person)) for t in layout.tables}
    for key in dict.fromkeys(key for table in layout.tables for key in (person, *table.key_names)):
        holders = [name for name, frame in rows.items() if key in frame.columns]
        rows.update(zip(holders, align_keys([rows[name] for name in holders], key), strict=True))
    people = rows[root.name]
    if root.is_implicit:
        people = pl.concat(rows[t.name].select(person) for t in layout.list_children(root.name))
    people = people.unique(person, keep="first", maintain_order=True)
    linked = {root.name: people.with_row_index(PARENT_COLUMN)}
    for table in layout.tables[1:]:
        on, own = list(dict.fromkeys((person, str(table.link)))), rows[table.name]
        parents = linked[str(table.parent)].select(on).with_row_index(PARENT_COLUMN)
        if table.is_shared:
            own = own.unique(on, keep="first")
        elif layout[str(table.parent)].is_shared or table.link != person:
            parents = parents.unique(on, keep="first")
        own = own.join(parents, on, maintain_order="left").sort(PARENT_COLUMN, maintain_order=True)
        key = get_key_name(table.name)
        if not table.is_shared and any(t.link == key for t in layout.list_children(table.name)):
            own = own.filter(pl.struct(person, key).is_first_distinct() | pl.col(key).is_null())
        linked[table.name] = own
    return linked


def pack_tables(layout: DatabaseLayout, public: Frames, frames: Frames) -> dict[str, Partition]:
    """A partition of each table, with the columns that `spec/layout.py` lists."""
    linked, person = link_rows(layout, frames), layout.person
    parent_rows = {name: rows[PARENT_COLUMN].to_numpy() for name, rows in linked.items()}
    partitions: dict[str, Partition] = {}
    own_names: dict[str, tuple[str, ...]] = {}
    for table in layout.tables:
        rows, indices = linked[table.name], parent_rows[table.name]
        parent = partitions[table.parent] if table.parent else None
        owner = indices.astype(np.int32) if parent is None else parent.owner[indices]
        own = Partition.of(rows.select(table.columns), None).frame
        values, codes = dict(own.values), dict(own.all_codes)
        for lookup in table.lookups:
            attributes = _look_up(lookup, public[lookup.table], values[lookup.column])
            values |= attributes
            codes |= dict.fromkeys(attributes, codes[lookup.column])
        integers = {INDEX_COLUMN: np.arange(len(owner)) - np.searchsorted(owner, owner)}
        for child in layout.list_children(table.name):
            counts = np.bincount(parent_rows[child.name], minlength=len(owner))
            integers[get_count_column(child.name)] = counts
        for name, column in integers.items():
            values[name], codes[name] = _encode_integers(column)
        own_names[table.name] = tuple(values)
        for ancestor in layout.list_ancestors(table.name):
            assert parent is not None
            for name in own_names[ancestor.name]:
                qualified = qualify(ancestor.name, name)
                source = name if ancestor.name == table.parent else qualified
                values[qualified] = parent.frame.values[source]
                codes[qualified] = parent.frame.codes(source).take(indices)
        for alias, name in table.aliases:
            values[alias], codes[alias] = values[name], codes[name]
        values[person], codes[person] = linked[layout.root.name][person], owner
        columns = PackedColumns(values, codes, person)
        partitions[table.name] = Partition(columns, owner, {}, columns.cache)
    return partitions | {EXCLUDED_TABLE: _pack_excluded(layout, frames, linked)}


def _pack_excluded(layout: DatabaseLayout, frames: Frames, linked: Frames) -> Partition:
    """A row for each table in which a person lost rows, and the rows that have no person."""
    person = layout.person
    parts = [frames.get(EXCLUDED_TABLE, pl.DataFrame(schema={person: pl.String}))]
    for table in layout.tables:
        before, after = frames.get(table.name), linked[table.name]
        if before is not None and not table.is_shared and before.height > after.height:
            counts = (
                rows.group_by(pl.col(person).cast(pl.String)).len() for rows in (before, after)
            )
            parts.append(next(counts).join(next(counts), [person, "len"], "anti").select(person))
    return Partition.of(pl.concat(parts), person)


def _look_up(lookup: Lookup, public: pl.DataFrame, cells: pl.Series) -> dict[str, pl.Series]:
    """For each cell, the key as the public table spells it, and that row's attributes."""
    keys = normalize_keys(public[lookup.key]).cast(pl.String).to_frame("key").with_row_index("row")
    cell_keys = normalize_keys(cells).cast(pl.String).to_frame("key")
    matches = cell_keys.join(keys.unique("key", keep="first"), "key", "left", maintain_order="left")
    names = {lookup.column: lookup.key} | {qualify(lookup.table, c): c for c in lookup.attributes}
    return {name: public[column].gather(matches["row"]) for name, column in names.items()}


def _encode_integers(integers: Ints) -> tuple[pl.Series, Ints]:
    largest = int(integers.max(initial=0))
    return pl.int_range(largest + 1, eager=True), integers.astype(np.min_scalar_type(largest))


def align_keys(frames: list[pl.DataFrame], key: str) -> list[pl.DataFrame]:
    """Keys of different storage types match as text."""
    dtypes = {frame.schema[key] for frame in frames if frame.height}
    dtype = dtypes.pop() if len(dtypes) == 1 else pl.String
    return [frame.cast({key: dtype}) for frame in frames]


def _make_empty_frame(table: TableLayout, person: str) -> pl.DataFrame:
    return pl.DataFrame(schema=dict.fromkeys((person, *table.key_names, *table.columns), pl.String))
