"""The posterior over components given one incomplete row: the mixture kernels' shared E-step.

With precision matrix P, residual r = x - mean, observed cells o and missing cells m, the
missing residuals have covariance inv(P_mm) and mean -inv(P_mm) P_mo r_o. A row therefore costs
one small inversion per component, and SIMD lanes run over the components.
"""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import compact_kernel, kernel
from skmbm._runtime.simd import (
    LANE_COUNT,
    PADDING_LOG_WEIGHT,
    allocate_aligned,
    copy_aligned,
    count_trailing_zeros,
    exp,
    load,
    log,
    maximum,
    pack_greater_lanes,
    reduce_max,
    reduce_sum,
    sqrt,
    store,
    zeros,
)

_MIN_PIVOT = 1e-10
_PIVOTS_PER_LOG = 6  # The product of the reciprocal roots of so many pivots fits in float32.


class MixtureParameters(NamedTuple):
    """Several mixtures (members), with their components concatenated in SIMD layout."""

    log_weights: np.ndarray  # (blocks, lanes); includes half the log determinant of the precision
    means: np.ndarray  # (blocks, numeric columns, lanes)
    precisions: np.ndarray  # (blocks, numeric columns, numeric columns, lanes)
    log_label_probabilities: np.ndarray  # (label slots, blocks * lanes)
    member_offsets: np.ndarray  # (members + 1,) index of each member's first component
    dof: float  # of the Student-t components


class RowPosterior(NamedTuple):
    """Buffers that `score_components` fills for one row."""

    order: np.ndarray  # the missing columns, then the observed ones
    responsibilities: np.ndarray  # (blocks, lanes); sum to 1 within each member
    precision_factors: np.ndarray  # (blocks, lanes); expected values under the Student-t
    residuals: np.ndarray  # (blocks, numeric columns, lanes); expected values where missing
    covariances: np.ndarray  # (blocks, n_missing, n_missing, lanes); lower triangle
    buffer: np.ndarray  # (max(numeric columns, blocks), lanes)
    selected_components: np.ndarray  # (components,); see `select_significant_components`
    member_masks: np.ndarray  # (members, blocks, lanes); 1 in the lanes of each member, else 0


def allocate_posterior(mixtures: MixtureParameters, numeric_values: np.ndarray) -> RowPosterior:
    """Allocate buffers for the posterior of any one row of `numeric_values`."""
    n_blocks, n_numeric, _ = mixtures.means.shape
    n_missing = np.isnan(numeric_values).sum(axis=1).max(initial=1)
    shapes = (
        (n_blocks,),
        (n_blocks,),
        (n_blocks, n_numeric),
        (n_blocks, n_missing, n_missing),
        (max(n_numeric, n_blocks),),
    )
    components = np.arange(n_blocks * LANE_COUNT, dtype=np.uint32)
    offsets = mixtures.member_offsets[:, None, None]
    is_below = components.reshape(n_blocks, LANE_COUNT) < offsets
    return RowPosterior._make(
        [
            np.empty(n_numeric, np.uint64),
            *(allocate_aligned((*shape, LANE_COUNT)) for shape in shapes),
            components,
            copy_aligned(is_below[1:] > is_below[:-1]),
        ]
    )


@compact_kernel
def invert_submatrices(
    matrices: np.ndarray, indices: np.ndarray, inverses: np.ndarray, log_scores: np.ndarray
) -> None:
    """Write the lower triangles of the `inverses` of the rows and columns `indices` of `matrices`.

    Half of each log determinant is subtracted from `log_scores`. With increasing `indices`, only
    the lower triangles of `matrices` are read.
    """
    size = len(indices)
    for block in range(len(matrices)):
        # The Cholesky factor L goes below the diagonal, and inv(L') on and above it.
        product = zeros(matrices) + 1.0
        for i in range(size):
            pivot = load(matrices, (block, indices[i], indices[i]))
            for j in range(i):
                entry = load(matrices, (block, indices[i], indices[j]))
                for k in range(j):
                    entry -= load(inverses, (block, i, k)) * load(inverses, (block, j, k))
                entry *= load(inverses, (block, j, j))
                store(inverses, (block, i, j), entry)
                pivot -= entry * entry
            reciprocal = 1.0 / sqrt(maximum(pivot, _MIN_PIVOT))
            store(inverses, (block, i, i), reciprocal)
            for j in range(i):
                entry = zeros(matrices)
                for k in range(j, i):
                    entry -= load(inverses, (block, i, k)) * load(inverses, (block, j, k))
                store(inverses, (block, j, i), entry * reciprocal)
            product *= reciprocal
            if np.uint64(size - 1 - i) % np.uint64(_PIVOTS_PER_LOG) == 0:
                store(log_scores, block, load(log_scores, block) + log(product))
                product = zeros(matrices) + 1.0
        for i in range(size):
            for j in range(i + 1):
                entry = zeros(matrices)
                for k in range(i, size):
                    entry += load(inverses, (block, i, k)) * load(inverses, (block, j, k))
                store(inverses, (block, i, j), entry)


@kernel
def score_components(
    mixtures: MixtureParameters, row: np.ndarray, slots: np.ndarray, posterior: RowPosterior
) -> int:
    """Fill `posterior` for `row`, and return its number of missing numeric values.

    The responsibilities receive log densities, for `normalize_members`.
    """
    log_weights, means, precisions, log_label_probabilities, _, dof = mixtures
    order, scores, precision_factors, residuals, covariances, buffer, _, _ = posterior
    n_missing = 0
    for column_index in range(len(row)):  # Branch-free, since the branch is unpredictable.
        is_missing = np.isnan(row[column_index])
        index = n_missing if is_missing else len(row) - 1 - column_index + n_missing
        order[np.uint64(index)] = column_index
        n_missing += is_missing
    missing = order[:n_missing]
    observed = order[n_missing:]

    for block in range(len(means)):
        store(scores, block, load(log_weights, block))
    for label in range(len(slots)):
        if slots[label] >= 0:
            for block in range(len(means)):
                evidence = load(log_label_probabilities, (slots[label], block))
                store(scores, block, load(scores, block) + evidence)
    invert_submatrices(precisions, missing, covariances, scores)

    for block in range(len(means)):
        half_distance = zeros(means)
        for i in range(len(observed)):
            residual = row[observed[i]] - load(means, (block, observed[i]))
            store(residuals, (block, observed[i]), residual)
            store(buffer, i, residual)
            gradient = 0.5 * residual * load(precisions, (block, observed[i], observed[i]))
            for j in range(i):
                gradient += load(precisions, (block, observed[i], observed[j])) * load(buffer, j)
            half_distance += residual * gradient
        for i in range(len(missing)):
            gradient = zeros(means)
            for j in range(len(observed)):
                gradient += load(precisions, (block, missing[i], observed[j])) * load(buffer, j)
            store(buffer, len(observed) + i, gradient)
            residual = zeros(means)
            for j in range(i):
                covariance = load(covariances, (block, i, j))
                residual -= covariance * load(buffer, len(observed) + j)
                index_j = block, missing[j]
                store(residuals, index_j, load(residuals, index_j) - covariance * gradient)
            diagonal_term = gradient * load(covariances, (block, i, i))
            store(residuals, (block, missing[i]), residual - diagonal_term)
            half_distance += gradient * (residual - 0.5 * diagonal_term)
        distance = maximum(2.0 * half_distance, 0.0)
        store(precision_factors, block, (dof + len(observed)) / (dof + distance))
        penalty = (dof + len(observed)) / 2 * log(1.0 + distance * (1.0 / dof))
        store(scores, block, load(scores, block) - penalty)
    return len(missing)


@kernel
def normalize_members(posterior: RowPosterior, member_offsets: np.ndarray) -> None:
    """Convert the log densities in `posterior` to responsibilities that sum to 1 per member."""
    # A block may hold several members. Their results go to `buffer`, so that none awaits another.
    _, scores, _, _, _, buffer, _, masks = posterior
    for block in range(len(scores)):
        store(buffer, block, 0.0)
    for member in range(len(masks)):
        start = member_offsets[member] // LANE_COUNT
        stop = (member_offsets[member + 1] - 1) // LANE_COUNT + 1
        maxima = zeros(scores) + PADDING_LOG_WEIGHT
        for block in range(start, stop):
            exclusion = (1.0 - load(masks, (member, block))) * PADDING_LOG_WEIGHT
            maxima = maximum(maxima, load(scores, block) + exclusion)
        max_score = reduce_max(maxima)
        for block in range(start, stop):
            store(buffer, block, load(buffer, block) + load(masks, (member, block)) * max_score)
    for block in range(len(scores)):
        store(scores, block, exp(load(scores, block) - load(buffer, block)))
        store(buffer, block, 0.0)
    for member in range(len(masks)):
        start = member_offsets[member] // LANE_COUNT
        stop = (member_offsets[member + 1] - 1) // LANE_COUNT + 1
        sums = zeros(scores)
        for block in range(start, stop):
            sums += load(scores, block) * load(masks, (member, block))
        factor = np.float32(1) / reduce_sum(sums)
        for block in range(start, stop):
            store(buffer, block, load(buffer, block) + load(masks, (member, block)) * factor)
    for block in range(len(scores)):
        store(scores, block, load(scores, block) * load(buffer, block))


@kernel
def select_significant_components(
    responsibilities: np.ndarray, threshold: float, selected_components: np.ndarray
) -> int:
    """Write and count the components whose `responsibilities` exceed `threshold`."""
    count = 0
    # Up to four blocks share one loop over set bits, whose length is unpredictable.
    bits = 0
    for block in range(len(responsibilities)):
        shift = block * LANE_COUNT & 63
        bits |= pack_greater_lanes(load(responsibilities, block), threshold) << shift
        if shift == 64 - LANE_COUNT or block == len(responsibilities) - 1:
            while bits:
                component = block * LANE_COUNT - shift + count_trailing_zeros(bits)
                selected_components[np.uint64(count)] = component
                count += 1
                bits &= bits - 1
    return count
