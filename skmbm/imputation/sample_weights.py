"""Survey weights in multiple imputation.

They weight every fit, and their logarithm is an input of every conditional, since nonresponse can
depend on the sampling design as well as on the columns.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.random import hash_row_seeds
from skmbm._runtime.warning import warn_caller
from skmbm.imputation.grids import ValueLimits
from skmbm.imputation.problem import ImputationProblem, VariableSpec
from skmbm.table.standardization import TableScaler


class TrainingWeights(NamedTuple):
    """The `sample_weight` of every training row, even if the model stores only a sample."""

    row_hashes: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_rows(
        cls, scaler: TableScaler, rows: np.ndarray, weights: np.ndarray
    ) -> TrainingWeights:
        """Index `weights` by the encoded `rows`."""
        return cls(_hash_rows(scaler, rows), weights.copy())

    def find_weights(self, scaler: TableScaler, rows: np.ndarray) -> np.ndarray | None:
        """Return the weights of `rows` if they are the training rows in any order, else None."""
        hashes = _hash_rows(scaler, rows)
        if np.array_equal(hashes, self.row_hashes):
            return self.weights
        order = hashes.argsort(kind="stable")
        training_order = self.row_hashes.argsort(kind="stable")
        if not np.array_equal(hashes[order], self.row_hashes[training_order]):
            if np.ptp(self.weights) and np.isnan(rows).any():
                warn_caller(
                    "The rows of X are not those that fit received with sample_weight, so their "
                    "own weights cannot inform their imputations. For a weighted analysis, fit on "
                    "the table that you impute."
                )
            return None
        weights = self.weights[training_order]
        is_ambiguous = (np.diff(hashes[order]) == 0) & (np.diff(weights) != 0)
        if (is_ambiguous & np.isnan(rows).any(axis=1)[order[1:]]).any():
            warn_caller(
                "X has the training rows in another order, and some identical incomplete rows "
                "differ in sample_weight, so they may be imputed with each other's weights. Pass "
                "the rows in the order of fit."
            )
        return weights[order.argsort()]


def add_weight_variable(problem: ImputationProblem) -> ImputationProblem:
    """Append the log of `problem.weights` as a complete variable, unless it is constant."""
    weights = problem.weights
    log_weights = np.log(np.maximum(weights, weights[weights > 0].min())).round(9)
    if not np.ptp(log_weights):
        return problem
    n_columns = problem.matrix.shape[1]
    variables = {
        j: variable._replace(input_mask=np.r_[variable.input_mask, True])
        for j, variable in problem.variables.items()
    }
    variables[n_columns] = VariableSpec(
        0, False, ValueLimits(), "auto", np.ones(n_columns + 1, bool)
    )
    return replace(
        problem,
        matrix=np.c_[problem.matrix, log_weights],
        missing_mask=np.c_[problem.missing_mask, np.zeros(len(weights), bool)],
        variables=variables,
    )


def _hash_rows(scaler: TableScaler, rows: np.ndarray) -> np.ndarray:
    return hash_row_seeds(scaler.transform_training_rows(rows), 0)
