"""`per_person=`, `refresh=`, related tables, and the new figures in each output of `summarize`."""

import json
from datetime import date

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.core.budget import Budget

AMOUNT, DAY = pl.col("amount"), pl.col("day")


def make_orders(seed=0, people=3000, day_count=181):
    rng = np.random.default_rng(seed)
    ids = np.arange(people).repeat(rng.geometric(0.4, people))
    return pl.DataFrame(
        {
            "customer_id": ids,
            "day": pl.Series(19_358 + rng.integers(day_count, size=len(ids))).cast(pl.Date),
            "shop": rng.choice(["web", "store"], len(ids), p=[0.7, 0.3]),
            "items": rng.integers(1, 6, len(ids)),
            "amount": rng.lognormal(3, 0.6, len(ids)).round(2),
        }
    )


@pytest.fixture(scope="module")
def orders():
    return make_orders()


def test_command_writes_every_figure_to_every_output(orders, tmp_path):
    orders.write_csv(tmp_path / "in.csv")
    line = f"summarize {tmp_path}/in.csv --by shop --quantile amount --levels 0.975,0.5 --json"
    with seeded():
        printed = json.loads(
            run_command(f"{line} --ratio amount/items --epsilon 10 --out {tmp_path}/o")
        )
    table = pl.read_csv(tmp_path / "o/summary.csv")
    names = ["count", "people", "amount_p50", "amount_p97.5", "amount_per_items"]
    assert table.columns == ["shop", *(n + end for n in names for end in ("", "_low", "_high"))]
    [overall], exact = printed["overall"], orders["amount"]
    assert overall["quantiles"]["amount_p50"]["estimate"] == table["amount_p50"][-1]
    assert table["amount_p50"][-1] == pytest.approx(exact.median(), rel=0.02)
    assert overall["people"]["estimate"] == pytest.approx(3000, abs=15)
    ratio = overall["ratios"]["amount_per_items"]["estimate"]
    assert ratio == pytest.approx(exact.sum() / orders["items"].sum(), rel=0.02)
    page = (tmp_path / "o/report.html").read_text()
    assert all(title in page for title in ("People", "amount_p97.5", "amount_per_items"))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("sum(amount)", AMOUNT.sum()),
        ("avg(amount / items)", (AMOUNT / pl.col("items")).mean()),
        ("count(*) FILTER (WHERE shop IN ('web', 'app'))", (pl.col("shop") == "web").sum()),
        ("count(DISTINCT month(day))", DAY.dt.month().n_unique()),
        ("DATE '2023-07-01' - max(day)", (date(2023, 7, 1) - DAY.max()).dt.total_days()),
        (
            "max(day - first BETWEEN 30 AND 59)",
            (DAY - DAY.min()).dt.total_days().is_between(30, 59).any(),
        ),
        ("max(amount) - amount", AMOUNT.max() - AMOUNT.first()),
    ],
)
def test_per_person_mean_equals_that_of_grouped_frame(orders, tmp_path, sql, expected):
    orders.write_csv(tmp_path / "in.csv", separator=";", decimal_comma=True, date_format="%d.%m.%Y")
    definitions = f"first=min(day), amount=count(*), x={sql}"
    with seeded():
        table = incrowd.summarize(
            tmp_path / "in.csv", per_person=definitions, mean="x", epsilon=1e5
        ).table
    exact = orders.group_by("customer_id").agg(x=expected)["x"].cast(float).mean()
    assert table["x_mean"].item() == pytest.approx(exact, rel=1e-3)
    assert table["count"].item() == table["people"].item() == 3000


def test_per_person_segments_follow_filtered_rows(orders):
    options = {"per_person": {"cohort": "min(day)"}, "by": "cohort", "period": "quarter"}
    with seeded():
        table = incrowd.summarize(orders, where="shop = 'store'", epsilon=1e4, **options).table
    first = orders.filter(shop="store").group_by("customer_id").agg(DAY.min().dt.quarter())["day"]
    assert table["cohort"].to_list() == ["2023 Q1", "2023 Q2", "(all)"]
    assert table["count"].to_list() == [(first == 1).sum(), (first == 2).sum(), len(first)]


def test_condition_on_aggregate_applies_after_reduction(orders):
    where = "orders > 1 AND (shop = 'web' OR items > 4) AND amount > 10"
    options = {"per_person": "orders=count(*),amount=sum(amount)", "where": where}
    with seeded():
        result = incrowd.summarize(orders, epsilon=1e4, **options)
    rows = orders.filter((pl.col("shop") == "web") | (pl.col("items") > 4), AMOUNT > 10)
    assert result.table["count"].item() == (rows.group_by("customer_id").len()["len"] > 1).sum()
    assert result.to_dict()["where"] == where


def test_orders_split_by_column_of_customers(orders):
    customers = pl.DataFrame({"customer_id": range(3000), "region": ["north", "south"] * 1500})
    tables = {"customers": customers, "orders": orders}
    with seeded():
        by_order = incrowd.summarize(
            tables, by="region", mean="amount", where="items > 2", epsilon=1e5
        )
        by_person = incrowd.summarize(
            tables, by="region", per_person="spend=sum(amount)", mean="spend", epsilon=1e5
        )
    north = orders.filter(pl.col("customer_id") % 2 == 0)
    large, row = north.filter(pl.col("items") > 2), by_order.table.row(0, named=True)
    assert (row["count"], row["people"]) == (large.height, large["customer_id"].n_unique())
    assert row["amount_mean"] == pytest.approx(large["amount"].mean(), rel=1e-3)
    assert by_person.table["spend_mean"][0] == pytest.approx(north["amount"].sum() / 1500, rel=1e-3)


@pytest.mark.parametrize("per_person", [None, "amount=sum(amount)"])
def test_refresh_keeps_segments_and_bounds_without_inferring_them(
    orders, tmp_path, monkeypatch, per_person
):
    options = {"by": "shop,amount", "bins": 3, "mean": "amount", "per_person": per_person}
    with seeded(0):
        earlier = incrowd.summarize(orders, epsilon=3, out=tmp_path / "june", **options).to_dict()
    purposes, spend = set(), Budget.spend
    monkeypatch.setattr(
        Budget,
        "spend",
        lambda self, new: (purposes.update(c.purpose for c in new), spend(self, new)),
    )
    with seeded(1):
        later = incrowd.summarize(make_orders(1), epsilon=3, refresh=tmp_path / "june", **options)
    later = later.to_dict()
    assert [r["segment"] for r in later["segments"]] == [r["segment"] for r in earlier["segments"]]
    assert later["outcomes"][0]["clipped_to"] == earlier["outcomes"][0]["clipped_to"]
    assert later["design"] == earlier["design"]
    assert not purposes & {"kinds of column", "category names", "single columns"}


@pytest.mark.parametrize("per_person", [None, "amount=sum(amount)"])
@pytest.mark.parametrize("factor", [0.1, 3])
def test_refreshed_interval_allows_for_values_beyond_kept_bounds(orders, per_person, factor):
    options = {"mean": "amount", "per_person": per_person, "epsilon": 3}
    changed = make_orders(1).with_columns((AMOUNT * factor).round(2))
    with seeded():
        earlier = incrowd.summarize(orders, **options)
        table = incrowd.summarize(changed, refresh=earlier, **options).table
    assert (
        table["amount_total_low"].item()
        < changed["amount"].sum()
        < table["amount_total_high"].item()
    )


def test_refresh_reads_printed_json_unless_edited(orders, tmp_path):
    orders.write_csv(tmp_path / "in.csv")
    line = f"summarize {tmp_path}/in.csv --by items --mean amount --epsilon 3 --json"
    with seeded():
        (tmp_path / "june.json").write_text(printed := run_command(line))
        later = json.loads(run_command(f"{line} --refresh {tmp_path}/june.json"))
    assert later["design"] == json.loads(printed)["design"]
    later["design"]["bounds"]["count"] = [0]
    with pytest.raises(incrowd.UserError, match="no unedited design"):
        incrowd.summarize(orders, epsilon=1, refresh=later)


def test_refresh_adds_later_periods_and_reports_new_categories(orders):
    is_new = pl.col("customer_id") % 4 == 0
    later = make_orders(1, day_count=212).with_columns(
        shop=pl.when(is_new).then(pl.lit("app")).otherwise("shop")
    )
    options = {"by": "day,shop", "period": "month", "epsilon": 5}
    with seeded():
        earlier = incrowd.summarize(orders, **options)
        same = incrowd.summarize(orders, refresh=earlier, **options)
        result = incrowd.summarize(later, refresh=same.to_dict(), **options)
    assert same.table["day"].to_list() == earlier.table["day"].to_list()
    assert {*result.table["day"]} - {*earlier.table["day"]} == {"2023-07"}
    assert {*result.table["shop"]} == {"store", "web", "(all)"}
    assert "in no segment of the earlier result" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantile": "amount", "levels": "50,90"}, "fractions above 0 and below 1"),
        ({"levels": 0.5}, "needs `quantile=`"),
        ({"ratio": "amount"}, "takes two columns"),
        ({"ratio": "amount/itmes"}, "Did you mean 'items'"),
        ({"weights": "weight"}, "`weights=` names 'weight'"),
        ({"per_person": "sum(amount)"}, "a different name for each"),
        ({"per_person": "a=sum(amount),a=count(*)"}, "a different name for each"),
        ({"per_person": "a=median(amount)"}, "Its aggregates are"),
        ({"per_person": "a=sum(amuont)"}, "Did you mean 'amount'"),
        ({"per_person": "a=b,b=count(*)"}, "names 'b'"),
        ({"per_person": "customer_id=count(*)"}, "cannot redefine"),
        ({"refresh": "no such directory"}, "`refresh=` cannot read"),
        ({"refresh": {"segments": []}}, "no unedited design"),
    ],
)
def test_invalid_options_cost_no_privacy(orders, monkeypatch, options, message):
    monkeypatch.setattr(Budget, "spend", lambda *_: pytest.fail("privacy was spent"))
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.summarize(orders, epsilon=1, **options)


PER_PERSON = {
    "per_person": "last=max(day),spend=sum(amount),shops=count(DISTINCT shop)",
    "by": "last",
    "period": "quarter",
    "quantile": "spend",
    "mean": "shops",
}


@pytest.mark.parametrize(
    ("options", "is_refresh"),
    [
        ({"by": "shop", "quantile": "amount", "ratio": "amount/items", "weights": "items"}, False),
        (PER_PERSON, False),
        (PER_PERSON, True),
    ],
)
def test_replay_on_neighbors_gives_same_output(options, is_refresh):
    frame = make_orders(people=1000)

    def job(table):
        return released(incrowd.summarize(table, epsilon=8, refresh=earlier, **options))

    with seeded():
        earlier = incrowd.summarize(frame, epsilon=8, **options) if is_refresh else None
    neighbours = hostile_neighbours(frame, "customer_id", rows=300)
    assert "p50" in assert_private(job, frame.cast(pl.String), *neighbours[1::2])["text"]
