import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support.noise import seeded

import incrowd

TABLE = incrowd.simulate("customers", people=2000, seed=0).data.select("customer_id", "plan")


def share(out, **options):
    with seeded():
        return incrowd.share(TABLE, out, **{"epsilon": 2, "report": False} | options)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_notes(out):
    (out / "notes.txt").write_text("mine")


def add_subdirectory(out):
    (out / "analysis").mkdir()


def edit_readme(out):
    (out / "README.md").write_text("mine")


@pytest.mark.parametrize("change", [add_notes, add_subdirectory, edit_readme])
def test_force_refuses_release_with_foreign_file(tmp_path, change):
    share(tmp_path / "out")
    change(tmp_path / "out")
    before = read_tree(tmp_path)
    with pytest.raises(incrowd.UserError, match="did not write"):
        share(tmp_path / "out", force=True)
    assert read_tree(tmp_path) == before
    assert incrowd.ledger().datasets[0]["jobs"] == 1


@pytest.mark.parametrize("name", ["report.json", "report.html", "certificate.json", "summary.csv"])
def test_force_refuses_foreign_file_with_familiar_name(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(incrowd.UserError, match="did not write"):
            incrowd.summarize(TABLE, epsilon=1, out=out, force=True)


def test_force_replaces_report_and_never_ledger(tmp_path, monkeypatch):
    for _ in range(2):
        incrowd.summarize(TABLE, epsilon=1, out=tmp_path / "out", force=True)
    with pytest.raises(incrowd.UserError, match="is a directory"):
        (tmp_path / "rows.csv").mkdir()
        incrowd.simulate("customers", tmp_path / "rows.csv", force=True)
    monkeypatch.setenv("INCROWD_LEDGER", str(tmp_path / "new" / "ledger.sqlite"))
    with pytest.raises(incrowd.UserError, match="destroy the ledger"):
        share(tmp_path / "new", force=True)


def test_system_files_are_ignored(tmp_path):
    share(tmp_path / "out")
    (tmp_path / "out" / ".DS_Store").write_bytes(b"\0")
    assert incrowd.verify(tmp_path / "out")
    assert share(tmp_path / "out", force=True)


def test_only_its_owner_can_read_internal_report(tmp_path):
    report = share(tmp_path / "out", report=True).report
    assert [path.stat().st_mode & 0o077 for path in (report, report.parent)] == [0, 0]


def test_release_is_synced_before_its_rename(tmp_path, monkeypatch):
    synced = set()

    def record(descriptor):
        if not (tmp_path / "out").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record)
    share(tmp_path / "out")
    assert synced == {path.stat().st_ino for path in tmp_path.rglob("*")}


def test_sample_refuses_generator_that_differs_from_its_certificate(tmp_path):
    share(tmp_path / "out")
    path = tmp_path / "out" / "generator.json"
    path.write_text(path.read_text().replace("basic", "gold"))
    with pytest.raises(incrowd.UserError, match="does not match"):
        incrowd.sample(tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"epsilon": 3}, "safe to send"),
        ({"epsilon": 5}, "only with care"),
        ({"epsilon": 1e9}, "do not send"),
        ({"delta": 1e-3}, "do not send"),
    ],
)
def test_advice_follows_grade_of_guarantee(tmp_path, options, advice):
    assert advice in repr(share(tmp_path / "out", **options))


def test_delta_that_protects_nobody_is_refused():
    with pytest.raises(incrowd.UserError, match="protects nobody"):
        share(None, delta=0.9)


def test_escape_codes_in_column_name_never_reach_terminal():
    with pytest.raises(incrowd.UserError, match=r"\\x1b\[2J") as error:
        incrowd.summarize(TABLE.rename({"plan": "\x1b[2Jplan"}), by="missing", epsilon=1)
    assert "\x1b" not in str(error.value)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_result_prints_on_cp1252_terminal(tmp_path, flags):
    TABLE.with_columns(plan=TABLE["plan"] + "я").write_csv(tmp_path / "in.csv")
    line = ["-m", "incrowd", "summarize", "in.csv", "--by", "plan", "--epsilon", "3", *flags]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([sys.executable, *line], cwd=tmp_path, env=environment)
    assert rb"basic\u044f" in output
    assert json.loads(output)["epsilon"] == 3 if flags else b"epsilon = 3" in output


@pytest.mark.skipif(sys.platform != "linux", reason="needs unnamed files")
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=["SIGHUP", "SIGKILL"])
def test_signal_removes_partial_output(tmp_path, number):
    code = "import incrowd; incrowd.simulate('customers', 'big.csv', people=900_000_000)"
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not list(tmp_path.rglob("big.csv")):
            time.sleep(0.01)
        process.send_signal(number)
    assert [path for path in tmp_path.rglob("*") if not (path.is_symlink() or path.is_dir())] == []
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == []
