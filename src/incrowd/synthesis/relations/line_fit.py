"""The slope and the intercept of two columns that lie on a line, to many digits."""

import numpy as np

from incrowd.spec.queries import Stack, Sum
from incrowd.synthesis.relations.formula import Arithmetic, FormulaTerm
from incrowd.synthesis.relations.search import PURPOSE, Precision, RelationSearch, SearchColumn

_ITERATIONS, _SHRINKAGE = 7, 0.25  # of the clip, in each iteration
_INITIAL_CLIP = 0.25  # of the column's spread
_STEP = Precision(1 / 100, 0.005)


def fit_line(
    search: RelationSearch, column: SearchColumn, parent: SearchColumn, sign: float
) -> Arithmetic:
    """Newton's method on ever more tightly clipped residuals, whose noise shrinks with them."""
    center = float(np.median(parent.sample))
    slope, level = sign * column.spread / parent.spread, float(np.median(column.sample))
    scores = ((parent.value - center) * (2 / parent.spread)).clip(-1, 1)
    deviations = parent.sample - center
    instruments = np.c_[np.ones(len(deviations)), (deviations * 2 / parent.spread).clip(-1, 1)]
    jacobian = instruments.T @ np.c_[np.ones(len(deviations)), deviations] / len(deviations)
    people = search.people * min(column.present_share, parent.present_share)
    for clip in _INITIAL_CLIP * column.spread * _SHRINKAGE ** np.arange(_ITERATIONS):
        residual = ((column.value - level - (parent.value - center) * slope) / clip).clip(-1, 1)
        query = Sum(Stack((residual, residual * scores)), 2**0.5, search.view)
        [noisy] = search.session.measure([(query, search.compute_rho(_STEP, people))], PURPOSE)
        step = np.linalg.lstsq(jacobian, noisy.values * clip / people)[0]
        level, slope = level + float(step[0]), slope + float(step[1])
    return Arithmetic(level - slope * center, (), (FormulaTerm(parent.name, slope),))
