"""Frames and Parquet files come back with their declared types, and with no private ones."""

from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from support.noise import seeded
from support.replay import assert_private

import incrowd

ROW_COUNT = 3000
SIZES = ["small", "medium", "large"]


def share(data, out=None, **options):
    with seeded():
        return incrowd.share(data, out, epsilon=8, one_row_per_person=True, report=False, **options)


@pytest.fixture(scope="module")
def pandas_frame():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("1980-01-01") + pd.to_timedelta(rng.integers(0, 9000, ROW_COUNT), "D")
    counts = rng.integers(0, 128, ROW_COUNT)
    return pd.DataFrame(
        {
            "size": pd.Categorical(rng.choice(SIZES, ROW_COUNT), SIZES, ordered=True),
            "grade": pd.Categorical(rng.integers(1, 4, ROW_COUNT), [3, 2, 1], ordered=True),
            "color": pd.Categorical(rng.choice(["red", "blue"], ROW_COUNT)),
            "branch": rng.choice(["12", "47", "300"], ROW_COUNT),
            "hired": days.strftime("%d/%m/%Y"),
            "opened": days.strftime("%Y%m%d").astype(int),
            "delay": pd.to_timedelta(counts, "s"),
            "day": days.as_unit("s"),
            "moment": (days + pd.to_timedelta(counts, "min")).tz_localize("Asia/Tokyo"),
            "small": counts.astype("int8"),
            "ratio": rng.random(ROW_COUNT).round(2).astype("float32"),
            "nullable": pd.array(counts % 5, "Int64"),
            "gaps": np.where(counts < 30, np.nan, counts),
            "flag": counts > 50,
        }
    )


@pytest.fixture(scope="module")
def polars_frame():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 256, ROW_COUNT).tolist()
    return pl.DataFrame(
        {
            "size": pl.Series(rng.choice(SIZES, ROW_COUNT), dtype=pl.Enum(SIZES)),
            "price": pl.Series([Decimal(n) / 4 for n in counts], dtype=pl.Decimal(8, 2)),
            "byte": pl.Series(counts, dtype=pl.UInt8),
            "opens": [time(8 + n % 3, 30) for n in counts],
            "delay": [timedelta(minutes=n) for n in counts],
            "day": [date(2024, 1, 1) + timedelta(n) for n in counts],
            "empty": pl.Series([None] * ROW_COUNT, dtype=pl.Date),
        }
    )


def test_pandas_dtypes_are_kept(pandas_frame):
    data = share(pandas_frame).data
    assert data.dtypes.to_dict() == pandas_frame.dtypes.to_dict()
    assert set(data["branch"]) == {"12", "47", "300"}
    assert pd.to_datetime(data["hired"], format="%d/%m/%Y").dt.year.between(1978, 2006).all()
    assert data["delay"].mean().total_seconds() == pytest.approx(63.5, abs=5)
    assert data["moment"].dt.hour.lt(3).mean() > 0.9
    assert data["small"].min() >= 0


def test_polars_and_arrow_dtypes_are_kept(polars_frame):
    assert share(polars_frame).data.schema == polars_frame.schema
    table = polars_frame.to_arrow()
    assert share(table).data.schema.types == table.schema.types


def test_parquet_release_and_its_samples_keep_file_types(pandas_frame, tmp_path):
    frame = pandas_frame[["size", "branch", "delay", "moment", "small"]].assign(whole=2.0)
    frame.to_parquet(source := tmp_path / "source.parquet")
    share(source, tmp_path / "release", format="parquet")
    incrowd.sample(tmp_path / "release", tmp_path / "more.parquet", rows=10)
    for path in (tmp_path / "release" / "data.parquet", tmp_path / "more.parquet"):
        assert pq.read_table(path).to_pandas().dtypes.to_dict() == frame.dtypes.to_dict()


def test_one_row_changes_no_released_type(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.choice(SIZES, 500), "count": rng.integers(0, 4, 500)})
    neighbour = pd.concat([frame, pd.DataFrame({"size": ["bespoke"], "count": [0.5]})])

    def run(table):
        order = [size for size in ("small", "bespoke", *SIZES[1:]) if size in set(table["size"])]
        table = table.astype({"size": pd.CategoricalDtype(order, ordered=True)})
        release = incrowd.share(
            table,
            tmp_path / "out",
            epsilon=8,
            one_row_per_person=True,
            format="parquet",
            report=False,
            force=True,
        )
        files = [
            (tmp_path / "out" / name).read_bytes() for name in ("data.parquet", "generator.json")
        ]
        return files, repr(release.data.dtypes.to_dict())

    assert_private(run, frame, neighbour)
