"""Which family an outcome suits, and how many rows a fit omits, from one noisy histogram."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Bools, Floats
from incrowd.core.session import PrivateSession
from incrowd.errors import Refusal
from incrowd.inference.noisy_counts import PROBABLE_Z, UNDECIDED_Z, compute_z_threshold
from incrowd.spec.expressions import Expr, call, where
from incrowd.spec.glm import Effects, Family
from incrowd.spec.queries import Axis, Count

_SMALL_COUNT = 20
_CELLS = ("zero", "one", "share", "small count", "larger", "negative")
_UNSUITED: dict[Family, tuple[list[str], str]] = {
    "logit": (
        ["small count", "larger", "negative"],
        "values other than 0 and 1. Use `family='linear'` or poisson, or compare it: I(y > 0)",
    ),
    "poisson": (["negative"], "negative values. Use `family='linear'`"),
    "negbin": (["negative"], "negative values. Use `family='linear'`"),
    "linear": ([], ""),
}
_DECISION_Z = compute_z_threshold(10)  # over the cells of two histograms
_MAX_LARGER_RATIO = 0.2  # of larger values to small counts, for the outcome to be a count
_MIN_FRACTION = 0.02  # of the nonzero outcomes; a rarer kind of value does not refuse a family


@dataclass(frozen=True)
class OutcomeEstimate:
    """The family and noisy row counts. A count of omitted rows is 0 if noise could explain it."""

    family: Family
    value: Expr  # missing in the rows that a stated family omits
    rows: float  # that the fit uses
    nonzero: float  # a fraction of them, never 0 or 1
    incomplete_rows: float
    out_of_range_rows: float


def estimate_outcome(
    session: PrivateSession,
    outcome: Expr,
    terms: Sequence[Expr],
    family: Family | None,
    effects: Effects,
    cap: int,
    rho: float,
    retest_rho: float,
) -> OutcomeEstimate:
    """Choose the family if `family` is None, and refuse an outcome that does not suit it.

    Spends `rho`, and also `retest_rho` if the first histogram is inconclusive. A chosen family
    omits no row: its quasi-likelihood equations hold for any outcome with the modelled mean.
    """
    kind = (
        make_outcome_axis(outcome).code + sum_expressions(terms) * 0
    )  # missing if any term is missing or infinite
    query = Count((Axis(kind.fill(len(_CELLS)), len(_CELLS) + 1),), cap=cap)
    for cost in (rho, max(rho, retest_rho)):
        [answer] = session.measure([(query, cost)], "kind of the model's outcome")
        counts, incomplete, sigma = answer.values[:-1], answer.values[-1], answer.sigma
        chosen = family or infer_family(counts, sigma, effects)
        is_unsuited, is_common = np.isin(_CELLS, _UNSUITED[chosen][0]), _find_common(counts, sigma)
        is_borderline = (counts > UNDECIDED_Z * sigma) & (counts < _DECISION_Z * sigma)
        if is_common.any() and not (is_unsuited & is_borderline).any():
            break
    if counts.max() < max(PROBABLE_Z * sigma, 0.5):
        raise Refusal(
            "Too few rows have a value for every column of the model. Leave out the columns that "
            "are mostly missing, or raise `epsilon=`."
        )
    if not is_common.any() and family != "logit":
        raise Refusal(
            "The outcome is 0 in all but too few rows to model. Use more rows or raise `epsilon=`."
        )
    if (is_common & is_unsuited).any():
        raise Refusal(f"The outcome does not suit {chosen}: it has {_UNSUITED[chosen][1]}.")
    is_omitted, min_reported = is_unsuited & (family is not None), max(PROBABLE_Z * sigma, 0.5)
    rows = float(counts[(counts > UNDECIDED_Z * sigma) & ~is_omitted].sum())
    nonzero = counts[is_common | np.equal(_CELLS, "one")].sum()
    min_fraction = min(max(sigma, 0.5) / rows, 0.5)
    return OutcomeEstimate(
        chosen,
        restrict_to_family(outcome, family) if family else outcome,
        rows,
        float(np.clip(nonzero / rows, min_fraction, 1 - min_fraction)),
        float(incomplete * (incomplete > min_reported)),
        float(counts[is_omitted & (counts > min_reported)].sum()),
    )


def restrict_to_family(outcome: Expr, family: Family) -> Expr:
    """The outcome, missing where the family could not have produced it."""
    if family == "logit":
        outcome = where(outcome <= 1, outcome, np.nan)
    return outcome if family == "linear" else where(outcome >= 0, outcome, np.nan)


def make_outcome_axis(outcome: Expr) -> Axis:
    """The outcome's index in _CELLS."""
    is_small = call("floor", outcome).equals(outcome) * (outcome <= _SMALL_COUNT)
    low = where(outcome.equals(1), 1, where(outcome > 0, 2, where(outcome < 0, 5, 0)))
    return Axis(where(outcome > 1, where(is_small, 3, 4), low) + outcome * 0, len(_CELLS))


def infer_family(by_kind: Floats, sigma: float, effects: Effects = "pooled") -> Family:
    """The most specific family that can produce every kind of value that exceeds the noise."""
    counts = dict(zip(_CELLS, by_kind, strict=True))
    present = {cell for cell in _CELLS[1:] if counts[cell] > max(_DECISION_Z * sigma, 0.5)}
    if effects != "pooled":
        return "linear" if effects == "fixed" and "negative" in present else "poisson"
    if present == {"one"}:
        return "logit"
    is_mostly_small = counts["larger"] < (counts["one"] + counts["small count"]) * _MAX_LARGER_RATIO
    has_fractions = _find_common(by_kind, sigma)[_CELLS.index("share")]
    is_count = is_mostly_small and not has_fractions and "negative" not in present
    return "poisson" if is_count else "linear"


def _find_common(by_kind: Floats, sigma: float) -> Bools:
    """Which kinds of nonzero value exceed both the noise and _MIN_FRACTION."""
    threshold = max(_DECISION_Z * sigma, _MIN_FRACTION * float(by_kind[1:].sum()))
    return np.r_[False, by_kind[1:] > threshold]


def sum_expressions(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2  # halving keeps the expression shallow
    return sum_expressions(terms[:half]) + sum_expressions(terms[half:]) if half else terms[0]
