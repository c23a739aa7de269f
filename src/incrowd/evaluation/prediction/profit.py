"""What a campaign earns on real customers when a model chooses whom to contact."""

import math
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Z_95, Floats
from incrowd.errors import UserError
from incrowd.evaluation.prediction.target import compute_gains

PROFIT_BASE = 1000  # every amount is for this many customers


@dataclass(frozen=True)
class Prices:
    cost: float  # of a contact
    value: float  # of a conversion, or of one unit of a target that is a quantity

    def __post_init__(self) -> None:
        if not (0 <= self.cost < math.inf and 0 < self.value < math.inf):
            raise UserError(
                f"`cost=` must be 0 or more and `value=` above 0, not {self.cost:g} and "
                f"{self.value:g}."
            )

    def compute_gain(self, outcomes: Floats) -> Floats:
        return self.value * outcomes - self.cost


@dataclass(frozen=True)
class Campaign:
    contacted: float  # a fraction of the customers
    profit: float
    promised: float  # the profit that the model itself expects


@dataclass(frozen=True)
class ProfitLoss:
    real: Campaign
    protected: Campaign
    loss: float
    low: float  # a 95% interval, over the choice of held-out customers
    high: float


def compare_profit(outcomes: Floats, real: Floats, protected: Floats, prices: Prices) -> ProfitLoss:
    """Each model's predictions select the customers of positive expected profit."""
    compute_gain = PROFIT_BASE * prices.compute_gain(outcomes)
    expected = [PROFIT_BASE * prices.compute_gain(predictions) for predictions in (real, protected)]
    real_campaign, protected_campaign = (
        Campaign(
            float(np.mean(e > 0)), float(np.mean(compute_gain * (e > 0))), float(e.clip(0).mean())
        )
        for e in expected
    )
    differences = compute_gain * (expected[0] > 0) - compute_gain * (expected[1] > 0)
    loss, margin = (
        float(differences.mean()),
        Z_95 * float(differences.std()) / math.sqrt(len(differences)),
    )
    return ProfitLoss(real_campaign, protected_campaign, loss, loss - margin, loss + margin)


def compute_profit_curve(
    outcomes: Floats, predictions: Floats, prices: Prices, fractions: Floats
) -> Floats:
    """The profit from contacting each of these fractions of customers, likeliest first."""
    return PROFIT_BASE * compute_gains(prices.compute_gain(outcomes), predictions, fractions)
