"""JSON keys, struct fields and unnamed columns become names only through noisy answers."""

import json

import numpy as np
import polars as pl
import pytest
from support.noise import seeded
from support.replay import assert_private, released

import incrowd
from incrowd import UserError
from incrowd.commands.optional_columns import ColumnOptions
from incrowd.commands.runner import open_private_job

ORDINARY = ("customer_id", "spend", "plan", "age")


def make_records(count=3000, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"customer_id": n, "spend": int(rng.integers(99)), "plan": "ab"[n % 2], "age": 20 + n % 50}
        for n in range(count)
    ]


def add_key(records, key, count):
    return [record | {key: 1} if n < count else record for n, record in enumerate(records)]


def write_records(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def select_columns(data, seed=0, options=None, **privacy):
    """The job's columns, and the fraction of ρ that their selection cost."""
    privacy = {"epsilon": 1} | privacy
    with (
        seeded(seed),
        open_private_job(data, "test", privacy, False, column_options=options) as run,
    ):
        assert run.session.columns == run.table.columns == tuple(run.table.collect().columns)
        return run.table.columns, 1 - run.session.budget.rho_left / run.session.budget.rho


@pytest.mark.parametrize("count", [600, 3000])
def test_ordinary_keys_are_selected_in_order(tmp_path, count):
    path = write_records(tmp_path / "a.jsonl", make_records(count))
    for seed in range(3):
        columns, cost = select_columns(path, seed)
        assert columns == ORDINARY
        assert cost < (0.15 if count < 1000 else 0.05)


def test_common_optional_key_is_selected_and_rare_one_is_not(tmp_path):
    records = add_key(add_key(make_records(), "coupon", 900), "hiv_status", 40)
    assert select_columns(write_records(tmp_path / "a.jsonl", records))[0] == (*ORDINARY, "coupon")


def test_records_that_share_no_key_list_keep_their_keys(tmp_path):
    rng, flags = np.random.default_rng(0), [f"flag_{letter}" for letter in "abcdefghij"]
    records = [r | {f: 1 for f in flags if rng.random() < 0.4} for r in make_records(5000)]
    columns, cost = select_columns(write_records(tmp_path / "a.jsonl", records))
    assert columns == (*ORDINARY, *flags)
    assert cost < 0.15


def test_keys_that_options_or_schema_name_are_public(tmp_path):
    path = write_records(tmp_path / "a.jsonl", add_key(make_records(), "rare", 3))
    options = ColumnOptions(["rare,absent", None], "spend ~ np.log(x.y) + C(plan) + `a b`")
    columns, _ = select_columns(path, options=options, schema={"columns": {"declared": {}}})
    assert columns == (*ORDINARY, "declared", "rare", "absent", "x.y", "a b")


def test_misspelled_key_is_reported(tmp_path):
    path = write_records(tmp_path / "a.jsonl", make_records())
    with seeded(), pytest.raises(UserError, match="Did you mean 'spend'"):
        incrowd.summarize(path, mean="spent", epsilon=1)
    with seeded(), pytest.raises(UserError, match="Did you mean 'customer_id'"):
        incrowd.summarize(path, mean="spend", person="customerid", epsilon=1)


def test_too_few_records_are_refused_with_remedy(tmp_path):
    with pytest.raises(UserError, match="Declare the columns in a schema"):
        select_columns(write_records(tmp_path / "a.jsonl", make_records(20)))


def test_optional_identifier_of_person_is_not_ignored(tmp_path):
    records = [{"account_id": n, "spend": 1} for n in range(3000)]
    path = write_records(tmp_path / "a.jsonl", add_key(records, "customer_id", 1200))
    with pytest.raises(UserError, match="Give `person=`"):
        select_columns(path)


def make_struct_frame(records):
    rows = [{"customer_id": r.pop("customer_id"), "profile": r} for r in map(dict, records)]
    return pl.DataFrame(rows, infer_schema_length=None)


def test_struct_fields_are_selected_and_sorted(tmp_path):
    frame = make_struct_frame(add_key(make_records(), "hiv_status", 40))
    frame.write_parquet(tmp_path / "a.parquet")
    for data in (frame, frame.to_arrow(), tmp_path / "a.parquet"):
        expected = ("customer_id", "profile.age", "profile.plan", "profile.spend")
        assert select_columns(data)[0] == expected


@pytest.mark.parametrize(("filled_count", "expected"), [(21, ()), (2500, ("column_3",))])
def test_unnamed_column_is_selected_by_noisy_count(tmp_path, filled_count, expected):
    lines = [f"{n},{n % 7},{'x' * (n < filled_count)}" for n in range(3000)]
    (path := tmp_path / "a.csv").write_text("\n".join(["customer_id,spend,", *lines]))
    assert select_columns(path)[0] == ("customer_id", "spend", *expected)


@pytest.mark.parametrize("source", ["json", "json by row", "struct"])
def test_record_and_replay_with_new_keys(tmp_path, source):
    """The neighbours bring a key to 30 people, add 300 keys, and reverse the order of keys."""
    records = add_key(add_key(make_records(1500), "coupon", 700), "hiv_status", 29)
    person = {"customer_id": -1, "spend": 5, "plan": "a", "age": 30}
    additions = [
        [person | {"hiv_status": 1}],
        [person | {f"zebulon{n}": n for n in range(300)}],
        [dict(reversed(person.items()))],
    ]
    if source != "json by row":
        additions.append([person | {f"zebulon{n % 9}": 1, "coupon": 1} for n in range(2000)])

    def job(rows):
        if source == "json by row":
            rows = [{k: v for k, v in row.items() if k != "customer_id"} for row in rows]
        data = (
            make_struct_frame(rows)
            if source == "struct"
            else write_records(tmp_path / "a.jsonl", rows)
        )
        unit = {"one_row_per_person": source == "json by row"}
        release = incrowd.share(data, epsilon=3, **unit)
        return released(release) | {"rows": release.data.write_csv()}

    outputs = assert_private(job, records, *([*added, *records] for added in additions))
    header = outputs["rows"].partition("\n")[0]
    assert "coupon" in header
    assert "hiv_status" not in repr(outputs)
