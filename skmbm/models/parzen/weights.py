"""The weight of each stored row (kernel) for a query: the inner loop of every Parzen model.

A kernel at distance D from the query along one axis has the cost

    mismatch * [D > 0] + linear * D + square * D ** 2,

and its weight is proportional to exp(-sum of costs). A Gaussian of bandwidth h has only
``square = 1 / (2 h ** 2)``; a categorical axis has only a mismatch cost. Differences are taken
before they are squared, so float32 is enough for narrow kernels and distant points.
"""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import kernel
from skmbm._runtime.simd import (
    PADDING_LOG_WEIGHT,
    absolute,
    copy_aligned,
    exp,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    store,
    to_lanes,
    zeros,
)

MISMATCH, LINEAR, SQUARE = range(3)
_MISMATCH_DISTANCE = 1e-4  # Below it, the mismatch cost is proportional to the distance.


class KernelMetric(NamedTuple):
    """The per-axis costs of the distance between a query and the kernels."""

    columns: np.ndarray  # (axes,) the query's column for each axis
    layers: np.ndarray  # (axes,) the layer of the kernels' values for each axis
    costs: np.ndarray  # (axes, 3) float32


def to_simd_layout(rows: np.ndarray, padding: float = 0.0) -> np.ndarray:
    """Rearrange (kernels, layers) `rows` as float32 (layers, blocks, lanes)."""
    return copy_aligned(to_lanes(rows, padding=padding).transpose(1, 0, 2))


def build_simd_log_weights(n_kernels: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the log of `weights` (None is uniform) in SIMD layout; the padding has zero weight."""
    log_weights = np.zeros(n_kernels) if weights is None else np.log(weights)
    return to_lanes(log_weights, padding=PADDING_LOG_WEIGHT)


@kernel
def subtract_costs(
    scores: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    metric: KernelMetric,
    query: np.ndarray,
) -> None:
    """Subtract the kernel costs of ``blocks[i]`` from ``scores[i]``, skipping missing axes."""
    for axis in range(len(metric.columns)):
        query_value = query[metric.columns[axis]]
        layer = metric.layers[axis]
        mismatch = metric.costs[axis, MISMATCH] / _MISMATCH_DISTANCE
        linear = metric.costs[axis, LINEAR]
        square = metric.costs[axis, SQUARE]
        if np.isnan(query_value):
            continue
        if mismatch == 0 and linear == 0:
            for i in range(len(blocks)):
                distance = load(values, (layer, blocks[i])) - query_value
                store(scores, i, load(scores, i) - square * distance * distance)
        else:
            for i in range(len(blocks)):
                distance = absolute(load(values, (layer, blocks[i])) - query_value)
                score = load(scores, i) - mismatch * minimum(distance, _MISMATCH_DISTANCE)
                store(scores, i, score - distance * (linear + square * distance))


@kernel
def normalize_scores(scores: np.ndarray, weights: np.ndarray, n_blocks: int) -> float:
    """Set `weights` to exp(`scores`) over their sum, and return the log of that sum."""
    lane_maxima = load(scores, 0)
    for i in range(n_blocks):
        lane_maxima = maximum(lane_maxima, load(scores, i))
    max_score = reduce_max(lane_maxima)
    sums = zeros(scores)
    for i in range(n_blocks):
        weight = exp(load(scores, i) - max_score)
        store(weights, i, weight)
        sums += weight
    mass = reduce_sum(sums)
    for i in range(n_blocks):
        store(weights, i, load(weights, i) * (1.0 / mass))
    return max_score + np.log(np.float64(mass))


@kernel
def add_cost_gradient(
    gradient: np.ndarray,
    score_gradients: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    metric: KernelMetric,
    query: np.ndarray,
) -> None:
    """Add to `gradient` the derivative of sum(`score_gradients` * scores) in each cost."""
    for axis in range(len(metric.columns)):
        query_value = query[metric.columns[axis]]
        layer = metric.layers[axis]
        if np.isnan(query_value):
            continue
        mismatch_sum = zeros(values)
        linear_sum = zeros(values)
        square_sum = zeros(values)
        for i in range(len(blocks)):
            distance = absolute(load(values, (layer, blocks[i])) - query_value)
            score_gradient = load(score_gradients, i)
            mismatch_sum += score_gradient * minimum(distance, _MISMATCH_DISTANCE)
            linear_sum += score_gradient * distance
            square_sum += score_gradient * distance * distance
        gradient[axis, MISMATCH] -= reduce_sum(mismatch_sum) / _MISMATCH_DISTANCE
        gradient[axis, LINEAR] -= reduce_sum(linear_sum)
        gradient[axis, SQUARE] -= reduce_sum(square_sum)


@kernel
def initialize_scores(
    scores: np.ndarray,
    log_weights: np.ndarray,
    groups: np.ndarray,
    blocks: np.ndarray,
    query_group: float,
) -> None:
    """Copy `log_weights` into `scores`, excluding the kernels in `query_group`."""
    for i in range(len(blocks)):
        is_same_group = maximum(1.0 - absolute(load(groups, blocks[i]) - query_group), 0.0)
        store(scores, i, load(log_weights, blocks[i]) + is_same_group * PADDING_LOG_WEIGHT)
