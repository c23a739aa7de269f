import numpy as np
import polars as pl
import pytest

from incrowd.reporting.sections.rules import build_rule_section
from incrowd.reporting.sections.segments import build_lift_section, build_segment_section
from incrowd.spec.schema import parse_schema


def campaign(seed, lift):
    rng, rows = np.random.default_rng(seed), 4000
    arm, age = rng.choice(["<b>mail", "none"], rows), rng.integers(18, 80, rows)
    bought = rng.random(rows) < age / 200 + lift * (arm != "none")
    return pl.DataFrame({"arm": arm, "age": age, "empty": None, "y": np.where(bought, "yes", "no")})


def rate(frame):
    return (frame["y"] == "yes").mean()


def test_segments_are_ordered_by_explained_variance():
    real, released = campaign(0, 0.02), campaign(1, 0.02)
    section = build_segment_section(real, released, ["y"])
    first = section.data["segments"][0]
    is_young = pl.col("age") < int(first["segment"].removeprefix("under "))
    assert first["column"] == "age"
    assert first["real"] == pytest.approx(rate(real.filter(is_young)))
    assert first["protected"] == pytest.approx(rate(released.filter(is_young)))
    assert "<b>" not in section.html
    assert build_segment_section(real, released, []) is None


def test_lost_lift_is_graded_poor():
    real = campaign(0, 0.2)
    kept, lost = (build_lift_section(real, r, "arm", "none", ["y"]) for r in (real, campaign(1, 0)))
    lift = rate(real.filter(arm="<b>mail")) - rate(real.filter(arm="none"))
    assert kept.data["lifts"]["each"][0]["real"] == pytest.approx(lift)
    assert [section.findings[0].grade for section in (kept, lost)] == ["good", "poor"]
    assert build_lift_section(real, real, None, None, ["y"]) is None


def test_broken_rules_are_counted_in_both_tables():
    derived = {"fee": {"derive": "a * 0.17", "decimals": 2}, "gap": {"derive": "b - a"}}
    schema = parse_schema({"rules": ["gap >= 0", "absent > 0"], "columns": derived})
    real = pl.DataFrame({"a": [10, 20, 30], "b": [5, None, 40], "fee": [1.7, 3.41, 9.0]})
    section = build_rule_section(real, real[1:2], schema)
    assert section.data["rules"] == [
        {"rule": "gap >= 0", "real": 1, "protected": 0},
        {"rule": "fee = a * 0.17", "real": 1, "protected": 0},
    ]
    assert section.findings[0].grade == "fair"
    assert build_rule_section(real, real, schema).findings[0].grade == "poor"
    assert build_rule_section(real, real, parse_schema({})) is None
