"""The manual's list of trusted modules, against the import closure of `core/`."""

import re
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "docs/privacy.md").read_text("utf-8").split("## The trusted base")[1]
ROWS = re.findall(r"^\|.*?\| (`.*`) \| ([\d,]+) \|$", SECTION.split("\n## ")[0], re.MULTILINE)


def parse_paths(cell):
    return re.findall(r"`(.*?)`", cell)


def count_lines(cell):
    texts = ((ROOT / "src/incrowd" / path).read_text("utf-8") for path in parse_paths(cell))
    return sum(len(text.splitlines()) for text in texts)


def test_listed_modules_equal_import_closure():
    graph = grimp.build_graph("incrowd", exclude_type_checking_imports=True, cache_dir=None)
    closure = graph.find_descendants("incrowd.core")
    closure |= graph.find_upstream_modules("incrowd.core", as_package=True)
    modules = (module for module in closure if not graph.find_children(module))
    expected = [module.removeprefix("incrowd.").replace(".", "/") + ".py" for module in modules]
    assert sorted(path for cell, _ in ROWS for path in parse_paths(cell)) == sorted(expected)


def test_stated_sizes_are_within_ten_percent():
    actual = [count_lines(cell) for cell, _ in ROWS]
    stated = [size for _, size in ROWS] + re.findall(r"about ([\d,]+) lines", SECTION)
    assert [int(size.replace(",", "")) for size in stated] == pytest.approx(
        [*actual, sum(actual)], rel=0.1
    )
