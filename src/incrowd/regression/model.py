"""A formula, fitted privately. The result holds plain values that may all be published."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any, cast, get_args

import numpy as np

from incrowd.arrays import Z_95
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal, UserError, require_choice
from incrowd.inference.population import PopulationEstimate
from incrowd.regression.design import Design
from incrowd.regression.glm import GlmFit, fit_glm
from incrowd.regression.outcome import OutcomeEstimate
from incrowd.regression.variables import ModelVariable, infer_variables
from incrowd.spec.encodings import Encoding
from incrowd.spec.formula import Formula, parse_formula
from incrowd.spec.glm import Effects, Family, check_family
from incrowd.spec.schema import Schema

_FAMILIES_OF = {"pooled": get_args(Family), "fixed": ("poisson", "linear"), "random": ("poisson",)}
_WEIGHT_KINDS = ("integer", "number")
_NEEDS_NUMBERS = "`weights=` must name a column of positive numbers, and {!r} is not one."


@dataclass(frozen=True)
class Coefficient:
    """An estimate with its 95% interval, which includes sampling error and privacy noise."""

    term: str
    estimate: float
    low: float  # infinite on a side where no finite bound holds
    high: float
    std_error: float
    privacy_error: float  # the standard error that noise alone would give

    @property
    def p_value(self) -> float:
        if math.isinf(self.low if self.estimate > 0 else self.high):
            return 1.0
        return 2 * NormalDist().cdf(-abs(self.estimate) / self.std_error)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, where an open side of the interval is null."""
        sides = {"low": self.low, "high": self.high}
        return asdict(self) | {side: None for side, end in sides.items() if math.isinf(end)}


@dataclass(frozen=True)
class Model:
    formula: str
    columns: tuple[str, ...]  # that the formula reads, the outcome's first
    variables: tuple[ModelVariable, ...]
    family: Family
    effects: Effects
    positive: str | None  # the category that counts as 1 in the outcome
    coefficients: tuple[Coefficient, ...]
    covariance: tuple[tuple[float, ...], ...]
    alpha: float | None  # the variance of the gamma factor in negbin and random effects
    rows: int  # a noisy count
    notes: tuple[str, ...]
    rows_left_out: int = 0  # a noisy count; 0 if noise could explain it

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(coefficient.term for coefficient in self.coefficients)

    @property
    def estimates(self) -> tuple[float, ...]:
        return tuple(coefficient.estimate for coefficient in self.coefficients)

    def design(self) -> Design:
        formula = parse_formula(self.formula, self.columns)
        return Design(formula, {variable.name: variable for variable in self.variables})


def check_model(
    formula: Formula,
    family: str | None,
    effects: str,
    person: str | None,
    schema: Schema,
    weights: str | None = None,
) -> None:
    """Refuse, before any privacy is spent, what the options alone rule out."""
    check_family(family)
    require_choice(effects, get_args(Effects), "`effects=`")
    if effects != "pooled" and person is None:
        raise UserError(f"`effects={effects}` needs `person=`, to say whose rows belong together.")
    if family and family not in _FAMILIES_OF[effects]:
        allowed = " or ".join(_FAMILIES_OF[effects])
        raise UserError(f"`effects={effects}` needs `family={allowed}`. Or use `effects='pooled'`.")
    if weights and effects == "random":
        raise UserError("`weights=` needs `effects='pooled'` or `effects='fixed'`, not random.")
    if weights and (weights == person or schema[weights].kind not in (None, *_WEIGHT_KINDS)):
        raise UserError(_NEEDS_NUMBERS.format(weights))
    for name in formula.columns:
        if name == person or schema[name].kind == "identifier":
            raise UserError(
                f"{name!r} identifies people, so leave it out of the formula. For a level for each "
                "person, use `effects='fixed'`."
            )


def fit_model(
    session: PrivateSession,
    formula: Formula,
    family: str | None,
    schema: Schema,
    population: PopulationEstimate,
    rho: float,
    *,
    effects: str = "pooled",
    encodings: Mapping[str, Encoding] | None = None,
    delta: float = 0.0,
    weights: str | None = None,
) -> Model:
    """Spend `rho`, and `delta` if names of categories must be searched for.

    Columns in `encodings` are not inferred again. `weights` is a column of survey weights.
    """
    check_model(formula, family, effects, session.person, schema, weights)
    session = session.allocate(rho)
    variables = infer_variables(
        session, formula, schema, encodings or {}, population, delta, [weights] if weights else []
    )
    if weights and variables[weights].column_format.kind not in _WEIGHT_KINDS:
        raise Refusal(_NEEDS_NUMBERS.format(weights))
    weight = variables[weights].number if weights else None
    design = Design(formula, variables, encodings or {})
    terms, outcome = design.terms(), design.outcome()
    family = family or ("logit" if outcome.group and effects == "pooled" else None)
    chosen = cast(Effects, effects)
    fit = fit_glm(session, terms, outcome, cast(Family | None, family), population, chosen, weight)
    return Model(
        formula.text,
        formula.columns,
        tuple(variables.values()),
        fit.outcome.family,
        chosen,
        design.positive,
        _list_coefficients(fit),
        tuple(map(tuple, fit.covariance.tolist())),
        fit.alpha,
        round(fit.outcome.rows),
        _list_notes(fit, list(terms), list(variables.values()), weights),
        round(fit.outcome.incomplete_rows) + round(fit.outcome.out_of_range_rows),
    )


def _list_coefficients(fit: GlmFit) -> tuple[Coefficient, ...]:
    errors, noises = np.sqrt(np.diag(fit.covariance)), np.sqrt(np.diag(fit.privacy))
    half_width = np.where(
        np.isin(fit.terms, fit.constant) | fit.is_unbounded, np.inf, Z_95 * errors
    )
    table = np.column_stack(
        [fit.estimates, fit.estimates - half_width, fit.estimates + half_width, errors, noises]
    )
    return tuple(Coefficient(t, *row) for t, row in zip(fit.terms, table.tolist(), strict=True))


def _list_notes(
    fit: GlmFit, terms: Sequence[str], variables: Sequence[ModelVariable], weights: str | None
) -> tuple[str, ...]:
    absorbed = [term for term in terms if term not in (*fit.terms, "Intercept")]
    pooled = [variable.name for variable in variables if variable.has_other]
    single = [variable.name for variable in variables if len(variable.labels) == 1]
    notes = {
        "Fixed effects absorb what hardly changes within a person": absorbed,
        "Values too rare to be named are pooled as (other) in": pooled,
        "Only one value was found, and so no effect, in": single,
        "Rely on neither the estimate nor the exact interval of terms that the data barely "
        "determine (a rare level, collinear terms, separation, or too small an epsilon)": fit.weak,
        "Too few rows differ from the rest to estimate these terms, which are set to 0 with open "
        "intervals": fit.constant,
    }
    unbounded = (
        "The intervals are open, because a few people with extreme values may decide the fit, and "
        "noise hides them. The estimates may be far off. For finite intervals, transform the "
        "outcome, as with np.log1p or np.clip, or raise `epsilon=`."
    )
    unsettled = (
        "The fit did not settle, so the estimates may be further out than the intervals say. "
        "The terms may predict the outcome perfectly."
    )
    listed = [f"{note}: {', '.join(names)}." for note, names in notes.items() if names]
    warnings = [unbounded] * fit.is_unbounded + [unsettled] * (not fit.converged)
    return (*listed, *warnings, *_describe_omitted_rows(fit.outcome, weights))


def _describe_omitted_rows(outcome: OutcomeEstimate, weights: str | None) -> list[str]:
    incomplete = "a column of the model is missing, unreadable or an unlisted category"
    if weights:
        incomplete += f", or the weight {weights!r} is not a positive number"
    counts = {
        incomplete: outcome.incomplete_rows,
        f"the {outcome.family} family cannot produce their outcome": outcome.out_of_range_rows,
    }
    total = outcome.rows + sum(counts.values())
    return [
        f"About {count:,.0f} of the rows ({count / total:.1%}) were left out of the model, "
        f"because {cause}."
        for cause, count in counts.items()
        if count
    ]
