import hashlib
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.noise import seeded
from support.unit import with_unit

import incrowd
from incrowd.release import serialization
from incrowd.reporting import share as share_report

REAL = incrowd.simulate("customers", people=6000, seed=0).data
SMALL = REAL.select("plan", "age")


def share(data, out=None, **options):
    with seeded():
        return incrowd.share(data, out, **{"epsilon": 1, "report": False} | with_unit(options))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    home = tmp_path_factory.mktemp("share")
    REAL.write_csv(home / "customers.csv")
    return share(home / "customers.csv", home / "out", target="churn", drop="region")


def test_columns_come_out_as_they_went_in(release):
    out = pl.read_csv(release.output_directory / "data.csv", try_parse_dates=True)
    assert out.schema == REAL.drop("customer_id", "region").schema
    assert out.equals(release.data)
    assert out.height == release.certificate["rows"] == pytest.approx(6000, abs=300)
    assert out["churn"].mean() == pytest.approx(REAL["churn"].mean(), abs=0.02)


def test_certificate_accounts_for_budget_and_every_file(release):
    certificate = json.loads((release.output_directory / "certificate.json").read_text())
    assert [certificate[key] for key in ("epsilon", "delta", "unit")] == [1, 1e-9, "person"]
    assert sum(part["share"] for part in certificate["budget"]) == pytest.approx(1)
    assert certificate["files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in release.output_directory.iterdir()
        if path.name != "certificate.json"
    }


def test_result_and_readme_state_guarantee_and_losses(release):
    readme = (release.output_directory / "README.md").read_text()
    for fact in ("2.72 times", "73.1%", "The unit is the person", "not protected", "customer_id"):
        assert fact in readme
    assert "Left out 'customer_id'" in repr(release) and "in a schema" in repr(release)
    assert not any(b"C000" in path.read_bytes() for path in release.output_directory.iterdir())


def test_rare_flag_is_reported_lost_unless_declared():
    frame = SMALL.with_columns(rare=(pl.int_range(pl.len()) < 20).cast(pl.Int64))
    assert "Only one value of 'rare'" in repr(share(frame))
    declared = share(frame, schema={"columns": {"rare": {"min": 0, "max": 1}}})
    assert set(declared.data["rare"]) == {0, 1}


def test_sample_keeps_distribution_and_is_not_charged(release, tmp_path):
    more = incrowd.sample(release.output_directory, tmp_path / "more.parquet", rows=20_000, seed=1)
    assert more.data.equals(pl.read_parquet(tmp_path / "more.parquet"))
    assert (more.rows, more.data.schema) == (20_000, release.data.schema)
    assert more.data["age"].mean() == pytest.approx(release.data["age"].mean(), abs=0.2)
    assert incrowd.ledger().to_dict()["datasets"] == []


def test_large_release_is_written_in_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(serialization, "BATCH_ROWS", 1000)
    result = share(SMALL, tmp_path / "out", rows=3501, format="parquet")
    assert result.data.height == 3501
    assert result.data.equals(pl.read_parquet(tmp_path / "out" / "data.parquet"))


@pytest.mark.parametrize(
    ("frame", "kind"),
    [(SMALL, pl.DataFrame), (SMALL.to_pandas(), pd.DataFrame), (SMALL.to_arrow(), pa.Table)],
)
def test_result_has_input_frame_type(frame, kind):
    assert isinstance(share(frame).data, kind)


def test_awkward_names_and_values_stay_text(tmp_path):
    odd = {"basic": "<script>alert(1)</script>", "plus": "=1+1", "premium": 'say "hi", twice'}
    frame = SMALL.select(
        pl.col("plan").replace(odd).alias("Plan, <b>é</b>?"),
        "age",
        REAL["customer_id"].alias("<i>"),
    )
    result = share(frame, tmp_path / "out", target="Plan, <b>é</b>?")
    assert set(result.data["Plan, <b>é</b>?"]) == set(odd.values())
    assert "\n=1+1" not in (tmp_path / "out" / "data.csv").read_text()
    assert "<i>" not in result._repr_html_() + (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0}, "`epsilon=` must be a positive number"),
        ({"target": "Plan"}, "Did you mean 'plan'"),
        ({"target": "plan", "drop": "plan"}, "cannot be left out"),
        ({"drop": "plan,age"}, "No column is left"),
        ({"rows": 0}, "`rows=`"),
        ({"format": "xml"}, "`format=`"),
        ({"method": "magic"}, "`method=`"),
        ({"schema": "absent.toml"}, "Cannot read the schema"),
        ({"schema": {"columns": {"agee": {"min": 0}}}}, "Did you mean 'age'"),
    ],
)
def test_bad_options_write_nothing_and_cost_nothing(tmp_path, options, message):
    with pytest.raises(incrowd.UserError, match=message):
        share(SMALL, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []
    assert all(entry["epsilon"] == 0 for entry in incrowd.ledger().to_dict()["datasets"])


def test_replacement_needs_force_and_excludes_foreign_directories(tmp_path):
    share(SMALL, tmp_path / "out", rows=5)
    with pytest.raises(incrowd.UserError, match="already exists"):
        share(SMALL, tmp_path / "out")
    share(SMALL, tmp_path / "out", rows=7, force=True)
    assert pl.read_csv(tmp_path / "out" / "data.csv").height == 7
    with pytest.raises(incrowd.UserError, match="did not write"):
        share(SMALL, tmp_path, force=True)
    with pytest.raises(incrowd.UserError, match="would destroy the input"):
        share(tmp_path / "out" / "data.csv", tmp_path / "out", force=True)


@pytest.mark.parametrize(
    ("fault", "seen"),
    [
        (OSError(28, "No space left on device"), incrowd.UserError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_full_disk_or_interrupt_preserves_old_release(monkeypatch, tmp_path, fault, seen):
    def fail(*_):
        raise fault

    share(SMALL, tmp_path / "out")
    monkeypatch.setattr("incrowd.commands.release_files.render_readme", fail)
    with pytest.raises(seen):
        share(SMALL, tmp_path / "out", force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert incrowd.verify(tmp_path / "out")


def test_report_failure_preserves_release(monkeypatch, tmp_path):
    monkeypatch.setattr(share_report, "render_share_report", lambda *_, **__: 1 / 0)
    result = share(SMALL, tmp_path / "out", report=True)
    assert incrowd.verify(tmp_path / "out")
    assert "could not be made" in result.report.read_text()


def test_dry_run_writes_only_report_and_charges_nothing(tmp_path):
    result = share(SMALL, tmp_path / "out", report=True, dry_run=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out.internal"]
    assert "verdict" in json.loads(result.report.with_suffix(".json").read_text())
    assert incrowd.ledger().to_dict()["datasets"] == []
    with pytest.raises(incrowd.UserError, match="dry run"):
        _ = result.data
