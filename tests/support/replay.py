"""Record and replay: run a job, then give a neighbouring table the same noisy answers.

If rows reach the output only through those answers, the two runs cannot differ. And each pair
of exact answers must be close enough that the noise which hid them is worth what was charged.
"""

import dataclasses
import hashlib
import io
import os
import tempfile
import warnings
from collections import deque
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from datetime import date
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from scipy.stats import norm

from incrowd import UserError, progress
from incrowd.core.budget import Budget
from incrowd.core.session import PrivateSession
from incrowd.release import signoff
from support.noise import SeededNoise, using_noise

TOLERANCE = 1 + 1e-9


class Leak(AssertionError):
    pass


def assert_private(job, table, *neighbours, seed=0):
    """`job(table)` runs a whole job and returns everything that it released.

    Use `released(result, directory)` for that. Returns what the recorded run released.
    """
    recorder = _Recorder(seed)
    recorded = _observe(job, table, recorder)
    for neighbour in neighbours:
        replayed = _observe(job, neighbour, _Replayer(recorder.tape))
        for part in recorded:
            if recorded[part] != replayed[part]:
                raise Leak(f"the {part} differ: {recorded[part]!r:.600} / {replayed[part]!r:.600}")
    return recorded["outputs"]


def released(result, directory=None):
    """A result as its user sees it, and the bytes of each file in `directory`."""
    files = (
        sorted(path for path in Path(directory).rglob("*") if path.is_file()) if directory else []
    )
    displayed = {"text": repr(result), "html": result._repr_html_(), "json": repr(result.to_dict())}
    return displayed | {path.name: path.read_bytes() for path in files}


def hostile_neighbours(frame, person=None, rows=3000):
    """`frame`, as text, plus one person who tries to stand out; one table for each way."""
    frame = frame.cast(pl.String)
    cells = ["Zebulon Q. Unique", "1e308", "-inf", None, "0.123456789", "31/12/9999", "x" * 5000]
    typical = frame.head(1)
    people = [
        typical.select(pl.lit(cell, pl.String).alias(c) for c in frame.columns) for cell in cells
    ]
    if person is None:
        return [pl.concat([hostile, frame]) for hostile in people]
    shuffled = frame.select(pl.all().sample(rows, with_replacement=True, seed=0))
    many = [shuffled, pl.concat([typical] * rows), pl.concat(people * 20)]
    named = [
        hostile.with_columns(pl.lit("987654321").alias(person)) for hostile in [*people[:3], *many]
    ]
    return [pl.concat([hostile, frame]) for hostile in named]


def _observe(job, table, noise):
    requests, messages, console = [], [], io.StringIO()

    def watch(owner, name, callback):
        original = getattr(owner, name)

        def wrapper(self, *args, **keywords):
            if not any(getattr(self, "_noise", self) is other for other in holdout_objects):
                callback(*args, **keywords)
            return original(self, *args, **keywords)

        return mock.patch.object(owner, name, wrapper)

    def initialize_session(session, backend, budget, source):
        if source is not noise:  # a holdout validation, which only the internal report may show
            holdout_objects.extend((source, budget))
        original_init(session, backend, budget, source)

    def record_request(*args, **keywords):
        requests.append(_digest((args, keywords), memo))

    memo, holdout_objects, original_init = {}, [], PrivateSession.__init__
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(PrivateSession, "__init__", initialize_session))
        for name in ("measure", "keys", "select", "gradients"):
            stack.enter_context(watch(PrivateSession, name, record_request))
        stack.enter_context(watch(Budget, "spend", noise.pending_charges.extend))
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(
            mock.patch.dict(os.environ, INCROWD_LEDGER=f"{directory}/ledger.sqlite")
        )
        stack.enter_context(mock.patch.object(signoff, "get_issue_date", lambda: date(2027, 1, 1)))
        stack.enter_context(using_noise(noise))
        stack.enter_context(progress.listen_to_progress(messages.append))
        stack.enter_context(redirect_stdout(console))
        stack.enter_context(redirect_stderr(console))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", RuntimeWarning)
        try:
            outputs = job(table)
        except UserError as error:
            outputs = f"refused: {error}"
    messages += [
        console.getvalue(),
        *(str(w.message) for w in caught if w.category is RuntimeWarning),
    ]
    return {"requests": requests, "messages": messages, "outputs": outputs}


def _digest(value, memo):
    if dataclasses.is_dataclass(value):
        if id(value) not in memo:
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
            memo[id(value)] = value, _digest([type(value).__name__, *parts], memo)
        return memo[id(value)][1]
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else value
        value = [_digest(part, memo) for part in parts]
    elif isinstance(value, np.ndarray):
        value = value.tobytes()
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


class _Tape:
    """Pairs each draw of noise with the charge that paid for it."""

    def __init__(self):
        self.pending_charges = deque()

    def gaussian(self, exact, scale):
        return self._draw("gaussian", exact, scale)

    def survivors(self, exact, scale, threshold):
        return self._draw("survivors", exact, scale, threshold)

    def best(self, scores, scale):
        return self._draw("best", scores, scale)

    def seed(self):
        return self._answer("seed", None, (), None)

    def _draw(self, kind, exact, *settings):
        while (
            self.pending_charges and self.pending_charges[0].curve is not None
        ):  # DP-SGD draws its own noise
            self.pending_charges.popleft()
        if not self.pending_charges:
            raise Leak("an answer was not charged for")
        return self._answer(kind, exact, settings, self.pending_charges.popleft())


class _Recorder(_Tape):
    def __init__(self, seed):
        super().__init__()
        self.tape, self._noise = [], SeededNoise(seed)

    def _answer(self, kind, exact, settings, charge):
        answer = getattr(self._noise, kind)(*(() if exact is None else (exact, *settings)))
        self.tape.append((kind, exact, settings, answer))
        return answer


class _Replayer(_Tape):
    def __init__(self, tape):
        super().__init__()
        self._tape = iter(tape)

    def _answer(self, kind, exact, settings, charge):
        old_kind, before, old_settings, answer = next(self._tape, (None,) * 4)
        if (old_kind, old_settings) != (kind, settings):
            raise Leak(f"the requests differ: {old_kind} {old_settings} / {kind} {settings}")
        if (
            charge
            and (cost := _compute_rho(kind, before, exact, settings, charge))
            > charge.rho * TOLERANCE
        ):
            raise Leak(f"{charge.purpose} cost ρ = {cost:g}, but was charged {charge.rho:g}")
        return answer


def _compute_rho(kind, before, after, settings, charge):
    """What telling these two exact answers apart costs, worked out from first principles."""
    scale = settings[0]
    if kind == "survivors":
        unshared = [(before | after)[key] for key in before.keys() ^ after.keys()]
        if (
            sum(norm.sf(settings[1] - 1 - count, scale=scale) for count in unshared)
            > charge.delta * TOLERANCE
        ):
            raise Leak(f"{charge.purpose} could show one person's key more often than δ")
        shared = before.keys() & after.keys()
        before, after = (np.array([counts[key] for key in shared]) for counts in (before, after))
    if before.shape != after.shape:
        raise Leak(f"the shape of the answer to {charge.purpose} depends on the rows")
    difference = (after - before).astype(float) / scale
    return np.ptp(difference) ** 2 / 8 if kind == "best" else difference @ difference / 2
