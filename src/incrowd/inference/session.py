"""The query interface that `PrivateSession` shares with evaluation's `ExactSession`."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from incrowd.core.budget import Budget
from incrowd.core.session import Measurement
from incrowd.spec.queries import PartitionSelection, Query


class Session(Protocol):
    """The parameter type of a method that runs both privately and exactly."""

    columns: tuple[str, ...]
    person: str | None
    budget: Budget
    rng: np.random.Generator

    def allocate(self, rho: float) -> Self: ...

    def measure(
        self, requests: Sequence[tuple[Query, float]], purpose: str
    ) -> list[Measurement]: ...

    def keys(
        self, requests: Sequence[tuple[PartitionSelection, float, float]], purpose: str
    ) -> list[dict[str, float]]: ...
