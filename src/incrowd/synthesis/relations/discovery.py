"""Searches for every kind of relation, and leaves a model only what they do not determine."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from incrowd import progress
from incrowd.spec.encodings import Encoding
from incrowd.spec.formula import parse_formula
from incrowd.spec.views import View
from incrowd.synthesis.context import Generator, SynthesisContext
from incrowd.synthesis.relations.cluster_search import find_clusters
from incrowd.synthesis.relations.formula_search import find_formulas
from incrowd.synthesis.relations.generator import Relation, RelationGenerator
from incrowd.synthesis.relations.lookup_search import find_lookups
from incrowd.synthesis.relations.pair_search import find_pair_conditions
from incrowd.synthesis.relations.search import ComputedBins, RelationSearch
from incrowd.synthesis.relations.tie_search import find_ties

MAX_SHARE = 0.4  # of the budget that is left. A table without relations spends a small part of it


@dataclass(frozen=True)
class DiscoveredRelations:
    context: SynthesisContext  # with the columns and the residuals that are left to model
    relations: tuple[Relation, ...]  # in the order in which they are applied
    columns: tuple[str, ...]

    def wrap_generator(self, base: Generator) -> Generator:
        """`base` is a dataclass with the `encodings` of `context`."""
        if not self.relations:
            return base
        base = replace(base, encodings=unwrap_encodings(base.encodings))  # type: ignore[type-var, attr-defined]
        return RelationGenerator(base, self.relations, self.columns)


def discover_relations(
    context: SynthesisContext, view: View = (), given: Collection[str] = ()
) -> DiscoveredRelations:
    """Also adds a summary of each relation to `context.relations`.

    No relation changes a `given` column, such as one of a parent table.
    """
    progress.report_progress("Searching for exact relations")
    session, config = context.session, context.config
    search = RelationSearch(
        session.allocate(MAX_SHARE * session.budget.rho_left),
        dict(context.encodings),
        dict(context.margins),
        context.population.people,
        context.schema,
        config.targets,
        _list_adjusted_columns(context),
        given,
        view,
    )
    if len(search.columns) > 1:
        find_formulas(search)
        find_clusters(search)
        find_lookups(search)
        find_ties(search)
        find_pair_conditions(search)
    encodings = {n: search.encodings[n] for n in context.encodings if n in search.encodings}
    config = replace(config, targets=tuple(name for name in config.targets if name in encodings))
    reduced = replace(context, config=config, encodings=encodings, margins=search.margins)
    relations = _sort_relations(search.relations, search.parents)
    context.relations.extend(relation.summarize() for relation in relations)
    return DiscoveredRelations(reduced, relations, tuple(context.encodings))


def _list_adjusted_columns(context: SynthesisContext) -> list[str]:
    """Calibration changes these columns in finished rows, which would break their relations."""
    config = context.config
    names = [config.treatment, *config.targets] if config.treatment else []
    if config.model:
        names += parse_formula(config.model, config.columns, context.session.person).outcome_columns
    return names


def unwrap_encodings(encodings: Collection[Encoding]) -> tuple[Encoding, ...]:
    """As they are stored: drawing a residual needs no expression."""
    return tuple(e.unwrap() if isinstance(e, ComputedBins) else e for e in encodings)


def _sort_relations(relations: list[Relation], derived: Collection[str]) -> tuple[Relation, ...]:
    """Those that only adjust modelled columns come first, in the order of their discovery."""
    later = [r for r in relations if any(name in derived for name in (*r.inputs, *r.outputs))]
    writers = {name: index for index, relation in enumerate(later) for name in relation.outputs}
    graph = {i: [writers[n] for n in r.inputs if n in writers] for i, r in enumerate(later)}
    adjustments = [relation for relation in relations if relation not in later]
    return (*adjustments, *(later[index] for index in TopologicalSorter(graph).static_order()))
