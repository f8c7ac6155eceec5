"""Forward selection for wide tables, in which a column may depend on only a few others.

Shrinkage spreads a regression over all columns, so it misses such a relation. A column whose
selected inputs beat the principal components gets a small joint Gaussian with those inputs.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from skmbm.models.column_blocks import ColumnBlock, PartitionedExpert
from skmbm.models.gaussian import GaussianExpert, choose_max_factor_count, select_factors
from skmbm.models.gaussian_fit import MAX_LEVERAGE, compute_leverage_factor, initialize_gaussian
from skmbm.models.indicators import fit_indicators
from skmbm.table.layout import Layout

_MAX_ROW_COUNT = 1000  # Enough to select inputs; the coefficients use all rows.
_MAX_INPUT_COUNT = 10
_MIN_ROWS_PER_INPUT = 5
_MAX_STALE_STEP_COUNT = 2  # The first of several equal predictors explains too little to pass.
_EM_ITERATION_COUNT = 10
_MIN_VARIANCE = 1e-6  # Of a standardized value; less is rounding error.


class SparseRegressions(NamedTuple):
    """The selected inputs of some columns."""

    inputs: dict[int, np.ndarray]
    log_odds: np.ndarray  # (columns,) approximate posterior log odds against the factor model


def select_sparse_regressions(
    X: np.ndarray, layout: Layout, weights: np.ndarray, seed: int
) -> SparseRegressions:
    """Select inputs for each column of the standardized `X`, by leave-one-out error."""
    indicators = fit_indicators(X, layout, weights)
    column_of_dimension = indicators.column_of_dimension
    X_expanded = indicators.expand_rows(X[:: -(-len(X) // _MAX_ROW_COUNT)])
    observed_mask = ~np.isnan(X_expanded)
    X_filled, dense_residuals = _fit_principal_components(X_expanded, seed)
    dense_losses = np.minimum(
        *((observed_mask * r**2).sum(axis=0) for r in (dense_residuals, X_filled))
    )
    paths, log_odds = _run_forward_selection(
        X_filled, observed_mask, column_of_dimension, dense_losses
    )
    column_log_odds = np.zeros(X.shape[1])
    np.maximum.at(column_log_odds, column_of_dimension, log_odds)
    inputs = {}
    for column in np.flatnonzero(column_log_odds).tolist():
        dimensions = paths[(column_of_dimension == column) & (log_odds > 0)]
        inputs[column] = np.unique(column_of_dimension[dimensions[dimensions >= 0]])
    return SparseRegressions(inputs, column_log_odds)


def fit_sparse_expert(
    X: np.ndarray, layout: Layout, weights: np.ndarray, inputs: dict[int, np.ndarray]
) -> PartitionedExpert:
    """Fit one Gaussian per column of `inputs`. The other columns get their marginal moments."""
    blocks = []
    experts = []
    for column, input_columns in inputs.items():
        columns = np.union1d(input_columns, [column])
        table = X.take(columns, axis=1)
        expert = initialize_gaussian(table, layout.take(columns), weights)
        expert = expert.run_em(table, _EM_ITERATION_COUNT, weights, 0.01).restandardize_indicators()
        blocks.append(ColumnBlock(columns, columns == column))
        factor = compute_leverage_factor(expert, (~np.isnan(X[:, column])).sum())
        experts.append(replace(expert, variance_factor=factor))
    other_columns = np.setdiff1d(np.arange(X.shape[1]), list(inputs))
    # A block's cost is cubic in its width, and each block has a fixed overhead.
    block_width = int(np.sqrt(X.shape[1]))
    for start in range(0, len(other_columns), block_width):
        columns = other_columns[start : start + block_width]
        indicators = fit_indicators(X.take(columns, axis=1), layout.take(columns), weights)
        n_dimensions = len(indicators.column_of_dimension)
        blocks.append(ColumnBlock(columns, np.ones(len(columns), bool)))
        experts.append(GaussianExpert(indicators, np.zeros(n_dimensions), np.eye(n_dimensions)))
    return PartitionedExpert(layout, tuple(blocks), tuple(experts))


def _fit_principal_components(X: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` imputed by its significant components, and approximate leave-one-out residuals."""
    n_rows, n_dimensions = X.shape
    X_filled = np.nan_to_num(X)
    max_factors = choose_max_factor_count(n_rows, n_dimensions)
    for _ in range(3):
        left, singular_values, right = randomized_svd(
            X_filled, max_factors, n_iter=2, random_state=seed % 2**32
        )
        eigenvalues = singular_values**2 / (n_rows * np.mean(X_filled**2) + _MIN_VARIANCE)
        keep_mask, _ = select_factors(eigenvalues, n_rows, n_dimensions)
        left = left[:, keep_mask]
        right = right[keep_mask]
        predictions = left * singular_values[keep_mask] @ right
        X_filled = np.where(np.isnan(X), predictions, X)
    factors = np.outer(1 - (left**2).sum(axis=1), 1 - (right**2).sum(axis=0))
    return X_filled, (X_filled - predictions) / np.maximum(factors, 1 - MAX_LEVERAGE)


def _run_forward_selection(
    X: np.ndarray,
    observed_mask: np.ndarray,
    column_of_dimension: np.ndarray,
    dense_losses: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Regress every dimension of `X` on the others at once, by Gram-Schmidt on its observed rows.

    Return each dimension's inputs, padded with -1, and their log odds against `dense_losses`.
    An input costs the log of the number of candidates: the risk inflation criterion.
    """
    n_dimensions = X.shape[1]
    row_counts = observed_mask.sum(axis=0)
    paths = np.full((n_dimensions, _MAX_INPUT_COUNT), -1)
    best_sizes = np.zeros(n_dimensions, np.intp)
    best_scores = np.full(n_dimensions, -np.inf)
    targets = np.arange(n_dimensions)
    # Arrays have one row per remaining target. The first basis vector is the intercept.
    masks = observed_mask.T * 1.0
    residuals = X.T * masks
    leverages = np.zeros(masks.shape)
    squared_norms = masks @ X**2
    squared_norms[column_of_dimension[:, None] == column_of_dimension] = 0
    basis: list[np.ndarray] = []
    vectors = masks.copy()
    for size in range(_MAX_INPUT_COUNT + 1):
        for previous in basis:
            vectors -= previous * (previous * vectors).sum(axis=1, keepdims=True)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_VARIANCE)
        residuals -= vectors * (vectors * residuals).sum(axis=1, keepdims=True)
        leverages += vectors**2
        # A row that is fitted exactly predicts nothing, so it counts with its own value.
        loo_residuals = np.divide(
            residuals, 1 - leverages, X.T[targets] * masks, where=leverages < 1 - _MIN_VARIANCE
        )
        min_losses = _MIN_VARIANCE * (row_counts[targets] + 1)
        ratios = (dense_losses[targets] + min_losses) / (
            (loo_residuals**2).sum(axis=1) + min_losses
        )
        scores = row_counts[targets] / 2 * np.log(ratios) - size * np.log(n_dimensions)
        is_better = scores > best_scores[targets]
        best_scores[targets[is_better]] = scores[is_better]
        best_sizes[targets[is_better]] = size
        max_sizes = np.minimum(row_counts[targets] // _MIN_ROWS_PER_INPUT, _MAX_INPUT_COUNT)
        is_active = size < np.minimum(best_sizes[targets] + _MAX_STALE_STEP_COUNT + 1, max_sizes)
        if not is_active.any():
            break
        targets, masks, residuals, leverages, squared_norms, *basis = (
            array[is_active]
            for array in (targets, masks, residuals, leverages, squared_norms, *basis, vectors)
        )
        squared_norms -= (basis[-1] @ X) ** 2
        gains = (residuals @ X) ** 2 / np.where(
            squared_norms > _MIN_VARIANCE, squared_norms, np.inf
        )
        paths[targets, size] = gains.argmax(axis=1)
        # Without a candidate, a zero vector leaves the fit unchanged.
        vectors = X.T[paths[targets, size]] * masks * gains.any(axis=1, keepdims=True)
    paths[np.arange(_MAX_INPUT_COUNT) >= best_sizes[:, None]] = -1
    return paths, np.where(best_sizes > 0, best_scores, 0.0)
