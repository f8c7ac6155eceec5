"""One Gibbs update: a constrained draw of a column, and the solution of its dependents."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.constraints.inverse import draw_roots
from skmbm.imputation.constraints.plan import UpdatePlan
from skmbm.imputation.constraints.plan_constraints import PlanConstraints
from skmbm.imputation.constraints.plausibility import draw_plausible_values
from skmbm.imputation.constraints.restriction import (
    sample_by_rejection,
)
from skmbm.imputation.constraints.ties import restore_ties
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.features.context import ChainContext
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.shifts import SensitivityShift
from skmbm.rules import (
    ApplicabilityRule,
    FunctionalDependency,
    Identity,
    ProductIdentity,
)


@dataclass(frozen=True)
class ConstrainedUpdate(PlanConstraints):
    """An update plan, and the rows to which it applies."""

    rows: np.ndarray
    representative_rows: np.ndarray | None = None  # whose draw each row copies, if group-level

    @classmethod
    def from_plan(
        cls,
        problem: ImputationProblem,
        plan: UpdatePlan,
        rows: np.ndarray,
        context: ChainContext | None,
    ) -> ConstrainedUpdate:
        """Update `rows`, or only their representatives if the column is group-level."""
        if context is None or plan.column >= len(problem.columns):
            return cls(problem, plan, rows)
        representative_rows = context.get_representative_rows(plan.column)
        if representative_rows is not None:
            rows = rows[representative_rows[rows] == rows]
        return cls(problem, plan, rows, representative_rows)

    def draw_values(
        self,
        state: ChainState,
        sampler: ColumnSampler,
        rng: np.random.Generator,
        shift: SensitivityShift | None = None,
        rows: np.ndarray | None = None,
    ) -> None:
        """Draw the column in `rows` (default: `self.rows`), and solve its dependents.

        `shift` is one of log odds.
        """
        column = self.plan.column
        rows = self.rows if rows is None else rows
        restriction = self.get_imputation_restriction(state, rows)
        if isinstance(sampler, TiltSampler) and sampler.transform.is_logarithmic:
            upper_bound = np.maximum(
                self._get_product_upper_bound(state, column, rows), restriction.lower
            )
            restriction = restriction._replace(upper=np.minimum(restriction.upper, upper_bound))
        if self.problem.variables[column].n_categories:
            restriction = self._penalize_implausible_solutions(state, rows, restriction)
        restriction = shift.shift_log_odds(restriction, rows) if shift else restriction

        def draw_proposal(row_indices: np.ndarray) -> np.ndarray:
            row_restriction = (
                restriction if len(row_indices) == len(rows) else restriction.take(row_indices)
            )
            arguments = rows[row_indices], row_restriction, rng
            if not isinstance(sampler, TiltSampler):
                values = sampler.draw_values(state, *arguments)
            elif self.plan.inverse_rule:
                return draw_roots(state, sampler, self.plan.inverse_rule, *arguments)
            else:
                values = draw_plausible_values(self.problem, state, sampler, *arguments)
            for other_column in self.tied_columns:
                values = restore_ties(
                    self.problem, state, sampler, other_column, values, *arguments
                )
            return values

        if not self.rules:
            state.set_values(column, rows, draw_proposal(np.arange(len(rows))))
            return
        block = self._get_masked_block(state, rows)

        def propose(indices: np.ndarray) -> np.ndarray:
            block[indices] = self._solve_dependent_columns(block[indices], draw_proposal(indices))
            return self._compute_acceptance_probabilities(state, block[indices], rows[indices])

        if self.plan.inverse_rule:  # A second attempt would find the same roots.
            pending = sample_by_rejection(propose, len(rows), rng, max_attempt_count=1)
        else:
            pending = sample_by_rejection(propose, len(rows), rng)
        if len(pending):  # Keep the previous values where they are feasible.
            previous = self._solve_dependent_columns(
                block[pending], state.values[column, rows[pending]]
            )
            is_feasible = self._compute_acceptance_probabilities(state, previous, rows[pending]) > 0
            is_feasible &= (restriction.lower[pending] <= previous[:, column]) & (
                previous[:, column] <= restriction.upper[pending]
            )
            block[pending[is_feasible]] = previous[is_feasible]
        self._store_block(state, rows, block)

    def find_shift(
        self, state: ChainState, shifts: Mapping[int, SensitivityShift]
    ) -> SensitivityShift | None:
        """Return the column's entry in `shifts`, or the one that shifts its logarithm or power."""
        column = self.plan.column
        if column in shifts:
            return shifts[column]
        for j, equation in self.plan.curves:
            if j in shifts:
                block = state.values.take(self.rows, axis=1).T
                block[:, j] += shifts[j].amounts[self.rows, 0]
                if (bounds := shifts[j].declared_bounds) is not None:
                    block[:, j] = np.fmin(np.fmax(block[:, j], bounds[0, j]), bounds[1, j])
                if isinstance(equation, ProductIdentity) and column in equation.signed_columns:
                    roots = np.nan_to_num(equation.compute_roots(block, column))
                    values = np.copysign(roots, block[:, column])
                else:
                    values = equation.solve(block, column)
                amounts = np.zeros(shifts[j].amounts.shape)
                amounts[self.rows, 0] = np.nan_to_num(values - block[:, column])
                return shifts[j]._replace(amounts=amounts * (shifts[j].amounts != 0))
        return None

    def apply_shift(
        self,
        state: ChainState,
        sampler: ColumnSampler,
        rng: np.random.Generator,
        shift: SensitivityShift,
    ) -> None:
        """Add `shift` to the numeric draws, or redraw categories with its log odds."""
        if shift.codes:
            rows = self.rows[shift.amounts[self.rows].any(axis=1)]
            self.draw_values(state, sampler, rng, shift, rows)
        else:
            self.shift_values(state, rng, shift)

    def shift_values(
        self, state: ChainState, rng: np.random.Generator, shift: SensitivityShift
    ) -> None:
        """Add the numeric `shift` to the draws, within the bounds that it keeps."""
        if len(rows := self.rows[shift.amounts[self.rows].any(axis=1)]):
            values = state.values[self.plan.column, rows]
            limits = self.problem.variables[self.plan.column].limits
            update = replace(self, problem=shift.drop_learned_bounds(self.problem))
            restriction = update.get_imputation_restriction(state, rows)
            shifted = shift.shift_values(values, rows, limits, restriction, rng)
            self.assign_values(state, rows, shifted)

    def find_outdated_rows(self, state: ChainState, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` in which a rule now requires another value of the column."""
        rows = np.intersect1d(rows, self.rows)
        block = state.values.take(rows, axis=1).T
        column = self.plan.column
        is_outdated = np.zeros(len(rows), bool)
        for rule in self.rules:
            if isinstance(rule, ApplicabilityRule) and rule.column == column:
                is_outdated |= rule.evaluate_condition(block) == np.isnan(block[:, column])
            elif rule is self.plan.inverse_rule or (
                isinstance(rule, FunctionalDependency) and rule.target == column
            ):
                is_outdated |= rule.find_violations(block)
        return rows[is_outdated]

    def assign_values(self, state: ChainState, rows: np.ndarray, values: np.ndarray) -> None:
        """Set the column to `values` in `rows`, and solve its dependent columns."""
        block = self._solve_dependent_columns(state.values.take(rows, axis=1).T, values)
        self._store_block(state, rows, block)

    def _store_block(self, state: ChainState, rows: np.ndarray, block: np.ndarray) -> None:
        """Write the updated columns of `block` to `state`.

        Where an identity has no solution, as for a ratio to 0, its dependent keeps its last draw.
        """
        for j, equation in self.plan.dependent_columns:
            if isinstance(equation, Identity) and (is_unsolved := np.isnan(block[:, j])).any():
                block[is_unsolved, j] = state.values[j, rows[is_unsolved]]
                self._clear_inapplicable(block, j)
        for j in self.updated_columns:
            state.set_values(j, rows, block[:, j])

    def broadcast_to_group(self, state: ChainState) -> None:
        """Copy a group-level column's draws to the other missing values of their groups."""
        for rule in self.rules:
            if isinstance(rule, FunctionalDependency) and rule.target == self.plan.column:
                self._broadcast_to_unobserved_keys(state, rule)
        if self.representative_rows is None:
            return
        column = self.plan.column
        missing_mask = self.problem.missing_mask
        rows = np.flatnonzero(missing_mask[:, column])
        state.set_values(column, rows, state.values[column, self.representative_rows[rows]])
        if self.plan.dependent_columns:
            rows = np.flatnonzero(missing_mask[:, self.updated_columns].all(axis=1))
            self.assign_values(state, rows, state.values[column, rows])

    def _broadcast_to_unobserved_keys(self, state: ChainState, rule: FunctionalDependency) -> None:
        """Give the rows of each unobserved key one target value: a known one, or else a draw."""
        if not len(keys := rule.get_unobserved_keys()):
            return
        sources = state.values[rule.source]
        is_missing = self.problem.missing_mask[:, rule.target]
        rows = np.flatnonzero(np.isin(sources, keys) & ~np.isnan(state.values[rule.target]))
        has_drawn_source = self.problem.missing_mask[rows, rule.source]
        rows = rows[np.lexsort((has_drawn_source, is_missing[rows]))]
        _, first_indices, key_indices = np.unique(sources[rows], True, True)
        values = state.values[rule.target, rows[first_indices]][key_indices]
        state.set_values(rule.target, rows[is_missing[rows]], values[is_missing[rows]])
        if self.plan.dependent_columns:
            rows = rows[self.problem.missing_mask[np.ix_(rows, self.updated_columns)].all(axis=1)]
            self.assign_values(state, rows, state.values[rule.target, rows])
