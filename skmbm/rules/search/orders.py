"""Detection of column pairs in which one never exceeds the other."""

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

from skmbm.rules.detected import OrderRule
from skmbm.rules.search.significance import (
    SearchTable,
    compute_max_violations,
    compute_neg_log_p_value,
    compute_significance_threshold,
    compute_strict_max_violations,
)
from skmbm.table.profile import ColumnProfile

_SCREENING_ROW_COUNT = 128
_MIN_TAIL_DEFICIT_RATIO = 30  # A thin tail has less mass than a normal one, but not by this factor.
_MIN_DECORRELATION = 0.3  # 1 - autocorrelation; sorting by either column leaves about this much.
_TAIL_ROW_COUNT = 60  # The differences at this rank and at five times it predict the tail.


def find_orders(table: SearchTable, linked_mask: np.ndarray) -> list[OrderRule]:
    """Return the orders, except transitive ones and pairs in `linked_mask`.

    Independent values must be expected to violate the order. Except for dates, the differences
    must also be truncated at zero: two correlated columns with an offset follow no rule.
    """
    numeric_columns = table.select_numeric_columns(min_value_count=3)
    orders = []
    for kind in "number", "date", "datetime", "duration":
        candidate_columns = np.array(
            [j for j in numeric_columns if table.columns[j].kind == kind], np.intp
        )
        if len(candidate_columns) < 2:
            continue
        cells = table.rows[:, candidate_columns]
        is_ordered, n_candidates = _find_ordered_pairs(
            cells, compute_significance_threshold(len(numeric_columns) ** 2)
        )
        is_ordered &= ~is_ordered.T
        adjacency = is_ordered.astype(np.float32)
        is_direct = (
            is_ordered
            & (adjacency @ adjacency == 0)
            & ~linked_mask[np.ix_(candidate_columns, candidate_columns)]
        )
        for lower, upper in candidate_columns[np.argwhere(is_direct)].tolist():
            is_date = kind in ("date", "datetime")
            score = np.inf if is_date else _score_truncation(table, lower, upper)
            if score < (threshold := compute_significance_threshold(n_candidates)):
                continue
            low, high = _select_complete_pairs(table.rows, lower, upper)
            has_ties = _has_ties((high - low)[high > low.min()])  # A common minimum is no tie.
            if not (is_date or has_ties) and (
                score * _estimate_independent_fraction(table, lower, upper) < threshold
            ):
                continue
            text = f"{table.format_name(lower)} <= {table.format_name(upper)}"
            orders.append(OrderRule((lower, upper), text, has_ties))
    return orders


def _has_ties(margins: np.ndarray) -> bool:
    profile = ColumnProfile.from_cells(margins)
    return bool(profile.is_point_mass[profile.values == 0].any())


def _estimate_independent_fraction(table: SearchTable, lower: int, upper: int) -> float:
    """Return the effective sample size per row, given the margins' autocorrelation in row order.

    Two series that drift apart cross seldom, however many rows record them.
    """
    rows = table.rows[np.argsort(table.row_indices)[:, None], [lower, upper]]
    low, high = _select_complete_pairs(rows, 0, 1)
    ranks = rankdata(high - low)
    decorrelation = np.mean(np.diff(ranks) ** 2) / (2 * ranks.var() or 1.0)
    return min(1.0, float(decorrelation) / _MIN_DECORRELATION)


def _find_ordered_pairs(cells: np.ndarray, threshold: float) -> tuple[np.ndarray, int]:
    """Return a mask of the ordered column pairs, and the number of screened candidates."""
    is_ordered = np.zeros((cells.shape[1],) * 2, bool)
    n_candidates = 0
    screening_rows = np.ascontiguousarray(cells[:_SCREENING_ROW_COUNT].T)
    shifted_rows = np.roll(screening_rows, 1, axis=1)
    for lower in range(cells.shape[1]):
        n_violations = (screening_rows[lower] > screening_rows).sum(axis=1)
        n_null_violations = (screening_rows[lower] > shifted_rows).sum(axis=1)
        is_candidate = (n_violations <= compute_max_violations(screening_rows.shape[1])) & (
            n_null_violations > 2 * n_violations + 1
        )
        is_candidate[lower] = False
        if not (uppers := np.flatnonzero(is_candidate)).size:
            continue
        lower_values = cells[:, lower, None]
        n_violations = (lower_values > cells[:, uppers]).sum(axis=0)
        n_rows = n_violations + (lower_values <= cells[:, uppers]).sum(axis=0)
        for upper in uppers[n_violations <= compute_strict_max_violations(n_rows)].tolist():
            low, high = _select_complete_pairs(cells, lower, upper)
            null_violation_rate = (
                np.sort(high).searchsorted(np.sort(low)).sum() / max(len(low), 1) ** 2
            )
            is_ordered[lower, upper] = (
                compute_neg_log_p_value(len(low), int((low > high).sum()), null_violation_rate)
                >= threshold
            )
        n_candidates += len(uppers)
    return is_ordered, n_candidates


def _score_truncation(table: SearchTable, lower: int, upper: int) -> float:
    """Return -log(p) of so few negative differences `upper - lower` under a normal tail."""
    low, high = _select_complete_pairs(table.rows, lower, upper)
    in_overlap = (low > high.min()) & (high < low.max())
    low = low[in_overlap]
    high = high[in_overlap]
    if len(low) < 2:
        return 0.0
    if table.columns[lower].is_integer and table.columns[upper].is_integer:
        # Jitter each integer margin over its unit interval. If no margin is 0, the truncation point
        # is 1.
        high = high + np.linspace(0, 1, len(high) + 2)[1:-1] - (low != high).all()
    margins = [high - low]
    # Skewed positive values are log-normal.
    if (is_positive := (low > 0) & (high > 0)).mean() > 0.9:
        margins.append(np.log(high[is_positive] / low[is_positive]))
    return min(map(_score_tail_deficit, margins))


def _score_tail_deficit(margins: np.ndarray) -> float:
    fraction = min(0.1, _TAIL_ROW_COUNT / len(margins))
    lower_quantile, upper_quantile = np.interp(
        np.array([fraction, 5 * fraction]) * (len(margins) - 1),
        np.arange(len(margins)),
        np.sort(margins),
    )
    std = (upper_quantile - lower_quantile) / (ndtri(5 * fraction) - ndtri(fraction))
    if std > 0:
        null_violation_rate = ndtr(ndtri(fraction) - max(lower_quantile, 0) / std)
    else:  # Ties indicate truncation only if they are at zero.
        null_violation_rate = fraction * (lower_quantile == 0)
        std = np.inf
    # Violations from a tail are small, while entry errors can have any size.
    n_violations = int(((margins < 0) & (margins > -2 * std)).sum())
    is_steep = n_violations <= 1 + null_violation_rate * len(margins) / _MIN_TAIL_DEFICIT_RATIO
    return (
        float(compute_neg_log_p_value(len(margins), n_violations, null_violation_rate)) * is_steep
    )


def _select_complete_pairs(
    cells: np.ndarray, first_column: int, second_column: int
) -> tuple[np.ndarray, np.ndarray]:
    observed_mask = ~np.isnan(cells[:, first_column]) & ~np.isnan(cells[:, second_column])
    return cells[observed_mask, first_column], cells[observed_mask, second_column]
