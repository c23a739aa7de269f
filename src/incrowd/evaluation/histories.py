"""What analysts compute from a log of events: RFM, retention, funnels, paths and gaps."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from incrowd.arrays import Floats
from incrowd.spec.column_formats import SECONDS_PER_DAY
from incrowd.spec.names import split_words
from incrowd.spec.values import to_floats

PATH_SEPARATOR = " → "
MAX_EVENT_TYPES = 60
_MIN_REGULAR_FRACTION = 0.8  # of consecutive rows, which are one period apart
MAX_PANEL_PERIODS = 5000
_MAX_PATH_LENGTH = 10  # on average; longer paths hardly ever repeat
_EVENT_NAME = re.compile(r"\b(event|activity|action|step|stage|type|status|page|channel)\b")
_AMOUNT_NAME = re.compile(r"\b(amount|revenue|total|spend|sales|value|price|payment)\b")


@dataclass(frozen=True)
class HistoryColumns:
    person: str
    time: str
    event: str | None
    amount: str | None

    @classmethod
    def choose(cls, rows: pl.DataFrame, person: str, time: str) -> HistoryColumns:
        """The event is a category that changes within people. Names break ties."""
        others = [column for column in rows if column.name not in (person, time)]
        events = {
            column.name: rows.select(person, column.name).n_unique()
            for column in others
            if column.dtype == pl.String and column.n_unique() <= MAX_EVENT_TYPES
        }
        events = {name: n for name, n in events.items() if n > 1.1 * rows[person].n_unique()}
        event = max(events, key=lambda n: (_matches(_EVENT_NAME, n), events[n]), default=None)
        amounts = (
            c.name for c in others if c.dtype.is_numeric() and _matches(_AMOUNT_NAME, c.name)
        )
        return cls(person, time, event, max(amounts, key=lambda n: rows[n].count(), default=None))


class Histories:
    """Each person's events in order. A time is in days if it is a date, and else as it stands."""

    def __init__(self, rows: pl.DataFrame, columns: HistoryColumns) -> None:
        self.is_dated = rows[columns.time].dtype in (pl.Date, pl.Datetime)
        times = to_floats(rows[columns.time]) / (SECONDS_PER_DAY if self.is_dated else 1)
        events = rows.select(
            person=columns.person,
            time=pl.Series(times, nan_to_null=True),
            event=pl.col(columns.event).fill_null("(missing)") if columns.event else pl.lit(""),
            amount=pl.col(columns.amount).cast(pl.Float64) if columns.amount else pl.lit(0.0),
        )
        self.events = events.drop_nulls(["person", "time"]).sort(
            "person", "time", maintain_order=True
        )

    @cached_property
    def people(self) -> pl.DataFrame:
        return self.events.group_by("person", maintain_order=True).agg(
            first=pl.col("time").min(),
            last=pl.col("time").max(),
            frequency=pl.len().cast(pl.Float64),
            spend=pl.col("amount").sum(),
            path=pl.col("event").str.join(PATH_SEPARATOR),
        )

    @cached_property
    def transitions(self) -> pl.DataFrame:
        """Each pair of consecutive events of one person, and the gap between them."""
        pairs = self.events.select(
            is_same=pl.col("person") == pl.col("person").shift(),
            name=pl.col("event").shift() + PATH_SEPARATOR + pl.col("event"),
            gap=pl.col("time").diff(),
        )
        return pairs.filter("is_same")

    def compute_measures(self, end: float) -> dict[str, Floats]:
        """One value a person. Recency counts back from `end`."""
        first, last = self.people["first"].to_numpy(), self.people["last"].to_numpy()
        return {
            "recency": end - last,
            "frequency": self.people["frequency"].to_numpy(),
            "spend": self.people["spend"].to_numpy(),
            "duration": last - first,
        }

    def count_cohorts(self, period: str) -> pl.DataFrame:
        """The `people` of each `cohort` who are active `age` days, weeks or months after it."""
        days = np.floor(self.events["time"].to_numpy()).astype("datetime64[D]")
        indices = {
            "month": days.astype("datetime64[M]").astype(np.int64),
            "week": (days.astype(np.int64) + 3) // 7,  # from Monday
            "day": days.astype(np.int64),
        }[period]
        active = self.events.select("person", period=pl.Series(indices)).unique()
        cohort = pl.col("period").min().over("person")
        ages = active.select(cohort=cohort, age=pl.col("period") - cohort)
        return ages.group_by("cohort", "age").agg(people=pl.len()).sort("cohort", "age")

    def list_steps(self, max_steps: int) -> list[str]:
        """The events that most people have, in the order in which they usually first occur."""
        ranked = self.events.with_columns(index=pl.int_range(pl.len()).over("person"))
        firsts = ranked.group_by("person", "event").agg(pl.col("index").min())
        steps = firsts.group_by("event").agg(pl.col("index").mean(), pl.len())
        return (
            steps.sort("len", "event", descending=True)
            .head(max_steps)
            .sort("index")["event"]
            .to_list()
        )

    def compute_funnel(self, steps: list[str]) -> list[tuple[float, float]]:
        """For each step, the fraction of people who have it, and who reach it in order."""
        events, fractions = self.events.with_row_index("row"), []
        reached = self.people.select("person", after=pl.lit(-1))
        for step in steps:
            rows = events.filter(event=step)
            later = rows.join(reached, "person").filter(pl.col("row") > pl.col("after"))
            reached = later.group_by("person").agg(after=pl.col("row").min().cast(pl.Int64))
            counts = rows["person"].n_unique(), reached.height
            fractions.append((counts[0] / self.people.height, counts[1] / self.people.height))
        return fractions

    def compute_path_fractions(self) -> dict[str, float]:
        counts = self.people["path"].value_counts().sort("count", "path", descending=True)
        return {path: count / self.people.height for path, count in counts.iter_rows()}


def compute_retention(cohorts: pl.DataFrame, last_period: int, ages: range) -> Floats:
    """The fraction active at each age, among the people who could be observed for that long."""

    def count_people(age: int, observed_age: int) -> int:
        is_observed = pl.col("cohort") + observed_age <= last_period
        return int(cohorts.filter(is_observed, age=age)["people"].sum())

    return np.array([count_people(age, age) / (count_people(0, age) or np.nan) for age in ages])


def compute_ks_distance(first: Floats, second: Floats) -> float:
    """The Kolmogorov-Smirnov distance; 1 if only one sample is empty."""
    if not (len(first) and len(second)):
        return float(len(first) != len(second))
    first, second = np.sort(first), np.sort(second)
    points = np.concatenate([first, second])
    below = (np.searchsorted(values, points, "right") / len(values) for values in (first, second))
    return float(np.abs(np.subtract(*below)).max())


def is_regular_panel(rows: pl.DataFrame, person: str, time: str) -> bool:
    """Whether most rows follow their person's previous row by one period."""
    pairs = rows.select(person=person, period=pl.col(time).rank("dense").cast(pl.Int64))
    pairs = pairs.drop_nulls().sort("person", "period")
    steps = pairs["period"].diff().filter(pairs["person"] == pairs["person"].shift())
    is_regular = (steps == 1).sum() >= _MIN_REGULAR_FRACTION * len(steps)
    return is_regular and pairs["period"].n_unique() <= MAX_PANEL_PERIODS


def has_short_histories(rows: pl.DataFrame, person: str) -> bool:
    return rows.height <= _MAX_PATH_LENGTH * rows[person].n_unique()


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.search(split_words(name)))
