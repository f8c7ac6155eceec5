"""Counter-based random numbers, so that a row's draws depend only on its seed."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtri
from sklearn.utils import check_random_state

from skmbm._runtime.jit import kernel

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def draw_seed(random_state: Any) -> int:
    """Convert `random_state` to one integer seed."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    return int(check_random_state(random_state).randint(2**31 - 1))


def _mix_bits(state: Any) -> Any:
    """Apply SplitMix64's output function (Steele, Lea and Flood, 2014) to a scalar or array."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


_mix_bits_scalar = kernel(_mix_bits)


def derive_seeds(seeds: np.ndarray, index: int | np.ndarray) -> np.ndarray:
    """Return the seeds of an independent stream; `index` broadcasts against `seeds`."""
    return _mix_bits(_mix_bits(seeds) + np.array(index, np.uint64, ndmin=1) * _SPLITMIX_INCREMENT)


def generate_seeds(n_rows: int, seed: int) -> np.ndarray:
    """Return one seed per row index, for draws that must differ between identical rows."""
    return derive_seeds(np.array([seed], np.uint64), np.arange(n_rows))


def hash_row_seeds(X: np.ndarray, seed: int) -> np.ndarray:
    """Return one seed per row of the standardised matrix `X`, from `seed` and the row's values.

    Values are rounded first, so that a change of units, which alters only the low-order
    bits, gives the same seed.
    """
    rounded = np.rint(np.clip(X, -1e9, 1e9) * 1024 + 0.123)
    integer_values = np.where(np.isnan(X), 2.0**50, rounded).astype(np.int64).view(np.uint64)
    salted = _mix_bits(integer_values + generate_seeds(X.shape[1], seed))
    return _mix_bits(salted.sum(axis=1, dtype=np.uint64))


def draw_uniforms(seeds: np.ndarray, counter: int = 0) -> np.ndarray:
    """Return value number `counter` of each stream in `seeds`, uniform on (0, 1)."""
    return ((derive_seeds(seeds, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


def draw_labels(probabilities: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Draw one index from each row of `probabilities`."""
    cumulative = probabilities.cumsum(axis=1, dtype=np.float64)
    return (cumulative < draw_uniforms(seeds)[:, None] * cumulative[:, -1:]).sum(axis=1)


def draw_from_mixtures(mixtures: Any, seeds: np.ndarray) -> np.ndarray:
    """Draw one value from each row's Gaussian mixture in `mixtures`."""
    weights, means, scales = np.broadcast_arrays(*mixtures)
    component_indices = np.arange(len(seeds)), draw_labels(weights, seeds)
    return means[component_indices] + scales[component_indices] * ndtri(draw_uniforms(seeds, 1))


@kernel
def draw_uniform(seed: np.uint64, counter: int) -> float:
    """Return value number `counter` of the stream `seed`, uniform on (0, 1)."""
    bits = _mix_bits_scalar(seed + np.uint64(counter + 1) * _SPLITMIX_INCREMENT)
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def draw_normal(seed: np.uint64, counter: int) -> float:
    """Return a standard normal value, consuming `counter` and ``counter + 1``."""
    radius = math.sqrt(-2.0 * math.log(draw_uniform(seed, counter)))
    return radius * math.cos(2.0 * math.pi * draw_uniform(seed, counter + 1))


@kernel
def select_weighted_index(weights: np.ndarray, fraction: float) -> int:
    """Return the index at which the cumulative sum of `weights` reaches `fraction` of the total."""
    remaining = 0.0
    for weight in weights:
        remaining += weight
    remaining *= fraction
    selected_index = 0
    for index in range(len(weights)):
        if weights[index] > 0:
            selected_index = index
            remaining -= weights[index]
            if remaining <= 0:
                break
    return selected_index
