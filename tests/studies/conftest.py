import runpy
from itertools import groupby
from pathlib import Path

import pytest
from support.noise import seeded

STUDIES = Path(__file__).parents[2] / "studies"


@pytest.fixture
def quick_study(tmp_path, monkeypatch, capsys):
    """Run a study's quick mode, with its charts in `tmp_path`, and return its printed tables."""

    def run(script):
        monkeypatch.syspath_prepend(STUDIES)
        monkeypatch.setenv("INCROWD_LEDGER", "")  # the study sets its own; this puts ours back
        monkeypatch.setattr("sys.argv", [script, "--quick", "--out", str(tmp_path)])
        with seeded():
            runpy.run_path(str(STUDIES / script), run_name="__main__")
        blocks = groupby(capsys.readouterr().out.splitlines(), lambda line: line.startswith("|"))
        return [_rows(lines) for is_table, lines in blocks if is_table]

    return run


def _rows(lines):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]
