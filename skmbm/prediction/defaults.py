"""The predictors' size-dependent hyperparameters, each with its rationale.

They set the amount of computation, and none changes the type of prediction.
"""

import numpy as np

ENCODING_FOLD_COUNT = 5  # A training row is encoded from the other four folds.
NOISE_FOLD_COUNT = 3  # Fold models of the noise model.
SUMMARY_ROW_COUNT = 2**14  # Enough rows for the moments or the quantiles of a feature.
STRATIFIED_LEVEL_COUNT = 3  # See `choose_draw_counts`.
_MAX_OUTPUT_CELL_COUNT = 2**24  # Rows times classes in one array of scores.
_MAX_LEAF_VALUE_COUNT = 2_000_000  # Summed over the leaves of all trees.
_MAX_BAGGED_CELL_COUNT = 1_500_000  # Rows times outputs, summed over all fold models.


def choose_max_training_rows(n_outputs: int) -> int:
    """Return the maximum training row count: millions, unless `n_outputs` is large."""
    return _MAX_OUTPUT_CELL_COUNT // n_outputs


def choose_fold_count(n_effective: float) -> int:
    """Return the number of folds; a few thousand rows suffice to validate a model.

    `n_effective` is the row count, discounted for rare labels or rare large values.
    """
    return max(ENCODING_FOLD_COUNT, int(n_effective / (1000 + n_effective / 100)))


def choose_fold_model_count(n_effective: float, n_cells: int) -> int:
    """Return the number of fold models; with more rows, bagging gains less and costs more."""
    return int(
        np.clip(
            min(40_000 / n_effective + 0.5, _MAX_BAGGED_CELL_COUNT / n_cells),
            1,
            ENCODING_FOLD_COUNT,
        )
    )


def choose_training_draw_count(n_rows: int) -> int:
    """Return the draws per incomplete training row; small tables would overfit one draw."""
    return int(np.clip(4000 // n_rows, 1, 4))


def choose_loss_thresholds(n_chains: int) -> np.ndarray:
    """Return the losses of constant fills above which a row gets each stratified level.

    The first, 1% by default, is about the error that `n_chains` draws of a major input leave.
    """
    return 8.0 ** np.arange(STRATIFIED_LEVEL_COUNT) / (3 * n_chains)


def choose_draw_counts(n_chains: int, level: int) -> tuple[int, int]:
    """Return a row's number of draws, and how many of them the ensemble evaluates.

    Level 0 has constant fills. At a stratified level one missing input matters, so one draw per
    stratum of its values leaves little Monte Carlo error. Above these, all draws are evaluated.
    """
    if level > STRATIFIED_LEVEL_COUNT:
        return n_chains, n_chains
    n_draws = min(level * max(n_chains // 4, 8), n_chains)
    return n_draws, max(min(level * max(n_chains // 16, 2), n_draws), 1)


def choose_subsample_size(n_columns: int) -> int:
    """Return the maximum row count for kriging and splines, whose cost per row is highest."""
    return int(np.clip(1_000_000 // n_columns, 5000, 30_000))


def choose_validation_size(n_outputs: int) -> int:
    """Return the maximum holdout row count for the stacker, which has few parameters."""
    return int(np.clip(1_000_000 // n_outputs, 2000, 50_000))


def choose_knot_count(n_numeric: int) -> int:
    """Return the knots per numeric feature; the additive fit is cubic in their total."""
    return int(np.clip(200 // max(n_numeric, 1), 0, 6))


def choose_tree_depth(n_rows: float, n_labels: int) -> int:
    """Return the tree depth, which increases with `n_rows`.

    Classification trees are shallower: a label carries little information, and each
    leaf stores one value per class.
    """
    max_depth = 8 if not n_labels else 5 + (2 < n_labels <= 64) + (n_rows > 50_000)
    return int(np.clip(np.log2(n_rows) - 4, 2, max_depth))


def choose_candidate_block_count(n_blocks: int) -> int:
    """Return how many blocks of 16 thresholds a node evaluates: all, or half of many."""
    return int(max(2, min(n_blocks, np.clip(n_blocks // 2, 8, 16))))


def choose_split_sample_size(n_rows: int) -> float:
    """Return the approximate row count for split search. Leaf values use all rows."""
    return float(min(0.35 * n_rows + 10, 2000 + n_rows / 40))


def choose_max_boosting_rounds(n_rows: int, n_values: int) -> int:
    """Return the maximum tree count per fold model, given `n_values` leaf values per round.

    It bounds the prediction time and, with many classes, the model size.
    """
    return int(
        np.clip(min(_MAX_LEAF_VALUE_COUNT // n_values, max(1_000_000 // n_rows, 400)), 40, 800)
    )


def choose_mlp_schedule(n_rows: float, n_labels: int) -> tuple[int, int]:
    """Return the step count and batch size; the epoch count decreases with `n_rows`.

    A label carries less information than a number, so it takes more steps.
    """
    step_count = (120 + 4 * np.sqrt(n_rows)) * (1.4 if n_labels else 1)
    return int(min(step_count, 6000)), int(np.clip(2 * np.sqrt(n_rows), 32, 512))


def choose_metric_schedule(n_rows: int) -> tuple[int, int]:
    """Return the step count and batch size for the kriging metric; a step has cubic cost."""
    return int(np.clip(np.sqrt(n_rows) / 2, 20, 70)), min(n_rows, 192 + n_rows // 100, 400)


def choose_patch_shape(n_rows: int) -> tuple[int, int]:
    """Return the number and size of kriging patches, which overlap to limit edge effects."""
    patch_size = min(n_rows, 800)
    return (1 if patch_size == n_rows else int(np.ceil(1.35 * n_rows / patch_size))), patch_size


def choose_validation_fraction(n_holdout: int, incomplete_fraction: float) -> float:
    """Return the fraction of holdout rows to validate with missing values.

    It increases with `incomplete_fraction`. Each such row takes 12 draws, and so costs
    as much as 12 complete rows.
    """
    return min(1.0, (300 + 1000 * incomplete_fraction) / n_holdout)
