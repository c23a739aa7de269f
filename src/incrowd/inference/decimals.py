"""Decimal places that too few values need for the vote on forms to have seen them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from incrowd.inference.column_types import USUAL_DECIMALS
from incrowd.inference.frequent_values import count_sparse_indicators
from incrowd.inference.noisy_counts import PROBABLE_Z, UNDECIDED_Z, is_significant
from incrowd.inference.session import Session
from incrowd.spec.column_formats import MAX_DECIMALS, ColumnFormat
from incrowd.spec.expressions import decimals, number, where
from incrowd.spec.queries import Axis, Count

_PURPOSE = "kinds of column"
_MAX_TESTED_DECIMALS = 2  # with more, rounding changes little
_SUFFICIENT_NOISE = 0.001  # of the people
_CLASS_NOISE = 0.15  # of the people with further places


def find_rare_decimals(
    session: Session, column_formats: Mapping[str, ColumnFormat], people: float, rho: float
) -> dict[str, ColumnFormat]:
    """The formats that need more places. Spends `rho`, and as much again if there are any."""
    formats = {n: f for n, f in column_formats.items() if f.decimals <= _MAX_TESTED_DECIMALS}
    if not formats:
        return {}
    places = {name: decimals(number(name, formats[name])) for name in formats}
    exceeds = {name: places[name] > formats[name].decimals for name in formats}
    rho = min(rho, 0.5 / (_SUFFICIENT_NOISE * people) ** 2)
    noisy = count_sparse_indicators(session, list(exceeds.values()), 0, rho, _PURPOSE)
    counts = {
        name: count
        for name, count in zip(formats, noisy.values, strict=True)
        if is_significant(count, noisy.sigma, PROBABLE_Z + 0.5)
    }
    requests = [
        (
            Count((Axis(where(exceeds[name], places[name], -1), MAX_DECIMALS + 1),)),
            min(0.5 / (_CLASS_NOISE * count) ** 2, rho / len(counts)),
        )
        for name, count in counts.items()
    ]
    widened = {}
    for name, answer in zip(counts, session.measure(requests, _PURPOSE), strict=True):
        best = int(np.argmax(answer.values))
        if best > formats[name].decimals and is_significant(
            answer.values[best], answer.sigma, UNDECIDED_Z
        ):
            widened[name] = replace(
                formats[name], kind="number", decimals=min(best, USUAL_DECIMALS)
            )
    return widened
