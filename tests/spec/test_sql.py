from datetime import date, datetime, time, timedelta

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.noise import make_session
from support.replay import assert_private

from incrowd import UserError
from incrowd.commands import runner
from incrowd.core.kernels.expressions import evaluate_numbers
from incrowd.core.kernels.partition import Partition
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import constant, number
from incrowd.spec.queries import Axis, Count, Stack, Sum
from incrowd.spec.rules import DerivedColumn
from incrowd.spec.sql import SIGNATURES, compile_condition
from incrowd.spec.views import Where

ROWS = pl.DataFrame(
    {
        "a": [1, -7, None, 12, 0],
        "Day Mins": [265.1, 0.5, 2.5, None, -1.5],
        "word": ["Web", "it's", None, "50%", "a.c"],
        "flag": [True, False, None, True, False],
        "d": [date(2016, 2, 29), date(2017, 1, 1), None, date(2015, 12, 31), date(2024, 7, 4)],
        "at": [datetime(2016, 3, 1, 13, 30), None, *[datetime(2016, 1, 1)] * 3],
        "opens": [time(9, 30), time(0), None, time(23, 59, 59), time(9, 29)],
    }
)


KINDS = ["integer", "number", "category", "boolean", "date", "datetime", "time"]
FORMATS = {name: ColumnFormat(kind) for name, kind in zip(ROWS.columns, KINDS, strict=True)}


def evaluate_condition(sql, frame):
    return evaluate_numbers(compile_condition(sql, FORMATS), Partition.of(frame, None))


def evaluate(sql, frame=ROWS):
    return DerivedColumn("x", sql).values(frame).to_list()


EXPRESSIONS = [
    'a + 2 * "Day Mins" - 1',
    'round("Day Mins" * 0.17, 2)',
    'round("Day Mins") + floor("Day Mins") + ceil("Day Mins")',
    "-a % 5",
    "a / 4",
    "abs(a) + power(2, a)",
    "least(a, 3) + greatest(a, 3, 4)",
    "coalesce(nullif(a, 1), 99)",
    "a between 0 and 5 or not flag",
    "a not between 0 and 5 and flag",
    "a not in (1, 12)",
    "a in (1, null)",
    "word is null",
    "word is not null",
    "flag is true",
    "a is distinct from 1",
    "word = 'it''s'",
    "word like '_e%'",
    "word not like 'a.%'",
    "upper(word) || '-' || a",
    "length(lower(word))",
    "case when a > 5 then 'big' when a > 0 then 'small' end",
    "case word when 'Web' then 1 else 0.5 end",
    "if(flag, a, 0)",
    "d >= '2016-03-01'",
    "d < date '2017-01-01'",
    '"at" > d',
    "d + cast(a as int)",
    "d - date '2016-01-01'",
    "cast(d + interval 1 year as date)",
    "cast(d - interval '2 months' as date)",
    "year(d) * 10000 + quarter(d) * 1000 + month(d) * 50 + day(d)",
    "extract(month from d) + dayofyear(d) + week(d)",
    'hour("at")',
    "monthname(d) || dayname(d)",
    "make_date(year(d), month(d), 1)",
    "7",
    "opens >= '09:30'",
    "hour(opens)",
]


@pytest.mark.parametrize("sql", EXPRESSIONS)
def test_expression_matches_duckdb(sql):
    expected = [row[0] for row in duckdb.from_arrow(ROWS.to_arrow()).select(sql).fetchall()]
    numeric = all(isinstance(cell, float | int | None) for cell in expected)
    assert evaluate(sql) == (pytest.approx(expected) if numeric else expected)


def test_make_date_is_null_for_invalid_parts():
    parts = pl.DataFrame(
        {"y": [2016, 2017, 2016, 2016], "m": ["February", "feb", "JUL", "x"], "d": [29, 29, 4, 1]}
    )
    assert evaluate("make_date(y, m, d)", parts) == [
        date(2016, 2, 29),
        None,
        date(2016, 7, 4),
        None,
    ]


def test_weeknum_matches_strftime():
    days = [date(2015, 1, 1) + timedelta(n) for n in range(3000)]
    # %U starts at 0 unless the year starts on a Sunday.
    expected = [int(f"{d:%U}") + (date(d.year, 1, 1).weekday() != 6) for d in days]
    assert evaluate("weeknum(d)", pl.DataFrame({"d": days})) == expected


def test_rounding_errors_do_not_break_equality():
    assert evaluate("a + 0.2 = 0.3", pl.DataFrame({"a": [0.1]})) == [True]


def test_derived_column_may_be_time_or_identifier():
    assert DerivedColumn("x", '"at"', "time").values(ROWS)[0] == time(13, 30)
    assert DerivedColumn("x", "'09:30'", "time").values(ROWS)[0] == time(9, 30)
    assert DerivedColumn("x", "a + 1", "identifier").values(ROWS)[0] == 2


def test_column_name_is_never_pattern():
    assert evaluate('"^a.*$" + "*"', pl.DataFrame({"^a.*$": [1], "*": [2], "ab": [9]})) == [3]


@pytest.mark.parametrize(
    "sql",
    [
        "",
        "a >",
        "a b",
        "a > 1; drop table t",
        "__import__('os')",
        "read_csv('x')",
        "a in (select 1)",
        "sum(a) > 0",
        "lag(a) over ()",
        "t.a > 1",
        "*",
        "make_date(a)",
        "d + interval a day",
        "(" * 1500 + "a" + ")" * 1500,
        "a" + " + 1" * 200,
        "a" * 5000,
    ],
)
def test_unsupported_sql_is_rejected(sql):
    with pytest.raises(UserError):
        evaluate(sql)


LEAVES = st.sampled_from([*(f'"{name}"' for name in ROWS.columns), "0", "1e300", "'x'", "null"])
OPERATORS = st.sampled_from(["+", "-", "*", "/", "%", "<", "=", "and", "||", "like"])


def _extend_expressions(parts):
    def call(name):
        size = 2 if "*" in SIGNATURES[name] else len(SIGNATURES[name].split())
        return st.lists(parts, min_size=size, max_size=size).map(
            lambda arguments: f"{name}({', '.join(arguments)})"
        )

    calls = st.sampled_from(sorted(SIGNATURES)).flatmap(call)
    return calls | st.tuples(parts, OPERATORS, parts).map(lambda p: f"({' '.join(p)})")


RANDOM_SQL = st.recursive(LEAVES, _extend_expressions, max_leaves=5)


@given(st.lists(RANDOM_SQL, min_size=5, max_size=5))
def test_mixed_types_never_raise(sqls):
    for sql in sqls:
        assert len(evaluate(sql)) == ROWS.height


@pytest.mark.parametrize("sql", EXPRESSIONS)
def test_private_condition_matches_duckdb_on_typed_and_text_cells(sql):
    relation = duckdb.from_arrow(ROWS.to_arrow())
    first = relation.select(sql).fetchall()[0][0]
    condition = sql if isinstance(first, bool) else f"({sql}) >= '{first}'"
    expected = np.array(relation.select(condition).fetchall(), float).ravel()
    for frame in (ROWS, ROWS.cast(pl.String)):
        np.testing.assert_array_equal(evaluate_condition(condition, frame), expected)


def test_session_counts_only_rows_where_condition_is_true():
    session = make_session(pl.concat([ROWS] * 100), epsilon=1e4)
    conditions = ("a > 0", "not a > 0", "a is null", "true", "null")
    views = [(Where(compile_condition(sql, FORMATS)),) for sql in conditions]
    answers = session.measure([(Count((Axis(constant(0), 1),), v), 1000) for v in views], "test")
    assert [round(answer.values[0]) for answer in answers] == [200, 200, 100, 500, 0]


def test_condition_rejects_unknown_column():
    with pytest.raises(UserError, match="Did you mean 'word'"):
        compile_condition("wrod = 'x'", FORMATS)


EXTREME_CELLS = [
    "1e308",
    "-9223372036854775808",
    "inf",
    "9999-12-31",
    "0001-01-01",
    "+262142-12-31",
]
EXTREME_CELLS += ["23:59:60", "(\\é", "_%" * 250, "x" * 5000, "true", "0", "", None]
EXTREME_ROWS = pl.DataFrame(dict.fromkeys(ROWS.columns, EXTREME_CELLS))


def assert_rows_are_independent(sql, frame):
    separate = [evaluate_condition(sql, row) for row in frame.iter_slices(1)]
    np.testing.assert_array_equal(evaluate_condition(sql, frame), np.concatenate(separate))
    assert not evaluate_condition(sql, frame.clear()).size


@given(RANDOM_SQL)
def test_condition_never_raises_and_reads_one_row(sql):
    assert_rows_are_independent(sql, pl.concat([ROWS.cast(pl.String), EXTREME_ROWS]))


@pytest.mark.parametrize(
    "sql",
    [
        "monthname(d" + " + interval 9999 year" * 40 + ") = 'May'",
        "monthname(date(word) + 999999) = 'May'",
        "word like concat(" + ", ".join(["word"] * 200) + ")",
    ],
    ids=["interval", "days", "pattern"],
)
def test_extreme_condition_does_not_raise(sql):
    assert_rows_are_independent(sql, EXTREME_ROWS)


def test_power_does_not_depend_on_row_count():
    frame = pl.DataFrame({"a": [5, 6], "Day Mins": [63.4, 2.6]})
    assert_rows_are_independent('(power("Day Mins", a) - 1024345088.43424) * 1e9 = 0', frame)


@given(st.lists(st.integers(0, ROWS.height + EXTREME_ROWS.height - 1), min_size=1, max_size=20))
def test_filtered_queries_are_private(indices):
    sql = "case when word like '%e%' or a in (0, 12) then year(d) <> 2017 else not flag end"
    view = (Where(compile_condition(sql, FORMATS)),)
    amount = number("a", FORMATS["a"])
    queries = [Count((Axis(amount, 13),), view, cap=2), Sum(Stack((amount,)), 5.0, view)]

    def measure(frame):
        session = make_session(frame, 50, person="who", noise=runner.ExactNoise())
        return [m.values.tolist() for m in session.measure([(q, 1) for q in queries], "test")]

    others = ROWS.cast(pl.String).with_columns(who=pl.Series(list("aabcd")))
    added = pl.concat([ROWS.cast(pl.String), EXTREME_ROWS])[indices].with_columns(who=pl.lit("new"))
    assert_private(measure, others, pl.concat([added, others]))
