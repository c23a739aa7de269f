import json
from unittest import mock

import polars as pl
import pytest
from support.cli import run_command
from support.noise import seeded
from support.unit import with_unit

import incrowd
from incrowd.commands.runner import open_private_job
from incrowd.core.backends.local import LocalBackend
from incrowd.spec.expressions import level
from incrowd.spec.queries import Axis, Count

TABLE = pl.DataFrame({"name": ["Zebulon"] * 50, "age": range(50)})


def count(data=TABLE, charged=True, **privacy):
    with seeded(), open_private_job(data, "count", with_unit(privacy), charged) as run:
        query = Count((Axis(level("name", ["Zebulon"]), 2),))
        run.session.measure([(query, run.session.budget.rho_left)], "count")
        return run.get_guarantee()


def command(*arguments):
    return run_command(["ledger", *arguments])


def test_unused_ledger_is_empty():
    assert json.loads(command("--json")) == {"datasets": []}
    assert "nothing yet" in command()


def test_job_is_charged_and_prints_total():
    guarantee = count(epsilon=1, dataset="crm")
    assert "Total so far: ε = 1, δ = 1e-09 on the data set crm" in guarantee.describe()
    (listed,) = json.loads(command("--json"))["datasets"]
    assert listed == guarantee.total
    assert [listed[key] for key in ("name", "epsilon", "delta", "cap")] == ["crm", 1, 1e-9, None]


def test_renamed_file_keeps_its_dataset(tmp_path):
    TABLE.write_csv(tmp_path / "a.csv")
    TABLE.select("age", "name").write_parquet(tmp_path / "b.parquet")
    totals = [count(data, epsilon=1).total for data in (*tmp_path.iterdir(), TABLE)]
    assert [total["jobs"] for total in totals] == [1, 2, 3]
    assert totals[-1]["epsilon"] == pytest.approx(3**0.5, rel=0.04)


def test_uncharged_run_does_not_touch_ledger(ledger_path):
    assert "Total" not in count(epsilon=1, charged=False).describe()
    assert not ledger_path.exists()


def test_job_past_cap_reads_no_row():
    incrowd.ledger("crm", cap=1)
    with mock.patch.object(LocalBackend, "aggregate") as totals:
        with pytest.raises(incrowd.UserError, match="past its cap"):
            count(epsilon=2, dataset="crm")
        totals.assert_not_called()


def test_ledger_stores_no_personal_data(ledger_path):
    count(epsilon=1)
    assert b"Zebulon" not in ledger_path.read_bytes()


def test_changes_of_cap_are_logged_and_keep_what_they_do_not_name():
    command("--dataset", "crm", "--cap", "2", "--delta", "1e-7", "--person", "id", "--reason", "Q1")
    command("--dataset", "crm", "--cap", "3")
    command("--dataset", "crm", "--remove-cap", "--reason", "retired")
    changes = incrowd.ledger(changes=True).changes
    assert [(c["cap"], c["delta"], c["person"], c["reason"]) for c in changes] == [
        (2, 1e-7, "id", "Q1"),
        (3, 1e-7, "id", None),
        (None, None, None, "retired"),
    ]
    assert count(epsilon=9, dataset="crm").total["cap"] is None


def test_cap_can_follow_many_jobs():
    for _ in range(8):
        before = count(epsilon=1, dataset="crm").total
    (after,) = incrowd.ledger("crm", cap=4).datasets
    assert after["epsilon"] == pytest.approx(before["epsilon"], rel=0.01)
    assert count(epsilon=1, dataset="crm").total["jobs"] == 9


def test_releases_are_listed_by_data_set():
    count(epsilon=1, dataset="crm")
    count(epsilon=2, dataset="web")
    assert [job["epsilon"] for job in incrowd.ledger("web", releases=True).releases] == [2]
    assert "done" in command("--releases")


@pytest.mark.parametrize(
    ("keywords", "word"),
    [
        ({"cap": 1}, "`dataset=`"),
        ({"dataset": "crm", "cap": -1}, "positive"),
        ({"dataset": "crm", "cap": float("nan")}, "positive"),
        ({"dataset": "crm", "cap": 1, "delta": 0}, "delta"),
        ({"dataset": "crm", "cap": 1, "unit": "cat"}, "`unit=`"),
        ({"dataset": "crm", "cap": 1, "unit": "row", "person": "id"}, "`unit=`"),
        ({"dataset": "crm", "unit": "row"}, "`cap=EPSILON`"),
        ({"dataset": "crm", "remove_cap": True}, "no cap"),
        ({"dataset": "crm"}, "crm"),
        ({"dataset": " ", "cap": 1}, "printable"),
    ],
)
def test_bad_options(keywords, word):
    with pytest.raises(incrowd.UserError, match=word):
        incrowd.ledger(**keywords)
