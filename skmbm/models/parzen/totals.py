"""Calibration of a Parzen conditional's mean, so that a skewed column keeps its total.

Rows with extreme values tend to lie apart from the others, so their kernels get less than their
share of the weight of new rows. Each kernel that exceeds its leave-one-out prediction is moved
by one common fraction of the excess, at which those predictions sum to the observed total. The
other kernels stay on their values, so zeros remain zeros and a precise relation is unchanged.
"""

from dataclasses import replace

import numpy as np

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.parallel import split_row_batches
from skmbm._runtime.simd import copy_aligned, to_lanes
from skmbm.models.parzen.conditional import ParzenConditional
from skmbm.models.parzen.kernels import build_gaussian_metric, take_axes
from skmbm.models.parzen.weights import (
    KernelMetric,
    build_simd_log_weights,
    initialize_scores,
    normalize_scores,
    subtract_costs,
)
from skmbm.table.duplicates import find_float_duplicate_groups
from skmbm.table.profile import ColumnProfile

_DECIMAL_COUNT = 5  # Restores the ties that float32 kernels lose under a trend.
_MAX_EXCESS_FRACTION = 1.0  # Binds if hardly any row has a neighbour with an extreme value.


def calibrate_total(
    conditional: ParzenConditional, lower_bound: float = -np.inf
) -> ParzenConditional:
    """Return `conditional`, calibrated if its column is skewed.

    The caller clips the means at the standardized `lower_bound`.
    """
    kernels = conditional.kernels
    if conditional.n_labels or kernels.n_kernels < 3:
        return conditional
    rows = np.column_stack([kernels.get_layer(i) for i in range(len(kernels.columns))])
    rows = rows.astype(np.float64)
    weights = np.ones(len(rows)) if kernels.weights is None else kernels.weights
    trend = np.zeros(len(rows)) if conditional.slopes is None else rows[:, :-1] @ conditional.slopes
    log_std = conditional.log_std
    # Each row's value is ``offsets + factors * outputs``, and likewise its prediction.
    if log_std:
        outputs = np.exp(log_std * rows[:, -1])
        factors = np.exp(log_std * trend)
        offsets = np.zeros(len(rows))
        values = factors * outputs * conditional.lognormal_mean_factor
        lower_bound = 0.0
    else:
        outputs = rows[:, -1]
        factors = np.ones(len(rows))
        offsets = trend
        values = offsets + outputs
    values = values.round(_DECIMAL_COUNT)
    profile = ColumnProfile.from_cells(values, weights)
    if not profile.is_skewed:
        return conditional

    groups = find_float_duplicate_groups(rows)
    loo_means, loo_centers, log_masses, influences = _predict_loo(
        conditional, rows, groups, outputs, weights * factors
    )
    predictions = offsets + factors * (
        conditional.combine_exponential_means(loo_means, loo_centers, log_masses)
        if log_std
        else loo_means
    )
    residuals = weights * (values - np.maximum(predictions, lower_bound))
    direction = np.sign(profile.skewness)
    # Whether an extreme row has a close neighbour is chance, so shrink the deficit by that noise.
    noise_variance = np.sum(np.minimum(direction * residuals, 0) ** 2)
    deficit = residuals.sum() ** 3 / (residuals.sum() ** 2 + noise_variance or 1.0)
    excess = direction * np.maximum(direction * (outputs - loo_means), 0)
    # A point mass, such as a cap, is a recorded value that its kernels must stay on.
    excess[np.isin(values, profile.values[profile.is_point_mass])] = 0
    gain = influences @ excess * conditional.lognormal_mean_factor
    if not gain or not np.isfinite(deficit / gain):
        return conditional
    outputs = outputs + excess * np.clip(
        deficit / gain, -_MAX_EXCESS_FRACTION, _MAX_EXCESS_FRACTION
    )
    kernel_values = copy_aligned(kernels.values)
    kernel_values[-1].reshape(-1)[: len(rows)] = np.log(outputs) / log_std if log_std else outputs
    return replace(conditional, kernels=replace(kernels, values=kernel_values))


def _predict_loo(
    conditional: ParzenConditional,
    rows: np.ndarray,
    groups: np.ndarray,
    outputs: np.ndarray,
    row_weights: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the rows' means of `outputs` and of the last layer, and their log masses.

    The last result is each kernel's weight, summed over the rows with `row_weights`.
    """
    kernels = conditional.kernels
    metric = build_gaussian_metric(np.arange(rows.shape[1]), kernels.bandwidths, kernels.n_labels)
    log_weights = build_simd_log_weights(len(rows), kernels.weights)
    blocks = np.arange(len(log_weights), dtype=np.uint32)
    store = kernels.values, log_weights, to_lanes(groups), blocks, take_axes(metric, slice(-1))
    means = np.empty((len(rows), 2))
    log_masses = np.empty(len(rows))
    influences = np.zeros(len(rows))
    for batch in split_row_batches(len(rows), len(rows)):
        lanes = np.empty((len(rows[batch]), *log_weights.shape), np.float32)
        _fill_loo_weights(*store, rows[batch], groups[batch], lanes, log_masses[batch])
        weights = lanes.reshape(len(lanes), -1)[:, : len(rows)].astype(np.float64)
        means[batch] = weights @ np.column_stack([outputs, rows[:, -1]])
        influences += row_weights[batch] @ weights
    return *means.T, log_masses, influences


@compact_kernel
def _fill_loo_weights(
    values: np.ndarray,
    log_weights: np.ndarray,
    groups: np.ndarray,
    blocks: np.ndarray,
    metric: KernelMetric,
    queries: np.ndarray,
    query_groups: np.ndarray,
    weights: np.ndarray,
    log_masses: np.ndarray,
) -> None:
    for row in range(len(queries)):
        initialize_scores(weights[row], log_weights, groups, blocks, query_groups[row])
        subtract_costs(weights[row], values, blocks, metric, queries[row])
        log_masses[row] = normalize_scores(weights[row], weights[row], len(blocks))
