"""Holdout masks and folds of the training rows, for out-of-sample validation."""

import numpy as np

from skmbm._runtime.random import derive_seeds, draw_uniforms, generate_seeds
from skmbm.table.duplicates import find_duplicate_groups

FOLD_COUNT = 5
HOLDOUT_FRACTION = 0.1  # Of a column's cells. Holding out more would degrade the fit.
MIN_TRAINING_CELL_COUNT = 3  # Per column, after the holdout.
_MAX_HOLDOUT_COUNT_PER_COLUMN = 1000
_MAX_FOLD_ROW_COUNT = 800
_MAX_ROW_MISSING_RATE = 0.05
_INPUT_HOLDOUT_RATE = 0.15


def compute_holdout_fractions(observed_mask: np.ndarray, max_cell_count: int) -> np.ndarray:
    """Return the fraction of each column to hold out, for `max_cell_count` cells on average."""
    return np.minimum(HOLDOUT_FRACTION, max_cell_count / np.maximum(observed_mask.sum(axis=0), 1))


def sample_holdout_mask(
    X: np.ndarray,
    seed: int,
    duplicate_group_ids: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask of observed values to hold out. Duplicates get the same, to avoid leakage.

    `duplicate_group_ids` is the result of `find_duplicate_groups`. A row's holdout
    probability is proportional to `weights` (of mean 1), so held-out values need no weight.
    """
    observed_mask = ~np.isnan(X)
    group_ids = find_duplicate_groups(X) if duplicate_group_ids is None else duplicate_group_ids
    holdout_fractions = compute_holdout_fractions(observed_mask, _MAX_HOLDOUT_COUNT_PER_COLUMN)
    random_keys = draw_uniforms(derive_seeds(generate_seeds(X.shape[1], seed), group_ids[:, None]))
    if weights is not None:
        random_keys /= np.minimum(weights, 3)[group_ids, None]
    return _exempt_sparse_columns(X, observed_mask & (random_keys < holdout_fractions))


def assign_folds(
    X: np.ndarray,
    seed: int,
    duplicate_group_ids: np.ndarray | None = None,
    n_folds: int | None = None,
) -> np.ndarray:
    """Return the fold index of each row of `X`. Duplicates get the same, to avoid leakage.

    By default `n_folds` grows with the number of rows, which bounds the size of fold 0.
    """
    group_ids = find_duplicate_groups(X) if duplicate_group_ids is None else duplicate_group_ids
    n_folds = n_folds or max(FOLD_COUNT, len(X) // _MAX_FOLD_ROW_COUNT)
    return generate_seeds(len(X), seed).argsort()[group_ids] % n_folds


def sample_validation_mask(
    X: np.ndarray,
    targets: tuple[int, ...],
    seed: int,
    duplicate_group_ids: np.ndarray | None = None,
) -> np.ndarray:
    """Return fold 0's holdout mask: `targets`, and random inputs of nearly complete rows."""
    is_validation_row = assign_folds(X, seed, duplicate_group_ids) == 0
    observed_mask = ~np.isnan(X)
    random_keys = np.random.default_rng(seed).random((is_validation_row.sum(), targets[0]))
    input_holdout_mask = (random_keys < _INPUT_HOLDOUT_RATE) | (
        random_keys == random_keys.min(axis=1, keepdims=True, initial=1)
    )
    missing_counts = (~observed_mask[is_validation_row, : targets[0]]).sum(axis=1)
    is_nearly_complete = missing_counts <= _MAX_ROW_MISSING_RATE * targets[0]
    holdout_mask = np.zeros(X.shape, bool)
    holdout_mask[is_validation_row, : targets[0]] = input_holdout_mask & is_nearly_complete[:, None]
    holdout_mask[is_validation_row, targets[0] :] = True
    return holdout_mask & observed_mask


def hold_out_targets(
    X: np.ndarray,
    holdout_mask: np.ndarray,
    targets: tuple[int, ...],
    seed: int,
    duplicate_group_ids: np.ndarray | None = None,
) -> np.ndarray:
    """Update `holdout_mask` to hold out `targets` in fold 0 only, by `sample_validation_mask`."""
    if not targets:
        return holdout_mask
    folds = assign_folds(X, seed, duplicate_group_ids)
    # A predictor needs no precise gate for its inputs, and complete rows are faster to fit.
    max_fold = max(1, _MAX_FOLD_ROW_COUNT * (folds.max() + 1) // len(X))
    holdout_mask[(folds == 0) | (folds > max_fold)] = False
    holdout_mask[:, targets] = False
    holdout_mask |= sample_validation_mask(X, targets, seed, duplicate_group_ids)
    return _exempt_sparse_columns(X, holdout_mask)


def _exempt_sparse_columns(X: np.ndarray, holdout_mask: np.ndarray) -> np.ndarray:
    """Clear `holdout_mask` in the columns of `X` that would keep too few training cells."""
    return holdout_mask & ((~np.isnan(X) & ~holdout_mask).sum(axis=0) >= MIN_TRAINING_CELL_COUNT)
