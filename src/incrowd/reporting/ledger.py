"""The page of privacy spent against each data set's cap, over time."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import altair as alt

from incrowd.blocks import Block
from incrowd.reporting import charts
from incrowd.reporting.document import Section, join_blocks, render_page, render_tiles

MAX_POINTS = 200  # of the total in one chart

_SPENT, _CAP = "Total ε", "Cap"

type History = Sequence[tuple[str, float | None]]  # ISO times, each with an ε


def build_dataset_section(
    total: Mapping[str, Any], spent: History, caps: History, tables: Sequence[Block]
) -> Section:
    """A cap of None in `caps` is one that was removed."""
    tiles = {
        "total ε": total["epsilon"],
        "at δ": f"{total['delta']:.3g}",
        "cap on ε": "none" if total["cap"] is None else total["cap"],
        "jobs": total["jobs"],
    }
    series = {_SPENT: [*((time, 0) for time, _ in spent[:1]), *spent], _CAP: caps}
    chart = charts.plot_series(
        {name: _extend_to_present(history) for name, history in series.items() if history},
        charts.encode_ordered_x(is_temporal=True, format="%Y-%m-%d %H:%M", tickCount=5),
        alt.Y("y:Q", title="ε"),
    ).mark_line(interpolate="step-after", point=True, invalid="break-paths-show-domains")
    figure = charts.render_figure(
        chart.properties(width=charts.FULL),
        "Times are UTC. By Rényi accounting, the total grows more slowly than the sum of ε.",
    )
    legend = charts.render_legend([name for name, history in series.items() if history])
    return Section(total["name"], join_blocks(render_tiles(tiles), legend, figure, *tables))


def render_ledger_page(sections: Sequence[Section]) -> str:
    empty = Section("Data sets", join_blocks("Nothing has been spent, and no cap is set."))
    title = f"Privacy spent, as of {datetime.now(UTC):%Y-%m-%d}"
    return render_page(title, sections or [empty], internal=False)


def _extend_to_present(history: History) -> list[tuple[float, float | None]]:
    """Points whose x is in milliseconds since 1970."""
    points = [(datetime.fromisoformat(time), epsilon) for time, epsilon in history]
    points.append((max(datetime.now(UTC), points[-1][0]), points[-1][1]))
    return [(time.timestamp() * 1000, epsilon) for time, epsilon in points]
