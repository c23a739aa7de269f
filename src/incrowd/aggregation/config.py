"""What a summary is asked for, and the checks of it that cost no privacy."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from incrowd.aggregation.grouping import find_arm
from incrowd.aggregation.ratios import Ratio
from incrowd.errors import UserError, require_choice
from incrowd.spec.periods import PERIODS
from incrowd.spec.schema import Schema

MAX_LEVELS = 25


@dataclass(frozen=True)
class SummaryConfig:
    by: tuple[str, ...] = ()
    means: tuple[str, ...] = ()
    treatment: str | None = None
    control: str | None = None
    bins: int | None = None
    period: str | None = None
    quantiles: tuple[str, ...] = ()
    levels: tuple[float, ...] = ()  # ascending
    ratios: tuple[Ratio, ...] = ()
    weights: str | None = None
    counts_people: bool = False

    @property
    def key_columns(self) -> list[str]:
        return [*self.by, *filter(None, [self.treatment])]

    @property
    def outcome_columns(self) -> list[str]:
        terms = (name for ratio in self.ratios for name in (ratio.numerator, ratio.denominator))
        return [*self.means, *self.quantiles, *terms]

    @property
    def columns(self) -> list[str]:
        names = *self.key_columns, *self.outcome_columns, *filter(None, [self.weights])
        return list(dict.fromkeys(names))

    def validate(self, schema: Schema, person: str | None) -> None:
        """Raise for invalid options before privacy is spent."""
        validate_arms(self.treatment, self.control, self.outcome_columns, "`mean=`", schema)
        if person in self.columns:
            raise UserError(f"{person!r} identifies the person, so it cannot be summarized.")
        if self.bins is not None and not (isinstance(self.bins, Integral) and self.bins >= 2):
            raise UserError(f"`bins=` is a number of ranges, at least 2, not {self.bins}.")
        if self.period is not None:
            require_choice(self.period, PERIODS, "`period=`")
        if self.levels and not self.quantiles:
            raise UserError("`levels=` needs `quantile=` to name the columns.")
        if len({ratio.name for ratio in self.ratios}) < len(self.ratios):
            raise UserError("Each ratio in `ratio=` needs a name of its own.")


def parse_levels(source: str | float | Sequence[float]) -> tuple[float, ...]:
    """Ascending fractions, from one number, a list of them, or text with commas."""
    try:
        items = source.split(",") if isinstance(source, str) else source
        levels = sorted(set(map(float, items if hasattr(items, "__iter__") else [items])))
    except TypeError, ValueError:
        levels = []
    if not 1 <= len(levels) <= MAX_LEVELS or not all(0 < level < 1 for level in levels):
        raise UserError(
            f"`levels=` takes 1 to {MAX_LEVELS} fractions above 0 and below 1, such as "
            f"0.25,0.5,0.75, not {source!r}."
        )
    return tuple(levels)


def validate_arms(
    treatment: str | None, control: str | None, outcomes: Sequence[str], option: str, schema: Schema
) -> None:
    if (treatment is None) != (control is None):
        raise UserError(
            "Give both `treatment=` (the column of arms) and `control=` (the arm to compare with)."
        )
    if treatment is None or control is None:
        return
    if not outcomes or treatment in outcomes:
        raise UserError(f"`treatment=` needs {option} to name outcomes other than {treatment!r}.")
    if (arms := schema[treatment].values) and find_arm(control, arms) is None:
        raise UserError(
            f"`control={control!r}` is not among the arms that the schema gives {treatment!r}: "
            f"{', '.join(map(repr, arms))}."
        )
