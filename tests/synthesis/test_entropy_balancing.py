from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from incrowd.aggregation.outcomes import YES
from incrowd.synthesis.postprocessing.entropy_balancing import (
    EntropyBalancedGenerator,
    MomentTarget,
)


@dataclass(frozen=True)
class ShopperGenerator:
    """Outcomes that follow loyalty closely, and that no arm changes."""

    def sample(self, rows, rng):
        loyalty = rng.normal(size=rows)
        visit = rng.random(rows) < 1 / (1 + np.exp(1.5 - loyalty))
        bought = visit & (rng.random(rows) < 0.1)
        return pl.DataFrame(
            {
                "loyalty": loyalty,
                "arm": rng.integers(0, 2, rows),
                "visit": np.where(visit, "Yes", "No"),
                "bought": bought,
                "spend": bought * rng.lognormal(4, 0.8, rows).round(2),
            }
        )


@dataclass(frozen=True)
class BiasedGenerator:
    """Nobody buys in arm 1, and every purchase is large."""

    def sample(self, rows, rng):
        frame = (
            ShopperGenerator()
            .sample(rows, rng)
            .with_columns(pl.col("bought") & (pl.col("arm") == 0))
        )
        return frame.with_columns(spend=(pl.col("spend") + 250) * pl.col("bought"))


def sample(rows, means, base=ShopperGenerator):
    levels = {"visit": YES, "bought": YES, "spend": None}
    targets = [
        MomentTarget(arm, *pair, mean, ("bought",) if pair[0] == "spend" else (), 2)
        for arm in means
        for pair, mean in zip(levels.items(), means[arm], strict=True)
    ]
    frame = EntropyBalancedGenerator(base(), "arm", tuple(targets)).sample(
        rows, np.random.default_rng(0)
    )
    return frame.with_columns(pl.col("visit") == "Yes")


MEANS = {"0": (0.12, 0.01, 0.6), "1": (0.35, 0.04, 3.5)}


@pytest.mark.parametrize(
    ("rows", "base"),
    [(1000, ShopperGenerator), (40_000, ShopperGenerator), (9000, BiasedGenerator)],
)
def test_arm_means_match_targets_within_one_row(rows, base):
    frame = sample(rows, MEANS, base)
    assert frame.height == rows
    for arm, (visit, bought, spend) in MEANS.items():
        arm_rows = frame.filter(arm=int(arm))
        assert arm_rows["visit"].sum() == pytest.approx(visit * arm_rows.height, abs=1)
        assert arm_rows["bought"].sum() == pytest.approx(bought * arm_rows.height, abs=1)
        assert arm_rows["spend"].sum() == pytest.approx(spend * arm_rows.height, abs=25)


def test_funnel_holds_and_covariates_stay_balanced():
    frame = sample(40_000, MEANS)
    assert frame.filter((pl.col("spend") > 0) != pl.col("bought")).is_empty()
    assert frame.filter(pl.col("bought") & ~pl.col("visit")).is_empty()
    # Tilting on the outcomes alone would part the arms by about 0.2.
    assert abs(np.diff(frame.group_by("arm").mean()["loyalty"])[0]) < 0.04
    assert frame.select(pl.corr("loyalty", "visit")).item() > 0.25
    assert frame["loyalty"].n_unique() > 0.97 * frame.height


def test_infeasible_targets_keep_rows_valid():
    frame = sample(4000, {"0": (0.1, 0.0, 0.3), "1": (0.02, 0.03, 2.0)})
    assert frame.filter(pl.col("bought") & ~pl.col("visit")).is_empty()
    assert frame.filter(arm=1)["visit"].mean() == pytest.approx(0.025, abs=0.01)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_small_sample_has_requested_row_count(rows):
    assert sample(rows, MEANS).height == rows
