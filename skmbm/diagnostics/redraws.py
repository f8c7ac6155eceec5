"""Diagnostics of the imputation chains: mixing, and recovery of held-out values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.diagnostics.formatting import format_metric_table
from skmbm.imputation import chain_statistics
from skmbm.imputation.grids import NumericGrid
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.sampler import ImputationSampler
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.table.holdout import sample_holdout_mask

_METRIC_FORMATS = {"r_hat": ".2f", "second_eigenvalue": ".3f", "shift": ".2f", "surprise": ".2f"}


@dataclass(frozen=True, repr=False, eq=False)
class Redraws:
    """The chains of `sample_imputations`, run with up to a tenth of the observed cells held out.

    Each array has one entry for each column, which is NaN if the column was not drawn.

    Attributes
    ----------
    columns : tuple
    traces : dict
        For each drawn column, the mean of its draws, or the frequency of its modal label, with
        shape (chains, sweeps).
    r_hat, second_eigenvalue : ndarray
        Of those traces; NaN for a column without missing values, which is never imputed.
    shift : ndarray
        The mean of the redraws minus that of the held-out cells, in standard deviations. For labels
        it is the difference in the frequency of the modal label.
    surprise : ndarray
        Distance of a redraw from its held-out value, divided by that from another redraw. It is
        1 if observed cells are distributed like their redraws, and more if the draws are
        underdispersed.
    """

    columns: tuple[Hashable, ...]
    traces: dict[Hashable, np.ndarray]
    r_hat: np.ndarray
    second_eigenvalue: np.ndarray
    shift: np.ndarray
    surprise: np.ndarray

    def __repr__(self) -> str:
        return format_metric_table(self, _METRIC_FORMATS)


def diagnose_imputation_chains(
    problem_factory: Callable[[], ImputationProblem],
    bounds: np.ndarray,
    chain_config: ChainConfig,
    workers: Workers,
) -> Redraws:
    """Hold out observed cells of the query rows of a new problem, and run long chains."""
    problem = problem_factory()
    columns = problem.columns
    names = tuple(column.name for column in problem.columns)
    seed = problem.table_model.blanket.config.seed
    rng = np.random.default_rng(seed)
    X_true = problem.matrix[:, : len(columns)]
    metrics = np.full((4, len(columns)), np.nan)
    holdout_mask = np.zeros(X_true.shape, bool)
    holdout_mask[problem.query_slice] = sample_holdout_mask(X_true[problem.query_slice], seed)
    holdout_mask &= np.isin(np.arange(len(columns)), list(problem.variables))
    # A missing value has a declared meaning in these columns.
    holdout_mask[:, [rule.columns[0] for rule in problem.constraints.declared]] = False
    has_missing = problem.missing_mask[problem.query_slice].any(axis=0)
    X_masked = np.where(holdout_mask, np.nan, X_true)
    query_args = problem.weights, problem.n_query_rows, problem.training_indices
    problem = ImputationProblem.from_rows(
        problem.table_model, columns, problem.constraints, X_masked, bounds, *query_args
    )
    query_slice = (problem.query_slice, slice(len(columns)))
    traces = {}
    if not problem.missing_mask[query_slice].any():
        return Redraws(names, {}, *metrics)
    sampler = ImputationSampler.fit(problem, rng)
    run_chain = partial(
        sampler.run_chain, n_sweeps=1 + chain_config.n_sweeps, order=chain_config.order
    )
    results = workers.map(run_chain, rng.spawn(chain_config.n_chains), "imputations")
    row_indices, column_indices = np.nonzero(problem.missing_mask[query_slice])
    for j in np.flatnonzero(~np.isnan(results[0].traces[0, : len(columns)])).tolist():
        grid = sampler.incomplete_state.basis.grids[j]
        column_traces = np.array([chain.traces[1:, j] for chain in results])
        if has_missing[j]:
            metrics[:2, j] = (
                chain_statistics.compute_split_r_hat(column_traces[None]),
                chain_statistics.estimate_second_eigenvalue(column_traces[None]),
            )
        score_mask = (column_indices == j) & holdout_mask[query_slice][row_indices, j]
        draws = np.array([chain.values[score_mask] for chain in results])
        true_values = X_true[query_slice][row_indices[score_mask], j]
        draws = np.where(np.isnan(draws), true_values, draws)
        if isinstance(grid, NumericGrid):
            traces[names[j]] = grid.center + grid.scale * column_traces
            shifts = (draws - true_values) / grid.scale
            truth_distances = np.abs(draws - true_values)
            draw_distances = np.abs(np.diff(draws, axis=0))
        else:
            traces[names[j]] = grid.masses[0] / grid.cumulative[-1] + column_traces / 2
            shifts = 1.0 * (draws == grid.values[0]) - (true_values == grid.values[0])
            truth_distances = draws != true_values
            draw_distances = draws[1:] != draws[:-1]
        if score_mask.any():
            metrics[2:, j] = (
                shifts.mean(),
                truth_distances.mean() / draw_distances.mean() if draw_distances.any() else np.nan,
            )
    return Redraws(names, traces, *metrics)
