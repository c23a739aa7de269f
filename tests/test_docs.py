"""Every example in the manual runs: each page's blocks in order, in an empty directory."""

import re
import subprocess
from pathlib import Path

import pytest
from support.cli import run_command
from support.noise import seeded

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(incrowd .*)\n", re.MULTILINE)


def run_shell(script):
    """Commands of ours run in this process, which saves their start-up; the shell has the rest."""
    for place, part in enumerate(COMMAND.split(re.sub(r"\\\n\s*", " ", script))):
        if place % 2:
            run_command(part.removeprefix("incrowd"))
        elif part.strip():
            subprocess.run(["bash", "-euc", part], check=True)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("incrowd.synthesis.gan.schedule.ROUNDS", 20)
    names = {}
    with seeded():
        for language, code in BLOCK.findall(page.read_text()):
            run_shell(code) if language == "bash" else exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
