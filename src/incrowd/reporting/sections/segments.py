"""The target by segment and the lifts of an experiment, real against protected."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from incrowd.aggregation.grouping import Grouping, find_arm, make_grouping
from incrowd.aggregation.outcomes import MAX_RATES, extract_outcome, make_rate_outcomes
from incrowd.arrays import Z_95, Floats, Ints
from incrowd.blocks import TextTable
from incrowd.core.backends.local import LocalBackend
from incrowd.core.kernels.expressions import evaluate_numbers
from incrowd.core.kernels.partition import Partition
from incrowd.evaluation.exact import ExactSession
from incrowd.evaluation.features import encode_levels
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import PopulationEstimate
from incrowd.io.table import Table as SourceTable
from incrowd.reporting import charts
from incrowd.reporting.document import (
    Finding,
    Section,
    Thresholds,
    join_blocks,
    render_grid,
    render_note,
)
from incrowd.reporting.intervals import IntervalRow, plot_intervals
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Categories
from incrowd.spec.interval import Interval
from incrowd.spec.schema import Schema
from incrowd.spec.values import find_most_common, is_ordered

LIFT_LIMITS = (1.0, 2.0)  # of the mean gap in real standard errors: good, fair
_MAX_CHARTS, _MAX_LEVELS, _MAX_RANGES, _MIN_ROWS, _SAMPLE_ROWS = 6, 8, 6, 30, 5000

_Record = dict[str, Any]


class _GroupMeans(NamedTuple):
    means: Floats
    errors: Floats
    counts: Floats


def build_segment_section(
    real: pl.DataFrame, released: pl.DataFrame, targets: Sequence[str], label: str = "Synthetic"
) -> Section | None:
    """Each target in the segments of the columns that explain most of its variance."""
    if not targets or real.height < 2 * _MIN_ROWS:
        return None
    others = [name for name in real.columns if name in released.columns and name not in targets]
    partitions = [Partition.of(frame.select(others), None) for frame in (real, released)]
    groupings = _infer_groupings(real.select(others))
    codes = [[evaluate_numbers(g.code, p).astype(int) for p in partitions] for g in groupings]
    plots, records = [], []
    for name, is_rate, values in _extract_outcomes(real, released, targets, max_count=1):
        comparisons = []
        for grouping, pair in zip(groupings, codes, strict=True):
            rows = _make_records(
                grouping.labels, _compute_means(pair, values, len(grouping.labels))
            )
            rows = [{"column": grouping.name} | r for r in rows if r["real_rows"] >= _MIN_ROWS]
            comparisons += [rows] * (len(rows) > 1)
        comparisons.sort(key=_compute_explained_variance, reverse=True)
        for rows in comparisons[: _MAX_CHARTS // min(len(targets), 3)]:
            records += [{"target": name} | row for row in rows]
            plots.append(_plot_records(rows, f"{name} by {rows[0]['column']}", is_rate, label))
    if not plots:
        return None
    text = "The target in the segments that tell most about it, with 95% intervals."
    html = join_blocks(text, charts.render_legend(["Real", label]), render_grid(plots))
    return Section("Segments", html, {"segments": records})


def build_lift_section(
    real: pl.DataFrame,
    released: pl.DataFrame,
    treatment: str | None,
    control: str | None,
    targets: Sequence[str],
    label: str = "Synthetic",
) -> Section | None:
    if treatment is None or treatment not in released.columns:
        return None
    arms = list(find_most_common(real[treatment]))
    if (first := find_arm(control or "", arms)) is None:
        return None
    arms.sort(key=lambda arm: (arm != first, arm))
    codes = [encode_levels(frame[treatment], arms) for frame in (real, released)]
    plots, records = [], []
    for name, is_rate, values in _extract_outcomes(real, released, targets, MAX_RATES):
        sides = _compute_means(codes, values, len(arms))
        lifts = [_GroupMeans(m - m[0], np.hypot(e, e[0]), counts) for m, e, counts in sides]
        rows = [row for row in _make_records(arms, lifts)[1:] if row["real_error"] > 0]
        records += [{"outcome": name, "arm": row["segment"]} | row for row in rows]
        plots += [_plot_records(rows, name, is_rate, label, show_zero=True)]
    gaps = [abs(r["protected"] - r["real"]) / r["real_error"] for r in records]
    if not np.isfinite(gaps).any():
        return None
    gap = float(np.nanmean(gaps))
    text = (
        f"The lifts over {first} are off by {gap:.2f} real standard errors on average; "
        "running the experiment again would move them by about 1.1."
    )
    cells = [
        (r["outcome"], r["arm"], r["real"], r["protected"], size)
        for r, size in zip(records, gaps, strict=True)
    ]
    html = join_blocks(
        text,
        charts.render_legend(["Real", label]),
        render_grid(plots),
        TextTable(
            ["Outcome", "Arm", "Real lift", f"{label} lift", "Gap in standard errors"], cells
        ),
        render_note(
            f"Good is a mean gap of at most {LIFT_LIMITS[0]:g}, and poor is over "
            f"{LIFT_LIMITS[1]:g}. These errors treat rows as independent."
        ),
    )
    finding = Finding("Lifts", Thresholds(*LIFT_LIMITS).grade(gap), text)
    return Section("Lifts", html, {"lifts": {"gap": gap, "each": records}}, [finding])


def _extract_outcomes(
    real: pl.DataFrame, released: pl.DataFrame, targets: Sequence[str], max_count: int
) -> Iterator[tuple[str, bool, list[Floats]]]:
    """Each outcome's name, whether it is a rate, and its values in the two tables."""
    for name in targets:
        if name not in released.columns or real[name].dtype.is_temporal() or not real[name].count():
            continue
        levels: list[tuple[str, str | None]] = [(name, None)]
        if not is_ordered(real[name]):
            rates = make_rate_outcomes(name, find_most_common(real[name], MAX_RATES))
            levels = [(rate.name, rate.level) for rate in (rates[1:] if len(rates) == 2 else rates)]
        for title, level in levels[:max_count]:
            values = [extract_outcome(frame[name], level) for frame in (real, released)]
            yield title, bool(np.isin(np.nan_to_num(values[0]), (0, 1)).all()), values


def _infer_groupings(real: pl.DataFrame) -> list[Grouping]:
    """The segments that `summarize` would make without noise, but fewer of them."""
    sample = real.sample(min(real.height, _SAMPLE_ROWS), seed=0)
    weights = {column.name: 1.0 for column in sample if is_ordered(column)}
    encodings = {}
    if weights:
        with closing(LocalBackend(SourceTable.of(sample))) as backend:
            session, population = (
                ExactSession(backend),
                PopulationEstimate(len(sample), len(sample)),
            )
            budget = session.budget.rho_left, session.budget.delta_left
            encodings = infer_columns(session, weights, Schema(), population, *budget).encodings
    for name in (name for name in real.columns if name not in weights):
        levels = tuple(find_most_common(real[name], _MAX_LEVELS))
        encodings[name] = Categories(name, ColumnFormat("category"), levels, True, True)
    return [make_grouping(encoding, _MAX_RANGES) for encoding in encodings.values()]


def _compute_means(codes: Sequence[Ints], values: Sequence[Floats], size: int) -> list[_GroupMeans]:
    """For each table, the means of the groups with codes from 0 to `size` - 1."""
    tables = []
    for code, value in zip(codes, values, strict=True):
        is_counted = np.isfinite(value) & (code >= 0) & (code < size)
        code, value = code[is_counted], value[is_counted]
        counts = np.bincount(code, minlength=size).astype(float)
        with np.errstate(all="ignore"):
            means = np.bincount(code, value, size) / counts
            variances = np.bincount(code, (value - means[code]) ** 2, size) / (counts - 1)
            tables.append(_GroupMeans(means, np.sqrt(variances / counts), counts))
    return tables


def _make_records(labels: Sequence[str], sides: Sequence[_GroupMeans]) -> list[_Record]:
    keys = [side + suffix for side in ("real", "protected") for suffix in ("", "_error", "_rows")]
    columns = dict(zip(keys, [*sides[0], *sides[1]], strict=True))
    return pl.DataFrame({"segment": labels, **columns}).to_dicts()


def _compute_explained_variance(rows: list[_Record]) -> float:
    means, counts = np.array([(row["real"], row["real_rows"]) for row in rows]).T
    return float(counts @ (means - np.average(means, weights=counts)) ** 2)


def _plot_records(
    records: list[_Record], title: str, is_rate: bool, label: str, show_zero: bool = False
) -> str:
    rows = []
    for record in records:
        for side, series in (("real", "Real"), ("protected", label)):
            mean, margin = record[side], Z_95 * record[f"{side}_error"]
            rows.append(
                IntervalRow(record["segment"], Interval(mean, mean - margin, mean + margin), series)
            )
    return plot_intervals(rows, title, is_percent=is_rate, show_zero=show_zero)
