"""Kernels of one boosting round: sample rows, grow a tree, and set its leaf values."""

import numpy as np

from skmbm._runtime.jit import compact_kernel, kernel
from skmbm.prediction.learners.trees import (
    SplitWorkspace,
    TreeArrays,
    add_leaf_values,
    find_leaves,
    grow_tree,
)


@compact_kernel
def run_boosting_round(
    padded_rows: np.ndarray,
    rows: np.ndarray,
    split_derivatives: np.ndarray,
    derivatives: np.ndarray,
    sampling_rates: np.ndarray,
    candidate_blocks: np.ndarray,
    random_bits: np.ndarray,
    fallback_thresholds: np.ndarray,
    ridge_penalty: np.float32,
    learning_rate: np.float32,
    workspace: SplitWorkspace,
    leaf_sums: np.ndarray,
    trees: TreeArrays,
    scores: np.ndarray,
) -> None:
    """Grow one tree per fold model, and add its predictions to `scores`.

    Parameters
    ----------
    padded_rows, rows : float32 arrays of shape (rows, blocks, lanes) and (rows, features)
        Two views of the features.
    split_derivatives : float32 array of shape (2, fold models, rows)
        The negative gradient and the Hessian used to select splits.
    derivatives : float32 array of shape (2, fold models, rows, outputs)
        The negative gradient and the Hessian used for the leaf values.
    sampling_rates : float32 array of shape (fold models, rows)
        From `compute_sampling_rates`.
    candidate_blocks : uint32 array of shape (fold models, depth, candidate blocks)
    random_bits, fallback_thresholds, ridge_penalty, workspace
        See `grow_tree`. `random_bits` must differ between rounds.
    learning_rate : float32
        Multiplies the Newton step of each leaf.
    leaf_sums : float32 array of shape (2, leaves, outputs)
        Scratch buffer, which is zero before and after the call.
    trees : TreeArrays
    scores : float32 array of shape (fold models, rows, outputs)
    """
    for model_index in range(np.uint64(len(scores))):
        features = trees.features[model_index]
        thresholds = trees.thresholds[model_index]
        n_sampled = sample_rows(
            split_derivatives,
            sampling_rates,
            random_bits,
            model_index,
            workspace.sampled_rows,
            workspace.derivatives,
        )
        grow_tree(
            padded_rows,
            n_sampled,
            candidate_blocks[model_index],
            random_bits,
            fallback_thresholds,
            ridge_penalty,
            workspace,
            features,
            thresholds,
        )
        find_leaves(rows, features, thresholds, workspace.nodes)
        values = trees.values[model_index]
        _set_leaf_values(
            derivatives[0, model_index],
            derivatives[1, model_index],
            workspace.nodes,
            ridge_penalty,
            learning_rate,
            leaf_sums,
            values,
        )
        add_leaf_values(values, workspace.nodes, scores[model_index])


def compute_sampling_rates(split_derivatives: np.ndarray, sample_size: float) -> np.ndarray:
    """Return (fold models, rows) rates that sum to `sample_size`, larger for a large gradient.

    Every tree thus includes the rare labels and large targets of a long table.
    """
    rates, squared_hessians = squares = np.square(split_derivatives)
    gradient_sums, hessian_sums = squares.sum(axis=2, keepdims=True) + 1e-30
    squared_hessians *= gradient_sums / hessian_sums
    rates += squared_hessians
    np.sqrt(rates, out=rates)
    rates *= sample_size / (rates.sum(axis=1, keepdims=True) + 1e-30)
    return np.asarray(rates)


@kernel
def sample_rows(
    split_derivatives: np.ndarray,
    sampling_rates: np.ndarray,
    random_bits: np.ndarray,
    model_index: int,
    sampled_rows: np.ndarray,
    derivatives: np.ndarray,
) -> np.uint64:
    """Write shuffled `sampled_rows` and their weighted `derivatives`; return the row count.

    A row's weight is the inverse of its probability, so sums are unbiased.
    """
    count = np.uint64(0)
    mask = np.uint64(len(random_bits) - 1)
    salt = np.uint64(random_bits[model_index] | 1)
    for i in range(np.uint64(sampling_rates.shape[1])):
        sampled_rows[count] = i  # Branchless: overwritten unless the row is selected.
        random_value = np.uint32(
            random_bits[i & mask] * salt + random_bits[i >> np.uint64(12) & mask]
        )
        count += np.uint64(
            np.float32(random_value) * np.float32(2.0**-32) < sampling_rates[model_index, i]
        )
    for i in range(count):
        swap_index = i + (np.uint64(random_bits[(i + salt) & mask]) * (count - i) >> np.uint64(32))
        row = sampled_rows[swap_index]
        sampled_rows[swap_index] = sampled_rows[i]
        sampled_rows[i] = row
        rate = sampling_rates[model_index, row]
        weight = np.float32(1) / rate if rate < 1 else np.float32(1)
        derivatives[i, 0] = split_derivatives[0, model_index, row] * weight
        derivatives[i, 1] = split_derivatives[1, model_index, row] * weight
    return count


@kernel
def _set_leaf_values(
    gradients: np.ndarray,
    hessians: np.ndarray,
    leaves: np.ndarray,
    ridge_penalty: np.float32,
    learning_rate: np.float32,
    leaf_sums: np.ndarray,
    values: np.ndarray,
) -> None:
    """Set each leaf to `learning_rate` times the Newton step of all its rows."""
    n_leaves = np.uint64(len(values))
    n_outputs = np.uint64(values.shape[1])
    if n_outputs == 1:  # Avoids the overhead of a one-iteration inner loop.
        for i in range(np.uint64(len(gradients))):
            row_leaf = leaves[i] - n_leaves
            leaf_sums[0, row_leaf, 0] += gradients[i, 0]
            leaf_sums[1, row_leaf, 0] += hessians[i, 0]
    else:
        for i in range(np.uint64(len(gradients))):
            row_leaf = leaves[i] - n_leaves
            for k in range(n_outputs):
                leaf_sums[0, row_leaf, k] += gradients[i, k]
                leaf_sums[1, row_leaf, k] += hessians[i, k]
    for leaf in range(n_leaves):
        for output in range(n_outputs):
            hessian = leaf_sums[1, leaf, output] + ridge_penalty
            values[leaf, output] = learning_rate * leaf_sums[0, leaf, output] / hessian
            leaf_sums[0, leaf, output] = leaf_sums[1, leaf, output] = 0
