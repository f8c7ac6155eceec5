"""Columns that are constant within groups, such as a school's size or a patient's sex."""

import numpy as np

from skmbm.groups.panel_index import PanelIndex, sort_panel

_MAX_P_VALUE = 1e-3  # Under the null hypothesis that the column is independent of the groups.
_MAX_MISMATCH_FRACTION = 0.01  # Outliers allowed, relative to the null mismatch count.


def compute_group_modes(values: np.ndarray, panel: PanelIndex) -> np.ndarray:
    """Return the mode of `values` per group: the smallest on ties, NaN if all are missing."""
    modes = np.fmin.reduceat(values, panel.group_starts)
    has_multiple_values = np.fmax.reduceat(values, panel.group_starts) > modes
    if not has_multiple_values.any():
        return modes
    rows = np.flatnonzero(has_multiple_values[panel.group_ids] & ~np.isnan(values))
    unique_values, codes = np.unique(values[rows], return_inverse=True)
    pairs, counts = np.unique(
        panel.group_ids[rows] * len(unique_values) + codes, return_counts=True
    )
    groups, codes = np.divmod(pairs, max(len(unique_values), 1))
    order = np.lexsort((-counts, groups))
    mode_indices = order[np.diff(groups[order], prepend=-1) != 0]
    modes[groups[mode_indices]] = unique_values[codes[mode_indices]]
    return modes


def is_group_constant(values: np.ndarray, panel: PanelIndex) -> bool:
    """Test whether `values` are significantly constant within groups, up to a few outliers."""
    observed_mask = ~np.isnan(values)
    modes = compute_group_modes(values, panel)
    unique_values, counts = np.unique(values[observed_mask], return_counts=True)
    if len(unique_values) < 2:
        return False
    has_mode = ~np.isnan(modes)
    repeat_counts = panel.sum_by_group(observed_mask)[has_mode] - 1
    mode_frequencies = counts[unique_values.searchsorted(modes[has_mode])] / counts.sum()
    mismatch_count = np.count_nonzero(observed_mask & (values != modes[panel.group_ids]))
    has_few_mismatches = mismatch_count <= _MAX_MISMATCH_FRACTION * repeat_counts @ (
        1 - mode_frequencies
    )
    return bool(
        has_few_mismatches and repeat_counts @ np.log(mode_frequencies) < np.log(_MAX_P_VALUE)
    )


def find_other_values(values: np.ndarray, panel: PanelIndex, is_causal: bool) -> np.ndarray:
    """Return each row's group mode, or if `is_causal` the group's previous observed value.

    The result is NaN if no other row, or no earlier one, has a value.
    """
    observed_mask = ~np.isnan(values)
    if is_causal:
        return np.append(values, np.nan)[panel.find_neighbours(observed_mask)[0]]
    is_observed_elsewhere = panel.sum_by_group(observed_mask)[panel.group_ids] > observed_mask
    modes = compute_group_modes(values, panel)[panel.group_ids]
    return np.where(is_observed_elsewhere, modes, np.nan)


def broadcast_to_group(
    rows: np.ndarray, columns: np.ndarray, panel: PanelIndex, is_causal: bool = False
) -> None:
    """Fill missing values in `columns` of `rows` in place with `find_other_values`."""
    for column in columns:
        values = rows[:, column]
        if (missing_mask := np.isnan(values)).any():
            np.copyto(values, find_other_values(values, panel, is_causal), where=missing_mask)


def fill_constant_columns(
    matrix: np.ndarray, columns: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return a copy of the unsorted `matrix` with `columns` broadcast within `groups`."""
    order, panel = sort_panel(matrix, groups)
    rows = matrix[order]
    broadcast_to_group(rows, columns, panel)
    return rows[order.argsort()]
