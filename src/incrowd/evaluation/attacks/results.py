"""How much better an attack does on members than on people whom the method never saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from incrowd.arrays import Bools, Floats

NOTICEABLE_RISK, SERIOUS_RISK = 0.02, 0.1  # thresholds of `AttackResult.proved`
_FALSE_ALARM_RATE = 0.002  # of each attack; several are tried, and any one can fail a report
_SELECTION_STRIDE = 3  # one target in this many selects the attack's variant and threshold
_POSTERIOR_DRAWS = 20_000


class SuccessCount(NamedTuple):
    successes: int
    trials: int

    @property
    def rate(self) -> float:
        return self.successes / self.trials if self.trials else np.nan


@dataclass(frozen=True)
class AttackResult:
    attack: str
    variant: str
    members: SuccessCount
    controls: SuccessCount
    risk: float  # of the people on whom the attack would otherwise fail, the fraction that it hits
    proved: float  # a lower bound at the false alarm rate, which decides verdicts
    low: float  # a 95% interval
    high: float

    @property
    def max_advantage(self) -> float:
        """The 95% upper bound on the members' success rate less the controls'."""
        return self.high * (1 - self.controls.rate)

    def to_dict(self) -> dict[str, Any]:
        rates = {"member_rate": self.members.rate, "control_rate": self.controls.rate}
        trials = {"members": self.members.trials, "controls": self.controls.trials}
        return vars(self) | rates | trials


def score_attack(
    attack: str, variants: Mapping[str, Floats | Bools], is_member: Bools
) -> AttackResult:
    """The best of an attack's variants, each a success or a score for every target.

    It is selected on some targets and measured on the others, so the selection adds no bias.
    """
    needs_selection = len(variants) > 1 or any(v.dtype != bool for v in variants.values())
    order = np.random.default_rng(0).permutation(len(is_member))
    selects = (order % _SELECTION_STRIDE == 0) & needs_selection
    optima = {name: _find_threshold(v[selects], is_member[selects]) for name, v in variants.items()}
    best = max(optima, key=lambda name: optima[name][0])
    is_success = variants[best] >= optima[best][1]
    groups = (is_success[~selects & group] for group in (is_member, ~is_member))
    return _estimate_risk(attack, best, *(SuccessCount(int(g.sum()), len(g)) for g in groups))


def find_strongest_attack(results: Sequence[AttackResult]) -> AttackResult:
    """The attack with the highest proved risk; among equals, the highest estimate."""
    return max(results, key=lambda result: (result.proved, result.low, result.risk))


def pool_repeats(results: Sequence[AttackResult]) -> AttackResult:
    totals = np.sum([(result.members, result.controls) for result in results], axis=0).tolist()
    return _estimate_risk(results[0].attack, results[0].variant, *map(SuccessCount._make, totals))


def _estimate_risk(
    attack: str, variant: str, members: SuccessCount, controls: SuccessCount
) -> AttackResult:
    """Bounds come from Jeffreys' posterior for each of the two failure rates.

    With no controls every success counts, which overstates the risk.
    """
    baseline = controls.rate if controls.trials else 0.0
    is_defined = members.trials and baseline < 1
    risk = max(0.0, 1 - (1 - members.rate) / (1 - baseline)) if is_defined else 0.0
    rng = np.random.default_rng(0)
    member_failure, control_failure = (
        rng.beta(trials - successes + 0.5, successes + 0.5, _POSTERIOR_DRAWS)
        for successes, trials in (members, controls)
    )
    draws = 1 - member_failure / (control_failure if controls.trials else 1)
    proved, low, high = np.quantile(draws, [_FALSE_ALARM_RATE, 0.025, 0.975]).clip(0, 1).tolist()
    bounds = min(proved, risk), min(low, risk), max(high, risk)
    return AttackResult(attack, variant, members, controls, risk, *bounds)


def _find_threshold(scores: Floats | Bools, is_member: Bools) -> tuple[float, float]:
    """The largest advantage of members' success over controls', and the threshold that gives it."""
    thresholds = np.ones(1) if scores.dtype == bool or not len(scores) else np.unique(scores)
    members, controls = (
        (len(group) - np.searchsorted(np.sort(group), thresholds)) / max(len(group), 1)
        for group in (scores[is_member], scores[~is_member])
    )
    best = np.argmax(members - controls)
    return float(members[best] - controls[best]), float(thresholds[best])
