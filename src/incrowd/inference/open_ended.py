"""A level such as `5+` among small integers, too rare for the vote on kinds to have seen.

The histogram counts such cells as missing, so only a column with missing values pays for a test.
"""

from collections.abc import Mapping

import numpy as np

from incrowd.core.session import Measurement
from incrowd.inference.noisy_counts import PROBABLE_Z, OneWayMarginal, is_significant
from incrowd.inference.session import Session
from incrowd.spec.column_formats import FORMS, ColumnFormat
from incrowd.spec.encodings import Bins, Categories, Encoding
from incrowd.spec.expressions import Expr, call, form, level, number, where
from incrowd.spec.queries import Axis, Count

_MAX_VALUE = 20
_LABEL_FORMATS = ("{}+", ">{}", ">={}", "{} or more")
# The noise that is small enough, as a share of the missing values and of all values.
_MISSING_NOISE, _TOTAL_NOISE = 1 / 12, 1 / 1000
_MIN_LOG_RATIO = 7  # noise exceeds it for about 1 in 1,000 columns at worst
_MIN_SIGNAL_TO_NOISE = 2  # with less, a test could find nothing


def read_closed_number(name: str, column_format: ColumnFormat) -> Expr:
    """The column's number, but missing for a small open-ended level."""
    value = number(name, column_format)
    return where((form(name) <= FORMS.index("code")) * (value <= _MAX_VALUE), np.nan, value)


def find_open_ended_levels(
    session: Session,
    encodings: Mapping[str, Encoding],
    margins: Mapping[str, OneWayMarginal],
    rho: float,
) -> dict[str, tuple[Categories, OneWayMarginal]]:
    """The integer columns that have such a level, recoded as categories. Spends at most `rho`."""
    suspects = [c for c in encodings.values() if isinstance(c, Bins) and _is_suspect(c)]
    tests = []
    for bins in suspects:
        counts = margins[bins.name].counts.clip(1)
        stddev = min(counts[-1] * _MISSING_NOISE, counts.sum() * _TOTAL_NOISE)
        share = min(rho / len(suspects), 0.5 / stddev**2)
        if share >= 0.5 * (_MIN_SIGNAL_TO_NOISE / counts[-1]) ** 2:
            top = int(bins.bounds[1])
            labels = [
                label_format.format(top + n) for n in range(3) for label_format in _LABEL_FORMATS
            ]
            tests.append((bins, labels, share))
    requests = [(_make_query(bins.name, labels), share) for bins, labels, share in tests]
    recoded = {}
    for (bins, labels, _), answer in zip(
        tests, session.measure(requests, "single columns"), strict=True
    ):
        margin, index = margins[bins.name], int(np.argmax(answer.values[:-1]))
        count, other_count = answer.values[[index, -1]]
        # That all of the histogram's missing values have this label, against that none has.
        log_ratio = (count - other_count) * margin.counts[-1] / answer.sigma**2
        if is_significant(count, answer.sigma) or log_ratio > _MIN_LOG_RATIO:
            recoded[bins.name] = _recode(
                bins, margin, labels[index], Measurement(count, answer.sigma)
            )
    return recoded


def _make_query(name: str, labels: list[str]) -> Count:
    """Counts each label, and then every other cell that is no number."""
    is_unread = call("is_missing", read_closed_number(name, ColumnFormat("integer")))
    code = where(is_unread, level(name, labels).fill(len(labels)), -1)
    return Count((Axis(code, len(labels) + 1),))


def _is_suspect(bins: Bins) -> bool:
    if bins.column_format.kind != "integer" or not (bins.has_missing and bins.levels):
        return False
    low, high = bins.bounds
    return bins.column_format.step == 1 and 0 <= low < high <= _MAX_VALUE


def _recode(
    bins: Bins, margin: OneWayMarginal, label: str, count: Measurement
) -> tuple[Categories, OneWayMarginal]:
    values, counts, variances = [], [], []
    level_shares = np.bincount(bins.levels, bins.shares)
    for low, high, share, index in zip(
        bins.lows, bins.highs, bins.shares, bins.levels, strict=True
    ):
        fraction = share / level_shares[index] / (high - low + 1)
        for value in range(int(low), int(high) + 1):
            values.append(str(value))
            counts.append(margin.counts[index] * fraction)
            variances.append(margin.variances[index])
    missing, variance = margin.counts[-1] - count.values, margin.variances[-1] + count.sigma**2
    has_missing = bool(is_significant(missing, variance**0.5, PROBABLE_Z))
    counts += [count.values, missing] if has_missing else [margin.counts[-1]]
    variances += [count.sigma**2, variance] if has_missing else [margin.variances[-1]]
    encoding = Categories(bins.name, ColumnFormat("category"), (*values, label), False, has_missing)
    return encoding, OneWayMarginal(np.array(counts), np.array(variances))
