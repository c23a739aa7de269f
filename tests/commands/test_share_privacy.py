"""Record and replay over the whole job, from the file to every released byte."""

import shutil
from dataclasses import replace

import polars as pl
import pytest
from support.replay import Leak, assert_private, hostile_neighbours, released
from support.unit import with_unit

import incrowd
from incrowd import progress
from incrowd.core import registry, session
from incrowd.core.budget import Budget
from incrowd.inference import columns
from incrowd.spec.schema import ColumnSchema
from incrowd.synthesis import pipeline

CUSTOMERS = incrowd.simulate("customers", people=2500, seed=0).data
SMALL = CUSTOMERS.select("plan", "age").cast(pl.String)


@pytest.fixture
def share_file(tmp_path):
    def with_options(**options):
        def run(frame):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            frame.write_csv(tmp_path / "in.csv")
            settings = {"epsilon": 2, "report": False} | with_unit(options)
            result = incrowd.share(tmp_path / "in.csv", tmp_path / "out", force=True, **settings)
            return released(result, tmp_path / "out")

        return run

    return with_options


def test_replay_with_every_column_type(share_file):
    table = CUSTOMERS.cast(pl.String)
    neighbours = [*hostile_neighbours(table)[:6], table[1:]]
    files = assert_private(share_file(target="churn"), table, *neighbours)
    assert b"basic" in files["data.csv"]


def test_report_does_not_affect_release(share_file):
    files = assert_private(share_file(report=True), SMALL, hostile_neighbours(SMALL)[1])
    assert "report.html" in files["text"]


@pytest.mark.parametrize("options", [{"time": "week"}, {}])
def test_people_with_many_rows(share_file, options):
    panel = incrowd.simulate("panel", people=900, periods=4, seed=0).data.cast(pl.String)
    panel = panel.sample(fraction=0.8, seed=0)
    neighbours = hostile_neighbours(panel, "physician")[1:]
    assert "data.csv" in assert_private(
        share_file(person="physician", **options), panel, *neighbours
    )


def test_replay_with_transaction_log(share_file):
    log = CUSTOMERS.select(who=pl.int_range(pl.len()) // 2, day="joined", amount="extras_spend")
    run = share_file(person="who", time="day", period="month", epsilon=8)
    assert "data.csv" in assert_private(
        run, log.cast(pl.String), *hostile_neighbours(log, "who")[2:]
    )


def test_round_amounts_with_one_that_is_not(share_file):
    limits = CUSTOMERS.select("plan", limit=pl.col("age") * 1000).cast(pl.String)
    odd = pl.concat([limits, pl.DataFrame({"plan": ["basic"], "limit": ["41237"]})])
    rows = assert_private(share_file(epsilon=8), limits, odd)["data.csv"].splitlines()
    assert all(row.endswith(b"000") for row in rows[1:])


def test_replay_with_refusal(share_file):
    tiny = SMALL.head(4)
    assert "too few people" in assert_private(
        share_file(), tiny, tiny[1:], *hostile_neighbours(tiny)
    )


def test_frame_dtypes_do_not_leak():
    frame = CUSTOMERS.select("age", "newsletter", "plan").to_pandas().astype({"plan": "category"})
    odd = frame.astype(object)
    odd.loc[len(odd)] = ["forty", None, "bespoke"]

    def run(table):
        result = incrowd.share(table, epsilon=2, one_row_per_person=True)
        return released(result), result.data.to_csv(), str(result.data.dtypes)

    assert_private(run, frame, odd.astype({"plan": "category"}))


def true_rows(context):
    return context.session._backend._tables["main"].collect()


def true_row_count(patch):
    original = pipeline._fit_generator

    def leaky(context, rules):
        generator, _, column_formats = original(context, rules)
        return generator, true_rows(context).height, column_formats

    patch.setattr(pipeline, "_fit_generator", leaky)


def bounds_from_the_data(patch):
    original = columns.infer_numbers

    def leaky(session, numeric, *budget):
        high = (
            session._backend._tables["main"].collect()["age"].cast(pl.Float64, strict=False).max()
        )
        declared = ColumnSchema(max=min(high, 1e6))
        return original(
            session, {n: replace(c, declared=declared) for n, c in numeric.items()}, *budget
        )

    patch.setattr(columns, "infer_numbers", leaky)


def a_telling_message(patch):
    original = pipeline._fit_generator

    def leaky(context, rules):
        progress.report_progress(f"{true_rows(context)['plan'].n_unique()} plans")
        return original(context, rules)

    patch.setattr(pipeline, "_fit_generator", leaky)


def too_little_noise(patch):
    patch.setattr(
        session, "compute_sensitivity", lambda *_: registry.Sensitivity(0.9 * 2**20, 2**-20, 1)
    )


def two_queries_charged_as_one(patch):
    original = Budget.spend
    patch.setattr(
        session.PrivateSession,
        "keys",
        lambda self, requests, purpose: [
            {"basic": 1e3} if query.text.op == "text" else {} for query, *_ in requests
        ],
    )
    patch.setattr(
        session, "Charge", lambda purpose, rho: original.__globals__["Charge"](purpose, rho / 2)
    )


def no_bar_for_category_names(patch):
    patch.setattr(
        session, "compute_selection_thresholds", lambda cap, rho, delta: ((2 * rho) ** -0.5, 2, 2)
    )


@pytest.mark.parametrize(
    "plant",
    [
        true_row_count,
        bounds_from_the_data,
        a_telling_message,
        too_little_noise,
        two_queries_charged_as_one,
        no_bar_for_category_names,
    ],
)
def test_planted_leaks_are_caught(share_file, monkeypatch, plant):
    stranger = pl.DataFrame({"plan": ["bespoke"], "age": ["777"]})
    table = (
        pl.concat([SMALL, stranger.with_columns(age=pl.lit("30"))])
        if plant is no_bar_for_category_names
        else SMALL
    )
    plant(monkeypatch)
    with pytest.raises(Leak):
        assert_private(share_file(), table, pl.concat([table, stranger]))


def test_replay_detects_unbounded_contribution(share_file, monkeypatch):
    table = SMALL.with_row_index("who").cast(pl.String)
    monkeypatch.setattr(registry, "_compute_weights", lambda rows, cap: 1.0 + 0 * rows.owner)
    with pytest.raises(Leak, match="but was charged"):
        assert_private(share_file(person="who"), table, hostile_neighbours(table, "who")[-2])
