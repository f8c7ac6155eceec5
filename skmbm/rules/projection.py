"""Minimum-distance projection of imputed numbers onto the identities and orders.

Posterior means satisfy a linear identity if the model does, so the changes are small. Draws
are never projected, since that would bias them.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from skmbm._runtime.parallel import split_row_batches
from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declared import DerivedRule
from skmbm.rules.detected import FLOAT_RELATIVE_TOLERANCE, OrderRule
from skmbm.rules.identities import Identity, LinearIdentity, LogIdentity

NumericRule = Identity | OrderRule | DerivedRule
_MAX_STEP_COUNT = 40
_MAX_RESTART_COUNT = 5
_CURVE_POINT_COUNT = 21
_FINITE_DIFFERENCE_STEP = 1e-6  # relative to a cell's scale


def get_numeric_rules(constraints: ConstraintSet) -> list[NumericRule]:
    """Return the rules that a projection enforces."""
    return [
        *constraints.get_rules(Identity),
        *constraints.get_rules(OrderRule),
        *(rule for rule in constraints.get_rules(DerivedRule) if not rule.column_specs[0].labels),
    ]


def project_onto_constraints(
    constraints: ConstraintSet,
    X_filled: np.ndarray,
    free_mask: np.ndarray,
    scales: np.ndarray,
    limits: np.ndarray,
) -> None:
    """Project the `free_mask` cells in place, in units of `scales`, within `limits`."""
    rules = get_numeric_rules(constraints)
    for logarithm in constraints.get_rules(LogIdentity):
        _search_logarithm_curve(logarithm, X_filled, free_mask, scales, limits)
    for group in _find_connected_rules(rules, X_filled.shape[1]):
        columns = sorted({j for rule in group for j in rule.columns})
        needs_projection = np.zeros(len(X_filled), bool)
        for rule in group:
            is_violated = np.abs(rule.residuals(X_filled)) > 0
            is_violated &= _find_binding_rows(rule, X_filled, free_mask)
            needs_projection |= is_violated & free_mask[:, rule.columns].any(axis=1)
        rows = np.flatnonzero(needs_projection)
        # Each restart releases the cells fixed at a limit too early.
        for _ in range(_MAX_RESTART_COUNT):
            for batch in split_row_batches(len(rows), len(group) * len(columns)):
                cells = rows[batch, None], columns
                free_scales = scales[cells] * free_mask[cells]
                batch_limits = limits[:, *cells]
                X_filled[cells] = _solve_constraints(
                    group, X_filled[rows[batch]], columns, free_scales, batch_limits
                )
            block = X_filled[rows]
            block_free_mask = free_mask[rows]
            violation_masks = [
                rule.find_violations(block) & block_free_mask[:, rule.columns].any(axis=1)
                for rule in group
            ]
            rows = rows[np.any(violation_masks, axis=0)]
    # Floating-point error can still leave an order violated.
    for order in constraints.get_rules(OrderRule):
        for j, other_column in order.columns[::-1], order.columns:
            rows = np.flatnonzero(order.find_violations(X_filled) & free_mask[:, j])
            X_filled[rows, j] = np.clip(X_filled[rows, other_column], *limits[:, rows, j])


def _search_logarithm_curve(
    rule: LogIdentity,
    X_filled: np.ndarray,
    free_mask: np.ndarray,
    scales: np.ndarray,
    limits: np.ndarray,
) -> None:
    """Move each pair of free cells to the nearest of some points on the curve of `rule`.

    The curve is so steep near zero that Gauss-Newton steps from the means would overshoot.
    """
    argument, logarithm = rule.columns
    rows = np.flatnonzero(free_mask[:, rule.columns].all(axis=1))
    block = X_filled[rows]
    start = block[:, logarithm].copy()
    change = np.nan_to_num(rule.solve(block, logarithm) - start)
    min_distances = np.full(len(rows), np.inf)
    means = block[:, rule.columns]
    for fraction in np.linspace(0, 1, _CURVE_POINT_COUNT):
        block[:, logarithm] = start + fraction * change
        block[:, argument] = rule.solve(block, argument)
        points = block[:, rule.columns]
        cells = rows[:, None], rule.columns
        distances = (((points - means) / scales[cells]) ** 2).sum(axis=1)
        is_feasible = ((limits[0][cells] <= points) & (points <= limits[1][cells])).all(axis=1)
        is_better = is_feasible & (distances < min_distances)
        min_distances[is_better] = distances[is_better]
        X_filled[rows[is_better, None], rule.columns] = points[is_better]


def _find_binding_rows(rule: NumericRule, rows: np.ndarray, free_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` in which the residual of `rule` must become 0.

    A rounded identity that holds is left alone where solving it would amplify its rounding error.
    """
    if isinstance(rule, OrderRule):
        return rule.find_violations(rows)
    if isinstance(rule, DerivedRule) or rule.max_solution_errors is None:
        return np.ones(len(rows), bool)
    is_binding = rule.find_violations(rows)
    for j in rule.columns:
        is_binding |= free_mask[:, j] & rule.find_precise_rows(rows, j)
    return is_binding


def _find_connected_rules(rules: Sequence[NumericRule], n_columns: int) -> list[list[NumericRule]]:
    """Split `rules` into connected components, which have no column in common."""
    edges = np.array([(r.columns[0], j) for r in rules for j in r.columns], np.intp).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(n_columns, n_columns))
    component = connected_components(graph, directed=False)[1]
    groups: dict[int, list[NumericRule]] = {}
    for rule in rules:
        groups.setdefault(component[rule.columns[0]], []).append(rule)
    return list(groups.values())


def _solve_constraints(
    rules: Sequence[NumericRule],
    rows: np.ndarray,
    columns: list[int],
    scales: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    """Take Gauss-Newton steps; violated orders become equalities, clipped cells are fixed."""
    initial_values = rows[:, columns]
    active_rows = np.arange(len(rows))
    free_mask = np.zeros(rows.shape, bool)
    free_mask[:, columns] = scales > 0
    is_binding = np.column_stack([_find_binding_rows(rule, rows, free_mask) for rule in rules])
    for _ in range(_MAX_STEP_COUNT):
        current_rows = rows[active_rows]
        free_scales = scales[active_rows]
        residuals = np.column_stack([rule.residuals(current_rows) for rule in rules])
        for index, rule in enumerate(rules):
            unbound_rows = active_rows[~is_binding[active_rows, index]]
            if len(unbound_rows):
                is_binding[unbound_rows, index] = rule.find_violations(rows[unbound_rows])
        gradients = np.stack(
            [_compute_gradients(rule, current_rows, columns, free_scales) for rule in rules], axis=1
        )
        norms = np.sqrt((gradients**2).sum(axis=2))
        is_usable = (
            is_binding[active_rows] & np.isfinite(residuals) & np.isfinite(norms) & (norms > 0)
        )
        norms = np.where(is_usable, norms, 1)
        gradients = np.where(is_usable[..., None], gradients / norms[..., None], 0)
        target_change = np.where(is_usable, -residuals / norms, 0)
        steps = (np.linalg.pinv(gradients, rtol=1e-7) * target_change[:, None, :]).sum(axis=2)
        proposed = current_rows[:, columns] + free_scales * steps
        # Otherwise a zero factor is only approached.
        proposed[np.abs(proposed) < FLOAT_RELATIVE_TOLERANCE * free_scales] = 0
        clipped = np.where(
            free_scales > 0, np.clip(proposed, *limits[:, active_rows]), current_rows[:, columns]
        )
        scales[active_rows] = free_scales * (clipped == proposed)
        rows[active_rows[:, None], columns] = clipped
        active_rows = active_rows[
            (np.abs(steps * free_scales) > 1e-13 * (free_scales + np.abs(proposed))).any(axis=1)
        ]
        if not len(active_rows):
            break
    # Revert the rows that do not converge, as when a function cannot attain the observed value.
    failed_rows = active_rows[
        np.any([rule.find_violations(rows[active_rows]) for rule in rules], axis=0)
    ]
    rows[failed_rows[:, None], columns] = initial_values[failed_rows]
    return rows[:, columns]


def _compute_gradients(
    rule: NumericRule, rows: np.ndarray, columns: list[int], scales: np.ndarray
) -> np.ndarray:
    """Return the gradient of the residual of `rule` in `columns`, multiplied by `scales`."""
    gradients = np.zeros(scales.shape)
    indices = np.searchsorted(columns, rule.columns)
    if isinstance(rule, LinearIdentity | OrderRule):
        gradients[:, indices] = rule.coefficients * scales[:, indices]
        return gradients
    residuals = rule.residuals(rows)
    for j, index in zip(rule.columns, indices, strict=True):
        if scales[:, index].any():
            perturbed_rows = rows.copy()
            perturbed_rows[:, j] += _FINITE_DIFFERENCE_STEP * scales[:, index]
            gradients[:, index] = (
                rule.residuals(perturbed_rows) - residuals
            ) / _FINITE_DIFFERENCE_STEP
    return gradients
