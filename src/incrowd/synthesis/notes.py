"""What a release states about the rows and totals that it lacks, from noisy values only."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from incrowd.spec.encodings import Bins, Encoding

_MIN_FRACTION = 0.075  # of a total: a smaller shortfall is within the usual noise
_MIN_MAX_FRACTION = 0.15  # the same for a shortfall that is only possible


@dataclass(frozen=True)
class Shortfall:
    """What a column's total lacks: from its upper tail if `sign` is 1, its lower tail if -1."""

    column: str
    sign: int = 1
    fraction: float = 0.0  # of the real total
    is_unbounded: bool = False
    max_fraction: float = 0.0  # the 95% quantile of `fraction`, where it is known

    @property
    def is_likely(self) -> bool:
        return self.is_unbounded or self.fraction >= _MIN_FRACTION

    @staticmethod
    def find_largest(shortfalls: Iterable[Shortfall]) -> dict[tuple[str, int], Shortfall]:
        """By column and sign: of two estimates for one tail, the larger is stated."""
        ranked = sorted(shortfalls, key=lambda s: (s.is_unbounded, s.fraction))
        return {(shortfall.column, shortfall.sign): shortfall for shortfall in ranked}

    def compound(self, other: Shortfall) -> Shortfall:
        fraction = 1 - (1 - self.fraction) * (1 - other.fraction)
        return replace(
            self, fraction=fraction, is_unbounded=self.is_unbounded or other.is_unbounded
        )

    def describe_size(self) -> str:
        if self.is_unbounded:
            return "and no bound on the error is known"
        if self.is_likely:
            return f"by about {5 * round(20 * self.fraction)}%"
        return f"by up to about {5 * round(20 * self.max_fraction)}%"


def describe_shortfalls(shortfalls: Iterable[Shortfall]) -> list[str]:
    return [
        f"The total of {shortfall.column!r} {'is likely' if shortfall.is_likely else 'may be'} "
        f"too {'low' if shortfall.sign > 0 else 'high'}, {shortfall.describe_size()}: its "
        f"{'largest' if shortfall.sign > 0 else 'most negative'} amounts belong to too few people "
        "to be released."
        for shortfall in shortfalls
        if shortfall.is_likely or shortfall.max_fraction >= _MIN_MAX_FRACTION
    ]


def describe_totals(
    shortfalls: Iterable[Shortfall], encodings: Mapping[str, Encoding], row_counts: Bins
) -> list[str]:
    """For a table with several rows a person, in which omitted rows lower every total."""
    by_side = Shortfall.find_largest(shortfalls)
    rows = by_side.pop((row_counts.name, 1), Shortfall(row_counts.name))
    for name, encoding in encodings.items():
        if (
            isinstance(encoding, Bins)
            and encoding.levels
            and not encoding.column_format.is_temporal
        ):
            by_side[name, 1] = by_side.get((name, 1), Shortfall(name)).compound(rows)
    return [*describe_row_cap(rows, row_counts.bounds[1]), *describe_shortfalls(by_side.values())]


def describe_row_cap(shortfall: Shortfall, cap: float, unit: str = "a person") -> list[str]:
    """`shortfall` is that of the number of rows."""
    note = (
        f"Rows beyond about {_format_rounded(cap)} {unit} were left out. So the number of rows, "
        f"and with it every total, is likely too low, {shortfall.describe_size()}."
    )
    return [note] if shortfall.is_likely else []


def describe_omitted_rows(count: float, total: float, reason: str) -> str:
    """`total` is the number of real rows, the `count` omitted ones included."""
    percentage = _format_rounded(100 * count / total)
    return f"About {_format_rounded(count)} rows ({percentage}%) were left out: {reason}."


def _format_rounded(value: float) -> str:
    """Two significant digits, as more would be noise."""
    return f"{float(f'{value:.2g}'):,.12g}"
