"""Departures from missing at random, for a sensitivity analysis."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.imputation.constraints.plan import UpdatePlan
from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.grids import ValueLimits
from skmbm.imputation.problem import ImputationProblem
from skmbm.rules import ApplicabilityRule, CensoringRule, OrderRule


class SensitivityShift(NamedTuple):
    """Per-row offsets for one column's draws, or for the log odds of categories `codes`."""

    amounts: np.ndarray  # (rows, codes) if categorical, (rows, 1) if numeric
    # (2, columns), NaN where the user declared none. If None, the learned bounds apply too.
    declared_bounds: np.ndarray | None = None
    codes: tuple[int, ...] = ()
    n_categories: int = 0

    def take(self, rows: np.ndarray, columns: np.ndarray) -> SensitivityShift:
        """Return the shift for the table that consists of `rows` and `columns`."""
        bounds = None if self.declared_bounds is None else self.declared_bounds[:, columns]
        return self._replace(amounts=self.amounts[rows], declared_bounds=bounds)

    def shift_log_odds(self, restriction: Restriction, rows: np.ndarray) -> Restriction:
        """Return `restriction` with `amounts` added to the log odds of `codes`."""
        table, table_indices = restriction.log_odds or (
            np.zeros((1, self.n_categories)),
            np.zeros(len(rows), np.intp),
        )
        distinct, table_indices = np.unique(
            np.c_[table_indices, self.amounts[rows]], axis=0, return_inverse=True
        )
        table = table[distinct[:, 0].astype(np.intp)]
        table[:, self.codes] += distinct[:, 1:]
        return restriction._replace(log_odds=(table, table_indices.ravel()))

    def shift_values(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        limits: ValueLimits,
        restriction: Restriction,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Add `amounts` to `values`. Integers are rounded stochastically, to keep the mean."""
        amounts = self.amounts[rows, 0]
        if limits.step and not limits.decimals:
            integer_limits = limits._replace(step=1.0)
            return integer_limits.round_and_clip(
                values + np.floor(amounts + rng.random(len(rows))), *restriction[:2]
            )
        return np.clip(values + amounts, *restriction[:2])

    def drop_learned_bounds(self, problem: ImputationProblem) -> ImputationProblem:
        """Return `problem` with only the bounds that the user declared.

        Learned bounds and orders describe the observed values, from which a shift departs.
        """
        if self.declared_bounds is None:
            return problem
        bounds = np.where(
            np.isnan(self.declared_bounds), [[-np.inf], [np.inf]], self.declared_bounds
        )
        variables = {
            j: variable
            if variable.n_categories or j >= bounds.shape[1]  # Or a calendar feature.
            else variable._replace(
                limits=variable.limits._replace(lower=bounds[0, j], upper=bounds[1, j])
            )
            for j, variable in problem.variables.items()
        }
        row_bounds = {
            rule.column: np.clip(rule.get_bounds(problem.matrix), *bounds[:, rule.column])
            for rule in problem.constraints.get_rules(CensoringRule)
        }
        rules = [rule for rule in problem.rules if not isinstance(rule, OrderRule)]
        return replace(problem, variables=variables, row_bounds=row_bounds, rules=rules)


def warn_unshifted_cells(
    problem: ImputationProblem,
    plans: Iterable[tuple[UpdatePlan, np.ndarray]],
    shifts: Mapping[int, SensitivityShift],
) -> None:
    """Warn of the cells in `shifts` that `plans`, given with their rows, solve and never draw."""
    is_solved, is_drawn = np.zeros((2, *problem.matrix.shape), bool)
    for plan, rows in plans:
        is_drawn[rows, plan.column] = True
        for j, _ in plan.dependent_columns:
            is_solved[rows, j] = True
        for j, _ in plan.curves:  # It takes its shift through the drawn column.
            is_drawn[rows, j] |= plan.column not in shifts
    clauses = [
        f"{count:,} missing values of {problem.columns[j].name!r}"
        for j, shift in shifts.items()
        if (count := (is_solved[:, j] & ~is_drawn[:, j] & shift.amounts.any(axis=1)).sum())
    ]
    if clauses:
        warn_caller(
            f"In shift: {', '.join(clauses)} are not shifted, since a rule computes them from "
            "other imputed columns. Shift those columns instead."
        )


def revert_contradicted_rows(
    problem: ImputationProblem, state: ChainState, rows: np.ndarray, unshifted: np.ndarray
) -> None:
    """Restore the `unshifted` values of the `rows` in which a shift has broken a declared rule."""
    shifted = state.values.take(rows, axis=1).T
    is_contradicted = np.zeros(len(rows), bool)
    for rule in problem.constraints.declared:
        is_contradicted |= rule.find_violations(shifted) & ~rule.find_violations(unshifted)
        if isinstance(rule, ApplicabilityRule):
            became_applicable = rule.evaluate_condition(shifted) & ~rule.evaluate_condition(
                unshifted
            )
            is_contradicted |= became_applicable & np.isnan(shifted[:, rule.column])
    rows = rows[is_contradicted]
    for j in np.flatnonzero(problem.missing_mask[rows].any(axis=0)).tolist():
        state.set_values(j, rows, unshifted[is_contradicted, j])
