"""SIMD kernels of an exponential tilt, which process sixteen rows at a time."""

import numpy as np

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.simd import (
    LANE_COUNT,
    PADDING_LOG_WEIGHT,
    exp,
    is_greater,
    load,
    log,
    maximum,
    reduce_sum,
    store,
    zeros,
)

_BLOCKS_PER_TILE = 32  # So that the gathered rows stay in the cache.


@compact_kernel
def gather_features(
    features: np.ndarray, used_features: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    """Copy ``features[used_features][:, rows]`` to the SIMD array `out`, padded with zeros.

    `out` has shape (blocks, features), so that a block's features are adjacent.
    """
    for first_block in range(0, len(out), _BLOCKS_PER_TILE):
        for k in range(len(used_features)):
            source = features[used_features[k]]
            for block in range(first_block, min(first_block + _BLOCKS_PER_TILE, len(out))):
                start = np.uint64(block * LANE_COUNT)
                store(out, (block, k), 0.0)
                for lane in range(np.uint64(min(LANE_COUNT, len(rows) - block * LANE_COUNT))):
                    out[block, k, lane] = source[np.uint64(rows[start + lane])]


@compact_kernel
def evaluate_softmax(
    inputs: np.ndarray,
    terms: np.ndarray,
    runs: np.ndarray,
    coefficients: np.ndarray,
    statistics: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    probabilities: np.ndarray,
    sums: np.ndarray,
    buffer: np.ndarray,
) -> float:
    """Compute bin probabilities and, given `targets`, the log likelihood's gradient.

    Parameters
    ----------
    inputs : SIMD array of shape (blocks, features)
    terms : ndarray of shape (terms, 3)
        Each term is the product of two features and one statistic.
    runs : uint64 ndarray of shape (runs, 3)
        The start, the stop and the statistic of adjacent terms that share that statistic.
    coefficients : ndarray of shape (terms + bins,)
        Of the terms, and then each bin's log weight.
    statistics : ndarray of shape (groups, bins, 4)
        Padded with zeros, and split into groups whose running sums fit in registers.
    offsets : SIMD array of shape (bins, blocks)
        Additional log weights for each row. It may have no bins.
    targets : SIMD array of shape (statistics, blocks)
        The statistics of the observed values. Without any, `weights` holds a uniform number for
        each row, and is overwritten with the bin that this number draws.
    weights : SIMD array of shape (blocks,)
    probabilities : SIMD array of shape (bins, blocks)
        The result, not normalised. With a single block it is only a scratch buffer.
    sums : SIMD array of shape (terms + bins,)
        Receives each term's gradient, and each bin's negated expected count.
    buffer : SIMD array of shape (4 * groups,)

    Returns
    -------
    float
        The weighted log likelihood, without the observed bins' log weights.
    """
    n_terms = len(terms)
    n_groups, n_bins, _ = statistics.shape
    log_likelihood = 0.0
    for t in range(len(sums)):
        store(sums, t, 0.0)
    for block in range(len(weights)):
        slot = min(block, probabilities.shape[1] - 1)
        zero = zeros(buffer)
        for s in range(len(buffer)):
            store(buffer, s, zero)
        for run in range(len(runs)):
            total = load(buffer, runs[run, 2])
            for t in range(runs[run, 0], runs[run, 1]):
                product = load(inputs, (block, terms[t, 0])) * load(inputs, (block, terms[t, 1]))
                total += product * coefficients[t]
            store(buffer, runs[run, 2], total)
        max_logit = zero
        for group in range(n_groups):
            first = load(buffer, 4 * group)
            second = load(buffer, 4 * group + 1)
            third = load(buffer, 4 * group + 2)
            fourth = load(buffer, 4 * group + 3)
            max_logit = zero + PADDING_LOG_WEIGHT
            for k in range(n_bins):
                if group:
                    logit = load(probabilities, (k, slot))
                else:
                    logit = zero + coefficients[np.uint64(n_terms + k)]
                    if len(offsets):
                        logit += load(offsets, (k, block))
                logit = logit + first * statistics[group, k, 0] + second * statistics[group, k, 1]
                logit = logit + third * statistics[group, k, 2] + fourth * statistics[group, k, 3]
                store(probabilities, (k, slot), logit)
                max_logit = maximum(max_logit, logit)
        mass = zero
        for k in range(n_bins):
            probability = exp(load(probabilities, (k, slot)) - max_logit)
            store(probabilities, (k, slot), probability)
            mass += probability
        weight = load(weights, block)
        if not len(targets):
            cumulative = zero
            drawn = zero
            # Rounding must not select a first or last bin with zero probability.
            threshold = (weight * (1 - 2e-6) + 1e-9) * mass
            for k in range(n_bins - 1):
                cumulative += load(probabilities, (k, slot))
                drawn += is_greater(threshold, cumulative)
            store(weights, block, drawn)
            continue
        scale = weight / mass
        row_log_likelihood = zero - max_logit - log(mass)
        for s in range(len(targets)):
            target = load(targets, (s, block))
            row_log_likelihood += load(buffer, s) * target
            store(buffer, s, target * weight)
        for group in range(n_groups):
            s = 4 * group
            first = load(buffer, s)
            second = load(buffer, s + 1)
            third = load(buffer, s + 2)
            fourth = load(buffer, s + 3)
            for k in range(n_bins):
                probability = load(probabilities, (k, slot)) * scale
                if not group:
                    store(sums, n_terms + k, load(sums, n_terms + k) - probability)
                first -= probability * statistics[group, k, 0]
                second -= probability * statistics[group, k, 1]
                third -= probability * statistics[group, k, 2]
                fourth -= probability * statistics[group, k, 3]
            store(buffer, s, first)
            store(buffer, s + 1, second)
            store(buffer, s + 2, third)
            store(buffer, s + 3, fourth)
        log_likelihood += reduce_sum(row_log_likelihood * weight)
        for run in range(len(runs)):
            residual = load(buffer, runs[run, 2])
            for t in range(runs[run, 0], runs[run, 1]):
                product = load(inputs, (block, terms[t, 0])) * load(inputs, (block, terms[t, 1]))
                store(sums, t, load(sums, t) + product * residual)
    return log_likelihood
