import re
import tomllib

import polars as pl
import pytest
from support.noise import seeded

import incrowd
from incrowd.spec.schema import ColumnSchema, parse_schema

REAL = incrowd.simulate("customers", people=3000, seed=0).data.rename({"plan": 'plan "a.b"'})


def test_draft_declares_nothing_until_its_user_confirms_it():
    schema = parse_schema(incrowd.schema(REAL).text)
    assert schema.columns == dict.fromkeys(REAL.columns, ColumnSchema())


def test_confirmed_draft_is_valid_rounded_and_omits_rare_values(tmp_path):
    real = REAL.with_columns(region=REAL["region"].scatter(0, "Ann's own island"))
    draft = incrowd.schema(real, tmp_path / "draft.toml")
    confirmed = tomllib.loads(re.sub(r"(?m)^# ", "", draft.path.read_text()))
    facts = confirmed["columns"]
    assert facts["customer_id"] == {"kind": "identifier"}
    assert (facts["age"]["min"], facts["age"]["max"]) == (20, 100)
    assert facts["region"]["values"] == ["centre", "east", "north", "south", "west"]
    with seeded():
        assert (
            incrowd.share(real, epsilon=1, schema=confirmed).data.schema
            == REAL.drop("customer_id").schema
        )


def test_empty_and_ambiguous_columns_get_draft_too():
    frame = pl.DataFrame({"day": ["01/02/2024", "03/04/2024"], "nothing": [None, None]})
    assert incrowd.schema(frame).suggestions["day"]["order"] == "dmy"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[columns.x", "not valid TOML"),
        ("format_version = 2", "Upgrade incrowd"),
        ("[colums.x]", "top-level key"),
        ('[columns.x]\nkind = "float"', "kind must be one of"),
        ("[columns.x]\nmaximum = 3", "a key must be one of"),
        ("[columns.x]\nmin = 3\nmax = 2", "min is above max"),
        ("[columns.x]\nmax = inf", "finite"),
        ('[columns.x]\nkind = "date"\nmin = "soon"', "must be a date"),
        ("[columns.x]\nvalues = []", "at least one value"),
    ],
)
def test_invalid_schema_error_names_cause(text, message):
    with pytest.raises(incrowd.UserError, match=message):
        parse_schema(text)
