"""`where=` in each private command, against the same filter applied beforehand."""

import json

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.core.budget import Budget

ROW_COUNT = 3000
AMOUNT, DAY, REGION = pl.col("amount"), pl.col("day"), pl.col("region")


@pytest.fixture(scope="module")
def orders():
    rng = np.random.default_rng(0)
    quantity = rng.integers(1, 9, ROW_COUNT)
    is_refund = rng.random(ROW_COUNT) < 0.3
    return pl.DataFrame(
        {
            "customer_id": [f"C{index // 2}" for index in range(ROW_COUNT)],
            "region": rng.choice(["NA", "EU", "Asia"], ROW_COUNT),
            "day": pl.Series(rng.integers(19_000, 19_365, ROW_COUNT)).cast(pl.Date),
            "zip": rng.integers(10_000, 99_999, ROW_COUNT),
            "rooms": rng.choice(["1", "2", "3+"], ROW_COUNT, p=[0.5, 0.4, 0.1]),
            "quantity": quantity,
            "amount": (rng.normal(5 + 10 * quantity, 2) * np.where(is_refund, -1, 1)).round(2),
        }
    )


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("amount > 20.5", AMOUNT > 20.5),
        ("region IN ('NA', 'EU') AND NOT amount < 0", (REGION != "Asia") & (AMOUNT >= 0)),
        ("day >= '2022-07-01'", pl.date(2022, 7, 1) <= DAY),
        ("zip LIKE '%0'", pl.col("zip") % 10 == 0),
        ("rooms = '3+' OR rooms < 2", pl.col("rooms") != "2"),
        ("customer_id LIKE 'C1%'", pl.col("customer_id").str.starts_with("C1")),
        ("customer_id <> 'C7'", pl.col("customer_id") != "C7"),
    ],
)
def test_count_equals_that_of_filtered_rows(orders, tmp_path, sql, expected):
    orders.write_csv(tmp_path / "in.csv", separator=";", decimal_comma=True, date_format="%d.%m.%Y")
    with seeded():
        result = incrowd.summarize(tmp_path / "in.csv", where=sql, epsilon=1000)
    assert result.table["count"].item() == orders.filter(expected).height
    assert result.to_dict()["where"] == sql
    assert sql in repr(result)


def test_regress_fits_only_matching_rows(orders):
    with seeded():
        result = incrowd.regress(orders, "amount ~ quantity", where="amount > 0", epsilon=10)
    assert result.params["quantity"] == pytest.approx(10, abs=0.3)
    assert result.to_dict()["where"] == "amount > 0"


def test_share_filters_release_and_report(orders, tmp_path):
    orders.write_csv(tmp_path / "in.csv")
    line = f"share {tmp_path}/in.csv --keep region,quantity --where 'quantity > 4 AND amount > 0'"
    with seeded():
        run_command(f"{line} --epsilon 10 --out {tmp_path}/out")
    rows = pl.read_csv(tmp_path / "out/data.csv")
    expected_count = orders.filter(AMOUNT > 0, pl.col("quantity") > 4).height
    assert rows.columns == ["customer_id", "region", "quantity"]
    assert rows["quantity"].min() == 5
    assert rows.height == pytest.approx(expected_count, rel=0.1)
    certificate = json.loads((tmp_path / "out/certificate.json").read_text())
    assert certificate["where"] == "quantity > 4 AND amount > 0"
    assert "quantity &gt; 4" in (tmp_path / "out/signoff.html").read_text()
    assert f"{expected_count:,}" in (tmp_path / "out.internal/report.html").read_text()


def test_attribute_ignores_excluded_touches():
    log = pl.DataFrame(
        {
            "person": np.arange(2000).repeat(3),
            "time": np.tile([1, 2, 3], 2000),
            "channel": ["search", "internal", None] * 2000,
            "sale": np.tile([0, 0, 1], 2000),
        }
    )
    columns = {"person": "person", "time": "time", "channel": "channel", "conversion": "sale"}
    with seeded():
        result = incrowd.attribute(
            log, method="last", where="channel IS DISTINCT FROM 'internal'", epsilon=10, **columns
        )
    assert result.table["channel"].to_list() == ["search"]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("amuont > 0", "`where=` names 'amuont'.*Did you mean 'amount'"),
        ("amount >", "not one SQL expression"),
        ("amount > avg(amount)", "It sees one row"),
        (AMOUNT > 0, "SQL as text"),
    ],
)
def test_invalid_condition_costs_no_privacy(orders, monkeypatch, sql, message):
    monkeypatch.setattr(Budget, "spend", lambda *_: pytest.fail("privacy was spent"))
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.summarize(orders, where=sql, epsilon=1)


def test_condition_without_matches_is_refused_on_noisy_count(orders):
    with seeded(), pytest.raises(incrowd.UserError, match="too few people"):
        incrowd.summarize(orders, mean="amount", where="amount > 1e9", epsilon=1)


def test_replay_on_neighbors_gives_same_output(orders):
    sql = "100 / amount > 1 OR year(day + quantity) < 2023 AND region LIKE rooms || '%'"

    def job(table):
        return released(incrowd.summarize(table, by="region", where=sql, epsilon=3))

    neighbours = hostile_neighbours(orders, "customer_id", rows=300)
    assert "95% interval" in assert_private(job, orders.cast(pl.String), *neighbours)["text"]
