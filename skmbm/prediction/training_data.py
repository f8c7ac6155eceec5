"""The training data of one target, preprocessed for its ensemble."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import split_row_batches
from skmbm._runtime.random import derive_seeds, generate_seeds
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.blanket.table_model import TableModel
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.prediction import defaults
from skmbm.prediction.completion import sample_missing_inputs
from skmbm.prediction.fold_keys import DeclaredKeys, FoldKey, select_fold_keys
from skmbm.prediction.informative_missingness import detect_informative_missingness
from skmbm.prediction.learners.base import LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.loss import Loss
from skmbm.prediction.novel_rows import KnownEntities, TrainingPeriod
from skmbm.prediction.preprocessing import CalendarInputs, FeaturePreprocessor
from skmbm.table import Column
from skmbm.table.duplicates import find_duplicate_groups
from skmbm.table.holdout import assign_folds, sample_validation_mask
from skmbm.table.sampling import sample_rows

_MAX_SAMPLED_MISSING_RATE = 0.8  # Above it, draws are uninformative and slow nearly every row.
# Above it, a missing value is one more label, like an unseen one.
_MAX_SAMPLED_CATEGORY_COUNT = 100
_KURTOSIS_THRESHOLD = 5.0  # Above it, the effective row count is reduced.


class NovelTrainingData(NamedTuple):
    """A target's training rows, in the folds of one key and without its identifiers."""

    key: FoldKey
    domain: TrainingPeriod | KnownEntities
    key_values: np.ndarray  # (rows, key columns) standardized
    preprocessor: FeaturePreprocessor
    dataset: LearnerDataset


class TargetTrainingData(NamedTuple):
    """One target's training data, with no reference to the full table."""

    column: int  # index in the blanket model
    inputs: np.ndarray
    is_informative: np.ndarray  # (columns,) whether missingness is informative about the target
    passthrough_missing_mask: np.ndarray  # (columns,) whether the ensemble receives NaN
    holdout_row_mask: np.ndarray  # (blanket rows,) target excluded from the holdout model
    validation_mask: np.ndarray  # (blanket rows, columns) cells also excluded, masked in validation
    preprocessor: FeaturePreprocessor
    dataset: LearnerDataset
    weights: np.ndarray  # of the distinct rows, which come first in `dataset`
    n_rows: int  # rows with an observed target; `dataset` may be a subsample
    novel_sets: list[NovelTrainingData]

    @classmethod
    def from_table_model(
        cls,
        table_model: TableModel,
        inputs: np.ndarray,
        column: int,
        lower_bound: float,
        X: np.ndarray,
        weights: np.ndarray,
        columns: Sequence[Column],
        declared_keys: DeclaredKeys,
    ) -> TargetTrainingData:
        """Build the training data from the encoded `X`, to which `table_model` was fitted."""
        blanket = table_model.blanket
        seed = table_model.blanket.config.seed
        loss = Loss(int(blanket.layout.n_labels[column]), lower_bound)
        observed_mask = ~np.isnan(blanket.X_train[:, column])
        duplicate_group_ids = find_duplicate_groups(blanket.X_train)
        holdout_row_mask = assign_folds(blanket.X_train, seed, duplicate_group_ids) == 0
        is_informative, passthrough_missing_mask = _classify_missingness(blanket, inputs, column)
        validation_mask = (
            sample_validation_mask(
                blanket.X_train, blanket.config.targets, seed, duplicate_group_ids
            )
            & ~passthrough_missing_mask
        )

        row_indices, y_true, weights, n_rows = _select_training_rows(
            table_model, column, loss, X, weights
        )
        n_effective = _compute_effective_row_count(y_true, weights)
        n_fold_models = defaults.choose_fold_model_count(n_effective, y_true.size)
        n_folds = defaults.choose_fold_count(n_effective)
        folds = _assign_folds(
            X,
            duplicate_group_ids,
            row_indices,
            table_model.source_row_indices[holdout_row_mask],
            n_folds,
            seed,
        )
        is_incomplete = np.isnan(X)[
            :, table_model.active_columns[inputs[~passthrough_missing_mask[inputs]]]
        ].any(axis=1)[row_indices]
        keys = select_fold_keys(
            X if len(row_indices) == len(X) else X[row_indices],
            columns,
            table_model.active_columns[inputs],
            y_true,
            declared_keys,
        )
        draw_weights, row_indices, y_true, folds = _repeat_incomplete_rows(
            is_incomplete, weights, row_indices, y_true, folds
        )
        calendar = CalendarInputs.fit(table_model.rows, columns, table_model.standardizer)
        input_sets = [inputs, *(_drop_identifier(table_model, inputs, key) for key in keys)]
        preprocessors = [
            FeaturePreprocessor.fit(
                blanket.X_train[observed_mask],
                blanket.layout,
                input_set,
                passthrough_missing_mask,
                calendar,
                _find_ratio_origins(table_model, passthrough_missing_mask, keys),
            )
            for input_set in input_sets
        ]
        feature_sets = _build_features(
            table_model, preprocessors, inputs, passthrough_missing_mask, X, row_indices
        )
        dataset = LearnerDataset(feature_sets[0], y_true, draw_weights, folds, n_fold_models, loss)
        novel_sets = [
            _build_novel_set(
                table_model, key, preprocessor, dataset._replace(inputs=features), X, row_indices
            )
            for key, preprocessor, features in zip(
                keys, preprocessors[1:], feature_sets[1:], strict=True
            )
        ]
        return cls(
            column,
            inputs,
            is_informative,
            passthrough_missing_mask,
            holdout_row_mask & observed_mask,
            validation_mask,
            preprocessors[0],
            dataset,
            weights,
            n_rows,
            novel_sets,
        )


def _drop_identifier(table_model: TableModel, inputs: np.ndarray, key: FoldKey) -> np.ndarray:
    """Return `inputs` without the column of `key`, if it is an identifier and others remain."""
    if not key.is_identifier or len(inputs) == 1:
        return inputs
    return inputs[table_model.active_columns[inputs] != key.columns[0]]


def _find_ratio_origins(
    table_model: TableModel, passthrough_missing_mask: np.ndarray, keys: list[FoldKey]
) -> dict[int, float]:
    """Return the standardized 0 of the complete numeric columns, except a time or an id."""
    scaling = table_model.scaling
    origins = (-scaling.means / scaling.scales)[table_model.active_columns]
    key_columns = [key.columns[0] for key in keys if key.is_identifier]
    is_candidate = table_model.blanket.layout.numeric_mask & ~passthrough_missing_mask
    is_candidate &= ~np.isin(table_model.active_columns, key_columns)
    return {j: origins[j] for j in np.flatnonzero(is_candidate).tolist()}


def _build_novel_set(
    table_model: TableModel,
    key: FoldKey,
    preprocessor: FeaturePreprocessor,
    dataset: LearnerDataset,
    X: np.ndarray,
    row_indices: np.ndarray,
) -> NovelTrainingData:
    """Assign the rows of `dataset`, which are `X[row_indices]`, to the folds of `key`."""
    scaling = table_model.scaling
    key_columns = np.array(key.columns)
    # Not `transform_training_rows`, which masks values outside the range of a tall table's sample.
    values = (X[:, key_columns] - scaling.means[key_columns]) / scaling.scales[key_columns]
    for column_values, j in zip(values.T, key.columns, strict=True):
        if j in scaling.label_ranks:
            is_observed = ~np.isnan(column_values)
            codes = column_values[is_observed].astype(np.intp)
            column_values[is_observed] = scaling.label_ranks[j][codes]
    distinct_rows, repeats = np.unique(row_indices, return_inverse=True)
    folds = key.assign_folds(values[distinct_rows], table_model.blanket.config.seed)[repeats]
    values = values[row_indices]
    active_indices = table_model.active_columns.searchsorted(key_columns)
    domain = (
        TrainingPeriod(int(active_indices[0]), np.nanmin(values), np.nanmax(values), 1.0)
        if key.is_time
        else KnownEntities.from_keys(active_indices, values)
    )
    n_fold_models = min(dataset.n_fold_models, int(folds.max()) + 1)
    dataset = dataset._replace(folds=folds, n_fold_models=n_fold_models)
    return NovelTrainingData(key, domain, values, preprocessor, dataset)


def _classify_missingness(
    blanket: BlanketModel, inputs: np.ndarray, column: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return column masks of informative missingness and of passthrough missing values."""
    observed_mask = ~np.isnan(blanket.X_train[:, column])
    n_labels = blanket.layout.n_labels
    X = blanket.X_train[observed_mask]
    weights = scale_to_effective_sample_size(blanket.weights[observed_mask])
    missing_mask = np.isnan(X[:, inputs])
    is_informative, passthrough_missing_mask = np.zeros((2, X.shape[1]), bool)
    is_informative[inputs] = detect_informative_missingness(
        missing_mask, X[:, column], n_labels[column], weights
    )
    passthrough_missing_mask[inputs] = (missing_mask.mean(axis=0) > _MAX_SAMPLED_MISSING_RATE) | (
        n_labels[inputs] > _MAX_SAMPLED_CATEGORY_COUNT
    )
    return is_informative, passthrough_missing_mask | is_informative


def _select_training_rows(
    table_model: TableModel, column: int, loss: Loss, X: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return training row indices, targets, weights, and the count of observed targets."""
    y = np.empty((len(X), 1))
    for batch in split_row_batches(*X.shape):
        y[batch, 0] = table_model.standardizer.transform_training_rows(X[batch])[:, column]
    observed_weights = np.where(np.isnan(y[:, 0]), 0, weights)
    max_rows = defaults.choose_max_training_rows(loss.n_outputs)
    row_indices, sample_weight = sample_rows(
        y, np.array([loss.n_labels]), max_rows, table_model.blanket.config.seed, observed_weights
    )
    return (
        row_indices,
        loss.encode_targets(y[row_indices, 0]),
        scale_to_effective_sample_size(sample_weight).astype(np.float32),
        int((observed_weights > 0).sum()),
    )


def _build_features(
    table_model: TableModel,
    preprocessors: list[FeaturePreprocessor],
    inputs: np.ndarray,
    passthrough_missing_mask: np.ndarray,
    X: np.ndarray,
    row_indices: np.ndarray,
) -> list[LearnerFeatures]:
    """Preprocess `X[row_indices]`, with independent draws for each repeated index."""
    results = [preprocessor.allocate_features(len(row_indices)) for preprocessor in preprocessors]
    root_seed = generate_seeds(1, table_model.blanket.config.seed)
    for batch in split_row_batches(len(row_indices), X.shape[1]):
        X_batch = table_model.standardizer.transform_training_rows(X[row_indices[batch]])
        sample_missing_inputs(
            table_model.blanket,
            X_batch,
            inputs,
            passthrough_missing_mask,
            derive_seeds(root_seed, np.arange(batch.start, batch.stop)),
        )
        for result, preprocessor in zip(results, preprocessors, strict=True):
            for output, batch_output in zip(result, preprocessor.transform(X_batch), strict=True):
                output[batch] = batch_output
    return results


def _repeat_incomplete_rows(
    is_incomplete: np.ndarray, weights: np.ndarray, *fields: np.ndarray
) -> list[np.ndarray]:
    """List all rows, then repeats of the incomplete ones, which split the row's weight."""
    n_draws = defaults.choose_training_draw_count(len(is_incomplete))
    order = np.r_[
        np.arange(len(is_incomplete)), np.tile(np.flatnonzero(is_incomplete), n_draws - 1)
    ]
    return [
        field[order] for field in (np.where(is_incomplete, weights / n_draws, weights), *fields)
    ]


def _compute_effective_row_count(y_true: np.ndarray, weights: np.ndarray) -> float:
    """Discount the row count by the kurtosis, about 1 / frequency for a rare label."""
    squares = (y_true - weights @ y_true / weights.sum()) ** 2
    kurtoses = weights @ squares**2 * weights.sum() / ((weights @ squares) ** 2 + 1e-20)
    return float(weights.sum() / max(kurtoses.mean() / _KURTOSIS_THRESHOLD, 1))


def _assign_folds(
    X: np.ndarray,
    duplicate_group_ids: np.ndarray,
    row_indices: np.ndarray,
    holdout_rows: np.ndarray,
    n_folds: int,
    seed: int,
) -> np.ndarray:
    """Return folds of `row_indices`. Duplicates share a fold; `holdout_rows` are in fold 0."""
    is_subsample = len(duplicate_group_ids) < len(X)
    groups = find_duplicate_groups(X) if is_subsample else duplicate_group_ids
    keys = np.random.default_rng(seed).random(len(groups))
    keys[groups[holdout_rows]] = -1
    keys = keys[groups[row_indices]]
    fold_boundaries = np.quantile(keys, np.arange(1, n_folds) / n_folds, method="lower")
    return fold_boundaries.searchsorted(keys).astype(np.int16)
