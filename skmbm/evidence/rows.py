"""Conversion between duplicate rows of integer states and weighted distinct rows."""

import numpy as np

MAX_REPEATED_CELLS = 10**8


def find_distinct_rows(
    codes: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct row of `codes`, and its duplicates' total weight.

    -1 is a missing value. The order of the result depends only on the states.
    """
    packed = np.ascontiguousarray(codes + 1, np.min_scalar_type(codes.max(initial=0) + 1))
    keys = packed.view(f"V{packed.itemsize * packed.shape[1]}").ravel()
    _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices, np.bincount(inverse_indices, weights).astype(np.float64)


def repeat_rows(rows: np.ndarray, weights: np.ndarray, caller_name: str) -> np.ndarray:
    """Repeat each of `rows` by its integer weight; `caller_name` appears in error messages."""
    if np.any(weights != np.rint(weights)):
        raise ValueError(
            f"{caller_name} expands weights into rows, so sample_weight must be whole numbers."
        )
    if weights.sum() * rows.shape[1] > max(MAX_REPEATED_CELLS, rows.size):
        raise ValueError(
            f"{caller_name} expands weights into rows, and {weights.sum():,.0f} rows exceed its "
            f"limit of {MAX_REPEATED_CELLS:,} cells."
        )
    return np.repeat(rows, weights.astype(np.intp), axis=0)
