"""The set of a table's rules, and constraint propagation without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skmbm.rules.declared import ApplicabilityRule, CensoringRule, DerivedRule
from skmbm.rules.detected import (
    FLOAT_RELATIVE_TOLERANCE,
    BracketRule,
    FunctionalDependency,
    OneHotRule,
    OrderRule,
    Rule,
)
from skmbm.rules.identities import Identity, LinearIdentity, ObservedTotal
from skmbm.table.column import Column

_SOLVABLE_TYPES = Identity, OneHotRule, FunctionalDependency
_MAX_CANCELLATION_ERROR = 1e-9  # Relative to a small difference of large terms.


@dataclass(frozen=True)
class ConstraintSet:
    """The rules of a table.

    Attributes
    ----------
    detected : tuple of Rule
        None of them reads a derived or a passthrough column.
    declared : tuple of Rule
        In topological order, with a column's `ApplicabilityRule` before its `DerivedRule`.
    passthrough_columns : tuple of int
        Columns that declared rules may read, but that are neither modelled nor imputed.
    uses_distributions : bool
        Whether the model's predictive distributions weight the changes that make point
        imputations consistent, and rules restrict queries and scores. It is false in format 2.
    """

    detected: tuple[Rule, ...] = ()
    declared: tuple[Rule, ...] = ()
    passthrough_columns: tuple[int, ...] = ()
    uses_distributions: bool = True

    def __bool__(self) -> bool:
        return bool(self.detected or self.declared)

    def get_rules[Kind: Rule](self, rule_type: type[Kind]) -> list[Kind]:
        """Return the rules that are instances of `rule_type`."""
        return [rule for rule in (*self.detected, *self.declared) if isinstance(rule, rule_type)]

    def find_redundant_columns(self) -> list[int]:
        """Return the columns whose solutions only recode an observed cell of their row.

        A model has learned such a relation. Given both a number and its logarithm, it would count
        the same evidence twice, and an extreme value would be extrapolated twice.
        """
        redundant = set[int]()
        informative = set[int]()
        for rule in self.get_rules(Rule) if self.uses_distributions else ():
            is_curve = isinstance(rule, Identity) and rule.is_curve
            if is_curve or isinstance(rule, OneHotRule | BracketRule):
                redundant.update(rule.columns)
            elif not isinstance(rule, OrderRule):
                informative.update(rule.columns)
        return sorted(redundant - informative)

    def clip_imputations(
        self, X_filled: np.ndarray, missing_mask: np.ndarray, limits: np.ndarray | None
    ) -> np.ndarray:
        """Clip the `missing_mask` cells in place to the declared `limits`, and return `X_filled`.

        A cell that is solved from a rule passes them if its row leaves no other solution. `limits`
        has shape (2, columns), with NaN where none is declared.
        """
        if self and limits is not None:
            clipped = np.fmin(np.fmax(X_filled, limits[0]), limits[1])
            is_outside = missing_mask & ((X_filled < limits[0]) | (X_filled > limits[1]))
            if is_outside.any():
                np.copyto(X_filled, clipped, where=is_outside)
                self.apply_declared_rules(X_filled, missing_mask)
        return X_filled

    def adapt_for_sampling(self) -> ConstraintSet:
        """Return the rules for sampling new rows, whose missingness is uninformative."""
        declared = [
            replace(rule, missing_rate=1.0) if isinstance(rule, ApplicabilityRule) else rule
            for rule in self.declared
            if not isinstance(rule, CensoringRule)
        ]
        return replace(self, declared=tuple(declared))

    def find_inapplicable_cells(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the cells whose condition is false or has an inapplicable source."""
        mask = np.zeros(matrix.shape, bool)
        for rule in self.get_rules(ApplicabilityRule):
            mask[:, rule.column] = rule.find_inapplicable_rows(matrix, mask)
        return mask

    def find_possibly_inapplicable_rows(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Return a mask of the rows in which `column` is not known to apply."""
        rules = [rule for rule in self.get_rules(ApplicabilityRule) if rule.column == column]
        return ~rules[0].evaluate_condition(matrix) if rules else np.zeros(len(matrix), bool)

    def restore_censored_cells(self, rows: np.ndarray) -> np.ndarray:
        """Return training `rows` with censored cells reset to NaN and their limits restored."""
        if not self.get_rules(CensoringRule):
            return rows
        rows = rows.copy()
        sampled_mask = np.zeros(rows.shape, bool)
        for rule in self.declared:
            if isinstance(rule, CensoringRule):
                row_mask = np.isin(rows[:, rule.column], rule.imputed_values)
                sampled_mask[:, rule.column] = row_mask
                draw_indices = rule.imputed_values.searchsorted(rows[row_mask, rule.column])
                bounds = rule.imputed_value_bounds[:, draw_indices]
                for j, bound in zip(rule.limit_columns, bounds, strict=True):
                    if j in self.passthrough_columns:
                        rows[row_mask, j] = np.where(np.isinf(bound), np.nan, bound)
            elif isinstance(rule, DerivedRule):
                sampled_mask[:, rule.column] = sampled_mask[:, rule.sources].any(axis=1)
        return np.where(sampled_mask, np.nan, rows)

    def mask_partial_totals(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` with NaN for each total that omits the missing items of its row.

        A cell that is computed from such a total, as a grand total or a grade is, becomes NaN too.
        """
        if not (totals := self.get_rules(ObservedTotal)):
            return matrix
        masked = matrix.copy()
        for total in totals:
            rows = np.flatnonzero(total.find_partial_rows(matrix))
            masked[np.ix_(rows, self._find_computed_columns(total.total))] = np.nan
        return masked

    def prepare_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` as training stores it: no partial totals, and derived cells computed."""
        return self.fill_derived(self.mask_partial_totals(matrix))

    def fill_derived(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` with missing derived cells computed where applicable and possible."""
        matrix = matrix.copy() if self.get_rules(DerivedRule) else matrix
        for rule in self.get_rules(DerivedRule):
            is_applicable = ~self.find_possibly_inapplicable_rows(matrix, rule.column)
            missing_mask = np.isnan(matrix[:, rule.column]) & is_applicable
            matrix[missing_mask, rule.column] = rule.compute_values(matrix[missing_mask])
        return matrix

    def propagate_constraints(
        self,
        matrix: np.ndarray,
        bounds: np.ndarray,
        is_hard_bound: np.ndarray | bool = True,
        columns: Sequence[Column] = (),
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a copy of `matrix` with every determined value filled, and its rounding errors.

        Such cells can then be treated as observed. Inapplicable cells stay missing. Values are
        clipped to the (2, columns) `bounds`, but a learned bound, for which `is_hard_bound` is
        false, is relaxed where it would violate the rule. A whole number among `columns` is
        rounded where its error allows that.
        """
        integer_columns = [j for j, column in enumerate(columns) if column.is_integer]
        hard_bounds = np.where(is_hard_bound, bounds, [[-np.inf], [np.inf]])
        arguments = bounds, hard_bounds, integer_columns
        X_solved, errors = self._propagate_repeatedly(matrix, *arguments)
        # A whole number may be exact although its inputs are not. They are then solved from it.
        is_inexact = errors > 0
        has_exact_integer = (np.isnan(matrix) & ~is_inexact)[:, integer_columns].any(axis=1)
        if (rows := is_inexact.any(axis=1) & has_exact_integer).any():
            block = matrix[rows]
            block[:, integer_columns] = np.where(is_inexact, np.nan, X_solved)[rows][
                :, integer_columns
            ]
            X_solved[rows], errors[rows] = self._propagate_repeatedly(block, *arguments)
        return X_solved, errors

    def compute_limits(self, matrix: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return the lower and upper limit of each cell, of shape (2, rows, columns).

        A missing value's limits follow from `bounds`, censoring, brackets, orders and identities.
        A limit that would make its interval empty, as in a row that violates a rule, is ignored.
        """
        limits = np.where(np.isnan(matrix), bounds[:, None, :], matrix)
        for censored in self.get_rules(CensoringRule):
            _tighten_limits(limits, censored.column, *censored.get_bounds(matrix))
        for bracket in self.get_rules(BracketRule):
            source_bounds = bracket.get_source_bounds(matrix[:, bracket.target])
            _tighten_limits(limits, bracket.source, *source_bounds)
        for nonlinear in self.get_rules(Identity):
            if not isinstance(nonlinear, LinearIdentity) and self.uses_distributions:
                for j in nonlinear.columns:
                    _tighten_limits(limits, j, *nonlinear.solve_bounds(matrix, j))
        orders = self.get_rules(OrderRule)
        identities = self.get_rules(LinearIdentity)
        for _ in range(len(orders) + len(identities)):  # the maximum length of a dependency chain
            previous_limits = limits.copy()
            for order in *orders, *orders[::-1]:
                _tighten_limits(limits, order.upper, limits[0, :, order.lower], np.inf)
                _tighten_limits(limits, order.lower, -np.inf, limits[1, :, order.upper])
            for identity in identities:
                _tighten_identity_limits(limits, identity)
            if np.array_equal(previous_limits, limits):
                break
        return limits

    def apply_declared_rules(self, X_filled: np.ndarray, missing_mask: np.ndarray) -> None:
        """Compute derived cells and clear inapplicable ones in place, within `missing_mask`."""
        inapplicable_mask = np.zeros(X_filled.shape, bool)
        for rule in self.declared:
            j = rule.columns[0]
            if isinstance(rule, ApplicabilityRule):
                is_inapplicable = rule.find_inapplicable_rows(X_filled, inapplicable_mask)
                inapplicable_mask[:, j] = missing_mask[:, j] & is_inapplicable
                X_filled[inapplicable_mask[:, j], j] = np.nan
            elif isinstance(rule, DerivedRule):
                rows = missing_mask[:, j] & ~inapplicable_mask[:, j]
                has_inapplicable_source = inapplicable_mask[:, rule.sources].any(axis=1)
                # A function may handle an inapplicable numeric source, which it receives as NaN.
                sources = zip(rule.sources, rule.column_specs[1:], strict=True)
                label_sources = [k for k, column_spec in sources if column_spec.labels]
                has_labels = ~np.isnan(X_filled[:, label_sources]).any(axis=1)
                is_computable = has_inapplicable_source & has_labels
                values = rule.compute_values(
                    X_filled, rows & (rule.has_observed_sources(X_filled) | is_computable)
                )
                inapplicable_mask[:, j] |= rows & has_inapplicable_source & np.isnan(values)
                rows &= ~np.isnan(values) | has_inapplicable_source
                X_filled[rows, j] = values[rows]

    def _find_computed_columns(self, source: int) -> list[int]:
        """Return `source`, and the columns that the detected rules compute from it."""
        columns = [source]
        for j in columns:  # The list grows.
            for rule in (rule for rule in self.detected if j in rule.columns):
                if isinstance(rule, ObservedTotal):
                    target = rule.total
                elif isinstance(rule, FunctionalDependency):
                    target = rule.target
                elif not isinstance(rule, Identity):
                    continue
                else:  # The other of two columns; among more, the computed one is usually last.
                    target = sum(rule.columns) - j if len(rule.columns) == 2 else max(rule.columns)
                if target not in columns:
                    columns.append(target)
        return columns

    def _propagate_repeatedly(
        self,
        matrix: np.ndarray,
        bounds: np.ndarray,
        hard_bounds: np.ndarray,
        integer_columns: list[int],
    ) -> tuple[np.ndarray, np.ndarray]:
        matrix = matrix.copy()
        errors = np.zeros(matrix.shape)
        rows = np.flatnonzero(np.isnan(matrix).any(axis=1))
        while len(rows):
            block = matrix[rows]
            n_missing = np.isnan(block).sum(axis=1)
            errors[rows] = self._propagate_once(
                block, errors[rows], bounds, hard_bounds, integer_columns
            )
            matrix[rows] = block
            n_remaining = np.isnan(block).sum(axis=1)
            rows = rows[(n_remaining > 0) & (n_remaining < n_missing)]
        return matrix, errors

    def _propagate_once(
        self,
        block: np.ndarray,
        errors: np.ndarray,
        bounds: np.ndarray,
        hard_bounds: np.ndarray,
        integer_columns: list[int],
    ) -> np.ndarray:
        """Fill `block` in place, and return `errors` with those of the new solutions."""
        block[:] = self.fill_derived(block)
        is_free = np.isnan(block) & ~self.find_inapplicable_cells(block)
        solvable = [rule for rule in self.detected if isinstance(rule, _SOLVABLE_TYPES)]
        changed = np.zeros(len(block), bool)
        # A lookup comes first, since it has no floating-point error.
        for rule in sorted(
            solvable, key=lambda rule: (_is_rounded(rule), isinstance(rule, Identity))
        ):
            for j in rule.columns:
                # A rule that holds only up to rounding is deferred until the exact rules change
                # nothing.
                rows = np.flatnonzero(is_free[:, j] & ~(changed & _is_rounded(rule)))
                values = _round_near_integers(rule.solve(block[rows], j))
                rows = rows[~np.isnan(values)]
                values = values[~np.isnan(values)]
                if isinstance(rule, Identity) and len(rows):
                    is_precise = rule.find_precise_rows(block[rows], j)
                    rows = rows[is_precise]
                    values = values[is_precise]
                    cell_errors = errors[np.ix_(rows, rule.columns)]
                    is_inexact = rule.max_solution_errors is not None or cell_errors.any()
                    lower, upper = (
                        rule.solve_bounds(block[rows], j, cell_errors)
                        if is_inexact
                        else [values] * 2
                    )
                    errors[rows, j] = np.nan_to_num((upper - lower) / 2, posinf=0)
                    if self.uses_distributions:
                        lower, upper = self._intersect_bounds(block[rows], j, lower, upper)
                        values = np.clip(values, lower, upper)
                    if is_inexact and j in integer_columns:
                        lower = np.ceil(lower)
                        upper = np.floor(upper)
                        is_rounded = (lower == upper) | (lower < upper) & ~cell_errors.any(axis=1)
                        values = np.where(
                            is_rounded, np.clip(np.rint(values), lower, upper), values
                        )
                        errors[rows[lower == upper], j] = 0
                block[rows, j] = np.clip(values, *bounds[:, j])
                is_violated = rule.find_violations(block[rows])
                block[rows[is_violated], j] = np.clip(values[is_violated], *hard_bounds[:, j])
                is_free[rows, j] = False
                changed[rows] = True
        return errors

    def _intersect_bounds(
        self, rows: np.ndarray, column: int, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """Narrow a solution's range to what the other rules allow."""
        limits = np.array([lower, upper])[:, :, None]
        for rule in self.detected:
            if isinstance(rule, OrderRule) and column in rule.columns:
                other = rows[:, rule.lower + rule.upper - column]
                is_tied = np.abs(limits[:, :, 0] - other) <= FLOAT_RELATIVE_TOLERANCE * np.abs(
                    other
                )
                np.copyto(limits[:, :, 0], other, where=is_tied)
                bounds = (other, np.inf) if column == rule.upper else (-np.inf, other)
                _tighten_limits(limits, 0, *bounds)
            elif isinstance(rule, Identity) and rule.is_rounded and column in rule.columns:
                _tighten_limits(limits, 0, *rule.solve_bounds(rows, column))
            elif isinstance(rule, FunctionalDependency) and rule.target == column:
                # A source is looked up by its exact target value.
                targets = np.unique(rule.values)
                indices = targets.searchsorted(
                    limits[0, :, 0] - _MAX_CANCELLATION_ERROR * np.abs(lower)
                )
                nearest = targets[np.minimum(indices, len(targets) - 1)]
                is_close = np.isclose(limits[:, :, 0], nearest, _MAX_CANCELLATION_ERROR, 0)
                np.copyto(limits[:, :, 0], nearest, where=is_close)
        return limits[:, :, 0]


def _is_rounded(rule: Rule) -> bool:
    return isinstance(rule, Identity) and rule.is_rounded


def _round_near_integers(values: np.ndarray) -> np.ndarray:
    """Round the `values` that are within floating-point error of an integer."""
    is_near = np.abs(values - np.rint(values)) < FLOAT_RELATIVE_TOLERANCE * np.abs(values)
    return np.where(is_near, np.rint(values), values)


def _tighten_limits(
    limits: np.ndarray, column: int, lower: np.ndarray | float, upper: np.ndarray | float
) -> None:
    current_lower, current_upper = limits[:, :, column]
    np.copyto(current_lower, lower, where=(lower > current_lower) & (lower <= current_upper))
    np.copyto(current_upper, upper, where=(upper < current_upper) & (upper >= current_lower))


def _tighten_identity_limits(limits: np.ndarray, identity: LinearIdentity) -> None:
    terms = np.sort(limits[:, :, identity.columns] * identity.coefficients, axis=0)
    tolerance = 0 if identity.max_solution_errors is None else identity.tolerance
    for term_index, column in enumerate(identity.columns):
        other_sums = np.delete(terms, term_index, axis=2).cumsum(axis=2)[:, :, -1]
        other_sums += [[-tolerance], [tolerance]]
        bounds = np.sort(
            (identity.constant - other_sums) / identity.coefficients[term_index], axis=0
        )
        _tighten_limits(limits, column, bounds[0], bounds[1])
