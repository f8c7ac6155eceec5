"""Proper multiple imputations, and new rows, from the Gibbs sampler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm._runtime.warning import warn_caller
from skmbm.imputation import chain_statistics
from skmbm.imputation.features.context import ChainContext
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.sampler import ChainResult, ImputationSampler
from skmbm.imputation.shifts import SensitivityShift, warn_unshifted_cells
from skmbm.table.standardization import TableScaler

_NEW_ROW_SWEEP_COUNT = 10  # Per round. A fully missing row mixes more slowly.
_MAX_R_HAT = 2.0
_SIGNIFICANCE_LEVEL = 1e-4
_MAX_REPORTED_PAIR_COUNT = 5
_RANGE_MARGIN = 0.5  # Of a column's training range.


def draw_imputations(
    problem: ImputationProblem,
    n_imputations: int,
    seed: int,
    workers: Workers,
    shifts: Mapping[int, SensitivityShift] | None = None,
    shift_inside: bool = False,
    context_factory: Callable[[], ChainContext] | None = None,
    callback: Callable[[ImputationSampler], None] | None = None,
) -> Iterator[np.ndarray]:
    """Yield `n_imputations` completions of the query rows, each from a separate chain.

    `shifts` covers only the query rows. See `ImputationSampler.run_chain` for
    `shift_inside`. `callback` receives the sampler after its pilot chain.
    """
    if not problem.missing_mask[problem.query_slice].any():
        return (_fill_query_rows(problem, np.empty(0)) for _ in range(n_imputations))
    padding = (len(problem.matrix) - problem.n_query_rows, 0), (0, 0)
    shifts = {
        j: shift._replace(amounts=np.pad(shift.amounts, padding))
        for j, shift in (shifts or {}).items()
    }
    pilot_rng, *chain_rngs = _spawn_generators(problem, seed, n_imputations + 1)
    sampler = ImputationSampler.fit(problem, pilot_rng, list(shifts), context_factory)
    if shifts:
        warn_unshifted_cells(problem, ((u.plan, u.rows) for u in sampler.updates), shifts)
    if callback:
        callback(sampler)
    _, n_rounds, order = problem.table_model.blanket.config.chain_config
    run_chain = partial(
        sampler.run_chain,
        n_sweeps=1 + n_rounds * sampler.mixing_sweep_count,
        order=order,
        shifts=shifts,
        shift_inside=shift_inside,
    )
    chains = workers.map(run_chain, chain_rngs, "imputations")
    _warn_if_unpaired(sampler)
    _warn_if_not_converged(problem, chains)
    return (_fill_query_rows(problem, chain.values) for chain in chains)


def draw_rows(problem: ImputationProblem, seed: int) -> np.ndarray:
    """Complete the query rows of `problem`, using the point estimate of the parameters."""
    if not problem.missing_mask[problem.query_slice].any():
        return _fill_query_rows(problem, np.empty(0))
    pilot_rng, chain_rng = _spawn_generators(problem, seed, 2)
    sampler = ImputationSampler.fit(problem, pilot_rng)
    (_, n_rounds, order) = problem.table_model.blanket.config.chain_config
    n_sweeps = n_rounds * max(_NEW_ROW_SWEEP_COUNT, sampler.mixing_sweep_count)
    return _fill_query_rows(
        problem, sampler.run_chain(chain_rng, n_sweeps, order, proper=False).values
    )


def compute_sampling_bounds(
    scaling: TableScaler, bounds: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Narrow the (2, columns) `bounds` for the new `rows`, which may have given values.

    No observed value constrains a new row's chain, so small extrapolations can compound
    and diverge. The bounds are the training range plus `_RANGE_MARGIN`, unless a given
    value is outside that range.
    """
    margins = _RANGE_MARGIN * (scaling.data_max - scaling.data_min)
    if ((rows < scaling.data_min) | (rows > scaling.data_max)).any():
        return bounds
    extended_range = np.array([scaling.data_min - margins, scaling.data_max + margins])
    return np.where(
        scaling.nonconstant_mask & scaling.layout.numeric_mask,
        np.clip(extended_range, *bounds),
        bounds,
    )


def _spawn_generators(
    problem: ImputationProblem, seed: int, n_generators: int
) -> list[np.random.Generator]:
    """Return generators that differ between tables, even for the same `seed`."""
    return np.random.default_rng([seed, problem.compute_fingerprint()]).spawn(n_generators)


def _fill_query_rows(problem: ImputationProblem, values: np.ndarray) -> np.ndarray:
    query_index = problem.query_slice, slice(len(problem.columns))
    filled = problem.matrix[query_index].copy()
    missing_mask = problem.missing_mask[query_index]
    nan_mask = np.isnan(filled)
    filled[missing_mask] = values
    problem.constraints.apply_declared_rules(filled, nan_mask)
    return filled


def _warn_if_unpaired(sampler: ImputationSampler) -> None:
    columns = sampler.problem.columns
    pairs = np.argwhere(np.triu(sampler.unpaired_mask[: len(columns), : len(columns)]))
    if len(pairs):
        pair_names = [
            f"{columns[a].name!r} and {columns[b].name!r}"
            for a, b in pairs[:_MAX_REPORTED_PAIR_COUNT]
        ]
        suffix = f", and {len(pairs) - _MAX_REPORTED_PAIR_COUNT:,} more pairs" * (
            len(pairs) > _MAX_REPORTED_PAIR_COUNT
        )
        warn_caller(
            f"No training row observes both of the columns {'; '.join(pair_names)}{suffix}. "
            "How they are related, beyond what the other columns imply, is unknown. Each "
            "imputation assumes a different relation, so pooled intervals that depend on it "
            "are wide."
        )


def _warn_if_not_converged(problem: ImputationProblem, chains: Sequence[ChainResult]) -> None:
    """Warn if the between-chain variance of mean draws far exceeds the within-chain one."""
    traces = np.array([chain.traces[1:, : len(problem.columns)] for chain in chains])
    n_chains, n_sweeps = traces.shape[:2]
    if n_chains < 2 or n_sweeps < 4:
        return
    # Chains start at proper draws, so slow mixing matters only if they are overdispersed.
    missing_counts = problem.missing_mask.sum(axis=0)
    observed_counts = len(problem.missing_mask) - missing_counts
    expected_variances = 1 / np.maximum(missing_counts, 1) + 1 / np.maximum(observed_counts, 1)
    n_states = n_sweeps // 2  # Parameters change every second sweep.
    unconverged_columns = [
        j
        for j, trace in enumerate(np.moveaxis(traces, 2, 0)[:, None])
        if chain_statistics.compute_r_hat(trace) > _MAX_R_HAT
        and chain_statistics.compute_between_variance(trace) > _MAX_R_HAT * expected_variances[j]
        and chain_statistics.compute_mixing_p_value(trace, n_states) < _SIGNIFICANCE_LEVEL
    ]
    if unconverged_columns:
        names = ", ".join(repr(problem.columns[j].name) for j in unconverged_columns)
        warn_caller(
            f"The chains did not converge for {names}: they stay near their initial values. "
            "Increase n_sweeps, and inspect the traces in model_.diagnose(X).imputations."
        )
