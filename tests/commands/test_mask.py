import csv
import json
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.cli import run_command

import incrowd
from incrowd import UserError

MASKS = ["mondrian", "swap", "noise", "copula"]


def read_cells(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def source(tmp_path):
    path, rng = tmp_path / "in.csv", np.random.default_rng(0)
    rows = [
        f"{n},{rng.integers(18, 80)},{rng.choice([*'abc'])},{1 + n % 28:02}/03/2024,"
        f"{['1.50', 'NA', '007', '2'][n % 4]},{n % 3}"
        for n in range(120)
    ]
    path.write_text("\n".join(["customer_id,age,city,joined,price,plan", *rows]))
    return path


@pytest.mark.parametrize("method", MASKS)
def test_only_chosen_columns_change(method, source, tmp_path):
    out = tmp_path / "out.csv"
    line = ["mask", str(source), "--method", method, "--columns", "age,city,joined", "--json"]
    actual = json.loads(run_command([*line, "--out", str(out)]))
    real, masked = read_cells(source), read_cells(out)
    assert [*masked[0]] == ["age", "city", "joined", "price", "plan"]
    assert [(r["price"], r["plan"]) for r in masked] == [(r["price"], r["plan"]) for r in real]
    assert all(row["joined"].endswith("/2024") for row in masked)
    gaps = [abs(float(a["age"]) - float(b["age"])) for a, b in zip(real, masked, strict=True)]
    assert actual["columns"][0]["l1_distance"] == pytest.approx(np.mean(gaps)) != 0
    assert (actual["epsilon"], actual["dropped"]) == (None, ["customer_id"])


@pytest.mark.parametrize("ranges", [False, True])
def test_written_file_has_classes_that_are_reported(ranges, source, tmp_path):
    out, names = tmp_path / "out.csv", ["age", "city", "joined"]
    result = incrowd.mask(source, method="mondrian", columns=names, k="5%", ranges=ranges, out=out)
    sizes = Counter(tuple(row[name] for name in names) for row in read_cells(out))
    assert result.classes.count == len(sizes) > 10
    assert result.classes.smallest == min(sizes.values()) >= 6
    assert "no ε" in repr(result)


@pytest.mark.parametrize("method", MASKS)
def test_spilling_does_not_change_mask(method, source, tmp_path, monkeypatch):
    def run(name):
        out = tmp_path / name
        result = incrowd.mask(source, method=method, out=out, shuffle=True, seed=1)
        assert result.data.equals(pl.read_parquet(out))
        return result.data

    in_memory = run("first.parquet")
    monkeypatch.setattr("incrowd.evaluation.column_store._ROOM_SHARE", 0)
    monkeypatch.setattr("incrowd.io.table.PARTITION_ROWS", 50)
    assert run("second.parquet").equals(in_memory)


def test_with_person_k_counts_people():
    visits = pl.DataFrame({"who": np.arange(200) // 10, "age": np.arange(200) // 10 + 20})
    masked = incrowd.mask(visits, method="mondrian", k=5, person="who").data
    assert masked.columns == ["age"]
    assert masked["age"].value_counts()["count"].min() >= 50


@pytest.mark.parametrize("options", [{}, {"drop": "customer_id"}, {"keep": "customer_id"}])
def test_k_counts_people_of_inferred_identifier(options):
    ids = np.arange(200) // 10
    visits = pl.DataFrame({"customer_id": ids, "age": ids + 20})
    result = incrowd.mask(visits, method="mondrian", k=5, **options)
    assert result.data["age"].value_counts()["count"].min() >= 50
    assert ("customer_id" in result.data) == ("keep" in options)
    assert "k counts people, as identified by 'customer_id'" in repr(result)


def test_k_counts_rows_if_schema_declares_identifier_as_category():
    ids = np.arange(200) // 10
    visits = pl.DataFrame({"customer_id": ids, "age": ids + 20})
    schema = {"columns": {"customer_id": {"kind": "category"}}}
    assert incrowd.mask(visits, method="mondrian", k=5, schema=schema).classes.count == 20


@pytest.mark.parametrize(
    ("command", "options"),
    [("mask", {"method": "swap"}), ("audit", {"method": "swap"}), ("compare", {"target": "flag"})],
)
def test_ambiguous_decimal_mark_in_semicolon_file_is_refused(command, options, tmp_path):
    rows = [f"{n % 2};{10 + n % 80}.{101 + 2 * n}" for n in range(300)]
    (path := tmp_path / "in.csv").write_text("\n".join(["flag;amount", *rows]))
    with pytest.raises(UserError, match="decimal_mark"):
        getattr(incrowd, command)(path, **options)


def test_result_can_be_pickled(source):
    result = incrowd.mask(source, method="swap")
    assert pickle.loads(pickle.dumps(result)).data.equals(result.data)


def test_mask_is_deterministic_only_with_seed(source):
    def run(**seed):
        return incrowd.mask(source, method="noise", columns="age", **seed).data

    assert run(seed=1).equals(run(seed=1))
    assert not run().equals(run())


def test_pandas_frame_keeps_its_types_when_shuffled():
    real = pd.DataFrame({"id": range(60), "x": np.arange(60.0), "c": pd.Categorical([*"abc"] * 20)})
    masked = incrowd.mask(real, method="swap", columns="x", keep="id", shuffle=True, seed=0).data
    assert masked["id"].tolist() != real["id"].tolist()
    restored = masked.sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(restored[["id", "c"]], real[["id", "c"]])


@pytest.mark.parametrize("method", MASKS)
@pytest.mark.parametrize("rows", [1, 30])
def test_constant_empty_and_reserved_name_columns_are_kept(method, rows):
    real = pl.DataFrame({"class": [7] * rows, "key 0": [None] * rows, "value": ["x"] * rows})
    options = {"k": rows} if method == "mondrian" else {}
    assert incrowd.mask(real, method=method, **options).data.rows() == real.rows()


def test_tiny_numbers_and_time_zones_survive():
    instants = pd.date_range("2024-01-01", periods=40, freq="h", tz="Europe/Paris", unit="us")
    real = pd.DataFrame({"x": np.arange(40) * 1.5e-12, "t": instants})
    pd.testing.assert_frame_equal(incrowd.mask(real, method="noise", rate=0).data, real)
    assert incrowd.mask(real, method="swap", rate=0).changes[0].changed == 0


def test_unparsable_numbers_are_reported_or_preserved():
    real = pl.DataFrame({"x": [*map(str, range(100, 900, 4)), "ask Ann"] * 2})
    assert "count as missing: 2 in all" in repr(incrowd.mask(real, method="noise"))
    assert sorted(incrowd.mask(real, method="swap").data["x"]) == sorted(real["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mondrian", "k": 121}, "above the 120 rows"),
        ({"method": "mondrian", "l_diversity": 2}, "needs `sensitive=COL`"),
        ({"method": "mondrian", "l_diversity": 4, "sensitive": "plan"}, "whole table has 3"),
        ({"method": "mondrian", "l_diversity": 2, "sensitive": "Plan"}, "Did you mean 'plan'"),
        ({"method": "swap", "rate": 20}, "from 0 to 1"),
        ({"method": "noise", "rate": float("nan")}, "from 0 to 1"),
        ({"method": "noise", "sigma": -1}, "`sigma=`"),
        ({"method": "swap", "k": 5}, "`k=` does not apply"),
        ({"method": "swap", "columns": "Age"}, "Did you mean 'age'"),
        ({"method": "marginal", "epsilon": 1}, "Use `share`"),
        ({"method": "real"}, "must be one of"),
    ],
)
def test_bad_options_write_nothing(options, message, source, tmp_path):
    with pytest.raises(UserError, match=message):
        incrowd.mask(source, out=tmp_path / "out.csv", **options)
    assert not (tmp_path / "out.csv").exists()


def test_input_is_never_replaced(source):
    with pytest.raises(UserError, match="destroy the input"):
        incrowd.mask(source, method="swap", out=source, force=True)
