import subprocess
import sys
import zipfile
from dataclasses import astuple
from datetime import date
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.formula.api import logit
from support.gradients import assert_private_training
from support.noise import seeded
from support.replay import hostile_neighbours, released
from support.unit import with_unit

import incrowd
from incrowd.core.backends.local import LocalBackend
from incrowd.evaluation.exact import ExactSession
from incrowd.io.table import Table
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Bins
from incrowd.spec.schema import ColumnSchema, Schema
from incrowd.synthesis.gan import MAX_COLUMNS, fit, layers
from incrowd.synthesis.gan.layout import build_features


@pytest.fixture(scope="module", autouse=True)
def _compile_once(tmp_path_factory):
    """Replayed runs build the same programs again."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield
    jax.config.update("jax_compilation_cache_dir", None)


def patch_rounds(count):
    return mock.patch("incrowd.synthesis.gan.schedule.ROUNDS", count)


def make_customers(people):
    rng = np.random.default_rng(0)
    age = rng.integers(20, 70, people)
    return pl.DataFrame(
        {
            "age": age,
            "spend": (age + rng.normal(0, 10, people)).round(),
            "churn": np.where(rng.random(people) < np.where(age < 35, 0.6, 0.1), "yes", "no"),
        }
    )


def share(data, out=None, **options):
    return incrowd.share(
        data, out, **{"method": "gan", "epsilon": 3, "report": False} | with_unit(options)
    )


def test_release_keeps_dependence_and_is_sampled_without_jax(tmp_path):
    real, messages = make_customers(5000), []
    with seeded(), patch_rounds(250), incrowd.progress.listen_to_progress(messages.append):
        release = share(real, tmp_path / "release")
    rows = pl.read_csv(tmp_path / "release" / "data.csv")
    for frame in (real, rows):
        assert frame.select(pl.corr("age", "spend")).item() == pytest.approx(0.82, abs=0.07)
        rates = frame.group_by(pl.col("age") < 35).agg((pl.col("churn") == "yes").mean())
        assert rates.sort("age")["churn"].to_list() == pytest.approx([0.1, 0.6], abs=0.09)
    assert "training the GAN" in str(release.certificate)
    assert any(message.endswith("s left") for message in messages)

    script = (
        "import sys; sys.modules['jax'] = None; import incrowd; "
        "incrowd.sample('release', rows=7, out='more.csv')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert pl.read_csv(tmp_path / "more.csv").shape == (7, 3)


@pytest.mark.parametrize(
    "options", [{"architecture": "conv"}, {"architecture": "dense", "person": "id", "time": "week"}]
)
def test_release_passes_record_and_replay(tmp_path, options):
    def job(table):
        out = tmp_path / "release"
        return released(share(table, out, force=True, **options), out)

    person = options.get("person")
    table = (make_visits(500) if person else make_customers(600)).cast(pl.String)
    neighbours = hostile_neighbours(table, person, rows=300)
    with patch_rounds(4):
        outputs = assert_private_training(job, table, neighbours[3 if person else 1])
    assert b"forger" in outputs["generator.json"]


def make_visits(people):
    """A third of the people come in every week, and the rest in half of the weeks."""
    rng = np.random.default_rng(0)
    person, week = np.divmod(np.arange(people * 6), 6)
    level, is_regular = rng.normal(size=people), np.arange(people) % 3 == 0
    units = (10 + 3 * level[person] + rng.normal(size=len(week))).round()
    plan = np.where(is_regular, "yes", "no")[person]
    frame = pl.DataFrame({"id": person, "week": week + 1, "plan": plan, "units": units})
    return frame.filter(is_regular[person] | (rng.random(len(week)) < 0.5))


@pytest.mark.parametrize("options", [{"time": "week"}, {"architecture": "dense"}])
def test_panel_keeps_presence_fixed_columns_and_autocorrelation(tmp_path, options):
    with seeded(), patch_rounds(500 if "time" in options else 300):
        share(make_visits(4000), tmp_path / "release", person="id", **options)
    incrowd.sample(tmp_path / "release", rows=9000, out=tmp_path / "more.csv")
    rows = pl.read_csv(tmp_path / "more.csv")
    people = rows.group_by("id").agg(pl.len(), pl.col("plan").unique())
    assert rows.height == pytest.approx(9000, abs=3)
    assert people["plan"].list.len().max() == 1
    lengths = people.group_by(pl.col("plan").list.first()).agg(pl.col("len").mean()).sort("plan")
    assert lengths["len"].to_list() == pytest.approx([3, 6], abs=0.6)
    assert rows.select(pl.corr("units", pl.col("units").shift().over("id"))).item() > 0.55
    if "time" in options:
        assert rows.select("id", "week").is_unique().all()
        assert set(rows["week"]) == {1, 2, 3, 4, 5, 6}


def test_plain_gan_keeps_types_and_learns_three_way_interaction():
    rng = np.random.default_rng(0)
    first, second = rng.random((2, 2000)) < 0.5
    days = pl.Series([date(2024, 1, 1), date(2024, 3, 1), None, None] * 500)
    real = pl.DataFrame({"a": first, "b": second, "odd": first ^ second, "day": days})
    real = real.with_columns(same=1.25, none=pl.lit(None, pl.Float64), word=pl.lit("x"))
    session = ExactSession(LocalBackend(Table.of(real)))
    schema = Schema({"none": ColumnSchema(kind="number")})  # no value shows its kind
    with patch_rounds(500):
        rows = fit.fit_plain_gan(session, real, schema, rng).sample(2000, rng)
    assert rows.schema == real.schema
    assert (rows["odd"] == rows["a"] ^ rows["b"]).mean() > 0.7
    assert rows["day"].null_count() == pytest.approx(1000, abs=80)
    for name in ("day", "same", "none", "word"):
        assert set(rows[name]) == set(real[name])


@pytest.mark.parametrize("fault", [KeyboardInterrupt, "diverged"])
def test_interrupted_or_diverged_training_writes_no_release(tmp_path, fault):
    def update_generator(layout, optimizer, stddev, state, critic, noise, uniforms, average_rate):
        if fault is KeyboardInterrupt:
            raise fault
        average = jax.tree.map(lambda part: part * np.nan, state.average)
        return state._replace(average=average)

    with (
        seeded(),
        patch_rounds(2),
        mock.patch("incrowd.synthesis.gan.training._update_generator", update_generator),
        mock.patch("incrowd.synthesis.gan.discriminator.update_discriminator", lambda *a: a[2]),
        pytest.raises((KeyboardInterrupt, incrowd.UserError)) as caught,
    ):
        share(make_customers(600), tmp_path / "release")
    assert caught.type is fault or fault in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_missing_extra_raises_with_install_command():
    with (
        mock.patch.dict(sys.modules, optax=None),
        mock.patch("incrowd.core.budget.Budget.spend", side_effect=AssertionError),
        pytest.raises(incrowd.UserError, match=r"pip install 'incrowd\[gan\]'"),
    ):
        share(make_customers(600))


def test_tables_past_limits_are_refused():
    wide = pl.DataFrame({f"x{index}": [1] for index in range(MAX_COLUMNS + 1)})
    with pytest.raises(incrowd.UserError, match="at most 200 columns"):
        share(wide)
    with (
        seeded(),
        mock.patch("incrowd.synthesis.gan.fit.MAX_CELLS", 3),
        pytest.raises(incrowd.UserError, match="levels times periods"),
    ):
        share(make_customers(600))


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=40).filter(any), st.integers(0, 2))
def test_features_are_finite_and_centered(counts, kind):
    shares, levels = np.array(counts) / sum(counts), tuple(range(len(counts) - (kind == 2)))
    values = tuple(3.0**index for index in levels)
    bins = Bins("x", ColumnFormat("integer"), values, values, (1,) * len(levels), levels, kind == 2)
    features = build_features(bins if kind else None, shares, max_features=5)
    assert np.isfinite(features).all() and 1 <= features.shape[1] <= 5
    np.testing.assert_allclose(shares @ features, 0, atol=1e-6)


CHANGED_CONFIG = fit.GeneratorConfig(
    ((1, 1, 8), (1, 1, 8)), ((1, 1, 2), (3, 3, 2)), 5, 2, 3, 0.1, 20.0, 0.5, 1.0, 0.3
)


def test_generator_is_sampled_with_config_that_trained_it(tmp_path):
    with seeded(), patch_rounds(4), mock.patch.object(fit, "DEFAULT_CONFIG", CHANGED_CONFIG):
        share(make_customers(600), tmp_path / "release")
        expected = incrowd.sample(tmp_path / "release", rows=200, seed=1).data
    assert incrowd.sample(tmp_path / "release", rows=200, seed=1).data.equals(expected)
    assert all(
        a != b for a, b in zip(astuple(CHANGED_CONFIG), astuple(fit.DEFAULT_CONFIG), strict=True)
    )


@pytest.mark.parametrize("name", ["table_gan", "panel_gan", "dense_panel_gan"])
def test_version_1_generator_ignores_current_defaults(tmp_path, name):
    zipfile.ZipFile(Path(__file__).parents[1] / f"stored/releases/{name}.zip").extractall(tmp_path)
    expected = incrowd.sample(tmp_path / "release", rows=200, seed=1).data
    with (
        mock.patch.object(fit, "DEFAULT_CONFIG", CHANGED_CONFIG),
        mock.patch.object(layers.apply_affine, "__defaults__", (1.0,)),
        mock.patch.object(layers.apply_convolution, "__defaults__", (1.0,)),
    ):
        assert incrowd.sample(tmp_path / "release", rows=200, seed=1).data.equals(expected)


def test_release_is_calibrated_to_model():
    with seeded(), patch_rounds(20):
        release = share(make_customers(3000), model="churn ~ age")
    rows = release.data.with_columns(pl.col("churn").eq("yes").cast(pl.Int64)).to_pandas()
    kept = [term["estimate"] for term in release.certificate["model"]["coefficients"]]
    assert logit("churn ~ age", rows).fit(disp=0).params.tolist() == pytest.approx(kept, rel=0.02)
