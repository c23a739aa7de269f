"""The options of an attribution. Everything here is public."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from incrowd.errors import UserError, require_choice, require_columns
from incrowd.spec.periods import Duration
from incrowd.spec.schema import Schema

METHODS = {
    "logistic": "Removal from a logistic model",
    "shapley": "Shapley values of a logistic model",
    "markov": "Markov removal effects",
    "last": "Last touch",
    "first": "First touch",
    "linear": "Linear",
    "decay": "Time decay",
}
MAX_CHANNELS = 50
_METHOD_ALIASES = {"last-touch": "last", "first-touch": "first", "time-decay": "decay"}


@dataclass(frozen=True)
class AttributionConfig:
    time: str
    channel: str
    conversion: str
    methods: tuple[str, ...] = ("logistic",)
    value: str | None = None
    spend: Mapping[str, float] = field(default_factory=dict)
    period: Duration | None = None
    lookback: Duration | None = None
    decay: Duration | None = None
    conversion_is: str | None = None
    conversion_is_touch: bool = False
    trend: bool = True

    def validate(self, columns: Collection[str], person: str | None, schema: Schema) -> None:
        """Everything that can be refused before any privacy is spent."""
        if person is None:
            raise UserError("attribute needs `person=`: the column that says whose event a row is.")
        roles = {"`time=`": self.time, "`channel=`": self.channel, "`conversion=`": self.conversion}
        for option, name in (roles | {"`value=`": self.value}).items():
            require_columns([name], columns, option)
            if name == person:
                raise UserError(f"{option} and `person=` both name {name!r}. Name another column.")
        if len(schema[self.channel].values or ()) > MAX_CHANNELS:
            raise UserError(
                f"The schema lists more than {MAX_CHANNELS} channels. List the main ones; "
                "the rest are pooled."
            )
        if not all(0 <= amount < math.inf for amount in self.spend.values()):
            raise UserError("Every amount in `spend=` must be a number, and not negative.")


def parse_methods(methods: str | Collection[str]) -> tuple[str, ...]:
    names = methods.split(",") if isinstance(methods, str) else methods
    names = [name.strip().lower().replace("_", "-") for name in names] or [""]
    names = (
        list(METHODS) if names == ["all"] else [_METHOD_ALIASES.get(name, name) for name in names]
    )
    for name in names:
        require_choice(name, METHODS, "`method=`, unless it is all,")
    return tuple(dict.fromkeys(names))
