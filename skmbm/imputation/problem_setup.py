"""Construction of the sampler's problem from a fitted model and the rows to impute."""

from collections.abc import Sequence

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.groups.chain_rows import ChainGroups, TableGroups
from skmbm.groups.level_effects import LevelCodes
from skmbm.groups.schedule import VisitSchedule
from skmbm.imputation.problem import ImputationProblem
from skmbm.models.blanket.calendar_model import CalendarInference
from skmbm.models.blanket.table_model import TableModel
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.rules import ConstraintSet
from skmbm.table import Column
from skmbm.table.duplicates import find_equal_rows


def build_problem(
    table_model: TableModel | CalendarInference,
    columns: Sequence[Column],
    constraints: ConstraintSet,
    X_encoded: np.ndarray,
    bounds: np.ndarray,
    sample_weight: np.ndarray | None = None,
) -> ImputationProblem:
    """Build the problem that imputes `X_encoded` within the (2, columns) `bounds`.

    The features of a calendar become further columns, after those of `X_encoded`.
    `sample_weight` is given only if `X_encoded` is the training table.
    """
    if isinstance(table_model, CalendarInference):
        bounds = np.c_[bounds, table_model.model.ranges.limits[:, len(columns) :]]
        columns = *columns, *table_model.encoder.build_columns(columns)
        X_encoded = table_model.append_calendar(constraints.prepare_rows(X_encoded))
        table_model = table_model.model
    stored_rows = constraints.restore_censored_cells(table_model.rows)
    rows = constraints.prepare_rows(X_encoded)
    if sample_weight is None:
        rows, weights = prepend_training_rows(table_model, stored_rows, rows)
    else:
        weights = scale_to_effective_sample_size(sample_weight)
    training_indices = _find_training_rows(table_model, stored_rows, rows)
    return ImputationProblem.from_rows(
        table_model, columns, constraints, rows, bounds, weights, len(X_encoded), training_indices
    )


def build_grouped_problem(
    table_groups: TableGroups,
    columns: Sequence[Column],
    constraints: ConstraintSet,
    X_encoded: np.ndarray,
    bounds: np.ndarray,
    workers: Workers,
    sample_weight: np.ndarray | None = None,
) -> tuple[ImputationProblem, ChainGroups]:
    """Return the problem for the rows of `table_groups`, and the groups of all its rows.

    Stored training rows and the absent rows of scheduled visits precede the query rows.
    """
    model = table_groups.model
    rows, groups, other_levels = table_groups.prepend_stored_rows(
        constraints.prepare_rows(X_encoded)
    )
    stored_rows = slice(len(rows) - len(X_encoded))
    rows[stored_rows] = constraints.restore_censored_cells(rows[stored_rows])
    time_column = model.training_data.time_column
    schedule = None
    if time_column is not None and (
        schedule := VisitSchedule.from_keys(groups, rows[:, time_column])
    ):
        schedule.warn_absent_rows(columns[time_column], stored_rows.stop)
        attended_rows = np.unique(groups, return_index=True)[1][
            (schedule.row_indices < 0).nonzero()[0]
        ]
        other_levels = [
            LevelCodes(np.r_[codes[attended_rows], codes], constant_columns)
            for codes, constant_columns in other_levels
        ]
        rows, groups, schedule = schedule.prepend_absent_rows(
            rows, groups, time_column, model.training_data.constant_columns
        )
    weights = np.ones(len(rows))
    if sample_weight is not None:  # A prepended row has the mean weight of its group.
        codes = np.unique(groups, return_inverse=True)[1]
        n_prepended = len(rows) - len(X_encoded)
        sums, counts = (
            np.bincount(codes[n_prepended:], x, codes.max() + 1) for x in (sample_weight, None)
        )
        group_means = sums / np.maximum(counts, 1)
        weights = np.r_[group_means[codes[:n_prepended]], sample_weight]
        weights = scale_to_effective_sample_size(weights)
    problem = ImputationProblem.from_rows(
        model.table_model,
        columns,
        constraints,
        rows,
        bounds,
        weights,
        len(X_encoded),
        is_grouped=True,
    )
    return problem, ChainGroups(model, groups, schedule, other_levels, workers)


def prepend_training_rows(
    table_model: TableModel, stored_rows: np.ndarray, matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows that end with `matrix`, and their sample weights.

    If `matrix` is the training table, all of its rows are training rows, even if
    `stored_rows` is only a sample of it.
    """
    has_uniform_weights = not np.ptp(table_model.weights)
    if len(stored_rows) == len(matrix) and np.array_equal(stored_rows, matrix, equal_nan=True):
        if not has_uniform_weights:
            return matrix, scale_to_effective_sample_size(table_model.weights)
    elif (
        len(matrix) != round(table_model.weights.sum())
        or (_find_row_indices(table_model, stored_rows, matrix) < 0).any()
    ):
        weights = np.r_[scale_to_effective_sample_size(table_model.weights), np.zeros(len(matrix))]
        return np.vstack([stored_rows, matrix]), weights
    return matrix, np.ones(len(matrix))


def _find_training_rows(
    table_model: TableModel, stored_rows: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return the index in the blanket's table of a stored row equal to each row, or -1."""
    keep_mask = ~np.isnan(table_model.standardizer.transform_training_rows(table_model.rows)).all(
        axis=1
    )
    return _find_row_indices(table_model, rows, stored_rows[keep_mask])


def _find_row_indices(
    table_model: TableModel, rows: np.ndarray, reference_rows: np.ndarray
) -> np.ndarray:
    return find_equal_rows(
        *(
            table_model.standardizer.transform_training_rows(matrix)
            for matrix in (rows, reference_rows)
        )
    )
