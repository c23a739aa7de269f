"""A logistic model of converting in each period, and its credit. See `core/kernels/hazard.py`.

The terms are those of the `Baseline`, and then the exposure so far to each channel. Each vector
is asked for in a view that ends with `journeys.Histories`.
"""

from dataclasses import dataclass

from incrowd.arrays import Floats
from incrowd.spec.journeys import LookbackWindow
from incrowd.spec.queries import Vectors


@dataclass(frozen=True)
class ObservationWindow:
    """Periods from `start` until just before `end`. A time stands for the `tick` that it begins."""

    start: float
    end: float
    period: float
    tick: float

    @property
    def periods(self) -> float:
        return (self.end - self.start) / self.period

    @property
    def ticks(self) -> float:
        return (self.end - self.start) / self.tick


@dataclass(frozen=True, eq=False)
class Baseline:
    """Step functions of time, constant between `knots`, which span the window."""

    knots: Floats
    rates: Floats  # what a unit of time counts for; positive, with a mean of 1
    terms: Floats  # a row for each interval: 1, the time in periods, then any control terms


@dataclass(frozen=True)
class Hazard:
    """A person is at risk from their first non-conversion; with `is_once`, until they convert."""

    lookback_window: LookbackWindow
    window: ObservationWindow
    baseline: Baseline
    is_once: bool


@dataclass(frozen=True, eq=False)
class HazardPoint:
    """The coefficients to evaluate at. Two fields limit the weight of one moment."""

    hazard: Hazard
    coefficients: Floats
    whitener: Floats
    leverage: float
    max_score_norm: float
    sample_fraction: float = 1.0  # chosen by a hash of the identifier; the others' vectors are 0


@dataclass(frozen=True)
class HazardScores(Vectors):
    point: HazardPoint


@dataclass(frozen=True)
class HazardCurvatures(Vectors):
    """The terms at one moment, drawn and scaled so that products are on average the Hessian."""

    point: HazardPoint


@dataclass(frozen=True, eq=False)
class ModelCredit(Vectors):
    """The part of each conversion that goes with each channel, then the base, times `scales`.

    By removal, a last entry takes away the channels' overlap. With `perturbations`, the vector is
    instead the change in all that, for each of these changes to the coefficients in turn.
    """

    hazard: Hazard
    coefficients: Floats
    shapley: bool
    scales: Floats
    by_value: bool = False
    perturbations: Floats | None = None
