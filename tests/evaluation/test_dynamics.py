import numpy as np
import pytest

from incrowd import UserError
from incrowd.evaluation.dynamics import compare_dynamics

PERIODS = np.arange(40)
SALES = np.random.default_rng(0).poisson(100, 41).astype(float)


@pytest.mark.parametrize("cause", [PERIODS % 2, PERIODS == 0], ids=["periodic", "initial spike"])
def test_series_without_shocks_raises(cause):
    series = np.column_stack([cause, SALES[1:]])
    with pytest.raises(UserError, match="Impulse responses need"):
        compare_dynamics(series, series)


def test_exact_lag_has_unit_response():
    series = np.column_stack([SALES[1:], SALES[:-1]])
    assert compare_dynamics(series, series).real.estimate[:2, 0, 1] == pytest.approx(
        [0, 1], abs=1e-6
    )
