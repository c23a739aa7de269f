"""One job's privacy budget, and the charges against it."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.accounting import ORDERS, compute_max_rho
from incrowd.errors import UserError, is_within

# The part of δ kept for the probability that a partition selection releases a rare key.
KEY_DELTA_FRACTION = 0.2
DEFAULT_DELTA = 1e-9
EPSILON_RANGE = (1e-3, 1e9)
_ROUNDING = 1e-9  # held back, so that shares which add up to 1 in floats never overspend


@dataclass(frozen=True)
class Charge:
    """A Rényi curve plus an additive δ. Without `curve`, the curve is ρ-zCDP's straight line."""

    purpose: str
    rho: float  # the curve's value at the budget's order, over that order
    delta: float = 0.0
    curve: tuple[float, ...] | None = None

    def divergences(self) -> Floats:
        return self.rho * ORDERS if self.curve is None else np.array(self.curve)


class Budget:
    """A Rényi filter at one order, which is fixed before any answer is seen.

    So the guarantee holds even though each charge may depend on earlier answers (Feldman and
    Zrnic, "Individual Privacy Accounting via a Rényi Filter", 2021).
    """

    def __init__(
        self,
        epsilon: float,
        delta: float,
        record: Callable[[Sequence[Charge]], None] = lambda charges: None,
    ) -> None:
        """`record` gets charges before their answers exist, and may raise to stop them."""
        if not is_within(epsilon, *EPSILON_RANGE):
            raise UserError(
                f"`epsilon=` must be a positive number from {EPSILON_RANGE[0]:g} to "
                f"{EPSILON_RANGE[1]:g}, not {epsilon!r}. Try 1; smaller is more private."
            )
        if not is_within(delta, 1e-30, 1) or delta == 1:
            raise UserError(
                f"`delta=` must be above 0 and below 1, not {delta!r}. Keep it far below one over "
                "the number of people, as the default of 1e-9 is."
            )
        self.epsilon, self.delta = epsilon, delta
        self.key_delta = KEY_DELTA_FRACTION * delta
        self.max_rho, self.order = compute_max_rho(epsilon, delta - self.key_delta)
        self.rho = self.max_rho * (1 - _ROUNDING)
        self.charges: list[Charge] = []
        self._spent = self._spent_delta = 0.0
        self._record = record
        self._parents: tuple[Budget, ...] = ()

    @property
    def rho_left(self) -> float:
        return max(0.0, min(budget.rho - budget._spent for budget in (*self._parents, self)))

    @property
    def delta_left(self) -> float:
        root = (*self._parents, self)[0]
        return max(0.0, root.key_delta * (1 - _ROUNDING) - root._spent_delta)

    def allocate(self, rho: float) -> Budget:
        """A sub-budget of `rho`, whose charges are also this one's. It reserves nothing."""
        child = copy.copy(self)
        child.rho, child.max_rho, child._spent = rho, rho * (1 + _ROUNDING), 0.0
        child._parents = (*self._parents, self)
        return child

    def spend(self, charges: Sequence[Charge]) -> None:
        if not charges:
            return
        if not all(0 < c.rho < math.inf and c.delta >= 0 for c in charges):
            raise RuntimeError("a charge must be positive and finite")
        rho, delta = math.fsum(c.rho for c in charges), math.fsum(c.delta for c in charges)
        budgets = (*self._parents, self)
        for budget in budgets:
            if not budget._spent + rho <= budget.max_rho or (
                budget._spent_delta + delta > budget.key_delta
            ):
                raise RuntimeError(
                    f"{charges[0].purpose} would overspend a budget of ρ = {budget.rho:g}"
                )
        self._record(charges)
        self.charges += charges  # one list, shared with all sub-budgets
        for budget in budgets:
            budget._spent += rho
            budget._spent_delta += delta

    def by_purpose(self) -> list[Charge]:
        """The charges added up by purpose, in order of first use."""
        return [
            Charge(
                purpose,
                math.fsum(c.rho for c in self.charges if c.purpose == purpose),
                math.fsum(c.delta for c in self.charges if c.purpose == purpose),
            )
            for purpose in dict.fromkeys(c.purpose for c in self.charges)
        ]
