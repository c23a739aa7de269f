"""Columns that vary between siblings: the rows of one parent, which may be a person.

Each is drawn at a quantile of its distribution in the row. The quantiles come from a latent
Gaussian vector: a constant level for the group of siblings plus a first-order autoregression.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from incrowd.arrays import Bools, Floats, Ints, compute_matrix_power
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.values import to_typed_series
from incrowd.synthesis.marginal.chain import Codes, ConditionalDistribution
from incrowd.synthesis.relational.siblings import Cohort

_TREND_ROUNDS, _REDRAW_ROUNDS = 3, 20
_MAX_PERSISTENCE = 0.97


@dataclass(frozen=True, eq=False)
class LatentProcess:
    """Covariances: between groups' levels, within a group, and with the previous row."""

    between: Floats
    within: Floats
    lagged: Floats

    @classmethod
    def make_empty(cls) -> LatentProcess:
        return cls(*np.zeros((3, 0, 0)))

    @classmethod
    def project(cls, between: Floats, within: Floats, lagged: Floats) -> LatentProcess:
        """The nearest stationary process whose columns have variance 1."""
        between = compute_matrix_power(between, 1)
        within = compute_matrix_power(within, 1, floor=2e-3)
        scale = np.diag((between + within).diagonal() ** -0.5)
        between, within, lagged = (scale @ part @ scale for part in (between, within, lagged))
        root, inverse = compute_matrix_power(within, 0.5), compute_matrix_power(within, -0.5)
        left, singular_values, right = np.linalg.svd(inverse @ lagged @ inverse)
        lagged = root @ (left * singular_values.clip(0, _MAX_PERSISTENCE)) @ right @ root
        return cls(between, within, lagged)

    def draw_normals(self, groups: Ints, rng: np.random.Generator) -> Floats:
        """Rows by columns, for rows that are sorted by group."""
        sizes, width = np.bincount(groups), len(self.within)
        transition = self.lagged @ compute_matrix_power(self.within, -1)
        shocks = rng.standard_normal((len(groups), width))
        path = shocks @ compute_matrix_power(self.within - transition @ self.lagged.T, 0.5)
        starts = np.cumsum(sizes) - sizes
        path[starts] = shocks[starts] @ compute_matrix_power(self.within, 0.5)
        for position in range(1, sizes.max()):
            rows = starts[sizes > position] + position
            path[rows] += path[rows - 1] @ transition.T
        # Groups' levels are stratified, which reduces the sampling error of a small panel.
        ranks = rng.permuted(np.tile(np.arange(len(sizes)), (width, 1)), axis=1).T
        levels = ndtri((ranks + rng.random(ranks.shape)) / len(sizes))
        return path + (levels @ compute_matrix_power(self.between, 0.5))[groups]

    def draw_quantiles(self, column: int, groups: Ints, rng: np.random.Generator) -> Floats:
        """For categories, which have no order: the group's draw, the previous, or a new one."""
        size, persistence = len(groups), self.lagged[column, column] / self.within[column, column]
        is_repeat = (rng.random(size) < persistence) & np.r_[False, groups[1:] == groups[:-1]]
        is_shared = rng.random(size) < self.between[column, column] ** 0.5
        draws = np.where(is_shared, rng.random(groups[-1] + 1)[groups], rng.random(size))
        return draws[np.maximum.accumulate(np.where(is_repeat, 0, np.arange(size)))]


@dataclass(frozen=True, eq=False)
class VaryingColumn:
    """A column that varies between siblings. Its score is its value, standardized and clamped."""

    encoding: Encoding
    link: ConditionalDistribution
    mean: float
    stddev: float
    max_score: float
    level_values: tuple[int, ...] = ()  # of a categorical column: 0 or 1 for each level
    length_effect: float = 0.0  # on its latent normal, of the log of the group's number of rows
    trend: Floats | None = None  # the mean score in each period, less the overall one
    # Set if the column holds another's changes. Below 0, the fraction of that one's distance from
    # its mean that a step undoes; above 0, the fraction of the variance that is a group's drift.
    momentum: float | None = None
    drift: float = 0.0  # of all groups' changes, as a shift of their latent normals
    is_unique: bool = False  # no two siblings have the same named category

    def draw_values(self, codes: Codes, quantiles: Floats) -> tuple[Ints, Floats]:
        levels, within = self.link.at(codes, quantiles)
        if isinstance(self.encoding, Bins):
            return levels, self.encoding.at(levels, within)
        return levels, np.array(self.level_values, float)[levels]

    def compute_scores(self, values: Floats) -> Floats:
        scores = np.nan_to_num((values - self.mean) / self.stddev)
        return scores.clip(-self.max_score, self.max_score)

    def draw_with_trend(
        self, codes: Codes, normals: Floats, periods: Ints | None
    ) -> tuple[Ints, Floats]:
        """Shift each period's `normals` until its mean score is the measured one."""
        levels, values = self.draw_values(codes, ndtr(normals))
        if self.trend is None or periods is None:
            return levels, values
        counts, scores = (
            np.bincount(periods, minlength=len(self.trend)),
            self.compute_scores(values),
        )
        slope = max(float(np.mean(scores * normals)), 0.2)
        targets, shifts = scores.mean() + self.trend, np.zeros(len(counts))
        for _ in range(_TREND_ROUNDS):
            sums = np.bincount(periods, self.compute_scores(values), len(counts))
            shifts = (shifts + (targets * counts - sums) / (counts + 10) / slope).clip(-3, 3)
            levels, values = self.draw_values(codes, ndtr(normals + shifts[periods]))
        return levels, values

    def draw_category(
        self, codes: Codes, quantiles: Floats, groups: Ints, rng: np.random.Generator
    ) -> tuple[Ints, Floats]:
        levels, values = self.draw_values(codes, quantiles)
        for _ in range(_REDRAW_ROUNDS * self.is_unique):
            if not len(rows := np.flatnonzero(self.find_repeats(levels, groups))):
                break
            parents = {name: column[rows] for name, column in codes.items()}
            levels[rows], values[rows] = self.draw_values(parents, rng.random(len(rows)))
        return levels, values

    def find_repeats(self, levels: Ints, groups: Ints) -> Bools:
        """The rows whose category is named, and is also that of an earlier sibling."""
        is_first = pl.Series(groups * np.int64(self.encoding.size) + levels).is_first_distinct()
        return ~is_first.to_numpy() & (levels < count_single_values(self.encoding))

    def to_series(self, levels: Ints, values: Floats, rng: np.random.Generator) -> pl.Series:
        if isinstance(encoding := self.encoding, Bins):
            return to_typed_series(encoding.name, values, encoding.column_format)
        return encoding.decode(levels, rng)


def count_single_values(encoding: Encoding) -> int:
    """How many of the first levels are one named value each: none, for a histogram."""
    if not isinstance(encoding, Bins):
        return len(encoding.values)
    is_discrete = encoding.lows == encoding.highs and len(encoding.lows) == encoding.ordered_size
    return encoding.ordered_size * is_discrete


def draw_columns(
    columns: Sequence[VaryingColumn],
    process: LatentProcess,
    cohort: Cohort,
    rng: np.random.Generator,
) -> list[tuple[Ints, Floats]]:
    """Each column's levels and values."""
    if not columns:
        return []
    codes, drawn = dict(cohort.codes), []
    normals = process.draw_normals(cohort.groups, rng)
    log_sizes = np.log(np.bincount(cohort.groups))
    log_sizes = (log_sizes - log_sizes.mean())[cohort.groups]
    for index, column in enumerate(columns):
        if column.momentum is not None:
            changes = _draw_changes(column.momentum, cohort, rng) + column.drift
            drawn.append(column.draw_with_trend(codes, changes, cohort.periods))
        elif isinstance(column.encoding, Bins) and not column.is_unique:
            shifted = normals[:, index] + column.length_effect * log_sizes
            drawn.append(column.draw_with_trend(codes, shifted, cohort.periods))
        else:
            quantiles = process.draw_quantiles(index, cohort.groups, rng)
            drawn.append(column.draw_category(codes, quantiles, cohort.groups, rng))
        codes[column.encoding.name] = drawn[-1][0]
    return drawn


def _draw_changes(momentum: float, cohort: Cohort, rng: np.random.Generator) -> Floats:
    """Standard normals: the steps of a stationary autoregression, or of a walk with a drift."""
    shocks, starts = rng.standard_normal(len(cohort.groups)), cohort.offsets[:-1]
    states = rng.standard_normal(len(starts))
    if momentum >= 0:
        return shocks * (1 - momentum) ** 0.5 + states[cohort.groups] * momentum**0.5
    persistence, sizes = 1 + momentum, np.diff(cohort.offsets)
    for position in range(sizes.max()):
        rows = starts[active := np.flatnonzero(sizes > position)] + position
        shocks[rows] = momentum * states[active] + shocks[rows] * (1 - persistence**2) ** 0.5
        states[active] += shocks[rows]
    return shocks / (-2 * momentum) ** 0.5
