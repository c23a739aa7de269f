"""The same job again on four fifths of the people, so that the rest can test its output."""

from typing import NamedTuple

import polars as pl

from incrowd.core.budget import Budget
from incrowd.evaluation.splits import select_holdout
from incrowd.methods import run_trial_release
from incrowd.synthesis.pipeline import Synthesis


class HoldoutValidation(NamedTuple):
    """`synthetic` is charged to no ledger, so it must never be released."""

    train: pl.DataFrame
    synthetic: pl.DataFrame
    holdout: pl.DataFrame


def run_holdout_validation(
    rows: pl.DataFrame, person: str | None, synthesis: Synthesis, budget: Budget
) -> HoldoutValidation:
    """Repeat `synthesis` with fresh noise, over cells as the file holds them."""
    is_holdout = select_holdout(rows, person)
    train = rows.filter(~is_holdout)
    synthetic = run_trial_release(train, person, synthesis.config, synthesis.schema, budget)
    return HoldoutValidation(train, synthetic, rows.filter(is_holdout))
