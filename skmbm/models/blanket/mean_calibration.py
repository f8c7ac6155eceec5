"""Mean calibration of a table's skewed columns.

The holdout cells are too few to estimate the bias of a total, so the corrections are fitted to
leave-one-out predictions of all training cells, with the other columns as features.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm.calibration.mean import MeanCorrection, fit_mean_calibration
from skmbm.models.base import Expert, TrainingRows
from skmbm.models.defaults import choose_loo_row_count, choose_prediction_batch_size
from skmbm.models.indicators import IndicatorEncoder, fit_indicators
from skmbm.table.profile import ColumnProfile
from skmbm.table.sampling import sample_rows

_FEATURE_CLIP_LIMIT = 3.0  # In standard deviations; prevents fitting a single outlier.
# The variance that sampling error adds to the predictions of an unpredictable column, times its
# row count, and the power of the unexplained fraction by which it falls for a predictable one.
_NOISE_PARAMETER_COUNT = 20
_NOISE_DECAY_POWER = 4


@dataclass(frozen=True)
class MeanCalibration:
    """The corrections of a table's skewed columns.

    Attributes
    ----------
    indicators : IndicatorEncoder
    corrections : dict of MeanCorrection
    """

    indicators: IndicatorEncoder
    corrections: dict[int, MeanCorrection]

    def compute_shifts(
        self, rows: np.ndarray, query_mask: np.ndarray, means: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        """Return the shift of each mean in `query_mask`; all arguments are (rows, columns)."""
        shifts = np.zeros(rows.shape)
        query_columns = [
            column
            for column in np.flatnonzero(query_mask.any(axis=0)).tolist()
            if column in self.corrections
        ]
        features = _expand_and_clip(self.indicators, rows) if query_columns else rows
        for column in query_columns:
            row_indices = np.flatnonzero(query_mask[:, column])
            std = np.sqrt(np.abs(variances[row_indices, column]))
            shifts[row_indices, column] = self.corrections[column].compute_shifts(
                means[row_indices, column], std, features[row_indices]
            )
        return shifts


def calibrate_skewed_columns(
    expert: Expert,
    X: np.ndarray,
    weights: np.ndarray,
    duplicate_group_ids: np.ndarray,
    workers: Workers,
    targets: tuple[int, ...] = (),
) -> MeanCalibration:
    """Fit the mean corrections of `expert`, which was fitted to `X` with `weights`.

    If `targets` is not empty, only those columns are calibrated.
    """
    layout = expert.layout
    is_skewed = np.zeros(X.shape[1], bool)
    for column in targets or range(X.shape[1]):
        if layout.numeric_mask[column]:
            is_skewed[column] = ColumnProfile.from_cells(X[:, column]).is_skewed
    skewed_columns = np.flatnonzero(is_skewed)
    indicators = fit_indicators(X, layout, weights)
    if not len(skewed_columns):
        return MeanCalibration(indicators, {})
    row_counts = (~np.isnan(X)).sum(axis=0)
    training_rows = TrainingRows(
        X,
        duplicate_group_ids * 1.0,
        np.bincount(duplicate_group_ids, weights)[duplicate_group_ids] / weights.sum(),
    )
    row_indices, weights = sample_rows(
        X[:, skewed_columns],
        layout.n_labels[skewed_columns],
        choose_loo_row_count(len(skewed_columns)),
        0,
        weights,
    )
    training_rows = TrainingRows(*(field[row_indices] for field in training_rows))
    X = training_rows.rows
    weights = weights / weights.mean()
    query_mask = ~np.isnan(X) & is_skewed
    batches = [
        (TrainingRows(*(field[row_slice] for field in training_rows)), query_mask[row_slice])
        for row_slice in split_row_blocks(len(X), choose_prediction_batch_size(layout))
    ]
    loo_moments = workers.map(
        partial(_predict_loo_batch, expert, skewed_columns), batches, "totals"
    )
    loo_mean, loo_std = np.concatenate(loo_moments, axis=1)
    features = _expand_and_clip(indicators, X)
    corrections = {}
    for skewed_index, column in enumerate(skewed_columns.tolist()):
        observed_mask = query_mask[:, column]
        corrections[column] = fit_mean_calibration(
            X[observed_mask, column],
            loo_mean[observed_mask, skewed_index],
            loo_std[observed_mask, skewed_index],
            weights[observed_mask],
            features[observed_mask],
            feature_mask=indicators.column_of_dimension != column,
            prior_shrinkage=_estimate_noise_fraction(
                loo_mean[observed_mask, skewed_index], row_counts[column]
            ),
        )
    return MeanCalibration(indicators, corrections)


def _estimate_noise_fraction(means: np.ndarray, row_count: int) -> float:
    """Return the expected fraction of the variance of the standardized `means` that is noise.

    Leave-one-out errors miss it, since each extreme row has shaped the components and the metric.
    """
    variance = min(float(means.var()), 1.0)
    noise_variance = _NOISE_PARAMETER_COUNT / row_count * (1 - variance) ** _NOISE_DECAY_POWER
    return noise_variance / (variance + noise_variance)


def _expand_and_clip(indicators: IndicatorEncoder, rows: np.ndarray) -> np.ndarray:
    return np.clip(
        np.nan_to_num(indicators.expand_rows(rows)), -_FEATURE_CLIP_LIMIT, _FEATURE_CLIP_LIMIT
    )


def _predict_loo_batch(
    expert: Expert, columns: np.ndarray, batch: tuple[TrainingRows, np.ndarray]
) -> np.ndarray:
    moments = expert.predict_loo(*batch)
    return np.array([moments.means[:, columns], np.sqrt(np.abs(moments.variances[:, columns]))])
