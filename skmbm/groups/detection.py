"""Detection of a grouping column that was not passed as `groups`."""

import re
from collections.abc import Sequence

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.groups.dependence_tests import compute_centered_ranks
from skmbm.groups.panel_index import MIN_GROUP_COUNT
from skmbm.table import Column

_MIN_CATEGORY_COUNT = 20  # With fewer categories, fixed effects are as good.
_MAX_GROUP_FRACTION = 0.25  # Of all rows. A more frequent value is a zero or a default.
_MIN_ADJACENT_VARIANCE_RATIO = 0.6  # Adjacent groups of an id differ like any two groups.
_MIN_CORRELATION = 0.1
_MIN_Z_SCORE = 5.0
# Heaped measurements resemble groups, but more weakly.
_MIN_TREND_CORRELATION = 0.55
_MIN_MEASUREMENT_CORRELATION = 0.5
_MAX_CANDIDATE_COUNT = 6
_MAX_COLUMN_COUNT = 20
_MAX_ROW_COUNT = 5000
# With a few values, only its name distinguishes a clinic from a treatment arm.
_GROUP_NAME_PATTERN = re.compile(
    r"(study\W?_?)?(clinic|cent(er|re)|site|hospital|practice|ward|school|cluster|village|"
    r"subject|patient|participant|household)(\W?_?(id|no|nr|num|number|code|name))?",
    re.IGNORECASE,
)
_MIN_NAMED_GROUP_COUNT = 3


def warn_undeclared_groups(matrix: np.ndarray, columns: Sequence[Column]) -> None:
    """Warn if a categorical or integer column gives another a clear intraclass correlation."""
    column_order = np.argsort(~np.isnan(matrix).any(axis=0), kind="stable").tolist()
    informative_columns = [
        j
        for j in column_order
        if not (
            columns[j].passthrough
            or columns[j].is_identifier
            or _is_row_id(matrix[:, j], columns[j])
        )
    ]
    detections = []
    for key, rows, groups in _find_candidate_columns(matrix, columns):
        other_columns = [j for j in informative_columns[:_MAX_COLUMN_COUNT] if j != key]
        is_named = _has_group_name(columns[key])
        min_correlation = _MIN_CORRELATION
        if not columns[key].labels and _resembles_measurement(
            matrix[np.ix_(rows, other_columns)], groups
        ):
            # An id can be assigned in the order of a measurement, so it needs further evidence.
            if not (is_named or _has_designed_layout(groups)):
                continue
            min_correlation = _MIN_MEASUREMENT_CORRELATION
        min_group_count = _MIN_NAMED_GROUP_COUNT if is_named else MIN_GROUP_COUNT
        for other in other_columns:
            correlation, score = compute_intraclass_correlation(
                matrix[rows, other], groups, min_group_count
            )
            if correlation > min_correlation and score > _MIN_Z_SCORE:
                detections.append((key, other, correlation))
    if detections:
        # Group-constant columns also resemble groups, but the id explains the most variance.
        keys, _, correlations = zip(*detections, strict=True)
        key = int(np.bincount(keys, correlations).argmax())
        correlation, other = max((r, j) for k, j, r in detections if k == key)
        name = columns[key].name
        warn_caller(
            f"Column {name!r} looks like a group: rows with equal values have an intraclass "
            f"correlation of {correlation:.2f} in {columns[other].name!r}. These imputations do "
            f"not model it as one, which can bias a multilevel analysis. Fit with groups={name!r}."
        )


def compute_intraclass_correlation(
    values: np.ndarray, groups: np.ndarray, min_group_count: int = MIN_GROUP_COUNT
) -> tuple[float, float]:
    """Return the intraclass correlation of the ranks of `values`, and its z-score against 0.

    It is estimated from differences between `groups` with adjacent codes, so a measurement
    with a smooth effect, such as age, is not detected as a group.
    """
    observed_mask = ~np.isnan(values)
    ranks = compute_centered_ranks(values[observed_mask])
    groups = groups[observed_mask]
    counts = np.bincount(groups)
    means = np.bincount(groups, ranks)[counts > 0] / counts[counts > 0]
    counts = counts[counts > 0]
    total_variance = ranks @ ranks / max(len(ranks), 1)
    residual_dof = len(ranks) - len(counts)
    if len(counts) < min_group_count or residual_dof < MIN_GROUP_COUNT or total_variance == 0:
        return 0.0, 0.0
    within_variance = max(ranks @ ranks - counts @ means**2, 0) / residual_dof
    sampling_factors = (1 / counts[1:] + 1 / counts[:-1]) / 2
    weights = (sampling_factors + _MIN_CORRELATION) ** -2.0
    weights /= weights.sum()
    between_variance = weights @ (np.diff(means) ** 2 / 2 - within_variance * sampling_factors)
    # A few groups can be in the order of their means by chance.
    if len(counts) >= MIN_GROUP_COUNT and between_variance < _MIN_ADJACENT_VARIANCE_RATIO * (
        total_variance - within_variance
    ):
        return 0.0, 0.0
    # Adjacent differences have one mean in common, and `within_variance` is also an estimate.
    standard_error = total_variance * np.sqrt(
        3 * weights**2 @ sampling_factors**2 + 2 * (weights @ sampling_factors) ** 2 / residual_dof
    )
    correlation = between_variance / max(between_variance + within_variance, total_variance)
    return float(correlation), float(between_variance / standard_error)


def _has_group_name(column: Column) -> bool:
    return _GROUP_NAME_PATTERN.fullmatch(str(column.name)) is not None


def _is_row_id(values: np.ndarray, column: Column) -> bool:
    is_integer = column.is_integer and column.kind == "number"
    return is_integer and bool((np.diff(values[~np.isnan(values)]) > 0).all())


def _has_designed_layout(groups: np.ndarray) -> bool:
    """Test whether the rows of `groups` are adjacent, or their sizes more equal than by chance."""
    sizes = np.bincount(groups)
    return bool(
        np.count_nonzero(np.diff(groups)) < 2 * len(sizes) or 2 * sizes.var() < sizes.mean()
    )


def _resembles_measurement(other_values: np.ndarray, groups: np.ndarray) -> bool:
    """Test whether the codes in `groups` are ordered like the values of a measurement or count.

    Adjacent values of a measurement have similar frequencies, or other columns correlate with it.
    """
    sizes = np.bincount(groups)
    ranks = compute_centered_ranks(sizes)
    if len(sizes) >= MIN_GROUP_COUNT and ranks[1:] @ ranks[:-1] > _MIN_TREND_CORRELATION * (
        ranks @ ranks
    ):
        return True
    return any(
        _has_monotonic_trend(values, groups) for values in (1.0 * sizes[groups], *other_values.T)
    )


def _has_monotonic_trend(values: np.ndarray, groups: np.ndarray) -> bool:
    """Test whether `values` correlate strongly with the codes in `groups`, unusual for an id."""
    observed_mask = ~np.isnan(values)
    if len(np.unique(groups[observed_mask])) < _MIN_CATEGORY_COUNT:
        return False
    x = compute_centered_ranks(values[observed_mask])
    y = compute_centered_ranks(groups[observed_mask])
    return bool((x @ y) ** 2 > _MIN_TREND_CORRELATION**2 * (x @ x) * (y @ y))


def _find_candidate_columns(
    matrix: np.ndarray, columns: Sequence[Column]
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Return `(column_index, row_indices, group_codes)` for the likeliest grouping columns."""
    candidates = []
    for j, column in enumerate(columns):
        if column.labels or (column.is_integer and column.kind == "number"):
            rows = np.flatnonzero(~np.isnan(matrix[:, j]))
            _, groups, sizes = np.unique(matrix[rows, j], return_inverse=True, return_counts=True)
            if _has_group_name(column):
                is_candidate = len(sizes) >= _MIN_NAMED_GROUP_COUNT
            else:
                is_candidate = len(sizes) >= (
                    _MIN_CATEGORY_COUNT if column.labels else MIN_GROUP_COUNT
                ) and int(sizes.max()) <= _MAX_GROUP_FRACTION * len(rows)
            if is_candidate and np.median(sizes) >= 2:
                # Subsample complete groups, with a lower bound on their number.
                row_mask = groups < max(
                    int(sizes.cumsum().searchsorted(_MAX_ROW_COUNT)), 3 * _MIN_CATEGORY_COUNT
                )
                sample_indices = np.flatnonzero(row_mask)[
                    :: 1 + row_mask.sum() // (2 * _MAX_ROW_COUNT)
                ]
                priority = 0.0 if _has_group_name(column) else np.log(sizes[groups]).mean()
                candidates.append((priority, j, rows[sample_indices], groups[sample_indices]))
    return [
        candidate[1:]
        for candidate in sorted(candidates, key=lambda entry: entry[:2])[:_MAX_CANDIDATE_COUNT]
    ]
