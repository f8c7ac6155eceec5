"""The last training rows of each group, which are the context of the group's new rows.

A bounded number of rows per group is smaller than the Kalman states and covariances of all its
processes, and it also determines the constant columns, label counts and volatility.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skmbm.groups.panel_index import sort_panel
from skmbm.groups.row_hashes import RowHashes

_MIN_ROW_COUNT_PER_GROUP = 64  # The error of their mean adds under 1% to a fill's RMSE.
_MIN_TOTAL_ROW_COUNT = 256  # A single series keeps more, for the drift of its season.
_MIN_OBSERVED_COUNT = 8  # Per group and column, for columns that the last rows lack.


@dataclass(frozen=True)
class GroupHistory:
    """A bounded number of encoded rows of each training group.

    Attributes
    ----------
    rows : ndarray of shape (rows, columns)
    hashes : RowHashes
    level_indices : list of ndarray
        For each level, the rows that a query may need, sorted by group.
    level_hashes : list of ndarray
        The groups of those rows.
    key_column : int or None
        The time column, if it identifies a row within its group.
    """

    rows: np.ndarray
    hashes: RowHashes
    level_indices: list[np.ndarray]
    level_hashes: list[np.ndarray]
    key_column: int | None

    @classmethod
    def from_matrix(
        cls,
        matrix: np.ndarray,
        hashes: RowHashes,
        time_column: int | None,
        key_column: int | None,
        level_constants: Sequence[np.ndarray],
    ) -> GroupHistory:
        """Keep each group's last rows in time, or without `time_column` a sample of its rows.

        `level_constants` holds the constant columns of each level after the primary one.
        """
        if time_column is None:
            order = np.lexsort((hashes.rows, hashes.groups))
        else:
            order = sort_panel(matrix, hashes.groups, time_column)[0]
            order = order[~np.isnan(matrix[order, time_column])]
        order = order[hashes.groups[order] != 0]
        group_hashes = hashes.groups[order]
        last_indices = group_hashes.searchsorted(group_hashes, "right") - 1
        group_count = np.count_nonzero(np.diff(last_indices)) + 1
        row_count = max(_MIN_ROW_COUNT_PER_GROUP, _MIN_TOTAL_ROW_COUNT // group_count)
        keep_mask = last_indices - np.arange(len(order)) < row_count
        for values in matrix.T:
            observed_mask = ~np.isnan(values)[order]
            counts = observed_mask.cumsum()
            keep_mask |= observed_mask & (counts[last_indices] - counts < _MIN_OBSERVED_COUNT)
        rows = matrix[order[keep_mask]]
        hashes = hashes.take(order[keep_mask])
        level_indices = [np.arange(len(rows))]
        for groups, columns in zip(hashes.levels.T, level_constants, strict=True):
            indices = np.flatnonzero(~np.isnan(rows[:, columns]).all(axis=1) & (groups != 0))
            level_indices.append(indices[groups[indices].argsort(kind="stable")])
        level_hashes = [hashes.get_level(k)[indices] for k, indices in enumerate(level_indices)]
        return cls(rows, hashes, level_indices, level_hashes, key_column)

    @classmethod
    def create_empty(cls, column_count: int) -> GroupHistory:
        """Return a history without rows, for a model that was stored without one."""
        empty = np.empty(0, np.uint64)
        hashes = RowHashes(empty, empty, empty.reshape(0, 0))
        return cls(np.empty((0, column_count)), hashes, [np.arange(0)], [hashes.groups], None)

    def select_rows(self, hashes: RowHashes, level_index: int = 0) -> np.ndarray:
        """Return the indices of the rows that are not in `hashes`, but in their groups."""
        groups = np.unique(hashes.get_level(level_index))
        starts = self.level_hashes[level_index].searchsorted(groups)
        counts = self.level_hashes[level_index].searchsorted(groups, "right") - starts
        offsets = (starts + counts - counts.cumsum()).repeat(counts)
        indices = self.level_indices[level_index][np.arange(counts.sum()) + offsets]
        return indices[~np.isin(self.hashes.rows[indices], hashes.rows)]
