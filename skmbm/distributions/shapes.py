"""Broadcasting of a distribution's arguments against its rows."""

import math

import numpy as np

Size = int | tuple[int, ...] | None


def broadcast_shape(shape: Size, n_rows: int) -> tuple[int, ...]:
    """Broadcast `shape` against `n_rows`, which is the length of the result's last axis."""
    try:
        return np.broadcast_shapes(() if shape is None else shape, (n_rows,))
    except ValueError:
        raise ValueError(
            f"Shape {shape} does not broadcast against {n_rows} rows: the last axis must "
            f"have length {n_rows} or 1. For n values in every row, use shape (n, 1)."
        ) from None


def reshape_to_points(values: np.ndarray, n_rows: int) -> np.ndarray:
    """Reshape to (points, rows). With one row, the last axis of `values` may be any length."""
    return values.reshape(values.size if n_rows == 1 else math.prod(values.shape[:-1]), n_rows)


def sample_indices(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Map (points, rows) `uniforms` to column indices of `weights`, by bisecting the CDF."""
    cumulative = weights.cumsum(axis=1)
    rows = np.arange(len(weights))
    targets = uniforms * cumulative[:, -1]
    low = np.zeros(uniforms.shape, int)
    high = np.full(uniforms.shape, weights.shape[1] - 1)
    for _ in range((weights.shape[1] - 1).bit_length()):
        middle = (low + high) // 2
        is_above = cumulative[rows, middle] <= targets
        low = np.where(is_above, middle + 1, low)
        high = np.where(is_above, high, middle)
    return high
