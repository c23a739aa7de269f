"""The ledger's SQLite file: its stored format, atomic transactions and integrity checks."""

import hashlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from incrowd.errors import UserError

FORMAT_VERSION = 2  # covers accounting.ORDERS too, at which curves are stored
TIMEOUT_SECONDS = 60
_APPLICATION_ID = int.from_bytes(b"crwd")
_TIME = "time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%SZ'))"
_CREATE_STATEMENTS = (
    f"""CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, {_TIME}, dataset TEXT NOT NULL, command TEXT NOT NULL,
        state TEXT NOT NULL, unit TEXT NOT NULL, person TEXT, epsilon REAL NOT NULL,
        delta REAL NOT NULL, rho REAL NOT NULL, key_delta REAL NOT NULL, curve BLOB,
        folder TEXT, recipient TEXT, purpose TEXT, certificate TEXT, layout TEXT)""",
    f"""CREATE TABLE caps (
        id INTEGER PRIMARY KEY AUTOINCREMENT, {_TIME}, dataset TEXT NOT NULL, reason TEXT,
        epsilon REAL, delta REAL, key_delta REAL, renyi_order REAL, unit TEXT, person TEXT)""",
    "CREATE TABLE seal (digest TEXT NOT NULL)",
    "INSERT INTO seal VALUES ('')",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_DIGEST_QUERIES = (
    "SELECT dataset, unit, person, delta, rho, key_delta, curve FROM jobs ORDER BY id",
    "SELECT * FROM caps ORDER BY id",
    "SELECT layout FROM jobs ORDER BY id",  # since version 2
)
_HINT = "It was left untouched. Restore it from a backup, or set INCROWD_LEDGER to another file."


def get_ledger_path() -> Path:
    if configured := os.environ.get("INCROWD_LEDGER"):
        return Path(os.path.expanduser(configured)).absolute()  # noqa: PTH111 - never raises
    import platformdirs

    return platformdirs.user_data_path("incrowd", appauthor=False) / "ledger.sqlite"


@contextmanager
def transaction(path: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """All of the block or none. Writers take turns, and are on disk when the block ends."""
    try:
        if write:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Closing a descriptor of an open ledger would drop this process's locks on it.
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        with closing(_open_database(path, write)) as db:
            yield db
            if write:
                db.execute("UPDATE seal SET digest = ?", [_compute_digest(db)])
                db.execute("COMMIT")
    except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
        raise UserError(f"Cannot use the ledger {path}: {error}. {_HINT}") from error


def insert_row(db: sqlite3.Connection, table: str, **values: object) -> int | None:
    query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
    return db.execute(query, _convert_values(values)).lastrowid


def update_job(db: sqlite3.Connection, job_id: int | None, **values: object) -> None:
    changes = ", ".join(f"{name} = ?" for name in values)
    db.execute(f"UPDATE jobs SET {changes} WHERE id = ?", [*_convert_values(values), job_id])


def _convert_values(values: dict[str, object]) -> list[object]:
    """SQLite would store a NumPy scalar as bytes, and refuses a path's undecodable characters."""
    plain = (value.item() if isinstance(value, np.generic) else value for value in values.values())
    return [v.encode(errors="replace").decode() if isinstance(v, str) else v for v in plain]


def _open_database(path: Path, write: bool) -> sqlite3.Connection:
    if path.exists() and path.stat().st_size == 1:  # SQLite would take it for an empty file
        raise sqlite3.DatabaseError("file is not a database")
    location = path if write or path.exists() else ":memory:"
    db = sqlite3.connect(location, timeout=TIMEOUT_SECONDS, isolation_level=None)
    try:
        db.execute("PRAGMA synchronous = EXTRA")
        db.execute("PRAGMA fullfsync = ON")
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if _fetch_value(db, "SELECT count(*) FROM sqlite_master") or _fetch_value(
            db, "PRAGMA user_version"
        ):
            _validate_database(db, path)
            if write and _fetch_value(db, "PRAGMA user_version") == 1:
                _migrate_version_1(db, path)
            return db
        if not write:  # a reader leaves even an empty file alone
            db.close()
            db = sqlite3.connect(":memory:", isolation_level=None)
        for statement in _CREATE_STATEMENTS:
            db.execute(statement)
        return db
    except BaseException:
        db.close()
        raise


def _validate_database(db: sqlite3.Connection, path: Path) -> None:
    if _fetch_value(db, "PRAGMA application_id") != _APPLICATION_ID:
        raise UserError(f"{path} is a database, but not a ledger of incrowd's. {_HINT}")
    if (version := _fetch_value(db, "PRAGMA user_version")) not in (1, FORMAT_VERSION):
        raise UserError(
            f"The ledger {path} has format version {version}, and this incrowd reads "
            f"{FORMAT_VERSION}. It was left untouched. Upgrade to a newer incrowd."
        )
    # SQLite checks its own structure, but would not notice a changed number or a lost row.
    if _fetch_value(db, "PRAGMA quick_check") != "ok" or _fetch_value(
        db, "SELECT * FROM seal"
    ) != _compute_digest(db):
        raise UserError(f"The ledger {path} is damaged, or was edited by hand. {_HINT}")


def _migrate_version_1(db: sqlite3.Connection, path: Path) -> None:
    """Version 1 did not record a job's columns, and was readable by every user."""
    db.execute("ALTER TABLE jobs ADD COLUMN layout TEXT")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    if stat.S_IMODE(path.stat().st_mode) == 0o644:  # other modes were chosen, to share it
        with suppress(OSError):
            path.chmod(0o600)


def _compute_digest(db: sqlite3.Connection) -> str:
    queries = (
        _DIGEST_QUERIES[:2] if _fetch_value(db, "PRAGMA user_version") == 1 else _DIGEST_QUERIES
    )
    rows = [db.execute(query).fetchall() for query in queries]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def _fetch_value(db: sqlite3.Connection, query: str) -> object:
    return next(db.execute(query), [None])[0]
