"""Files that release 0.1.0 wrote must open, whole, in every later release."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.stats import ks_2samp
from support.cli import run_command
from support.noise import seeded

import incrowd

STORED = Path(__file__).parent / "stored"
RELEASES = sorted((STORED / "releases").glob("*.zip"))
COMMAND_ORDER = ("simulate", "simulate_journeys", "share", "sample")  # later ones read their files


def encode_columns(frame, person):
    """Numeric columns, an indicator for each category, and each person's previous values."""
    columns = frame.to_dummies(pl.selectors.string()).select(pl.all().to_physical().cast(float))
    if person:
        lagged = pl.exclude(person).shift().over(person).name.suffix(" lag")
        columns = columns.with_columns(lagged, rows=pl.len().over(person)).drop(person)
    return columns.select(sorted(columns.columns)).fill_null(-1)


def compute_correlations(frame):
    varying = [column.rank() for column in frame if column.n_unique() > 1]
    return np.corrcoef(pl.DataFrame(varying).to_numpy().T)


def get_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in get_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {prefix}.union(*(get_key_paths(v, f"{prefix}/{key}") for key, v in value.items()))


def test_fixtures_cover_every_stored_class():
    texts = (zipfile.ZipFile(path).read("release/generator.json").decode() for path in RELEASES)
    classes = {name for text in texts for name in re.findall(r'"class":"(\w+)"', text)}
    assert classes >= json.loads((STORED / "fields.json").read_text()).keys()


@pytest.mark.parametrize("archive", RELEASES, ids=lambda path: path.stem)
def test_stored_release_verifies_and_keeps_its_distribution(archive, tmp_path):
    zipfile.ZipFile(archive).extractall(tmp_path)
    assert incrowd.verify(tmp_path / "release").epsilon == 5
    person = json.loads((tmp_path / "release" / "certificate.json").read_bytes())["person"]
    stored = pl.read_parquet(tmp_path / "sample.parquet")
    drawn = incrowd.sample(tmp_path / "release", rows=6000, seed=1).data
    assert drawn.schema == stored.schema
    expected, actual = encode_columns(stored, person), encode_columns(drawn, person)
    assert actual.columns == expected.columns
    for name in (name for name in expected.columns if not name.endswith(" lag")):
        assert ks_2samp(actual[name], expected[name], method="asymp").statistic < 0.05, name
    assert compute_correlations(actual) == pytest.approx(compute_correlations(expected), abs=0.1)


def test_stored_ledger_keeps_its_history_and_its_cap(ledger_path):
    shutil.copy(STORED / "ledger.sqlite", ledger_path)
    expected = json.loads((STORED / "ledger.json").read_text())
    assert incrowd.ledger(releases=True, changes=True).to_dict() == expected

    table = pl.DataFrame({"customer_id": range(3000), "score": np.arange(3000) % 7})
    with pytest.raises(incrowd.UserError, match="past its cap"):
        incrowd.summarize(table, epsilon=39, dataset="customers", one_row_per_person=True)
    incrowd.summarize(table, epsilon=1, dataset="customers", one_row_per_person=True)
    assert incrowd.ledger(releases=True).releases[:-1] == expected["releases"]


def test_stored_schema_opens_with_every_line_confirmed(tmp_path):
    path = tmp_path / "schema.toml"
    path.write_text(re.sub(r"(?m)^# ", "", (STORED / "schema.toml").read_text()))
    table = incrowd.simulate("customers", people=3000, seed=1).data
    with seeded():
        rows = incrowd.share(table, epsilon=3, schema=path, keep="plan,age").data
    assert set(rows["plan"]) == set(table["plan"])


def test_every_command_keeps_its_json_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = {path.stem: json.loads(path.read_bytes()) for path in (STORED / "json").iterdir()}
    assert stored.keys() >= set(incrowd.COMMANDS)
    for name in dict.fromkeys([*COMMAND_ORDER, *sorted(stored, reverse=True)]):
        with seeded():
            output = json.loads(run_command(stored[name]["command"] + " --json"))
        assert get_key_paths(stored[name]["output"]) - get_key_paths(output) == set(), name
