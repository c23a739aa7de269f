"""Tables of which person has which optional column, for a private selection among them.

Each row of such a table depends on one row of the source and on public values alone.
"""

import base64
import hashlib
import uuid
from collections.abc import Iterator, Sequence
from itertools import islice

import polars as pl

from incrowd.io.optional import SparseColumns
from incrowd.io.person import normalize_person_keys
from incrowd.io.table import OptionalColumns, Table
from incrowd.spec.unit import Unit

PERSON, KEY = "person", "key"
_LAYOUT_BATCHES = 4


def build_key_table(optional: OptionalColumns, unit: Unit, excluded: Sequence[str]) -> Table:
    """A row for each key of a source row that is not `excluded`, and one with no key."""
    # Encoded, or a key would be read like a cell, and `NULL` would be missing.
    encoded = "k" + pl.element().cast(pl.Binary).bin.encode("base64")
    keys = pl.col("keys").list.eval(encoded.filter(~pl.element().is_in(list(excluded))))

    def batches() -> Iterator[pl.DataFrame]:
        for batch in _read_by_person(optional, unit):
            with_null = pl.concat_list(pl.lit(None, pl.String), keys)
            yield batch.select(PERSON, with_null.alias(KEY)).explode(KEY).unique()

    return Table(batches, (PERSON, KEY))


def decode_key(text: str) -> str:
    return base64.b64decode(text[1:]).decode()


def build_key_list_table(
    optional: OptionalColumns,
    unit: Unit,
    included: Sequence[str] | None,
    key_lists: dict[str, list[str]],
) -> Table:
    """The digest of each source row's list of keys, or of its `included` ones.

    A list may be longer than a cell's limit. Reading the table fills `key_lists`, by digest.
    """

    def compute_digest(keys: list[str]) -> str:
        digest = hashlib.sha256(ascii(keys).encode()).hexdigest()
        key_lists[digest] = keys
        return digest

    def batches() -> Iterator[pl.DataFrame]:
        for batch in _read_by_person(optional, unit):
            keys = batch["keys"]
            if included is not None:
                keys = keys.list.filter(pl.element().is_in(list(included)))
            distinct = keys.unique().to_frame()
            digests = pl.Series(KEY, map(compute_digest, distinct["keys"].to_list()), pl.String)
            lookup = distinct.with_columns(digests)
            yield batch.with_columns(keys).join(lookup, "keys").select(PERSON, KEY)

    return Table(batches, (PERSON, KEY))


def find_layout_columns(table: Table, person: str | None) -> tuple[str, ...]:
    """The columns that count as layout before any selection, to name the person and the data set.

    They are the fixed ones, `person`, and the optional ones that most of the first people have.
    """
    optional = table.optional
    if optional is None:
        return table.columns
    if isinstance(optional, SparseColumns) and not optional.source.is_local:
        return tuple(name for name in table.columns if name in (*optional.fixed, person))
    if person and not (optional.is_candidate(person) and _has_person(optional, person)):
        person = None
    rows = pl.concat(islice(_read_by_person(optional, Unit(person)), _LAYOUT_BATCHES))
    counts = dict(rows.explode("keys").drop_nulls().unique()["keys"].value_counts().rows())
    person_count = rows[PERSON].n_unique()
    common = sorted(key for key, count in counts.items() if 2 * count > person_count)
    return tuple(dict.fromkeys([*optional.fixed, *filter(None, [person]), *common]))


def _has_person(optional: OptionalColumns, person: str) -> bool:
    """If not, the table holds nobody, which is refused without noise like an empty one."""
    batches = optional.read_keys(person)
    return person in optional.fixed or any(batch["person"].count() for batch in batches)


def _read_by_person(optional: OptionalColumns, unit: Unit) -> Iterator[pl.DataFrame]:
    """Rows with no person are left out, unless the row is the unit: each then gets a new key."""
    for batch in optional.read_keys(unit.column):
        persons = normalize_person_keys(batch["person"]).cast(pl.String)
        if unit.one_row_per_person or not unit.column:
            numbers = pl.int_range(batch.height, eager=True).cast(pl.String)
            persons = persons.fill_null(f"{uuid.uuid4().hex}-" + numbers)
        yield pl.DataFrame({PERSON: persons, "keys": batch["keys"]}).drop_nulls(PERSON)
