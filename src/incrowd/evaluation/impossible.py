"""Protected rows with a value, or a pair of values, that the real table rules out.

A value is ruled out only if its absence is strong evidence, so a fresh sample has hardly any.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints, tabulate
from incrowd.evaluation.features import to_numbers
from incrowd.evaluation.fidelity import MAX_PAIRED_COLUMNS
from incrowd.io.sample import sample_rows
from incrowd.spec.column_formats import MAX_DECIMALS, OTHER
from incrowd.spec.values import is_ordered

MAX_UNSEEN_SHARE = 0.002  # of new rows with a new value, by Good and Turing's estimate
MIN_EXPECTED_ROWS = 10  # that chance would give a pair which no real row has
_MAX_LEVELS, _MAX_PAIR_CELLS = 500, 150_000_000  # rows times pairs
_MIN_SPIKE_SHARE, _MAX_CAUSES = 0.05, 50


@dataclass(frozen=True)
class ImpossibleCause:
    columns: tuple[str, ...]
    share: float  # of the protected rows
    example: tuple[str | None, ...]


@dataclass(frozen=True)
class ImpossibleRows:
    share: float  # with any cause
    causes: list[ImpossibleCause]  # the commonest first


@dataclass(frozen=True)
class _CodedColumn:
    """Each pair of arrays is of the real and the protected rows."""

    name: str
    codes: tuple[Ints, Ints]  # `size` for a value that tells nothing about a pair
    size: int
    is_impossible: Bools
    numbers: tuple[Floats, Floats] | None
    dimension: str


def find_impossible_rows(real: pl.DataFrame, protected: pl.DataFrame) -> ImpossibleRows:
    paired_count = min(real.width, MAX_PAIRED_COLUMNS)
    max_rows = _MAX_PAIR_CELLS // max(paired_count * (paired_count - 1) // 2, 1)
    protected = sample_rows(protected, max_rows).rows
    sampled = np.random.default_rng(0).permutation(real.height)[:max_rows]
    columns = [_code_column(column, protected[column.name], sampled) for column in real]
    is_impossible, causes = np.zeros(protected.height, bool), []
    for names, rows in _find_causes(columns):
        if rows.any():
            is_impossible |= rows
            example = protected[int(rows.argmax()), list(names)].cast(pl.String).row(0)
            causes.append(ImpossibleCause(names, float(rows.mean()), example))
    causes.sort(key=lambda cause: -cause.share)
    return ImpossibleRows(float(is_impossible.mean()), causes[:_MAX_CAUSES])


def _find_causes(columns: list[_CodedColumn]) -> Iterator[tuple[tuple[str, ...], Bools]]:
    for column in columns:
        yield (column.name,), column.is_impossible
    for first, second in combinations(columns[:MAX_PAIRED_COLUMNS], 2):
        yield (first.name, second.name), _find_absent(first, second) | _find_reversed(first, second)


def _code_column(real: pl.Series, protected: pl.Series, sampled: Ints) -> _CodedColumn:
    """A column with a closed set of values has a code for each; another has one for a spike."""
    numbers = (to_numbers(real), to_numbers(protected)) if is_ordered(real) else None
    if numbers:
        values = pl.Series(np.concatenate(numbers).round(MAX_DECIMALS) + 0.0, nan_to_null=True)
    else:
        values = pl.concat([real.cast(pl.String), protected.cast(pl.String)])
    ranks = values.rank("dense").fill_null(0).to_numpy().astype(np.int64)  # 0 is missing
    real_ranks, protected_ranks = np.split(ranks, [len(real)])
    counts = np.bincount(real_ranks, minlength=ranks.max() + 1)
    is_closed = np.sum(counts[1:] == 1) <= MAX_UNSEEN_SHARE * len(real)
    is_impossible = (counts[protected_ranks] == 0) & (is_closed | (protected_ranks == 0))
    is_unnamed = np.zeros(len(protected), bool)
    if numbers:
        observed, released = numbers
        is_impossible |= (released < np.fmin.reduce(observed)) | (
            released > np.fmax.reduce(observed)
        )
    else:  # it stands for any rare category
        is_unnamed = values[len(real) :].eq_missing(OTHER).to_numpy()
    min_count = MIN_EXPECTED_ROWS if is_closed else max(_MIN_SPIKE_SHARE * len(real), 2)
    common = np.argsort(-counts, kind="stable")[: min(np.sum(counts >= min_count), _MAX_LEVELS)]
    codes = np.full(len(counts), len(common))  # all the other values
    codes[common] = np.arange(len(common))
    size = len(common) + 1
    protected_codes = np.where(is_impossible | is_unnamed, size, codes[protected_ranks])
    return _CodedColumn(
        real.name,
        (codes[real_ranks[sampled]].astype(np.int16), protected_codes.astype(np.int16)),
        size,
        is_impossible & ~is_unnamed,
        numbers and (numbers[0][sampled], numbers[1]),
        "time" if real.dtype == pl.Time else "date" if real.dtype.is_temporal() else "number",
    )


def _find_absent(first: _CodedColumn, second: _CodedColumn) -> Bools:
    """Pairs that chance would give many real rows, or that contradict a function."""
    counts = tabulate([first.codes[0], second.codes[0]], [first.size, second.size])
    rows, columns, total = counts.sum(1, keepdims=True), counts.sum(0, keepdims=True), counts.sum()
    is_ruled_out = rows * columns >= MIN_EXPECTED_ROWS * total
    for axis, sizes, others in ((1, rows, columns), (0, columns, rows)):
        # A value with one partner, though chance would have given many of its rows another.
        partner = others.ravel()[counts.argmax(axis, keepdims=True)]
        is_function = counts.max(axis, keepdims=True) == sizes
        is_ruled_out |= is_function & (sizes * (1 - partner / total) >= MIN_EXPECTED_ROWS)
    is_absent = np.pad(is_ruled_out & (counts == 0), (0, 1))
    if not is_absent.any():
        return np.zeros(len(first.is_impossible), bool)
    return is_absent[first.codes[1], second.codes[1]]


def _find_reversed(first: _CodedColumn, second: _CodedColumn) -> Bools:
    """Rows against an order that every real row has, and that many shuffled rows would break."""
    is_reversed = np.zeros(len(first.is_impossible), bool)
    if first.numbers and second.numbers and first.dimension == second.dimension:
        for low, high in ((first.numbers, second.numbers), (second.numbers, first.numbers)):
            if not (low[0] > high[0]).any() and (low[0] > high[0][::-1]).sum() >= MIN_EXPECTED_ROWS:
                is_reversed |= low[1] > high[1]
    return is_reversed
