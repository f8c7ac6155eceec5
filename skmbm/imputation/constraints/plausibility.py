"""Truncation of draws to a plausible range, which a regression alone does not respect.

Drawn inputs can form a combination that no training row has, such as a label that contradicts a
number. A regression on nearly collinear inputs then predicts far outside its column's range.
"""

import numpy as np

from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.problem import ImputationProblem


def draw_plausible_values(
    problem: ImputationProblem,
    state: ChainState,
    sampler: ColumnSampler,
    rows: np.ndarray,
    restriction: Restriction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw in `rows`, no further outside the column's observed range than that range is wide.

    A row is exempt if its observed values, or its `restriction`, call for extrapolation.
    """
    values = sampler.draw_values(state, rows, restriction, rng)
    column = sampler.spec.column
    if column >= len(problem.columns):
        return values
    # The training range is a cheap screen, since it is no wider than the observed one.
    lower, upper = _extend_range(problem.scaling.data_min[column], problem.scaling.data_max[column])
    if not ((values < lower) | (values > upper)).any():
        return values
    minimum, maximum = _compute_ranges(problem.matrix[:, column])
    lower, upper = _extend_range(minimum, maximum)
    is_redrawn = (values < lower) | (values > upper)
    is_redrawn &= (restriction.lower < maximum) & (restriction.upper > minimum)
    input_minima, input_maxima = _compute_ranges(problem.matrix[sampler.spec.rows])
    inputs = problem.matrix[rows]
    is_redrawn &= ~((inputs < input_minima) | (inputs > input_maxima)).any(axis=1)
    if len(indices := np.flatnonzero(is_redrawn)):
        bounds = np.clip(restriction.take(indices)[:2], lower, upper)
        values[indices] = sampler.draw_values(state, rows[indices], Restriction(*bounds), rng)
    return values


def _compute_ranges(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.fmin.reduce(cells), np.fmax.reduce(cells)


def _extend_range(minimum: np.ndarray, maximum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return 2 * minimum - maximum, 2 * maximum - minimum
