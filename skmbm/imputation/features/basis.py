"""The state of a chain: a complete table, and the features derived from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from skmbm.imputation.features.context import ChainContext
from skmbm.imputation.grid_kernels import COMPRESSION_THRESHOLD
from skmbm.imputation.grids import CategoricalGrid, NumericGrid, ValueGrid

# Limits the steps whose cost is quadratic in the number of input features.
MAX_PAIRED_FEATURE_COUNT = 100


class FeatureKind(IntEnum):
    """A numeric column has the kinds LINEAR to ATOM_INDICATOR, in this order."""

    CONSTANT = 0
    LINEAR = 1
    NORMAL = 2
    HYPERBOLA = 3
    SINE = 4
    ATOM_INDICATOR = 5
    INDICATOR = 6  # of a category
    AUXILIARY = 7


@dataclass(frozen=True)
class FeatureBasis:
    """The layout of the feature matrix. Feature 0 is the constant 1.

    Attributes
    ----------
    grids : dict
        The grid of each modelled column.
    feature_slices : dict
        The slice of features derived from each column.
    auxiliary_slices : dict
        The slice of auxiliary features that only that column's conditional uses.
    column_of_feature, kinds : ndarray of shape (features,)
    """

    grids: Mapping[int, ValueGrid]
    feature_slices: dict[int, slice]
    auxiliary_slices: dict[int, slice]
    column_of_feature: np.ndarray
    kinds: np.ndarray

    @classmethod
    def from_grids(
        cls, grids: Mapping[int, ValueGrid], auxiliary_counts: Mapping[int, int]
    ) -> FeatureBasis:
        """Build the layout from `grids` and each column's number of auxiliary features."""
        column_of_feature = [-1]
        kinds = [FeatureKind.CONSTANT]
        feature_slices = {}
        auxiliary_slices = {}
        for column, grid in grids.items():
            n_statistics, n_bins = grid.statistics.shape
            column_kinds = [FeatureKind.INDICATOR] * n_statistics
            if isinstance(grid, NumericGrid):
                column_kinds = [
                    FeatureKind.LINEAR,
                    FeatureKind.NORMAL,
                    FeatureKind.HYPERBOLA,
                    FeatureKind.SINE,
                ][: max(n_bins - 1, 1)]
                column_kinds += [FeatureKind.ATOM_INDICATOR] * (
                    not np.isnan(grid.atom) and n_bins > 5
                )
            feature_slices[column] = slice(len(kinds), len(kinds) + len(column_kinds))
            column_kinds += [FeatureKind.AUXILIARY] * auxiliary_counts.get(column, 0)
            auxiliary_slices[column] = slice(
                feature_slices[column].stop, len(kinds) + len(column_kinds)
            )
            column_of_feature += [column] * len(column_kinds)
            kinds += column_kinds
        return cls(
            grids, feature_slices, auxiliary_slices, np.array(column_of_feature), np.array(kinds)
        )

    @cached_property
    def linear_indices(self) -> np.ndarray:
        """The indices of the features that a linear regression would use."""
        return np.flatnonzero(
            (self.kinds == FeatureKind.LINEAR) | (self.kinds == FeatureKind.INDICATOR)
        )

    @cached_property
    def centers(self) -> np.ndarray:
        """The mean of each numeric column, by its index; 0 for another column."""
        centers = np.zeros(max(self.grids) + 1)
        for column, grid in self.grids.items():
            if isinstance(grid, NumericGrid):
                centers[column] = grid.center
        return centers

    def get_numeric_grid(self, column: int) -> NumericGrid:
        """Return the grid of `column`, which must be numeric."""
        grid = self.grids[column]
        assert isinstance(grid, NumericGrid)
        return grid

    def get_score_indices(self, input_mask: np.ndarray) -> np.ndarray:
        """Return the indices in `input_mask` that represent columns on a bounded scale."""
        is_linear_only = (self.kinds == FeatureKind.LINEAR) & (
            np.r_[self.kinds[1:], FeatureKind.CONSTANT] != FeatureKind.NORMAL
        )
        return np.flatnonzero(
            input_mask
            & (
                is_linear_only
                | (self.kinds == FeatureKind.NORMAL)
                | (self.kinds >= FeatureKind.INDICATOR)
            )
        )

    def compute_linear_feature(self, feature_index: int, values: np.ndarray) -> np.ndarray:
        """Return the indicator or unclipped standardised `values` for `feature_index`."""
        column = self.column_of_feature[feature_index]
        if isinstance(grid := self.grids[column], NumericGrid):
            return np.where(np.isnan(values), 0, (values - grid.center) / grid.scale)
        assert isinstance(grid, CategoricalGrid)
        offset = feature_index - self.feature_slices[column].start
        return grid.centered_statistics[offset].take(grid.to_codes(values))

    def expand_column(self, column: int, values: np.ndarray) -> np.ndarray:
        """Return the (features, rows) expansion of `values`; 0 for a missing value."""
        feature_slice = self.feature_slices[column]
        result = np.empty((feature_slice.stop - feature_slice.start, len(values)), np.float32)
        self.write_expansion(column, values, np.arange(len(values)), result)
        return result

    def write_expansion(
        self, column: int, values: np.ndarray, rows: np.ndarray, out: np.ndarray
    ) -> None:
        """Write the expansion of `values` to ``out[:, rows]``."""
        grid = self.grids[column]
        if isinstance(grid, NumericGrid):
            grid.write_features(values, rows, out)
        else:
            assert isinstance(grid, CategoricalGrid)
            out[:, rows] = grid.centered_statistics.take(grid.to_codes(values), axis=1)


class ChainState:
    """A column-major table of encoded values, with its features kept synchronised.

    In a grouped model, `context` holds the chain's group and time effects.
    """

    def __init__(self, basis: FeatureBasis, values: np.ndarray, features: np.ndarray) -> None:
        self.context: ChainContext | None = None
        self.basis = basis
        self.values = values
        self.features = features

    @classmethod
    def from_matrix(cls, basis: FeatureBasis, matrix: np.ndarray) -> ChainState:
        """Create a state from the (rows, columns) `matrix`."""
        features = np.zeros((len(basis.kinds), len(matrix)), np.float32)
        state = cls(basis, matrix.T.copy(), features)
        features[0] = 1
        for column, feature_slice in basis.feature_slices.items():
            features[feature_slice] = basis.expand_column(column, state.values[column])
        return state

    def copy(self) -> ChainState:
        """Return a copy with independent `values` and `features`, and no `context`."""
        return ChainState(self.basis, self.values.copy(), self.features.copy())

    def is_group_level(self, column: int) -> bool:
        """Return whether `column` has one value per group of `context`."""
        return self.context is not None and self.context.get_representative_rows(column) is not None

    def get_unclipped_features(
        self, feature_indices: Sequence[int] | np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return `feature_indices` in `rows`, without compression of linear features."""
        result = self.features[feature_indices].take(rows, axis=1).astype(np.float64)
        # Stored features are exact up to `COMPRESSION_THRESHOLD`.
        for index in np.flatnonzero(
            np.abs(result).max(axis=1, initial=0) > COMPRESSION_THRESHOLD
        ).tolist():
            if self.basis.kinds[feature_index := feature_indices[index]] == FeatureKind.LINEAR:
                result[index] = self.basis.compute_linear_feature(
                    feature_index,
                    self.values[self.basis.column_of_feature[feature_index]].take(rows),
                )
        return result

    def set_values(self, column: int, rows: np.ndarray, values: np.ndarray) -> None:
        """Set `column` to `values` in `rows`, and update its features."""
        self.values[column][rows] = values
        if feature_slice := self.basis.feature_slices.get(column):
            self.basis.write_expansion(column, values, rows, self.features[feature_slice])
