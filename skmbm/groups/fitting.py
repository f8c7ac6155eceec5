"""Fitting of a grouped model: its regressions, then their stacks on masked cells."""

from collections.abc import Sequence
from functools import partial
from operator import methodcaller

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.groups.circular_process import CircularProcess
from skmbm.groups.context import UnivariateProcesses
from skmbm.groups.design import DimensionCorrelations
from skmbm.groups.group_level import GroupLevelModel
from skmbm.groups.label_stacking import fit_label_weights
from skmbm.groups.mixed_regression import MixedRegression
from skmbm.groups.model import GroupBlock, GroupedModel, StackedRegressions, combine_outage_experts
from skmbm.groups.simulated_runs import sample_runs, sample_validation_rows
from skmbm.groups.stacking import ExpertPredictions, NumericStack, ValidationCells
from skmbm.groups.state_space import GroupProcess
from skmbm.groups.training import GroupedTrainingData
from skmbm.models.blanket.table_model import TableModel
from skmbm.models.indicators import fit_indicators
from skmbm.table.circular import CircularColumn, wrap_values

_MIN_OBSERVED_COUNT = 5  # Per column, to fit a regression.
_PARAMETER_DOF = 0.5  # Of a process's parameter; the priors determine about half of them.
_MIN_LEVERAGE_COUNT = 20  # With fewer values, the priors determine more.


def fit_grouped_model(
    table_model: TableModel,
    training_data: GroupedTrainingData,
    seed: int,
    workers: Workers,
    causal_after: float,
    circular_columns: Sequence[CircularColumn],
) -> GroupedModel:
    """Fit, given a `table_model` fitted without the holdout cells of `training_data`.

    Rows with a time greater than `causal_after` will read no later row.
    """
    rows = table_model.standardize_rows(training_data.rows)
    panel = training_data.panel
    active_columns = table_model.active_columns
    univariate_models, regressions = fit_regressions(
        table_model, training_data, training_data.has_group_correlation, circular_columns, workers
    )
    columns = list(regressions)
    group_level = None
    is_constant = np.isin(active_columns, training_data.constant_columns)
    if len(constant_columns := np.flatnonzero(is_constant)):
        group_level = GroupLevelModel.fit(
            rows, panel, univariate_models.indicators, constant_columns, seed
        )
    causal = None
    if causal_after < np.inf:
        context = univariate_models.build_context(rows, panel, columns, is_causal=True)
        task = methodcaller("refit_causal", context)
        causal_regressions = workers.map(task, list(regressions.values()), "groups")
        causal = StackedRegressions(dict(zip(columns, causal_regressions, strict=True)), {}, {}, {})
    periods = {j: period / table_model.scaling.scales[j] for j, period, *_ in circular_columns}
    circular_processes = {
        column: CircularProcess.fit(rows[:, column], panel, periods[j], process.time_unit)
        for column, process in univariate_models.processes.items()
        if (j := active_columns[column]) in periods
    }
    model = GroupedModel(
        table_model,
        training_data,
        univariate_models,
        StackedRegressions(regressions, {}, {}, {}),
        causal,
        group_level,
        circular_processes,
    )
    for is_causal, is_used in (False, causal_after > -np.inf), (True, causal is not None):
        if columns and is_used:
            _fit_stacks(model, rows, is_causal, seed, workers)
    return model


def fit_regressions(
    table_model: TableModel,
    training_data: GroupedTrainingData,
    has_effects: bool,
    circular_columns: Sequence[CircularColumn],
    workers: Workers,
) -> tuple[UnivariateProcesses, dict[int, MixedRegression]]:
    """Fit a univariate process and a regression to each varying column, if `has_effects`."""
    rows = table_model.standardize_rows(training_data.rows)
    panel = training_data.panel
    active_columns = table_model.active_columns
    indicators = fit_indicators(rows, table_model.blanket.layout)
    columns = _select_varying_columns(table_model, training_data, rows) if has_effects else []
    scaling = table_model.scaling
    origins = np.where(scaling.layout.numeric_mask, -scaling.means / scaling.scales, np.nan)
    origins[[circular.column for circular in circular_columns]] = np.nan
    univariate_models = UnivariateProcesses.fit(
        rows, panel, indicators, columns, origins[active_columns], workers
    )
    if not columns:
        return univariate_models, {}
    group_context = univariate_models.build_context(rows, panel, columns)
    is_time = active_columns[indicators.column_of_dimension] == training_data.time_column
    task = partial(
        MixedRegression.fit,
        univariate_models,
        group_context,
        DimensionCorrelations.from_context(group_context, indicators, columns, is_time),
        training_data.holdout_mask[:, active_columns],
    )
    return univariate_models, dict(zip(columns, workers.map(task, columns, "groups"), strict=True))


def _select_varying_columns(
    table_model: TableModel, training_data: GroupedTrainingData, rows: np.ndarray
) -> list[int]:
    """Return the active columns eligible for a regression, given the standardized `rows`."""
    is_varying = table_model.scaling.nonconstant_mask[table_model.active_columns] & ~np.isin(
        table_model.active_columns, training_data.constant_columns
    )
    has_enough_values = (~np.isnan(rows)).sum(axis=0) >= _MIN_OBSERVED_COUNT
    return np.flatnonzero(
        is_varying & has_enough_values & (table_model.active_columns != training_data.time_column)
    ).tolist()


def _fit_stacks(
    model: GroupedModel, X_true: np.ndarray, is_causal: bool, seed: int, workers: Workers
) -> None:
    """Fill the stacks of one direction in `model`, whose standardized rows are `X_true`."""
    training_data = model.training_data
    X_masked = np.where(training_data.holdout_mask, np.nan, training_data.rows)
    block = GroupBlock(model, X_masked, training_data.panel, is_causal)
    run_cells, outage_cells = _predict_simulated_runs(model, X_true, is_causal, seed, workers)
    for column, cells in outage_cells.items():
        block.stacked.outage_stacks[column] = NumericStack.fit_outages(cells)
    holdout_mask = training_data.holdout_mask[:, model.table_model.active_columns]
    _fit_holdout_stacks(block, X_true, holdout_mask & ~np.isnan(X_true), run_cells, workers)


def _predict_simulated_runs(
    model: GroupedModel, X_true: np.ndarray, is_causal: bool, seed: int, workers: Workers
) -> tuple[dict[int, ValidationCells], dict[int, ValidationCells]]:
    """Return each numeric column's predictions in runs of its own, and in outages of a series."""
    training_data = model.training_data
    has_time = training_data.time_column is not None
    active_columns = model.table_model.active_columns
    columns = list(model.regressions)
    numeric_columns = [j for j in columns if model.table_model.blanket.layout.numeric_mask[j]]
    row_indices, panel = sample_validation_rows(training_data.panel, seed)
    sample_mask = partial(sample_runs, row_count=len(X_true), rng=np.random.default_rng(seed))
    X_true = X_true[row_indices]
    X_masked = training_data.rows[row_indices]
    outage_mask = sample_mask(np.isnan(X_true[:, columns]).all(axis=1)) & has_time
    X_masked[np.ix_(outage_mask, active_columns[columns])] = np.nan
    # In a series of one column, every run is an outage.
    for column in () if has_time and len(columns) == 1 else numeric_columns:
        X_masked[sample_mask(np.isnan(X_true[:, column])), active_columns[column]] = np.nan
    block = GroupBlock(model, X_masked, panel, is_causal)
    run_cells = {}
    outage_cells = {}
    for column, prediction in block.predict(numeric_columns, workers).items():
        y_true = X_true[:, column]
        is_masked = np.isnan(block.rows[:, column]) & ~np.isnan(y_true)
        rows = np.flatnonzero(is_masked & ~outage_mask)
        means, variances, volatility, _ = prediction.take(rows)
        experts = ExpertPredictions(
            np.tile(means.T, (2, 1)), np.tile(variances, (2, 1)), volatility
        )
        run_cells[column] = _build_cells(model, column, experts, y_true[rows], fitted_count=2)
        if has_time:
            rows = np.flatnonzero(is_masked & outage_mask)
            experts = combine_outage_experts(prediction.take(rows))
            values = training_data.rows[:, active_columns[column]]
            is_in_run = (np.roll(outage_mask, 1) | np.roll(outage_mask, -1))[rows]
            leverages = _compute_outage_leverages(
                model.univariate_models.processes[column], values, is_in_run
            )
            outage_cells[column] = _build_cells(model, column, experts, y_true[rows], 2, leverages)
    return run_cells, outage_cells


def _compute_outage_leverages(
    process: GroupProcess, values: np.ndarray, is_in_run: np.ndarray
) -> np.ndarray:
    """Return the leverage of outage cells beyond `Season.leverage`, given the training `values`.

    No holdout cell corrects an outage stack for the fit of `process` to the same cells.
    """
    value_count = max(int(np.count_nonzero(~np.isnan(values))), _MIN_LEVERAGE_COUNT)
    season = process.season
    run_excess = 0.0 if season is None else max(season.run_leverage - season.leverage, 0.0)
    return _PARAMETER_DOF * len(process.parameters) / value_count + run_excess * is_in_run


def _fit_holdout_stacks(
    block: GroupBlock,
    X_true: np.ndarray,
    holdout_mask: np.ndarray,
    run_cells: dict[int, ValidationCells],
    workers: Workers,
) -> None:
    """Fill `numeric_stacks` and `label_weights` from the predictions of the holdout cells."""
    model = block.model
    row_batches = block.split_query_rows(holdout_mask) or [np.zeros(1, np.intp)]
    task = partial(block.predict_row_moments, holdout_mask)
    batches = list(zip(row_batches, workers.map(task, row_batches, "holdout"), strict=True))
    for column, prediction in block.predict(list(model.regressions), workers).items():
        is_categorical = block.layout.n_labels[column] > 0
        build_inputs = block.build_label_terms if is_categorical else block.build_experts
        inputs = [
            build_inputs(column, prediction, rows, holdout_mask[rows, column], row_moments)
            for rows, row_moments in batches
        ]
        y_true = X_true[holdout_mask[:, column], column]
        # The row-level model was trained on later rows too. Where errors persist, that makes it
        # more accurate on the holdout cells than on new rows.
        factor = 1 - block.is_causal * model.regressions[column].process.compute_persistence()
        if is_categorical:
            indicators = model.univariate_models.get_column_indicators(column)
            terms = np.concatenate(inputs, axis=1)
            block.stacked.label_weights[column] = fit_label_weights(
                terms, y_true, indicators, factor
            )
        else:
            experts = ExpertPredictions(*map(np.hstack, zip(*inputs, strict=True)))
            cells = _build_cells(model, column, experts, y_true, fitted_count=1)
            block.stacked.numeric_stacks[column] = NumericStack.fit(
                cells, run_cells[column], factor
            )


def _build_cells(
    model: GroupedModel,
    column: int,
    experts: ExpertPredictions,
    y_true: np.ndarray,
    fitted_count: int,
    leverage: np.ndarray | float = 0.0,
) -> ValidationCells:
    """Pair `experts` with `y_true`, on which the first `fitted_count` experts were fitted.

    `leverage` is added to that of the column's season.
    """
    if (circular := model.circular_processes.get(column)) is not None:
        y_true = wrap_values(y_true, experts.means[0] - circular.period / 2, circular.period)
    if (season := model.univariate_models.processes[column].season) is not None:
        leverage = leverage + season.leverage
    if np.any(leverage):  # Convert the errors to leave-one-out errors.
        leverages = leverage * (np.arange(2)[:, None] < fitted_count)
        experts = experts._replace(means=y_true + (experts.means - y_true) / (1 - leverages))
    return ValidationCells(experts, y_true)
