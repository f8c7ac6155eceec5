"""Ties of draws with the bound of an order whose margin is not a variable of its own."""

import numpy as np

from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.problem import ImputationProblem


def restore_ties(
    problem: ImputationProblem,
    state: ChainState,
    sampler: ColumnSampler,
    other_column: int,
    values: np.ndarray,
    rows: np.ndarray,
    restriction: Restriction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the drawn `values`, with those that are close to `other_column` set equal to it.

    A continuous conditional spreads a tie over the values next to the bound. The radius is the one
    at which its draws for the training rows tie as often as those rows do.
    """
    spec = sampler.spec
    margins = problem.matrix[spec.rows, spec.column] - problem.matrix[spec.rows, other_column]
    training_rows = spec.rows[~np.isnan(margins)]
    if spec.get_restriction is None or not len(training_rows):
        return values
    draws = sampler.draw_values(
        state, training_rows, spec.get_restriction(state, training_rows), rng
    )
    tie_rate = np.count_nonzero(margins == 0) / len(training_rows)
    radius = np.quantile(np.abs(draws - state.values[other_column, training_rows]), tie_rate)
    bounds = state.values[other_column, rows]
    is_feasible = (restriction.lower <= bounds) & (bounds <= restriction.upper)
    return np.where(is_feasible & (np.abs(values - bounds) < radius), bounds, values)
