"""Termination signals that unwind the stack, so that cleanup code runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM, SIGHUP and SIGQUIT as Ctrl-C, unless the caller handles or ignores them."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in signal.Signals
        if is_main
        and number.name in ("SIGTERM", "SIGHUP", "SIGQUIT")
        and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
