"""Predictions of a grouped model for one table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers, choose_batch_size
from skmbm.calibration.stacking import predict_log_linear_pool
from skmbm.distributions import GaussianMixtures
from skmbm.groups.constant_columns import broadcast_to_group, find_other_values
from skmbm.groups.history import GroupHistory
from skmbm.groups.mixed_regression import MixedPrediction
from skmbm.groups.model import GroupBlock, GroupedModel, combine_experts, combine_outage_experts
from skmbm.groups.panel_index import PanelIndex, sort_panel
from skmbm.groups.row_hashes import RowHashes, convert_hashes_to_codes
from skmbm.groups.stacking import select_mixtures
from skmbm.models.blanket.table_inference import BatchPredictor, MomentConverter, TableInference
from skmbm.models.conditional import as_mixtures
from skmbm.models.moments import build_column_mask

OBSERVED_CONSTANT_VARIANCE = 1e-18  # In standardized units, for a value observed in the group.


class TableContext(NamedTuple):
    """What predictions for one table depend on, besides its encoded values."""

    groups: np.ndarray  # the group code of each row of the table, then of each history row
    level_hashes: np.ndarray  # of the same rows; see `RowHashes`
    history_rows: np.ndarray  # encoded training rows of the table's groups that it lacks
    causal_after: float  # rows with a greater time read no later row

    @classmethod
    def from_hashes(
        cls, hashes: RowHashes, history: GroupHistory, causal_after: float, level_index: int = 0
    ) -> TableContext:
        """Return the context of the table with `hashes`, grouped at level `level_index`."""
        indices = history.select_rows(hashes, level_index)
        hashes = hashes.concatenate(history.hashes.take(indices))
        groups = convert_hashes_to_codes(hashes.get_level(level_index))
        return cls(groups, hashes.levels, history.rows[indices], causal_after)


class SortedRows(NamedTuple):
    """Complete groups of a table with their history rows, for predictions in one direction."""

    source_indices: np.ndarray  # (rows,) into the table followed by the history rows
    panel: PanelIndex
    is_causal: bool
    output_mask: np.ndarray  # (rows,) the table's rows that are predicted in this direction

    @property
    def output_indices(self) -> np.ndarray:
        """The indices in the table of the rows in `output_mask`."""
        return np.asarray(self.source_indices[self.output_mask])

    def mask_superseded(self, values: np.ndarray, row_count: int) -> np.ndarray:
        """Mask the history's constant `values` where the table, of `row_count` rows, has one."""
        if self.is_causal:  # The latest value is used.
            return values
        is_history = self.source_indices[:, None] >= row_count
        counts = self.panel.sum_visible_rows(~np.isnan(values) & ~is_history, is_causal=False)
        return np.where(is_history & (counts > 0), np.nan, values)


@dataclass(frozen=True)
class GroupedInference(TableInference):
    """Inference on entire encoded tables, in which a cell depends on the rows of its group.

    Attributes
    ----------
    model : GroupedModel
    context : TableContext
    """

    model: GroupedModel
    context: TableContext

    @classmethod
    def from_model(cls, model: GroupedModel, context: TableContext) -> GroupedInference:
        """Return the inference of `model` for the table that `context` describes."""
        table_model = model.table_model
        return cls(
            table_model.standardizer, table_model.blanket, table_model.ranges, model, context
        )

    def _assign_moments(
        self, X: np.ndarray, column_mask: np.ndarray, convert: MomentConverter, workers: Workers
    ) -> None:
        for part, block in self._iter_blocks(X):
            moments = self._predict_block(block, column_mask & part.output_mask[:, None], workers)
            values = convert(block.matrix[part.output_mask], *moments[:, part.output_mask])
            rows = X[part.output_indices]
            X[part.output_indices] = np.where(np.isnan(rows), values, rows)

    def _predict_distribution(
        self, X: np.ndarray, column: int, row_indices: np.ndarray, workers: Workers
    ) -> BatchPredictor:
        constant_columns = self.model.training_data.constant_columns
        active_index = self.standardizer.get_active_index(column)
        is_categorical = bool(self.blanket.layout.n_labels[active_index])
        if column in constant_columns:
            predictions = self._predict_constant_column(X, column)[row_indices]
            if is_categorical:
                return predictions.__getitem__
            return partial(build_normals, predictions)
        if active_index not in self.model.regressions:
            X_broadcast = np.empty(X.shape)
            for part, block in self._iter_blocks(X):
                X_broadcast[part.output_indices] = block.matrix[part.output_mask]
            return super()._predict_distribution(X_broadcast, column, row_indices, workers)
        if is_categorical:
            return self._predict_labels(X, active_index, row_indices, workers).__getitem__
        rows = np.empty((len(X), len(self.active_columns)))
        prediction = MixedPrediction(
            np.empty((len(X), 1)), np.empty(len(X)), np.empty(len(X)), np.empty((len(X), 2))
        )
        has_outlier = np.empty(len(X), bool)
        is_outage = np.empty(len(X), bool)
        is_causal = np.empty(len(X), bool)
        for part, block in self._iter_blocks(X):
            indices = part.output_indices
            rows[indices] = block.rows[part.output_mask]
            has_outlier[indices] = block.outlier_mask[part.output_mask].any(axis=1)
            is_causal[indices] = part.is_causal
            is_outage[indices] = block.find_outage_rows(active_index)[part.output_mask]
            block_prediction = block.predict([active_index], workers)[active_index]
            for field, block_field in zip(prediction, block_prediction, strict=True):
                field[indices] = block_field[part.output_mask]
        rows[:, active_index] = np.nan
        return partial(
            self._predict_mixtures,
            rows[row_indices],
            prediction.take(row_indices),
            has_outlier[row_indices],
            is_causal[row_indices],
            is_outage[row_indices],
            active_index,
        )

    def _find_scored_rows(self, X: np.ndarray, column: int) -> np.ndarray:
        """Exclude the cells of a constant column that are observed elsewhere in their group."""
        rows = super()._find_scored_rows(X, column)
        if column not in self.model.training_data.constant_columns:
            return rows
        return rows[np.isnan(self._find_other_values(X, column)[rows])]

    def sort_rows(self, X: np.ndarray, block_size: int) -> Iterator[SortedRows]:
        """Split the encoded `X` into complete groups of about `block_size` rows, by direction."""
        groups, level_hashes, history_rows, causal_after = self.context
        matrix = np.vstack([X, history_rows])
        order, panel = sort_panel(
            matrix, groups, self.model.training_data.time_column, level_hashes
        )
        is_causal = np.full(len(order), causal_after == -np.inf)
        if panel.keys.times is not None:
            is_causal |= panel.keys.times > causal_after
        for batch in panel.split_blocks(block_size):
            for direction in False, True:
                output_mask = (is_causal[batch] == direction) & (order[batch] < len(X))
                if output_mask.any():
                    yield SortedRows(order[batch], panel.take(batch), direction, output_mask)

    def _iter_blocks(self, X: np.ndarray) -> Iterator[tuple[SortedRows, GroupBlock]]:
        """Yield the blocks of a copy of `X`, so that the caller may impute `X` meanwhile."""
        constant_columns = self.model.training_data.constant_columns
        dimension_count = len(self.model.univariate_models.indicators.column_of_dimension)
        # A block holds the features and their expected values.
        parts = list(self.sort_rows(X, choose_batch_size(2 * dimension_count)))
        matrices = {d: self._append_history(X, d) for d in {part.is_causal for part in parts}}
        for part in parts:
            rows = matrices[part.is_causal][part.source_indices]
            rows[:, constant_columns] = part.mask_superseded(rows[:, constant_columns], len(X))
            broadcast_to_group(rows, constant_columns, part.panel, part.is_causal)
            yield part, GroupBlock(self.model, rows, part.panel, part.is_causal)

    def _append_history(self, X: np.ndarray, is_causal: bool) -> np.ndarray:
        """Return `X` followed by the history rows, as the input for one direction."""
        return np.vstack([X, self.context.history_rows])

    def find_group_values(self, X: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `find_other_values` for the rows of `X`. `values` includes the history rows."""
        result = np.empty(len(X))
        for part in self.sort_rows(X, len(values) + 1):
            sorted_values = part.mask_superseded(values[part.source_indices, None], len(X))[:, 0]
            other_values = find_other_values(sorted_values, part.panel, part.is_causal)
            result[part.output_indices] = other_values[part.output_mask]
        return result

    def broadcast_constants(self, X: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return a copy of `X` with the constant `columns` filled from their groups' other rows."""
        X_broadcast = X.copy()
        for column in columns:
            if (rows := np.isnan(X[:, column])).any():
                values = np.append(X[:, column], self.context.history_rows[:, column])
                X_broadcast[rows, column] = self.find_group_values(X, values)[rows]
        return X_broadcast

    def _find_other_values(self, X: np.ndarray, column: int) -> np.ndarray:
        """Return the standardized value of the constant `column` in each row's other rows."""
        matrix = np.vstack([X, self.context.history_rows])
        return self.find_group_values(
            X, self.scaling.transform_query_rows(matrix, keep_outliers=True)[:, column]
        )

    def _predict_block(
        self, block: GroupBlock, cell_mask: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """Return the missing cells' point estimates and variances, of shape (2, rows, columns)."""
        group_level = self.model.group_level
        result = np.zeros((2, *block.rows.shape))
        query_mask = np.isnan(block.matrix).take(self.active_columns, axis=1) & cell_mask
        for column in () if group_level is None else group_level.columns.tolist():
            if group_level is not None and (missing_mask := query_mask[:, column].copy()).any():
                prediction = group_level.predict(block.rows, block.panel, column, block.is_causal)
                if block.layout.n_labels[column]:
                    prediction = np.c_[prediction.argmax(axis=1), np.zeros(len(prediction))]
                result[:, missing_mask, column] = prediction[missing_mask].T
                query_mask[:, column] = False
        predictions = block.predict(np.flatnonzero(query_mask.any(axis=0)).tolist(), workers)
        for column in predictions.keys() & block.stacked.outage_stacks.keys():
            rows = np.flatnonzero(query_mask[:, column] & block.find_outage_rows(column))
            if len(rows):
                experts = combine_outage_experts(predictions[column].take(rows))
                stack = block.stacked.outage_stacks[column]
                result[:, rows, column] = stack.predict_moments(experts)
                query_mask[rows, column] = False
        row_batches = block.split_query_rows(query_mask)
        task = partial(self._predict_stacked_moments, block, predictions, query_mask)
        for rows, prediction in zip(
            row_batches, workers.map(task, row_batches, "rows"), strict=True
        ):
            result[:, rows] += np.where(query_mask[rows], prediction, 0.0)
        return result

    def _predict_labels(
        self, X: np.ndarray, column: int, row_indices: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """Return the stacked probabilities of the active `column` in `row_indices`."""
        is_queried = np.zeros(len(self.context.groups), bool)
        is_queried[row_indices] = True
        output_indices = is_queried.cumsum() - 1
        probabilities = np.empty((is_queried.sum(), self.blanket.layout.n_labels[column]))
        for part, block in self._iter_blocks(X):
            block_indices = part.source_indices
            row_mask = is_queried[block_indices] & part.output_mask
            query_mask = build_column_mask(block.rows, column) & row_mask[:, None]
            prediction = block.predict([column], workers)[column]
            task = partial(self._predict_block_proba, block, prediction, query_mask, column)
            batches = block.split_query_rows(query_mask)
            for batch, result in zip(batches, workers.map(task, batches, "rows"), strict=True):
                probabilities[output_indices[block_indices[batch]]] = result
        return probabilities[output_indices[row_indices]]

    def _predict_stacked_moments(
        self,
        block: GroupBlock,
        predictions: dict[int, MixedPrediction],
        query_mask: np.ndarray,
        rows: np.ndarray,
    ) -> np.ndarray:
        row_moments = block.predict_row_moments(query_mask, rows)
        result = np.array([row_moments.get_point_estimates(block.layout), row_moments.variances])
        for column, prediction in predictions.items():
            missing_mask = query_mask[rows, column]
            arguments = column, prediction, rows, missing_mask, row_moments
            if block.layout.n_labels[column]:
                terms = block.build_label_terms(*arguments)
                probabilities = predict_log_linear_pool(terms, block.stacked.label_weights[column])
                result[0, missing_mask, column] = probabilities.argmax(axis=1)
            else:
                stack = block.stacked.numeric_stacks[column]
                experts = block.build_experts(*arguments)
                result[:, missing_mask, column] = stack.predict_moments(experts)
        return result

    def _predict_block_proba(
        self,
        block: GroupBlock,
        prediction: MixedPrediction,
        query_mask: np.ndarray,
        column: int,
        rows: np.ndarray,
    ) -> np.ndarray:
        row_moments = block.predict_row_moments(query_mask, rows)
        terms = block.build_label_terms(
            column, prediction, rows, query_mask[rows, column], row_moments
        )
        return predict_log_linear_pool(terms, block.stacked.label_weights[column])

    def _predict_mixtures(
        self,
        rows: np.ndarray,
        prediction: MixedPrediction,
        has_outlier: np.ndarray,
        is_causal: np.ndarray,
        is_outage: np.ndarray,
        column: int,
        batch: slice,
    ) -> GaussianMixtures:
        rows = rows[batch]
        moments = self.blanket.predict_moments(rows, build_column_mask(rows, column))
        experts = combine_experts(
            prediction.take(batch),
            moments.means[:, column],
            moments.variances[:, column],
            has_outlier[batch],
        )
        row_mixtures = as_mixtures(self.blanket.predict_distribution(rows, column))
        outage_experts = combine_outage_experts(prediction.take(batch))
        parts = []
        for stacked, mask in (
            (self.model.bidirectional, ~is_causal[batch]),
            (self.model.causal, is_causal[batch]),
        ):
            if stacked is not None and (selected := mask & ~is_outage[batch]).any():
                mixtures = stacked.numeric_stacks[column].predict_mixtures(experts, row_mixtures)
                parts.append((selected, mixtures))
            if stacked is not None and (selected := mask & is_outage[batch]).any():
                normals = outage_experts.build_row_normals()
                mixtures = stacked.outage_stacks[column].predict_mixtures(outage_experts, normals)
                parts.append((selected, mixtures))
        return select_mixtures(parts) if parts else row_mixtures

    def _predict_constant_column(self, X: np.ndarray, column: int) -> np.ndarray:
        """Return each row's label probabilities, or mean and variance, given the other rows."""
        assert self.model.group_level is not None
        active_index = self.standardizer.get_active_index(column)
        n_labels = self.blanket.layout.n_labels[active_index]
        predictions = np.empty((len(X), n_labels or 2))
        for part, block in self._iter_blocks(X):
            predictions[part.output_indices] = self.model.group_level.predict(
                block.rows, block.panel, active_index, block.is_causal
            )[part.output_mask]
        values = self._find_other_values(X, column)[:, None]
        if n_labels:
            point_masses = values == np.arange(n_labels)
        else:
            point_masses = np.c_[values, np.full(len(X), OBSERVED_CONSTANT_VARIANCE)]
        return np.where(np.isnan(values), predictions, point_masses)


def build_normals(moments: np.ndarray, batch: slice) -> GaussianMixtures:
    """Return normal distributions from the rows `batch` of (mean, variance) `moments`."""
    means, variances = np.hsplit(moments[batch], 2)
    return GaussianMixtures(np.ones(means.shape), means, np.sqrt(variances))
