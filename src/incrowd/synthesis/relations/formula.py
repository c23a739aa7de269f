"""A column that is a sum or a product of others, exactly or up to a modelled residual."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Bools, Floats
from incrowd.spec.column_formats import SECONDS_PER_DAY
from incrowd.spec.encodings import Encoding
from incrowd.spec.expressions import Expr
from incrowd.spec.values import to_floats, to_typed_series
from incrowd.synthesis.context import RelationSummary

RATIO_STEP = 1e-4  # the unit of a product's residual, relative to the prediction
TIME_UNITS = {SECONDS_PER_DAY: "days", 3600: "hours", 60: "minutes", 1: "seconds"}
_RESIDUAL_REDRAWS = 3


@dataclass(frozen=True)
class FormulaTerm:
    """`shift + scale * column`, with a date as seconds since 1970."""

    column: str
    scale: float = 1.0
    shift: float = 0.0
    is_divisor: bool = False


@dataclass(frozen=True)
class Arithmetic:
    """`constant` times any `factors`, plus the `addends`."""

    constant: float = 0.0
    factors: tuple[FormulaTerm, ...] = ()
    addends: tuple[FormulaTerm, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(term.column for term in (*self.factors, *self.addends))

    def evaluate[T: (Expr, Floats)](self, values: dict[str, T], constant: T) -> T:
        """The same arithmetic on real rows, as an expression, and on synthetic ones."""
        result = constant
        for term in (*self.factors, *self.addends):
            value = values[term.column] if term.scale == 1 else values[term.column] * term.scale
            value = value + term.shift if term.shift else value
            if term in self.addends:
                result = result + value
            else:
                result = result / value if term.is_divisor else result * value
        return result

    def format(self, is_temporal: bool) -> str:
        text = f"{self.constant:.10g}" if self.factors else ""
        for term in self.factors:
            name = repr(term.column)
            if term.shift:
                divisor = f" / {1 / abs(term.scale):g}" * (abs(term.scale) != 1)
                name = f"({term.shift:g} {'+' if term.scale > 0 else '−'} {name}{divisor})"
            text += f" {'/' if term.is_divisor else '×'} {name}"
        for index, term in enumerate(self.addends):
            unit = f" {TIME_UNITS[int(abs(term.scale))]}" if is_temporal and index else ""
            scale = "" if is_temporal or abs(term.scale) == 1 else f"{abs(term.scale):.6g} × "
            text += f" {'+' if term.scale > 0 else '−'} {scale}{term.column!r}{unit}"
        if self.constant and not self.factors:
            size, unit = abs(self.constant), ""
            if is_temporal:
                seconds = next((seconds for seconds in TIME_UNITS if size % seconds == 0), 1)
                size, unit = size / seconds, f" {TIME_UNITS[seconds]}"
            text += f" {'+' if self.constant > 0 else '−'} {size:.10g}{unit}"
        return text.removeprefix("1 × ").removeprefix(" + ").strip()


@dataclass(frozen=True, eq=False)
class FormulaRelation:
    """Unless the formula is exact, the base generator draws the residual under the column's name.

    A sum's residual counts the column's steps, and a product's is relative.
    """

    encoding: Encoding
    arithmetic: Arithmetic
    is_exact: bool
    has_residual: bool  # an exact formula has one if the column may be missing
    missing_share: float  # of the rows in which the formula is defined
    # Where a product is 0, and where an input is missing: the shares of missing, 0 and the rest.
    undefined_shares: Floats
    level_shares: Floats
    low: float = -math.inf
    high: float = math.inf

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arithmetic.columns

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.encoding.name,)

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, Bools]:
        name, arithmetic = self.encoding.name, self.arithmetic
        inputs = {column: to_floats(frame[column]) for column in self.inputs}
        with np.errstate(all="ignore"):
            predicted = arithmetic.evaluate(inputs, np.full(frame.height, arithmetic.constant))
        states = np.where(np.isfinite(predicted), (predicted == 0) & bool(arithmetic.factors), 2)
        predicted = np.where(states == 0, predicted, np.nan)
        if self.has_residual:
            values = self._add_residuals(predicted, to_floats(frame[name]), rng)
        else:
            values = self._combine(predicted, np.zeros(1))
        for state, shares in enumerate(self.undefined_shares, 1):
            if (rows := np.flatnonzero(states == state)).size:
                values[rows] = self._draw_undefined(shares, len(rows), rng)
        is_invalid = self._is_out_of_bounds(values) & (states == 0)
        values = np.where(is_invalid, values.clip(self.low, self.high), values)
        column = to_typed_series(name, values, self.encoding.column_format)
        return frame.with_columns(column), is_invalid

    def _combine(self, predicted: Floats, residuals: Floats) -> Floats:
        step = self.encoding.column_format.step
        if self.arithmetic.factors:
            predicted, residuals = predicted * (1 + RATIO_STEP * residuals), np.zeros(1)
        return (np.round(predicted / step) + residuals) * step

    def _is_out_of_bounds(self, values: Floats) -> Bools:
        tolerance = self.encoding.column_format.step / 2
        return (values < self.low - tolerance) | (values > self.high + tolerance)

    def _add_residuals(
        self, predicted: Floats, residuals: Floats, rng: np.random.Generator
    ) -> Floats:
        """A residual is also missing where an input is, so not every missing one is kept."""
        is_defined, is_missing = ~np.isnan(predicted), np.isnan(residuals)
        donors = residuals[~is_missing] if not is_missing.all() else np.zeros(1)
        missing = rng.permutation(np.flatnonzero(is_defined & is_missing))
        rows = missing[rng.binomial(is_defined.sum(), self.missing_share) :]
        values = self._combine(predicted, residuals)
        for _ in range(_RESIDUAL_REDRAWS):
            rows = np.union1d(rows, np.flatnonzero(self._is_out_of_bounds(values)))
            values[rows] = self._combine(predicted[rows], rng.choice(donors, len(rows)))
            rows = rows[:0]
        return values

    def _draw_undefined(self, shares: Floats, count: int, rng: np.random.Generator) -> Floats:
        codes = rng.choice(len(self.level_shares), count, p=self.level_shares)
        others = to_floats(self.encoding.decode(codes, rng))
        return np.choose(rng.choice(len(shares), count, p=shares), [np.nan, 0.0, others])

    def summarize(self) -> RelationSummary:
        name, arithmetic = self.encoding.name, self.arithmetic
        is_temporal = self.encoding.column_format.is_temporal
        formula = arithmetic.format(is_temporal)
        if self.is_exact:
            text = f"{name!r} = {formula}"
        elif arithmetic.factors:
            text = f"{name!r} ≈ {formula}, with the distribution of their ratio"
        else:
            text = f"{name!r} ≈ {formula}, with the distribution of the gap"
        kind = "formula" if self.is_exact else "ratio" if arithmetic.factors else "gap"
        return RelationSummary(kind, (name, *self.inputs), text)
