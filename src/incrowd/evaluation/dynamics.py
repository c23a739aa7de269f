"""Unit roots, a vector autoregression and impulse responses, for two series of totals."""

import warnings
from dataclasses import dataclass

import numpy as np
from statsmodels.tsa.stattools import adfuller
from statsmodels.tsa.tsatools import lagmat
from statsmodels.tsa.vector_ar.var_model import VAR, ma_rep

from incrowd.arrays import Floats
from incrowd.errors import UserError
from incrowd.evaluation.fidelity import Contrast

MIN_PERIODS = 12
MAX_LAGS = 4
HORIZONS = 10
_BOOTSTRAP_COUNT, _UNIT_ROOT_ALPHA = 500, 0.05
_MIN_SHOCK_RATIO = 1e-8  # smaller residuals are rounding error, and identify no response
_DEGENERATE = "Impulse responses need two series that vary, and are not collinear."


@dataclass(frozen=True)
class Response:
    """By horizon, shocked series and responding series, for a shock of one unit."""

    estimate: Floats
    low: Floats  # a 95% band, from resampled residuals
    high: Floats


@dataclass(frozen=True)
class Dynamics:
    unit_root_p: list[Contrast]  # of each series' augmented Dickey-Fuller test
    differenced: list[bool]
    lags: int
    real: Response
    protected: Response

    @property
    def inside(self) -> float:
        """The fraction of horizons at which the second series' response is in the real band."""
        response = self.protected.estimate
        return float(((self.real.low <= response) & (response <= self.real.high))[:, 0, 1].mean())


def compare_dynamics(real: Floats, protected: Floats) -> Dynamics:
    """Each array has a row for each period; its first column may move the second at once.

    The real series decide what is differenced and how many lags there are, for both.
    """
    if len(real) < MIN_PERIODS:
        raise UserError(f"Impulse responses need at least {MIN_PERIODS} periods.")
    for levels in (real, protected):
        if np.linalg.matrix_rank(np.diff(levels, n=2, axis=0)) < 2:
            raise UserError(_DEGENERATE)
    tests = [
        Contrast(_test_unit_root(real[:, i]), _test_unit_root(protected[:, i])) for i in (0, 1)
    ]
    differenced = [test.real > _UNIT_ROOT_ALPHA for test in tests]
    if any(differenced):
        real, protected = (
            np.where(differenced, np.diff(levels, axis=0), levels[1:])
            for levels in (real, protected)
        )
    lags = select_lag_order(real)
    return Dynamics(
        tests,
        differenced,
        lags,
        _bootstrap_responses(real, lags),
        _bootstrap_responses(protected, lags),
    )


def select_lag_order(series: Floats) -> int:
    try:
        criteria = VAR(series).select_order(int(np.clip(len(series) // 8, 1, MAX_LAGS))).ics["bic"]
    except ValueError as error:  # a constant lag, or singular residuals
        raise UserError(_DEGENERATE) from error
    return 1 + int(np.argmin(criteria[1:]))


def compute_impulse_responses(series: Floats, lags: int) -> Floats:
    """Orthogonalised, in the order of the columns."""
    coefficients, residuals = _fit_var(series, lags)
    impact = np.linalg.lstsq(residuals[:, :1], residuals[:, 1])[0][0]
    return np.array([[1, impact], [0, 1]]) @ ma_rep(coefficients[1:].reshape(lags, 2, 2), HORIZONS)


def _fit_var(series: Floats, lags: int) -> tuple[Floats, Floats]:
    """Coefficients and residuals. `VAR.fit` would make the bootstrap ten times as slow."""
    x = np.column_stack([np.ones(len(series) - lags), lagmat(series, lags, trim="both")])
    coefficients = np.linalg.lstsq(x, series[lags:])[0]
    return coefficients, series[lags:] - x @ coefficients


def _bootstrap_responses(series: Floats, lags: int) -> Response:
    series = series - series.mean(0)
    coefficients, residuals = _fit_var(series, lags)
    if residuals[:, 0].std() <= _MIN_SHOCK_RATIO * series[:, 0].std():
        raise UserError("Impulse responses need a first series that is not deterministic.")
    shocks = np.random.default_rng(0).choice(residuals, (len(residuals), _BOOTSTRAP_COUNT))
    path = [np.tile(row, (_BOOTSTRAP_COUNT, 1)) for row in series[:lags]]
    for shock in shocks:
        path.append(coefficients[0] + np.hstack(path[: -lags - 1 : -1]) @ coefficients[1:] + shock)
    draws = [compute_impulse_responses(resample, lags) for resample in np.stack(path, axis=1)]
    return Response(
        compute_impulse_responses(series, lags), *np.quantile(draws, [0.025, 0.975], axis=0)
    )


def _test_unit_root(series: Floats) -> float:
    with warnings.catch_warnings(action="ignore"):
        return float(adfuller(series, min(MAX_LAGS, len(series) // 6), autolag="BIC")[1])
