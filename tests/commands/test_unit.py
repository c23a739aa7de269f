import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.core.backends.local import LocalBackend
from incrowd.core.registry import ROW_SCALE
from incrowd.io.person import normalize_person_keys
from incrowd.io.table import Table
from incrowd.spec.expressions import text
from incrowd.spec.queries import PartitionSelection, UnitCount
from incrowd.spec.schema import Schema
from incrowd.spec.unit import resolve_unit

JOBS = {"share": {}, "regress": {"model": "score ~ 1"}, "summarize": {"mean": "score"}}


def make_table(person_ids, **columns):
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 10, len(person_ids))
    return pl.DataFrame({"customer_id": person_ids, "score": scores, **columns})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["Order ID", "Customer ID", "Customer Name"], "Customer ID"),
        (["id", "CustomerID", "account_id", "household_id"], "CustomerID"),
        (["customer_id", "customer_unique_id"], "customer_unique_id"),
        (["Kundennr", "employee_id"], "Kundennr"),
        (["employee_id", "salary"], "employee_id"),
        (["id_cliente", "referrer_customer_id", "customer_segment_id"], "id_cliente"),
        (["user_pseudo_id", "device_id"], "user_pseudo_id"),
    ],
)
def test_person_is_inferred_from_column_names(columns, expected):
    assert resolve_unit(columns, Schema(), None, False).column == expected


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "names",
    [
        ["name"],
        ["id"],
        ["pid"],
        ["order_id"],
        ["customer_id", "user_id"],
        ["employee_id", "client"],
    ],
)
def test_job_without_unit_is_refused_before_spending(job, names):
    table = pl.DataFrame({name: np.arange(4000) % 40 for name in [*names, "score"]})
    with pytest.raises(incrowd.UserError, match=r"`person=` .* `one_row_per_person=True`"):
        getattr(incrowd, job)(table, epsilon=1, **JOBS[job])
    assert incrowd.ledger().datasets == []


@pytest.mark.parametrize("stated", [{}, {"one_row_per_person": True}])
def test_frequent_customer_is_bounded_when_identifier_is_dropped(stated):
    ids = np.r_[np.arange(5000), np.full(400, 7)]
    table = make_table(ids, town=np.where(ids == 7, "Smallville", "Metropolis"))
    with seeded():
        release = incrowd.share(table, epsilon=1, drop="customer_id", **stated)
    assert release.data.columns == ["score", "town"]
    assert set(release.data["town"]) == {"Metropolis"}
    assert "for each person, as identified by 'customer_id'" in repr(release)


@pytest.mark.parametrize("job", JOBS)
def test_inferred_person_passes_record_and_replay(job):
    table = make_table(np.arange(2500)).cast(pl.String)

    def run(frame):
        return released(getattr(incrowd, job)(frame, epsilon=3, **JOBS[job]))

    output = assert_private(run, table, *hostile_neighbours(table, "customer_id")[2:])
    assert "'person': 'customer_id'" in output["json"]


def test_repeated_identifier_gives_histories_and_exact_counts():
    table = make_table(np.arange(9000) // 3)
    with seeded():
        rows = incrowd.share(table, epsilon=3).data
        [count] = incrowd.summarize(table, epsilon=3).table["count"]
    assert rows.height / rows["customer_id"].n_unique() == pytest.approx(3, abs=0.2)
    assert count == pytest.approx(9000, rel=0.02)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"person": "order_id"}, "does not protect persons"),
        ({"person": "account_id"}, "does not protect persons"),
        ({"person": "email"}, "occurs under several values"),
        ({"one_row_per_person": True}, "does not hold"),
    ],
)
def test_contradicted_unit_is_refused(options, error):
    rows = np.arange(9000)
    table = make_table(rows // 3, order_id=rows, account_id=rows, email=rows)
    with seeded(), pytest.raises(incrowd.UserError, match=f"{error}.*`person='customer_id'`"):
        incrowd.summarize(table, epsilon=1, **options)


def test_coarser_unit_and_schema_override_are_accepted():
    rows = np.arange(9000)
    table = make_table(rows // 3, household_id=rows // 6, order_id=rows)
    schema = {"columns": {"customer_id": {"kind": "category"}}}
    with seeded():
        assert incrowd.summarize(table, epsilon=1, person="household_id").to_dict()["person"]
        assert incrowd.summarize(table, epsilon=1, person="order_id", schema=schema)


@pytest.mark.parametrize("job", JOBS)
def test_rows_without_person_are_reported(job):
    table = make_table([index // 2 if index % 10 > 2 else None for index in range(10_000)])
    with seeded():
        result = getattr(incrowd, job)(table, epsilon=1, **JOBS[job])
    assert result.to_dict()["rows_without_person"] == pytest.approx(3000, abs=350)
    assert "rows have no 'customer_id', and were left out" in repr(result)


def test_one_row_per_person_keeps_rows_without_identifier():
    table = make_table([index if index % 2 else None for index in range(10_000)])
    with seeded():
        result = incrowd.summarize(table, epsilon=1, one_row_per_person=True)
    assert result.table["count"].item() == pytest.approx(10_000, abs=50)


@given(st.integers(0, 10**25), st.integers(1, 9))
def test_number_formats_of_one_key_are_one_person(number, offset):
    cells = [str(number), f"00{number}", f"{number}.0", f" {number} ", str(number * 10 + offset)]
    *same, other = normalize_person_keys(pl.Series(cells))
    assert set(same) == {str(number)} != {other}


def test_person_with_many_spellings_counts_once():
    spellings = [f"{'0' * zeros}7" for zeros in range(200)]
    spellings += [
        "".join(c.upper() if n >> i & 1 else c for i, c in enumerate("abcdefgh@x.com"))
        for n in range(200)
    ]
    table = make_table([*map(str, range(100, 2100)), *spellings], town="Metropolis")
    engine = LocalBackend(Table.of(table), "customer_id")
    [units, keys] = engine.aggregate([UnitCount(), PartitionSelection(text("town"), cap=5)])
    assert (units // ROW_SCALE).tolist() == [2000, 2, 0]
    assert keys.rows() == [("Metropolis", 2002)]


def test_release_omits_names_of_unreleased_columns(tmp_path):
    ids = np.arange(3000)
    table = make_table(ids, a_diagnosis=ids % 2, a_comment=[f"note {index}" for index in ids])
    schema = {
        "rules": ["a_diagnosis >= 0"],
        "columns": {"a_diagnosis": {"min": 0}, "score": {"min": 0}},
    }
    with seeded():
        result = incrowd.share(
            table, tmp_path / "out", epsilon=3, drop="a_diagnosis", schema=schema, report=False
        )
    content = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert "diagnosis" not in content
    assert "comment" not in content
    assert json.loads((tmp_path / "out" / "certificate.json").read_text())["public"]["schema"] == {
        "rules": [],
        "columns": {"score": {"min": 0}},
    }
    assert "Left out 'a_comment'" in repr(result)
    assert result.to_dict()["columns"]["dropped"].keys() == {"customer_id", "a_comment"}


def test_estimator_keeps_row_as_its_unit():
    table = make_table(np.arange(3000) // 3)
    with seeded():
        model = incrowd.PrivateRegression(epsilon=3, family="linear", terms="1").fit(
            table, table["score"]
        )
    assert model.result_.to_dict()["unit"] == "row"
