"""Initialisation, EM schedule and shrinkage selection for the joint Gaussian."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from skmbm.models.defaults import choose_indicator_count, choose_shrinkage_row_count
from skmbm.models.gaussian import GaussianExpert
from skmbm.models.indicators import (
    MAX_TOTAL_INDICATOR_COUNT,
    compute_pairwise_correlations,
    fit_indicators,
)
from skmbm.table.layout import Layout

_SHRINKAGES = 1.0, 0.6, 0.3, 0.1, 0.03, 0.0
_MAX_SMALL_DIMENSION_COUNT = 128  # Up to this many dimensions, an EM iteration is cheap.
MAX_LEVERAGE = 0.5  # Leverage corrections diverge near 1.
_MIN_HOLDOUT_COVERAGE = (
    0.85  # Of 90% intervals. Holdout cells are harder, and their count is small.
)
_MAX_COVERAGE_ROW_COUNT = 300


def initialize_gaussian(
    table: np.ndarray,
    layout: Layout,
    weights: np.ndarray | None = None,
    max_indicators: int = MAX_TOTAL_INDICATOR_COUNT,
) -> GaussianExpert:
    """Initialise from pairwise correlations, since EM is slow on mostly missing columns."""
    indicators = fit_indicators(table, layout, weights, max_indicators)
    n_dimensions = len(indicators.column_of_dimension)
    # Pairwise correlations would be spurious.
    if n_dimensions > min(_MAX_SMALL_DIMENSION_COUNT, len(table) / 3):
        return GaussianExpert(indicators, np.zeros(n_dimensions), np.eye(n_dimensions))
    correlation = compute_pairwise_correlations(indicators.expand_rows(table), n_dimensions / 2)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)  # May be indefinite.
    precision = eigenvectors / np.maximum(np.abs(eigenvalues), 0.01) @ eigenvectors.T
    return GaussianExpert(indicators, np.zeros(n_dimensions), precision)


def fit_gaussian(
    table: np.ndarray, layout: Layout, weights: np.ndarray | None = None
) -> GaussianExpert:
    """Fit `table` by maximum likelihood, or with shrinkage if it has too few rows."""
    weights = np.ones(len(table)) if weights is None else weights
    gaussian = initialize_gaussian(table, layout, weights)
    if len(table) <= len(gaussian.mean) + 1:
        return replace(gaussian, shrinkage=0.9).run_em(table, 10, weights)
    gaussian = _refit_sparse_columns(gaussian.run_em(table, 2, weights), table, weights)
    n_iterations = 200 if len(gaussian.mean) <= _MAX_SMALL_DIMENSION_COUNT else 20
    return gaussian.run_em(table, n_iterations, weights).restandardize_indicators()


def fit_shrunk_gaussian(
    table: np.ndarray, holdout_mask: np.ndarray, layout: Layout, weights: np.ndarray | None = None
) -> tuple[GaussianExpert, GaussianExpert]:
    """Reduce shrinkage while the error on `holdout_mask` falls; return that fit and a refit."""
    weights = np.ones(len(table)) if weights is None else weights
    X_masked = np.where(holdout_mask, np.nan, table)
    gaussian = initialize_gaussian(X_masked, layout, weights, choose_indicator_count(len(table)))
    n_dimensions = len(gaussian.mean)
    n_rows = np.median((~np.isnan(table)).sum(axis=0))
    n_numeric = int(layout.numeric_mask.sum())
    max_rows = choose_shrinkage_row_count(n_numeric, n_dimensions)
    subsample = slice(None, None, 1 + int(n_rows) // max_rows)
    X_expanded, X_true = (gaussian.indicators.expand_rows(t[subsample]) for t in (X_masked, table))
    score_mask = holdout_mask[subsample].take(gaussian.indicators.column_of_dimension, axis=1)
    best_model = gaussian
    min_loss = np.inf
    for shrinkage in (s for s in _SHRINKAGES if s <= 8 * n_dimensions / n_rows):
        gaussian = replace(gaussian, shrinkage=shrinkage)
        for _ in range(6 if min_loss == np.inf else 3):
            gaussian, completed = gaussian.run_em_step(X_expanded, weights[subsample])
        # Indicator errors are on the probability scale, so that rare labels do not dominate.
        errors = (completed - X_true)[score_mask] * gaussian.indicators.scales[
            np.nonzero(score_mask)[1]
        ]
        loss = errors @ errors
        if loss > min_loss:
            break
        best_model = gaussian
        min_loss = loss
    if n_numeric and n_dimensions <= _MAX_SMALL_DIMENSION_COUNT and n_rows > 3 * n_dimensions:
        # Shrinkage would bias an exact linear relation, on which EM also converges more slowly.
        sample = X_masked[subsample]
        unshrunk = replace(best_model, shrinkage=0.0).run_em(sample, 12, weights[subsample], 0.05)
        if (unshrunk.precision.diagonal()[unshrunk.indicators.numeric_mask] > 500).any():
            holdout_fit = unshrunk.run_em(sample, 20, weights[subsample], 0.02)
            refit = holdout_fit.run_em(table, 20, weights, 0.02)
            return holdout_fit.restandardize_indicators(), refit.restandardize_indicators()
    holdout_fit = _refit_sparse_columns(best_model, X_masked, weights)
    refit = _refit_sparse_columns(best_model.run_em(table, 4, weights), table, weights)
    return holdout_fit.restandardize_indicators(), refit.restandardize_indicators()


def compute_leverage_factor(gaussian: GaussianExpert, n_rows: float) -> float:
    """Return the `variance_factor` for the error of coefficients fitted to `n_rows`.

    With a mean leverage h, residuals have 1 - h times the noise variance, and new errors 1 + h.
    """
    leverage = min((1 - gaussian.shrinkage) * len(gaussian.mean) / max(n_rows, 1), MAX_LEVERAGE)
    return float((1 + leverage) / (1 - leverage))


def estimate_variance_factor(
    holdout_fit: GaussianExpert, table: np.ndarray, holdout_mask: np.ndarray
) -> float:
    """Return the `variance_factor` for predictions of the cells of `table`.

    It is that of the mean leverage, or more if `holdout_mask` shows that EM has overfitted, as it
    does with few complete rows.
    """
    n_rows = len(table) * np.mean(~np.isnan(table)) ** 2  # that observe both columns of a pair
    factor = compute_leverage_factor(holdout_fit, n_rows)
    query_mask = holdout_mask & holdout_fit.layout.numeric_mask
    if not len(rows := np.flatnonzero(query_mask.any(axis=1))):
        return factor
    rows = rows[:: -(-len(rows) // _MAX_COVERAGE_ROW_COUNT)]
    query_mask = query_mask[rows]
    X_masked = np.where(holdout_mask[rows], np.nan, table[rows])
    moments = holdout_fit.predict_moments(X_masked, query_mask)
    squares = (moments.means - table[rows])[query_mask] ** 2 / moments.variances[query_mask]
    return max(factor, float(np.quantile(squares, _MIN_HOLDOUT_COVERAGE) / chdtri(1, 1 - 0.9)))


def _refit_sparse_columns(
    gaussian: GaussianExpert, table: np.ndarray, weights: np.ndarray
) -> GaussianExpert:
    """Refit the regression of each mostly missing numeric column to its observed rows.

    The other rows of `table` carry no information about it and only slow EM down.
    """
    column_of_dimension = gaussian.indicators.column_of_dimension
    n_dimensions = len(gaussian.mean)
    counts = (~np.isnan(table)).sum(axis=0)[column_of_dimension]
    is_sparse = (
        gaussian.indicators.numeric_mask & (2 * counts < counts.max()) & (counts > 3 * n_dimensions)
    )
    for j in np.flatnonzero(is_sparse) if n_dimensions <= _MAX_SMALL_DIMENSION_COUNT else ():
        observed_mask = ~np.isnan(table[:, column_of_dimension[j]])
        local_model = replace(gaussian, shrinkage=0.0).run_em(
            table[observed_mask], 3, weights[observed_mask]
        )
        new_precision_row = local_model.precision[j]
        old_precision_row = gaussian.precision[j]
        mean = gaussian.mean.copy()
        precision = (
            gaussian.precision
            - np.outer(old_precision_row, old_precision_row) / old_precision_row[j]
            + np.outer(new_precision_row, new_precision_row) / new_precision_row[j]
        )
        mean[j] -= new_precision_row @ (mean - local_model.mean) / new_precision_row[j]
        gaussian = replace(gaussian, mean=mean, precision=precision)
    return gaussian
