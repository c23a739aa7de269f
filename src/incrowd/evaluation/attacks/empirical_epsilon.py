"""What the results of a membership game say about ε.

Each target joins the training rows on the toss of its own fair coin. Under ε-differential privacy,
a guess at one coin is then right with probability at most p = e^ε / (1 + e^ε), given the output
and the coins of all earlier guesses (Steinke, Nasr and Jagielski, "Privacy Auditing with One (1)
Training Run", 2023). So, going down the targets by score, the likelihood ratio of any q > p against
p is a supermartingale, and so is its mean over q. By Ville's inequality it ever reaches 1/α with
probability at most α: one test covers every threshold, and α is divided only among the attacks.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from incrowd.arrays import Bools, Floats, Ints

ALPHA = 0.05
_THRESHOLD_COUNT = 120
_MAX_EPSILON, _BISECTION_STEPS = 30.0, 30


@dataclass(frozen=True)
class EmpiricalEpsilon:
    """One attack at the threshold that gives the highest lower bound."""

    attack: str
    epsilon_hat: float  # `compute_empirical_epsilon` there, with no errors counted as half of one
    epsilon_low: float
    epsilon_ceiling: float  # `epsilon_low` of an attack that makes no error
    false_positive_rate: float
    false_negative_rate: float
    auc: float
    trials: int


def compute_empirical_epsilon(false_positive_rate: float, false_negative_rate: float) -> float:
    """Equation 10 of "Where's Waldo?". Infinite if the attack makes no error of one type."""
    pairs = (
        (1 - false_positive_rate, false_negative_rate),
        (1 - false_negative_rate, false_positive_rate),
    )
    logs = [math.log(right / wrong) if wrong else math.inf for right, wrong in pairs if right]
    return max([0.0, *logs])


def compute_epsilon_bounds(
    scores: Mapping[str, Floats], is_member: Bools, alpha: float = ALPHA
) -> list[EmpiricalEpsilon]:
    """Higher scores indicate a member. With probability 1 − α, none of the bounds exceeds ε."""
    alpha /= 2 * len(scores)  # an attack guesses "in" from the top, and "out" from the bottom
    ceiling = _maximize_bound(is_member.astype(float), is_member, alpha)[0]
    results = []
    for attack, score in scores.items():
        low, is_positive = _maximize_bound(score, is_member, alpha)
        errors = is_positive[~is_member], ~is_positive[is_member]
        fpr, fnr = (e.sum() / max(len(e), 1) for e in errors)
        hat = compute_empirical_epsilon(*(max(int(e.sum()), 0.5) / max(len(e), 1) for e in errors))
        auc = _compute_auc(score[is_member], np.sort(score[~is_member]))
        results.append(
            EmpiricalEpsilon(attack, max(hat, low), low, ceiling, fpr, fnr, auc, len(score))
        )
    return results


def _compute_auc(members: Floats, sorted_controls: Floats) -> float:
    """By Mann and Whitney's U, as importing scikit-learn would slow a report that has no target."""
    ranks = sorted_controls.searchsorted(members) + sorted_controls.searchsorted(members, "right")
    pair_count = len(members) * len(sorted_controls)
    return float(ranks.sum() / 2 / pair_count) if pair_count else np.nan


def _maximize_bound(score: Floats, is_member: Bools, alpha: float) -> tuple[float, Bools]:
    """The highest lower bound over thresholds, and whom that threshold classifies as members."""
    optima = []
    for sign, truth in ((1, is_member), (-1, ~is_member)):
        thresholds, rank = np.unique(-sign * score, return_inverse=True)
        guesses, right = np.bincount(rank).cumsum(), np.bincount(rank, truth).cumsum()
        wrong = guesses - right
        # An optimal threshold lies just before an error; a geometric grid of those is enough.
        error_counts = np.r_[0, np.geomspace(1, max(wrong[-1], 1), _THRESHOLD_COUNT).round()]
        grid = np.unique((np.searchsorted(wrong, error_counts, "right") - 1).clip(0))
        lows = _compute_lower_bounds(right[grid], wrong[grid], alpha)
        # Where every bound is 0, the most even split gives the estimate of least variance.
        best = grid[lows.argmax()] if lows.any() else np.abs(guesses - len(score) / 2).argmin()
        optima.append((float(lows.max()), (-sign * score <= thresholds[best]) == (sign > 0)))
    return max(optima, key=lambda optimum: optimum[0])


def _compute_lower_bounds(right: Ints, wrong: Ints, alpha: float) -> Floats:
    """The largest ε that each pair of counts refutes. Bisection keeps to the refuted side."""
    from scipy.special import betainc, betaln

    low = np.zeros(len(right))
    for step in range(1, _BISECTION_STEPS + 1):
        epsilon = low + _MAX_EPSILON / 2**step
        error_rate = 1 / (1 + np.exp(epsilon))
        with np.errstate(divide="ignore"):
            mixture = betaln(right + 1, wrong + 1) + np.log(
                betainc(wrong + 1, right + 1, error_rate)
            )
        log_ratio = mixture - right * np.log1p(-error_rate) - (wrong + 1) * np.log(error_rate)
        low = np.where(log_ratio >= -np.log(alpha), epsilon, low)
    return low
