import math
import re

import altair as alt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd.blocks import Bullets, Heading, TextTable
from incrowd.commands.output import PAGE_SIGNATURE
from incrowd.release.guarantee import Guarantee
from incrowd.reporting import charts, document
from incrowd.reporting.intervals import IntervalRow, plot_intervals
from incrowd.reporting.sections.guarantee import build_guarantee_section
from incrowd.spec.interval import Interval


@given(st.text("<>&\"'{}a ", min_size=1))
def test_every_page_block_escapes_text(text):
    def find_tags(text):
        html = document.join_blocks(
            text,
            Heading(text),
            Bullets([text]),
            TextTable([text], [[f"x{text}"]]),
            document.render_note(text),
            document.render_callout(text),
            document.render_tiles({text: text}),
            document.render_grid([text]),
            document.render_details(text, text),
            charts.render_legend([text]),
        )
        page = document.render_page(text, [document.Section(text, html)], False)
        return re.findall("<[^>]*>", page)

    assert find_tags(text) == find_tags("plain")


@pytest.mark.parametrize("internal", [True, False])
def test_only_internal_page_is_marked_and_every_page_is_signed(internal):
    page = document.render_page("x" * 2000, [], internal)
    assert ("real figures" in page) == internal
    assert PAGE_SIGNATURE.encode() in page.encode()[:1024]


def test_page_spells_parameters_as_flags():
    html = document.join_blocks(
        "Give `person='id'` or `holdout=`.", document.render_note("`drop='<b>'`")
    )
    page = document.render_page("", [document.Section("", html)], False)
    assert "Give --person id or --holdout." in page
    assert "--drop '&lt;b&gt;'" in page


@pytest.mark.parametrize(
    ("thresholds", "values"), [((1, 2), (1, 2, 2.1, math.nan)), ((2, 1), (2, 1, 0.9, math.nan))]
)
def test_thresholds_grade_in_either_direction(thresholds, values):
    grades = map(document.Thresholds(*thresholds).grade, values)
    assert list(grades) == ["good", "fair", "poor", "poor"]


def test_charts_on_one_page_have_distinct_ids():
    bars = [
        alt.Chart(charts.make_chart_data([{"y": y}])).mark_bar(clip=True).encode(y="y:Q")
        for y in (1, 2)
    ]
    first, second = (set(re.findall(' id="([^"]+)"', charts.render_svg(chart))) for chart in bars)
    assert first
    assert not first & second


@pytest.mark.parametrize("show_bars", [True, False])
@pytest.mark.parametrize(
    ("interval", "is_open"),
    [
        (Interval(1, 0, 2), False),
        (Interval(1, 0, math.inf), True),
        (Interval(1, -math.inf, 2), True),
        (Interval(0, -math.inf, math.inf), True),
        (Interval(math.nan, -math.inf, math.inf), False),
    ],
)
def test_open_bound_is_dashed_and_explained(interval, is_open, show_bars):
    figure = plot_intervals([IntervalRow("<b>", interval)], show_bars=show_bars)
    assert figure.count("stroke-dasharray") == is_open
    assert ("no finite bound" in figure) == is_open
    assert "&lt;b&gt;" in figure


@pytest.mark.parametrize(
    ("epsilon", "delta", "grade"),
    [(1, 1e-9, "good"), (5, 1e-9, "fair"), (1e9, 1e-9, "poor"), (1, 1e-3, "poor")],
)
def test_guarantee_grade(epsilon, delta, grade):
    budget = [{"purpose": "all", "share": 1}]
    assert (
        build_guarantee_section(Guarantee(epsilon, delta), budget, 1000).findings[0].grade == grade
    )
