from itertools import product

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd import UserError
from incrowd.spec.contradictions import find_contradiction
from incrowd.spec.rules import find_violations, read_rules
from incrowd.spec.schema import parse_schema

COLUMNS = ["a", "b", "c", "word"]


def read(*rules, modelled=(), **derived):
    columns = {name: {"derive": sql} for name, sql in derived.items()}
    return read_rules(parse_schema({"rules": list(rules), "columns": columns}), COLUMNS, modelled)


def test_derived_columns_are_computed_after_their_inputs():
    rules = read("new < 99", new="c + 1", c="a * b")
    assert rules.complete(pl.DataFrame({"a": [2], "b": [3]})).row(0) == (2, 3, 6, 7)
    assert rules.inputs("new < 99") == ("a", "b")
    assert rules.linked == (("a", "b"),)
    assert not rules.within(["a"]).derived
    assert not rules.within(["a"]).checks


def test_derived_column_has_its_declared_kind_and_decimals():
    columns = {"b": {"derive": "a * 0.17", "decimals": 2}, "c": {"derive": "a", "kind": "integer"}}
    rules = read_rules(parse_schema({"columns": columns}), COLUMNS)
    assert rules.complete(pl.DataFrame({"a": [26.5]})).row(0) == (26.5, 4.51, 27)


def test_equation_derives_its_column_unless_that_must_be_modelled():
    assert list(read("a + b = c").derived) == ["c"]
    assert not read("c = a + b", modelled=["c"]).derived
    assert not read("c = abs(c)", "a = 3").derived
    assert list(read("a = b", "b = a").derived) == ["a"]


def test_excluded_column_removes_its_rules():
    derived = {"a": "b + 1", "c": "a * 2", "new": "a - 1", "word": "monthname(b)"}
    columns = {name: {"derive": sql} for name, sql in derived.items()}
    schema = parse_schema({"rules": ["new > 0", "c > b"], "columns": columns})
    rules = read_rules(schema, ["b", "c", "word"], left_out=["a"])
    assert (rules.checks, list(rules.derived)) == (("c > b",), ["word"])


def test_make_date_implies_validity_check():
    [check] = read(new="weeknum(make_date(a, word, b))").checks
    rows = pl.DataFrame({"a": [2017] * 3, "word": ["February"] * 3, "b": [28, 30, None]})
    assert find_violations(check, rows).to_list() == [False, True, False]


@pytest.mark.parametrize(
    ("rules", "keywords", "message"),
    [
        (["wrod = 'x'"], {}, "Did you mean 'word'"),
        ([], {"a": "nothing + 1"}, "no such column"),
        ([], {"a": "b", "b": "a"}, "circle"),
        ([], {"a": "a + 1"}, "circle"),
        ([], {"a": "b", "modelled": ["a"]}, "derives 'a'"),
        (["a > 5", "b > 0", "a < 3"], {}, "'a > 5' and 'a < 3'"),
        (["a < b", "b < c", "c <= a"], {}, "contradict"),
        (["word = 'x'", "word in ('y', 'z')"], {}, "contradict"),
        (["a is null", "a is not null"], {}, "contradict"),
        (["a + b > 1", "a + b < -1"], {}, "contradict"),
        (["a > date '2020-01-01'", "a < '2019-06-30'"], {}, "contradict"),
        (["1 = 2"], {}, "contradict"),
    ],
)
def test_invalid_schema_is_rejected_without_rows(rules, keywords, message):
    with pytest.raises(UserError, match=message):
        read(*rules, **keywords)


def test_satisfiable_rules_have_no_contradiction():
    assert not find_contradiction(["a > 0", "b > a", "b < 1e-12"])
    assert not find_contradiction(["word > 'a'", "word < 'b'", "word like 'a%'", "c", "c = true"])
    assert not find_contradiction(["a is null or b is null", "a < b"])


TERMS = st.sampled_from(["a", "b", "-3", "3"])
TESTS = st.tuples(TERMS, st.sampled_from(["<", "<=", "=", "<>"]), TERMS).map(" ".join)


@given(st.lists(TESTS | st.tuples(TESTS, TESTS).map(" or ".join), min_size=2, max_size=4))
def test_contradictions_match_brute_force(rules):
    grid = pl.DataFrame(list(product(range(-6, 7), repeat=2)), ["a", "b"], orient="row")
    possible = not pl.select(
        pl.any_horizontal(find_violations(r, grid) for r in rules).all()
    ).item()
    assert possible == (not find_contradiction(rules))
