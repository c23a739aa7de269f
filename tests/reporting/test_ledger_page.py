import json

import polars as pl
import pytest
from support.noise import seeded

import incrowd
from incrowd.core.ledger import Ledger


def spend_epsilon(dataset, job_count):
    table = pl.DataFrame({"customer_id": range(3000)})
    with seeded():
        return [
            incrowd.summarize(table, epsilon=1, dataset=dataset).guarantee.total["epsilon"]
            for _ in range(job_count)
        ]


def test_running_totals_equal_those_that_jobs_reported():
    expected = spend_epsilon("crm", 5)
    assert [epsilon for _, epsilon in Ledger().compute_running_totals("crm", 9)] == expected
    assert [epsilon for _, epsilon in Ledger().compute_running_totals("crm", 3)] == expected[::2]


def test_page_has_chart_for_each_dataset_and_escapes_text(tmp_path):
    incrowd.ledger("<i>crm", cap=3, reason="<script>")
    spend_epsilon("<i>crm", 2)
    incrowd.ledger("<i>crm", remove_cap=True)
    incrowd.ledger("unused", cap=1)
    page = incrowd.ledger(out=tmp_path / "spent.html").page.read_text()
    assert page.count("<svg") == 2
    assert "&lt;i&gt;crm" in page
    assert "<script>" not in page
    with pytest.raises(incrowd.UserError, match="already exists"):
        incrowd.ledger("unused", cap=2, out=tmp_path / "spent.html")
    incrowd.ledger("unused", out=tmp_path / "out")
    [dataset] = json.loads((tmp_path / "out" / "report.json").read_text())["datasets"]
    assert dataset["cap"] == 1


def test_empty_ledger_has_page(tmp_path):
    assert "Nothing has been spent" in incrowd.ledger(out=tmp_path / "out").page.read_text()
