"""Detection of small, nearly collinear column sets, robust to missing values and outliers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skmbm.numerics.linear import NormalEquations, invert_regularized

MAX_TERM_COUNT = 40
MAX_RESIDUAL_STD_RATIO = 0.1  # Relative to the largest std of an identity's terms.
_MIN_EXTRA_ROW_COUNT = 6  # Complete rows that a fit needs in addition to its number of terms.
_FIT_ROW_COUNT = 400
_SCREENING_ROW_COUNT = 150
_SCREENING_STEP_COUNT = 6
_MIN_EXPLAINED_FRACTION = 0.7  # Missing values and outliers lower an exact relation's R² this far.
_MIN_GAIN = 0.04  # The strongest remaining term of a sum explains a larger fraction.
_MAX_TRIMMED_FRACTION = 0.06  # Of the rows, excluded from a fit as outliers.
_RIDGE = 1e-11
_SCREENING_RIDGE = 1e-6
_EXACT_FIT_VARIANCE = 1e-16  # Residual variance of a standardized column that counts as 0.


class NearDependence(NamedTuple):
    """``coefficients @ row[indices]`` is nearly constant.

    Attributes
    ----------
    indices : ndarray
        In increasing order.
    coefficients, standard_errors : ndarray
    residual_std, scale : float
        The standard deviation of the sum, and the largest one of its terms.
    """

    indices: np.ndarray
    coefficients: np.ndarray
    standard_errors: np.ndarray
    residual_std: float
    scale: float


class _TrimmedFit(NamedTuple):
    inputs: list[int]
    rows: np.ndarray
    design: np.ndarray  # centered on the inliers
    inlier_mask: np.ndarray
    inverse_gram: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray
    variance: float

    @property
    def standard_errors(self) -> np.ndarray:
        return np.sqrt(
            max(self.variance, _EXACT_FIT_VARIANCE) * np.abs(self.inverse_gram.diagonal())
        )


@dataclass(frozen=True)
class StepwiseRegressions:
    """Sparse regressions of each column on the others.

    Attributes
    ----------
    X_filled : ndarray
        Standardized columns, with missing values set to 0 and outliers clipped.
    observed_mask : ndarray of bool
        False for missing values and outliers.
    scales : ndarray
    """

    X_filled: np.ndarray
    observed_mask: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_cells(cls, cells: np.ndarray) -> StepwiseRegressions:
        """Standardize `cells`. An identity holds in any subset, so outliers can be masked."""
        missing_mask = np.isnan(cells)
        zero_mask = cells == 0
        n_observed = (~missing_mask).sum(axis=0)
        # In a column that is mostly zero, the nonzero values define the outlier limits.
        zero_mask &= 2 * zero_mask.sum(axis=0) > n_observed
        ranks = np.outer([0.1, 0.9], n_observed - zero_mask.sum(axis=0) - 1).round().astype(np.intp)
        low, high = np.take_along_axis(
            np.sort(np.where(zero_mask, np.nan, cells), axis=0), ranks, 0
        )
        zero = np.where(zero_mask.any(axis=0), 0, np.nan)
        low = np.fmin(low, zero)
        high = np.fmax(high, zero)
        max_distance = np.where(high > low, high - low, np.inf)
        observed_mask = (cells >= low - max_distance) & (cells <= high + max_distance)
        clipped = np.nan_to_num(np.clip(cells, low - max_distance, high + max_distance))
        X_filled = (clipped - clipped.sum(axis=0) / np.maximum(n_observed, 1)) * ~missing_mask
        largest = np.maximum(np.abs(X_filled).max(axis=0), 1e-300)  # Its square could overflow.
        squares = ((X_filled / largest) ** 2).sum(axis=0) / np.maximum(n_observed, 1)
        scales = largest * np.maximum(np.sqrt(squares), 1e-8)
        return cls(np.divide(X_filled, scales, order="C"), observed_mask, scales)

    def screen_columns(self, rounding_errors: np.ndarray) -> list[int]:
        """Return the columns that the others may explain to within rounding, by decreasing R².

        `rounding_errors` bounds the error of each column's cells.
        """
        # Rounding explains at most a column's whole variance.
        errors = np.minimum(rounding_errors, self.scales) / self.scales
        is_candidate = self._find_exact_fits(errors)
        if not is_candidate.any():
            return []
        return [j for j in self._rank_explained_columns() if is_candidate[j]]

    def _find_exact_fits(self, errors: np.ndarray) -> np.ndarray:
        """Return a mask of the columns whose regression on all others leaves only `errors`.

        It needs complete rows; without them, every column passes. More inputs and more trimming
        than an identity has only lower the residual, so no term of an identity is missed.
        """
        cells = self.X_filled[self.observed_mask.all(axis=1)][:_FIT_ROW_COUNT]
        if len(cells) < 2 * (cells.shape[1] + _MIN_EXTRA_ROW_COUNT):
            return np.ones(cells.shape[1], bool)
        inliers = cells
        for _ in range(_SCREENING_STEP_COUNT):
            centered = inliers - inliers.mean(axis=0)
            precision = invert_regularized(centered.T @ centered / len(inliers), _SCREENING_RIDGE)
            distances = np.einsum("ij,ij->i", centered @ precision, centered)
            inliers = inliers[distances.argsort()[: -int(_MAX_TRIMMED_FRACTION * len(cells) + 1)]]
        variances = 1 / precision.diagonal()
        slopes = precision * variances[:, None]
        noise = slopes**2 @ (errors**2 + 2 * _SCREENING_RIDGE)
        return variances <= np.minimum(
            noise, (MAX_RESIDUAL_STD_RATIO * np.abs(slopes).max(axis=1)) ** 2
        )

    def _rank_explained_columns(self) -> list[int]:
        """Return the columns that the others nearly explain, by decreasing R².

        A few steps move missing values toward their conditional means, which sharpens exact
        relations.
        """
        n_rows = max(_SCREENING_ROW_COUNT, 8 * self.X_filled.shape[1])
        row_indices = np.argsort(-self.observed_mask.sum(axis=1), kind="stable")[:n_rows]
        X_filled = self.X_filled[row_indices]
        missing_mask = ~self.observed_mask[row_indices]
        inliers = X_filled
        imputation_variance = np.zeros(X_filled.shape[1])
        for _ in range(_SCREENING_STEP_COUNT):
            center = inliers.mean(axis=0)
            variances = inliers.var(axis=0)
            precision = _compute_precision(inliers - center, imputation_variance + _SCREENING_RIDGE)
            # variance missing from the imputations
            imputation_variance = missing_mask.mean(axis=0) / precision.diagonal()
            gradients = (X_filled - center) @ precision
            # One exact line search on each row's Mahalanobis distance, over its missing values.
            step = missing_mask * gradients / precision.diagonal()
            curvature = np.einsum("ij,ij->i", step @ precision, step)
            step_size = np.einsum("ij,ij->i", step, gradients) / np.maximum(curvature, 1e-300)
            distances = (
                np.einsum("ij,ij->i", X_filled - center, gradients) - step_size**2 * curvature
            )
            X_filled -= step_size[:, None] * step
            inliers = X_filled[
                np.argsort(distances)[: len(X_filled) - int(_MAX_TRIMMED_FRACTION * len(X_filled))]
            ]
        unexplained = 1 / (precision.diagonal() * np.maximum(variances, 1e-300))
        order = np.argsort(unexplained, kind="stable")
        return order[unexplained[order] < 1 - _MIN_EXPLAINED_FRACTION].tolist()

    def find_dependence(self, target: int) -> NearDependence | None:
        """Select inputs for `target` stepwise, fitting each set on its complete rows."""
        fit = self._fit_trimmed(target, [])
        n_weak = 0
        for _ in range(2 * MAX_TERM_COUNT):
            if fit is None or len(fit.inputs) >= MAX_TERM_COUNT:
                break
            is_exact = fit.variance <= _EXACT_FIT_VARIANCE
            # After an exact fit, only a rare term can remain, in the rows trimmed as outliers.
            if is_exact and np.count_nonzero(~fit.inlier_mask) < 3:
                break
            best_column, gain = self._select_best_input(
                fit, fit.inlier_mask | is_exact, [target, *fit.inputs]
            )
            n_weak += gain < max(_MIN_GAIN, 12 / len(fit.rows))  # 12 is a t value of 3.5
            if not gain or n_weak > 1 or (is_exact and gain < 0.5):
                break
            if (extended_fit := self._fit_trimmed(target, [*fit.inputs, best_column])) is None:
                break
            fit = self._prune_inputs(target, extended_fit, min_t_value=1)
            if fit is not None and best_column not in fit.inputs:
                break
        fit = fit and self._prune_inputs(target, fit, min_t_value=4)
        if fit is None or not fit.inputs:
            return None
        indices = np.array([target, *fit.inputs])
        slopes = np.r_[-1, fit.slopes]
        scale_ratios = self.scales[target] / self.scales[indices]
        order = indices.argsort()
        return NearDependence(
            indices[order],
            (slopes * scale_ratios)[order],
            (np.r_[0, fit.standard_errors] * scale_ratios)[order],
            float(np.sqrt(fit.variance) * self.scales[target]),
            float(np.abs(slopes).max() * self.scales[target]),
        )

    def _prune_inputs(
        self, target: int, fit: _TrimmedFit | None, min_t_value: float
    ) -> _TrimmedFit | None:
        """Drop the weakest input until all reach `min_t_value`, which adds complete rows."""
        while fit is not None and fit.inputs:
            t_values = np.abs(fit.slopes) / fit.standard_errors
            if t_values.min() >= min_t_value:
                break
            fit = self._fit_trimmed(target, np.delete(fit.inputs, t_values.argmin()).tolist())
        return fit

    def _fit_trimmed(self, target: int, inputs: list[int]) -> _TrimmedFit | None:
        """Regress `target` on `inputs` by least squares, iteratively trimming outliers."""
        columns = np.array([target, *inputs])
        rows = self.observed_mask.T[columns].all(axis=0).nonzero()[0][:_FIT_ROW_COUNT]
        if len(rows) < len(inputs) + _MIN_EXTRA_ROW_COUNT:
            return None
        cells = self.X_filled.take(rows, axis=0).take(columns, axis=1)
        inlier_mask = np.ones(len(rows), bool)
        n_inliers = len(rows)
        ridge = _RIDGE * np.eye(len(inputs))
        while True:
            centered = cells - inlier_mask @ cells / n_inliers
            moments = (centered.T * inlier_mask) @ centered
            # The jitter of `invert_regularized` would hide exact fits among collinear inputs.
            inverse_gram = np.linalg.inv(moments[1:, 1:] + ridge)
            slopes = inverse_gram @ moments[0, 1:]
            slopes += _RIDGE * inverse_gram @ slopes  # Remove the ridge bias from an exact fit.
            design = centered[:, 1:]
            residuals = centered[:, 0] - design @ slopes
            squares = residuals**2 * inlier_mask
            square_sum = float(squares.sum())
            is_outlier = squares > max(10 * square_sum / n_inliers, _EXACT_FIT_VARIANCE)
            n_remaining = n_inliers - np.count_nonzero(is_outlier)
            min_inlier_count = (1 - _MAX_TRIMMED_FRACTION) * len(rows) - 1
            if not inputs or not min_inlier_count <= n_remaining < n_inliers:
                variance = square_sum / max(n_inliers - len(inputs) - 1, 1)
                return _TrimmedFit(
                    inputs, rows, design, inlier_mask, inverse_gram, slopes, residuals, variance
                )
            inlier_mask = inlier_mask & ~is_outlier
            n_inliers = int(n_remaining)

    def _select_best_input(
        self, fit: _TrimmedFit, row_mask: np.ndarray, used_columns: list[int]
    ) -> tuple[int, float]:
        """Return the column that explains the most residual variance, and the fraction."""
        rows = fit.rows[row_mask]
        design = np.ones((len(rows), len(fit.inputs) + 1), order="F")
        design[:, 1:] = fit.design[row_mask]
        residuals = fit.residuals[row_mask]
        observed_mask = self.observed_mask.take(rows, axis=0).astype(np.float64)
        candidates = self.X_filled.take(rows, axis=0) * observed_mask
        n_observed = observed_mask.sum(axis=0)
        # Residualize each candidate on the design, in the rows where it is observed.
        products = (design.T[:, None] * design.T).reshape(-1, len(rows))
        moments = (products @ observed_mask).T.reshape(-1, design.shape[1], design.shape[1])
        moments += _RIDGE * np.eye(design.shape[1])
        slopes = np.linalg.solve(moments, (candidates.T @ design)[:, :, None])[:, :, 0]
        candidate_residuals = (candidates - design @ slopes.T) * observed_mask
        squared_norms = np.einsum("ij,ij->j", candidate_residuals, candidate_residuals)
        gains = (residuals @ candidate_residuals) ** 2 / np.maximum(
            squared_norms * (residuals**2 @ observed_mask), 1e-300
        )
        gains[(squared_norms < 1e-12) | (n_observed < len(used_columns) + _MIN_EXTRA_ROW_COUNT)] = 0
        gains[used_columns] = 0
        best_column = int(np.argmax(gains - 2 / np.maximum(n_observed, 1)))
        return best_column, float(gains[best_column])


def _compute_precision(centered: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Invert the covariance of `centered` plus diag(`noise`); Woodbury if rows are few."""
    n_rows, n_columns = centered.shape
    if 2 * n_rows > n_columns:
        return invert_regularized(centered.T @ centered / n_rows, noise)
    scaled = centered / noise
    return np.diag(1 / noise) - scaled.T @ NormalEquations(scaled @ centered.T, scaled).solve(
        n_rows
    )
