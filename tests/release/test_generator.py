"""The generator's JSON format."""

import json
import zipfile
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path

import pytest
from support.noise import seeded

import incrowd
from incrowd.release import format_v1, serialization

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("tag", format_v1.CLASSES)
def test_every_field_is_mapped_and_version_1_keeps_its_keys(tag):
    module, _, class_name = format_v1.CLASSES[tag][0].rpartition(".")
    defaults = {
        f.name: f.default for f in fields(getattr(import_module(f"incrowd.{module}"), class_name))
    }
    mapping = format_v1.get_fields(tag)
    assert sorted(mapping.values()) == sorted(defaults)
    original_keys = json.loads((STORED / "fields.json").read_text()).get(tag, "").split()
    assert mapping.keys() >= {*original_keys}
    defaults |= {mapping[key]: v for key, v in format_v1.PINNED_VALUES.get(tag, {}).items()}
    assert MISSING not in [
        defaults[mapping[key]] for key in mapping if original_keys and key not in original_keys
    ]


def test_panel_sample_is_identical_after_round_trip(tmp_path):
    panel = incrowd.simulate("panel", people=800, periods=3, seed=0).data
    with seeded():
        incrowd.share(
            panel, tmp_path / "out", epsilon=5, person="physician", time="week", report=False
        )
    text = (tmp_path / "out" / "generator.json").read_text()
    assert serialization.StoredGenerator.from_json(text).to_json() == text


def test_person_ids_are_unique_across_batches(monkeypatch):
    monkeypatch.setattr(serialization, "BATCH_ROWS", 900)
    panel = incrowd.simulate("panel", people=800, periods=3, seed=0).data
    with seeded():
        rows = incrowd.share(panel, epsilon=5, person="physician", time="week").data
    assert set(rows["physician"].unique_counts()) == {3}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version":1', '"format_version":99', "Upgrade incrowd"),
        ('"class":"table"', '"class":"os.system"', "damaged"),
        ('"links":', '"links"', "damaged"),
        ('"parents":["plan"]', '"parents":["nothing"]', "damaged"),
    ],
)
def test_newer_or_damaged_generator_is_refused(tmp_path, old, new, message):
    text = zipfile.ZipFile(STORED / "releases/table.zip").read("release/generator.json").decode()
    assert old in text
    (tmp_path / "generator.json").write_text(text.replace(old, new))
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.sample(tmp_path, rows=10)
