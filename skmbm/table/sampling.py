"""Weighted row sampling of a large table that retains rare values at their true proportion."""

import numpy as np

# Minimum fraction of the sample allocated to a label, or to the observed values of a column.
_MIN_SAMPLE_FRACTION = 0.01
# Maximum fraction allocated to all labels together, in addition to the ordinary rows.
_MAX_TOTAL_LABEL_FRACTION = 0.5
_EXTREME_Z_SCORE = 4.0  # Above this z-score, the inclusion probability grows with its square.


def sample_rows(
    X: np.ndarray,
    n_labels: np.ndarray,
    n_rows: int,
    seed: int,
    weights: np.ndarray | None = None,
    *,
    keep_all_labels: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Select up to `n_rows` rows by priority sampling (Duffield, Lund and Thorup, 2007).

    A row with a rare label, a value in a rarely observed column or an extreme number has
    a higher inclusion probability and a lower weight. Sampling is idempotent.

    Parameters
    ----------
    X : ndarray of shape (rows, columns)
        Numbers and label codes, with NaN for missing values.
    n_labels : ndarray of shape (columns,)
        0 for a numeric column.
    n_rows, seed : int
    weights : ndarray of shape (rows,), optional
        Rows of weight 0 are excluded.
    keep_all_labels : bool
        Whether to keep a row of each label and the minimum and maximum of each numeric
        column, even if that takes more than `n_rows`.

    Returns
    -------
    row_indices : ndarray
        In increasing order.
    weights : ndarray
        The number of rows that each represents. Their sum equals that of `weights`.
    """
    weights = np.ones(len(X)) if weights is None else weights
    nonzero_row_indices = np.flatnonzero(weights)
    if len(nonzero_row_indices) <= n_rows:
        return nonzero_row_indices, weights[nonzero_row_indices]
    if len(nonzero_row_indices) < len(X):
        X = X[nonzero_row_indices]
        weights = weights[nonzero_row_indices]
    sizes, required_row_indices = _compute_sampling_sizes(X, n_labels)
    sizes = np.maximum(sizes, weights / weights.mean())
    if keep_all_labels:
        sizes[required_row_indices] = np.inf
        n_rows = max(n_rows, 2 * len(required_row_indices))
    if len(nonzero_row_indices) <= n_rows:
        return nonzero_row_indices, weights
    priorities = sizes / (1 - np.random.default_rng(seed).random(len(X)))
    order = np.argpartition(-priorities, n_rows)
    sampled_indices = np.sort(order[:n_rows])
    threshold = priorities[order[n_rows]]
    adjusted_weights = weights[sampled_indices] * np.maximum(1, threshold / sizes[sampled_indices])
    adjusted_weights *= weights.sum() / adjusted_weights.sum()
    return nonzero_row_indices[sampled_indices], adjusted_weights


def _compute_sampling_sizes(X: np.ndarray, n_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's relative inclusion probability, and the rows for `keep_all_labels`."""
    sizes = np.ones(len(X))
    required_row_indices = [np.empty(0, np.intp)]
    min_rows_per_label = len(X) * min(
        _MIN_SAMPLE_FRACTION, _MAX_TOTAL_LABEL_FRACTION / max(n_labels.sum(), 1)
    )
    for column, is_label in zip(X.T, n_labels, strict=True):
        column = np.ascontiguousarray(column)
        row_indices = np.flatnonzero(~np.isnan(column))
        if not len(row_indices):
            continue
        if is_label:
            codes = column[row_indices].astype(np.intp)
            counts = np.bincount(codes)
            first_row_indices = np.empty(len(counts), np.intp)
            first_row_indices[codes[::-1]] = row_indices[::-1]
            rarity = min_rows_per_label / counts[codes]
            required_row_indices.append(first_row_indices[counts > 0])
        else:
            values = column[row_indices]
            values /= np.abs(values).max() or 1.0  # Prevents overflow in the squares.
            rarity = (values - values.mean()) ** 2 / (_EXTREME_Z_SCORE**2 * values.var() or 1.0)
            required_row_indices.append(row_indices[[values.argmin(), values.argmax()]])
        rarity = np.maximum(rarity, _MIN_SAMPLE_FRACTION * len(X) / len(row_indices))
        sizes[row_indices] = np.maximum(sizes[row_indices], rarity)
    return sizes, np.unique(np.concatenate(required_row_indices))
