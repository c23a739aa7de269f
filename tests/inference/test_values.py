"""A release holds values that exist: listed ones, on their steps, at their hours, and no others."""

import numpy as np
import polars as pl
import pycountry
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.noise import make_session, seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.arrays import classify_residues
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import PopulationEstimate
from incrowd.inference.shrinkage import shrink_counts
from incrowd.spec.patterns import Heaping, WeeklyCycle
from incrowd.spec.schema import Schema

ROW_COUNT = 12_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def infer(columns, epsilon=1.0, seed=0):
    frame = pl.DataFrame(columns)
    session = make_session(frame, epsilon, 1e-9, seed=seed)
    population, budget = PopulationEstimate(len(frame), len(frame)), session.budget
    weights, rho = dict.fromkeys(columns, 1.0), budget.rho / 5
    return infer_columns(
        session, weights, Schema(), population, rho, budget.delta_left, extra_rho=rho
    )


def resample(cells, **options):
    inferred, rng = infer({"x": cells}, **options), np.random.default_rng(1)
    counts = inferred.margins["x"].counts.clip(0)
    codes = rng.choice(len(counts), 40_000, p=counts / counts.sum())
    return inferred.encodings["x"].decode(codes, rng)


def share(frame, seed=0, **options):
    with seeded(seed):
        return incrowd.share(frame, **{"epsilon": 1, "one_row_per_person": True} | options)


@pytest.mark.parametrize(
    "values",
    [np.arange(25) ** 2 * 1.37 + 4.49, np.arange(60) * 977 % 8999 + 1000, np.pi * np.arange(1, 9)],
    ids=["prices", "stores", "index values"],
)
def test_few_distinct_numbers_are_kept_with_level_each(rng, values):
    values = values.round(9)
    cells = rng.choice(values, ROW_COUNT)
    assert set(resample(cells)) == set(values)
    assert infer({"x": cells}).encodings["x"].size == len(values)


def test_codes_are_never_interpolated(rng):
    codes = rng.choice(np.arange(10_000, 99_999), 900, replace=False)
    common = np.where(
        rng.random(ROW_COUNT) < 0.6, rng.choice(codes[:4], ROW_COUNT), rng.choice(codes, ROW_COUNT)
    )
    dense = rng.integers(20_001, 20_900, ROW_COUNT)
    inferred = infer({"zip": rng.choice(codes, ROW_COUNT), "job code": common, "store_id": dense})
    assert list(inferred.dropped) == ["zip"]
    jobs = inferred.encodings["job code"]
    assert jobs.lows == jobs.highs == tuple(sorted(codes[:4]))


def test_imputed_mean_survives_among_whole_numbers(rng):
    cells = np.where(rng.random(ROW_COUNT) < 0.1, 41.790190123, rng.integers(1, 300, ROW_COUNT))
    values = resample(cells)
    assert (values == 41.790190123).mean() == pytest.approx(0.1, abs=0.015)
    assert (values.filter(values != 41.790190123) % 1 == 0).all()


@pytest.mark.parametrize("step", [0.05, 0.25, 6, 15, 250, 2500])
def test_steps_are_kept(rng, step):
    cells = (step * np.rint(rng.lognormal(5.5, 0.6, ROW_COUNT))).round(2)
    multiples = resample(cells).to_numpy() / step
    assert np.mean(np.abs(multiples - multiples.round()) < 1e-6) > 0.99
    assert multiples.mean() == pytest.approx(cells.mean() / step, rel=0.04)


def test_numbers_that_few_people_have_stay_numbers(rng):
    cells = pl.Series(rng.integers(2, 7, ROW_COUNT)).scatter(range(ROW_COUNT * 19 // 20), None)
    inferred = infer(
        {"x": cells, **{f"c{index}": rng.integers(0, 2, ROW_COUNT) for index in range(6)}}
    )
    assert inferred.encodings["x"].column_format.kind == "integer"


def test_heaping_keeps_its_fractions(rng):
    steps = rng.choice([1, 100, 1000], ROW_COUNT, p=[0.5, 0.3, 0.2])
    cells = steps * np.rint(rng.lognormal(10, 0.7, ROW_COUNT) / steps)
    values = resample(cells)
    for step in (10, 100, 1000):
        assert (values % step == 0).mean() == pytest.approx(np.mean(cells % step == 0), abs=0.04)


def test_price_endings_are_kept(rng):
    values = resample((np.rint(rng.lognormal(7, 1, ROW_COUNT)) + 0.99).round(2))
    assert ((values * 100).round() % 100 == 99).mean() > 0.97


def test_smooth_amounts_get_no_pattern(rng):
    encoding = infer({"x": rng.gamma(3, 40, ROW_COUNT).round(2)}).encodings["x"]
    assert (encoding.pattern, encoding.column_format.multiple) == (None, 1)


@pytest.mark.parametrize("code", [250_000, 9_999_999, -99])
def test_rare_code_at_end_is_kept_and_not_exceeded(rng, code):
    cells = np.where(rng.random(2 * ROW_COUNT) < 0.008, code, rng.lognormal(8, 0.5, 2 * ROW_COUNT))
    frame = pl.DataFrame({"amount": cells.round(), "other": rng.integers(0, 9, len(cells))})
    values = share(frame).data["amount"]
    assert (values == code).mean() == pytest.approx(np.mean(cells == code), rel=0.3)
    assert code in (values.min(), values.max())


def test_nothing_exceeds_common_cap(rng):
    assert resample(rng.lognormal(5, 1, ROW_COUNT).round().clip(max=731)).max() == 731


def test_timestamps_keep_weekday_hour_and_step(rng):
    days = np.datetime64("2022-01-03") + 7 * rng.integers(0, 90, ROW_COUNT)
    weekdays = rng.choice([1, 2, 3, 5], ROW_COUNT)  # closed on Monday, Friday and Sunday
    slots = np.where(
        weekdays == 5, rng.integers(54, 72, ROW_COUNT), rng.integers(84, 126, ROW_COUNT)
    )
    values = resample((days + weekdays).astype("datetime64[ms]") + slots * 600_000)
    is_saturday = values.dt.weekday() == 6
    assert values.dt.weekday().is_in([2, 3, 4, 6]).mean() > 0.98
    assert values.filter(is_saturday).dt.hour().is_between(9, 11).mean() > 0.95
    assert values.filter(~is_saturday).dt.hour().is_between(14, 20).mean() > 0.98
    assert (values.dt.minute() % 10 == 0).all()


def test_public_vocabulary_names_categories_that_are_too_rare_to_select(rng):
    codes = [country.alpha_3 for country in pycountry.countries]
    values = resample(rng.choice(codes, 4000))
    assert values.is_in(codes).all() and values.n_unique() > 200


def test_private_codes_are_not_taken_for_public_vocabulary(rng):
    codes = ["".join(letters) for letters in rng.choice(list("ABCDEFGHIKLMNOP"), (400, 2))]
    assert "x" in infer({"x": rng.choice(codes, 2000)}, epsilon=0.5).dropped


def test_budget_for_names_goes_to_column_that_needs_it(rng):
    products = [f"product {index}" for index in range(50)]
    columns = {f"c{index}": rng.choice(["north", "south"], ROW_COUNT) for index in range(9)}
    inferred = infer({**columns, "product": rng.choice(products, ROW_COUNT)})
    assert set(inferred.encodings["product"].labels) == set(products)


def test_many_categories_are_kept_where_people_support_them(rng):
    labels = pl.Series([f"item {index}" for index in range(1500)])
    inferred = infer({"x": labels.gather(rng.integers(0, 1500, 90_000))}, epsilon=5)
    assert len(inferred.encodings["x"].values) > 1450


def test_large_table_finds_its_spike_through_buckets(rng):
    cells = np.where(rng.random(120_000) < 0.004, 37.13, rng.gamma(4, 30, 120_000).round(2))
    assert (resample(cells) == 37.13).mean() == pytest.approx(0.004, abs=0.001)


def test_means_of_skewed_columns_are_matched(rng):
    frame = pl.DataFrame(rng.lognormal(3, 0.9, (ROW_COUNT, 8)).round(2))
    errors = (share(frame).data.mean() - frame.mean()).to_numpy() / frame.std().to_numpy()
    assert np.abs(errors).mean() < 0.035  # the histograms alone give about 0.05


def test_shrinkage_beats_noisy_counts_and_finds_empty_cells(rng):
    truth = np.r_[np.zeros(100), rng.lognormal(5, 0.2, 100)]
    noisy = truth + rng.normal(0, 40, 200)
    estimates, _ = shrink_counts(noisy, 40)
    assert np.abs(estimates - truth).mean() < 0.6 * np.abs(noisy - truth).mean()
    assert np.mean(estimates[:100] == 0) > 0.9


@given(
    st.lists(st.integers(-(10**6), 10**6)),
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 11))),
)
def test_residue_classes_match_brute_force(values, pairs):
    grids = [(multiple, offset % multiple) for multiple, offset in pairs]
    expected = [
        max((i for i, (m, r) in enumerate(grids) if value % m == r), default=-1) for value in values
    ]
    assert classify_residues(np.array(values, float), grids).tolist() == expected


@pytest.mark.parametrize(
    ("pattern", "weigh"),
    [
        (Heaping((1, 10), (0, 9), (0.5, 0.5)), lambda step: 0.5 + 5 * (step % 10 == 9)),
        (WeeklyCycle((1, 2, 3, 4, 5, 6, 7), 86_400), lambda day: ((day + 3) % 7 + 1) / 4),
    ],
)
def test_patterns_match_brute_force(pattern, weigh):
    lows, highs, steps = np.array([-40.0, -12.0]), np.array([-13.0, 21.0]), np.arange(-12, 22)
    assert pattern.measure(lows, highs)[1] == pytest.approx(weigh(steps).sum())
    drawn = pattern.locate(lows, highs, np.ones(20_000, int), (np.arange(20_000) + 0.5) / 20_000)
    frequencies = np.bincount((drawn + 12).astype(int)) / len(drawn)
    assert frequencies == pytest.approx(weigh(steps) / weigh(steps).sum(), abs=2e-4)


def test_values_reach_release_only_through_noisy_answers(rng):
    row_count = 2500
    frame = pl.DataFrame(
        {
            "price": rng.choice([4.99, 17.49, 230.0], row_count),
            "limit": np.where(
                rng.random(row_count) < 0.05, 99_999, 50 * rng.poisson(90, row_count)
            ),
            "currency": rng.choice(
                [currency.alpha_3 for currency in pycountry.currencies], row_count
            ),
            "visit": (19_000 + rng.integers(0, 400, row_count)).astype("datetime64[D]"),
        }
    ).cast(pl.String)

    def run(table):
        release = incrowd.share(table, epsilon=3, one_row_per_person=True)
        return released(release), release.data.write_csv()

    neighbours = hostile_neighbours(frame)
    _, rows = assert_private(run, frame, neighbours[0], neighbours[1], neighbours[4])
    assert [text for text in ("17.49", "99999", "EUR") if text not in rows] == []
