"""Which cells of the person column identify the same person."""

import polars as pl

from incrowd.io.cells import parse_texts


def normalize_person_keys(cells: pl.Series) -> pl.Series:
    """One key for `7`, `007` and `7.0`, and one for `A@x.com` and `a@x.com`; null for nobody."""
    keys = normalize_keys(cells)
    return keys if keys.dtype.is_integer() else keys.str.to_lowercase()


def normalize_keys(cells: pl.Series) -> pl.Series:
    """One key for `7`, `007` and `7.0`; null for a missing one."""
    if cells.dtype.is_integer():
        return cells
    keys = parse_texts(cells)
    # A replacement is slow, and most keys need none.
    if keys.str.contains(r"^(?:\+|-?0[0-9]|-?[0-9]+[.,])").any():
        keys = keys.str.replace(r"^(?:\+|(-))?0*([0-9]+?)(?:[.,]0*)?$", "${1}${2}")
    return keys.alias(cells.name)
