"""Cross-fitted target encoding: a row's features exclude that row's target."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from skmbm._runtime.parallel import split_row_batches
from skmbm._runtime.simd import LANE_COUNT
from skmbm.prediction import defaults
from skmbm.prediction.learners.additive import AdditiveModel
from skmbm.prediction.learners.base import LearnerDataset, LearnerFeatures

_MAX_DIRECTION_COUNT = 4  # In the output space of a multiclass target.
_PRIOR_ROW_COUNT = 5.0  # Pseudo-count that shrinks a label's mean.
# A label with this many rows has the same encoding in every fold. One row's target leaks little
# into it, whereas trees could identify the folds from differing encodings and infer each fold's
# targets.
_MIN_FREQUENT_LABEL_COUNT = 100
_MIN_EFFECT_STD = 0.03  # In target stds. Smaller effects of a numeric column's values are noise.


class TargetEncoder(NamedTuple):
    """Appends each code's effect, each label's mean and its log count to the features."""

    lookup_table: np.ndarray  # (codes, statistics)
    columns: np.ndarray  # coded column of each appended feature
    statistic_indices: np.ndarray  # statistic of each appended feature
    centers: np.ndarray
    scales: np.ndarray
    feature_order: np.ndarray  # of all features, with repeats that pad to the SIMD width

    def transform(self, inputs: LearnerFeatures) -> LearnerFeatures:
        """Return `inputs` with the encoded features appended to its values."""
        appended = self.lookup_table[inputs.codes[:, self.columns], self.statistic_indices]
        features = np.hstack([inputs.values, (appended - self.centers) / self.scales])
        return inputs._replace(values=features.take(self.feature_order, axis=1))


class CrossFittedEncoding(NamedTuple):
    """The final encoder, one encoder per excluded fold, and each learner's features."""

    final_encoder: TargetEncoder
    fold_encoders: tuple[TargetEncoder, ...]
    n_tree_features: int  # leading features: all except effects of numeric values
    mlp_feature_indices: np.ndarray  # all features except the counts
    mean_feature_indices: np.ndarray  # the label means
    mean_feature_columns: np.ndarray  # coded column of each label mean

    def transform_out_of_fold(self, dataset: LearnerDataset) -> LearnerDataset:
        """Encode each row of `dataset` with the encoder fitted without its fold."""
        inputs = dataset.inputs
        folds = dataset.folds % defaults.ENCODING_FOLD_COUNT
        values = np.empty((len(folds), len(self.final_encoder.feature_order)), np.float32)
        for fold, fold_encoder in enumerate(self.fold_encoders):
            fold_rows = np.flatnonzero(folds == fold)
            for batch in split_row_batches(len(fold_rows), values.shape[1]):
                rows = fold_rows[batch]
                values[rows] = fold_encoder.transform(inputs.take_rows(rows)).values
        return dataset._replace(inputs=inputs._replace(values=values))


def fit_target_encoding(
    dataset: LearnerDataset, models: list[AdditiveModel], n_categorical: int, n_codes: int
) -> CrossFittedEncoding:
    """Fit encoders on all rows and without each fold, given the matching additive `models`.

    The first `n_categorical` coded columns hold labels; the others hold repeated values
    of numeric columns.
    """
    tables = _build_lookup_tables(dataset, models, n_codes)
    n_numeric = dataset.inputs.values.shape[1]
    rank = tables[0].shape[1] // 2
    codes = dataset.inputs.codes
    columns, statistic_indices = np.indices((codes.shape[1], 2 * rank + 1)).reshape(2, -1)
    stride = len(codes) // defaults.SUMMARY_ROW_COUNT + 1
    sampled_features = tables[0][codes[::stride, columns], statistic_indices]
    std = sampled_features.std(axis=0)
    keep_mask = (columns < n_categorical) | ((statistic_indices < rank) & (std > _MIN_EFFECT_STD))
    columns = columns[keep_mask]
    statistic_indices = statistic_indices[keep_mask]
    # Trees can separate numeric values by splits, and are less accurate with their effects as
    # features.
    n_tree_features = n_numeric + int(np.sum(columns < n_categorical))
    tree_features = _pad_to_simd_width(0, n_tree_features)
    other_features = _pad_to_simd_width(n_tree_features, n_numeric + len(columns))
    common_fields = (
        columns,
        statistic_indices,
        sampled_features.mean(axis=0)[keep_mask],
        std[keep_mask] + _MIN_EFFECT_STD,
        np.r_[tree_features, other_features],
    )
    final_encoder, *fold_encoders = (TargetEncoder(table, *common_fields) for table in tables)
    feature_indices = np.unique(final_encoder.feature_order, return_index=True)[1]
    mlp_feature_indices = feature_indices[
        np.r_[np.ones(n_numeric, bool), statistic_indices < 2 * rank]
    ]
    mean_indices = np.flatnonzero((rank <= statistic_indices) & (statistic_indices < 2 * rank))
    return CrossFittedEncoding(
        final_encoder,
        tuple(fold_encoders),
        len(tree_features),
        mlp_feature_indices,
        n_numeric + mean_indices,
        columns[mean_indices],
    )


def _pad_to_simd_width(start: int, stop: int) -> np.ndarray:
    """Repeat `range(start, stop)` to a multiple of the SIMD width.

    The repeated features give the trees more candidate thresholds.
    """
    return np.resize(np.arange(start, stop), -(-(stop - start) // LANE_COUNT) * LANE_COUNT)


def _build_lookup_tables(
    dataset: LearnerDataset, models: list[AdditiveModel], n_codes: int
) -> list[np.ndarray]:
    """Return each code's effects, means and log count: for all rows, then per fold."""
    weights = dataset.weights
    folds = dataset.folds % defaults.ENCODING_FOLD_COUNT
    y_centered = dataset.y_true - np.average(dataset.y_true, 0, weights).astype(np.float32)
    y_centered /= (target_std := np.sqrt(np.average(y_centered**2, 0, weights).sum()) + 1e-9)
    total_counts, all_means = _compute_code_statistics(
        dataset.inputs.codes, y_centered, weights, n_codes
    )
    directions = _compute_principal_directions(all_means * np.sqrt(total_counts))
    tables = list[np.ndarray]()
    for fold, model in enumerate(models, -1):
        fold_weights = weights * (folds != fold)
        counts, means = _compute_code_statistics(
            dataset.inputs.codes, y_centered, fold_weights, n_codes
        )
        log_counts = np.log1p(counts * weights.sum() / (fold_weights.sum() + 1e-30))
        table = np.hstack(
            [model.effects @ directions / target_std, means @ directions, log_counts], dtype="f4"
        )
        # A fold of whole groups or of a block of time can hold all rows of a label.
        is_frequent = (total_counts >= _MIN_FREQUENT_LABEL_COUNT) & (counts > total_counts / 2)
        tables.append(np.where(is_frequent, tables[0], table) if tables else table)
    return tables


def _compute_code_statistics(
    codes: np.ndarray, y_centered: np.ndarray, weights: np.ndarray, n_codes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each code's weight, of shape (codes, 1), and its shrunken mean of each output."""
    n_rows, n_columns = codes.shape
    starts = np.arange(n_rows + 1) * n_columns
    membership = sparse.csc_array(
        (weights.repeat(n_columns), codes.ravel(), starts), (n_codes, n_rows)
    )
    counts = membership @ np.ones((n_rows, 1))
    return counts, membership @ y_centered / (counts + _PRIOR_ROW_COUNT)


def _compute_principal_directions(profiles: np.ndarray) -> np.ndarray:
    """Return the (outputs, directions) principal axes of (codes, outputs) `profiles`."""
    n_outputs = profiles.shape[1]
    rank = min(max(n_outputs - 1, 1), _MAX_DIRECTION_COUNT)
    return np.linalg.eigh(profiles.T @ profiles)[1][:, : -rank - 1 : -1]
