"""Where a range of times begins, where no single time has a significant number of people."""

import numpy as np

from incrowd.inference.session import Session
from incrowd.spec.expressions import Expr, cut, per_person
from incrowd.spec.queries import Axis, Count
from incrowd.spec.views import View, Where

_ENDPOINT_ROUNDS = 3
_WINDOW_COUNT = 6.0  # in standard deviations: the people from whom the density is estimated
_INWARD_QUANTILE = 0.9  # of the posterior: omitting a period is better than releasing an empty one
_MAX_STARTS = 4096


def find_start(session: Session, index: Expr, size: int, rho: float, view: View = ()) -> int:
    """Change-point estimation on successively finer histograms of each person's lowest `index`.

    The likelihood is that of no people before the start, and a constant density from there to the
    end of a window that is just long enough to hold a significant number of them.
    """
    view = (
        *view,
        Where((index >= 0) * (index < size)),
    )
    low, high, cell_count = 0, size, 24
    cells = np.zeros((0, 3))  # (low, high, count in standard deviations) of every measured cell
    for _ in range(_ENDPOINT_ROUNDS):
        edges = np.unique(np.linspace(low, high, cell_count + 1).round())
        axis = Axis(cut(per_person("min", index), edges) - 1, len(edges) - 1)
        [noisy] = session.measure([(Count((axis,), view), rho / _ENDPOINT_ROUNDS)], "periods")
        z_scores = noisy.values / (noisy.sigma + 0.1)
        cells = np.r_[cells, np.column_stack([edges[:-1], edges[1:], z_scores])]
        cusum = np.r_[0, np.cumsum(z_scores - 0.5)]
        cusum -= np.minimum.accumulate(cusum)
        if cusum.max() > _WINDOW_COUNT:
            high = int(edges[np.argmax(cusum > _WINDOW_COUNT)])

        lows, highs, counts = cells[cells[:, 1] <= high].T
        starts = np.unique(np.linspace(low, high - 1, _MAX_STARTS).round())
        overlaps = (highs - np.maximum(lows, starts[:, None])).clip(0)
        log_likelihood = (overlaps @ counts).clip(0) ** 2 / (overlaps**2).sum(1) / 2
        weights = np.exp(log_likelihood - log_likelihood.max())
        outer, start = np.quantile(
            starts, [0.001, _INWARD_QUANTILE], weights=weights, method="inverted_cdf"
        )
        low = int(edges[edges <= outer][-1])
        window_count = z_scores[(edges[:-1] >= low) & (edges[1:] <= high)].sum()
        cell_count = int(np.clip(window_count / 2, 6, 64))
    return int(start)
