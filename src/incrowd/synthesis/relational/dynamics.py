"""Measure how the varying columns change, and fit the latent process to those measurements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.session import Measurement, PrivateSession
from incrowd.inference.noisy_counts import UNDECIDED_Z
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, call, field, lag, lookup, per_person, position
from incrowd.spec.queries import Stack, Sum
from incrowd.spec.views import Group
from incrowd.synthesis.heavy_tails import is_amount
from incrowd.synthesis.marginal.chain import ConditionalDistribution
from incrowd.synthesis.notes import Shortfall
from incrowd.synthesis.relational.differences import DifferencedColumn
from incrowd.synthesis.relational.latent import (
    LatentProcess,
    VaryingColumn,
    count_single_values,
    draw_columns,
)
from incrowd.synthesis.relational.siblings import Cohort, Siblings
from incrowd.synthesis.relational.totals import EFFECT_STDDEV, ColumnTotals, Trial, measure_totals

_MAX_CROSSED = 5  # only so many columns get effects on each other; all get their persistence
_ROUND_COUNT, _INITIAL_PERSISTENCE = 10, 0.25
_MIN_LEVERAGE = 0.05  # per row: from which people's numbers of rows differ enough to bias totals
_TOTALS_SHARE = 0.7  # of the budget, where totals are measured
_DRIFTS, _MOMENTA = (-0.3, -0.05, 0.05, 0.3), (-1, -0.3, -0.1, -0.02, 0.02, 0.1, 0.3, 1)
_MAX_NET = 3.0  # of a group's net change, in standard deviations of a random walk's
_UNIQUE_SHARE, _MAX_UNIQUE_RATIO = 0.2, 0.4  # the latter of the repeats of independent rows
_MIN_RESPONSE = 0.1


@dataclass(frozen=True)
class FittedDynamics:
    columns: tuple[VaryingColumn, ...]
    process: LatentProcess
    shortfalls: list[Shortfall]


def build_varying_columns(
    encodings: Mapping[str, Encoding],
    links: Sequence[ConditionalDistribution],
    shares: Mapping[str, Floats],
    signal: float,
    differenced: Sequence[DifferencedColumn],
) -> list[VaryingColumn]:
    """`signal` is people over noise: the larger it is, the less an extreme value is clamped."""
    changes, max_score = [column.name for column in differenced], max(3.0, signal**0.3)
    columns = (_build_column(encodings[x.column], x, shares[x.column], max_score) for x in links)
    return [replace(c, momentum=0.0) if c.encoding.name in changes else c for c in columns]


def _build_column(
    encoding: Encoding, link: ConditionalDistribution, shares: Floats, max_score: float
) -> VaryingColumn:
    level_values: tuple[int, ...] = ()
    if isinstance(encoding, Bins):
        values, shares = encoding.means, shares[: encoding.ordered_size] + 1e-12
    else:
        level_values = tuple((np.argsort(np.argsort(-shares)) % 2).tolist())
        values = np.array(level_values, float)
    mean = float(np.average(values, weights=shares)) if len(values) else 0.0
    stddev = float(np.sqrt((values - mean) ** 2 @ shares / max(float(shares.sum()), 1e-12))) or 1.0
    return VaryingColumn(encoding, link, mean, stddev, max_score, level_values)


@dataclass(frozen=True)
class _WithinMoments:
    """Each person's mean products of demeaned scores: within a row, then with the previous row.

    Missing scores are left out, and the others are scaled up to stand for all of a group's rows.
    """

    pairs: list[tuple[int, int]]
    clip: float

    def build_query(self, columns: Sequence[VaryingColumn], siblings: Siblings) -> Sum:
        demeaned = {}
        for i, column in enumerate(columns):
            score = build_score(column) + field(column.encoding.name) * 0
            scale = call("sqrt", per_person("count") / per_person("count", score))
            demeaned[f"\0{i}"] = ((score - per_person("mean", score)) * scale).fill(0)
        lagged = {f"{name} lag": lag(value).fill(0) for name, value in demeaned.items()}
        current, previous = list(map(field, demeaned)), list(map(field, lagged))
        products = [current[i] * current[j] for i, j in self.pairs if i <= j]
        products += [current[i] * previous[j] for i, j in self.pairs]
        means = Group((), tuple((f"\0mean {i}", "mean", x) for i, x in enumerate(products)))
        vector = Stack(tuple(field(f"\0mean {i}") for i in range(len(products))))
        return Sum(vector, self.clip, (*siblings.derive(demeaned | lagged).view, means))

    def compute_mean(self, scores: Sequence[Floats], cohort: Cohort) -> Floats:
        """The query's answer on synthetic `scores`, divided by the number of people."""
        people, groups = cohort.people, cohort.groups
        sizes, group_sizes = np.bincount(people), np.bincount(groups)
        current = np.zeros((len(scores), len(people)))
        for demeaned, score in zip(current, scores, strict=True):
            counts = np.bincount(groups, ~np.isnan(score)).clip(1)
            means = np.bincount(groups, np.nan_to_num(score)) / counts
            demeaned[:] = np.nan_to_num(
                (score - means[groups]) * np.sqrt(group_sizes / counts)[groups]
            )
        previous = np.roll(current, 1, axis=1) * (np.roll(groups, 1) == groups)
        products = [current[i] * current[j] for i, j in self.pairs if i <= j]
        products += [current[i] * previous[j] for i, j in self.pairs]
        means = np.array([np.bincount(people, values) / sizes for values in products])
        return np.mean(means / np.maximum(np.linalg.norm(means, axis=0) / self.clip, 1), axis=1)

    def compute_responses(self, values: Sequence[Floats], groups: Ints) -> Floats:
        """How much each moment follows the process: a group of one value shows no change."""
        counts = (np.bincount(groups, ~np.isnan(column)).clip(1) for column in values)
        responses = np.array([max(np.mean(1 - 1 / count), _MIN_RESPONSE) for count in counts])
        i, j = np.transpose(self.pairs)
        products = np.sqrt(responses[i] * responses[j])
        return np.r_[products[i <= j], products]

    def update_process(self, process: LatentProcess, steps: Floats) -> LatentProcess:
        """Covariance moves from between to within groups, which preserves a row's marginals."""
        within, lagged = np.zeros((2, *process.within.shape))
        i, j = np.transpose(self.pairs)
        within[i[i <= j], j[i <= j]], lagged[i, j] = np.split(steps, [np.sum(i <= j)])
        within += np.triu(within, 1).T
        return LatentProcess.project(
            process.between - within, process.within + within, process.lagged + lagged
        )


def fit_process(
    session: PrivateSession,
    siblings: Siblings,
    columns: Sequence[VaryingColumn],
    cohort: Cohort,
    person_count: float,
) -> FittedDynamics:
    """Indirect inference: clipping synthetic rows' statistics too cancels the clipping bias."""
    if not columns:
        return FittedDynamics((), LatentProcess.make_empty(), [])
    fit = _ProcessFit(session, siblings, list(columns), cohort, person_count)
    fit.fit_changes()
    fit.find_unique_columns()
    shortfalls = fit.fit_moments()
    return FittedDynamics(tuple(fit.columns), fit.process, shortfalls)


@dataclass
class _ProcessFit:
    session: PrivateSession
    siblings: Siblings
    columns: list[VaryingColumn]
    cohort: Cohort
    person_count: float

    def __post_init__(self) -> None:
        half, self.seed = np.eye(len(self.columns)) / 2, self.session.rng.integers(2**63)
        self.process = LatentProcess(half, half, _INITIAL_PERSISTENCE * half)

    def draw(self, columns: Sequence[VaryingColumn] = ()) -> list[tuple[Ints, Floats]]:
        """Always from the same seed, so that two draws differ by their parameters alone."""
        rng = np.random.default_rng(self.seed)
        return draw_columns(columns or self.columns, self.process, self.cohort, rng)

    def measure_means(
        self, fields: Mapping[str, Expr], rho: float, max_value: float, *keys: Expr
    ) -> list[Measurement]:
        """For each of the siblings' `fields`, the mean over people of their rows' mean."""
        view = self.siblings.derive(fields, *keys).view
        vectors = (Stack((field(name) / per_person("count"),)) for name in fields)
        requests = [(Sum(vector, max_value, view), rho / len(fields)) for vector in vectors]
        answers, count = self.session.measure(requests, "persistence"), self.person_count
        return [Measurement(noisy.values[0] / count, noisy.sigma / count) for noisy in answers]

    def compute_mean(self, values: Floats | Bools) -> float:
        return float(values @ self.cohort.weights) / self.cohort.person_count

    def fit_changes(self) -> None:
        """Match the mean of a group's net change, and then its size."""
        if indices := [i for i, column in enumerate(self.columns) if column.momentum is not None]:
            rho = self.session.budget.rho_left * len(indices) / len(self.columns) / 2
            self.match_nets(indices, _DRIFTS, lambda c, x: replace(c, drift=x), True, rho)
            self.match_nets(indices, _MOMENTA, lambda c, x: replace(c, momentum=x), False, rho)

    def match_nets(
        self,
        indices: Sequence[int],
        grid: Sequence[float],
        update: Callable[[VaryingColumn, float], VaryingColumn],
        is_signed: bool,
        rho: float,
    ) -> None:
        """Interpolate the parameter that `update` sets, between simulations at each of `grid`."""
        columns, groups, fields = self.columns, self.cohort.groups, {}
        for i in indices:
            net = per_person("sum", build_score(columns[i])) / call("sqrt", per_person("count"))
            net = net.clip(-_MAX_NET, _MAX_NET)
            fields[f"\0net {i}"] = net if is_signed else call("abs", net)
        curves = np.zeros((len(indices), len(grid)))
        for k, value in enumerate(grid):
            drawn = self.draw([c if c.momentum is None else update(c, value) for c in columns])
            for curve, i in zip(curves, indices, strict=True):
                nets = np.bincount(groups, columns[i].compute_scores(drawn[i][1]))
                nets = (nets / np.bincount(groups) ** 0.5).clip(-_MAX_NET, _MAX_NET)
                curve[k] = self.compute_mean((nets if is_signed else np.abs(nets))[groups])
        answers = self.measure_means(fields, rho, _MAX_NET)
        for i, noisy, curve in zip(indices, answers, curves, strict=True):
            if np.ptp(curve) > UNDECIDED_Z * noisy.sigma:
                value = np.interp(noisy.values, np.maximum.accumulate(curve), grid).item()
                columns[i] = update(columns[i], value)

    def find_unique_columns(self) -> None:
        """Those categories of which siblings repeat far fewer than independent rows would."""
        rho = _UNIQUE_SHARE * self.session.budget.rho_left
        codes = dict(self.cohort.codes)
        for i, column in enumerate(self.columns):
            levels = column.link.at(codes, self.session.rng.random(len(self.cohort.groups)))[0]
            codes[column.encoding.name] = levels
            if column.momentum is not None or (size := count_single_values(column.encoding)) < 3:
                continue
            expected = self.compute_mean(column.find_repeats(levels, self.cohort.groups))
            level = column.encoding.axis_of(field(column.encoding.name)).code
            is_repeat = (position() > 0) * (level < size)
            [noisy] = self.measure_means({"\0repeat": is_repeat}, rho / len(self.columns), 1, level)
            is_unique = noisy.values + UNDECIDED_Z * noisy.sigma < _MAX_UNIQUE_RATIO * expected
            self.columns[i] = replace(column, is_unique=bool(is_unique))

    def fit_moments(self) -> list[Shortfall]:
        """Fit the process to the moments, and each number's `length_effect` to its total."""
        columns, cohort, rho = self.columns, self.cohort, self.session.budget.rho_left
        indices = [i for i, c in enumerate(columns) if c.momentum is None and not c.is_unique]
        if not indices:
            return []
        numeric = [i for i in indices if isinstance(columns[i].encoding, Bins)]
        crossed = numeric[-_MAX_CROSSED:]
        pairs = {*product(crossed, crossed), *((i, i) for i in indices)}
        clip = len(indices) ** 0.5 * max(0.5, (self.person_count * (2 * rho) ** 0.5) ** 0.5 / 10)
        moments, sizes = _WithinMoments(sorted(pairs), clip), np.diff(cohort.offsets)
        values = [values for _, values in self.draw()]
        # The chain weighs people equally, but totals depend most on those with many rows.
        leverage = sizes @ (np.log(sizes) - np.log(sizes).mean()) / sizes.sum()
        totals = self.measure_totals(numeric, values) if leverage > _MIN_LEVERAGE else {}
        query = moments.build_query(columns, self.siblings)
        [noisy] = self.session.measure([(query, self.session.budget.rho_left)], "persistence")

        responses = moments.compute_responses(values, cohort.groups)
        for round_index in range(_ROUND_COUNT):
            scores = [c.compute_scores(x) + 0 * x for c, x in zip(columns, values, strict=True)]
            synthetic = moments.compute_mean(scores, cohort)
            if round_index == 0:
                targets = _shrink_target(synthetic, noisy, self.person_count)
            steps = (targets - synthetic) / responses
            for i, total in totals.items():
                columns[i] = total.update_effect(columns[i], values[i], cohort.people)
            self.process = moments.update_process(self.process, steps)
            values = [values for _, values in self.draw()]
        return [
            total.estimate_shortfall(columns[i], values[i], cohort.people, self.person_count)
            for i, total in totals.items()
            if is_amount(columns[i].encoding)
        ]

    def measure_totals(
        self, indices: Sequence[int], values: Sequence[Floats]
    ) -> dict[int, ColumnTotals]:
        if not indices:
            return {}
        shifted = self.draw([replace(c, length_effect=EFFECT_STDDEV) for c in self.columns])
        trials = [Trial(self.columns[i], values[i], shifted[i][1]) for i in indices]
        session = self.session.allocate(_TOTALS_SHARE * self.session.budget.rho_left)
        people, view = self.cohort.people, self.siblings.view
        is_panel = self.cohort.periods is not None  # whose users add up each period
        totals = measure_totals(session, trials, people, view, self.person_count, not is_panel)
        return dict(zip(indices, totals, strict=True))


def _shrink_target(initial: Floats, noisy: Measurement, person_count: float) -> Floats:
    """The noisy mean, shrunk towards `initial` where their difference is within the noise."""
    difference = noisy.values / person_count - initial
    return initial + difference**3 / (difference**2 + (noisy.sigma / person_count) ** 2 + 1e-300)


def build_score(column: VaryingColumn) -> Expr:
    value = field(column.encoding.name)
    value = lookup(value, column.level_values) if column.level_values else value
    return ((value - column.mean) / column.stddev).clip(-column.max_score, column.max_score).fill(0)
