"""Matrix products with a batch-independent summation order, which BLAS does not ensure."""

import numpy as np

from skmbm._runtime.jit import compact_kernel, ensure_writable
from skmbm._runtime.simd import LANE_COUNT, allocate_aligned, load, store, zeros


def pad_to_lanes(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` as (rows, blocks, lanes) float32, zero-padded after the last column."""
    result = allocate_aligned((len(matrix), -(-matrix.shape[1] // LANE_COUNT) * LANE_COUNT))
    result[:, : matrix.shape[1]] = matrix
    result[:, matrix.shape[1] :] = 0
    return result.reshape(len(matrix), result.shape[1] // LANE_COUNT, LANE_COUNT)


def rectify_in_place(values: np.ndarray) -> None:
    """Replace negative `values` by 0; NumPy is several times slower with a scalar operand."""
    np.maximum(values, np.zeros(values.shape, values.dtype), out=values)


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return ``left @ right`` in float32."""
    return multiply_padded(left, pad_to_lanes(right))[:, : right.shape[1]]


def multiply_padded(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the (rows, blocks * lanes) product, where `right` is from `pad_to_lanes`."""
    result = allocate_aligned((len(left), *right.shape[1:]))
    _multiply_kernel(
        ensure_writable(np.ascontiguousarray(left, np.float32)), ensure_writable(right), result
    )
    return result.reshape(len(left), right.shape[1] * LANE_COUNT)


@compact_kernel
def _multiply_kernel(left: np.ndarray, right: np.ndarray, result: np.ndarray) -> None:
    last_row = np.uint64(len(left) - 1)
    # Two rows share each load of `right`. The last row may repeat.
    for i in range(np.uint64(0), np.uint64(len(left)), np.uint64(2)):
        j = i + np.uint64(i < last_row)
        for block in range(right.shape[1]):
            sums_i = sums_j = zeros(right)
            for k in range(np.uint64(len(right))):
                factors = load(right, (k, block))
                sums_i += factors * left[i, k]
                sums_j += factors * left[j, k]
            store(result, (i, block), sums_i)
            store(result, (j, block), sums_j)
