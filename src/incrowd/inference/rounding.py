"""Steps and heaping: values on coarser grids than their last digit, as credit limits are.

Each value votes for the coarsest public grid that it lies on. The votes are then explained as a
sparse mixture of grids, given the histogram so far.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # loads a submodule on first use

from incrowd.arrays import Floats, classify_residues
from incrowd.core.session import Measurement
from incrowd.inference.histograms import HistogramTree
from incrowd.inference.noisy_counts import PROBABLE_Z
from incrowd.inference.session import Session
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import residue, where
from incrowd.spec.patterns import Heaping
from incrowd.spec.queries import Axis, Count

type Grid = tuple[int, int]  # the steps that are `offset` modulo `multiple`

_UNIT: Grid = (1, 0)
_DECIMAL_MULTIPLES = tuple(m * 10**power for power in range(15) for m in (1, 2, 5, 25))
_WHOLE_MULTIPLES = (3, 6, 7, 12, 15, 30, 60, 300, 900, 1800, 3600)  # dozens, weeks and clocks
_CLOCK_SECONDS = (60, 300, 600, 900, 1200, 1800, 3600)
_PRICE_ENDINGS = ((10, 9), (100, 90), (100, 95), (100, 99))
_MIN_WIDTH = 4  # steps
_MIN_HEAP_MULTIPLE = 5  # a finer grid may be a step; as a heap it is mostly the histogram's shape
_MAX_MULTIPLE_QUANTILE = 0.8  # of the values
_MIN_COST_FRACTION = 0.25  # of its limit, which a large population still spends
_SAMPLE_SIZE = 600
_MODEL_ERROR = 0.08  # of a simulated count
# People per standard deviation of noise: the least for a test, for screening, and for the weights.
_MIN_PRECISION, _SCREEN_PRECISION, _WEIGHT_PRECISION = 6, 18, 150
_MIN_STEP_PRECISION = 20  # with less, noise could hide many values between the steps
_SCREEN_COST, _WEIGHT_COST = 0.08, 0.3  # at most, in the column's budgets
_MIN_WEIGHT, _MIN_DECLARED_WEIGHT = 1e-4, 0.004  # of the finest grid


@dataclass(frozen=True)
class Rounding:
    multiple: int = 1  # of the steps, which (nearly) all values have
    heaping: Heaping | None = None  # in those multiples


def measure_rounding(
    session: Session,
    trees: Mapping[str, HistogramTree],
    column_formats: Mapping[str, ColumnFormat],
    budgets: Mapping[str, float],
    declared: Collection[str],
) -> dict[str, Rounding]:
    """Screen all columns, then measure again those that have any. `budgets` limit the costs.

    A column whose decimal places are `declared` keeps its step, and some values off the grids.
    """
    tests = {
        name: _GridTest(tree, grids)
        for name, tree in trees.items()
        if tree.count_rows(_MIN_WIDTH) * (2 * _SCREEN_COST * budgets[name]) ** 0.5 > _MIN_PRECISION
        and len(grids := _list_grids(column_formats[name], tree)) > 1
    }
    for precision, cost in ((_SCREEN_PRECISION, _SCREEN_COST), (_WEIGHT_PRECISION, _WEIGHT_COST)):
        requests = []
        for name, test in tests.items():
            limit = min(cost * budgets[name], session.budget.rho_left / len(tests) / 2)
            required = 0.5 * (precision / test.tree.count_rows(_MIN_WIDTH)) ** 2
            requests.append(
                (test.make_query(), float(np.clip(required, _MIN_COST_FRACTION * limit, limit)))
            )
        answers = session.measure(requests, "kinds of column")
        for test, noisy in zip(tests.values(), answers, strict=True):
            test.observe(noisy)
        tests = {name: test for name, test in tests.items() if list(test.weights) != [_UNIT]}
    return {
        name: test.decide(column_formats[name], name in declared) for name, test in tests.items()
    }


def _list_grids(column_format: ColumnFormat, tree: HistogramTree) -> list[Grid]:
    """From fine to coarse, but for those that hardly any value could reach."""
    step = column_format.step
    if column_format.kind in ("datetime", "time"):
        return [_UNIT, *((round(s / step), 0) for s in _CLOCK_SECONDS if s > step and not s % step)]
    if column_format.is_temporal:
        return [_UNIT]
    whole = 10**column_format.decimals
    multiples = {*_DECIMAL_MULTIPLES, *(multiple * whole for multiple in _WHOLE_MULTIPLES)}
    endings = _PRICE_ENDINGS if column_format.decimals == 2 else ()
    largest = np.quantile(np.abs(tree.sample(_SAMPLE_SIZE, _MIN_WIDTH)), _MAX_MULTIPLE_QUANTILE)
    return sorted(grid for grid in (*((m, 0) for m in multiples), *endings) if grid[0] <= largest)


class _GridTest:
    def __init__(self, tree: HistogramTree, grids: Sequence[Grid]) -> None:
        self.tree, self.grids = tree, grids
        self.weights: dict[Grid, float] = {}  # numbers of people
        self._weighted_sum, self._precision = np.zeros(len(grids)), 0.0
        values = tree.sample(_SAMPLE_SIZE, _MIN_WIDTH)
        multiples, offsets = np.array(grids, float).T[:, :, None]
        rounded = np.rint((values - offsets) / multiples) * multiples + offsets
        classes = classify_residues(np.where(rounded == 0, values, rounded).ravel(), grids)
        # For each grid (a column), the votes of values that are rounded to it.
        self._design = (
            np.transpose(
                [
                    np.bincount(row, minlength=len(grids))
                    for row in classes.clip(0).astype(int).reshape(rounded.shape)
                ]
            )
            / _SAMPLE_SIZE
        )

    def make_query(self) -> Count:
        config = self.tree.config
        vote = residue(config.value / config.step, self.grids)
        return Count((Axis(where(self.tree.select_rows(_MIN_WIDTH), vote, -1), len(self.grids)),))

    def observe(self, noisy: Measurement) -> None:
        """Stepwise non-negative least squares: a grid enters and stays by its χ²."""
        self._weighted_sum += noisy.values / noisy.sigma**2
        self._precision += noisy.sigma**-2
        counts = self._weighted_sum / self._precision
        sizes = counts.clip(0)
        variances = 1 / self._precision + sizes + (_MODEL_ERROR * sizes) ** 2
        stddevs = np.sqrt(variances + sizes * sizes.sum() / _SAMPLE_SIZE + 1)

        def fit(indices: list[int]) -> tuple[Floats, float]:
            weights, norm = scipy.optimize.nnls(
                self._design[:, indices] / stddevs[:, None], counts / stddevs
            )
            return weights, norm**2

        active = [0]
        while len(active) < len(self.grids):
            errors = {i: fit([*active, i])[1] for i in range(len(self.grids)) if i not in active}
            best = min(errors, key=errors.__getitem__)
            if fit(active)[1] - errors[best] < PROBABLE_Z**2:
                break
            active.append(best)
        for index in sorted(active):
            others = [other for other in active if other != index]
            if others and fit(others)[1] - fit(active)[1] < PROBABLE_Z**2:
                active = others
        self.weights = dict(zip([self.grids[i] for i in active], fit(active)[0], strict=True))

    def decide(self, column_format: ColumnFormat, is_declared: bool) -> Rounding:
        total = sum(self.weights.values())
        if total <= 0:
            return Rounding()
        multiple = math.gcd(*(number for grid in self.weights for number in grid))
        is_precise = total * self._precision**0.5 > _MIN_STEP_PRECISION
        multiple = multiple if is_precise and not is_declared else 1
        weights = {_UNIT: _MIN_DECLARED_WEIGHT if is_declared else _MIN_WEIGHT}
        for (size, offset), count in sorted(self.weights.items()):
            grid = size // multiple, offset // multiple
            is_heap = size >= _MIN_HEAP_MULTIPLE and not column_format.is_temporal
            grid = grid if is_heap else _UNIT
            weights[grid] = weights.get(grid, 0.0) + float(count / total)
        multiples, offsets = zip(*weights, strict=True)
        heaping = Heaping(multiples, offsets, tuple(weights.values()))
        return Rounding(multiple, heaping if len(weights) > 1 else None)
