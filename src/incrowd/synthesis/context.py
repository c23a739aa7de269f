"""What is asked of a synthesizer, what it has to work with, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import polars as pl

from incrowd.core.session import PrivateSession
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.inference.population import PopulationEstimate
from incrowd.spec.analysis import AnalysisConfig
from incrowd.spec.encodings import Encoding
from incrowd.spec.schema import Schema


@dataclass(frozen=True, kw_only=True)
class SynthesisConfig(AnalysisConfig):
    """The options of `share` that shape the release. All of them are public."""

    method: str = "marginal"
    architecture: str | None = None
    one_row_per_person: bool = False
    left_out: tuple[str, ...] = ()  # the table's other columns
    history: str | None = None  # events or panel; by default, noisy counts decide


@dataclass(frozen=True)
class RelationSummary:
    """A relation that the rows keep, as the certificate lists it."""

    kind: str
    columns: tuple[str, ...]
    description: str


@dataclass(frozen=True)
class SynthesisContext:
    """A job after discovery. `codings` has the columns that will be modelled, in order."""

    session: PrivateSession
    config: SynthesisConfig
    schema: Schema
    population: PopulationEstimate
    encodings: Mapping[str, Encoding]
    margins: Mapping[str, OneWayMarginal]  # each column's noisy counts by level, already paid for
    notes: list[str] = field(default_factory=list)  # for the certificate; from noisy values only
    relations: list[RelationSummary] = field(default_factory=list)  # for the certificate too


class Generator(Protocol):
    """A frozen dataclass of public values, which `release/serialization.py` stores as JSON."""

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        """Synthetic rows, with columns typed as `Coding.decode` types them."""
