"""Kernels that run one elimination per row: expected counts, marginals, modes and completions.

Each kernel starts at index `row`, stops after `MAX_BATCH_CELL_COUNT` cells and returns the
next row index, so that Python can handle Ctrl-C. A row that exceeds the workspace gets a
log likelihood of NaN and no other output.
"""

import numpy as np

from skmbm._runtime.jit import allocating_kernel, kernel
from skmbm._runtime.parallel import MAX_BATCH_CELL_COUNT
from skmbm._runtime.random import draw_uniform
from skmbm.evidence import FlatFamilies
from skmbm.evidence.ancestors import OBSERVED
from skmbm.network.tables.elimination import (
    BucketWorkspace,
    align_family,
    plan_buckets,
    run_downward_pass,
    run_upward_pass,
)


@allocating_kernel
def accumulate_expected_counts(
    graph: FlatFamilies,
    workspace: BucketWorkspace,
    theta: np.ndarray,
    codes: np.ndarray,
    row: int,
    log_likelihoods: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Add each row's expected counts to `counts`, omitting the families of barren nodes."""
    n_nodes = codes.shape[1]
    work_done = 0
    query_mask = np.zeros(n_nodes, np.bool_)
    while row < len(codes) and work_done < MAX_BATCH_CELL_COUNT:
        n_buckets = plan_buckets(graph, workspace, codes[row], query_mask)
        log_likelihoods[row] = run_upward_pass(graph, workspace, theta, n_buckets, np.False_)
        if log_likelihoods[row] > -np.inf:
            run_downward_pass(graph, workspace, n_buckets)
            for node in range(n_nodes):
                if workspace.family_buckets[node] >= 0:
                    start, size = align_family(graph, workspace, node)
                    for cell in range(size):
                        counts[workspace.factor_indices[cell]] += (
                            weights[row] * workspace.cells[start + cell]
                        )
                elif workspace.family_buckets[node] == OBSERVED:
                    counts[workspace.origins[node]] += weights[row]
        row = row + 1
        work_done = work_done + n_nodes + workspace.starts[max(n_buckets, 0)]
    return row


@allocating_kernel
def compute_row_marginals(
    graph: FlatFamilies,
    workspace: BucketWorkspace,
    theta: np.ndarray,
    codes: np.ndarray,
    row: int,
    log_likelihoods: np.ndarray,
    offsets: np.ndarray,
    marginals: np.ndarray,
) -> int:
    """Add each unobserved node's posterior to ``marginals[row, offsets[node]:offsets[node + 1]]``.

    A node whose range is empty is not queried.
    """
    n_nodes = codes.shape[1]
    work_done = 0
    query_mask = np.empty(n_nodes, np.bool_)
    for node in range(n_nodes):
        query_mask[node] = offsets[node + 1] > offsets[node]
    while row < len(codes) and work_done < MAX_BATCH_CELL_COUNT:
        n_buckets = plan_buckets(graph, workspace, codes[row], query_mask)
        log_likelihoods[row] = run_upward_pass(graph, workspace, theta, n_buckets, np.False_)
        if log_likelihoods[row] > -np.inf and offsets[n_nodes] > 0:
            run_downward_pass(graph, workspace, n_buckets)
            for bucket in range(n_buckets):
                node = workspace.nodes[bucket]
                n_states = graph.n_states[node]
                if query_mask[node]:
                    for first in range(
                        workspace.starts[bucket], workspace.starts[bucket + 1], n_states
                    ):
                        for state in range(n_states):
                            marginals[row, offsets[node] + state] += workspace.cells[first + state]
        row = row + 1
        work_done = work_done + n_nodes + workspace.starts[max(n_buckets, 0)]
    return row


@allocating_kernel
def compute_row_modes(
    graph: FlatFamilies,
    workspace: BucketWorkspace,
    theta: np.ndarray,
    codes: np.ndarray,
    row: int,
    log_likelihoods: np.ndarray,
    modes: np.ndarray,
) -> int:
    """Write each row's jointly most probable states to its missing cells in `modes`."""
    work_done = 0
    query_mask = np.ones(codes.shape[1], np.bool_)
    while row < len(codes) and work_done < MAX_BATCH_CELL_COUNT:
        n_buckets = plan_buckets(graph, workspace, codes[row], query_mask)
        log_likelihoods[row] = run_upward_pass(graph, workspace, theta, n_buckets, np.True_)
        for bucket in range(n_buckets - 1, -1, -1):
            cell = _find_first_cell(graph, workspace, bucket, modes[row])
            mode = 0
            for state in range(1, graph.n_states[workspace.nodes[bucket]]):
                if workspace.cells[cell + state] > workspace.cells[cell + mode]:
                    mode = state
            modes[row, workspace.nodes[bucket]] = mode
        row = row + 1
        work_done = work_done + codes.shape[1] + workspace.starts[max(n_buckets, 0)]
    return row


@kernel
def _find_first_cell(
    graph: FlatFamilies, workspace: BucketWorkspace, bucket: int, states: np.ndarray
) -> int:
    """Return the cell of `bucket` for its node's state 0, and the `states` of later nodes."""
    cell = workspace.starts[bucket]
    stride = graph.n_states[workspace.nodes[bucket]]
    for scope_index in range(1, workspace.scope_sizes[bucket]):
        other = workspace.nodes[workspace.scopes[bucket, scope_index]]
        cell += stride * states[other]
        stride *= graph.n_states[other]
    return cell


@allocating_kernel
def complete_rows(
    graph: FlatFamilies,
    workspace: BucketWorkspace,
    theta: np.ndarray,
    codes: np.ndarray,
    row: int,
    log_likelihoods: np.ndarray,
    seeds: np.ndarray,
    slot_starts: np.ndarray,
    completions: np.ndarray,
    multiplicities: np.ndarray,
) -> int:
    """Allocate each row's samples to distinct completions, proportionally to its posterior.

    Row ``r`` has one sample per slot ``slot_starts[r]:slot_starts[r + 1]`` of `completions`
    and `multiplicities`. At each unobserved node in turn, every partial completion divides
    its multiplicity among the states by systematic sampling. Like independent sampling this
    is unbiased, but it has lower variance and produces no duplicates.
    """
    n_nodes = codes.shape[1]
    work_done = 0
    query_mask = np.ones(n_nodes, np.bool_)
    while row < len(codes) and work_done < MAX_BATCH_CELL_COUNT:
        n_buckets = plan_buckets(graph, workspace, codes[row], query_mask)
        log_likelihoods[row] = run_upward_pass(graph, workspace, theta, n_buckets, np.False_)
        first = slot_starts[row]
        stop = slot_starts[row] + 1
        if log_likelihoods[row] > -np.inf:
            multiplicities[first] = slot_starts[row + 1] - first
            for node in range(n_nodes):
                completions[first, node] = max(codes[row, node], 0)
            for bucket in range(n_buckets - 1, -1, -1):
                offset = draw_uniform(seeds[row], bucket)
                stop = _split_completions(
                    graph, workspace, bucket, offset, first, stop, completions, multiplicities
                )
        work_done += n_nodes * (stop - first) + workspace.starts[max(n_buckets, 0)]
        row += 1
    return row


@allocating_kernel
def _split_completions(
    graph: FlatFamilies,
    workspace: BucketWorkspace,
    bucket: int,
    offset: float,
    first: int,
    stop: int,
    completions: np.ndarray,
    multiplicities: np.ndarray,
) -> int:
    """Assign `bucket`'s node a state in ``completions[first:stop]``; return the new `stop`."""
    node = workspace.nodes[bucket]
    new_stop = stop
    n_states = graph.n_states[node]
    for slot in range(first, stop):
        cell = _find_first_cell(graph, workspace, bucket, completions[slot])
        total = multiplicities[slot]
        n_assigned = 0
        cumulative = offset
        for state in range(n_states):
            cumulative += total * workspace.cells[cell + state]
            multiplicity = (
                total if state == n_states - 1 else min(int(cumulative), total)
            ) - n_assigned
            if multiplicity > 0:
                target_slot = slot
                if n_assigned > 0:
                    target_slot = new_stop
                    new_stop = new_stop + 1
                    for other in range(completions.shape[1]):
                        completions[target_slot, other] = completions[slot, other]
                completions[target_slot, node] = state
                multiplicities[target_slot] = multiplicity
                n_assigned += multiplicity
        offset = cumulative - int(cumulative)
        offset += 0.618034 if offset < 0.381966 else -0.381966  # Balances the rounding errors.
    return new_stop
