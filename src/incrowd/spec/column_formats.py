"""How the cells of a column are read, and the fixed public lists that cells vote among."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from incrowd.spec.months import DEFAULT_MONTH_NAMES, MONTH_NAMES

Kind = Literal["integer", "number", "category", "boolean", "date", "datetime", "time"]
DateOrder = Literal["ymd", "dmy", "mdy"]

MISSING_WORDS = (
    *("", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "<NA>", "NaT", r"\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
MAX_TEXT_BYTES = 500
MAX_DECIMALS = 9
SECONDS_PER_DAY, SECONDS_PER_HOUR = 86_400, 3_600
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799  # of the years 1 to 9999
PANEL_PERIODS = ("day", "week", "month")
OTHER = "(other)"
OPEN_ENDED = r"^(?:(?:>=|≥) ?([0-9]+)|([0-9]+)(?: ?\+| or more))$"  # as `5+` is

_MONTHS = " ".join(MONTH_NAMES["en"])
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_WORD_SETS = [
    *(pair.split() for pair in ("No Yes", "False True", "False. True.", "N Y", "Female Male")),
    *(names.split() for names in (_MONTHS, _WEEKDAYS)),
    *([name[:3] for name in names.split()] for names in (_MONTHS, _WEEKDAYS)),
    ["F", "M", "T"],
]
MONTHS = tuple(_MONTHS.lower().split())
# A column that votes for one of these needs no costly search for its category names.
VOCABULARIES = tuple(
    dict.fromkeys(
        tuple(case(word) for word in words)
        for words in _WORD_SETS
        for case in (str.lower, str.title, str.upper)
    )
)
BOOLEANS = ("false", "true")

# Every cell has exactly one form. A word of a vocabulary has form len(FORMS) + its number.
FORMS = (
    "missing",
    "text",
    "code",  # text with a digit or an @ and no space, as identifiers have
    "flag",  # 0 or 1
    "integer",
    "padded",  # 00501 or +14155550123: a code, though it looks like a number
    "point",  # 0.5 or 1,234.50
    "comma",  # 0,5 or 1.234,50
    "point or thousands",  # 1.234
    "comma or thousands",  # 1,234
    "long integer",  # 16 digits or more: a code, since a float cannot hold all such integers
    "compact date",  # 20230623 or 23061987
    "date",
    "time",  # 14:05, with no date
)

# `%a` and `%z` stand for the first and second of day and month, in the column's order.
DATE_FORMATS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y%m%d",
    "%Y-%m",
    *(f"%a{mark}%z{mark}{year}" for mark in "/.-" for year in ("%Y", "%y")),
    "%d %b %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%a%z%Y",
    "%d. %b %Y",
    "%d de %b de %Y",
    "%b %Y",
    "%m/%Y",
)
TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")


class NumericDate(NamedTuple):
    """A date written as a count of `unit` seconds since `origin`, in seconds since 1970."""

    unit: float
    origin: float
    # The numbers that suggest this format. No two formats' ranges overlap.
    low: float
    high: float


_SPREADSHEET_ORIGIN = -25_569 * SECONDS_PER_DAY  # 30 December 1899
NUMERIC_DATES = {
    "epoch_seconds": NumericDate(1, 0, 1e8, 4.2e9),  # 1973 to 2103
    "epoch_milliseconds": NumericDate(1e-3, 0, 1e11, 4.2e12),
    "epoch_microseconds": NumericDate(1e-6, 0, 1e14, 4.2e15),
    "epoch_nanoseconds": NumericDate(1e-9, 0, 1e17, 4.2e18),
    "spreadsheet": NumericDate(SECONDS_PER_DAY, _SPREADSHEET_ORIGIN, 1e4, 6e4),  # 1927 to 2064
}
ALL_DATE_FORMATS = (*DATE_FORMATS, *NUMERIC_DATES)
DATE_ORDERS = ("either", "dmy", "mdy")
# The finest part that a datetime uses.
DATE_RESOLUTIONS = ("month", "day", "minute", "second", "zoned")
# The seconds between two neighbouring times of day, as appointments come in quarter hours.
TIME_RESOLUTIONS = {"hour": 3600, "half hour": 1800, "quarter hour": 900, "minute": 60, "second": 1}


@dataclass(frozen=True)
class StorageType:
    """A Polars data type, as plain data."""

    name: str
    parameters: tuple[str | int | tuple[str, ...] | None, ...] = ()


@dataclass(frozen=True)
class ColumnFormat:
    """How to turn a column's cells into values, and values back into cells.

    Dates are read as seconds since 1970 in UTC, and times of day as seconds since midnight.
    """

    kind: Kind
    decimals: int = 0  # negative for whole tens, hundreds and so on
    decimal_mark: Literal[".", ","] = "."
    order: DateOrder = "ymd"
    date_format: str = "%Y-%m-%d"
    resolution: str = "day"
    month_names: str = DEFAULT_MONTH_NAMES  # a key of `months.MONTH_NAMES`
    literals: tuple[str, ...] = ()  # MISSING_WORDS that are categories in this column
    multiple: int = 1  # of the last decimal place or the resolution, as in prices by 5 cents
    storage: StorageType | None = None  # of a Parquet release; by default that of `kind`

    @property
    def is_temporal(self) -> bool:
        return self.kind in ("date", "datetime", "time")

    @property
    def is_ordered(self) -> bool:
        return self.kind not in ("category", "boolean")

    @property
    def step(self) -> float:
        """The difference between two neighbouring values."""
        if not self.is_temporal:
            return self.multiple / 10**self.decimals
        is_daily = self.resolution in ("month", "day")
        unit = SECONDS_PER_DAY if is_daily else TIME_RESOLUTIONS.get(self.resolution, 1)
        return self.multiple * unit

    @property
    def strftime_pattern(self) -> str:
        """The strftime pattern that formats a value as the source did, but for `month_names`."""
        if self.kind == "time":
            return self.date_format
        first, second = ("%m", "%d") if self.order == "mdy" else ("%d", "%m")
        clock = {"minute": " %H:%M", "second": " %H:%M:%S", "zoned": "T%H:%M:%SZ"}
        day = self.date_format.replace("%a", first).replace("%z", second)
        return day + clock.get(self.resolution, "")
