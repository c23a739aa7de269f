"""Check a release against its certificate."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from incrowd.blocks import Block
from incrowd.commands.options import (
    Argument,
)
from incrowd.commands.results import Result
from incrowd.commands.signatures import command
from incrowd.core.budget import Budget
from incrowd.core.ledger import Ledger
from incrowd.errors import UserError
from incrowd.release.certificate import CERTIFICATE_FILE, FORMAT_VERSION, hash_file, is_system_file

_ROUNDING = 1 + 1e-6


@dataclass(frozen=True, repr=False)
class Verified(Result):
    epsilon: float
    delta: float
    unit: str
    files: list[str]
    dataset: str | None  # None if this ledger did not record the release

    def to_dict(self) -> dict[str, Any]:
        return {"verified": True, **asdict(self)}

    def blocks(self) -> list[Block]:
        return [
            f"All {len(self.files)} files match the certificate, which states ε = "
            f"{self.epsilon:g}, δ = {self.delta:g} for each {self.unit}.",
            f"The ledger recorded this very certificate, under the data set {self.dataset}."
            if self.dataset
            else "This ledger did not record the release, so the certificate is taken on trust.",
        ]


@command
def verify(directory: Argument[str | Path]) -> Verified:
    """Check a release against its certificate.

    The error lists every difference.

    Args:
        directory: A directory that `share` wrote.
    """
    directory = Path(directory)
    try:
        written = (directory / CERTIFICATE_FILE).read_bytes()
        certificate = json.loads(written)
        if (version := certificate["format_version"]) != FORMAT_VERSION:
            raise UserError(f"it has format version {version!r}, so upgrade incrowd")
        claim = float(certificate["epsilon"]), float(certificate["delta"]), str(certificate["unit"])
        faults = [
            *_find_file_faults(directory, certificate["files"]),
            *_find_budget_faults(certificate),
        ]
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Name a release directory."
        ) from error
    except (
        ValueError,
        ArithmeticError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UserError(
            f"{directory / CERTIFICATE_FILE} is not a sound certificate: {cause}."
        ) from error

    jobs, digest = Ledger().jobs(), hashlib.sha256(written).hexdigest()
    dataset = next((job["dataset"] for job in jobs if job["certificate"] == digest), None)
    if dataset is None and any(job["folder"] == str(directory.resolve()) for job in jobs):
        faults.append(
            f"{CERTIFICATE_FILE} is not the one that the ledger recorded for this directory"
        )
    if faults:
        raise UserError(
            f"{directory} does not match its certificate: {'; '.join(faults)}. Do not pass it on; "
            "restore the release as it was written."
        )
    return Verified(*claim, sorted(certificate["files"]), dataset)


def _find_file_faults(directory: Path, hashes: Mapping[str, str]) -> Iterator[str]:
    """Only files found in the directory are opened, whatever paths the certificate names."""
    entries = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    found = {
        path.relative_to(directory).as_posix(): path for path in entries if not is_system_file(path)
    }
    for name in sorted((found.keys() | hashes.keys()) - {CERTIFICATE_FILE}):
        if name not in hashes:
            yield f"{name!r} is not in the certificate"
        elif name not in found or not found[name].is_file():
            yield f"{name!r} is missing"
        elif hash_file(found[name]) != hashes[name]:
            yield f"{name!r} has changed"


def _find_budget_faults(certificate: Mapping[str, Any]) -> Iterator[str]:
    allowed = Budget(certificate["epsilon"], certificate["delta"]).rho
    if not math.fsum(charge["rho"] for charge in certificate["budget"]) <= allowed * _ROUNDING:
        yield "the charges that it lists add up to more than its ε allows"
