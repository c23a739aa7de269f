import json

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.journeys import (
    COLUMNS,
    attribute,
    draw_values,
    simulate_log,
)
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd

LOG = simulate_log(1500, base_rate=0.3)[0]


def test_replay_on_neighbors_gives_same_output(tmp_path, monkeypatch):
    def job(log):
        monkeypatch.setenv("INCROWD_LEDGER", str(tmp_path / f"{len([*tmp_path.iterdir()])}.sqlite"))
        options = {"method": "all", "value": "value", "lookback": 9, "decay": "5d", "force": True}
        result = incrowd.attribute(log, epsilon=5, out=tmp_path / "out", **COLUMNS, **options)
        return released(result, tmp_path / "out")

    # A big spender, with a channel of their own, touches in many years, and absurd values.
    odd = pl.DataFrame(
        {
            "person": "0",
            "time": ["0001-01-01", "2025-01-09", "2025-01-10", "9999-12-31"] * 60,
            "channel": ["search"] * 120 + [f"own {n}" for n in range(120)],
            "conversion": ["0", "1", "1"] * 80,
            "value": ["1e308", "-1e308", "inf", "1e-320", "7"] * 48,
        }
    )
    log = LOG.cast(pl.String)
    outputs = assert_private(job, log, *hostile_neighbours(LOG, "person"), pl.concat([log, odd]))
    assert {"report.html", "report.json", "credit.csv"} <= outputs.keys()


def test_replay_with_cycles_refunds_and_unreadable_cells(tmp_path, monkeypatch):
    def job(log):
        monkeypatch.setenv("INCROWD_LEDGER", str(tmp_path / f"{len([*tmp_path.iterdir()])}.sqlite"))
        return released(incrowd.attribute(log, epsilon=20, value="value", **COLUMNS))

    log = draw_values(simulate_log(1500, periods=15, base_rate=0.5, rhythms=True)[0], "refunds")
    is_readable = pl.int_range(pl.len()) % 7 > 0
    log = log.with_columns(
        pl.when(is_readable).then("time"), pl.when(is_readable.shift(1)).then("value")
    )
    assert_private(job, log, *hostile_neighbours(log, "person")[:2])


def test_command_prints_json_with_revenue_and_return_on_spend(tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    (tmp_path / "spend.csv").write_text('Channel,Spend\nsearch,"$1,500.50"\nsearch,499.5\ntv,9\n')
    line = ["attribute", str(tmp_path / "log.csv"), "--epsilon=10", "--json", "--value=value"]
    line += [f"--{key}={name}" for key, name in COLUMNS.items()]
    with seeded():
        run = run_command([*line, f"--spend={tmp_path / 'spend.csv'}"])
    data = json.loads(run)
    channels = {one["channel"]: one for one in data["channels"]}
    search = channels["search"]
    assert search["low"] < search["conversions"] < search["high"]
    assert data["base_low"] < data["base"] < data["base_high"]
    assert search["return_on_spend"] == pytest.approx(search["revenue"] / 2000)
    assert channels["social"]["return_on_spend"] is None
    assert any("'tv' is left out" in note for note in data["notes"])
    assert (data["epsilon"], data["unit"]) == (10, "person")


def test_page_escapes_names_and_needs_force_to_overwrite(tmp_path):
    names = {"search": "<script>alert(1)</script>", "social": "=1+1"}
    log, out = LOG.with_columns(pl.col("channel").replace(names)), tmp_path / "out"
    attribute(log, 10, out=out, method="logistic,last", spend={"=1+1": 50})
    page = (out / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "not proof of cause" in page
    assert "Total so far" not in page
    assert ",=1+1" not in (out / "credit.csv").read_text()
    with pytest.raises(incrowd.UserError, match="already exists"):
        attribute(log, 10, out=out)
    attribute(log, 10, out=out, method="first", force=True)
    assert json.loads((out / "report.json").read_text("utf-8"))["method"] == "first"


def test_pandas_log_gives_pandas_table():
    table = attribute(LOG.to_pandas(), method="first-touch,last_touch").table
    assert table["method"].tolist() == ["first", "first", "last", "last"]
    assert np.all(table["low"].to_numpy() < table["high"].to_numpy())
