"""What the benchmarks share: the public data, the scorer, peers' environments and timers."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("INCROWD_SHARED", ROOT.parent / "shared"))
DATA = SHARED / "data"
ONE_CORE = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "NUMBA_NUM_THREADS"), "1"
)

# Trial runs must not be charged to the user's own ledger.
_SCRATCH = tempfile.TemporaryDirectory()
os.environ["INCROWD_LEDGER"] = str(Path(_SCRATCH.name) / "ledger.sqlite")


def load_shared(name):
    """A module of the shared directory."""
    spec = importlib.util.spec_from_file_location(f"shared_{name}", SHARED / f"{name}.py")
    module = sys.modules[f"shared_{name}"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def yardstick():
    """The independent scorer, as a module."""
    return sys.modules.setdefault("yardstick", load_shared("yardstick"))


def peer_python(name, *requirements):
    """The interpreter of an environment of the peer's own, which is made on first use."""
    home = ROOT / ".peers" / name
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
        (home / "ready").touch()
    return python


def timed(function, *args, **keywords):
    """A call's result and its wall-clock seconds."""
    start = time.perf_counter()
    return function(*args, **keywords), time.perf_counter() - start


# A child inherits its parent's peak memory, so a small process in between starts the command.
_METER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def measure_process(arguments, env=None):
    """Run Python; return its wall-clock seconds, CPU seconds and peak megabytes."""
    line = [sys.executable, "-c", _METER, sys.executable, *map(str, arguments)]
    return tuple(map(float, subprocess.check_output(line, env=os.environ | (env or {})).split()))


def command(*arguments, env=None):
    """Run `incrowd` as a process; return its wall-clock seconds and peak megabytes."""
    seconds, _, megabytes = measure_process(["-m", "incrowd", *arguments], env)
    return seconds, megabytes


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        shown = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(f"| {' | '.join(shown)} |", flush=True)
    print()
