"""Kernels centred on stored rows: the joint density of Eq. 6."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from skmbm._runtime.jit import compact_kernel, ensure_writable, kernel
from skmbm._runtime.parallel import split_row_batches
from skmbm._runtime.random import draw_normal, draw_uniform, select_weighted_index
from skmbm._runtime.simd import (
    LANE_COUNT,
    copy_aligned,
    load,
    reduce_sum,
    store,
    zeros,
)
from skmbm.models.parzen.weights import (
    MISMATCH,
    SQUARE,
    KernelMetric,
    build_simd_log_weights,
    normalize_scores,
    subtract_costs,
)

_MAX_SHIFT_BANDWIDTH = 3.0  # A larger bandwidth only serves to disable its column.
MIN_TRUNCATED_MASS = 1e-14  # Fraction of a kernel's mass within its column's bounds.


def build_gaussian_metric(
    columns: np.ndarray, bandwidths: np.ndarray, n_labels: np.ndarray
) -> KernelMetric:
    """Return the metric of Gaussian kernels of `bandwidths`; distinct labels have distance 1."""
    costs = np.zeros((len(columns), 3), np.float32)
    costs[np.arange(len(columns)), np.where(n_labels > 0, MISMATCH, SQUARE)] = 0.5 / bandwidths**2
    return KernelMetric(np.array(columns, np.int64), np.arange(len(columns), dtype=np.int64), costs)


def take_axes(metric: KernelMetric, axes: slice) -> KernelMetric:
    """Return `metric` restricted to the slice `axes`."""
    return KernelMetric(metric.columns[axes], metric.layers[axes], metric.costs[axes])


def compute_log_normalizers(bandwidths: np.ndarray, n_labels: np.ndarray) -> np.ndarray:
    """Return the log of each axis's normalising constant."""
    mismatch_mass = np.maximum(n_labels - 1, 0) * np.exp(-0.5 / bandwidths**2)
    return np.where(n_labels > 0, np.log1p(mismatch_mass), np.log(bandwidths * np.sqrt(2 * np.pi)))


def compute_uniform_fraction(bandwidth: np.ndarray, n_labels: np.ndarray | int) -> np.ndarray:
    """Return the fraction of a label kernel's mass that is uniform over all `n_labels`."""
    mismatch_weight = np.exp(-0.5 / bandwidth**2)
    return n_labels * mismatch_weight / (1 + (n_labels - 1) * mismatch_weight)


@compact_kernel
def _compute_kernel_weights(
    values: np.ndarray,
    log_weights: np.ndarray,
    metrics: tuple[KernelMetric, KernelMetric],
    states: np.ndarray,
    seeds: np.ndarray,
    blocks: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    summary: np.ndarray,
) -> None:
    """Write the fields of `KernelWeightSummary`, in order, to each row of `summary`.

    `weights` retains every row's weights if it has one entry per row; otherwise it is a buffer.
    """
    input_metric, output_metric = metrics
    for row in range(len(states)):
        row_weights = weights[min(row, len(weights) - 1)]
        for block in blocks:
            store(scores, block, load(log_weights, block))
        subtract_costs(scores, values, blocks, input_metric, states[row])
        summary[row, 0] = normalize_scores(scores, row_weights, len(blocks))
        mean = zeros(values)
        second_moment = zeros(values)
        for block in blocks:
            value = load(values, (len(values) - 1, block))
            mean += load(row_weights, block) * value
            second_moment += load(row_weights, block) * value * value
        summary[row, 1] = reduce_sum(mean)
        summary[row, 2] = max(reduce_sum(second_moment) - summary[row, 1] ** 2, 0.0)
        if len(seeds):
            summary[row, 3] = _select_kernel(row_weights, draw_uniform(seeds[row], 0))
            summary[row, 4] = draw_normal(seeds[row], 1)
        if len(output_metric.columns):
            subtract_costs(scores, values, blocks, output_metric, states[row])
            summary[row, 5] = normalize_scores(scores, scores, len(blocks))


@kernel
def _select_kernel(weights: np.ndarray, fraction: float) -> int:
    """Return the index at which the cumulative sum of the normalized `weights` is `fraction`."""
    selected_block = 0
    remaining = fraction
    block_fraction = fraction
    for block in range(len(weights)):
        mass = reduce_sum(load(weights, block))
        if mass > 0:
            selected_block = block
            block_fraction = remaining / mass
            remaining -= mass
            if remaining <= 0:
                break
    lane = select_weighted_index(weights[selected_block], block_fraction)
    return selected_block * LANE_COUNT + lane


class KernelWeightSummary(NamedTuple):
    """Per-row statistics of the kernel weights, conditioned on a subset of the layers."""

    log_masses: np.ndarray  # log sum of the weights before normalisation
    means: np.ndarray  # of the last layer
    variances: np.ndarray  # of the last layer
    kernel_indices: np.ndarray  # sampled by weight, if `seeds` was given
    noise: np.ndarray  # standard normal, if `seeds` was given
    log_joint_masses: np.ndarray  # over all layers, if `joint`
    weights: np.ndarray  # (rows, kernels), if `return_weights`


@dataclass(frozen=True)
class ParzenKernels:
    """Stored rows with one bandwidth per layer.

    Attributes
    ----------
    values : ndarray of shape (layers, blocks, lanes)
    n_kernels : int
    columns : ndarray of shape (layers,)
        The column of the table that each layer holds.
    bandwidths, n_labels : ndarray of shape (layers,)
    weights : ndarray of shape (kernels,) or None
        Kernel weights with mean 1. None means uniform weights.
    """

    values: np.ndarray
    n_kernels: int
    columns: np.ndarray
    bandwidths: np.ndarray
    n_labels: np.ndarray
    weights: np.ndarray | None = None

    def get_layer(self, index: int) -> np.ndarray:
        """Return each kernel's value in layer `index`."""
        return self.values[index].reshape(-1)[: self.n_kernels]

    def compute_weights(
        self,
        states: np.ndarray,
        n_axes: int,
        seeds: np.ndarray | None = None,
        return_weights: bool = False,
        joint: bool = False,
    ) -> KernelWeightSummary:
        """Weight the kernels by their first `n_axes` layers and, if `joint`, also by the rest."""
        metric, log_weights, values = ensure_writable(self._simd_arrays)
        metrics = (
            take_axes(metric, slice(n_axes)),
            take_axes(metric, slice(n_axes, None if joint else 0)),
        )
        blocks = np.arange(len(log_weights), dtype=np.uint32)
        scores = np.empty_like(log_weights)
        weights = np.empty(
            (len(states) if return_weights else 1, len(blocks), LANE_COUNT), np.float32
        )
        summary = np.empty((len(states), 6))
        seeds = np.empty(0, np.uint64) if seeds is None else seeds
        for rows in split_row_batches(len(states), self.n_kernels):
            out = weights[rows] if return_weights else weights
            query_args = states[rows], seeds[rows]
            _compute_kernel_weights(
                values, log_weights, metrics, *query_args, blocks, scores, out, summary[rows]
            )
        kernel_weights = weights.reshape(len(weights), log_weights.size)[:, : self.n_kernels]
        return KernelWeightSummary._make([*summary.T, kernel_weights])

    @cached_property
    def _simd_arrays(self) -> tuple[KernelMetric, np.ndarray, np.ndarray]:
        metric = build_gaussian_metric(self.columns, self.bandwidths, self.n_labels)
        return metric, build_simd_log_weights(self.n_kernels, self.weights), self.values

    def compute_log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log density (Eq. 6) of the observed cells of `states`."""
        observed_mask = ~np.isnan(states.take(self.columns, axis=1))  # C order fixes the sum order.
        log_normalizers = (
            observed_mask * compute_log_normalizers(self.bandwidths, self.n_labels)
        ).sum(axis=1)
        return (
            self.compute_weights(states, len(self.columns)).log_masses
            - log_normalizers
            - np.log(self.n_kernels)
        )

    def sample_centers(
        self, n_rows: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample `n_rows` from Eq. 6; return labels or centres, and standard normal noise."""
        probabilities = None if self.weights is None else self.weights / self.weights.sum()
        kernel_indices = rng.choice(self.n_kernels, n_rows, p=probabilities)
        centers = self.values.reshape(len(self.values), -1)[:, kernel_indices].T
        noise = rng.standard_normal(centers.shape)
        n_labels = np.maximum(self.n_labels, 1)
        is_uniform = rng.random(centers.shape) < compute_uniform_fraction(self.bandwidths, n_labels)
        labels = np.where(is_uniform, rng.integers(n_labels, size=centers.shape), centers)
        return np.where(self.n_labels > 0, labels, centers), noise

    def correct_lognormal_means(self, log_stds: np.ndarray) -> ParzenKernels:
        """Shift log-scale kernels down so that each lognormal mean equals its row's value.

        `log_stds` holds the standard deviation of each log-scale layer, and 0 for the others.
        """
        shifts = log_stds * np.minimum(self.bandwidths, _MAX_SHIFT_BANDWIDTH) ** 2 / 2
        return replace(self, values=copy_aligned(self.values - shifts[:, None, None]))

    def compute_truncated_log_density(self, states: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return the log density with each kernel truncated to the (2, layers) `bounds`.

        An additional layer renormalises each kernel, by a cost that applies only where the
        bounded cell is observed.
        """
        bounded_layers = np.flatnonzero(np.isfinite(bounds).any(axis=0))
        if not len(bounded_layers):
            return self.compute_log_density(states)
        centers = self.values[bounded_layers].astype(float)
        bandwidths = self.bandwidths[bounded_layers, None, None]
        lower, upper = (
            ndtr((bound[bounded_layers, None, None] - centers) / bandwidths) for bound in bounds
        )
        costs = np.log(np.maximum(upper - lower, MIN_TRUNCATED_MASS))
        min_costs = costs.min(axis=(1, 2))
        cost_layers = np.sqrt(2 * (costs - min_costs[:, None, None]))
        truncated_kernels = ParzenKernels(
            copy_aligned(np.concatenate([self.values, cost_layers])),
            self.n_kernels,
            np.r_[self.columns, states.shape[1] + np.arange(len(bounded_layers))],
            np.r_[self.bandwidths, np.ones(len(bounded_layers))],
            np.r_[self.n_labels, np.zeros(len(bounded_layers), np.int64)],
            self.weights,
        )
        observed_mask = ~np.isnan(states.take(self.columns[bounded_layers], axis=1))
        extended_states = np.ascontiguousarray(
            np.hstack([states, np.where(observed_mask, 0.0, np.nan)])
        )
        corrections = (observed_mask * (np.log(2 * np.pi) / 2 - min_costs)).sum(axis=1)
        return truncated_kernels.compute_log_density(extended_states) + corrections
