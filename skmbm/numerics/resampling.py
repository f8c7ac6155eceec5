"""Normalization of log weights, and systematic resampling. Weights lie along the last axis."""

import numpy as np


def normalize_log_weights(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return weights that sum to 1, and the log-sum-exp of `log_weights`.

    Where all weights are zero, the result is uniform and the log-sum-exp is -inf.
    """
    max_log_weight = log_weights.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        weights = np.exp(np.where(max_log_weight > -np.inf, log_weights - max_log_weight, 0.0))
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / totals, (max_log_weight + np.log(totals))[..., 0]


def compute_log_mean_exp(log_weights: np.ndarray) -> np.ndarray:
    """Return the log of the mean of exp(`log_weights`)."""
    return normalize_log_weights(log_weights)[1] - np.log(log_weights.shape[-1])


def count_systematic_samples(
    weights: np.ndarray, size: int, offsets: np.ndarray | float
) -> np.ndarray:
    """Return how often a systematic sample of `size` draws selects each of `weights`.

    Each count is its expectation rounded up or down, and is unbiased if `offsets`, one for each
    vector of weights, are uniform on (0, 1).
    """
    cumulative = weights.cumsum(axis=-1)
    cumulative_counts = np.floor(cumulative / cumulative[..., -1:] * size + offsets)
    return np.diff(np.minimum(cumulative_counts, size).astype(np.intp), axis=-1, prepend=0)


def sample_ancestors(log_weights: np.ndarray, size: int, offsets: np.ndarray | float) -> np.ndarray:
    """Return the `size` sorted indices that `count_systematic_samples` selects by `log_weights`."""
    counts = count_systematic_samples(normalize_log_weights(log_weights)[0], size, offsets)
    flat_indices = np.arange(counts.size).repeat(counts.ravel())
    return flat_indices.reshape(*counts.shape[:-1], size) % counts.shape[-1]
