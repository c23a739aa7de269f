"""Finds the sums and products whose residual is far more concentrated than their column."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from incrowd.arrays import Floats
from incrowd.inference.bins import make_bins
from incrowd.inference.histograms import HistogramConfig, measure_histograms
from incrowd.inference.noisy_counts import PROBABLE_Z, is_significant
from incrowd.spec.column_formats import MAX_DECIMALS, SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.expressions import Expr, call, constant, where
from incrowd.spec.queries import Axis, Candidate, ModeCandidate
from incrowd.spec.schema import ColumnSchema
from incrowd.synthesis.relations.formula import (
    RATIO_STEP,
    TIME_UNITS,
    Arithmetic,
    FormulaRelation,
    FormulaTerm,
)
from incrowd.synthesis.relations.formula_candidates import (
    FormulaCandidate,
    get_dimension,
    list_formula_candidates,
    list_formula_columns,
    transform_sample,
)
from incrowd.synthesis.relations.line_fit import fit_line
from incrowd.synthesis.relations.search import Precision, RelationSearch, SearchColumn

_GRID_CELLS, _WIDTHS = 1_024, tuple(2**power for power in range(8))
# The fraction of its possible gain in concentration that a formula needs. One bit is an eighth.
_MIN_TEMPORAL_GAIN, _MIN_GAIN, _MIN_DISCRETE_GAIN = 0.13, 0.38, 0.85
_DISCRETE_BITS = (3.5, 7.0)  # of distinct values, over which the first threshold becomes the last
_TERM_HANDICAP = 0.01  # of the people
_ZOOM_ROUNDS, _ZOOM_CELLS = 4, 32
_MAX_DIGITS, _MAX_EXTENDING_COLUMNS = 5, 8
# The shares of the residuals near their mode from which each form is worth trying.
_MIN_EXACT_PEAK, _MIN_LINE_PEAK, _MIN_RESIDUAL_PEAK = 0.5, 0.75, 0.9
_MIN_EXACT_SHARE, _MAX_EXCEPTIONS = 0.65, 0.002
_SELECTION, _VARIANT = Precision(1 / 150, 0.01), Precision(1 / 120, 0.01)
_ZOOM, _PEAK, _STATES = Precision(1 / 20, 0.01), Precision(1 / 50, 0.005), Precision(1 / 500, 0.01)
_MARGIN = 0.2  # of the people: by how much the usual unrelated candidate misses its gain
_MAX_PENALTY = 1 / 8  # of the rows, for one step from a simpler or a preferred variant
_MIN_STEPS = 20
_RESIDUAL_NOISE = 1 / 3_000
_MAX_SHARE = 0.7

type Variant = tuple[str, Arithmetic]


def find_formulas(search: RelationSearch) -> None:
    if len(list_formula_columns(search)) < 2:
        return
    view, people = search.screening
    formulas = list_formula_candidates(search, search.max_candidates // 2)
    grids = {
        key: _ResidualGrid(search.columns[key[0]], key[1]) for key in {*map(_get_key, formulas)}
    }
    candidates, max_scores = [], []
    for formula in formulas:
        grid, inputs = grids[_get_key(formula)], formula.arithmetic.columns
        present = min(grid.present_share, *(search.columns[n].present_share for n in inputs))
        baseline = min(grid.concentration, present)
        threshold = baseline + grid.min_gain * (present - baseline) + _TERM_HANDICAP * len(inputs)
        cell = (_make_residual(search, formula) - formula.center) / grid.cell + _GRID_CELLS / 2
        count = search.make_count(Axis(cell, _GRID_CELLS), view=view)
        candidates.append(ModeCandidate(count, 0, _WIDTHS, threshold * people))
        max_scores.append((present - threshold) * people)

    tried: set[frozenset[str]] = set()

    def is_open(index: int) -> bool:
        name, arithmetic = formulas[index].column, formulas[index].arithmetic
        inputs = arithmetic.columns
        return (
            frozenset((name, *inputs)) not in tried
            and not all(search.depends(name, column) for column in inputs)
            and any(search.can_derive(n, a.columns) for n, a in _solve_for_each(name, arithmetic))
        )

    def try_candidate(index: int) -> bool:
        formula, cell = formulas[index], grids[_get_key(formulas[index])].cell
        tried.add(frozenset((formula.column, *formula.arithmetic.columns)))
        return _fit_formula(search, formula, *_locate_mode(search, formula, cell))

    rho = search.compute_rho(_SELECTION, people)
    search.run_selection(
        candidates, max_scores, rho, is_open, try_candidate, _MAX_SHARE, margin=_MARGIN * people
    )


def _get_key(formula: FormulaCandidate) -> tuple[str, bool]:
    return formula.column, bool(formula.arithmetic.factors)


class _ResidualGrid:
    """Cells over twice the column's central range, and the column's own concentration in them."""

    def __init__(self, column: SearchColumn, is_product: bool) -> None:
        sample = transform_sample(column, is_product)
        spread = np.ptp(np.quantile(sample, [0.05, 0.95])) or np.ptp(sample)
        self.cell = float(2 * spread / _GRID_CELLS)
        self.present_share = column.present_share * len(sample) / len(column.sample)
        stops = np.searchsorted(sample, sample[:, None] + np.multiply(_WIDTHS, self.cell))
        peaks = (stops - np.arange(len(sample))[:, None]).max(0)
        self.concentration = float(self.present_share * peaks.mean() / len(sample))
        gain = _MIN_TEMPORAL_GAIN if column.encoding.column_format.is_temporal else _MIN_GAIN
        bits = math.log2(column.distinct_count)
        self.min_gain = float(np.interp(bits, _DISCRETE_BITS, (_MIN_DISCRETE_GAIN, gain)))


def _predict(search: RelationSearch, arithmetic: Arithmetic) -> Expr:
    values = {name: search.columns[name].value for name in arithmetic.columns}
    return arithmetic.evaluate(values, constant(arithmetic.constant))


def _make_residual(search: RelationSearch, formula: FormulaCandidate) -> Expr:
    value, predicted = search.columns[formula.column].value, _predict(search, formula.arithmetic)
    return call("log", value / predicted) if formula.arithmetic.factors else value - predicted


def _make_match(search: RelationSearch, name: str, arithmetic: Arithmetic) -> Expr:
    """Whether the column is the formula's value, with a half rounded either way."""
    column = search.columns[name]
    return call("abs", column.value - _predict(search, arithmetic)) <= column.step * 0.500001


def _solve_for_each(name: str, formula: Arithmetic) -> list[Variant]:
    """The equation solved for each column that it may define."""
    variants, value = [(name, formula)], formula.constant
    if len(formula.addends) == 1:
        [term] = formula.addends
        addends = (FormulaTerm(name, 1 / term.scale),)
        variants.append((term.column, Arithmetic(-value / term.scale, (), addends)))
    for term in formula.factors:
        divisors = (FormulaTerm(t.column, is_divisor=True) for t in formula.factors if t != term)
        variants.append((term.column, Arithmetic(1 / value, (FormulaTerm(name), *divisors))))
    return variants


def _sort_orientations(search: RelationSearch, variants: list[Variant]) -> list[Variant]:
    """Derive the column that is missing more often, or else the one with the most steps.

    The other equations then follow by rounding, but not the reverse.
    """
    columns = {name: search.columns[name] for name, _ in variants}
    ranks = {n: (round(c.present_share, 1), -_count_steps(c)) for n, c in columns.items()}
    return sorted(variants, key=lambda variant: ranks[variant[0]])


def _has_slope(arithmetic: Arithmetic) -> bool:
    return len(arithmetic.addends) == 1 and abs(arithmetic.addends[0].scale) != 1


def _fit_formula(
    search: RelationSearch, formula: FormulaCandidate, mode: float, peak_share: float
) -> bool:
    """Choose an exact variant of the equation, or else model a residual that is small enough."""
    is_product, column = bool(formula.arithmetic.factors), search.columns[formula.column]
    located = replace(formula.arithmetic, constant=math.exp(mode) if is_product else mode)
    variants = _solve_for_each(column.name, located)
    is_pair, exact = len(located.columns) == 1, None
    if peak_share > _MIN_EXACT_PEAK:
        exact = None if _has_slope(located) else _select_exact_variant(search, variants)
        is_linear = is_pair and peak_share > _MIN_LINE_PEAK and get_dimension(column) == "number"
        if is_linear and not exact:
            [term] = located.factors + located.addends
            line = fit_line(search, column, search.columns[term.column], np.sign(term.scale))
            lines = _solve_for_each(column.name, line)
            exact = _select_exact_variant(search, lines)
            variants = lines if _has_slope(located) else variants
    if exact:
        return search.can_derive(exact[0], exact[1].columns) and _add_formula(search, *exact)
    if peak_share < _MIN_RESIDUAL_PEAK and not column.encoding.column_format.is_temporal:
        return False
    # A quotient's residual depends on its inputs, so only a pair has two useful orientations.
    for name, arithmetic in _sort_orientations(search, variants) if is_pair else variants[:1]:
        if search.can_derive(name, arithmetic.columns):
            return _add_formula(search, name, _make_neutral(arithmetic))
    return False


def _locate_mode(
    search: RelationSearch, formula: FormulaCandidate, cell: float
) -> tuple[float, float]:
    """Narrow the residual's range to its fullest cell, while that stands out from the noise.

    Also returns the share of the residuals that are within about a cell of the first round's mode.
    """
    residual, width = _make_residual(search, formula), cell * _GRID_CELLS
    low, peak_share = formula.center - width / 2, 0.0
    for index in range(_ZOOM_ROUNDS):
        width /= _ZOOM_CELLS
        count = search.make_count(Axis((residual - low) / width, _ZOOM_CELLS))
        noisy = search.measure(count, _ZOOM)
        low += width * noisy.values.argmax()
        if index == 0:
            peak_share = _estimate_peak_share(search, residual, low + width / 2, width)
        if peak_share < _MIN_EXACT_PEAK or not is_significant(noisy.values, noisy.sigma).any():
            break
    return float(low + width / 2), peak_share


def _estimate_peak_share(
    search: RelationSearch, residual: Expr, mode: float, width: float
) -> float:
    distance = call("abs", residual - mode)
    axis = Axis(where(distance < math.inf, distance < 1.25 * width, math.nan), 2)
    noisy = search.measure(search.make_count(axis), _PEAK)
    return float(noisy.values[1] / max(noisy.values.sum(), noisy.sigma))


def _make_neutral(arithmetic: Arithmetic) -> Arithmetic:
    """Residuals then have an edge at equality, so that an order between the columns survives."""
    if _has_slope(arithmetic):
        return arithmetic
    if not arithmetic.factors:
        is_total = all(term.scale < 0 for term in arithmetic.addends)
        return replace(arithmetic, constant=_round(arithmetic.constant, 3) if is_total else 0.0)
    is_near_one = abs(math.log2(arithmetic.constant)) < 1
    return replace(arithmetic, constant=1.0 if is_near_one else _round(arithmetic.constant, 2))


def _round(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _select_exact_variant(search: RelationSearch, orientations: list[Variant]) -> Variant | None:
    """The simplest variant that most rows match, if they match any."""
    orientations = _sort_orientations(search, orientations)
    columns = [search.columns[name] for name, _ in orientations]
    # Rows in which the column is 0 match any constant.
    zero_share = np.mean(columns[0].sample == 0)
    view, people = search.screening
    people *= min(column.present_share for column in columns)
    varying = max(people * (1 - zero_share), 1)
    rho = search.compute_rho(_VARIANT, varying)
    unit = min(
        4 * (2 * rho) ** -0.5, _MAX_PENALTY * varying
    )  # a penalty that the noise seldom overturns
    penalties: dict[Variant, float] = {}
    for rank, (name, solved) in enumerate(orientations):
        if len(solved.columns) == 1 and not search.can_derive(name, solved.columns):
            continue
        if rank and _count_steps(columns[rank]) < _MIN_STEPS:  # rounding alone would match it
            continue
        # If a coarser column is the rounded one, the finest matches only this share of the rows.
        share = _count_steps(columns[rank]) / _count_steps(columns[0])
        penalty = varying * min(rank * _MAX_PENALTY, max(1 - share, 0) / 2)
        penalty = max(penalty, rank * unit / 2)
        for digits, rounded in _round_constants(search, solved, columns[rank].step):
            penalties.setdefault((name, rounded), penalty + unit * digits / _MAX_DIGITS)
        if not (_has_slope(solved) or any(term.is_divisor for term in solved.factors)):
            extensions = _list_extensions(search, name, solved)
            penalties |= {(name, extended): unit * (1 + rank) for extended in extensions}
    candidates = [
        Candidate(count, np.zeros(2), np.array([0.0, 1.0]), penalty)
        for variant, penalty in penalties.items()
        for count in [search.make_count(Axis(_make_match(search, *variant), 2), view=view)]
    ]
    none = search.make_constant_candidate(people - (1 - _MIN_EXACT_SHARE) * varying)
    return [*penalties, None][search.select_once([*candidates, none], rho)]


def _count_steps(column: SearchColumn) -> float:
    return float(np.abs(column.sample).mean() / column.step)


def _round_constants(
    search: RelationSearch, arithmetic: Arithmetic, step: float
) -> Iterator[tuple[int, Arithmetic]]:
    """The formula with round constants near the located ones, and their numbers of digits."""

    def round_offset(offset: float) -> float:
        return round(round(offset / step) * step, MAX_DECIMALS)

    if _has_slope(arithmetic):
        [term] = arithmetic.addends
        center = float(np.median(search.columns[term.column].sample))
        for digits, slope in _list_roundings(term.scale):
            offset = round_offset(arithmetic.constant + (term.scale - slope) * center)
            yield digits, Arithmetic(offset, (), (FormulaTerm(term.column, slope),))
    elif arithmetic.factors:
        yield 0, _make_neutral(arithmetic)
        for digits, value in _list_roundings(arithmetic.constant):
            yield digits, replace(arithmetic, constant=value)
    else:
        for digits, offset in enumerate((_make_neutral(arithmetic).constant, arithmetic.constant)):
            yield digits, replace(arithmetic, constant=round_offset(offset))


def _list_roundings(value: float) -> Iterator[tuple[int, float]]:
    for digits in range(1, _MAX_DIGITS + 1):
        yield digits, _round(value, digits)
        yield digits + 1, 1 / _round(1 / value, digits)


def _list_extensions(search: RelationSearch, name: str, base: Arithmetic) -> Iterator[Arithmetic]:
    """The formula with one more term: a small amount, a duration, or a rate such as a discount."""
    column, base = search.columns[name], _make_neutral(base)
    others = [
        other
        for other in search.columns.values()
        if other.is_numeric
        and get_dimension(other) == "number"
        and other.name not in (name, *base.columns)
        and search.can_derive(name, [other.name])
    ]
    units = list(TIME_UNITS) if column.encoding.column_format.is_temporal else [1]
    others.sort(key=lambda other: other.sample.std())
    for other in others[:_MAX_EXTENDING_COLUMNS]:
        for unit in units:
            if unit == SECONDS_PER_DAY or column.encoding.column_format.kind != "date":
                for sign in (1, -1):
                    yield replace(
                        base, addends=(*base.addends, FormulaTerm(other.name, sign * unit))
                    )
        if base.factors and 0 <= other.sample[0] <= other.sample[-1] <= 100:
            scale = 1 if other.sample[-1] <= 1 else 0.01
            for term in (FormulaTerm(other.name, sign * scale, 1) for sign in (1, -1)):
                yield replace(base, constant=1.0, factors=(*base.factors, term))


def _add_formula(search: RelationSearch, name: str, arithmetic: Arithmetic) -> bool:
    column, predicted = search.columns[name], _predict(search, arithmetic)
    value, is_match = column.value, _make_match(search, name, arithmetic)
    is_zero = predicted.equals(0) if arithmetic.factors else constant(0)
    state = where(call("abs", predicted) < math.inf, is_zero, 2)
    is_expected = where(state.equals(0), is_match, value.equals(0))
    outcome = where(call("is_missing", value), 0, where(is_expected, 1, 2))
    count = search.make_count(Axis(state, 3), Axis(outcome, 3))
    noisy = search.measure(count, _STATES)
    counts = np.where(is_significant(noisy.values, noisy.sigma, PROBABLE_Z), noisy.values, 0)
    counts[:, 0] *= column.encoding.has_missing
    if not counts[0, 1:].any():
        return False
    is_exact = bool(counts[0, 2] <= _MAX_EXCEPTIONS * counts[0].sum())
    # Where too few rows lack an input to tell, the column follows its formula.
    defaults = np.array([[0, 1, 0], [1, 0, 0] if column.encoding.has_missing else [0, 0, 1]])
    undefined: Floats = np.where(counts[1:].any(1, keepdims=True), counts[1:], defaults)
    is_quotient = any(term.is_divisor for term in arithmetic.factors)
    level_shares = column.shares.copy()
    level_shares[-1] *= not column.encoding.has_missing
    relation = FormulaRelation(
        column.encoding,
        arithmetic,
        is_exact,
        not is_exact or bool(counts[0, 0]),
        float(counts[0, 0] / counts[0].sum()),
        undefined / undefined.sum(1, keepdims=True),
        level_shares / level_shares.sum(),
        *_choose_bounds(search, column, is_exact and not is_quotient),
    )
    search.add_relation(relation, {name: arithmetic.columns})
    if relation.has_residual:
        steps = value / column.step - call("round", predicted / column.step)
        residual = (value / predicted - 1) / RATIO_STEP if arithmetic.factors else steps
        residual = where(is_match, 0, value * 0 if is_exact else call("round", residual))
        _model_residual(search, name, where(state.equals(0), residual, math.nan))
    return True


def _choose_bounds(
    search: RelationSearch, column: SearchColumn, is_exact: bool
) -> tuple[float, float]:
    """An exact formula may exceed the inferred range, which lacks the tails, but not its sign."""
    declared, (low, high) = search.schema[column.name], column.bounds
    if is_exact or column.encoding.column_format.is_temporal:
        low = 0.0 if low >= 0 and get_dimension(column) != "date" else -math.inf
        high = math.inf if is_exact else high
    return (
        low if declared.min is None else max(low, declared.min),
        high if declared.max is None else min(high, declared.max),
    )


def _model_residual(search: RelationSearch, name: str, residual: Expr) -> None:
    """A residual costs about as much as a column did in schema inference."""
    rho = search.compute_rho(Precision(_RESIDUAL_NOISE, min(1 / search.column_count, 0.3)))
    configs = {name: HistogramConfig(residual, 1.0)}
    histogram = measure_histograms(search.session, configs, rho, search.view)[name]
    search.add_computed(
        *make_bins(name, ColumnFormat("integer"), histogram, ColumnSchema()), residual
    )
