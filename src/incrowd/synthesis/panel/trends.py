"""Each number's mean in each period of a panel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from incrowd.arrays import Ints
from incrowd.core.session import PrivateSession
from incrowd.inference.noisy_counts import UNDECIDED_Z
from incrowd.spec.encodings import Bins
from incrowd.spec.expressions import lookup
from incrowd.spec.queries import Axis, Stack, SumByCell
from incrowd.synthesis.panel.periods import assign_blocks, smooth_series
from incrowd.synthesis.panel.timeline import Timeline
from incrowd.synthesis.relational.dynamics import build_score
from incrowd.synthesis.relational.latent import VaryingColumn

_BLOCK_Z = 10.0  # people over noise in a block of periods


def add_trends(
    session: PrivateSession, timeline: Timeline, columns: Sequence[VaryingColumn], row_count: float
) -> tuple[VaryingColumn, ...]:
    """Measure each number's mean in each period. A long history has `row_count` rows."""
    numeric = [c for c in columns if isinstance(c.encoding, Bins) and c.encoding.size > 1]
    presence, cells = timeline.presence, timeline.period
    if cells is None or cells.size < 2 or not numeric:
        return tuple(columns)
    rho = session.budget.rho_left / len(numeric)
    clip = min(1.5 * row_count**0.5 + 2, 1.5 * cells.size**0.5)
    blocks: Ints = np.arange(cells.size)
    if presence.mean() < UNDECIDED_Z * (stddev := clip / (2 * rho) ** 0.5):
        blocks = assign_blocks(presence, min(presence.sum() / stddev / _BLOCK_Z, cells.size))
        presence = np.bincount(blocks, presence)
        cells = Axis(lookup(cells.code, blocks), len(presence))
    queries = [
        SumByCell(Stack((build_score(c),)), clip, timeline.view, cells=cells) for c in numeric
    ]
    answers, trends = session.measure([(query, rho) for query in queries], "trends"), {}
    for column, noisy in zip(numeric, answers, strict=True):
        totals, counts = noisy.values.ravel(), presence + noisy.sigma
        deviations = (totals - presence * totals.sum() / presence.sum()) / counts
        trends[column] = smooth_series(deviations, np.mean((noisy.sigma / counts) ** 2))[blocks]
    return tuple(replace(column, trend=trends.get(column)) for column in columns)
