"""The meaning of each expression and vector, over one partition."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, singledispatch
from itertools import batched
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats, Ints, classify_residues, tabulate
from incrowd.core.kernels.partition import Partition, load_kernel
from incrowd.io import cells
from incrowd.io.dictionaries import factorize
from incrowd.spec.column_formats import SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.expressions import Aggregate, Expr
from incrowd.spec.functions import DTYPES, evaluate_typed
from incrowd.spec.queries import Stack, Vectors
from incrowd.spec.values import to_typed_series

if TYPE_CHECKING:
    from incrowd.core.kernels.factored import FactoredVectors


def _compute_month_number(seconds: Floats) -> Floats:
    """Whole months since January 1970."""
    days = np.nan_to_num(seconds // SECONDS_PER_DAY).clip(-1e7, 1e7).astype("datetime64[D]")
    return np.where(np.isnan(seconds), np.nan, days.astype("datetime64[M]").astype(float))


def _select_values(condition: Floats | Bools, then: Floats, otherwise: Floats) -> Floats:
    """`np.where`, which is slow, unless the condition is the same in every row."""
    holds = condition > 0
    true_count = np.count_nonzero(holds)
    chosen = then if true_count else otherwise
    if true_count in (0, len(holds)) and len(chosen) == len(holds) > 1:
        return chosen
    return np.where(holds, then, otherwise)


_NUMPY_FUNCTION_NAMES = (
    "add subtract multiply divide power minimum maximum abs sign floor round sqrt exp "
    "log log1p log2 log10 sin cos less equal"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY_FUNCTION_NAMES.split()},
    "modulo": np.mod,
    "at_most": np.less_equal,
    "is_missing": np.isnan,
    "where": _select_values,
    "fill": lambda values, default: _select_values(np.isnan(values), default, values),
    "month_number": _compute_month_number,
    "decimals": cells.count_decimals,
}
_READS: dict[str, Callable[..., Floats]] = {
    "number": cells.parse_numbers,
    "level": cells.parse_levels,
    "form": lambda column: cells.classify_forms(column).astype(np.int16),  # a smaller cache entry
    "date_trait": cells.classify_dates,
}
_ROW_WISE = {*_FUNCTIONS, "constant", "cut", "lookup", "residue"}


def evaluate_texts(expr: Expr, rows: Partition) -> pl.Series:
    if expr.op == "first_text":
        return _evaluate_first_text(expr, rows)
    if expr.op != "text":
        raise TypeError(f"{expr.op} gives a number, not a text")
    name, *settings = expr.params
    return rows.frame.read(str(name), cells.parse_texts, *settings).gather(
        rows.frame.codes(str(name))
    )


def encode_texts(expr: Expr, rows: Partition) -> tuple[pl.Series, Ints]:
    """Distinct texts, among them all of `evaluate_texts`, and each row's index among those."""
    if expr.op != "text":
        return cells.factorize(evaluate_texts(expr, rows))
    name, *settings = expr.params
    texts, codes = rows.frame.read(str(name), _factorize_texts, *settings)
    return texts, rows.frame.expand(str(name), codes)


def _factorize_texts(column: pl.Series, literals: tuple[str, ...]) -> tuple[pl.Series, Ints]:
    return cells.factorize(cells.parse_texts(column, literals))


def _evaluate_first_text(expr: Expr, rows: Partition) -> pl.Series:
    texts = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
    is_open = np.ones(len(rows), bool)
    for index, (condition, key) in enumerate(batched(expr.args, 2, strict=True)):
        holds = evaluate_numbers(condition, rows) > 0
        indices, is_open = np.flatnonzero(is_open & holds), is_open & ~holds
        if key.op == "text":
            keys = f"{index}:" + evaluate_texts(key, rows).gather(indices)
        else:  # each distinct number is formatted once
            numbers = pl.Series(evaluate_numbers(key, rows)[indices] + 0.0, nan_to_null=True)
            values, codes = factorize(numbers)
            keys = (f"{index}:" + values.cast(pl.String)).gather(codes)
        texts = keys if len(keys) == len(rows) else texts.scatter(indices, keys)
    return texts


def evaluate_numbers(expr: Expr, rows: Partition) -> Floats:
    """One float for each row. The caller must not change the array."""
    with np.errstate(all="ignore"):  # a warning would reveal some row's value
        return _evaluate(expr, rows)


def evaluate_codes(expr: Expr, size: int, rows: Partition) -> Ints:
    """The `to_indices` of each row's number."""
    with np.errstate(all="ignore"):
        if name := _get_sole_column(expr):
            return rows.frame.expand(name, to_indices(_evaluate_distinct(expr, rows), size))
        return to_indices(_evaluate(expr, rows), size)


def rows_by_code(expr: Expr, size: int, rows: Partition) -> Ints:
    """How many rows have each of the `evaluate_codes`."""
    if (name := _get_sole_column(expr)) and name not in rows.frame.unencoded:
        indices = to_indices(_evaluate_distinct(expr, rows), size)
        return tabulate([indices], [size + 1], rows.frame.tallies(name))
    if expr.op == "cut" and size == len(expr.params) + 1:  # a sort beats a search for each row
        values = np.sort(evaluate_numbers(expr.args[0], rows))
        ends = np.searchsorted(values, np.sort(np.array([*expr.params, np.nan], float)))
        return np.diff(ends, prepend=0, append=len(values))
    return tabulate([evaluate_codes(expr, size, rows)], [size + 1])


def find_sole_column(expr: Expr) -> str | None:
    """The column whose cell alone decides a number or a text, if there is one."""
    if expr.op == "first_text":
        names = set(map(find_sole_column, expr.args))
        return names.pop() if len(names) == 1 else None
    return str(expr.params[0]) if expr.op == "text" else _get_sole_column(expr) or None


@lru_cache(2**14)
def _get_sole_column(expr: Expr) -> str | None:
    """The column whose cell alone decides the expression; "" for a constant, else None."""
    if expr.op in _READS:
        return str(expr.params[0])
    names = {_get_sole_column(arg) for arg in expr.args} - {""}
    return next(iter(names), "") if expr.op in _ROW_WISE and len(names) < 2 else None


def _evaluate_distinct(expr: Expr, rows: Partition) -> Floats:
    """An expression of one column, for each of its distinct values rather than for each row."""
    if expr.op == "constant":
        return np.array(expr.params)
    if expr.op not in _READS:
        return _apply_row_wise(expr, [_evaluate_distinct(arg, rows) for arg in expr.args])
    name, *settings = expr.params
    return np.asarray(rows.frame.read(str(name), _READS[expr.op], *settings), float)


def _apply_row_wise(expr: Expr, args: list[Floats]) -> Floats:
    params: tuple[Any, ...] = expr.params
    if expr.op == "cut":
        counts = np.searchsorted(np.sort(params), args[0], "right").astype(float)
        return _select_values(np.isnan(args[0]), args[0], counts)
    if expr.op == "residue":
        return classify_residues(args[0], params)
    if expr.op == "lookup":
        return np.array([*params, np.nan])[to_indices(args[0], len(params))]
    return np.asarray(_FUNCTIONS[expr.op](*args), float)


def _evaluate(expr: Expr, rows: Partition) -> Floats:
    if name := _get_sole_column(expr):
        return rows.frame.expand(name, _evaluate_distinct(expr, rows))
    if name == "":
        return np.broadcast_to(_evaluate_distinct(expr, rows), len(rows))
    if expr.op in ("cell", "literal", "apply"):
        return evaluate_series(expr, rows).cast(pl.Float64, strict=False).to_numpy()
    args = [_evaluate(arg, rows) for arg in expr.args]
    params: tuple[Any, ...] = expr.params
    match expr.op:
        case "field":
            return rows.fields[params[0]]
        case "per_person":
            return aggregate(params[0], args[0], rows.people, len(rows.starts)).take(rows.people)
        case "position":
            return (np.arange(len(rows)) - np.repeat(rows.starts, rows.sizes)).astype(float)
        case "lag":
            source = np.arange(len(rows)) - params[0]
            inside = source.clip(0, max(len(rows) - 1, 0))
            is_same_person = (source == inside) & (rows.owner[inside] == rows.owner)
            return np.where(is_same_person, args[0][inside], np.nan)
        case "length":
            if not params[1]:
                return compute_norms(evaluate_vectors(params[0], rows))
            return np.repeat(compute_norms(sum_by_person(params[0], rows)), rows.sizes)
    return _apply_row_wise(expr, args)


def evaluate_series(
    expr: Expr, rows: Partition, defined: Mapping[str, pl.Series] = {}
) -> pl.Series:
    """A typed expression's value in each row. It may read `defined` as if they were columns."""

    # Polars treats a column of length 1 as a scalar, and rounds a scalar power differently.
    # An extra null row keeps a row's value independent of whether its partition has other rows.
    def read_cell(leaf: Expr) -> pl.Series:
        name, column_format = str(leaf.params[0]), cast(ColumnFormat, leaf.params[1])
        if name in defined:
            values = defined[name].cast(DTYPES[column_format.kind], strict=False)
            return values.extend_constant(None, 1)
        values = rows.frame.read(name, _parse_typed, column_format)
        return values.gather(rows.frame.codes(name)).extend_constant(None, 1)

    return evaluate_typed(expr, read_cell, len(rows) + 1).head(len(rows))


def _parse_typed(column: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Cells as values of the format's kind, not rounded to the format's precision."""
    if not column_format.is_ordered:
        texts = cells.parse_texts(column, column_format.literals)
        if column_format.kind == "boolean":
            return texts.replace_strict({"true": True, "false": False}, default=None)
        return texts
    if column_format.kind == "integer":
        return cells.parse_integers(column, replace(column_format, decimals=0))
    values = cells.parse_numbers(column, column_format)
    if column_format.kind == "number":
        return pl.Series(values, nan_to_null=True)
    return to_typed_series("", values, ColumnFormat(column_format.kind, resolution="second"))


def to_indices(codes: Floats, size: int) -> Ints:
    """Codes as small integers, with `size` for any that is missing or out of range."""
    indices = _select_values((codes >= 0) & (codes < size), codes, np.array([size], float))
    return indices.astype(np.min_scalar_type(size))


def aggregate(how: Aggregate, values: Floats, groups: Ints, group_count: int) -> Floats:
    """One value for each group, missing values left out. Sums add up in the order of the rows."""
    if how in ("min", "max"):
        extremes = np.full(group_count, np.nan)
        (np.fmin if how == "min" else np.fmax).at(extremes, groups, values)
        return extremes
    is_missing = np.isnan(values)
    if has_missing := is_missing.any():
        groups, values = groups[~is_missing], values[~is_missing]
    if how == "sum" and not has_missing:
        return np.bincount(groups, values, group_count).astype(float, copy=False)
    count = np.bincount(groups, minlength=group_count).astype(float)
    if how == "count":
        return count
    with np.errstate(all="ignore"):
        total = np.bincount(groups, values, group_count)
        return total / count if how == "mean" else np.where(count > 0, total, np.nan)


def evaluate_vectors(spec: Vectors, rows: Partition) -> Floats:
    """A matrix with one row for each of `rows`. The caller must not change it."""
    load_kernel(spec)
    with np.errstate(all="ignore"):
        return vector_kernel(spec, rows)


def sum_by_person(spec: Vectors, rows: Partition) -> Floats:
    matrix = evaluate_vectors(spec, rows)
    with np.errstate(all="ignore"):
        return np.add.reduceat(matrix, rows.starts) if rows.has_repeats else matrix


def compute_norms(matrix: Floats) -> Floats:
    """Squares add up in the order of the columns, whatever the matrix's layout and height."""
    totals, squares = np.zeros(len(matrix)), np.empty(len(matrix))
    for column in matrix.T:
        totals += np.square(column, out=squares, dtype=float)
    return np.sqrt(totals, out=totals)


@singledispatch
def vector_kernel(spec: Vectors, rows: Partition) -> Floats:
    if factored := factored_kernel(spec, rows):
        return (factored.columns * factored.factors).T
    raise TypeError(f"{type(spec).__name__} has no kernel")


@singledispatch
def factored_kernel(spec: Vectors, rows: Partition) -> FactoredVectors | None:
    """For vectors that are a direction times a factor, which can be clipped in one pass."""
    return None


@vector_kernel.register
def _evaluate_stack(spec: Stack, rows: Partition) -> Floats:
    def build() -> Floats:
        columns = np.array([evaluate_numbers(value, rows) for value in spec.values], float)
        columns[~np.isfinite(columns)] = 0.0
        return columns.T

    return rows.get_or_compute(spec, build)
