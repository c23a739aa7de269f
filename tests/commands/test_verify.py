import hashlib
import json
import shutil

import pytest
from support.cli import run_command

import incrowd
from incrowd.core.ledger import LedgerEntry


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def release(tmp_path):
    directory = tmp_path / "release"
    directory.mkdir()
    (directory / "data.csv").write_bytes(b"age\n40\n")
    entry = LedgerEntry(1, 1e-9)
    entry.reserve("share", "crm", [], "row", None)
    certificate = {
        "format_version": 1,
        "epsilon": 1,
        "delta": 1e-9,
        "unit": "row",
        "budget": [{"purpose": "all", "rho": entry.budget.rho}],
        "files": {"data.csv": sha256(b"age\n40\n")},
    }
    (directory / "certificate.json").write_text(json.dumps(certificate))
    with entry:
        entry.record_release(
            directory, (directory / "certificate.json").read_bytes(), "Agency", "Test"
        )
    return directory


def rewrite(directory, **changes):
    path = directory / "certificate.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_valid_release_verifies_after_move(release):
    moved = release.rename(release.with_name("moved"))
    printed = run_command(["verify", str(moved), "--json"])
    assert json.loads(printed)["dataset"] == "crm"
    assert incrowd.ledger(releases=True).releases[0]["recipient"] == "Agency"


def test_recipient_needs_no_ledger(release, ledger_path):
    ledger_path.unlink()
    assert "did not record" in repr(incrowd.verify(release))


@pytest.mark.parametrize(
    ("tamper", "word"),
    [
        (lambda f: (f / "data.csv").write_text("age\n41\n"), "'data.csv' has changed"),
        (lambda f: (f / "data.csv").unlink(), "'data.csv' is missing"),
        (lambda f: (f / "real.csv").touch(), "'real.csv' is not in"),
        (lambda f: (f / "link").symlink_to(f.parent), "'link' is not in"),
        (lambda f: rewrite(f, files={"../x": "0"}), "'../x' is missing"),
        (lambda f: rewrite(f, epsilon=0.9), "more than its ε allows"),
        (lambda f: rewrite(f, unit="person"), "not the one that the ledger recorded"),
        (lambda f: rewrite(f, format_version=2), "upgrade"),
        (lambda f: rewrite(f, files=[]), "not a sound certificate"),
        (lambda f: (f / "certificate.json").write_text("{}"), "lacks 'format_version'"),
        (lambda f: (f / "certificate.json").write_bytes(b"\xff{"), "not a sound certificate"),
        (shutil.rmtree, "Cannot read"),
    ],
)
def test_every_difference_is_named(release, tamper, word):
    tamper(release)
    with pytest.raises(incrowd.UserError, match=word):
        incrowd.verify(release)
