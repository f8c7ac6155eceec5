"""BFGS for the log posterior of an exponential tilt, whose likelihood the caller evaluates."""

import math

import numpy as np

from skmbm._runtime.jit import compact_kernel


@compact_kernel
def update_direction(
    vectors: np.ndarray,
    new_gradient: np.ndarray,
    new_direction: np.ndarray,
    updates: np.ndarray,
    damping: float,
) -> float:
    """Take a step, update the inverse Hessian, and return the gain that the next step predicts.

    Parameters
    ----------
    vectors : ndarray of shape (4, size)
        The point, the step from it, the gradient there, and that gradient times the inverse
        Hessian. They are replaced by those of the new point.
    new_gradient, new_direction : ndarray of shape (size,)
        The gradient after the step, and its product with the initial inverse Hessian.
    updates : ndarray of shape (steps, 2, size)
        Each pair (a, b) adds ab' + ba' to the initial inverse Hessian. The last pair is written.
    damping : float
        The next step is divided by ``1 + damping * sqrt(gain)``.
    """
    last = len(updates) - 1
    for k in range(last):
        first = 0.0
        second = 0.0
        for i in range(len(new_gradient)):
            first += updates[k, 0, i] * new_gradient[i]
            second += updates[k, 1, i] * new_gradient[i]
        for i in range(len(new_gradient)):
            new_direction[i] += second * updates[k, 0, i] + first * updates[k, 1, i]
    # s is the step, g the new gradient, y its decrease, and H the previous inverse Hessian.
    curvature = 0.0  # s'y
    variance = 0.0  # y'Hy
    slope = 0.0  # s'g
    covariance = 0.0  # y'Hg
    gain = 0.0  # g'Hg / 2
    for i in range(len(new_gradient)):
        step = vectors[1, i]
        gradient = new_gradient[i]
        gradient_change = vectors[2, i] - gradient
        direction_change = vectors[3, i] - new_direction[i]
        curvature += step * gradient_change
        variance += gradient_change * direction_change
        slope += step * gradient
        covariance += direction_change * gradient
        gain += new_direction[i] * gradient / 2
    inverse_curvature = 1 / curvature if curvature > 1e-6 else 0.0
    step_factor = (1 + variance * inverse_curvature) / 2
    projection = (step_factor * slope - covariance) * inverse_curvature
    gain += projection * slope
    length = 1 / (1 + damping * math.sqrt(abs(gain)))
    for i in range(len(new_gradient)):
        step = vectors[1, i]
        update = (step_factor * step - vectors[3, i] + new_direction[i]) * inverse_curvature
        direction = new_direction[i] + projection * step + slope * update
        updates[last, 0, i] = step
        updates[last, 1, i] = update
        vectors[0, i] += step
        vectors[1, i] = length * direction
        vectors[2, i] = new_gradient[i]
        vectors[3, i] = direction
    return gain
