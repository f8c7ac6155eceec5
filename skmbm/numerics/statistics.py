"""Estimators that several models use: sample sizes, normal scores, mixture weights and ANOVA."""

import numpy as np
from scipy.special import ndtri, softmax

_EM_ITERATION_COUNT = 30


def compute_effective_sample_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size of non-negative `weights`, (Σw)² / Σw²."""
    return float(scale_to_effective_sample_size(weights).sum())


def scale_to_effective_sample_size(weights: np.ndarray) -> np.ndarray:
    """Scale `weights` to sum to their effective sample size.

    Their unit then has no effect, so survey weights in thousands do not override a prior.
    """
    relative = weights / (np.float64(weights.max(initial=0)) or 1.0)
    return relative * relative.sum() / max(relative @ relative, 1)


def convert_counts_to_normal_scores(counts: np.ndarray) -> np.ndarray:
    """Return the standard normal quantiles at the mid-ranks of sorted values with `counts`."""
    return ndtri((counts.cumsum() - counts / 2) / counts.sum())


def compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Return the standard normal quantile at the mid-rank of each of the finite `values`."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return convert_counts_to_normal_scores(counts)[inverse]


def fit_mixture_weights(
    log_densities: np.ndarray, prior_counts: np.ndarray, sample_weight: np.ndarray
) -> np.ndarray:
    """Estimate the weights of fixed components by EM, with `prior_counts` pseudo-rows for each.

    `log_densities` has shape (components, rows).
    """
    densities = softmax(log_densities, axis=0)
    weights = (prior_counts + 1) / (prior_counts + 1).sum()
    for _ in range(_EM_ITERATION_COUNT):
        counts = weights * (densities @ (sample_weight / (weights @ densities + 1e-300)))
        weights = (counts + prior_counts) / (counts + prior_counts).sum()
    return weights


def estimate_variance_ratio(codes: np.ndarray, values: np.ndarray) -> float:
    """Estimate the variance of `values` between `codes` over that within them, by one-way ANOVA."""
    counts = np.bincount(codes)
    group_count = np.count_nonzero(counts)
    row_count = len(codes)
    if group_count < 2 or row_count < group_count + 3:
        return 0.0
    values = values - values.mean()
    between = (np.bincount(codes, values) ** 2 / np.maximum(counts, 1)).sum()
    within = max(values @ values - between, 1e-6 * between, 1e-300) / (row_count - group_count)
    group_size = (row_count - counts @ counts / row_count) / (group_count - 1)
    return max(between / (group_count - 1) / within - 1, 0) / group_size
