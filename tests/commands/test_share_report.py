import json
import shutil
from unittest import mock

import polars as pl
import pytest
from support.noise import SeededNoise, seeded
from support.reports import get_grades, make_customers, make_physicians
from support.unit import with_unit

import incrowd
from incrowd.reporting import share as share_report

MARKUP = "<script>alert(1)</script><img src=x>"
TABLE = make_customers(6000).with_columns(
    pl.col("plan").replace("plus", MARKUP).alias("<b>plan</b>"),
    email=pl.format("user{}@example.com", pl.int_range(pl.len())),
).drop("plan")  # fmt: skip


def share_with_report(directory, table=TABLE, **options):
    with seeded(), mock.patch("incrowd.methods.ExactNoise", lambda: SeededNoise(1)):
        release = incrowd.share(table, directory / "out", epsilon=3, **with_unit(options))
    report = json.loads(release.report.with_suffix(".json").read_text("utf-8"))
    assert "error" not in report, report["error"]
    return release, report


@pytest.fixture(scope="module")
def shared_result(tmp_path_factory):
    return share_with_report(tmp_path_factory.mktemp("share"), target="churn", drop="region")


def test_report_evaluates_release_with_uncharged_holdout(shared_result):
    release, report = shared_result
    assert [get_grades(report)[t] for t in ("Guarantee", "Predicting churn")] == ["good", "good"]
    assert report["guarantee"]["epsilon"] == release.guarantee.total["epsilon"] == 3
    assert sum(line["share"] for line in report["guarantee"]["budget"]) == pytest.approx(1, 0.01)
    assert report["left_out"]["columns"].keys() == {"region", "email"}
    means = {fit["column"]: fit["mean"] for fit in report["columns"]["each"]}
    expected = {"real": TABLE["age"].mean(), "protected": release.data["age"].mean()}
    assert means["age"] == pytest.approx(expected)
    assert report["prediction"][0]["test_rows"] == 1200
    assert "holdout validation" in report["verdict"]["scope"]


def test_large_table_is_sampled_and_refused_holdout_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(share_report, "MAX_ROWS", 12)
    _, report = share_with_report(tmp_path, TABLE.select("age", "churn"), target="churn")
    assert report["rows_compared"]["real"] == 12
    assert "a sample of 12" in report["verdict"]["scope"]
    assert [get_grades(report)[t] for t in ("Predicting churn", "Privacy risk")] == ["unknown"] * 2
    assert len(report["columns"]["each"]) == 2


def test_sampled_panel_totals_are_scaled_to_population(tmp_path, monkeypatch):
    monkeypatch.setattr(share_report, "MAX_ROWS", 12_000)
    log = make_physicians(2000, 12)
    keys = {"person": "doctor", "time": "week", "period": "month", "series": "visits,scripts"}
    _, report = share_with_report(tmp_path, log, rows=2000, **keys)
    assert report["rows_compared"]["real"] == 1000 * 3
    scripts = report["panel"]["totals"][1]
    for side in ("real", "protected"):
        assert sum(scripts[side]) == pytest.approx(log["scripts"].sum(), rel=0.15)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_renders_offline_and_escapes_text(shared_result):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, console_messages = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", console_messages.append)
        page.goto(shared_result[0].report.as_uri())
        assert (requests, console_messages) == ([shared_result[0].report.as_uri()], [])
        assert page.locator("script, img").count() == 0
        assert page.locator("h2").first.inner_text() == "Verdict"
        assert page.get_by_text("Internal: contains real figures").is_visible()
        assert page.get_by_role("heading", name="<b>plan</b>", exact=True).is_visible()
        assert page.locator("svg text", has_text="<script>").count() > 0
        assert "example.com" not in page.content()
        for width in (1200, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            sizes = page.locator("svg").evaluate_all("all => all.map(s => s.clientWidth)")
            assert len(sizes) > 10
            assert min(sizes) > 150
        browser.close()


def test_real_fractions_are_kept_when_release_has_integers(tmp_path):
    table = TABLE.select("age", half=(pl.int_range(pl.len()) < 10) * 0.5)
    release, report = share_with_report(tmp_path, table)
    means = {fit["column"]: fit["mean"]["real"] for fit in report["columns"]["each"]}
    assert release.data["half"].dtype == pl.Int64
    assert means["half"] == pytest.approx(table["half"].mean())


def test_release_that_lacks_rows_is_not_graded_good(tmp_path, shared_result):
    assert get_grades(shared_result[1])["Totals"] == "good"
    people = [*range(2000), *[0] * 1500]
    table = pl.DataFrame({"person": people, "quantity": [index % 3 for index in range(3500)]})
    release, report = share_with_report(tmp_path, table, person="person", rows=500)
    assert report["totals"][0]["real"] == 3500
    assert report["totals"][0]["protected"] == pytest.approx(2000, rel=0.1)
    assert release.data.height == pytest.approx(500, rel=0.1)
    assert get_grades(report)["Totals"] == "fair"
    assert report["verdict"]["usefulness"] != "good"
