"""`share` on related tables, and the commands that follow a release of them."""

import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import ks_2samp
from support.cli import run_command
from support.noise import seeded
from support.replay import Leak, assert_private, released

import incrowd
from incrowd import UserError
from incrowd.core.kernels import links

SHOP = incrowd.simulate("shop", people=2500, seed=0).data
SMALL = {
    "customers": SHOP["customers"].select("customer_id", "segment"),
    "orders": SHOP["orders"].select("order_id", "customer_id", "channel"),
    "items": SHOP["items"].select("order_id", "quantity"),
}


def share(tables, out=None, **options):
    with seeded():
        return incrowd.share(tables, out, **({"epsilon": 8, "report": False} | options))


def assert_linked(parent, child, key):
    assert parent[key].to_list() == list(range(1, len(parent) + 1))
    assert set(child[key]) <= set(parent[key])


def count_children(parent, child, key):
    return np.bincount(child[key].to_numpy(), minlength=len(parent) + 1)[1:]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    SHOP["customers"].write_csv(directory / "customers.csv")
    SHOP["orders"].write_parquet(directory / "orders.parquet")
    SHOP["items"].write_csv(directory / "items.csv.gz", compression="gzip")
    files = " ".join(map(str, sorted(directory.iterdir())))
    with seeded():
        text = run_command(f"share {files} --time order_time --epsilon 8 --out {directory}/out")
    return directory, text


def test_command_writes_one_linked_file_table(release):
    directory, text = release
    tables = {name: pl.read_csv(directory / f"out/{name}.csv") for name in SHOP}
    certificate = json.loads((directory / "out/certificate.json").read_text())
    assert certificate["tables"] == {name: rows.height for name, rows in tables.items()}
    assert (certificate["epsilon"], certificate["person"]) == (8, "customer_id")
    assert "items.order_id → orders.order_id" in text
    assert all(link in text for link in certificate["links"])
    for parent, child, key in (
        ("customers", "orders", "customer_id"),
        ("orders", "items", "order_id"),
    ):
        assert tables[child].columns == SHOP[child].columns
        assert_linked(tables[parent], tables[child], key)
        counts = (count_children(rows[parent], rows[child], key) for rows in (SHOP, tables))
        assert ks_2samp(*counts).statistic < 0.1
    assert "items.csv" in incrowd.verify(directory / "out").files


def test_report_compares_what_recipients_compute(release):
    report = json.loads((release[0] / "out.internal/report.json").read_text())
    tables = {entry["table"]: entry for entry in report["tables"]}
    assert (
        tables["items"]["rows"]["read"] == tables["items"]["rows"]["linked"] == len(SHOP["items"])
    )
    assert {"rfm", "retention", "funnel", "paths", "gaps"} <= tables["orders"].keys()
    spend = SHOP["orders"].group_by("customer_id").agg(pl.col("amount").sum())["amount"]
    assert tables["orders"]["rfm"][2]["real"]["median"] == pytest.approx(spend.median())
    assert report["rows_per_parent"][0]["real"]["mean"] == len(SHOP["orders"]) / 2500
    assert report["rows_compared"]["real"] == 2500
    assert report["verdict"]["privacy"] == "fair"  # for its ε alone
    assert report["risk"]["membership"]["epsilon_low"] < 1


def test_sample_continues_keys_across_batches(release, tmp_path, monkeypatch):
    monkeypatch.setattr("incrowd.release.serialization.BATCH_ROWS", 2000)
    run_command(f"sample {release[0]}/out --rows 700 --seed 1 --out {tmp_path}/a --format parquet")
    tables = {name: pl.read_parquet(tmp_path / f"a/{name}.parquet") for name in SHOP}
    assert tables["customers"].height == 700
    assert_linked(tables["customers"], tables["orders"], "customer_id")
    assert_linked(tables["orders"], tables["items"], "order_id")
    assert tables["items"]["order_id"].is_sorted()
    again = incrowd.sample(release[0] / "out", rows=700, seed=1).data
    assert again["items"]["order_id"].equals(tables["items"]["order_id"])
    with pytest.raises(UserError, match="already exists"):
        incrowd.sample(release[0] / "out", tmp_path / "a", format="parquet")


def test_evaluate_finds_copied_people_and_broken_links(release):
    small = {name: rows.head(1500) for name, rows in SHOP.items()}
    emails = "user" + pl.col("customer_id").cast(pl.String) + "@example.com"
    small["customers"] = small["customers"].with_columns(email=emails)
    copied = small | {"items": small["items"].with_columns(order_id=pl.col("order_id") // 8 + 1)}
    report = incrowd.evaluate(small, copied).report
    grades = {finding["topic"]: finding["grade"] for finding in report["verdict"]["findings"]}
    assert grades["Rows per parent"] == grades["Identifiers"] == "poor"
    assert report["identifiers"] == {"customers.email": 1}
    with pytest.raises(UserError, match="no 'order_id' in a table named 'items'"):
        incrowd.evaluate(SHOP, {"customers": SHOP["customers"], "orders": SHOP["orders"]})


def test_every_shape_of_tree_is_released_without_orphans():
    rng, ids = np.random.default_rng(0), np.arange(1000, 3000)
    owners = np.r_[ids[:1500], ids[:300]]
    tables = {
        "holders": pd.DataFrame({"user_id": owners, "account_id": np.r_[0:1500, 600:900]}),
        "users": pd.DataFrame({"id": ids}),
        "profiles": pd.DataFrame({"user_id": ids, "plan": rng.choice(["free", "paid"], 2000)}),
        "accounts": pd.DataFrame({"id": range(1500), "open": rng.random(1500) < 0.7}),
        "loans": pd.DataFrame({"account_id": rng.choice(1500, 900), "months": 12}),
        "complaints": pd.DataFrame({"user_id": [], "reason": []}),
    }
    result = share(tables)
    data = result.data
    assert [(n, list(f)) for n, f in data.items()] == [(n, list(f)) for n, f in tables.items()]
    assert data["users"]["id"].tolist() == list(range(1, len(data["users"]) + 1))
    assert data["profiles"]["user_id"].is_unique
    assert len(data["profiles"]) == pytest.approx(len(data["users"]), rel=0.02)
    assert data["holders"]["user_id"].nunique() == pytest.approx(1500, rel=0.1)
    assert set(data["holders"]["account_id"].dropna()) == set(data["accounts"]["id"])
    assert set(data["loans"]["account_id"]) <= set(data["accounts"]["id"])
    assert len(data["accounts"]) == pytest.approx(
        1500, rel=0.1
    )  # 1,800 with a copy for each holder
    assert data["complaints"].empty
    assert "'accounts' that k people share counts for each" in repr(result)


def test_lookup_table_that_is_not_declared_public_keeps_its_size_and_its_relations():
    rng, items = np.random.default_rng(0), SMALL["items"]
    is_bulk = (items["quantity"] > 1).to_numpy()
    skus = 2 * rng.integers(0, 200, len(items)) + is_bulk
    products = pl.DataFrame({"product_id": range(400), "pack": ["single", "bulk"] * 200})
    tables = {"items": items.with_columns(product_id=skus), "products": products}
    data = share(SMALL | tables).data
    assert data["products"].height == pytest.approx(400, rel=0.25)
    joined = data["items"].join(data["products"], "product_id")
    assert joined.height > 0.95 * data["items"].height
    assert ((joined["quantity"] > 1) == (joined["pack"] == "bulk")).mean() > 0.9


def test_columns_keep_their_storage_types(tmp_path):
    tables = SMALL | {
        "customers": SMALL["customers"].cast({"segment": pl.Categorical}),
        "items": SMALL["items"].cast({"quantity": pl.Int16}),
    }
    data = share(tables, tmp_path / "out", format="parquet").data
    for name, rows in tables.items():
        assert data[name].schema == pl.read_parquet(tmp_path / f"out/{name}.parquet").schema
        assert data[name].schema == rows.schema


def test_unnamed_table_of_people_is_found_by_noisy_counts():
    calls = SMALL["customers"].head(800).select("customer_id", minutes=5)
    result = share({"a": calls, "b": SMALL["orders"].drop("order_id"), "c": SMALL["customers"]})
    assert result.certificate["links"] == [f"{n}.customer_id → c.customer_id" for n in "ab"]
    assert_linked(result.data["c"], result.data["b"], "customer_id")


def test_tables_without_table_of_people_share_their_keys():
    data = share({"orders": SMALL["orders"], "items": SMALL["items"]}).data
    assert list(data) == ["orders", "items"]
    assert_linked(data["orders"], data["items"], "order_id")
    people = SMALL["orders"]["customer_id"].n_unique()
    assert data["orders"]["customer_id"].n_unique() == pytest.approx(people, rel=0.05)


def test_tables_of_keys_alone_keep_their_numbers_of_rows(tmp_path):
    tables = {"customers": SMALL["customers"][["customer_id"]], "orders": SMALL["orders"][:, :2]}
    counts = share(tables, tmp_path / "out").certificate["tables"]
    assert counts == pytest.approx({name: len(rows) for name, rows in tables.items()}, rel=0.1)


def test_json_keys_are_read_only_once_schema_lists_them(tmp_path):
    SMALL["orders"].write_ndjson(tmp_path / "orders.jsonl")
    tables = {"customers": SMALL["customers"], "orders": tmp_path / "orders.jsonl"}
    with pytest.raises(UserError, match="keys that its records define"):
        share(tables)
    draft = incrowd.schema(tables, tmp_path / "draft.toml")
    assert "## orders.customer_id → customers.customer_id" in draft.text
    assert draft.suggestions["orders.channel"]["values"] == ["app", "web"]
    assert share(tables, schema=draft.path).data["orders"].columns == SMALL["orders"].columns


def test_public_table_supplies_keys_and_derived_columns(tmp_path):
    products = pl.DataFrame({"sku": [f"P{i}" for i in range(300)], "price": np.arange(300) / 4})
    products = products.with_columns(aisle=pl.Series(["food", "tools", "toys"] * 100))
    rng, items = np.random.default_rng(0), SMALL["items"]
    is_web = items.join(SMALL["orders"], "order_id")["channel"].to_numpy() == "web"
    indices = np.where(is_web, 3 * rng.integers(0, 100, len(items)), 7)
    tables = SMALL | {"items": items.with_columns(products["sku"][indices]), "products": products}
    schema = {
        "products": {"public": True},
        "items": {
            "rules": ["quantity <= 2"],
            "columns": {"total": {"derive": "quantity * products.price"}},
        },
        "orders": {"columns": {"amount": {"derive": "sum(items.quantity * products.price)"}}},
        "customers": {
            "columns": {"spend": {"derive": "sum(orders.amount)"}, "n": {"derive": "count(items)"}}
        },
    }
    data = share(tables, tmp_path / "out", schema={"tables": schema}).data
    assert data["products"].equals(products)
    assert incrowd.sample(tmp_path / "out", rows=50).data["products"].equals(products)
    joined = data["items"].join(products, "sku").join(data["orders"], "order_id")
    assert joined.height == data["items"].height
    assert joined["quantity"].max() == 2
    assert (joined.filter(channel="web")["aisle"] == "food").mean() > 0.85
    assert (joined.filter(channel="app")["sku"] == "P7").mean() > 0.85
    assert (joined["total"] == joined["quantity"] * joined["price"]).all()
    sums = joined.group_by("customer_id").agg(pl.col("total").sum(), pl.len())
    customers = data["customers"].join(sums, "customer_id", "left").fill_null(0)
    np.testing.assert_allclose(customers["spend"], customers["total"])
    assert (customers["n"] == customers["len"]).all()


def test_dropped_column_is_named_nowhere_in_release(tmp_path):
    tables = SMALL | {"customers": SMALL["customers"].with_columns(diagnosis=1)}
    columns = {"diagnosis": {"kind": "integer"}, "flag": {"derive": "diagnosis > 0"}}
    schema = {"tables": {"customers": {"columns": columns, "rules": ["diagnosis < 2"]}}}
    share(tables, tmp_path / "out", drop="diagnosis", schema=schema)
    assert not [f.name for f in (tmp_path / "out").iterdir() if b"diagnosis" in f.read_bytes()]


def derive(table, sql):
    return {"schema": {"tables": {table: {"columns": {"x": {"derive": sql}}}}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "quantity ~ channel"}, "`model=` applies to one table"),
        ({"where": "quantity > 1"}, "`where=` applies to one table"),
        ({"one_row_per_person": True}, "give `person=`"),
        ({"drop": "order_id"}, "names the key"),
        ({"target": "orders.chanel"}, "Did you mean 'orders.channel'"),
        (derive("orders", "items.quantity"), "a child's inside sum"),
        (derive("items", "sum(orders.channel)"), "a table below 'items'"),
        (derive("orders", "max(items.quantity + orders.x)"), "derives orders.x from itself"),
        ({"schema": {"rules": ["quantity > 0"]}}, r"under \[tables.NAME\]"),
        ({"schema": {"tables": {"item": {"public": True}}}}, "not 'item'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_spent(options, message):
    with pytest.raises(UserError, match=message):
        share(SMALL, **options)
    assert incrowd.ledger().datasets == []


def test_table_name_cannot_leave_release_directory(tmp_path):
    with pytest.raises(UserError, match="cannot be a file name"):
        share({"customers": SMALL["customers"], "../items": SMALL["orders"]}, tmp_path / "out")


def test_ledger_has_one_data_set_for_all_jobs_on_tables():
    with seeded():
        summary = incrowd.summarize(SMALL, by="segment", mean="quantity", epsilon=4).table
        incrowd.summarize(dict(reversed(SMALL.items())), by="channel", epsilon=1)
    assert [dataset["jobs"] for dataset in incrowd.ledger().datasets] == [2]
    joined = (
        SMALL["items"].join(SMALL["orders"], "order_id").join(SMALL["customers"], "customer_id")
    )
    expected = joined.filter(segment="family")["quantity"].mean()
    assert summary.filter(segment="family")["quantity_mean"].item() == pytest.approx(expected, 0.1)


def test_regression_joins_table_to_its_ancestors():
    smf = pytest.importorskip("statsmodels.formula.api")
    joined = SHOP["orders"].join(SHOP["customers"], "customer_id").to_pandas()
    expected = smf.logit("I(1 * (channel == 'web')) ~ age", joined).fit(disp=False).params["age"]
    with seeded():
        fit = incrowd.regress(SHOP, "I(channel == 'web') ~ age", epsilon=8).params
    assert fit["age"] == pytest.approx(expected, rel=0.15)


def add_rows(tables, **rows):
    """`tables` as text, with these rows first."""
    return {
        name: pl.concat(
            [pl.DataFrame(rows.get(name, []), frame.columns, orient="row"), frame],
            how="vertical_relaxed",
        ).cast(pl.String)
        for name, frame in tables.items()
    }


def make_hostile_neighbours(tables):
    """Each adds one person, who has rows in every table."""
    person, time = "987654321", "2025-01-01 00:00:00"
    many, taken = [f"x{i}" for i in range(3000)], [str(i) for i in range(1, 3000)]
    return [
        add_rows(
            tables,
            customers=[(person, cell)] * copies,
            orders=[(key, person, when, cell) for key in keys],
            items=[(key, cell) for key in ["x0"] * 2000 + many if key in keys[:1] or keys is many],
        )
        for cell, when, keys, copies in [
            ("Zebulon Q. Unique", "9999-12-31 23:59:59", many, 1),
            ("1e308", time, ["x0", "x0", *taken], 50),  # repeats their own keys, and claims others'
            ("-inf", None, ["x0"], 2),
        ]
    ]


@pytest.fixture
def share_files(tmp_path):
    def run(tables):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        for name, rows in tables.items():
            rows.write_csv(tmp_path / f"{name}.csv")
        paths = [tmp_path / f"{name}.csv" for name in tables]
        result = incrowd.share(paths, tmp_path / "out", time="order_time", epsilon=4, report=False)
        return released(result, tmp_path / "out")

    return run


TIMED = add_rows(
    SMALL | {"orders": SHOP["orders"].select("order_id", "customer_id", "order_time", "channel")}
)


def test_replay_with_hostile_person_in_every_table(share_files):
    files = assert_private(share_files, TIMED, *make_hostile_neighbours(TIMED))
    assert b"consumer" in files["customers.csv"]


def test_replay_catches_key_that_is_awarded_to_one_claimant(share_files, monkeypatch):
    def assign_to_first(table, person, frames):
        claims = frames[table.parent].unique(table.link, keep="first")
        return links.assign_owners(table, person, {**frames, table.parent: claims})

    monkeypatch.setattr("incrowd.core.backends.linked.assign_owners", assign_to_first)
    with pytest.raises(Leak, match="but was charged"):
        assert_private(share_files, TIMED, make_hostile_neighbours(TIMED)[1])


def test_simulated_shop_is_consistent_and_follows_its_truth(tmp_path):
    run_command(f"simulate shop --people 2500 --seed 0 --out {tmp_path}/shop --format parquet")
    assert all(pl.read_parquet(tmp_path / f"shop/{n}.parquet").equals(f) for n, f in SHOP.items())
    truth = json.loads((tmp_path / "shop.truth.json").read_text())
    totals = (
        SHOP["items"]
        .group_by("order_id")
        .agg(pl.len(), total=(pl.col("quantity") * pl.col("unit_price")).sum())
    )
    orders = SHOP["orders"].join(totals, "order_id").join(SHOP["customers"], "customer_id")
    np.testing.assert_allclose(orders["amount"], orders["total"])
    assert (orders["order_time"].dt.date() >= orders["signup_date"]).all()
    sizes = dict(orders.group_by("segment").agg(pl.col("len").mean()).rows())
    assert sizes == pytest.approx(truth["items_per_order"], rel=0.05)
