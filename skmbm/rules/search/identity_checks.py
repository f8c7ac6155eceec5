"""The constant and the significance test of a candidate identity."""

import numpy as np

from skmbm.rules.identities import Identity, LinearIdentity, ProductIdentity
from skmbm.rules.search.significance import (
    compute_max_violations,
    compute_neg_log_p_value,
    compute_significance_threshold,
)

SEARCH_ROW_COUNT = 2000
_PERMUTATION_COUNT = 8


def find_shortest_constant(values: np.ndarray, tolerance: float) -> float:
    """Return the number with the fewest digits that is within `tolerance` of most `values`."""
    median = float(np.median(values))
    close_values = values[np.abs(values - median) <= 2 * tolerance]
    center = float(close_values.mean()) if len(close_values) else median
    n_close = int((np.abs(values - center) <= tolerance).sum())
    for candidate in 0.0, *(float(f"{center:.{digits}g}") for digits in range(1, 13)):
        if (np.abs(values - candidate) <= tolerance).sum() >= max(n_close, 1):
            return candidate
    return center


def compute_violation_limit(n_rows: int) -> float:
    """Return the violation limit: at least 2% of `n_rows`, as false identities are rare."""
    return max(float(compute_max_violations(n_rows)), n_rows / 50)


def is_significant(rule: Identity, cells: np.ndarray, n_columns: int) -> bool:
    """Test `rule` on the complete `cells`, as one of all the subsets of `n_columns`."""
    n_rows, n_terms = cells.shape
    violation_mask = rule.find_violations(cells)
    coefficients = rule.coefficients if isinstance(rule, LinearIdentity) else np.zeros(n_terms)
    coefficients = rule.powers if isinstance(rule, ProductIdentity) else coefficients
    # Arbitrary coefficients can fit a few distinct rows, however often each is repeated.
    n_patterns = len(
        set(map(bytes, np.ascontiguousarray(cells[~violation_mask][:SEARCH_ROW_COUNT])))
    )
    if n_patterns <= (n_terms if (np.abs(coefficients) == 1).all() else 2 * n_terms + 2):
        return False
    null_violation_rate = _estimate_null_violation_rate(
        rule, cells[: SEARCH_ROW_COUNT // _PERMUTATION_COUNT]
    )
    # Rows that satisfy the rule trivially, such as all-zero rows, add no allowed violations. A
    # tolerance that admits many unrelated rows gives no evidence.
    if violation_mask.sum() > 1.1 * null_violation_rate * compute_violation_limit(n_rows) or (
        null_violation_rate < 0.85 and rule.is_rounded
    ):
        return False
    # Correlated columns violate it far less than independent ones, and each fitted term costs one
    # degree of freedom.
    neg_log_p_value = compute_neg_log_p_value(
        n_rows - n_terms, violation_mask.sum(), 1 - np.sqrt(1 - null_violation_rate)
    )
    return bool(neg_log_p_value >= compute_significance_threshold(n_columns, n_terms))


def _estimate_null_violation_rate(rule: Identity, cells: np.ndarray) -> float:
    """Return the largest violation rate of `rule` when one column of `cells` is permuted."""
    shifted_rows = (
        np.arange(len(cells)) + np.arange(1, _PERMUTATION_COUNT + 1)[:, None]
    ).ravel() % len(cells)
    counts = []
    for index in range(cells.shape[1]):
        shuffled = np.tile(cells, (_PERMUTATION_COUNT, 1))
        shuffled[:, index] = cells[shifted_rows, index]
        counts.append(np.count_nonzero(rule.find_violations(shuffled)))
    return max(counts) / (len(shifted_rows) + 1)
