"""Noisy checks of the privacy unit: several rows a person, no person, a second identifier."""

from dataclasses import dataclass

import numpy as np

from incrowd.errors import Refusal
from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.inference.session import Session
from incrowd.spec.expressions import text
from incrowd.spec.queries import DuplicateCount, UnitCount
from incrowd.spec.unit import Unit, describe_override

_PURPOSE = "number of people"
# Fractions of the budget for a sequential test, which continues while a z-score is undecided.
_STAGE_FRACTIONS = (0.004, 0.016, 0.06)
_UNDECIDED_Z = 1.3


@dataclass(frozen=True)
class UnitEstimate:
    has_repeats: bool = False  # people with several rows stand out from the noise
    rows_without_person: int = 0  # 0 unless they stand out from the noise


def estimate_unit(session: Session, unit: Unit) -> UnitEstimate:
    """Refuse a stated unit that noisy counts contradict."""
    if unit.column is None:
        return UnitEstimate()
    check_other_identifiers(session, unit)
    is_tested = np.array([False, unit.is_inferred, not unit.one_row_per_person])
    weighted_sum, precision = np.zeros(3), 0.0
    for fraction in _STAGE_FRACTIONS:
        [noisy] = session.measure([(UnitCount(), fraction * session.budget.rho)], _PURPOSE)
        weighted_sum, precision = (
            weighted_sum + noisy.values / noisy.sigma**2,
            precision + noisy.sigma**-2,
        )
        counts = weighted_sum / precision
        z_scores = (counts - 0.5) * precision**0.5
        if not np.any(is_tested & (z_scores > _UNDECIDED_Z) & (z_scores < SIGNIFICANT_Z)):
            break
    has_singles, has_repeats, has_anonymous = (z_scores >= SIGNIFICANT_Z).tolist()
    if has_repeats and unit.one_row_per_person:
        raise Refusal(
            f"`one_row_per_person=True` does not hold: about {counts[1]:,.0f} values of "
            f"{unit.column!r} have several rows. Give `person={unit.column!r}`. "
            f"{describe_override(unit.column)}"
        )
    if has_anonymous and not (has_singles or has_repeats):
        raise Refusal(
            f"Too few rows have a value in the person column {unit.column!r}. Give `person=` with "
            "another column, or `one_row_per_person=True` if nobody has two rows."
        )
    return UnitEstimate(has_repeats, round(counts[2]) if has_anonymous else 0)


def check_other_identifiers(session: Session, unit: Unit) -> None:
    names = unit.other_identifiers
    requests = [
        (DuplicateCount(text(name)), 0.02 * session.budget.rho / len(names)) for name in names
    ]
    for name, noisy in zip(names, session.measure(requests, "test for repeats"), strict=True):
        if noisy.values[1] > SIGNIFICANT_Z * noisy.sigma + 0.5:
            raise Refusal(
                f"One value of {name!r} occurs under several values of {unit.column!r}, so that "
                f"unit does not protect persons. Give `person={name!r}`. {describe_override(name)}"
            )
