"""Calendar features of encoded date columns: weekday, hour and season.

A date is encoded as one number, from which no model can recover its cycles. Datetimes with a time
zone are encoded in UTC, so their cycles are those of UTC.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from skmbm.table.column import SECONDS_PER_DAY, Column

type Cycle = Literal["weekday", "hour", "season"]

_PERIOD_DAYS: dict[Cycle, float] = {"weekday": 7.0, "hour": 1.0, "season": 365.2425}
# Within one period, a phase only identifies the time, so a trend would be taken for a cycle.
_MIN_PERIOD_COUNTS: dict[Cycle, float] = {"weekday": 3.0, "hour": 3.0, "season": 1.25}
# Of the median interval between times. Monthly dates have weekdays, but no weekly cycle.
_MAX_STEP_FRACTION = 0.75
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday.


class CalendarEncoder(NamedTuple):
    """The cycles that a table's dates span, with one entry per cycle in each field.

    A weekday is one column of label codes, with Monday as 0. An hour or a season is two numeric
    columns, the cosine and the sine of its phase. A missing date gives NaN.
    """

    date_columns: tuple[int, ...] = ()
    units_per_day: tuple[int, ...] = ()
    cycles: tuple[Cycle, ...] = ()

    @classmethod
    def fit(cls, X: np.ndarray, columns: Sequence[Column]) -> Self:
        """Select the cycles of each date or datetime among the `columns` of the encoded `X`."""
        entries = []
        for column_index, column in enumerate(columns):
            if column.kind in ("date", "datetime") and not column.passthrough:
                units_per_day = 1 if column.kind == "date" else SECONDS_PER_DAY
                times = X[:, column_index]
                days = np.unique(times[~np.isnan(times)]) / units_per_day
                entries += [
                    (column_index, units_per_day, cycle)
                    for cycle in _PERIOD_DAYS
                    if _is_cycle_identifiable(days, cycle)
                ]
        return cls(*zip(*entries, strict=True))

    @property
    def source_columns(self) -> np.ndarray:
        """The index of each feature's date column."""
        feature_counts = [1 if cycle == "weekday" else 2 for cycle in self.cycles]
        return np.repeat(np.array(self.date_columns, np.intp), feature_counts)

    def build_columns(self, columns: Sequence[Column]) -> tuple[Column, ...]:
        """Return a `Column` for each feature, named after its date in `columns`."""
        features = []
        for column_index, cycle in zip(self.date_columns, self.cycles, strict=True):
            name = f"{columns[column_index].name} ({cycle})"
            if cycle == "weekday":
                features.append(Column(name, "label", _WEEKDAYS))
            else:
                features += [Column(f"{name} cosine"), Column(f"{name} sine")]
        return tuple(features)

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return the (rows, features) calendar of the encoded `X`."""
        features = [np.zeros((len(X), 0))]
        for column_index, units_per_day, cycle in zip(*self, strict=True):
            phases = _compute_phases(X[:, column_index] / units_per_day, cycle)
            if cycle == "weekday":
                features.append(phases)
            else:
                # Rounded, so that equal phases of different periods give equal values.
                angles = 2 * np.pi * phases.round(7)
                features += [np.cos(angles).round(7), np.sin(angles).round(7)]
        return np.column_stack(features)


def _compute_phases(days: np.ndarray, cycle: Cycle) -> np.ndarray:
    """Return the weekday code of `days` since 1970, or the elapsed fraction of `cycle`."""
    if cycle == "weekday":
        return np.asarray((np.floor(days) + _EPOCH_WEEKDAY) % 7)
    return np.asarray(days / _PERIOD_DAYS[cycle] % 1)


def _is_cycle_identifiable(days: np.ndarray, cycle: Cycle) -> bool:
    """Return whether the sorted distinct `days` repeat `cycle`, at several of its phases."""
    period = _PERIOD_DAYS[cycle]
    if len(days) < 2 or np.ptp(days) < _MIN_PERIOD_COUNTS[cycle] * period:
        return False
    steps = np.diff(days)
    # Irregular times, such as those of events, sample a cycle at any spacing.
    is_regular = np.ptp(np.quantile(steps, [0.25, 0.75])) < np.median(steps) / 4
    if is_regular and np.median(steps) > _MAX_STEP_FRACTION * period:
        return False
    return bool(np.ptp(_compute_phases(days, cycle)) > 1 / 12)
