"""The correlations of all variables' features, from one measurement.

A person adds to every pair of columns at once, and a smooth feature needs no bins. So dependence
that is weak or widespread costs far less to measure this way than by contingency tables.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from incrowd.arrays import Bools, Floats, Ints
from incrowd.core.session import PrivateSession
from incrowd.inference.noisy_counts import PROBABLE_Z, SIGNIFICANT_Z
from incrowd.spec.expressions import Expr, lookup, per_person
from incrowd.spec.queries import OuterProductSum, Stack, Sum
from incrowd.spec.views import View
from incrowd.synthesis.marginal.measurements import ChainVariable, compute_normal_scores

_PURPOSE = "columns together"
_MAX_BASIS_LEVELS = 64  # a larger variable's features are functions of its groups of levels
_MAX_FEATURES, _MAX_TARGET_FEATURES = 160, 3  # in all, unless there are more variables
_MAX_VARIABLE_FEATURES, _MAX_RARE_FEATURES = 6, 1
_RECENTRING_FRACTIONS = (0.25, 0.75)
_RARE_NORM = 5.0  # of the standardised indicator of a class that has 4% of the people
_MAX_CELLS = 4e8  # people times features, which bounds the time of the scan
_MAX_NORMAL_SCORE = 4.0
_DISTANCE_EXPONENT = 1.5  # between ordered levels; at 2, the normal score is the only feature
_MIN_SIGNAL_TO_NOISE = 3.0
_MIN_SQUARED_WEIGHT = 0.02
_EM_ITERATIONS = 6
_SCREEN_FRACTION = 0.25
_CLIPPING_EXPONENT = 1.75


@dataclass(frozen=True, eq=False)
class Correlations:
    """`matrix` is positive definite. Its rows `indices[name]` belong to `features[name]`."""

    features: Mapping[str, Floats] = field(default_factory=dict)  # levels by features
    indices: Mapping[str, Ints] = field(default_factory=dict)
    matrix: Floats = field(default_factory=lambda: np.eye(0))
    # For each target, how many of each variable's first features were measured with it.
    target_features: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def restrict_to(self, child: str) -> Correlations:
        """Without the features whose correlation with `child` was not measured."""
        if child not in self.target_features:
            return self
        counts = {**self.target_features[child], child: len(self.indices[child])}
        features = {name: self.features[name][:, :count] for name, count in counts.items()}
        indices = {name: self.indices[name][:count] for name, count in counts.items()}
        return replace(self, features=features, indices=indices)

    def get_block(self, rows: Sequence[str], columns: Sequence[str]) -> Floats:
        indices = (np.concatenate([self.indices[n] for n in names]) for names in (rows, columns))
        return self.matrix[np.ix_(*indices)]


class CorrelationEstimator:
    """Features are orthonormal within a variable. Unmeasured correlations are 0."""

    def __init__(
        self,
        session: PrivateSession,
        variables: Mapping[str, ChainVariable],
        shares: Mapping[str, Floats],
        person_count: float,
        view: View,
    ) -> None:
        self._session, self._variables = session, variables
        self._person_count, self._view, self._shares = person_count, view, shares
        bases = [_compute_basis(variable, shares[name]) for name, variable in variables.items()]
        self._values = [column for values, _ in bases for column in values.T]
        self._eigenvalues = np.concatenate([eigenvalues for _, eigenvalues in bases])
        self._names = np.repeat(list(variables), [len(eigenvalues) for _, eigenvalues in bases])
        self._matrix = np.eye(len(self._names))
        self._target_features: dict[str, Counter[str]] = {}
        self._is_measured = np.zeros(len(self._names), bool)

    def measure_pairs(self, names: Sequence[str], rho: float, is_screened: bool) -> None:
        """The correlations among `names`. If `is_screened`, stop early where none shows."""
        unit = 1.3 / (self._person_count * math.sqrt(4 * rho))
        indices, weights = self._choose_weights(np.isin(self._names, names), unit, 1)
        owners, total = self._names[indices], float(weights @ weights)
        if len(set(owners)) < 2:
            return
        clip = self._choose_clip(indices, weights, unit * total)
        query = OuterProductSum(Stack(self._look_up(indices, weights)), clip, self._view, cap=1)
        fractions = (_SCREEN_FRACTION, 1 - _SCREEN_FRACTION) if is_screened else (1.0,)
        products = np.zeros((len(indices), len(indices)))
        for fraction in fractions:
            [noisy] = self._session.measure([(query, fraction * rho)], _PURPOSE)
            products += fraction * (noisy.values + noisy.values.T) / 2
            stddev = noisy.sigma / 2**0.5
            if fraction == _SCREEN_FRACTION:
                variances = stddev**2 + self._person_count * np.outer(weights, weights) ** 2
                if not _detect_correlation(products / fraction / variances**0.5, owners):
                    return
        # The trace shows how much clipping removed. Correlations lose more than variances do, as
        # the largest norms are those of people who are extreme in many columns at once.
        retained = np.clip(np.trace(products) / total / self._person_count, 0.8, 1)
        scale = self._person_count * retained**_CLIPPING_EXPONENT
        observed, stddev = products / scale, stddev * fractions[-1] ** 0.5 / scale
        estimates = []
        for order in (list(dict.fromkeys(owners)), list(dict.fromkeys(owners[::-1]))):
            matrix, earlier = np.eye(len(indices)), np.flatnonzero(owners == order[0])
            for name in order[1:]:
                own = np.flatnonzero(owners == name)
                block = observed[np.ix_(earlier, own)]
                _extend_matrix(matrix, earlier, own, block, stddev, weights)
                earlier = np.r_[earlier, own]
            estimates.append(matrix)
        self._matrix[np.ix_(indices, indices)] = np.mean(estimates, axis=0)
        self._is_measured[indices] = True

    def measure_target(self, names: Sequence[str], target: str, rho: float) -> None:
        """The correlations of `target` with `names`."""
        own = np.flatnonzero(self._names == target)[:_MAX_TARGET_FEATURES]
        own = own[self._eigenvalues[own] >= self._eigenvalues[own[:1]] / 20]
        if not own.size:
            return
        own_weights = (self._eigenvalues[own] / self._eigenvalues[own[0]]) ** 0.25
        squared_norms = own_weights**2 @ np.square([self._values[index] for index in own])
        # The norm of those who matter most, such as the members of a rare class.
        own_clip = math.sqrt(np.average(squared_norms, None, self._shares[target] * squared_norms))
        unit = own_clip / (self._person_count * math.sqrt(2 * rho))
        is_eligible = np.isin(self._names, names)
        # A rare class in a tail has large moments of every order, which its mean implies.
        for name in names if own_clip > _RARE_NORM else ():
            if self._variables[name].ordered > 2:
                is_eligible[np.flatnonzero(self._names == name)[_MAX_RARE_FEATURES:]] = False
        indices, weights = self._choose_weights(is_eligible, unit, 0.5)
        if not indices.size:
            return
        margin = 1 + math.log(own_clip) / 2  # the members of a small class tend to be unusual
        stddev = unit * float(np.linalg.norm(weights))
        clip = own_clip * self._choose_clip(indices, weights, stddev, margin)
        inputs, outcomes = self._look_up(indices, weights), self._look_up(own, own_weights)
        all_weights = np.zeros(len(self._names))
        all_weights[indices], all_weights[own] = weights, own_weights
        # A rare class may lie far out, where clipping would bias its mean. So a second round
        # measures the difference from the first round's estimate.
        is_recentred = own_clip > _RARE_NORM and len(own) == 1
        slopes, residuals = np.zeros(len(indices)), inputs
        for fraction in _RECENTRING_FRACTIONS if is_recentred else (1.0,):
            products = tuple(x * y for x in residuals for y in outcomes)
            if self._session.person:
                products = tuple(product / per_person("count") for product in products)
            query = Sum(Stack(products), clip, self._view)
            [noisy] = self._session.measure([(query, fraction * rho)], _PURPOSE)
            observed = noisy.values.reshape(len(indices), -1) / self._person_count + slopes[:, None]
            stddev = noisy.sigma / self._person_count
            _extend_matrix(self._matrix, indices, own, observed, stddev, all_weights)
            slopes = self._matrix[indices, own[0]] * weights
            residuals = tuple(
                x - outcomes[0] * b for x, b in zip(inputs, slopes.tolist(), strict=True)
            )
        self._is_measured[indices] = self._is_measured[own] = True
        self._target_features[target] = Counter(self._names[indices].tolist())

    def estimate(self) -> Correlations:
        kept = np.flatnonzero(self._is_measured)
        indices = {str(n): np.flatnonzero(self._names[kept] == n) for n in self._names[kept]}
        features = {
            n: np.column_stack([self._values[i] for i in kept[indices[n]]]) for n in indices
        }
        return Correlations(
            features, indices, self._matrix[np.ix_(kept, kept)], self._target_features
        )

    def _choose_weights(
        self, is_eligible: Bools, unit: float, exponent: float
    ) -> tuple[Ints, Floats]:
        """Water-filling: a feature gets weight as far as its likely signal exceeds the noise.

        The noise is `unit` times the sum of the squared weights to the power `exponent`.
        """
        indices = np.flatnonzero(is_eligible)
        signals = np.sqrt(self._eigenvalues[indices])
        if not indices.size:
            return indices, signals
        levels = np.linspace(0, 0.9 * signals.max(), 200)
        squares = np.maximum(signals - levels[:, None], 0)
        is_feasible = levels >= _MIN_SIGNAL_TO_NOISE * unit * squares.sum(1) ** exponent
        max_count = max(min(_MAX_FEATURES, _MAX_CELLS / self._person_count), len(self._variables))
        is_feasible &= np.count_nonzero(squares, axis=1) <= max_count
        chosen = squares[is_feasible.argmax() if is_feasible.any() else -1]
        return indices[chosen > _MIN_SQUARED_WEIGHT], np.sqrt(chosen[chosen > _MIN_SQUARED_WEIGHT])

    def _choose_clip(
        self, indices: Ints, weights: Floats, stddev: float, min_margin: float = 1.0
    ) -> float:
        """Above most people's norm, and further where clipping's bias would exceed the noise."""
        mean, variance, maximum = weights @ weights, 0.0, 0.0
        for name in dict.fromkeys(self._names[indices]):
            is_own = self._names[indices] == name
            squares = weights[is_own] ** 2 @ np.square([self._values[i] for i in indices[is_own]])
            variance += self._shares[name] @ (squares - self._shares[name] @ squares) ** 2
            maximum += squares.max()
        margin = np.clip(1.2 * (0.03 / stddev) ** 0.5, min_margin, 30)
        return math.sqrt(min(mean + margin * math.sqrt(variance), maximum))

    def _look_up(self, indices: Ints, weights: Floats) -> tuple[Expr, ...]:
        return tuple(
            lookup(self._variables[self._names[index]].axis.code, weight * self._values[index])
            for index, weight in zip(indices, weights, strict=True)
        )


def _compute_basis(variable: ChainVariable, shares: Floats) -> tuple[Floats, Floats]:
    """Classical scaling of the levels: smooth functions if they are ordered, else contrasts.

    Returns the features, with mean 0 and variance 1, and their eigenvalues in descending order.
    """
    merge = [m for m in variable.resolutions if variable.groups(m) <= _MAX_BASIS_LEVELS][-1]
    groups = np.array(merge or range(variable.size))
    shares = np.bincount(groups, shares)
    distances = 1 - np.eye(len(shares))
    if variable.ordered > 2:
        ordered = groups[variable.ordered - 1] + 1
        scores = compute_normal_scores(shares[:ordered]).clip(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
        distances[:ordered, :ordered] = (
            np.abs(scores - scores[:, None]) / 1.4
        ) ** _DISTANCE_EXPONENT
    centring, roots = np.eye(len(shares)) - shares, np.sqrt(shares)
    kernel = centring @ -distances @ centring.T
    eigenvalues, vectors = np.linalg.eigh(kernel * roots * roots[:, None])
    kept = np.flatnonzero(eigenvalues > 1e-3)[::-1][:_MAX_VARIABLE_FEATURES]
    features = kernel @ (vectors[:, kept] * roots[:, None]) / eigenvalues[kept]
    return features[groups].round(3), eigenvalues[kept]


def _detect_correlation(z_scores: Floats, owners: NDArray[np.str_]) -> bool:
    """Whether different variables' first features are correlated: one pair much, or many."""
    firsts = np.unique(owners, return_index=True)[1]
    squares = z_scores[np.ix_(firsts, firsts)][np.triu_indices(len(firsts), 1)] ** 2
    is_diffuse = squares.sum() > len(squares) + PROBABLE_Z * math.sqrt(2 * len(squares))
    return bool(is_diffuse or squares.max() > SIGNIFICANT_Z**2)


def _extend_matrix(
    matrix: Floats, earlier: Ints, own: Ints, observed: Floats, stddev: float, weights: Floats
) -> None:
    """Fill in the correlations of features `own` by sparse Bayesian regression on `earlier`.

    `observed` has those correlations times both features' `weights`, plus noise of `stddev`.
    Sparse coefficients suit isolated pairs as well as many columns with one common factor.
    """
    design = matrix[np.ix_(earlier, earlier)] * weights[earlier, None] / stddev
    gram, diagonal = design.T @ design, np.diag_indices(len(earlier))
    coefficients = np.empty((len(earlier), len(own)))
    for column, weight in enumerate(weights[own]):
        scales = (weights[earlier] * weight) ** 2
        projection, variances = design.T @ observed[:, column] / stddev, 0.01 * scales
        for _ in range(_EM_ITERATIONS):  # MacKay's update, with a hyperprior at the pooled variance
            precision = gram.copy()
            precision[diagonal] += 1 / variances
            covariance = np.linalg.inv(precision)
            means = covariance @ projection
            determined = (1 - covariance[diagonal] / variances).clip(0, 1)
            pooled = (np.minimum(means**2 / scales, 0.05).sum() + 0.003) / (determined.sum() + 1)
            variances = (means**2 + scales * pooled / 2) / (determined + 1.5)
        coefficients[:, column] = means / weight
    correlations = matrix[:, earlier] @ coefficients
    # No feature can be explained more than fully.
    explained, vectors = np.linalg.eigh(coefficients.T @ correlations[earlier])
    correlations = correlations @ (vectors / np.sqrt(np.maximum(explained / 0.995, 1))) @ vectors.T
    correlations[own] = np.eye(len(own))
    matrix[:, own], matrix[own] = correlations, correlations.T
