"""Point imputations, distributions and scores that satisfy a table's rules."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.distributions import NumericDistribution, ValueRange
from skmbm.rules.categorical_constraints import CategoricalConstraintSolver
from skmbm.rules.cell_limits import (
    CellLimits,
    find_invertible_rows,
    mark_determined_sources,
    propagate_rules,
)
from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declared import ApplicabilityRule, DerivedRule
from skmbm.rules.detected import BracketRule, FunctionalDependency, OneHotRule, OrderRule
from skmbm.rules.distribution import ConstrainedDistribution
from skmbm.rules.identities import Identity
from skmbm.rules.projection import project_onto_constraints
from skmbm.table.column import Column
from skmbm.table.outliers import mask_outliers
from skmbm.table.standardization import TableScaler

_DERIVED_SCALE_FACTOR = 1e3  # Projection scale of a derived cell, relative to its sources.
_MIN_RELATIVE_SCALE = 1e-3  # Of any cell in a projection, relative to its column's std.


class RowModel(Protocol):
    """A model of encoded rows. It always receives the entire table, as rows may be grouped."""

    def fill_missing_values(self, matrix: np.ndarray, bounds: ValueRange, workers: Workers) -> None:
        """Impute `matrix` in place with means or most probable labels."""

    def predict_std(self, matrix: np.ndarray, bounds: ValueRange, workers: Workers) -> np.ndarray:
        """Return each missing number's standard deviation."""

    def predict_numeric(
        self, matrix: np.ndarray, column: int, bounds: ValueRange, rows: np.ndarray
    ) -> NumericDistribution:
        """Return the distribution of numeric `column` in `rows`."""

    def compute_log_densities(self, X: np.ndarray, workers: Workers) -> np.ndarray:
        """Return each observed cell's log density given the other cells, else NaN."""

    def get_rounding_step(self, column: int) -> float:
        """Return the step to which the non-constant, numeric `column` was rounded, or 0."""

    def predict_proba(
        self, matrix: np.ndarray, column: int, workers: Workers, *, rows: np.ndarray
    ) -> np.ndarray:
        """Return the probability of each code of `column` in `rows`."""


@dataclass(frozen=True)
class ConstrainedInference:
    """A model's predictions for one table, restricted by `constraints`.

    Attributes
    ----------
    constraints : ConstraintSet
    model : RowModel
    columns : tuple of Column
    scaling : TableScaler
    bounds : ValueRange
    workers : Workers
    """

    constraints: ConstraintSet
    model: RowModel
    columns: tuple[Column, ...]
    scaling: TableScaler
    bounds: ValueRange
    workers: Workers

    def fill_missing_values(self, matrix: np.ndarray) -> np.ndarray:
        """Impute `matrix`, possibly in place, leaving NaN only in inapplicable cells."""
        if not self.constraints:
            self.model.fill_missing_values(matrix, self.bounds, self.workers)
            return matrix
        X_masked = self.mask_ignored_cells(matrix)
        X_filled = self._fill_constrained(X_masked, *self._propagate_rules(X_masked))
        np.copyto(X_filled, matrix, where=~np.isnan(matrix))
        return X_filled

    def predict_std(self, matrix: np.ndarray) -> np.ndarray:
        """Return each missing number's standard deviation, or NaN if it is never imputed."""
        X_masked = self.mask_ignored_cells(matrix)
        X_propagated, limits = self.compute_cell_limits(X_masked)
        stds = self.model.predict_std(
            self.mask_redundant_cells(X_propagated, limits), self.bounds, self.workers
        )
        is_limited = np.isfinite(limits.bounds).any(axis=0)
        stds[is_limited] = 0
        is_limited &= limits.bounds[0] < limits.bounds[1]
        for j in np.flatnonzero(is_limited.any(axis=0)).tolist():
            rows = np.flatnonzero(is_limited[:, j])
            distribution = self.predict_numeric(X_propagated, limits, j, rows)
            stds[rows, j] = np.sqrt(distribution.compute_truncated_moments()[1])
        stds[~np.isnan(matrix) & self._numeric_mask] = 0
        is_never_imputed = [column.is_empty or column.passthrough for column in self.columns]
        stds[np.isnan(matrix) & is_never_imputed] = np.nan
        if self.constraints.get_rules(ApplicabilityRule):
            stds[
                np.isnan(self._fill_constrained(X_masked, X_propagated, limits)) & np.isnan(matrix)
            ] = np.nan
        return stds

    def predict_intervals(self, matrix: np.ndarray, level: float) -> np.ndarray:
        """Return two completed copies of `matrix`: lower and upper bounds at `level`."""
        X_masked = self.mask_ignored_cells(matrix)
        X_propagated, limits = self._propagate_rules(X_masked)
        X_filled = self._fill_constrained(X_masked, X_propagated, limits)
        np.copyto(X_filled, matrix, where=~np.isnan(matrix))
        for rule in self._get_invertible_rules(X_propagated):
            mark_determined_sources(limits, rule, X_propagated, X_filled, self._data_ranges)
        bounds = np.stack([X_filled, X_filled])
        is_exact = ~np.isnan(limits.solutions) & (limits.bounds[0] == limits.bounds[1])
        missing_mask = np.isnan(matrix) & ~is_exact & ~np.isnan(X_filled)
        missing_mask &= self.scaling.nonconstant_mask & self._numeric_mask
        levels = np.array([[1 - level], [1 + level]]) / 2
        for j in np.flatnonzero(missing_mask.any(axis=0)).tolist():
            rows = np.flatnonzero(missing_mask[:, j])
            bounds[:, rows, j] = self._predict_quantiles(X_propagated, limits, j, rows, levels)
        # The mean of a discrete column lies between its values; see `NumericDistribution.interval`.
        np.minimum(bounds[0], X_filled, out=bounds[0], where=self.bounds.is_discrete)
        np.maximum(bounds[1], X_filled, out=bounds[1], where=self.bounds.is_discrete)
        orders = self.constraints.get_rules(OrderRule)
        for order in orders * len(orders):  # Quantiles must satisfy the order too.
            both_missing = missing_mask[:, order.lower] & missing_mask[:, order.upper]
            if (both_missing & (bounds[:, :, order.lower] > bounds[:, :, order.upper])).any():
                pairs = bounds[:, :, order.columns]
                ordered = np.clip(np.sort(pairs), *self._hard_limits[:, order.columns])
                bounds[:, :, order.columns] = np.where(both_missing[:, None], ordered, pairs)
        return bounds

    def mask_ignored_cells(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` without the partial totals and outliers, from which nothing is solved.

        A declared rule must hold for an outlier too, so its columns keep theirs.
        """
        matrix = self.constraints.mask_partial_totals(matrix)
        columns = {j for rule in self.constraints.detected for j in rule.columns}
        columns -= {j for rule in self.constraints.declared for j in rule.columns}
        outliers = tuple(outlier for outlier in self.scaling.outliers if outlier[0] in columns)
        if outliers and self.constraints.uses_distributions:
            return mask_outliers(matrix, outliers)
        return matrix

    def build_model_input(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` with the solved cells that inform the model about the other columns."""
        if not (self.constraints and self.constraints.uses_distributions):
            return matrix
        return self.mask_redundant_cells(*self._propagate_rules(self.mask_ignored_cells(matrix)))

    def compute_cell_limits(self, matrix: np.ndarray) -> tuple[np.ndarray, CellLimits]:
        """Return `matrix` with its determined cells, and the limits of its missing numbers."""
        X_propagated, limits = self._propagate_rules(matrix)
        if rules := self._get_invertible_rules(X_propagated):
            X_filled = self._fill_constrained(matrix, X_propagated, limits)
            for rule in rules:
                mark_determined_sources(limits, rule, X_propagated, X_filled, self._data_ranges)
        return X_propagated, limits

    def predict_numeric(
        self, X_propagated: np.ndarray, limits: CellLimits, column: int, rows: np.ndarray
    ) -> ConstrainedDistribution:
        """Return the distribution of `column` in `rows`, given `compute_cell_limits`."""
        return ConstrainedDistribution(
            partial(
                self.model.predict_numeric, self.mask_redundant_cells(X_propagated, limits), column
            ),
            rows,
            self.bounds,
            column,
            limits.take(rows, column),
            self.columns[column].is_integer,
        )

    @property
    def _numeric_mask(self) -> np.ndarray:
        return np.array([not column.labels for column in self.columns])

    @property
    def _data_ranges(self) -> np.ndarray:
        return np.array([self.scaling.data_min, self.scaling.data_max])

    @property
    def _hard_limits(self) -> np.ndarray:
        is_hard = self.bounds.bound_tolerance == 0
        return np.where(is_hard, self.bounds.limits, [[-np.inf], [np.inf]])

    def mask_redundant_cells(self, X_propagated: np.ndarray, limits: CellLimits) -> np.ndarray:
        """Return the model's input: `X_propagated` without the solutions that add no evidence."""
        if not (columns := self.constraints.find_redundant_columns()):
            return X_propagated
        X_input = X_propagated.copy()
        is_solved = ~np.isnan(limits.solutions[:, columns])
        X_input[:, columns] = np.where(is_solved, np.nan, X_input[:, columns])
        return X_input

    def _propagate_rules(self, matrix: np.ndarray) -> tuple[np.ndarray, CellLimits]:
        return propagate_rules(self.constraints, self.columns, self.bounds, matrix)

    def _get_invertible_rules(self, X_propagated: np.ndarray) -> list[DerivedRule]:
        return [
            rule
            for rule in self.constraints.get_rules(DerivedRule)
            if self.constraints.uses_distributions
            and not rule.column_specs[0].labels
            and find_invertible_rows(rule, X_propagated).any()
        ]

    def _predict_quantiles(
        self,
        X_propagated: np.ndarray,
        limits: CellLimits,
        column: int,
        rows: np.ndarray,
        levels: np.ndarray,
    ) -> np.ndarray:
        return self.predict_numeric(X_propagated, limits, column, rows).ppf(levels)

    def _predict_proba(self, X_input: np.ndarray, column: int, rows: np.ndarray) -> np.ndarray:
        return self.model.predict_proba(X_input, column, self.workers, rows=rows)

    def _fill_constrained(
        self, matrix: np.ndarray, X_propagated: np.ndarray, limits: CellLimits
    ) -> np.ndarray:
        X_input = self.mask_redundant_cells(X_propagated, limits)
        X_filled = X_input.copy()
        self.model.fill_missing_values(X_filled, self.bounds, self.workers)
        if not self.constraints:
            return X_filled
        np.copyto(X_filled, X_propagated, where=~np.isnan(X_propagated))
        missing_mask = np.isnan(matrix)
        passthrough_columns = list(self.constraints.passthrough_columns)
        X_filled[:, passthrough_columns] = X_propagated[:, passthrough_columns]
        # Observed values stay, even if inapplicable.
        np.copyto(X_filled, matrix, where=~missing_mask)
        free_mask = np.isnan(X_propagated) & missing_mask & ~np.isnan(X_filled)
        self._enforce_limits(X_filled, X_propagated, free_mask, limits)
        stds = self._predict_coupled_stds(X_input, free_mask)
        solver = CategoricalConstraintSolver(
            self.constraints,
            self.columns,
            X_filled,
            free_mask,
            stds,
            partial(self._predict_proba, X_input),
            partial(self._predict_quantiles, X_propagated, limits),
        )
        solver.enforce_applicability(missing_mask)
        for group in self.constraints.get_rules(OneHotRule):
            solver.enforce_one_hot(group)
        if solver.has_targets_in_identities():  # Labels are chosen by the projected means.
            self._project_numeric_cells(X_filled, missing_mask, free_mask, stds)
        solver.enforce_dependencies()
        self._project_numeric_cells(X_filled, missing_mask, free_mask, stds)
        solver.enforce_brackets()
        # Only step functions and labels remain.
        for derived in self.constraints.get_rules(DerivedRule):
            solver.enforce_derived(derived, missing_mask)
        self.constraints.apply_declared_rules(X_filled, missing_mask)
        return X_filled

    def _enforce_limits(
        self,
        X_filled: np.ndarray,
        X_propagated: np.ndarray,
        free_mask: np.ndarray,
        limits: CellLimits,
    ) -> None:
        """Replace the model's means by truncated ones, as `ConstrainedDistribution.mean` does."""
        is_replaced = (X_filled < limits.bounds[0]) | (X_filled > limits.bounds[1])
        is_replaced = (is_replaced | limits.informative_mask) & free_mask
        for j in np.flatnonzero(is_replaced.any(axis=0)).tolist():
            rows = np.flatnonzero(is_replaced[:, j])
            distribution = self.predict_numeric(X_propagated, limits, j, rows)
            X_filled[rows, j] = distribution.compute_truncated_moments()[0]

    def _predict_coupled_stds(self, X_input: np.ndarray, free_mask: np.ndarray) -> np.ndarray:
        """Return the model's std of each free number that a rule couples to another free cell."""
        stds = np.full(free_mask.shape, np.nan)
        if not self.constraints.uses_distributions:
            return stds
        is_coupled = np.zeros(free_mask.shape, bool)
        for rule in self.constraints.detected:
            # Only the choice of a label reads the std of a number that it determines.
            if isinstance(rule, Identity) or (
                isinstance(rule, FunctionalDependency) and self.columns[rule.source].labels
            ):
                is_coupled[:, rule.columns] |= free_mask[:, rule.columns].sum(axis=1)[:, None] > 1
        is_coupled &= free_mask & self._numeric_mask
        for j in np.flatnonzero(is_coupled.any(axis=0)).tolist():
            rows = np.flatnonzero(is_coupled[:, j])
            stds[rows, j] = self.model.predict_numeric(X_input, j, self.bounds, rows).std()
        return np.maximum(stds, _MIN_RELATIVE_SCALE * self.scaling.scales)

    def _project_numeric_cells(
        self,
        X_filled: np.ndarray,
        missing_mask: np.ndarray,
        free_mask: np.ndarray,
        stds: np.ndarray,
    ) -> None:
        """Project the free cells, using the model's `stds` where they are not NaN."""
        current = X_filled.copy()
        lower, upper = self.bounds.limits
        self.constraints.apply_declared_rules(current, missing_mask)
        projection_mask = free_mask & self._numeric_mask & ~np.isnan(current)
        # A nonnegative value moves in proportion to its square root, so that a zero stays near
        # zero.
        is_nonnegative = (lower >= 0) & (self.scaling.means > 0)
        relative_magnitudes = np.nan_to_num(
            np.abs(current) / np.where(is_nonnegative, self.scaling.means, 1)
        )
        scales = self.scaling.scales * np.where(
            is_nonnegative, np.maximum(np.sqrt(relative_magnitudes), _MIN_RELATIVE_SCALE), 1
        )
        # The means disagree by the model's errors, which grow with its std and with the column's.
        scales = np.where(np.isnan(stds), scales, np.sqrt(stds * self.scaling.scales))
        scales[:, [rule.column for rule in self.constraints.get_rules(DerivedRule)]] *= (
            _DERIVED_SCALE_FACTOR
        )
        # A bracket that is still free follows its number afterwards.
        unknown_mask = np.zeros(free_mask.shape, bool)
        for bracket in self.constraints.get_rules(BracketRule):
            unknown_mask[:, bracket.target] = free_mask[:, bracket.target]
        date_mask = projection_mask & [column.kind == "date" for column in self.columns]
        for fixed_mask in [None, date_mask] if date_mask.any() else [None]:
            if fixed_mask is not None:  # Round dates to days, then project the other cells again.
                current[fixed_mask] = np.rint(current[fixed_mask])
                projection_mask = projection_mask & ~fixed_mask
            limits = self.constraints.compute_limits(
                np.where(projection_mask | unknown_mask, np.nan, current), self.bounds.limits
            )
            # Relax a learned bound that the model's prediction already exceeds.
            limits[0] = np.where(current < lower, np.fmin(limits[0], current), limits[0])
            limits[1] = np.where(current > upper, np.fmax(limits[1], current), limits[1])
            project_onto_constraints(self.constraints, current, projection_mask, scales, limits)
        np.copyto(X_filled, current, where=free_mask & ~np.isnan(current))
