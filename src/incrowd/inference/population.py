"""How many people there are, and how many rows each may add."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd.errors import Refusal
from incrowd.inference.bounds import make_axis
from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.inference.session import Session
from incrowd.inference.support import Histogram
from incrowd.inference.tails import fit_tail
from incrowd.spec.expressions import constant, per_person
from incrowd.spec.queries import Axis, Count
from incrowd.spec.views import View

EVERYONE = Axis(constant(0), 1)
MIN_PEOPLE = 4.5
CAPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
_CAP_NOISE_FACTOR, _MIN_CAPPED_FRACTION = 1.7, 0.002  # the people that a cap is meant to affect
PURPOSE = "number of people"


@dataclass(frozen=True)
class PopulationEstimate:
    """Noisy facts. `rows` counts at most `cap` rows a person."""

    people: float
    rows: float
    cap: int = 1


def estimate_population(session: Session, rho: float) -> PopulationEstimate:
    """Count the people, and refuse too few."""
    people = count_people(session, rho / 2 if session.person else rho)
    cap, rows = choose_cap(session, people, rho / 2) if session.person else (1, people)
    return PopulationEstimate(people, rows, cap)


def count_people(session: Session, rho: float) -> float:
    """A noisy count, or a refusal if noise alone could explain it."""
    [count] = session.measure([(Count((EVERYONE,)), rho)], PURPOSE)
    people = float(count.values[0])
    require_people(session, people, max(SIGNIFICANT_Z * count.sigma, MIN_PEOPLE))
    return people


def require_people(session: Session, people: float, needed: float, hint: str = "") -> None:
    if people < needed:
        raise Refusal(
            f"There are too few people for ε = {session.budget.epsilon:g}: a noisy count finds "
            f"about {max(people, 0):,.0f}, and this job needs more than {math.ceil(needed):,}. "
            f"Use more rows or a larger `epsilon=`{hint}."
        )


def choose_cap(session: Session, people: float, rho: float, view: View = ()) -> tuple[int, float]:
    """A number of rows that few people exceed, and how many rows there are within it."""
    # The budget is small and the range is known, so one round over public bins will do.
    edges = np.array([0.0, *CAPS])
    [noisy] = session.measure(
        [(Count((make_axis(per_person("count"), edges),), view), rho / 2)], PURPOSE
    )
    tail = fit_tail(Histogram.from_edges(edges, noisy.values, noisy.sigma, integer=True))
    # The cap scales the noise of later queries too, so a large table still caps a few people.
    clip = tail.choose_bound(
        max(_CAP_NOISE_FACTOR * noisy.sigma, _MIN_CAPPED_FRACTION * people)
    ).clip
    cap = max(int(clip), CAPS[int(np.argmax(noisy.values))])  # the commonest history stays whole
    [rows] = session.measure([(Count((EVERYONE,), view, cap), rho / 2)], PURPOSE)
    return cap, float(np.clip(rows.values[0], 1, people * cap))
