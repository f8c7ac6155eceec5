"""What the rules imply for one update plan: restrictions, solved columns and acceptance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skmbm._runtime.parallel import split_row_batches
from skmbm.imputation.constraints.plan import UpdatePlan
from skmbm.imputation.constraints.restriction import (
    FORBIDDEN_LOG_WEIGHT,
    Restriction,
)
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.grids import NumericGrid, ValueLimits
from skmbm.imputation.problem import ImputationProblem
from skmbm.rules import (
    ApplicabilityRule,
    BracketRule,
    CensoringRule,
    DerivedRule,
    FunctionalDependency,
    Identity,
    LinearIdentity,
    OrderRule,
    ProductIdentity,
)
from skmbm.rules.detected import Rule
from skmbm.table.profile import ColumnProfile

_MIN_LOG_ODDS = -50.0  # Of an implausible category, which still outranks a forbidden one.


@dataclass(frozen=True)
class PlanConstraints:
    """The rules of `problem` that involve the columns of `plan`. It draws nothing."""

    problem: ImputationProblem
    plan: UpdatePlan

    @cached_property
    def updated_columns(self) -> list[int]:
        """The drawn column and its dependent columns."""
        return [self.plan.column, *(j for j, _ in self.plan.dependent_columns)]

    @cached_property
    def rules(self) -> list[Rule]:
        """The rules that the update could violate."""
        return [
            rule
            for rule in self.problem.rules
            if set(rule.columns) & set(self.updated_columns) and not isinstance(rule, CensoringRule)
        ]

    @cached_property
    def tied_columns(self) -> list[int]:
        """The bounds that the column often equals, if no margin variable models those ties."""
        identities = [set(rule.columns) for rule in self.rules if isinstance(rule, LinearIdentity)]
        return [
            rule.lower + rule.upper - self.plan.column
            for rule in self.rules
            if isinstance(rule, OrderRule)
            and rule.has_ties
            and self.plan.column in rule.columns
            and self.plan.excluded_columns.isdisjoint(rule.columns)
            and not any(columns.issuperset(rule.columns) for columns in identities)
            and ColumnProfile.from_cells(rule.residuals(self.problem.matrix)).atom == 0
        ]

    @cached_property
    def is_restricted(self) -> bool:
        """Whether rules restrict the column's values in a complete row."""
        return any(
            isinstance(rule, OrderRule | LinearIdentity | FunctionalDependency)
            for rule in self.rules
        )

    def get_restriction(self, state: ChainState, rows: np.ndarray) -> Restriction:
        """Return the restriction that the other columns imply, in any of `rows`."""
        column = self.plan.column
        variable = self.problem.variables[self.plan.column]
        bounds = np.empty((2, len(rows)))
        bounds[0] = variable.limits.lower
        bounds[1] = variable.limits.upper
        if not self.is_restricted:
            return Restriction(*bounds)
        block = self._get_masked_block(state, rows)
        if variable.n_categories:
            return Restriction(
                bounds[0], bounds[1], self._compute_category_log_odds(block, variable.n_categories)
            )
        bounds = self._compute_bounds(block, column, variable.limits)
        # A sum's dependent column is linear in the drawn value, so its bounds also bound that
        # value.
        block_at_zero = block.copy()
        block_at_one = block.copy()
        block_at_zero[:, column] = 0
        block_at_one[:, column] = 1
        for j, equation in self.plan.dependent_columns:
            if isinstance(equation, LinearIdentity) and j in self.problem.variables:
                block_at_zero[:, j] = equation.solve(block_at_zero, j)
                block_at_one[:, j] = equation.solve(block_at_one, j)
                slopes = block_at_one[:, j] - block_at_zero[:, j]
                dependent_bounds = self._compute_bounds(block, j, self.problem.variables[j].limits)
                with np.errstate(all="ignore"):
                    dependent_bounds = np.sort(
                        (dependent_bounds - block_at_zero[:, j])
                        / np.where(slopes == 0, np.nan, slopes),
                        axis=0,
                    )
                bounds = np.array(
                    [
                        np.fmax(bounds[0], dependent_bounds[0]),
                        np.fmin(bounds[1], dependent_bounds[1]),
                    ]
                )
        lower = variable.limits.round(bounds[0], np.ceil)
        return Restriction(lower, np.maximum(variable.limits.round(bounds[1], np.floor), lower))

    def get_imputation_restriction(self, state: ChainState, rows: np.ndarray) -> Restriction:
        """Clip `get_restriction` to the bounds implied by the observed values."""
        restriction = self.get_restriction(state, rows)
        row_bounds = self.problem.row_bounds.get(self.plan.column)
        if row_bounds is None:
            return restriction
        lower, upper = (np.clip(bound, *row_bounds[:, rows]) for bound in restriction[:2])
        return Restriction(lower, upper, restriction.log_odds)

    def _penalize_implausible_solutions(
        self, state: ChainState, rows: np.ndarray, restriction: Restriction
    ) -> Restriction:
        """Lower the odds of a category by how far it puts a solved term outside that term's range.

        The category's conditional excludes the term, so it cannot know what the term can absorb.
        """
        grids = [
            (j, grid)
            for j, equation in self.plan.dependent_columns
            if isinstance(equation, Identity)
            and isinstance(grid := state.basis.grids.get(j), NumericGrid)
        ]
        if not grids:
            return restriction
        codes = np.arange(self.problem.variables[self.plan.column].n_categories) * 1.0
        log_odds = np.zeros((len(rows), len(codes)))
        for batch in split_row_batches(len(rows), len(codes) * len(state.values)):
            block = np.repeat(self._get_masked_block(state, rows[batch]), len(codes), axis=0)
            block = self._solve_dependent_columns(block, np.resize(codes, len(block)))
            for j, grid in grids:
                distances = block[:, j] - np.clip(block[:, j], grid.values[0], grid.values[-1])
                penalties = np.nan_to_num(distances / grid.scale) ** 2 / 2
                log_odds[batch] -= penalties.reshape(-1, len(codes))
        log_odds = np.maximum(log_odds - log_odds.max(axis=1, keepdims=True), _MIN_LOG_ODDS)
        if restriction.log_odds:
            log_odds += restriction.log_odds[0][restriction.log_odds[1]]
        return restriction._replace(log_odds=(log_odds, np.arange(len(rows))))

    def _get_product_upper_bound(
        self, state: ChainState, column: int, rows: np.ndarray
    ) -> np.ndarray:
        """Return a bound for a product of draws, which can diverge; infinite for new rows."""
        return np.where(
            self.problem.weights[rows] > 0, state.basis.grids[column].values[-1], np.inf
        )

    def _get_masked_block(self, state: ChainState, rows: np.ndarray) -> np.ndarray:
        """Return the (rows, columns) values, with NaN for those that the update changes."""
        block = state.values.take(rows, axis=1).T
        block[:, [self.plan.column, *self.plan.excluded_columns]] = np.nan
        for rule in self.rules:
            if isinstance(rule, ApplicabilityRule) and set(rule.sources) & set(
                self.updated_columns
            ):
                block[self.problem.missing_mask[rows, rule.column], rule.column] = np.nan
        return block

    def _compute_bounds(self, block: np.ndarray, column: int, limits: ValueLimits) -> np.ndarray:
        lower = limits.round(np.full(len(block), float(limits.lower)), np.ceil)
        upper = limits.round(np.full(len(block), float(limits.upper)), np.floor)
        for rule in self.rules:
            if isinstance(rule, OrderRule) and rule.upper == column:
                lower = np.fmax(lower, block[:, rule.lower])
            elif isinstance(rule, OrderRule) and rule.lower == column:
                upper = np.fmin(upper, block[:, rule.upper])
            elif isinstance(rule, BracketRule) and rule.source == column:
                lower, upper = np.clip(
                    [lower, upper], *rule.get_source_bounds(block[:, rule.target])
                )
        return np.array([lower, upper])

    def _compute_category_log_odds(
        self, block: np.ndarray, n_categories: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return log odds that forbid the categories which contradict a determined column."""
        images = {self.plan.column: np.arange(n_categories) * 1.0}
        for j, equation in self.plan.dependent_columns:
            if isinstance(equation, FunctionalDependency) and equation.source in images:
                images[j] = equation.lookup_targets(images[equation.source])
        rules = [
            r for r in self.rules if isinstance(r, FunctionalDependency) and r.source in images
        ]
        rules = [
            r for r in rules if r.target not in self.plan.excluded_columns | {self.plan.column}
        ]
        if not rules:
            return None
        target_values = block[:, [rule.target for rule in rules]]
        # All target values that no category maps to are equivalent.
        for target_column, rule in zip(target_values.T, rules, strict=True):
            target_column[~np.isin(target_column, rule.values) & ~np.isnan(target_column)] = np.inf
        keys = np.nan_to_num(target_values, nan=-np.inf, posinf=np.inf).copy(order="C")
        _, first_indices, table_indices = np.unique(
            keys.view(f"V{8 * len(rules)}").ravel(), True, True
        )
        conflict_mask = np.zeros((len(first_indices), n_categories), bool)
        for target_column, rule in zip(target_values[first_indices].T, rules, strict=True):
            conflict_mask |= (
                np.abs(rule.lookup_targets(images[rule.source]) - target_column[:, None]) > 0
            )
            # A key has one target value, which an unobserved key cannot take from several rows.
            is_unobserved = np.isin(images[rule.source], rule.get_unobserved_keys())
            conflict_mask |= is_unobserved & np.isfinite(target_column[:, None])
        conflict_mask[conflict_mask.all(axis=1)] = False
        return conflict_mask * FORBIDDEN_LOG_WEIGHT, table_indices

    def _solve_dependent_columns(self, block: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Write `values` to `block` unless a rule overrides them, and solve the dependents."""
        column = self.plan.column
        for rule in self.rules:
            if isinstance(rule, FunctionalDependency) and rule.target == column:
                forced = rule.solve(block, column)
                values = np.where(np.isnan(forced), values, forced)
            elif (
                isinstance(rule, ProductIdentity)
                and column in rule.signed_columns
                and self.plan.excluded_columns.isdisjoint(rule.columns)
            ):  # Only the sign is free.
                roots = rule.compute_roots(block, column)
                rounded = self.problem.variables[column].limits.round(roots)
                roots = np.where(np.isclose(rounded, roots), rounded, roots)
                values = np.where(np.isnan(roots), values, np.copysign(roots, values) + 0.0)
        block[:, column] = values
        self._clear_inapplicable(block, column)
        for j, equation in self.plan.dependent_columns:
            if isinstance(equation, DerivedRule):
                exact = equation.compute_values(block)
            elif isinstance(equation, FunctionalDependency):
                exact = equation.lookup_targets(block[:, equation.source])
            else:
                exact = equation.solve(block, j)
            block[:, j] = exact
            variable = self.problem.variables.get(j)
            if variable and not isinstance(equation, DerivedRule | FunctionalDependency):
                block[:, j] = variable.limits.round(exact)
                if variable.limits.decimals:
                    block[:, j] = np.where(equation.find_violations(block), exact, block[:, j])
            self._clear_inapplicable(block, j)
        return block

    def _clear_inapplicable(self, block: np.ndarray, column: int) -> None:
        for rule in self.rules:
            if isinstance(rule, ApplicabilityRule) and rule.column == column:
                block[~rule.evaluate_condition(block), column] = np.nan

    def _compute_acceptance_probabilities(
        self, state: ChainState, block: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return the likelihood of each row's observed values and missingness under `block`."""
        probabilities = np.ones(len(block))
        solved_equations = [equation for _, equation in self.plan.dependent_columns]
        for rule in self.rules:
            # Rounding a solution to a whole number can violate its identity.
            if rule not in solved_equations or isinstance(rule, Identity):
                probabilities[rule.find_violations(block)] = 0
            if isinstance(rule, ApplicabilityRule) and rule.column != self.plan.column:
                applicable_missing_mask = self.problem.missing_mask[
                    rows, rule.column
                ] & rule.evaluate_condition(block)
                probabilities = np.minimum(
                    probabilities,
                    np.where(applicable_missing_mask, self.problem.missing_rates[rule.column], 1),
                )
        for j, equation in self.plan.dependent_columns:
            if not isinstance(equation, FunctionalDependency) and (
                variable := self.problem.variables.get(j)
            ):
                lower, upper = (
                    self.problem.row_bounds[j][:, rows]
                    if j in self.problem.row_bounds
                    else variable.limits[:2]
                )
                if isinstance(equation, ProductIdentity):
                    upper = np.minimum(upper, self._get_product_upper_bound(state, j, rows))
                if not isinstance(equation, DerivedRule):
                    probabilities[(block[:, j] < lower) | (block[:, j] > upper)] = 0
                has_inputs = ~np.isnan(block[:, [k for k in equation.columns if k != j]]).any(
                    axis=1
                )
                if not any(isinstance(r, ApplicabilityRule) and r.column == j for r in self.rules):
                    probabilities[has_inputs & np.isnan(block[:, j])] = 0
        return probabilities
