"""Gives each arm of a sample its measured means, by replacing as few whole rows as it can.

Whole rows stay coherent and satisfy the rules. The replacements are chosen by entropy balancing,
which also holds the covariates at their overall means in every arm.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd.aggregation.outcomes import extract_outcome
from incrowd.arrays import Bools, Floats, Ints
from incrowd.spec.values import find_most_common, is_ordered
from incrowd.synthesis.context import Generator
from incrowd.synthesis.postprocessing.constraints import ConstrainedGenerator
from incrowd.synthesis.postprocessing.solvers import compute_entropy_weights

_DONOR_COUNT_RANGE = (30_000, 300_000)  # as many donors as the sample has rows, within this range
_PILOT_ROWS = 40_000
_MAX_BALANCED_RATIO, _MAX_SCALE_FACTOR = 1.4, 5.0  # a mean that is further off is prescaled
_MAX_COVARIATES, _MAX_LEVELS, _LEVEL_SAMPLE_ROWS = 150, 8, 30_000
_MAX_SWAPS, _SWAP_CANDIDATES = 100, 250
_TARGET_PENALTY, _COVARIATE_PENALTY = 1e-4, 1e-2  # the covariates' means are relaxed first


@dataclass(frozen=True)
class MomentTarget:
    arm: str
    column: str
    level: str | None  # as in `aggregation.outcomes.Outcome`
    mean: float
    prerequisites: tuple[str, ...] = ()  # columns without which this one is 0, or no
    decimals: int = 0
    max_value: float | None = None  # a declared maximum


@dataclass(frozen=True)
class EntropyBalancedGenerator:
    base: Generator
    treatment: str
    targets: tuple[MomentTarget, ...]

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        base = self.base
        if not isinstance(base, ConstrainedGenerator):
            base = ConstrainedGenerator(base, (), (), ())
        funnel_checks = dict.fromkeys(
            f"NOT {_quote_name(target.column)} OR {_quote_name(name)}"
            for target in self.targets
            for name in target.prerequisites
        )
        prescaled = self._fit_prescaling(base.base, rng)
        base = replace(base, base=prescaled, checks=(*base.checks, *funnel_checks))
        initial = base.sample(rows, rng)
        pool = pl.concat([initial, base.sample(int(np.clip(rows, *_DONOR_COUNT_RANGE)), rng)])
        # A derived column may follow from an outcome, so it must be free to differ between arms.
        excluded = {self.treatment, *(d.name for d in base.derived)}
        excluded |= {target.column for target in self.targets}
        covariates = _encode_covariates([column for column in pool if column.name not in excluded])
        selected = np.arange(initial.height)
        for arm in dict.fromkeys(target.arm for target in self.targets):
            members = np.flatnonzero(_is_in_arm(pool[self.treatment], arm))
            if not (indices := members[members < initial.height]).size:
                continue
            residuals = _compute_residuals(pool, members, [t for t in self.targets if t.arm == arm])
            moments = np.column_stack([residuals, *(c.to_numpy()[members] for c in covariates)])
            counts = [residuals.shape[1], covariates.width]
            penalties = np.repeat([_TARGET_PENALTY, _COVARIATE_PENALTY], counts)
            weights = compute_entropy_weights(moments, penalties, rng)
            sample = _resample(weights, len(indices), residuals, rng)
            selected[indices] = members[rng.permutation(_swap_rows(sample, residuals, rng))]
        return pool[selected]

    def _fit_prescaling(self, base: Generator, rng: np.random.Generator) -> _PrescaledGenerator:
        """Reweighting cannot correct an arm that has almost no buyers, or only large purchases.

        That happens to rare outcomes at a small ε.
        """
        pilot = base.sample(_PILOT_ROWS, rng)
        outcomes = {t: extract_outcome(pilot[t.column], t.level) for t in self.targets}
        values = {
            target: column[_is_in_arm(pilot[self.treatment], target.arm) & ~np.isnan(column)]
            for target, column in outcomes.items()
        }
        shuffle = any(
            np.isin(v, (0, 1)).all() and 3 * v.sum() < t.mean * len(v) for t, v in values.items()
        )
        if shuffle:
            values = {target: column[~np.isnan(column)] for target, column in outcomes.items()}
        ratios = {target: target.mean / v.mean() for target, v in values.items() if v.sum() > 0}
        factors = {}
        for target in filter(lambda target: _is_scalable(target, values[target]), ratios):
            # Raising a prerequisite's rate raises the amount by the same ratio.
            rates = [t for t in ratios if t.arm == target.arm and t.mean > 0]
            rates = [t for t in rates if t.column in target.prerequisites]
            factor = ratios[target] / (ratios[min(rates, key=lambda t: t.mean)] if rates else 1)
            if not 1 / _MAX_BALANCED_RATIO < factor < _MAX_BALANCED_RATIO:
                factors[target] = float(np.clip(factor, 1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR))
        return _PrescaledGenerator(base, self.treatment, shuffle, factors)


@dataclass(frozen=True)
class _PrescaledGenerator:
    """The base, with amounts scaled in some arms, and with the arms permuted if `shuffle`."""

    base: Generator
    treatment: str
    shuffle: bool
    factors: dict[MomentTarget, float]

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        frame = self.base.sample(rows, rng)
        if self.shuffle:
            frame = frame.with_columns(frame[self.treatment][rng.permutation(frame.height)])
        for target, factor in self.factors.items():
            amounts, unit = frame[target.column], 10 ** max(-target.decimals, 0)
            scaled = (amounts * (factor / unit)).round(max(target.decimals, 0)) * unit
            scaled = scaled.clip(None, target.max_value or math.inf).cast(amounts.dtype)
            is_member = pl.Series(_is_in_arm(frame[self.treatment], target.arm))
            frame = frame.with_columns(scaled.zip_with(is_member, amounts))
        return frame


def _is_in_arm(treatment: pl.Series, arm: str) -> Bools:
    return extract_outcome(treatment, arm) == 1


def _is_scalable(target: MomentTarget, values: Floats) -> bool:
    """Mostly zero, never negative, and precise enough to be scaled without much rounding."""
    is_sparse = target.level is None and values.min() == 0 and np.median(values) == 0
    return bool(is_sparse and np.median(values[values > 0]) * 10**target.decimals >= 20)


def _quote_name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _encode_covariates(columns: list[pl.Series]) -> pl.DataFrame:
    """Standardised ranks, and indicators of common values."""
    features = []
    for column in columns:
        if is_ordered(column):
            ranks = column.rank().cast(pl.Float32)
            features += [ranks.fill_null(strategy="mean"), column.is_null()]
        else:
            levels = find_most_common(column.head(_LEVEL_SAMPLE_ROWS), _MAX_LEVELS)
            features += [column.cast(pl.String).eq_missing(level) for level in levels]
    varying = [f.cast(pl.Float32) for f in features if f.min() != f.max()][:_MAX_COVARIATES]
    frame = pl.DataFrame({str(index): feature for index, feature in enumerate(varying)})
    return frame.select((pl.all() - pl.all().mean()) / pl.all().std())


def _compute_residuals(pool: pl.DataFrame, rows: Ints, targets: list[MomentTarget]) -> Floats:
    """In standard deviations. Rates are measured better than amounts, so they weigh more."""
    columns = [extract_outcome(pool[t.column], t.level)[rows] - t.mean for t in targets]
    residuals = np.nan_to_num(np.column_stack(columns))
    priority = [1.0 if len(np.unique(column)) <= 3 else 0.3 for column in residuals.T]
    return residuals * priority / np.maximum(np.sqrt((residuals**2).mean(axis=0)), 1e-300)


def _resample(weights: Floats, size: int, residuals: Floats, rng: np.random.Generator) -> Ints:
    """`size` rows in proportion to `weights`, keeping as many of the first `size` as possible."""
    # A row of weight below 1 may be dropped, and donors of weight above 1 replace it.
    kept, excess = np.minimum(weights[:size], 1.0), (weights[size:] - 1).clip(0)
    if excess.sum() < 1e-9:
        return np.arange(size)
    expected_counts = np.r_[kept, excess * (size - kept.sum()) / excess.sum()]
    # Systematic sampling along the outcomes leaves almost no sampling error in them.
    order = np.lexsort([rng.random(len(residuals)), *residuals.T])
    indices = np.searchsorted(np.cumsum(expected_counts[order]), np.arange(size) + rng.random())
    return order[indices.clip(max=len(order) - 1)]


def _swap_rows(sample: Ints, residuals: Floats, rng: np.random.Generator) -> Ints:
    """Swap single rows while that brings the total of the residuals nearer to zero."""
    strata = pl.DataFrame(residuals).select(pl.struct(pl.all()).rank("dense")).to_numpy()[:, 0]
    unused = rng.permutation(np.flatnonzero(np.bincount(sample, minlength=len(residuals)) == 0))
    sample = rng.permutation(sample)
    outgoing, incoming = (_sample_strata(strata[rows], rng) for rows in (sample, unused))
    total = residuals[sample].sum(axis=0)
    for _ in range(_MAX_SWAPS if len(incoming) else 0):
        totals = total - residuals[sample[outgoing], None] + residuals[unused[incoming]]
        losses = np.einsum("ijk,ijk->ij", totals, totals)
        i, j = np.unravel_index(losses.argmin(), losses.shape)
        if losses[i, j] > total @ total - 1e-6:
            break
        sample[outgoing[i]], unused[incoming[j]] = unused[incoming[j]], sample[outgoing[i]]
        total = totals[i, j]
    return sample


def _sample_strata(strata: Ints, rng: np.random.Generator) -> Ints:
    """The indices of a few rows of each stratum, so that rare outcomes are among them."""
    ranks = pl.DataFrame({"stratum": strata}).select(pl.int_range(pl.len()).over("stratum"))
    order = np.lexsort([-np.bincount(strata)[strata], ranks.to_numpy()[:, 0] // 20])
    random_rows = rng.permutation(len(strata))[: _SWAP_CANDIDATES // 5]
    return np.union1d(order[:_SWAP_CANDIDATES], random_rows)
