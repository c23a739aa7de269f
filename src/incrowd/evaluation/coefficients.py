"""A model fitted in the ordinary way to a real and a protected table."""

import warnings
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.arrays import Z_95, Bools, Floats, Ints
from incrowd.errors import UserError
from incrowd.regression.design import Design
from incrowd.regression.public import choose_family, select_complete_cases
from incrowd.spec.glm import Family
from incrowd.synthesis.postprocessing.score_equations import estimate_dispersion

_DISPERSION_ITERATIONS = 4
_RANK_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class ExactFit:
    """Arrays follow `terms`, with NaN for a term that the rows do not identify."""

    family: Family
    terms: tuple[str, ...]
    estimates: Floats
    errors: Floats

    def mapd(self, others: Floats) -> float:
        """The mean of |real − other| / |real|. A lost term counts as a coefficient of 0."""
        return self._compute_mean_error(others, np.abs(self.estimates))

    def z(self, others: Floats) -> float:
        """The mean of |real − other| in real standard errors."""
        return self._compute_mean_error(others, self.errors)

    @property
    def is_significant(self) -> Bools:
        is_effect = np.array(self.terms) != "Intercept"
        return is_effect & (np.abs(self.estimates) > Z_95 * self.errors)

    def _compute_mean_error(self, others: Floats, units: Floats) -> float:
        differences = np.abs(np.nan_to_num(others) - self.estimates)[units > 0] / units[units > 0]
        return float(differences.mean()) if len(differences) else np.nan


def fit_exact(
    design: Design, frame: pl.DataFrame, family: Family | None, person: str | None = None
) -> ExactFit:
    """Maximum likelihood on the complete rows. With `person`, errors are clustered."""
    family, terms = family or choose_family(design, frame), design.terms()
    x, y, people = select_complete_cases(design, frame, family, person)
    if len(y) <= len(terms) or np.ptp(y) == 0:
        raise UserError(
            f"{design.formula.text} cannot be fitted as {family}: that needs more complete rows "
            "than terms, and an outcome that varies."
        )
    scale = np.sqrt((x**2).mean(0)).clip(1e-300)
    pivots = np.abs(np.diag(np.linalg.qr(x / scale, mode="r"))) / len(y) ** 0.5
    is_identified, results = pivots > _RANK_TOLERANCE, np.full((2, len(terms)), np.nan)
    results[:, is_identified] = _fit_glm(family, (x / scale)[:, is_identified], y, people)
    return ExactFit(family, tuple(terms), *(results / scale))


def _fit_glm(family: Family, x: Floats, y: Floats, people: Ints) -> tuple[Floats, Floats]:
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM

    is_clustered = np.ptp(people) > 0
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": people}} if is_clustered else {}
    initial = {"logit": families.Binomial, "linear": families.Gaussian}.get(
        family, families.Poisson
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            fit = GLM(y, x, initial()).fit(maxiter=30, **errors)
            for _ in range(_DISPERSION_ITERATIONS * (family == "negbin")):
                negbin_family = families.NegativeBinomial(alpha=estimate_dispersion(y, fit.mu))
                fit = GLM(y, x, negbin_family).fit(fit.params, maxiter=30, **errors)
            return fit.params, fit.bse
    except ValueError as error:
        raise UserError(f"An ordinary {family} fit does not converge on these rows.") from error
