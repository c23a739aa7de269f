"""Choose a table's event column, and fit its sequences."""

from collections.abc import Sequence

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.core.session import PrivateSession
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, cut, field, lag, lookup, position, where
from incrowd.spec.queries import Axis, Candidate, Count, Select
from incrowd.synthesis.marginal.chain import Codes, Factor
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.relational.events import (
    OCCURRENCE_EDGES,
    REPEATS_PREVIOUS,
    EventModel,
    State,
)
from incrowd.synthesis.relational.latent import count_single_values
from incrowd.synthesis.relational.proportional_fit import (
    ALL_ROWS,
    Grouping,
    ProportionalFit,
    Statistic,
    find_empty_cells,
)
from incrowd.synthesis.relational.siblings import MISSING, Cohort, Siblings

PURPOSE = "sequences of events"
_FIRST, _NEXT, _OCCURRENCE = "\0first event", "\0next event", "\0occurrence"
_MAX_TYPES, _MAX_NUMBERED_TYPES = 256, 12
_SELECTION_GROUPS = 8
_ENTROPY_BONUS = 0.05  # of the people, for each bit: of equally dependent columns, the richer wins
# Shares of the budget. Longer memory has the rest.
_FIRST_ORDER_SHARE, _OCCURRENCE_SHARE, _CONTEXT_SHARE = 0.42, 0.12, 0.16
_FIRST_EVENT_WEIGHT, _POOLED_WEIGHT = 0.2, 0.3
_MAX_ORDER, _MAX_STATES = 4, 100  # the latter for each order
_MIN_STATE_Z = 3.0  # people in a state, over the noise
_IMPOSSIBLE_LOGIT = -60.0
_ITERATIONS, _FINAL_ITERATIONS = 4, 10


def can_be_event(encoding: Encoding) -> bool:
    """Whether the column is a category, or a number that takes a few values."""
    if isinstance(encoding, Bins):
        return count_single_values(encoding) > 0 and 1 < encoding.size <= _MAX_NUMBERED_TYPES
    return 1 < encoding.size <= _MAX_TYPES


def select_event_column(
    session: PrivateSession, siblings: Siblings, cohort: Cohort, variables: Sequence[ChainVariable]
) -> ChainVariable:
    """The variable that depends most on its previous value. Spends the session's budget."""
    if len(variables) == 1:
        return variables[0]
    first_share = float(cohort.weights[cohort.positions == 0].sum()) / cohort.person_count
    cells, tables = {}, []
    for variable in variables:
        counts = variable.margin.counts.clip(1e-9)
        groups = np.minimum(np.argsort(np.argsort(-counts)), _SELECTION_GROUPS - 1)
        group, size = lookup(variable.axis.code, groups), groups.max() + 1
        cells[f"\0pair {variable.name}"] = lag(group).fill(size) * size + group
        shares = np.bincount(groups, counts) / counts.sum()
        expected = np.outer(np.r_[shares * (1 - first_share), first_share], shares * counts.sum())
        tables.append((expected.ravel(), _ENTROPY_BONUS * counts.sum() * shares @ np.log2(shares)))
    view = siblings.derive(cells).view
    candidates = tuple(
        Candidate(Count((Axis(field(name), expected.size),), view), expected, handicap=handicap)
        for name, (expected, handicap) in zip(cells, tables, strict=True)
    )
    indices, rho = list(range(len(variables))), session.budget.rho_left
    return variables[session.select(Select(candidates), indices, rho, PURPOSE)]


def find_structural_zeros(
    session: PrivateSession,
    siblings: Siblings,
    event: ChainVariable,
    encodings: Sequence[Encoding],
    variables: Sequence[ChainVariable],
    rho: float,
) -> dict[str, tuple[Factor]]:
    """For each column, a factor that rules out the kinds of value that a type never has."""
    outcomes = {
        variable: outcome
        for encoding, variable in zip(encodings, variables, strict=True)
        if (outcome := _group_kinds(encoding)).size > 1
    }
    queries = [
        Count((event.axis, Axis(lookup(v.axis.code, o.groups), o.size)), siblings.view)
        for v, o in outcomes.items()
    ]
    answers = session.measure([(query, rho / len(queries)) for query in queries], PURPOSE)
    factors = {}
    for outcome, noisy in zip(outcomes.values(), answers, strict=True):
        counts = noisy.values
        expected = np.outer(counts.sum(1).clip(1), counts.sum(0).clip(1)) / max(counts.sum(), 1)
        is_zero = find_empty_cells(counts, expected, noisy.sigma)
        logits = np.where(is_zero & ~is_zero.all(1, keepdims=True), _IMPOSSIBLE_LOGIT, 0.0)
        factors[outcome.name] = (Factor((event.name,), (None,), logits[:, outcome.groups]),)
    return factors


def _group_kinds(encoding: Encoding) -> Grouping:
    """The values of a flag; or negative, zero, positive or named, and missing."""
    kinds = np.zeros(encoding.size)
    if encoding.size - encoding.has_missing == 2:
        kinds[1] = 1
    elif isinstance(encoding, Bins) and encoding.levels:
        kinds[: encoding.ordered_size] = np.sign(encoding.means)
    kinds[len(kinds) - encoding.has_missing :] = 2
    return Grouping.of(encoding.name, encoding.size, np.unique(kinds, return_inverse=True)[1])


def fit_events(
    session: PrivateSession,
    siblings: Siblings,
    cohort: Cohort,
    encoding: Encoding,
    variable: ChainVariable,
    contexts: Sequence[ChainVariable],
) -> EventModel:
    """Spends at most the session's budget. `cohort` has the codes of `contexts`."""
    return _EventFit(session, siblings, cohort, encoding, variable).run(contexts)


class _EventFit:
    def __init__(
        self,
        session: PrivateSession,
        siblings: Siblings,
        cohort: Cohort,
        encoding: Encoding,
        variable: ChainVariable,
    ) -> None:
        self.session, self.cohort, self.encoding = session, cohort, encoding
        size, event, counts = encoding.size, variable.axis.code, variable.margin.counts
        self.types = Grouping.of(encoding.name, size)
        self.next_types = Grouping.of(_NEXT, size + 1)
        self.base_logits = np.log(np.r_[counts.clip(counts.clip(1).sum() / size / 100), 1])
        self.first = Statistic(ALL_ROWS, Grouping.of(_FIRST, size))
        # For each order, the statistic of the next event, and the states in which it is counted.
        self.orders: list[tuple[Statistic, list[State]]] = [
            (Statistic(self.types, self.next_types), [(e,) for e in range(size)])
        ]
        occurrences = Grouping.of(_OCCURRENCE, len(OCCURRENCE_EDGES) + 1)
        is_named = Grouping.of(
            encoding.name, size, 1 * (np.arange(size) >= count_single_values(encoding))
        )
        self.pooled = Statistic(is_named, occurrences)
        self.by_type = Statistic(self.types, occurrences)
        self.contexts: list[Statistic] = []

        occurrence = cut(field(_OCCURRENCE), OCCURRENCE_EDGES)
        variables = {
            encoding.name: event,
            _FIRST: where(position(), np.nan, event),
            _NEXT: where(lag(position(), -1), lag(event, -1), size),
            _OCCURRENCE: where(lag(event).equals(event), REPEATS_PREVIOUS, occurrence),
        }
        self.fit = ProportionalFit(
            session,
            siblings.derive({_OCCURRENCE: position()}, event),
            cohort,
            max(float(counts.sum()), 1),
            variables,
            self.simulate,
            PURPOSE,
        )

    def run(self, contexts: Sequence[ChainVariable]) -> EventModel:
        fit, rho = self.fit, self.session.budget.rho_left
        fit.measure(
            {self.orders[0][0]: 1, self.first: _FIRST_EVENT_WEIGHT}, _FIRST_ORDER_SHARE * rho
        )
        fit.run(2 * _ITERATIONS)
        if self.pooled.condition.groups != self.types.groups:
            fit.measure({self.pooled: 1}, _POOLED_WEIGHT * _OCCURRENCE_SHARE * rho)
            fit.run(_ITERATIONS)
        fit.measure({self.by_type: 1}, (1 - _POOLED_WEIGHT) * _OCCURRENCE_SHARE * rho)
        fit.run(_ITERATIONS)
        self.contexts = fit.measure_contexts(contexts, self.types, _CONTEXT_SHARE * rho)
        for order in range(2, _MAX_ORDER + 1):
            fit.run(_ITERATIONS)
            if not self.extend_states(self.session.budget.rho_left / (1 + (order < _MAX_ORDER))):
                break
        fit.run(_FINAL_ITERATIONS)
        return self.build_model()

    def extend_states(self, rho: float) -> bool:
        """Add, as states, the commonest pairs of a longest state and its next event."""
        (statistic, states), size = self.orders[-1], self.encoding.size
        counts = self.fit.estimate_rows(statistic)[:, :size]
        if len(self.orders) == 1:
            counts, states = np.r_[counts, self.fit.estimate_rows(self.first)], [*states, (size,)]
        cells = np.argsort(-counts.ravel())[:_MAX_STATES]
        cells = cells[counts.ravel()[cells] > _MIN_STATE_Z * (size / (2 * rho)) ** 0.5]
        if not len(cells):
            return False
        longer = [(*states[cell // size], int(cell % size)) for cell in cells]
        statistic = Statistic(
            Grouping.of(f"\0state {len(longer[0])}", len(longer)), self.next_types
        )
        self.orders.append((statistic, longer))
        self.fit.variables[statistic.condition.name] = self.build_state(len(self.orders) - 1)
        self.fit.add_codes(self.find_states(self.fit.get_simulated(self.encoding.name)))
        self.fit.measure({statistic: 1}, rho)
        return True

    def index_states(self, order: int) -> Floats:
        """By shorter state and event, the index of the state that they make, or NaN."""
        size = self.encoding.size
        shorter = [*self.orders[order - 1][1], (size,)]
        indices = np.full((len(shorter), size), np.nan)
        for index, state in enumerate(self.orders[order][1]):
            indices[shorter.index(state[:-1]), state[-1]] = index
        return indices.ravel()

    def build_state(self, order: int) -> Expr:
        event, size = self.fit.variables[self.encoding.name], self.encoding.size
        shorter = lag(self.build_state(order - 1)) if order > 1 else lag(event).fill(size)
        return lookup(shorter * size + event, self.index_states(order))

    def find_states(self, events: Ints) -> Codes:
        """`build_state` of every order, for synthetic rows."""
        codes, states, size = {}, events, self.encoding.size
        for order, (statistic, _) in enumerate(self.orders[1:], 1):
            shorter = self.cohort.lag(states, size if order == 1 else MISSING)
            indices = np.nan_to_num(self.index_states(order), nan=MISSING).astype(np.int32)
            states = np.where(shorter == MISSING, MISSING, indices[shorter * size + events])
            codes[statistic.condition.name] = states
        return codes

    def simulate(self) -> Codes:
        cohort = self.cohort
        events, occurrences = self.build_model().draw(cohort, self.session.rng)
        return self.find_states(events) | {
            self.encoding.name: events,
            _FIRST: np.where(cohort.positions, MISSING, events),
            _NEXT: np.where(cohort.remaining, np.roll(events, -1), self.encoding.size),
            _OCCURRENCE: occurrences,
        }

    def build_model(self) -> EventModel:
        """A state's logits are the sum of those of its suffixes."""
        fit = self.fit
        logits: dict[State, Floats] = {
            (self.encoding.size,): np.r_[fit.get_logits(self.first)[0], 0]
        }
        for statistic, states in self.orders:
            logits |= dict(zip(states, fit.get_logits(statistic), strict=True))
        transitions = [
            self.base_logits + sum(logits.get(state[i:], 0) for i in range(len(state)))
            for state in logits
        ]
        return EventModel(
            self.encoding,
            tuple(logits),
            np.round(transitions, 3),
            fit.get_logits(self.pooled) + fit.get_logits(self.by_type),
            tuple(map(fit.build_factor, self.contexts)),
        )
