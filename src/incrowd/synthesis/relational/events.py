"""The sequence of a group's event types, given its number of rows.

It is a variable-order Markov chain with an end, conditioned on ending after that number of events
(Doob's h-transform). Further factors weigh a type by its earlier occurrences and by the parent.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from incrowd.arrays import Floats, Ints
from incrowd.jit import jit
from incrowd.spec.encodings import Encoding
from incrowd.synthesis.marginal.chain import Factor
from incrowd.synthesis.relational.proportional_fit import draw_index, stack_factors
from incrowd.synthesis.relational.siblings import Cohort

type State = tuple[int, ...]

# A type is new, repeats the previous event, or else has occurred 1, 2 to 3, or more times.
REPEATS_PREVIOUS, OCCURRENCE_EDGES = 1, (1, 1, 2, 4)
_HORIZON = 32  # an end that is more events away has no more influence than at this distance


@dataclass(frozen=True, eq=False)
class EventModel:
    """A state is a suffix of the history, in which `encoding.size` marks the start.

    `states` holds every prefix of each of its members, and begins with the start alone.
    """

    encoding: Encoding
    states: tuple[State, ...]
    transitions: Floats  # logits by state, of each type and then of the end
    occurrences: Floats  # logits by type and by its earlier occurrences
    factors: tuple[Factor, ...]

    @cached_property
    def _successors(self) -> Ints:
        return find_successors(self.states, self.encoding.size)

    @cached_property
    def _probabilities(self) -> Floats:
        weights = np.exp(self.transitions - self.transitions.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    @cached_property
    def _endings(self) -> Floats:
        """By number of further events and by state, the relative probability of ending then."""
        endings = [self._probabilities[:, -1]]
        for _ in range(_HORIZON):
            ending = np.sum(self._probabilities[:, :-1] * endings[-1][self._successors], axis=1)
            endings.append(ending / ending.max())
        return np.array(endings)

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """Each row's type, and the level of that type's earlier occurrences."""
        return _draw_events(
            cohort.offsets,
            self._probabilities,
            self._successors,
            self._endings,
            np.exp(self.occurrences),
            *stack_factors(self.factors, cohort.codes, self.encoding.size),
            rng.random(len(cohort.groups)),
        )


def find_successors(states: tuple[State, ...], size: int) -> Ints:
    """By state and type, the longest state that is a suffix of the two together."""
    indices = {state: index for index, state in enumerate(states)}
    successors = np.zeros((len(states), size), np.int32)
    for longer, index in sorted(indices.items(), key=lambda item: len(item[0])):
        prefix, event = longer[:-1], longer[-1]
        if event < size:
            matches = [state[len(state) - len(prefix) :] == prefix for state in states]
            successors[matches, event] = index
    return successors


@jit(boundscheck=True, error_model="numpy")
def _draw_events(
    offsets: Ints,
    probabilities: Floats,
    successors: Ints,
    endings: Floats,
    occurrence_weights: Floats,
    weights: Floats,
    cells: Ints,
    quantiles: Floats,
) -> tuple[Ints, Ints]:
    size = successors.shape[1]
    events, occurrences = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int32)
    products, counts, levels = np.empty(size), np.zeros(size, np.int32), np.zeros(size, np.int32)
    for group in range(len(offsets) - 1):
        state, previous = 0, -1
        counts[:], levels[:] = 0, 0
        for row in range(offsets[group], offsets[group + 1]):
            horizon = min(offsets[group + 1] - 1 - row, len(endings) - 1)
            for event in range(size):
                level = REPEATS_PREVIOUS if event == previous else levels[event]
                product = probabilities[state, event] * occurrence_weights[event, level]
                for factor in range(cells.shape[1]):
                    product *= weights[cells[row, factor], event]
                products[event] = product * endings[horizon, successors[state, event]]
            event = events[row] = draw_index(products, quantiles[row])
            occurrences[row] = REPEATS_PREVIOUS if event == previous else levels[event]
            counts[event] += 1
            levels[event] = 0
            for edge in OCCURRENCE_EDGES:
                levels[event] += counts[event] >= edge
            state, previous = successors[state, event], event
    return events, occurrences
