"""Fitting of a table's rules, and preparation of its rows for an unconstrained model."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from skmbm._runtime.memory import call_cached
from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import draw_seed
from skmbm._runtime.warning import warn_caller
from skmbm.rules.censoring import build_regression_inputs, sample_censored_values
from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declarations import build_declared_constraints
from skmbm.rules.declared import CensoringRule, DerivedRule
from skmbm.rules.detected import FLOAT_RELATIVE_TOLERANCE, FunctionalDependency
from skmbm.rules.identities import ObservedTotal
from skmbm.rules.inference import ConstrainedInference
from skmbm.rules.search import find_rules
from skmbm.table import Schema


def fit_constraints(
    schema: Schema,
    matrix: np.ndarray,
    random_state: Any,
    *,
    rules: str | None,
    derived: Any,
    applies: Any,
    censored: Any,
    workers: Workers,
) -> tuple[Schema, ConstraintSet, np.ndarray]:
    """Return the schema, the constraints, and the rows to fit a model to.

    In those rows derived cells are computed, censored cells are imputed, and inapplicable
    and passthrough cells are NaN. `matrix` may be modified in place.
    """
    if not (rules is None or (isinstance(rules, str) and rules == "auto")):
        raise ValueError(f"rules must be 'auto' or None, got {rules!r}.")
    constraints = build_declared_constraints(schema, matrix, derived, applies, censored)
    derived_columns = [rule.column for rule in constraints.get_rules(DerivedRule)]
    excluded_columns = {*derived_columns, *constraints.passthrough_columns}
    if constraints.declared:
        matrix = _apply_declarations(constraints, matrix)
    if rules is not None:
        constraints = replace(
            constraints,
            detected=call_cached(workers, find_rules, matrix, schema.columns, excluded_columns),
        )
        for message in format_total_warnings(constraints, schema):
            warn_caller(message)
        matrix = constraints.mask_partial_totals(matrix)
    if constraints.get_rules(CensoringRule):
        constraints = _impute_censored_values(
            constraints, schema, matrix, excluded_columns, draw_seed(random_state)
        )
        matrix = _apply_declarations(constraints, matrix)
    matrix[:, constraints.passthrough_columns] = np.nan
    return schema.mark_computed_columns(derived_columns), constraints, matrix


def format_total_warnings(constraints: ConstraintSet, schema: Schema) -> list[str]:
    """Return a message for each `ObservedTotal` in `constraints`."""
    return [
        f"Column {schema.names[rule.total]!r} is computed from the observed items alone "
        f"({rule.text}), so it says nothing about a missing item. It is ignored in the rows that "
        "lack an item, and returned unchanged: recompute it after imputation. If a missing item "
        "means 0, fill it with 0 first."
        for rule in constraints.get_rules(ObservedTotal)
    ]


def fit_shared_values(
    inference: ConstrainedInference, rows: np.ndarray, excluded_targets: Collection[int]
) -> ConstraintSet:
    """Give each key whose target is never observed the average imputation of its `rows`."""
    constraints = inference.constraints
    detected = []
    for rule in constraints.detected:
        if (
            isinstance(rule, FunctionalDependency)
            and rule.is_total
            and rule.target not in excluded_targets
        ):
            sources = rows[:, rule.source]
            is_unobserved = np.isnan(rule.values) & np.isin(rule.keys, sources)
            is_unobserved &= ~np.isin(rule.keys, sources[~np.isnan(rows[:, rule.target])])
            if inference.columns[rule.source].labels[-1:] == (None,):  # It represents many labels.
                is_unobserved[-1] = False
            if is_unobserved.any():
                block = rows[np.isin(sources, rule.keys[is_unobserved])]
                shared_values = _average_imputations(inference, rule, block)
                rule = replace(rule, shared_values=shared_values)
        detected.append(rule)
    return replace(constraints, detected=tuple(detected))


def _average_imputations(
    inference: ConstrainedInference, rule: FunctionalDependency, block: np.ndarray
) -> np.ndarray:
    """Return the mean or the most probable label of the target in `block` by key, else NaN.

    Means are weighted by their precisions, since another rule may determine the target in one row.
    """
    key_indices = rule.keys.searchsorted(block[:, rule.source])
    counts = np.bincount(key_indices, minlength=len(rule.keys))
    values: np.ndarray
    if not inference.columns[rule.target].labels:
        means = inference.fill_missing_values(block.copy())[:, rule.target]
        stds = inference.predict_std(block)[:, rule.target] / inference.scaling.scales[rule.target]
        weights = np.nan_to_num(1 / (stds**2 + FLOAT_RELATIVE_TOLERANCE))
        counts = np.bincount(key_indices, weights, len(rule.keys))
        values = np.bincount(key_indices, weights * np.nan_to_num(means), len(rule.keys))
        values /= np.where(counts > 0, counts, 1)
    else:
        probabilities = inference.model.predict_proba(
            block, rule.target, inference.workers, rows=np.arange(len(block))
        )
        sums = np.zeros((len(rule.keys), probabilities.shape[1]))
        np.add.at(sums, key_indices, probabilities)
        values = sums.argmax(axis=1).astype(np.float64)
    return np.where(counts > 0, values, np.nan)


def _apply_declarations(constraints: ConstraintSet, matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` with derived cells computed and inapplicable cells cleared."""
    matrix = constraints.fill_derived(matrix)
    matrix[constraints.find_inapplicable_cells(matrix)] = np.nan
    return matrix


def _impute_censored_values(
    constraints: ConstraintSet,
    schema: Schema,
    matrix: np.ndarray,
    excluded_columns: set[int],
    seed: int,
) -> ConstraintSet:
    """Sample each censored column in turn, given the draws of the preceding ones."""
    rng = np.random.default_rng(seed)
    declared = []
    for rule in constraints.declared:
        if isinstance(rule, CensoringRule):
            input_columns = [
                j for j in range(matrix.shape[1]) if j not in {*excluded_columns, rule.column}
            ]
            is_applicable = ~constraints.find_possibly_inapplicable_rows(matrix, rule.column)
            missing_mask = np.isnan(matrix[:, rule.column]) & is_applicable
            inputs = build_regression_inputs(matrix, schema.columns, input_columns)
            rows, draws = sample_censored_values(rule, matrix, missing_mask, inputs, rng)
            order = draws.argsort()
            bounds = np.array(rule.get_bounds(matrix[rows]))
            matrix[rows, rule.column] = draws
            rule = replace(rule, imputed_values=draws[order], imputed_value_bounds=bounds[:, order])
        declared.append(rule)
    return replace(constraints, declared=tuple(declared))
