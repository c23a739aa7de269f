"""A column's categories: partition selection finds common labels, then every level is counted."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats
from incrowd.inference.noisy_counts import (
    PROBABLE_Z,
    SIGNIFICANT_Z,
    UNDECIDED_Z,
    OneWayMarginal,
    is_significant,
)
from incrowd.inference.rare_labels import Vocabulary
from incrowd.inference.session import Session
from incrowd.inference.shrinkage import shrink_counts
from incrowd.spec.column_formats import OTHER, ColumnFormat
from incrowd.spec.encodings import Categories
from incrowd.spec.expressions import Expr, call, cut, level, lookup, number, text, where
from incrowd.spec.labels import NOT_ALWAYS_MISSING, find_contacts, find_literals, is_personal
from incrowd.spec.queries import Axis, Count, PartitionSelection
from incrowd.spec.schema import ColumnSchema, Schema
from incrowd.spec.views import View

MAX_CATEGORIES = 2000
_LATER_ROUND_FRACTION = 0.7  # of the budget that is left
_MAX_ROUNDS, _FIRST_ROUND_FRACTION = 3, 0.55


@dataclass(frozen=True)
class CandidateLevels:
    column_format: ColumnFormat  # if it is ordered, `values` are ascending numbers
    values: tuple[str, ...]
    required: Collection[str]  # the values that stay whatever their counts
    vocabulary: Vocabulary | None = None  # those of `values` that only a public list suggests


@dataclass(frozen=True)
class CountedLevels:
    encoding: Categories
    marginal: OneWayMarginal
    other_fraction: float  # of all rows, those whose value was too rare to be named


def read_clamped_number(
    name: str, column_format: ColumnFormat, low: float | None, high: float | None
) -> Expr:
    value = number(name, column_format)
    value = value if low is None else call("maximum", value, low)
    return value if high is None else call("minimum", value, high)


def encode_levels(
    name: str,
    column_format: ColumnFormat,
    levels: Sequence[str],
    low: float | None,
    high: float | None,
) -> Expr:
    """A cell's index among `levels`, or len(levels). Numbers match by value, after clamping."""
    if not column_format.is_ordered:
        return level(name, levels)
    value, numbers = read_clamped_number(name, column_format, low, high), list(map(float, levels))
    index = cut(value, numbers) - 1
    return where(lookup(index, numbers).equals(value), index, index * 0 + len(numbers))


def select_category_names(
    session: Session,
    weights: Mapping[str, float],
    rho: float,
    delta: float,
    caps: Mapping[str, int] | None = None,
    declared: Collection[str] = (),
    view: View = (),
) -> dict[str, dict[str, float]]:
    """Each column's commonest labels, with noisy numbers of people: one label each, or `caps`.

    A column of personal values gives none, unless it is among those `declared` to be categories.
    """
    selected = select_labels(session, weights, rho, delta, caps, view)
    return {name: select_categories(name, selected[name], name in declared) for name in weights}


def select_labels(
    session: Session,
    weights: Mapping[str, float],
    rho: float,
    delta: float,
    caps: Mapping[str, int] | None = None,
    view: View = (),
) -> dict[str, dict[str, float]]:
    """As `select_category_names`, but before any label is filtered out."""
    if delta <= 0:
        return {name: {} for name in weights}
    total_weight = sum(weights.values())
    requests = [
        (
            PartitionSelection(text(name, NOT_ALWAYS_MISSING), view, (caps or {}).get(name, 1)),
            rho * weight / total_weight,
            delta * (1 - 1e-9) / len(weights),
        )
        for name, weight in weights.items()
    ]
    return dict(zip(weights, session.keys(requests, "category names"), strict=True))


def select_categories(
    name: str, label_counts: Mapping[str, float], is_declared: bool = False
) -> dict[str, float]:
    """The commonest of the selected labels, without personal or missing values."""
    labels, counts = to_series(label_counts)
    missing_words = set(NOT_ALWAYS_MISSING) - set(find_literals(name, labels))
    is_present = ~labels.is_in(list(missing_words))
    labels, counts = labels.filter(is_present), counts.filter(is_present)
    if not is_declared and is_personal(name, labels, counts):
        return {}
    commonest = sorted(labels.filter(~find_contacts(labels)), key=lambda x: -label_counts[x])
    return {label: label_counts[label] for label in commonest[:MAX_CATEGORIES]}


def to_series(label_counts: Mapping[str, float]) -> tuple[pl.Series, pl.Series]:
    labels = pl.Series(list(label_counts), dtype=pl.String)
    return labels, pl.Series(list(label_counts.values()), dtype=pl.Float64)


def normalize_numbers(label_counts: Mapping[str, float], decimal_mark: str) -> dict[str, float]:
    """The labels that are finite numbers, with one notation for each value."""
    normalized: dict[str, float] = defaultdict(float)
    for label, count in label_counts.items():
        with suppress(ValueError):
            if math.isfinite(value := float(label.replace(decimal_mark, "."))):
                normalized[f"{value:.15g}"] += count
    return normalized


def list_candidates(
    column_format: ColumnFormat,
    words: Sequence[str],
    labels: Collection[str],
    keeps_words: bool,
    vocabulary: Vocabulary | None = None,
) -> CandidateLevels:
    """Public `words`, then the selected `labels`, in which `Week 2` precedes `Week 10`."""

    def split_digits(label: str) -> list[str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", label)]

    unordered = [*labels, *(vocabulary.words if vocabulary else ())]
    ordered = sorted(unordered, key=float if column_format.is_ordered else split_digits)
    values = tuple(value for value in dict.fromkeys([*words, *ordered]) if value != OTHER)
    return CandidateLevels(
        column_format, values, set(values if keeps_words else labels), vocabulary
    )


def count_categories(
    session: Session,
    candidates: Mapping[str, CandidateLevels],
    weights: Mapping[str, float],
    schema: Schema,
    rho: float,
) -> dict[str, CountedLevels]:
    """Count each column's candidates, again while any is undecided, and keep those that occur."""
    queries, is_required, sums = {}, {}, {}
    for name, levels in candidates.items():
        declared, size = schema[name], len(levels.values)
        code = encode_levels(name, levels.column_format, levels.values, declared.min, declared.max)
        queries[name], sums[name] = (
            Count((Axis(code.fill(size + 1), size + 2),)),
            np.zeros(size + 2),
        )
        settled = {*levels.required, *(levels.vocabulary.words if levels.vocabulary else ())}
        is_listed = [value in settled for value in levels.values]
        is_required[name] = np.array([*is_listed, False, bool(declared.missing)])
    precisions, pending = dict.fromkeys(candidates, 0.0), list(candidates)
    unit = rho * _FIRST_ROUND_FRACTION / sum(weights[name] for name in pending) if pending else 0.0
    session = session.allocate(rho)
    for _ in range(_MAX_ROUNDS):
        requests = [(queries[name], unit * weights[name]) for name in pending]
        for name, noisy in zip(pending, session.measure(requests, "single columns"), strict=True):
            sums[name] += noisy.values / noisy.sigma**2
            precisions[name] += noisy.sigma**-2
        pending = [
            n for n in pending if _is_undecided(sums[n] / precisions[n] ** 0.5, is_required[n])
        ]
        if not pending:
            break
        unit = min(
            2 * unit,
            _LATER_ROUND_FRACTION
            * session.budget.rho_left
            / sum(weights[name] for name in pending),
        )
    return {
        name: _select_levels(
            Categories(name, levels.column_format, levels.values, True, True),
            sums[name] / precisions[name],
            precisions[name] ** -0.5,
            is_required[name],
            schema[name],
            levels.vocabulary,
        )
        for name, levels in candidates.items()
    }


def _is_undecided(z_scores: Floats, is_required: Bools) -> bool:
    """One of a pair of words, such as yes and no, is likelier rare than absent."""
    min_z = np.full(len(z_scores), UNDECIDED_Z)
    min_z[: 2 * (len(z_scores) == 4)] = UNDECIDED_Z / 4
    return bool(np.any((z_scores > min_z) & (z_scores < SIGNIFICANT_Z) & ~is_required))


def _select_levels(
    candidates: Categories,
    counts: Floats,
    stddev: float,
    is_required: Bools,
    declared: ColumnSchema,
    vocabulary: Vocabulary | None,
) -> CountedLevels:
    """The last two of `counts` are of unlisted and of missing values."""
    variances = np.full(len(counts), stddev**2)
    if vocabulary and vocabulary.words:
        indices = np.flatnonzero(np.isin(candidates.values, vocabulary.words))
        counts[indices], variances[indices] = shrink_counts(
            counts[indices], stddev, vocabulary.people
        )
        is_required[indices] = counts[indices] > 0
    has_other = is_significant(counts[-2], stddev)
    other_fraction = float(counts[-2] / counts.clip(0).sum()) if has_other else 0.0
    is_closed = declared.values is not None or candidates.column_format.kind == "boolean"
    if is_closed or not has_other:  # an unlisted value then counts as missing
        counts[-2:] = 0, counts[-2:].sum() if has_other else counts[-1]
    thresholds = np.r_[np.full(len(counts) - 2, PROBABLE_Z), SIGNIFICANT_Z, SIGNIFICANT_Z]
    is_kept = is_required | is_significant(counts, stddev, thresholds)
    is_kept[-1] &= declared.missing is not False
    if not is_kept.any():
        is_kept[np.argmax(counts)] = True
    values = tuple(value for value, keep in zip(candidates.values, is_kept, strict=False) if keep)
    encoding = replace(
        candidates, values=values, has_other=bool(is_kept[-2]), has_missing=bool(is_kept[-1])
    )
    marginal = OneWayMarginal(counts[is_kept], variances[is_kept])
    return CountedLevels(encoding, marginal, other_fraction)
