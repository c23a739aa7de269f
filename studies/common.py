"""What the studies share: their options, their charts and their tables."""

import argparse
import os
import tempfile
from pathlib import Path

from incrowd.blocks import TextTable, render_markdown
from incrowd.reporting.charts import render_svg

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("INCROWD_SHARED", ROOT.parent / "shared")) / "data"


def run_study(study, arguments=None):
    """Call `study(quick, output_directory)` from the command line, with a temporary ledger."""
    parser = argparse.ArgumentParser(description=study.__doc__)
    parser.add_argument("--quick", action="store_true", help="a small run, to check the script")
    parser.add_argument("--out", type=Path, help="the directory for charts (default: docs/figures)")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["INCROWD_LEDGER"] = str(Path(temporary) / "ledger.sqlite")
        # A quick run must not replace the manual's charts.
        default = Path(temporary) if options.quick else ROOT / "docs" / "figures"
        output_directory = options.out or default
        output_directory.mkdir(parents=True, exist_ok=True)
        study(options.quick, output_directory)


def save_chart(chart, path):
    """Write an Altair chart as SVG, on white so that it also reads on a dark page."""
    path.write_text(str(render_svg(chart.properties(background="white"))), "utf-8")


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table."""
    print(render_markdown([TextTable.from_records(rows)]), end="\n\n", flush=True)
