"""What a private result promises, as a value and in plain words."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

EPSILON_LIMITS = (3, 10)  # the largest that is graded good, and fair
MAX_EXPECTED_FAILURES = 0.1  # δ times the number of people, above which the grade is poor


@dataclass(frozen=True)
class Guarantee:
    epsilon: float
    delta: float
    unit: str = "person"
    person: str | None = None  # the column that identifies the person
    rows_without_person: int = 0  # a noisy count
    total: Mapping[str, Any] | None = None  # the data set's in the ledger
    where: str | None = None  # the SQL condition that selected the rows

    @property
    def guess_probability(self) -> float:
        """The best probability, from even odds, of guessing whether a unit was included."""
        return (1 + self.delta * math.exp(-self.epsilon)) / (1 + math.exp(-self.epsilon))

    def grade(self, people: float) -> Literal["good", "fair", "poor"]:
        if self.epsilon > EPSILON_LIMITS[1] or self.delta * people > MAX_EXPECTED_FAILURES:
            return "poor"
        return "good" if self.epsilon <= EPSILON_LIMITS[0] else "fair"

    def omit_total(self) -> Guarantee:
        """The guarantee for recipients, who may not see the ledger."""
        return replace(self, total=None)

    def to_dict(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if v or k not in ("total", "where")}

    def describe(self) -> str:
        person = f", as identified by {self.person!r}" if self.person else ""
        lines = [
            f"Differentially private at ε = {self.epsilon:g}, δ = {self.delta:g}, "
            f"for each {self.unit}{person}.",
            *self._list_warnings(),
            *self.describe_omitted_rows(),
            *([f"Total so far: {describe_total(self.total)}."] if self.total else []),
        ]
        return "\n".join(lines)

    def describe_omitted_rows(self) -> list[str]:
        lines = [f"Only the rows where {self.where} were used."] if self.where else []
        if count := self.rows_without_person:
            lines.append(f"About {count:,} rows have no {self.person!r}, and were left out.")
        return lines

    def explain_epsilon(self) -> list[str]:
        epsilon, unit = self.epsilon, self.unit
        factor = f"{math.exp(epsilon):,.3g}" if epsilon < 6.9 else f"e^{epsilon:g}"
        return [
            f"Adding or removing any one {unit} makes no outcome more than {factor} times as "
            f"likely (that is e^ε, with ε = {epsilon:g}), except with probability δ = "
            f"{self.delta:g}.",
            f"Someone who knows all the other data, and must guess from even odds whether a {unit} "
            f"was included, is right at most {self.guess_probability:.1%} of the time.",
            *self._list_warnings(),
        ]

    def explain(self) -> list[str]:
        unit = (
            f"all rows with the same {self.person!r} are protected together"
            if self.person
            else "the data's owner has stated that nobody has two rows"
        )
        return [*self.explain_epsilon(), f"The unit is the person: {unit}."]

    def _list_warnings(self) -> list[str]:
        return ["An ε this large promises almost nothing."] * (self.epsilon > EPSILON_LIMITS[1])


def describe_total(total: Mapping[str, Any]) -> str:
    """A data set's total in the ledger."""
    spent = f"ε = {total['epsilon']:.4g}, δ = {total['delta']:.3g}"
    cap = "no cap" if total["cap"] is None else f"its cap is ε = {total['cap']:g}"
    mixed = " (its jobs protect different units)" if total["unit"] == "mixed" else ""
    dataset = f"the data set {total['name']}" if total["name"] else "this data set"
    return f"{spent} on {dataset}{mixed}; {cap}"


NOT_PROTECTED = (
    "What is true of people in general: if smokers claim more, a release may show it, whether or "
    "not you took part.",
    "The file's layout, the names of the released columns, the options, and whatever the schema "
    "declares.",
    "Groups: a household or firm of k people is protected only as by an ε about k times as large.",
    "Other releases from the same data: their privacy losses add up with this one.",
    "The internal report, and how long the job took or how much memory it used.",
)
