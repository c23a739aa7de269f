from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from support.noise import seeded

import incrowd
from incrowd import Refusal
from incrowd.spec.rules import read_rules
from incrowd.spec.schema import parse_schema
from incrowd.synthesis.postprocessing.constraints import ConstrainedGenerator


@dataclass(frozen=True)
class BookingGenerator:
    """Independent columns, which know nothing of calendars."""

    def sample(self, rows, rng):
        return pl.DataFrame(
            {
                "month": rng.choice(["January", "February"], rows),
                "day": rng.integers(1, 32, rows),
                "start": rng.integers(0, 100, rows),
                "stop": rng.integers(0, 200, rows),
            }
        )


@dataclass(frozen=True)
class BookingPanelGenerator:
    def sample(self, rows, rng):
        people = rows // 10
        return (
            BookingGenerator()
            .sample(people * 10, rng)
            .with_columns(
                who=np.repeat(np.arange(people), 10),
                week=np.tile(np.arange(10), people),
                age=np.repeat(rng.integers(10, 60, people), 10),
            )
        )


def sample(base, rows, *rules, derived=None, **panel):
    columns = {name: {"derive": sql} for name, sql in (derived or {}).items()}
    parsed = read_rules(parse_schema({"rules": list(rules), "columns": columns}), None)
    generator = ConstrainedGenerator(
        base, parsed.checks, tuple(parsed.derived.values()), ("length", "day"), **panel
    )
    return generator.sample(rows, np.random.default_rng(0))


def test_invalid_dates_are_replaced_within_their_month():
    before = BookingGenerator().sample(9000, np.random.default_rng(0))
    after = sample(BookingGenerator(), 9000, derived={"date": "make_date(2017, month, day)"})
    assert not after["date"].has_nulls()
    assert after.filter(month="February")["day"].max() == 28
    assert after["month"].equals(before["month"])
    is_valid = (before["month"] == "January") | (before["day"] <= 28)
    assert after.filter(is_valid).drop("date").equals(before.filter(is_valid)[after.columns[:-1]])


def test_derived_column_satisfies_rules_and_keeps_column_order():
    rows = sample(
        BookingGenerator(), 5000, "length between 0 and 3", derived={"length": "stop - start"}
    )
    assert rows.columns[:2] == ["length", "day"]
    assert rows.height == 5000
    assert (rows["length"] == rows["stop"] - rows["start"]).all()
    assert set(rows["length"]) == {0, 1, 2, 3}


def test_unsatisfiable_rules_are_refused():
    with pytest.raises(Refusal, match="contradict each other or the data"):
        sample(BookingGenerator(), 100, "start > 50", "start + 1 < 10")


def test_panel_keeps_periods_and_time_invariant_columns():
    rules = "stop >= start", "age >= 18", "day <= age", "week < 5 or month = 'January'"
    rows = sample(BookingPanelGenerator(), 5000, *rules, person="who", time="week")
    assert rows["week"].to_list() == list(range(10)) * 500
    assert rows["who"].to_list() == np.repeat(np.arange(500), 10).tolist()
    assert rows.group_by("who").n_unique()["age"].max() == 1
    assert rows["age"].min() == 18
    assert (rows["stop"] >= rows["start"]).all()
    assert (rows["day"] <= rows["age"]).all()
    assert set(rows.filter(pl.col("week") >= 5)["month"]) == {"January"}


def test_panel_changes_only_violating_cells():
    before = BookingPanelGenerator().sample(5000, np.random.default_rng(0))
    after = sample(BookingPanelGenerator(), 5000, "stop >= start", person="who", time="week")
    untouched = ["who", "week", "age", "day", "month"]
    assert after[untouched].equals(before[untouched])


def test_shared_panel_satisfies_rules():
    rng, people = np.random.default_rng(0), 1500
    calls = rng.integers(0, 6, people * 6)
    panel = pl.DataFrame(
        {
            "who": np.repeat(np.arange(people), 6),
            "month": np.tile(np.arange(1, 7), people),
            "calls": calls,
            "sales": rng.binomial(calls, 0.5),
        }
    )
    schema = {"rules": ["sales <= calls"], "columns": {"misses": {"derive": "calls - sales"}}}
    with seeded():
        rows = incrowd.share(panel, person="who", time="month", schema=schema, epsilon=2).data
    assert rows["misses"].min() == 0
    assert (rows["misses"] == rows["calls"] - rows["sales"]).all()
    assert not rows.select("who", "month").is_duplicated().any()
    assert rows.height / rows["who"].n_unique() > 5.5
