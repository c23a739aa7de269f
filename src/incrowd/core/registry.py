"""One entry for each query: its kernel, its sensitivity and its merge.

A kernel bounds each person's contribution and adds up the people of one partition. Totals are
integers in fixed point, so they are exact in any order and on any number of machines. They stay
below 2**63 while people times `cap` is below 2**30, about a billion.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints, tabulate
from incrowd.core.kernels.expressions import (
    compute_norms,
    encode_texts,
    evaluate_codes,
    evaluate_texts,
    evaluate_vectors,
    factored_kernel,
    rows_by_code,
    sum_by_person,
)
from incrowd.core.kernels.partition import Partition, find_run_starts, load_kernel
from incrowd.core.kernels.views import apply_view, number_keys
from incrowd.io.table import get_partition_size
from incrowd.spec import queries
from incrowd.spec.expressions import text

ROW_SCALE = 2**20  # what one whole row adds to a count
VECTOR_SCALE = 2**30  # the norm of a clipped vector in a sum
FACTOR_SCALE = 2**16  # the norm of a clipped vector in an outer product
MIN_KEY_COUNT = 2  # a key with fewer people never leaves the backend
_ROUNDING_MARGIN = 1 - 1e-10  # absorbs the rounding of a norm
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # mixes low bits into high ones
_BLOCK_ROWS = 2**14  # up to 2**20 clipped entries, or their products, add up in a float exactly

type Total = Any  # an integer array, a frame of `key` and `people`, or a list of examples


class Sensitivity(NamedTuple):
    l2_norm: float  # the most that one person changes the integer total
    unit: float  # the value of one integer
    max_keys: int = 0  # where the total's keys are private: a person adds 1 to at most this many


@dataclass(frozen=True)
class QueryEntry:
    kernel: Callable[[Any, Partition], Total]
    # None if the kernel returns rows. Then no mechanism but DP-SGD accepts the query.
    sensitivity: Callable[[Any], Sensitivity] | None
    merge: Callable[[Total, Total], Total] = operator.add
    # Set if the kernel counts `people` by `key`. Backends sum those counts by key, and this
    # makes a total of each bucket of keys.
    reduce_keys: Callable[[pl.DataFrame], Total] | None = None


REGISTRY: dict[type[queries.Query], QueryEntry] = {}


def register_query[F: Callable[[Any, Partition], Total]](
    query_type: type[queries.Query], *fields: Any, **keywords: Any
) -> Callable[[F], F]:
    """Decorate the kernel of `query_type`. The other arguments are those of `QueryEntry`."""

    def register(kernel: F) -> F:
        REGISTRY[query_type] = QueryEntry(kernel, *fields, **keywords)
        return kernel

    return register


def compute_total(query: queries.Query, partition: Partition) -> Total:
    with np.errstate(all="ignore"):  # a warning would reveal a row's value
        view = query.base_view + getattr(query, "view", ())
        total = REGISTRY[type(query)].kernel(query, apply_view(partition, view))
    if partition.multiplicity == 1:
        return total
    if isinstance(total, pl.DataFrame):
        return total.with_columns(total["people"] * partition.multiplicity)
    return total * partition.multiplicity


def compute_sensitivity(query: queries.Query, has_private_keys: bool = False) -> Sensitivity:
    """Raises unless `query` suits the mechanism: thresholded if `has_private_keys`, else plain."""
    compute = REGISTRY[type(query)].sensitivity
    if compute is None or bool((sensitivity := compute(query)).max_keys) != has_private_keys:
        raise TypeError(f"this mechanism cannot answer a {type(query).__name__}")
    return sensitivity


def _validate_cap(cap: int) -> int:
    if cap != int(cap) or not 1 <= cap <= 2**20:
        raise RuntimeError(f"cap must be an integer from 1 to 2**20, not {cap}")
    return int(cap)


def _validate_clip(clip: float) -> float:
    if not 1e-100 < clip < 1e100:
        raise RuntimeError(f"clip must be positive and finite, not {clip}")
    return clip


def _get_count_sensitivity(query: queries.Query) -> Sensitivity:
    return Sensitivity(_validate_cap(getattr(query, "cap", 1)) * ROW_SCALE, 1 / ROW_SCALE)


@register_query(queries.Count, _get_count_sensitivity)
def _count_rows(query: queries.Count, partition: Partition) -> Ints:
    """A person's weights are not negative, and add up to at most cap * ROW_SCALE."""
    first, *others = query.axes
    if others:
        codes = [_get_codes(axis, partition) for axis in query.axes]
    elif partition.has_repeats:  # a single axis is seldom queried again, so it is not cached
        codes = [evaluate_codes(first.code, first.size, partition)]
    else:
        return rows_by_code(first.code, first.size, partition)[:-1] * ROW_SCALE
    sizes = [axis.size + 1 for axis in query.axes]
    if partition.has_repeats:
        weights = partition.get_or_compute(
            query.cap, lambda: np.floor(ROW_SCALE * _compute_weights(partition, query.cap))
        )
        table = tabulate(codes, sizes, weights)
    elif _is_full(partition) and len(codes) in (2, 3) and max(sizes) < 2**8:
        from incrowd.core.kernels.crosstab import (
            compute_crosstab,
        )  # only full partitions wait for Numba

        table = compute_crosstab(codes, sizes) * ROW_SCALE
    else:
        table = tabulate(codes, sizes) * ROW_SCALE
    return table[tuple(slice(axis.size) for axis in query.axes)]


def _is_full(partition: Partition) -> bool:
    return len(partition) > 0.7 * get_partition_size(len(partition.frame.values))


@register_query(queries.UnitCount, _get_count_sensitivity)
def _count_units(query: queries.UnitCount, partition: Partition) -> Ints:
    """A person, or a row with no person, adds ROW_SCALE to one count."""
    sizes = partition.sizes
    return np.array([np.sum(sizes == 1), np.sum(sizes > 1), partition.anonymous_count]) * ROW_SCALE


def _get_key_sensitivity(query: queries.PartitionSelection) -> Sensitivity:
    return Sensitivity(math.sqrt(_validate_cap(query.cap)), 1.0, max_keys=int(query.cap))


def _count_duplicates(counts: pl.DataFrame) -> Ints:
    """A person adds ROW_SCALE to one of the two counts, or to neither."""
    return np.array([len(counts), counts["people"].sum() - len(counts)]) * ROW_SCALE


@register_query(queries.DuplicateCount, _get_count_sensitivity, reduce_keys=_count_duplicates)
@register_query(
    queries.PartitionSelection,
    _get_key_sensitivity,
    merge=pl.DataFrame.vstack,
    reduce_keys=lambda counts: counts.filter(pl.col("people") >= MIN_KEY_COUNT),
)
def _count_keys(
    query: queries.PartitionSelection | queries.DuplicateCount, partition: Partition
) -> pl.DataFrame:
    """A person adds 1 to each of at most `cap` keys, or to one key if the query has no `cap`."""
    texts, codes = encode_texts(query.text, partition)
    if partition.has_repeats:
        codes = _limit_keys(texts, codes, partition, getattr(query, "cap", 1))
    counts = pl.DataFrame({"key": texts, "people": np.bincount(codes, minlength=len(texts))})
    return counts.filter(pl.col("key").is_not_null(), pl.col("people") > 0)


def _limit_keys(texts: pl.Series, codes: Ints, partition: Partition, cap: int) -> Ints:
    """The codes of each person's distinct keys, of which at most `cap` are kept."""
    rows = np.flatnonzero(texts.is_not_null().to_numpy()[codes])
    by_text = texts.arg_sort().to_numpy()  # so that no tie is broken by other people's rows
    pairs = partition.people[rows] * len(texts) + by_text.argsort()[codes[rows]]
    pairs.sort()
    people, ranks = np.divmod(pairs[find_run_starts(pairs)], max(len(texts), 1))
    codes, sizes = by_text[ranks], np.bincount(people)
    if sizes.max(initial=0) <= cap:
        return codes
    # A hash salted with the person's identifier picks their keys. So the choice does not
    # depend on the order of the rows, and differs between people with the same keys.
    salts = evaluate_texts(text(str(partition.frame.person)), partition.take(partition.starts))
    hashes = (texts.hash().to_numpy()[codes] ^ salts.hash().to_numpy()[people]) * _HASH_MULTIPLIER
    order = (people << 32 | (hashes >> 32).astype(np.int64)).argsort(stable=True)
    return codes[order][np.arange(len(codes)) - (sizes.cumsum() - sizes)[people] < cap]


def _get_sum_sensitivity(query: queries.Sum) -> Sensitivity:
    return Sensitivity(VECTOR_SCALE, _validate_clip(query.clip) / VECTOR_SCALE)


@register_query(queries.Sum, _get_sum_sensitivity)
def _sum_vectors(query: queries.Sum, partition: Partition) -> Ints:
    """A person adds a vector whose norm is at most VECTOR_SCALE."""
    blocks = _clip_blocks(query, partition, VECTOR_SCALE)
    return reduce(np.add, (np.einsum("ij->i", block).astype(np.int64) for block in blocks))


@register_query(queries.SumByCell, _get_sum_sensitivity)
def _sum_by_cell(query: queries.SumByCell, partition: Partition) -> Ints:
    """A person's blocks, concatenated, have a norm of at most VECTOR_SCALE."""
    blocks, cells = evaluate_vectors(query.vectors, partition), _get_codes(query.cells, partition)
    if partition.has_repeats:
        groups, cells, people = partition.get_or_compute(
            ("cells", query.cells), lambda: _group_cells(cells, query.cells.size, partition)
        )
        sums = np.array([np.bincount(groups, column, len(cells)) for column in blocks.T], float)
        norms = np.sqrt(np.bincount(people, reduce(np.add, np.square(sums))))
        # Each block shrinks by its person's factor, and to zero if the person's norm overflows.
        scaled = sums * (VECTOR_SCALE * _ROUNDING_MARGIN / np.maximum(norms, query.clip))[people]
        if not (is_finite := np.isfinite(norms)).all():
            scaled[:, ~is_finite[people]] = 0.0
    else:
        scaled = _clip_to_integers(blocks, query.clip, VECTOR_SCALE)
    table = np.zeros((blocks.shape[1], query.cells.size + 1), np.int64)
    for total, column in zip(table, scaled, strict=True):
        np.add.at(total, cells, column.astype(np.int64))  # the cast rounds towards zero
    return table.T[:-1]


def _group_cells(cells: Ints, size: int, partition: Partition) -> tuple[Ints, Ints, Ints]:
    """Each row's index among the pairs of a person and a cell; each pair's cell, and its person."""
    groups, first_rows = number_keys(partition.people * (size + 1) + cells)
    return groups, cells[first_rows].astype(np.intp), partition.people[first_rows]


def _get_product_sensitivity(query: queries.OuterProductSum) -> Sensitivity:
    cap = 1 if query.cap is None else _validate_cap(query.cap)
    return Sensitivity(cap * FACTOR_SCALE**2, (_validate_clip(query.clip) / FACTOR_SCALE) ** 2)


@register_query(queries.OuterProductSum, _get_product_sensitivity)
def _sum_outer_products(query: queries.OuterProductSum, partition: Partition) -> Ints:
    """A person adds a matrix whose Frobenius norm is at most (cap or 1) * FACTOR_SCALE**2."""
    scale: Floats | float = FACTOR_SCALE
    if query.cap is not None and partition.has_repeats:
        scale = FACTOR_SCALE * np.sqrt(_compute_weights(partition, query.cap))
    blocks = _clip_blocks(query, partition, scale, by_person=query.cap is None)
    return reduce(np.add, ((block @ block.T).astype(np.int64) for block in blocks))


@register_query(queries.Examples, None)
def _collect_examples(query: queries.Examples, partition: Partition) -> list[tuple[Ints, Ints]]:
    """The examples, grouped by person, and how many each person has."""
    codes = np.column_stack([_get_codes(axis, partition) for axis in query.axes])
    if query.period is None:
        return [(codes[:, None], partition.sizes)]
    person_count = len(partition.starts)
    missing = np.array([axis.size for axis in query.axes], codes.dtype)
    # An extra last period takes the rows that have none.
    matrices = np.tile(missing, (person_count, query.period.size + 1, 1))
    cells = np.repeat(np.arange(person_count), partition.sizes), _get_codes(query.period, partition)
    np.minimum.at(matrices, cells, codes)  # the same in any order, should a period repeat
    return [(matrices[:, :-1], np.ones(person_count, np.int64))]


def _get_codes(axis: queries.Axis, partition: Partition) -> Ints:
    return partition.get_or_compute(axis, lambda: evaluate_codes(axis.code, axis.size, partition))


def _compute_weights(partition: Partition, cap: int) -> Floats:
    """Each row's weight: 1, or less where its person has more than `cap` rows."""
    return np.repeat(np.minimum(1.0, cap / partition.sizes), partition.sizes)


def _clip_to_integers(matrix: Floats, clip: float, scale: Floats | float) -> Floats:
    """Clip each row to a norm of `clip`, rescale so that `clip` becomes `scale`, and transpose.

    Rounding is towards zero, so it never increases a norm. The margin absorbs the rounding
    of the norm itself, and a row that is not finite becomes zero.
    """
    norms = compute_norms(matrix)
    scaled = np.multiply(matrix.T, scale * _ROUNDING_MARGIN / np.maximum(norms, clip), order="C")
    scaled[:, np.flatnonzero(~np.isfinite(norms))] = 0.0
    return np.trunc(scaled, out=scaled)


def _clip_blocks(
    query: queries.Sum | queries.OuterProductSum,
    partition: Partition,
    scale: Floats | float,
    by_person: bool = True,
) -> Iterator[Floats]:
    """`_clip_to_integers` of each person's total vector, or of each row's, a block at a time."""
    load_kernel(query.vectors)
    by_person = by_person and partition.has_repeats
    if not by_person and (factored := factored_kernel(query.vectors, partition)):
        yield from factored.clip_blocks(query.clip, scale * _ROUNDING_MARGIN)
        return
    matrix = (sum_by_person if by_person else evaluate_vectors)(query.vectors, partition)
    scale = np.broadcast_to(scale, len(matrix))
    for start in range(0, max(len(matrix), 1), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        yield _clip_to_integers(matrix[block], query.clip, scale[block])
