"""Exact inference by bucket elimination, planned separately for each row.

Observed values are substituted first, so the cost depends on the induced width of the row's
unobserved nodes, not of the whole network. The upward pass returns the row's likelihood and
leaves in each bucket its node's distribution given the nodes eliminated later. In reverse
order, those give joint samples, or the marginals of every bucket and so of every family.
"""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import allocating_kernel
from skmbm.evidence import FlatFamilies
from skmbm.evidence.ancestors import BARREN, OBSERVED, activate_ancestors

MAX_ROW_CELLS = 2**20  # Over all buckets of one row. Larger rows use Gibbs sampling.
_MAX_SCOPE_SIZE = 21  # A larger scope of nodes with at least 2 states exceeds MAX_ROW_CELLS.
_RESCALE_THRESHOLD = 1e-100


class BucketWorkspace(NamedTuple):
    """Working memory for one row. Buckets are numbered in the order of elimination."""

    order: np.ndarray  # All the nodes, in the order of elimination.
    nodes: np.ndarray  # By bucket: its unobserved node.
    node_buckets: np.ndarray  # By node: its bucket, or OBSERVED or BARREN.
    family_buckets: np.ndarray  # By family: the bucket of its table, or OBSERVED or BARREN.
    origins: np.ndarray  # By family: its index in theta with all unobserved states 0.
    scopes: np.ndarray  # By bucket: the buckets of its axes, fastest first, starting with itself.
    scope_sizes: np.ndarray
    parent_buckets: np.ndarray  # By bucket: the bucket that receives its message, or -1.
    starts: np.ndarray
    cells: np.ndarray
    message: np.ndarray
    strides: np.ndarray  # By bucket: its stride in a factor. All zero between uses.
    factor_indices: np.ndarray

    @classmethod
    def allocate(cls, order: np.ndarray, max_cells: int) -> BucketWorkspace:
        """Allocate a workspace of `max_cells`; only the pages that a row uses become resident."""
        n_nodes = len(order)
        (
            nodes,
            node_buckets,
            family_buckets,
            origins,
            scope_sizes,
            parent_buckets,
            starts,
            strides,
        ) = np.zeros((8, n_nodes + 1), np.int64)
        scopes = np.empty((n_nodes, _MAX_SCOPE_SIZE), np.int64)
        cells, message = np.empty((2, max_cells))
        factor_indices = np.empty(max_cells, np.uint32)
        return cls(
            np.array(order),
            nodes,
            node_buckets,
            family_buckets,
            origins,
            scopes,
            scope_sizes,
            parent_buckets,
            starts,
            cells,
            message,
            strides,
            factor_indices,
        )


@allocating_kernel
def _add_to_scope(scopes: np.ndarray, scope_sizes: np.ndarray, bucket: int, axis: int) -> None:
    for scope_index in range(scope_sizes[bucket]):
        if scopes[bucket, scope_index] == axis:
            return
    if scope_sizes[bucket] < _MAX_SCOPE_SIZE:
        scopes[bucket, scope_sizes[bucket]] = axis
        scope_sizes[bucket] += 1


@allocating_kernel
def plan_buckets(
    graph: FlatFamilies, workspace: BucketWorkspace, row: np.ndarray, query_mask: np.ndarray
) -> int:
    """Assign the buckets of `row`; return their number, or -1 if they exceed `workspace`.

    An unobserved node that is not in `query_mask` and has no observed or queried descendant
    is barren: it sums to 1.
    """
    node_buckets = workspace.node_buckets
    scopes = workspace.scopes
    scope_sizes = workspace.scope_sizes
    for node in range(len(row)):
        if row[node] >= 0 or graph.n_states[node] == 1:
            node_buckets[node] = OBSERVED
        else:
            node_buckets[node] = 0 if query_mask[node] else BARREN
    activate_ancestors(graph.order, graph.starts, graph.members, node_buckets)
    n_buckets = 0
    for node in workspace.order:
        if node_buckets[node] == 0:
            node_buckets[node] = scopes[n_buckets, 0] = n_buckets
            workspace.nodes[n_buckets] = node
            scope_sizes[n_buckets] = 1
            n_buckets += 1

    for node in range(len(row)):
        family_bucket = n_buckets
        origin = graph.table_starts[node]
        for member_index in range(graph.starts[node], graph.starts[node + 1]):
            member = graph.members[member_index]
            origin += max(row[member], 0) * graph.strides[member_index]
            family_bucket = min(
                family_bucket, node_buckets[member] if node_buckets[member] >= 0 else n_buckets
            )
        if node_buckets[node] == BARREN:
            family_bucket = BARREN
        elif family_bucket == n_buckets:
            family_bucket = OBSERVED
        else:
            for member_index in range(graph.starts[node], graph.starts[node + 1]):
                member_bucket = node_buckets[graph.members[member_index]]
                if member_bucket > family_bucket:
                    _add_to_scope(scopes, scope_sizes, family_bucket, member_bucket)
        workspace.family_buckets[node] = family_bucket
        workspace.origins[node] = origin

    for bucket in range(n_buckets):
        size = graph.n_states[workspace.nodes[bucket]]
        parent_bucket = n_buckets
        for scope_index in range(1, scope_sizes[bucket]):
            size = min(size * graph.n_states[workspace.nodes[scopes[bucket, scope_index]]], 2**40)
            parent_bucket = min(parent_bucket, scopes[bucket, scope_index])
        workspace.parent_buckets[bucket] = parent_bucket if parent_bucket < n_buckets else -1
        workspace.starts[bucket + 1] = workspace.starts[bucket] + size
        if workspace.starts[bucket + 1] > len(workspace.cells):
            return -1
        for scope_index in range(1, scope_sizes[bucket]):
            _add_to_scope(scopes, scope_sizes, parent_bucket, scopes[bucket, scope_index])
    return n_buckets


@allocating_kernel
def _compute_factor_indices(
    graph: FlatFamilies, workspace: BucketWorkspace, bucket: int, origin: int
) -> tuple[int, int]:
    """Fill `factor_indices` from `strides` in `workspace`; return `bucket`'s start and size."""
    strides = workspace.strides
    factor_indices = workspace.factor_indices
    size = 1
    factor_indices[0] = origin
    for scope_index in range(workspace.scope_sizes[bucket]):
        axis = workspace.scopes[bucket, scope_index]
        new_size = size * graph.n_states[workspace.nodes[axis]]
        stride = strides[axis]
        for cell in range(size, new_size):
            factor_indices[cell] = factor_indices[cell - size] + stride
        size = new_size
        strides[axis] = 0
    return workspace.starts[bucket], size


@allocating_kernel
def align_family(graph: FlatFamilies, workspace: BucketWorkspace, node: int) -> tuple[int, int]:
    """Map the cells of the bucket of `node`'s table to their indices in theta."""
    for member_index in range(graph.starts[node], graph.starts[node + 1]):
        bucket = workspace.node_buckets[graph.members[member_index]]
        if bucket >= 0:
            workspace.strides[bucket] = graph.strides[member_index]
    return _compute_factor_indices(
        graph, workspace, workspace.family_buckets[node], workspace.origins[node]
    )


@allocating_kernel
def _align_message(graph: FlatFamilies, workspace: BucketWorkspace, bucket: int) -> tuple[int, int]:
    """Map the cells of the parent bucket of `bucket` to their indices in `bucket`'s message."""
    stride = 1
    for scope_index in range(1, workspace.scope_sizes[bucket]):
        workspace.strides[workspace.scopes[bucket, scope_index]] = stride
        stride *= graph.n_states[workspace.nodes[workspace.scopes[bucket, scope_index]]]
    return _compute_factor_indices(graph, workspace, workspace.parent_buckets[bucket], np.int64(0))


@allocating_kernel
def _multiply_factor(
    cells: np.ndarray, start: int, size: int, factor: np.ndarray, factor_indices: np.ndarray
) -> float:
    """Multiply a bucket by `factor`; return the log of any rescaling that prevents underflow."""
    total = 0.0
    for cell in range(size):
        cells[start + cell] *= factor[factor_indices[cell]]
        total += cells[start + cell]
    if total > _RESCALE_THRESHOLD or total == 0:
        return 0.0
    for cell in range(size):
        cells[start + cell] /= total
    return np.log(total)


@allocating_kernel
def run_upward_pass(
    graph: FlatFamilies,
    workspace: BucketWorkspace,
    theta: np.ndarray,
    n_buckets: int,
    maximize: bool,
) -> float:
    """Return the row's log likelihood or, if `maximize`, that of its likeliest completion.

    It is NaN if `n_buckets` is negative.
    """
    if n_buckets < 0:
        return np.nan
    cells = workspace.cells
    log_scale = 0.0
    product = 1.0
    for cell in range(workspace.starts[n_buckets]):
        cells[cell] = 1.0
    for node in range(len(graph.n_states)):
        if workspace.family_buckets[node] >= 0:
            start, size = align_family(graph, workspace, node)
            log_scale += _multiply_factor(cells, start, size, theta, workspace.factor_indices)
        elif workspace.family_buckets[node] == OBSERVED:
            product *= theta[workspace.origins[node]]
            if product < _RESCALE_THRESHOLD:
                log_scale = log_scale + np.log(product)
                product = 1.0
    for bucket in range(n_buckets):
        n_states = graph.n_states[workspace.nodes[bucket]]
        for message_index, first_cell in enumerate(
            range(workspace.starts[bucket], workspace.starts[bucket + 1], n_states)
        ):
            total = 0.0
            for cell in range(first_cell, first_cell + n_states):
                total = max(total, cells[cell]) if maximize else total + cells[cell]
            for cell in range(first_cell, first_cell + n_states):
                cells[cell] /= max(total, 1e-300)
            workspace.message[message_index] = total
        if workspace.parent_buckets[bucket] >= 0:
            start, size = _align_message(graph, workspace, bucket)
            log_scale += _multiply_factor(
                cells, start, size, workspace.message, workspace.factor_indices
            )
        else:
            product *= workspace.message[0]
            if product < _RESCALE_THRESHOLD:
                log_scale = log_scale + np.log(product)
                product = 1.0
    return log_scale + np.log(product)


@allocating_kernel
def run_downward_pass(graph: FlatFamilies, workspace: BucketWorkspace, n_buckets: int) -> None:
    """Replace each bucket with the posterior marginal of its scope."""
    cells = workspace.cells
    message = workspace.message
    for bucket in range(n_buckets - 1, -1, -1):
        if workspace.parent_buckets[bucket] < 0:
            continue
        n_states = graph.n_states[workspace.nodes[bucket]]
        bucket_start = workspace.starts[bucket]
        message_size = (workspace.starts[bucket + 1] - bucket_start) // n_states
        for message_index in range(message_size):
            message[message_index] = 0.0
        start, size = _align_message(graph, workspace, bucket)
        for cell in range(size):
            message[workspace.factor_indices[cell]] += cells[start + cell]
        for message_index in range(message_size):
            for state in range(n_states):
                cells[bucket_start + message_index * n_states + state] *= message[message_index]
