"""Agents who see advertising and buy, as in Natali and Stratton's study of private attribution."""

import math
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
import polars as pl

from incrowd.arrays import Floats, Ints
from incrowd.errors import UserError, require_range
from incrowd.simulation.batches import MAX_PERIODS, SimulatedBatches, split_people
from incrowd.spec.column_formats import SECONDS_PER_DAY

FIRST_DAY = date(2025, 1, 1)
MAX_CHANNELS = 100
_NAMES = ("search", "social", "video", "display", "email", "audio", "print", "affiliate")
_EFFECTS = (0.15, 0.08, 0.12, 0.05, 0.10)
_PURCHASE_HOUR, _FIRST_TOUCH_HOUR, _HOURS_BETWEEN_CHANNELS, _HOUR_STDDEV = 11, 20, 7, 2.0
_CAMPAIGN = (0.6, 0.75)  # its start and end, as fractions of all periods


def simulate_journeys(
    people: int,
    rng: np.random.Generator,
    channels: int | Mapping[str, float] = 2,
    periods: int = 30,
    confounded: bool = False,
    impressions: float = 8.0,
    base_rate: float = 0.15,
    rhythms: bool = False,
) -> SimulatedBatches:
    """A log with one period a day, and what each channel truly caused.

    `channels` is a number of channels, or each one's effect of an impression on the log-odds of
    buying. Over all periods an agent sees `impressions` on average, and a typical agent who
    sees none buys `base_rate` times. With `confounded`, likelier buyers see more of the first
    channel. The truth comes from the same agents, with the same random draws, without each channel.

    With `rhythms`, times have seconds. Purchases and each channel peak at an hour and on weekdays
    of their own, and the last channel runs a campaign while demand is doubled.
    """
    effects = _resolve_effects(channels)
    require_range(periods, 1, MAX_PERIODS, "`periods=`")
    if not (0 < base_rate < periods and 0 < impressions <= 1000):
        raise UserError(
            "`base_rate=` must be between 0 and `periods=`, and `impressions=` from 0 to 1,000."
        )
    demand, intensities = _make_schedule(periods, len(effects), rhythms)

    def draw_seconds(hour: float, count: int) -> Ints:
        """Times of day around `hour`, or 0 without `rhythms`."""
        if not rhythms:
            return np.zeros(count, np.int64)
        return (rng.normal(hour, _HOUR_STDDEV, count) * 3600).astype(np.int64) % SECONDS_PER_DAY

    def make_events(
        ids: Ints, period: int, seconds: Ints, channel: str | None, values: Floats | None = None
    ) -> pl.DataFrame:
        time = pl.lit(FIRST_DAY + timedelta(period))
        if rhythms:
            time = time.cast(pl.Datetime("us")) + pl.duration(seconds=pl.lit(pl.Series(seconds)))
        return pl.DataFrame({"person": ids}).with_columns(
            time=time,
            channel=pl.lit(channel, pl.String),
            conversion=pl.lit(int(values is not None), pl.Int64),
            value=0.0 if values is None else pl.Series(values),
        )

    # `losses` holds the purchases and the revenue lost without each channel, then without all.
    purchase_count, losses = 0, np.zeros((2, len(effects) + 1))
    for ids in split_people(people, (impressions + len(effects)) / 2):
        affinity = rng.normal(size=len(ids))
        propensity = math.log(base_rate / (periods - base_rate)) + 0.5 * affinity
        responsiveness = rng.gamma(16, 1 / 16, len(ids))
        exposure_rates = rng.gamma(3, 1 / 3, (len(effects), len(ids)))
        if confounded:
            exposure_rates[0] *= np.exp(0.4 * affinity - 0.08)
        exposure_rates *= impressions / periods / len(effects)
        order_values = np.round(rng.lognormal(3.8, 0.5, len(ids)), 2)
        lifts = np.zeros_like(exposure_rates)  # of each agent's utility, by each channel so far
        events = []
        for period in range(periods):
            purchase_times = draw_seconds(_PURCHASE_HOUR, len(ids))
            late_lifts = np.zeros_like(lifts)  # by touches after the day's purchase time
            for index, (name, effect) in enumerate(effects.items()):
                touches = rng.poisson(exposure_rates[index] * intensities[index, period])
                viewers = np.repeat(np.arange(len(ids)), touches)
                hour = _FIRST_TOUCH_HOUR + _HOURS_BETWEEN_CHANNELS * index
                times = draw_seconds(hour, len(viewers))
                late = np.bincount(viewers[times > purchase_times[viewers]], minlength=len(ids))
                lifts[index] += effect * responsiveness * (touches - late)
                late_lifts[index] = effect * responsiveness * late
                events.append(make_events(ids[viewers], period, times, name))
            baseline = propensity + demand[period] + rng.logistic(size=len(ids))
            lift = lifts.sum(axis=0)
            bought = baseline + lift > 0
            purchase_count += int(bought.sum())
            for index, removed in enumerate([*lifts, lift]):
                changed = bought.astype(np.int8) - (baseline + lift - removed > 0)
                losses[:, index] += changed.sum(), changed @ order_values
            times, values = purchase_times[bought], order_values[bought]
            events.append(make_events(ids[bought], period, times, None, values))
            lifts += late_lifts
        yield pl.concat(events, rechunk=True), _describe_truth(effects, purchase_count, losses)


def _make_schedule(periods: int, channel_count: int, rhythms: bool) -> tuple[Floats, Floats]:
    """Each day's shift in the log-odds of buying, and each channel's relative intensity."""
    if not rhythms:
        return np.zeros(periods), np.ones((channel_count, periods))
    weekdays = np.arange(periods) + FIRST_DAY.weekday()
    is_campaign = np.digitize(np.arange(periods) / periods, _CAMPAIGN) == 1
    demand = np.where(weekdays % 7 >= 5, 1.5, 1.0) * np.where(is_campaign, 2, 1)
    phases = (weekdays + 2 * np.arange(channel_count)[:, None]) / 7
    intensities = 1 + 0.6 * np.cos(2 * np.pi * phases)
    intensities[-1, is_campaign] *= 6
    return np.log(demand / demand.mean()), intensities / intensities.mean(axis=1)[:, None]


def _describe_truth(effects: Mapping[str, float], total: int, losses: Floats) -> dict[str, Any]:
    purchases, revenue = losses[0].astype(int).tolist(), losses[1].round(2).tolist()
    return {
        "total": total,
        "base": total - purchases[-1],
        "overlap": sum(purchases[:-1]) - purchases[-1],
        "channels": [
            {"channel": name, "effect": effect, "conversions": purchases[i], "revenue": revenue[i]}
            for i, (name, effect) in enumerate(effects.items())
        ],
    }


def _resolve_effects(channels: int | Mapping[str, float]) -> dict[str, float]:
    count = channels if isinstance(channels, int) else len(channels)
    require_range(count, 1, MAX_CHANNELS, "`channels=`")
    if not isinstance(channels, int):
        return dict(channels)
    names = [*_NAMES, *(f"channel {number + 1}" for number in range(len(_NAMES), count))]
    return {names[index]: _EFFECTS[index % len(_EFFECTS)] for index in range(count)}
