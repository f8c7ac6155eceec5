"""Linear combinations of a conditional's inputs that are exempt from shrinkage.

With few rows per column, linear terms must be shrunk. The adjusted slope of y on x depends
on one linear combination of them, the residual of y on the other inputs. As a separate
feature it is not shrunk.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.regression import fit_forward_selection
from skmbm.numerics.linear import invert_regularized

_MAX_CONTRAST_COUNT = 3
_MAX_CONTRAST_INPUT_COUNT = 300


class Contrasts(NamedTuple):
    """The residuals of a column's best predictors on its other inputs."""

    weights: np.ndarray  # (contrasts, linear features)

    def is_usable(self, excluded_columns: Collection[int]) -> bool:
        """Return whether `excluded_columns` is empty, since a contrast reads every column."""
        return not excluded_columns

    def compute_features(self, state: ChainState, rng: np.random.Generator) -> np.ndarray:
        """Return the contrasts of each row of `state`."""
        return self.weights @ state.features[state.basis.linear_indices]


def fit_contrasts(
    problem: ImputationProblem,
    state: ChainState,
    observed_mask: np.ndarray,
    columns: Collection[int],
) -> dict[int, Contrasts]:
    """Return the contrasts of those `columns` that have few observed rows per input."""
    basis = state.basis
    training_mask = problem.weights > 0
    feature_indices = basis.linear_indices
    n_rows = int(training_mask.sum())
    columns = [j for j in columns if len(feature_indices) ** 2 > observed_mask[:, j].sum()]
    if not columns or not 4 < len(feature_indices) <= min(_MAX_CONTRAST_INPUT_COUNT, n_rows):
        return {}
    values = state.features[feature_indices][:, training_mask].astype(float)
    column_of_feature = basis.column_of_feature[feature_indices]
    covariance = np.cov(values)
    precision = invert_regularized(covariance, 1e-3 + max(len(feature_indices) / n_rows - 0.5, 0))
    contrasts = {}
    for j in columns:
        column_features = np.flatnonzero(column_of_feature == j)
        other_indices = np.flatnonzero(column_of_feature != j)
        rows = observed_mask[training_mask, j]
        if (
            len(column_features) > 1
            or not problem.variables[j].input_mask[column_of_feature[other_indices]].all()
        ):
            continue
        selected, slopes, *_ = fit_forward_selection(
            values[other_indices][:, rows], values[column_features[0], rows], np.ones(rows.sum())
        )
        predictor_indices = other_indices[
            selected[np.argsort(-np.abs(slopes))[:_MAX_CONTRAST_COUNT]]
        ]
        # The predictors' rows of the precision matrix, with the column marginalised out.
        response_precision = precision[column_features[0]]
        projection = response_precision / response_precision[column_features[0]]
        weights = precision[predictor_indices]
        weights -= np.outer(response_precision[predictor_indices], projection)
        weights[:, column_features] = 0
        variances = ((weights @ covariance) * weights).sum(axis=1, keepdims=True)
        contrasts[j] = Contrasts((weights / np.sqrt(variances + 1e-12)).astype(np.float32))
    return contrasts
