"""What a table's rules and the observed cells of a row imply for its missing numbers."""

from typing import NamedTuple

import numpy as np

from skmbm.distributions import ValueRange
from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declared import CensoringRule, DerivedRule
from skmbm.rules.detected import OrderRule
from skmbm.rules.identities import Identity, ProductIdentity
from skmbm.table.column import Column

_UNLIMITED = np.array([-np.inf, np.inf])[:, None, None]
_MONOTONICITY_POINT_COUNT = 16


class CellLimits(NamedTuple):
    """The limits of cells. The last axes are (rows, columns), or those of a selection.

    Attributes
    ----------
    bounds : ndarray of shape (2, ...)
        Infinite where no rule limits the cell more than its column's range does.
    tie_mask : boolean ndarray of shape (2, ...)
        Whether the cell equals that bound with a positive probability.
    solutions : ndarray
        The value of a determined cell, whose `bounds` are its rounding error; else NaN.
    informative_mask : boolean ndarray
        Whether `bounds` hold information that the model's mean lacks, even if it is inside them.
    """

    bounds: np.ndarray
    tie_mask: np.ndarray
    solutions: np.ndarray
    informative_mask: np.ndarray

    @classmethod
    def from_unlimited(cls, shape: tuple[int, ...]) -> CellLimits:
        """Return read-only limits that restrict nothing."""
        return cls(
            np.broadcast_to(_UNLIMITED, (2, *shape)),
            np.broadcast_to(False, (2, *shape)),
            np.broadcast_to(np.nan, shape),
            np.broadcast_to(False, shape),
        )

    def take(self, rows: np.ndarray | slice, column: int) -> CellLimits:
        """Return the limits of `column` in `rows`."""
        return CellLimits(*(array[..., rows, column] for array in self))


def propagate_rules(
    constraints: ConstraintSet, columns: tuple[Column, ...], ranges: ValueRange, matrix: np.ndarray
) -> tuple[np.ndarray, CellLimits]:
    """Return a model's input (determined cells filled, inapplicable ones NaN) and its limits."""
    if not constraints:
        return matrix, CellLimits.from_unlimited(matrix.shape)
    X_propagated, errors = constraints.propagate_constraints(
        matrix, ranges.limits, ranges.bound_tolerance == 0, columns
    )
    X_propagated[constraints.find_inapplicable_cells(X_propagated)] = np.nan

    numeric_mask = np.array([not column.labels for column in columns])
    free_mask = np.isnan(X_propagated) & numeric_mask
    bounds = constraints.compute_limits(X_propagated, ranges.limits)
    bounds = np.where(free_mask & (bounds != ranges.limits[:, None, :]), bounds, _UNLIMITED)
    solutions = np.where(np.isnan(matrix) & numeric_mask, X_propagated, np.nan)
    lower = np.fmax(solutions - errors, np.minimum(ranges.limits[0], solutions))
    upper = np.fmin(solutions + errors, np.maximum(ranges.limits[1], solutions))
    for order in constraints.get_rules(OrderRule):
        low, high = np.sort(X_propagated[:, order.columns], axis=1).T
        has_both = ~np.isnan(high)
        np.maximum(lower[:, order.upper], low, out=lower[:, order.upper], where=has_both)
        np.minimum(upper[:, order.lower], high, out=upper[:, order.lower], where=has_both)
    bounds = np.where(np.isnan(solutions), bounds, [lower, upper])
    tie_mask = _find_ties(constraints, X_propagated, bounds)
    informative_mask = _find_informative_cells(constraints, X_propagated) & free_mask
    return X_propagated, CellLimits(bounds, tie_mask, solutions, informative_mask)


def find_invertible_rows(rule: DerivedRule, X_propagated: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which `rule` has a known value and one unknown source."""
    has_one_unknown = np.isnan(X_propagated[:, rule.sources]).sum(axis=1) == 1
    return has_one_unknown & ~np.isnan(X_propagated[:, rule.column])


def mark_determined_sources(
    limits: CellLimits,
    rule: DerivedRule,
    X_propagated: np.ndarray,
    X_filled: np.ndarray,
    data_ranges: np.ndarray,
) -> None:
    """Mark as solved in `limits` each source of `rule` that its known value determines.

    The function must be strictly monotonic in that source over its (2, columns) `data_ranges`.
    """
    is_invertible = find_invertible_rows(rule, X_propagated) & ~rule.find_violations(X_filled)
    for j, column_spec in zip(rule.sources, rule.column_specs[1:], strict=True):
        rows = np.flatnonzero(is_invertible & np.isnan(X_propagated[:, j]))
        if column_spec.labels or not len(rows):
            continue
        points = np.linspace(data_ranges[0, j], data_ranges[1, j], _MONOTONICITY_POINT_COUNT)
        block = np.repeat(X_filled[rows], len(points), axis=0)
        block[:, j] = np.tile(points, len(rows))
        changes = np.diff(rule.compute_values(block).reshape(len(rows), -1), axis=1)
        is_monotonic = (changes > 0).all(axis=1) | (changes < 0).all(axis=1)
        rows = rows[is_monotonic]
        values = X_filled[rows, j]
        segments = points[1:-1].searchsorted(values)
        slopes = changes[is_monotonic, segments] / (points[1] - points[0])
        errors = rule.tolerance / np.abs(slopes)
        limits.solutions[rows, j] = values
        limits.bounds[:, rows, j] = values - errors, values + errors


def _find_ties(constraints: ConstraintSet, matrix: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    tie_mask = np.zeros(bounds.shape, bool)
    for order in constraints.get_rules(OrderRule):
        if order.has_ties:
            tie_mask[0, :, order.upper] |= bounds[0, :, order.upper] == matrix[:, order.lower]
            tie_mask[1, :, order.lower] |= bounds[1, :, order.lower] == matrix[:, order.upper]
    for identity in constraints.get_rules(ProductIdentity):
        for j in identity.signed_columns:  # The two roots are the bounds.
            tie_mask[:, :, j] |= ~np.isnan(identity.compute_roots(matrix, j))
    return tie_mask


def _find_informative_cells(constraints: ConstraintSet, matrix: np.ndarray) -> np.ndarray:
    """Return the mask of the censored cells, and of those that a rounded identity confines."""
    mask = np.zeros(matrix.shape, bool)
    for rule in constraints.get_rules(CensoringRule):
        mask[:, rule.column] |= np.isfinite(rule.get_bounds(matrix)).any(axis=0)
    for identity in constraints.get_rules(Identity):
        if identity.max_solution_errors is not None:
            mask[:, identity.columns] |= np.isnan(matrix[:, identity.columns]).sum(1)[:, None] == 1
    return mask
