"""The page of a private summary. It shows nothing that the summary has not released."""

from collections.abc import Iterable, Sequence
from itertools import islice

from incrowd.aggregation.layout import ALL, format_tables, select_nonempty_rows
from incrowd.aggregation.table import SegmentRow, SummaryTable
from incrowd.blocks import Bullets
from incrowd.reporting import charts
from incrowd.reporting.document import Section, join_blocks, render_grid, render_page
from incrowd.reporting.intervals import IntervalRow, plot_intervals
from incrowd.spec.interval import Interval

MAX_POINTS = 120  # in one chart; those of the largest segments


def render_summary_page(summary: SummaryTable, notes: Sequence[str]) -> str:
    all_rows = select_nonempty_rows(summary)
    colors = charts.make_palette(row.arm or "" for row in summary.rows)
    largest = sorted(all_rows, key=lambda row: -row.count.estimate)[:MAX_POINTS]
    rows = [row for row in all_rows if row in largest]
    caption = "With 95% intervals." + " Only the largest are drawn." * (len(rows) < len(all_rows))

    def plot_rows(title: str, points: Iterable[tuple[SegmentRow, Interval]], **style: bool) -> str:
        named = [IntervalRow(" · ".join(r.segment or [ALL]), one, r.arm or "") for r, one in points]
        return plot_intervals(named, title, caption, colors=colors, **style)  # type: ignore[arg-type]

    segments = [row for row in rows if row.segment] or rows
    plots, control = [[plot_rows("Rows", ((r, r.count) for r in segments))]], summary.rows[0].arm
    if summary.config.counts_people:
        plots[0].append(plot_rows("People", ((row, row.people) for row in segments)))
    for index, is_rate in enumerate(outcome.scale.is_rate for outcome in summary.outcomes):
        means = ((row, row.means[index]) for row in rows)
        lifts = ((row, row.lifts[index]) for row in rows if row.arm != control)
        mean_plot = plot_rows("Rate" if is_rate else "Mean", means, is_percent=is_rate)
        lift_plot = plot_rows(f"Lift over {control}", lifts, is_percent=is_rate, show_zero=True)
        plots.append([mean_plot, lift_plot])
    for index in range(len(summary.config.ratios)):
        lifts = ((row, row.ratio_lifts[index]) for row in rows if row.arm != control)
        lift_plot = plot_rows(f"Lift over {control}", lifts, show_zero=True)
        plots.append([plot_rows("Ratio", ((row, row.ratios[index]) for row in rows)), lift_plot])
    level_plots = (
        plot_rows(name, ((row, row.quantiles[index]) for row in rows))
        for index, name in enumerate(summary.quantile_names)
    )
    plots += [
        list(islice(level_plots, len(summary.config.levels))) for _ in summary.config.quantiles
    ]
    key = charts.render_legend(colors) if summary.config.treatment else None
    sections = [
        Section(title, join_blocks(key, render_grid(figures), table))
        for (title, table), figures in zip(format_tables(summary), plots, strict=True)
    ]
    about = Section("About these figures", join_blocks(Bullets(notes)))
    return render_page("Summary by segment", [*sections, about], internal=False)
