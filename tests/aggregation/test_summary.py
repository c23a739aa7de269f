import re
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy import stats
from support.noise import make_session

from incrowd import Refusal
from incrowd.aggregation.config import SummaryConfig
from incrowd.aggregation.grouping import find_arm
from incrowd.aggregation.layout import list_notes
from incrowd.aggregation.summary import compute_summary
from incrowd.spec.schema import parse_schema


def summarize_frame(frame, epsilon=1.0, seed=0, person=None, schema=None, **config):
    session = make_session(frame, epsilon, 1e-9, person, seed)
    return compute_summary(session, SummaryConfig(**config), parse_schema(schema or {}))


def covers(interval, truth):
    return interval[1] <= truth <= interval[2]


def make_customers(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "region": rng.choice(["north", "south", "west"], rows, p=[0.5, 0.3, 0.2]),
            "arm": rng.choice(["mail", "none"], rows),
            "left": rng.choice(["Yes", "No"], rows, p=[0.2, 0.8]),
            "height": rng.normal(170, 8, rows).round(1),
            "spend": (rng.lognormal(3, 1, rows) * (rng.random(rows) < 0.2)).round(2),
        }
    )


def test_noiseless_summary_matches_scipy():
    gaps = pl.when(pl.int_range(pl.len()) % 7 > 0).then("height")
    frame = make_customers(6000).with_columns(height=gaps)
    means = ("height", "left", "spend")
    result = summarize_frame(
        frame, 1e8, by=("region",), means=means, treatment="arm", control="none"
    )
    frame = frame.with_columns(pl.col("left") == "Yes")
    assert len(result.rows) == 8
    for row in result.rows:
        part = frame.filter(region=row.segment[0]) if row.segment else frame
        subset, control = part.filter(arm=row.arm), part.filter(arm="none")
        assert row.count[0] == subset.height
        for index, name in enumerate(means):
            a, b = (rows[name].drop_nulls().cast(float).to_numpy() for rows in (subset, control))
            assert row.totals[index][0] == pytest.approx(a.sum(), rel=1e-3)
            tolerance = 0.05 * stats.sem(a)
            classical = stats.ttest_1samp(a, 0).confidence_interval()
            assert row.means[index] == pytest.approx((a.mean(), *classical), abs=tolerance)
            if row.arm == "mail":
                welch = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
                assert row.lifts[index] == pytest.approx(
                    (a.mean() - b.mean(), *welch), abs=tolerance
                )


def test_intervals_cover_truth_at_about_their_stated_rate():
    hits = {"count": [], "total": [], "mean": [], "lift": []}
    for seed in range(40):
        frame = make_customers(8000, seed)
        means, truths = ("left", "height", "spend"), (0.2, 170, 0.2 * np.exp(3.5))
        result = summarize_frame(
            frame, 1, seed, by=("region",), means=means, treatment="arm", control="none"
        )
        for row in result.rows[:6]:
            subset = frame.filter(region=row.segment[0], arm=row.arm)
            hits["count"].append(covers(row.count, subset.height))
            hits["total"].append(covers(row.totals[2], subset["spend"].sum()))
            hits["mean"] += map(covers, row.means, truths, strict=False)
            hits["lift"] += [covers(lift, 0) for lift in row.lifts if row.arm == "mail"]
    for kind, result in hits.items():
        assert 0.91 < np.mean(result) < 0.99, kind


def make_visits(people, seed):
    """A person's rows are much alike, and fall in every segment."""
    rng = np.random.default_rng(seed)
    person_id = np.repeat(np.arange(people), rng.integers(4, 20, people))
    score = 50 + 10 * rng.normal(size=people)[person_id] + rng.normal(size=len(person_id))
    return pl.DataFrame(
        {"person_id": person_id, "g": rng.choice(list("abc"), len(person_id)), "y": score.round(1)}
    )


def test_sampling_error_is_clustered_by_person():
    import statsmodels.formula.api as smf

    frame = make_visits(1500, 0)
    result = summarize_frame(frame, 1e6, person="person_id", by=("g",), means=("y",))
    for row in result.rows:
        subset = (frame.filter(g=row.segment[0]) if row.segment else frame).to_pandas()
        fit = smf.ols("y ~ 1", subset).fit(
            cov_type="cluster", cov_kwds={"groups": subset["person_id"]}
        )
        assert row.means[0][1:] == pytest.approx(fit.conf_int().iloc[0].tolist(), abs=0.02)
        assert row.count[0] == pytest.approx(len(subset), abs=2)


def test_person_level_intervals_cover_truth():
    hits = []
    for seed in range(15):
        frame = make_visits(2000, seed)
        for row in summarize_frame(frame, 2, seed, "person_id", by=("g",), means=("y",)).rows:
            subset = frame.filter(g=row.segment[0]) if row.segment else frame
            hits += [covers(row.means[0], 50), covers(row.count, subset.height)]
    assert 0.89 < np.mean(hits) < 1


def test_clip_grows_with_population_and_ignores_outlier():
    tail = np.random.default_rng(0).lognormal(3, 1.5, 100_000).round(2)
    tail[0] = 1e12
    small, large = (
        summarize_frame(pl.DataFrame({"y": tail[:n]}), means=("y",)) for n in (2000, 100_000)
    )
    assert small.outcomes[0].scale.high < large.outcomes[0].scale.high < 1e6
    assert large.rows[0].means[0][0] == pytest.approx(tail[1:].mean(), rel=0.03)


def test_numbers_far_from_zero_get_tight_range():
    years = pl.DataFrame({"y": np.random.default_rng(0).integers(2015, 2018, 5000)})
    scale = summarize_frame(years, means=("y",)).outcomes[0].scale
    assert 2010 < scale.low <= 2015 < 2017 <= scale.high < 2022


def test_rare_nonzero_values_give_rate_instead_of_mean():
    frame = pl.DataFrame({"spend": [250.5] * 8 + [0.0] * 4000})
    result = summarize_frame(frame, means=("spend",))
    assert result.outcomes[0].name == "spend≠0"
    assert any("declare its min and max" in note for note in list_notes(result))
    bounded = summarize_frame(
        frame, schema={"columns": {"spend": {"min": 0, "max": 300}}}, means=("spend",)
    )
    assert covers(bounded.rows[0].means[0], 0.5)
    assert bounded.outcomes[0].scale.high == 300


def test_category_gives_rate_of_each_value():
    result = summarize_frame(make_customers(5000), 5, means=("region",))
    assert [s.name for s in result.outcomes] == ["region=north", "region=south", "region=west"]
    assert [mean[0] for mean in result.rows[0].means] == pytest.approx([0.5, 0.3, 0.2], abs=0.02)


def count_by_segment(cells, **options):
    table_rows = summarize_frame(pl.DataFrame({"x": cells}), 1e6, by=("x",), **options).rows
    return {row.segment[0]: row.count[0] for row in table_rows if row.segment}


def test_integer_codes_and_missing_are_segments():
    result = count_by_segment([408, 415, 415, 510, None] * 300)
    assert result == {"408": 300, "415": 600, "510": 300, "(missing)": 300}


@pytest.mark.parametrize("decimals", [0, 2])
def test_range_label_matches_counted_values(decimals):
    values = np.random.default_rng(1).gamma(2, 40, 5000).round(decimals)
    result = count_by_segment(values, bins=5)
    assert len(result) == 5
    for label, count in result.items():
        ends = [float(end) for end in re.findall(r"[\d.]+", label)]
        low, high = [0, *ends] if label.startswith("under") else [*ends, np.inf][:2]
        is_below = values < high if "under" in label else values <= high
        assert count == ((values >= low) & is_below).sum()


def test_point_mass_is_separate_segment():
    assert count_by_segment([-1] * 4000 + list(range(300, 800)) * 2, bins=3)["under 0"] == 4000


def test_dates_fall_into_calendar_periods():
    days = [date(2023, 1, 1) + timedelta(day) for day in range(365)] * 10
    assert count_by_segment(days)["2023-02"] == 280
    assert count_by_segment(days, period="quarter")["2023 Q4"] == 920


def test_empty_segment_has_no_mean():
    frame = make_customers(6000).filter((pl.col("region") != "west") | (pl.col("arm") == "mail"))
    table_rows = summarize_frame(frame, by=("region", "arm"), means=("left",)).rows
    assert [row.segment for row in table_rows if row.means[0].is_withheld] == [("west", "none")]


def test_arms_may_be_numbers():
    frame = make_customers(4000).with_columns(arm=(pl.col("arm") == "mail").cast(int))
    assert [
        li.arm
        for li in summarize_frame(frame, means=("left",), treatment="arm", control="1.0").rows
    ] == [
        "1",
        "0",
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"treatment": "arm", "control": "nothing", "means": ("left",)}, "'mail', 'none'"),
        ({"treatment": "height", "control": "170", "means": ("left",)}, "too many values"),
        ({"by": ("note",)}, "cannot be summarized"),
        ({"means": ("day",)}, "holds dates"),
        ({"by": ("day", "height", "region"), "period": "day"}, "limit is 10,000"),
    ],
)
def test_unsupported_requests_are_refused(config, message):
    frame = make_customers(4000).with_columns(
        note=pl.format("about {} things", pl.int_range(pl.len())),
        day=pl.int_range(pl.len()).cast(pl.Date),
    )
    with pytest.raises(Refusal, match=message):
        summarize_frame(frame, 5, **config)


@pytest.mark.parametrize("label", ["no", "No", "False", "0", "0.0"])
def test_control_matches_any_false_label(label):
    for arms in (["true", "false"], ["1", "0"], ["YES", "NO"]):
        assert find_arm(label, arms) == arms[1]


def test_large_accounts_beyond_gap_are_in_total():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"y": np.r_[rng.gamma(3, 2, 6000), rng.uniform(700, 900, 100)].round(2)})
    totals = [
        summarize_frame(frame, seed=seed, means=("y",)).rows[0].totals[0] for seed in range(6)
    ]
    assert np.median([abs(total[0] / frame["y"].sum() - 1) for total in totals]) < 0.15
    assert sum(covers(total, frame["y"].sum()) for total in totals) >= 5


@pytest.mark.parametrize("person", [None, "person_id"])
def test_segments_on_different_scales_are_clipped_separately(person):
    rng = np.random.default_rng(1)
    is_large = rng.random(8000) < 0.08
    values = (rng.lognormal(2, 0.5, 8000) * np.where(is_large, 500, 1)).round(2)
    frame = pl.DataFrame({"person_id": range(8000), "g": np.where(is_large, "b", "a"), "y": values})
    small, large, _ = summarize_frame(frame, 2, person=person, by=("g",), means=("y",)).rows
    assert small.means[0][0] == pytest.approx(values[~is_large].mean(), rel=0.05)
    assert large.means[0][0] == pytest.approx(values[is_large].mean(), rel=0.1)


def test_total_is_mean_times_rows_with_value():
    gaps = pl.when(pl.int_range(pl.len()) % 5 > 0).then("height")
    frame = make_customers(6000).with_columns(height=gaps, person_id=pl.int_range(pl.len()) // 3)
    for person in (None, "person_id"):
        result = summarize_frame(
            frame, 3, person=person, by=("region",), means=("spend", "left", "height")
        )
        for row in result.rows:
            denominators = row.count[0], row.count[0], row.denominators[2]
            expected = [mean[0] * rows for mean, rows in zip(row.means, denominators, strict=True)]
            assert [total[0] for total in row.totals] == pytest.approx(expected, rel=1e-12)
        assert result.rows[-1].denominators[2] == pytest.approx(4800, rel=0.03)
        assert [outcome.missing_rows for outcome in result.outcomes] == pytest.approx(
            [0, 0, 1200], rel=0.1
        )
        assert sum("missing or unreadable 'height'" in note for note in list_notes(result)) == 1


def test_rows_without_arm_are_reported():
    frame = make_customers(6000).with_columns(
        arm=pl.when(pl.int_range(pl.len()) % 4 > 0).then("arm")
    )
    result = summarize_frame(frame, means=("left",), treatment="arm", control="none")
    assert result.rows_without_arm == pytest.approx(1500, abs=60)
    assert any("in no arm of 'arm'" in note for note in list_notes(result))


def test_no_segment_is_period_outside_data():
    days = np.random.default_rng(2).integers(0, 181, 3000)  # January to June
    frame = pl.DataFrame({"day": [date(2023, 1, 1) + timedelta(int(day)) for day in days]})
    for seed in range(12):
        table_rows = summarize_frame(frame, seed=seed, by=("day",), period="month").rows
        assert [row.segment for row in table_rows[:-1]] == [(f"2023-0{m}",) for m in range(1, 7)]
