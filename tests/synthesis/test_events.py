"""Event logs and untimed rows, against the processes that simulate them."""

import itertools
from collections import Counter

import numpy as np
import polars as pl
import pytest
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Categories
from incrowd.synthesis.relational import prepare
from incrowd.synthesis.relational.events import EventModel
from incrowd.synthesis.relational.siblings import Cohort

MONDAY = np.datetime64("2024-01-01")
LOG = {"person": "user", "time": "at"}
GAP = pl.col("at").diff().over("user").dt.total_seconds()


def share_log(log, epsilon=3, seed=0, **options):
    with seeded(seed):
        return incrowd.share(log, epsilon=epsilon, **LOG | options).data


def count_paths(log):
    return Counter(map(tuple, log.group_by("user").agg("event")["event"].to_list()))


def make_visits(person_count=6000):
    """A sign-up, then weekday visits in which a cart leads to a payment and at once a receipt."""
    rng, rows = np.random.default_rng(0), []
    for user in range(person_count):
        is_member, spend, first_day = rng.random() < 0.3, rng.normal(3.5, 0.6), rng.integers(0, 100)
        events = [(first_day * 86_400 + rng.integers(9 * 3600, 17 * 3600), "signup", None)]
        for day in np.unique(rng.integers(first_day + 1, 140, rng.poisson(rng.gamma(2, 1.5)))):
            if day % 7 < 5:
                second = day * 86_400 + int(rng.normal(14, 1.5) * 3600)
                events.append((second, "view", None))
                if rng.random() < (0.8 if is_member else 0.3):
                    events.append((second := second + int(rng.lognormal(3, 0.3)), "cart", None))
                    amount = round(np.exp(spend + rng.normal(0, 0.3)), 2)
                    events += [(second + 240, "pay", amount), (second + 242, "receipt", None)]
        rows += [(user, *event, is_member) for event in events]
    names = ["user", "at", "event", "amount", "member"]
    log = pl.DataFrame(rows, names, orient="row", infer_schema_length=None)
    return log.with_columns(at=pl.from_epoch(pl.col("at") + MONDAY.astype(int) * 86_400))


@pytest.fixture(scope="module")
def visits():
    return make_visits()


@pytest.fixture(scope="module")
def release(visits):
    return share_log(visits, epsilon=5)


def test_first_event_transitions_and_single_signup_are_preserved(visits, release):
    assert release.schema == visits.schema
    assert release.height == pytest.approx(visits.height, rel=0.05)
    previous = pl.col("event").shift().over("user")
    expected, actual = (Counter(f.select("event", b=previous).rows()) for f in (visits, release))
    assert sum(actual[pair] for pair in expected) > 0.995 * release.height
    for pair, count in expected.items():
        assert actual[pair] == pytest.approx(count, rel=0.15)
    assert release.filter(event="signup")["user"].is_unique().all()


def test_gaps_are_preserved_by_event_type_to_second(release):
    gaps = release.with_columns(gap=GAP)
    assert gaps["gap"].min() >= 0
    assert (gaps.filter(event="receipt")["gap"] == 2).mean() > 0.9
    assert gaps.filter(event="pay")["gap"].median() == pytest.approx(240, rel=0.03)
    assert gaps.filter(event="cart")["gap"].median() == pytest.approx(20, rel=0.15)
    assert gaps.filter(event="view")["gap"].median() > 5 * 86_400


def test_weekday_hour_and_trend_are_preserved(visits, release):
    views = release.filter(event="view")["at"]
    assert (views.dt.weekday() > 5).mean() < 0.02
    assert views.dt.hour().is_between(10, 17).mean() > 0.95
    expected, actual = (
        np.bincount(f["at"].dt.month(), minlength=7) / f.height for f in (visits, release)
    )
    assert actual == pytest.approx(expected, abs=0.04)


def test_amounts_belong_to_payments_and_depend_on_person(visits, release):
    assert (release["amount"].is_not_null() == (release["event"] == "pay")).mean() > 0.995
    assert release["amount"].sum() == pytest.approx(visits["amount"].sum(), rel=0.15)
    amount = pl.col("amount").log()
    assert release.drop_nulls().select(pl.corr(amount, amount.shift().over("user"))).item() > 0.5


def test_fixed_column_stays_fixed_and_drives_events(visits, release):
    assert release.select("user", "member").n_unique() == release["user"].n_unique()
    rate = (pl.col("event") == "cart").sum() / (pl.col("event") == "view").sum()
    expected, actual = (
        f.group_by("member").agg(rate).sort("member")["event"] for f in (visits, release)
    )
    assert actual.to_list() == pytest.approx(expected.to_list(), abs=0.1)


def test_memory_reaches_beyond_last_event():
    paths = [("mail", "open", "check", "accept"), ("phone", "open", "check", "reject")]
    rng = np.random.default_rng(0)
    days = rng.integers(0, 200, (4000, 1)) + rng.integers(1, 9, (4000, 4)).cumsum(1)
    log = pl.DataFrame(
        {
            "user": np.repeat(np.arange(4000), 4),
            "at": MONDAY + days.ravel(),
            "event": np.array(paths)[rng.integers(0, 2, 4000)].ravel(),
        }
    )
    counts = count_paths(share_log(log))
    assert sum(counts[path] for path in paths) > 0.97 * counts.total()


def make_daily_stages():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 5, 4000)
    steps = np.concatenate([np.arange(size) for size in sizes])
    days = np.repeat(rng.integers(0, 40, 4000), sizes) + steps
    events = np.array(["lead", "call", "offer", "deal"])[steps]
    return pl.DataFrame(
        {"user": np.repeat(np.arange(4000), sizes), "at": MONDAY + days, "event": events}
    )


def test_stages_on_daily_grid_are_events_unless_panel_is_forced():
    log = make_daily_stages()
    for history, low, high in [(None, 0.97, 1), ("panel", 0, 0.8)]:
        counts = count_paths(share_log(log, history=history))
        assert low <= sum(counts[path] for path in count_paths(log)) / counts.total() <= high


def test_forced_events_keep_whole_hours_and_regular_gaps():
    hours = np.add.outer(np.random.default_rng(0).integers(0, 500, 3000), np.arange(4)).ravel()
    times = (MONDAY + hours.astype("timedelta64[h]")).astype("datetime64[us]")
    data = share_log(
        pl.DataFrame({"user": np.repeat(np.arange(3000), 4), "at": times}), history="events"
    )
    assert (data["at"].dt.minute() == 0).all()
    assert (data.select(GAP)["at"].drop_nulls() == 3600).mean() > 0.98


def test_times_stay_between_persons_own_dates():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(5000), 1 + rng.poisson(3, 5000))
    joined, tenure = rng.integers(0, 300, 5000)[people], rng.integers(20, 200, 5000)[people]
    days = {"joined": joined, "left": joined + tenure, "at": joined + rng.integers(0, tenure)}
    data = share_log(pl.DataFrame({"user": people} | {n: MONDAY + x for n, x in days.items()}))
    assert data.select(pl.col("at").is_between("joined", "left").mean()).item() > 0.99


def test_rows_without_time_are_counted_in_note():
    log = make_daily_stages().with_columns(at=pl.when(pl.col("user") % 4 > 0).then("at"))
    with seeded():
        result = incrowd.share(log, epsilon=3, history="events", **LOG)
    assert result.data["at"].null_count() == 0
    assert result.data.height == pytest.approx(log["at"].count(), rel=0.08)
    assert "'at' is missing or unreadable" in result.certificate["notes"][0]


def test_basket_keeps_its_size_unique_products_and_prices():
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 12, 5000)
    products, notes = (np.concatenate([rng.choice(25, n, False) for n in sizes]) for _ in range(2))
    lines = pl.DataFrame({"user": np.repeat(np.arange(5000), sizes), "price": products * 3 + 1.99})
    lines = lines.with_columns(
        product=np.char.add("p ", products.astype(str)), note=np.char.add("n ", notes.astype(str))
    )
    data = share_log(lines, epsilon=6, time=None)
    assert data.height / data["user"].n_unique() == pytest.approx(sizes.mean(), rel=0.05)
    for name in ("product", "note"):
        assert (
            data.filter(pl.col(name) != "(other)").select("user", name).is_duplicated().mean()
            < 0.02
        )
    assert data.join(lines.unique("product"), ["product", "price"]).height > 0.9 * data.height


def test_sample_of_people_gives_same_structure(monkeypatch):
    monkeypatch.setattr(prepare, "_SAMPLE_ROWS", 4000)
    monkeypatch.setattr(prepare, "_SAMPLE_SIGNAL", 1)
    log = make_daily_stages()
    expected, actual = count_paths(log), count_paths(share_log(log, epsilon=8))
    assert [actual[path] for path in expected] == pytest.approx(list(expected.values()), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": "log"}, "`history=` must be"),
        ({"history": "events", "time": None}, "`history=` needs `time=`"),
        ({"history": "events", "period": "week"}, "cannot be combined"),
        ({"history": "events", "time": "event"}, "needs numbers or dates"),
    ],
)
def test_invalid_history_is_refused(options, message):
    with pytest.raises(incrowd.UserError, match=message):
        share_log(make_daily_stages(), **options)


def test_stored_generator_samples_whole_histories(tmp_path):
    with seeded():
        incrowd.share(make_daily_stages(), tmp_path / "out", epsilon=3, report=False, **LOG)
    rows = pl.DataFrame(incrowd.sample(tmp_path / "out", rows=50, seed=0).data)
    assert rows.height == pytest.approx(50, abs=2)
    assert set(count_paths(rows)) <= set(count_paths(make_daily_stages()))


def test_replay_with_hostile_person(visits):
    log = visits.filter(pl.col("user") < 1500).cast(pl.String)
    neighbours = hostile_neighbours(log, "user", rows=500)
    assert_private(
        lambda rows: released(incrowd.share(rows, epsilon=6, **LOG)),
        log,
        neighbours[3],
        neighbours[5],
    )


def test_sequences_follow_chain_conditioned_on_their_length():
    rng = np.random.default_rng(0)
    states = ((2,), (0,), (1,), (0, 1))  # 2 marks the start
    logits = rng.normal(0, 1, (4, 3))
    encoding = Categories("event", ColumnFormat("category"), ("a", "b"), False, False)
    groups = np.repeat(np.arange(20_000), 3)
    model = EventModel(encoding, states, logits, np.zeros((2, 5)), ())
    events = model.draw(Cohort(groups, groups, {"group": groups}), rng)[0]

    def compute_probability(path):
        history, probability = (2,), 1.0
        for event in (*path, 2):
            state = max((s for s in states if history[-len(s) :] == s), key=len)
            weights = np.exp(logits[states.index(state)])
            history, probability = (*history, event), probability * weights[event] / weights.sum()
        return probability

    expected = np.array([compute_probability(p) for p in itertools.product((0, 1), repeat=3)])
    actual = np.bincount(events.reshape(-1, 3) @ [4, 2, 1], minlength=8) / 20_000
    assert actual == pytest.approx(expected / expected.sum(), abs=0.012)


def test_weekly_payments_from_each_persons_own_day_keep_their_gap():
    days = np.random.default_rng(0).integers(0, 200, (4000, 1)) + 7 * np.arange(5)
    log = pl.DataFrame({"user": np.repeat(np.arange(4000), 5), "at": MONDAY + days.ravel()})
    assert (share_log(log).select(GAP)["at"].drop_nulls() == 7 * 86_400).mean() > 0.97
