"""Resolution for a rare class, whose members often lie in the tails of other columns."""

from dataclasses import replace

import numpy as np

from incrowd.arrays import Floats, tabulate
from incrowd.inference.noisy_counts import OneWayMarginal
from incrowd.spec.encodings import Bins
from incrowd.synthesis.marginal.fit import ChainModel
from incrowd.synthesis.marginal.measurements import ChainVariable

_MAX_RARE_FRACTION = 0.03  # of the people, outside a target's commonest level
_TAIL_FRACTIONS = (1 / 3, 1 / 10)  # of an outermost level, which become levels of their own
_MIN_TAIL_COUNT = 20


def compute_minority_fraction(margin: OneWayMarginal) -> float:
    """The fraction of the people outside the commonest level, and at least the noise."""
    counts = margin.counts.clip(1e-9)
    minority = max(counts.sum() - counts.max(), margin.variances.min() ** 0.5, 1)
    return float(min(minority / counts.sum(), 1))


def is_rare(margin: OneWayMarginal) -> bool:
    return len(margin.counts) > 1 and compute_minority_fraction(margin) < _MAX_RARE_FRACTION


def split_outer_levels(bins: Bins, margin: OneWayMarginal) -> tuple[Bins, OneWayMarginal]:
    """Values within a level depend on nothing, so a wide one hides the extremes of a class."""
    if bins.ordered_size < 3:
        return bins, margin
    levels, shares = np.array(bins.levels), np.array(bins.shares)
    fractions = shares / np.maximum(np.bincount(levels, shares)[levels], 1e-300)
    is_start = np.r_[False, np.diff(levels) > 0]
    for level, direction in ((0, 1), (levels[-1], -1)):
        slices = np.flatnonzero(levels == level)[::direction]  # from the outermost one
        tails = np.cumsum(fractions[slices])[:-1]
        for fraction in _TAIL_FRACTIONS if len(tails) else ():
            index = np.argmin(np.abs(np.log(tails / fraction + 1e-9)))
            if tails[index] * margin.counts[level] >= _MIN_TAIL_COUNT:
                is_start[slices[index : index + 2].max()] = True
    new_levels = np.cumsum(is_start)
    sources = np.r_[0, levels[is_start], bins.ordered_size : bins.size]
    parts: Floats = np.r_[np.bincount(new_levels, fractions), [1.0] * bins.has_missing]
    contrast = None if margin.contrast is None else margin.contrast[sources]
    margin = OneWayMarginal(
        margin.counts[sources] * parts, margin.variances[sources] * parts, contrast
    )
    return replace(bins, levels=tuple(new_levels.tolist())), margin


def balance_resolutions(
    variable: ChainVariable, target: ChainVariable, model: ChainModel
) -> ChainVariable:
    """`variable`, with groups that divide the target's rare levels as finely as its common one."""
    codes = model.particles[variable.name]
    counts = tabulate([codes], [variable.size]) / len(codes)
    link = next(link for link in model.links if link.column == target.name)
    # The particles hold few members of a rare class, so their probabilities are used instead.
    weights = (
        1
        - link.compute_probabilities(model.particles, len(codes))[
            :, model.shares[target.name].argmax()
        ]
    )
    minority = np.bincount(codes, weights, variable.size) / max(float(weights.sum()), 1e-9)
    balanced = (counts + 2 * minority) / 3 * model.rows
    return replace(variable, margin=replace(variable.margin, counts=balanced))
