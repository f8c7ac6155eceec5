"""Batched sampling of the missing inputs of standardized rows."""

import numpy as np

from skmbm._runtime.parallel import split_row_blocks
from skmbm.models.blanket.model import BlanketModel


def sample_missing_inputs(
    blanket: BlanketModel,
    X: np.ndarray,
    inputs: np.ndarray,
    passthrough_missing_mask: np.ndarray,
    seeds: np.ndarray,
) -> None:
    """Sample the missing values of `X` in place, except in `passthrough_missing_mask`.

    Samples are also conditioned on the target, which preserves its relation to the
    inputs.
    """
    is_incomplete = np.isnan(X[:, inputs[~passthrough_missing_mask[inputs]]]).any(axis=1)
    for row_indices in split_masked_rows(is_incomplete, blanket.batch_size):
        X[row_indices] = np.where(
            passthrough_missing_mask,
            X[row_indices],
            blanket.draw_completions(X[row_indices], seeds[row_indices, None])[:, 0],
        )


def split_masked_rows(row_mask: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Split the indices of `row_mask` into batches of at most `batch_size`."""
    row_indices = np.flatnonzero(row_mask)
    return [row_indices[batch] for batch in split_row_blocks(len(row_indices), batch_size)]
