"""The memory limit, INCROWD_MEMORY, and the sizes that follow from it."""

import os

from incrowd.errors import UserError

DEFAULT_MEMORY = 1024  # MiB for rows and cached results; temporary arrays take more
_CELL_BYTES = 16  # of a text, or of a number and one copy
_FRAME_FRACTION = 0.125  # a few such frames, and their copies, exist at one time
_MIN_FRAME_ROWS = 20_000


def get_memory_limit(fraction: float = 1.0) -> int:
    """A fraction of the bytes that a job may fill with rows."""
    setting = os.environ.get("INCROWD_MEMORY") or str(DEFAULT_MEMORY)
    if not setting.isdecimal() or not int(setting):
        raise UserError(f"INCROWD_MEMORY must be a number of MiB, such as 4096, not {setting!r}.")
    return int(fraction * (int(setting) << 20))


def limit_row_count(row_count: int, width: int) -> int:
    """The rows of `width` columns that fit in a sample or a batch, and at most `row_count`."""
    fitting = get_memory_limit(_FRAME_FRACTION) // (_CELL_BYTES * max(width, 1))
    return min(row_count, max(fitting, _MIN_FRAME_ROWS))
