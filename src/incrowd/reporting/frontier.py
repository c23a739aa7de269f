"""The page of `compare`: utility against measured risk, against ε, and against run time."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from incrowd.blocks import TextTable
from incrowd.reporting import charts, document
from incrowd.reporting.document import (
    Section,
    format_bounds,
    format_percent,
    join_blocks,
    render_note,
)

Row = Mapping[str, Any]  # an item of "settings" in report.json
_PLOTTED_FIELDS = ("epsilon", "risk", "risk_low", "risk_high", "score", "tvd2")
_LABEL_WIDTH, _LABEL_HEIGHT = 0.08, 1 / 30  # as fractions of the axes


def render_frontier_page(report: Mapping[str, Any]) -> str:
    """`report` is the content of report.json."""
    rows, score_title = report["settings"], f"{report['score']} for {report['target']}"
    palette = charts.make_palette(row["method"] for row in rows)
    points = [
        {name: row[name] for name in _PLOTTED_FIELDS}
        | {"source": row["method"], "order": index, "label": label}
        for index, (row, label) in enumerate(zip(rows, _choose_labels(rows), strict=True))
    ]
    base = alt.Chart(charts.make_chart_data(points)).encode(charts.encode_color(palette))
    has_epsilon = any(row["epsilon"] is not None for row in rows)
    run_times = ((row["setting"], row["seconds"], palette[row["method"]]) for row in rows)
    figures = join_blocks(
        charts.render_legend(palette),
        _plot_against_risk(base, score_title),
        _plot_against_epsilon(base, score_title) if has_epsilon else None,
        charts.plot_bars(run_times, ".2f", "Run time", "Seconds to protect the table once."),
    )
    sections = [
        Section(
            "Recommendation",
            join_blocks(*report["recommendation"], *map(render_note, report["notes"])),
        ),
        Section("The frontier", figures),
        Section("Every setting", _tabulate_settings(rows, report["score"])),
    ]
    return document.render_page("Privacy against usefulness", sections, internal=True)


def _plot_against_risk(base: alt.Chart, score_title: str) -> str:
    risk = alt.X("risk:Q", title="Measured risk", axis={"format": "%"}).scale(domain=[0, 1])
    base = base.encode(risk, y="score:Q")
    intervals = base.mark_rule(opacity=0.5).encode(x="risk_low:Q", x2="risk_high:Q")
    labels = base.mark_text(align="left", dx=5, dy=-8, fontSize=11).encode(text="label:N")
    chart = _plot_curves(base, "score", score_title) + intervals + labels
    return charts.render_figure(
        chart.properties(width=charts.FULL - 60, height=400),
        "The top left is best. Bars are 95% intervals. An attack shows only a lower bound: a mask "
        "at the left may fall to a better one, while a private method has its ε.",
        "Usefulness against measured risk",
    )


def _plot_against_epsilon(base: alt.Chart, score_title: str) -> str:
    epsilon = alt.X("epsilon:Q", title="ε").scale(type="log", nice=False, padding=20)
    base = base.transform_filter("datum.epsilon !== null").encode(epsilon)
    utility = _plot_curves(base, "score", score_title)
    distortion = _plot_curves(base, "tvd2", "Distance")
    figures = [
        charts.render_figure(utility, "Masks have no ε, so are not here.", "Usefulness against ε"),
        charts.render_figure(distortion, "Over all pairs; 0 is best.", "Distortion against ε"),
    ]
    return document.render_grid(figures)


def _plot_curves(base: alt.Chart, field: str, title: str) -> Any:
    y = alt.Y(f"{field}:Q", title=charts.replace_controls(title)).scale(zero=False, padding=12)
    line = base.mark_line(opacity=0.35).encode(y, order="order:Q")
    return line + base.mark_circle(size=70, opacity=1).encode(y)


def _choose_labels(rows: Sequence[Row]) -> list[str]:
    """Each point's strength, or nothing where that would overlap an earlier label."""
    height = (max(row["score"] for row in rows) - min(row["score"] for row in rows)) * _LABEL_HEIGHT
    labels: list[str] = []
    for row in rows:
        overlaps = any(
            abs(row["risk"] - other["risk"]) < _LABEL_WIDTH
            and abs(row["score"] - other["score"]) <= height
            for other, label in zip(rows, labels, strict=False)
            if label
        )
        labels.append("" if overlaps else row["setting"].partition(" ")[2] or row["method"])
    return labels


def _tabulate_settings(rows: Sequence[Row], score: str) -> str:
    records = [
        {
            "Setting": row["setting"],
            score: f"{row['score']:.3f}",
            "Distance": f"{row['tvd2']:.3f}",
            "Risk": format_percent(row["risk"]),
            "95% interval": format_bounds(row["risk_low"], row["risk_high"], format_percent),
            "Best attack": row["attack"],
            "ε at least": f"{row['epsilon_low']:.2f}",
            "Seconds": f"{row['seconds']:.2f}",
        }
        for row in rows
    ]
    return join_blocks(
        TextTable.from_records(records),
        render_note(
            f"{score} is that of a random forest trained on the protected table and tested on real "
            "held-out people. Distance is the mean total variation over all pairs of columns. Risk "
            "is the share of members on whom the best attack works though it would have failed on "
            "a held-out person. “ε at least” is what the membership attacks prove; the most they "
            f"could have shown is {rows[0]['epsilon_ceiling']:.2f}."
        ),
    )
