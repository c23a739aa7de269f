"""Both backends under the same noise, on real Spark with two executor processes."""

import datetime as dt
import json
import os
import shutil
import stat
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
from support.noise import seeded
from support.replay import _digest

import incrowd
from incrowd import UserError
from incrowd.commands.engines import open_table
from incrowd.commands.runner import open_private_job
from incrowd.core.backends.local import LocalBackend
from incrowd.core.registry import ROW_SCALE
from incrowd.spec.expressions import constant, text
from incrowd.spec.layout import EXCLUDED_TABLE, read_integer
from incrowd.spec.links import resolve_layout
from incrowd.spec.queries import (
    Axis,
    Count,
    DuplicateCount,
    Examples,
    PartitionSelection,
    UnitCount,
)
from incrowd.spec.schema import Schema

pyspark = pytest.importorskip("pyspark")
pytestmark = [
    pytest.mark.skipif(not (shutil.which("java") or os.getenv("JAVA_HOME")), reason="needs Java"),
    pytest.mark.filterwarnings("ignore:PySpark does not yet:FutureWarning"),
    pytest.mark.xdist_group("spark"),
]
PERSON_COUNT = Count((Axis(constant(0), 1),))
JOBS = {
    "share": ("customers", {"keep": "age,region,churn,joined"}),
    "share a panel": ("panel", {"person": "physician", "time": "week", "drop": "detailing"}),
    "regress": ("customers", {"model": "churn ~ age + newsletter"}),
    "summarize": ("customers", {"by": "plan", "mean": "income"}),
    "summarize people": (
        "panel",
        {
            "person": "physician",
            "where": "week > 2",
            "per_person": "total=sum(scripts),weeks=count(*)",
            "quantile": "total",
        },
    ),
    "attribute": ("journeys", {n: n for n in ("person", "time", "channel", "conversion")}),
}


@pytest.fixture(scope="module")
def spark():
    from incrowd.io.spark_reader import _start_session

    with mock.patch.dict(os.environ, PYSPARK_PYTHON=sys.executable):
        session, is_new = _start_session("local-cluster[2,1,1024]")
    assert is_new
    yield session
    session.stop()


def open_backend(data, person, engine, master):
    table, make_backend, _ = open_table(data, person, engine, master, None)
    return table, make_backend(person, False)


def record_scans(job, data, **options):
    """A job's result, and each pass's queries with their exact totals."""
    from incrowd.core.backends.spark import SparkBackend

    scans = []

    def wrap_aggregate(original):
        def totals(self, queries):
            actual = original(self, queries)
            plain = [
                sorted(t.rows()) if isinstance(t, pl.DataFrame) else t.tolist() for t in actual
            ]
            scans.append((_digest(queries, {}), plain))
            return actual

        return totals

    with seeded(1), ExitStack() as stack:
        for engine in (LocalBackend, SparkBackend):
            stack.enter_context(
                mock.patch.object(engine, "aggregate", wrap_aggregate(engine.aggregate))
            )
        return getattr(incrowd, job)(data, epsilon=3, **options), scans


@pytest.mark.parametrize("name", JOBS)
def test_backends_give_identical_queries_and_totals(spark, tmp_path, name):
    (world, options), job = JOBS[name], name.split()[0]
    path = tmp_path / ("a.csv" if job == "summarize" else "a.parquet")
    incrowd.simulate(world, path, people=600 if world == "panel" else 4000, seed=0)
    spark_input = spark.read.parquet(str(path)) if job in ("regress", "attribute") else path
    outs = [{"out": tmp_path / n, "report": False} if job == "share" else {} for n in "ab"]

    local_result, scans = record_scans(job, path, **options, **outs[0])
    spark_result, spark_passes = record_scans(
        job, spark_input, engine="spark", **options, **outs[1]
    )

    assert len(scans) > 2
    assert spark_passes == scans
    if job == "share":
        assert (tmp_path / "a/data.csv").read_bytes() == (tmp_path / "b/data.csv").read_bytes()
    else:
        assert spark_result.to_dict() | {"total": None} == local_result.to_dict() | {
            "total": None
        }  # the ledger's
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_backends_link_related_tables_identically(spark):
    shop = incrowd.simulate("shop", people=1500, seed=0).data
    claimant = shop["orders"].head(50).with_columns(customer_id=pl.lit(1500, pl.Int64))
    anonymous = claimant.with_columns(customer_id=None)
    tables = {
        "customers": shop["customers"].select(pl.col("customer_id").cast(pl.String), "segment"),
        "orders": pl.concat([shop["orders"], claimant, anonymous], how="vertical_relaxed").select(
            "order_id", "customer_id"
        ),
        "items": shop["items"].select("order_id", "quantity"),
    }
    layout = resolve_layout({n: f.columns for n, f in tables.items()}, Schema(), "customer_id")
    names = ("quantity", "orders.count(items)", "orders.index()", "customers.count(orders)")
    queries = [
        Count(tuple(Axis(read_integer(name), 6) for name in names), cap=3, table="items"),
        UnitCount(table=EXCLUDED_TABLE),
    ]
    totals = []
    for data in (tables, tables | {"items": spark.createDataFrame(tables["items"].to_arrow())}):
        source = open_table(data, None, "local", None, None)
        with closing(source.load_backend(layout, {})) as backend:
            totals.append([total.tolist() for total in backend.aggregate(queries)])
    assert not source.is_local
    assert totals[0] == totals[1]
    assert totals[0][1] == [0, 0, 50 * 2**20]
    assert np.sum(totals[0][0]) > 1000 * 2**20
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_retry_preserves_totals_and_rare_keys_stay_on_executors(spark):
    def fails_once(batches):
        yield from batches
        if pyspark.TaskContext.get().attemptNumber() == 0:
            raise RuntimeError("lost")

    rows = [
        (f" {n % 50}" if n % 2 else str(n % 50), f"n{min(n, 9)}", dt.date.min) for n in range(99)
    ]
    frame = spark.createDataFrame(rows, "`the.id` string, note string, day date")
    plain = frame.toDF("id", "note", "day")
    flaky = plain.mapInArrow(fails_once, plain.schema).toDF(*frame.columns)
    table, engine = open_backend(flaky, "the.id", "local", None)
    people, notes = engine.aggregate([PERSON_COUNT, PartitionSelection(text("note"), cap=2)])
    engine.close()
    assert people.tolist() == [50 * 2**20]
    assert notes.rows() == [("n9", 50)]
    with pytest.raises(UserError, match="stay on the executors"):
        table.collect()


def test_related_table_is_scanned_and_examples_are_refused(spark):
    from incrowd.core.backends.spark import SparkBackend
    from incrowd.io.spark_reader import open_spark_source

    with (
        open_spark_source(spark.range(5), None) as customers,
        open_spark_source(spark.range(9).selectExpr("id % 2 id"), None) as orders,
        closing(SparkBackend(customers, "id", related={"orders": orders})) as backend,
    ):
        totals = backend.aggregate([UnitCount(table="orders"), UnitCount()])
        with pytest.raises(UserError, match="all rows on one machine"):
            backend.aggregate([Examples(PERSON_COUNT.axes)])
    assert (np.array(totals) // 2**20).tolist() == [[0, 2, 0], [5, 0, 0]]


def test_column_with_no_text_has_empty_totals(spark):
    _, engine = open_backend(pl.DataFrame({"a": [None, "NA"]}), None, "spark", None)
    keys, repeats = engine.aggregate([PartitionSelection(text("a")), DuplicateCount(text("a"))])
    engine.close()
    assert keys.is_empty()
    assert not np.any(repeats)


def test_batches_are_drawn_on_executors_and_failure_leaves_no_release(spark, tmp_path):
    _, engine = open_backend(pl.DataFrame({"a": [1]}), None, "spark", None)
    assert os.getpid() not in set(engine.map(lambda _: os.getpid(), range(2)))

    def lost(*_):
        raise RuntimeError("Zebulon")

    def failing(self, compute, tasks):
        return engine.map(lost, tasks)

    data = incrowd.simulate("customers", people=2000, seed=0).data.select("age", "churn")
    with (
        seeded(),
        mock.patch.object(LocalBackend, "map", failing),
        pytest.raises(UserError, match="could not finish") as error,
    ):
        incrowd.share(data, tmp_path / "release", epsilon=3, report=False, one_row_per_person=True)
    assert "Zebulon" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_session_listens_on_loopback_and_callers_is_left_running(spark):
    with pytest.raises(UserError, match="no such column"):
        incrowd.summarize(
            pl.DataFrame({"a": [1]}), epsilon=1, person="b", engine="spark", master="local[1]"
        )
    assert spark.conf.get("spark.driver.bindAddress") == "127.0.0.1"
    assert pyspark.sql.SparkSession.active() is spark


def test_master_needs_spark_engine():
    with pytest.raises(UserError, match="needs `engine='spark'`"):
        open_backend(pl.DataFrame({"a": [1]}), None, "local", "local[1]")


def test_invalid_utf8_changes_one_cell(spark):
    note = "if(id = 0, cast(x'ff' as string), 'ok')"
    columns = (f"{note} name", f"named_struct('a.b', {note}) nested", f"array({note}) tags")
    _, engine = open_backend(spark.range(0, 9, 1, 1).selectExpr(*columns), None, "local", None)
    totals = engine.aggregate(
        [PartitionSelection(text("name")), PartitionSelection(text("nested.a.b"))]
    )
    engine.close()
    assert [keys.rows() for keys in totals] == [[("ok", 8)]] * 2


def test_person_as_column_names_is_refused(spark):
    columns = ("concat('C', 1001 + id) C1000", "'Ann' Zebulon", "null `NULL`")
    with pytest.raises(UserError, match="no header row"):
        open_table(spark.range(0, 50, 1, 1).selectExpr(*columns), None, "local", None, None)


def test_struct_fields_are_selected_on_executors(spark):
    profile = "named_struct('plan', 'a', 'rare', if(id < 30, 1, null), 'age', id % 50) profile"
    frame = spark.range(0, 5000, 1, 2).selectExpr("id % 7 spend", profile)
    privacy = {"epsilon": 1, "one_row_per_person": True}
    with seeded(), open_private_job(frame, "test", privacy, charged=False) as run:
        assert run.session.columns == ("spend", "profile.age", "profile.plan")
        [plans] = run.engine.aggregate([PartitionSelection(text("profile.plan"))])
    assert plans.rows() == [("a", 5000)]


def test_mixed_polars_versions_are_refused(spark):
    _, engine = open_backend(pl.DataFrame({"a": [1]}), None, "spark", None)
    with (
        mock.patch.object(pl, "__version__", "0.0.1"),
        pytest.raises(UserError, match=r"Install polars==0\.0\.1 on every executor"),
    ):
        engine.aggregate([PERSON_COUNT])
    engine.close()


def test_shuffle_files_are_in_owner_only_directory(spark):
    directory = Path(spark.sparkContext._jvm.System.getenv("SPARK_LOCAL_DIRS"))
    assert list(directory.glob("blockmgr-*"))
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_json_keys_are_selected_as_on_local_engine(spark, tmp_path):
    records = (
        {"id": n, "plan": "a"} | ({"coupon": 1} if n % 2 else {"rare": 1} if n < 60 else {})
        for n in range(3000)
    )
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    privacy = {"epsilon": 1, "person": "id", "engine": "spark"}
    with seeded(), open_private_job(path, "test", privacy, charged=False) as run:
        assert run.session.columns == ("id", "plan", "coupon")
        assert run.engine.aggregate([PartitionSelection(text("coupon"))])[0].rows() == [("1", 1500)]


def test_directory_of_csv_files_is_read_on_executors(spark, tmp_path):
    for name, rows in [("a.csv", "id,plan\n1,a\n2,a\n"), ("b.csv", "plan,id\nb,2\na,3\n")]:
        (tmp_path / name).write_text(rows)
    privacy = {"epsilon": 1, "person": "id", "engine": "spark"}
    with open_private_job(tmp_path, "test", privacy, charged=False) as run:
        [total] = run.engine.aggregate([UnitCount()])
    assert (total / ROW_SCALE).tolist() == [2, 1, 0]
