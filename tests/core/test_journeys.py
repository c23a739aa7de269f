"""What the session relies on: a person's vector is independent of others, and no log can raise."""

from dataclasses import replace

import numpy as np
import polars as pl
from hypothesis import example, given
from hypothesis import strategies as st

from incrowd.core.kernels.expressions import evaluate_vectors
from incrowd.core.kernels.partition import Partition
from incrowd.core.kernels.views import apply_view
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import number, text
from incrowd.spec.hazard import (
    Baseline,
    Hazard,
    HazardCurvatures,
    HazardPoint,
    HazardScores,
    ModelCredit,
    ObservationWindow,
)
from incrowd.spec.journeys import (
    Histories,
    LookbackWindow,
    RuleCredit,
    Touches,
    TransitionCredit,
    Transitions,
)

NAMES = ("time", "channel", "converts", "value")
VIEW = (Histories(text("person"), *(number(name, ColumnFormat("number")) for name in NAMES)),)
LOOKBACK, RNG = LookbackWindow(10, lookback=4.0, half_life=3.0), np.random.default_rng(0)
KNOTS = np.array([0.0, 0.5, 2.0, 2.5, 3.0, 7.0, 9.0])
BASELINE = Baseline(KNOTS, RNG.random(6), np.c_[np.ones(6), KNOTS[:-1] / 2, RNG.normal(size=6)])
HAZARD, EFFECTS = (
    Hazard(LOOKBACK, ObservationWindow(0.0, 9.0, 2.0, 0.5), BASELINE, False),
    RNG.normal(size=13),
)
POINT = HazardPoint(HAZARD, EFFECTS, RNG.normal(size=(13, 13)), 30.0, 9.0)
SPECS = [
    Touches(10),
    *(RuleCredit(LOOKBACK, rule, True) for rule in ("first", "last", "linear", "decay")),
    Transitions(LOOKBACK),
    TransitionCredit(LOOKBACK, *RNG.normal(size=(2, 132, 11))),
    HazardScores(POINT),
    HazardCurvatures(POINT),
    HazardScores(replace(POINT, sample_fraction=0.5)),
    ModelCredit(HAZARD, EFFECTS, False, np.ones(12), True, np.eye(13)[2:4]),
    ModelCredit(HAZARD, EFFECTS, True, np.ones(11)),
]
EDGE_VALUES = st.sampled_from([None, 1e308, -1e308, 0.1, 1.0, 2.5, 3.0, 3.0, 7.5])
EVENTS = st.tuples(
    st.integers(0, 2), EDGE_VALUES, st.integers(-1, 10), st.integers(0, 1), EDGE_VALUES
)


def compute_vectors(events):
    schema = {"person": pl.Int64} | dict.fromkeys(NAMES, pl.Float64)
    rows = Partition.of(pl.DataFrame(events, schema=schema, orient="row"), "person")
    with np.errstate(all="ignore"):
        return np.hstack([evaluate_vectors(spec, apply_view(rows, VIEW)) for spec in SPECS])


@given(st.lists(EVENTS, min_size=1, max_size=30))
@example([(0, None, 1, 1, 1.0)])
@example([(person, 1.0, channel, channel == 9, 2.5) for person in (0, 1) for channel in range(10)])
def test_vectors_are_independent_of_other_people_and_row_order(events):
    people = sorted({event[0] for event in events})
    alone = [
        compute_vectors([e for e in reversed(events) if e[0] == person])[0] for person in people
    ]
    np.testing.assert_array_equal(compute_vectors(events), alone)


def test_empty_partition_gives_no_vectors():
    assert len(compute_vectors([(None, 1.0, 0, 1, 1.0)])) == 0
