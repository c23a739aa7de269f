"""Select, measure, estimate, as in AIM (McKenna et al., 2022), after measuring all correlations.

Each round privately selects the marginals on which the model has the largest error, measures them
with Gaussian noise, and refits the model to all the measurements.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from incrowd import progress
from incrowd.arrays import Floats
from incrowd.core.session import Measurement, PrivateSession
from incrowd.spec.queries import Select
from incrowd.spec.views import View
from incrowd.synthesis.marginal.candidates import CandidateBuilder, CandidateMarginal
from incrowd.synthesis.marginal.chain import Codes
from incrowd.synthesis.marginal.cliques import list_higher_cliques, make_pair_batches
from incrowd.synthesis.marginal.correlations import CorrelationEstimator, Correlations
from incrowd.synthesis.marginal.fit import ChainFitter, ChainModel
from incrowd.synthesis.marginal.measurements import (
    ChainVariable,
    MarginalMeasurement,
    estimate_marginal,
    estimate_total,
)
from incrowd.synthesis.marginal.plan import SELECTION_FRACTION, plan_mechanism
from incrowd.synthesis.marginal.rare_class import (
    balance_resolutions,
    compute_minority_fraction,
    is_rare,
)

_TARGET_SELECTION_FRACTION = 0.22  # of a round's budget
_TARGET_ROUNDS, _TARGET_COUNT_DIVISOR = 3, 9
_MAX_CANDIDATES = 2_000  # in one draw of the exponential mechanism
_MIN_INTERACTION_FRACTION = 0.4  # of a round's marginals; below it, anneal
_MIN_ANNEALED_STDDEV = 3.0  # in rows: less noise than this is not worth measuring fewer marginals
_MIN_SIGNAL_TO_NOISE = 2.5


@dataclass(frozen=True)
class MarginalConfig:
    """What to model. Every variable of a stage is sampled before any of the next."""

    stages: Sequence[Sequence[ChainVariable]]
    targets: Sequence[str] = ()  # each is a stage of its own, after all the others
    randomized: Sequence[str] = ()  # related to the targets alone, as a randomised treatment is
    linked: Sequence[Sequence[str]] = ()  # known to depend on each other
    view: View = ()
    # A sample of the first stage's levels, on which the others are conditioned. It gets no links.
    given: Codes = field(default_factory=dict)


def learn_chain(session: PrivateSession, config: MarginalConfig, rho: float) -> ChainModel:
    """Spends at most `rho`. Each person weighs 1, however many rows they have."""
    session = session.allocate(rho)
    mechanism = _AdaptiveMechanism(session, config)
    plan = mechanism.plan
    mechanism.run_rounds(session.budget.rho_left - plan.target_rounds_rho)
    progress.report_progress("Fitting the generator")
    model = mechanism.fit(is_final=True)
    return mechanism.run_target_rounds(model)


class _AdaptiveMechanism:
    def __init__(self, session: PrivateSession, config: MarginalConfig) -> None:
        self.session, self.config = session, config
        self.variables = {v.name: v for stage in config.stages for v in stage}
        self.person_count = estimate_total(list(self.variables.values()), [])
        self.varying = [name for name, variable in self.variables.items() if variable.size > 1]
        self.pairs = [pair for pair in combinations(self.varying, 2) if self.is_allowed(pair)]
        self.target_pairs = [pair for pair in self.pairs if pair[1] in config.targets]
        self.linked = [p for p in self.pairs if any(set(p) <= set(g) for g in config.linked)]
        self.segments = [
            (*sorted((covariate, treatment), key=self.varying.index), target)
            for covariate, target in self.target_pairs
            for treatment in config.randomized
            if treatment in self.varying and covariate not in (treatment, *config.targets)
        ]
        fractions = [
            compute_minority_fraction(self.variables[b].margin) for _, b in self.target_pairs
        ]
        self.plan = plan_mechanism(
            session.budget.rho,
            self.person_count,
            len(self.varying),
            max((variable.size for variable in self.variables.values()), default=1),
            minority_fraction=min(fractions, default=None),
            has_linked=bool(self.linked),
            has_treatment=bool(self.segments),
        )
        self.measurements: list[MarginalMeasurement] = []
        self.fitter = ChainFitter(
            config.stages, config.targets, self.measure_correlations(), session.rng
        )
        self.balanced: dict[str, ChainVariable] = {}  # for the tables of a rare target

    def is_allowed(self, clique: tuple[str, ...]) -> bool:
        config, child = self.config, clique[-1]
        is_random = child not in config.targets and not set(config.randomized).isdisjoint(clique)
        return not is_random and child not in config.given

    def measure_correlations(self) -> Correlations:
        config, count, plan = self.config, self.person_count, self.plan
        variables = {n: self.variables[n] for n in self.varying if n not in config.randomized}
        if len(variables) < 2 or not self.pairs:
            return Correlations()
        shares = {name: estimate_marginal(v, [], count) for name, v in variables.items()}
        estimator = CorrelationEstimator(self.session, variables, shares, count, config.view)
        names = [name for name in variables if name not in config.targets]
        targets = [name for name in variables if name in config.targets]
        if plan.correlations_rho:
            estimator.measure_pairs(names, plan.correlations_rho, plan.is_target_first)
        for index, target in enumerate(targets if plan.target_correlations_rho else ()):
            rho = plan.target_correlations_rho / len(targets)
            estimator.measure_target(names + targets[:index], target, rho)
        return estimator.estimate()

    def fit(self, is_final: bool = False, warm_start: ChainModel | None = None) -> ChainModel:
        """With `warm_start`, only the targets are refitted."""
        count = self.plan.particle_count
        count = count if is_final else min(count, self.plan.round_particle_count)
        links = warm_start.links[: -len(self.config.targets)] if warm_start else ()
        particles = {name: np.resize(codes, count) for name, codes in self.config.given.items()}
        if warm_start:
            particles |= {link.column: warm_start.particles[link.column] for link in links}
        return self.fitter.fit(self.measurements, count, is_final, (links, particles))

    def make_builder(
        self, model: ChainModel, rho: float, selection_rho: float, has_target: bool = False
    ) -> CandidateBuilder:
        stddev, selection_scale = (2 * rho) ** -0.5, (2 * selection_rho) ** -0.5
        variables = self.variables | self.balanced if has_target else self.variables
        return CandidateBuilder(variables, model, stddev, selection_scale, self.config.view)

    def measure_pairs(
        self, model: ChainModel, pairs: Sequence[tuple[str, ...]], rho: float, has_target: bool
    ) -> None:
        """Each pair at the finest resolution whose smaller cells still exceed the noise."""
        if not (pairs and rho):
            return
        builder, selected = (
            self.make_builder(model, rho / len(pairs), rho, has_target),
            [],
        )
        for pair in pairs:
            options = sorted(builder.build_pairs(pair), key=lambda o: o.candidate.expected.size)
            small_counts = [np.median(option.candidate.expected.min(1)) for option in options]
            is_measurable = np.greater(small_counts, _MIN_SIGNAL_TO_NOISE * builder.stddev)
            selected.append(options[np.flatnonzero(is_measurable).max(initial=0)])
        self.measure(selected, rho)

    def run_rounds(self, rho: float) -> None:
        """Anneal as interactions become rare. If only the targets have any, stop early."""
        if not self.pairs:
            return
        plan, config, rng = self.plan, self.config, self.session.rng
        model = self.fit()
        for name, target in self.target_pairs:
            if is_rare(self.variables[target].margin) and name not in config.targets:
                self.balanced[name] = balance_resolutions(
                    self.variables[name], self.variables[target], model
                )
        self.measure_pairs(model, self.linked, plan.linked_rho, has_target=False)
        self.measure_pairs(model, self.target_pairs, plan.target_pairs_rho, has_target=True)
        if self.segments:
            builder = self.make_builder(model, plan.segments_rho / len(self.segments), rho)
            self.measure(
                [builder.build_clique(c, is_subtle=True) for c in self.segments], plan.segments_rho
            )
        rho -= plan.linked_rho + plan.target_pairs_rho + plan.segments_rho
        if self.linked or self.segments:
            model = self.fit()
        elif self.measurements:
            model = self.fit(warm_start=model)

        count, round_rho = -(-plan.marginal_count // plan.rounds), rho / plan.rounds
        batches = make_pair_batches(self.pairs, self.fitter.correlations, plan, rng)
        for index in range(plan.rounds):
            progress.report_progress(
                f"Measuring how columns relate, round {index + 1} of {plan.rounds}"
            )
            model = self.fit() if index else model
            selection_rho = round_rho / count * SELECTION_FRACTION
            builder = self.make_builder(model, round_rho / count - selection_rho, selection_rho)
            candidates = [c for pair in batches[index] for c in builder.build_pairs(pair)]
            # Until the strongest pairs are fitted, a larger clique's error is mostly theirs.
            is_exhaustive = index == min(plan.rounds // 2, 2)
            if is_searched := index >= min(plan.rounds // 2, 2):
                cliques = list_higher_cliques(
                    self.varying, self.measurements, is_exhaustive, plan, rng
                )
                candidates += [
                    builder.build_clique(clique, prior_odds)
                    for clique, prior_odds in cliques.items()
                    if self.is_allowed(clique)
                ]
            selected = self.select(candidates, count, selection_rho)
            interactions = self.measure(selected, round_rho - selection_rho * len(selected))
            converged = all(m.clique[-1] in config.targets for m in interactions)
            if self.target_pairs and converged and (plan.is_target_first or is_searched):
                return
            are_rare = len(interactions) < _MIN_INTERACTION_FRACTION * len(selected)
            if are_rare and builder.stddev > _MIN_ANNEALED_STDDEV:
                count = -(-count // 2)

    def run_target_rounds(self, model: ChainModel) -> ChainModel:
        """Spends the rest. The other columns' distributions are final."""
        if not self.target_pairs:
            return model
        progress.report_progress("Measuring what predicts the target")
        rho = self.session.budget.rho_left
        count = int(
            np.clip(
                round((self.person_count * (2 * rho) ** 0.5) ** 0.5 / _TARGET_COUNT_DIVISOR), 1, 12
            )
        )
        round_rho = rho / _TARGET_ROUNDS
        selection_rho = round_rho / count * _TARGET_SELECTION_FRACTION
        for _ in range(_TARGET_ROUNDS):
            builder = self.make_builder(
                model, round_rho / count - selection_rho, selection_rho, True
            )
            candidates: list[CandidateMarginal] = []
            for target in dict.fromkeys(b for _, b in self.target_pairs):
                predictors = [a for a, b in self.target_pairs if b == target]
                candidates += builder.build_for_target(predictors, target, self.plan.clique_limit)
            selected = self.select(candidates, count, selection_rho)
            self.measure(selected, round_rho - selection_rho * len(selected))
            model = self.fit(is_final=True, warm_start=model)
        return model

    def select(
        self, candidates: Iterable[CandidateMarginal], count: int, rho: float
    ) -> list[CandidateMarginal]:
        """Forests of marginals, as in MST: the others may explain one that closes a cycle."""
        marginals = list(candidates)
        query = Select(tuple(marginal.candidate for marginal in marginals))
        indices = {name: index for index, name in enumerate(self.variables)}
        members = np.zeros((len(marginals), len(indices)), bool)
        for row, marginal in zip(members, marginals, strict=True):
            row[[indices[name] for name in marginal.clique]] = True
        # A triple's edge joins its first two columns, as the last is often the target.
        edges = np.array([[indices[name] for name in m.clique[:2]] for m in marginals])
        components, is_new = np.arange(len(indices)), np.ones(len(marginals), bool)
        selected: list[CandidateMarginal] = []
        while len(selected) < count and is_new.any():
            among = np.flatnonzero(is_new & (np.diff(components[edges]).ravel() != 0))
            if not among.size:
                components, among = np.arange(len(indices)), np.flatnonzero(is_new)
            if len(among) > _MAX_CANDIDATES:  # a strong marginal is soon in one of the subsamples
                among = self.session.rng.choice(among, _MAX_CANDIDATES, replace=False)
            best = self.session.select(query, among.tolist(), rho, "choosing tables")
            selected.append(marginals[best])
            components[components == components[edges[best, 0]]] = components[edges[best, 1]]
            is_new &= members[:, members[best]].sum(1) < np.minimum(
                members.sum(1), members[best].sum()
            )
        return selected

    def measure(self, marginals: list[CandidateMarginal], rho: float) -> list[CandidateMarginal]:
        """Larger marginals get more of `rho`. Returns those with an unmodelled interaction."""
        weights = np.sqrt([marginal.candidate.expected.size for marginal in marginals])
        rhos = (rho * weights / weights.sum()).tolist()
        requests = [(m.candidate.count, part) for m, part in zip(marginals, rhos, strict=True)]
        answers = self.session.measure(requests, "columns together")
        pairs = list(zip(marginals, answers, strict=True))
        self.measurements += [_make_measurement(*pair) for pair in pairs]
        return [m for m, observed in pairs if _detect_interaction(observed, m.candidate.expected)]


def _make_measurement(marginal: CandidateMarginal, observed: Measurement) -> MarginalMeasurement:
    residuals, stddev = observed.values - marginal.candidate.expected, observed.sigma
    # Noise alone would leave a third of its standard deviation in each cell.
    error = np.sqrt(np.maximum(residuals**2 - stddev**2, 0)).sum() - stddev * residuals.size / 3
    merges = marginal.merges
    return MarginalMeasurement(marginal.clique, merges, observed.values, stddev, max(error, 1.0))


def _detect_interaction(observed: Measurement, expected: Floats, z_threshold: float = 3.0) -> bool:
    """Chi-square test of `observed` against `expected`, after removing the main effects."""
    residuals, weights = observed.values - expected, expected + 1
    for axis in range(residuals.ndim):
        fractions = weights / weights.sum(axis, keepdims=True)
        residuals = residuals - residuals.sum(axis, keepdims=True) * fractions
    chi_square = np.sum(residuals**2 / (observed.sigma**2 + weights))
    return bool(chi_square > residuals.size + z_threshold * (2 * residuals.size) ** 0.5)
