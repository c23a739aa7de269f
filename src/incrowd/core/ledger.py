"""The record of privacy spent on each data set. It holds nothing about any person."""

import hashlib
import math
import re
import sqlite3
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.accounting import (
    ORDERS,
    compute_conversion_cost,
    compute_epsilon,
)
from incrowd.core.budget import KEY_DELTA_FRACTION, Budget, Charge
from incrowd.core.ledger_file import get_ledger_path, insert_row, transaction, update_job
from incrowd.errors import UserError

MAX_NAME_LENGTH = 200
_FLOAT_TOLERANCE = 1 + 1e-12  # a job of exactly the cap's size must fit


@dataclass(frozen=True)
class Cap:
    """A Rényi filter, as `Budget` is: the order and the split of δ are fixed when it is set.

    So it holds even when each job is chosen in the light of earlier results.
    """

    epsilon: float
    delta: float
    key_delta: float  # the part of δ for all partition selections, past and future
    renyi_order: float
    unit: str | None  # None leaves it to the first job
    person: str | None


@dataclass(frozen=True, eq=False)
class DatasetAccount:
    name: str
    cap: Cap | None
    jobs: int
    curve: Floats  # the sum of the jobs' Rényi curves
    key_delta: float  # the sum of their additive δs
    largest_delta: float
    units: tuple[str, ...]  # in order of first use, as are the columns in `persons`
    persons: tuple[str, ...]

    @classmethod
    def make_empty(cls) -> DatasetAccount:
        return cls("", None, 0, np.zeros(len(ORDERS)), 0.0, 0.0, (), ())

    @property
    def delta(self) -> float:
        """The δ at which the total is stated."""
        if self.cap:
            return self.cap.delta
        return _round_significant(max(self.largest_delta, self._conversion_delta + self.key_delta))

    @property
    def epsilon(self) -> float:
        return (
            _round_significant(compute_epsilon(self.curve, self._conversion_delta))
            if self.jobs
            else 0.0
        )

    @property
    def unit(self) -> str | None:
        if len(self.units) > 1 or len(self.persons) > 1:
            return "mixed"
        return next(iter(self.units), self.cap.unit if self.cap else None)

    @property
    def _conversion_delta(self) -> float:
        if self.cap:
            return self.cap.delta - self.cap.key_delta
        return self.largest_delta - KEY_DELTA_FRACTION * self.largest_delta

    def total(self) -> dict[str, Any]:
        cap = self.cap.epsilon if self.cap else None
        spent = {"epsilon": self.epsilon, "delta": self.delta}
        return {"name": self.name, **spent, "cap": cap, "unit": self.unit, "jobs": self.jobs}

    def make_cap(self, epsilon: float, delta: float, unit: str | None, person: str | None) -> Cap:
        """A cap on past and future jobs together, at the order that leaves the largest ρ."""
        key_delta = Budget(epsilon, delta).key_delta
        if self.key_delta >= delta:
            raise UserError(
                f"Earlier jobs on {self.name!r} have used δ = {self.key_delta:.3g}, so a cap's "
                "`delta=` must be larger than that."
            )
        key_delta = max(key_delta, self.key_delta + 0.1 * (delta - self.key_delta))
        remaining = (epsilon - compute_conversion_cost(delta - key_delta) - self.curve) / ORDERS
        return Cap(epsilon, delta, key_delta, float(ORDERS[np.argmax(remaining)]), unit, person)

    def allocate_key_delta(self, budget: Budget) -> float:
        """Under a cap, a job gets a falling share of the δ that is left, so it never runs out."""
        if not self.cap:
            return budget.key_delta
        return min(budget.key_delta, (self.cap.key_delta - self.key_delta) / (self.jobs + 2))

    def validate_unit(self, unit: str, person: str | None) -> None:
        if not self.cap:
            return
        fixed_unit = self.cap.unit or (*self.units, unit)[0]
        fixed_person = self.cap.person or (*self.persons, person)[0]
        # A job for persons also protects those with a single row, which is all that a row cap does.
        if fixed_unit == "person" and (unit != "person" or person not in (None, fixed_person)):
            raise UserError(
                f"The cap on {self.name!r} counts privacy for each person, and this job has "
                f"another unit. Give `person={fixed_person or 'COL'}` or "
                "`one_row_per_person=True`, or have the cap changed."
            )

    def validate_charge(self, budget: Budget, curve: Floats) -> None:
        """Raise if a job with this Rényi curve would take the data set past its cap."""
        if not self.cap:
            return
        if curve[np.searchsorted(ORDERS, self.cap.renyi_order)] <= self._compute_remainder():
            return
        max_epsilon = self.compute_max_epsilon(budget.delta)
        hint = (
            f"The largest that fits is ε = {max_epsilon:g}. Lower `epsilon=`, or have"
            if max_epsilon
            else "Have"
        )
        raise UserError(
            f"A job at ε = {budget.epsilon:g}, δ = {budget.delta:g} would take {self.name!r} past "
            f"its cap of ε = {self.cap.epsilon:g} at δ = {self.cap.delta:g}; it has spent "
            f"ε = {self.epsilon:.4g}. {hint} the cap raised in the `ledger` command, with `cap=`."
        )

    def compute_max_epsilon(self, delta: float, job_count: int = 1) -> float:
        """The largest ε, to three decimals, at which `job_count` more jobs fit under the cap."""
        assert self.cap is not None
        rho = max(self._compute_remainder(), 0) / self.cap.renyi_order / job_count
        epsilon = compute_epsilon(rho * ORDERS, (1 - KEY_DELTA_FRACTION) * delta)
        return math.floor(epsilon * 1000) / 1000

    def _compute_remainder(self) -> float:
        """The Rényi divergence that the cap still allows, at its order."""
        assert self.cap is not None
        index = np.searchsorted(ORDERS, self.cap.renyi_order)
        limit = self.cap.epsilon - compute_conversion_cost(self._conversion_delta)[index]
        return float(limit * _FLOAT_TOLERANCE - self.curve[index])


def _round_significant(value: float) -> float:
    """Without the last few bits, which are rounding error."""
    return float(f"{value:.10g}")


def make_default_name(columns: Iterable[str]) -> str:
    """A name that survives renaming the file, reordering its columns or changing its format."""
    names = sorted(column.strip().casefold() for column in columns)
    digest = hashlib.sha256(ascii(names).encode()).hexdigest()[:10]
    words = [re.sub(r"[\W_]", "", name)[:12] for name in names]
    return "-".join([*[word for word in words if word][:2], digest])


def validate_dataset_name(name: str) -> str:
    if not (
        isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= MAX_NAME_LENGTH
    ):
        raise UserError(
            f"`dataset=` must be a name of 1 to {MAX_NAME_LENGTH} printable characters."
        )
    return name.strip()


class Ledger:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or get_ledger_path()

    def accounts(self) -> list[DatasetAccount]:
        with transaction(self.path) as db:
            return [_read_account(db, name) for name in _read_names(db)]

    def match_name(self, name: str) -> str:
        with transaction(self.path) as db:
            return _match_name(db, name)

    def jobs(self) -> list[dict[str, Any]]:
        """Every job that spent something, oldest first."""
        return self._fetch_records(
            "SELECT time, dataset, command, state, epsilon, delta, unit, person, folder, "
            "recipient, purpose, certificate FROM jobs ORDER BY id"
        )

    def cap_changes(self) -> list[dict[str, Any]]:
        return self._fetch_records(
            "SELECT time, dataset, epsilon cap, delta, unit, person, reason FROM caps ORDER BY id"
        )

    def compute_running_totals(self, name: str, max_count: int) -> list[tuple[str, float]]:
        """The time and the total ε after evenly spaced jobs of a data set, the last among them."""
        with transaction(self.path) as db:
            jobs, cap = _read_jobs(db, name), _read_cap(db, name)
        counts = range(len(jobs), 0, -(len(jobs) // max_count + 1))[::-1]
        return [(jobs[n - 1][0], _sum_jobs(name, cap, jobs[:n]).epsilon) for n in counts]

    def set_cap(
        self,
        name: str,
        epsilon: float,
        delta: float,
        unit: str | None = None,
        person: str | None = None,
        reason: str | None = None,
    ) -> None:
        with transaction(self.path, write=True) as db:
            name = _match_name(db, name)
            cap = _read_account(db, name).make_cap(epsilon, delta, unit, person)
            insert_row(db, "caps", dataset=name, reason=reason, **asdict(cap))

    def remove_cap(self, name: str, reason: str | None = None) -> None:
        with transaction(self.path, write=True) as db:
            name = _match_name(db, name)
            if not _read_account(db, name).cap:
                raise UserError(f"{name!r} has no cap to remove. `incrowd ledger` lists the caps.")
            insert_row(db, "caps", dataset=name, reason=reason)

    def _fetch_records(self, query: str) -> list[dict[str, Any]]:
        with transaction(self.path) as db:
            rows = db.execute(query)
            names = [column[0] for column in rows.description]
            return [dict(zip(names, row, strict=True)) for row in rows]


class LedgerEntry:
    """One job's row in the ledger, and the budget that it pays for.

    `reserve` puts the whole budget on disk, so a kill at any later moment leaves enough charged.
    The job then runs in a `with` block; one that ends in an error is charged what it spent.
    """

    def __init__(self, epsilon: float, delta: float, ledger: Ledger | None = None) -> None:
        self.budget = Budget(epsilon, delta, self._record_charges)
        self.total: dict[str, Any] | None = None  # the data set's, with this job in it
        self._path = (ledger or Ledger()).path
        self._rho = self.budget.max_rho
        self._id: int | None = None

    def reserve(
        self,
        command: str,
        dataset: str | None,
        columns: Iterable[str],
        unit: str,
        person: str | None,
    ) -> None:
        """Charge the whole budget, or refuse the job if its data set's cap does not allow it."""
        layout, budget = make_default_name(columns), self.budget
        self._is_named = dataset is not None
        with transaction(self._path, write=True) as db:
            self._name = (
                _find_dataset(db, layout)
                if dataset is None
                else _match_name(db, validate_dataset_name(dataset))
            )
            account = _read_account(db, self._name)
            account.validate_unit(unit, person)
            account.validate_charge(budget, self._rho * ORDERS)
            budget.key_delta = account.allocate_key_delta(budget)
            job = {"dataset": self._name, "command": command, "unit": unit, "person": person}
            cost = {"epsilon": budget.epsilon, "delta": budget.delta, "key_delta": budget.key_delta}
            self._id = insert_row(
                db, "jobs", **job, **cost, rho=self._rho, state="unfinished", layout=layout
            )
            self.total = _read_account(db, self._name).total()

    def get_public_total(self) -> dict[str, Any]:
        """`total` for a release. A default name is made of column names, so it is withheld."""
        return {**(self.total or {}), "name": self._name if self._is_named else None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        charges = self.budget.charges
        with transaction(self._path, write=True) as db:
            if error is None:
                update_job(db, self._id, state="done")
            elif charges:
                rho = math.fsum(c.rho for c in charges if c.curve is None)
                key_delta = math.fsum(c.delta for c in charges)
                update_job(db, self._id, state="stopped", rho=rho, key_delta=key_delta)
            else:
                db.execute("DELETE FROM jobs WHERE id = ?", [self._id])

    def record_release(
        self, directory: Path, certificate: bytes, recipient: str | None, purpose: str | None
    ) -> None:
        """Note where the job's output goes, and the hash of its certificate or sign-off sheet."""
        digest = hashlib.sha256(certificate).hexdigest()
        details = {"recipient": recipient, "purpose": purpose, "certificate": digest}
        with transaction(self._path, write=True) as db:
            update_job(db, self._id, folder=str(directory.resolve()), **details)

    def _record_charges(self, new: Sequence[Charge]) -> None:
        """A curve that is not a straight line can exceed the reservation at other orders."""
        if self._id is None or all(charge.curve is None for charge in new):
            return
        nonlinear = [c for c in (*self.budget.charges, *new) if c.curve is not None]
        used = math.fsum(c.rho for c in nonlinear)
        # Never below the line, so that a job counts for the ε that it states.
        curve = np.maximum(np.sum([c.divergences() for c in nonlinear], axis=0), used * ORDERS)
        rho = max(0.0, self._rho - used)
        with transaction(self._path, write=True) as db:
            _read_account(db, self._name, excluded_id=self._id).validate_charge(
                self.budget, rho * ORDERS + curve
            )
            update_job(db, self._id, rho=rho, curve=curve.astype("<f8").tobytes())
            self.total = _read_account(db, self._name).total()


def _read_names(db: sqlite3.Connection) -> list[str]:
    rows = db.execute("SELECT dataset FROM jobs UNION SELECT dataset FROM caps ORDER BY 1")
    return [name for (name,) in rows]


def _read_cap(db: sqlite3.Connection, name: str) -> Cap | None:
    columns = ", ".join(field.name for field in fields(Cap))
    query = f"SELECT {columns} FROM caps WHERE dataset = ? ORDER BY id DESC"
    latest = db.execute(query, [name]).fetchone()
    return Cap(*latest) if latest and latest[0] is not None else None


def _read_account(
    db: sqlite3.Connection, name: str, excluded_id: int | None = None
) -> DatasetAccount:
    return _sum_jobs(name, _read_cap(db, name), _read_jobs(db, name, excluded_id))


def _read_jobs(db: sqlite3.Connection, name: str, excluded_id: int | None = None) -> list[Any]:
    return db.execute(
        "SELECT time, rho, key_delta, delta, curve, unit, person FROM jobs "
        "WHERE dataset = ? AND id IS NOT ? ORDER BY id",
        [name, excluded_id],
    ).fetchall()


def _sum_jobs(name: str, cap: Cap | None, rows: Sequence[Any]) -> DatasetAccount:
    _, rhos, key_deltas, deltas, curves, units, persons = list(zip(*rows, strict=True)) or [()] * 7
    return DatasetAccount(
        name,
        cap,
        jobs=len(rows),
        curve=math.fsum(rhos) * ORDERS + sum(np.frombuffer(c, "<f8") for c in curves if c),
        key_delta=math.fsum(key_deltas),
        largest_delta=max(deltas, default=0.0),
        units=tuple(dict.fromkeys(units)),
        persons=tuple(dict.fromkeys(filter(None, persons))),
    )


def _match_name(db: sqlite3.Connection, name: str) -> str:
    """The known data set that `name` matches, whatever its case, spaces and punctuation."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", text).casefold())

    # Version 1 could hold several variants. A capped one must not be escaped by another.
    matches = [known for known in _read_names(db) if normalize_name(known) == normalize_name(name)]
    return min(matches, key=lambda known: (not _read_cap(db, known), known != name), default=name)


def _find_dataset(db: sqlite3.Connection, layout: str) -> str:
    """The data set for a job that names none. `layout` is its table's default name.

    Under any cap, a guess would let a job escape it, by an earlier run or by a renamed column.
    """
    rows = db.execute("SELECT DISTINCT dataset FROM jobs WHERE layout = ? ORDER BY 1", [layout])
    named = [name for (name,) in rows if name != layout]
    capped = [name for name in _read_names(db) if _read_cap(db, name)]
    candidates = [name for name in (layout, *named) if name in capped] or named
    if len(candidates) == 1:
        return candidates[0]
    if capped:
        raise UserError(
            "The ledger has caps and cannot tell which data set this table's columns belong to, so "
            f"name it with `dataset=`: one that is capped ({', '.join(capped)}) or another."
        )
    return layout
