"""What a table is used for, which both a synthesizer and a report take into account."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AnalysisConfig:
    columns: tuple[str, ...]
    targets: tuple[str, ...] = ()
    model: str | None = None
    family: str | None = None
    time: str | None = None
    period: str | None = None
    treatment: str | None = None
    control: str | None = None
