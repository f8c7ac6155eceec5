"""Detection of duplicate rows, which must be held out together.

A duplicate may be rounded, cast to float32, jittered or have other missing values. The
distance between rows is the Chebyshev distance, in standard deviations. Without duplicates,
a row's neighbour count keeps growing with the radius. Duplicates produce a plateau.
"""

import numpy as np

from skmbm._runtime.jit import kernel
from skmbm._runtime.parallel import split_row_batches
from skmbm._runtime.random import hash_row_seeds
from skmbm.table.text import MAX_LOW_CARDINALITY

_PROBE_ROW_COUNT = 128  # Rows whose neighbours are counted.
_RADII = 0.25 * 0.7 ** np.arange(36)  # Down to the precision of float32.
_MAX_PLATEAU_GROWTH = 0.15  # Maximum relative increase of the count when the radius doubles.
# Fewer pairs occur at random; more duplicates are a cluster.
_MIN_PAIR_COUNT = 4
MAX_DUPLICATE_COUNT = 12
_MAX_RARE_VALUE_FRACTION = 0.002  # Of the rows, in addition to `MAX_DUPLICATE_COUNT`.
_SORT_COLUMN_COUNT = 3  # Several, because a row may be missing a value in one.
# Rows compared on each side in a sort order.
_WINDOW_FRACTION = 0.03
_WINDOW_SIZE_BOUNDS = (10, 100)
_MAX_COLUMN_COUNT = 32  # Sufficient to distinguish near rows.
_MAX_ROW_COUNT = 200_000  # In a larger table, only exact duplicates are detected.
# The radius for query rows, which may have been rounded. It cannot be estimated from a plateau,
# since a row's result must not depend on its batch.
_QUERY_RADIUS = 0.01


def find_duplicate_groups(X: np.ndarray) -> np.ndarray:
    """Return the index of each row's first duplicate in `X`, invariant to column units.

    Missing values are NaN. In a table of few discrete patterns, equal rows are independent
    observations.
    """
    first_indices = _find_exact_duplicates(X)
    group_ids = np.arange(len(X))
    distinct_indices = np.flatnonzero(first_indices == group_ids)
    if len(distinct_indices) <= 1 or _has_few_patterns(X, len(distinct_indices)):
        return group_ids
    if len(distinct_indices) <= _MAX_ROW_COUNT:
        group_ids[distinct_indices] = distinct_indices[_find_near_duplicates(X[distinct_indices])]
    return group_ids[first_indices]


def find_float_duplicate_groups(rows: np.ndarray) -> np.ndarray:
    """Return `find_duplicate_groups(rows)` as floats, the dtype that kernels compare."""
    return find_duplicate_groups(rows).astype(np.float64)


def find_equal_rows(rows: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Return the index of the first row of `X` equal to each of `rows` (NaN included), or -1."""
    keys = hash_row_seeds(rows, 0)
    stored_keys = hash_row_seeds(X, 0)
    order = np.argsort(stored_keys, kind="stable")
    match_indices = order[np.minimum(stored_keys[order].searchsorted(keys), len(order) - 1)]
    return np.where(stored_keys[match_indices] == keys, match_indices, -1)


def match_training_rows(rows: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Return the index of a duplicate in `X` of each of `rows`, or -1. Both are standardised."""
    match_indices = find_equal_rows(rows, X)
    unmatched_indices = np.flatnonzero(match_indices < 0)
    X = np.require(X, requirements=["C", "W"])
    for batch in split_row_batches(len(unmatched_indices), len(X)):
        batch_indices = unmatched_indices[batch]
        batch_matches = match_indices[batch_indices]
        _match_near_rows(rows[batch_indices], X, batch_matches)
        match_indices[batch_indices] = batch_matches
    return match_indices


def has_few_patterns(rows: np.ndarray) -> bool:
    """Return whether `rows` repeat a few discrete patterns."""
    return _has_few_patterns(rows, len(np.unique(_find_exact_duplicates(rows))))


def _has_few_patterns(rows: np.ndarray, n_distinct: int) -> bool:
    return 4 * n_distinct < len(rows) and all(
        len(np.unique(column)) <= MAX_LOW_CARDINALITY for column in rows.T
    )


def _find_exact_duplicates(X: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(X), np.uint64)
    for column in X.T:  # A hash needs far less memory than sorting whole rows.
        keys += np.where(np.isnan(column), np.inf, column + 0.0).astype(np.float64).view(np.uint64)
        keys *= np.uint64(0xBF58476D1CE4E5B9)
        keys ^= keys >> np.uint64(29)
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[groups]


def _find_near_duplicates(X: np.ndarray) -> np.ndarray:
    """Return the index of the first near duplicate of each of the distinct rows `X`."""
    first_indices = np.arange(len(X))
    standardized, is_rare_value = _standardize_varied_columns(X)
    if (is_rare_value.sum(axis=1) < 2).all():
        return first_indices
    sort_orders = np.argsort(standardized[:, :_SORT_COLUMN_COUNT], axis=0, kind="stable").T.copy()
    radius = _find_plateau_radius(standardized, is_rare_value, sort_orders)
    if not radius:
        return first_indices
    window = _choose_window_size(len(X))
    for order in sort_orders:
        # Contiguous neighbours are faster to compare.
        arguments = standardized[order], is_rare_value[order], order
        for block in split_row_batches(len(X), window):
            _link_near_rows(*arguments, block.start, block.stop, window, radius, first_indices)
    return first_indices[first_indices]


def _standardize_varied_columns(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the most varied columns of `X`, standardised, and a mask of their rare values."""
    sorted_sample = np.sort(X[:: len(X) // 2000 + 1], axis=0)
    distinct_counts = (sorted_sample[1:] > sorted_sample[:-1]).sum(axis=0)
    column_indices = np.argsort(-distinct_counts, kind="stable")[:_MAX_COLUMN_COUNT]
    standardized = np.zeros((len(X), len(column_indices)))
    is_rare_value = np.zeros((len(X), len(column_indices)), bool)
    max_rare_count = MAX_DUPLICATE_COUNT + _MAX_RARE_VALUE_FRACTION * len(X)
    for column_index, values in enumerate(X.T[column_indices]):
        observed_mask = ~np.isnan(values)
        unique_values, ranks, counts = np.unique(
            values[observed_mask], return_inverse=True, return_counts=True
        )
        if len(unique_values) > 1:
            values = (values - unique_values[0]) / (unique_values[-1] - unique_values[0])
            standardized[:, column_index] = values / values[observed_mask].std()
            is_rare_value[observed_mask, column_index] = counts[ranks] <= max_rare_count
            # In a small table, the values of a low-cardinality column would otherwise count as
            # rare.
            is_rare_value[:, column_index] &= len(unique_values) > MAX_DUPLICATE_COUNT
    return standardized, is_rare_value


def _find_plateau_radius(
    standardized: np.ndarray, is_rare_value: np.ndarray, sort_orders: np.ndarray
) -> float:
    """Return the largest radius at which the neighbour count has a plateau, or 0."""
    probe_indices = np.unique(
        np.linspace(0, len(standardized) - 1, _PROBE_ROW_COUNT).astype(np.intp)
    )
    window = _choose_window_size(len(standardized))
    offsets = np.delete(np.arange(-window, window + 1), window)
    neighbour_indices = np.hstack(
        [o.take(o.argsort()[probe_indices, None] + offsets, mode="wrap") for o in sort_orders]
    )
    distances = np.empty(neighbour_indices.shape)
    max_radius = 2.1 * _RADII[0]
    _compute_pair_distances(
        standardized, is_rare_value, probe_indices, neighbour_indices, max_radius, distances
    )
    is_near = distances <= max_radius
    _, unique_pair_indices = np.unique(
        (neighbour_indices * len(standardized) + probe_indices[:, None])[is_near], return_index=True
    )
    distances = np.sort(distances[is_near][unique_pair_indices])
    counts, double_radius_counts = (distances.searchsorted(k * _RADII, "right") for k in (1, 2))
    is_plateau = (counts >= _MIN_PAIR_COUNT) & (counts <= MAX_DUPLICATE_COUNT * len(probe_indices))
    is_plateau &= double_radius_counts <= (1 + _MAX_PLATEAU_GROWTH) * counts
    return float(1.5 * _RADII[is_plateau.argmax()]) if is_plateau.any() else 0.0


def _choose_window_size(row_count: int) -> int:
    return int(np.clip(_WINDOW_FRACTION * row_count, *_WINDOW_SIZE_BOUNDS))


@kernel
def _compare_rows(
    rows: np.ndarray, row: int, other_rows: np.ndarray, other_row: int, radius: float
) -> tuple[float, int]:
    """Return two rows' distance and number of jointly observed cells; (inf, 0) past `radius`."""
    distance = 0.0
    n_jointly_observed = 0
    for j in range(rows.shape[1]):
        difference = abs(rows[row, j] - other_rows[other_row, j])
        if difference > distance:
            distance = difference
            if distance > radius:
                break
        n_jointly_observed += difference >= 0
    return (np.inf, 0) if distance > radius else (distance, n_jointly_observed)


@kernel
def _match_near_rows(rows: np.ndarray, X: np.ndarray, out: np.ndarray) -> None:
    """Write to `out` the near row of `X` that observes the most cells of each row, if over half."""
    for row in range(len(rows)):
        n_observed = _compare_rows(rows, row, rows, row, _QUERY_RADIUS)[1]
        max_match_count = max(n_observed // 2, 1)
        for candidate in range(len(X)):
            match_count = _compare_rows(rows, row, X, candidate, _QUERY_RADIUS)[1]
            if match_count > max_match_count:
                max_match_count = match_count
                out[row] = candidate


@kernel
def _compute_pair_distance(
    standardized: np.ndarray, is_rare_value: np.ndarray, row: int, other_row: int, radius: float
) -> float:
    """Return two rows' distance, or infinity if over `radius` or with too few rare values."""
    distance, n_jointly_observed = _compare_rows(standardized, row, standardized, other_row, radius)
    n_rare = 0
    if 2 * n_jointly_observed > standardized.shape[1] and row != other_row:
        for j in range(standardized.shape[1]):
            if not np.isnan(standardized[row, j] - standardized[other_row, j]):
                n_rare += is_rare_value[row, j] or is_rare_value[other_row, j]
    return distance if n_rare >= 2 else np.inf


@kernel
def _compute_pair_distances(
    standardized: np.ndarray,
    is_rare_value: np.ndarray,
    row_indices: np.ndarray,
    neighbour_indices: np.ndarray,
    radius: float,
    out: np.ndarray,
) -> None:
    """Write the distance of each of `row_indices` from each of its neighbours to `out`."""
    for i in range(len(row_indices)):
        for k in range(neighbour_indices.shape[1]):
            out[i, k] = _compute_pair_distance(
                standardized, is_rare_value, row_indices[i], neighbour_indices[i, k], radius
            )


@kernel
def _link_near_rows(
    sorted_rows: np.ndarray,
    is_rare_value: np.ndarray,
    order: np.ndarray,
    start: int,
    stop: int,
    window: int,
    radius: float,
    first_indices: np.ndarray,
) -> None:
    """Lower `first_indices` for the near pairs of a row in `start:stop` and the next `window`."""
    for row in range(start, stop):
        other_row = row
        for _ in range(window):
            other_row = other_row + 1 if other_row + 1 < len(order) else 0
            if _compute_pair_distance(sorted_rows, is_rare_value, row, other_row, radius) <= radius:
                first, second = order[row], order[other_row]
                first_indices[first] = min(first_indices[first], second)
                first_indices[second] = min(first_indices[second], first)
