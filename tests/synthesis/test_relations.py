import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.synthesis.relations import search
from incrowd.synthesis.relations.cluster import BITS, split_positions, spread_bits
from incrowd.synthesis.relations.generator import draw_by_key
from incrowd.synthesis.relations.pair import OrderCondition, PairRelation

ROWS = 8_000
col = pl.col


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def share(tmp_path):
    """Returns rows from the stored generator, and each relation's columns by kind."""

    def run(columns, epsilon=2, **options):
        options |= {"one_row_per_person": True, "report": False, "epsilon": epsilon}
        with seeded():
            release = incrowd.share(pl.DataFrame(columns), tmp_path / "out", **options)
        kinds = {frozenset(r["columns"]): r["kind"] for r in release.certificate["relations"]}
        return incrowd.sample(tmp_path / "out", rows=ROWS, seed=0).data, kinds

    return run


def compute_mean(rows, expression):
    return rows.select(expression.mean()).item()


def is_near(first, second, step=0.01):
    return (first - second).abs() <= 0.501 * step


def make_dates(days):
    return [date(2020, 1, 1) + timedelta(int(day)) for day in days]


def make_invoices(rng):
    quantity, price = rng.integers(1, 7, ROWS), rng.lognormal(3, 0.6, ROWS).round(2)
    net, fee = (quantity * price).round(2), rng.choice([0, 3, 8], ROWS)
    tax = (0.07 * net).round(2)
    total = (net + tax + fee).round(2)
    return {"quantity": quantity, "price": price, "net": net, "tax": tax, "fee": fee, "sum": total}


def assert_invoices_add_up(rows):
    assert compute_mean(rows, is_near(col("net"), col("quantity") * col("price"))) == 1
    assert compute_mean(rows, is_near(col("tax"), 0.07 * col("net"))) == 1
    assert compute_mean(rows, is_near(col("sum"), col("net") + col("tax") + col("fee"))) == 1


def test_chained_products_and_sums_are_exact_and_certified(share, rng, tmp_path):
    real = make_invoices(rng)
    rows, _ = share(real)
    assert_invoices_add_up(rows)
    assert rows.columns == list(real)
    assert rows["sum"].mean() == pytest.approx(real["sum"].mean(), rel=0.06)
    relations = json.loads((tmp_path / "out/certificate.json").read_text("utf-8"))["relations"]
    description = "'net' = 'quantity' × 'price'"
    columns = ["net", "quantity", "price"]
    assert {"kind": "formula", "columns": columns, "description": description} in relations
    assert description in (tmp_path / "out/README.md").read_text("utf-8")


@pytest.mark.parametrize(
    "options",
    [
        {"target": "sum"},
        {"target": "repeat", "model": "repeat ~ net + fee"},
        {"target": "repeat", "treatment": "arm", "control": "a"},
        {"schema": {"rules": ["net < 300"], "columns": {"tax": {"min": 0.5}}}},
    ],
    ids=["target", "model", "treatment", "rules"],
)
def test_formulas_survive_other_options(share, rng, options):
    extra = {"arm": rng.choice(["a", "b"], ROWS), "repeat": rng.integers(0, 2, ROWS)}
    rows, _ = share(make_invoices(rng) | extra, epsilon=4, **options)
    assert_invoices_add_up(rows)
    if "schema" in options:
        assert rows["net"].max() < 300
        assert rows["tax"].min() >= 0.5


def test_formula_keeps_missing_values_and_its_share_of_exceptions(share, rng):
    first, second = rng.integers(0, 900, (2, ROWS)).astype(float)
    total = first + second + 50 * (rng.random(ROWS) < 0.1)
    first[rng.random(ROWS) < 0.1] = np.nan
    total[rng.random(ROWS) < 0.2] = np.nan
    rows, _ = share(pl.DataFrame({"a": first, "b": second, "total": total}).fill_nan(None), 4)
    assert compute_mean(rows, col("total") == col("a") + col("b")) == pytest.approx(0.9, abs=0.02)
    for subset in (rows.drop_nulls("a"), rows.filter(col("a").is_null())):
        assert compute_mean(subset, col("total").is_null()) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(("slope", "intercept"), [(1.8, 32), (0.03, 2.5), (-4, 900)])
def test_line_is_exact(share, rng, slope, intercept):
    x = rng.normal(100, 30, ROWS).round(2)
    rows, _ = share({"x": x, "y": (slope * x + intercept).round(2), "z": rng.integers(0, 99, ROWS)})
    assert compute_mean(rows, is_near(col("y"), slope * col("x") + intercept)) == 1


def test_calendar_columns_follow_their_date(share, rng):
    day = col("day").dt
    parts = {"name": day.strftime("%A"), "quarter": day.quarter(), "year": day.year()}
    real = pl.DataFrame({"day": make_dates(rng.integers(0, 1400, ROWS))}).with_columns(**parts)
    rows, _ = share(real)
    assert all(compute_mean(rows, col(name) == value) > 0.99 for name, value in parts.items())


def test_quotient_is_derived_from_its_counts(share, rng):
    views = 5 + rng.poisson(rng.lognormal(3.5, 0.6, ROWS))
    clicks = rng.binomial(views, rng.beta(3, 7, ROWS))
    rows, _ = share({"views": views, "clicks": clicks, "rate": (clicks / views).round(4)})
    assert compute_mean(rows, is_near(col("rate"), col("clicks") / col("views"), 1e-4)) == 1


def test_approximate_product_keeps_spread_of_its_ratio(share, rng):
    months, fee = rng.integers(1, 60, ROWS), rng.uniform(20, 110, ROWS).round(2)
    paid = (months * fee * rng.normal(1, 0.03, ROWS)).round(2)
    rows, kinds = share({"months": months, "fee": fee, "paid": paid})
    ratios = rows["paid"] / rows["months"] / rows["fee"]
    assert kinds == {frozenset(rows.columns): "ratio"}
    assert np.quantile(ratios, [0.16, 0.5, 0.84]) == pytest.approx([0.97, 1, 1.03], abs=0.008)


def test_dates_keep_their_order_gaps_and_duration(share, rng):
    arrival, nights = rng.integers(100, 1200, ROWS), rng.integers(1, 15, ROWS)
    days = arrival - rng.geometric(0.1, ROWS), arrival, arrival + nights
    names = "booked", "arrival", "departure"
    rows, _ = share(dict(zip(names, map(make_dates, days), strict=True)) | {"nights": nights})
    lead = (rows["arrival"] - rows["booked"]).dt.total_days()
    assert (rows["departure"] - rows["arrival"]).dt.total_days().equals(rows["nights"])
    assert lead.min() >= 0
    assert lead.mean() == pytest.approx(10, abs=1)


def test_order_and_missing_together_hold_without_changing_columns(share, rng):
    limit, has_loan = rng.lognormal(8, 0.8, ROWS).round(), rng.random(ROWS) < 0.3
    real = pl.DataFrame({
        "limit": limit,
        "used": (limit * rng.random(ROWS) ** 0.7).round(),
        "loan": np.where(has_loan, rng.normal(900, 90, ROWS).round(), np.nan),
        "rate": np.where(has_loan, rng.uniform(1, 9, ROWS).round(2), np.nan),
    }).fill_nan(None)  # fmt: skip
    rows, _ = share(real)
    assert (rows["used"] <= rows["limit"]).all()
    assert rows["loan"].is_null().equals(rows["rate"].is_null())
    assert rows["loan"].count() / ROWS == pytest.approx(0.3, abs=0.02)
    assert rows["used"].median() == pytest.approx(real["used"].median(), rel=0.08)


def test_order_holds_against_computed_column(share, rng):
    quantity, price = rng.integers(1, 7, ROWS), rng.uniform(5, 60, ROWS).round(2)
    total = (quantity * price).round(2)
    refund = (total * rng.random(ROWS) ** 0.7).round(2)
    rows, _ = share({"quantity": quantity, "price": price, "total": total, "refund": refund})
    assert compute_mean(rows, is_near(col("total"), col("quantity") * col("price"))) == 1
    assert (rows["refund"] <= rows["total"]).all()
    assert rows["refund"].mean() == pytest.approx(refund.mean(), rel=0.08)


def test_order_keeps_measurable_share_of_exceptions(share, rng):
    limit = rng.lognormal(8, 0.5, ROWS).round()
    used = limit * np.where(rng.random(ROWS) < 0.003, 1.5, rng.random(ROWS))
    rows, kinds = share({"limit": limit, "used": used.round()}, 300)
    assert "order" in kinds.values()
    assert compute_mean(rows, col("used") > col("limit")) == pytest.approx(0.003, abs=0.002)


def test_band_follows_thresholds_of_amount(share, rng):
    amounts, thresholds = rng.lognormal(5, 0.8, ROWS).round(2), [100, 250, 500]
    bands = np.array(["small", "medium", "large", "top"])
    rows, _ = share({"amount": amounts, "band": bands[np.digitize(amounts, thresholds)]}, 4)
    assert np.mean(rows["band"].to_numpy() == bands[np.digitize(rows["amount"], thresholds)]) > 0.99


def test_many_rare_codes_keep_their_group(share, rng):
    weights = rng.lognormal(0, 1.2, 200)
    codes = rng.choice(200, ROWS, p=weights / weights.sum())
    groups = np.sort(rng.integers(0, 12, 200))
    labels = {"code": [f"c{i:03}" for i in range(200)], "group": [f"g{i}" for i in range(12)]}
    real = {
        name: np.array(labels[name])[x] for name, x in (("code", codes), ("group", groups[codes]))
    }
    schema = {"columns": {name: {"values": values} for name, values in labels.items()}}
    rows, _ = share(real | {f"x{i}": rng.integers(0, 9, ROWS) for i in range(6)}, 1, schema=schema)
    drawn = rows["code"].str.slice(1).cast(int).to_numpy()
    assert np.mean(rows["group"].str.slice(1).cast(int).to_numpy() != groups[drawn]) < 0.02
    assert np.isin(codes, drawn).mean() > 0.85


def test_coordinates_stay_in_their_clusters(share, rng):
    centers = rng.uniform([40, -10], [60, 30], (12, 2))
    points = (centers[rng.integers(0, 12, ROWS)] + rng.normal(0, 0.04, (ROWS, 2))).round(4)
    rows, kinds = share(
        {"lat": points[:, 0], "lon": points[:, 1], "age": rng.integers(18, 80, ROWS)}
    )
    distances = np.linalg.norm(rows["lat", "lon"].to_numpy()[:, None] - centers, axis=2)
    assert kinds == {frozenset(["lat", "lon"]): "clusters"}
    assert np.mean(distances.min(1) < 0.2) > 0.9
    assert np.bincount(distances.argmin(1)) / ROWS == pytest.approx(np.full(12, 1 / 12), abs=0.02)


def test_columns_that_are_often_equal_stay_so(share, rng):
    bills = rng.lognormal(6, 1, ROWS).round()
    paid = np.where(rng.random(ROWS) < 0.35, bills, (bills * rng.lognormal(0, 0.8, ROWS)).round())
    rows, _ = share({"bill": bills, "paid": paid})
    assert compute_mean(rows, col("bill") == col("paid")) == pytest.approx(0.35, abs=0.04)
    assert rows["paid"].median() == pytest.approx(np.median(paid), rel=0.08)


def test_table_without_relations_spends_little_on_them(share, rng, tmp_path):
    shared = rng.normal(0, 0.5, ROWS)
    real = {f"x{i}": rng.lognormal(3 + shared, 0.6).round(1) for i in range(6)}
    real |= {f"c{i}": rng.poisson(np.exp(shared)).clip(0, 3) for i in range(4)}
    _, kinds = share(real, 1)
    budget = json.loads((tmp_path / "out/certificate.json").read_text("utf-8"))["budget"]
    assert kinds == {}
    assert sum(entry["share"] for entry in budget if "relations" in entry["purpose"]) < 0.025


def test_every_kind_of_relation_is_private(rng):
    size = 3_000
    points = rng.uniform(0, 50, (4, 2))[rng.integers(0, 4, size)] + rng.normal(0, 0.05, (size, 2))
    day, amount, kind = (
        rng.integers(0, 900, size),
        rng.integers(50, 999, size),
        rng.integers(0, 4, size),
    )
    table = pl.DataFrame({
        "start": make_dates(day),
        "end": make_dates(day + rng.integers(1, 6, size)),
        "amount": amount,
        "net": (net := rng.integers(50, 999, size)),
        "tax": (net * 0.2).round(1),
        "paid": np.where(rng.random(size) < 0.4, amount, rng.integers(10, amount)),
        "kind": np.array(list("abcd"))[kind],
        "group": np.array(list("xxyy"))[kind],
        "bonus": (kind > 0) * rng.integers(1, 9, size),
        "lat": points[:, 0].round(3),
        "lon": points[:, 1].round(3),
    }).cast(pl.String)  # fmt: skip

    def run(rows):
        result = incrowd.share(rows, epsilon=20, one_row_per_person=True)
        return released(result), result.certificate["relations"], result.data.write_csv()

    _, relations, _ = assert_private(run, table, *hostile_neighbours(table)[1:4:2])
    expected = {"gap", "formula", "function", "implication", "order", "clusters", "tie"}
    assert {relation["kind"] for relation in relations} >= expected


def test_screening_on_hashed_sample_is_private_and_finds_formula(rng, monkeypatch):
    monkeypatch.setattr(search, "_MAX_SCREENED_PEOPLE", 2_000)
    table = pl.DataFrame(make_invoices(rng)).select("quantity", "price", "net").cast(pl.String)

    def run(rows):
        result = incrowd.share(rows, epsilon=5, one_row_per_person=True)
        return result.certificate["relations"], result.data.write_csv()

    relations, _ = assert_private(run, table, table[1:], hostile_neighbours(table)[1])
    assert [relation["description"] for relation in relations] == ["'net' = 'quantity' × 'price'"]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9) | st.none()), max_size=30))
def test_order_repair_marks_exactly_rows_that_it_cannot_repair(pairs):
    frame = pl.DataFrame(pairs, {"a": pl.Int64, "b": pl.Int64}, orient="row")
    relation = PairRelation(OrderCondition("a", "b", False), "b")
    rows, is_invalid = relation.apply(frame, np.random.default_rng(0))
    assert (rows["a"] > rows["b"]).fill_null(False).to_list() == is_invalid.tolist()
    assert rows["a"].equals(frame["a"])
    assert set(rows["b"]) <= set(frame["b"])


def test_draws_follow_weights_of_their_key(rng):
    keys, weights = np.array([2, 0, 2, 3, 2]), np.array([1.0, 5.0, 0.0, 0.0, 3.0])
    draws = draw_by_key(keys, weights, np.arange(5).repeat(4000), rng).reshape(5, -1)
    assert [set(row) for row in draws] == [{1}, {-1}, {0, 4}, {-1}, {-1}]
    assert np.mean(draws[2] == 4) == pytest.approx(0.75, abs=0.03)


def test_position_round_trips_both_coordinates(rng):
    cells = rng.integers(0, 2**BITS, (2, 100))
    assert (split_positions(spread_bits(cells[0]) + 2.0 * spread_bits(cells[1])) == cells).all()
