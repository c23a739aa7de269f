"""Output that appears whole or not at all, and replaces nothing unless it is told to."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from incrowd.core.ledger_file import get_ledger_path
from incrowd.errors import UserError
from incrowd.release.certificate import CERTIFICATE_FILE, hash_file, is_system_file
from incrowd.release.signoff import SIGNOFF_FILE
from incrowd.signals import interrupt_on_termination

# Every report.html starts with this, which is how `force=True` recognises a report's directory.
PAGE_SIGNATURE = (
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
    "style-src 'unsafe-inline'; img-src data:\">"
)
_REPORT_FILES = {"report.html", "report.json", "summary.csv", "credit.csv", SIGNOFF_FILE}


def validate_output_path(path: Path, force: bool, inputs: Iterable[object] = ()) -> None:
    """Refuse an output file now, before the work and the privacy that it would cost."""
    if path.is_dir():
        raise UserError(f"{path} already exists, and is a directory. Name a file.")
    _check_replaceable(path, force, inputs)


def validate_output_directory(path: Path, force: bool, inputs: Iterable[object] = ()) -> None:
    """As `validate_output_path`, for a directory. It may hold only files that incrowd wrote."""
    _check_replaceable(path, True, inputs)
    with _translate_write_errors(path):
        if path.exists() and (foreign := _find_foreign_files(path)):
            raise UserError(
                f"{path} already exists, and incrowd did not write {foreign[0].name!r} as it "
                "stands there, so even `force=True` will not replace it. Choose another name."
            )
    _check_replaceable(path, force, ())


@contextmanager
def write_atomically(path: Path, force: bool) -> Iterator[Path]:
    """Yield a path to write a file at, which moves to `path` if the block ends well."""
    with _make_stage(path) as draft, _hide_until_complete(draft):
        yield draft
        _sync_path(draft)
        validate_output_path(path, force)


@contextmanager
def write_directory_atomically(
    path: Path, force: bool, is_internal: bool = False
) -> Iterator[Path]:
    """As `write_atomically`, for a directory. Only its owner can read an internal one."""
    with _make_stage(path) as draft:
        draft.mkdir(0o700 if is_internal else 0o777)
        yield draft
        for file in draft.iterdir():
            _sync_path(file)
            if is_internal:
                file.chmod(0o600)
        _sync_path(draft)
        validate_output_directory(path, force)


def save_report(directory: Path, html: str, data: Mapping[str, Any]) -> None:
    (directory / "report.html").write_text(html, "utf-8")
    (directory / "report.json").write_text(format_json(data), "utf-8")


def format_json(data: Any, ensure_ascii: bool = False) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(_to_json_value(data), indent=2, ensure_ascii=ensure_ascii, default=str) + "\n"


def _to_json_value(data: Any) -> Any:
    if hasattr(data, "tolist"):
        data = data.tolist()
    if isinstance(data, dict):
        return {key: _to_json_value(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_to_json_value(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _check_replaceable(path: Path, force: bool, inputs: Iterable[object]) -> None:
    if get_ledger_path().resolve().is_relative_to(path.resolve()):
        raise UserError(f"Writing {path} would destroy the ledger. Choose another name.")
    if path.exists() or path.is_symlink():
        files = (Path(source).resolve() for source in inputs if isinstance(source, str | Path))
        if any(file.is_relative_to(path.resolve()) for file in files):
            raise UserError(f"{path} already exists, and replacing it would destroy the input.")
        if not force:
            raise UserError(f"{path} already exists. Choose another name, or use `force=True`.")
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    with _translate_write_errors(path):
        tempfile.TemporaryFile(dir=nearest).close()


def _find_foreign_files(directory: Path) -> list[Path]:
    """The entries that are not an unchanged release's or a report's."""
    if not directory.is_dir():
        return [directory]
    own: set[str] = set()
    with suppress(OSError), (directory / "report.html").open("rb") as page:
        own = _REPORT_FILES if PAGE_SIGNATURE.encode() in page.read(1024) else own
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        certificate = json.loads((directory / CERTIFICATE_FILE).read_bytes())
        if certificate["made_by"].startswith("incrowd "):
            hashes = certificate["files"]
            listed = (file for file in directory.iterdir() if file.name in hashes)
            own = {CERTIFICATE_FILE, *(f.name for f in listed if hash_file(f) == hashes[f.name])}
    entries = sorted(entry for entry in directory.iterdir() if not is_system_file(entry))
    return [entry for entry in entries if entry.name not in own or not entry.is_file()]


@contextmanager
def _make_stage(path: Path) -> Iterator[Path]:
    """Yield a path in a private directory, and rename it to `path` if the block ends well."""
    with _translate_write_errors(path), interrupt_on_termination():
        path.parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".incrowd-", dir=path.parent))
        draft, old = stage / "new" / path.name, stage / "old"
        try:
            draft.parent.mkdir()
            yield draft
            if path.is_dir():
                path.rename(old)
            draft.replace(path)
            _sync_path(path.parent)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def _hide_until_complete(draft: Path) -> Iterator[None]:
    """On Linux, back `draft` by an unnamed file, so that SIGKILL leaves no rows behind."""
    with ExitStack() as stack:
        with suppress(OSError, AttributeError):  # not every system has unnamed files
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            unnamed = os.open(draft.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            stack.callback(os.close, unnamed)
            draft.symlink_to(f"/proc/self/fd/{unnamed}")
        yield
        if draft.is_symlink():
            draft.unlink()
            os.link(str(unnamed), draft, src_dir_fd=descriptors)


def _sync_path(path: Path) -> None:
    """Flush to the device; some systems cannot open or sync a directory."""
    with suppress(*[OSError] * path.is_dir()):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
