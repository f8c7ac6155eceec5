"""Joint Gaussian fitted by EM in float64: the linear model, also used for very wide tables."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.parallel import split_row_blocks
from skmbm._runtime.random import derive_seeds, draw_uniforms
from skmbm._runtime.simd import dot_rows
from skmbm.models.base import JointExpert, TrainingRows, build_normal_prediction
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.indicators import IndicatorEncoder
from skmbm.models.moments import Moments, build_column_mask
from skmbm.numerics.linear import invert_regularized
from skmbm.table.layout import Layout

MIN_GLOBAL_VARIANCE = 1e-10  # A variance estimated from all rows may be almost 0.
_RIDGE = 1e-9
_MAX_FACTOR_COUNT = 100


@compact_kernel
def _condition_rows(
    precision: np.ndarray,
    residuals: np.ndarray,
    variances: np.ndarray,
    noise: np.ndarray,
    weights: np.ndarray,
    scatter: np.ndarray,
    include_observed: bool,
    missing_indices: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
) -> None:
    """Replace each NaN in `residuals` by its conditional mean, and write its variance.

    With standard normal `noise` the results are draws instead. With `weights`, each row's
    weighted conditional covariance is added to the lower triangle of `scatter`. With
    `include_observed`, each observed cell gets its variance given the other observed cells.
    `lower` and `upper` are buffers for the Cholesky factor and its inverse, of shape
    (missing cells + 1, missing cells).
    """
    last = len(lower) - 1  # This row of `lower` holds a solution of the triangular system.
    for row in range(len(residuals)):
        n_missing = 0
        for dimension in range(len(precision)):
            if np.isnan(residuals[row, dimension]):
                missing_indices[n_missing] = dimension
                residuals[row, dimension] = 0.0
                n_missing += 1
        # With the missing block of the precision as L L', its covariance is U U' for U = inv(L').
        for j in range(n_missing):
            index = missing_indices[j]
            pivot = precision[index, index] - dot_rows(lower, j, lower, j, (0, j))
            reciprocal = 1 / math.sqrt(pivot if pivot > _RIDGE else _RIDGE)
            upper[j, j] = reciprocal
            for i in range(j):
                upper[i, j] = -dot_rows(lower, j, upper, i, (i, j)) * reciprocal
            for i in range(j + 1, n_missing):
                explained = dot_rows(lower, i, lower, j, (0, j))
                lower[np.uint64(i), j] = (
                    precision[index, missing_indices[np.uint64(i)]] - explained
                ) * reciprocal
            natural_mean = -dot_rows(precision, index, residuals, row, (0, len(precision)))
            lower[last, j] = (natural_mean - dot_rows(lower, j, lower, last, (0, j))) * reciprocal
        for i in range(n_missing * (len(noise) > 0)):
            lower[last, i] += noise[row, missing_indices[i]]
        for i in range(n_missing):
            index = missing_indices[i]
            residuals[row, index] = dot_rows(upper, i, lower, last, (i, n_missing))
            variances[row, index] = dot_rows(upper, i, upper, i, (i, n_missing))
            for j in range((i + 1) * (len(weights) > 0)):
                covariance = dot_rows(upper, i, upper, j, (i, n_missing))
                scatter[index, missing_indices[j]] += weights[row] * covariance
        for dimension in range(len(precision) * include_observed):
            if variances[row, dimension] == 0:
                pivot = precision[dimension, dimension]
                for i in range(n_missing):
                    explained = dot_rows(lower, i, lower, last, (0, i))
                    entry = (precision[dimension, missing_indices[i]] - explained) * upper[i, i]
                    lower[last, i] = entry
                    pivot -= entry * entry
                variances[row, dimension] = 1 / (pivot if pivot > _RIDGE else _RIDGE)


@dataclass(frozen=True)
class GaussianExpert(JointExpert):
    """Multivariate normal distribution of numeric columns and label indicators.

    Attributes
    ----------
    indicators : IndicatorEncoder
    mean : ndarray of shape (dimensions,)
    precision : ndarray of shape (dimensions, dimensions)
    shrinkage : float
        Weight of the factor model in the covariance of each EM step.
    variance_factor : float
        Multiplies the predicted variances of numeric cells, for the error of the parameters.
    """

    indicators: IndicatorEncoder
    mean: np.ndarray
    precision: np.ndarray
    shrinkage: float = 0.0
    variance_factor: float = 1.0

    min_variance = MIN_GLOBAL_VARIANCE

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        """The layout of the modelled columns."""
        return self.indicators.layout

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing cells in `query_mask`, given the observed `rows`."""
        return self.to_column_moments(
            *self.complete_rows(self.indicators.expand_rows(rows)), query_mask
        )

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return leave-one-out moments of the numeric `query_mask` cells of `training_rows`."""
        X_expanded = self.indicators.expand_rows(training_rows.rows)
        loo_residuals, variances = self.compute_loo_residuals(
            X_expanded, training_rows.weight_fractions
        )
        return self.to_column_moments(
            np.nan_to_num(X_expanded - loo_residuals), variances, query_mask
        )

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column_index`, which must be missing in all `rows`."""
        return build_normal_prediction(
            self.predict_moments(rows, build_column_mask(rows, column_index)),
            self.layout,
            column_index,
        )

    def to_column_moments(
        self, means: np.ndarray, variances: np.ndarray, query_mask: np.ndarray
    ) -> Moments:
        """Convert per-dimension `means` and `variances` to moments of the `query_mask` cells."""
        first_dimensions = self.indicators.column_of_dimension.searchsorted(
            np.arange(query_mask.shape[1])
        )
        result = Moments.from_query_mask(query_mask, self.layout)
        self.indicators.write_label_probabilities(means, variances, result)
        return result._replace(
            means=means.take(first_dimensions, 1),
            variances=self.variance_factor * variances.take(first_dimensions, 1),
        )

    def compute_loo_residuals(
        self, X_expanded: np.ndarray, weight_fractions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the leave-one-out residual and variance of each observed `X_expanded` cell."""
        completed, variances = self.complete_rows(X_expanded, include_observed=True)
        residuals = completed - self.mean
        weighted_residuals = residuals @ self.precision
        loo_residuals = weighted_residuals * variances
        distances = (residuals * weighted_residuals).sum(
            axis=1, keepdims=True
        ) - weighted_residuals * loo_residuals
        leverages = weight_fractions[:, None] * (1 + (1 - self.shrinkage) * distances)
        return loo_residuals / (1 - np.minimum(leverages, 0.9)), variances

    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample (rows, draws, columns) completions: labels sequentially, then numeric cells."""
        states = self.sample_missing_labels(rows, seeds)
        X_expanded = self.indicators.expand_rows(states)
        chain_indices, dimensions = np.nonzero(np.isnan(X_expanded))
        samples = self.sample_expanded_rows(X_expanded, seeds.ravel())[chain_indices, dimensions]
        states[chain_indices, self.indicators.column_of_dimension[dimensions]] = samples
        return states.reshape(*seeds.shape, rows.shape[1])

    def sample_expanded_rows(self, X_expanded: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample the missing values of `X_expanded`, whose labels must all be observed."""
        chain_indices, dimensions = np.nonzero(np.isnan(X_expanded))
        columns = self.indicators.column_of_dimension[dimensions]
        noise = np.zeros(X_expanded.shape)
        noise[chain_indices, dimensions] = ndtri(
            draw_uniforms(derive_seeds(seeds[chain_indices], columns))
        )
        return self.complete_rows(X_expanded, noise)[0]

    def complete_rows(
        self,
        X_expanded: np.ndarray,
        noise: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        scatter: np.ndarray | None = None,
        include_observed: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the conditional means and variances of `X_expanded`; see `_condition_rows`."""
        noise = np.empty((0, 0)) if noise is None else noise
        weights = np.empty(0) if weights is None else weights
        scatter = np.empty((0, 0)) if scatter is None else scatter
        precision = np.require(self.precision, None, ["C", "W"])
        n_dimensions = len(self.mean)
        residuals = np.subtract(X_expanded, self.mean, order="C")
        variances = np.zeros(X_expanded.shape)
        n_missing = max(1, int(np.isnan(X_expanded).sum(axis=1).max(initial=0)))
        missing_indices = np.empty(n_missing, np.uint64)
        workspace = np.empty((2, n_missing + 1, n_missing))
        for batch in split_row_blocks(
            len(X_expanded), 3 * 10**8 // (n_missing**3 + n_missing * n_dimensions + 300) + 1
        ):
            batch_args = residuals[batch], variances[batch], noise[batch], weights[batch]
            _condition_rows(
                precision, *batch_args, scatter, include_observed, missing_indices, *workspace
            )
        return residuals + self.mean, variances

    def run_em(
        self,
        table: np.ndarray,
        n_iterations: int,
        weights: np.ndarray | None = None,
        tolerance: float = 1e-6,
    ) -> GaussianExpert:
        """Run EM on `table` until the relative change in precision is below `tolerance`."""
        X_expanded = self.indicators.expand_rows(table)
        model = self
        for _ in range(n_iterations):
            previous_model = model
            (model, _) = model.run_em_step(X_expanded, weights)
            diagonal_sqrt = np.sqrt(np.abs(previous_model.precision.diagonal()))
            change = (model.precision - previous_model.precision) / diagonal_sqrt
            if np.abs(change / diagonal_sqrt[:, None]).max() < tolerance:
                break
        return model

    def restandardize_indicators(self) -> GaussianExpert:
        """Standardise the indicators by the model's moments, as the label log odds assume.

        The log odds of a rare label amplify any mismatch by the inverse of its frequency.
        """
        old_indicators = self.indicators
        numeric_mask = self.indicators.numeric_mask
        if numeric_mask.all():
            return self
        centers = old_indicators.centers + old_indicators.scales * self.mean
        centers = np.where(
            numeric_mask,
            0.0,
            np.clip(centers, old_indicators.centers / 4, (3 + old_indicators.centers) / 4),
        )
        scales = np.where(numeric_mask, 1.0, np.sqrt(centers * (1 - centers)))
        diagonal_sqrt = np.where(
            numeric_mask, 1.0, np.sqrt(np.abs(np.linalg.inv(self.precision).diagonal()))
        )
        return replace(
            self,
            indicators=old_indicators._replace(centers=centers, scales=scales),
            mean=self.mean * numeric_mask,
            precision=self.precision * np.outer(diagonal_sqrt, diagonal_sqrt),
        )

    def run_em_step(
        self, X_expanded: np.ndarray, weights: np.ndarray | None = None
    ) -> tuple[GaussianExpert, np.ndarray]:
        """Run one EM iteration on `X_expanded`; return the model and the E-step's completions."""
        weights = np.ones(len(X_expanded)) if weights is None else weights
        weights = weights / weights.sum()
        scatter = np.zeros(self.precision.shape)
        completed, _ = self.complete_rows(X_expanded, weights=weights, scatter=scatter)
        mean = weights @ completed
        centered = (completed - mean) * np.sqrt(weights)[:, None]
        covariance = centered.T @ centered + scatter + np.tril(scatter, -1).T
        if self.shrinkage:
            covariance += self.shrinkage * (
                fit_factor_covariance(covariance, len(X_expanded)) - covariance
            )
        # The indicators of a column sum to 1, so their singular covariance needs a larger ridge.
        ridge = np.where(self.indicators.numeric_mask, _RIDGE, 1e-3)
        return replace(self, mean=mean, precision=invert_regularized(covariance, ridge)), completed

    def add_covariance(self, covariance: np.ndarray) -> GaussianExpert:
        """Return the distribution after adding independent noise with `covariance`."""
        precision = np.linalg.inv(np.linalg.inv(self.precision) + covariance)
        return replace(self, precision=(precision + precision.T) / 2)


def choose_max_factor_count(n_rows: int, n_dimensions: int) -> int:
    """Return the number of principal components from which to select factors."""
    return max(1, min(n_dimensions // 2, n_rows // 4, _MAX_FACTOR_COUNT))


def select_factors(
    eigenvalues: np.ndarray, n_rows: int, n_dimensions: int
) -> tuple[np.ndarray, float]:
    """Return the mask of significant correlation `eigenvalues`, and the noise variance."""
    noise_variance = 1.0
    for _ in range(3):  # Marchenko-Pastur edge for the residual noise variance.
        keep_mask = eigenvalues > noise_variance * (1 + math.sqrt(n_dimensions / n_rows)) ** 2
        noise_variance = max(n_dimensions - eigenvalues[keep_mask].sum(), 0.0) / (
            n_dimensions - keep_mask.sum()
        )
    return keep_mask, noise_variance


def fit_factor_covariance(covariance: np.ndarray, n_rows: int) -> np.ndarray:
    """Approximate `covariance` by its significant principal components and its diagonal."""
    n_dimensions = len(covariance)
    scales = np.sqrt(covariance.diagonal() + _RIDGE)
    correlation = covariance / np.outer(scales, scales)
    max_factors = choose_max_factor_count(n_rows, n_dimensions)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)  # Faster than a partial decomposition.
    eigenvalues = eigenvalues[-max_factors:]
    eigenvectors = eigenvectors[:, -max_factors:]
    keep_mask, noise_variance = select_factors(eigenvalues, n_rows, n_dimensions)
    loadings = eigenvectors[:, keep_mask] * np.sqrt(
        np.maximum(eigenvalues[keep_mask] - noise_variance, 0)
    )
    factor_correlation = loadings @ loadings.T
    factor_correlation.flat[:: n_dimensions + 1] = np.maximum(
        1.0, factor_correlation.diagonal() + 1e-3
    )
    return factor_correlation * np.outer(scales, scales)
