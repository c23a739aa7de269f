"""Each kind of ordinary column, from its cells to the values that a release may hold."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.noise import make_session

from incrowd import Refusal
from incrowd.inference.column_types import infer_types
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import estimate_population
from incrowd.spec.schema import Schema, parse_schema

N = 6000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def infer_from(columns, declared=None, epsilon=1.0, seed=0):
    session = make_session(pl.DataFrame(columns), epsilon, 1e-9, seed=seed)
    population = estimate_population(session, session.budget.rho / 100)
    schema = parse_schema({"columns": declared or {}})
    weights, budget = dict.fromkeys(columns, 1.0), session.budget
    return infer_columns(session, weights, schema, population, budget.rho / 5, budget.delta_left)


def redrawn(cells, declared=None, **options):
    found = infer_from({"x": cells}, declared and {"x": declared}, **options)
    counts, rng = found.margins["x"].counts.clip(0), np.random.default_rng(1)
    return found.encodings["x"].decode(
        rng.choice(len(counts), 50_000, p=counts / counts.sum()), rng
    )


@pytest.mark.parametrize("seed", range(5))
def test_integer_codes_gain_no_new_ones(rng, seed):
    assert set(redrawn(rng.choice([408, 415, 510], N), seed=seed)) == {408, 415, 510}


@pytest.mark.parametrize("value", [0, 1, 37, -2.5, "same", True, date(2020, 2, 29)])
def test_constant_column_is_unchanged(value):
    assert set(redrawn([value] * N)) == {value}


@pytest.mark.parametrize("step", [1, 10, 10_000])
def test_round_amounts_stay_round_despite_few_exceptions(rng, step):
    cells = np.r_[rng.geometric(0.05, 8 * N) * step, 1 + 16 * step, 3 + 40 * step]
    values = redrawn(cells)
    assert np.gcd.reduce(values.to_numpy()) == step
    assert values.mean() == pytest.approx(cells.mean(), rel=0.03)


def test_rare_spike_among_round_amounts_is_not_rounded_to_zero(rng):
    cells = np.where(rng.random(8 * N) < 0.004, -1, rng.integers(1, 60, 8 * N) * 1000)
    assert (redrawn(cells) == -1).mean() == pytest.approx(0.004, abs=0.002)


def test_round_spike_does_not_round_other_values(rng):
    cells = np.where(rng.random(8 * N) < 0.9, 40, rng.integers(31, 39, 8 * N))
    assert (redrawn(cells) % 10 > 0).mean() == pytest.approx(0.1, abs=0.02)


def test_numeric_type_is_inferred_at_minimum_population(rng):
    frame = pl.DataFrame(rng.integers(50, 150, (600, 300)))  # half are hundreds, which vote apart
    rho = frame.width * (6 / frame.height) ** 2 / 2  # everyone together is six times the noise
    votes = infer_types(make_session(frame, 3), dict.fromkeys(frame.columns, 1.0), Schema(), rho)
    assert sum(vote.column_format.kind in ("integer", "number") for vote in votes.values()) >= 295


def test_ranges_among_small_numbers_are_kept(rng):
    levels = ["0", "1", "2", "3-5", "6-10"]
    assert set(redrawn(rng.choice(levels, 4 * N, p=[0.4, 0.25, 0.2, 0.1, 0.05]))) == set(levels)


def test_small_numbers_stay_numbers_where_no_word_among_them_is_common(rng):
    cells = [*map(str, rng.integers(1, 4, 4 * N)), *(f"note {n}" for n in range(N // 2))]
    assert redrawn(cells).dtype == pl.Int64


def test_column_with_no_values_stays_empty():
    assert redrawn([""] * N).null_count() == 50_000


def test_spike_and_mean_of_long_tail_survive(rng):
    cells = ((rng.random(4 * N) < 0.11) * rng.lognormal(4, 1, 4 * N)).round(2)
    values = redrawn(cells)
    assert (values == 0).mean() == pytest.approx(0.89, abs=0.01)
    assert values.mean() == pytest.approx(cells.mean(), rel=0.15)
    assert (values.round(2) == values).all()


@pytest.mark.parametrize("spike", [-1, 40, 99_999])
def test_spike_anywhere_keeps_its_share(rng, spike):
    values = redrawn(np.where(rng.random(N) < 0.3, spike, rng.integers(5, 90, N)))
    assert (values == spike).mean() == pytest.approx(0.305, abs=0.04)
    assert values.filter(values != spike).is_between(1, 130).mean() > 0.99


@pytest.mark.parametrize("blank", ["", " ", "NA", "NULL"])
def test_missing_stays_missing_and_integers_stay_integers(rng, blank):
    values = redrawn([blank if rng.random() < 0.2 else str(v) for v in rng.integers(18, 80, N)])
    assert values.dtype == pl.Int64
    assert values.null_count() / len(values) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    "spell",
    [
        "{:.2f}".format,
        "${:,.2f}".format,
        lambda v: f"{v:.2f}".replace(".", ","),
        lambda v: f"{v:,.2f} €".translate(str.maketrans(",.", ".,")),
    ],
)
def test_amounts_read_alike_however_they_are_spelled(rng, spell):
    amounts = rng.uniform(500, 3000, N).round(2)
    values = redrawn([spell(amount) for amount in amounts])
    assert values.mean() == pytest.approx(amounts.mean(), rel=0.03)
    assert (values.round(2) == values).all() and (values.round(1) != values).any()


@pytest.mark.parametrize("declared", [None, {"kind": "integer"}])
@pytest.mark.parametrize("mark", ",.")
def test_thousands_are_not_taken_for_decimals(rng, mark, declared):
    values = redrawn([f"{v:,}".replace(",", mark) for v in rng.integers(200, 5000, N)], declared)
    assert values.dtype == pl.Int64
    assert values.mean() == pytest.approx(2600, rel=0.05)


@pytest.mark.parametrize(
    ("start", "date_format"),
    [
        *(
            (date(2024, 1, 1), s)
            for s in ("%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y")
        ),
        (date(1600, 1, 1), "%Y-%m-%d"),
    ],
)
def test_dates_keep_range_and_format(rng, start, date_format):
    days = [(start + timedelta(int(day))).strftime(date_format) for day in rng.integers(0, 730, N)]
    values = redrawn(days)
    assert values.dtype == pl.Date
    draws = [values, *(redrawn(days, seed=seed) for seed in range(1, 9))]
    assert np.median([v.is_between(start, start + timedelta(730)).mean() for v in draws]) > 0.98
    assert (values.max() - values.min()).days == pytest.approx(730, abs=60)
    assert infer_from({"x": days}).encodings["x"].column_format.strftime_pattern == date_format


def test_three_decimals_beside_whole_spike_are_not_thousands(rng):
    cells = np.where(rng.random(N) < 0.4, -1, rng.choice([1.125, 2.375, 5.625], N))
    assert set(redrawn([f"{cell:g}" for cell in cells])) == set(cells)


def test_large_unrounded_figures_keep_their_range(rng):
    assert redrawn(rng.lognormal(18, 2.5, N), epsilon=30).max() > 5e10


def test_sparse_count_tail_is_not_clamped_to_last_significant_value(rng):
    calls = rng.poisson(rng.gamma(2, 0.7, 20_000))
    assert np.median([redrawn(calls, epsilon=0.33, seed=s).max() for s in range(9)]) > 5


def test_noise_adds_no_outlier(rng):
    ages = 18 + rng.gamma(4, 6.5, N).astype(int)
    assert (
        max(
            infer_from({"x": ages}, epsilon=0.4, seed=s).encodings["x"].bounds[1] for s in range(40)
        )
        < 300
    )


@pytest.mark.parametrize("places", [0, 6])
def test_many_rows_are_decoded_like_few(rng, places):
    cells = pl.Series(rng.gamma(2, 500, N).round(places)).scatter(range(0, N, 5), None)
    encoding = infer_from({"x": cells}).encodings["x"]
    few, many = (
        encoding.decode(np.arange(n * encoding.size) % encoding.size, rng) for n in (500, 30_000)
    )
    assert many.mean() == pytest.approx(few.mean(), rel=0.01)
    assert many.null_count() == 30_000


def test_time_zones_become_utc(rng):
    start = datetime(2024, 3, 1)
    cells = [f"{start + timedelta(seconds=int(s)):%FT%T}+05:00" for s in rng.integers(0, 86400, N)]
    assert abs(redrawn(cells).mean() - datetime(2024, 3, 1, 7)) < timedelta(minutes=40)


def test_ambiguous_date_order_is_refused_without_schema(rng):
    cells = [f"{day:02}/{month:02}/2024" for day, month in rng.integers([1, 3], [13, 5], (N, 2))]
    with pytest.raises(Refusal, match="day and month cannot be told apart"):
        redrawn(cells)
    assert redrawn(cells, {"order": "dmy"}).dt.month().is_in([3, 4]).mean() > 0.97


def test_identifiers_and_free_text_are_dropped_with_reason(rng):
    columns = {
        "customer_id": np.arange(N),
        "row": rng.permutation(N) + 1000,
        "handy": rng.choice(10**7, N, replace=False) + 4_915_100_000_000,
        "email": [f"person{i}@example.org" for i in range(N)],
        "note": [f"called about order {i} again" for i in range(N)],
        "income": rng.lognormal(10.5, 0.5, N).astype(int),
        "phone": rng.choice(["yes", "no"], N),
    }
    found = infer_from(columns, epsilon=2)
    assert list(found.encodings) == ["income", "phone"]
    assert set(found.dropped) == set(columns) - {"income", "phone"}


def test_rare_categories_become_other_unless_declared(rng):
    cells = [*rng.choice(["a", "b"], N - 600), *(f"rare {i % 20}" for i in range(600))]
    found = infer_from({"x": cells})
    assert found.encodings["x"].labels == ("a", "b", "(other)")
    assert found.other_fractions["x"] == pytest.approx(0.1, abs=0.03)
    assert redrawn(cells, {"values": sorted(set(cells))}).n_unique() > 12


def test_words_beside_yes_and_no_are_found_too(rng):
    cells = rng.choice(["Yes", "No", "No phone service"], N, p=[0.46, 0.46, 0.08])
    assert set(redrawn(cells)) == set(cells)


def test_codes_with_leading_zeros_or_plus_stay_text(rng):
    for values in (["00501", "10001", "94103"], ["1", "2", "3+"]):
        assert set(redrawn(rng.choice(values, N))) == set(values)


def test_declared_bounds_clamp(rng):
    values = redrawn(rng.integers(0, 200, N), {"kind": "integer", "min": 10, "max": 99})
    assert (values.min(), values.max()) == (10, 99)
    assert (values == 99).mean() == pytest.approx(0.5, abs=0.04)
