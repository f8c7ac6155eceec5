"""One column's distribution given the rest of each row, and cell scores, under a table's rules.

Callers pass rows whose partial totals are already masked.
"""

from dataclasses import replace

import numpy as np

from skmbm.distributions import NumericDistribution
from skmbm.rules.cell_limits import CellLimits, propagate_rules
from skmbm.rules.declared import CensoringRule
from skmbm.rules.detected import BracketRule, FunctionalDependency
from skmbm.rules.inference import ConstrainedInference, RowModel

# The probability of a cell that violates a rule: about the rate that the search tolerates.
_VIOLATION_RATE = 0.01


def is_query_constrained(inference: ConstrainedInference, column: int) -> bool:
    """Return whether a rule restricts the queries and the scores of `column`."""
    constraints = inference.constraints
    is_modeled = column not in constraints.passthrough_columns
    has_rule = any(column in r.columns for r in (*constraints.detected, *constraints.declared))
    return constraints.uses_distributions and is_modeled and has_rule


def query_numeric(
    inference: ConstrainedInference, matrix: np.ndarray, column: int
) -> NumericDistribution:
    """Return the distribution of the numeric `column` in each row, given its other cells."""
    X_masked = _mask_column(inference, matrix, column)
    X_propagated, limits = inference.compute_cell_limits(X_masked)
    constraints = inference.constraints
    declared = tuple(
        rule
        for rule in constraints.declared
        if not (isinstance(rule, CensoringRule) and rule.column == column)
    )
    if len(declared) < len(constraints.declared):  # A value that was observed is not censored.
        uncensored = replace(inference, constraints=replace(constraints, declared=declared))
        arrays = zip(limits, uncensored.compute_cell_limits(X_masked)[1], strict=True)
        is_missing = np.isnan(matrix[:, [column]])
        limits = CellLimits(*(np.where(is_missing, *pair) for pair in arrays))
    return inference.predict_numeric(X_propagated, limits, column, np.arange(len(matrix)))


def query_labels(
    inference: ConstrainedInference, matrix: np.ndarray, column: int, rows: slice = slice(None)
) -> np.ndarray:
    """Return the probability of each code of `column` in `rows`, given their other cells.

    A grouped model needs all the rows.
    """
    X_masked = _mask_column(inference, matrix[rows], column)
    constraints = inference.constraints
    X_propagated, limits = propagate_rules(
        constraints, inference.columns, inference.bounds, X_masked
    )
    X_input = inference.mask_redundant_cells(X_propagated, limits)
    probabilities = inference.model.predict_proba(
        X_input, column, inference.workers, rows=np.arange(len(X_masked))
    )
    codes = np.arange(probabilities.shape[1], dtype=np.float64)
    is_excluded = np.abs(X_propagated[:, [column]] - codes) > 0
    for rule in constraints.get_rules(FunctionalDependency):
        if rule.source == column:
            is_excluded |= np.abs(rule.lookup_targets(codes) - X_propagated[:, [rule.target]]) > 0
        elif isinstance(rule, BracketRule) and rule.target == column:
            candidates = rule.find_candidate_targets(X_propagated[:, [rule.source]])
            is_excluded |= (np.abs(candidates - codes) > 0).all(axis=0)
    is_excluded[is_excluded.all(axis=1)] = False
    weights = np.where(is_excluded, 0, probabilities + np.finfo(float).tiny)
    return weights / weights.cumsum(axis=1)[:, -1:]


def constrain_log_densities(
    inference: ConstrainedInference, model: RowModel, matrix: np.ndarray, log_densities: np.ndarray
) -> np.ndarray:
    """Return the `log_densities` that `model` gives the cells of `matrix`, under the rules.

    A cell that violates a rule keeps the model's density, times `_VIOLATION_RATE`.
    """
    inference = replace(inference, model=model)
    result = log_densities.copy()
    X_input = inference.build_model_input(matrix)
    if (np.isnan(matrix) & ~np.isnan(X_input)).any():  # Solved cells inform the other columns.
        informed = model.compute_log_densities(X_input, inference.workers)
        np.copyto(result, informed, where=~np.isnan(result + informed))
    for j, column in enumerate(inference.columns):
        is_scored = ~np.isnan(log_densities[:, j])
        if not (is_query_constrained(inference, j) and is_scored.any()):
            continue
        if column.labels:
            codes = np.nan_to_num(matrix[:, [j]]).astype(np.intp)
            probabilities = np.take_along_axis(query_labels(inference, matrix, j), codes, axis=1)
            with np.errstate(divide="ignore"):
                scores = np.log(probabilities[:, 0])
        else:
            scores = query_numeric(inference, matrix, j).logpdf_rounded(
                matrix[:, j], model.get_rounding_step(j)
            )
        fallback = log_densities[:, j] + np.log(_VIOLATION_RATE)
        result[:, j] = np.where(is_scored & np.isfinite(scores), scores, fallback)
    return result


def _mask_column(inference: ConstrainedInference, matrix: np.ndarray, column: int) -> np.ndarray:
    matrix = inference.mask_ignored_cells(matrix)
    return np.where(np.arange(matrix.shape[1]) == column, np.nan, matrix)
