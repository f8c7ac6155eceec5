"""Problems derived from another: a subset of its rows, or its wide layout.

In the wide layout a group is one row, and a column that varies in time is one column per visit.
Each visit then has its own conditional on all the other visits and on the constant columns, so
means and covariances are unrestricted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skmbm.groups.level_effects import LevelCodes, LevelContext
from skmbm.groups.schedule import NEGLIGIBLE_FRACTION, VisitSchedule
from skmbm.imputation.features.basis import MAX_PAIRED_FEATURE_COUNT
from skmbm.imputation.outcomes.regression import repeat_models
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.shifts import SensitivityShift
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.rules import CensoringRule
from skmbm.rules.detected import Rule
from skmbm.table import Column
from skmbm.table.standardization import TableScaler

_MIN_GROUPS_PER_INPUT = 3  # With fewer, the conditionals shrink the effects toward 0.


def select_rows(problem: ImputationProblem, row_mask: np.ndarray) -> ImputationProblem:
    """Return the problem on the rows in `row_mask`, which shares no parameter with the rest."""
    return remove_determined_cells(
        replace(
            problem,
            matrix=problem.matrix[row_mask],
            weights=scale_to_effective_sample_size(problem.weights[row_mask]),
            n_query_rows=int(row_mask[problem.query_slice].sum()),
            missing_mask=problem.missing_mask[row_mask],
            row_bounds={j: bounds[:, row_mask] for j, bounds in problem.row_bounds.items()},
            training_indices=None,
        )
    )


@dataclass(frozen=True)
class WideLayout:
    """The mapping between a long `problem` and its wide layout.

    Attributes
    ----------
    problem : ImputationProblem
    schedule : VisitSchedule
        Of the rows of `problem`, with no absent row.
    time_column : int
    constant_columns : ndarray
        The columns that are constant within groups, which the visits share.
    """

    problem: ImputationProblem
    schedule: VisitSchedule
    time_column: int
    constant_columns: np.ndarray

    @cached_property
    def source_columns(self) -> np.ndarray:
        """The long column of each wide column."""
        long_columns = np.arange(self.problem.matrix.shape[1])
        is_constant = np.isin(long_columns, self.constant_columns)
        return long_columns.repeat(np.where(is_constant, 1, len(self.schedule.times)))

    @cached_property
    def column_indices(self) -> np.ndarray:
        """The wide column of each long column at each visit, of shape (visits, long columns)."""
        _, starts, counts = np.unique(self.source_columns, return_index=True, return_counts=True)
        return starts + np.arange(len(self.schedule.times))[:, None] * (counts > 1)

    def build_problem(self) -> ImputationProblem | None:
        """Return the wide problem, or None if a visit has too few values for its conditional.

        It omits unscheduled rows, and a column at the visits where it is rarely measured.
        """
        problem = self.problem
        if any(v.family not in ("auto", "mixture", "linear") for v in problem.variables.values()):
            return None  # The other families are fitted on rows of the long table.
        sources = self.source_columns
        wide_columns = range(np.count_nonzero(sources < len(problem.columns)))
        matrix = self._pivot(problem.matrix)
        constraints = problem.constraints
        passthrough_mask = np.isin(sources, constraints.passthrough_columns)
        variables = {}
        for k, j in enumerate(sources.tolist()):
            if variable := problem.variables.get(j):
                input_mask = variable.input_mask[sources] | (sources == j)
                variables[k] = variable._replace(input_mask=input_mask)
        wide_problem = replace(
            problem,
            scaling=_take_scaler_columns(problem.scaling, sources[wide_columns]),
            columns=[self._build_column(k) for k in wide_columns],
            constraints=replace(
                constraints,
                detected=self._repeat_rules(constraints.detected),
                declared=self._repeat_rules(constraints.declared),
                passthrough_columns=tuple(np.flatnonzero(passthrough_mask).tolist()),
            ),
            matrix=matrix,
            weights=problem.weights[self.schedule.row_indices].mean(axis=1),
            n_query_rows=len(matrix),
            source_columns=sources,
            analyses=repeat_models(problem.analyses, self.column_indices),
            variables=variables,
            rules=self._repeat_rules(problem.rules),
            missing_mask=np.isnan(matrix) & (self._pivot(1.0 * problem.missing_mask) > 0),
            row_bounds={
                int(self.column_indices[visit, j]): bounds[:, rows]
                for j, bounds in problem.row_bounds.items()
                for visit, rows in enumerate(self.schedule.row_indices.T)
            },
            missing_rates={
                k: rate
                for j, rate in problem.missing_rates.items()
                for k in self.column_indices[:, j].tolist()
            },
        )
        observed_counts = (~np.isnan(matrix)).sum(axis=0)
        is_omitted = observed_counts < NEGLIGIBLE_FRACTION * len(matrix)
        is_omitted[[j for rule in wide_problem.rules for j in rule.columns]] = False
        is_omitted &= ~np.isin(sources, self.constant_columns)
        wide_problem = remove_determined_cells(
            replace(
                wide_problem,
                variables={k: variable for k, variable in variables.items() if not is_omitted[k]},
                missing_mask=wide_problem.missing_mask & ~is_omitted,
            )
        )
        input_count = len(wide_problem.variables)
        min_count = observed_counts[wide_problem.missing_mask.any(axis=0)].min(initial=len(matrix))
        max_input_count = min(min_count / _MIN_GROUPS_PER_INPUT, MAX_PAIRED_FEATURE_COUNT)
        return wide_problem if 0 < input_count <= max_input_count else None

    def build_context_factory(
        self, wide_problem: ImputationProblem, levels: Sequence[LevelCodes]
    ) -> Callable[[], LevelContext] | None:
        """Return the factory of the effects of the outer `levels`, if there are any."""
        if not levels:
            return None
        wide_levels = [
            LevelCodes(labels[self.schedule.row_indices[:, 0]], self.column_indices[0, columns])
            for labels, columns in levels
        ]
        column_count = len(wide_problem.columns)
        columns = np.array([j for j in wide_problem.variables if j < column_count])
        return LevelContext.build_factory(
            wide_problem.matrix[:, :column_count], wide_problem.scaling, columns, wide_levels
        )

    def pivot_shifts(self, shifts: Mapping[int, SensitivityShift]) -> dict[int, SensitivityShift]:
        """Return `shifts` by wide column. A constant column takes its first visit's amounts."""
        sources = self.source_columns[self.source_columns < len(self.problem.columns)]
        return {
            int(self.column_indices[visit, j]): shift.take(rows, sources)
            for j, shift in shifts.items()
            for visit, rows in reversed(list(enumerate(self.schedule.row_indices.T)))
        }

    def unpivot(self, X_wide: np.ndarray) -> np.ndarray:
        """Return the long table, with its missing values taken from the completed `X_wide`."""
        column_count = len(self.problem.columns)
        X_long = np.full((len(self.problem.matrix), column_count), np.nan)
        X_long[self.schedule.row_indices] = X_wide[:, self.column_indices[:, :column_count]]
        X_observed = self.problem.matrix[:, :column_count]
        is_drawn = self.problem.missing_mask[:, :column_count]
        X_long = np.where(is_drawn, X_long, X_observed)
        self.problem.constraints.apply_declared_rules(X_long, np.isnan(X_observed))
        return X_long

    def _pivot(self, matrix: np.ndarray) -> np.ndarray:
        """Return the wide form of `matrix`. A constant column gets its largest observed value."""
        wide = np.full((len(self.schedule.row_indices), len(self.source_columns)), np.nan)
        for rows, columns in zip(self.schedule.row_indices.T, self.column_indices, strict=True):
            wide[:, columns] = np.fmax(wide[:, columns], matrix[rows])
        return wide

    def _build_column(self, wide_column: int) -> Column:
        long_column = self.source_columns[wide_column]
        column = self.problem.columns[long_column]
        if long_column in self.constant_columns:
            return column
        visit_names = self.schedule.format_times(self.problem.columns[self.time_column])
        visit = wide_column - self.column_indices[0, long_column]
        return replace(column, name=f"{column.name} at {visit_names[visit]}")

    def _repeat_rules(self, rules: Sequence[Rule]) -> tuple[Rule, ...]:
        """Return each of `rules` at each visit, or once if it reads only constant columns."""
        wide_rules = []
        for rule in rules:
            visit_count = 1 if np.isin(rule.columns, self.constant_columns).all() else None
            for indices in self.column_indices[:visit_count].tolist():
                wide_rule = replace(rule, columns=tuple(indices[j] for j in rule.columns))
                if isinstance(wide_rule, CensoringRule):
                    lower, upper = (j if j is None else indices[j] for j in wide_rule.limit_columns)
                    wide_rule = replace(wide_rule, limit_columns=(lower, upper))
                wide_rules.append(wide_rule)
        return tuple(wide_rules)


def remove_determined_cells(problem: ImputationProblem) -> ImputationProblem:
    """Fill the variables that have one observed value, and the cells that rules then determine."""
    matrix = problem.matrix.copy()
    training_rows = matrix[problem.weights > 0]
    minima = np.fmin.reduce(training_rows, initial=np.nan)
    is_constant = minima == np.fmax.reduce(training_rows, initial=np.nan)
    is_constant |= np.isnan(minima) & ~problem.missing_mask.any(axis=0)
    for rule in problem.constraints.declared:  # The rule is more informative.
        is_constant[rule.columns[0]] &= not problem.missing_mask[:, rule.columns[0]].any()
    np.copyto(matrix, minima, where=problem.missing_mask & np.isnan(matrix) & is_constant)
    column_count = len(problem.columns)
    if problem.constraints:  # An identity may now determine another cell.
        bounds = np.tile([[-np.inf], [np.inf]], matrix.shape[1])
        for j, variable in problem.variables.items():
            bounds[:, j] = variable.limits[:2]
        matrix[:, :column_count] = problem.constraints.propagate_constraints(
            matrix[:, :column_count], bounds[:, :column_count]
        )[0]
    return replace(
        problem,
        matrix=matrix,
        missing_mask=problem.missing_mask & np.isnan(matrix),
        variables={j: variable for j, variable in problem.variables.items() if not is_constant[j]},
    )


def _take_scaler_columns(scaler: TableScaler, columns: np.ndarray) -> TableScaler:
    return TableScaler(
        scaler.layout.take(columns),
        scaler.means[columns],
        scaler.scales[columns],
        scaler.data_min[columns],
        scaler.data_max[columns],
        {k: scaler.label_ranks[j] for k, j in enumerate(columns) if j in scaler.label_ranks},
    )
