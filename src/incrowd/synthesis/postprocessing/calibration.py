"""Keeps an analyst's model: fit it privately, then calibrate the synthetic outcome to it.

Only `fit_calibration` uses the private session. The rest is post-processing of public rows.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.errors import Refusal, UserError
from incrowd.regression.forecast import forecast_noise_ratio
from incrowd.regression.model import Model, check_model, fit_model
from incrowd.regression.public import compute_means, evaluate_outcome, make_design_matrix
from incrowd.spec.encodings import Encoding
from incrowd.spec.formula import Formula, parse_formula
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import Generator, SynthesisConfig, SynthesisContext
from incrowd.synthesis.postprocessing import score_equations as scores
from incrowd.synthesis.postprocessing.solvers import project_to_grid

_MODEL_FRACTION_RANGE = (0.4, 0.7)  # of the budget that is left after schema inference
_WITHIN_FRACTION = 0.2  # of the model's part, for a panel's within-person effects
_DONORS_PER_LEVEL = 50  # drawn from each of the outcome's levels, in case a sample lacks them
_SPIKE_FRACTION = 0.1  # a value that this fraction of the rows have stays unchanged, if possible
_DISPERSION_ITERATIONS = 3

_INFERENCE_NOTE = (
    "Ordinary p-values and intervals computed on the synthetic rows are too confident, because "
    "they know nothing of the privacy noise. Use the intervals given here."
)


@dataclass(frozen=True)
class Calibration:
    """The private coefficients that a release is to return, and the values that it may use."""

    model: Model
    within: Model | None  # a panel's fixed-effects fit
    outcome: Encoding
    person: str | None

    def to_dict(self) -> dict[str, Any]:
        """For the certificate and the recipient's README."""
        references = [
            f"Take {variable.labels[0]!r}, and not '(other)', as the reference of {variable.name}."
            for variable in self.model.variables
            if variable.has_other and not variable.column_format.is_ordered
        ]
        record = _describe_model(self.model)
        record["notes"] += [*references, _INFERENCE_NOTE]
        return record | {"within": self.within and _describe_model(self.within)}

    def apply(self, frame: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
        """`frame`, with as little of its outcome changed as makes it return the coefficients."""
        extra = self.outcome.decode(np.arange(self.outcome.size).repeat(_DONORS_PER_LEVEL), rng)
        cells = pl.concat([frame[extra.name], extra.cast(frame[extra.name].dtype)])
        design = self.model.design()
        values = evaluate_outcome(design, cells.to_frame(), self.model.family)
        terms = make_design_matrix(design, frame, self.model.terms)
        donors = np.flatnonzero(np.isfinite(values))
        donors = donors[np.argsort(values[donors], kind="stable")]
        grid, first_rows, sizes = np.unique(values[donors], return_index=True, return_counts=True)
        rows = np.flatnonzero(np.isfinite(values[: frame.height] + terms[:, 0]))
        if len(grid) < 2 or not len(rows):
            return frame
        people = frame[self.person].gather(rows).to_numpy() if self.person else rows
        people = np.unique(people, return_inverse=True)[1]
        start = np.searchsorted(grid, values[rows])
        indices = self._solve(terms[rows], people, start, grid, rng)

        uniforms = rng.random(len(rows))[people]  # so that a time-invariant value stays so
        chosen = donors[first_rows[indices] + (uniforms * sizes[indices]).astype(int)]
        sources = np.arange(frame.height)
        sources[rows] = np.where(indices == start, rows, chosen)
        return frame.with_columns(cells.gather(sources))

    def _solve(
        self, terms: Floats, people: Ints, start: Ints, grid: Floats, rng: np.random.Generator
    ) -> Ints:
        family = self.model.family
        means = compute_means(family, terms @ np.array(self.model.estimates))
        scales = _compute_change_scales(family, grid, start, means)
        firsts = np.unique(people, return_index=True)[1]
        is_time_invariant = len(firsts) < len(people) and (start == start[firsts][people]).all()
        indices = start
        for _ in range(_DISPERSION_ITERATIONS if family == "negbin" else 1):
            alpha = scores.estimate_dispersion(grid[indices], means) if family == "negbin" else 0.0
            variances = scores.compute_variances(family, means) * (1 + alpha * means)
            equations = scores.make_pooled_equations(terms, means, alpha).standardize(variances)
            if is_time_invariant:  # a person's rows change together
                weights = scores.sum_by_group(people, equations.weights)
                indices = project_to_grid(
                    weights, equations.totals, start[firsts], grid, scales[firsts], rng
                )[people]
                continue
            if self.within:
                x = terms[:, [self.model.terms.index(term) for term in self.within.terms]]
                predictor = x @ np.array(self.within.estimates)
                within = scores.make_within_equations(self.within.family, x, predictor, people)
                equations = equations.extend(within, variances)
            indices = project_to_grid(equations.weights, equations.totals, start, grid, scales, rng)
        return indices


@dataclass(frozen=True)
class CalibratedGenerator:
    """A generator whose every sample returns the private coefficients."""

    base: Generator
    calibration: Calibration

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        return self.calibration.apply(self.base.sample(rows, rng), rng)


def validate_calibration(
    config: SynthesisConfig, columns: tuple[str, ...], person: str | None, schema: Schema
) -> Formula | None:
    """The model's formula, if there is one. Refuses, before any spending, what cannot be kept."""
    if config.model is None:
        if config.family is not None:
            raise UserError("`family=` describes a model. Add `model=FORMULA`, or leave it out.")
        return None
    formula = parse_formula(config.model, columns, person)
    check_model(formula, config.family, "pooled", person, schema)
    outcome, *others = formula.outcome_columns or ("",)
    if others or outcome in ("", config.time, config.treatment, *formula.predictor_columns):
        raise UserError(
            "To be kept, a model's outcome must come from one column, which is not among its "
            f"terms and is not `time=` or `treatment=`. Add {formula.outcome.name} as a column of "
            "its own."
        )
    if absent := [name for name in formula.columns if name not in (*config.columns, config.time)]:
        raise UserError(
            f"`model=` uses {absent[0]!r}, which `drop=` or `keep=` leaves out. Keep it."
        )
    if config.period:
        raise UserError(
            "`model=` cannot be combined with `period=`. Sum the log by person and period first."
        )
    return formula


def fit_calibration(context: SynthesisContext, formula: Formula) -> Calibration:
    """Spend a fraction of what is left on the coefficients; the table's generator gets the rest."""
    session, config = context.session, context.config
    if absent := [c for c in formula.columns if c not in (*context.encodings, config.time)]:
        raise Refusal(
            f"`model=` uses {absent[0]!r}, which cannot be released: too few people share its "
            "values. Leave it out of the formula, declare it in a schema, or raise `epsilon=`."
        )
    # If possible, enough for privacy noise to be no larger than sampling error.
    rho = session.budget.rho_left
    noise_ratio = forecast_noise_ratio(context.population.people, len(formula.terms), rho, None)
    rho *= float(np.clip(noise_ratio**2, *_MODEL_FRACTION_RANGE))

    def fit_effects(family: str | None, fraction: float, effects: str) -> Model:
        options: Any = {"effects": effects, "encodings": context.encodings}
        return fit_model(
            session, formula, family, context.schema, context.population, fraction * rho, **options
        )

    model = fit_effects(config.family, 1 - _WITHIN_FRACTION * bool(config.time), "pooled")
    within, within_family = None, "linear" if model.family == "linear" else "poisson"
    if config.time:
        with suppress(Refusal):  # no term changes within people, so there is nothing to keep
            within = fit_effects(within_family, _WITHIN_FRACTION, "fixed")
    if within and not set(within.terms) <= set(model.terms):
        within = None
    return Calibration(model, within, context.encodings[formula.outcome_columns[0]], session.person)


def _compute_change_scales(family: str, grid: Floats, start: Ints, means: Floats) -> Floats:
    """The relative change of each row's outcome: as if its odds or its rate were scaled."""
    values = grid[start]
    if family == "logit":
        return np.abs(values - means)
    if family != "linear":
        return values
    counts = np.bincount(start)
    has_spike = counts.max() / len(start) > max(_SPIKE_FRACTION, 3 / np.count_nonzero(counts))
    return np.abs(values - grid[counts.argmax()]) if has_spike else np.ones(len(start))


def _describe_model(model: Model) -> dict[str, Any]:
    return {
        "formula": model.formula,
        "family": model.family,
        "effects": model.effects,
        "positive": model.positive,
        "coefficients": [coefficient.to_dict() for coefficient in model.coefficients],
        "rows_left_out": model.rows_left_out,
        "notes": list(model.notes),
    }
