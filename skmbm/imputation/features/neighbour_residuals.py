"""Local means of a linear model's residuals, as a feature of a numeric conditional.

A tilt has a few dozen terms, too few for clusters, steps or repeated designs. The blend's
nearest neighbours capture those. They average residuals rather than values, since they use
only observed values: the chain's linear terms must still correlate a row's missing values.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.problem import ImputationProblem
from skmbm.models.base import TrainingRows

# In standard deviations, of a residual and of a local mean. A tilt is exponential in the local
# mean, so one outlier would inflate a sum.
_MAX_SCORE = 3.0
_MAX_VALUE_STD = 8.0  # With more extreme values, even a clipped score inflates the sum.
_MIN_Z_SCORE = 4.0  # Of the covariance between the residuals and their local means.
_MIN_SCREENING_Z_SCORE = 0.5  # In a quarter of the rows, where `_MIN_Z_SCORE` would be halved.
_MAX_TEST_ROW_COUNT = 4000  # An effect that they cannot detect explains about 1% of the variance.
# Of another column, between the rows where a column is missing and those where it is observed.
_MAX_MISSING_RATE_DIFFERENCE = 0.3


class NeighbourResiduals(NamedTuple):
    """Each row's standardised local mean residual, which depends on observed values only."""

    scores: np.ndarray

    def is_usable(self, excluded_columns: Collection[int]) -> bool:
        """Return whether `excluded_columns` is empty, since a distance reads every column."""
        return not excluded_columns

    def compute_features(self, state: ChainState, rng: np.random.Generator) -> np.ndarray:
        """Return `scores` as one feature."""
        return self.scores[None]


def fit_neighbour_residuals(
    problem: ImputationProblem, columns: Collection[int]
) -> dict[int, NeighbourResiduals]:
    """Return each row's local mean residual, for the `columns` where it is significant."""
    table_model = problem.table_model
    training_indices = problem.training_indices
    if training_indices is None:
        return {}
    blanket = table_model.blanket
    rows = table_model.standardize_rows(problem.matrix[:, : len(problem.columns)])
    training_mask = problem.weights > 0
    observed_mask = ~np.isnan(rows) & training_mask[:, None]
    missing_mask = problem.missing_mask.take(table_model.active_columns, axis=1)
    query_mask = blanket.layout.numeric_mask & _has_similar_missingness(
        np.isnan(rows), observed_mask, missing_mask
    )
    query_mask &= np.nanmax(np.abs(blanket.X_train), axis=0, initial=0) < _MAX_VALUE_STD
    for active_index, column in enumerate(table_model.active_columns.tolist()):
        variable = problem.variables.get(column) if column in columns else None
        query_mask[active_index] &= bool(
            variable
            and variable.family == "auto"
            and variable.input_mask[table_model.active_columns].all()
        )
    if not query_mask.any():
        return {}

    stored_observed_mask = ~np.isnan(blanket.X_train)
    weights = blanket.weights / blanket.weights.sum()
    training_rows = TrainingRows(blanket.X_train, np.arange(len(weights)) * 1.0, weights)
    linear_prediction = blanket.joint.trend.linear_model.predict_loo(
        training_rows, stored_observed_mask & query_mask
    ).means
    residuals = np.where(stored_observed_mask & query_mask, blanket.X_train - linear_prediction, 0)
    residuals = np.clip(residuals, -_MAX_SCORE, _MAX_SCORE)
    cell_mask = observed_mask | missing_mask
    local_means = np.zeros(rows.shape)

    def write_local_means(row_mask: np.ndarray) -> None:
        if row_mask.any() and query_mask.any():
            local_means[row_mask] = blanket.joint.expert.compute_local_means(
                residuals,
                rows[row_mask],
                training_indices[row_mask],
                cell_mask[row_mask] & query_mask,
            )

    # The search is slow, so the other rows skip the columns that fail the test on a sample.
    stored_rows = np.flatnonzero(training_indices >= 0)
    is_sampled = np.zeros(len(rows), bool)
    stride = 1 + len(stored_rows) // _MAX_TEST_ROW_COUNT
    for step, min_z_score in (4 * stride, _MIN_SCREENING_Z_SCORE), (stride, _MIN_Z_SCORE):
        was_sampled = is_sampled.copy()
        is_sampled[stored_rows[::step]] = True
        write_local_means(is_sampled & ~was_sampled)
        test_mask = observed_mask & is_sampled[:, None]
        products = np.where(test_mask, local_means * residuals[training_indices], 0)
        # Two neighbours count each other, which doubles the variance of the sum.
        query_mask &= products.sum(axis=0) > min_z_score * np.sqrt(2 * (products**2).sum(axis=0))
    write_local_means(~is_sampled)
    features = {}
    for k in np.flatnonzero(query_mask).tolist():
        scores = local_means[:, k] / local_means[test_mask[:, k], k].std()
        features[int(table_model.active_columns[k])] = NeighbourResiduals(
            np.clip(scores, -_MAX_SCORE, _MAX_SCORE)
        )
    return features


def _has_similar_missingness(
    nan_mask: np.ndarray, observed_mask: np.ndarray, missing_mask: np.ndarray
) -> np.ndarray:
    """Return which columns have similar inputs under `missing_mask` and `observed_mask`.

    Where columns are missing together, a conditional must not depend on inputs that are
    unavailable in the rows that it imputes.
    """
    rate_when_missing, rate_when_observed = (
        mask.T.astype(np.float32) @ nan_mask / np.maximum(mask.sum(axis=0), 1)[:, None]
        for mask in (missing_mask, observed_mask)
    )
    np.fill_diagonal(rate_when_missing, 0)
    return (rate_when_missing - rate_when_observed).max(axis=1) < _MAX_MISSING_RATE_DIFFERENCE
