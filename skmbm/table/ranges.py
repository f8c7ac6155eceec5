"""The range of each column, with the bounds and the discreteness that its values show."""

from collections.abc import Sequence

import numpy as np

from skmbm.distributions import ValueRange
from skmbm.table.column import Column
from skmbm.table.profile import ColumnProfile
from skmbm.table.standardization import TableScaler
from skmbm.table.text import MAX_RATING_SCALE_SIZE

_MIN_BOUND_COUNT = 5  # Cells that must equal an extreme value; also the number of values compared.
_MIN_CLIPPING_RATIO = 3  # Of the count at a clipped extreme to the mean count of the next values.
_MIN_EXPECTED_COUNT = 3  # A value with this expected count is absent from 5% of the samples.
_SOFT_MARGIN = 0.05  # It leaves a tenth of a normal distribution's probability off the limit.


def estimate_ranges(scaler: TableScaler, columns: Sequence[Column], X: np.ndarray) -> ValueRange:
    """Return `scaler.compute_ranges`, narrowed to the extremes that recur in the training rows `X`.

    Both values of a two-valued column are hard bounds, and so is an extreme at which a column
    is clipped, such as 100% or the last date of a study. The end of a discrete scale is a soft
    bound, since it may be the latest year.
    """
    ranges = scaler.compute_ranges(columns, X)
    limits = ranges.limits.copy()
    bound_tolerance = ranges.bound_tolerance.copy()
    is_integer, is_binary = np.zeros((2, len(columns)), bool)
    for j in np.flatnonzero(scaler.nonconstant_mask & scaler.layout.numeric_mask).tolist():
        is_quantity = columns[j].kind in ("number", "duration")  # Later dates will occur.
        cells = X[:, j]
        is_inlier = (cells >= scaler.data_min[j]) & (cells <= scaler.data_max[j])
        profile = ColumnProfile.from_cells(cells[is_inlier])
        is_integer[j] = is_quantity and columns[j].is_integer and not (profile.values % 1).any()
        is_binary[j] = (
            is_quantity and len(profile.values) == 2 and profile.counts.max() >= _MIN_BOUND_COUNT
        )
        for side, order in enumerate((slice(None), slice(None, None, -1))):
            values = profile.values[order]
            counts = profile.counts[order]
            if is_binary[j] or _is_clipped(counts):
                limits[side, j] = values[0]
                bound_tolerance[side, j] = 0
            elif is_quantity and _is_end_of_scale(values, counts):
                limits[side, j] = values[0]
    return ValueRange(limits, bound_tolerance, ranges.step, is_integer, is_binary, _SOFT_MARGIN)


def estimate_density_ranges(
    scaler: TableScaler, columns: Sequence[Column], X: np.ndarray
) -> ValueRange:
    """Return `scaler.compute_ranges`, with each maximum that is a hard bound in `estimate_ranges`.

    A density is 0 outside its range, so it takes no soft bound. A recurring minimum is left to
    the log scale.
    """
    ranges = scaler.compute_ranges(columns, X)
    narrowed = estimate_ranges(scaler, columns, X)
    is_hard = narrowed.bound_tolerance[1] == 0
    ranges.limits[1, is_hard] = narrowed.limits[1, is_hard]
    ranges.bound_tolerance[1, is_hard] = 0
    return ranges


def _is_clipped(counts: np.ndarray) -> bool:
    """Return whether the extreme value, which has `counts[0]`, is far commoner than the next."""
    inner_count = counts[1 : 1 + _MIN_BOUND_COUNT].mean()
    return bool(counts[0] >= max(_MIN_BOUND_COUNT, _MIN_CLIPPING_RATIO * inner_count))


def _is_end_of_scale(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether a geometric tail would have put cells one step beyond `values[0]`.

    The steps may be uneven if there are few values and all recur, as the weeks of visits do.
    """
    steps = np.abs(np.diff(values))
    is_schedule = len(values) <= MAX_RATING_SCALE_SIZE and counts.min() > 1
    return bool(
        counts[0] >= _MIN_BOUND_COUNT
        and counts[0] ** 2 >= _MIN_EXPECTED_COUNT * counts[1]
        and (np.isclose(steps[0], steps.min(), rtol=0.1, atol=0) or is_schedule)
    )
