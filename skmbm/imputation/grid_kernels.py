"""Kernels that map values to a grid, to features and back. Every draw and refit calls them."""

import math

import numpy as np

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.simd import is_greater, load, log, maximum, minimum, store

COMPRESSION_THRESHOLD = 4.0  # In standard deviations; larger inputs grow logarithmically.


@compact_kernel
def find_quantiles(
    values: np.ndarray,
    cumulative: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    uniforms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the (draws, rows) quantiles `uniforms` of each row's ``values[start:stop]``."""
    for draw in range(len(out)):
        for row in range(len(starts)):
            index = starts[row]
            size = stops[row] - index
            uniform = uniforms[draw, row]
            mass = cumulative[index] * (1 - uniform) + uniform * cumulative[index + size]
            guess = index + np.intp(uniform * (size - 1e-6))  # Correct if the masses are equal.
            if (cumulative[guess] <= mass) & (mass < cumulative[guess + 1]):
                index = guess
                size = 1
            while size > 1:
                index += (size >> 1) * (cumulative[np.uint64(index + (size >> 1))] <= mass)
                size -= size >> 1
            out[draw, row] = values[index]


@compact_kernel
def truncate_bins(positions: np.ndarray, empty_log_weight: float, offsets: np.ndarray) -> None:
    """Add to `offsets` the log fraction of each bin that is between a row's two `positions`.

    Bin k spans the positions k to k + 1. The SIMD arrays have shapes (2, blocks), (bins, blocks).
    A row whose interval is empty is not changed.
    """
    for block in range(offsets.shape[1]):
        start = load(positions, (0, block))
        stop = load(positions, (1, block))
        for k in range(len(offsets)):
            fraction = minimum(stop, k + 1) - maximum(start, k)
            log_weight = log(maximum(fraction, 1e-30))
            log_weight += is_greater(1e-30, fraction) * empty_log_weight
            log_weight *= is_greater(stop, start)
            store(offsets, (k, block), load(offsets, (k, block)) + log_weight)


@compact_kernel
def expand_numeric_values(
    values: np.ndarray,
    knots: np.ndarray,
    edges: np.ndarray,
    center: float,
    scale: float,
    atom: float,
    is_response: bool,
    rows: np.ndarray,
    bins: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each value's bin, and the first `len(out)` of its five features to ``out[:, rows]``.

    They are the standardised value, the last three rows of the (4, bins) `knots` interpolated along
    the first, and whether the value is the atom; all 0 for a missing value. If `is_response`, they
    are those of `Statistic` instead. `edges` holds each bin's upper edge, and `bins` must be 0.
    """
    size = len(edges) - 1
    while size > 1:  # All the searches advance together, so none waits for its previous step.
        half = size >> 1
        for index in range(len(values)):
            bins[index] += half * (knots[0, np.uint64(bins[index] + half)] <= values[index])
        size -= half
    for index in range(len(values)):
        value = values[index]
        low = np.uint64(bins[index])
        high = low + np.uint64(len(edges) > 1)
        bins[index] += value > edges[low]
        fraction = (value - knots[0, low]) / (knots[0, high] - knots[0, low])
        fraction = 1.0 if fraction > 1 else fraction if fraction > 0 else 0.0
        score = knots[1, low] + fraction * (knots[1, high] - knots[1, low])
        third = knots[2, low] + fraction * (knots[2, high] - knots[2, low])
        fourth = knots[3, low] + fraction * (knots[3, high] - knots[3, low])
        standardized = (value - center) / scale
        excess = abs(standardized) - COMPRESSION_THRESHOLD
        if is_response:
            third = score * score / 2
            fourth = standardized * standardized / 2
        elif excess > 0:
            standardized = math.copysign(COMPRESSION_THRESHOLD + math.log1p(excess), standardized)
        features = standardized, score, third, fourth, (1.0 + is_response) * (value == atom)
        for k in range(len(out)):
            out[k, np.uint64(rows[index])] = 0.0 if math.isnan(value) else features[k]


@compact_kernel
def add_linear_terms(
    values: np.ndarray,
    columns: np.ndarray,
    centers: np.ndarray,
    log_floors: np.ndarray,
    slopes: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `slopes` times `columns` of `values` in `rows` to `out`.

    NaN becomes the column's entry of `centers`. With a positive entry in `log_floors`, a value is
    raised to at least that, and replaced by its logarithm.
    """
    for k in range(len(columns)):
        source = values[columns[k]]
        floor = log_floors[k]
        for index in range(len(rows)):
            value = source[np.uint64(rows[index])]
            if math.isnan(value):
                value = centers[columns[k]]
            out[index] += slopes[k] * (
                math.log(value if value > floor else floor) if floor else value
            )
