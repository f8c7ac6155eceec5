"""Detection of groups of mutually exclusive binary columns."""

import numpy as np

from skmbm.rules.detected import OneHotRule
from skmbm.rules.search.significance import (
    SearchTable,
    compute_max_violations,
    compute_neg_log_p_value,
    compute_significance_threshold,
)

# Under the null hypothesis of negative association, columns overlap this many times less often than
# independent ones.
_NULL_OVERLAP_DIVISOR = 4


def find_one_hot_groups(table: SearchTable) -> list[OneHotRule]:
    """Return the groups of three or more columns. Two are left to the other searches."""
    flags = [j for j in range(len(table.columns)) if _is_flag(table, j)]
    if len(flags) < 3:
        return []
    cells = table.rows[:, flags]
    ones = (cells == 1).astype(np.float32)
    observed_mask = (~np.isnan(cells)).astype(np.float32)
    cooccurrences = ones.T @ ones
    observed_one_counts = ones.T @ observed_mask
    expected = (
        observed_one_counts * observed_one_counts.T / np.maximum(observed_mask.T @ observed_mask, 1)
    )
    min_one_counts = np.minimum(observed_one_counts, observed_one_counts.T)
    is_exclusive = cooccurrences <= np.minimum(
        compute_max_violations(len(cells)), np.maximum(min_one_counts / 20, min_one_counts > 3)
    )
    np.fill_diagonal(expected, 0)
    np.fill_diagonal(is_exclusive, False)
    is_unassigned = np.ones(len(flags), bool)
    groups = []
    by_count = np.argsort(-ones.sum(axis=0), kind="stable")
    for first_member in np.flatnonzero((is_exclusive * expected).sum(axis=1) > 0).tolist():
        # Encoders write a group's columns adjacently. Otherwise, try the most frequent columns
        # first.
        orders = np.arange(first_member + 1, len(flags)), by_count
        candidate_groups = [
            _grow_group(cells, is_exclusive & is_unassigned, first_member, order)
            for order in orders
            if is_unassigned[first_member]
        ]
        exhaustive_groups = [
            members for members in candidate_groups if _is_exhaustive(cells[:, members], len(flags))
        ]
        partial_groups = [
            _select_exclusive_members(members, expected, cells) for members in candidate_groups
        ]
        members = (
            exhaustive_groups[0] if exhaustive_groups else max(partial_groups, key=len, default=[])
        )
        if len(members) >= 3:
            is_unassigned[members] = False
            columns = tuple(sorted(flags[member] for member in members))
            names = ", ".join(map(table.format_name, columns))
            text = f"{'exactly' if exhaustive_groups else 'at most'} one of {names}"
            groups.append(OneHotRule(columns, text, bool(exhaustive_groups)))
    return groups


def _is_flag(table: SearchTable, j: int) -> bool:
    column = table.columns[j]
    codes_are_values = column.labels == (0, 1) or column.kind == "number"
    return codes_are_values and table.profiles[j].values.tolist() == [0, 1]


def _grow_group(
    cells: np.ndarray, is_exclusive: np.ndarray, first_member: int, order: np.ndarray
) -> list[int]:
    """Add, in `order`, each column that excludes all members, while any row is uncovered."""
    members = [first_member]
    permitted = is_exclusive[first_member].copy()
    uncovered = cells[:, first_member] == 0
    for candidate in order[permitted[order]].tolist():
        if permitted[candidate]:
            if not uncovered.any():
                break
            members.append(candidate)
            permitted &= is_exclusive[candidate]
            uncovered &= cells[:, candidate] != 1
    # Members that are rarely the only 1 in a row are false positives.
    is_only_one = (cells[:, members] == 1) & (
        (cells[:, members] == 1).sum(axis=1, keepdims=True) == 1
    )
    exclusive_fractions = is_only_one.sum(axis=0) / (cells[:, members] == 1).sum(axis=0)
    return [
        member
        for member, fraction in zip(members, exclusive_fractions, strict=True)
        if fraction > 0.5
    ]


def _is_exhaustive(cells: np.ndarray, n_flags: int) -> bool:
    """Test whether exactly one column is 1 in the complete rows of `cells`."""
    cells = cells[~np.isnan(cells).any(axis=1)]
    if cells.shape[1] < 3 or not len(cells):
        return False
    frequencies = np.minimum(cells.mean(axis=0), 1 - 1e-9)
    sums = cells.sum(axis=1)
    null_violation_rate = 1 - np.prod(1 - frequencies) * (frequencies / (1 - frequencies)).sum()
    n_violations = int((sums != 1).sum())
    # All-zero rows may be a rare category whose column was dropped, so fewer of them are tolerated.
    has_few_violations = (
        n_violations <= compute_max_violations(len(cells))
        and (sums == 0).sum() <= 1 + len(cells) // 100
    )
    threshold = compute_significance_threshold(n_flags, cells.shape[1])
    return bool(
        has_few_violations
        and compute_neg_log_p_value(len(cells), n_violations, null_violation_rate) >= threshold
    )


def _select_exclusive_members(
    members: list[int], expected: np.ndarray, cells: np.ndarray
) -> list[int]:
    """Return the `members` that each have significant evidence of excluding the others."""
    n_rows, n_flags = cells.shape
    while len(members) >= 3:
        overlaps = expected[np.ix_(members, members)].sum(axis=1)
        if overlaps.min() >= compute_significance_threshold(n_flags):
            n_violations = int(((cells[:, members] == 1).sum(axis=1) > 1).sum())
            null_violation_rate = min(overlaps.sum() / 2 / n_rows, 1) / _NULL_OVERLAP_DIVISOR
            is_significant = compute_neg_log_p_value(
                n_rows, n_violations, null_violation_rate
            ) >= compute_significance_threshold(n_flags, len(members))
            return (
                members if is_significant and n_violations <= compute_max_violations(n_rows) else []
            )
        members = np.delete(members, overlaps.argmin()).tolist()
    return []
