"""The compiled kernels that draw a column's levels. They check no index."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from incrowd.arrays import Floats, Ints
from incrowd.jit import jit

_LANES = 8  # levels in one SIMD addition
MIN_LOGIT = -40.0  # relative to the largest, which keeps a weight normal in single precision
_BLOCK_ROWS = 256  # whose weights stay in the CPU cache
_GAIN = 0.5  # how strongly a level that is below its expected count is favoured

_kernel = jit(allocates=False, fastmath=True, error_model="numpy")


@intrinsic
def _add_row(typing_context: Any, out: Any, row: Any, table: Any, index: Any) -> Any:
    """`out[row] += table[index]` for contiguous rows of `_LANES` floats.

    Numba does not vectorise a loop over so few elements.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, pointers = ir.VectorType(ir.FloatType(), _LANES), []
        for position in (0, 2):
            array = context.make_array(signature.args[position])(
                context, builder, arguments[position]
            )
            data = builder.bitcast(array.data, vector.as_pointer())
            pointers.append(builder.gep(data, [arguments[position + 1]]))
        total = builder.fadd(*(builder.load(pointer, align=4) for pointer in pointers))
        builder.store(total, pointers[0], align=4)

    return types.void(out, types.intp, table, types.intp), generate_code


def sample_levels(
    logits: Floats,
    cells: Ints,
    factor_count: int,
    scores: Floats,
    loadings: Floats,
    deficits: Floats | None,
    quantiles: Floats,
) -> Ints:
    """Each row's level, from the sum of its first `factor_count` `cells` of `logits`.

    With `deficits`, the draws are balanced. Otherwise the level is the one at the row's quantile,
    which is replaced by its quantile within that level.
    """
    size, levels = logits.shape[1], np.empty(len(quantiles), np.int16)
    # One table of cells by `_LANES` for each run of levels.
    packed = np.zeros((len(logits), -(-size // _LANES) * _LANES), np.float32)
    packed[:, :size] = logits
    packed = packed.reshape(len(logits), -1, _LANES).swapaxes(0, 1).copy()
    # A block's weights are levels by rows, so that the loops over rows are vectorised.
    weights = np.empty((size, _BLOCK_ROWS), np.float32)
    scratch = np.empty((_LANES, max(_BLOCK_ROWS, size)), np.float32)
    arguments = packed, cells, factor_count, scores, loadings, weights, scratch
    _draw_blocks(*arguments, deficits, quantiles, levels)
    return levels


@_kernel
def _draw_blocks(
    logits: Floats,
    cells: Ints,
    factor_count: int,
    scores: Floats,
    loadings: Floats,
    weights: Floats,
    scratch: Floats,
    deficits: Floats | None,
    quantiles: Floats,
    levels: Ints,
) -> None:
    for start in range(0, len(levels), _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, len(levels))
        _sum_logits(logits, cells[:factor_count], start, stop, scratch, weights)
        _add_linear_term(scores[start:stop], loadings, scratch[0], weights)
        _exponentiate(weights, stop - start, scratch[0])
        if deficits is None:
            _invert_cdf(weights, scratch, quantiles[start:stop], levels[start:stop])
        else:
            _draw_balanced(weights, cells, start, stop, deficits, scratch, quantiles, levels)


@_kernel
def _sum_logits(
    logits: Floats, cells: Ints, start: int, stop: int, scratch: Floats, out: Floats
) -> None:
    sums, count = scratch.reshape(scratch.size), stop - start  # rows by lanes
    for run in range(len(logits)):
        table = logits[run]
        for index in range(count * _LANES):
            sums[index] = 0
        for factor in range(len(cells)):
            indices = cells[factor, start:stop]
            for row in range(count):
                _add_row(sums, row, table, indices[row])  # type: ignore[call-arg]
        for lane in range(min(_LANES, len(out) - run * _LANES)):
            for row in range(count):
                out[run * _LANES + lane, row] = sums[np.uint32(row * _LANES + lane)]


@_kernel
def _add_linear_term(scores: Floats, loadings: Floats, column: Floats, out: Floats) -> None:
    for feature in range(scores.shape[1]):
        for row in range(len(scores)):
            column[row] = scores[row, feature]
        for level in range(len(out)):
            loading = loadings[level, feature]
            for row in range(len(scores)):
                out[level, row] += loading * column[row]


@_kernel
def _exponentiate(weights: Floats, count: int, maxima: Floats) -> None:
    """Relative to each row's maximum, by a polynomial, as Numba does not vectorise `exp`."""
    one = np.float32(1)
    for row in range(count):
        maxima[row] = weights[0, row]
    for level in range(1, len(weights)):
        for row in range(count):
            maxima[row] = max(maxima[row], weights[level, row])
    for level in range(len(weights)):
        for row in range(count):
            x = max(weights[level, row] - maxima[row], np.float32(MIN_LOGIT)) * np.float32(1 / 64)
            x = one + x * (one + x * (np.float32(1 / 2) + x * np.float32(1 / 6)))
            for _ in range(6):
                x *= x
            weights[level, row] = x


@_kernel
def _invert_cdf(weights: Floats, scratch: Floats, quantiles: Floats, levels: Ints) -> None:
    count, zero, remainders, chosen = len(levels), np.float32(0), scratch[0], scratch[1]
    for row in range(count):
        remainders[row] = chosen[row] = zero
    for level in range(len(weights)):
        for row in range(count):
            remainders[row] += weights[level, row]
    for row in range(count):
        remainders[row] *= min(quantiles[row], 1 - 1e-6)
    for level in range(len(weights) - 1):
        for row in range(count):
            is_beyond = (chosen[row] == np.float32(level)) & (
                remainders[row] >= weights[level, row]
            )
            remainders[row] -= weights[level, row] if is_beyond else zero
            chosen[row] += np.float32(is_beyond)
    for row in range(count):
        levels[row] = chosen[row]
        quantiles[row] = remainders[row] / weights[np.uint32(chosen[row]), row]


@_kernel
def _draw_balanced(
    weights: Floats,
    cells: Ints,
    start: int,
    stop: int,
    deficits: Floats,
    scratch: Floats,
    quantiles: Floats,
    levels: Ints,
) -> None:
    """Each of a row's `cells` tracks expected minus sampled counts in `deficits`.

    Favouring the levels with a deficit keeps those marginals within a few rows of their
    expectations, where independent draws would add as much error as the privacy noise does.
    """
    size, one = len(weights), np.float32(1)
    probabilities, sums = scratch[0], scratch[1]
    for offset in range(stop - start):
        row = np.uint32(start + offset)
        total = np.float32(0)
        for level in range(size):
            probabilities[level], sums[level] = weights[level, offset], 0
            total += probabilities[level]
        for level in range(size):
            probabilities[level] *= one / total
        for marginal in range(len(cells)):
            index = cells[marginal, row]
            for level in range(size):
                sums[level] += deficits[index, level]
                deficits[index, level] += probabilities[level]
        total = np.float32(0)
        for level in range(size):
            # Close to the exponential of the deficit, and far quicker.
            x = np.float32(_GAIN / 8) * sums[level]
            x = one + min(max(x, np.float32(-0.65)), np.float32(1.7))
            for _ in range(3):
                x *= x
            probabilities[level] *= x
            total += probabilities[level]
        threshold, cumulative, chosen = quantiles[row] * total * (1 - 1e-6), np.float32(0), 0
        for level in range(size - 1):
            cumulative += probabilities[level]
            chosen += cumulative <= threshold
        levels[row] = chosen
        for marginal in range(len(cells)):
            deficits[cells[marginal, row], chosen] -= one
