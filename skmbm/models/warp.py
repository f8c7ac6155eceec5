"""Monotone maps that interpolate between skewed columns and their normal scores."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from skmbm._runtime.jit import compact_kernel, ensure_writable, kernel

_KNOT_COUNT = 32  # `interpolate_knots` bisects them in five steps.
_KNOT_QUANTILES = np.r_[0, ndtr(np.linspace(-2.7, 2.7, _KNOT_COUNT - 2)), 1]


class Warp(NamedTuple):
    """Piecewise linear map of the active columns, constant outside the training range."""

    active_mask: np.ndarray  # (columns,) whether the column is warped
    knots: np.ndarray  # (columns, knots)
    knot_values: np.ndarray  # (columns, knots); unit variance over the training rows

    def transform(self, rows: np.ndarray) -> np.ndarray:
        """Return a warped copy of `rows`."""
        warped = np.array(rows, np.float64, order="C")
        _warp_rows(ensure_writable(self), warped)
        return warped

    def to_sampling_warp(self) -> Warp:
        """Return the warp for sampling, whose inverse is constant around each repeated knot."""
        knot_values = self.knot_values.copy()
        is_tied = np.diff(self.knots, axis=1) == 0
        midpoints = (self.knot_values[:, 1:] + self.knot_values[:, :-1]) / 2
        np.copyto(knot_values[:, 1:-1], midpoints[:, 1:], where=is_tied[:, :-1] & ~is_tied[:, 1:])
        np.copyto(knot_values[:, 1:-1], midpoints[:, :-1], where=is_tied[:, 1:] & ~is_tied[:, :-1])
        return self._replace(knot_values=knot_values)


def fit_warp(table: np.ndarray, strengths: np.ndarray) -> Warp:
    """Fit a warp to `table`; `strengths` range from 0 (identity) to 1 (normal scores)."""
    active_mask = np.zeros(table.shape[1], bool)
    knots, knot_values = np.zeros((2, table.shape[1], _KNOT_COUNT))
    for column_index in np.flatnonzero(strengths):
        values = np.sort(table[~np.isnan(table[:, column_index]), column_index])
        if len(values) < 2 or values[0] == values[-1]:
            continue
        column_knots = values[np.rint(_KNOT_QUANTILES * (len(values) - 1)).astype(np.intp)]
        ranks = sum(values.searchsorted(column_knots, side) for side in ("left", "right")) / 2
        strength = strengths[column_index]
        normal_scores = ndtri(ranks / len(values))
        mapped = (1 - strength) * column_knots / values.std() + strength * normal_scores
        warped_values = np.interp(values, column_knots, mapped)
        active_mask[column_index] = True
        knots[column_index] = column_knots
        knot_values[column_index] = (mapped - warped_values.mean()) / warped_values.std()
    return Warp(active_mask, knots, knot_values)


@kernel
def interpolate_knots(xs: np.ndarray, ys: np.ndarray, column_index: np.uint64, x: float) -> float:
    """Map `x` through the knots of `column_index`; swap `xs` and `ys` for the inverse."""
    # Branch-free and unrolled, so that successive calls overlap in the processor.
    knots = xs[column_index]
    low = np.uint64(16) * np.uint64(knots[16] <= x)
    low += np.uint64(8) * np.uint64(knots[low + np.uint64(8)] <= x)
    low += np.uint64(4) * np.uint64(knots[low + np.uint64(4)] <= x)
    low += np.uint64(2) * np.uint64(knots[low + np.uint64(2)] <= x)
    low += np.uint64(knots[low + np.uint64(1)] <= x)
    high = low + np.uint64(low < np.uint64(_KNOT_COUNT - 1))
    offset = x - knots[low]
    width = knots[high] - knots[low]
    fraction = offset / width if (offset > 0) & (width > 0) else 0.0
    return ys[column_index, low] + fraction * (ys[column_index, high] - ys[column_index, low])


@compact_kernel
def _warp_rows(warp: Warp, rows: np.ndarray) -> None:
    active_mask, knots, knot_values = warp
    for row in range(len(rows)):
        for column_index in range(len(active_mask)):
            if active_mask[column_index] and not np.isnan(rows[row, column_index]):
                rows[row, column_index] = interpolate_knots(
                    knots, knot_values, np.uint64(column_index), rows[row, column_index]
                )
