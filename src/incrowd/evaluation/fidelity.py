"""How closely a protected table follows the real one, in each column and each pair of columns."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints, tabulate
from incrowd.evaluation.features import drop_nans, encode_levels, to_numbers
from incrowd.io.sample import sample_rows
from incrowd.spec.values import find_most_common, is_ordered

MAX_DISCRETE_VALUES = 10
MAX_PAIRED_COLUMNS = 150
MIN_STRONG_DEPENDENCE = 0.1  # the Cramér's V from which an association is worth keeping
MEAN_SHIFT_THRESHOLD = 0.25  # the relative error from which a mean, a total or a row count is off
_NEAR_ZERO = 0.2  # of the mean absolute value: a smaller mean is no scale for an error
_MAX_PAIR_CELLS = 200_000_000  # rows times pairs


@dataclass(frozen=True)
class Discretizer:
    """A real column's cells: its deciles, its few numbers or its common categories, and missing."""

    edges: Floats | None
    levels: tuple[str, ...] = ()

    @classmethod
    def fit(cls, real: pl.Series) -> Discretizer:
        if not is_ordered(real):
            return cls(None, find_most_common(real))
        observed = drop_nans(to_numbers(real))
        distinct = np.unique(observed)
        if len(distinct) > MAX_DISCRETE_VALUES:
            # A spike at the largest value would otherwise share a cell with all below it.
            deciles = np.quantile(observed, np.arange(1, 10) / 10)
            return cls(np.unique(deciles.clip(max=distinct[-2])))
        if len(distinct) == 1:
            return cls(np.r_[np.nextafter(distinct, -np.inf), distinct])
        return cls(distinct[:-1] + np.diff(distinct) / 2)

    @property
    def size(self) -> int:
        return len(self.levels if self.edges is None else self.edges) + 2

    def encode(self, column: pl.Series) -> Ints:
        if self.edges is None:
            return encode_levels(column, self.levels)
        numbers = to_numbers(column)
        return np.where(np.isnan(numbers), self.size - 1, np.searchsorted(self.edges, numbers))

    def compute_fractions(self, column: pl.Series) -> Floats:
        return np.bincount(self.encode(column), minlength=self.size) / len(column)


@dataclass(frozen=True)
class Contrast:
    """One figure from each table."""

    real: float
    protected: float


@dataclass(frozen=True)
class ColumnFit:
    column: str
    distance: float  # total variation: the fraction of rows that would have to change cell
    chance: float  # the distance of a fresh sample of customers, of the protected table's size
    missing: Contrast
    mean: Contrast | None
    deviation: Contrast | None
    is_shifted: bool  # cells of a tenth of the rows cannot see a long tail that moves the mean
    lost: float  # the fraction of real rows with an absent category or a number out of range


@dataclass(frozen=True)
class PairFit:
    columns: tuple[str, str]
    distance: float
    strength: Contrast  # Cramér's V
    kept: float  # how much of the real pattern the protected pair shows, from 0 to 1


def compare_columns(real: pl.DataFrame, protected: pl.DataFrame) -> list[ColumnFit]:
    return [_compare_column(column, protected[column.name]) for column in real]


def compare_pairs(real: pl.DataFrame, protected: pl.DataFrame) -> list[PairFit]:
    bins = {name: Discretizer.fit(real[name]) for name in real.columns[:MAX_PAIRED_COLUMNS]}
    pairs = list(itertools.combinations(bins, 2))
    frames = [sample_rows(f, _MAX_PAIR_CELLS // max(len(pairs), 1)).rows for f in (real, protected)]
    codes = [{name: bins[name].encode(frame[name]) for name in bins} for frame in frames]
    return [
        _compare_pair(a, b, *(tabulate([c[a], c[b]], [bins[a].size, bins[b].size]) for c in codes))
        for a, b in pairs
    ]


def compute_dependence_kept(pairs: list[PairFit]) -> float | None:
    """The mean of `kept` over the strong real associations, weighted by their strength."""
    strong = [pair for pair in pairs if pair.strength.real >= MIN_STRONG_DEPENDENCE]
    weights = [pair.strength.real for pair in strong]
    return float(np.average([pair.kept for pair in strong], weights=weights)) if strong else None


def compute_relative_error(figure: Contrast, magnitude: float) -> float:
    """The error of a mean or a total; `magnitude` is that figure of the real absolute values."""
    scale = abs(figure.real) if abs(figure.real) >= _NEAR_ZERO * magnitude else magnitude
    error = abs(figure.protected - figure.real)
    return error / scale if scale else float(error > 0)


def _compare_column(real: pl.Series, protected: pl.Series) -> ColumnFit:
    cells = Discretizer.fit(real)
    real_fractions, fractions = cells.compute_fractions(real), cells.compute_fractions(protected)
    variances = real_fractions * (1 - real_fractions) * (1 / len(real) + 1 / len(protected))
    baseline = float(np.sqrt(variances / (2 * math.pi)).sum())
    mean, deviation, is_shifted = None, None, False
    if real.dtype.is_numeric():
        observed = [drop_nans(to_numbers(column)) for column in (real, protected)]
        if all(map(len, observed)):
            mean = Contrast(*(float(numbers.mean()) for numbers in observed))
            deviation = Contrast(*(float(numbers.std()) for numbers in observed))
            magnitude = float(np.abs(observed[0]).mean())
            is_shifted = compute_relative_error(mean, magnitude) >= MEAN_SHIFT_THRESHOLD
    lost = _count_lost_rows(real, protected) / len(real)
    missing = Contrast(float(real_fractions[-1]), float(fractions[-1]))
    distance = _compute_tvd(real_fractions, fractions)
    return ColumnFit(real.name, distance, baseline, missing, mean, deviation, is_shifted, lost)


def _count_lost_rows(real: pl.Series, protected: pl.Series) -> int:
    if not is_ordered(real):
        return int((~real.cast(pl.String).is_in(protected.cast(pl.String).implode())).sum())
    numbers, released = to_numbers(real), to_numbers(protected)
    return int(((numbers < np.fmin.reduce(released)) | (numbers > np.fmax.reduce(released))).sum())


def _compare_pair(first: str, second: str, real: Ints, protected: Ints) -> PairFit:
    pattern, signal, strength = _measure_dependence(real)
    protected_pattern, _, protected_strength = _measure_dependence(protected)
    kept = float(np.clip((pattern * protected_pattern).sum() / signal, 0, 1)) if signal else 1.0
    distance = _compute_tvd(real / real.sum(), protected / protected.sum())
    return PairFit((first, second), distance, Contrast(strength, protected_strength), kept)


def _measure_dependence(counts: Ints) -> tuple[Floats, float, float]:
    """Pearson residuals, their bias-corrected sum of squares, and Cramér's V from that."""
    joint = counts / counts.sum()
    rows, columns = joint.sum(1), joint.sum(0)
    independent = np.outer(rows, columns)
    residuals = (joint - independent) / np.sqrt(np.where(independent > 0, independent, 1))
    degrees = np.count_nonzero(rows) - 1, np.count_nonzero(columns) - 1
    if not min(degrees):
        return residuals, 0.0, 0.0
    signal = max(0.0, float((residuals**2).sum() - math.prod(degrees) / (counts.sum() - 1)))
    return residuals, signal, math.sqrt(signal / min(degrees))


def _compute_tvd(fractions: Floats, others: Floats) -> float:
    return float(np.abs(fractions - others).sum() / 2)
