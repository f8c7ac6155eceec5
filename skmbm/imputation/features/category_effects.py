"""Random effects of the categories that are too rare for a separate feature."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from skmbm.imputation.features.basis import MAX_PAIRED_FEATURE_COUNT, ChainState
from skmbm.imputation.grids import CategoricalGrid, ValueGrid
from skmbm.imputation.problem import VariableSpec
from skmbm.numerics.linear import solve_ridge
from skmbm.numerics.statistics import estimate_variance_ratio

_MAX_TARGET_COUNT = 4  # Of a categorical column's indicators.


def has_rare_categories(grid: ValueGrid) -> bool:
    """Return whether the last bin of `grid` contains several categories."""
    return isinstance(grid, CategoricalGrid) and len(grid.values) > len(grid.masses)


@dataclass(frozen=True)
class RareCategoryEffects:
    """Random effects of one column's rare categories on another column."""

    category_column: int
    rows: np.ndarray  # that observe the other column
    residuals: np.ndarray  # (statistics, rows), from its regression on the other columns
    variance_ratios: np.ndarray  # (statistics,)

    @classmethod
    def fit(
        cls,
        state: ChainState,
        category_column: int,
        rows: np.ndarray,
        targets: np.ndarray,
        feature_indices: np.ndarray,
    ) -> RareCategoryEffects:
        """Regress the (statistics, rows) `targets` on `feature_indices`."""
        inputs = state.features[np.r_[0, feature_indices]].take(rows, axis=1).astype(float)
        residuals = targets - solve_ridge(inputs.T, targets.T, 1.0).T @ inputs
        codes = get_rare_codes(state, category_column)[rows]
        ratios = [
            estimate_variance_ratio(codes[codes > 0], row_values[codes > 0])
            for row_values in residuals
        ]
        return cls(category_column, rows, residuals, np.array(ratios))

    def is_usable(self, excluded_columns: Collection[int]) -> bool:
        """Return whether the categories' column is not among `excluded_columns`."""
        return self.category_column not in excluded_columns

    def compute_features(self, state: ChainState, rng: np.random.Generator) -> np.ndarray:
        """Return each row's shrunken leave-one-out mean residuals, and their uncertainty."""
        codes = get_rare_codes(state, self.category_column)
        counts = np.bincount(codes[self.rows], minlength=codes.max() + 1)[codes]
        counts[self.rows] -= 1
        result = np.empty((len(self.variance_ratios) + 1, len(codes)))
        for row_values, residuals, ratio in zip(
            result, self.residuals, self.variance_ratios, strict=False
        ):
            row_values[:] = np.bincount(codes[self.rows], residuals, codes.max() + 1)[codes]
            row_values[self.rows] -= residuals
            row_values *= ratio / (1 + ratio * counts)
        result[-1] = 1 / np.sqrt(1 + counts)
        return result * (codes > 0)


def get_rare_codes(state: ChainState, column: int) -> np.ndarray:
    """Return each row's code plus one, or 0 if its category is frequent or inapplicable."""
    grid = state.basis.grids[column]
    values = state.values[column]
    codes = np.nan_to_num(values, nan=grid.values[0])
    return np.where(grid.find_bins(codes) == len(grid.masses) - 1, codes + 1, 0).astype(np.intp)


def fit_category_effects(
    state: ChainState, column: int, variable: VariableSpec, rows: np.ndarray
) -> list[RareCategoryEffects]:
    """Fit, on `rows`, the effects on `column` of each of its inputs that has rare categories."""
    basis = state.basis
    category_columns = [
        j
        for j, grid in basis.grids.items()
        if j != column and variable.input_mask[j] and has_rare_categories(grid)
    ]
    if not category_columns:
        return []
    input_mask = variable.input_mask[basis.column_of_feature] & (basis.column_of_feature != column)
    covariates = basis.get_score_indices(input_mask)[:MAX_PAIRED_FEATURE_COUNT]
    n_targets = _MAX_TARGET_COUNT if variable.n_categories else 1
    targets = state.features[basis.feature_slices[column]][:n_targets, rows].astype(float)
    return [RareCategoryEffects.fit(state, j, rows, targets, covariates) for j in category_columns]
