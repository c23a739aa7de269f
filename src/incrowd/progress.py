"""Word of how far a long job has come. A message may hold only public or noisy facts."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from incrowd.terminal import escape_controls

Listener = Callable[[str], None]
QUIET_SECONDS = 2.0

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report_progress(message: str) -> None:
    if listener := _listener.get():
        listener(message)


@contextmanager
def listen_to_progress(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def show_progress() -> Iterator[None]:
    """Print progress to standard error now and then, so that short jobs stay silent."""
    last = time.monotonic()

    def show(message: str) -> None:
        nonlocal last
        if time.monotonic() - last >= QUIET_SECONDS:
            last = time.monotonic()
            print(f"… {escape_controls(message)}", file=sys.stderr, flush=True)

    with listen_to_progress(_listener.get() or show):
        yield


@contextmanager
def silence_output() -> Iterator[None]:
    """No progress and no warnings: for work on real rows inside a private job."""
    with listen_to_progress(lambda message: None), warnings.catch_warnings(action="ignore"):
        yield
