import hashlib
import sqlite3
from contextlib import closing, suppress

import dp_accounting
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd import UserError
from incrowd.core.accounting import ORDERS
from incrowd.core.budget import Budget, Charge
from incrowd.core.ledger import Ledger, LedgerEntry, make_default_name


def reserved(epsilon, delta=1e-9, dataset="crm", unit="row", person=None, ledger=None):
    entry = LedgerEntry(epsilon, delta, ledger)
    entry.reserve("test", dataset, ["age", "job"], unit, person)
    return entry


def spend(*args, **keywords):
    with reserved(*args, **keywords) as entry:
        return entry.total


def total():
    (account,) = Ledger().accounts()
    return account.total()


def reference_curve(event):
    accountant = dp_accounting.rdp.RdpAccountant(list(ORDERS[(ORDERS >= 20) & (ORDERS < 300)]))
    return accountant.compose(event)


def make_nonlinear_charge(budget, rho):
    """A charge that equals ρ-zCDP at the budget's order, and soars above it as DP-SGD's does."""
    return Charge("steps", rho, curve=tuple(rho * ORDERS * np.maximum(ORDERS / budget.order, 0.8)))


@pytest.mark.parametrize("epsilon", [0.001, 0.3, 1, 3, 50, 1e6])
@pytest.mark.parametrize("delta", [1e-9, 1e-5])
def test_total_of_one_job_equals_its_guarantee(epsilon, delta):
    assert spend(epsilon, delta) == total()
    assert (total()["epsilon"], total()["delta"]) == (epsilon, delta)


def test_totals_match_independent_accountant():
    for _ in range(4):
        spend(0.25)
    noise = (2 * Budget(0.25, 1e-9).rho) ** -0.5
    reference = reference_curve(dp_accounting.GaussianDpEvent(noise * 0.5))  # four of them
    assert total()["epsilon"] == pytest.approx(reference.get_epsilon(0.8e-9), rel=1e-4)
    assert total()["epsilon"] < 0.52
    assert total()["delta"] == pytest.approx(0.8e-9 + 4 * 0.2e-9)


def test_nonlinear_curve_is_stored_immediately():
    with reserved(1) as entry:
        charge = make_nonlinear_charge(entry.budget, entry.budget.rho)
        entry.budget.spend([charge])
        assert np.all(Ledger().accounts()[0].curve >= charge.divergences())
    assert total()["epsilon"] == 1
    assert 1.4 < spend(1)["epsilon"] < 1.45


def test_nonlinear_curve_above_cap_is_refused():
    Ledger().set_cap("crm", 1.4, 1e-15)  # an order above the job's own
    with pytest.raises(UserError, match="past its cap"), reserved(1, 1e-9) as entry:
        entry.budget.spend([make_nonlinear_charge(entry.budget, entry.budget.rho)])
    assert total()["epsilon"] == 0


@pytest.mark.parametrize("error", [UserError, KeyboardInterrupt])
def test_stopped_job_is_charged_what_it_spent(error):
    with suppress(error), reserved(2) as entry:
        assert total()["epsilon"] == 2
        entry.budget.spend([Charge("count", Budget(0.5, 1e-9).rho)])
        raise error
    assert total()["epsilon"] == pytest.approx(0.5)
    assert [job["state"] for job in Ledger().jobs()] == ["stopped"]


def test_job_failing_before_first_query_is_not_charged():
    with suppress(UserError), reserved(2):
        raise UserError
    assert Ledger().accounts() == []


def test_cap_admits_job_of_equal_epsilon():
    Ledger().set_cap("crm", 1, 1e-9)
    with pytest.raises(UserError, match="past its cap"):
        spend(1.0001)
    assert spend(1)["epsilon"] == 1
    with pytest.raises(UserError, match="Have the cap raised"):
        spend(0.001)


def test_refusal_names_largest_job_that_fits():
    Ledger().set_cap("crm", 2, 1e-9)
    spend(1.5)
    with pytest.raises(UserError) as refusal:
        spend(1.5, 1e-6)
    fits = float(str(refusal.value).split("fits is ε = ")[1].split(". ")[0])
    assert 1.99 < spend(fits, 1e-6)["epsilon"] <= 2


def test_later_cap_counts_earlier_jobs():
    spend(1)
    Ledger().set_cap("crm", 1.2, 1e-9)
    with pytest.raises(UserError, match="past its cap"):
        spend(1)
    with pytest.raises(UserError, match="`delta=` must be larger"):
        Ledger().set_cap("crm", 5, 1e-10)


@given(st.lists(st.tuples(st.floats(0.01, 2), st.sampled_from([1e-12, 1e-9, 1e-5])), max_size=6))
def test_no_sequence_of_jobs_passes_cap(tmp_path_factory, jobs):
    ledger = Ledger(tmp_path_factory.mktemp("capped") / "ledger.sqlite")
    ledger.set_cap("crm", 2, 1e-9)
    rho = key_delta = 0
    for epsilon, delta in jobs:
        with suppress(UserError), reserved(epsilon, delta, ledger=ledger) as entry:
            rho, key_delta = rho + entry.budget.rho_left, key_delta + entry.budget.delta_left
            assert entry.budget.delta_left > 0
    assert key_delta < 1e-9
    if rho:
        reference = reference_curve(dp_accounting.GaussianDpEvent((2 * rho) ** -0.5))
        assert reference.get_epsilon(1e-9 - key_delta) <= 2.001


def test_delta_does_not_run_out_under_cap():
    Ledger().set_cap("crm", 3, 1e-9)
    for _ in range(40):
        with reserved(0.1) as entry:
            assert entry.budget.delta_left > 1e-13
    assert total()["delta"] == 1e-9


@pytest.mark.parametrize(
    ("cap", "first", "other"),
    [
        (("person", None), ("person", "id"), ("row", None)),
        (("person", "id"), ("person", None), ("person", "household")),
        ((None, None), ("person", "id"), ("row", None)),
        ((None, None), ("person", "id"), ("person", "household")),
    ],
)
def test_cap_refuses_another_unit(cap, first, other):
    Ledger().set_cap("crm", 5, 1e-9, *cap)
    spend(1, unit=first[0], person=first[1])
    with pytest.raises(UserError, match="another unit"):
        spend(1, unit=other[0], person=other[1])


def test_cap_on_rows_admits_job_for_persons():
    Ledger().set_cap("crm", 5, 1e-9, "row", None)
    assert spend(1, unit="person", person="id")["jobs"] == 1


def test_different_units_are_reported_as_mixed():
    spend(1)
    assert spend(1, unit="person", person="id")["unit"] == "mixed"


def test_unknown_dataset_must_be_named_under_any_cap():
    Ledger().set_cap("crm", 5, 1e-9)
    with pytest.raises(UserError, match="`dataset=`"):
        spend(1, dataset=None)
    spend(1, dataset="survey")
    total = spend(1, dataset=None)
    assert (total["name"], total["jobs"]) == ("survey", 2)


@pytest.mark.parametrize("spelling", ["CRM", " Crm ", "ｃｒｍ", "c_r_m"])
def test_name_variant_does_not_bypass_cap(spelling):
    Ledger().set_cap("crm", 1, 1e-9)
    spend(1)
    with pytest.raises(UserError, match="past its cap"):
        spend(1, dataset=spelling)


def test_earlier_run_does_not_bypass_cap():
    spend(1, dataset=None)
    Ledger().set_cap("crm", 1, 1e-9)
    with pytest.raises(UserError, match="`dataset=`"):
        spend(1, dataset=None)
    spend(1)
    with pytest.raises(UserError, match="past its cap"):
        spend(1, dataset=None)


def test_only_its_owner_can_read_new_ledger(ledger_path):
    spend(1)
    assert ledger_path.stat().st_mode & 0o077 == 0


def test_default_name_depends_on_set_of_columns_alone():
    assert (
        make_default_name(["Job ", "age"])
        == make_default_name(["age", "job"])
        != make_default_name(["age"])
    )


def test_reading_creates_no_file(ledger_path):
    assert Ledger().accounts() == []
    assert not ledger_path.exists()


def test_empty_file_is_new_ledger(ledger_path):
    ledger_path.touch()
    assert Ledger().jobs() == []
    assert spend(1)["epsilon"] == 1


def make_edit(statement):
    def edit(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute(statement)

    return edit


def flip_bit(path):
    with closing(sqlite3.connect(path)) as db:
        stored = np.array(db.execute("SELECT rho FROM jobs").fetchone(), ">f8").tobytes()
    path.write_bytes(path.read_bytes().replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda path: path.write_text("not a ledger" * 50), "not a database"),
        (lambda path: path.write_text("x"), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "malformed"),
        (flip_bit, "damaged"),
        (make_edit("DELETE FROM jobs"), "damaged"),
        (make_edit("DROP TABLE caps"), "no such table"),
        (make_edit("PRAGMA user_version = 3"), "newer"),
        (make_edit("PRAGMA application_id = 0"), "not a ledger"),
    ],
)
def test_damaged_or_newer_ledger_is_refused_and_left_untouched(ledger_path, damage, word):
    spend(1)
    damage(ledger_path)
    before = ledger_path.read_bytes()
    for use in (lambda: spend(1), Ledger().accounts, lambda: Ledger().set_cap("crm", 9, 1e-9)):
        with pytest.raises(UserError, match=word):
            use()
    assert [path.read_bytes() for path in ledger_path.parent.iterdir()] == [before]


def test_uncreatable_ledger_raises_user_error(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "ledger.sqlite"):
        with pytest.raises(UserError, match="INCROWD_LEDGER"):
            spend(1, ledger=Ledger(path))


def test_changing_orders_needs_new_format_version():
    digest = hashlib.sha256(" ".join(f"{order:.6g}" for order in ORDERS).encode()).hexdigest()
    assert digest[:12] == "05c1b6bbb99d"
