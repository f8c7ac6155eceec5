"""Densities, probabilities and quantiles of one-dimensional Gaussian mixtures.

`weights`, `means` and `scales` have shape (rows, components); points and results have shape
(points, rows). A component is skipped only when it cannot add more than `RELATIVE_TOLERANCE`
times the result, so the tails keep their relative accuracy.
"""

import math

import numpy as np

from skmbm._runtime.jit import compact_kernel

RELATIVE_TOLERANCE = 1e-11
_MAX_Z_SCORE = 7.0  # The normal tail above this z-score is negligible.
MIN_WEIGHT = 1e-250  # Can be divided by any scale without underflow.
_SQRT_HALF = math.sqrt(0.5)
_INV_SQRT_TWO_PI = 1 / math.sqrt(2 * math.pi)
_MAX_STEP_COUNT = 300
_INFINITE_Z_SCORE = 40.0  # A finite substitute for infinity.
_MAX_CENSORING_STEP_COUNT = 16
_CENSORING_TOLERANCE = 1e-5


@compact_kernel
def compute_logpdf(
    weights: np.ndarray, means: np.ndarray, scales: np.ndarray, y: np.ndarray, out: np.ndarray
) -> None:
    """Write the log density at `y` to `out`."""
    for row in range(weights.shape[0]):
        for point in range(y.shape[0]):
            # The density is total * exp(-min_distance), which avoids underflow.
            total = 0.0
            min_distance = math.inf
            for k in range(weights.shape[1]):
                if weights[row, k] < MIN_WEIGHT:
                    continue
                precision = 1 / scales[row, k]
                z_score = (y[point, row] - means[row, k]) * precision
                distance = 0.5 * z_score * z_score
                coefficient = weights[row, k] * precision
                if distance < min_distance:
                    total = total * math.exp(distance - min_distance) + coefficient
                    min_distance = distance
                elif coefficient > RELATIVE_TOLERANCE * total and distance < math.inf:
                    total += coefficient * math.exp(min_distance - distance)
            out[point, row] = math.log(_INV_SQRT_TWO_PI * total) - min_distance


@compact_kernel
def compute_cdf(
    weights: np.ndarray, means: np.ndarray, scales: np.ndarray, y: np.ndarray, out: np.ndarray
) -> None:
    """Write the probability of a value below `y` to `out`."""
    for row in range(weights.shape[0]):
        for point in range(y.shape[0]):
            lower_mass = total_weight = 0.0
            for k in range(weights.shape[1]):
                if weights[row, k] > RELATIVE_TOLERANCE * lower_mass:
                    z_score = (y[point, row] - means[row, k]) / scales[row, k]
                    lower_mass += weights[row, k] * (0.5 * math.erfc(-_SQRT_HALF * z_score))
                    total_weight += weights[row, k]
            out[point, row] = lower_mass / total_weight


@compact_kernel
def compute_quantiles(
    weights: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
    z_scores: np.ndarray,
    out: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Write to `out` the quantiles whose standard normal equivalents are `z_scores`.

    `buffer` has shape (components, 3).
    """
    for row in range(weights.shape[0]):
        for point in range(z_scores.shape[0]):
            z_score = z_scores[point, row]
            if not abs(z_score) < math.inf:
                out[point, row] = z_score
                continue
            # Compute an upper quantile as a lower one of the reflection, to avoid cancellation.
            sign = -1.0 if z_score > 0 else 1.0
            z_score *= sign
            tail_probability = 0.5 * math.erfc(-_SQRT_HALF * z_score)

            # The result is bracketed by the quantiles of the components.
            n_active = 0
            low = math.inf
            high = -math.inf
            x = 0.0
            for k in range(weights.shape[1]):
                if weights[row, k] > RELATIVE_TOLERANCE * tail_probability:
                    buffer[n_active, 0] = weights[row, k]
                    buffer[n_active, 1] = sign * means[row, k]
                    buffer[n_active, 2] = 1 / scales[row, k]
                    n_active += 1
                    component_quantile = sign * means[row, k] + z_score * scales[row, k]
                    low = component_quantile if component_quantile < low else low
                    high = component_quantile if component_quantile > high else high
                    x += weights[row, k] * component_quantile

            # Newton's method on the log probability, with bisection whenever it stalls.
            previous_step = math.inf
            for _ in range(_MAX_STEP_COUNT):
                lower_mass = density = 0.0
                for k in range(n_active):
                    z = (x - buffer[k, 1]) * buffer[k, 2]
                    if z > _MAX_Z_SCORE:
                        lower_mass += buffer[k, 0]
                    elif z > z_score - _MAX_Z_SCORE:
                        lower_mass += buffer[k, 0] * 0.5 * math.erfc(-_SQRT_HALF * z)
                        density += buffer[k, 0] * buffer[k, 2] * math.exp(-0.5 * z * z)
                error = math.log(lower_mass / tail_probability)
                step = -error * lower_mass / (_INV_SQRT_TWO_PI * density)
                if abs(error) < RELATIVE_TOLERANCE:
                    break
                low, high = (x, high) if error < 0 else (low, x)
                if not (low < x + step < high and abs(step) < 0.7 * previous_step):
                    step = 0.5 * (low + high) - x
                if x + step == x:
                    break
                x = x + step
                previous_step = abs(step)
            out[point, row] = sign * x


@compact_kernel
def solve_latent_means(
    weights: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
    bounds: np.ndarray,
    variances: np.ndarray,
) -> None:
    """Shift `means` in place so that censoring at the (2, rows) `bounds` restores them.

    The censored `variances` are also written. Components far from both bounds are skipped.
    """
    for row in range(weights.shape[0]):
        for k in range(weights.shape[1]):
            scale = scales[row, k]
            low = (bounds[0, row] - means[row, k]) / scale
            high = (bounds[1, row] - means[row, k]) / scale
            if weights[row, k] < RELATIVE_TOLERANCE or min(-low, high) > _MAX_Z_SCORE:
                continue
            low = max(low, -_INFINITE_Z_SCORE)
            high = min(high, _INFINITE_Z_SCORE)
            shift = 0.0
            # Newton's method, which cannot overshoot from here.
            for _ in range(_MAX_CENSORING_STEP_COUNT):
                a = low - shift
                b = high - shift
                lower_mass = 0.5 * math.erfc(-_SQRT_HALF * a)
                upper_mass = 0.5 * math.erfc(_SQRT_HALF * b)
                density_a = _INV_SQRT_TWO_PI * math.exp(-0.5 * a * a)
                density_b = _INV_SQRT_TWO_PI * math.exp(-0.5 * b * b)
                interior_mass = max(1 - lower_mass - upper_mass, MIN_WEIGHT)
                error = (
                    low * lower_mass
                    + high * upper_mass
                    + shift * interior_mass
                    + density_a
                    - density_b
                )
                second_moment = (
                    low * low * lower_mass
                    + high * high * upper_mass
                    + (1 + shift * shift) * interior_mass
                )
                second_moment += (low + shift) * density_a - (high + shift) * density_b
                if abs(error) < _CENSORING_TOLERANCE * min(high - low, 1.0):
                    break
                shift -= error / interior_mass
            means[row, k] += shift * scale
            variances[row, k] = max(second_moment - error * error, 0.0) * scale * scale
