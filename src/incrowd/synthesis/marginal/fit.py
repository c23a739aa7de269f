"""Fit a chain to noisy marginals, one column at a time, on a sample of particles."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.jit import jit
from incrowd.synthesis.marginal.chain import Codes, ConditionalDistribution, Factor
from incrowd.synthesis.marginal.correlations import Correlations
from incrowd.synthesis.marginal.linear import LinearFitter
from incrowd.synthesis.marginal.measurements import (
    LARGE_SIZE,
    ChainVariable,
    MarginalMeasurement,
    estimate_marginal,
    estimate_total,
)
from incrowd.synthesis.marginal.potentials import CliquePotential, get_parent_merges

_ROUND_ITERATIONS, _FINAL_ITERATIONS = 2, 8


@dataclass(frozen=True)
class ChainModel:
    links: tuple[ConditionalDistribution, ...]
    particles: Codes
    rows: float  # of the real table
    shares: Mapping[str, Floats]


class ChainFitter:
    """Fits a chain again as measurements are added. Every stage precedes the next one."""

    def __init__(
        self,
        stages: Sequence[Sequence[ChainVariable]],
        targets: Sequence[str],
        correlations: Correlations,
        rng: np.random.Generator,
    ) -> None:
        self._stages, self._rng, self.correlations = stages, rng, correlations
        self._variables = {variable.name: variable for stage in stages for variable in stage}
        self._targets, self._linear_fitter = targets, LinearFitter(correlations)
        self._potentials: dict[Hashable, CliquePotential] = {}

    def fit(
        self,
        measurements: Sequence[MarginalMeasurement],
        particle_count: int,
        is_final: bool,
        prefix: tuple[Sequence[ConditionalDistribution], Codes] = ((), {}),
    ) -> ChainModel:
        """`prefix` has the first conditional distributions and particles, which are kept.

        A fit that is not final only guides a selection, so it reuses earlier estimates.
        """
        variables = self._variables
        rows = estimate_total(list(variables.values()), measurements)
        marginals = {name: [m for m in measurements if name in m.clique] for name in variables}
        shares = {n: estimate_marginal(v, marginals[n], rows) for n, v in variables.items()}
        links, particles = list(prefix[0]), dict(prefix[1])
        has_order = not is_final and len(self.correlations.indices) > len(variables) / 2
        evidence = () if has_order else measurements
        for name in _order_columns(self._stages, evidence, self.correlations, rows, particles):
            potentials = []
            for group in _group_by_clique(name, particles, marginals[name], variables):
                key = tuple((m.clique, m.merges, m.stddev) for m in group)
                if is_final or key not in self._potentials:
                    has_target = any(column in self._targets for column in group[0].clique)
                    self._potentials[key] = CliquePotential(group, variables, shares, has_target)
                potentials.append(self._potentials[key])
            link = self._linear_fitter.fit(name, shares[name], particles, is_final)
            iterations = _FINAL_ITERATIONS if is_final else _ROUND_ITERATIONS
            link = _fit_potentials(link, potentials, shares[name], particles, rows, iterations)
            links.append(link)
            particles[name] = link.draw(particles, particle_count, self._rng)
        return ChainModel(tuple(links), particles, rows, shares)


def _order_columns(
    stages: Sequence[Sequence[ChainVariable]],
    measurements: Sequence[MarginalMeasurement],
    correlations: Correlations,
    rows: float,
    fitted: Codes,
) -> list[str]:
    """Prim's order: the next column is the one that depends most strongly on those before."""
    indices = {v.name: index for index, v in enumerate(itertools.chain(*stages))}
    owners = np.zeros((len(indices), len(correlations.matrix)))
    for name, features in correlations.indices.items():
        owners[indices[name], features] = 1
    # A correlation r moves about 0.7 r of the rows, in L1 norm.
    strengths = owners @ (0.7 * rows * correlations.matrix) ** 2 @ owners.T
    for measurement in measurements:
        members = [indices[name] for name in measurement.clique]
        strengths[np.ix_(members, members)] += measurement.error**2
    np.fill_diagonal(strengths, 0)
    scores = 1e-6 * strengths.sum(1) + strengths[[indices[name] for name in fitted]].sum(0)
    order = []
    for stage in stages:
        pending = [variable for variable in stage if variable.name not in fitted]
        while pending:
            # A large variable is cheap as a parent, and costly as a child of many.
            best = max(pending, key=lambda v: (v.size > LARGE_SIZE, scores[indices[v.name]]))
            pending.remove(best)
            order.append(best.name)
            scores += strengths[indices[best.name]]
    return order


def _group_by_clique(
    name: str,
    earlier: Codes,
    measurements: Sequence[MarginalMeasurement],
    variables: Mapping[str, ChainVariable],
) -> list[list[MarginalMeasurement]]:
    """The marginals of this column and earlier ones: pairs before triples, strong before weak."""
    marginals = []
    for m in measurements:
        if parents := [c for c in m.clique if c in earlier]:
            marginals.append(m.project([*parents, name]))
            if len(parents) > 1:
                marginals += [m.project([parent, name]) for parent in parents]
    groups: dict[tuple, list[MarginalMeasurement]] = {}
    for marginal in sorted(marginals, key=lambda m: (len(m.clique), -m.error)):
        key = marginal.clique, get_parent_merges(marginal, variables)
        groups.setdefault(key, []).append(marginal)
    return list(groups.values())


def _fit_potentials(
    link: ConditionalDistribution,
    potentials: Sequence[CliquePotential],
    shares: Floats,
    particles: Codes,
    rows: float,
    iterations: int,
) -> ConditionalDistribution:
    """Add factors to `link` by iterative proportional fitting: each rescales every particle."""
    if not (potentials or link.linear):
        return link
    logits = link.factors[0].table.copy()
    cells, weights, probabilities = _initialize_particles(link, potentials, particles, rows)
    # A ratio is applied in the pass that tabulates the next potential's marginal.
    last: Ints = np.zeros(len(weights), np.int32)
    ratio: Floats = np.ones((1, len(shares)))

    def tabulate(cell: Ints, shape: tuple[int, ...]) -> Floats:
        _rescale_particles(probabilities, weights, last, ratio, cell, totals := np.zeros(shape))
        return totals

    for iteration in range(iterations):
        for potential, cell in zip(potentials, cells, strict=True):
            if iteration == 0:
                potential.logits = np.zeros_like(potential.logits)
            fitted = tabulate(cell, potential.logits.shape)
            if potential.target is None:
                potential.estimate_target(fitted)
            correction, fitted = _scale_to_marginal(fitted, shares)
            logits += np.log(correction)
            last, ratio = cell, correction * potential.update(fitted, iteration > 0)
    # Noisy marginals may be inconsistent; the one-way marginal takes precedence.
    tabulate(last, ratio.shape)
    scale = np.ones(len(shares))
    for _ in range(5 * iterations):
        marginal = scale * ((weights / (probabilities @ scale)) @ probabilities) / rows
        if np.abs(marginal - shares).sum() < max(2 / rows, 1e-4):
            break
        scale *= np.clip(shares / marginal, 0.01, 100)
    intercepts = Factor((), (), (logits + np.log(scale)).round(4))
    return replace(link, factors=(intercepts, *(potential.to_factor() for potential in potentials)))


def _initialize_particles(
    link: ConditionalDistribution,
    potentials: Sequence[CliquePotential],
    particles: Codes,
    rows: float,
) -> tuple[list[Ints], Floats, Floats]:
    """The particles' cells in each potential, their weights, and their levels' probabilities."""
    size, intercepts = len(next(iter(particles.values()))), link.factors[0].table
    cells: list[Ints] = [
        potential.to_factor().cells(particles, size).astype(np.int32) for potential in potentials
    ]
    if link.linear:
        return cells, np.full(size, rows / size), link.compute_probabilities(particles, size)
    # Particles with the same parents have the same distribution, so it is fitted once.
    key = np.zeros(size, np.uint64)
    for cell in cells:
        key = key * np.uint64(0x9E3779B97F4A7C15) + cell.astype(np.uint64)
    _, first_rows, counts = np.unique(key, return_index=True, return_counts=True)
    probabilities = np.tile(np.exp(intercepts), (len(counts), 1))
    return [cell[first_rows] for cell in cells], counts * (rows / size), probabilities


def _scale_to_marginal(fitted: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """A step towards the one-way marginal, and the table after that step."""
    totals = fitted.sum(0) + 1e-300
    correction = np.clip(shares * totals.sum() / totals, 1 / 3, 3)
    moved = fitted * correction
    return correction, moved * (fitted.sum(1) / (moved.sum(1) + 1e-300))[:, None]


@jit(fastmath=True, error_model="numpy")
def _rescale_particles(
    probabilities: Floats, weights: Floats, old: Ints, ratio: Floats, new: Ints, totals: Floats
) -> None:
    """Multiply each row by `ratio[old]`, normalise it, and add it to `totals[new]`."""
    size = probabilities.shape[1]
    for row in range(len(probabilities)):
        source, destination, total = np.uint32(old[row]), np.uint32(new[row]), 0.0
        for level in range(size):
            probabilities[row, level] = probabilities[row, level] * ratio[source, level] + 1e-100
            total += probabilities[row, level]
        scale, weight = 1 / total, weights[row]
        for level in range(size):
            probabilities[row, level] *= scale
            totals[destination, level] += probabilities[row, level] * weight
