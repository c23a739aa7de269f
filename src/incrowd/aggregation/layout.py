"""A summary as tables and notes for people, the same on the console and the page."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from incrowd.aggregation.outcomes import NOT_ZERO
from incrowd.aggregation.quantiles import format_level
from incrowd.aggregation.table import SegmentRow, SummaryTable
from incrowd.blocks import TextTable
from incrowd.spec.interval import Interval

ALL, INTERVAL_HEADER = "(all)", "95% interval"


def list_labels(summary: SummaryTable, row: SegmentRow) -> list[str]:
    """A label for each `by=` column, and then the arm's."""
    segment = row.segment or [ALL] * len(summary.config.by)
    return [*segment, *filter(None, [row.arm])]


def select_nonempty_rows(summary: SummaryTable) -> list[SegmentRow]:
    """The rows, without those of segments whose count may be 0."""
    return [row for row in summary.rows if row.segment is None or row.count.low]


def format_tables(summary: SummaryTable) -> Iterator[tuple[str, TextTable]]:
    """The counts, each outcome, each ratio and each column's quantiles, with titles."""
    config, rows = summary.config, select_nonempty_rows(summary)
    labels = [list_labels(summary, row) for row in rows]

    def make_table(columns: dict[tuple[str, ...], Sequence[Sequence[str]]]) -> TextTable:
        body = [[*chain(*cells)] for cells in zip(labels, *columns.values(), strict=True)]
        return TextTable([*config.key_columns, *chain(*columns)], body)

    is_whole = summary.sums.counts.unit >= 1
    columns: dict[tuple[str, ...], Sequence[Sequence[str]]] = {
        ("count", INTERVAL_HEADER): _format_cells([row.count for row in rows], is_integer=is_whole)
    }
    if config.counts_people:
        people = [row.people for row in rows]
        columns["people", INTERVAL_HEADER] = _format_cells(people, is_integer=True)
    yield "Weighted rows" if config.weights else "Rows", make_table(columns)
    for index, outcome in enumerate(summary.outcomes):
        is_rate = outcome.scale.is_rate
        means, totals = [row.means[index] for row in rows], [row.totals[index] for row in rows]
        columns = {
            ("rate" if is_rate else "mean", INTERVAL_HEADER): _format_cells(means, is_rate),
            ("total", INTERVAL_HEADER): _format_cells(totals, is_integer=is_rate and is_whole),
        }
        if config.treatment:
            lifts = [row.lifts[index] for row in rows]
            columns["lift", INTERVAL_HEADER] = _format_cells(lifts, is_rate, sign="+")
        if outcome.missing_rows:
            columns["rows with a value",] = [[f"{row.denominators[index]:,.0f}"] for row in rows]
        yield outcome.name, make_table(columns)
    for index, ratio in enumerate(config.ratios):
        columns = {("ratio", INTERVAL_HEADER): _format_cells([row.ratios[index] for row in rows])}
        if config.treatment:
            lifts = [row.ratio_lifts[index] for row in rows]
            columns["lift", INTERVAL_HEADER] = _format_cells(lifts, sign="+")
        yield ratio.name, make_table(columns)
    by_level = iter(zip(*(row.quantiles for row in rows), strict=True))
    for name in config.quantiles:
        is_integer = summary.design.formats[name].decimals <= 0
        columns = {
            (format_level(level), INTERVAL_HEADER): _format_cells(next(by_level), False, is_integer)
            for level in config.levels
        }
        yield f"Quantiles of {name}", make_table(columns)


def list_notes(summary: SummaryTable) -> list[str]:
    notes = ["Intervals include the privacy noise and, but for counts and totals, sampling error."]
    if summary.is_refresh:
        notes.append("The segments and bounds are those of an earlier result.")
    notes += _describe_weights(summary)
    if summary.config.treatment:
        notes.append(f"A lift is an arm's figure less that of {summary.rows[0].arm!r}.")
    for index in range(len(summary.outcomes)):
        notes += _describe_outcome(summary, index)
    notes += _describe_ratios(summary)
    notes += _describe_quantiles(summary)
    if (count := summary.sums.row_bound.clipped_count) >= 1:
        amount = "weight" if summary.config.weights else "rows"
        notes.append(
            f"For {_describe_people(count)} with the most {amount}, only a "
            f"part of the {amount} is counted. The intervals allow for that."
        )
    if any(row.count.is_open for row in summary.rows):
        notes.append("A few people may hold most of the rows, so counts have no upper bound.")
    if summary.rows_without_arm:
        notes.append(
            f"About {summary.rows_without_arm:,.0f} rows are in no arm of "
            f"{summary.config.treatment!r}, and are left out of every figure."
        )
    if hidden := len(summary.rows) - len(select_nonempty_rows(summary)):
        notes.append(f"Segments that may be empty are left out of the tables ({hidden:,}).")
    if summary.rows_without_segment and summary.is_refresh:
        notes.append(
            f"About {summary.rows_without_segment:,.0f} rows are in no segment of the earlier "
            f"result, and count only in {ALL}. A run without `refresh=` finds their segments."
        )
    elif summary.rows_without_segment:
        notes.append(
            f"About {summary.rows_without_segment:,.0f} rows have values too rare for a segment, "
            f"and count only in {ALL}. A schema that lists a column's values gives each its "
            "segment."
        )
    return list(dict.fromkeys(notes))


def _describe_outcome(summary: SummaryTable, index: int) -> Iterator[str]:
    scale, moments = summary.outcomes[index].scale, summary.outcomes[index]
    name = scale.outcome.column
    if scale.outcome.level == NOT_ZERO:
        yield (
            f"Too few values of {name!r} differ from 0 to tell their size, so only their rate "
            "is given. For its mean, declare its min and max in a schema."
        )
    if not scale.is_rate and not summary.sums.is_by_person:
        low, high = (f"{float(f'{end:.4g}'):,.12g}" for end in (scale.low, scale.high))
        yield f"Values of {name!r} are held between {low} and {high}."
    if moments.clipped_people >= 1 and not scale.is_rate:
        kind = "totals" if summary.sums.is_by_person else "values"
        yield _describe_clipping(f"{kind} of {name!r}", moments.clipped_people)
    if any(row.totals[index].is_open or row.means[index].is_open for row in summary.rows):
        yield _describe_open_tail(name)
    is_first = all(other.scale.outcome.column != name for other in summary.outcomes[:index])
    if moments.missing_rows and is_first:
        yield (
            f"About {moments.missing_rows:,.0f} rows have a missing or unreadable {name!r}. They "
            "are in the count, but its mean and total are over the rows with a value."
        )


def _describe_weights(summary: SummaryTable) -> Iterator[str]:
    if name := summary.config.weights:
        yield f"Rows are weighted by {name!r}, so a count is a sum of weights."
    if row_count := summary.figures.rows_without_weight:
        yield f"About {row_count:,.0f} rows have no positive {name!r}, and are left out."


def _describe_ratios(summary: SummaryTable) -> Iterator[str]:
    for index, ratio in enumerate(summary.config.ratios):
        yield f"{ratio.name} is sum({ratio.numerator}) / sum({ratio.denominator})."
        if (count := summary.figures.ratios[index].moments[0].clipped_people) >= 1:
            yield _describe_clipping(f"totals of {ratio.name}", count)
        if any(row.ratios[index].is_open for row in summary.rows):
            yield _describe_open_tail(ratio.numerator)


def _describe_quantiles(summary: SummaryTable) -> Iterator[str]:
    for quantiles in summary.figures.quantiles:
        if quantiles.clipped_people >= 1:
            yield (
                f"In the quantiles of {quantiles.column!r}, the rows of "
                f"{_describe_people(quantiles.clipped_people)} count only in part. The intervals "
                "allow for that."
            )
    if any(interval.is_open for row in select_nonempty_rows(summary) for interval in row.quantiles):
        yield "Where too few people lie beyond a quantile to tell from noise, that side is open."


def _describe_clipping(what: str, people: float) -> str:
    return (
        f"The most extreme {what}, those of {_describe_people(people)}, are clipped. The intervals "
        "allow for that."
    )


def _describe_open_tail(name: str) -> str:
    return (
        f"A few people may hold most of {name!r}, and no private method can see how much. "
        "So some of its intervals are open, and their estimates may be far off on that side."
    )


def _describe_people(count: float) -> str:
    return "about 1 person" if round(count) == 1 else f"about {count:,.0f} people"


def _format_cells(
    intervals: Sequence[Interval],
    is_percent: bool = False,
    is_integer: bool = False,
    sign: str = "",
) -> list[tuple[str, str]]:
    """Estimates and their intervals, with the decimals that the narrowest interval needs."""
    known = np.array([one for one in intervals if not one.is_withheld]).reshape(-1, 3)
    known = np.where(np.isinf(known), known[:, :1], known)
    width = max(np.ptp(known, axis=1).min(initial=1e3), np.abs(known).max(initial=1e-3) * 1e-5)
    decimals = 0 if is_integer else max(0, 1 - math.floor(math.log10(width)) - 2 * is_percent)
    format_spec = f"{sign}z,.{decimals}{'%' if is_percent else 'f'}"
    return [interval.format_cells(format_spec) for interval in intervals]
