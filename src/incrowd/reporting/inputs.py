"""The tables and choices from which a report is made."""

from concurrent.futures import Future
from dataclasses import dataclass

import polars as pl

from incrowd.errors import UserError
from incrowd.evaluation.attacks.risk import require_disjoint
from incrowd.evaluation.prediction.profit import Prices
from incrowd.evaluation.splits import select_holdout
from incrowd.io.table import Table
from incrowd.regression.model import Model
from incrowd.reporting.document import Finding
from incrowd.spec.analysis import AnalysisConfig
from incrowd.spec.schema import Schema

MAX_ROWS = 300_000  # beyond this, figures come from a sample
_NO_HOLDOUT = (
    "No `holdout=` was given, so every real row that tests the protected table was also used to "
    "make it. That may flatter its models, most of all if it copies rows."
)


@dataclass(frozen=True)
class HoldoutSplit:
    """A protected table, the real rows that it was made from, and other real rows to test it."""

    real: pl.DataFrame
    protected: pl.DataFrame
    holdout: pl.DataFrame
    origin: str = ""  # a sentence that says where these come from
    is_held_out: bool = True  # False if the protection may have seen `holdout`

    def qualify_finding(self, finding: Finding) -> Finding:
        """Test rows that the protection saw can show that a table is poor, but no more."""
        if self.is_held_out or finding.grade == "poor":
            return finding
        text = f"{finding.text} Without held-out rows, this may flatter it."
        return Finding(finding.topic, "unknown", text)


@dataclass(frozen=True)
class ReportInput:
    """Every frame is typed and has the same columns."""

    real: pl.DataFrame
    protected: pl.DataFrame
    label: str  # what the page calls the protected table
    split: HoldoutSplit | str | Future[HoldoutSplit | str]  # a text says why there is none
    config: AnalysisConfig
    schema: Schema
    person: str | None = None
    weights: tuple[float, float] = (1.0, 1.0)  # the rows that a real and a protected row stand for
    series: tuple[str, ...] = ()
    model: Model | None = None  # the private fit that a release was calibrated to
    positive: str | None = None
    prices: Prices | None = None
    tune: bool = False
    test_on_protected: bool = False

    @property
    def frames(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        return self.real, self.protected

    def wait_for_split(self) -> HoldoutSplit | str:
        return self.split.result() if isinstance(self.split, Future) else self.split

    def get_split(self) -> HoldoutSplit:
        if isinstance(split := self.wait_for_split(), str):
            raise UserError(split)
        return split


@dataclass(frozen=True)
class AttackConfig:
    """What an attacker wants, knows and holds."""

    sensitive: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    reference: pl.DataFrame | None = None
    # The whole protected table, where `ReportInput` has a sample: that would lack most copies.
    published: Table | None = None

    def __post_init__(self) -> None:
        require_disjoint(self.sensitive, self.known)


def split_holdout(
    real: pl.DataFrame, protected: pl.DataFrame, holdout: pl.DataFrame | None, person: str | None
) -> HoldoutSplit:
    if holdout is not None:
        return HoldoutSplit(real, protected, holdout)
    is_test = select_holdout(real, person)
    # A mask keeps the order of the rows, so its copies of the test rows can be excluded.
    unseen = protected.filter(~is_test) if protected.height == real.height else protected
    train, test = real.filter(~is_test), real.filter(is_test)
    return HoldoutSplit(train, unseen, test, _NO_HOLDOUT, is_held_out=False)


def require_numbers(real: pl.DataFrame, series: tuple[str, ...]) -> None:
    for name in series:
        if name not in real.columns or not real[name].dtype.is_numeric():
            raise UserError(f"`series=` names {name!r}, which is not a shared column of numbers.")


def check_series(series: tuple[str, ...], time: str | None) -> tuple[str, ...]:
    if series and (len(series) != 2 or not time or time in series):
        raise UserError("`series=` needs `time=`, and two other columns: a cause, then its effect.")
    return series
