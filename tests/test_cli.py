import inspect
import json
import re
import subprocess
import sys
import time
from typing import get_args

import pytest
from support.cli import run_command

import incrowd
from incrowd.commands.signatures import read_signature
from incrowd.terminal import spell_flags


def run(*arguments, cwd=None):
    line = [sys.executable, "-m", "incrowd", *arguments]
    return subprocess.run(line, capture_output=True, text=True, cwd=cwd, check=False)


def test_help_lists_every_job_and_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "incrowd", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in incrowd.COMMANDS)
    assert not any(name in done.stderr for name in ("numpy", "polars", "opendp"))


@pytest.mark.parametrize("name", incrowd.COMMANDS)
def test_flags_and_help_cover_every_parameter(name):
    function, expected = getattr(incrowd, name), set()
    for parameter in inspect.signature(function).parameters.values():
        is_unpacked = parameter.kind is parameter.VAR_KEYWORD
        expected |= (
            {*get_args(parameter.annotation)[0].__annotations__}
            if is_unpacked
            else {parameter.name}
        )
    assert {parameter.name for parameter in read_signature(name).parameters} == expected
    assert set(re.findall(r"(?m)^    (\w+): \S", function.__doc__)) == expected


def test_message_names_parameters_in_python_and_flags_in_command():
    message = "Give `person='a b'`, `dry_run=True`, `report=False`, `method='gan'` or `rows=`."
    assert (
        spell_flags(message)
        == "Give --person 'a b', --dry-run, --no-report, --method gan or --rows."
    )


def test_encoding_option_reaches_reader(tmp_path):
    (tmp_path / "in.csv").write_text("town\n" + "Αθήνα\n" * 900, "cp1253")
    for line in ("schema", "summarize --by town --epsilon 9 --one-row-per-person"):
        assert "Αθήνα" in run_command(
            [*line.split(), str(tmp_path / "in.csv"), "--encoding", "cp1253"]
        )


def test_repeated_option_is_refused():
    done = run("share", "in.csv", "--epsilon", "1", "--out", "out", "--drop", "a", "--drop=b")
    assert (done.returncode, "Give --drop once" in done.stderr) == (2, True)


def test_terminated_command_removes_staging_directory(tmp_path):
    line = ["-m", "incrowd", "simulate", "customers", "--people", "900000000", "--out", "big.csv"]
    with subprocess.Popen([sys.executable, *line], cwd=tmp_path) as process:
        while process.poll() is None and not list(tmp_path.rglob("big.csv")):
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])


def test_stdout_is_only_json_and_user_error_exits_2_without_traceback(tmp_path):
    incrowd.simulate("customers", tmp_path / "in.csv", people=3000, seed=0)
    share = ["share", "in.csv", "--epsilon", "2", "--keep", "age", "--out", "out", "--no-report"]
    assert json.loads(run(*share, "--json", cwd=tmp_path).stdout)["epsilon"] == 2
    again = run(*share, cwd=tmp_path)
    assert (again.returncode, again.stdout) == (2, "")
    assert again.stderr == "incrowd: out already exists. Choose another name, or use --force.\n"
