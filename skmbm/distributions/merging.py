"""Kernels that reduce a Gaussian mixture to one component for each bin of its means."""

import math

import numpy as np

from skmbm._runtime.jit import compact_kernel, kernel
from skmbm.distributions.kernels import MIN_WEIGHT

_MIN_RELATIVE_WEIGHT = 1e-4  # Of the mean weight, for a component to extend the range of the bins.


@compact_kernel
def merge_components(
    weights: np.ndarray, means: np.ndarray, scales: np.ndarray, merged: np.ndarray
) -> None:
    """Pool (rows, components) mixtures into the zeroed (rows, 3, bins) `merged`."""
    for row in range(len(weights)):
        merge_row_components(weights[row], means[row], scales[row], weights.shape[1], merged[row])


@kernel
def merge_row_components(
    weights: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
    n_components: int,
    merged: np.ndarray,
) -> None:
    """Write the weights, means and scales of one mixture's bins to the zeroed (3, bins) `merged`.

    `n_components` also counts the components that were omitted for their negligible weight.
    """
    n_bins = merged.shape[1]
    low = math.inf
    high = -math.inf
    min_scale = math.inf
    for k in range(len(weights)):
        if weights[k] * n_components > _MIN_RELATIVE_WEIGHT:
            low = means[k] if means[k] < low else low
            high = means[k] if means[k] > high else high
            min_scale = scales[k] if scales[k] < min_scale else min_scale
    bin_width = max(min_scale / 3, (high - low) / (n_bins - 3))
    for k in range(len(weights)):
        offset = means[k] - low
        index = np.uint32(min(max(offset / bin_width + 1, 0.0), n_bins - 1.0))
        merged[0, index] += weights[k]
        merged[1, index] += weights[k] * offset
        merged[2, index] += weights[k] * (offset * offset + scales[k] * scales[k])
    for i in range(n_bins):
        offset = 0.0
        scale = min_scale / 2
        if merged[0, i] > MIN_WEIGHT:
            offset = merged[1, i] / merged[0, i]
            variance = merged[2, i] / merged[0, i] - offset * offset
            scale = math.sqrt(max(variance, scale * scale))
        merged[1, i] = low + offset
        merged[2, i] = scale
