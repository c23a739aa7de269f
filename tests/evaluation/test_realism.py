from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

from incrowd import UserError
from incrowd.evaluation.detection import measure_detection
from incrowd.evaluation.impossible import find_impossible_rows

ROWS = 4_000


def make_orders(seed):
    rng = np.random.default_rng(seed)
    product, day = rng.integers(0, 25, ROWS), rng.integers(0, 400, ROWS)
    days = day, day + rng.integers(0, 9, ROWS)
    ordered, shipped = ([date(2024, 1, 1) + timedelta(int(d)) for d in x] for x in days)
    return pl.DataFrame({
        "product": [f"p{index}" for index in product],
        "price": 1.99 + 3 * product,
        "ordered": ordered,
        "shipped": shipped,
        "weight": rng.normal(50, 5, ROWS),
        "channel": rng.choice(["web", "store", "phone"], ROWS),
    })  # fmt: skip


def change_first_rows(frame, count, **values):
    is_changed = pl.int_range(pl.len()) < count
    changes = {n: pl.when(is_changed).then(v).otherwise(n) for n, v in values.items()}
    return frame.with_columns(**changes)


def test_fresh_sample_is_neither_detected_nor_impossible():
    real, fresh = make_orders(0), make_orders(1)
    detection = measure_detection(real, fresh, None)
    assert detection.score < 0.06
    assert detection.columns == {}
    assert find_impossible_rows(real, fresh).share < 0.003


def test_detection_score_is_near_best_possible_and_blames_shifted_column():
    shifted = make_orders(1).with_columns(pl.col("weight") + 5)
    detection = measure_detection(make_orders(0), shifted, None)
    assert detection.score == pytest.approx(2 * norm.cdf(1 / np.sqrt(2)) - 1, abs=0.06)
    first, *others = detection.columns.items()
    assert first[0] == "weight"
    assert all(loss < first[1] / 5 for _, loss in others)


def test_memorized_people_are_not_detection():
    real, fresh = (
        pl.concat([make_orders(seed).head(400).with_row_index("person")] * 10) for seed in (0, 1)
    )
    assert measure_detection(real, fresh, "person").score < 0.2


def test_detection_refuses_too_few_rows():
    with pytest.raises(UserError, match="200 rows"):
        measure_detection(make_orders(0).head(199), make_orders(1), None)


@pytest.mark.parametrize(
    ("changes", "columns"),
    [
        ({"price": pl.col("price") + 0.01}, ("price",)),
        ({"price": (pl.col("price") - 1.99 + 3).round() % 75 + 1.99}, ("product", "price")),
        ({"shipped": pl.col("ordered") - timedelta(1)}, ("ordered", "shipped")),
        ({"weight": pl.lit(500.0)}, ("weight",)),
        ({"weight": pl.lit(None)}, ("weight",)),
        ({"channel": pl.lit("fax")}, ("channel",)),
    ],
)
def test_planted_impossible_rows_are_counted(changes, columns):
    found = find_impossible_rows(make_orders(0), change_first_rows(make_orders(1), 400, **changes))
    assert found.share == pytest.approx(0.1, abs=0.004)
    assert found.causes[0].columns == columns


def test_unnamed_category_is_not_impossible():
    real = make_orders(0)
    assert (
        find_impossible_rows(real, change_first_rows(real, 400, product=pl.lit("(other)"))).share
        == 0
    )
