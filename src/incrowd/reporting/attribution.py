"""The page of an attribution. It is made of noisy figures alone, so it is safe to share."""

from functools import partial

from incrowd.attribution.config import METHODS
from incrowd.attribution.figures import CAUSALITY_NOTE, CreditTable
from incrowd.blocks import Bullets, Heading
from incrowd.reporting import charts, document
from incrowd.reporting.charts import BASELINE, PALETTE, PROTECTED, REAL
from incrowd.reporting.document import Section, join_blocks
from incrowd.reporting.intervals import IntervalRow, plot_intervals

_CAPTION = "Lines are 95% intervals, which cover both privacy noise and sampling error."
_MEANINGS = {
    "logistic": "A channel's credit is the conversions that the model expects to lose without it. "
    "The base would remain without any. Channels strengthen each other, so their credits overlap.",
    "shapley": "A channel's credit is what it adds in the model, averaged over the orders in "
    "which channels could be added. The base would remain without any.",
    "markov": "Conversions are shared in proportion to how many paths would fail without each "
    "channel. The base had no touch before it.",
}
_RULE = "A fixed rule shares each conversion among its touches. The base had no touch before it."
_plot_bars = partial(
    plot_intervals, width=charts.FULL, colors={"": PROTECTED, "base": BASELINE}, show_bars=True
)


def render_attribution_page(table: CreditTable, guarantee: str) -> str:
    sections = [_build_overview(table)]
    if table.total.revenue or table.has_spend:
        sections.append(_build_revenue_section(table))
    if len(table.methods) > 1:
        sections.append(_build_comparison(table))
    tables = (join_blocks(Heading(METHODS[m]), table.format_table(m)) for m in table.methods)
    note = f"{guarantee} Every figure on this page is covered, so the page is safe to share."
    sections.append(Section("All figures", join_blocks(*tables, document.render_note(note))))
    return document.render_page("What each channel earned", sections, internal=False)


def _build_overview(table: CreditTable) -> Section:
    method = table.first_method
    credit = table.methods[method]
    total, base = table.total.conversions.estimate, credit.base.conversions.estimate
    tiles = {"conversions": total, "credited to channels": total - base, "base": base}
    if table.total.revenue:
        tiles["revenue"] = table.total.revenue.estimate
    rows = [IntervalRow(row.name, row.conversions) for row in credit.channels]
    rows.append(IntervalRow(credit.base.name, credit.base.conversions, "base"))
    caption = f"{_MEANINGS.get(method, _RULE)} {_CAPTION}"
    html = join_blocks(
        document.render_tiles({label: round(value) for label, value in tiles.items()}),
        _plot_bars(rows, METHODS[method], caption, axis_title="Conversions"),
        document.render_callout(CAUSALITY_NOTE, "fair"),
        Bullets(table.notes),
    )
    return Section("Conversions", html)


def _build_revenue_section(table: CreditTable) -> Section:
    channels = table.methods[table.first_method].channels
    revenue = [IntervalRow(row.name, row.revenue) for row in channels if row.revenue]
    per_spend = [IntervalRow(row.name, row.per_spend) for row in channels if row.spend]
    title = "Revenue for each unit spent" if revenue else "Conversions for each 1,000 spent"
    html = join_blocks(
        _plot_bars(revenue, "Revenue", _CAPTION), _plot_bars(per_spend, title, _CAPTION)
    )
    return Section("Money", html)


def _build_comparison(table: CreditTable) -> Section:
    names = [METHODS[method] for method in table.methods]
    colors = dict(zip(names, [PROTECTED, *PALETTE[2:-1], REAL], strict=False))
    rows = [
        IntervalRow(row.name, row.conversions, METHODS[method])
        for method, credit in table.methods.items()
        for row in credit.channels
    ]
    caption = "Rules and the chain give channels every conversion that followed a touch; the "
    caption += f"model gives them only those that they added. {_CAPTION}"
    plot = plot_intervals(
        rows, "", caption, axis_title="Conversions", width=charts.FULL, colors=colors
    )
    return Section("Methods compared", join_blocks(charts.render_legend(colors), plot))
