"""The basis of piecewise linear functions."""

import numpy as np


def build_linear_spline_basis(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray | float = np.inf
) -> np.ndarray:
    """Return ramps that are 0 below `starts`, have slope 1, and are constant above `stops`.

    The ramps form a new last axis of `values`. With the default `stops` they are hinge functions.
    With `knots[:-1]` and `knots[1:]`, their coefficients are the slopes between the knots.
    """
    return np.clip(values[..., None], starts, stops) - starts
