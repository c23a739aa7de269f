"""Event logs as journeys, and the credit that rules give. `core/kernels/journeys.py` computes them.

Each vector here is asked for in a view that ends with `Histories`. A vector of credit has an
entry for each channel and then one for the base.
"""

import math
from dataclasses import dataclass
from typing import Literal

from incrowd.arrays import Floats
from incrowd.spec.expressions import Expr
from incrowd.spec.queries import Vectors
from incrowd.spec.views import Step

NO_CHANNEL = -1
STRIDE_SCALE = 1000
Rule = Literal["last", "first", "linear", "decay"]


@dataclass(frozen=True)
class Histories(Step):
    """One row for each person, which carries their events in order. An event needs a time.

    At one time, other events come before conversions, and then channels go by number. The row's
    fields are `conversions`, `value`, `refunds` (the size of the negative values), `unvalued`
    (conversions with no value), `first`, `last` and `entry` (times; the entry is the first
    event that is not a conversion), `stride` (the greatest common divisor of the gaps in time, in
    units of 1 / STRIDE_SCALE, or 0), `top` (the highest channel number), and `untimed` (rows
    with no time).
    """

    person: Expr
    time: Expr
    channel: Expr  # a number from 0, or NO_CHANNEL
    converts: Expr
    value: Expr


@dataclass(frozen=True)
class LookbackWindow:
    """Which touches count: those of the first `channels` channels, for so long and so much."""

    channels: int
    lookback: float = math.inf
    half_life: float = math.inf

    @property
    def decay_rate(self) -> float:
        return math.log(2) / self.half_life


@dataclass(frozen=True)
class Touches(Vectors):
    """The person's number of touches in each channel."""

    channels: int


@dataclass(frozen=True)
class RuleCredit(Vectors):
    """Each conversion, or its value, shared among the touches since the conversion before."""

    lookback_window: LookbackWindow
    rule: Rule
    by_value: bool = False


@dataclass(frozen=True)
class Transitions(Vectors):
    """A flat table of transitions from a channel or the start to a channel, conversion or null.

    A transition from a channel to itself is not counted, as it changes no removal effect.
    """

    lookback_window: LookbackWindow


@dataclass(frozen=True, eq=False)
class TransitionCredit(Vectors):
    """The sum over transitions of their row of `per_transition` + value * `per_value`."""

    lookback_window: LookbackWindow
    per_transition: Floats
    per_value: Floats
