"""Integer columns that number people. A synthetic value in their range would be a real one.

Private jobs apply these rules to noisy bounds and counts, and evaluation to exact ones.
"""

from collections.abc import Mapping

from incrowd.inference.noisy_counts import PROBABLE_Z
from incrowd.inference.population import PopulationEstimate
from incrowd.inference.session import Session
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import text
from incrowd.spec.names import may_be_identifier_name, suggest_personal_kinds
from incrowd.spec.queries import DuplicateCount
from incrowd.spec.schema import Schema

_LONG_NUMBER = 1e6
_MAX_SERIAL_SPACING = 3
_MAX_REPEATS = 0.05  # of the people
_MIN_NAMED_WIDTH, _MIN_SERIAL_WIDTH = 0.5, 0.7  # a range, over the number of people
_MAX_TOLERANCE = 0.1  # of the people, for the noise on a count of repeats


def is_named_identifier(name: str, low: float, high: float, people: float) -> bool:
    """Whether integers in this range identify people, given their column's name."""
    is_phone = "phone" in suggest_personal_kinds(name) and low >= _LONG_NUMBER
    return is_phone or (may_be_identifier_name(name) and high - low > _MIN_NAMED_WIDTH * people)


def is_serial_range(low: float, high: float, people: float) -> bool:
    """Whether distinct integers in this range are consecutive numbers or long codes."""
    is_compact = high - low < _MAX_SERIAL_SPACING * people or low >= _LONG_NUMBER
    return is_compact and high - low > _MIN_SERIAL_WIDTH * people


def are_distinct(distinct: float, repeats: float, people: float, stddev: float = 0.0) -> bool:
    """Whether nearly everyone has a value of their own, given counts with noise of `stddev`."""
    tolerance = min(PROBABLE_Z * stddev, _MAX_TOLERANCE * people)
    return distinct > people / 2 and repeats < _MAX_REPEATS * people + tolerance


def find_serial_numbers(
    session: Session,
    encodings: Mapping[str, Encoding],
    schema: Schema,
    population: PopulationEstimate,
    rho: float,
) -> list[str]:
    """The wide columns that are named like identifiers, or hold a distinct number for everyone."""
    named, suspects = [], []
    for name, encoding in encodings.items():
        is_open = schema[name].kind is None and encoding.column_format.kind == "integer"
        if is_open and isinstance(encoding, Bins) and encoding.levels:
            if is_named_identifier(name, *encoding.bounds, population.people):
                named.append(name)
            elif is_serial_range(*encoding.bounds, population.people):
                suspects.append(name)
    requests = [(DuplicateCount(text(name)), rho / len(suspects)) for name in suspects]
    for name, noisy in zip(suspects, session.measure(requests, "test for repeats"), strict=True):
        distinct, repeats = noisy.values
        if are_distinct(distinct, repeats, population.people, noisy.sigma):
            named.append(name)
    return named
