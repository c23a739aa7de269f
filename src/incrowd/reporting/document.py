"""One self-contained page: its sections, their findings, and the blocks that only pages have.

Every function escapes a plain `str` and passes `Markup` through, so users' text stays text.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from incrowd.blocks import Block, format_value, render_html
from incrowd.terminal import spell_flags

Grade = Literal["good", "fair", "poor", "unknown"]
GRADE_WORDS: Mapping[Grade, str] = {
    "good": "Good",
    "fair": "Take care",
    "poor": "Poor",
    "unknown": "Not judged",
}
TEMPLATES = Environment(
    loader=PackageLoader("incrowd.reporting"), autoescape=True, undefined=StrictUndefined
)


class Thresholds(NamedTuple):
    """Higher values are better if `good` is above `fair`, and lower values otherwise."""

    good: float
    fair: float

    def grade(self, value: float) -> Grade:
        sign = 1 if self.good > self.fair else -1
        if sign * value >= sign * self.good:
            return "good"
        return "fair" if sign * value >= sign * self.fair else "poor"


def find_worst_grade(*grades: Grade) -> Grade:
    return max(grades, key=("good", "unknown", "fair", "poor").index)


@dataclass(frozen=True)
class Finding:
    """One line of the verdict that opens a report."""

    topic: str
    grade: Grade
    text: str

    def make_section(self, data: Mapping[str, Any], *blocks: Block | None) -> Section:
        """A section on `topic` that opens with `text`."""
        return Section(self.topic, join_blocks(self.text, *blocks), data, [self])


@dataclass(frozen=True)
class Section:
    """`data` is merged into the top level of report.json, so its keys must be unique."""

    title: str
    html: str
    data: Mapping[str, Any] = field(default_factory=dict)
    findings: Sequence[Finding] = ()


def render_page(title: str, sections: Sequence[Section], internal: bool) -> str:
    page = TEMPLATES.get_template("page.html").render(
        title=title, sections=sections, internal=internal
    )
    # Flags are spelled from quoted values. No attribute is delimited by an apostrophe.
    return spell_flags(page.replace("&#39;", "'"))


def join_blocks(*blocks: Block | None) -> Markup:
    """Render blocks and `Markup` in order; empty ones are skipped."""
    return render_html(filter(None, blocks))


def render_note(text: str) -> Markup:
    """Small print."""
    return Markup('<p class="note">{}</p>').format(text)


def render_callout(text: str, grade: Grade = "unknown") -> Markup:
    return Markup('<p class="callout {}">{}</p>').format(grade, text)


def render_badge(grade: Grade, text: str | None = None) -> Markup:
    return Markup('<span class="badge {}">{}</span>').format(grade, text or GRADE_WORDS[grade])


def render_tiles(values: Mapping[str, object]) -> Markup:
    """A row of large values, each over its label."""
    tile = Markup("<div><b>{}</b><span>{}</span></div>")
    row = join_blocks(
        *(tile.format(format_value(value, 3), label) for label, value in values.items())
    )
    return Markup('<div class="tiles">{}</div>').format(row)


def render_grid(blocks: Iterable[Block], narrow: bool = False) -> Markup:
    """Two blocks to a line, or three if `narrow`; fewer on a small screen."""
    cells = join_blocks(*(Markup("<div>{}</div>").format(join_blocks(block)) for block in blocks))
    return Markup('<div class="{}">{}</div>').format("thirds" if narrow else "halves", cells)


def render_details(title: str, block: Block) -> Markup:
    """A collapsed block, which opens on a click and in print."""
    return Markup("<details><summary>{}</summary>{}</details>").format(title, join_blocks(block))


def format_number(value: float | None, spec: str = "z.2f") -> str:
    return "–" if value is None or not math.isfinite(value) else format(value, spec)


def format_percent(share: float | None, digits: int = 1) -> str:
    return format_number(share, f".{digits}%")


def format_bounds(low: float, high: float, formatter: Callable[[float], str] = format_value) -> str:
    if math.isinf(low):
        return "unbounded" if math.isinf(high) else f"at most {formatter(high)}"
    if math.isinf(high):
        return f"at least {formatter(low)}"
    return f"{formatter(low)} to {formatter(high)}"


def format_change(
    real: float, protected: float, formatter: Callable[[float], str] = format_value
) -> str:
    return f"{formatter(real)} → {formatter(protected)}"
