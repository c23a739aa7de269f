"""A term's centre and spread, from noisy histograms over successively narrower ranges.

`inference/bounds.py` finds where a tail ends, over some hundred bins. A term needs only its bulk,
which a dozen bins show on a small table with far less budget.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.session import Measurement
from incrowd.inference.noisy_counts import compute_z_threshold
from incrowd.inference.support import find_occupied_bins
from incrowd.spec.expressions import Expr, cut
from incrowd.spec.queries import Axis, Count

_BINS = 12
_POWERS = np.arange(-16, 28)  # of four: magnitudes from about 1e-10 to 1e16
_MAGNITUDES = 4.0 ** (_POWERS + 1)
_ATOMS = (0.0, 1.0)  # values with a cell of their own, so that one histogram resolves a flag
_TRIM = 0.002
_NONEMPTY_Z = compute_z_threshold(2 * _BINS)
_RESOLVED = 5  # the variance between bins, over that within them, at which a search ends
_SPIKE = 0.9  # the fraction of a span's count that one bin holds if it is a spike
_MAX_UNEXPLAINED = 0.03  # the fraction of people that may lie in cells below the noise
# In standard deviations of the noise:
_UNEXPLAINED_Z = 2.0  # the people in no significant cell, for a histogram to be repeated
_THIN_TAIL_Z, _THIN_BIN_Z = 3.3, 0.7  # the sum of a thin tail's bins, and each bin of it
_ATOM_Z = 3.0  # an atom beside significant bins
_SCATTER_Z, _PLAUSIBLE_Z = 4.2, 0.5  # the rows around a spike; a width's distance from the best
_BOUNDS_PER_SPREAD = 5  # the width of declared bounds over the spread, if nothing else is known

Span = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    centre: float
    spread: float
    is_constant: bool = False  # no variation exceeded the noise, so `spread` is arbitrary


@dataclass(eq=False)
class RangeSearch:
    """The state of one term's search. `span` is None for bins by sign and magnitude."""

    value: Expr
    span: Span | None
    rho: float  # the cost of the next histogram
    people: float
    scale: Scale | None = None
    # For each span so far, its width and the noisy count outside it.
    _outside: list[tuple[float, float]] = field(default_factory=list)

    def build_query(self) -> Count:
        """The bins of `_compute_edges`, of which the outer two are open; _ATOMS; missing values."""
        inner = _compute_edges(self.span)[1:-1]
        inner[-1] = np.nextafter(inner[-1], np.inf)  # a span includes both its ends
        cuts = np.unique([*inner, *_ATOMS, *np.nextafter(_ATOMS, np.inf), np.inf])
        cells = np.r_[0, np.searchsorted(inner, cuts, "right")]
        cells[1 + np.searchsorted(cuts, [*_ATOMS, np.inf])] = len(inner) + np.arange(1, 4)
        axis = Axis(cut(self.value.fill(np.inf), cuts), len(cells))
        return Count((axis,), merges=(tuple(cells.tolist()),))

    def is_too_noisy(self, histogram: Measurement, is_strict: bool) -> bool:
        """Whether the cells above the noise show no variation or, if `is_strict`, omit people."""
        counts, sigma = self._denoise(histogram), histogram.sigma
        if not counts[: -len(_ATOMS)].any() and not counts[-len(_ATOMS) :].all():
            return True
        if self.span or not is_strict or 2 * counts[-len(_ATOMS) :].sum() <= counts.sum():
            return False  # the outer bins of a span show the rest
        unexplained = self.people - counts.sum() - histogram.values[-1]
        noise = sigma * math.sqrt(np.count_nonzero(counts) + 1)
        return unexplained > max(_UNEXPLAINED_Z * noise, _MAX_UNEXPLAINED * self.people)

    def update(self, histogram: Measurement) -> bool:
        """Revise `scale` from the answer to `build_query`; return whether `span` was narrowed."""
        edges, counts = _compute_edges(self.span), self._denoise(histogram)
        cells, atoms = np.split(counts, [-len(_ATOMS)])
        if not cells.any() and not atoms.all():
            if self.scale is None or self.scale.is_constant:
                self.scale = self._guess_scale(atoms, histogram.sigma)
            return False
        middles = np.r_[(edges[1:] + edges[:-1]) / 2, _ATOMS]
        centre = float(np.average(middles, weights=counts))
        between = np.average((middles - centre) ** 2, weights=counts)
        within = cells @ np.diff(edges) ** 2 / 12 / counts.sum()
        is_constant = False
        if self.span:
            outside = float(histogram.values[[0, _BINS + 1]].sum())
            self._outside.append((float(self.span[1] - self.span[0]), outside))
            inner = cells[1:-1] * (cells[1:-1] > _NONEMPTY_Z * histogram.sigma)
            if inner.max() > _SPIKE * inner.sum() and len(self._outside) > 1:
                between = max(between, self._estimate_scatter(histogram.sigma) / counts.sum())
                is_constant = bool(between < _RESOLVED * within)  # unless a later span resolves it
        self.scale = Scale(centre, math.sqrt(between + within) or 1.0, is_constant)
        # Bins by magnitude are precise enough only where most values are _ATOMS.
        if between >= _RESOLVED * within and (self.span or atoms.sum() > cells.sum()):
            return False
        first, last = _find_bulk(cells)
        if self.span and last - first >= _BINS / 2:
            return False
        if self.span:  # one more bin on each side, for a tail below the noise
            first, last = first - (first > 1), last + (last < _BINS)
        self.span = edges[first], edges[last + 1]
        return True

    def _denoise(self, histogram: Measurement) -> Floats:
        """The counts of the bins and of _ATOMS, with 0 for those that noise explains."""
        (cells, atoms), sigma = np.split(histogram.values[:-1], [-len(_ATOMS)]), histogram.sigma
        is_kept = np.zeros(len(cells), bool)
        if cells.max() > _NONEMPTY_Z * sigma:
            is_kept = find_occupied_bins(cells, np.full(len(cells), sigma), np.ones(len(cells)))
            rest = cells[~is_kept]
            if self.span and rest.sum() > _THIN_TAIL_Z * sigma * math.sqrt(len(rest)):
                is_kept[1:-1] |= cells[1:-1] > _THIN_BIN_Z * sigma
        min_atom = (_ATOM_Z if is_kept.any() else _NONEMPTY_Z) * sigma
        return np.r_[cells.clip(0) * is_kept, atoms * (atoms > min_atom)]

    def _estimate_scatter(self, sigma: float) -> float:
        """The sum of squares of the rows around a spike, such as an imputed mean.

        They may be too scattered to show in any bin, but add up outside a narrow span. Their
        distance is the width of the first span that excludes them: a change point in `_outside`.
        """
        widths, counts = np.array(self._outside[::-1]).T
        z_scores = np.cumsum(counts) / (sigma * np.sqrt(2 * np.arange(1, len(counts) + 1)))
        index = np.flatnonzero(z_scores > z_scores.max() - _PLAUSIBLE_Z)[-1]  # the widest
        return float(
            counts[: index + 1].mean() * widths[index] ** 2 * (z_scores.max() > _SCATTER_Z)
        )

    def _guess_scale(self, atoms: Floats, sigma: float) -> Scale | None:
        """For a term with no bin above the noise, and at most one of _ATOMS."""
        low, high = self.span or (0.0, float(_BINS))
        if atoms.any():
            spread = math.sqrt(sigma / self.people) * max(abs(low), abs(high)) / _BINS
            return Scale(_ATOMS[atoms.argmax()], spread or 1.0, is_constant=self.span is None)
        # Within declared bounds, the term is too uniform to exceed the noise in any bin.
        spread = (high - low) / _BOUNDS_PER_SPREAD or 1.0
        return Scale((low + high) / 2, spread) if self.span else None


def _compute_edges(span: Span | None) -> Floats:
    """Even bins over `span` with a wide one on each side, or else bins by sign and magnitude."""
    if span is None:
        return np.r_[-_MAGNITUDES[::-1], 0, _MAGNITUDES]
    low, high = span
    return np.r_[2 * low - high, np.linspace(low, high, _BINS + 1), 2 * high - low]


def _find_bulk(counts: Floats) -> tuple[int, int]:
    """The first and last index of the cells that hold all but _TRIM of `counts` at each end."""
    first, last = np.searchsorted(np.cumsum(counts) / counts.sum(), [_TRIM, 1 - _TRIM])
    return int(first), int(last)
