"""Group and time effects, stacked with the row-level model of a table."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm.groups.circular_process import CircularProcess
from skmbm.groups.context import GroupContext, UnivariateProcesses
from skmbm.groups.group_level import GroupLevelModel
from skmbm.groups.label_stacking import LabelContext, build_label_terms
from skmbm.groups.mixed_regression import MixedPrediction, MixedRegression
from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.stacking import ExpertPredictions, NumericStack
from skmbm.groups.training import GroupedTrainingData
from skmbm.models.blanket.table_model import TableModel
from skmbm.models.moments import Moments

_OUTLIER_MARGIN = 3.0  # In multiples of the training range.


class StackedRegressions(NamedTuple):
    """The models that predict in one direction, by active column."""

    regressions: dict[int, MixedRegression]
    numeric_stacks: dict[int, NumericStack]
    outage_stacks: dict[int, NumericStack]  # for the rows in `GroupBlock.find_outage_rows`
    label_weights: dict[int, np.ndarray]  # of the log-linear pool


@dataclass(frozen=True)
class GroupedModel:
    """One mixed regression per column, stacked with the row-level model.

    Column indices refer to the active columns of `table_model`, and values are in its
    standardized units.

    Attributes
    ----------
    table_model : TableModel
    training_data : GroupedTrainingData
    univariate_models : UnivariateProcesses
    bidirectional : StackedRegressions
        For each column that varies within groups, except the time column. Empty unless
        `training_data.has_group_correlation`.
    causal : StackedRegressions or None
        The same for rows that must not read later rows, if there can be any.
    group_level : GroupLevelModel or None
    circular_processes : dict
        They replace the regressions' predictions of the circular columns.
    """

    table_model: TableModel
    training_data: GroupedTrainingData
    univariate_models: UnivariateProcesses
    bidirectional: StackedRegressions
    causal: StackedRegressions | None
    group_level: GroupLevelModel | None
    circular_processes: dict[int, CircularProcess]

    @property
    def regressions(self) -> dict[int, MixedRegression]:
        """The regressions that read both earlier and later rows."""
        return self.bidirectional.regressions


class GroupBlock:
    """Complete, sorted groups of an encoded table, with constant columns broadcast.

    If `is_causal`, no row's prediction depends on a later row.
    """

    def __init__(
        self, model: GroupedModel, matrix: np.ndarray, panel: PanelIndex, is_causal: bool
    ) -> None:
        stacked = model.causal if is_causal else model.bidirectional
        assert stacked is not None
        self.stacked = stacked
        self.is_causal = is_causal
        self.model = model
        self.matrix = matrix
        self.panel = panel
        self.layout = model.table_model.blanket.layout
        self.rows = model.table_model.standardize_rows(matrix)
        self._label_contexts: dict[int, LabelContext] = {}

    @cached_property
    def outlier_mask(self) -> np.ndarray:
        """Mask of the cells far outside the training range, if they are rare in their group.

        They may be entry errors, so they are not inputs for other rows, and only the
        row-level model predicts their row.
        """
        table_model = self.model.table_model
        panel = self.panel
        data_min = table_model.scaling.data_min
        data_max = table_model.scaling.data_max
        margin = _OUTLIER_MARGIN * (data_max - data_min)
        is_out_of_range = (self.matrix < data_min - margin) | (self.matrix > data_max + margin)
        if (time_column := self.model.training_data.time_column) is not None:
            is_out_of_range[:, time_column] = False
        if (is_out_of_range := is_out_of_range.take(table_model.active_columns, axis=1)).any():
            outlier_counts = panel.sum_visible_rows(is_out_of_range, self.is_causal)
            counts = panel.sum_visible_rows(~np.isnan(self.rows), self.is_causal)
            is_out_of_range &= 10 * outlier_counts < counts + 10
        return is_out_of_range

    def predict(self, columns: list[int], workers: Workers) -> dict[int, MixedPrediction]:
        """Return the prediction for each of `columns` that has a mixed regression."""
        univariate_models = self.model.univariate_models
        columns = [c for c in columns if c in self.model.regressions]
        regressions = [self.stacked.regressions[column] for column in columns]
        input_columns = {
            int(c)
            for regression in regressions
            for c in univariate_models.indicators.column_of_dimension[regression.design.inputs]
        }
        input_columns |= {
            j for j in columns if self.layout.numeric_mask[j] and self.find_outage_rows(j).any()
        }
        group_context = univariate_models.build_context(
            np.where(self.outlier_mask, np.nan, self.rows),
            self.panel,
            input_columns,
            self.is_causal,
        )
        for column in columns:
            if n_labels := self.layout.n_labels[column]:
                self._label_contexts[column] = LabelContext.from_values(
                    self.rows[:, column], n_labels, self.panel, self.is_causal
                )
        task = partial(self._predict_column, group_context)
        return dict(zip(columns, workers.map(task, columns, "groups"), strict=True))

    def find_outage_rows(self, column: int) -> np.ndarray:
        """Return the mask of the rows of a series in which no other varying column has a value.

        There the row-level model would only interpolate the training rows in time, so the
        univariate process of `column` replaces it.
        """
        if (times := self.panel.keys.times) is None:
            return np.zeros(len(self.rows), bool)
        other_columns = [j for j in self.stacked.regressions if j != column]
        return np.isnan(self.rows[:, other_columns]).all(axis=1) & ~np.isnan(times)

    def _predict_column(self, group_context: GroupContext, column: int) -> MixedPrediction:
        models = self.model.univariate_models
        dimensions = models.get_dimensions(column)
        prediction = self.stacked.regressions[column].predict(group_context)
        if self.layout.n_labels[column]:
            return prediction
        if (circular := self.model.circular_processes.get(column)) is not None:
            is_masked = np.isnan(group_context.features[:, dimensions.start])
            values = np.where(is_masked, np.nan, self.rows[:, column])
            moments = np.column_stack(circular.predict(values, self.panel, self.is_causal))
            return MixedPrediction(moments[:, :1], moments[:, 1], prediction.volatility, moments)
        if group_context.variances and column in group_context.variances:
            prediction.univariate_moments.T[:] = models.inverse_transform_moments(
                column, group_context.expected[:, dimensions.start], group_context.variances[column]
            )
        means, variances = models.inverse_transform_moments(
            column, prediction.means[:, 0], prediction.variances
        )
        return prediction._replace(means=means[:, None], variances=variances)

    def split_query_rows(self, query_mask: np.ndarray) -> list[np.ndarray]:
        """Split the indices of the rows with any cell in `query_mask` into batches."""
        rows = np.flatnonzero(query_mask.any(axis=1))
        return [
            rows[part]
            for part in split_row_blocks(len(rows), self.model.table_model.blanket.batch_size)
        ]

    def predict_row_moments(self, query_mask: np.ndarray, rows: np.ndarray) -> Moments:
        """Return the row-level model's moments for the `query_mask` cells in `rows`."""
        query_mask = query_mask[rows]
        return self.model.table_model.blanket.predict_moments(
            np.where(query_mask, np.nan, self.rows[rows]), query_mask
        )

    def build_experts(
        self,
        column: int,
        prediction: MixedPrediction,
        rows: np.ndarray,
        query_mask: np.ndarray,
        row_moments: Moments,
    ) -> ExpertPredictions:
        """Return the predictions of `column` in `rows[query_mask]`; `row_moments` covers `rows`."""
        return combine_experts(
            prediction.take(rows[query_mask]),
            row_moments.means[query_mask, column],
            row_moments.variances[query_mask, column],
            self.outlier_mask[rows[query_mask]].any(axis=1),
        )

    def build_label_terms(
        self,
        column: int,
        prediction: MixedPrediction,
        rows: np.ndarray,
        query_mask: np.ndarray,
        row_moments: Moments,
    ) -> np.ndarray:
        """Return the pool's terms for a categorical `column`, with arguments as `build_experts`."""
        means, variances, *_ = prediction.take(rows[query_mask])
        return build_label_terms(
            self.model.univariate_models.get_column_indicators(column),
            means,
            variances,
            row_moments.get_probabilities(self.layout, column),
            self._label_contexts[column].build_terms(rows[query_mask]),
        )


def combine_outage_experts(prediction: MixedPrediction) -> ExpertPredictions:
    """Join the regression's `prediction` with that of the univariate process."""
    means, variances = prediction.univariate_moments.T
    return combine_experts(prediction, means, variances, np.zeros(len(means), bool))


def combine_experts(
    prediction: MixedPrediction,
    row_means: np.ndarray,
    row_variances: np.ndarray,
    has_outlier: np.ndarray,
) -> ExpertPredictions:
    """Join the regression's `prediction` with the row-level one, which replaces it at outliers."""
    row_moments = np.array([row_means, np.abs(row_variances) + 1e-12])
    moments = np.where(has_outlier, row_moments, [prediction.means[:, 0], prediction.variances])
    means, variances = np.stack([moments, row_moments], axis=1)
    return ExpertPredictions(means, variances, prediction.volatility)
