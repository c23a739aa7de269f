"""Numba compilation, with a disk cache wherever one can be written."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


@cache  # once a process
def announce_compilation() -> None:
    print("… Compiling for this machine, which only a first run does", file=sys.stderr, flush=True)


class _OptionalCache(FunctionCache):
    is_announced = True

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Without the base class's import of Numba's whole compiler, which takes 0.3 s."""
        rtsys.initialize(target_context)
        with suppress(OSError):
            if (compiled := self._load_overload(sig, target_context)) is not None:
                return compiled
        if self.is_announced:
            announce_compilation()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk must not lose a result that is paid for
            super().save_overload(sig, data)


def jit[F: Callable[..., Any]](
    allocates: bool = True, is_announced: bool = True, **options: Any
) -> Callable[[F], F]:
    """`numba.njit` without the GIL. Its `cache=True` raises where no directory is writable.

    A kernel that `allocates` no array needs no reference counts, and so compiles and runs faster.
    If private rows decide whether a kernel runs, `is_announced` must be False.
    """
    options |= {"nogil": True, "no_cfunc_wrapper": True, "_nrt": allocates}

    def compile_function(function: F) -> F:
        dispatcher = njit(**options)(function)
        with suppress(RuntimeError, OSError):
            dispatcher._cache = _OptionalCache(function)
            dispatcher._cache.is_announced = is_announced
        return dispatcher

    return compile_function
