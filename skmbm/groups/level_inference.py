"""Predictions in which a column that is constant at any level has one value per group."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.groups.constant_columns import compute_group_modes
from skmbm.groups.history import GroupHistory
from skmbm.groups.inference import (
    OBSERVED_CONSTANT_VARIANCE,
    GroupedInference,
    TableContext,
    build_normals,
)
from skmbm.groups.levels import GroupHierarchy
from skmbm.groups.row_hashes import RowHashes
from skmbm.models.blanket.table_inference import BatchPredictor, MomentConverter
from skmbm.models.conditional import as_mixtures


@dataclass(frozen=True)
class MultilevelInference(GroupedInference):
    """Inference in the primary groups, with the constant columns of the other levels.

    Attributes
    ----------
    column_levels : dict
        For each column that is constant at another level, the inference in that level's groups.
    """

    column_levels: dict[int, GroupedInference]

    @classmethod
    def from_primary(
        cls,
        primary: GroupedInference,
        hierarchy: GroupHierarchy,
        hashes: RowHashes,
        history: GroupHistory,
    ) -> MultilevelInference:
        """Extend the inference `primary` for the table with `hashes` to the other levels."""
        column_levels: dict[int, GroupedInference] = {}
        for index, level in enumerate(hierarchy.levels, 1):
            if len(level.constant_columns):
                causal_after = primary.context.causal_after
                context = TableContext.from_hashes(hashes, history, causal_after, index)
                inference = GroupedInference.from_model(primary.model, context)
                column_levels |= dict.fromkeys(level.constant_columns.tolist(), inference)
        return cls(
            primary.standardizer,
            primary.blanket,
            primary.ranges,
            primary.model,
            primary.context,
            column_levels,
        )

    def _append_history(self, X: np.ndarray, is_causal: bool) -> np.ndarray:
        return super()._append_history(self._broadcast_level_constants(X, is_causal), is_causal)

    def _assign_moments(
        self, X: np.ndarray, column_mask: np.ndarray, convert: MomentConverter, workers: Workers
    ) -> None:
        unknown_mask = np.isnan(self._broadcast_level_constants(X))
        super()._assign_moments(X, column_mask, convert, workers)
        for column in self.column_levels:
            if (rows := unknown_mask[:, column]).any():
                values = np.where(rows, X[:, column], np.nan)[:, None]
                is_categorical = bool(self.scaling.layout.n_labels[column])
                X[rows, column] = self._aggregate(X, column, values, is_categorical)[rows, 0]

    def _predict_distribution(
        self, X: np.ndarray, column: int, row_indices: np.ndarray, workers: Workers
    ) -> BatchPredictor:
        if column not in self.column_levels:
            return super()._predict_distribution(X, column, row_indices, workers)
        values = self.column_levels[column]._find_other_values(X, column)[:, None]
        X_masked = np.where(np.arange(X.shape[1]) == column, np.nan, X)
        predict = super()._predict_distribution(X_masked, column, np.arange(len(X)), workers)
        if isinstance(predictions := predict(slice(0, len(X))), np.ndarray):
            probabilities = self._aggregate(X, column, predictions)
            point_masses = values == np.arange(probabilities.shape[1])
            return np.where(np.isnan(values), probabilities, point_masses)[row_indices].__getitem__
        weights, means, scales = as_mixtures(predictions)
        mean = (weights * means).sum(axis=1, keepdims=True)
        variance = (weights * (scales**2 + (means - mean) ** 2)).sum(axis=1)
        moments = self._aggregate(X, column, np.c_[mean, variance])
        point_masses = np.c_[values, np.full(len(X), OBSERVED_CONSTANT_VARIANCE)]
        return partial(
            build_normals, np.where(np.isnan(values), moments, point_masses)[row_indices]
        )

    def _find_scored_rows(self, X: np.ndarray, column: int) -> np.ndarray:
        rows = super()._find_scored_rows(X, column)
        if column not in self.column_levels:
            return rows
        return rows[np.isnan(self.column_levels[column]._find_other_values(X, column)[rows])]

    def _broadcast_level_constants(self, X: np.ndarray, is_causal: bool = False) -> np.ndarray:
        """Return `X` with each column in `column_levels` filled from its group's other rows.

        If `is_causal`, every row reads earlier rows only, or it would pass on a later row's value.
        """
        for column, level in self.column_levels.items():
            if is_causal:
                level = replace(level, context=level.context._replace(causal_after=-np.inf))
            X = level.broadcast_constants(X, np.array([column]))
        return X

    def _aggregate(
        self, X: np.ndarray, column: int, values: np.ndarray, use_mode: bool = False
    ) -> np.ndarray:
        """Return the mean or mode of the rows' `values` in each group at the level of `column`.

        A row that must read no later row gets the value of its group's first such row.
        """
        level = self.column_levels[column]
        padding = np.full((len(level.context.history_rows), values.shape[1]), np.nan)
        padded_values = np.vstack([values, padding])
        result = values.copy()
        for part in level.sort_rows(X, len(padded_values) + 1):
            panel = part.panel
            sorted_values = padded_values[part.source_indices]
            if part.is_causal:
                has_value = ~np.isnan(sorted_values[:, 0]) & part.output_mask
                indices = np.where(has_value, range(len(panel)), len(panel) - 1)
                group_values = sorted_values[np.minimum.reduceat(indices, panel.group_starts)]
            elif use_mode:
                group_values = compute_group_modes(sorted_values[:, 0], panel)[:, None]
            else:
                group_values = panel.average_by_group(sorted_values)
            result[part.output_indices] = group_values[panel.group_ids[part.output_mask]]
        return result
