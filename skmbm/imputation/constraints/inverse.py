"""Draws of a value given an observed function of it, such as weight given height and BMI."""

import numpy as np

from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.rules import DerivedRule

_N_BRACKET_POINTS = 48
_BISECTION_STEP_COUNT = 50


def draw_roots(
    state: ChainState,
    sampler: TiltSampler,
    rule: DerivedRule,
    rows: np.ndarray,
    restriction: Restriction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw among the roots of `rule` in each of `rows`, in proportion to their density.

    A row with no root, or in which every value is a root, gets an unconstrained draw.
    """
    column = sampler.spec.column
    block = state.values.take(rows, axis=1).T
    values = state.basis.grids[column].values
    points = values[np.linspace(0, len(values) - 1, _N_BRACKET_POINTS).astype(np.intp)]
    margins = np.ptp(values) * np.array([0.1, 1, 10])
    points = np.unique(np.r_[values[0] - margins, values[0] / 100, points, values[-1] + margins])
    points = np.clip(points, restriction.lower[:, None], restriction.upper[:, None])

    def compute_residuals(row_indices: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        candidate_rows = block[row_indices]
        candidate_rows[:, column] = candidates
        return rule.compute_values(candidate_rows) - candidate_rows[:, rule.column]

    all_indices = np.arange(len(rows))
    residuals = np.column_stack(
        [compute_residuals(all_indices, candidates) for candidates in points.T]
    )
    row_indices, bracket_indices = np.nonzero(
        (residuals[:, :-1] * residuals[:, 1:] <= 0) & (np.diff(residuals) != 0)
    )
    low = points[row_indices, bracket_indices]
    high = points[row_indices, bracket_indices + 1]
    residual_change = (
        residuals[row_indices, bracket_indices + 1] - residuals[row_indices, bracket_indices]
    )
    slopes = np.abs(residual_change) / (high - low)
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = (low + high) / 2
        is_past_root = compute_residuals(row_indices, midpoint) * residual_change > 0
        low = np.where(is_past_root, low, midpoint)
        high = np.where(is_past_root, midpoint, high)
    # A pole also changes the sign, but is not a root.
    roots = (low + high) / 2
    limits = sampler.spec.limits
    is_root = np.abs(compute_residuals(row_indices, roots)) <= np.maximum(
        np.abs(residual_change) / 2, rule.tolerance
    )
    candidate_rows = block[row_indices]
    candidate_rows[:, column] = rounded = limits.round(roots)
    roots = np.where(rule.find_violations(candidate_rows) & (limits.decimals > 0), roots, rounded)
    root_restriction = restriction.take(row_indices)
    densities = sampler.compute_densities(state, rows[row_indices], root_restriction, roots) + 1e-30
    order = np.argsort(np.log(densities / slopes) + rng.gumbel(size=len(roots)))
    result = sampler.draw_values(state, rows, restriction, rng)
    result[row_indices[order[is_root[order]]]] = roots[order[is_root[order]]]  # Last write wins.
    return result
