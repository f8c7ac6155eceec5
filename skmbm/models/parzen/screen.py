"""Fast estimate of the information that each additional input gives about a column.

Every column is expanded into a few smooth functions of its rank, or the indicators of its
most frequent labels. The estimate uses the partial canonical correlations of two columns'
basis functions, so it detects nonlinearity and heteroscedasticity with a few small matrix
products.
"""

import numpy as np
from scipy import special

from skmbm.models.parzen.family_score import FamilyScorer
from skmbm.numerics.statistics import compute_effective_sample_size

_BASIS_FUNCTION_COUNT = 4
_RIDGE = 1e-3


class InputScreen:
    """Covariances of the basis functions of all columns of `scorer`.

    If `nonlinear` is False, the only function of a numeric column is its normal score.
    """

    def __init__(self, scorer: FamilyScorer, nonlinear: bool = True) -> None:
        weights = scorer.weights / scorer.weights.sum()
        columns = zip(scorer.inputs.T, scorer.input_labels, strict=True)
        basis = np.array([_compute_basis_functions(values, bool(n)) for values, n in columns])
        basis[scorer.n_labels == 0, 1:] *= nonlinear
        basis -= (basis @ weights)[..., None]
        basis_std = np.sqrt(basis**2 @ weights)
        basis /= np.maximum(basis_std, 1e-6)[..., None]
        weighted_basis = basis.reshape(-1, len(weights)) * np.sqrt(weights)
        self._covariances = weighted_basis @ weighted_basis.T + _RIDGE * np.eye(len(weighted_basis))
        self._slots = np.arange(len(weighted_basis)).reshape(-1, _BASIS_FUNCTION_COUNT)
        self._blocks = self._covariances[self._slots[:, :, None], self._slots[:, None]]
        self._n_varying = np.minimum(
            (basis_std > 1e-6).sum(axis=1), _count_distinct_values(scorer.inputs) - 1
        )
        self._is_numeric = scorer.n_labels == 0
        group_weights = np.bincount(scorer.groups.astype(np.intp), weights)
        self._n_rows = compute_effective_sample_size(group_weights)

    def estimate_information(
        self, column_index: int, inputs: list[int], mean_only: bool = False
    ) -> np.ndarray:
        """Return the bias-corrected nats per row that `inputs` give with each column toggled.

        The entry at `column_index` toggles nothing. With `mean_only`, a numeric target is
        represented by its normal score only, which gives the likelihood of an additive model.
        """
        n_target_functions = (
            1 if mean_only and self._is_numeric[column_index] else _BASIS_FUNCTION_COUNT
        )
        input_slots = self._slots[inputs].ravel()
        target_slots = self._slots[column_index, :n_target_functions]
        cross_covariance = self._covariances[input_slots]
        n_columns = len(self._slots)
        precision = np.linalg.inv(cross_covariance[:, input_slots])
        slopes = precision @ cross_covariance
        partial_covariance = (
            self._covariances[target_slots] - slopes[:, target_slots].T @ cross_covariance
        )
        residual_covariance = partial_covariance[:, target_slots]
        block_shape = (n_columns, _BASIS_FUNCTION_COUNT, -1 if inputs else 0)
        blocks = (
            self._blocks
            - cross_covariance.T.reshape(block_shape) @ slopes.T.reshape(block_shape).mT
        )
        partial_covariance = partial_covariance.T.reshape(
            n_columns, _BASIS_FUNCTION_COUNT, n_target_functions
        )
        # Adding a column subtracts a quadratic form from the residual covariance; dropping one adds
        # it.
        signs = np.ones(n_columns)
        input_indices = self._slots[: len(inputs)]
        blocks[inputs] = precision[input_indices[:, :, None], input_indices[:, None]]
        signs[inputs] = -1
        partial_covariance[inputs] = slopes[:, target_slots][input_indices]
        signs[column_index] = 0
        blocks[column_index] = self._blocks[column_index]
        toggled_covariance = residual_covariance - signs[:, None, None] * (
            partial_covariance.mT @ np.linalg.solve(blocks, partial_covariance)
        )
        marginal_covariance = self._blocks[column_index, :n_target_functions, :n_target_functions]
        gains = np.linalg.slogdet(marginal_covariance)[1] - np.linalg.slogdet(toggled_covariance)[1]
        n_slopes = self._n_varying[inputs].sum() + signs * self._n_varying
        n_parameters = n_slopes * min(n_target_functions, self._n_varying[column_index])
        return (gains - n_parameters / self._n_rows) / 2


def _compute_basis_functions(values: np.ndarray, is_categorical: bool) -> np.ndarray:
    if is_categorical:
        counts = np.bincount(values.astype(np.intp), minlength=_BASIS_FUNCTION_COUNT)
        return 1.0 * (values == np.argsort(-counts, kind="stable")[:_BASIS_FUNCTION_COUNT, None])
    cosine_terms = np.cos(
        np.pi * np.arange(2, _BASIS_FUNCTION_COUNT + 1)[:, None] * special.ndtr(values)
    )
    return np.vstack([values, cosine_terms])


def _count_distinct_values(table: np.ndarray) -> np.ndarray:
    return 1 + np.count_nonzero(np.diff(np.sort(table, axis=0), axis=0), axis=0)
