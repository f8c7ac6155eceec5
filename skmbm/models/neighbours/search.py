"""The neighbours' store of training rows, and the search for the blocks near a query."""

import sys
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from skmbm._runtime.jit import kernel
from skmbm._runtime.random import draw_uniforms, generate_seeds
from skmbm._runtime.simd import (
    LANE_COUNT,
    PADDING_LOG_WEIGHT,
    create_lane_mask,
    is_greater,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    store,
    to_lanes,
    zeros,
)
from skmbm.models.defaults import choose_visited_block_count
from skmbm.models.parzen.weights import (
    KernelMetric,
    initialize_scores,
    normalize_scores,
    subtract_costs,
    to_simd_layout,
)
from skmbm.models.warp import Warp

_TIE_BREAK_JITTER = 0.2  # In nats.
NO_GROUP = -2.0


class KernelStore(NamedTuple):
    """Training rows in blocks of one SIMD vector, ordered so that each block is compact."""

    inputs: np.ndarray  # (columns, blocks, lanes); warped, with missing values imputed
    outputs: np.ndarray  # (columns, blocks, lanes)
    log_weights: np.ndarray  # (columns, blocks, lanes); zero weight where the value is missing
    groups: np.ndarray  # (blocks, lanes); duplicate rows have the same id
    row_indices: np.ndarray  # (kernels,) indices into the training table
    summaries: tuple[tuple[np.ndarray, np.ndarray], ...]  # see `_summarize_blocks`; coarsest first


def build_kernel_store(
    table: np.ndarray, X_imputed: np.ndarray, warp: Warp, weights: np.ndarray, groups: np.ndarray
) -> KernelStore:
    """Store `table` in SIMD layout, with missing inputs taken from `X_imputed`."""
    missing_mask = np.isnan(table)
    inputs = warp.transform(np.where(missing_mask, X_imputed, table))
    coordinates = np.where(warp.active_mask, inputs, np.minimum(inputs, 3.0))
    order = KDTree(coordinates, leafsize=LANE_COUNT).indices
    simd_inputs = to_simd_layout(inputs[order])
    log_weights = to_simd_layout(
        np.where(missing_mask, PADDING_LOG_WEIGHT, np.log(weights)[:, None])[order],
        PADDING_LOG_WEIGHT,
    )
    fine_summary = _summarize_blocks(simd_inputs, log_weights)
    return KernelStore(
        simd_inputs,
        to_simd_layout(np.where(missing_mask, 0.0, table)[order]),
        log_weights,
        to_lanes(groups[order], padding=-1),
        order,
        (_summarize_blocks(*fine_summary), fine_summary),
    )


def _summarize_blocks(inputs: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce each block to one kernel: the median of `inputs` and the maximum `log_weights`."""
    medians = np.sort(inputs, axis=2)[:, :, LANE_COUNT // 2]
    # Break near-ties at random, so that the selected blocks are not all from one region.
    jitter = _TIE_BREAK_JITTER * draw_uniforms(generate_seeds(inputs.shape[1], 0))
    return to_simd_layout(medians.T), to_simd_layout(
        (log_weights.max(axis=2) + jitter).T, PADDING_LOG_WEIGHT
    )


class QueryWorkspace(NamedTuple):
    """Preallocated buffers for one query."""

    block_indices: tuple[np.ndarray, ...]  # blocks to visit in each summary, then in the store
    weights: np.ndarray
    block_scores: np.ndarray

    @classmethod
    def from_store(
        cls, kernels: KernelStore, max_kernels: int, max_blocks: int = sys.maxsize
    ) -> QueryWorkspace:
        """Allocate buffers to visit all `kernels` or, above `max_kernels`, the nearest ones.

        At most `max_blocks` blocks are visited.
        """
        n_coarse_blocks, n_fine_blocks = (weights.shape[1] for _, weights in kernels.summaries)
        n_blocks = choose_visited_block_count(len(kernels.groups), max_kernels // LANE_COUNT + 1)
        n_blocks = min(n_blocks, max_blocks)
        n_fine_blocks = min(n_fine_blocks, n_blocks + 1)
        return cls(
            tuple(
                np.arange(size, dtype=np.uint32)
                for size in (n_coarse_blocks, n_fine_blocks, n_blocks)
            ),
            np.empty((n_blocks, LANE_COUNT), np.float32),
            np.empty((max(n_coarse_blocks, n_fine_blocks), LANE_COUNT), np.float32),
        )


@kernel
def compute_neighbour_weights(
    kernels: KernelStore,
    metric: KernelMetric,
    column_index: int,
    query: np.ndarray,
    group: float,
    workspace: QueryWorkspace,
) -> None:
    """Set ``workspace.weights[i]`` to the weights in block ``workspace.block_indices[2][i]``."""
    block_indices, weights, block_scores = workspace
    levels = kernels.summaries + ((kernels.inputs, kernels.log_weights),)  # noqa: RUF005
    for level in range(3):
        centers, log_weights = levels[level]
        n_child_blocks = levels[min(level + 1, 2)][1].shape[1]
        is_summary = level < 2
        if is_summary and len(block_indices[level + 1]) == n_child_blocks:
            continue
        scores = block_scores if is_summary else weights
        blocks = block_indices[level]
        excluded_group = NO_GROUP if is_summary else group
        initialize_scores(scores, log_weights[column_index], kernels.groups, blocks, excluded_group)
        subtract_costs(scores, centers, blocks, metric, query)
        if is_summary:
            _select_nearest_blocks(scores, blocks, n_child_blocks, block_indices[level + 1])
    normalize_scores(weights, weights, len(weights))


@kernel
def _select_nearest_blocks(
    block_scores: np.ndarray,
    visited_blocks: np.ndarray,
    n_child_blocks: int,
    selected_blocks: np.ndarray,
) -> None:
    """Fill `selected_blocks` with the nearest entries of `visited_blocks`, in their order.

    The threshold of their distances is found by bisection, on a grid of 64 levels per power of 2.
    """
    lane_maxima = load(block_scores, 0)
    for i in range(len(visited_blocks)):
        lane_maxima = maximum(lane_maxima, load(block_scores, i))
    max_score = reduce_max(lane_maxima)
    distances = block_scores
    for i in range(len(visited_blocks)):
        lane_mask = create_lane_mask(0, n_child_blocks - np.int64(visited_blocks[i]) * LANE_COUNT)
        distance = minimum(max_score - load(block_scores, i) + 0.25, 5e3)
        store(distances, i, distance * lane_mask + 1e4 * (1.0 - lane_mask))
    # All entries below the threshold's `level` are selected, and `n_tied` entries at that level.
    level = 0
    n_tied = len(selected_blocks)
    for bit in range(9, -1, -1):
        limit = _get_level_distance(level + (1 << bit))
        counts = zeros(distances)
        for i in range(len(visited_blocks)):
            counts += is_greater(limit, load(distances, i))
        n_remaining = len(selected_blocks) - int(reduce_sum(counts))
        level += (n_remaining > 0) << bit
        n_tied = n_remaining if n_remaining > 0 else n_tied
    lower = _get_level_distance(level)
    upper = _get_level_distance(level + 1)
    n_selected = np.uint64(0)
    for i in range(len(visited_blocks)):
        for lane in range(LANE_COUNT):  # Branch-free, since the selection is unpredictable.
            if n_selected == np.uint64(len(selected_blocks)):
                return
            is_below = distances[i, lane] < lower
            is_tied = (distances[i, lane] < upper) & (not is_below) & (n_tied > 0)
            n_tied -= is_tied
            selected_blocks[n_selected] = visited_blocks[i] * LANE_COUNT + lane
            n_selected += np.uint64(is_below | is_tied)


@kernel
def _get_level_distance(level: int) -> np.float32:
    return np.float32(((64 + (level & 63)) << (level >> 6)) / 256)
