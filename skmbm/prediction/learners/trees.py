"""Complete binary trees with random thresholds, stored as arrays.

Node 1 is the root, and node ``i`` has the children ``2 i`` and ``2 i + 1``. A row goes
to the second if its feature exceeds the threshold. Split search evaluates one random
threshold per SIMD lane.
"""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import compact_kernel, kernel
from skmbm._runtime.simd import (
    LANE_COUNT,
    copy_aligned,
    count_trailing_zeros,
    is_greater,
    load,
    pack_greater_lanes,
    reduce_max,
    store,
)

FALLBACK_THRESHOLD_COUNT = 128
_RESERVOIR_SIZE = 8  # Rows per node between which thresholds are sampled; a power of two.
_RESERVOIR_ROWS_PER_NODE = 48  # Rows scanned to fill a level's reservoirs, per node.
TRAVERSAL_BATCH_SIZE = 64  # Rows that traverse a tree together, so that their loads overlap.
_MIN_GAIN = np.float32(1e-6)


class TreeArrays(NamedTuple):
    """Trees of equal depth."""

    features: np.ndarray  # (trees, leaves) uint16
    thresholds: np.ndarray  # (trees, leaves) float32
    values: np.ndarray  # (trees, leaves, outputs) float32

    @classmethod
    def allocate(cls, n_trees: int, depth: int, n_outputs: int) -> TreeArrays:
        """Return zero-initialized arrays for `n_trees` trees."""
        shape = n_trees, 2**depth
        return cls(
            np.zeros(shape, "u2"), np.zeros(shape, "f4"), np.zeros((*shape, n_outputs), "f4")
        )


class SplitWorkspace(NamedTuple):
    """Scratch buffers for growing one tree at a time."""

    sampled_rows: np.ndarray  # (rows,) uint32; starts with the sampled indices, shuffled
    derivatives: np.ndarray  # (rows, 2) their negative gradients and Hessians
    nodes: np.ndarray  # (rows,) current node of each sampled row
    node_sums: np.ndarray  # (nodes, 2) sums of gradients and of Hessians
    reservoirs: np.ndarray  # (nodes, _RESERVOIR_SIZE)
    counts: np.ndarray  # (nodes,)
    candidate_thresholds: np.ndarray  # (nodes, candidate blocks, lanes)
    right_sums: np.ndarray  # (nodes, candidate blocks, 2, lanes) sums above each threshold

    @classmethod
    def allocate(cls, n_rows: int, depth: int, n_candidate_blocks: int) -> SplitWorkspace:
        """Return zero-initialized buffers for `n_rows` rows and trees of `depth`."""
        n_leaves = 2**depth
        return cls(
            np.zeros(n_rows, np.uint32),
            np.zeros((n_rows, 2), np.float32),
            np.zeros(n_rows, np.uint32),
            np.zeros((2 * n_leaves, 2), np.float32),
            np.zeros((n_leaves, _RESERVOIR_SIZE), np.uint32),
            np.zeros(n_leaves, np.uint32),
            copy_aligned(np.zeros((n_leaves, n_candidate_blocks, LANE_COUNT))),
            copy_aligned(np.zeros((n_leaves, n_candidate_blocks, 2, LANE_COUNT))),
        )


@kernel
def grow_tree(
    padded_rows: np.ndarray,
    n_sampled: np.uint64,
    candidate_blocks: np.ndarray,
    random_bits: np.ndarray,
    fallback_thresholds: np.ndarray,
    ridge_penalty: np.float32,
    workspace: SplitWorkspace,
    features: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Set one tree's `features` and `thresholds`, level by level.

    Parameters
    ----------
    padded_rows : float32 array of shape (rows, blocks, lanes)
        The features.
    n_sampled : uint64
        The number of valid entries of ``workspace.sampled_rows``.
    candidate_blocks : uint32 array of shape (depth, candidate blocks)
        The feature blocks evaluated at each level.
    random_bits : uint32 array
        Its length is a power of two.
    fallback_thresholds : float32 array of shape (thresholds, blocks, lanes)
        Used where the sampled values of a node are tied, as in a sparse column.
    ridge_penalty : float32
        Added to each leaf's Hessian.
    workspace : SplitWorkspace
    features, thresholds : arrays of shape (leaves,)
        Zero-initialized.
    """
    # Callees take single arrays and loops are unsigned, since both shorten the compilation.
    sampled_rows, derivatives, nodes, node_sums, reservoirs, counts, candidates, right_sums = (
        workspace
    )
    gradient = hessian = np.float32(0)
    for i in range(n_sampled):
        nodes[i] = 1
        gradient += derivatives[i, 0]
        hessian += derivatives[i, 1]
    node_sums[1, 0] = gradient
    node_sums[1, 1] = hessian
    for level in range(len(candidate_blocks)):
        level_nodes = range(np.uint64(1 << level), np.uint64(2 << level))
        blocks = candidate_blocks[np.uint64(level)]
        n_scanned = np.uint64(_RESERVOIR_ROWS_PER_NODE << level)
        for i in range(n_sampled if n_sampled < n_scanned else n_scanned):
            row_node = nodes[i]
            count = counts[row_node]
            reservoirs[row_node, np.uint32(count & (_RESERVOIR_SIZE - 1))] = sampled_rows[i]
            counts[row_node] = count + 1
        random_index = sampled_rows[0] + np.uint64(1 << level) + n_sampled
        random_index = random_bits[random_index & np.uint64(len(random_bits) - 1)] + sampled_rows[1]
        _sample_thresholds(
            padded_rows,
            level_nodes,
            blocks,
            random_bits,
            random_index,
            fallback_thresholds,
            reservoirs,
            counts,
            candidates,
        )
        for i in range(n_sampled):
            row = sampled_rows[i]
            row_node = nodes[i]
            gradient = derivatives[i, 0]
            hessian = derivatives[i, 1]
            for k in range(np.uint64(len(blocks))):
                goes_right = is_greater(
                    load(padded_rows, (row, blocks[k])), load(candidates, (row_node, k))
                )
                index = row_node, k, 0
                store(right_sums, index, load(right_sums, index) + goes_right * gradient)
                index = row_node, k, 1
                store(right_sums, index, load(right_sums, index) + goes_right * hessian)
        _choose_splits(
            level_nodes,
            blocks,
            ridge_penalty,
            counts,
            candidates,
            right_sums,
            node_sums,
            features,
            thresholds,
        )
        # Routing is a separate loop: its loads would stall if interleaved with scattered stores.
        for i in range(n_sampled if level + 1 < len(candidate_blocks) else np.uint64(0)):
            row_node = nodes[i]
            feature = features[row_node]
            value = padded_rows[sampled_rows[i], np.uint32(feature >> 4), np.uint32(feature & 15)]
            nodes[i] = 2 * row_node + (value > thresholds[row_node])


@kernel
def _sample_thresholds(
    padded_rows: np.ndarray,
    level_nodes: range,
    blocks: np.ndarray,
    random_bits: np.ndarray,
    random_index: np.uint64,
    fallback_thresholds: np.ndarray,
    reservoirs: np.ndarray,
    counts: np.ndarray,
    candidates: np.ndarray,
) -> None:
    """Sample one of `candidates` per node and lane, between the values of two of its rows."""
    mask = np.uint64(len(random_bits) - 1)
    for node in level_nodes:
        n_stored = np.int64(counts[node]) if counts[node] < _RESERVOIR_SIZE else _RESERVOIR_SIZE
        for k in range(np.uint64(len(blocks) if n_stored > 1 else 0)):
            block = blocks[k]
            for lane in range(np.uint64(LANE_COUNT)):
                random_index += np.uint64(1)
                random_value = random_bits[random_index & mask]
                first_row = reservoirs[node, np.uint32((random_value & 255) * n_stored >> 8)]
                second_row = reservoirs[node, np.uint32((random_value >> 8 & 255) * n_stored >> 8)]
                step_count = np.uint32(random_value >> 16)
                start = padded_rows[first_row, block, lane]
                step_size = (padded_rows[second_row, block, lane] - start) * np.float32(2.0**-16)
                if step_size == 0 and random_value & 1:
                    index = np.uint32(step_count & (FALLBACK_THRESHOLD_COUNT - 1))
                    start = fallback_thresholds[index, block, lane]
                candidates[node, k, lane] = start + np.float32(step_count) * step_size


@kernel
def _choose_splits(
    level_nodes: range,
    blocks: np.ndarray,
    ridge_penalty: np.float32,
    counts: np.ndarray,
    candidates: np.ndarray,
    right_sums: np.ndarray,
    node_sums: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Split each node at the highest gain, or route all its rows left; reset its sums and count."""
    for node in level_nodes:
        gradient = node_sums[node, 0]
        hessian = node_sums[node, 1]
        best_gain = gradient * gradient / (hessian + ridge_penalty) * np.float32(1.0001) + _MIN_GAIN
        threshold = np.float32(np.inf)
        best_gradient = best_hessian = np.float32(0)
        for k in range(np.uint64(len(blocks))):
            right_gradient = load(right_sums, (node, k, 0))
            right_hessian = load(right_sums, (node, k, 1))
            left_gradient = gradient - right_gradient
            gain = right_gradient * right_gradient / (right_hessian + ridge_penalty)
            gain += left_gradient * left_gradient / (hessian - right_hessian + ridge_penalty)
            max_gain = reduce_max(gain)
            if max_gain > best_gain and counts[node] > 1:
                best_gain = max_gain
                lane = np.uint64(count_trailing_zeros(~pack_greater_lanes(max_gain, gain)))
                features[node] = blocks[k] * LANE_COUNT + np.uint32(lane)
                threshold = candidates[node, k, lane]
                best_gradient = right_sums[node, k, 0, lane]
                best_hessian = right_sums[node, k, 1, lane]
            store(right_sums, (node, k, 0), 0.0)
            store(right_sums, (node, k, 1), 0.0)
        counts[node] = 0
        thresholds[node] = threshold
        left = node + node
        node_sums[left, 0] = gradient - best_gradient
        node_sums[left, 1] = hessian - best_hessian
        node_sums[left + np.uint64(1), 0] = best_gradient
        node_sums[left + np.uint64(1), 1] = best_hessian


@kernel
def find_leaves(
    rows: np.ndarray, features: np.ndarray, thresholds: np.ndarray, leaves: np.ndarray
) -> None:
    """Write each float32 row's last node in one tree, its leaf plus the leaf count, to `leaves`."""
    n_leaves = len(features)
    for start in range(0, len(rows), TRAVERSAL_BATCH_SIZE):
        stop = start + TRAVERSAL_BATCH_SIZE
        row_indices = range(np.uint64(start), np.uint64(stop if stop < len(rows) else len(rows)))
        root_feature = features[1]
        root_threshold = thresholds[1]
        for i in row_indices:
            leaves[i] = 2 + (rows[i, root_feature] > root_threshold)
        level_size = 2
        while level_size < n_leaves:
            for i in row_indices:
                row_node = leaves[i]
                leaves[i] = 2 * row_node + (rows[i, features[row_node]] > thresholds[row_node])
            level_size *= 2


@kernel
def add_leaf_values(values: np.ndarray, leaves: np.ndarray, scores: np.ndarray) -> None:
    """Add one tree's (leaves, outputs) `values` to the (rows, outputs) `scores`."""
    first_node = np.uint64(len(values))
    if scores.shape[1] == 1:  # Avoids the overhead of a one-iteration inner loop.
        for i in range(np.uint64(len(scores))):
            scores[i, 0] += values[leaves[i] - first_node, 0]
        return
    for i in range(np.uint64(len(scores))):
        for output in range(np.uint64(scores.shape[1])):
            scores[i, output] += values[leaves[i] - first_node, output]


@compact_kernel
def add_tree_predictions(
    rows: np.ndarray, trees: TreeArrays, leaves: np.ndarray, scores: np.ndarray
) -> None:
    """Add the predictions of all `trees` to `scores`, in batches of `len(leaves)` rows."""
    for start in range(0, len(rows), len(leaves)):
        batch_rows = rows[start : start + len(leaves)]
        batch_scores = scores[start : start + len(leaves)]
        for tree in range(len(trees.values)):
            find_leaves(batch_rows, trees.features[tree], trees.thresholds[tree], leaves)
            add_leaf_values(trees.values[tree], leaves, batch_scores)
