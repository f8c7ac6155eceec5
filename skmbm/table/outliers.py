"""Outliers from entry errors: isolated extreme values that would distort the fit.

A large value is not an outlier if it is repeated, if the tail of its column could have
produced it, or if its row is also extreme in another column.
"""

import numpy as np

from skmbm.table.profile import ColumnProfile

_MAX_OUTLIERS_PER_TAIL = 3  # More values than this form a subpopulation.
# In ranges of the other values. A value nearer than the minimum is never an outlier; one further
# than the maximum is an outlier however heavy the tail.
_MIN_DISTANCE_THRESHOLD = 10.0
_MAX_DISTANCE_THRESHOLD = 300.0
_TAIL_NEG_LOG_P_VALUE = 12.0  # A Pareto tail exceeds the threshold with probability exp(-12).
_TAIL_VALUE_COUNT = 30
_MIN_EXTREME_Z_SCORE = 5.0  # Standard deviations from the mean of the other rows.
_MIN_CORRELATION = 0.3  # Correlation at which one column can explain a value of another.


def find_outliers(
    X: np.ndarray, categorical_mask: np.ndarray, column_index: int, profile: ColumnProfile
) -> np.ndarray:
    """Return the outliers in the numeric column `column_index` of `X`, which has `profile`."""
    values = np.repeat(profile.values, profile.counts)
    tail_candidates = _find_isolated_maxima(values), -_find_isolated_maxima(-values[::-1])
    outliers = [
        candidates
        for candidates in tail_candidates
        if len(candidates)
        and not _is_explained_by_other_column(X, categorical_mask, column_index, candidates)
    ]
    return np.concatenate([np.empty(0), *outliers])


def mask_outliers(X: np.ndarray, outliers: tuple[tuple[int, float], ...]) -> np.ndarray:
    """Return a float64 copy of `X` with NaN for each `(column_index, value)` in `outliers`."""
    X = np.array(X, np.float64)
    for column_index, outlier in outliers:
        X[X[:, column_index] == outlier, column_index] = np.nan
    return X


def _find_isolated_maxima(values: np.ndarray) -> np.ndarray:
    """Return the largest few of the sorted `values`, if they are isolated from the others."""
    max_count = min(_MAX_OUTLIERS_PER_TAIL, (len(values) - 1) // 4)
    if max_count < 1:
        return values[:0]
    # Halves cannot overflow.
    low, high, maximum = values[[max_count, -max_count - 1, -1]] / 2
    if (maximum - high) / _MIN_DISTANCE_THRESHOLD <= high - low:
        return values[:0]
    for count in range(max_count, 0, -1):
        candidates = values[-count:]
        other_values = values[max_count:-count] / 2
        if (np.diff(candidates) == 0).any() or other_values[-2] == other_values[0]:
            continue
        threshold = (
            _MAX_DISTANCE_THRESHOLD if count > 1 else _compute_distance_threshold(other_values)
        )
        if (candidates[0] / 2 - other_values[-1]) / threshold > other_values[-1] - other_values[0]:
            return candidates
    return values[:0]


def _compute_distance_threshold(values: np.ndarray) -> float:
    """Return how many ranges past the sorted `values` their tail extends, by Hill's index."""
    tail = values[-min(_TAIL_VALUE_COUNT, len(values) // 2) - 1 :] - values[0]
    log_tail = np.log(tail[tail > 0])
    log_threshold = _TAIL_NEG_LOG_P_VALUE * (log_tail[1:] - log_tail[0]).mean()
    return max(
        _MIN_DISTANCE_THRESHOLD, float(np.exp(min(log_threshold, np.log(_MAX_DISTANCE_THRESHOLD))))
    )


def _is_explained_by_other_column(
    X: np.ndarray, categorical_mask: np.ndarray, column_index: int, candidates: np.ndarray
) -> bool:
    """Return whether the rows with the values `candidates` are extreme in another column."""
    column_values = X[:, column_index]
    candidate_mask = np.isin(column_values, candidates)
    for j in np.delete(np.arange(X.shape[1]), column_index):
        reference_mask = ~candidate_mask & ~np.isnan(column_values) & ~np.isnan(X[:, j])
        candidate_row_values = X[candidate_mask, j]
        other_values = X[reference_mask, j]
        if len(other_values) < 3 or np.isnan(candidate_row_values).any():
            continue
        if categorical_mask[j]:
            if _have_same_rare_label(candidate_row_values, other_values):
                return True
        elif _are_extreme_in_related_column(
            candidate_row_values, other_values, column_values[reference_mask]
        ):
            return True
    return False


def _have_same_rare_label(candidate_row_values: np.ndarray, other_values: np.ndarray) -> bool:
    counts = np.bincount(other_values.astype(np.intp))
    # Uninformative if many rows have rare labels.
    n_rare_rows = counts[counts <= len(candidate_row_values)].sum()
    n_same_label = np.sum(other_values == candidate_row_values[0])
    is_rare = n_same_label <= len(candidate_row_values) and 100 * n_rare_rows <= len(other_values)
    return bool(is_rare and np.ptp(candidate_row_values) == 0)


def _are_extreme_in_related_column(
    candidate_row_values: np.ndarray, other_values: np.ndarray, column_values: np.ndarray
) -> bool:
    with np.errstate(all="ignore"):
        if (
            np.abs(candidate_row_values - other_values.mean()).min()
            <= _MIN_EXTREME_Z_SCORE * other_values.std()
        ):
            return False
        return bool(
            np.ptp(other_values) == 0
            or abs(np.corrcoef(other_values, column_values)[0, 1]) > _MIN_CORRELATION
        )
