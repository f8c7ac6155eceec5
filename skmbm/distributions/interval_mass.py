"""The probability of an interval under normal distributions, accurate far into the tails."""

import math

import numpy as np

from skmbm._runtime.jit import kernel
from skmbm.distributions.kernels import MIN_WEIGHT

_SQRT_HALF = math.sqrt(0.5)
_INV_SQRT_TWO_PI = 1 / math.sqrt(2 * math.pi)
_MAX_SERIES_SLOPE = 0.1  # Change of the log density over an interval; the error is then < 1e-7.
_MAX_ERFC_Z_SCORE = 30.0  # The tail underflows at 38.
# A tail above this z-score is below 1e-15, so it cannot change a total above this minimum.
_NEGLIGIBLE_Z_SCORE = 8.0
_MIN_TOTAL = 1e-6


@kernel
def compute_log_masses(
    weights: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each mixture's log probability of the (points, rows) intervals to `out`.

    `weights`, `means` and `scales` have shape (rows, components).
    """
    for row in range(weights.shape[0]):
        for point in range(lower.shape[0]):
            # The probability is total * exp(-min_distance), which avoids underflow.
            total = 0.0
            min_distance = math.inf
            for k in range(weights.shape[1]):
                if weights[row, k] < MIN_WEIGHT:
                    continue
                near = (lower[point, row] - means[row, k]) / scales[row, k]
                far = (upper[point, row] - means[row, k]) / scales[row, k]
                width = (upper[point, row] - lower[point, row]) / scales[row, k]
                if near + far < 0:
                    near, far = -far, -near
                center = near + 0.5 * width
                if width * max(far, 1.0) < _MAX_SERIES_SLOPE:
                    distance = 0.5 * center * center
                    mass = _INV_SQRT_TWO_PI * width * (1 + width**2 * (center**2 - 1) / 24)
                elif near > _MAX_ERFC_Z_SCORE:
                    distance = 0.5 * near * near
                    far_tail = math.exp(-width * center) / (far + 1 / far)
                    mass = _INV_SQRT_TWO_PI * (1 / (near + 1 / near) - far_tail)
                elif near > _NEGLIGIBLE_Z_SCORE and min_distance == 0 and total > _MIN_TOTAL:
                    continue
                else:
                    distance = 0.0
                    mass = 0.5 * (math.erfc(_SQRT_HALF * near) - math.erfc(_SQRT_HALF * far))
                if distance < min_distance:
                    total = total * math.exp(distance - min_distance) + weights[row, k] * mass
                    min_distance = distance
                elif distance < math.inf:
                    total += weights[row, k] * mass * math.exp(min_distance - distance)
            out[point, row] = math.log(total) - min_distance
