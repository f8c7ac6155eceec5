"""The adapter from a model's standardized predictions to the units of an encoded table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm.distributions import GaussianMixtures, NumericDistribution, ValueRange
from skmbm.models import defaults
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.conditional import ColumnPrediction, evaluate_log_density
from skmbm.table.standardization import Standardizer, TableScaler

_DISTRIBUTION_BATCH_SIZE = 512
_MAX_Z_SCORE = 1e100  # Values are clipped to it, so that log densities stay finite.
_MAX_CENSORING_DISTANCE = 5.0  # In standard deviations. A farther limit hardly changes the std.
MIN_LOG_DENSITY = np.log(1e-30)  # Finite, so that scores can still be ranked and averaged.

type RowIndexer = slice | np.ndarray
# Maps a slice of the queried rows to their distributions.
type BatchPredictor = Callable[[slice], Any]
# Maps encoded rows, and their standardized point estimates and variances, to one value per cell.
type MomentConverter = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TableInference:
    """Predictions for matrices encoded by `Schema`: units, constant columns, bounds and batches.

    All of them derive from `_assign_moments` and `_predict_distribution`, which work in
    standardized units. Those query `blanket`, and a subclass overrides them to use another model.

    Attributes
    ----------
    standardizer : Standardizer
        Its active columns are those that `blanket` models.
    blanket : BlanketModel
    ranges : ValueRange
        The bounds of each column, estimated from the training data.
    """

    standardizer: Standardizer
    blanket: BlanketModel
    ranges: ValueRange

    @property
    def scaling(self) -> TableScaler:
        """The scaling of every column."""
        return self.standardizer.scaler

    @property
    def active_columns(self) -> np.ndarray:
        """The indices of the columns that `blanket` models. The others were constant."""
        return self.standardizer.active_columns

    @property
    def unbounded_ranges(self) -> ValueRange:
        """`ranges` with infinite limits."""
        limits = np.tile([[-np.inf], [np.inf]], self.ranges.limits.shape[1])
        return replace(self.ranges, limits=limits)

    def standardize_rows(self, X: np.ndarray) -> np.ndarray:
        """Return the encoded `X` in the standardized units of `blanket`."""
        return self.standardizer.transform_query_rows(X)

    def unstandardize_rows(self, states: np.ndarray) -> np.ndarray:
        """Convert complete standardized `states`, with any leading axes, to encoded rows."""
        return self.standardizer.inverse_transform(states)

    def fill_missing_values(self, matrix: np.ndarray, bounds: ValueRange, workers: Workers) -> None:
        """Replace each NaN in `matrix` by its mean within `bounds`, or its most probable label."""
        column_mask = np.ones(len(self.active_columns), bool)
        self._assign_moments(matrix, column_mask, partial(self._convert_to_fills, bounds), workers)

    def predict_std(self, matrix: np.ndarray, bounds: ValueRange, workers: Workers) -> np.ndarray:
        """Return each missing number's std within `bounds`; 0 if observed, NaN if categorical."""
        stds = matrix.copy()
        convert = partial(self._convert_to_uncensored_stds, bounds)
        self._assign_moments(stds, self.blanket.layout.numeric_mask, convert, workers)
        is_censored = np.isnan(stds)
        columns = np.flatnonzero(is_censored.any(axis=0)).tolist()
        task = partial(self._predict_censored_stds, matrix, bounds, is_censored)
        for column, column_stds in zip(columns, workers.map(task, columns, "columns"), strict=True):
            stds[is_censored[:, column], column] = column_stds
        stds[~np.isnan(matrix)] = 0
        stds[:, ~self.scaling.layout.numeric_mask] = np.nan
        return stds

    def predict_numeric(
        self,
        matrix: np.ndarray,
        column: int,
        bounds: ValueRange | None = None,
        rows: RowIndexer = slice(None),
    ) -> NumericDistribution:
        """Return the distribution of the numeric `column` in `rows`, given the other cells.

        `bounds` covers all columns and defaults to `self.ranges`.
        """
        row_indices = np.arange(len(matrix))[rows]
        if self.scaling.nonconstant_mask[column]:
            predict = self._predict_distribution(matrix, column, row_indices, Workers())
        else:
            predict = partial(_build_standard_normals, row_indices)
        return NumericDistribution(
            partial(self._convert_mixtures, predict, column),
            len(row_indices),
            min(self.blanket.batch_size, _DISTRIBUTION_BATCH_SIZE),
            (self.ranges if bounds is None else bounds).take_column(column),
        )

    def predict_proba(
        self, matrix: np.ndarray, column: int, workers: Workers, rows: RowIndexer = slice(None)
    ) -> np.ndarray:
        """Return the probability of each code of `column` in `rows`, given the other cells."""
        row_indices = np.arange(len(matrix))[rows]
        if not self.scaling.nonconstant_mask[column]:
            return np.ones((len(row_indices), 1))
        predict = self._predict_distribution(matrix, column, row_indices, workers)
        batches = split_row_blocks(len(row_indices), self._get_batch_size(column))
        task = partial(self._convert_probabilities, predict, column)
        return np.concatenate(workers.map(task, batches, "rows"))

    def get_rounding_step(self, column: int) -> float:
        """Return the step to which the non-constant, numeric `column` was rounded, or 0."""
        step = self.blanket.rounding_steps[self.standardizer.get_active_index(column)]
        return float(step * self.scaling.scales[column])

    def compute_log_densities(self, X: np.ndarray, workers: Workers) -> np.ndarray:
        """Return each observed cell's log density given the other cells, else NaN.

        The density of a rounded value is the mean over its rounding interval.
        """
        return self._score_columns(X, np.ones(X.shape[1], bool), workers)

    def find_out_of_range(self, X: np.ndarray, column: int, bounds: ValueRange) -> np.ndarray:
        """Return the mask of the rows in which the non-constant `column` is outside `bounds`."""
        lower, upper = bounds.limits[:, column]
        is_out_of_range = (X[:, column] < lower) | (X[:, column] > upper)
        # An inferred bound is relaxed for a strong relation.
        if len(rows := np.flatnonzero(is_out_of_range)):
            distribution = self.predict_numeric(X, column, bounds, rows)
            is_out_of_range[rows] = np.isneginf(distribution.logpdf(X[rows, column]))
        return is_out_of_range

    def average_log_densities(
        self, X: np.ndarray, log_densities: np.ndarray, bounds: ValueRange
    ) -> float:
        """Return the mean of the `log_densities` of `X`, with a penalty outside `bounds`.

        Each has a floor in standardized units, so that one outlier cannot decide a search.
        """
        is_modeled = self.scaling.nonconstant_mask & self.scaling.layout.numeric_mask
        for j in np.flatnonzero(is_modeled).tolist():
            floor = MIN_LOG_DENSITY - np.log(self.scaling.scales[j])
            log_densities[:, j] = np.maximum(log_densities[:, j], floor)
            rows = self.find_out_of_range(X, j, bounds)
            log_densities[rows, j] = np.fmin(log_densities[rows, j], 0) + MIN_LOG_DENSITY
        return float(np.nansum(log_densities) / max(np.count_nonzero(~np.isnan(log_densities)), 1))

    def _assign_moments(
        self, X: np.ndarray, column_mask: np.ndarray, convert: MomentConverter, workers: Workers
    ) -> None:
        """Replace the NaN in `X` by the output of `convert`.

        Moments are needed only for the active columns in `column_mask`.
        """
        missing_mask = np.isnan(X)
        if not missing_mask.any():
            return
        incomplete_rows = np.flatnonzero(missing_mask.any(axis=1))
        if self.blanket.column_conditionals:
            batches = split_row_blocks(len(incomplete_rows), self.blanket.batch_size)
        else:
            batches = defaults.split_prediction_batches(
                missing_mask[incomplete_rows], self.scaling.layout.n_labels
            )
        row_batches = _LazyRowBatches(X, [incomplete_rows[batch] for batch in batches])
        task = partial(self._predict_missing_cells, column_mask, convert)
        X[missing_mask] = np.concatenate(workers.map(task, row_batches, "rows"))

    def _predict_distribution(
        self, X: np.ndarray, column: int, row_indices: np.ndarray, workers: Workers
    ) -> BatchPredictor:
        """Return the standardized distributions of the non-constant `column` in `row_indices`."""
        rows = self._standardize_without_column(X[row_indices], column)
        return partial(self._predict_batch, rows, self.standardizer.get_active_index(column))

    def _find_scored_rows(self, X: np.ndarray, column: int) -> np.ndarray:
        """Return the indices of the rows in which `column` has a log density."""
        return np.flatnonzero(~np.isnan(X[:, column]) & self.scaling.nonconstant_mask[column])

    def _get_batch_size(self, column: int) -> int:
        """Return the rows per task for point predictions or probabilities of `column`."""
        return self.blanket.batch_size

    def _standardize_without_column(self, X: np.ndarray, column: int) -> np.ndarray:
        return self.standardize_rows(np.where(np.arange(X.shape[1]) == column, np.nan, X))

    def _predict_batch(self, rows: np.ndarray, active_index: int, batch: slice) -> ColumnPrediction:
        return self.blanket.predict_distribution(rows[batch], active_index)

    def _predict_missing_cells(
        self, column_mask: np.ndarray, convert: MomentConverter, X: np.ndarray
    ) -> np.ndarray:
        rows = self.standardize_rows(X)
        moments = self.blanket.predict_moments(rows, np.isnan(rows) & column_mask)
        points = moments.get_point_estimates(self.blanket.layout)
        return convert(X, points, moments.variances)[np.isnan(X)]

    def _convert_to_fills(
        self, bounds: ValueRange, X: np.ndarray, points: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        stds = self._convert_to_stds(X, points, variances)
        return np.where(np.isnan(X), bounds.clip_means(self.unstandardize_rows(points), stds), X)

    def _convert_to_stds(
        self, X: np.ndarray, points: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        stds = np.zeros(X.shape)
        stds[:, self.active_columns] = np.sqrt(np.abs(variances))
        return stds * (self.scaling.scales * self.scaling.nonconstant_mask)

    def _convert_to_uncensored_stds(
        self, bounds: ValueRange, X: np.ndarray, points: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        """Return the stds, or NaN where near `bounds` or the mean calibration change them."""
        means = self.unstandardize_rows(points)
        stds = self._convert_to_stds(X, points, variances)
        distances = np.minimum(means - bounds.limits[0], bounds.limits[1] - means)
        is_censored = (distances < _MAX_CENSORING_DISTANCE * stds) | bounds.is_binary
        calibrated_indices = list(self.blanket.joint.mean_calibration.corrections)
        is_censored[:, self.active_columns[calibrated_indices]] = True
        is_modeled = self.scaling.nonconstant_mask & self.scaling.layout.numeric_mask
        return np.where(is_censored & is_modeled, np.nan, stds)

    def _predict_censored_stds(
        self, X: np.ndarray, bounds: ValueRange, query_mask: np.ndarray, column: int
    ) -> np.ndarray:
        return self.predict_numeric(X, column, bounds, np.flatnonzero(query_mask[:, column])).std()

    def _convert_mixtures(
        self, predict: BatchPredictor, column: int, batch: slice
    ) -> GaussianMixtures:
        return self.scaling.inverse_transform_mixtures(column, predict(batch))

    def _convert_probabilities(
        self, predict: BatchPredictor, column: int, batch: slice
    ) -> np.ndarray:
        return self.scaling.inverse_transform_probabilities(column, predict(batch))

    def _score_columns(
        self, X: np.ndarray, column_mask: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """Return the log densities of the columns in `column_mask`, and NaN in the others."""
        result = np.full(X.shape, np.nan)
        columns = np.flatnonzero(column_mask).tolist()
        task = partial(self._compute_column_log_densities, X)
        for column, scores in zip(columns, workers.map(task, columns, "columns"), strict=True):
            result[:, column] = scores
        return result

    def _compute_column_log_densities(self, X: np.ndarray, column: int) -> np.ndarray:
        log_densities = np.full(len(X), np.nan)
        rows = self._find_scored_rows(X, column)
        if not len(rows):
            return log_densities
        values = X[rows, column]
        if self.scaling.layout.n_labels[column]:
            predict = self._predict_distribution(X, column, rows, Workers())
            for batch in split_row_blocks(len(rows), self._get_batch_size(column)):
                probabilities = self._convert_probabilities(predict, column, batch)
                log_densities[rows[batch]] = evaluate_log_density(probabilities, values[batch])
        else:
            center = self.scaling.means[column]
            radius = _MAX_Z_SCORE * self.scaling.scales[column]
            values = values.clip(center - radius, center + radius)
            log_densities[rows] = self._score_numeric_values(X, column, rows, values)
        return log_densities

    def _score_numeric_values(
        self, X: np.ndarray, column: int, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        step = self.get_rounding_step(column)
        scores = self.predict_numeric(X, column, self.ranges, rows).logpdf_rounded(values, step)
        # A new value outside `self.ranges` has a low but nonzero density.
        if (is_outside := np.isneginf(scores)).any():
            unbounded = self.predict_numeric(X, column, self.unbounded_ranges, rows[is_outside])
            scores[is_outside] = unbounded.logpdf_rounded(values[is_outside], step)
        return scores


class _LazyRowBatches(Sequence[np.ndarray]):
    """Row batches of a matrix, each copied only when its task starts."""

    def __init__(self, X: np.ndarray, batches: list[np.ndarray]) -> None:
        self._X = X
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        return self._X[self._batches[index]]


def _build_standard_normals(row_indices: np.ndarray, batch: slice) -> GaussianMixtures:
    """Return the standardized distribution of a constant column, whose scale is negligible."""
    return GaussianMixtures(np.ones((len(row_indices[batch]), 1)), np.zeros(1), np.ones(1))
