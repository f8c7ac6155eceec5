"""Parzen conditionals of all columns over one shared kernel store, for point accuracy.

Unlike Eq. 7, a kernel's cost also has a mismatch and a linear term (see `parzen.weights`),
which suit columns with repeated values. A query's missing inputs are marginalised by
omitting their costs.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from skmbm._runtime.jit import compact_kernel, ensure_writable, kernel
from skmbm._runtime.parallel import split_row_blocks
from skmbm._runtime.simd import LANE_COUNT, absolute, load, maximum, reduce_sum, zeros
from skmbm.distributions import MAX_MERGED_COMPONENT_COUNT, GaussianMixtures
from skmbm.distributions.merging import merge_row_components
from skmbm.models.base import Expert, TrainingRows
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.moments import Moments, build_column_mask
from skmbm.models.neighbours.search import (
    NO_GROUP,
    KernelStore,
    QueryWorkspace,
    compute_neighbour_weights,
)
from skmbm.models.parzen.weights import KernelMetric, to_simd_layout
from skmbm.models.warp import Warp
from skmbm.table.layout import Layout

_LABEL_SMOOTHING_WEIGHT = 0.002  # Weight of the marginal label frequencies in each prediction.
_MAX_CELLS_PER_CALL = 2**28  # Queries times kernel values; bounds the Ctrl-C latency.
# Kernels with less are omitted from a merged distribution. Mean calibration amplifies distant ones.
_MIN_MERGED_WEIGHT = 1e-15


@compact_kernel
def _compute_moments(
    kernels: KernelStore,
    axes: np.ndarray,
    costs: np.ndarray,
    min_bandwidths: np.ndarray,
    n_labels: np.ndarray,
    queries: np.ndarray,
    groups: np.ndarray,
    query_mask: np.ndarray,
    workspace: QueryWorkspace,
    moments: Moments,
    components: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Write the `moments` of the cells in `query_mask`, without the kernels in a query's group.

    If the zeroed `components`, of shape (rows, 3, components), is not empty, it receives the
    weights, means and scales of the queried cell. They are merged if `buffer`, of shape (3,
    visited kernels), is not empty.
    """
    means, variances, probabilities, starts = moments
    blocks = workspace.block_indices[2]
    weights = workspace.weights
    for column in range(queries.shape[1]):
        metric = KernelMetric(axes[column], axes[column], costs[column])
        outputs = kernels.outputs[column]
        for row in range(len(queries)):
            if not query_mask[row, column]:
                continue
            compute_neighbour_weights(kernels, metric, column, queries[row], groups[row], workspace)
            if n_labels[column]:
                cell_probabilities = probabilities[starts[row, column] :][: n_labels[column]]
                _sum_label_weights(weights, outputs, blocks, cell_probabilities)
                continue
            sums = zeros(weights)
            squares = zeros(weights)
            squared_weights = zeros(weights)
            for i in range(len(blocks)):
                weight = load(weights, i)
                output = load(outputs, blocks[i])
                sums += weight * output
                squares += weight * output * output
                squared_weights += weight * weight
            mean = np.float64(reduce_sum(sums))
            bandwidth = min_bandwidths[column] * math.sqrt(1 + 6 * reduce_sum(squared_weights))
            variance = reduce_sum(squares) - mean * mean
            means[row, column] = mean
            variances[row, column] = max(variance, 0.0) + bandwidth * bandwidth
            if not len(components):
                continue
            is_merged = buffer.shape[1] > 0
            out = buffer if is_merged else components[row]
            count = 0
            for i in range(len(blocks)):
                for lane in range(LANE_COUNT):  # Branch-free, since the branch is unpredictable.
                    index = np.uint64(count)
                    out[0, index] = weights[i, lane]
                    out[1, index] = outputs[blocks[i], lane]
                    out[2, index] = bandwidth
                    count += (weights[i, lane] > _MIN_MERGED_WEIGHT) | (not is_merged)
            if is_merged:
                merge_row_components(out[0, :count], out[1], out[2], weights.size, components[row])


@kernel
def _sum_label_weights(
    weights: np.ndarray, labels: np.ndarray, blocks: np.ndarray, probabilities: np.ndarray
) -> None:
    """Add the `weights` of `blocks` to the `probabilities` of their `labels`."""
    if len(probabilities) <= LANE_COUNT:  # One vector pass per label beats one scalar pass.
        for label in range(len(probabilities)):
            sums = zeros(weights)
            for i in range(len(blocks)):
                is_label = maximum(1.0 - absolute(load(labels, blocks[i]) - label), 0.0)
                sums += load(weights, i) * is_label
            probabilities[label] += reduce_sum(sums)
    else:
        for i in range(len(blocks)):
            for lane in range(LANE_COUNT):
                probabilities[np.uint32(labels[blocks[i], lane])] += weights[i, lane]


@dataclass(frozen=True)
class NeighbourExpert(Expert):
    """Kernel-weighted averages and label frequencies of the training rows.

    Attributes
    ----------
    layout : Layout
    warp : Warp
    kernels : KernelStore
    axes : ndarray of shape (columns, axes)
        Each column's inputs.
    costs : ndarray of shape (columns, axes, 3)
    bandwidths : ndarray of shape (columns,)
        Of the output kernels, for many neighbours. They increase as weight concentrates.
    max_kernels : int
    frequencies : ndarray of shape (slots,)
    """

    layout: Layout
    warp: Warp
    kernels: KernelStore
    axes: np.ndarray
    costs: np.ndarray
    bandwidths: np.ndarray
    max_kernels: int
    frequencies: np.ndarray

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing cells in `query_mask`, given the observed `rows`."""
        return self._compute_local_moments(rows, query_mask)[0]

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return leave-one-out moments of the numeric `query_mask` cells of `training_rows`."""
        rows, group_ids, _ = training_rows
        return self._compute_local_moments(rows, query_mask, group_ids)[0]

    def compute_local_means(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        training_indices: np.ndarray,
        query_mask: np.ndarray,
    ) -> np.ndarray:
        """Average the training `values` over the neighbours of each numeric `query_mask` cell."""
        order = self.kernels.row_indices
        groups = np.full(len(values) + 1, NO_GROUP)
        groups[order] = self.kernels.groups.ravel()[: len(order)]
        kernels = self.kernels._replace(outputs=to_simd_layout(values[order]))
        return (
            replace(self, kernels=kernels)
            ._compute_local_moments(rows, query_mask, groups[training_indices])[0]
            .means
        )

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column_index`, which must be missing in all `rows`."""
        query_mask = build_column_mask(rows, column_index)
        if self.layout.n_labels[column_index]:
            return self.predict_moments(rows, query_mask).get_probabilities(
                self.layout, column_index
            )
        components = self._compute_local_moments(rows, query_mask, return_components=True)[1]
        return GaussianMixtures(*components.swapaxes(0, 1))

    def _split_batches(self, workspace: QueryWorkspace, query_mask: np.ndarray) -> list[slice]:
        row_cost = (
            workspace.weights.size
            * (self.axes.shape[1] + 8)
            * query_mask.sum(axis=1).max(initial=1)
        )
        return split_row_blocks(len(query_mask), _MAX_CELLS_PER_CALL // row_cost + 1)

    def _compute_local_moments(
        self,
        rows: np.ndarray,
        query_mask: np.ndarray,
        groups: np.ndarray | None = None,
        return_components: bool = False,
    ) -> tuple[Moments, np.ndarray]:
        """Return the moments and, if `return_components`, the (rows, 3, components) mixtures."""
        model_args = ensure_writable(
            (self.kernels, self.axes, self.costs, self.bandwidths, self.layout.n_labels)
        )
        queries = self.warp.transform(rows)
        groups = np.full(len(rows), NO_GROUP) if groups is None else groups
        workspace = QueryWorkspace.from_store(self.kernels, self.max_kernels)
        query_mask = np.ascontiguousarray(query_mask)
        moments = Moments.from_query_mask(query_mask, self.layout)
        n_visited = workspace.weights.size
        n_components = min(n_visited, MAX_MERGED_COMPONENT_COUNT)
        components = np.zeros((len(rows) * return_components, 3, n_components))
        buffer = np.empty((3, n_visited * (n_components < n_visited)))
        for batch in self._split_batches(workspace, query_mask):
            query_args = queries[batch], groups[batch], query_mask[batch]
            out = moments.take_rows(batch), components[batch]
            _compute_moments(*model_args, *query_args, workspace, *out, buffer)
        if len(probabilities := moments.probabilities):
            frequencies = self.frequencies[moments.get_label_slots(self.layout)]
            probabilities += _LABEL_SMOOTHING_WEIGHT * (frequencies - probabilities)
        return moments, components
