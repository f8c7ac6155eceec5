"""Log densities of cells and rows, each from a model fitted without that row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from skmbm._runtime.parallel import Workers
from skmbm.diagnostics.holdout import refit_without_cells
from skmbm.distributions import ValueRange
from skmbm.groups.inference import GroupedInference
from skmbm.models.blanket.calendar_model import CalendarInference
from skmbm.models.blanket.table_inference import MIN_LOG_DENSITY
from skmbm.models.blanket.table_model import TableModel
from skmbm.table import Column
from skmbm.table.duplicates import MAX_DUPLICATE_COUNT, find_duplicate_groups, match_training_rows
from skmbm.table.holdout import FOLD_COUNT, assign_folds
from skmbm.table.standardization import MAX_QUERY_DISTANCE

InferenceModel = TableModel | CalendarInference | GroupedInference


def score_cells(
    inference_model: InferenceModel,
    columns: Sequence[Column],
    bounds: ValueRange,
    X: np.ndarray,
    missing_mask: np.ndarray,
    relative: bool,
    workers: Workers,
    constrain: Callable[[InferenceModel, np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return each observed cell's log density given the rest of its row, NaN elsewhere.

    `missing_mask` distinguishes missing values of the encoded `X` from labels unseen in
    training, which are also NaN. If `relative`, each density is divided by the marginal
    density of the same value. `constrain` applies rules to a model's log densities of some rows.
    """
    X_extended = X
    if isinstance(inference_model, TableModel):
        table_model = inference_model
    elif isinstance(inference_model, CalendarInference):
        table_model = inference_model.model
        X_extended = inference_model.append_calendar(X)
    else:
        table_model = inference_model.model.table_model
    is_modeled = [
        not (column.passthrough or column.is_identifier or column.is_empty) for column in columns
    ]
    scores = np.empty(X.shape)
    unseen_mask = np.isnan(X) & ~missing_mask & is_modeled
    for row_mask, holdout_model in _iter_holdout_models(table_model, X_extended, workers):
        X_fold = X_extended[row_mask]
        if isinstance(inference_model, TableModel):
            cell_scores = holdout_model.compute_log_densities(X_fold, workers)
            cell_scores = constrain(holdout_model, X_fold, cell_scores)
        elif isinstance(inference_model, CalendarInference):
            calendar_model = replace(inference_model, model=holdout_model)
            cell_scores = calendar_model.compute_log_densities(X[row_mask], workers)
            cell_scores = constrain(calendar_model, X[row_mask], cell_scores)
        else:  # A row's prediction depends on the other rows of its group.
            grouped_model = GroupedInference.from_model(
                replace(inference_model.model, table_model=holdout_model), inference_model.context
            )
            cell_scores = grouped_model.compute_log_densities(X, workers)
            cell_scores = constrain(grouped_model, X, cell_scores)[row_mask]
        if relative:
            cell_scores -= _compute_marginal_log_densities(holdout_model, X_fold)[:, : X.shape[1]]
        for j in np.flatnonzero(is_modeled).tolist():
            if columns[j].labels:
                is_unseen = unseen_mask[row_mask, j]
                cell_scores[is_unseen, j] = _score_unseen_labels(
                    holdout_model, X_fold[is_unseen], j, relative, workers
                )
            else:
                is_out_of_range = _find_out_of_range(holdout_model, bounds, X_fold, j)
                cell_scores[is_out_of_range, j] = (
                    np.fmin(cell_scores[is_out_of_range, j], 0) + MIN_LOG_DENSITY
                )
        scores[row_mask] = cell_scores
    return scores


def score_rows(cell_scores: np.ndarray, relative: bool) -> np.ndarray:
    """Return each row's log pseudo-likelihood, or its `relative` score; 0 if empty.

    The relative score is the log Bayes factor against the hypothesis that one of the
    row's cells comes from another row.
    """
    observed_mask = ~np.isnan(cell_scores)
    if not relative:
        return np.where(observed_mask, cell_scores, 0).cumsum(axis=1)[:, -1]
    log_inverse_ratio_sum = np.logaddexp.reduce(
        np.where(observed_mask, -cell_scores, -np.inf), axis=1
    )
    return np.where(
        observed_mask.any(axis=1),
        np.log(np.maximum(observed_mask.sum(axis=1), 1)) - log_inverse_ratio_sum,
        0.0,
    )


def _compute_marginal_log_densities(table_model: TableModel, X: np.ndarray) -> np.ndarray:
    """Return the marginal log density of each cell of `X`.

    A heavy-tailed component with the weight of one row is added. Otherwise an outlier's
    marginal density would be as low as its conditional one, and its relative score high.
    """
    log_densities = np.full(X.shape, np.nan)
    scaling = table_model.scaling
    empty_row = np.full((1, X.shape[1]), np.nan)
    log_row_count = np.log(len(table_model.blanket.X_train) + 1)
    for j in np.flatnonzero(scaling.nonconstant_mask).tolist():
        observed_mask = ~np.isnan(X[:, j])
        if scaling.layout.numeric_mask[j]:
            center = scaling.means[j]
            scale = scaling.scales[j]
            max_distance = MAX_QUERY_DISTANCE * scale
            values = np.clip(X[observed_mask, j], center - max_distance, center + max_distance)
            marginal = table_model.predict_numeric(empty_row, j, table_model.get_scoring_ranges(j))
            step = table_model.get_rounding_step(j)
            model_log_density = marginal.logpdf_rounded(values[:, None], step)[:, 0]
            cauchy_log_density = stats.cauchy.logpdf(values, center, scale)
            log_densities[observed_mask, j] = np.logaddexp(
                model_log_density, cauchy_log_density - log_row_count
            )
        else:
            probabilities = table_model.predict_proba(empty_row, j, Workers())[0]
            probabilities = probabilities + np.exp(-log_row_count)
            codes = X[observed_mask, j].astype(np.intp)
            log_densities[observed_mask, j] = np.log(probabilities / probabilities.sum())[codes]
    return log_densities


def _score_unseen_labels(
    table_model: TableModel, rows: np.ndarray, column_index: int, relative: bool, workers: Workers
) -> np.ndarray:
    """Score an unseen label below each row's least probable label and 1 / (n_rows + 1)."""
    if not len(rows):
        return np.empty(0)
    probabilities = table_model.predict_proba(rows, column_index, workers)
    unseen_probability = (
        np.minimum(probabilities.min(axis=1), 1 / (len(table_model.blanket.X_train) + 1)) / 2
    )
    return np.log(
        np.maximum(
            unseen_probability * (probabilities.shape[1] if relative else 1),
            np.exp(MIN_LOG_DENSITY),
        )
    )


def _find_out_of_range(
    table_model: TableModel, bounds: ValueRange, rows: np.ndarray, column_index: int
) -> np.ndarray:
    """Return the mask of `rows` outside `bounds`, or unequal to a constant column's value."""
    values = rows[:, column_index]
    if not table_model.scaling.nonconstant_mask[column_index]:
        return ~np.isnan(values) & ~np.isclose(
            values, table_model.scaling.data_min[column_index], 1e-6, 0
        )
    return table_model.find_out_of_range(rows, column_index, bounds)


def _iter_holdout_models(
    table_model: TableModel, X: np.ndarray, workers: Workers
) -> Iterator[tuple[np.ndarray, TableModel]]:
    """Yield row masks, each with a model fitted without those rows and their duplicates."""
    table = table_model.blanket.X_train
    duplicate_group_ids = find_duplicate_groups(table)
    # A large group of equal rows is a mode of the data, which every fold's model must include.
    is_mode = np.bincount(duplicate_group_ids)[duplicate_group_ids] > MAX_DUPLICATE_COUNT
    duplicate_group_ids = np.where(is_mode, np.arange(len(table)), duplicate_group_ids)
    seed = table_model.blanket.config.seed
    training_folds = assign_folds(table, seed, duplicate_group_ids, FOLD_COUNT)
    training_row_indices = match_training_rows(
        table_model.standardizer.transform_training_rows(X), table
    )
    folds = np.where(training_row_indices < 0, -1, training_folds[training_row_indices])
    for fold in np.unique(folds).tolist():
        yield (
            folds == fold,
            refit_without_cells(table_model, (training_folds == fold)[:, None], workers)[0],
        )
