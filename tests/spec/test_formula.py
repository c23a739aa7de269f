import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd import UserError
from incrowd.spec.formula import parse_formula

COLUMNS = ["y", "x", "z", "Churn?", "day mins", "who"]


def names(text, columns=COLUMNS):
    return [":".join(f.name for f in term) for term in parse_formula(text, columns, "who").terms]


def test_non_identifier_names_parse_bare_or_quoted():
    formula = parse_formula("Churn? ~ day mins + np.log(`day mins`) + Q('day mins'):x", COLUMNS)
    assert formula.columns == ("Churn?", "day mins", "x")
    assert formula.outcome.column == "Churn?"


def test_dot_excludes_outcome_and_person():
    assert names("y ~ . - z") == ["", "x", "Churn?", "day mins"]


@pytest.mark.parametrize(
    "term",
    [
        "scale(x)",
        "center(x)",
        "poly(x, 2)",
        "bs(x, df=3)",
        "I(x - x.mean())",
        "I(x - np.mean(x))",
        "np.cumsum(x)",
        "I(x[0])",
        "C(x, Sum)",
        "np.log(x, out=z)",
        "I([v for v in x])",
        "I('text')",
    ],
)
def test_cross_row_terms_are_rejected(term):
    with pytest.raises(UserError, match="cannot use"):
        parse_formula(f"y ~ {term}", COLUMNS)


@pytest.mark.parametrize("wrapper", ["{}", "I({})", "C({})", "Q({})", "{{{}}}"])
def test_no_code_runs(wrapper, tmp_path):
    trace = tmp_path / "ran"
    with pytest.raises(UserError):
        parse_formula("y ~ " + wrapper.format(f"open('{trace}', 'w')"), COLUMNS)
    assert not trace.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x + z", "one outcome"),
        ("y + z ~ x", "one outcome"),
        ("y ~ x + (z", "Cannot read"),
        ("y ~ x | z", "Cannot read"),
        ("y ~ night mins", "backticks"),
        ("y ~ X", "Did you mean 'x'"),
        ("y ~ x + y", "both sides"),
        ("y ~ 0", "from 1 to"),
        ("y ~ (x + z) ** 60", "limit"),
        ("y ~ " + "*".join(f"c{n}" for n in range(40)), "limit"),
    ],
)
def test_error_message_names_cause(text, message):
    with pytest.raises(UserError, match=message):
        parse_formula(text, COLUMNS)


PIECES = ["y", "x", "~", "+", "-", "*", "**", ":", "(", ")", "I(", "C(", "`", "'", "2", ".", ","]


@given(st.lists(st.sampled_from(PIECES), max_size=9))
def test_any_text_parses_or_is_refused(pieces):
    try:
        formula = parse_formula("y ~ " + "".join(pieces), COLUMNS)
    except UserError:
        return
    assert set(formula.columns) <= set(COLUMNS)


def test_dot_excludes_unnamed_identifiers():
    columns = ["customer_id", "x", "y"]
    assert parse_formula("y ~ .", columns).predictor_columns == ("x",)
    assert parse_formula("y ~ . + customer_id", columns).predictor_columns == ("x", "customer_id")
