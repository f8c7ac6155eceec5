"""EM, accelerated by squared extrapolation (Varadhan and Roland, 2008)."""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm.latent import normals
from skmbm.latent.patterns import ResponsePatterns, split_parameter_table
from skmbm.models.categorical import normalize_label_counts


class LatentEMState(NamedTuple):
    """The state of one EM run: parameters, log likelihood plus log prior, and cycle count.

    `max_step_length` bounds the extrapolation step of the next cycle.
    """

    parameter_table: np.ndarray
    objective: float = -np.inf
    n_iter: int = 0
    converged: bool = False
    max_step_length: float = 1.0


def build_parameter_tables(
    patterns: ResponsePatterns, counts: np.ndarray, means: np.ndarray, std_devs: np.ndarray
) -> np.ndarray:
    """Normalise `counts`, and stack with `means` and `std_devs` as (entries, models, classes)."""
    counts = np.maximum(counts, normals.MIN_COUNT)
    probabilities = normalize_label_counts(counts, patterns.offsets)
    probabilities[0] = counts[0] / counts[0].sum(axis=-1, keepdims=True)
    return np.vstack([probabilities, means, np.maximum(std_devs, patterns.min_std[:, None, None])])


def run_em_step(
    patterns: ResponsePatterns,
    parameter_tables: np.ndarray,
    prior: float,
    cancellation: CancellationToken | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the objective of each of `parameter_tables`, and the tables after one EM step."""
    log_likelihoods, counts, moments = patterns.run_e_step(parameter_tables, cancellation)
    probabilities, means, std_devs = split_parameter_table(
        parameter_tables, patterns.n_measurements
    )
    log_priors = prior * np.log(probabilities).sum(axis=(0, 2))
    log_priors += normals.compute_log_prior(means, std_devs, prior).sum(axis=(0, 2))
    updated_tables = build_parameter_tables(
        patterns, counts + prior, *normals.compute_posterior_mode(moments, prior)
    )
    return log_likelihoods + log_priors, updated_tables


def run_accelerated_em(
    patterns: ResponsePatterns,
    initial_states: list[LatentEMState],
    prior: float,
    tol: float,
    max_iter: int,
    cancellation: CancellationToken | None = None,
    n_cycles: float = np.inf,
) -> list[LatentEMState]:
    """Run EM from all `initial_states` in one batch, for `n_cycles` or up to `max_iter`.

    A cycle takes two EM steps, extrapolates along the curve through them, and accepts the
    result only if the objective did not decrease. A run stops when the relative improvement
    of a cycle is below `tol`.
    """
    final_states = list(initial_states)
    active_indices = np.arange(len(initial_states))
    parameter_tables = np.stack([state.parameter_table for state in initial_states], axis=1)
    previous_objectives = np.full(len(initial_states), -np.inf)
    max_step_lengths = np.array([state.max_step_length for state in initial_states])
    n_iter = np.array([state.n_iter for state in initial_states])
    iteration_limits = np.minimum(n_iter + n_cycles, max_iter)
    min_objective_scale = patterns.n_rows  # A log density can be near zero by coincidence.
    while True:
        objectives, first_iterate = run_em_step(patterns, parameter_tables, prior, cancellation)
        converged = objectives - previous_objectives <= tol * np.maximum(
            np.abs(objectives), min_objective_scale
        )
        is_done = converged | (n_iter >= iteration_limits[active_indices])
        for j in np.flatnonzero(is_done):
            state_fields = (
                array[j].item() for array in (objectives, n_iter, converged, max_step_lengths)
            )
            final_states[active_indices[j]] = LatentEMState(first_iterate[:, j], *state_fields)
        if is_done.all():
            return final_states
        parameter_tables = parameter_tables.compress(~is_done, axis=1)
        first_iterate = first_iterate.compress(~is_done, axis=1)
        active_indices, previous_objectives, max_step_lengths, n_iter = (
            array[~is_done] for array in (active_indices, objectives, max_step_lengths, n_iter)
        )
        baseline_objectives, second_iterate = run_em_step(
            patterns, first_iterate, prior, cancellation
        )
        extrapolated, step_lengths = _extrapolate_parameters(
            patterns, np.array([parameter_tables, first_iterate, second_iterate]), max_step_lengths
        )
        extrapolated_objectives, stabilized = run_em_step(
            patterns, extrapolated, prior, cancellation
        )
        is_accepted = extrapolated_objectives >= baseline_objectives
        parameter_tables = np.where(is_accepted[:, None], stabilized, second_iterate)
        max_step_lengths = np.where(
            is_accepted,
            np.maximum(max_step_lengths, 4 * step_lengths),
            np.maximum(step_lengths / 4, 1),
        )
        n_iter += 1


def _extrapolate_parameters(
    patterns: ResponsePatterns, iterates: np.ndarray, max_step_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Extrapolate the square roots of all but the means, so that they stay non-negative."""
    sqrt_mask = np.ones((iterates.shape[1], 1, 1), bool)
    split_parameter_table(sqrt_mask, patterns.n_measurements)[1][:] = False
    origin, middle, end = np.sqrt(iterates, out=iterates, where=sqrt_mask)
    velocity = middle - origin
    acceleration = end - middle - velocity
    squared_velocities, squared_accelerations = (
        np.einsum("smc,smc->m", difference, difference) for difference in (velocity, acceleration)
    )
    step_lengths = np.clip(
        np.sqrt(squared_velocities / (squared_accelerations + normals.MIN_COUNT)),
        1,
        max_step_lengths,
    )
    extrapolated = origin + step_lengths[:, None] * (
        2 * velocity + step_lengths[:, None] * acceleration
    )
    np.square(extrapolated, out=extrapolated, where=sqrt_mask)
    parameters = split_parameter_table(extrapolated, patterns.n_measurements)
    return build_parameter_tables(patterns, *parameters), step_lengths
