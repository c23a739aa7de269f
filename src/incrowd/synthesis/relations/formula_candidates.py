"""The sums and products that are worth a test, ranked by what is public about their columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from incrowd.arrays import Floats
from incrowd.spec.expressions import cut, lookup
from incrowd.spec.queries import OuterProductSum, Stack
from incrowd.synthesis.relations.formula import Arithmetic, FormulaTerm
from incrowd.synthesis.relations.search import PURPOSE, Precision, RelationSearch, SearchColumn

_MAX_PARTNERS, _MAX_ADDENDS, _MAX_SIGNED_ADDENDS = 14, 6, 4
_MAX_UNSCREENED_COLUMNS = 8
_CORRELATION_NOISE, _MAX_SCREEN_SHARE, _CHEAP_SCREEN_SHARE = 0.04, 0.05, 0.01
_RANK_LEVELS, _MIN_RANK_STDDEV = 16, 0.1
_MAX_SPREAD_RATIO = 2.0  # between two columns that differ by a small gap
_MAX_MISFIT, _MISFIT_WEIGHT = 0.5, 4.0  # of a sum's mean, in standard deviations of its total
_MIN_SPREAD = 0.7  # of the terms' standard deviations together, relative to their total's
_MIN_POSITIVE_SHARE = 0.2
_TOTALS = (1.0, 100.0)  # to which shares add up
_TERM_PENALTY, _CONSTANT_PENALTY = 0.02, 0.1  # in the ranking, as fractions of a variance


@dataclass(frozen=True)
class FormulaCandidate:
    column: str
    arithmetic: Arithmetic
    center: float  # the expected residual: a difference, or a product's log ratio
    loss: float  # the expected residual variance, relative to the column's


def list_formula_columns(search: RelationSearch) -> list[SearchColumn]:
    """Months are left out, as their length varies."""
    return [
        column
        for column in search.columns.values()
        if column.is_numeric
        and column.distinct_count > 2
        and column.encoding.column_format.resolution != "month"
    ]


def get_dimension(column: SearchColumn) -> str:
    """Columns of one dimension can be compared and subtracted."""
    kind = column.encoding.column_format.kind
    return {"integer": "number", "datetime": "date"}.get(kind, kind)


def list_formula_candidates(search: RelationSearch, max_count: int) -> list[FormulaCandidate]:
    columns = list_formula_columns(search)
    correlations = _measure_correlations(search, columns)
    groups: list[list[FormulaCandidate]] = [[], [], []]  # pairs, longer sums, longer products
    groups.append(list(_list_lines(columns, correlations, max_count // 2)))
    for is_product in (False, True):
        samples = [transform_sample(column, is_product) for column in columns]
        usable = [
            index
            for index, (column, sample) in enumerate(zip(columns, samples, strict=True))
            if len(sample) > _MIN_POSITIVE_SHARE * len(column.sample)
            and sample[0] < sample[-1]
            and (get_dimension(column) == "number" or not is_product)
        ]
        for dimension in dict.fromkeys(get_dimension(columns[index]) for index in usable):
            indices = [index for index in usable if get_dimension(columns[index]) == dimension]
            moments = _ColumnMoments(
                [columns[index].name for index in indices],
                np.array([samples[index].mean() for index in indices]),
                np.array([samples[index].std() for index in indices]),
                correlations[np.ix_(indices, indices)],
            )
            groups[0] += moments.list_pairs(is_product, max_count)
            if dimension == "number":
                groups[1 + is_product] += moments.list_combinations(is_product, max_count)
    ranked = (enumerate(sorted(group, key=lambda c: c.loss)) for group in groups)
    interleaved = sorted((entry for group in ranked for entry in group), key=lambda e: e[0])
    return [candidate for _, candidate in interleaved[:max_count]]


def _list_lines(
    columns: Sequence[SearchColumn], correlations: Floats, max_count: int
) -> Iterator[FormulaCandidate]:
    """Pairs on a line of any slope, which the ratio of their spreads estimates."""
    indices = [
        i for i, c in enumerate(columns) if get_dimension(c) == "number" and not c.is_discrete
    ]
    losses = {
        (i, j, sign): _CONSTANT_PENALTY * (sign < 0) - sign * correlations[i, j]
        for i, j in combinations(indices, 2)
        for sign in (1, -1)
    }
    for i, j, sign in sorted(losses, key=losses.__getitem__)[:max_count]:
        parent, column = columns[i], columns[j]
        slope = sign * column.spread / parent.spread
        center = float(np.median(column.sample) - slope * np.median(parent.sample))
        arithmetic = Arithmetic(0.0, (), (FormulaTerm(parent.name, slope),))
        yield FormulaCandidate(column.name, arithmetic, center, losses[i, j, sign])


def transform_sample(column: SearchColumn, is_product: bool) -> Floats:
    """The scale on which the formula is a sum."""
    return np.log(column.sample[column.sample > 0]) if is_product else column.sample


def _measure_correlations(search: RelationSearch, columns: Sequence[SearchColumn]) -> Floats:
    """Noisy rank correlations; or none, where every candidate can be tested anyway."""
    count, budget = len(columns), search.session.budget
    if count <= _MAX_UNSCREENED_COLUMNS:
        return np.eye(count)
    view, people = search.screening
    stddev = _CORRELATION_NOISE * people / count
    if count <= _MAX_PARTNERS + 1 and 1 / (2 * stddev**2) > _CHEAP_SCREEN_SHARE * budget.rho:
        return np.eye(count)
    scores = []
    for column in columns:
        edges = np.unique(np.quantile(column.sample, np.arange(1, _RANK_LEVELS) / _RANK_LEVELS))
        edges = np.unique(np.r_[edges - column.step / 2, edges + column.step / 2])
        counts = np.bincount(np.searchsorted(edges, column.sample), minlength=len(edges) + 1)
        shares = counts / counts.sum()
        ranks = np.cumsum(shares) - shares / 2 - 0.5
        ranks /= max(float(shares @ ranks**2) ** 0.5, _MIN_RANK_STDDEV)
        scores.append(lookup(cut(column.value, edges), ranks))
    query = OuterProductSum(Stack(tuple(scores)), count**0.5, search.view + view, 1)
    rho = search.compute_rho(Precision(_CORRELATION_NOISE / count, _MAX_SCREEN_SHARE), people)
    [noisy] = search.session.measure([(query, rho)], PURPOSE)
    matrix = (noisy.values + noisy.values.T) / 2
    matrix = np.clip(matrix / np.abs(np.diag(matrix)).mean(), -1, 1)
    np.fill_diagonal(matrix, 1)
    return matrix


@dataclass(frozen=True)
class _ColumnMoments:
    names: list[str]
    means: Floats
    stddevs: Floats
    correlations: Floats

    def list_pairs(self, is_product: bool, max_count: int) -> Iterator[FormulaCandidate]:
        """A constant difference or sum, or a constant ratio. Each pair is listed once."""
        first, second = np.triu_indices(len(self.names), 1)
        ratios = self.stddevs[first] / self.stddevs[second]
        for sign in (1,) if is_product else (1, -1):
            losses = ratios + 1 / ratios - 2 * sign * self.correlations[first, second]
            losses += _CONSTANT_PENALTY * (sign < 0)
            plausible = np.flatnonzero(np.abs(np.log(ratios)) < np.log(_MAX_SPREAD_RATIO))
            for index in plausible[np.argsort(losses[plausible])[:max_count]]:
                i, j = first[index], second[index]
                terms = (FormulaTerm(self.names[i], sign),)
                arithmetic = Arithmetic(1.0, terms) if is_product else Arithmetic(0.0, (), terms)
                center = self.means[j] - sign * self.means[i]
                yield FormulaCandidate(self.names[j], arithmetic, center, losses[index])

    def list_combinations(self, is_product: bool, max_count: int) -> Iterator[FormulaCandidate]:
        """Each column against the subsets of those that correlate most with it."""
        count = min(len(self.names) - 1, _MAX_PARTNERS)
        if count < 2:
            return
        signs = _list_sign_vectors(count, is_product)
        is_negative, sizes = (signs <= 0).all(1), np.abs(signs).sum(1)
        for index, name in enumerate(self.names):
            order = np.argsort(-np.abs(self.correlations[index]), kind="stable")
            partners = order[order != index][:count]
            centers = self.means[index] - signs @ self.means[partners]
            if is_product:  # any constant is possible, but a power of ten is likeliest
                misfits = centers - np.log(10) * np.round(centers / np.log(10))
                misfits = np.minimum(np.abs(misfits / self.stddevs[index]), _CONSTANT_PENALTY**0.5)
            else:
                totals = np.abs(centers[:, None] - _TOTALS).min(1)
                misfits = np.where(is_negative, totals, np.abs(centers)) / self.stddevs[index]
            rows = np.flatnonzero(misfits < _MAX_MISFIT)
            loadings = signs[rows] * self.stddevs[partners] / self.stddevs[index]
            variances = (loadings @ self.correlations[np.ix_(partners, partners)] * loadings).sum(1)
            losses = np.abs(1 + variances - 2 * loadings @ self.correlations[index, partners])
            losses += _MISFIT_WEIGHT * misfits[rows] ** 2 + _TERM_PENALTY * sizes[rows]
            losses[np.abs(loadings).sum(1) < _MIN_SPREAD] = np.inf
            best = np.argsort(losses)[: max(3 * max_count // len(self.names), 10)]
            for row, loss in zip(rows[best], losses[best], strict=True):
                if loss == np.inf:
                    break
                terms = tuple(
                    FormulaTerm(self.names[partners[i]], float(signs[row, i]))
                    for i in np.flatnonzero(signs[row])
                )
                arithmetic = Arithmetic(1.0, terms) if is_product else Arithmetic(0.0, (), terms)
                yield FormulaCandidate(name, arithmetic, centers[row], loss)


@cache
def _list_sign_vectors(count: int, is_product: bool) -> Floats:
    """One row for each combination of `count` columns: 1 to add one, and -1 to subtract it.

    A difference or a quotient of two columns is a sum or a product, solved for another column.
    """
    identity, rows = np.eye(count), []
    for size in range(2, 3 if is_product else _MAX_ADDENDS + 1):
        for subset in combinations(range(count), size):
            rows.append(row := identity[list(subset)].sum(0))
            if not is_product and size <= _MAX_SIGNED_ADDENDS:
                rows += [-row, *(row - 2 * identity[i] for i in subset if size > 2)]
    return np.array(rows)
