"""The only access to private rows: it charges the budget, and returns noisy values alone.

Neighboring data sets differ by all the rows of one person, in every table. Each mechanism's
argument stands beside it; `registry.py` enforces the sensitivities that they rely on.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints, merge_levels
from incrowd.core.backends.base import Backend
from incrowd.core.budget import Budget, Charge
from incrowd.core.mechanisms import Noise
from incrowd.core.registry import MIN_KEY_COUNT, ROW_SCALE, Total, compute_sensitivity
from incrowd.spec.queries import (
    MAIN_TABLE,
    Candidate,
    Count,
    Examples,
    ModeCandidate,
    Query,
    Select,
    TrainingSchedule,
)
from incrowd.spec.views import View

if TYPE_CHECKING:
    from incrowd.core.dpsgd import PrivateGradients


_WEIGHT_SCALE = 2**8  # a candidate's weights are multiples of one over this
_MAX_EXPECTED_COUNT = 2**30


@dataclass(frozen=True)
class Measurement:
    """An exact answer plus independent Gaussian noise of standard deviation `sigma`."""

    values: Floats
    sigma: float


class SelectionThresholds(NamedTuple):
    stddev: float  # of the noise on each key's count
    min_count: int  # a key with a lower exact count is dropped before any noise
    threshold: int  # a key with a lower noisy count is not released


class PrivateSession:
    def __init__(self, backend: Backend, budget: Budget, noise: Noise) -> None:
        self.columns, self.budget = backend.columns, budget
        # None tells methods to model one row a person. The backend bounds each person regardless.
        self.person = backend.person
        self.rng = np.random.default_rng(noise.seed())  # for post-processing, never for privacy
        self._backend, self._noise = backend, noise
        self._base_views: dict[str, View] = {}
        self._cached_totals: dict[Query, Total] = {}
        self._last_selection: tuple[Select, Ints, float] | None = None

    def allocate(self, rho: float) -> PrivateSession:
        """This session, limited to `rho` of its budget."""
        limited = copy.copy(self)
        limited.budget = self.budget.allocate(rho)
        return limited

    def for_table(self, table: str, columns: Sequence[str] = ()) -> PrivateSession:
        """This session and its budget, with `table` for the queries that name no table."""
        other = copy.copy(self)
        other.set_backend(self._backend.for_table(table, columns))
        return other

    def set_backend(self, backend: Backend) -> None:
        """Send later queries to `backend`, which must group the same people."""
        self._backend, self.columns = backend, backend.columns
        self._cached_totals, self._last_selection = {}, None

    def extend_view(self, view: View) -> None:
        """Let all later queries of this session's table see its rows through `view`.

        A view maps each person's rows to that person's rows, so no sensitivity changes.
        """
        table = self._backend.default_table
        self._base_views[table] = self._base_views.get(table, ()) + view

    def with_view(self, view: View) -> PrivateSession:
        """This session and its budget, with `view` extended for its own queries alone."""
        other = copy.copy(self)
        other._base_views, other._cached_totals, other._last_selection = (
            dict(self._base_views),
            {},
            None,
        )
        other.extend_view(view)
        return other

    def measure(self, requests: Sequence[tuple[Query, float]], purpose: str) -> list[Measurement]:
        """Answer each (query, ρ), in one scan of each table.

        One person changes an integer total by at most Δ in L2 norm, so discrete Gaussian
        noise of scale Δ / √(2ρ) is ρ-zCDP (Canonne, Kamath and Steinke, Theorem 14).
        A noisy `OuterProductSum` is not symmetric: averaging with its transpose reduces the noise.
        """
        sensitivities = [compute_sensitivity(query) for query, _ in requests]
        self.budget.spend([Charge(purpose, rho) for _, rho in requests])
        totals = self._aggregate([query for query, _ in requests])
        measurements = []
        for (_, rho), sensitivity, total in zip(requests, sensitivities, totals, strict=True):
            scale = sensitivity.l2_norm / math.sqrt(2 * rho)
            noisy = self._noise.gaussian(total.ravel(), scale).reshape(total.shape)
            measurements.append(Measurement(noisy * sensitivity.unit, scale * sensitivity.unit))
        return measurements

    def keys(
        self, requests: Sequence[tuple[Query, float, float]], purpose: str
    ) -> list[dict[str, float]]:
        """For each (query, ρ, δ), the frequent keys in order, with noisy numbers of people.

        A person adds 1 to at most k keys. On keys that reach `min_count` with and without
        them, this is the Gaussian mechanism with Δ = √k. Any other key of theirs has
        exactly `min_count`, and passes the threshold with probability at most δ / k.
        """
        thresholds = [
            compute_selection_thresholds(compute_sensitivity(query, True).max_keys, rho, delta)
            for query, rho, delta in requests
        ]
        self.budget.spend([Charge(purpose, rho, delta) for _, rho, delta in requests])
        totals = self._aggregate([query for query, _, _ in requests])
        selections = []
        for (stddev, min_count, threshold), counts in zip(thresholds, totals, strict=True):
            frequent = counts.filter(pl.col("people") >= min_count).sort("key")
            selected = self._noise.survivors(dict(frequent.iter_rows()), stddev, threshold)
            selections.append({key: float(count) for key, count in selected.items()})
        return selections

    def select(self, query: Select, indices: Sequence[int], rho: float, purpose: str) -> int:
        """Draw one of the candidates at `indices`, favoring high scores.

        One person changes a count by at most `cap` in L1 norm, and so each score by Δ = cap.
        The exponential mechanism at scale Δ / √(2ρ) then has a range bounded by ε = √(8ρ),
        which is ρ-zCDP (Cesar and Rogers, "Bounding, Concentrating, and Truncating", 2021).
        """
        self.budget.spend([Charge(purpose, rho)])
        if self._last_selection is None or self._last_selection[0] is not query:
            counts = [candidate.count for candidate in query.candidates]
            # A count's bound holds in L1 norm too.
            sensitivity = max(compute_sensitivity(c).l2_norm for c in counts) * _WEIGHT_SCALE
            totals = self._aggregate(counts, cache=True)
            scores = map(_compute_score, query.candidates, totals, strict=True)
            self._last_selection = query, np.fromiter(scores, np.int64), sensitivity
        _, all_scores, sensitivity = self._last_selection
        return indices[self._noise.best(all_scores[indices], sensitivity / math.sqrt(2 * rho))]

    def gradients(
        self, query: Examples, schedule: TrainingSchedule, purpose: str
    ) -> PrivateGradients:
        """Charge for a whole run of DP-SGD, and return the only access to its examples."""
        from incrowd.core import dpsgd  # needs the extra `gan`

        sigma, charge = dpsgd.calibrate_noise(schedule, self.budget.order, purpose)
        self.budget.spend([charge])
        [examples] = self._aggregate([query])
        return dpsgd.PrivateGradients(examples, schedule, sigma, self._noise.seed())

    def _aggregate(self, queries: Sequence[Query], cache: bool = False) -> list[Total]:
        """Exact totals. A selection's are cached, so that its later rounds need no scan."""
        unmerged = [query.unmerged if isinstance(query, Count) else query for query in queries]
        if self._base_views:
            views = self._base_views | {
                MAIN_TABLE: self._base_views.get(self._backend.default_table, ())
            }
            unmerged = [replace(q, base_view=views.get(q.table, ())) for q in unmerged]
        new = [query for query in dict.fromkeys(unmerged) if query not in self._cached_totals]
        totals = self._cached_totals if cache else self._cached_totals.copy()
        if new:
            totals.update(zip(new, self._backend.aggregate(new), strict=True))
        return [
            merge_levels(totals[key], getattr(query, "merges", ()))
            for query, key in zip(queries, unmerged, strict=True)
        ]


def compute_selection_thresholds(max_keys: int, rho: float, delta: float) -> SelectionThresholds:
    """The parameters of a partition selection in which a person adds 1 to at most `max_keys` keys.

    A discrete Gaussian reaches m no more often than a continuous one reaches m - 1 (Canonne,
    Kamath and Steinke, Proposition 25).
    """
    stddev = math.sqrt(max_keys / (2 * rho))
    min_count = max(MIN_KEY_COUNT, math.ceil(stddev / 4))
    margin = 1 + math.ceil(-stddev * NormalDist().inv_cdf(delta / max_keys))
    return SelectionThresholds(stddev, min_count, min_count + margin)


def _compute_score(candidate: Candidate | ModeCandidate, total: Ints) -> int:
    if isinstance(candidate, ModeCandidate):
        return _compute_mode_score(candidate, total)
    expected = (candidate.expected.clip(0, _MAX_EXPECTED_COUNT) * ROW_SCALE).astype(np.int64)
    weights = (np.asarray(candidate.weights) * _WEIGHT_SCALE).astype(np.int64)
    errors = np.abs(total - expected.reshape(total.shape)) * weights.clip(0, _WEIGHT_SCALE)
    return int(errors.sum()) - int(candidate.handicap * ROW_SCALE * _WEIGHT_SCALE)


def _compute_mode_score(candidate: ModeCandidate, total: Ints) -> int:
    """A person raises a window's total by no more than they add to its line of cells."""
    lines = total.swapaxes(candidate.axis, -1)
    sums = np.cumulative_sum(lines, axis=-1, include_initial=True)
    peaks = sum(int((sums[..., w:] - sums[..., :-w]).max(-1).sum()) for w in candidate.widths)
    return (peaks // len(candidate.widths) - int(candidate.handicap * ROW_SCALE)) * _WEIGHT_SCALE
