"""How many rows break each of a schema's rules, in the real table and the protected one."""

from dataclasses import replace

import polars as pl

from incrowd.blocks import TextTable
from incrowd.reporting.document import Finding, Grade, Section, render_note
from incrowd.spec.rules import DerivedColumn, Rules, find_violations, read_rules
from incrowd.spec.schema import Schema

MAX_REAL_SHARE = 0.05  # a rule that more of the real rows break may be wrong


def build_rule_section(
    real: pl.DataFrame, protected: pl.DataFrame, schema: Schema, label: str = "Synthetic"
) -> Section | None:
    rules = read_rules(schema, None)
    declared = {name: d for name, d in rules.derived.items() if schema[name].derive}
    rules = replace(rules, derived=declared)
    real_counts, counts = _count_violations(rules, real), _count_violations(rules, protected)
    rows = [(rule, count, counts[rule]) for rule, count in real_counts.items() if rule in counts]
    if not rows:
        return None
    grade: Grade = "good"
    text = f"No {label.lower()} row breaks a rule."
    if max_count := max(count for *_, count in rows):
        grade, text = "poor", f"A rule is broken in {max_count:,} {label.lower()} rows."
    elif (real_share := max(count for _, count, _ in rows) / real.height) > MAX_REAL_SHARE:
        grade, text = "fair", f"{text} But {real_share:.1%} of real rows break one, so check it."
    cells = [(rule, count, f"{count / real.height:.2%}", counts[rule]) for rule, count, _ in rows]
    return Finding("Rules", grade, text).make_section(
        {"rules": [dict(zip(("rule", "real", "protected"), row, strict=True)) for row in rows]},
        TextTable(["Rule", "Real rows that break it", "Their share", f"{label} rows"], cells),
        render_note(
            f"Poor is any {label.lower()} row that breaks a rule; take care is a rule that over "
            f"{MAX_REAL_SHARE:.0%} of real rows break. A derived column may differ by rounding."
        ),
    )


def _count_violations(rules: Rules, frame: pl.DataFrame) -> dict[str, int]:
    """Rules are checked on the table's cells; only the columns that it lacks are computed."""
    counts = {}
    for name, derived in rules.within(frame.columns).derived.items():
        expected = derived.values(frame)
        if name in frame.columns:
            counts[f"{name} = {derived.sql}"] = _count_mismatches(frame[name], expected, derived)
        else:
            frame = frame.with_columns(expected)
    checks = Rules(rules.checks).within(frame.columns).checks
    return {check: int(find_violations(check, frame).sum()) for check in checks} | counts


def _count_mismatches(given: pl.Series, expected: pl.Series, derived: DerivedColumn) -> int:
    if given.dtype.is_numeric() and expected.dtype.is_numeric():
        # A last declared decimal may have been rounded the other way.
        tolerance = 1.01 * 10.0**-derived.decimals if derived.decimals else 1e-6
        return int(((given.cast(pl.Float64) - expected).abs() > tolerance).sum())
    pair = pl.DataFrame({"given": given, "expected": expected})
    return int(find_violations("given = expected", pair).sum())
