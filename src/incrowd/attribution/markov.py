"""Removal effects in a first-order Markov chain of channels.

A noisy table of transitions gives the chain. Credit is homogeneous in that table, so to first
order it is the sum of its slopes over everyone's transitions. That short sum is measured and
released: it needs less noise than the table, and has the sampling error of any sum over people.
"""

import numpy as np

from incrowd.arrays import Floats
from incrowd.attribution.log import EventLog
from incrowd.attribution.totals import measure_counts
from incrowd.core.session import PrivateSession
from incrowd.spec.journeys import TransitionCredit, Transitions

_CONVERSION = -2  # a table's last columns are conversion and null; its last row is the start


def measure_chain(session: PrivateSession, log: EventLog) -> Floats:
    """The noisy transitions, shrunk towards those of a memoryless chain where noise dominates."""
    size = len(log.channels)
    counts = measure_counts(session, log, Transitions(log.lookback_window), guess=4)
    sigma = counts.sigma
    transitions, floor = counts.values.reshape(size + 1, size + 2), sigma * np.sqrt(size) + 1e-6
    leaving, arriving = (np.maximum(transitions.sum(axis), floor) for axis in (1, 0))
    expected = np.outer(leaving, arriving) / arriving.sum()
    smoothed = expected + (transitions - expected) / (1 + (sigma / expected) ** 2)
    smoothed[range(size), range(size)] = 0.0
    smoothed[:, _CONVERSION:] = smoothed[:, _CONVERSION:].clip(floor / 100)  # every walk must end
    return smoothed.clip(0)


def compute_chain_credit(transitions: Floats) -> Floats:
    """Conversions that follow a touch, in proportion to removal effects; then all the others."""
    probabilities = transitions / transitions.sum(axis=1, keepdims=True)
    visits = np.linalg.inv(np.eye(len(transitions) - 1) - probabilities[:-1, :_CONVERSION])
    reached = probabilities[-1, :_CONVERSION] @ visits / np.diag(visits)
    # Without a channel, every walk that would have reached it and then converted is lost.
    lost = reached * (visits @ probabilities[:-1, _CONVERSION]) + 1e-300
    return np.append(
        lost / lost.sum() * transitions[:-1, _CONVERSION].sum(), transitions[-1, _CONVERSION]
    )


def linearize_credit(
    transitions: Floats, log: EventLog, mean_value: float | None = None
) -> TransitionCredit:
    """What each transition adds to the credit; with a conversion's `mean_value`, to revenue."""
    credit = compute_chain_credit(transitions)
    slopes = np.empty((*transitions.shape, len(credit)))
    for cell in np.ndindex(transitions.shape):
        perturbed, step = transitions.copy(), 1e-7 * transitions[cell[0]].sum()
        perturbed[cell] += step
        slopes[cell] = (compute_chain_credit(perturbed) - credit) / step
    shares = np.zeros_like(slopes)  # of a conversion's value
    if mean_value is not None:
        shares[:-1, _CONVERSION, :-1] = credit[:-1] / credit[:-1].sum()
        shares[-1, _CONVERSION, -1] = 1.0
        slopes = (slopes - shares) * mean_value
    return TransitionCredit(
        log.lookback_window, slopes.reshape(-1, len(credit)), shares.reshape(-1, len(credit))
    )
