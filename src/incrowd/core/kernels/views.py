"""The meaning of each step of a view, over one partition."""

from functools import singledispatch

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.core.kernels.expressions import aggregate, evaluate_numbers, evaluate_texts, to_indices
from incrowd.core.kernels.partition import Partition, find_run_starts, index_runs, load_kernel
from incrowd.core.kernels.reduction import reduce_rows
from incrowd.spec.expressions import Expr, text
from incrowd.spec.views import Derive, Group, Reduce, Sample, Sort, Step, View, Where

_MAX_PACKED_CODE = 2**31


def apply_view(rows: Partition, view: View) -> Partition:
    for step in view:
        load_kernel(step)
        rows = rows.get_or_compute(step, lambda: step_kernel(step, rows))  # noqa: B023
    return rows


@singledispatch
def step_kernel(step: Step, rows: Partition) -> Partition:
    raise TypeError(f"{type(step).__name__} has no kernel")


step_kernel.register(Reduce, reduce_rows)


@step_kernel.register
def _filter_rows(step: Where, rows: Partition) -> Partition:
    return rows.take(np.flatnonzero(evaluate_numbers(step.condition, rows) > 0))


@step_kernel.register
def _sample_people(step: Sample, rows: Partition) -> Partition:
    keys = evaluate_texts(text(str(rows.frame.person)), rows.take(rows.starts))
    is_kept = keys.hash().to_numpy() / 2.0**64 < step.fraction
    return rows.take(np.flatnonzero(np.repeat(is_kept, rows.sizes)))


@step_kernel.register
def _derive_fields(step: Derive, rows: Partition) -> Partition:
    if not step.within:
        derived = {name: evaluate_numbers(value, rows) for name, value in step.fields}
        return Partition(rows.frame, rows.owner, rows.fields | derived)
    # The owner is the first key, so no group has the rows of two people.
    order, starts = _find_groups(step.within, rows)
    windows, derived = rows.take(order), {}
    windows.owner = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    for name, value in step.fields:
        derived[name] = np.empty(len(rows))
        derived[name][order] = evaluate_numbers(value, windows)
    return Partition(rows.frame, rows.owner, rows.fields | derived)


@step_kernel.register
def _sort_rows(step: Sort, rows: Partition) -> Partition:
    return rows.take(_sort_keys(step.by, rows)["row"].to_numpy())


@step_kernel.register
def _group_rows(step: Group, rows: Partition) -> Partition:
    groups, first_rows = _index_groups(step.by, rows)
    grouped = rows.take(first_rows)
    for name, function, value in step.fields:
        values = evaluate_numbers(value, rows)
        grouped.fields[name] = aggregate(function, values, groups, len(first_rows))
    return grouped


def _index_groups(by: tuple[Expr, ...], rows: Partition) -> tuple[Ints, Ints]:
    """Each row's group, and each group's first row. Groups are in the order of person and `by`."""
    if all(key.op == "constant" for key in by):
        return rows.people, rows.starts

    def compute() -> tuple[Ints, Ints]:
        if len(by) == 1 and (packed := _pack_keys(by[0], rows)) is not None:
            return number_keys(packed)
        return _number_runs(*_find_groups(by, rows))

    return rows.get_or_compute(("groups", by), compute)


def number_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Each row's rank among the distinct `keys`, and the first row of each."""
    if np.all(keys[1:] >= keys[:-1]):
        starts = find_run_starts(keys)
        return index_runs(starts, len(keys)), starts
    order = keys.argsort(stable=True)
    return _number_runs(order, find_run_starts(keys[order]))


def _number_runs(order: Ints, starts: Ints) -> tuple[Ints, Ints]:
    groups = np.empty(len(order), np.intp)
    groups[order] = index_runs(starts, len(order))
    return groups, order[starts]


def _find_groups(by: tuple[Expr, ...], rows: Partition) -> tuple[Ints, Ints]:
    """The stable order of the rows by person and `by`, and where each group starts in it."""
    keys = _sort_keys(by, rows)
    starts = find_run_starts(*(key.rle_id().to_numpy() for key in keys.drop("row")))
    return keys["row"].to_numpy(), starts


def _pack_keys(key: Expr, rows: Partition) -> Ints | None:
    """The person and a code in one integer, which sorts faster. None unless all codes are small."""
    if key.op == "text":
        return None
    values = evaluate_numbers(key, rows)
    codes = to_indices(values, _MAX_PACKED_CODE)
    if not np.all((codes == values) & (codes < _MAX_PACKED_CODE) | np.isnan(values)):
        return None
    return rows.owner.astype(np.int64) * (_MAX_PACKED_CODE + 1) + codes


def _sort_keys(by: tuple[Expr, ...], rows: Partition) -> pl.DataFrame:
    keys = {"owner": pl.Series(rows.owner)} | {
        str(index): evaluate_texts(key, rows)
        if key.op == "text"
        else pl.Series(evaluate_numbers(key, rows) + 0.0)
        for index, key in enumerate(by)
    }
    frame = pl.DataFrame(keys).with_row_index("row")
    return frame.sort(list(keys), nulls_last=True, maintain_order=True)
