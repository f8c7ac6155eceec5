"""The mean regression of a numeric column that the other columns predict closely.

A tilt of the raw values cannot be narrower than their bins. If the unexplained variance is
small, the tilt models the residuals instead, on the raw or the log scale.
"""

from typing import NamedTuple

import numpy as np

from skmbm.imputation.features.basis import ChainState, FeatureKind
from skmbm.imputation.grid_kernels import add_linear_terms
from skmbm.imputation.regression import fit_forward_selection


class MeanRegression(NamedTuple):
    """A linear function of numeric columns, or their logarithms, and of features."""

    use_log: bool
    numeric_columns: np.ndarray
    log_floors: np.ndarray  # per column: 0 for the raw scale, else the lower clip of the logarithm
    feature_indices: np.ndarray
    slopes: np.ndarray
    intercept: float
    unexplained_fraction: float  # of the variance
    prediction_bounds: tuple[float, float]  # limit extrapolation on the log scale

    def predict(self, state: ChainState, rows: np.ndarray) -> np.ndarray:
        """Return the prediction for `rows`, on the regression's scale."""
        predictions = np.full(len(rows), self.intercept, float)
        numbers = state.values, self.numeric_columns, state.basis.centers, self.log_floors
        add_linear_terms(*numbers, self.slopes, rows, predictions)
        if len(self.feature_indices):
            features = state.features[self.feature_indices[:, None], rows]
            predictions += self.slopes[len(self.numeric_columns) :] @ features
        if self.use_log:
            lower, upper = self.prediction_bounds
            return np.minimum(np.maximum(predictions, lower), upper)
        return predictions

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Transform `values` to the regression's scale."""
        return np.log(np.maximum(values, 1e-300)) if self.use_log else values

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Invert `transform`."""
        return np.exp(np.minimum(values, 345)) if self.use_log else values


def fit_mean_regression(
    state: ChainState,
    column: int,
    rows: np.ndarray,
    weights: np.ndarray,
    input_mask: np.ndarray,
) -> MeanRegression:
    """Fit the regression on both scales, and keep the one with the greater likelihood."""
    basis = state.basis
    values = state.values[column, rows]
    numeric_columns = basis.column_of_feature[input_mask & (basis.kinds == FeatureKind.LINEAR)]
    feature_indices = np.flatnonzero(input_mask & (basis.kinds >= FeatureKind.INDICATOR))
    minima = np.array([basis.grids[j].values[0] for j in numeric_columns])
    numbers = state.values[numeric_columns].take(rows, axis=1)
    numbers = np.where(np.isnan(numbers), basis.centers[numeric_columns, None], numbers)
    inputs = np.concatenate([numbers, state.features[feature_indices].take(rows, axis=1)])
    fractions = weights / weights.sum()
    fits = []
    for use_log in [False, True][: 1 + (values.min() > 0)]:
        log_floors = np.maximum(minima, 0) / 10 * use_log
        target = np.log(values) if use_log else values
        log_indices = log_floors.nonzero()[0]
        inputs[log_indices] = np.log(
            np.maximum(numbers[log_indices], log_floors[log_indices, None])
        )
        selected, slopes, intercept, residuals = fit_forward_selection(inputs, target, weights)
        target_mean = target @ fractions
        variance = (target - target_mean) ** 2 @ fractions
        selected_numeric = selected[selected < len(numeric_columns)]
        unexplained_fraction = residuals**2 @ fractions / (variance + 1e-300)
        selected_features = selected[len(selected_numeric) :] - len(numeric_columns)
        margin = np.ptp(target) if use_log else np.inf
        prediction_bounds = target.min() - margin, target.max() + margin
        fit = MeanRegression(
            use_log,
            numeric_columns[selected_numeric],
            log_floors[selected_numeric],
            feature_indices[selected_features],
            slopes,
            intercept,
            unexplained_fraction,
            prediction_bounds,
        )
        # The Laplace likelihood, so that a few outliers do not determine the scale.
        log_scale = np.log(np.abs(residuals) @ weights + 1e-300) + use_log * target_mean
        fits.append((log_scale + 0.02 * use_log, use_log, fit))
    return min(fits)[2]
