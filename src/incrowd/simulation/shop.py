"""A shop's customers, their orders and the orders' items, as three related tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.simulation.batches import split_people

TABLE_NAMES = ("customers", "orders", "items")
START, DAYS = np.datetime64("2024-01-01"), 730
SEGMENTS = ("consumer", "family", "business")
SEGMENT_SHARES = (0.6, 0.3, 0.1)
ORDERS_PER_YEAR = (3.0, 4.5, 9.0)  # while a customer is active
ITEMS_PER_ORDER = (1.9, 2.6, 4.0)
MEAN_ACTIVE_DAYS = 400
PRICES = {"grocery": 3.5, "household": 9.0, "clothing": 25.0, "toys": 16.0, "office": 12.0}
CATEGORY_SHARES = (
    (0.4, 0.2, 0.3, 0.05, 0.05),
    (0.35, 0.2, 0.15, 0.27, 0.03),
    (0.15, 0.2, 0.03, 0.02, 0.6),
)  # for each segment
_REGIONS = {"north": 0.3, "south": 0.25, "east": 0.2, "west": 0.15, "centre": 0.1}
_ROWS_PER_PERSON = 12
_SECONDS_PER_HOUR = 3600


def simulate_shop(
    people: int, rng: np.random.Generator
) -> Iterator[tuple[dict[str, pl.DataFrame], dict[str, Any]]]:
    truth = {
        "segment_shares": dict(zip(SEGMENTS, SEGMENT_SHARES, strict=True)),
        "orders_per_active_year": dict(zip(SEGMENTS, ORDERS_PER_YEAR, strict=True)),
        "items_per_order": dict(zip(SEGMENTS, ITEMS_PER_ORDER, strict=True)),
        "mean_active_days": MEAN_ACTIVE_DAYS,
        "median_prices": PRICES,
    }
    order_count = 0
    for ids in split_people(people, _ROWS_PER_PERSON):
        tables = _draw_tables(ids, order_count, rng)
        order_count += tables["orders"].height
        yield tables, truth


def _draw_tables(ids: Ints, order_offset: int, rng: np.random.Generator) -> dict[str, pl.DataFrame]:
    people = len(ids)
    segments = rng.choice(len(SEGMENTS), people, p=SEGMENT_SHARES)
    ages = np.clip(rng.normal(np.array([36, 41, 47])[segments], 11), 18, 90).astype(int)
    signup_days = rng.integers(0, DAYS - 30, people)
    active_days = np.minimum(rng.exponential(MEAN_ACTIVE_DAYS, people), DAYS - signup_days)
    rates = np.array(ORDERS_PER_YEAR)[segments] * rng.gamma(2, 0.5, people) / 365
    # Most customers order on the day that they sign up, and some never order.
    has_first_order = rng.random(people) < 0.85
    counts = rng.poisson(rates * active_days) + has_first_order
    buyers = np.repeat(np.arange(people), counts)
    is_first = has_first_order[buyers] & (np.diff(buyers, prepend=-1) > 0)
    days = signup_days[buyers] + (~is_first * rng.random(len(buyers)) * active_days[buyers])
    hours = np.clip(rng.normal(np.array([18, 15, 11])[segments[buyers]], 2.5), 6, 23.9)
    seconds = ((24 * days.astype(int) + hours) * _SECONDS_PER_HOUR).astype(np.int64)
    seconds = seconds[np.lexsort((seconds, buyers))]

    baskets = np.repeat(
        np.arange(len(buyers)), 1 + rng.poisson(np.array(ITEMS_PER_ORDER)[segments[buyers]] - 1)
    )
    item_segments = segments[buyers[baskets]]
    thresholds = np.cumsum(CATEGORY_SHARES, axis=1)[item_segments, :-1]
    categories = (rng.random((len(baskets), 1)) > thresholds).sum(axis=1)
    quantities = 1 + rng.poisson(np.array([0.3, 0.6, 2.0])[item_segments])
    prices = np.array([*PRICES.values()])[categories] * rng.lognormal(0, 0.35, len(baskets))
    prices = prices.round(2)
    regions = rng.choice(len(_REGIONS), people, p=[*_REGIONS.values()])
    uses_app = rng.random(len(buyers)) < np.interp(ages[buyers], [20, 70], [0.75, 0.15])
    order_ids = order_offset + 1 + np.arange(len(buyers))
    customers = {
        "customer_id": ids,
        "segment": pl.Series(SEGMENTS).gather(segments),
        "region": pl.Series(list(_REGIONS)).gather(regions),
        "age": ages,
        "signup_date": START + signup_days,
    }
    orders = {
        "order_id": order_ids,
        "customer_id": ids[buyers],
        "order_time": (START + seconds.astype("timedelta64[s]")).astype("datetime64[us]"),
        "channel": pl.Series(["web", "app"]).gather(uses_app.astype(int)),
        "amount": np.bincount(baskets, quantities * prices, len(buyers)).round(2),
    }
    items = {
        "order_id": order_ids[baskets],
        "category": pl.Series(list(PRICES)).gather(categories),
        "quantity": quantities,
        "unit_price": prices,
    }
    return dict(zip(TABLE_NAMES, map(pl.DataFrame, (customers, orders, items)), strict=True))
