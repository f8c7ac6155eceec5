"""Mixing diagnostics, from traces of shape (rows, chains, sweeps).

The chains of one row have the same target distribution. Rows are pooled by adding their
variances, so high-variance rows, which include the slowly mixing ones, count most.
"""

import numpy as np
from scipy import special

_MIN_AUTOCORRELATION = 0.25
_STANDARD_ERROR_MARGIN = 4.0


def compute_split_r_hat(traces: np.ndarray) -> float:
    """Return the R-hat of the chains' halves, which also detects a trend."""
    return compute_r_hat(_split_chains(traces))


def compute_r_hat(traces: np.ndarray) -> float:
    """Return the ratio of pooled to within-chain standard deviation; 1 when mixed."""
    within_variance, pooled_variance = _compute_variances(traces)
    return float(np.sqrt((pooled_variance + 1e-12) / (within_variance + 1e-12)))


def compute_mixing_p_value(traces: np.ndarray, n_states: int) -> float:
    """Return an F-test's p-value for equal means, given `n_states` distinct states per chain."""
    n_chains = traces.shape[1]
    ratio = compute_between_variance(traces) / (_compute_variances(traces)[0] + 1e-12)
    # Halving the statistic allows for the autocorrelation of the states.
    return float(special.fdtrc(n_chains - 1, n_chains * (n_states - 1), ratio * n_states / 2))


def compute_between_variance(traces: np.ndarray) -> float:
    """Return the variance of the chains' means."""
    return float(traces.mean(axis=2).var(axis=1, ddof=1).mean())


def compute_autocorrelations(traces: np.ndarray) -> np.ndarray:
    """Return variogram autocorrelations at lags 0, 1, ...; unmixed chains increase them."""
    halves = _split_chains(traces)
    lags = range(1, halves.shape[2])
    variogram = [np.mean((halves[..., lag:] - halves[..., :-lag]) ** 2) for lag in lags]
    variance = _compute_variances(halves)[1]
    if variance < 1e-12:  # Chains that are all constant at one value count as mixed.
        return np.r_[1.0, np.zeros(len(variogram))]
    return 1 - np.array([0, *variogram]) / (2 * variance)


def compute_effective_sample_size(traces: np.ndarray) -> float:
    """Return the effective sample size of one row's chains, by Geyer's positive pairs."""
    correlations = compute_autocorrelations(traces)
    pairs = correlations[: len(correlations) // 2 * 2].reshape(-1, 2).sum(axis=1)
    autocorrelation_time = 2 * np.minimum.accumulate(np.maximum(pairs, 0)).sum() - 1
    return float(traces[0].size / max(autocorrelation_time, 1))


def estimate_second_eigenvalue(traces: np.ndarray) -> float:
    """Estimate the second eigenvalue of one sweep's transition matrix.

    The autocorrelation at lag k is a weighted mean of the k-th powers of the eigenvalues. So the
    first is at most the eigenvalue, and the ratio of the next to it comes closer, if more noisily.
    """
    lag_one, lag_two = compute_autocorrelations(traces)[1:3]
    return float(
        np.clip(
            max(lag_one, lag_two / lag_one) if lag_one > _MIN_AUTOCORRELATION else lag_one, 0, 1
        )
    )


def compute_moment_differences(first_run: np.ndarray, second_run: np.ndarray) -> np.ndarray:
    """Compare two runs of one row's paired chains, each of shape (chains, sweeps, cells).

    Returns, for each cell, the largest difference in its mean or in its product with any
    cell, in standard deviations, minus `_STANDARD_ERROR_MARGIN` Monte Carlo errors.
    """
    runs = np.array([first_run, second_run])
    scores = (runs - runs.mean(axis=(0, 1, 2))) / (runs.std(axis=(0, 1, 2)) + 1e-12)
    factors = np.concatenate([scores, np.ones((*scores.shape[:3], 1))], axis=3)
    differences = np.subtract(*(scores.swapaxes(2, 3) @ factors)) / first_run.shape[1]
    standard_errors = differences.std(axis=0, ddof=1) / np.sqrt(len(differences))
    return np.maximum(
        np.abs(differences.mean(axis=0)) - _STANDARD_ERROR_MARGIN * standard_errors, 0
    ).max(axis=1)


def _split_chains(traces: np.ndarray) -> np.ndarray:
    half_length = traces.shape[2] // 2
    return np.concatenate([traces[..., :half_length], traces[..., -half_length:]], axis=1)


def _compute_variances(traces: np.ndarray) -> tuple[float, float]:
    """Return the within-chain variance, and the pooled estimate of the target's variance."""
    between_variance = compute_between_variance(traces)
    return traces.var(axis=2, ddof=1).mean(), traces.var(axis=2).mean() + between_variance
