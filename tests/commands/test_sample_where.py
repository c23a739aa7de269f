import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import seeded

import incrowd
from incrowd.release import conditional

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    rng = np.random.default_rng(0)
    is_fraud = rng.random(60_000) < 0.004
    frame = pl.DataFrame({
        "amount": rng.normal(50 + 30 * is_fraud, 10).round(),
        "shop type": rng.choice(["web", "store"], 60_000),
        "fraud": is_fraud.astype(int),
    })  # fmt: skip
    directory = tmp_path_factory.mktemp("where") / "release"
    with seeded():
        incrowd.share(
            frame, directory, epsilon=10, target="fraud", one_row_per_person=True, report=False
        )
    return directory


def test_rare_rows_have_generators_conditional_distribution(release):
    rows = incrowd.sample(release, rows=2_000, where="fraud = 1", seed=1).data
    expected = incrowd.sample(release, rows=500_000, seed=2).data.filter(fraud=1)
    assert rows.height == 2_000
    assert rows["fraud"].unique().to_list() == [1]
    assert rows["amount"].mean() == pytest.approx(expected["amount"].mean(), abs=2)
    assert rows["amount"].mean() > 65


def test_written_rows_equal_returned_rows(release, tmp_path):
    where = """"shop type" = 'web' AND amount BETWEEN 40 AND 45"""
    result = incrowd.sample(release, tmp_path / "rows.parquet", rows=300, where=where)
    written = pl.read_parquet(tmp_path / "rows.parquet")
    assert written.rows() == result.data.rows()
    assert written.filter(pl.col("amount").is_between(40, 45), **{"shop type": "web"}).height == 300


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("amount > 9 AND amount < 3", "contradicts itself"),
        ("amount > 1000", r"No row meets .* 'amount' ranges from \d+ to \d+"),
        (""""shop type" = 'Web'""", "'shop type' has the values .*'web'"),
        ("amont > 1", "Did you mean 'amount'"),
        ("amount >", "not one SQL expression"),
        ("", "not one SQL expression"),
        (5, "takes SQL as text"),
    ],
)
def test_impossible_condition_is_refused_and_writes_nothing(release, tmp_path, where, message):
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.sample(release, tmp_path / "rows.csv", rows=10, where=where)
    assert not list(tmp_path.iterdir())


def test_condition_that_needs_too_many_draws_is_refused(release):
    with pytest.raises(incrowd.UserError, match=r"too rare.*smaller `rows=`"):
        incrowd.sample(release, rows=conditional.MAX_DRAWS // 100, where="fraud = 1")


def test_command_takes_condition(release, tmp_path):
    out = tmp_path / "rows.csv"
    run_command(f"sample {release} --out {out} --rows 50 --where 'fraud = 1'")
    assert pl.read_csv(out)["fraud"].to_list() == [1] * 50


@pytest.mark.parametrize("kind", ["experiment", "model", "panel", "rules", "table_gan", "log"])
def test_every_kind_of_generator_takes_condition(kind, tmp_path):
    zipfile.ZipFile(STORED / "releases" / f"{kind}.zip").extractall(tmp_path)
    column = pl.read_parquet(tmp_path / "sample.parquet").select(pl.selectors.numeric())[:, -1]
    where = f'"{column.name}" <= {column.median()}'
    rows = incrowd.sample(tmp_path / "release", rows=700, where=where).data
    assert rows.height == rows[column.name].count() == 700
    assert rows[column.name].max() <= column.median() < column.max()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("where") / "shop"
    with seeded():
        tables = incrowd.simulate("shop", people=1_000, seed=0).data
        incrowd.share(tables, directory, epsilon=10, report=False)
    return directory


@pytest.mark.parametrize(
    ("where", "table", "condition"),
    [
        ("region = 'north'", "customers", pl.col("region") == "north"),
        ("orders.amount > 100", "orders", pl.col("amount") > 100),
        ('"items.quantity" = 3', "items", pl.col("quantity") == 3),
    ],
)
def test_related_tables_keep_matching_rows_and_their_links(shop, where, table, condition):
    tables = incrowd.sample(shop, rows=300, where=where).data
    customers, orders, items = (tables[name] for name in ("customers", "orders", "items"))
    assert customers.height == customers["customer_id"].n_unique() == 300
    assert tables[table].filter(condition).height == tables[table].height > 0
    assert set(orders["customer_id"]) <= set(customers["customer_id"])
    assert set(items["order_id"]) <= set(orders["order_id"])
    assert table == "customers" or orders["customer_id"].n_unique() == 300


@pytest.mark.parametrize("where", ["age > 30 AND amount > 5", "order_id < 5"])
def test_condition_on_related_tables_must_name_one_table(shop, where):
    with pytest.raises(incrowd.UserError, match="exactly one private table"):
        incrowd.sample(shop, rows=10, where=where)
