"""Which of a row's missing values are drawn, and which are then solved from a rule.

A value in an identity cannot change while the identity's other values are fixed. It is
therefore drawn from a conditional that excludes one of them, which is then solved. This is
a Gibbs step of the model restricted to the rule, so no repair step is needed.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from skmbm.imputation.grids import NumericGrid, ValueGrid
from skmbm.rules import (
    ApplicabilityRule,
    BracketRule,
    DerivedRule,
    FlagProduct,
    FunctionalDependency,
    Identity,
    LinearIdentity,
    LogIdentity,
    ProductIdentity,
)
from skmbm.rules.detected import Rule

Equation = Identity | FunctionalDependency | DerivedRule


class UpdatePlan(NamedTuple):
    """How one column is drawn in the rows that have a given missing pattern."""

    column: int
    dependent_columns: tuple[tuple[int, Equation], ...] = ()  # solved in this order after each draw
    excluded_columns: frozenset[int] = frozenset()  # not inputs of its conditional
    inverse_rule: DerivedRule | None = None  # an observed function, solved for the column

    @property
    def curves(self) -> list[tuple[int, Identity]]:
        """The dependent columns that are a logarithm, a power or an inverse of `column` alone."""
        return [
            (j, equation)
            for j, equation in self.dependent_columns
            if isinstance(equation, Identity)
            and equation.is_curve
            and self.column in equation.columns
        ]


def plan_updates(
    missing_mask: np.ndarray,
    rules: Sequence[Rule],
    grids: Mapping[int, ValueGrid],
    preferred_columns: Collection[int],
) -> list[list[tuple[UpdatePlan, np.ndarray]]]:
    """Return update plans with their rows, in one list per group of rule-linked columns.

    `missing_mask` has shape (rows, columns). `preferred_columns` are drawn rather than
    solved where both are possible.
    """
    adjacency = np.zeros((missing_mask.shape[1],) * 2, bool)
    for rule in rules:
        adjacency[rule.columns[0], rule.columns] = True
    component_labels = connected_components(adjacency, directed=False)[1]
    ranks = _rank_columns(missing_mask.shape[1], rules, grids, preferred_columns)
    result = []
    for label in dict.fromkeys(component_labels[missing_mask.any(axis=0)].tolist()):
        columns = np.flatnonzero(component_labels == label)
        component_rules = [rule for rule in rules if component_labels[rule.columns[0]] == label]
        rows = np.flatnonzero(missing_mask[:, columns].any(axis=1))
        if not component_rules:
            result.append([(UpdatePlan(int(columns[0])), rows)])
            continue
        packed = np.packbits(missing_mask[np.ix_(rows, columns)], axis=1).copy(order="C")
        _, first_indices, patterns = np.unique(
            packed.view(f"V{packed.shape[1]}").ravel(), True, True
        )
        patterns_by_plan: dict[UpdatePlan, list[int]] = {}
        identity_cache: dict[bytes, LinearIdentity] = {}
        for pattern, row in enumerate(rows[first_indices]):
            missing_columns = sorted(
                columns[missing_mask[row, columns]].tolist(), key=ranks.__getitem__
            )
            for update_plan in _plan_missing_pattern(
                missing_columns, component_rules, grids, identity_cache
            ):
                patterns_by_plan.setdefault(update_plan, []).append(pattern)
        ordered_plans = sorted(
            patterns_by_plan,
            key=lambda update_plan: (
                update_plan.inverse_rule is not None,
                ranks[update_plan.column],
            ),
        )
        result.append(
            [
                (update_plan, rows[np.isin(patterns, patterns_by_plan[update_plan])])
                for update_plan in ordered_plans
            ]
        )
    return [update_plans for update_plans in result if update_plans]


def find_result_column(rule: Rule) -> int | None:
    """Return the column that `rule` derives, or states as a product of powers of the others."""
    if isinstance(rule, DerivedRule):
        return rule.column
    if isinstance(rule, ProductIdentity):
        for index in np.argsort(np.abs(rule.powers), kind="stable").tolist():
            if (np.delete(rule.powers, index) / rule.powers[index] <= -1).all():
                return rule.columns[index]
    return None


def _rank_columns(
    n_columns: int,
    rules: Sequence[Rule],
    grids: Mapping[int, ValueGrid],
    preferred_columns: Collection[int],
) -> list[tuple[float, ...]]:
    """Return sort keys: determining columns first, a sum's largest-scale term last.

    The last term is solved, and the largest one has the most range for the remainder.
    """
    depths = np.zeros(n_columns)
    term_scales = np.zeros(n_columns)
    edges = [(rule.source, rule.target) for rule in rules if isinstance(rule, FunctionalDependency)]
    edges = [edge for edge in edges if edge[::-1] not in edges]
    edges += [
        (j, rule.column)
        for rule in rules
        if isinstance(rule, ApplicabilityRule | DerivedRule)
        for j in rule.sources
    ]
    for rule in rules:
        if isinstance(rule, LogIdentity):  # The argument may be recorded coarsely, as a count is.
            edges.append((rule.columns[0], rule.columns[1]))
        elif isinstance(rule, ProductIdentity):
            signed = rule.signed_columns
            edges += [(j, k) for j in signed for k in rule.columns if k not in signed]
            edges += _order_whole_factors(rule, grids)
            result = find_result_column(rule)
            factors = [j for j in rule.columns if j != result and j in grids]
            # A quotient by a factor that can be near 0 is unbounded.
            if result is not None and any(grids[j].values.min() <= 0 for j in factors):
                edges += [(j, result) for j in factors]
    # A preferred column must not follow the columns that could be solved from it.
    ties = [
        (j, k)
        for rule in rules
        if isinstance(rule, LinearIdentity)
        for j, k in permutations(rule.columns, 2)
        if j in preferred_columns and k not in preferred_columns
    ]
    for _ in range(min(len(edges) + len(ties), n_columns)):
        for source, target in ties:
            depths[target] = max(depths[target], depths[source])
        for source, target in edges:
            depths[target] = max(depths[target], depths[source] + 1)
    for rule in rules:
        for index, j in enumerate(rule.columns):
            if isinstance(grid := grids.get(j), NumericGrid) and np.isnan(grid.atom):
                if isinstance(rule, LinearIdentity):
                    term_scales[j] = grid.scale * abs(rule.coefficients[index])
                elif isinstance(rule, ProductIdentity):
                    term_scales[j] = (
                        grid.scale / (abs(grid.center) + 1e-300) * abs(rule.powers[index])
                    )
    return [
        (j not in grids, depths[j], j not in preferred_columns, term_scales[j], j)
        for j in range(n_columns)
    ]


def _order_whole_factors(
    rule: ProductIdentity, grids: Mapping[int, ValueGrid]
) -> list[tuple[int, int]]:
    """Return edges that put small whole numbers first, since a quotient or root is seldom whole."""
    magnitudes = {
        j: np.inf if error or (grids[j].values % 1).any() else np.abs(grids[j].values).max()
        for j, error in zip(rule.columns, rule.errors, strict=True)
        if j in grids
    }
    return [(j, k) for j, k in permutations(magnitudes, 2) if magnitudes[j] < magnitudes[k]]


def _plan_missing_pattern(
    missing_columns: list[int],
    rules: Sequence[Rule],
    grids: Mapping[int, ValueGrid],
    identity_cache: dict[bytes, LinearIdentity],
) -> list[UpdatePlan]:
    """Plan to draw `missing_columns` in order, solving every determined column after each."""
    # The only unknown of a rounded identity is too imprecise to solve, or it would be known.
    solvable = [
        rule
        for rule in rules
        if not isinstance(rule, Identity)
        or rule.max_solution_errors is None
        or len(set(rule.columns).intersection(missing_columns)) > 1
    ]
    equations: list[Equation] = [*_eliminate_unknowns(missing_columns, solvable, identity_cache)]
    equations += [r for r in solvable if isinstance(r, ProductIdentity | LogIdentity | DerivedRule)]
    equations += [
        rule
        for rule in rules
        if isinstance(rule, FunctionalDependency)
        and not np.isnan(rule.values).any()
        # An observed number lies between two brackets, or its label would be known.
        and (rule.source in missing_columns or not isinstance(rule, BracketRule))
    ]
    steps: dict[int, Equation | None] = {}
    while remaining_columns := [j for j in missing_columns if j not in steps]:
        for equation in equations:
            unsolved_columns = [j for j in equation.columns if j in remaining_columns]
            if len(unsolved_columns) == 1 and _can_solve(equation, unsolved_columns[0], grids):
                steps[unsolved_columns[0]] = equation
                break
        else:
            steps[remaining_columns[0]] = None

    def is_drawn(j: int) -> bool:
        equation = steps[j]
        return equation is None or (isinstance(equation, DerivedRule) and equation.column != j)

    update_plans = []
    order = list(steps)
    for index, column in enumerate(order):
        if not is_drawn(column) or column not in grids:
            continue
        updated_columns = {column}
        released_columns = {column}
        dependent_columns = []
        for j in order[index + 1 :]:
            if (solver := steps[j]) is None:
                if any(
                    _must_release(j, released_columns, rule, rules, missing_columns)
                    for rule in rules
                ):
                    released_columns.add(j)
            elif released_columns & set(solver.columns):
                released_columns.add(j)
                if not is_drawn(j) and updated_columns & set(solver.columns):
                    updated_columns.add(j)
                    dependent_columns.append((j, solver))
        inverse_rule = steps[column]
        assert inverse_rule is None or isinstance(inverse_rule, DerivedRule)
        excluded_columns = released_columns - {column} | (
            {inverse_rule.column} if inverse_rule else set()
        )
        update_plans.append(
            UpdatePlan(column, tuple(dependent_columns), frozenset(excluded_columns), inverse_rule)
        )
    return update_plans


def _can_solve(equation: Equation, column: int, grids: Mapping[int, ValueGrid]) -> bool:
    if isinstance(equation, FunctionalDependency):
        return column == equation.target
    if isinstance(equation, FlagProduct):  # Where the product is 0, its factors are free.
        return column == equation.columns[2]
    if isinstance(equation, ProductIdentity):
        return column not in equation.signed_columns
    if isinstance(equation, DerivedRule) and column != equation.column:
        # If the function has few distinct values, its source is drawn by rejection sampling.
        result_grid = grids.get(equation.column)
        source_grid = grids.get(column)
        return (
            isinstance(source_grid, NumericGrid)
            and isinstance(result_grid, NumericGrid)
            and result_grid.is_coarse
        )
    return True


def _must_release(
    column: int,
    released_columns: set[int],
    rule: Rule,
    rules: Sequence[Rule],
    missing_columns: list[int],
) -> bool:
    """Return whether `rule` requires `column` to be redrawn after `released_columns`."""
    if column not in rule.columns or not released_columns & set(rule.columns):
        return False
    if isinstance(rule, ApplicabilityRule) and rule.column == column:
        # If one column of a block is observed, the whole block applies.
        block = [
            other.column
            for other in rules
            if isinstance(other, ApplicabilityRule) and other.sources == rule.sources
        ]
        return len(block) <= 3 or set(block) <= set(missing_columns)
    return isinstance(rule, FunctionalDependency)


def _eliminate_unknowns(
    missing_columns: list[int], rules: Sequence[Rule], identity_cache: dict[bytes, LinearIdentity]
) -> list[LinearIdentity]:
    """Reduce the linear identities so that each has its own pivot among the last unknowns."""
    identities = [
        rule
        for rule in rules
        if isinstance(rule, LinearIdentity) and set(rule.columns) & set(missing_columns)
    ]
    if len(identities) < 2:
        return identities
    system = np.zeros((len(identities), max(max(rule.columns) for rule in identities) + 2))
    for equation_row, identity in zip(system, identities, strict=True):
        equation_row[list(identity.columns)] = identity.coefficients
        equation_row[-1] = identity.constant
    pivots: list[int] = []
    for j in reversed(missing_columns):
        magnitudes = np.abs(system[:, j]) if j < system.shape[1] - 1 else np.zeros(len(system))
        magnitudes[pivots] = 0
        if magnitudes.any():
            pivots.append(pivot := int(magnitudes.argmax()))
            equation_row = system[pivot].copy()
            changes = np.outer(system[:, j] / equation_row[j], equation_row)
            system = np.where(np.isclose(system, changes, 1e-9, 0), 0, system - changes)
            system[pivot] = equation_row
    tolerance = sum(rule.tolerance for rule in identities)
    result = []
    for equation_row in system[pivots]:
        columns = np.flatnonzero(equation_row[:-1])
        combined = LinearIdentity(
            tuple(columns.tolist()), "", equation_row[columns], equation_row[-1], tolerance
        )
        result.append(
            identity_cache.setdefault(np.r_[columns, equation_row[columns]].tobytes(), combined)
        )
    return result
