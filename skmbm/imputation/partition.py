"""Imputation of a table in parts: one problem for each stratum, in the layout that suits it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from skmbm.groups.chain_rows import ChainGroups
from skmbm.groups.constant_columns import fill_constant_columns
from skmbm.groups.panel_index import MIN_GROUP_COUNT
from skmbm.groups.schedule import MAX_VISIT_COUNT
from skmbm.imputation.constraints.plan import UpdatePlan, plan_updates
from skmbm.imputation.constraints.update import ConstrainedUpdate
from skmbm.imputation.features.basis import ChainState, FeatureBasis
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.reference import Reference, ReferenceModel
from skmbm.imputation.sampler import build_grid
from skmbm.imputation.shifts import (
    SensitivityShift,
    revert_contradicted_rows,
    warn_unshifted_cells,
)
from skmbm.imputation.subproblems import WideLayout, remove_determined_cells, select_rows
from skmbm.table import Column
from skmbm.table.subgroups import warn_unobserved_subgroups

_MIN_OBSERVED_COUNT = 5  # Of an incomplete column in a stratum.

type Shifts = Mapping[int, SensitivityShift]
# `draw_imputations`, with all arguments bound except `problem`, `shifts` and `context_factory`.
type ImputationFunction = Callable[..., Iterator[np.ndarray]]


class TrialOptions(NamedTuple):
    """The parsed `by`, `reference` and `strategy` of `sample_imputations`."""

    by_column: int | None = None
    reference: Reference | None = None


def impute_table(
    problem: ImputationProblem,
    chain_groups: ChainGroups | None,
    draw: ImputationFunction,
    shifts: Shifts,
    options: TrialOptions,
    seed: int,
) -> Iterator[np.ndarray]:
    """Yield completions of the query rows of `problem`, which `shifts` cover."""
    if chain_groups is None and options.by_column is None:
        return draw(problem, shifts=shifts)
    n_query_rows = problem.n_query_rows
    padding = (len(problem.matrix) - n_query_rows, 0), (0, 0)
    shifts = {j: s._replace(amounts=np.pad(s.amounts, padding)) for j, s in shifts.items()}
    strata = _read_strata(problem, chain_groups, options.by_column)
    reference_model = _build_reference_model(problem, chain_groups, options, strata)
    if not problem.missing_mask[problem.query_slice].any():
        return draw(problem)
    if chain_groups and chain_groups.schedule:  # Dropouts and visits are defined on entire groups.
        problem = replace(problem, n_query_rows=len(problem.matrix))
    # The reference model is fitted on the imputations, so the outcomes' shifts must follow it.
    later_shifts = {
        j: shift
        for j, shift in shifts.items()
        if reference_model and not shift.codes and j not in reference_model.covariate_columns
    }
    shifts = {j: shift for j, shift in shifts.items() if j not in later_shifts}
    tables = _impute_strata(problem, chain_groups, draw, shifts, strata, options.by_column)
    if reference_model:
        tables = _apply_reference(problem, reference_model, tables, later_shifts, seed)
    return (table[len(table) - n_query_rows :] for table in tables)


def _impute_strata(
    problem: ImputationProblem,
    chain_groups: ChainGroups | None,
    draw: ImputationFunction,
    shifts: Shifts,
    strata: np.ndarray,
    by_column: int | None,
) -> Iterator[np.ndarray]:
    """Yield completions of the query rows. Here `shifts` cover all the rows of `problem`."""
    if by_column is None:
        return _impute_stratum(problem, chain_groups, draw, shifts)
    query_strata = strata[problem.query_slice]
    stratum_tables = []
    for stratum in np.unique(query_strata[~np.isnan(query_strata)]):
        row_mask = strata == stratum
        _check_stratum(problem, row_mask, problem.columns[by_column], stratum)
        stratum_tables.append(
            _impute_stratum(
                select_rows(problem, row_mask),
                chain_groups and chain_groups.take(row_mask),
                draw,
                {j: s._replace(amounts=s.amounts[row_mask]) for j, s in shifts.items()},
            )
        )
    inverse_order = query_strata.argsort(kind="stable").argsort()
    return (np.vstack(parts)[inverse_order] for parts in zip(*stratum_tables, strict=True))


def _impute_stratum(
    problem: ImputationProblem,
    chain_groups: ChainGroups | None,
    draw: ImputationFunction,
    shifts: Shifts,
) -> Iterator[np.ndarray]:
    """Yield completions from one imputation model, in the wide layout if the data support it."""
    query_shifts = {
        j: s._replace(amounts=s.amounts[problem.query_slice]) for j, s in shifts.items()
    }
    if chain_groups is None or not problem.missing_mask[problem.query_slice].any():
        return draw(problem, shifts=query_shifts)
    if chain_groups.schedule and chain_groups.is_nested:
        training_data = chain_groups.model.training_data
        other_levels = chain_groups.other_levels
        assert training_data.time_column is not None
        layout = WideLayout(
            problem,
            chain_groups.schedule,
            training_data.time_column,
            chain_groups.constant_columns,
        )
        if wide_problem := layout.build_problem():
            _warn_if_dropout_is_recorded(wide_problem)
            tables = draw(
                wide_problem,
                shifts=layout.pivot_shifts(shifts),
                context_factory=layout.build_context_factory(wide_problem, other_levels),
            )
            return (
                _impute_remaining_cells(problem, chain_groups, draw, shifts, layout.unpivot(table))
                for table in tables
            )
    context_factory = chain_groups.build_context_factory(problem.matrix[:, : len(problem.columns)])
    return draw(problem, shifts=query_shifts, context_factory=context_factory)


def _warn_if_dropout_is_recorded(wide_problem: ImputationProblem) -> None:
    """Warn of an input, such as a completion flag, whose slope at a visit no row determines."""
    column_count = len(wide_problem.columns)
    is_modelled = np.isin(np.arange(column_count), list(wide_problem.variables))
    warn_unobserved_subgroups(
        np.where(is_modelled, wide_problem.matrix[:, :column_count], np.nan),
        wide_problem.columns,
        [rule.columns[0] for rule in wide_problem.constraints.declared],
        "The data cannot show how those rows differ, so their imputations vary widely. List any "
        "column that records dropout in passthrough.",
    )


def _impute_remaining_cells(
    problem: ImputationProblem,
    chain_groups: ChainGroups,
    draw: ImputationFunction,
    shifts: Shifts,
    table: np.ndarray,
) -> np.ndarray:
    """Draw the cells of `table` that the wide layout omits, given all the others."""
    column_count = len(problem.columns)
    remaining_mask = problem.missing_mask[:, :column_count] & np.isnan(table)
    if not (remaining_mask & ~problem.constraints.find_inapplicable_cells(table)).any():
        return table
    constant_columns = chain_groups.model.training_data.constant_columns
    filled = fill_constant_columns(table, constant_columns, chain_groups.groups)
    matrix = np.c_[np.where(remaining_mask, filled, table), problem.matrix[:, column_count:]]
    problem = remove_determined_cells(replace(problem, matrix=matrix))
    context_factory = chain_groups.build_context_factory(problem.matrix[:, :column_count])
    return next(draw(problem, n_imputations=1, shifts=shifts, context_factory=context_factory))


def _apply_reference(
    problem: ImputationProblem,
    reference_model: ReferenceModel,
    tables: Iterator[np.ndarray],
    shifts: Shifts,
    seed: int,
) -> Iterator[np.ndarray]:
    """Shift each of `tables` to the strategy and then by `shifts`, within the rules."""
    rng = np.random.default_rng([seed, problem.compute_fingerprint(), len(problem.matrix)])
    reference_plans, shift_plans = (
        _plan_shifts(problem, columns, reference_model.covariate_columns)
        for columns in (reference_model.dropout_masks, shifts)
    )
    warn_unshifted_cells(problem, shift_plans, shifts)
    reference_updates, shift_updates = (
        [ConstrainedUpdate(problem, plan, rows) for plan, rows in plans if plan.column in columns]
        for plans, columns in (
            (reference_plans, reference_model.dropout_masks),
            (shift_plans, shifts),
        )
    )
    column_count = len(problem.columns)
    nan_mask = np.isnan(problem.matrix[:, :column_count])
    for table in tables:
        reference_rng, shift_rng = rng.spawn(2)  # So that `shifts` change no other draw.
        matrix = np.c_[table, problem.matrix[:, column_count:]]
        state = ChainState.from_matrix(FeatureBasis.from_grids({}, {}), matrix)
        reference_shifts = reference_model.sample_shifts(table, reference_rng)
        for update in reference_updates:
            update.shift_values(state, reference_rng, reference_shifts[update.plan.column])
        for update in shift_updates:
            update.shift_values(state, shift_rng, shifts[update.plan.column])
        revert_contradicted_rows(problem, state, np.arange(len(matrix)), matrix)
        shifted = state.values[:column_count].T.copy()
        problem.constraints.apply_declared_rules(shifted, nan_mask)
        yield shifted


def _plan_shifts(
    problem: ImputationProblem, columns: Collection[int], fixed_columns: Collection[int]
) -> list[tuple[UpdatePlan, np.ndarray]]:
    """Return plans, with their rows, that prefer to draw `columns` and keep `fixed_columns`."""
    observed_mask = ~np.isnan(problem.matrix) & (problem.weights > 0)[:, None]
    grids = {
        j: build_grid(problem, j, problem.matrix[rows, j], problem.weights[rows])
        for j in problem.variables
        if (rows := observed_mask[:, j]).any()
    }
    missing_mask = problem.missing_mask.copy()
    missing_mask[:, list(fixed_columns)] = False
    return list(chain.from_iterable(plan_updates(missing_mask, problem.rules, grids, columns)))


def _read_strata(
    problem: ImputationProblem, chain_groups: ChainGroups | None, by_column: int | None
) -> np.ndarray:
    """Return each row's encoded value of `by_column`, or zeros."""
    if by_column is None:
        return np.zeros(len(problem.matrix))
    if chain_groups and chain_groups.is_grouped:
        _check_constant_in_groups("by", problem, chain_groups, by_column)
    return problem.matrix[:, by_column]


def _check_constant_in_groups(
    parameter: str, problem: ImputationProblem, chain_groups: ChainGroups, column: int
) -> None:
    pairs = np.unique(np.c_[chain_groups.groups, np.nan_to_num(problem.matrix[:, column])], axis=0)
    if varying_count := len(np.unique(pairs[1:, 0][np.diff(pairs[:, 0]) == 0])):
        raise ValueError(
            f"In {parameter}: column {problem.columns[column].name!r} must be constant within "
            f"groups, but it varies in {varying_count:,} of them."
        )


def _check_stratum(
    problem: ImputationProblem, row_mask: np.ndarray, by_column: Column, stratum: float
) -> None:
    """Raise ValueError if an incomplete column has too few values in `row_mask` for a model."""
    observed_counts = (~np.isnan(problem.matrix[row_mask & (problem.weights > 0)])).sum(axis=0)
    has_missing = problem.missing_mask[row_mask].any(axis=0)
    for j, column in enumerate(problem.columns):
        if j in problem.variables and has_missing[j] and observed_counts[j] < _MIN_OBSERVED_COUNT:
            raise ValueError(
                f"In by: column {column.name!r} has {observed_counts[j]} observed values where "
                f"{by_column.name!r} is {by_column.decode([stratum]).tolist()[0]!r}. A separate "
                f"imputation model needs at least {_MIN_OBSERVED_COUNT}."
            )


def _build_reference_model(
    problem: ImputationProblem,
    chain_groups: ChainGroups | None,
    options: TrialOptions,
    strata: np.ndarray,
) -> ReferenceModel | None:
    """Validate `options.reference` against the rows of `problem`, and return its model."""
    if (reference := options.reference) is None:
        return None
    if chain_groups is None or (schedule := chain_groups.schedule) is None:
        raise ValueError(
            "reference needs a long table of scheduled visits: fit with groups= and time=, on at "
            f"least {MIN_GROUP_COUNT} groups that share 2 to {MAX_VISIT_COUNT} times, with "
            "one row for each group and time. Use the visit, not its actual date, as the time."
        )
    _check_constant_in_groups("reference", problem, chain_groups, reference.column)
    arms = problem.matrix[:, reference.column]
    name = problem.columns[reference.column].name
    if np.isnan(arms).any():
        raise ValueError(f"In reference: column {name!r} is missing in some training groups.")
    required_strata = [reference.value] if options.by_column == reference.column else strata
    if not np.isin(required_strata, strata[arms == reference.value]).all():
        raise ValueError(
            f"In reference: no row has the given value of {name!r}"
            f"{'' if options.by_column is None else ', for some value of by'}."
        )
    constant_columns = chain_groups.constant_columns.tolist()
    return ReferenceModel.from_problem(
        problem, reference, schedule.row_indices, constant_columns, strata
    )
