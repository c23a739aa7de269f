import datetime as dt
from collections import defaultdict

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd import UserError
from incrowd.masking.loss import verify_classes
from incrowd.masking.mondrian import apply_mondrian, parse_class_size

SCHEMA = {"n": pl.Float64, "c": pl.String, "d": pl.Date, "s": pl.Int64}
ROWS = st.lists(
    st.tuples(
        st.none() | st.floats(-1e6, 1e6),
        st.sampled_from(["a", "b", "rare", None]),
        st.none() | st.dates(dt.date(1600, 1, 1), dt.date(2100, 1, 1)),
        st.integers(0, 3),
    ),
    min_size=1,
    max_size=60,
)


def group_rows(masked, real):
    grouped = defaultdict(list)
    for key, row in zip(masked.iter_rows(), real.iter_rows(named=True), strict=True):
        grouped[key].append(row)
    return grouped


@given(ROWS, st.integers(1, 8), st.integers(1, 3), st.booleans())
def test_every_class_is_large_and_diverse_enough(rows, k, diversity, ranges):
    real = pl.DataFrame(rows, SCHEMA, orient="row")
    k, diversity = min(k, real.height), min(diversity, real["s"].n_unique())
    masked = apply_mondrian(real, ["n", "c", "d"], k, {"s": diversity}, ranges)
    assert masked["s"].equals(real["s"])
    for members in group_rows(masked.drop("s"), real).values():
        assert len(members) >= k
        assert len({row["s"] for row in members}) >= diversity


def test_classes_get_their_means_or_their_ranges():
    days = [dt.date(2024, 1, day) for day in (1, 3, 20, 20)]
    real = pl.DataFrame({"n": [1, 2, 50, None], "c": ["a", "b", "c", "c"], "d": days})
    means, ranges = (
        apply_mondrian(real, real.columns, 2, {}, flag).rows()[::2] for flag in (False, True)
    )
    assert means == [(1.5, "a", dt.date(2024, 1, 2)), (50, "c", days[2])]
    assert ranges == [
        ("[1, 2]", "a | b", "[2024-01-01, 2024-01-03]"),
        ("50 or missing", "c", "2024-01-20"),
    ]


def test_rare_flag_is_split_off_while_it_fills_class():
    rng = np.random.default_rng(0)
    real = pl.DataFrame({"x": rng.random(20_000), "y": rng.binomial(1, 0.03, 20_000)})
    assert apply_mondrian(real, ["x", "y"], 400, {}, False)["y"].to_list() == real["y"].to_list()


def test_certainty_penalty_is_as_defined_and_beats_median_cuts():
    rng = np.random.default_rng(0)
    real = pl.DataFrame({"x": rng.lognormal(size=3000), "c": rng.choice([*"abcde"], 3000)})
    masked = apply_mondrian(real, ["x", "c"], 10, {}, False)

    def penalty(rows):
        spread, kinds = np.ptp([row["x"] for row in rows]), len({row["c"] for row in rows})
        return len(rows) * (spread / np.ptp(real["x"].to_numpy()) + kinds / 5 * (kinds > 1)) / 6000

    def median_cuts(rows, names):
        rows, half = sorted(rows, key=lambda row: row[names[0]]), len(rows) // 2
        if half < 10:
            return penalty(rows)
        return median_cuts(rows[:half], names[::-1]) + median_cuts(rows[half:], names[::-1])

    grouped, classes = group_rows(masked, real), verify_classes(real, masked, 10, {})
    assert classes.certainty_penalty == pytest.approx(sum(map(penalty, grouped.values())))
    assert (classes.count, classes.smallest) == (len(grouped), min(map(len, grouped.values())))
    assert classes.certainty_penalty < median_cuts(real.to_dicts(), ["x", "c"])
    assert masked["x"].mean() == pytest.approx(real["x"].mean())


@pytest.mark.parametrize(("k", "min_distinct"), [(3, {}), (2, {"s": 2})])
def test_verification_fails_below_k_or_l_diversity(k, min_distinct):
    real = pl.DataFrame({"x": [1, 1, 2, 2], "s": [0, 1, 0, 0]})
    with pytest.raises(RuntimeError, match="violates k or l-diversity"):
        verify_classes(real, real[["x"]], k, min_distinct)


@pytest.mark.parametrize(("k", "size"), [(5, 5), ("5", 5), (0.07, 7), ("2.5%", 3), ("100%", 100)])
def test_k_is_count_or_fraction(k, size):
    assert parse_class_size(k, 100) == size


@pytest.mark.parametrize("k", [0, -1, 2.5, 101, "many", "nan", "inf", "200%"])
def test_invalid_k_is_refused(k):
    with pytest.raises(UserError, match="`k=`"):
        parse_class_size(k, 100)
