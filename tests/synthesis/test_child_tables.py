"""The model of a child table given its parent, against a simulated database."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import ks_2samp
from support.noise import seeded

import incrowd

START = np.datetime64("2023-01-01")


def make_database(person_count=6000):
    """Firms book more trips and dearer legs. Some clients have no trip."""
    rng = np.random.default_rng(0)
    is_firm, joined = rng.random(person_count) < 0.3, rng.integers(0, 300, person_count)
    owners = np.repeat(np.arange(person_count), rng.poisson(np.where(is_firm, 6, 1.5)))
    booked = rng.integers(joined[owners], 365)
    leg_counts = 1 + rng.poisson(np.where(is_firm[owners], 3, 1))
    trips = np.repeat(np.arange(len(owners)), leg_counts)
    log_fares = (4 + is_firm[owners] + rng.normal(0, 0.5, len(owners)))[trips]
    return {
        "clients": pl.DataFrame(
            {"client_id": np.arange(person_count), "firm": is_firm, "joined": START + joined}
        ),
        "trips": pl.DataFrame(
            {
                "trip_id": np.arange(len(owners)),
                "client_id": owners,
                "booked": START + booked,
                "departs": START + booked + rng.integers(1, 15, len(owners)),
                "leg_count": leg_counts,
            }
        ),
        "legs": pl.DataFrame(
            {
                "trip_id": trips,
                "fare": np.exp(log_fares + rng.normal(0, 0.3, len(trips))).round(2),
                "currency": rng.choice(["EUR", "USD"], len(owners))[trips],
            }
        ),
    }


def share_database(tables, epsilon=5, **options):
    with seeded():
        return incrowd.share(tables, person="client_id", epsilon=epsilon, **options)


def join_tables(tables):
    return tables["legs"].join(tables["trips"], "trip_id").join(tables["clients"], "client_id")


def count_trips(tables):
    counts = tables["trips"].group_by("client_id").len()
    return tables["clients"].join(counts, "client_id", how="left").fill_null(0)


@pytest.fixture(scope="module")
def real():
    return make_database()


@pytest.fixture(scope="module")
def release(real):
    return share_database(real).data


def test_numbers_of_children_depend_on_parent(real, release):
    expected, actual = count_trips(real), count_trips(release)
    assert ks_2samp(expected["len"], actual["len"], method="asymp").statistic < 0.04
    for is_firm in (False, True):
        means = (frame.filter(firm=is_firm)["len"].mean() for frame in (actual, expected))
        assert next(means) == pytest.approx(next(means), rel=0.15)


def test_column_that_counts_children_stays_exact(real, release):
    trips = release["trips"].join(release["legs"].group_by("trip_id").len(), "trip_id", how="left")
    assert (trips["leg_count"] == trips["len"]).all()
    assert ks_2samp(trips["len"], real["trips"]["leg_count"], method="asymp").statistic < 0.06


def test_dates_keep_their_order_within_and_across_tables(release):
    rows = join_tables(release)
    assert (rows["booked"] >= rows["joined"]).all()
    assert (rows["departs"] - rows["booked"]).dt.total_days().is_between(1, 15).mean() > 0.95


def test_rows_depend_on_grandparent_and_on_their_siblings(real, release):
    expected, actual = join_tables(real), join_tables(release)
    assert actual["fare"].sum() == pytest.approx(expected["fare"].sum(), rel=0.12)
    fare = pl.col("fare").log()
    for statistic in (
        pl.corr(fare, pl.col("firm").cast(int)),
        pl.corr(fare, fare.shift().over("trip_id")),
    ):
        assert actual.select(statistic).item() == pytest.approx(
            expected.select(statistic).item(), abs=0.12
        )
    assert actual.select("trip_id", "currency").n_unique() == actual["trip_id"].n_unique()


def test_table_of_too_few_people_is_empty_with_note(real):
    claims = pl.DataFrame({"claim_id": [1, 2], "client_id": [3, 4], "reason": ["lost", "late"]})
    tables = {
        "clients": real["clients"],
        "claims": claims,
        "replies": claims.select("claim_id", "reason"),
    }
    result = share_database(tables, epsilon=1)
    assert result.data["clients"].height == pytest.approx(6000, rel=0.05)
    assert result.data["claims"].columns == claims.columns
    assert result.data["claims"].height == result.data["replies"].height == 0
    assert (
        "Too few people have rows in 'claims', so none is released." in result.certificate["notes"]
    )
