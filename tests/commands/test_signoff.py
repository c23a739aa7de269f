import re
from datetime import date
from hashlib import sha256

import numpy as np
import polars as pl
import pytest
from support.noise import seeded

import incrowd
from incrowd.release import signoff

OPTIONS = {
    "epsilon": 1,
    "person": "<b>id",
    "recipient": "<script>A</script>",
    "purpose": "{pricing}",
    "dataset": "crm",
    "schema": {"columns": {"age": {"min": 0, "max": 120}, "diagnosis": {"kind": "category"}}},
}
JOBS = {
    "share": ({"keep": "age", "report": False}, "data.csv", "synthetic rows"),
    "summarize": ({"mean": "age"}, "summary.csv", "Summary statistics"),
    "attribute": (
        {"time": "age", "channel": "channel", "conversion": "sale", "method": "last"},
        "credit.csv",
        "conversions credited",
    ),
}


def make_table(row_count=12_000):
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "<b>id": np.arange(row_count) // 2,
            "age": 40 + np.arange(row_count) % 2,
            "channel": rng.choice(["mail", "search"], row_count),
            "sale": np.arange(row_count) % 4 == 1,
            "diagnosis": "none",
        }
    )


@pytest.mark.parametrize("command", JOBS)
def test_signoff_sheet_states_each_fact_and_escapes_text(command, tmp_path, monkeypatch):
    monkeypatch.setattr(signoff, "get_issue_date", lambda: date(2031, 5, 6))
    (options, table_file, content), out = JOBS[command], tmp_path / "out"
    with seeded():
        getattr(incrowd, command)(make_table(), out=out, **OPTIONS, **options)
    sheet = (out / "signoff.html").read_text()
    facts = [
        content,
        "2031-05-06",
        "&lt;script&gt;A",
        "{pricing}",
        "&lt;b&gt;id",
        "ε = 1, δ = 1e-09 on the data set crm",
        "more than 2.72 times as likely",
        "age (min 0; max 120)",
        sha256((out / table_file).read_bytes()).hexdigest(),
        "Groups:",
    ]
    assert [fact for fact in facts if fact not in sheet] == []
    assert not re.search("<script>|diagnosis|left_out", sheet)
    [job] = incrowd.ledger(releases=True).releases
    assert (job["folder"], job["purpose"]) == (str(out.resolve()), "{pricing}")
    with seeded():
        getattr(incrowd, command)(make_table(), out=out, force=True, **OPTIONS, **options)
