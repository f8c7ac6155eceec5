"""Long Gibbs chains from overdispersed states, for rows with many missing values."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import derive_seeds, generate_seeds
from skmbm.imputation import chain_statistics
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.models.conditional import Conditional

_ROWS_PER_COLUMN = 3


class MixingStatistics(NamedTuple):
    """Chain statistics by column, NaN for a column that is missing in no row."""

    r_hat: np.ndarray
    effective_size: np.ndarray
    second_eigenvalue: np.ndarray
    order_effect: np.ndarray
    # (chains, sweeps, columns); for each column, the row with the largest variance
    traces: np.ndarray


def choose_diagnostic_sweep_count(n_columns: int) -> int:
    """Return the sweep count of `diagnose`, which keeps the number of column updates near 500.

    R-hat is unreliable below 12 sweeps.
    """
    return int(np.clip(500 // n_columns, 12, 40))


def select_sparsest_rows(missing_mask: np.ndarray) -> np.ndarray:
    """Return, for each column, the indices of the most incomplete rows that lack it."""
    order = np.argsort(-missing_mask.sum(axis=1), kind="stable")
    sorted_mask = missing_mask[order]
    return order[(sorted_mask & (sorted_mask.cumsum(axis=0) <= _ROWS_PER_COLUMN)).any(axis=1)]


def create_overdispersed_states(
    rows: np.ndarray, table: np.ndarray, n_chains: int, seed: int
) -> np.ndarray:
    """Initialise each row's chains evenly over each column's distinct values in `table`."""
    rng = np.random.default_rng(seed)
    initial_states = np.repeat(rows[:, None], n_chains, axis=1)
    for j, column_missing_mask in enumerate(np.isnan(rows).T):
        values = np.unique(table[~np.isnan(table[:, j]), j])
        initial_values = values[np.linspace(0, len(values) - 1, n_chains).round().astype(int)]
        initial_states[column_missing_mask, :, j] = rng.permuted(
            np.tile(initial_values, (column_missing_mask.sum(), 1)), axis=1
        )
    return initial_states


def measure_mixing(
    conditionals: Sequence[Conditional],
    initial_states: np.ndarray,
    missing_mask: np.ndarray,
    chain_config: ChainConfig,
    seed: int,
    workers: Workers,
) -> MixingStatistics:
    """Run the chains of `chain_config`, then again with the column order reversed.

    `conditionals` has one entry per column. `initial_states` has shape
    (rows, chains, columns).
    """
    seeds = derive_seeds(
        generate_seeds(len(initial_states), seed)[:, None], np.arange(chain_config.n_chains)
    )
    run_configs = [
        (chain_config, conditionals),
        (chain_config._replace(order="fixed"), conditionals[::-1]),
    ]
    with CancellationToken() as stop:
        run_chains = partial(_run_chains, initial_states, missing_mask, seeds, stop)
        states, reverse_states = workers.map(run_chains, run_configs, "orders")
    metrics = np.full((4, len(conditionals)), np.nan)
    traces = np.full(states.shape[1:], np.nan)
    for j in np.flatnonzero(missing_mask.any(axis=0)).tolist():
        row_indices = np.flatnonzero(missing_mask[:, j])
        draws = states[row_indices, :, :, j]
        # Track a categorical column by the indicator of the row's most frequent label.
        if conditionals[j].n_labels:
            modes = np.array([[[np.bincount(d.astype(np.intp).ravel()).argmax()]] for d in draws])
            states[row_indices, :, :, j] = draws == modes
            reverse_states[row_indices, :, :, j] = reverse_states[row_indices, :, :, j] == modes
        column_states = states[row_indices, :, :, j]
        metrics[:, j] = (
            chain_statistics.compute_split_r_hat(column_states),
            chain_statistics.compute_effective_sample_size(column_states),
            chain_statistics.estimate_second_eigenvalue(column_states),
            0,
        )
        traces[:, :, j] = draws[column_states.var(axis=(1, 2)).argmax()]
    for forward_row_states, reverse_row_states, row_missing_mask in zip(
        states, reverse_states, missing_mask, strict=True
    ):
        order_effects = chain_statistics.compute_moment_differences(
            forward_row_states[..., row_missing_mask], reverse_row_states[..., row_missing_mask]
        )
        metrics[3, row_missing_mask] = np.maximum(metrics[3, row_missing_mask], order_effects)
    return MixingStatistics._make([*metrics, traces])


def _run_chains(
    initial_states: np.ndarray,
    missing_mask: np.ndarray,
    seeds: np.ndarray,
    stop: CancellationToken,
    run_config: tuple[ChainConfig, Sequence[Conditional]],
) -> np.ndarray:
    chain_config, conditionals = run_config
    return chain_config.run_chains(conditionals, initial_states, missing_mask, seeds, stop)
