"""Feasible values for a chain's state, where single updates cannot reach them."""

import numpy as np

from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.problem import ImputationProblem
from skmbm.rules import (
    CensoringRule,
    DerivedRule,
    Identity,
)
from skmbm.rules.censoring import build_regression_inputs, sample_censored_values
from skmbm.rules.projection import project_onto_constraints


def impute_censored_values(problem: ImputationProblem, rng: np.random.Generator) -> np.ndarray:
    """Return the rows with each censored value imputed, so that its grid covers it.

    The latest draw of such a value is then training data, which is equivalent to using
    the censored likelihood.
    """
    matrix = problem.matrix.copy()
    n_columns = len(problem.columns)
    for rule in problem.constraints.get_rules(CensoringRule):
        if (j := rule.column) in problem.variables:
            derived = [other.column for other in problem.constraints.get_rules(DerivedRule)]
            input_columns = [
                k for k in problem.variables if k < n_columns and k not in (j, *derived)
            ]
            inputs = build_regression_inputs(problem.matrix, problem.columns, input_columns)
            rows, initial_values = sample_censored_values(
                rule, problem.matrix, problem.missing_mask[:, j], inputs, rng
            )
            matrix[rows, j] = problem.variables[j].limits.round_and_clip(
                initial_values, *problem.row_bounds[j][:, rows]
            )
    return matrix


def project_infeasible_rows(problem: ImputationProblem, state: ChainState) -> None:
    """Project the rows in which no single update can satisfy overlapping identities."""
    n_columns = len(problem.columns)
    rules = problem.constraints.get_rules(Identity)
    if len(rules) < 2:
        return
    table = state.values[:n_columns].T
    missing_mask = problem.missing_mask[:, :n_columns]
    violation_masks = [
        rule.find_violations(table) & missing_mask[:, rule.columns].any(axis=1) for rule in rules
    ]
    if not len(rows := np.flatnonzero(np.any(violation_masks, axis=0))):
        return
    block = table[rows]
    limits = np.tile([[[-np.inf]], [[np.inf]]], (len(rows), n_columns))
    free_mask = np.zeros(block.shape, bool)
    columns = {j for rule in rules for j in rule.columns}
    for j in columns & set(problem.variables):
        free_mask[:, j] = missing_mask[rows, j]
        limits[:, :, j] = np.c_[problem.variables[j].limits[:2]].T
    project_onto_constraints(
        problem.constraints,
        block,
        free_mask,
        problem.scaling.scales * free_mask,
        limits,
    )
    for j in columns:
        state.set_values(j, rows, block[:, j])
