"""`plan(refreshes=N)`: the ε that each of N equal jobs may have under a cap."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from incrowd.blocks import Block
from incrowd.commands.results import Result
from incrowd.core.budget import EPSILON_RANGE
from incrowd.core.ledger import DatasetAccount, Ledger, validate_dataset_name
from incrowd.errors import UserError, require_range

MAX_REFRESHES = 100_000


@dataclass(frozen=True, repr=False)
class RefreshPlan(Result):
    epsilon: float  # of each refresh
    delta: float
    refreshes: int
    cap: float
    dataset: str | None
    spent: float  # the data set's ε so far

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def blocks(self) -> list[Block]:
        spent = f", with the ε = {self.spent:.4g} spent on {self.dataset}" * bool(self.spent)
        return [
            f"{self.refreshes:,} refreshes at ε = {self.epsilon:g}, δ = {self.delta:g} each stay "
            f"within a cap of ε = {self.cap:g}{spent}.",
            "Totals grow about as the square root of the number of jobs, so each gets more than "
            "the cap over their number.",
        ]


def plan_refreshes(count: int, cap: float | None, dataset: str | None, delta: float) -> RefreshPlan:
    """By the ledger's own accounting. `cap` stands in for the data set's, and changes nothing."""
    require_range(count, 1, MAX_REFRESHES, "`refreshes=`")
    if count != int(count):
        raise UserError(f"`refreshes=` must be a whole number, not {count!r}.")
    account = DatasetAccount.make_empty()
    if dataset is not None:
        name = (ledger := Ledger()).match_name(validate_dataset_name(dataset))
        account = next((one for one in ledger.accounts() if one.name == name), account)
        account = replace(account, name=name)
    if cap is not None:
        require_range(cap, *EPSILON_RANGE, "`cap=`")
        account = replace(account, cap=account.make_cap(cap, account.delta or delta, None, None))
    if account.cap is None:
        raise UserError("`refreshes=` needs `cap=`, or a `dataset=` that has a cap in the ledger.")
    epsilon = account.compute_max_epsilon(delta, int(count))
    if epsilon < EPSILON_RANGE[0]:
        raise UserError(
            f"A cap of ε = {account.cap.epsilon:g} leaves too little for {count:,} refreshes; "
            f"ε = {account.epsilon:.4g} is spent. Raise the cap, or lower `refreshes=`."
        )
    return RefreshPlan(
        epsilon, delta, int(count), account.cap.epsilon, account.name or None, account.epsilon
    )
