"""Physicians over weeks: sales visits (detailing) raise prescriptions, now and for a while."""

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.errors import require_range
from incrowd.simulation.batches import MAX_PERIODS, SimulatedBatches, split_people

DETAILING = 0.10  # on the log of the prescription rate, for each visit
CARRY_OVER = 0.5  # the fraction of a week's effect that remains in the next
SEASON = 0.15
SPECIALIST = 0.4


def simulate_panel(people: int, rng: np.random.Generator, periods: int = 52) -> SimulatedBatches:
    require_range(periods, 1, MAX_PERIODS, "`periods=`")
    visit_shocks = rng.normal(0, 0.45, periods)  # common to all physicians
    season = SEASON * np.sin(2 * np.pi * np.arange(periods) / 52) + rng.normal(0, 0.03, periods)
    truth = {"detailing": DETAILING, "carry_over": CARRY_OVER, "season": SEASON}
    truth |= {"specialist": SPECIALIST}
    return (
        (_draw_histories(ids, visit_shocks, season, rng), truth)
        for ids in split_people(people, periods)
    )


def _draw_histories(
    physicians: Ints, visit_shocks: Floats, season: Floats, rng: np.random.Generator
) -> pl.DataFrame:
    people, periods = len(physicians), len(visit_shocks)
    specialist = rng.random(people) < 0.3
    ability = rng.normal(0, 0.5, people)
    # The sales force favours heavy prescribers.
    visits = rng.poisson(np.exp(-0.3 + 0.5 * ability[:, None] + visit_shocks))
    goodwill = visits.astype(float)
    for week in range(1, periods):
        goodwill[:, week] += CARRY_OVER * goodwill[:, week - 1]
    level = 0.9 + SPECIALIST * specialist + ability
    scripts = rng.poisson(np.exp(level[:, None] + DETAILING * goodwill + season))
    return pl.DataFrame(
        {
            "physician": np.repeat(physicians, periods),
            "week": np.tile(np.arange(1, periods + 1), people),
            "specialist": np.repeat(specialist.astype(int), periods),
            "detailing": visits.ravel(),
            "scripts": scripts.ravel(),
        }
    )
