"""The state and the private primitives that the searches for each kind of relation share."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from incrowd.arrays import Bools, Floats
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, call, constant, number
from incrowd.spec.queries import Axis, Candidate, Count, ModeCandidate, Select
from incrowd.spec.schema import Schema
from incrowd.spec.values import to_floats
from incrowd.spec.views import View, Where
from incrowd.synthesis.relations.generator import Relation

PURPOSE = "exact relations"
EVERYONE = Axis(constant(0), 1)
_SAMPLE_SIZE = 2_048
_MIN_POINT_SHARE = 0.85  # of the rows, in single values, for a column to count as discrete
_MIN_QUERY_SHARE = 5e-4  # of the budget: a large table buys more precision than it needs
_FALSE_SELECTION_LOG_ODDS = 2.0
_MAX_FAILURES = 3  # selected candidates that a measurement then refutes, in one search
_MAX_SCANNED_CELLS, _CANDIDATE_RANGE = 12_000_000, (150, 1_200)  # rows times candidates
_MAX_SCREENED_PEOPLE, _HASHED_COLUMNS = 60_000, 4


class Precision(NamedTuple):
    """What a query should achieve, and the most that it may cost."""

    noise: float  # its standard deviation, as a fraction of the people
    max_share: float  # of the search's budget


_SCREENED_COUNT = Precision(1 / 200, 0.01)


@dataclass(frozen=True, kw_only=True)
class ComputedBins(Bins):
    """Bins of an expression, which the model draws in place of the column of the same name."""

    expression: Expr

    @classmethod
    def wrap(cls, bins: Bins, expression: Expr) -> ComputedBins:
        return cls(**{f.name: getattr(bins, f.name) for f in fields(Bins)}, expression=expression)

    def unwrap(self) -> Bins:
        return Bins(**{f.name: getattr(self, f.name) for f in fields(Bins)})

    @property
    def value(self) -> Expr:
        return self.expression


@dataclass(frozen=True, eq=False)
class SearchColumn:
    """What schema inference has released about a column."""

    encoding: Encoding
    margin: OneWayMarginal

    @property
    def name(self) -> str:
        return self.encoding.name

    @property
    def is_numeric(self) -> bool:
        return self.encoding.column_format.is_ordered and len(self.sample) > 0

    @property
    def step(self) -> float:
        return self.encoding.column_format.step

    @cached_property
    def value(self) -> Expr:
        return number(self.name, self.encoding.column_format)

    @cached_property
    def axis(self) -> Axis:
        return self.encoding.axis

    @cached_property
    def shares(self) -> Floats:
        counts = self.margin.counts.clip(0) + 1e-9
        return counts / counts.sum()

    @cached_property
    def max_share(self) -> float:
        return float(self.shares.max())

    @cached_property
    def entropy(self) -> float:
        return float(-self.shares @ np.log(self.shares))

    @cached_property
    def sample(self) -> Floats:
        """Ascending synthetic values of an ordered column, without the missing ones."""
        quantiles = (np.arange(_SAMPLE_SIZE) + 0.5) / _SAMPLE_SIZE
        codes = np.searchsorted(np.cumsum(self.shares), quantiles)
        values = to_floats(self.encoding.decode(codes, np.random.default_rng(0)))
        return np.sort(values[~np.isnan(values)])

    @property
    def present_share(self) -> float:
        return len(self.sample) / _SAMPLE_SIZE

    @property
    def bounds(self) -> tuple[float, float]:
        if isinstance(self.encoding, Bins):
            return self.encoding.bounds
        return float(self.sample[0]), float(self.sample[-1])

    @cached_property
    def spread(self) -> float:
        """The range of the central values, which the noise in the tails does not move."""
        return float(np.ptp(np.quantile(self.sample, [0.1, 0.9])) or np.ptp(self.sample))

    @cached_property
    def distinct_count(self) -> int:
        return len(np.unique(self.sample))

    @cached_property
    def is_point(self) -> Bools:
        """For each level, whether it is one value, one category or missing."""
        encoding, is_point = self.encoding, np.ones(self.encoding.size, bool)
        if isinstance(encoding, Bins):
            widths = np.subtract(encoding.highs, encoding.lows) + 1
            is_point[: encoding.ordered_size] = np.bincount(encoding.levels, widths) == 1
        return is_point

    @cached_property
    def is_discrete(self) -> bool:
        return bool(self.shares[self.is_point].sum() >= _MIN_POINT_SHARE)


class ColumnForest:
    """Which columns are connected. An edge within one tree would leave no column free to adapt."""

    def __init__(self, names: Iterable[str], connected: Iterable[str]) -> None:
        self._trees = {name: frozenset([name]) for name in names}
        self.connect(name for name in connected if name in self._trees)

    def connect(self, names: Iterable[str]) -> None:
        tree = frozenset().union(*(self._trees[name] for name in names))
        self._trees |= dict.fromkeys(tree, tree)

    def are_connected(self, first: str, second: str) -> bool:
        return second in self._trees[first]


@dataclass
class RelationSearch:
    """Each person weighs 1, however many rows they have in `view`.

    `encodings` and `margins` are what is left for a model to learn, given `relations`.
    """

    session: PrivateSession
    encodings: dict[str, Encoding]
    margins: dict[str, OneWayMarginal]
    people: float
    schema: Schema = field(default_factory=Schema)
    targets: Collection[str] = ()  # columns whose prediction matters most
    excluded: Collection[str] = ()  # columns that take part in no relation
    given: Collection[str] = ()  # columns that a relation may read, but not change
    view: View = ()
    relations: list[Relation] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.column_count = len(self.encodings)
        self.columns = {
            name: SearchColumn(encoding, self.margins[name])
            for name, encoding in self.encodings.items()
            if name not in self.excluded and not encoding.is_constant
        }
        self.parents: dict[str, Sequence[str]] = {}  # of each column that a relation computes

    @property
    def max_candidates(self) -> int:
        return int(np.clip(_MAX_SCANNED_CELLS / self.people, *_CANDIDATE_RANGE))

    def can_derive(self, name: str, parents: Iterable[str]) -> bool:
        """Whether `name` is still modelled, and none of `parents` depends on it."""
        is_free = name not in self.parents and name not in self.given
        return is_free and not any(self.depends(parent, name) for parent in parents)

    def depends(self, column: str, ancestor: str) -> bool:
        parents = self.parents.get(column, ())
        return column == ancestor or any(self.depends(parent, ancestor) for parent in parents)

    def add_relation(self, relation: Relation, sources: Mapping[str, Sequence[str]]) -> None:
        """The model loses the columns in `sources`, which has the parents of each."""
        self.relations.append(relation)
        self.parents |= sources
        for name in sources:
            del self.encodings[name], self.margins[name]

    def make_forest(self) -> ColumnForest:
        """The given columns count as one, as none of them can adapt to another."""
        return ColumnForest(self.columns, self.given)

    def orient_forest(
        self, edges: Sequence[tuple[str, str]]
    ) -> Iterator[tuple[tuple[str, str], str]]:
        """Each edge with its end that is further from the root, in order of distance.

        A tree's root is its given columns, a target, or else the column with the most edges.
        """
        names = [name for edge in edges for name in edge]
        roots = sorted(names, key=lambda name: (name not in self.targets, -names.count(name)))
        reached = set(self.given)
        for queue in (list(self.given), *([root] for root in roots)):
            reached.update(queue)
            for name in queue:
                for edge in edges:
                    if name in edge and (others := set(edge) - reached):
                        queue.append(others.pop())
                        reached.add(queue[-1])
                        yield edge, queue[-1]

    def add_computed(self, bins: Bins, margin: OneWayMarginal, expression: Expr) -> None:
        self.encodings[bins.name] = ComputedBins.wrap(bins, expression)
        self.margins[bins.name] = margin

    def make_count(self, *axes: Axis, view: View = ()) -> Count:
        return Count(axes, self.view + view)

    def make_pair_count(self, first: SearchColumn, second: SearchColumn) -> tuple[Count, bool]:
        """The table in column order, which the model reuses, and whether that is transposed."""
        is_transposed = self._positions[first.name] > self._positions[second.name]
        columns = (second, first) if is_transposed else (first, second)
        return self.make_count(*(column.axis for column in columns)), is_transposed

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.columns)}

    def compute_rho(self, precision: Precision, people: float | None = None) -> float:
        """`people` are those whom the query counts: by default, everyone."""
        budget, stddev = self.session.budget, precision.noise * (people or self.people)
        share = max(1 / (2 * stddev**2 * budget.rho), _MIN_QUERY_SHARE)
        return min(min(share, precision.max_share) * budget.rho, budget.rho_left / 2)

    def measure(
        self, count: Count, precision: Precision, people: float | None = None
    ) -> Measurement:
        return self.session.measure([(count, self.compute_rho(precision, people))], PURPOSE)[0]

    def select_once(self, candidates: Sequence[Candidate | ModeCandidate], rho: float) -> int:
        return self.session.select(Select(tuple(candidates)), range(len(candidates)), rho, PURPOSE)

    def make_constant_candidate(self, score: float) -> Candidate:
        return Candidate(self.make_count(EVERYONE), np.zeros(1), 0.0, -score)

    def run_selection(
        self,
        candidates: Sequence[Candidate | ModeCandidate],
        max_scores: Sequence[float],
        rho: float,
        is_open: Callable[[int], bool],
        try_candidate: Callable[[int], bool],
        max_share: float,
        max_failures: int = _MAX_FAILURES,
        margin: float = 0.0,
    ) -> None:
        """Select and try candidates until none scores above 0, or `max_share` has been spent.

        A candidate whose `max_scores` could not exceed the noise is never scanned. Unrelated
        columns score about `margin` below 0, which already keeps the noise from selecting them.
        """
        budget, scale = self.session.budget, (2 * rho) ** -0.5
        max_noise = scale * (math.log(len(candidates) + 1) + _FALSE_SELECTION_LOG_ODDS)
        threshold = max(max_noise - margin, scale)
        viable = np.flatnonzero(np.greater(max_scores, threshold)).tolist()
        query = Select((*(candidates[i] for i in viable), self.make_constant_candidate(threshold)))
        min_left, failures = max(budget.rho_left - max_share * budget.rho, 0) + 4 * rho, 0
        pending = list(range(len(viable)))
        while failures < max_failures and budget.rho_left > min_left:
            if not (pending := [index for index in pending if is_open(viable[index])]):
                return
            best = self.session.select(query, [*pending, len(viable)], rho, PURPOSE)
            if best == len(viable):
                return
            pending.remove(best)
            failures += not try_candidate(viable[best])

    @cached_property
    def screening(self) -> tuple[View, float]:
        """A view of few enough rows to try many formulas on, and the people in it.

        A hash of the row's own numbers selects it, as its position depends on other people.
        """
        numeric = [column for column in self.columns.values() if column.is_numeric]
        hashed = sorted(numeric, key=lambda column: -column.distinct_count)[:_HASHED_COLUMNS]
        rate = _MAX_SCREENED_PEOPLE / self.people
        if rate > 0.5 or math.prod(c.distinct_count for c in hashed) < _MAX_SCREENED_PEOPLE:
            return (), self.people
        total = constant(0.5)
        for column, factor in zip(hashed, self.session.rng.random(len(hashed)), strict=True):
            total += column.value.fill(0) * (factor / column.step)
        view = (Where(call("modulo", total, 1) < rate),)
        noisy = self.measure(
            self.make_count(EVERYONE, view=view), _SCREENED_COUNT, rate * self.people
        )
        return view, max(float(noisy.values[0]), 1.0)
