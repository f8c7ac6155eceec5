"""Sampling from univariate densities by evaluating them on a grid."""

from collections.abc import Callable

import numpy as np

_N_GRID_STEPS = 48
_MAX_GRID_COUNT = 4
_NEGLIGIBLE_LOG_WEIGHT = -10.0  # Relative to the density's maximum.


def sample_on_grid(
    compute_log_density: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    stop: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw from one density on each interval [`start`, `stop`], as a step function.

    `compute_log_density` takes (steps, intervals) points. While a density covers under a third of
    its grid, the next grid spans only its support.
    """
    for _ in range(_MAX_GRID_COUNT):
        origin = start
        width = (stop - start) / _N_GRID_STEPS
        log_weights = compute_log_density(
            origin + width * (np.arange(_N_GRID_STEPS)[:, None] + 0.5)
        )
        log_weights -= log_weights.max(axis=0)
        in_support = log_weights > _NEGLIGIBLE_LOG_WEIGHT
        start = start + width * np.maximum(in_support.argmax(axis=0) - 1, 0)
        stop = stop - width * np.maximum(in_support[::-1].argmax(axis=0) - 1, 0)
        if (stop - start >= width * _N_GRID_STEPS / 3).all():
            break
    cumulative = np.exp(log_weights).cumsum(axis=0)
    steps = (cumulative < rng.random(len(start)) * cumulative[-1]).sum(axis=0)
    return origin + width * (steps + rng.random(len(start)))
