"""Results that later scans may need again, within a memory limit."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

# Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise the kernel
# has to clear fresh pages for every temporary array, which takes a quarter of a large job's time.
np.empty(30 << 20, np.uint8)


class _Entry(NamedTuple):
    value: Any
    size: int  # in bytes
    inner: Cache | None  # a view has a cache of its own


class Cache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}  # the most recently used comes last

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if (entry := self._entries.pop(key, None)) is None:
            value = compute()
            inner = getattr(value, "__dict__", {}).get("memory")
            entry = _Entry(value, estimate_size(value), inner if isinstance(inner, Cache) else None)
        self._entries[key] = entry
        return entry.value

    def latest[T](self, key: Hashable, compute: Callable[[], T], outlives_scan: bool = True) -> T:
        """As `get_or_compute`, for a step of a search: it replaces the last key of its type."""
        if key not in self._entries:
            self._entries = {k: v for k, v in self._entries.items() if type(k) is not type(key)}
        value = self.get_or_compute(key, compute)
        if not outlives_scan:  # so the next partition reuses its memory, which is quicker
            self._entries[key] = _Entry(value, sys.maxsize, None)
        return value

    def trim(self, free_bytes: int) -> int:
        """Keep what fits in `free_bytes`, the most recently used first. Returns what is left."""
        for key, (_, size, inner) in reversed(list(self._entries.items())):
            if size > free_bytes:
                del self._entries[key]
            else:
                free_bytes = inner.trim(free_bytes - size) if inner else free_bytes - size
        return free_bytes


def estimate_size(value: Any) -> int:
    """The approximate size of a value's arrays, in bytes."""
    if isinstance(value, pl.Series):
        return int(value.estimated_size()) + 16 * len(value) * (value.dtype == pl.String)
    if isinstance(value, pl.DataFrame | tuple | list):
        return sum(map(estimate_size, value))
    if (size := getattr(value, "nbytes", None)) is not None:
        return int(size)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(estimate_size, parts.values()))
