"""What is averaged: a number, or whether a cell has some value; and the range of each outcome."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal
from incrowd.inference.bounds import Bound, BoundedValue, Range, estimate_ranges
from incrowd.inference.noisy_counts import PROBABLE_Z
from incrowd.inference.support import Histogram
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, call, level, lookup, number
from incrowd.spec.functions import BOOLEAN_WORDS
from incrowd.spec.schema import ColumnSchema

MAX_RATES = 20  # of one column
YES, NOT_ZERO = "(yes)", "≠0"  # levels that stand for every word for yes, and every number but 0
RANGE_PURPOSE = "ranges of the outcomes"
_NEGLIGIBLE_LOW = 0.05  # of the upper clip: a lower clip so near 0 would gain nothing


@dataclass(frozen=True)
class Outcome:
    name: str
    column: str
    value: Expr
    level: str | None = None  # the category whose rate this is
    is_integer: bool = True
    limits: tuple[float, float] = (0, 1)  # public, and infinite where unknown
    is_numerator: bool = False  # of a ratio: then `value` has its row's weight in it already


def make_outcomes(encoding: Encoding, declared: ColumnSchema) -> list[Outcome]:
    if isinstance(encoding, Bins):
        return [make_number_outcome(encoding.name, encoding.column_format, declared)]
    return make_rate_outcomes(encoding.name, encoding.values)


def make_number_outcome(
    column: str, column_format: ColumnFormat, declared: ColumnSchema
) -> Outcome:
    if column_format.is_temporal:
        raise Refusal(f"{column!r} holds dates, which have no rate or mean. Name another column.")
    value, is_integer = number(column, column_format), column_format.kind == "integer"
    low = -math.inf if declared.min is None else declared.min
    high = math.inf if declared.max is None else declared.max
    return Outcome(column, column, value, None, is_integer, (low, high))


def make_rate_outcomes(column: str, values: Sequence[str]) -> list[Outcome]:
    """The rate of yes, named as the column; or else of each category."""
    if len(values) > MAX_RATES or not values:
        raise Refusal(
            f"{column!r} is neither a number nor a column of at most {MAX_RATES} common "
            "categories, so it has no rate or mean. Name another column."
        )
    index = level(column, values)
    truths = [BOOLEAN_WORDS.get(value.lower()) for value in values]
    if None not in truths:
        return [Outcome(column, column, lookup(index, map(bool, truths)), YES)]
    return [
        Outcome(f"{column}={value}", column, lookup(index, ones), value)
        for value in values
        if (ones := [*(other == value for other in values), False])
    ]


def extract_outcome(cells: pl.Series, level: str | None) -> Floats:
    """An outcome in a typed column, such as a synthetic one; NaN where it is missing."""
    if level == YES:
        cells = cells.cast(pl.String).str.to_lowercase().replace_strict(BOOLEAN_WORDS, default=None)
    elif level == NOT_ZERO:
        cells = cells != 0
    elif level is not None:
        cells = (
            cells == float(level) if cells.dtype.is_numeric() else cells.cast(pl.String) == level
        )
    return cells.cast(pl.Float64).fill_null(np.nan).to_numpy()


@dataclass(frozen=True)
class OutcomeRange:
    outcome: Outcome
    lower: Bound
    upper: Bound
    is_rate: bool
    spread: float  # a rough standard deviation, as a share of the range
    histogram: Histogram | None = None  # of each person's largest value
    median: float = math.inf  # of that histogram

    @property
    def low(self) -> float:
        return self.lower.clip

    @property
    def high(self) -> float:
        return self.upper.clip

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def unit(self) -> Expr:
        """The outcome on a scale from 0 to 1."""
        return ((self.outcome.value - self.low) / self.width).clip(0, 1)


def estimate_outcome_ranges(
    session: PrivateSession,
    outcomes: Sequence[Outcome],
    rho: float,
    noise_multiplier: float,
    kept: Mapping[str, tuple[float, ...]] = {},
) -> list[OutcomeRange]:
    """Spends at most `rho`. `noise_multiplier` is that of the sums that will be measured.

    An outcome whose name is in `kept` has that range, and only what lies outside it is estimated.
    """
    variables = [
        BoundedValue(o.value, (), o.is_integer, *o.limits, clips=kept.get(o.name, ()))
        for o in outcomes
    ]
    ranges = estimate_ranges(session, variables, rho, noise_multiplier, RANGE_PURPOSE)
    return [_make_range(o, r, o.name in kept) for o, r in zip(outcomes, ranges, strict=True)]


def _make_range(outcome: Outcome, value_range: Range, is_kept: bool) -> OutcomeRange:
    histogram, (min_value, max_value) = value_range.histogram, outcome.limits
    is_declared = 0 < max_value - min_value < math.inf
    is_binary = outcome.limits == (0, 1) or (not is_kept and _is_binary(value_range))
    if outcome.is_integer and is_binary:
        return _make_rate(outcome, histogram)
    if value_range.is_empty and not is_declared:
        # Its few values other than 0 could be of any size, so only their rate can be told.
        name, value = outcome.name + NOT_ZERO, call("abs", call("sign", outcome.value))
        return _make_rate(Outcome(name, outcome.column, value, NOT_ZERO), histogram)

    lower, upper = value_range.lower, value_range.upper
    if min_value <= 0 < lower.clip < upper.clip * _NEGLIGIBLE_LOW and not is_kept:
        lower = Bound(0.0)
    low, high = np.clip([lower.clip, upper.clip], min_value, max_value).tolist()
    if value_range.is_empty or low >= high:
        low, high = outcome.limits if is_declared else (low, low + max(1.0, abs(low) * 1e-9))
    bins = histogram.select_finest()
    bins = bins.select(bins.counts > PROBABLE_Z * bins.stddevs)
    spread, median = 0.0, math.inf
    if len(bins.counts):
        values = bins.highs.clip(low, high)
        spread = math.sqrt(np.cov(values, aweights=bins.counts, ddof=0)) / (high - low)
        median = float(np.quantile(values, 0.5, weights=bins.counts, method="inverted_cdf"))
    lower, upper = replace(lower, clip=low), replace(upper, clip=high)
    return OutcomeRange(
        outcome, lower, upper, False, min(max(spread, 0.02), 0.5), histogram, median
    )


def _is_binary(value_range: Range) -> bool:
    bins = value_range.histogram.select_finest()
    has_twos = np.any((bins.lows == 1) & (bins.counts > PROBABLE_Z * bins.stddevs))
    end = value_range.histogram.select_above().find_end()[0]
    return value_range.lower.clip >= 0 and end == 1 and not has_twos


def _make_rate(outcome: Outcome, histogram: Histogram) -> OutcomeRange:
    bins = histogram.select_finest()
    counts = np.maximum(bins.counts, bins.stddevs)
    zeros, ones = counts.take(np.searchsorted(bins.highs, [0, 1]), mode="clip")
    spread = max(math.sqrt(zeros * ones) / (zeros + ones), 0.02)
    return OutcomeRange(outcome, Bound(0.0), Bound(1.0), True, spread, histogram)
