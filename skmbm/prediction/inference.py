"""Predictor inputs and protocols, and the predictor used when `estimator` is None."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from sklearn.utils import _safe_indexing as take_rows  # Public and documented, despite its name.

from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm.distributions import NumericDistribution, ValueRange
from skmbm.models.blanket.table_inference import BatchPredictor, TableInference
from skmbm.models.blanket.table_model import TableModel
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.moments import build_column_mask
from skmbm.prediction.marginalization import QueryRows
from skmbm.prediction.outages import OutageDetector
from skmbm.prediction.target_model import (
    ClassificationTargetModel,
    RegressionTargetModel,
)
from skmbm.table import Schema, wrap_table
from skmbm.table.adapters.base import TableAdapter

_STACK_BATCH_SIZE = 4096  # Rows per task.


@dataclass(frozen=True)
class PredictionInput:
    """Rows to predict.

    Attributes
    ----------
    table : array or data frame
        The input as passed by the user.
    adapter : TableAdapter
        The adapter that wraps `table`.
    schema : Schema
        The schema of the inputs.
    encoded : ndarray
        The encoded inputs, followed by one NaN column per target.
    outage_detector : OutageDetector or None
    """

    table: Any
    adapter: TableAdapter
    schema: Schema
    encoded: np.ndarray
    outage_detector: OutageDetector | None

    @cached_property
    def missing_mask(self) -> np.ndarray:
        """The missing inputs. An unseen category is NaN in `encoded`, but not missing."""
        return self.schema.get_missing_mask(self.adapter)

    @cached_property
    def outage_mask(self) -> np.ndarray:
        """The missing inputs that are marginalized although their missingness is a feature."""
        detector = self.outage_detector
        if detector is None or not np.isnan(self.encoded[:, detector.columns]).any():
            return np.zeros((len(self.encoded), len(self.schema.columns)), bool)
        return detector.find_outages(self.encoded, self.missing_mask)

    @cached_property
    def signal_mask(self) -> np.ndarray:
        """The missing inputs that are not outages."""
        return self.missing_mask & ~self.outage_mask

    @property
    def targets(self) -> range:
        """The column indices of the targets."""
        return range(len(self.schema.columns), self.encoded.shape[1])

    def take_rows(self, row_indices: np.ndarray) -> PredictionInput:
        """Return the input restricted to `row_indices`."""
        table = take_rows(self.table, row_indices)
        encoded = self.encoded[row_indices]
        return replace(self, table=table, adapter=wrap_table(table), encoded=encoded)


class RegressionPredictor(Protocol):
    """Predicts numeric targets in the table's units. `ranges` covers all columns."""

    @property
    def passthrough_missing_columns(self) -> np.ndarray:
        """The input columns whose missingness is a feature and is not marginalized."""

    def predict_means(
        self, prediction_input: PredictionInput, ranges: ValueRange, workers: Workers
    ) -> np.ndarray:
        """Return (rows, targets) means."""

    def predict_distributions(
        self, prediction_input: PredictionInput, ranges: ValueRange, workers: Workers
    ) -> list[NumericDistribution]:
        """Return one distribution per target, with the means of `predict_means`."""


class ClassificationPredictor(Protocol):
    """Predicts categorical targets, returning one array per target."""

    @property
    def passthrough_missing_columns(self) -> np.ndarray:
        """The input columns whose missingness is a feature and is not marginalized."""

    def predict_proba(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        """Return (rows, classes) probabilities."""

    def predict_scores(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        """Return (rows, classes) scores, whose argmax is the predicted class."""


@dataclass(frozen=True)
class BlanketTargetPredictor:
    """A Markov blanket model as a `RegressionPredictor` and `ClassificationPredictor`.

    Attributes
    ----------
    table_model : TableModel
    regression_models, classification_models : dict
        The stacked model of each target with the default conditional, by column index.
    passthrough_missing_columns : ndarray
    """

    table_model: TableModel
    regression_models: dict[int, RegressionTargetModel]
    classification_models: dict[int, ClassificationTargetModel]
    passthrough_missing_columns: np.ndarray

    def predict_means(
        self, prediction_input: PredictionInput, ranges: ValueRange, workers: Workers
    ) -> np.ndarray:
        """Return (rows, targets) means."""
        inference = TargetInference.from_input(self, prediction_input)
        X = prediction_input.encoded
        return np.column_stack(
            [inference.predict_means(X, j, ranges, workers) for j in prediction_input.targets]
        )

    def predict_distributions(
        self, prediction_input: PredictionInput, ranges: ValueRange, workers: Workers
    ) -> list[NumericDistribution]:
        """Return one distribution per target, with the means of `predict_means`."""
        inference = TargetInference.from_input(self, prediction_input)
        X = prediction_input.encoded
        return [inference.predict_numeric(X, j, ranges) for j in prediction_input.targets]

    def predict_proba(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        """Return (rows, classes) probabilities."""
        inference = TargetInference.from_input(self, prediction_input)
        X = prediction_input.encoded
        return [inference.predict_proba(X, j, workers) for j in prediction_input.targets]

    def predict_scores(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        """Return the result of `predict_proba`."""
        return self.predict_proba(prediction_input, workers)


@dataclass(frozen=True)
class TargetInference(TableInference):
    """Predictions of the targets of one `PredictionInput`, by their stacked models if any.

    Attributes
    ----------
    predictor : BlanketTargetPredictor
    query_rows : QueryRows
        The standardized input.
    """

    predictor: BlanketTargetPredictor
    query_rows: QueryRows

    @classmethod
    def from_input(
        cls, predictor: BlanketTargetPredictor, prediction_input: PredictionInput
    ) -> TargetInference:
        """Standardize `prediction_input`, and mark its unseen labels and its outages."""
        model = predictor.table_model
        X = prediction_input.encoded
        unseen_mask, outage_mask = np.zeros((2, *X.shape), bool)
        outage_mask[:, : prediction_input.targets.start] = prediction_input.outage_mask
        columns = predictor.passthrough_missing_columns
        columns = columns[model.scaling.layout.n_labels[columns] > 2]
        if (nan_mask := np.isnan(X[:, columns])).any():
            unseen_mask[:, columns] = nan_mask & ~prediction_input.missing_mask[:, columns]
        query_rows = QueryRows(
            model.standardize_rows(X),
            unseen_mask[:, model.active_columns],
            outage_mask[:, model.active_columns],
        )
        return cls(model.standardizer, model.blanket, model.ranges, predictor, query_rows)

    def predict_means(
        self, X: np.ndarray, target: int, bounds: ValueRange, workers: Workers
    ) -> np.ndarray:
        """Return the means of `predict_numeric`, without the cost of the distributions."""
        batches = split_row_blocks(len(X), self._get_batch_size(target))
        row_batches = [self.query_rows.take_rows(batch) for batch in batches]
        task = partial(self._predict_batch_means, target)
        means = np.concatenate(workers.map(task, row_batches, "rows"))
        means = means * self.scaling.scales[target] + self.scaling.means[target]
        target_bounds = bounds.take_column(target)
        # Whether a bound is relaxed depends on the std, so compute it for these rows only.
        if len(rows := np.flatnonzero(means != np.clip(means, *target_bounds.limits))):
            stds = self.predict_numeric(X, target, self.unbounded_ranges, rows).std()
            means[rows] = target_bounds.clip_means(means[rows], stds)
        return means

    def _predict_distribution(
        self, X: np.ndarray, column: int, row_indices: np.ndarray, workers: Workers
    ) -> BatchPredictor:
        return partial(self._predict_target_batch, column, row_indices)

    def _get_batch_size(self, column: int) -> int:
        stacked_models = self.predictor.regression_models | self.predictor.classification_models
        return _STACK_BATCH_SIZE if column in stacked_models else self.blanket.batch_size

    def _predict_batch_means(self, target: int, rows: QueryRows) -> np.ndarray:
        if target in self.predictor.regression_models:
            return self.predictor.regression_models[target].predict_means(self.blanket, rows)
        if not self.scaling.nonconstant_mask[target]:
            return np.zeros(len(rows.X))
        active_index = self.standardizer.get_active_index(target)
        moments = self.blanket.predict_moments(rows.X, build_column_mask(rows.X, active_index))
        return moments.means[:, active_index]

    def _predict_target_batch(
        self, target: int, row_indices: np.ndarray, batch: slice
    ) -> ColumnPrediction:
        rows = self.query_rows.take_rows(row_indices[batch])
        if target in self.predictor.regression_models:
            return self.predictor.regression_models[target].predict_mixtures(self.blanket, rows)
        if target in self.predictor.classification_models:
            return self.predictor.classification_models[target].predict_proba(self.blanket, rows)
        return self.blanket.predict_distribution(rows.X, self.standardizer.get_active_index(target))
