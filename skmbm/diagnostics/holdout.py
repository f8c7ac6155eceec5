"""Accuracy of a model on observed cells that are held out from its training data."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import derive_seeds, draw_uniforms, hash_row_seeds
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.blanket.table_model import TableModel
from skmbm.table.duplicates import has_few_patterns, match_training_rows
from skmbm.table.holdout import HOLDOUT_FRACTION, MIN_TRAINING_CELL_COUNT, compute_holdout_fractions

_MAX_FOLD_COUNT = 3
# Held-out cells per column: over all folds, and in one.
_TARGET_CELL_COUNT = 150
_MAX_CELL_COUNT = 300


class HoldoutFold(NamedTuple):
    """A holdout mask over the active columns, and a model fitted without those cells."""

    holdout_mask: np.ndarray
    model: TableModel


class HoldoutAccuracy(NamedTuple):
    """Metrics for each active column, NaN where no cell was held out."""

    n_hidden: np.ndarray
    error: np.ndarray
    baseline_error: np.ndarray
    coverage: np.ndarray


def create_holdout_folds(model: TableModel, X: np.ndarray, workers: Workers) -> list[HoldoutFold]:
    """Hold out cells of `X`, and the same cells of the training rows that it duplicates."""
    blanket = model.blanket
    rows = model.scaling.transform_training_rows(X).take(model.active_columns, axis=1)
    separate_duplicates = has_few_patterns(blanket.X_train)
    keys, training_keys = (
        _hash_rows(t, blanket.config.seed, separate_duplicates) for t in (rows, blanket.X_train)
    )
    if not separate_duplicates:
        training_row_indices = match_training_rows(rows, blanket.X_train)
        keys = np.where(training_row_indices < 0, keys, training_keys[training_row_indices])
    observed_mask = ~np.isnan(rows) & model.scaling.nonconstant_mask[model.active_columns]
    holdout_fractions = compute_holdout_fractions(observed_mask, _MAX_CELL_COUNT)
    n_folds = int(
        np.clip(np.ceil(_TARGET_CELL_COUNT / (HOLDOUT_FRACTION * len(rows))), 1, _MAX_FOLD_COUNT)
    )
    columns = np.arange(rows.shape[1])
    is_queried = np.isin(training_keys, keys, kind="sort")[:, None]
    query_fold_ids, training_fold_ids = (
        draw_uniforms(derive_seeds(k[:, None], columns)) // holdout_fractions
        for k in (keys, training_keys)
    )
    folds = []
    for fold in range(n_folds):
        holdout_model, exempt_columns = refit_without_cells(
            model, is_queried & (training_fold_ids == fold), workers
        )
        folds.append(
            HoldoutFold(observed_mask & (query_fold_ids == fold) & ~exempt_columns, holdout_model)
        )
    return folds


def refit_without_cells(
    model: TableModel, holdout_mask: np.ndarray, workers: Workers
) -> tuple[TableModel, np.ndarray]:
    """Refit without `holdout_mask`; also return the mask of columns too sparse to hold out."""
    blanket = model.blanket
    masked_table = np.where(holdout_mask, np.nan, blanket.X_train)
    exempt_columns = np.sum(~np.isnan(masked_table), axis=0) < MIN_TRAINING_CELL_COUNT
    masked_table[:, exempt_columns] = blanket.X_train[:, exempt_columns]
    if np.array_equal(masked_table, blanket.X_train, equal_nan=True):
        return model, exempt_columns
    keep_mask = ~np.isnan(masked_table).all(axis=1)
    fit_args = blanket.layout, blanket.weights[keep_mask], blanket.config, workers
    holdout_blanket = BlanketModel.fit(masked_table[keep_mask], *fit_args)
    return replace(model, blanket=holdout_blanket), exempt_columns


def measure_accuracy(
    folds: list[HoldoutFold], X: np.ndarray, level: float, workers: Workers
) -> HoldoutAccuracy:
    """Predict each held-out cell of `folds` from the other observed cells of its row."""
    evaluate_column = partial(_evaluate_column, folds, X, level)
    metrics = workers.map(evaluate_column, range(folds[0].holdout_mask.shape[1]), "held-out cells")
    return HoldoutAccuracy(*np.array(metrics).T)


def _evaluate_column(
    folds: list[HoldoutFold], X: np.ndarray, level: float, active_index: int
) -> list[float]:
    fold_losses = [
        _compute_cell_losses(model, X[holdout_mask[:, active_index]], active_index, level)
        for holdout_mask, model in folds
        if holdout_mask[:, active_index].any()
    ]
    if not fold_losses:
        return [0, np.nan, np.nan, np.nan]
    losses = np.hstack(fold_losses)
    error, baseline, coverage = losses.mean(axis=1)
    exponent = 1 if folds[0].model.blanket.layout.n_labels[active_index] else 0.5
    return [losses.shape[1], error**exponent, baseline**exponent, coverage]


def _compute_cell_losses(
    model: TableModel, rows: np.ndarray, active_index: int, level: float
) -> np.ndarray:
    """Return each cell's loss, the loss of the training mean or mode, and its coverage."""
    column_index = int(model.active_columns[active_index])
    training_values = model.blanket.X_train[:, active_index]
    y_true = rows[:, column_index]
    training_values = training_values[~np.isnan(training_values)]
    if model.blanket.layout.n_labels[active_index]:
        is_misclassified = (
            model.predict_proba(rows, column_index, Workers()).argmax(axis=1) != y_true
        )
        is_not_mode = (
            model.standardize_rows(rows)[:, active_index]
            != np.bincount(training_values.astype(np.intp)).argmax()
        )
        return np.array([is_misclassified, is_not_mode, np.full(len(rows), np.nan)])
    distribution = model.predict_numeric(rows, column_index)
    scaling = model.scaling
    mean = scaling.means[column_index] + scaling.scales[column_index] * training_values.mean()
    lower, upper = distribution.interval(level)
    is_covered = (lower <= y_true) & (y_true <= upper)
    return np.array([(distribution.mean() - y_true) ** 2, (mean - y_true) ** 2, is_covered])


def _hash_rows(rows: np.ndarray, seed: int, separate_duplicates: bool) -> np.ndarray:
    """Hash `rows` by value and, if `separate_duplicates`, by occurrence index."""
    keys = hash_row_seeds(rows, seed)
    order = np.argsort(keys, kind="stable")
    occurrence_indices = np.zeros(len(keys), np.int64)
    if separate_duplicates:
        occurrence_indices[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return derive_seeds(keys, occurrence_indices)
