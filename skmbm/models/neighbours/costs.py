"""Fitting of each column's neighbour costs by Adam on the leave-one-out error."""

from dataclasses import replace
from functools import partial

import numpy as np

from skmbm._runtime.jit import compact_kernel, ensure_writable, kernel
from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm._runtime.simd import (
    absolute,
    load,
    maximum,
    reduce_sum,
    store,
    zeros,
)
from skmbm.models.categorical import (
    compute_label_frequencies,
    compute_label_offsets,
    encode_label_slots,
)
from skmbm.models.defaults import (
    choose_descent_step_count,
    choose_initial_total_costs,
    choose_neighbour_input_count,
)
from skmbm.models.neighbours.expert import NeighbourExpert
from skmbm.models.neighbours.search import (
    KernelStore,
    QueryWorkspace,
    build_kernel_store,
    compute_neighbour_weights,
)
from skmbm.models.parzen.bandwidth import BANDWIDTH_LIMITS, BandwidthConfig
from skmbm.models.parzen.kernels import build_gaussian_metric
from skmbm.models.parzen.weights import KernelMetric, add_cost_gradient
from skmbm.models.warp import fit_warp
from skmbm.numerics.optimize import Adam
from skmbm.table.layout import Layout

_WARP_STRENGTH = 0.6
_BATCH_SIZE = 32
_LEARNING_RATE = 0.19
_INPUT_STEP_COUNT = 3  # For a predictor's inputs: sufficient to estimate their errors.
_COLUMNS_PER_TASK = 8
_GRADIENT_BLOCK_COUNT = 28.0  # Blocks of kernels that are sampled for the gradient of one query.
_MAX_VISITED_BLOCK_COUNT = 48  # In the descent. More distant blocks hardly change the costs.
_BANDWIDTH_PER_ERROR = 0.25


@compact_kernel
def _accumulate_loss_gradients(
    kernels: KernelStore,
    axes: np.ndarray,
    costs: np.ndarray,
    columns: np.ndarray,
    n_labels: np.ndarray,
    training_rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    batches: np.ndarray,
    workspace: QueryWorkspace,
    n_sampled_blocks: float,
    sampled_blocks: np.ndarray,
    losses: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Add the leave-group-out `losses` of `columns`, and their `gradients` in `costs`.

    `training_rows` holds the warped rows, their values and their groups, and `batches` has
    indices of them for each of `columns`. The loss is Huber's (quadratic up to 3), or
    -log(probability + 0.05) for a label. A few blocks hold most of a query's weight, so its
    gradient is estimated from a sample of at most about `n_sampled_blocks`.
    """
    queries, table, groups = training_rows
    blocks = workspace.block_indices[2]
    weights = workspace.weights
    uniform = 0.5
    for index in range(len(columns)):
        column = columns[index]
        metric = KernelMetric(axes[column], axes[column], costs[index])
        outputs = kernels.outputs[column]
        is_label = n_labels[column] > 0
        for row in batches[index]:
            target = table[row, column]
            if np.isnan(target):
                continue
            compute_neighbour_weights(kernels, metric, column, queries[row], groups[row], workspace)
            sums = zeros(weights)
            sampled_sums = zeros(weights)
            sampled_masses = zeros(weights)
            count = 0
            for i in range(len(blocks)):
                residual = load(outputs, blocks[i]) - target
                value = maximum(1.0 - absolute(residual), 0.0) if is_label else residual
                weight = load(weights, i)
                sums += weight * value
                # A low-discrepancy sequence, whose increment is the golden ratio.
                uniform += 0.618034 - (uniform >= 0.381966)
                rate = n_sampled_blocks * reduce_sum(weight)
                if rate > uniform:
                    weight *= _compute_sampling_weight(rate, uniform)
                    sampled_sums += weight * value
                    sampled_masses += weight
                    store(weights, count, weight)
                    sampled_blocks[count] = blocks[i]
                    count += 1
            mean = np.float64(reduce_sum(sums))
            slope = -1 / (mean + 0.05) if is_label else 2 * min(max(mean, -3.0), 3.0)
            losses[index] += -np.log(mean + 0.05) if is_label else slope * (mean - slope / 4)
            # Centred on the sample's mean, a cost that all kernels share has a gradient of 0.
            sampled_mean = reduce_sum(sampled_sums) / (reduce_sum(sampled_masses) + 1e-30)
            for i in range(count):
                residual = load(outputs, sampled_blocks[i]) - target
                value = maximum(1.0 - absolute(residual), 0.0) if is_label else residual
                store(weights, i, load(weights, i) * (value - sampled_mean) * slope)
            add_cost_gradient(
                gradients[index],
                weights,
                kernels.inputs,
                sampled_blocks[:count],
                metric,
                queries[row],
            )


@kernel
def _compute_sampling_weight(rate: float, uniform: float) -> float:
    """Return the weight of a block that is sampled because its `rate` exceeds `uniform`.

    Its mean over `uniform` is 1. Unlike 1 / `rate` it is continuous in `rate`, so that a rounding
    error, as from a change of units, cannot change the path of the descent.
    """
    if rate < 1:
        return 2 * (rate - uniform) / (rate * rate)
    return 1 + (1 - 2 * uniform) * (2 - rate if rate < 2 else 0.0)


def fit_neighbours(
    table: np.ndarray,
    X_imputed: np.ndarray,
    layout: Layout,
    weights: np.ndarray,
    groups: np.ndarray,
    associations: np.ndarray,
    bandwidth_config: BandwidthConfig,
    seed: int,
    workers: Workers,
    targets: tuple[int, ...] = (),
    relative_errors: np.ndarray | float = 0.5,
) -> NeighbourExpert:
    """Fit each column's costs, or derive them from `bandwidth_config.fixed`.

    Parameters
    ----------
    table, X_imputed : ndarray of shape (rows, columns)
        The standardised rows, and an initial imputation of them.
    layout : Layout
    weights, groups : ndarray of shape (rows,)
        Duplicate rows have the same group id, a float.
    associations : ndarray of shape (columns, columns)
        Absolute correlations, which determine each column's inputs and initial costs.
    bandwidth_config : BandwidthConfig
        Its `scale` is not applied.
    seed : int
    workers : `Workers`
    targets : tuple of int
        If given, only these columns get the full number of gradient steps.
    relative_errors : ndarray of shape (columns,) or float
        The error of `X_imputed` over that of a constant, which scales the initial costs.
    """
    n_columns = table.shape[1]
    has_order = layout.numeric_mask | layout.ordered
    warp = fit_warp(table, _WARP_STRENGTH * has_order)
    ranked_columns = np.argsort(
        -np.where(np.eye(n_columns), -1, associations), axis=1, kind="stable"
    )
    axes = np.ascontiguousarray(ranked_columns[:, : choose_neighbour_input_count(*table.shape)])
    kernels = build_kernel_store(table, X_imputed, warp, weights, groups)
    offsets = compute_label_offsets(layout.n_labels[~layout.numeric_mask])
    slots = encode_label_slots(table[:, ~layout.numeric_mask], offsets)
    settings = bandwidth_config.max_kernels, compute_label_frequencies(slots, offsets, weights)
    if bandwidth_config.fixed is not None:
        fixed_bandwidths = np.clip(bandwidth_config.fixed, *BANDWIDTH_LIMITS)
        costs = build_gaussian_metric(
            np.arange(n_columns), fixed_bandwidths, layout.n_labels
        ).costs[axes]
        return NeighbourExpert(layout, warp, kernels, axes, costs, fixed_bandwidths, *settings)

    relevance = np.take_along_axis(associations, axes, axis=1) + 0.15
    total_costs = choose_initial_total_costs(len(table), n_columns, relative_errors)
    relevance *= total_costs[:, None] / relevance.sum(axis=1, keepdims=True, initial=1e-9)
    terms = np.where(has_order[axes, None], [0.5, 1.0, 0.5], [1.5, 0.0, 0.0])
    costs = (relevance[:, :, None] * terms).astype(np.float32)
    model = NeighbourExpert(layout, warp, kernels, axes, costs, np.ones(n_columns), *settings)
    training_rows = warp.transform(table), np.ascontiguousarray(table), groups
    optimize_task = partial(_optimize_costs, model, training_rows, seed)
    n_steps = choose_descent_step_count(*table.shape)
    n_inputs = min(targets, default=0)
    tasks = [
        (column_slice, _INPUT_STEP_COUNT)
        for column_slice in split_row_blocks(n_inputs, _COLUMNS_PER_TASK)
    ]
    tasks += [
        (slice(n_inputs + column_slice.start, n_inputs + column_slice.stop), n_steps)
        for column_slice in split_row_blocks(n_columns - n_inputs, _COLUMNS_PER_TASK)
    ]
    task_results = workers.map(optimize_task, tasks, "kernel widths")
    costs, errors = (np.concatenate(field) for field in zip(*task_results, strict=True))
    min_bandwidths = layout.rounding_std
    return replace(
        model, costs=costs, bandwidths=np.maximum(_BANDWIDTH_PER_ERROR * errors, min_bandwidths)
    )


def scale_bandwidths(model: NeighbourExpert, scale: float) -> NeighbourExpert:
    """Multiply the bandwidths of `model` by `scale`, within the range of float32 costs.

    The output kernels are never narrowed. They express the error of the neighbours, which grows
    as fewer of them count; narrowed, they would win the gate and the score with worse means.
    """
    scale = float(np.clip(scale, *BANDWIDTH_LIMITS))
    factors = np.array([scale**-2, 1 / scale, scale**-2], np.float32)
    costs = np.minimum(model.costs * factors, np.float32(BANDWIDTH_LIMITS[0] ** -2))
    return replace(model, costs=costs, bandwidths=model.bandwidths * max(scale, 1))


def compute_input_bandwidths(model: NeighbourExpert) -> np.ndarray:
    """Return the (columns, axes) distances at which a cost grows to 1/2, as a Gaussian's does."""
    mismatch, linear, square = np.moveaxis(model.costs.astype(np.float64), 2, 0)
    square = np.where(linear + square > 0, square, mismatch)  # Labels lie one unit apart.
    return 1 / (linear + np.sqrt(linear**2 + 2 * square))


def _optimize_costs(
    model: NeighbourExpert,
    training_rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    seed: int,
    task: tuple[slice, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted costs of the columns in `task`, and the root of their mean loss."""
    column_slice, n_steps = task
    table = training_rows[1]
    columns = np.arange(table.shape[1])[column_slice]
    costs = model.costs[column_slice].copy()
    rng = np.random.default_rng([seed, column_slice.start])
    workspace = QueryWorkspace.from_store(
        model.kernels, model.max_kernels, _MAX_VISITED_BLOCK_COUNT
    )
    observed_indices = (rng.permutation(np.flatnonzero(~np.isnan(table[:, j]))) for j in columns)
    batches = np.stack([np.resize(rows, (n_steps, _BATCH_SIZE)) for rows in observed_indices], 1)
    model_args = ensure_writable((model.kernels, model.axes, costs, columns, model.layout.n_labels))
    training_rows = ensure_writable(training_rows)
    sampled_blocks = workspace.block_indices[2].copy()
    adam = Adam(np.zeros(costs.shape), decays=(0.8, 0.95))
    losses = np.zeros((n_steps, len(columns)))
    for step in range(n_steps):
        gradient = np.zeros(costs.shape)
        _accumulate_loss_gradients(
            *model_args,
            training_rows,
            batches[step],
            workspace,
            _GRADIENT_BLOCK_COUNT,
            sampled_blocks,
            losses[step],
            gradient,
        )
        adam.update(gradient * costs)  # With respect to the log costs.
        # A partly pooled normaliser limits the random drift of the costs of weak inputs.
        pooled = adam.mean_square.sum(axis=(1, 2), keepdims=True) / max(1, costs[0].size)
        learning_rate = _LEARNING_RATE * min(1, 2 * (1 - step / n_steps))
        normaliser = np.sqrt(adam.mean_square + 0.3 * pooled + 1e-30)
        costs *= np.exp(-learning_rate * adam.mean / normaliser)
    return costs, np.sqrt(np.abs(losses[n_steps // 2 :].mean(axis=0)) / _BATCH_SIZE)
