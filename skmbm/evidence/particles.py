"""Kernels that complete rows of a discrete network, with its parameters integrated out.

A row uses each multinomial at most once. Given the other rows, it therefore follows the network
whose probabilities are (count + alpha) / (total + total alpha). Particles lie along the last
axis of every array, so that a row is planned once and the inner loops vectorise.
"""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import allocating_kernel
from skmbm.evidence.ancestors import OBSERVED
from skmbm.evidence.families import (
    CountGraph,
    CountIndices,
    RowPlan,
    compute_count_indices,
    find_families,
    group_unobserved_variables,
)

# Unobserved variables in one family are sampled jointly, up to this many joint states. The limit is
# higher for a new row, since any variable that is not marginalised adds variance to its weight.
_MAX_JOINT_STATES_ON_ADD = 1024
_MAX_JOINT_STATES_ON_MOVE = 32
_RESCALE_INTERVAL = 8


class Particles(NamedTuple):
    """Weighted completions. Row ``i``'s `unobserved_states` start at ``row_starts[i]``."""

    counts: np.ndarray
    unobserved_states: np.ndarray
    row_starts: np.ndarray
    log_weights: np.ndarray


@allocating_kernel
def add_rows(
    graph: CountGraph,
    particles: Particles,
    codes: np.ndarray,
    start: int,
    stop: int,
    rng: np.random.Generator,
) -> tuple[int, bool]:
    """Weight and complete rows `start` to `stop`, until the effective sample size halves.

    Returns the next row index, and whether the particles need resampling.
    """
    log_weights = particles.log_weights
    for row in range(start, stop):
        _sample_row(graph, particles, codes, row, np.bool_(True), rng)
        max_log_weight = -np.inf
        total = 0.0
        sum_of_squares = 0.0
        for log_weight in log_weights:
            max_log_weight = max(max_log_weight, log_weight)
        for log_weight in log_weights:
            weight = np.exp(log_weight - max_log_weight)
            total += weight
            sum_of_squares += weight * weight
        if 2 * total * total < len(log_weights) * sum_of_squares:
            return row + 1, True
    return stop, False


@allocating_kernel
def move_rows(
    graph: CountGraph,
    particles: Particles,
    codes: np.ndarray,
    start: int,
    stop: int,
    rng: np.random.Generator,
) -> None:
    """Run a Gibbs update of the already counted rows `start` to `stop`."""
    for row in range(start, stop):
        _sample_row(graph, particles, codes, row, np.bool_(False), rng)


@allocating_kernel
def _sample_row(
    graph: CountGraph,
    particles: Particles,
    codes: np.ndarray,
    row: int,
    is_new: bool,
    rng: np.random.Generator,
) -> None:
    """Sample the unobserved values of `row` group by group, and update the counts."""
    observed_states = codes[row]
    counts = particles.counts
    unobserved_states = particles.unobserved_states
    n_variables = len(observed_states)
    n_particles = counts.shape[1]
    groups, group_sizes, joint_strides = group_unobserved_variables(
        graph, observed_states, _MAX_JOINT_STATES_ON_ADD if is_new else _MAX_JOINT_STATES_ON_MOVE
    )
    unobserved_indices = np.empty(n_variables, np.int64)
    unobserved_index = particles.row_starts[row]
    for variable in range(n_variables):
        unobserved_indices[variable] = unobserved_index
        unobserved_index += observed_states[variable] < 0
    row_plan = RowPlan(observed_states, groups, joint_strides, unobserved_indices)
    # The observed values form a one-state group, which weights a new row's fully observed families.
    for group in range(OBSERVED if is_new else 0, n_variables):
        n_joint_states = 1 if group == OBSERVED else group_sizes[group]
        if n_joint_states == 0:
            continue
        families = find_families(graph, groups, group, is_new)
        states = np.zeros(n_particles, np.int32)
        for variable in range(n_variables):
            if group != OBSERVED and groups[variable] == group:
                for p in range(n_particles):
                    states[p] += (
                        unobserved_states[unobserved_indices[variable], p] * joint_strides[variable]
                    )
        old_states = states.copy()
        if is_new:
            old_states.fill(-1)
        count_indices = compute_count_indices(
            graph, unobserved_states, row_plan, families, group, n_joint_states
        )
        scores, log_scales = _score_joint_states(counts, graph.prior, count_indices, old_states)
        for p in range(n_particles):
            total = 0.0
            for state in range(n_joint_states):
                total += scores[state, p]
                scores[state, p] = total
            if is_new:
                particles.log_weights[p] += np.log(total) + log_scales[p]
            threshold = rng.random() * total
            sampled_state = 0
            for state in range(n_joint_states - 1):
                sampled_state += scores[state, p] <= threshold
            states[p] = sampled_state
        _update_counts(counts, count_indices, old_states, states)
        for variable in range(n_variables):
            if group != OBSERVED and groups[variable] == group:
                for p in range(n_particles):
                    digit = states[p] // joint_strides[variable] % graph.n_states[variable]
                    unobserved_states[unobserved_indices[variable], p] = digit


@allocating_kernel
def _score_joint_states(
    counts: np.ndarray, prior: np.ndarray, count_indices: CountIndices, old_states: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each joint state's scaled probability given the other rows, and the log scale.

    `old_states` is the state in which each particle has counted this row, or -1.
    """
    by_state, by_particle, is_particle_invariant = count_indices
    n_joint_states = by_state.shape[2]
    n_particles = len(old_states)
    is_new = old_states[0] < 0
    scores = np.empty((n_joint_states, n_particles))
    log_scales = np.zeros(n_particles)
    old_cells = old_states.copy()
    old_totals = old_states.copy()
    sums = np.zeros(n_particles)
    scores.fill(1.0)
    for f in range(len(is_particle_invariant)):
        for p in range(0 if is_new else n_particles):
            # Unsigned indices skip the check for negative ones.
            old_state = np.uint32(old_states[p])
            old_cells[p] = by_state[f, 0, old_state]
            old_totals[p] = by_state[f, 1, old_state]
        for state in range(n_joint_states):
            cell = by_state[f, 0, state]
            total = by_state[f, 1, state]
            if is_particle_invariant[f]:  # The same sum as below, in the form that vectorises.
                alpha = prior[cell]
                alpha_sum = prior[total]
                for p in range(n_particles):
                    numerator = max(counts[cell, p] - (old_cells[p] == cell), 0.0) + alpha
                    denominator = max(counts[total, p] - (old_totals[p] == total), 0.0) + alpha_sum
                    scores[state, p] *= numerator / denominator
            else:
                for p in range(n_particles):
                    i = cell + by_particle[f, 0, p]
                    j = total + by_particle[f, 1, p]
                    numerator = max(counts[i, p] - (old_cells[p] == cell), 0.0) + prior[i]
                    denominator = max(counts[j, p] - (old_totals[p] == total), 0.0) + prior[j]
                    scores[state, p] *= numerator / denominator
        if f % _RESCALE_INTERVAL == _RESCALE_INTERVAL - 1:
            sums.fill(0.0)
            for state in range(n_joint_states):
                for p in range(n_particles):
                    sums[p] += scores[state, p]
            for state in range(n_joint_states):
                for p in range(n_particles):
                    scores[state, p] /= sums[p]
            for p in range(n_particles if is_new else 0):
                log_scales[p] += np.log(sums[p])
    return scores, log_scales


@allocating_kernel
def _update_counts(
    counts: np.ndarray, count_indices: CountIndices, old_states: np.ndarray, new_states: np.ndarray
) -> None:
    """Move the row's counts from `old_states` to `new_states` in the particles that changed."""
    by_state, by_particle, _ = count_indices
    changed_indices = old_states.copy()
    n_changed = 0
    for particle in range(len(old_states)):
        changed_indices[n_changed] = particle
        n_changed += old_states[particle] != new_states[particle]
    for f in range(len(by_state)):
        for count_type in range(2):
            for index in range(n_changed):
                p = np.uint32(changed_indices[index])
                offset = by_particle[f, count_type, p]
                counts[
                    np.uint32(by_state[f, count_type, np.uint32(new_states[p])] + offset), p
                ] += 1.0
                if old_states[p] >= 0:
                    counts[np.uint32(by_state[f, count_type, old_states[p]] + offset), p] -= 1.0
