"""A partition: all the rows of some people, grouped by person and dictionary-encoded.

Encoding takes a byte or two for most cells, and lets a query parse each distinct value once. It is
lossless, so which other values share a partition changes no answer.
"""

import io
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from incrowd.arrays import Floats, Ints
from incrowd.core.kernels.cache import Cache, estimate_size
from incrowd.io.dictionaries import are_few_texts, factorize, is_high_cardinality, to_sort_keys

_MAX_CACHED_VALUES = 256


@dataclass(frozen=True, eq=False)
class PackedColumns:
    values: dict[str, pl.Series]  # each column's dictionary
    all_codes: dict[str, Ints]
    person: str | None  # the column that identifies the person
    indices: Ints | None = None  # the rows that a view has taken
    cache: Cache = field(default_factory=Cache)  # the partition's, shared by all its views
    unencoded: frozenset[str] = frozenset()  # columns whose `values` are their rows, in order

    def codes(self, name: str) -> Ints:
        """Each row's index among the column's `values`."""
        codes = self.all_codes[name]
        return codes if self.indices is None else codes.take(self.indices)

    def expand[S: np.generic](self, name: str, results: NDArray[S]) -> NDArray[S]:
        """For each row, its entry of `results`, which has one for each of the column's `values`."""
        is_identity = name in self.unencoded and self.indices is None
        return results if is_identity else results.take(self.codes(name))

    def tallies(self, name: str) -> Ints:
        """How many rows have each of the column's `values`."""

        def count_rows() -> Ints:
            return np.bincount(self.codes(name), minlength=len(self.values[name])).astype(np.int32)

        if self.indices is None:
            return self.cache.get_or_compute(("counts", name), count_rows)
        return count_rows()

    def read[T](self, name: str, parse: Callable[..., T], *settings: Hashable) -> T:
        """`parse` of a column's distinct values, with any `settings` after them."""

        def parse_values() -> T:
            values = self.values[name]
            is_discrete = values.dtype.is_integer() or values.dtype in (pl.Boolean, pl.Date)
            if are_few_texts(values) or (is_discrete and len(values) <= _MAX_CACHED_VALUES):
                cells = tuple(values.to_physical().to_list())
                return _parse_cached(parse, cells, values.dtype, settings)
            return parse(values, *settings)

        return self.cache.get_or_compute(("values", name, parse, settings), parse_values)

    def take(self, indices: Ints) -> PackedColumns:
        taken = indices if self.indices is None else self.indices[indices]
        return replace(self, indices=taken.astype(np.int32))

    @property
    def nbytes(self) -> int:
        """Its size, without the columns that it was taken from."""
        return estimate_size(
            (self.values, self.all_codes) if self.indices is None else self.indices
        )


@dataclass(eq=False)
class Partition:
    frame: PackedColumns
    owner: Ints  # each row's person, as an index that never decreases
    fields: dict[str, Floats] = field(default_factory=dict)
    memory: Cache = field(default_factory=Cache)
    anonymous_count: int = 0  # rows that were left out because they have no person
    multiplicity: int = 1  # how many identical people each of its people stands for

    @classmethod
    def of(cls, frame: pl.DataFrame, person: str | None, keep_anonymous: bool = False) -> Partition:
        """Group by `person`, a column of normalized keys.

        A row with a null key is left out, or with `keep_anonymous` is a person of its own.
        """
        row_count, owner = frame.height, np.arange(frame.height, dtype=np.int32)
        if person and not _is_increasing(frame[person]):
            keys = to_sort_keys(frame[person])
            order = keys.arg_sort(nulls_last=True).head(
                row_count if keep_anonymous else keys.count()
            )
            frame, keys = frame.rechunk()[order], keys.gather(order)
            is_first = keys.ne(keys.shift()).fill_null(True)
            owner = is_first.cum_sum().cast(pl.Int32).to_numpy() - np.int32(1)
        values: dict[str, pl.Series] = {}
        codes: dict[str, Ints] = {}
        unencoded = set()
        for name, column in frame.to_dict().items():
            if name == person:
                values[name], codes[name] = column.gather(find_run_starts(owner)), owner
            elif is_high_cardinality(column):  # encoding would take long and save nothing
                values[name], codes[name] = column.rechunk(), _make_range(len(column))
                unencoded.add(name)
            else:
                values[name], codes[name] = factorize(column)
        columns = PackedColumns(values, codes, person, unencoded=frozenset(unencoded))
        return cls(columns, owner, {}, columns.cache, row_count - frame.height)

    def __len__(self) -> int:
        return len(self.owner)

    @property
    def starts(self) -> Ints:
        """Each person's first row."""
        return self.get_or_compute("starts", lambda: find_run_starts(self.owner))

    @property
    def sizes(self) -> Ints:
        """Each person's number of rows."""
        return self.get_or_compute("sizes", lambda: np.diff(self.starts, append=len(self)))

    @property
    def people(self) -> Ints:
        """Each row's index among `starts`. Unlike `owner`, it skips nobody."""
        return self.get_or_compute("people", lambda: index_runs(self.starts, len(self)))

    @cached_property
    def has_repeats(self) -> bool:
        return bool((self.owner[1:] == self.owner[:-1]).any())

    @property
    def nbytes(self) -> int:
        return estimate_size((self.frame, self.owner, self.fields))

    def take(self, indices: Ints) -> Partition:
        fields = {name: values[indices] for name, values in self.fields.items()}
        return Partition(self.frame.take(indices), self.owner[indices], fields)

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache a result for later queries, within the memory limit. Callers must not change it."""
        return self.memory.get_or_compute(key, compute)

    def to_bytes(self) -> bytes:
        """A whole partition as an Arrow stream of one row, with a list for each array."""
        arrays = [
            pl.Series("owner", self.owner),
            pl.Series("counts", [self.anonymous_count, self.multiplicity]),
            pl.Series("person", [self.frame.person], pl.String),
        ]
        for name, values in self.frame.values.items():
            arrays += [values.alias(f"v{name}"), pl.Series(f"c{name}", self.frame.all_codes[name])]
        return serialize_frame(pl.DataFrame([array.implode() for array in arrays]))

    @classmethod
    def from_bytes(cls, data: bytes) -> Partition:
        owner, counts, person, *arrays = (
            column[0].alias(column.name[1:]) for column in pl.read_ipc_stream(data)
        )
        values = {array.name: array for array in arrays[::2]}
        codes = {array.name: array.to_numpy() for array in arrays[1::2]}
        columns = PackedColumns(values, codes, person.item())
        return cls(columns, owner.to_numpy(), {}, columns.cache, *counts)


def serialize_frame(frame: pl.DataFrame) -> bytes:
    frame.write_ipc_stream(stream := io.BytesIO())
    return stream.getvalue()


def find_run_starts(*keys: Ints) -> Ints:
    """The indices at which any of the keys differs from the row before."""
    is_first = np.zeros(len(keys[0]), bool)
    is_first[:1] = True
    for key in keys:
        is_first[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(is_first)


def index_runs(starts: Ints, row_count: int) -> Ints:
    """For each row, the index of its run."""
    steps = np.zeros(row_count, np.intp)
    steps[starts[1:]] = 1
    return steps.cumsum(out=steps)


def _is_increasing(keys: pl.Series) -> bool:
    """If so, each person has one row, and the rows need no sorting."""
    return not keys.has_nulls() and (keys[1:] > keys[:-1]).all()


@lru_cache(2)
def _make_range(count: int) -> Ints:
    return np.arange(count, dtype=np.min_scalar_type(count - 1))


@lru_cache(1024)
def _parse_cached(
    parse: Callable[..., Any], cells: tuple[Any, ...], dtype: pl.DataType, settings: Any
) -> Any:
    """Most partitions have the same few values, and parsing costs by the call, not by the value."""
    return parse(pl.Series(cells, dtype=dtype), *settings)


def load_kernel(spec: object) -> None:
    """Import the module that registers the kernel of `spec`. Only its users wait for Numba."""
    match type(spec).__module__:
        case "incrowd.spec.glm":
            from incrowd.core.kernels import glm  # noqa: F401
        case "incrowd.spec.hazard":
            from incrowd.core.kernels import hazard  # noqa: F401
        case "incrowd.spec.journeys":
            from incrowd.core.kernels import journeys  # noqa: F401
        case module if not module.startswith("incrowd.spec."):
            raise TypeError(f"{type(spec).__name__} is not part of the query language")
