"""Typed frames as numbers, by encodings fitted to one frame and applied to others."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.spec.values import find_most_common, is_ordered, to_floats

_MAX_MAGNITUDE = 1e100  # so that squares do not overflow


def to_numbers(column: pl.Series) -> Floats:
    """An ordered or boolean column as floats: dates in seconds, and NaN where missing."""
    numbers = to_floats(column)
    return np.where(np.isfinite(numbers), numbers.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), np.nan)


def drop_nans(numbers: Floats) -> Floats:
    return numbers[~np.isnan(numbers)]


def encode_levels(column: pl.Series, levels: Sequence[str]) -> Ints:
    """Each value's index in `levels`; any other is len(levels), and missing is one more."""
    text = column.cast(pl.String)
    codes = text.cast(pl.Enum(levels), strict=False).to_physical().cast(pl.Int64)
    return codes.fill_null(len(levels)).to_numpy() + text.is_null().to_numpy()


class FeatureEncoder:
    """Standardised numbers and one-hot common categories, with an indicator if any is missing."""

    def __init__(self, real: pl.DataFrame) -> None:
        self.columns, self._encoders = real.columns, [_fit_encoder(column) for column in real]
        widths = [block.shape[1] for block in self._encode_columns(real.head(1))]
        self.source_indices = np.repeat(np.arange(real.width), widths)  # each feature's column

    def transform(self, frame: pl.DataFrame) -> Floats:
        """Finite float32 features, a row for each row."""
        blocks = self._encode_columns(frame)
        return np.hstack([np.empty((frame.height, 0)), *blocks], dtype=np.float32)

    def _encode_columns(self, frame: pl.DataFrame) -> list[Floats]:
        return [encode(frame[n]) for n, encode in zip(self.columns, self._encoders, strict=True)]


def _fit_encoder(real: pl.Series) -> Callable[[pl.Series], Floats]:
    if not is_ordered(real):
        levels = find_most_common(real)
        codes = [*range(len(levels)), *[len(levels) + 1] * real.has_nulls()]
        return lambda column: (encode_levels(column, levels)[:, None] == codes).astype(np.float32)
    observed = drop_nans(to_numbers(real))
    mean, scale = (observed.mean(), observed.std() or 1.0) if len(observed) else (0.0, 1.0)

    def standardize(column: pl.Series) -> Floats:
        scaled = ((to_numbers(column) - mean) / scale).clip(-1e6, 1e6)
        indicators = [np.isnan(scaled)] if len(observed) < len(real) else []
        return np.column_stack([np.nan_to_num(scaled), *indicators])

    return standardize
