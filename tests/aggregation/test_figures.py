"""Quantiles, distinct people, ratios and weights, against exact answers."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from support.noise import make_session

from incrowd import Refusal
from incrowd.aggregation.config import SummaryConfig
from incrowd.aggregation.ratios import Ratio
from incrowd.aggregation.summary import compute_summary
from incrowd.spec.schema import parse_schema

LEVELS = (0.1, 0.5, 0.9)
RATIOS = (Ratio("r", "y", "x"),)


def summarize_frame(frame, epsilon, seed=0, person=None, schema=None, **config):
    session = make_session(frame, epsilon, 1e-9, person, seed)
    config = SummaryConfig(counts_people=person is not None, **config)
    return compute_summary(session, config, parse_schema(schema or {}))


def make_orders(people, seed=0, group_count=2):
    """Orders of one person are alike, and may be in any group."""
    rng = np.random.default_rng(seed)
    ids = np.arange(people).repeat(rng.geometric(0.3, people))
    groups = rng.integers(group_count, size=len(ids))
    y = rng.lognormal(3 + rng.normal(0, 0.6, people)[ids] + groups / group_count, 0.7).round(2)
    weights = rng.lognormal(-9, 0.5, people)[ids] * (1 + (y > 30))
    return pl.DataFrame(
        {"who": ids, "g": groups, "y": y, "x": 1 + rng.poisson(np.log1p(y)), "w": weights.round(9)}
    )


def select_rows(frame, row):
    return frame.filter(g=int(row.segment[0])) if row.segment else frame


def covers(interval, truth):
    return interval.low <= truth <= interval.high


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.lognormal(3, 2, n).round(2),
        lambda rng, n: rng.normal(-1e6, 300, n).round(1),
        lambda rng, n: rng.normal(0, 1e-4, n).round(9),
        lambda rng, n: rng.poisson(2.2, n),
        lambda rng, n: np.ceil(rng.lognormal(1.2, 0.8, n)) * 5 - 0.01,
        lambda rng, n: rng.gamma(2, 50, n).round(2) * (rng.random(n) < 0.3),
        lambda rng, n: np.where(rng.random(n) < 0.4, np.nan, rng.exponential(9, n).round(2)),
    ],
    ids=["skewed", "narrow", "tiny", "counts", "prices", "zeros", "missing"],
)
def test_noiseless_quantile_has_rank_of_its_level(draw):
    values = draw(np.random.default_rng(0), 8000).astype(float).round(9)
    frame = pl.DataFrame({"y": values}, nan_to_null=True)
    [row] = summarize_frame(frame, 1e4, quantiles=("y",), levels=LEVELS).rows
    for level, interval in zip(LEVELS, row.quantiles, strict=True):
        low, exact, high = np.nanquantile(values, [level - 0.003, level, level + 0.003])
        assert low <= interval.estimate <= high
        assert covers(interval, exact)


@pytest.mark.parametrize("seed", range(4))
def test_noiseless_median_interval_matches_order_statistics(seed):
    values = np.random.default_rng(seed).lognormal(3, 1, 10_000).round(2)
    [row] = summarize_frame(pl.DataFrame({"y": values}), 1e4, quantiles=("y",), levels=(0.5,)).rows
    ranks = [np.mean(values <= end) for end in row.quantiles[0][1:]]
    assert ranks == pytest.approx([0.5 - 0.0098, 0.5 + 0.0098], abs=0.004)


def test_quantiles_are_ordered_under_heavy_noise():
    levels = (0.4, 0.45, 0.5, 0.55)
    for seed in range(3):
        frame = make_orders(2500, seed)
        table = summarize_frame(frame, 1, seed, "who", by=("g",), quantiles=("y",), levels=levels)
        for row in table.rows:
            assert np.all(np.diff(np.nan_to_num(row.quantiles), axis=0) >= 0)


def test_extreme_quantile_of_few_people_is_open_unless_bounded():
    frame = pl.DataFrame({"y": np.random.default_rng(0).lognormal(3, 1, 1000).round(2)})
    options = {"quantiles": ("y",), "levels": (0.999,)}
    assert summarize_frame(frame, 1, **options).rows[0].quantiles[0].high == np.inf
    schema = {"columns": {"y": {"min": 0, "max": 900}}}
    assert summarize_frame(frame, 1, schema=schema, **options).rows[0].quantiles[0].high == 900


def test_intervals_cover_population_values():
    population, hits = make_orders(100_000, seed=99), {"quantile": [], "people": [], "ratio": []}
    options = {"by": ("g",), "quantiles": ("y",), "levels": LEVELS, "ratios": RATIOS}
    for seed in range(6):
        frame = make_orders(4000, seed)
        for row in summarize_frame(frame, 3, seed, "who", **options).rows:
            y, x = select_rows(population, row).select("y", "x").to_numpy().T
            hits["quantile"] += map(covers, row.quantiles, np.quantile(y, LEVELS), strict=True)
            hits["ratio"].append(covers(row.ratios[0], y.sum() / x.sum()))
            hits["people"].append(covers(row.people, select_rows(frame, row)["who"].n_unique()))
            assert row.quantiles[1].high < 1.5 * row.quantiles[1].low
    assert min(map(np.mean, hits.values())) > 0.85


@pytest.mark.parametrize("weights", [None, "w"])
def test_noiseless_ratio_matches_clustered_regression(weights):
    frame = make_orders(1500)
    table = summarize_frame(frame, 1e6, person="who", by=("g",), ratios=RATIOS, weights=weights)
    for row in table.rows:
        who, y, x, w = select_rows(frame, row).select("who", "y", "x", "w").to_numpy().T
        model = sm.WLS(y / x, np.ones(len(y)), weights=x * (w if weights else 1))
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": who})
        assert row.ratios[0] == pytest.approx(
            [*fit.params, *fit.conf_int()[0]], abs=0.1 * fit.bse[0]
        )
        assert row.people.estimate == len(set(who))


@pytest.mark.parametrize("person", [None, "who"])
def test_noiseless_weighted_figures_match_exact_ones(person):
    frame = make_orders(1500).with_columns(
        w=pl.when(pl.int_range(pl.len()) % 10 > 0).then("w"), big=pl.col("y") > 30
    )
    options = {"means": ("y", "big"), "quantiles": ("y",), "levels": (0.5,), "weights": "w"}
    table = summarize_frame(frame, 1e6, person=person, by=("g",), **options)
    assert table.figures.rows_without_weight == pytest.approx(frame.height / 10, rel=0.03)
    for row in table.rows:
        y, w = select_rows(frame, row).drop_nulls().select("y", "w").to_numpy().T
        assert row.count.estimate == pytest.approx(w.sum(), rel=1e-3)
        assert row.totals[0].estimate == pytest.approx(w @ y, rel=2e-3)
        assert row.means[1].estimate == pytest.approx(w @ (y > 30) / w.sum(), abs=1e-3)
        assert row.means[1].high - row.means[1].low < 0.1
        assert w @ (y <= row.quantiles[0].estimate) / w.sum() == pytest.approx(0.5, abs=0.005)


def test_ratio_is_precise_where_many_denominators_are_zero():
    rng = np.random.default_rng(0)
    x = rng.poisson(0.7, 8000)
    frame = pl.DataFrame({"x": x, "y": rng.gamma(1 + 4 * x, 5).round(2)})
    [ratio] = summarize_frame(frame, 1, ratios=RATIOS).rows[0].ratios
    assert ratio == pytest.approx([frame["y"].sum() / x.sum()] * 3, rel=0.08)


def test_ratio_covers_where_few_people_hold_most_rows():
    hits = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        sizes = np.minimum(rng.zipf(2, 5000), 3000)
        y = rng.lognormal(3, 0.6, sizes.sum()) * sizes.repeat(sizes) ** 0.3
        frame = pl.DataFrame({"who": np.arange(5000).repeat(sizes), "y": y.round(2), "x": 2})
        [row] = summarize_frame(frame, 1, seed, "who", ratios=RATIOS).rows
        hits.append(covers(row.ratios[0], y.mean() / 2))
    assert sum(hits) >= 5


def test_ratio_of_too_few_values_has_no_upper_bound():
    frame = pl.DataFrame({"x": [2] * 4008, "y": [250.5] * 8 + [0.0] * 4000})
    assert summarize_frame(frame, 1, ratios=RATIOS).rows[0].ratios[0].high == np.inf


def test_many_cells_have_less_noise_yet_show_cell_of_large_accounts():
    frame = make_orders(40_000, group_count=30)
    is_large = (pl.col("g") == 7) & (pl.col("who") % 8 == 0)
    frame = frame.with_columns(y=pl.when(is_large).then(pl.col("y") + 600).otherwise("y"))
    rows = summarize_frame(frame, 2, person="who", by=("g",), means=("y",)).rows[:-1]
    truths = [select_rows(frame, row)["y"].sum() for row in rows]
    errors = [abs(row.totals[0].estimate / t - 1) for row, t in zip(rows, truths, strict=True)]
    assert np.mean(errors) < 0.03
    assert errors[7] < 0.1
    assert sum(map(covers, (row.totals[0] for row in rows), truths, strict=True)) >= 27


@pytest.mark.parametrize(
    "config",
    [
        {"quantiles": ("tier",), "levels": (0.5,)},
        {"weights": "tier"},
        {"ratios": (Ratio("r", "y", "tier"),)},
    ],
)
def test_categories_are_refused_where_numbers_are_needed(config):
    frame = make_orders(1000).with_columns(tier=pl.format("tier {}", "g"))
    with pytest.raises(Refusal, match="needs numbers"):
        summarize_frame(frame, 10, **config)
