"""The visit schedule of a panel: a few times that most groups share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.groups.constant_columns import fill_constant_columns
from skmbm.groups.panel_index import MIN_GROUP_COUNT, PanelIndex
from skmbm.table import Column

MAX_VISIT_COUNT = 24  # With more times, a smooth trend and a stationary process fit better.
_MIN_ATTENDANCE_RATE = 0.4  # Of all (group, visit) pairs.
# Of the groups, for a time or a column at a visit; of the rows, for those outside the schedule.
NEGLIGIBLE_FRACTION = 0.1


class VisitSchedule(NamedTuple):
    """The row of each group at each scheduled time. A few rows may be unscheduled."""

    times: np.ndarray  # (visits,) increasing
    group_codes: np.ndarray  # (groups,)
    row_indices: np.ndarray  # (groups, visits), -1 where the row is absent

    @classmethod
    def from_keys(cls, groups: np.ndarray, times: np.ndarray) -> VisitSchedule | None:
        """Return the schedule, or None if many `times` are irregular, missing or tied."""
        group_codes, group_indices = np.unique(groups, return_inverse=True)
        visit_times, counts = np.unique(times[~np.isnan(times)], return_counts=True)
        min_count = max(MIN_GROUP_COUNT, NEGLIGIBLE_FRACTION * len(group_codes))
        visit_times = visit_times[counts >= min_count]
        if len(group_codes) < MIN_GROUP_COUNT or not 1 < len(visit_times) <= MAX_VISIT_COUNT:
            return None
        rows = np.flatnonzero(np.isin(times, visit_times))
        row_indices = np.full((len(group_codes), len(visit_times)), len(times))
        np.minimum.at(
            row_indices, (group_indices[rows], visit_times.searchsorted(times[rows])), rows
        )
        row_indices[row_indices == len(times)] = -1
        min_row_count = max(
            (1 - NEGLIGIBLE_FRACTION) * len(times), _MIN_ATTENDANCE_RATE * row_indices.size
        )
        is_schedule = np.count_nonzero(row_indices >= 0) >= min_row_count
        return cls(visit_times, group_codes, row_indices) if is_schedule else None

    def take(self, row_mask: np.ndarray) -> VisitSchedule:
        """Return the schedule of the entire groups in `row_mask`. No row may be absent."""
        group_mask = row_mask[self.row_indices[:, 0]]
        row_indices = (row_mask.cumsum() - 1)[self.row_indices[group_mask]]
        return VisitSchedule(self.times, self.group_codes[group_mask], row_indices)

    def prepend_absent_rows(
        self, matrix: np.ndarray, groups: np.ndarray, time_column: int, constant_columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, VisitSchedule]:
        """Return `matrix` and `groups` preceded by a row per absent visit, and their schedule."""
        group_indices, visit_indices = np.nonzero(self.row_indices < 0)
        absent_rows = np.full((len(group_indices), matrix.shape[1]), np.nan)
        absent_rows[:, time_column] = self.times[visit_indices]
        groups = np.r_[self.group_codes[group_indices], groups]
        matrix = fill_constant_columns(np.vstack([absent_rows, matrix]), constant_columns, groups)
        row_indices = self.row_indices + len(absent_rows)
        row_indices[group_indices, visit_indices] = np.arange(len(absent_rows))
        return matrix, groups, self._replace(row_indices=row_indices)

    def warn_absent_rows(self, time_column: Column, stored_row_count: int) -> None:
        """Warn if a group of the table, which follows the stored rows, lacks one of its visits."""
        absent_mask = self.row_indices[self.group_codes >= 0] < stored_row_count
        absent_mask = absent_mask[:, ~absent_mask.all(axis=0)]
        if absent_mask.any():
            warn_caller(
                f"{absent_mask.any(axis=1).sum():,} of {len(absent_mask):,} groups have no row "
                f"for some of the {absent_mask.shape[1]} scheduled values of {time_column.name!r} "
                f"({absent_mask.sum():,} absent rows). The imputed tables lack those rows too, so "
                "an analysis of one visit omits the dropouts. Add the rows with missing values, "
                "as docs/trials.md shows."
            )

    def format_times(self, time_column: Column) -> Sequence[str]:
        """Return each visit as text, such as "week=4"."""
        return [
            f"{time_column.name}={time:g}"
            if isinstance(time, float)
            else f"{time_column.name}={time}"
            for time in time_column.decode(self.times).tolist()
        ]


def build_visit_indicators(panel: PanelIndex) -> np.ndarray:
    """Return (rows, visits) indicators of the shared times, if few of them hold most rows."""
    if (times := panel.keys.times) is None:
        return np.empty((len(panel), 0))
    visit_times, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    is_visit = counts >= MIN_GROUP_COUNT
    if not 1 < is_visit.sum() <= MAX_VISIT_COUNT or counts[is_visit].sum() < len(times) / 2:
        return np.empty((len(panel), 0))
    return 1.0 * (times[:, None] == visit_times[is_visit])
