import math
import subprocess
import sys

import numpy as np
import pytest

from incrowd.blocks import (
    Bullets,
    Heading,
    TextTable,
    format_value,
    render_html,
    render_markdown,
    render_text,
)

TABLE = TextTable(["name", "count", "mean"], [["a", 12345, 0.012345], ["bb", 7, None]])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1234567.8, "1,234,568"),
        (np.int64(1234), "1,234"),
        (0.0123456, "0.01235"),
        (3.0, "3"),
        (-0.0, "0"),
        (1e20, "1e+20"),
        (-math.inf, "-inf"),
        (math.nan, "–"),
        (None, "–"),
        (True, "True"),
    ],
)
def test_format_value(value, expected):
    assert format_value(value) == expected


def test_every_format_shows_same_cells():
    assert render_text([TABLE]).splitlines() == [
        "name   count     mean",
        "a     12,345  0.01235",
        "bb         7",
    ]
    assert render_markdown([TABLE]).splitlines()[2] == "| a | 12,345 | 0.01235 |"
    cells = '<td>a</td><td class="figure">12,345</td><td class="figure">0.01235</td>'
    assert cells in render_html([TABLE])


@pytest.mark.parametrize(
    ("render", "text", "expected"),
    [
        (render_text, "a\x1b[2J", r"a\x1b[2J"),
        (render_html, "<b>&", "&lt;b&gt;&amp;"),
        (render_markdown, "<b>|[a](b) *c*\nd", r"&lt;b>\|[a]\(b) \*c\* d"),
        (render_markdown, "Give `rows=`.", "Give --rows."),
    ],
)
def test_every_block_escapes_text(render, text, expected):
    blocks = [text, Heading(text), Bullets([text]), TextTable([text], [[text]])]
    assert render(blocks).count(expected) == 5


def test_results_import_no_heavy_library():
    code = "import sys, incrowd.commands.results; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "incrowd.blocks" in modules
    assert not {"altair", "jinja2", "sklearn"} & set(modules)
