"""E and M steps for columns that are multinomial within each component.

The labels of all columns are stacked along one axis: column ``j`` has the slots
``offsets[j]:offsets[j + 1]``. Tables have shape (slots, components).
"""

import numpy as np


def compute_label_offsets(n_labels: np.ndarray) -> np.ndarray:
    """Return the first slot of each column of `n_labels`, then the total slot count."""
    return np.concatenate([[0], np.cumsum(n_labels)]).astype(np.int64)


def encode_label_slots(codes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Convert label `codes` (NaN if missing) to slots (-1 if missing)."""
    return np.ascontiguousarray(np.where(np.isnan(codes), -1, codes + offsets[:-1]), np.int32)


def compute_label_frequencies(
    slots: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return each slot's frequency in the (rows, columns) `slots`, with half a pseudo-row."""
    weights = np.ones(len(slots)) if weights is None else weights
    rows, columns = np.nonzero(slots >= 0)
    counts = np.bincount(slots[rows, columns], weights[rows], offsets[-1])
    return normalize_label_counts(counts + weights.min() / 2, offsets)


def normalize_label_counts(counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Normalise `counts`, pseudo-counts included, within each column and component."""
    column_sums = np.add.reduceat(counts, offsets[:-1], axis=0)
    return counts / np.repeat(column_sums, np.diff(offsets), axis=0)
