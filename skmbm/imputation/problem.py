"""The sampler's input: training rows, missing values to draw, and per-column limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skmbm._runtime.random import hash_row_seeds
from skmbm.imputation.constraints.margins import build_margin, find_tied_orders
from skmbm.imputation.grids import ValueLimits
from skmbm.imputation.outcomes.regression import OutcomeModel
from skmbm.models.blanket.table_model import TableModel
from skmbm.rules import (
    ApplicabilityRule,
    BracketRule,
    CensoringRule,
    ConstraintSet,
    DerivedRule,
    FunctionalDependency,
    Identity,
    OneHotRule,
    OrderRule,
)
from skmbm.rules.detected import Rule
from skmbm.table import Column
from skmbm.table.column import SECONDS_PER_DAY
from skmbm.table.profile import ColumnProfile
from skmbm.table.standardization import TableScaler

_CALENDAR_DAY_BOUNDS = -719_162, 2_932_896  # The years 1 to 9999, in days since 1970.
_TICKS_PER_DAY = {"date": 1, "datetime": SECONDS_PER_DAY}


class VariableSpec(NamedTuple):
    """How one column is modelled."""

    n_categories: int  # 0 for a numeric column
    ordered: bool
    limits: ValueLimits
    family: Any
    input_mask: np.ndarray  # mask of the columns that its conditional may use


@dataclass(frozen=True)
class ImputationProblem:
    """Encoded rows with missing values.

    Attributes
    ----------
    table_model : TableModel
    scaling : TableScaler
        Of `columns`, which in the wide layout are not those of `table_model`.
    columns : sequence of Column
    constraints : ConstraintSet
    matrix : ndarray of shape (rows, columns + one-hot groups)
        Any training rows that are not query rows, followed by the query rows. Values that a
        rule determines are filled in. Each one-hot group is an additional categorical column. The
        margin of an order with ties and the logarithm of survey weights are numeric ones.
    weights : ndarray of shape (rows,)
        Sample weights; 0 for a row that is not in the training data.
    n_query_rows : int
    variables : dict
        The modelled columns.
    rules : sequence of Rule
    missing_mask : boolean ndarray of the shape of `matrix`
        The values that chains draw.
    row_bounds : dict
        For constrained columns, the (2, rows) bounds implied by each row's observed values.
    missing_rates : dict
        For a conditionally applicable column, its missing rate in rows whose applicability
        depends on a missing value.
    training_indices : ndarray of shape (rows,), optional
        Each row's index in the blanket's table, or -1. If None, neighbours are not used.
    analyses : sequence of OutcomeModel
        The declared analysis models, each after the models of its inputs.
    source_columns : ndarray, optional
        In the wide layout, the column of the long table that each column comes from.
    """

    table_model: TableModel
    scaling: TableScaler
    columns: Sequence[Column]
    constraints: ConstraintSet
    matrix: np.ndarray
    weights: np.ndarray
    n_query_rows: int
    variables: dict[int, VariableSpec]
    rules: Sequence[Rule]
    missing_mask: np.ndarray
    row_bounds: dict[int, np.ndarray]
    missing_rates: dict[int, float]
    training_indices: np.ndarray | None = None
    analyses: Sequence[OutcomeModel] = ()
    source_columns: np.ndarray | None = None

    @classmethod
    def from_rows(
        cls,
        table_model: TableModel,
        columns: Sequence[Column],
        constraints: ConstraintSet,
        matrix: np.ndarray,
        bounds: np.ndarray,
        weights: np.ndarray,
        n_query_rows: int,
        training_indices: np.ndarray | None = None,
        is_grouped: bool = False,
    ) -> ImputationProblem:
        """Query the last `n_query_rows` rows of `matrix`, within (2, columns) `bounds`."""
        scaling = table_model.scaling
        matrix = np.array(matrix, np.float64)
        bounds = bounds.copy()
        for j, outlier in scaling.outliers:
            matrix[matrix[:, j] == outlier, j] = np.nan
        # A positive column's fitted lower bound is too high.
        for censored in constraints.get_rules(CensoringRule):
            j = censored.column
            if 0 < bounds[0, j] <= scaling.data_min[j] / 2:
                bounds[0, j] *= 1e-6
        if constraints:
            integer_mask = np.isnan(matrix) & [column.is_integer for column in columns]
            integer_mask[:, [rule.column for rule in constraints.get_rules(DerivedRule)]] = False
            is_hard_bound = (bounds != table_model.ranges.limits) | (
                table_model.ranges.bound_tolerance == 0
            )
            matrix, _ = constraints.propagate_constraints(matrix, bounds, is_hard_bound, columns)
            rounded = np.where(integer_mask, np.rint(matrix), matrix)
            # An exact rule takes precedence over integer rounding.
            for rule in constraints.detected:
                violation_indices = np.ix_(
                    rule.find_violations(rounded) & ~rule.find_violations(matrix), rule.columns
                )
                rounded[violation_indices] = matrix[violation_indices]
            matrix = rounded
        missing_mask = np.isnan(matrix) & ~constraints.find_inapplicable_cells(matrix)
        missing_mask[:, list(constraints.passthrough_columns)] = False
        variables = _build_variable_specs(
            table_model, columns, constraints, matrix, weights, bounds
        )
        derived = [rule.column for rule in constraints.get_rules(DerivedRule)]
        for j in sorted(set(range(len(columns))) - set(variables) - set(derived)):
            if not columns[j].is_empty:
                value = 0 if columns[j].labels else np.clip(scaling.data_min[j], *bounds[:, j])
                matrix[missing_mask[:, j], j] = value
            missing_mask[:, j] = False

        bounded = [
            *constraints.get_rules(CensoringRule),
            *constraints.get_rules(OrderRule),
            *constraints.get_rules(BracketRule),
            *constraints.get_rules(Identity),
        ]
        limits = constraints.compute_limits(matrix, bounds) if bounded else np.empty((2, 0, 0))
        row_bounds = {j: limits[:, :, j].copy() for rule in bounded for j in rule.columns}
        missing_rates = {
            rule.column: _estimate_missing_rate(rule, matrix)
            for rule in constraints.get_rules(ApplicabilityRule)
        }
        rules = [
            rule
            for rule in (*constraints.declared, *constraints.detected)
            if not isinstance(rule, OneHotRule)
        ]
        for group in constraints.get_rules(OneHotRule):
            matrix, missing_mask = _add_one_hot_variable(
                group, matrix, missing_mask, variables, rules
            )
        # A column that is solved from its margin would lose its group effects.
        for order in () if is_grouped else find_tied_orders(constraints):
            matrix, missing_mask = _add_margin_variable(
                order, matrix, missing_mask, variables, rules
            )
        return cls(
            table_model,
            scaling,
            columns,
            constraints,
            matrix,
            weights,
            n_query_rows,
            variables,
            rules,
            missing_mask,
            row_bounds,
            missing_rates,
            training_indices,
        )

    @property
    def query_slice(self) -> slice:
        """The slice of `matrix` that holds the query rows."""
        return slice(len(self.matrix) - self.n_query_rows, None)

    @property
    def column_names(self) -> list[str]:
        """A name for each column of `matrix`; `x0`, `x1` and so on without string names."""
        names = [c.name if isinstance(c.name, str) else f"x{j}" for j, c in enumerate(self.columns)]
        for j in range(len(names), self.matrix.shape[1]):
            members = [
                names[rule.target]
                for rule in self.rules
                if isinstance(rule, FunctionalDependency) and rule.source == j
            ]
            margins = [r for r in self.rules if isinstance(r, Identity) and r.columns[-1] == j]
            if margins:
                lower, upper, _ = margins[0].columns
                names.append(f"({names[upper]} - {names[lower]})")
            else:
                names.append(f"one_hot({', '.join(members)})" if members else "log(sample_weight)")
        return names

    def compute_fingerprint(self) -> int:
        """Return a hash of `matrix` that is invariant to the columns' units.

        Only incomplete columns and the inputs of their conditionals contribute.
        """
        input_mask = np.asarray(self.missing_mask.any(axis=0))
        n_columns = len(self.columns)
        for j in np.flatnonzero(input_mask).tolist():
            input_mask = (
                input_mask | self.variables[j].input_mask if j in self.variables else input_mask
            )
        standardized = self.scaling.transform_training_rows(self.matrix[:, :n_columns])
        return int(hash_row_seeds(standardized[:, input_mask[:n_columns]], 0).sum(dtype=np.uint64))


def _build_variable_specs(
    table_model: TableModel,
    columns: Sequence[Column],
    constraints: ConstraintSet,
    matrix: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
) -> dict[int, VariableSpec]:
    config = table_model.blanket.config
    active = table_model.active_columns
    variables = {}
    column_configs = {
        int(active[column_config.column]): column_config for column_config in config.column_configs
    }
    censored = [rule.column for rule in constraints.get_rules(CensoringRule)]
    for j in np.flatnonzero(table_model.scaling.nonconstant_mask).tolist():
        observed = matrix[(weights > 0) & ~np.isnan(matrix[:, j]), j]
        if not len(observed) or j in constraints.passthrough_columns:
            continue
        n_categories = len(columns[j].labels)
        lower, upper = bounds[:, j]
        if (ticks_per_day := _TICKS_PER_DAY.get(columns[j].kind)) is not None:
            lower = max(lower, min(_CALENDAR_DAY_BOUNDS[0] * ticks_per_day, observed.min()))
            upper = min(upper, max(_CALENDAR_DAY_BOUNDS[1] * ticks_per_day, observed.max()))
        limits = (
            ValueLimits(0, n_categories - 1, 1)
            if n_categories
            else ValueLimits(lower, upper, *ColumnProfile.from_cells(observed).resolution)
        )
        if (value_range := table_model.ranges.take_column(j)).is_binary:
            first, second = value_range.limits
            decimals = limits.decimals if limits.step else np.finfo(float).precision
            limits = ValueLimits(lower, upper, second - first, decimals, first)
        # The precision may be as coarse as the limit.
        if j in censored and not columns[j].is_integer:
            limits = ValueLimits(*limits[:2])
        family = config.family
        input_mask = np.zeros(len(columns), bool)
        input_mask[active[column_configs[j].inputs] if j in column_configs else active] = True
        family = column_configs[j].family if j in column_configs else family
        variables[j] = VariableSpec(n_categories, columns[j].ordered, limits, family, input_mask)
    return variables


def _estimate_missing_rate(rule: ApplicabilityRule, matrix: np.ndarray) -> float:
    """Estimate the missing rate of `rule.column` where `rule` is not decidable.

    Missingness in a condition and in its dependent column is often correlated. A missing
    dependent value is then weak evidence that the column does not apply.
    """
    decidable_mask = rule.has_observed_sources(matrix)
    expected_count = (
        (~decidable_mask).sum()
        * rule.evaluate_condition(matrix).sum()
        / max(decidable_mask.sum(), 1)
    )
    observed_count = (~decidable_mask & ~np.isnan(matrix[:, rule.column])).sum()
    if observed_count + 3 * np.sqrt(expected_count) >= expected_count * (1 - rule.missing_rate):
        return rule.missing_rate
    return float(1 - observed_count / expected_count)


def _add_margin_variable(
    order: OrderRule,
    matrix: np.ndarray,
    missing_mask: np.ndarray,
    variables: dict[int, VariableSpec],
    rules: list[Rule],
) -> tuple[np.ndarray, np.ndarray]:
    """Add the margin of `order` as a variable, if its atom at 0 is not merely a likely value."""
    if not variables.keys() >= set(order.columns):
        return matrix, missing_mask
    lower, upper = (variables[j] for j in order.columns)
    margins, limits, identity = build_margin(order, matrix, lower.limits, upper.limits)
    if ColumnProfile.from_cells(margins).atom != 0:
        return matrix, missing_mask
    rules.append(identity)
    input_mask = lower.input_mask & upper.input_mask
    input_mask[list(order.columns)] = True
    variables[matrix.shape[1]] = VariableSpec(0, False, limits, "auto", input_mask)
    for j, variable in variables.items():
        variables[j] = variable._replace(input_mask=np.r_[variable.input_mask, j in order.columns])
    return np.c_[matrix, margins], np.c_[missing_mask, missing_mask[:, order.columns].any(axis=1)]


def _add_one_hot_variable(
    group: OneHotRule,
    matrix: np.ndarray,
    missing_mask: np.ndarray,
    variables: dict[int, VariableSpec],
    rules: list[Rule],
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the variables of `group` with one categorical variable that determines them."""
    member_columns = [j for j in group.columns if j in variables]
    column_index = matrix.shape[1]
    indicators = matrix[:, member_columns]
    is_incomplete = missing_mask[:, member_columns].any(axis=1)
    codes = (
        np.where(
            (indicators == 1).any(axis=1), (indicators == 1).argmax(axis=1), len(member_columns)
        )
        * 1.0
    )
    codes[
        is_incomplete
        | np.isnan(indicators).all(axis=1)
        | (group.exhaustive & (codes == len(member_columns)))
    ] = np.nan
    if np.isnan(codes).all():
        rules.append(group)
        return matrix, missing_mask
    n_categories = len(member_columns) + (not group.exhaustive)
    keys = np.arange(n_categories) * 1.0
    replaced = [variables.pop(j) for j in member_columns]
    rules += [
        FunctionalDependency((column_index, j), "", keys, 1.0 * (keys == k), True)
        for k, j in enumerate(member_columns)
    ]
    input_mask = np.all([variable.input_mask for variable in replaced], axis=0)
    variables[column_index] = VariableSpec(
        n_categories, False, ValueLimits(0, n_categories - 1, 1), "auto", input_mask
    )
    for j, variable in variables.items():
        variables[j] = variable._replace(
            input_mask=np.r_[variable.input_mask, variable.input_mask[member_columns].all()]
        )
    return np.c_[matrix, codes], np.c_[missing_mask, is_incomplete]
