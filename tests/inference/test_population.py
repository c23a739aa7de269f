import numpy as np
import polars as pl
import pytest
from support.noise import make_session

import incrowd
from incrowd.inference.population import estimate_population


def estimate_from(columns, person=None):
    session = make_session(pl.DataFrame(columns), person=person)
    return estimate_population(session, session.budget.rho / 100)


def test_four_rows_are_refused_with_what_would_help():
    with pytest.raises(incrowd.Refusal, match=r"too few people.*larger `epsilon=`"):
        estimate_from({"x": [1, 2, 3, 4]})


def test_row_cap_covers_most_people_and_ignores_dominant_person():
    population = estimate_from({"who": np.r_[np.arange(50_000) // 10, np.full(100_000, -1)]}, "who")
    assert population.cap == 12
    assert population.rows == pytest.approx(50_000, rel=0.1)
