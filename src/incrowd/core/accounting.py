"""Rényi differential privacy, and its conversion to (ε, δ).

The conversion is Proposition 12 of Canonne, Kamath and Steinke, "The Discrete Gaussian for
Differential Privacy" (2020).
"""

import numpy as np

from incrowd.arrays import Floats

# Whole numbers from 20 up, where the bound for subsampled steps is quick to compute.
_GRID = 1 + np.geomspace(1e-5, 1e6, 640)
ORDERS: Floats = np.unique(np.where(_GRID < 20, _GRID, np.round(_GRID)))


def compute_conversion_cost(delta: float) -> Floats:
    """At each order, what is added to a Rényi divergence to make it an ε at this δ."""
    return np.log1p(-1 / ORDERS) - (np.log(delta) + np.log(ORDERS)) / (ORDERS - 1)


def compute_epsilon(curve: Floats, delta: float) -> float:
    """The ε of a mechanism whose Rényi divergence at each of ORDERS is at most `curve`."""
    return max(0.0, float(np.min(curve + compute_conversion_cost(delta))))


def compute_max_rho(epsilon: float, delta: float) -> tuple[float, float]:
    """The largest ρ for which ρ-zCDP gives (ε, δ), and the order at which it does."""
    allowed = (epsilon - compute_conversion_cost(delta)) / ORDERS
    best = int(np.argmax(allowed))
    return float(allowed[best]), float(ORDERS[best])
